"""What the API server cannot know to be wrong shows as one message in the service's conditions."""

import pytest
from kube import get, kubectl


def worker(**fields):
    return {"podTemplate": {"spec": {"containers": [{"name": "worker", **fields}]}}}


def test_a_missing_model(create):
    service = create("missing", model="pvc://models/absent")
    message = service.wait_for_problem("SetupFailed")
    assert message.endswith("model folder '/mnt/model/absent' does not exist")
    ready = service.conditions()["Ready"]
    assert (ready["status"], ready["reason"]) == ("False", "SetupFailed")


def test_an_unsupported_architecture(create):
    message = create("strange", model="pvc://models/strange").wait_for_problem("SetupFailed")
    assert "mamba" in message.lower() and "llama" in message.lower()  # what it is, and what would work
    assert "\n" not in message


def test_too_little_memory_for_the_cache(create, tiny_spec):
    service = create("greedy", engine=tiny_spec["engine"] | {"kvTokens": 10**12})
    message = service.wait_for_problem("SetupFailed")
    assert message.startswith("mixed worker: ") and "GiB" in message
    assert "\n" not in message


def test_a_worker_killed_for_memory(create):
    service = create("starved", mixed=worker(resources={"limits": {"memory": "48Mi"}}))
    assert "spec.mixed.podTemplate" in service.wait_for_problem("OutOfMemory")


@pytest.mark.parametrize(
    ("pool", "reason", "cause"),
    [
        (
            worker(resources={"limits": {"nvidia.com/gpu": 99}}),
            "Unschedulable",
            "Insufficient nvidia.com/gpu",
        ),
        (
            worker(image="localhost/absent:1", imagePullPolicy="Never"),
            "ImagePullFailed",
            "localhost/absent:1",
        ),
        (worker(envFrom=[{"secretRef": {"name": "absent"}}]), "CannotStart", 'secret "absent" not found'),
        (worker(resorces={}), "ChildRefused", "spec.containers[0].resorces"),
        ({"engine": {"maxModelLen": 8192}}, "InvalidSpec", "kvTokens must be at least maxModelLen"),
    ],
)
def test_a_worker_that_cannot_start(create, pool, reason, cause):
    assert cause in create(reason.lower(), mixed=pool).wait_for_problem(reason)


def test_a_gateway_in_a_cluster_without_the_gateway_api(create):
    if get("crd", "httproutes.gateway.networking.k8s.io"):
        pytest.skip("this cluster has the Gateway API")
    service = create("routed", gateway={"name": "public", "host": "a.example.com"}, mixed={"minReplicas": 0})
    assert "the cluster has no Gateway API" in service.wait_for_problem("ChildRefused")
    assert service.children("deployments")


def test_an_object_that_has_a_childs_name_is_left_alone(create):
    kubectl("create", "service", "clusterip", "taken", "--tcp=5432")
    before = get("service", "taken")
    service = create("taken", mixed={"minReplicas": 0})
    assert "Service taken: another object has that name" in service.wait_for_problem("ChildRefused")
    assert get("service", "taken") == before
