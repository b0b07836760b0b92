"""Two workers under streaming load, and all that can befall them. Each test ends with the service whole."""

import contextlib
import json

import pytest
from kube import (
    NAMESPACE,
    OPERATOR_NAMESPACE,
    OPERATOR_PODS,
    Refused,
    apply,
    eventually,
    get,
    is_ready,
    kubectl,
    name_of,
    uids,
)
from traffic import Served, Traffic, answer_of

GPU = "nvidia.com/gpu"
NEVER_READY = {"kvTokens": 10**12}


@pytest.fixture(scope="module")
def service(request, tiny_spec):
    # Nothing in a container can kill its process 1, which the worker would otherwise be.
    pool = {"minReplicas": 2, "podTemplate": {"spec": {"shareProcessNamespace": True}}}
    service = Served("steady", tiny_spec | {"mixed": pool}, request.config.option.ingress)
    try:
        service.wait_until_routed()
        yield service
    finally:
        service.delete()


def evict(pod):
    eviction = {"apiVersion": "policy/v1", "kind": "Eviction", "metadata": {"name": name_of(pod)}}
    path = f"/api/v1/namespaces/{NAMESPACE}/pods/{name_of(pod)}/eviction"
    kubectl("create", f"--raw={path}", "--filename=-", stdin=json.dumps(eviction).encode())


def wait_until_replaced(service, old):
    def replaced():
        assert not uids(service.workers()) & old

    eventually(replaced)
    service.wait_until_settled()


def revisions(service):
    args = (arg for pod in service.workers() for arg in pod["spec"]["containers"][0]["args"])
    return {arg for arg in args if arg.startswith("--revision=")}


def test_a_pod_evicted(service):
    def one_may_go():
        assert get("pdb", "steady-workers")["status"]["disruptionsAllowed"] == 1

    first, second = service.workers()
    eventually(one_may_go)
    with Traffic(service, clients=2):
        evict(first)
        with pytest.raises(Refused, match="disruption budget"):
            evict(second)
        wait_until_replaced(service, uids([first]))


def test_a_pod_killed(service):
    def kill_a_busy_one():
        busy = [worker for worker in service.router_json("/admin/workers") if worker["running"]]
        assert busy
        with contextlib.suppress(Refused):  # the command may die with its container
            kubectl("exec", busy[0]["id"], "--", "kill", "-9", str(busy[0]["pid"]))
        return busy[0]["id"]

    with Traffic(service, clients=3):
        killed = eventually(kill_a_busy_one)

        def is_back():
            pod = get("pod", killed)
            assert pod["status"]["containerStatuses"][0]["restartCount"] == 1 and is_ready(pod)

        eventually(is_back)
        service.wait_until_settled()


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
        wait_until_replaced(service, old)
    assert uids(service.workers()) >= begun - old
    assert all("--max-running=7" in pod["spec"]["containers"][0]["args"] for pod in service.workers())


def test_a_bad_rollout(service):
    old = uids(service.workers())
    with Traffic(service, clients=1):
        service.patch({"engine": NEVER_READY})
        assert "GiB" in service.wait_for_problem("SetupFailed")
        assert service.conditions()["Ready"]["status"] == "True"
        assert "GiB" in service.wait_for_event("SetupFailed")
        service.patch({"engine": {"kvTokens": 4096}})
        service.wait_until_settled()
    assert uids(service.workers()) == old


def test_a_rollout_of_another_model(service):
    assert answer_of("llama") != answer_of("qwen2")
    with Traffic(service, clients=1, families=("llama", "qwen2")) as traffic:
        old = uids(service.workers())
        service.patch({"model": "pvc://models/other"})
        wait_until_replaced(service, old)
    assert (traffic.answers[0], traffic.answers[-1]) == (answer_of("llama"), answer_of("qwen2"))


@pytest.fixture(scope="module")
def no_spare_gpu(request, service):
    """Pods of ours take every GPU that is free."""
    if request.config.option.device == "cpu":
        pytest.skip("the workers ask for no GPU")
    pods = get("pods", "--all-namespaces")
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
    with Traffic(service, clients=1, families=("llama", "qwen2")):
        service.patch({"engine": NEVER_READY})
        assert "GiB" in service.wait_for_problem("RolledBack")
        eventually(is_whole)
    assert revisions(service) == revision
    assert len(uids(service.workers()) & old) == 1  # only one gave way


def test_a_rollout_with_no_spare_gpu(service, no_spare_gpu):
    before = len(service.events("MakingRoom"))
    with Traffic(service, clients=1, families=("llama", "qwen2")):
        old = uids(service.workers())
        service.patch({"engine": {"kvTokens": 2048}})
        wait_until_replaced(service, old)
    assert len(service.events("MakingRoom")) > before
