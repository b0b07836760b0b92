"""The policies that see only metrics: Tandem's autoscaler, and the two that it is compared with."""

import math
from collections import deque
from collections.abc import Callable, Mapping, Sequence

import numpy as np

from tandem.config.engine import Role
from tandem_operator.autoscaler import Memory, Pod, PoolName, decide
from tandem_operator.autoscaler.readings import WORKER_GAUGES, Reading, Seen, computed, read, total
from tandem_operator.simulator import timing
from tandem_operator.simulator.replay import TARGET, Order, Policy, Run, Sizes, best, replay
from tandem_operator.simulator.scenario import Scenario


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
    UTILIZATION = 0.8  # of the profiled capacity

    def __init__(self, scenario: Scenario, utilization: Mapping[Role, float] | None = None) -> None:
        self._scenario = scenario
        self._utilization = utilization or dict.fromkeys(scenario.roles, self.UTILIZATION)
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
            sizes[role] = max(math.ceil(max(ahead, need) / self._utilization[role]), 1)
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


def tuned(
    scenario: Scenario,
    first: Sizes,
    policy: Callable[[dict[Role, float]], Policy],
    bounds: Mapping[Role, tuple[float, float]],
    target: float = TARGET,
    rounds: int = 7,
) -> Run:
    """A policy at the best value of its knob that a bisection finds, in hindsight and for each pool apart.

    A higher value has to mean fewer workers.
    """
    runs, bounds = [], dict(bounds)
    allowed = (1 - target) * scenario.servable.sum()
    for _ in range(rounds):
        values = {role: math.sqrt(low * high) for role, (low, high) in bounds.items()}
        runs.append(run := replay(scenario, first, policy(values)))
        misses = {role: missed.sum() for role, missed in run.blame().items()}
        for role, (low, high) in bounds.items():
            # The pools share what may be missed. One that is overloaded makes the other miss too.
            short = run.attainment < target and misses.get(role, 0) > max(allowed, max(misses.values())) / 2
            bounds[role] = (low, values[role]) if short else (values[role], high)
    return best(runs, target)


def best_hpa(scenario: Scenario, first: Sizes, target: float = TARGET) -> Run:
    bounds = {role: (0.1, 40.0) if role == "prefill" else (1.0, 512.0) for role in scenario.roles}
    return tuned(scenario, first, Hpa, bounds, target)
