"""The autoscaler with real pods and a real Prometheus, under streaming load. The tests form one story."""

import json
import re
import sys
from datetime import UTC, datetime, timedelta

import prometheus
import pytest
from kube import NAMESPACE, condition_of, eventually, get, is_ready, kubectl, name_of, run, uids
from traffic import Served, Traffic, answer_of

pytestmark = pytest.mark.beside_others

BUSY = 8  # clients, for workers that run two requests at once


@pytest.fixture(scope="module")
def sleeper(request, tiny_spec):
    service = Served(
        "sleeper", tiny_spec | {"mixed": {"minReplicas": 0}, "gpuBudget": 1}, request.config.option.ingress
    )
    yield service
    service.delete()


@pytest.fixture(scope="module")
def service(request, tiny_spec):
    spec = {"engine": tiny_spec["engine"] | {"maxRunning": 2}, "prefill": {"minReplicas": 2}, "decode": {}}
    service = Served("swings", tiny_spec | spec, request.config.option.ingress)
    yield service
    service.delete()


def size(pool):
    return get("workerpool", pool)["spec"]["replicas"]


def roles_at_the_router(service):
    return sorted(w["role"] for w in service.router_json("/admin/workers") if w["state"] == "ready")


def test_a_request_to_a_service_with_no_worker(sleeper, service):
    sleeper.wait_until_routed()
    assert sleeper.conditions()["Ready"]["reason"] == "Asleep" and not sleeper.workers()
    assert sleeper.stream() == answer_of("llama")
    sleeper.wait_for_event("Scaled", "mixed grows from 0 to 1")


def test_one_pool_short_and_the_other_with_room(service):
    def has_flipped():
        assert roles_at_the_router(service) == ["decode", "decode", "prefill"]
        assert len(service.workers(role="decode")) == 2

    def load_is_known():
        """In two scrapes. Or the prefill pool would shrink before the decode pool had asked for a worker."""
        assert prometheus.query(
            'sum_over_time(tandem_worker_running_requests{pod="swings-decode-0"}[1m]) > 2'
        )

    def has_been_watched():
        """A pool gives no worker away until it has been watched for a third of a pod's start."""
        for pod in service.workers(role="prefill"):
            born = datetime.fromisoformat(pod["metadata"]["creationTimestamp"])
            ready = datetime.fromisoformat(condition_of(pod, "Ready")["lastTransitionTime"])
            assert datetime.now(UTC) - ready > (ready - born) / 3 + timedelta(seconds=15)

    service.wait_until_routed()
    before = uids(service.workers())
    with Traffic(service, BUSY):
        eventually(load_is_known)
        eventually(has_been_watched)
        service.patch({"prefill": {"minReplicas": 1, "maxReplicas": 2}, "decode": {"maxReplicas": 2}})
        service.wait_for_event("RoleChanged", "from prefill")
        eventually(has_flipped)
    assert uids(service.workers()) == before  # no pod was started, and none loaded anything again
    for pod in service.workers(role="decode"):
        assert pod["metadata"]["ownerReferences"][0]["name"] == "swings-decode"
        assert pod["status"]["containerStatuses"][0]["restartCount"] == 0


def test_more_load_than_a_pool_can_take_and_then_prometheus_down(service):
    def has_grown():
        assert roles_at_the_router(service).count("decode") == 3

    with Traffic(service, BUSY):
        service.patch({"prefill": {"maxReplicas": 1}, "decode": {"maxReplicas": 3}})
        reason = service.wait_for_event("Scaled", "decode grows from 2 to 3")
        assert re.search(r"needs \d+\.\d now", reason)
        # A single query that is slow has the operator read the pods for that round.
        assert any("metrics from Prometheus" in each for each in [reason, *service.events("RoleChanged")])
        prometheus.stop()
        eventually(has_grown)
        service.wait_for_event("PrometheusUnusable", "cannot be read")
        assert size("swings-decode") == 3


def test_load_that_falls_while_prometheus_is_down(service):
    def has_shrunk():
        shrunk = re.compile(r"decode shrinks from 3 to \d: .*metrics from the pods")
        assert any(map(shrunk.match, service.events("Scaled")))

    def one_is_left():
        assert list(map(is_ready, service.workers(role="decode"))) == [True]

    try:
        with Traffic(service, clients=1, pause=2):
            eventually(has_shrunk, timeout=600)
            # Whether it keeps a second worker depends on how often a sample catches the stream.
            service.patch({"gpuBudget": 2})
            eventually(one_is_left)
            service.wait_until_settled()
    finally:
        prometheus.start()


def test_tandem_status_shows_pools_queues_hit_rates_and_decisions(service):
    for _ in range(3):  # whichever worker is left, it has now seen the same prompt again
        service.stream()
    command = (sys.executable, "-m", "tandem", "status", "--service", f"{NAMESPACE}/swings")
    decision = service.get()["status"]["decisions"][-1]["message"]
    assert decision in run(*command)
    pools = json.loads(run(*command, "--json"))["pools"]
    assert [(pool["role"], pool["ready"], pool["waiting"]) for pool in pools] == [
        ("prefill", 1, 0),
        ("decode", 1, 0),
    ]
    assert pools[1]["hit_rate"] > 0


def test_a_manual_edit_of_a_pools_size(service):
    before = uids(service.workers())
    kubectl("scale", "workerpool", "swings-decode", "--replicas=3")
    service.wait_for_event("EditUndone", "swings-decode was scaled to 3")
    assert size("swings-decode") == 1 and uids(service.workers()) == before


def test_a_role_changed_behind_the_operators_back(service):
    def is_undone():
        assert roles_at_the_router(service) == ["decode", "prefill"]

    (pod,) = service.workers(role="prefill")
    flip = "from tandem.protocol.commands import call; call('127.0.0.1', 8000, 'role', {'role': 'mixed'}, 30)"
    kubectl("exec", name_of(pod), "--", "python", "-c", flip)
    service.wait_for_event("EditUndone", f"{name_of(pod)} was mixed")
    eventually(is_undone)
    service.delete()


def test_no_request_for_long_and_then_one(sleeper):
    def is_asleep():
        assert not sleeper.workers() and sleeper.conditions()["Ready"]["reason"] == "Asleep"

    eventually(is_asleep, timeout=600)
    sleeper.wait_for_event("Scaled", "mixed shrinks from 1 to 0: no request for")
    assert sleeper.stream() == answer_of("llama")


def test_a_rollout_of_another_model_onto_the_only_gpu(sleeper, tiny_spec):
    def replaced():
        workers = sleeper.workers()
        if len(workers) > 1 and tiny_spec["engine"]["device"] != "cpu":
            pytest.fail("the service holds more GPUs than its budget")
        assert traffic.answers[-1] == answer_of("qwen2")

    with Traffic(sleeper, clients=1, families=("llama", "qwen2")) as traffic:
        sleeper.patch({"model": "pvc://models/other"})
        eventually(replaced)


def test_a_model_that_fails_on_the_only_gpu(sleeper, tiny_spec):
    if tiny_spec["engine"]["device"] == "cpu":
        pytest.skip("the workers ask for no GPU")

    def routers_are_back():
        assert [pod["spec"]["containers"][0]["args"][-1] for pod in sleeper.routers()] == ["/mnt/model/other"]

    with Traffic(sleeper, clients=1, families=("qwen2",)):
        sleeper.wait_until_settled()
        before = uids(sleeper.workers())
        sleeper.patch({"model": "pvc://models/strange"})
        assert "mamba" in sleeper.wait_for_problem("RolledBack").lower()
        eventually(routers_are_back)
    assert not uids(sleeper.workers()) & before  # it had given way
