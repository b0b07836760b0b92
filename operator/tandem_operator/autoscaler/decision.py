"""One decision: the size of each pool, the workers that change role, and why.

Invariants: a pool stays within its bounds. It grows at once, and shrinks only to the most that it has needed
for a while. It never shrinks on a guess: without metrics it stays as it is, unless the routers are idle.
"""

import math
import statistics
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

from tandem_operator.autoscaler import demand
from tandem_operator.autoscaler.capacity import Cost, learn
from tandem_operator.autoscaler.demand import Demand
from tandem_operator.autoscaler.goal import Goal, Limits, PoolName
from tandem_operator.autoscaler.outlook import Point, look_ahead
from tandem_operator.autoscaler.readings import Pod, Reading, Seen, computed, level_of, read, total
from tandem_operator.autoscaler.sharing import Claim, Flip, fit_budget, flip

FIRST_START_SECONDS = 60.0  # until a pod has been seen to start
START_SECONDS = (10.0, 600.0)  # the bounds of what is believed: a pod may have waited days for a node
# In pod starts. A worker that is given up and then needed again costs one start, paid for and not served.
HOLD_STARTS = 1
IDLE_STARTS = 5
SLACK = 0.5  # of the margin may be used up before a pool grows, or noise would flap it
SATURATED = 0.9  # of its time, a prefill pool is busy when routers begin to pass it by


@dataclass(frozen=True)
class PoolMemory:
    watched: float = 0.0  # recent seconds in which its demand was known, less those in which it was not
    cost: Cost = field(default_factory=Cost)
    history: tuple[Point, ...] = ()
    needed: tuple[tuple[float, int], ...] = ()  # falling sizes, each with when it was last needed
    took_at: float | None = None  # when a worker last flipped into it


@dataclass(frozen=True)
class Memory:
    """All that is carried from one decision to the next. Losing it only makes the next ones cautious."""

    at: float | None = None
    active_at: float | None = None  # when the service was last not known to be idle
    start_seconds: dict[PoolName, float] = field(default_factory=dict)
    pods: dict[str, Seen] = field(default_factory=dict)
    pools: dict[PoolName, PoolMemory] = field(default_factory=dict)


@dataclass(frozen=True)
class Decision:
    replicas: dict[PoolName, int]  # for each pool of the goal, after the flips
    flips: list[Flip]
    reasons: dict[PoolName, str]
    drain_cost: dict[str, float]  # by worker: of a pool that shrinks, the lowest should go
    unread: list[str]  # ready pods with no usable metrics
    memory: Memory


def decide(
    goal: Goal, replicas: Mapping[PoolName, int], pods: Sequence[Pod], memory: Memory, now: float
) -> Decision:
    """`replicas` is what each pool is set to now. Pass the decision's memory to the next call."""
    if memory.at is not None and now < memory.at:  # the clock was set back
        memory = Memory(start_seconds=memory.start_seconds)
    elapsed = 0.0 if memory.at is None else now - memory.at
    pods = [pod for pod in pods if pod.state != "dead"]
    readings, seen = read(pods, memory.pods, now)
    views = {name: _view(name, pods, readings) for name in dict.fromkeys([*goal.pools, "router"])}
    starts = {name: _start_seconds(name, pods, memory) for name in goal.pools}
    drain_cost = {pod.id: _drain_cost(readings.get(pod.id)) for pod in pods if pod.role != "router"}

    active = any(map(_is_active, readings.values())) or any(_holds_requests(pod, now) for pod in pods)
    idle = not active and views["router"].whole
    active_at = memory.active_at if idle and memory.active_at is not None else now

    pools: dict[PoolName, PoolMemory] = {}
    for name in goal.pools:
        pool = memory.pools.get(name) or PoolMemory()
        if name != "router":
            pool = replace(pool, cost=learn(pool.cost, views[name].readings, elapsed, name == "prefill"))
        pools[name] = pool

    claims: dict[PoolName, Claim] = {}
    for name in sorted(goal.pools, key=lambda name: name == "prefill"):  # which may lean on decode
        limits = goal.pools[name]
        size, view, start = replicas.get(name, limits.least), views[name], starts[name]
        asleep = now - active_at >= IDLE_STARTS * start or not (size or active)
        least = limits.least if asleep else max(limits.least, 1)
        need = _demand(name, goal, views, pools)
        news = view.news
        if need is None and idle:
            need, news = Demand(0.0, words="the routers have no request"), views["router"].news
        watched = pools[name].watched + (elapsed if need else -elapsed)
        pools[name] = replace(pools[name], watched=min(max(watched, 0.0), 2 * HOLD_STARTS * start))
        lender = claims.get("decode") if name == "prefill" and goal.spills else None
        lent = lender.excess if lender else 0.0
        claim, pools[name] = _claim(
            need, view, pools[name], size, replace(limits, least=least), start, now, lent
        )
        if not news:  # the same samples again may be those of a Prometheus that has stopped scraping
            claim.wanted, claim.may_give = max(claim.wanted, min(size, limits.most)), False
        if not size and claim.wanted and active:
            claim.words = "a request has come, and the pool has no worker"
        elif size and not claim.wanted:
            claim.words = f"no request for {now - active_at:.0f} s"
        claim.ready.sort(key=lambda worker: drain_cost.get(worker, 0.0))
        claims[name] = claim

    fit_budget(goal, claims)
    flips = flip(goal, claims)
    for role in {one.role for one in flips}:
        pools[role] = replace(pools[role], took_at=now)
    return Decision(
        {name: claim.wanted for name, claim in claims.items()},
        flips,
        {name: _reason(name, claim) for name, claim in claims.items()},
        drain_cost,
        [pod.id for pod in pods if pod.state == "ready" and level_of(pod, now) is None],
        Memory(now, active_at, starts, seen, pools),
    )


@dataclass(frozen=True)
class _View:
    """A pool as its metrics show it."""

    ready: list[str]
    coming: int  # pods that are pending or starting
    readings: list[Reading]
    unread: int  # ready pods that have none
    load: Reading | None  # of the whole pool

    @property
    def whole(self) -> bool:
        return bool(self.ready) and not self.unread

    @property
    def news(self) -> bool:
        return self.load is not None and self.load.new

    @property
    def size(self) -> int:
        return len(self.readings) + self.unread


def _view(name: str, pods: Sequence[Pod], readings: Mapping[str, Reading]) -> _View:
    members = [pod for pod in pods if pod.role == name]
    ready = [pod.id for pod in members if pod.state == "ready"]
    known = [readings[pod.id] for pod in members if pod.id in readings]
    unread = sum(pod not in readings for pod in ready)
    # Routers spread the load evenly, so a pod that cannot be read is taken to be like the others.
    load = total(known, 1 + unread / len(known)) if known and unread < len(ready) else None
    return _View(ready, sum(pod.state in ("pending", "starting") for pod in members), known, unread, load)


def _demand(
    name: PoolName, goal: Goal, views: Mapping[PoolName, _View], pools: Mapping[PoolName, PoolMemory]
) -> Demand | None:
    load, routers = views[name].load, views["router"].load
    if load is None:
        return None
    if name == "router":
        return demand.of_routers(load)
    offered = 1.0
    if routers:
        refused = routers.rate["refused"] / max(routers.rate["started"], demand.FEW_REQUESTS)
        offered = min(1 + refused, demand.MOST_OVERLOAD)

    # Decode workers compute the prompts that a saturated prefill pool cannot. That is still its demand.
    spilled, prefill, decode = 0.0, views.get("prefill"), views.get("decode")
    if prefill and prefill.load and decode and decode.load and name != "mixed":
        spilled = computed(decode.load) * (prefill.load.rate["busy"] > SATURATED * prefill.size)
    if name == "prefill":
        return demand.of_prefill(load, pools[name].cost, goal, spilled, offered)
    return demand.of_streams(
        load, pools[name].cost, goal, goal.pools[name], views[name].size, spilled, offered
    )


def _claim(
    need: Demand | None,
    view: _View,
    pool: PoolMemory,
    size: int,
    limits: Limits,
    start: float,
    now: float,
    lent: float,
) -> tuple[Claim, PoolMemory]:
    """`lent`: room in another pool that takes this one's overflow, and so serves as part of its margin."""

    def bounded(count: float) -> int:
        return min(max(math.ceil(count), limits.least), limits.most)

    if need is None:
        words = "no metrics of it can be read" if view.ready else "none is ready"
        kept = bounded(size)
        return Claim(size, kept, kept, 0.0, list(view.ready), words), pool

    outlook = look_ahead(pool.history, need.replicas, now, start)
    # Enough to clear the queues within one start. The cap keeps a queue that only grows from buying pods.
    catch_up = min(need.backlog / start, outlook.level / 2)
    # A wrong forecast and a random cluster of prompts seldom come together, so their margins do not add up.
    margin = max(math.hypot(outlook.margin, need.spare) - lent, 0.0)
    ahead = max(outlook.forecast + margin, outlook.level + catch_up)
    enough, hold = bounded(ahead), HOLD_STARTS * start
    needed = [(at, count) for at, count in pool.needed if count > enough and now - at < hold]
    settled = pool.watched >= hold
    wanted = enough
    if size < enough and max(ahead - SLACK * margin, outlook.level + catch_up) <= size:
        wanted = bounded(size)
    elif enough < size:
        wanted = bounded(min(size, needed[0][1] if needed else enough) if settled else size)

    words = f"{need.words}; that needs {outlook.level:.1f} now and up to {ahead:.1f} in {start:.0f} s"
    if view.unread and view.readings:
        words += f", judging {view.unread} without metrics by the others"
    if ahead > limits.most:
        words += f"; maxReplicas is {limits.most}"
    elif wanted > enough:
        words += f"; it shrinks once it has needed fewer for {hold:.0f} s"
    if view.coming:
        words += f"; {view.coming} not ready yet"
    rested = pool.took_at is None or now - pool.took_at >= start
    may_give = view.whole and rested and pool.watched >= start / 3
    excess = min(max(enough - ahead, 0.0), 1.0)
    claim = Claim(size, wanted, enough, outlook.level, list(view.ready), words, may_give, excess)
    # Recorded without the bounds, or the last worker of an idle service would be held once more.
    return claim, replace(pool, history=outlook.history, needed=(*needed, (now, math.ceil(ahead))))


def _start_seconds(name: PoolName, pods: Sequence[Pod], memory: Memory) -> float:
    # Workers of every role are the same program, so a pool with no pod can learn from another.
    timed = [(pod.role, pod.start_seconds) for pod in pods if pod.start_seconds and pod.start_seconds > 0]
    times = [seconds for role, seconds in timed if role == name]
    if not times and name != "router":
        times = [seconds for role, seconds in timed if role != "router"]
    if not times:
        return memory.start_seconds.get(name, FIRST_START_SECONDS)
    return min(max(statistics.median(times), START_SECONDS[0]), START_SECONDS[1])


def _is_active(reading: Reading) -> bool:
    level, rate = reading.level, reading.rate
    return bool(level["running"] or level["waiting"] or rate["started"] or rate.get("refused"))


def _holds_requests(pod: Pod, now: float) -> bool:
    """Known from a single sample, so that waking does not wait for a second."""
    level = level_of(pod, now) if pod.role == "router" else None
    return bool(level and (level["waiting"] or level["running"]))


def _drain_cost(reading: Reading | None) -> float:
    """Pages to move and requests to hand over. A worker that cannot be read is the first to go."""
    if reading is None:
        return 0.0
    return reading.level["pages_in_use"] + reading.level["running"] + reading.level["waiting"]


def _reason(name: PoolName, claim: Claim) -> str:
    change = f"stays at {claim.wanted}"
    if claim.wanted != claim.replicas:
        verb = "grows" if claim.wanted > claim.replicas else "shrinks"
        change = f"{verb} from {claim.replicas} to {claim.wanted}"
    return f"{name} {change}: {claim.words}"
