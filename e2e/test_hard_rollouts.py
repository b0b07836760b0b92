"""Rollouts under streaming load, with the operator killed or every GPU taken: the whole cluster notices."""

import pytest
from kube import OPERATOR_NAMESPACE, OPERATOR_PODS, apply, eventually, get, is_ready, kubectl, name_of, uids
from traffic import NEVER_READY, Served, Traffic

GPU = "nvidia.com/gpu"


@pytest.fixture(scope="module")
def service(request, tiny_spec):
    service = Served("rolling", tiny_spec | {"mixed": {"minReplicas": 2}}, request.config.option.ingress)
    try:
        service.wait_until_routed()
        yield service
    finally:
        service.delete()


def revisions(service):
    args = (arg for pod in service.workers() for arg in pod["spec"]["containers"][0]["args"])
    return {arg for arg in args if arg.startswith("--revision=")}


def test_the_operator_killed_in_mid_rollout(service):
    def has_begun():
        assert len(revisions(service)) == 2

    old = uids(service.workers())
    with Traffic(service, clients=1):
        service.patch({"engine": {"maxRunning": 7}})
        eventually(has_begun)
        kubectl("delete", "pods", "--selector", OPERATOR_PODS, "--force", namespace=OPERATOR_NAMESPACE)
        begun = uids(service.workers())
        assert old < begun
        service.wait_until_replaced(old)
    assert uids(service.workers()) >= begun - old
    assert all("--max-running=7" in pod["spec"]["containers"][0]["args"] for pod in service.workers())


@pytest.fixture(scope="module")
def no_spare_gpu(request, service):
    """Pods of ours take every GPU that is free."""
    if request.config.option.device == "cpu":
        pytest.skip("the workers ask for no GPU")

    def none_is_stopping():
        pods = get("pods", "--all-namespaces")
        assert not any("deletionTimestamp" in pod["metadata"] for pod in pods)
        return pods

    pods = eventually(none_is_stopping)
    for node in get("nodes"):
        containers = (
            c
            for pod in pods
            if pod["spec"].get("nodeName") == name_of(node)
            for c in pod["spec"]["containers"]
        )
        used = sum(int(container["resources"].get("limits", {}).get(GPU, 0)) for container in containers)
        container = {
            "name": "filler",
            "image": request.config.option.slim_image,
            "command": ["sleep", "3600"],
            "resources": {"limits": {GPU: int(node["status"]["allocatable"].get(GPU, 0)) - used}},
            "securityContext": {"allowPrivilegeEscalation": False, "capabilities": {"drop": ["ALL"]}},
        }
        spec = {
            "nodeName": name_of(node),
            "containers": [container],
            "terminationGracePeriodSeconds": 1,
            "securityContext": {
                "runAsNonRoot": True,
                "runAsUser": 65532,
                "seccompProfile": {"type": "RuntimeDefault"},
            },
        }
        metadata = {"name": f"filler-{name_of(node)}", "labels": {"app": "filler"}}
        apply({"apiVersion": "v1", "kind": "Pod", "metadata": metadata, "spec": spec})
    yield
    kubectl("delete", "pods", "--selector=app=filler", "--wait=false")


def test_a_bad_rollout_with_no_spare_gpu(service, no_spare_gpu):
    def is_whole():
        assert list(map(is_ready, service.workers())) == [True, True]

    old, revision = uids(service.workers()), revisions(service)
    with Traffic(service, clients=1):
        service.patch({"engine": NEVER_READY})
        assert "GiB" in service.wait_for_problem("RolledBack")
        eventually(is_whole)
    assert revisions(service) == revision
    assert len(uids(service.workers()) & old) == 1  # only one gave way


def test_a_rollout_with_no_spare_gpu(service, no_spare_gpu):
    before = len(service.events("MakingRoom"))
    with Traffic(service, clients=1):
        old = uids(service.workers())
        service.patch({"engine": {"kvTokens": 2048}})
        service.wait_until_replaced(old)
    assert len(service.events("MakingRoom")) > before
