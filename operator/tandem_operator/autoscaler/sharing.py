"""Divides GPUs among the pools: within the budget, and by flipping workers that another pool can spare."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from itertools import permutations

from tandem.config.engine import Role
from tandem_operator.autoscaler.goal import Goal, PoolName

BARE_MARGIN = 1.1  # with fewer workers than this times its demand, a pool is overloaded


@dataclass(frozen=True)
class Flip:
    worker: str
    role: Role  # the new one


@dataclass
class Claim:
    """One pool's wishes, as they are settled."""

    replicas: int  # before this decision
    wanted: int
    enough: int  # what it would want if it did not wait before shrinking
    level: float  # its demand now
    ready: list[str]  # the cheapest to drain first
    words: str
    may_give: bool = False
    excess: float = 0.0  # the part of a worker that it has only because workers come whole


def fit_budget(goal: Goal, claims: Mapping[PoolName, Claim]) -> None:
    """Take workers from the pools that miss them least, until the rest fit. Minimums go before the budget."""
    if goal.gpu_budget is None:
        return
    asked = {name: claim.wanted for name, claim in claims.items()}

    def loss(name: PoolName) -> tuple[bool, bool, float]:
        claim = claims[name]
        # A worker that exists stays unless the other pool is clearly worse off, or it would go to and fro.
        load = claim.level / max(claim.wanted - 1, 0.5) * (1.2 if claim.wanted <= claim.replicas else 1.0)
        return claim.wanted == 1, claim.wanted <= claim.enough, load

    while sum(claim.wanted * goal.pools[name].gpus for name, claim in claims.items()) > goal.gpu_budget:
        able = [
            name for name, limits in goal.pools.items() if limits.gpus and claims[name].wanted > limits.least
        ]
        if not able:
            break
        claims[min(able, key=loss)].wanted -= 1
    for name, claim in claims.items():
        if claim.wanted < asked[name]:
            claim.enough = min(claim.enough, claim.wanted)
            claim.words += f"; the budget of {goal.gpu_budget} GPUs allows {claim.wanted} of {asked[name]}"


def flip(goal: Goal, claims: Mapping[PoolName, Claim]) -> list[Flip]:
    """Move ready workers to the pools that would else start a pod, or are overloaded while one starts."""
    flips = []
    roles = [name for name in claims if name != "router"]
    for role, other in permutations(roles, 2):
        taker, giver = claims[role], claims[other]
        if not giver.may_give or goal.pools[role].build != goal.pools[other].build:
            continue
        overloaded = min(taker.wanted, int(taker.level * BARE_MARGIN + 1)) - len(taker.ready)
        short = max(taker.wanted - max(taker.replicas, len(taker.ready)), overloaded)
        # A margin is for trouble that may come. A pool that is in trouble now has the better claim to it.
        bare = min(math.ceil(giver.level * BARE_MARGIN), giver.enough)
        count = max(
            min(short, len(giver.ready) - max(giver.enough, 1)),
            min(overloaded, len(giver.ready) - max(bare, 1)),
        )
        if count > 0:
            moved, giver.ready = giver.ready[:count], giver.ready[count:]
            flips += [Flip(worker, role) for worker in moved]
            taker.ready, taker.may_give = taker.ready + moved, False
            giver.wanted = min(giver.wanted, len(giver.ready))
            taker.words += f"; it takes {', '.join(moved)} from {other}"
            giver.words += f"; it gives {', '.join(moved)} to {role}"
    return flips
