"""The autoscaler's decisions: on simulated workers under real load, and on a real service's metrics."""

import math
import time
from dataclasses import dataclass, replace

import httpx
import msgspec
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from service import serve
from tandem.config.service import ServiceSpec
from tandem_operator.autoscaler import (
    METRICS,
    Decision,
    Memory,
    Pod,
    Sample,
    decide,
    goal_of,
    parse_sample,
    sample_of,
)
from tandem_operator.autoscaler.outlook import FIRST_MARGIN, look_ahead
from tandem_operator.autoscaler.sharing import Claim, flip
from tandem_operator.simulator import timing
from tandem_operator.simulator.replay import Order, replay
from tandem_operator.simulator.scenario import Requests, Scenario
from tiny_models import tiny_model

POOL = {"minReplicas": 1, "maxReplicas": 32}
SLO = {"ttft": "500ms", "tpot": "30ms"}


def spec_of(**fields):
    return ServiceSpec.model_validate({"model": "m", "slo": SLO} | fields)


SPLIT, MIXED = spec_of(prefill=POOL, decode=POOL), spec_of(mixed=POOL)


def load(*phases):
    """Each phase is (seconds, requests a second, prompt tokens, output tokens)."""
    rng, start, columns = np.random.default_rng(0), 0, []
    for seconds, rate, prompt, output in phases:
        count = round(seconds * rate)
        at = start + np.sort(rng.uniform(0, seconds, count))
        columns.append((at, *(rng.integers(mean // 2, mean * 3 // 2, count) for mean in (prompt, output))))
        start += seconds
    return Requests(*map(np.concatenate, zip(*columns, strict=True)))


def quiet(seconds):
    """A phase with no request, and one after it so that the run lasts."""
    return (seconds, 0, 2, 2), (1, 1, 100, 10)


@dataclass
class Story:
    run: object
    decisions: dict[float, Decision]

    def sizes(self, role, since=0, until=math.inf):
        return [one.replicas[role] for at, one in self.decisions.items() if since <= at <= until]

    def said(self, words):
        return any(words in reason for one in self.decisions.values() for reason in one.reasons.values())

    @property
    def flips(self):
        return [flip for one in self.decisions.values() for flip in one.flips]


def play(spec, requests, first, see=lambda pod, now: pod, obey=True, start=60.0):
    """`see` is what becomes of each pod on its way to the autoscaler. Without `obey`, new pods never come."""
    memory, sizes, decisions = Memory(), dict(first), {}

    def policy(_, pods, now):
        nonlocal memory, sizes
        pods = [see(pod, now) for pod in pods]
        if not obey:
            pods += [Pod(f"{r}-p{n}", r, "pending") for r in first for n in range(sizes[r] - first[r])]
        decision = decisions[now] = decide(goal_of(spec), sizes, pods, memory, now)
        memory, sizes = decision.memory, decision.replicas
        return (
            Order({r: sizes[r] for r in first}, decision.flips, decision.drain_cost) if obey else Order(first)
        )

    return Story(replay(Scenario(requests, spec, start), first, policy), decisions)


def attainment_after(story, seconds):
    return 1 - story.run.missed[story.run.scenario.requests.at > seconds].mean()


@pytest.mark.parametrize("spec", [SPLIT, MIXED], ids=["split", "mixed"])
def test_pools_grow_to_hold_the_slo_and_shrink_when_the_load_goes(spec):
    story = play(spec, load((420, 40, 3000, 200), (200, 2, 500, 50)), dict.fromkeys(spec.pools(), 1))
    assert attainment_after(story, 240) > 0.99
    work = sum(part[story.run.scenario.requests.at < 420].sum() for part in story.run.scenario.work) / 420
    assert sum(story.sizes(role, until=415)[-1] for role in spec.pools()) <= 2 * work + 1
    assert all(story.sizes(role)[-1] == 1 for role in spec.pools())
    assert story.said("grows from 1 to") and story.said("shrinks from") and story.said(" ms of 30 allowed")


def test_with_no_slo_queues_stay_short():
    story = play(spec_of(mixed=POOL, slo=None), load((400, 30, 3000, 100)), {"mixed": 1})
    assert np.percentile(story.run.ttft[story.run.scenario.requests.at > 240], 99) < 1


def test_a_tighter_tpot_gets_more_workers_and_an_impossible_one_is_named():
    stories = [
        play(spec_of(mixed=POOL, slo={"tpot": tpot}), load((300, 15, 1000, 400)), {"mixed": 2})
        for tpot in ("50ms", "12ms", "2ms")
    ]
    loose, tight, impossible = (story.sizes("mixed")[-1] for story in stories)
    assert loose < tight <= impossible < 16
    assert stories[2].said("no number of workers can meet")


def test_a_steady_load_does_not_flap():
    story = play(SPLIT, load((1500, 30, 3000, 300)), {"prefill": 4, "decode": 3})
    assert story.run.attainment > 0.99
    assert story.run.started <= 3


def test_capacity_and_start_time_are_learned():
    story = play(
        SPLIT, load((200, 20, 1000, 300), (200, 40, 1000, 300)), {"prefill": 2, "decode": 2}, start=25
    )
    memory = list(story.decisions.values())[-1].memory
    assert memory.start_seconds["decode"] == 25
    assert memory.pools["prefill"].cost.prompt_token == pytest.approx(timing.TOKEN_SECONDS, rel=0.15)
    assert memory.pools["decode"].cost.fixed == pytest.approx(0.006, rel=0.2)
    assert msgspec.json.decode(msgspec.json.encode(memory), type=Memory) == memory


def test_a_ramp_is_met_by_looking_ahead():
    ramp = load(*[(20, 10 + 2 * step, 4000, 20) for step in range(30)])
    story = play(
        spec_of(prefill=POOL, decode=POOL, router={"split": "always"}), ramp, {"prefill": 3, "decode": 1}
    )
    assert story.run.attainment > 0.99


def test_a_surge_is_expected_to_go_on_and_a_level_that_has_settled_is_not():
    history, forecasts = (), []
    for place, demand in enumerate([4.0] * 30 + [4.5, 5.0] + [5.0] * 12):
        outlook = look_ahead(history, demand, now=5.0 * place, start=60.0)
        history = outlook.history
        forecasts.append(outlook.forecast)
    assert forecasts[29] == 4 and forecasts[31] > 5.5 and forecasts[-1] == pytest.approx(5, abs=0.25)


def test_room_on_the_decode_workers_stands_in_for_prefill_margin_only_where_prompts_can_go_there():
    def mean_size(split):
        spec = spec_of(prefill=POOL, decode=POOL, router={"split": split})
        story = play(spec, load((200, 20, 4000, 10)), {"prefill": 6, "decode": 1})
        assert story.run.attainment > 0.99
        return np.mean(story.sizes("prefill", 100))

    assert mean_size("auto") < mean_size("always")


SHIFT = load((200, 15, 500, 1500), (200, 15, 10_000, 20))


def test_a_worker_flips_to_the_pool_that_is_short():
    story = play(SPLIT, SHIFT, {"prefill": 1, "decode": 5})
    assert story.flips and {flip.role for flip in story.flips} == {"prefill"}
    assert story.said("it takes decode-") and story.said("to prefill")


def test_a_pool_gives_up_its_margin_only_to_one_that_is_overloaded():
    def flips(decode_level):
        claims = {
            "prefill": Claim(9, 9, 9, 6.0, list("abcdefghi"), "", may_give=True),
            "decode": Claim(3, 6, 6, decode_level, list("xyz"), ""),
        }
        return len(flip(goal_of(SPLIT), claims))

    assert [flips(2.0), flips(3.0), flips(5.5)] == [0, 1, 2]


def test_no_worker_flips_between_pools_with_other_settings():
    spec = spec_of(prefill=POOL | {"engine": {"maxRunning": 64}}, decode=POOL)
    story = play(spec, SHIFT, {"prefill": 1, "decode": 5})
    assert not story.flips and story.sizes("prefill")[-1] > 3


def test_the_gpu_budget_holds_and_goes_where_it_is_needed():
    story = play(spec_of(prefill=POOL, decode=POOL, gpuBudget=5), SHIFT, {"prefill": 1, "decode": 4})
    assert max(np.add(story.sizes("prefill"), story.sizes("decode"))) == 5
    assert story.sizes("prefill", 380, 380) == [4]
    assert story.said("the budget of 5 GPUs allows")


def test_the_worker_that_is_cheapest_to_drain_is_named():
    story = play(MIXED, load((1, 1, 4000, 4000)), {"mixed": 3})
    costs = story.decisions[10].drain_cost
    assert sorted(costs.values())[:2] == [0, 0] and max(costs.values()) > 0


@pytest.mark.parametrize("roles", [["mixed"], ["prefill", "decode"]])
def test_an_idle_service_releases_every_gpu_and_a_request_wakes_it(roles):
    spec = spec_of(**dict.fromkeys(roles, POOL | {"minReplicas": 0}))
    story = play(spec, load((200, 0.02, 500, 50), *quiet(600)), dict.fromkeys(roles, 1))
    for role in roles:
        assert set(story.sizes(role, until=300)) == {1}
        assert set(story.sizes(role, 600, 800)) == {0}
        assert set(story.sizes(role, 805)) == {1}
    assert 60 < story.run.ttft[-1] < 70 and not story.run.refused
    assert story.said("no request for 3") and story.said("a request has come")


def test_pending_pods_do_not_make_the_pool_double():
    story = play(MIXED, load((900, 25, 3000, 100)), {"mixed": 1}, obey=False)
    # The load needs 3 workers, and its queue half as many again. Fifteen starts later it still asks for that.
    assert 3 <= min(story.sizes("mixed", 5, 900)) <= max(story.sizes("mixed")) < 10
    assert np.median(story.sizes("mixed", 600, 900)) <= story.sizes("mixed", 5)[0] + 1
    assert story.said("not ready yet")


def test_a_pool_with_pods_that_never_come_freezes_no_other():
    story = play(SPLIT, load((300, 25, 4000, 10)), {"prefill": 1, "decode": 1}, obey=False)
    assert story.sizes("prefill", 295, 295)[0] > 2
    then = play(SPLIT, load((100, 25, 4000, 10), *quiet(400)), {"prefill": 1, "decode": 1}, obey=False)
    assert then.sizes("prefill")[-1] == 1


def with_values(change):
    return lambda sample: replace(sample, values={name: change(name, v) for name, v in sample.values.items()})


FAULTS = {
    "missing": lambda sample: None,
    "empty": lambda sample: replace(sample, values={}),
    "NaN": with_values(lambda name, value: math.nan),
    "one NaN": with_values(lambda name, value: math.nan if "seconds" in name else value),
    "infinite": with_values(lambda name, value: math.inf),
    "negative": with_values(lambda name, value: -1.0),
    "stale": lambda sample: replace(sample, at=sample.at - 600),
}


def breaking(fault, which, since):
    def see(pod, now):
        return replace(pod, sample=fault(pod.sample)) if pod.sample and now >= since and which(pod) else pod

    return see


BUSY = load((500, 10, 8000, 50))


@pytest.mark.parametrize("fault", FAULTS)
def test_bad_metrics_do_not_shrink_a_busy_pool(fault):
    story = play(MIXED, BUSY, {"mixed": 6}, breaking(FAULTS[fault], lambda pod: True, since=50))
    assert len(set(story.sizes("mixed", 45))) == 1 and story.sizes("mixed")[-1] >= 6
    assert story.said("no metrics") and {"router", "mixed-0"} <= set(story.decisions[400].unread)


def test_samples_that_stop_coming_do_not_shrink_a_pool_that_has_become_busy():
    frozen = {}

    def see(pod, now):
        return frozen.setdefault(pod.id, pod) if now >= 5 else pod

    story = play(MIXED, load((15, 0, 2, 2), (200, 10, 8000, 50)), {"mixed": 4}, see, start=10)
    assert set(story.sizes("mixed")) == {4}


def test_a_worker_with_no_metrics_is_not_taken_for_idle():
    see = breaking(FAULTS["missing"], lambda pod: pod.id not in ("mixed-0", "router"), since=0)
    story, seeing = play(MIXED, BUSY, {"mixed": 6}, see), play(MIXED, BUSY, {"mixed": 6})
    assert min(story.sizes("mixed")) >= min(seeing.sizes("mixed"))


@pytest.mark.parametrize("fault", FAULTS)
@pytest.mark.parametrize("which", ["mixed", "mixed-1", "router"])
def test_bad_metrics_do_not_pin_an_idle_pool(fault, which):
    see = breaking(FAULTS[fault], lambda pod: pod.id.startswith(which), since=0)
    assert play(MIXED, load(*quiet(150)), {"mixed": 4}, see).sizes("mixed")[-1] == 1


def test_a_scrape_once_a_minute_is_enough():
    last = {}

    def see(pod, now):
        if now % 60 == 0:
            last[pod.id] = pod.sample
        return replace(pod, sample=last.get(pod.id))

    story = play(MIXED, load((600, 20, 4000, 100), *quiet(400)), {"mixed": 2}, see)
    assert story.run.missed[story.run.scenario.requests.at > 400].mean() < 0.01
    assert story.sizes("mixed")[-1] == 1


def test_a_restart_of_a_worker_is_no_fall_in_load():
    base = {}

    def restart(sample):
        counters = {
            name: v for name, v in sample.values.items() if name.endswith(("_total", "_count", "_sum"))
        }
        zero = base.setdefault("at", counters)
        return replace(
            sample, values=dict(sample.values) | {name: counters[name] - zero[name] for name in zero}
        )

    story = play(MIXED, BUSY, {"mixed": 4}, breaking(restart, lambda pod: pod.id == "mixed-0", since=200))
    demands = [point[1] for point in story.decisions[300].memory.pools["mixed"].history]
    assert min(demands) > 0.5 * np.median(demands)


def router(name, cores, now):
    values = dict.fromkeys(METRICS, 1.0) | {"process_cpu_seconds_total": cores * now}
    return Pod(name, "router", "ready", Sample(now, values), start_seconds=10)


def test_routers_follow_their_cpu_use():
    goal, memory, size, sizes = goal_of(spec_of(router={"replicas": 1, "maxReplicas": 8})), Memory(), 2, []
    for now in range(0, 200, 5):
        used = min(now, 50) * 0.95 + max(now - 50, 0) * 0.05
        pods = [router(name, used / max(now, 1), now) for name in "ab"]
        decision = decide(goal, {"router": size, "mixed": 1}, pods, memory, now)
        memory, size = decision.memory, decision.replicas["router"]
        sizes.append(size)
    need = 2 * 0.95 / 0.6
    assert need <= max(sizes) <= math.ceil(need * FIRST_MARGIN) and sizes[-1] == 1


NUMBERS = st.sampled_from([0.0, 1e-9, 1.0, 3.0, 1e6, 1e18])
VALUES = st.fixed_dictionaries(dict.fromkeys(sorted(METRICS), NUMBERS))


@settings(max_examples=40, derandomize=True, deadline=None, database=None)
@given(st.lists(st.tuples(st.sampled_from([-50, 0, 5, 5, 5, 1000]), VALUES, VALUES), min_size=2, max_size=6))
def test_whatever_the_metrics_say_pools_stay_within_bounds_and_budget(ticks):
    goal = goal_of(spec_of(prefill=POOL, decode=POOL, mixed=POOL | {"minReplicas": 0}, gpuBudget=9))
    memory, sizes, now, counts = Memory(), {}, 0, {name: dict.fromkeys(METRICS, 0.0) for name in goal.pools}
    for seconds, *added in ticks:
        now += seconds
        for place, values in enumerate(counts.values()):
            values |= {name: values[name] + more for name, more in added[place % 2].items()}
        pods = [Pod(name, name, "ready", Sample(now, dict(values))) for name, values in counts.items()]
        before = msgspec.json.encode(memory)
        decision = decide(goal, sizes, pods, memory, now)
        assert msgspec.json.encode(memory) == before
        memory, sizes = decision.memory, decision.replicas
        assert all(limits.least <= sizes[name] <= limits.most for name, limits in goal.pools.items())
        assert sum(sizes.values()) - sizes["router"] <= 9


def test_only_refusals_are_counted_of_the_requests_and_garbage_is_no_sample():
    name = "tandem_router_requests_total"
    series = [(name, {"status": status}, 2.0) for status in ("200", "429", "503")]
    assert sample_of(series, 0).values == {name: 4.0}
    assert parse_sample("<html>bad gateway</html>", 0) is None
    assert parse_sample(f"{name} many", 0) is None


def test_a_real_service_exports_every_metric_that_is_read():
    with serve(str(tiny_model())) as service:
        urls = {"mixed": f"http://{service.workers()[0]['address']}", "router": service.url}

        def look(memory, now):
            texts = {role: httpx.get(f"{url}/metrics").text for role, url in urls.items()}
            pods = [Pod(role, role, "ready", parse_sample(text, now)) for role, text in texts.items()]
            return decide(goal_of(MIXED), {}, pods, memory, now)

        first = look(Memory(), now := time.time())
        service.client.completions.create(
            model=str(tiny_model()),
            prompt=list(range(10, 110)),
            max_tokens=11,
            extra_body={"ignore_eos": True},
        )
        second = look(first.memory, now + 1)
    assert first.unread == second.unread == []
    worker, router = (second.memory.pods[role].rate for role in urls)
    assert (worker["prompt"], worker["started"], worker["decoded"], router["started"]) == pytest.approx(
        (100, 1, 10, 1)
    )
    assert second.memory.pools["mixed"].cost.fixed > 0
