"""The simulator against the measurements and the real scheduler, its policies, and `tandem simulate`."""

import json
from array import array
from collections import deque

import numpy as np
import pytest

from tandem.config.errors import SetupError
from tandem.config.service import ServiceSpec
from tandem.protocol.messages import Sampling, Submit
from tandem.protocol.status import Capacity
from tandem.router import placement
from tandem.scheduler.request import Client
from tandem.scheduler.scheduler import Scheduler
from tandem.worker.validation import make_request
from tandem_operator.autoscaler import Pod, Sample
from tandem_operator.autoscaler.readings import WORKER_GAUGES
from tandem_operator.simulator import fleet, timing
from tandem_operator.simulator.command import POLICIES, main
from tandem_operator.simulator.contest import Contest
from tandem_operator.simulator.policies import Hpa
from tandem_operator.simulator.replay import Order, fixed, replay
from tandem_operator.simulator.scenario import Requests, Scenario

ONE = ServiceSpec(model=timing.MODEL)


def requests_of(*rows):
    at, prompt, output = zip(*rows, strict=True)
    return Requests(np.array(at, float), np.array(prompt), np.array(output))


def poisson(rates, seconds, prompt=1000, output=200):
    """`seconds` at each of `rates`."""
    rng = np.random.default_rng(0)
    at = np.concatenate([seconds * (n + np.sort(rng.random(rate * seconds))) for n, rate in enumerate(rates)])
    return Requests(at, *(rng.integers(mean // 4, mean * 7 // 4, len(at)) for mean in (prompt, output)))


def on_one_worker(requests, spec=ONE):
    return replay(Scenario(requests, spec), {"mixed": 1}, fixed)


@pytest.mark.parametrize(
    ("streams", "keys", "ms"), [(1, 550, 5.28), (16, 525, 6.85), (64, 525, 8.32), (256, 270, 11.65)]
)
def test_decode_steps_take_as_long_as_they_did_on_the_h100(streams, keys, ms):
    run = on_one_worker(requests_of(*[(0, keys - 100, 200)] * streams))
    assert run.tpot.min() * 1000 == pytest.approx(ms, rel=0.02)


@pytest.mark.parametrize(("prompt", "speed"), [(512, 46_000), (4096, 41_700)])
def test_prompts_are_computed_as_fast_as_on_the_h100_at_its_power_limit(prompt, speed):
    run = on_one_worker(requests_of(*[(0, prompt, 1)] * 64))
    assert 64 * prompt / run.ttft.max() == pytest.approx(speed / timing.POWER_LIMIT, rel=0.02)


def with_the_real_scheduler(requests):
    """TTFT and TPOT when the engine's scheduler makes the steps, one ahead, and they take the same time."""
    capacity = Capacity("", 8192, 2**30, 64, timing.CACHE_TOKENS // 64, 512, timing.STEP_TOKENS)
    scheduler, client, matrices = Scheduler(capacity), Client(), timing.matrix_seconds(timing.STEP_TOKENS)
    due, in_flight, now = deque(range(len(requests))), deque(), 0.0
    first, last = np.full(len(requests), np.inf), np.zeros(len(requests))
    while due or client.requests:
        while due and requests.at[due[0]] <= now:
            number = due.popleft()
            length, output = int(requests.prompt[number]), int(requests.output[number])
            submit = Submit(number, array("i", [number] * length).tobytes(), length, output, Sampling())
            client.requests[number] = make_request(submit, client, capacity)
            scheduler.add(client.requests[number])
        if len(in_flight) < 2 and (step := scheduler.schedule()):
            starts, counts = np.array(step.starts), np.array(step.counts)
            each = np.where(counts == 1, timing.KEY_SECONDS, counts * timing.PAIR_SECONDS)
            seconds = matrices[counts.sum()] + (each * (starts + counts / 2)).sum()
            in_flight.append((max(now, in_flight[-1][0] if in_flight else 0) + seconds, len(counts)))
        elif len(in_flight) < 2 and due and (not in_flight or requests.at[due[0]] < in_flight[0][0]):
            now = requests.at[due[0]]
        else:
            now, entries = in_flight.popleft()
            client.ids.clear()
            scheduler.finish([0] * entries)
            first[client.ids], last[client.ids] = np.minimum(first[client.ids], now), now
    return first - requests.at, (last - first) / (requests.output - 1)


@pytest.mark.parametrize("rate", [4, 15, 27])
def test_a_simulated_worker_is_within_5_percent_of_the_real_scheduler(rate):
    requests = poisson([rate], 20)
    run = on_one_worker(requests)
    for simulated, real in zip((run.ttft, run.tpot), with_the_real_scheduler(requests), strict=True):
        assert np.percentile(simulated, [50, 90]) == pytest.approx(np.percentile(real, [50, 90]), rel=0.05)


@pytest.mark.parametrize("name", ["SHORT_TOKENS", "DETOUR_SECONDS", "STALLED_STREAMS", "TOKENS_PER_STREAM"])
def test_the_simulated_router_has_the_real_one_s_constants(name):
    assert getattr(fleet, name) == getattr(placement, name)


def test_splitting_keeps_prompts_from_stalling_streams():
    requests = poisson([16], 20, prompt=3000)
    split = replay(Scenario(requests), {"prefill": 2, "decode": 1}, fixed)
    assert np.isfinite(split.tpot).all()
    assert split.tpot.max() < np.percentile(replay(Scenario(requests, ONE), {"mixed": 2}, fixed).tpot, 90)


def test_a_pod_is_paid_for_while_it_starts_and_serves_only_after():
    scenario = Scenario(requests_of((0, 100, 2), (359.6, 100, 2)), ONE)
    run = replay(scenario, {"mixed": 1}, lambda replicas, pods, now: Order({"mixed": 1 + (100 <= now < 200)}))
    assert (run.gpu_hours * 3600, run.starting_hours * 3600) == pytest.approx((360 + 100, 60))
    assert np.flatnonzero(run.ready["mixed"] == 2)[0] * 5 == 160


def test_requests_that_an_idle_fleet_would_miss_are_counted_apart():
    rows = [(0, 1000, 10), (10, 30_000, 10), (20, 500_000, 10), (30, 15_000, 10), (30, 15_000, 10)]
    run = on_one_worker(requests_of(*rows))
    assert run.scenario.servable.tolist() == [True, False, False, True, True]
    assert run.missed.tolist()[:3] == [False] * 3 and run.missed[4]
    assert run.attainment == pytest.approx(1 - run.missed.sum() / 3)


def test_a_request_that_is_refused_for_load_is_a_miss():
    spec = ServiceSpec.model_validate(
        {"model": "m", "router": {"maxWaiting": 4}, "slo": {"ttft": "100s", "tpot": "9s"}}
    )
    run = on_one_worker(poisson([100], 10), spec)
    assert run.refused > 300 and run.missed.sum() == run.refused


def test_scaling_overlays_jittered_copies_within_the_same_duration():
    requests = poisson([1], 1000)
    scaled = requests.scaled(7)
    assert len(set(scaled.at)) == 7 * len(requests) and scaled.prompt.sum() == 7 * requests.prompt.sum()
    assert scaled.at[0] >= 0 and scaled.at[-1] == requests.at[-1] and (np.diff(scaled.at) >= 0).all()


def hpa_sizes(size, *queues):
    """After each sync of an HPA with a target of 10, whose pods are ready at once."""
    hpa, sizes = Hpa({"mixed": 10}), []
    for number, queue in enumerate(queues, 1):
        sample = Sample(0, {WORKER_GAUGES["waiting"]: queue / size, WORKER_GAUGES["running"]: 0})
        size = hpa({"mixed": size}, [Pod("", "mixed", "ready", sample)] * size, 15 * number).replicas["mixed"]
        sizes.append(size)
    return sizes


def test_hpa_has_kubernetes_tolerance_rate_limit_and_stabilization():
    assert hpa_sizes(10, 109, 115) == [10, 12]
    assert hpa_sizes(1, 300, 300, 300, 300) == [5, 10, 20, 30]
    assert hpa_sizes(4, 40, *[5] * 20) == [4] * 20 + [1]


@pytest.fixture(scope="module")
def contest():
    return Contest(
        Scenario(poisson([10, 10, 12, 14, 17, 20, 23, 26, 26, 20, 14, 10], 60, prompt=5000, output=150))
    )


def test_the_oracle_attains_99_percent_above_the_lower_bound_and_nobody_beats_it(contest):
    oracle = contest.oracle
    assert oracle.attainment >= 0.99 and oracle.gpu_hours > contest.scenario.lower_bound
    for name in ("tandem", "hpa", "forecast"):
        run = getattr(contest, name)
        assert run is not oracle and (run.gpu_hours > oracle.gpu_hours or run.attainment < oracle.attainment)
        assert {role: ready[0] for role, ready in run.ready.items()} == contest.first
    assert {role: ready[0] for role, ready in oracle.ready.items()} == contest.first


def test_tandem_follows_a_swing_at_less_cost_than_hpa(contest):
    assert contest.tandem.attainment >= 0.97
    assert contest.tandem.gpu_hours < contest.hpa.gpu_hours


ROWS = [(second, 500 + second, 20) for second in range(0, 100, 2)]
TRACES = {
    "azure.csv": "TIMESTAMP,ContextTokens,GeneratedTokens\n"
    + "".join(f"2023-11-16 18:{at // 60:02}:{at % 60:02}.0000000,{p},{o}\n" for at, p, o in ROWS),
    "mooncake.jsonl": "".join(
        json.dumps({"timestamp": at * 1000, "input_length": p, "output_length": o, "hash_ids": [1]}) + "\n"
        for at, p, o in ROWS
    ),
    "spreadsheet.csv": "\ufefftimestamp;input_length;output_length\r\n"
    + "".join(f"{at * 1000};{p};{o}\r\n" for at, p, o in ROWS),
}


@pytest.fixture
def simulate(tmp_path, capsys):
    def run(*flags, name="azure.csv", text=None):
        (tmp_path / name).write_text(TRACES[name] if text is None else text)
        assert main(["--trace", str(tmp_path / name), *map(str, flags)]) == 0
        out = capsys.readouterr().out
        return json.loads(out) if "--json" in flags else out

    return run


def test_every_format_gives_the_same_result(simulate):
    azure, *others = (simulate("--json", "--scale", 3, name=name) for name in TRACES)
    assert others == [azure] * 2
    assert (azure["requests"], azure["duration_seconds"], azure["slo_attainment"]) == (150, 98, 1)
    assert azure["gpu_hours"] == pytest.approx(2 * 98.5 / 3600, rel=0.3)


@pytest.mark.parametrize("policy", POLICIES)
@pytest.mark.parametrize("row", ["0,100,10", "0,0,0", "0,900000,5"])
def test_every_policy_takes_a_trace_of_one_request(simulate, policy, row):
    text = f"timestamp,input_length,output_length\n{row}\n"
    result = simulate("--json", "--policy", policy, "--scale", 2, text=text)
    assert (result["requests"], result["slo_attainment"]) == (2, 1) and result["gpu_hours"] > 0


def test_a_service_file_sets_pools_bounds_and_slo(simulate, tmp_path):
    service = tmp_path / "service.yaml"
    service.write_text("spec: {model: m, mixed: {minReplicas: 3, maxReplicas: 3}, slo: {ttft: 13ms}}")
    result = simulate("--json", "-f", service)
    assert result["most_workers"] == {"mixed": 3} and result["slo"] == {
        "ttft_seconds": 0.013,
        "tpot_seconds": 0.03,
    }
    assert 0 < result["unservable_requests"] < 50


def test_an_oracle_far_from_the_lower_bound_says_why(simulate):
    assert "are idle" in simulate("--policy", "oracle", "--scale", 150)
    assert simulate("--policy", "oracle", "--json")["explanation"] is None


def test_the_plot_is_written(simulate, tmp_path):
    assert "Within the SLO  100.00% of 50" in simulate("--plot", tmp_path / "run.png")
    assert (tmp_path / "run.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize(
    ("flags", "text", "message"),
    [
        (["--plot", "no/such/run.png"], None, "there is no folder"),
        (["--plot", "run.docx"], None, "name a .png"),
        (["--scale", 10**7], None, "lower --scale"),
        ([], "timestamp,input_length,output_length\n0,5,5\n9000000000000,5,5\n", "one of its times"),
        ([], "timestamp,input_length,output_length\n0,5,5\n1,many,5\n", "line 3"),
    ],
)
def test_bad_input_is_named(simulate, flags, text, message):
    with pytest.raises(SetupError, match=message):
        simulate(*flags, text=text)
