"""From the metrics of a pod to what it is doing.

Invariant: a `Reading` holds only finite numbers from recent samples. A pod whose metrics are missing, NaN or
stale has none, so it can never be taken for an idle one.
"""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

from prometheus_client.parser import text_string_to_metric_families

from tandem_operator.autoscaler.goal import PoolName
from tandem_operator.plan import WorkerState

STALE_SECONDS = 90.0  # Prometheus scrapes once a minute by default
SHORTEST_SPAN = 1.0  # rates over less time than this are mostly noise

# Our short name for each metric that is read.
WORKER_COUNTERS = {
    "busy": "tandem_worker_step_seconds_sum",
    "steps": "tandem_worker_steps_total",
    "prompt": "tandem_worker_prompt_tokens_total",
    "cached": "tandem_worker_cache_hit_tokens_total",
    "fetched": "tandem_worker_fetched_tokens_total",
    "started": "tandem_worker_time_to_first_token_seconds_count",
    "decoded": "tandem_worker_time_between_tokens_seconds_count",
}
WORKER_GAUGES = {
    "running": "tandem_worker_running_requests",
    "waiting": "tandem_worker_waiting_requests",
    "waiting_tokens": "tandem_worker_waiting_tokens",
    "pages": "tandem_worker_pages",
    "pages_in_use": "tandem_worker_pages_in_use",
}
ROUTER_COUNTERS = {
    "busy": "process_cpu_seconds_total",
    "started": "tandem_router_time_to_first_token_seconds_count",
    "refused": "tandem_router_requests_total",  # with a status in REFUSALS
}
ROUTER_GAUGES = {"running": "tandem_router_running_requests", "waiting": "tandem_router_waiting_requests"}
REFUSALS = ("429", "503")
OUTDATED = "tandem_router_workers"  # in the state "outdated": those that missed a weight update
_COUNTED = {ROUTER_COUNTERS["refused"]: ("status", REFUSALS), OUTDATED: ("state", ("outdated",))}
METRICS = frozenset({OUTDATED}).union(
    name
    for table in (WORKER_COUNTERS, WORKER_GAUGES, ROUTER_COUNTERS, ROUTER_GAUGES)
    for name in table.values()
)


@dataclass(frozen=True)
class Sample:
    at: float  # when it was scraped, on the clock of `now`
    values: Mapping[str, float]  # by metric name


@dataclass(frozen=True)
class Pod:
    """A worker or a router that exists."""

    id: str
    role: PoolName
    state: WorkerState
    sample: Sample | None = None
    start_seconds: float | None = None  # from its creation until it was first ready


@dataclass(frozen=True)
class Reading:
    level: dict[str, float]  # each metric's value, by its short name
    rate: dict[str, float]  # and its change per second; that of a gauge may be negative
    new: bool = True  # the last decision did not have it


@dataclass(frozen=True)
class Seen:
    """What is remembered of a pod. It has rates from its second sample on."""

    at: float
    level: dict[str, float]
    rate: dict[str, float] | None = None


def sample_of(series: Iterable[tuple[str, Mapping[str, str], float]], at: float) -> Sample:
    """One pod's series, each as its name, labels and value."""
    values: dict[str, float] = {}
    for name, labels, value in series:
        key, counted = _COUNTED.get(name, ("", ()))
        if name in METRICS and (not key or labels.get(key) in counted):
            values[name] = values.get(name, 0.0) + value
    return Sample(at, values)


def parse_sample(text: str, at: float) -> Sample | None:
    """The body of a pod's `/metrics`. None if it is not in Prometheus' format."""
    wanted = "\n".join(
        line for line in text.splitlines() if line.partition(" ")[0].partition("{")[0] in METRICS
    )
    try:
        families = list(text_string_to_metric_families(wanted))
    except (ValueError, IndexError):
        return None
    series = [(one.name, one.labels, float(one.value)) for family in families for one in family.samples]
    return sample_of(series, at) if series else None


def read(
    pods: Sequence[Pod], before: Mapping[str, Seen], now: float
) -> tuple[dict[str, Reading], dict[str, Seen]]:
    """The readings by pod id, and what to pass as `before` next time."""
    readings, seen = {}, {}
    for pod in pods:
        level, earlier = level_of(pod, now), before.get(pod.id)
        if latest := _follow(pod, level, earlier, now):
            seen[pod.id] = latest
            if level and latest.rate is not None:
                readings[pod.id] = Reading(latest.level, latest.rate, new=latest is not earlier)
    return readings, seen


def total(readings: Sequence[Reading], factor: float = 1.0) -> Reading:
    """The sum of one or more readings of the same kind."""
    names = readings[0].level
    return Reading(
        {name: factor * sum([reading.level[name] for reading in readings]) for name in names},
        {name: factor * sum([reading.rate[name] for reading in readings]) for name in names},
        any(reading.new for reading in readings),
    )


def computed(reading: Reading) -> float:
    """Prompt tokens a second that a worker had to compute."""
    return max(reading.rate["prompt"] - reading.rate["cached"] - reading.rate["fetched"], 0.0)


def level_of(pod: Pod, now: float) -> dict[str, float] | None:
    """The pod's sample under short names, if it is whole, sane and recent."""
    names = ROUTER_COUNTERS | ROUTER_GAUGES if pod.role == "router" else WORKER_COUNTERS | WORKER_GAUGES
    if pod.sample is None or not abs(now - pod.sample.at) <= STALE_SECONDS:
        return None
    level = {short: pod.sample.values.get(name, math.nan) for short, name in names.items()}
    return level if all(0 <= value < 2**63 for value in level.values()) else None


def _follow(pod: Pod, level: dict[str, float] | None, before: Seen | None, now: float) -> Seen | None:
    counters = ROUTER_COUNTERS if pod.role == "router" else WORKER_COUNTERS
    if pod.role != "router" and pod.state in ("pending", "starting"):
        # Its counters will start from 0, so its very first sample gives rates.
        return Seen(now, dict.fromkeys(WORKER_COUNTERS | WORKER_GAUGES, 0.0)) if _is_new(before) else before
    if pod.sample is None or level is None:
        return before
    if before is None or now - before.at > 3 * STALE_SECONDS:
        return Seen(pod.sample.at, level)
    span = pod.sample.at - before.at
    if span < SHORTEST_SPAN:
        return before
    if any(level[name] < before.level[name] for name in counters):  # the process has restarted
        return Seen(pod.sample.at, level)
    return Seen(pod.sample.at, level, {name: (level[name] - before.level[name]) / span for name in level})


def _is_new(before: Seen | None) -> bool:
    """False for a worker that has served and is only unready for a while: its counters go on."""
    return before is None or not before.level["steps"]
