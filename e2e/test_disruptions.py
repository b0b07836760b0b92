"""Two workers under streaming load, and all that can befall them. Each test ends with the service whole."""

import contextlib

import pytest
from kube import (
    Refused,
    eventually,
    evict,
    get,
    is_ready,
    kubectl,
    uids,
    wait_until_one_may_go,
)
from traffic import NEVER_READY, Served, Traffic, answer_of

pytestmark = pytest.mark.beside_others


@pytest.fixture(scope="module")
def service(request, tiny_spec):
    # Nothing in a container can kill its process 1, which the worker would otherwise be.
    pool = {"minReplicas": 2, "podTemplate": {"spec": {"shareProcessNamespace": True}}}
    service = Served("steady", tiny_spec | {"mixed": pool, "router": {}}, request.config.option.ingress)
    try:
        service.wait_until_routed()
        yield service
    finally:
        service.delete()


def test_a_router_evicted(service):
    def is_gone():
        assert not uids(service.routers()) & uids([first])

    first, _ = service.routers()
    wait_until_one_may_go("steady-routers", of=2)
    with Traffic(service, clients=2):
        evict(first)
        eventually(is_gone)
        service.patch({"router": {"replicas": 1}})  # which spares the later tests a start


def test_a_pod_evicted(service):
    service.wait_until_settled()
    first, second = service.workers()
    wait_until_one_may_go("steady-workers", of=2)
    with Traffic(service, clients=2):
        evict(first)
        with pytest.raises(Refused, match="disruption budget"):
            evict(second)
        service.wait_until_replaced(uids([first]))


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
        service.wait_until_replaced(old)
    assert (traffic.answers[0], traffic.answers[-1]) == (answer_of("llama"), answer_of("qwen2"))
