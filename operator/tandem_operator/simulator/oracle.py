"""The policy that knows the future: the cheapest schedule that we can find with 99% within the SLO.

It replays the trace at several sizes, to learn how many requests each pool misses in each window of time at
each size. Dynamic programming then gives the cheapest schedule for a price of a miss, and the price is set to
spend just the misses allowed. Each schedule is replayed, and only a replay's result counts. It flips no role.
"""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from tandem.config.engine import Role
from tandem_operator.autoscaler import INTERVAL_SECONDS, Pod
from tandem_operator.simulator.replay import TARGET, Order, Run, Sizes, best, fixed, replay, within_limits
from tandem_operator.simulator.scenario import Scenario

WINDOW_SECONDS = 2 * INTERVAL_SECONDS
EXPLORATIONS = 6
REFINEMENTS = 6

Schedule = dict[Role, np.ndarray]  # ready workers, in each window


def first_fleet(scenario: Scenario) -> Sizes:
    """The smallest fleet that holds the SLO until a pod that is asked for at once can help."""
    opening = replace(
        scenario, requests=scenario.requests.select(scenario.requests.at < scenario.start_seconds)
    )
    work = {role: per_window.sum() * WINDOW_SECONDS for role, per_window in _work(opening).items()}
    sizes = {
        role: int(work.get(role, 0) / scenario.start_seconds) + (role in work) for role in scenario.roles
    }
    sizes, runs = within_limits(scenario, sizes), []
    while True:
        runs.append(run := replay(opening, sizes, fixed))
        if run.attainment >= TARGET:
            return sizes
        blame = run.blame()
        for role in sorted(blame, key=lambda role: -blame[role].sum()):
            grown = within_limits(scenario, sizes | {role: sizes[role] + 1 + sizes[role] // 16})
            if blame[role].any() and sum(grown.values()) > sum(sizes.values()):
                sizes = grown
                break
        else:
            return {role: int(paid[0]) for role, paid in best(runs).paid.items()}


def search(scenario: Scenario, first: Sizes) -> Run:
    pools = {role: _Pool(scenario, role, first[role], work) for role, work in _work(scenario).items()}
    runs = []

    def attempt(schedule: Schedule, spill: bool = True, probed: Role | None = None) -> Run:
        run = replay(scenario, first, _Scheduled(schedule, scenario.start_seconds), spill)
        for role, missed in ({probed: run.missed} if probed else run.blame()).items():
            pools[role].record(run.ready[role], missed)
        return run

    def refine(tries: int) -> Schedule:
        allowed = (1 - TARGET) * scenario.servable.sum()
        budget = 0.95 * allowed
        for _ in range(tries):
            runs.append(run := attempt(schedule := _cheapest(pools, budget)))
            missed = run.missed.sum()
            if 0.85 * allowed <= missed <= allowed:
                break
            budget *= 0.85 if missed > allowed else min(0.95 * allowed / max(missed, 1), 2)
        return schedule

    # Upward from the least that the work allows. Each pool is left to itself, so misses show which was short.
    ample = {role: pool.floor for role, pool in pools.items()}
    for number in range(EXPLORATIONS):
        attempt(ample, spill=False)
        before, ample = ample, {role: pool.grown(ample[role], number) for role, pool in pools.items()}
        if all(np.array_equal(before[role], ample[role]) for role in pools):
            break
    schedule = refine(REFINEMENTS // 2)
    # Then downward, one pool at a time, since what the other has to spare may make up for it.
    for role, pool in pools.items():
        attempt(schedule | {role: pool.shrunk(schedule[role])}, probed=role)
    refine(REFINEMENTS)
    if all(run.attainment < TARGET for run in runs):
        runs.append(attempt(ample))
    return best(runs)


class _Scheduled:
    def __init__(self, schedule: Schedule, start_seconds: float) -> None:
        self._schedule, self._start_seconds = schedule, start_seconds

    def __call__(self, replicas: Sizes, pods: Sequence[Pod], now: float) -> Order:
        first, last = int(now / WINDOW_SECONDS), int((now + self._start_seconds) / WINDOW_SECONDS)
        ahead = {role: sizes[min(first, len(sizes) - 1) : last + 1] for role, sizes in self._schedule.items()}
        return Order(replicas | {role: int(sizes.max()) for role, sizes in ahead.items()})


class _Pool:
    """What is known of one pool's misses, by window and size."""

    def __init__(self, scenario: Scenario, role: Role, first: int, work: np.ndarray) -> None:
        limits = scenario.goal.pools[role]
        self._most, self._start_seconds = limits.most, scenario.start_seconds
        self._opening = int(np.ceil(scenario.start_seconds / WINDOW_SECONDS))  # windows of the first fleet
        self._windows = _windows(scenario, role)
        self._requests = np.bincount(self._windows, scenario.servable, len(work))
        self._seen: list[dict[int, float]] = [{} for _ in work]
        self._last: np.ndarray = np.zeros(len(work))
        self.floor = np.clip(np.ceil(work), limits.least, limits.most).astype(int)
        self._least = np.clip(np.ceil(0.9 * work), limits.least, limits.most).astype(int)
        self.floor[: self._opening] = self._least[: self._opening] = first

    def record(self, ready: np.ndarray, missed: np.ndarray) -> None:
        self._last = np.bincount(self._windows, missed, len(self._seen))
        sizes = ready[:: round(WINDOW_SECONDS / INTERVAL_SECONDS)].tolist()
        for seen, size, misses in zip(self._seen, sizes, self._last.tolist(), strict=False):
            seen[size] = misses

    def grown(self, sizes: np.ndarray, number: int) -> np.ndarray:
        """More workers wherever the last run missed, and before it, since queues carry over."""
        short = self._last > 0
        short[:-1] |= short[1:]
        short[: self._opening] = False
        return np.minimum(sizes + short * (1 + sizes * (number + 1) // 16), self._most)

    def shrunk(self, sizes: np.ndarray) -> np.ndarray:
        return np.maximum(sizes - 1 - sizes // 16, np.minimum(self._least, sizes))

    def misses(self) -> np.ndarray:
        """[window, size]. Below the sizes that were tried, all is taken to be lost."""
        sizes = np.arange(max(max(seen, default=0) for seen in self._seen) + 1)
        table = np.empty((len(self._seen), len(sizes)))
        for window, seen in enumerate(self._seen):
            tried = sorted(seen)
            table[window] = np.interp(
                sizes, tried, [seen[size] for size in tried], left=self._requests[window]
            )
            if window < self._opening:
                table[window, sizes != self.floor[0]] = np.inf
            table[window, : min(self.floor[window], tried[0])] = np.inf
        return table

    def schedule(self, misses: np.ndarray, price: float) -> np.ndarray:
        """The sizes with the least sum of GPU seconds and `price` for each miss."""
        sizes = np.arange(misses.shape[1])
        costs = misses * price + sizes * WINDOW_SECONDS
        starts = sizes * self._start_seconds
        for window in range(1, len(costs)):
            before = costs[window - 1]
            shrunk = np.minimum.accumulate(before[::-1])[::-1]
            costs[window] += np.minimum(shrunk, np.minimum.accumulate(before - starts) + starts)
        path = [int(costs[-1].argmin())]
        for before in costs[-2::-1]:
            path.append(int((before + np.maximum(starts[path[-1]] - starts, 0)).argmin()))
        return np.array(path[::-1])


def _cheapest(pools: dict[Role, _Pool], budget: float) -> Schedule:
    tables = {role: pool.misses() for role, pool in pools.items()}

    def at(price: float) -> Schedule:
        return {role: pool.schedule(tables[role], price) for role, pool in pools.items()}

    low, high = 1e-3, 1e5
    for _ in range(14):
        price = (low * high) ** 0.5
        misses = sum(tables[role][np.arange(len(sizes)), sizes].sum() for role, sizes in at(price).items())
        low, high = (price, high) if misses > budget else (low, price)
    return at(high)


def _windows(scenario: Scenario, role: Role) -> np.ndarray:
    """The window in which each request weighs most on a pool: a stream's is that of its middle."""
    requests = scenario.requests
    middle = requests.at + (role != scenario.prompt_role) * requests.output * scenario.tpot / 3
    return (np.where(middle < requests.at[-1], middle, requests.at) / WINDOW_SECONDS).astype(int)


def _work(scenario: Scenario) -> dict[Role, np.ndarray]:
    """The workers that the requests of each window would keep busy at the least."""
    count = int(scenario.requests.at[-1] / WINDOW_SECONDS) + 1
    work: dict[Role, np.ndarray] = {}
    for role, seconds in zip((scenario.prompt_role, scenario.stream_role), scenario.work, strict=True):
        work[role] = (
            work.get(role, 0) + np.bincount(_windows(scenario, role), seconds, count) / WINDOW_SECONDS
        )
    return work
