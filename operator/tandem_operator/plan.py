"""Which workers to start and which to stop: `plan(pools, workers) -> actions`, over plain data.

Pods, local processes and simulated workers all follow it. It remembers nothing: carry out the actions, look
again, and ask again. Invariant: a ready worker is stopped only if its pool has enough ready ones without it.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import count, islice
from typing import Literal

from tandem.config.engine import Role
from tandem.config.service import PoolSpec, ServiceSpec

# "pending" has no machine yet. "dead" will not run again, and still has to be cleared away.
WorkerState = Literal["pending", "starting", "ready", "stopping", "dead"]


@dataclass(frozen=True)
class Pool:
    """What is wanted of one role."""

    role: Role
    replicas: int
    revision: str = ""  # stands for all that a worker is started with: one of another revision is replaced


@dataclass(frozen=True)
class Worker:
    """A worker that exists. One that is gone is left out, and its id is free again."""

    id: str
    role: Role
    state: WorkerState
    revision: str = ""
    started: float = 0.0  # on any clock: only the order matters
    drain_cost: float = 0.0  # of a pool that shrinks, the lowest goes first


@dataclass(frozen=True)
class Start:
    id: str  # the role and the lowest free number, such as "decode-0"
    role: Role
    revision: str


@dataclass(frozen=True)
class Stop:
    id: str
    reason: str


Action = Start | Stop

_PROGRESS = {"ready": 0, "starting": 1, "pending": 2}


def pools_of(spec: ServiceSpec) -> list[Pool]:
    """The pools that a service starts with."""
    return [Pool(role, pool.min_replicas) for role, pool in spec.pools().items()]


def replicas_within(pool: PoolSpec, replicas: int, former_min: int) -> int:
    """The size of a pool that has `replicas`, under bounds that may have changed.

    A pool that sat at its minimum follows the minimum, down as well as up. One that was scaled stays so.
    """
    wanted = pool.min_replicas if replicas == former_min else max(replicas, pool.min_replicas)
    return wanted if pool.max_replicas is None else min(wanted, pool.max_replicas)


def plan(pools: Sequence[Pool], workers: Sequence[Worker]) -> list[Action]:
    """The next actions that bring `workers` toward `pools`. Empty when there is only waiting to do."""
    actions: list[Action] = [Stop(worker.id, "it is dead") for worker in workers if worker.state == "dead"]
    # Those most worth keeping come first: the furthest along, the dearest to drain, then the oldest.
    live = sorted(
        (worker for worker in workers if worker.state in _PROGRESS),
        key=lambda worker: (_PROGRESS[worker.state], -worker.drain_cost, worker.started, worker.id),
    )
    taken = {worker.id for worker in workers}
    for pool in pools:
        actions += _plan_pool(pool, [worker for worker in live if worker.role == pool.role], taken)

    # The workers of a pool that the spec has dropped serve until the other pools can.
    relieved = all(_count_ready(live, pool.role) >= pool.replicas for pool in pools)
    roles = {pool.role for pool in pools}
    for worker in live:
        if worker.role not in roles and (relieved or worker.state != "ready"):
            actions.append(Stop(worker.id, f"the service has no {worker.role} pool"))
    return actions


def _plan_pool(pool: Pool, members: list[Worker], taken: set[str]) -> Iterator[Action]:
    current = [worker for worker in members if worker.revision == pool.revision]
    free_ids = (name for number in count() if (name := f"{pool.role}-{number}") not in taken)
    for name in islice(free_ids, max(pool.replicas - len(current), 0)):
        yield Start(name, pool.role, pool.revision)
    for worker in current[pool.replicas :]:
        yield Stop(worker.id, f"the pool wants {pool.replicas}")

    # New before old: a ready worker of an old revision stands in for each new one that is not ready yet.
    stand_ins = pool.replicas - _count_ready(current, pool.role)
    old = [worker for worker in members if worker.revision != pool.revision]
    for place, worker in enumerate(old):
        if place >= stand_ins or worker.state != "ready":
            yield Stop(worker.id, "the spec has changed")


def _count_ready(workers: list[Worker], role: Role) -> int:
    return sum(worker.role == role and worker.state == "ready" for worker in workers)
