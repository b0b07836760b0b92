"""The plan, by example and driven through random histories."""

from dataclasses import replace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tandem.config.service import ROLES, PoolSpec, ServiceSpec
from tandem_operator.plan import Pool, Start, Stop, Worker, plan, pools_of, replicas_within


def stopped(actions):
    return [action.id for action in actions if isinstance(action, Stop)]


def test_a_service_without_pools_gets_one_mixed_worker():
    assert plan(pools_of(ServiceSpec(model="m")), []) == [Start("mixed-0", "mixed", "")]


def test_workers_that_are_not_ready_yet_count():
    workers = [Worker("decode-0", "decode", "pending"), Worker("decode-1", "decode", "starting")]
    assert plan([Pool("decode", 2)], workers) == []


def test_a_replacement_does_not_take_the_id_of_a_worker_that_still_exists():
    workers = [Worker("decode-0", "decode", "stopping"), Worker("decode-1", "decode", "dead")]
    assert plan([Pool("decode", 1)], workers) == [
        Stop("decode-1", "it is dead"),
        Start("decode-2", "decode", ""),
    ]


def test_shrinking_stops_the_unready_and_then_the_youngest():
    workers = [
        Worker("young", "mixed", "ready", started=9),
        Worker("stuck", "mixed", "pending", started=1),
        Worker("old", "mixed", "ready", started=2),
    ]
    assert stopped(plan([Pool("mixed", 2)], workers)) == ["stuck"]
    assert set(stopped(plan([Pool("mixed", 1)], workers))) == {"stuck", "young"}


def test_an_old_worker_stops_for_each_new_one_that_is_ready():
    old = [Worker("a", "mixed", "ready", "v1", started=1), Worker("b", "mixed", "ready", "v1", started=2)]
    pools = [Pool("mixed", 2, "v2")]
    assert plan(pools, old) == [Start("mixed-0", "mixed", "v2"), Start("mixed-1", "mixed", "v2")]
    new = [Worker("mixed-0", "mixed", "ready", "v2"), Worker("mixed-1", "mixed", "pending", "v2")]
    assert plan(pools, old + new) == [Stop("b", "the spec has changed")]


def test_a_dropped_pool_serves_until_the_new_pools_are_ready():
    pools = [Pool("prefill", 1), Pool("decode", 1)]
    workers = [Worker("mixed-0", "mixed", "ready"), Worker("prefill-0", "prefill", "ready")]
    assert plan(pools, [*workers, Worker("decode-0", "decode", "starting")]) == []
    assert stopped(plan(pools, [*workers, Worker("decode-0", "decode", "ready")])) == ["mixed-0"]


@pytest.mark.parametrize(
    ("bounds", "replicas", "former_min", "expected"),
    [
        ((1, None), 5, 1, 5),
        ((1, None), 3, 3, 1),
        ((2, None), 5, 1, 5),
        ((4, None), 2, 1, 4),
        ((1, 3), 5, 1, 3),
    ],
)
def test_a_scaled_pool_keeps_its_size_within_new_bounds(bounds, replicas, former_min, expected):
    pool = PoolSpec(min_replicas=bounds[0], max_replicas=bounds[1])
    assert replicas_within(pool, replicas, former_min) == expected


revisions = st.sampled_from(["v1", "v2"])
states = st.sampled_from(["pending", "starting", "ready", "stopping", "dead"])
ids = st.sampled_from([f"{role}-{number}" for role in ROLES for number in range(4)])
any_pools = st.lists(
    st.builds(Pool, st.sampled_from(ROLES), st.integers(0, 3), revisions),
    min_size=1,
    unique_by=lambda p: p.role,
)
any_workers = st.lists(
    st.builds(Worker, ids, st.sampled_from(ROLES), states, revisions), unique_by=lambda w: w.id
)
NEXT_STATE = {"pending": "starting", "starting": "ready", "stopping": None}


@settings(derandomize=True, deadline=None, max_examples=200, database=None)
@given(any_pools, any_workers, st.randoms(use_true_random=False))
def test_from_any_state_it_converges_without_dipping_below_what_is_wanted(pools, found, random):
    def ready(role):
        return sum(w.role == role and w.state == "ready" for w in workers.values())

    workers = {worker.id: worker for worker in found}
    for _ in range(100):
        before = {role: ready(role) for role in ROLES}
        for action in plan(pools, list(workers.values())):
            if isinstance(action, Start):
                assert action.id not in workers
                workers[action.id] = Worker(action.id, action.role, "pending", action.revision)
            else:
                workers[action.id] = replace(workers[action.id], state="stopping")
        assert all(ready(pool.role) >= min(pool.replicas, before[pool.role]) for pool in pools)
        assert plan(pools, list(workers.values())) == []

        moving = [worker for worker in workers.values() if worker.state in NEXT_STATE]
        if not moving:
            break
        worker = workers.pop(random.choice(moving).id)
        if state := NEXT_STATE[worker.state]:
            workers[worker.id] = replace(worker, state=state)

    wanted = [(pool.role, pool.revision, "ready") for pool in pools for _ in range(pool.replicas)]
    assert sorted((w.role, w.revision, w.state) for w in workers.values()) == sorted(wanted)
