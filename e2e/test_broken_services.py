"""What the API server cannot know to be wrong shows as one message in the service's conditions."""

import pytest
from kube import Service, get, kubectl

pytestmark = pytest.mark.beside_others


def worker(**fields):
    return {"mixed": {"podTemplate": {"spec": {"containers": [{"name": "worker", **fields}]}}}}


CANNOT_START = {
    "Unschedulable": (worker(resources={"limits": {"nvidia.com/gpu": 99}}), "Insufficient nvidia.com/gpu"),
    "ImagePullFailed": (worker(image="localhost/absent:1", imagePullPolicy="Never"), "localhost/absent:1"),
    "CannotStart": (worker(envFrom=[{"secretRef": {"name": "absent"}}]), 'secret "absent" not found'),
    "ChildRefused": (worker(resorces={}), "spec.containers[0].resorces"),
    "InvalidSpec": ({"mixed": {"engine": {"maxModelLen": 8192}}}, "kvTokens must be at least maxModelLen"),
}


@pytest.fixture(scope="module")
def services(tiny_spec):
    """All at once, so that none may hold up another. Only one has a router: a start costs seconds."""
    changes = {reason.lower(): change for reason, (change, _) in CANNOT_START.items()} | {
        "missing": {"model": "pvc://models/absent", "router": tiny_spec["router"]},
        "strange": {"model": "pvc://models/strange"},
        "greedy": {"engine": tiny_spec["engine"] | {"kvTokens": 10**12}},
        "starved": worker(resources={"limits": {"memory": "48Mi"}}),
        "routed": {"gateway": {"name": "public", "host": "a.example.com"}, "mixed": {"minReplicas": 0}},
        "taken": {"mixed": {"minReplicas": 0}},
    }
    gated = {"replicas": 1, "podTemplate": {"spec": {"schedulingGates": [{"name": "e2e/never"}]}}}
    kubectl("create", "service", "clusterip", "taken", "--tcp=5432")
    usual = tiny_spec | {"router": gated, "engine": tiny_spec["engine"] | {"device": "cpu"}}
    made = {name: Service(name, usual | change) for name, change in changes.items()}
    yield made
    kubectl("delete", "inferenceservices", *made, "--ignore-not-found")


def test_a_missing_model(services):
    service = services["missing"]
    message = service.wait_for_problem("SetupFailed")
    assert message.endswith("model folder '/mnt/model/absent' does not exist")
    ready = service.conditions()["Ready"]
    assert (ready["status"], ready["reason"]) == ("False", "SetupFailed")
    service.delete()  # or its pods would start again and again


def test_an_unsupported_architecture(services):
    message = services["strange"].wait_for_problem("SetupFailed")
    assert message.startswith("mixed worker: MambaForCausalLM ") and "cannot run it: " in message
    assert "\n" not in message
    services["strange"].delete()


def test_too_little_memory_for_the_cache(services):
    message = services["greedy"].wait_for_problem("SetupFailed")
    assert message.startswith("mixed worker: ") and "GiB" in message
    assert "\n" not in message


def test_a_worker_killed_for_memory(services):
    assert "spec.mixed.podTemplate" in services["starved"].wait_for_problem("OutOfMemory")


@pytest.mark.parametrize("reason", CANNOT_START)
def test_a_worker_that_cannot_start(services, reason):
    assert CANNOT_START[reason][1] in services[reason.lower()].wait_for_problem(reason)


def test_a_gateway_in_a_cluster_without_the_gateway_api(services):
    if get("crd", "httproutes.gateway.networking.k8s.io"):
        pytest.skip("this cluster has the Gateway API")
    assert "the cluster has no Gateway API" in services["routed"].wait_for_problem("ChildRefused")
    assert services["routed"].children("deployments")


def test_an_object_that_has_a_childs_name_is_left_alone(services):
    assert "Service taken: another object has that name" in services["taken"].wait_for_problem("ChildRefused")
    theirs = get("service", "taken")
    assert [port["port"] for port in theirs["spec"]["ports"]] == [5432]
    assert "ownerReferences" not in theirs["metadata"] and theirs["metadata"]["labels"] == {"app": "taken"}
