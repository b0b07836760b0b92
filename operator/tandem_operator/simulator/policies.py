"""The policies that see only metrics: Tandem's autoscaler, and the two that it is compared with."""

import math
from collections import deque
from collections.abc import Mapping, Sequence
from itertools import product

import numpy as np

from tandem.config.engine import Role
from tandem_operator.autoscaler import Memory, Pod, PoolName, decide
from tandem_operator.autoscaler.readings import WORKER_GAUGES, Reading, Seen, computed, read, total
from tandem_operator.simulator import timing
from tandem_operator.simulator.replay import TARGET, Order, Run, Sizes, best, replay
from tandem_operator.simulator.scenario import Scenario

BISECTIONS, SHARINGS = 4, 3  # replays in the search for the HPA's targets


class Tandem:
    def __init__(self, scenario: Scenario) -> None:
        self._goal, self._memory = scenario.goal, Memory()

    def __call__(self, replicas: Sizes, pods: Sequence[Pod], now: float) -> Order:
        sizes: dict[PoolName, int] = {role: count for role, count in replicas.items()}  # noqa: C416
        decision = decide(self._goal, sizes, pods, self._memory, now)
        self._memory = decision.memory
        return Order(
            {role: decision.replicas[role] for role in replicas}, decision.flips, decision.drain_cost
        )


class Hpa:
    """A HorizontalPodAutoscaler a pool, with Kubernetes' defaults, on the requests that a worker holds.

    Running requests count as queued too. Waiting ones alone stay at 0 on a decode worker until it is full.
    """

    SYNC_SECONDS = 15
    TOLERANCE = 0.1
    STABILIZATION_SECONDS = 300

    def __init__(self, targets: Mapping[Role, float]) -> None:
        self._targets = targets
        self._advice: dict[Role, deque[tuple[float, int]]] = {role: deque() for role in targets}

    def __call__(self, replicas: Sizes, pods: Sequence[Pod], now: float) -> Order:
        if now % self.SYNC_SECONDS:
            return Order(replicas)
        return Order({role: self._size(role, max(size, 1), pods, now) for role, size in replicas.items()})

    def _size(self, role: Role, size: int, pods: Sequence[Pod], now: float) -> int:
        ready = [
            pod.sample.values for pod in pods if pod.role == role and pod.state == "ready" and pod.sample
        ]
        queued = sum(values[WORKER_GAUGES["running"]] + values[WORKER_GAUGES["waiting"]] for values in ready)
        wanted, advised = queued / self._targets[role], size
        if ready and now:
            # A pod with no metric counts as 0 on the way up, and as on target on the way down.
            up = wanted > len(ready)
            wanted += 0 if up else size - len(ready)
            if abs(wanted / size - 1) > self.TOLERANCE and up == (wanted > size):
                advised = math.ceil(wanted)
        advice = self._advice[role]
        advice.append((now, advised))
        while advice[0][0] <= now - self.STABILIZATION_SECONDS:
            advice.popleft()
        if advised > size:
            return min(advised, max(2 * size, size + 4))
        return max(min(size, max(count for _, count in advice)), 1)


class Forecast:
    """Sizes pools from a profile of the workers, which is exact here, and the load that it predicts.

    The prediction is Holt's: a smoothed level and trend, carried to when a new pod would be ready.
    """

    PERIOD_SECONDS = 30
    LEVEL, TREND = 0.5, 0.3  # the weight of the newest period
    WARM_UP_PERIODS = 4  # it does not shrink on its first few measurements
    UTILIZATION = 0.8  # of the profiled capacity

    def __init__(self, scenario: Scenario) -> None:
        self._scenario = scenario
        self._seen: dict[str, Seen] = {}
        self._smoothed: dict[Role, tuple[float, float]] = {}

    def __call__(self, replicas: Sizes, pods: Sequence[Pod], now: float) -> Order:
        if now % self.PERIOD_SECONDS:
            return Order(replicas)
        readings, self._seen = read(pods, self._seen, now)
        router = readings.pop("router", None)
        if not readings or not router:
            return Order({role: max(size, 1) for role, size in replicas.items()})
        sizes = dict(replicas)
        for role, need in self._needs(total(list(readings.values())), router).items():
            level, trend = self._smoothed.get(role, (need, 0.0))
            new = self.LEVEL * need + (1 - self.LEVEL) * (level + trend)
            trend = self.TREND * (new - level) + (1 - self.TREND) * trend
            self._smoothed[role] = new, trend
            ahead = new + max(trend, 0) * (self._scenario.start_seconds / self.PERIOD_SECONDS + 1)
            sizes[role] = max(math.ceil(max(ahead, need) / self.UTILIZATION), 1)
            if now < self.WARM_UP_PERIODS * self.PERIOD_SECONDS:
                sizes[role] = max(sizes[role], replicas[role])
        return Order(sizes)

    def _needs(self, load: Reading, router: Reading) -> dict[Role, float]:
        """The workers that the last period's arrivals would keep at their profiled capacity."""
        scenario, served = self._scenario, max(router.rate["started"], 1e-9)
        arrived = max(served + load.rate["waiting"] + router.rate["refused"], 0.0)
        prompt = computed(load) / served
        prompts = arrived * float(timing.prompt_work(np.array(prompt)))

        engine = scenario.engines[scenario.stream_role]
        keys = max(load.level["pages_in_use"] * timing.PAGE_TOKENS / max(load.level["running"], 1), prompt, 1)
        streams = np.arange(engine.rows + 1)
        steps = timing.matrix_seconds(engine.rows) + streams * keys * timing.KEY_SECONDS
        within = ((steps <= scenario.tpot) & (streams * keys <= engine.cache_tokens)) | (streams == 1)
        needs = dict.fromkeys([scenario.prompt_role, scenario.stream_role], 0.0)
        needs[scenario.prompt_role] += prompts
        needs[scenario.stream_role] += (
            arrived * load.rate["decoded"] / served / (streams / steps)[within].max()
        )
        return needs


def best_hpa(scenario: Scenario, first: Sizes) -> Run:
    """The HPA at the best targets that can be found in hindsight."""
    allowed = (1 - TARGET) * scenario.servable.sum()
    bounds = {role: (0.1, 40.0) if role == "prefill" else (1.0, 512.0) for role in scenario.roles}
    tried: dict[Role, dict[float, tuple[float, float]]] = {role: {} for role in bounds}
    runs = []

    def attempt(targets: dict[Role, float]) -> None:
        runs.append(run := replay(scenario, first, Hpa(targets)))
        for role, target in targets.items():
            tried[role][target] = float(np.sum(run.blame().get(role, 0))), float(run.paid[role].sum())

    # First find where each pool alone would use up the misses that are allowed. Then share them out.
    for _ in range(BISECTIONS):
        attempt(targets := {role: math.sqrt(low * high) for role, (low, high) in bounds.items()})
        for role, (low, high) in bounds.items():
            short = tried[role][targets[role]][0] > allowed
            bounds[role] = (low, targets[role]) if short else (targets[role], high)
    # A pool that misses at every target so far may leave the other more, at a lower one.
    if any(results[min(results)][0] for results in tried.values()):
        attempt({role: min(r) / 2 if r[min(r)][0] else bounds[role][0] for role, r in tried.items()})
    for _ in range(SHARINGS):
        targets = _share_out(tried, 0.98 * allowed)
        if all(target in tried[role] for role, target in targets.items()):
            break
        attempt(targets)
    return best(runs)


def _share_out(
    tried: Mapping[Role, Mapping[float, tuple[float, float]]], allowed: float
) -> dict[Role, float]:
    """The targets that promise the least cost within `allowed` misses, by each pool's (misses, cost)."""
    options = []
    for results in tried.values():
        known = sorted(results)
        misses, costs = np.array([results[target] for target in known]).T
        targets = np.union1d(np.geomspace(known[0], known[-1], 24), known)
        at = np.log(targets), np.log(known)
        guesses = np.expm1(np.interp(*at, np.log1p(misses))), np.interp(*at, costs)
        options.append(list(zip(targets.tolist(), *(guess.tolist() for guess in guesses), strict=True)))

    def badness(choice: Sequence[tuple[float, ...]]) -> tuple[float, float]:
        return max(sum(option[1] for option in choice), allowed), sum(option[2] for option in choice)

    return {role: option[0] for role, option in zip(tried, min(product(*options), key=badness), strict=True)}
