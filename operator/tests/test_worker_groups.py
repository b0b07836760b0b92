"""Workers of several GPUs and pods, and workers that lack a weight update: each is handled as one."""

from copy import deepcopy

import pytest
from pydantic import ValidationError
from test_operator_decisions import (
    IMAGES,
    START,
    due,
    ended,
    group,
    look,
    names,
    pool,
    reason_of,
    routers,
    spec_of,
    status,
    true_conditions,
    unschedulable,
    worker,
)

from tandem_operator.autoscaler import goal_of
from tandem_operator.kubernetes import scaler
from tandem_operator.kubernetes.changes import MAKING_ROOM
from tandem_operator.kubernetes.objects import LEADER, MEETS_AT, NODE, WEIGHTS
from tandem_operator.kubernetes.pods import GPU
from tandem_operator.kubernetes.rollout import target_of

WIDE = {"tp": 8, "pp": 2}
PAIR, NEXT = spec_of(engine=WIDE), spec_of(engine=WIDE | {"maxRunning": 7})
FIRST, SECOND = {"chat-mixed-0", "chat-mixed-0-1"}, {"chat-mixed-1", "chat-mixed-1-1"}


def with_metadata(pod, **fields):
    return pod | {"metadata": pod["metadata"] | fields}


@pytest.mark.parametrize(
    ("engine", "gpus_per_node", "shape"),
    [
        ({"tp": 4, "dp": 2, "ep": 8}, 8, ["8"]),
        ({"dp": 16, "ep": 16}, 8, ["8", "8"]),
        ({"tp": 4, "pp": 3}, 8, ["6", "6"]),
        ({"tp": 8}, 4, ["4", "4"]),
        ({"pp": 3}, 2, ["1", "1", "1"]),
    ],
)
def test_ranks_are_spread_evenly_over_the_fewest_pods(engine, gpus_per_node, shape):
    pods = group(spec_of(engine=engine, mixed={"gpusPerNode": gpus_per_node}))
    containers = [pod["spec"]["containers"][0] for pod in pods]
    assert [each["resources"]["limits"][GPU] for each in containers] == shape
    assert (f"--nodes={len(shape)}" in containers[0]["args"]) == (len(shape) > 1)


def test_the_other_pods_know_the_first_by_the_name_that_the_workers_service_gives_it():
    found = due(PAIR, pool(PAIR))
    first, second = (found["create", "Pod", name] for name in sorted(FIRST))
    listing = found["apply", "Service", first["spec"]["subdomain"]]["spec"]
    assert (
        listing["publishNotReadyAddresses"]
        and listing["selector"].items() <= first["metadata"]["labels"].items()
    )
    meets_at = f"{first['spec']['hostname']}.{first['spec']['subdomain']}.ai.svc"
    assert second["metadata"]["annotations"].items() >= {NODE: "1", MEETS_AT: meets_at}.items()
    assert first["metadata"]["annotations"][NODE] == "0" and LEADER not in first["metadata"]["labels"]


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"engine": {"tp": 2, "ep": 3}}, "engine.ep"),
        ({"engine": {"tp": 256, "dp": 1024}}, "32768 nodes"),
        ({"engine": WIDE, "gpuBudget": 15}, "at least 16"),
        ({"engine": WIDE, "gpuBudget": 15, "mixed": {"minReplicas": 0}}, "GPUs of one worker"),
    ],
)
def test_a_sharding_that_cannot_run_is_refused(fields, cause):
    with pytest.raises(ValidationError, match=cause):
        spec_of(**fields)


def test_a_group_is_one_worker_and_ready_only_when_whole():
    first, second = group(PAIR)
    whole = status(PAIR, *routers(PAIR), first, second)
    assert whole["workers"] == "1/1" and "Ready" in true_conditions(whole)
    assert not names(due(PAIR, pool(PAIR), first, second), "create")
    for rest in ([second | {"status": {}}], [], [second | {"status": ended(78, "tandem: error: too small")}]):
        broken = status(PAIR, *routers(PAIR), first, *rest, former=whole)
        assert broken["workers"] == "0/1" and "Ready" not in true_conditions(broken)
    assert reason_of(broken, "Degraded") == "SetupFailed"


@pytest.mark.parametrize("lost", [0, 1])
@pytest.mark.parametrize("how", ["evicted", "failed", "gone"])
def test_a_group_that_loses_any_pod_is_replaced_whole(lost, how):
    pods = group(PAIR)
    pod = pods.pop(lost)
    remains = {
        "evicted": [with_metadata(pod, deletionTimestamp=START.isoformat())],
        "failed": [pod | {"status": {"phase": "Failed"}}],
        "gone": [],
    }
    found = due(PAIR, pool(PAIR), *pods, *remains[how], age=60)
    assert names(found, "delete") == (FIRST if how == "failed" else {pods[0]["metadata"]["name"]})
    assert names(found, "create") == SECOND


def test_an_old_group_stops_whole_and_only_when_all_of_the_new_one_is_ready():
    old, (first, second) = [pool(PAIR), *routers(PAIR), *group(PAIR)], group(NEXT, "mixed-1")
    assert names(due(NEXT, *old), "create") == SECOND
    assert not names(due(NEXT, *old, first, second | {"status": {}}), "delete")
    assert names(due(NEXT, *old, first, second), "delete") == FIRST


def test_an_old_group_gives_way_when_one_pod_of_the_new_fits_no_node():
    first, second = deepcopy(group(NEXT, "mixed-1", {}))
    first["spec"]["nodeName"] = "a"
    found = due(
        NEXT, pool(PAIR), *routers(PAIR), *group(PAIR), first, second | {"status": unschedulable()}, age=10
    )
    assert names(found, "delete") == FIRST
    assert [change["why"] for change in found.values()].count(MAKING_ROOM) == 1


def test_a_pools_groups_get_their_nodes_one_after_another_and_within_the_gpu_budget():
    def created(budget, *pods):
        spec = spec_of(engine=WIDE, gpuBudget=budget, scaling="external")
        return names(due(spec, pool(spec, replicas=2), *pods), "create")

    waiting = group(PAIR, status={})
    placed = [pod | {"spec": pod["spec"] | {"nodeName": "a"}} for pod in waiting]
    assert created(32) == FIRST
    assert not created(32, placed[0], waiting[1])
    assert (created(32, *placed), created(31, *placed)) == (SECOND, set())
    limits = goal_of(spec_of(engine=WIDE, gpuBudget=40)).pools["mixed"]
    assert (limits.gpus, limits.most) == (16, 2)


def test_in_a_rollout_the_groups_of_two_pools_do_not_wait_for_the_same_nodes():
    old = spec_of(prefill={}, decode={}, engine=WIDE)
    new = spec_of(prefill={}, decode={}, engine=WIDE | {"maxRunning": 7})
    pools = pool(old, "prefill"), pool(old, "decode")
    assert len(names(due(new, *pools), "create")) == 4
    found = due(new, *pools, *group(old, "prefill-0"), *group(old, "decode-0"))
    assert names(found, "create") == {"chat-prefill-1", "chat-prefill-1-1"}


def test_the_disruption_budget_counts_every_pod_of_the_groups():
    def budget(**fields):
        return due(spec_of(**fields))["apply", "PodDisruptionBudget", "chat-workers"]["spec"]

    assert budget(prefill={}, decode={"minReplicas": 2, "engine": WIDE})["minAvailable"] == 4
    assert budget(engine={"tp": 8})["maxUnavailable"] == 1


def test_only_data_parallel_workers_open_their_other_ports_to_routers_and_the_operator():
    def trusted(spec, *pods):
        return due(spec, *pods)["apply", "NetworkPolicy", "chat-workers"]["spec"]["ingress"][0]["from"]

    replicated = spec_of(engine={"dp": 2})
    assert len(trusted(PAIR)) == 1
    _, router, operator = trusted(replicated)
    assert (
        router["podSelector"]["matchLabels"].items() <= routers(replicated)[1]["metadata"]["labels"].items()
    )
    assert operator["namespaceSelector"]["matchLabels"] == {"kubernetes.io/metadata.name": "tandem-system"}
    assert trusted(PAIR, worker(replicated)) == trusted(replicated)


PLAIN, CHANGED = spec_of(), spec_of(engine={"maxRunning": 7})


def weights(pod, mark):
    return with_metadata(pod, annotations=pod["metadata"]["annotations"] | {WEIGHTS: mark})


def test_a_rollout_keeps_the_workers_that_have_a_weight_update_until_the_new_ones_have_one():
    old, new = [pool(PLAIN), *routers(PLAIN), weights(worker(PLAIN), "updated")], worker(CHANGED, "mixed-1")
    assert not names(due(CHANGED, *old, new, age=7200), "delete")
    assert true_conditions(status(CHANGED, *old, new)) == {"Ready", "Progressing"}  # it may yet catch up
    waiting = status(CHANGED, *old, new, age=120)
    assert true_conditions(waiting) == {"Ready", "Progressing", "Degraded"}
    assert reason_of(waiting, "Degraded") == "Outdated"
    assert names(due(CHANGED, *old, weights(new, "updated")), "delete") == {"chat-mixed-0"}


def test_a_weight_update_does_not_hold_up_another_model():
    other = spec_of(model="org/new")
    objects = pool(PLAIN), *routers(other), weights(worker(PLAIN), "updated"), worker(other, "mixed-1")
    assert names(due(other, *objects), "delete") == {"chat-mixed-0"}


def test_an_outdated_worker_is_retired_first_and_alone_is_not_ready():
    objects = pool(PLAIN), worker(PLAIN), weights(worker(PLAIN, "mixed-1"), "updated")
    assert names(due(PLAIN, *objects, costs={"chat-mixed-0": 9}), "delete") == {"chat-mixed-0"}
    alone = status(PLAIN, *routers(PLAIN), weights(worker(PLAIN), "outdated"), age=120)
    assert "Ready" not in true_conditions(alone) and reason_of(alone, "Ready") == "Outdated"


def test_memory_is_asked_for_each_rank_and_each_host_cache_of_a_pod():
    (pod,) = group(spec_of(engine={"tp": 2, "dp": 2, "hostCacheGb": 10}))
    assert pod["spec"]["containers"][0]["resources"]["requests"]["memory"] == f"{2 * 10 + 4 * 6}Gi"


def test_a_pool_with_a_weight_update_does_not_go_to_zero():
    def least(pod):
        observed = look([pod], None, 0)
        return scaler._goal(target_of(spec, observed, IMAGES), observed).pools["mixed"].least

    spec = spec_of(mixed={"minReplicas": 0})
    assert (least(worker(spec)), least(weights(worker(spec), "updated"))) == (0, 1)


@pytest.mark.parametrize(("router", "count"), [({}, 2), ({"maxReplicas": 1}, 1), ({"replicas": 1}, 1)])
def test_a_service_has_a_router_to_spare_unless_told_otherwise(router, count):
    assert due(spec_of(router=router))["apply", "Deployment", "chat-router"]["spec"]["replicas"] == count
