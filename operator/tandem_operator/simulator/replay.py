"""One run of a scenario under a policy.

Invariant: a GPU is paid for from the moment that its pod is asked for until its worker has drained. The run
ends with the last request.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Protocol

import numpy as np

from tandem.config.engine import Role
from tandem_operator.autoscaler import INTERVAL_SECONDS, Flip, Pod
from tandem_operator.simulator.fleet import Fleet
from tandem_operator.simulator.scenario import Scenario

TICKS = 10  # in a policy's interval. Requests keep their exact times; loads are compared once a tick.
TARGET = 0.99  # the attainment that the oracle and the tuned baselines aim for

Sizes = dict[Role, int]


@dataclass(frozen=True)
class Order:
    replicas: Sizes
    flips: Sequence[Flip] = ()
    drain_cost: Mapping[str, float] = field(default_factory=dict)


class Policy(Protocol):
    def __call__(self, replicas: Sizes, pods: Sequence[Pod], now: float) -> Order: ...


@dataclass(frozen=True)
class Run:
    scenario: Scenario
    first: Sizes
    ttft: np.ndarray  # by request; infinite for one that was refused
    tpot: np.ndarray
    gpu_hours: float
    busy_hours: float  # of those, in steps
    starting_hours: float
    paid: dict[Role, np.ndarray]  # workers, in each interval
    ready: dict[Role, np.ndarray]
    refused: int
    started: int  # pods, after the first fleet
    flips: int

    @property
    def missed(self) -> np.ndarray:
        scenario = self.scenario
        return scenario.servable & ((self.ttft > scenario.ttft) | (self.tpot > scenario.tpot))

    @property
    def attainment(self) -> float:
        """1 if no request could have been served in time: none of those was missed."""
        return 1 - int(self.missed.sum()) / max(int(self.scenario.servable.sum()), 1)

    def blame(self) -> dict[Role, np.ndarray]:
        """The missed requests, by the pool that was too slow."""
        scenario, missed = self.scenario, self.missed
        if scenario.prompt_role == scenario.stream_role:
            return {scenario.stream_role: missed}
        late = self.ttft > scenario.ttft
        slow = self.tpot > scenario.tpot  # refused requests too
        return {scenario.prompt_role: missed & late, scenario.stream_role: missed & slow}


def replay(scenario: Scenario, first: Sizes, policy: Policy, spill: bool = True) -> Run:
    fleet, replicas = Fleet(scenario, first, spill), first
    accepted = np.flatnonzero(scenario.fits)
    tick = INTERVAL_SECONDS / TICKS
    ticks = int(scenario.requests.at[-1] / tick) + 1
    ends = np.searchsorted(scenario.requests.at[accepted], np.arange(ticks + 1) * tick).tolist()
    order = accepted.tolist()
    paid: dict[Role, list[int]] = {role: [] for role in scenario.roles}
    ready: dict[Role, list[int]] = {role: [] for role in scenario.roles}
    worker_ticks = starting_ticks = started = flips = number = 0

    while number < ticks or not fleet.idle:
        now = number * tick
        if number % TICKS == 0:
            wish = policy(replicas, fleet.pods(now), now)
            replicas = within_limits(scenario, wish.replicas)
            if not (fleet.workers or any(replicas.values()) or number < ticks):
                break  # streams that lost their last worker, under a policy that starts no other
            fleet.flip(wish.flips)
            fleet.resize(replicas, wish.drain_cost, now)
            flips += len(wish.flips)
            started += sum(worker.asked_at == now for worker in fleet.workers)
            for role in scenario.roles:
                states = [worker.state for worker in fleet.workers if worker.role == role]
                paid[role].append(len(states))
                ready[role].append(states.count("ready"))
        worker_ticks += len(fleet.workers)
        starting_ticks += [worker.state for worker in fleet.workers].count("starting")
        fleet.run(order[ends[number] : ends[number + 1]] if number < ticks else [], now, now + tick)
        number += 1

    requests, first_at, last_at = scenario.requests, np.array(fleet.book.first), np.array(fleet.book.last)
    with np.errstate(invalid="ignore"):
        tpot = np.where(np.isinf(last_at), np.inf, (last_at - first_at) / np.maximum(requests.output - 1, 1))
    return Run(
        scenario,
        first,
        first_at - requests.at,
        tpot,
        gpu_hours=worker_ticks * tick / 3600,
        busy_hours=(fleet.retired_busy + sum(worker.busy for worker in fleet.workers)) / 3600,
        starting_hours=starting_ticks * tick / 3600,
        paid={role: np.array(counts) for role, counts in paid.items()},
        ready={role: np.array(counts) for role, counts in ready.items()},
        refused=fleet.refused,
        started=started,
        flips=flips,
    )


def fixed(replicas: Sizes, pods: Sequence[Pod], now: float) -> Order:
    """The policy that keeps the first fleet."""
    return Order(replicas)


def within_limits(scenario: Scenario, wanted: Sizes) -> Sizes:
    """The pools' bounds and the GPU budget hold for every policy."""
    limits, budget = scenario.goal.pools, scenario.goal.gpu_budget
    sizes = {role: min(max(count, limits[role].least), limits[role].most) for role, count in wanted.items()}
    while budget is not None and sum(count * limits[role].gpus for role, count in sizes.items()) > budget:
        if not (able := [role for role, count in sizes.items() if count > limits[role].least]):
            break
        sizes[max(able, key=sizes.__getitem__)] -= 1
    return sizes


def best(runs: Sequence[Run], target: float = TARGET) -> Run:
    """The cheapest run that attains the target, or else the cheapest of those that come closest."""
    reached = min(target, max(run.attainment for run in runs))
    return min((run for run in runs if run.attainment >= reached), key=lambda run: run.gpu_hours)
