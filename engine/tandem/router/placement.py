"""Which workers a request goes to: a pure function of what the router knows about them.

Whenever one worker is offered, the request is placed: any role can do the whole job alone. Workers are
compared in tokens of work, since those of a pool are alike. Measured speeds decide what moves between them.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from tandem.config.engine import Role

# Fewer tokens than this are computed where they are needed: a step hardly notices them.
SHORT_TOKENS = 128
# What it costs to involve a second worker at all: round trips, and a wait for a step on each side.
DETOUR_SECONDS = 0.01
# Waiting prompt tokens that weigh as much as one more stream.
TOKENS_PER_STREAM = 1024
# A wait delays this request alone. Work that a cache would have saved delays those behind it too.
WORK_WEIGHT = 4
# However fast the link, a fetched token costs this share of a computed one: it fills two caches.
COPY_SHARE = 0.5
# A prompt stalls the streams of the worker that computes it. So many of them count against doing that.
STALLED_STREAMS = 8
# Bringing an adapter to a device is a wait, and one more adapter that each of its steps has to read.
ADAPTER_TOKENS = 2 * TOKENS_PER_STREAM
GUESSED_PREFILL_RATE = 10_000.0  # tokens a second, until some worker has measured its own


@dataclass(slots=True)
class Candidate:
    """A worker as one request sees it. Its load counts what this router has sent and it has not reported."""

    address: str
    role: Role
    revision: str
    requests: int = 0
    waiting_tokens: int = 0
    fetching_tokens: int = 0
    recent_tokens: float = 0.0  # new to its cache lately
    prefill_rate: float = 0.0  # tokens a second; 0 if not measured
    fetch_rate: float = 0.0  # the same, from peers. A link that is not measured gets tried
    stored: int = 0  # leading tokens of the request that it holds, in any tier
    cached: int = 0  # those, or more if it is about to compute them for another request
    draining: bool = False  # it still gives pages, but takes no request
    lacks_adapter: bool = False  # the request's is not on its device


@dataclass(slots=True)
class Demand:
    """What placement knows of a request."""

    tokens: int  # the prompt, and any output so far
    output_tokens: int  # the most that it may still generate
    resumed: bool = False  # it has output already, from a worker that went away


@dataclass(slots=True)
class Placement:
    worker: str  # generates the output
    prefill: str | None = None  # computes the prompt for it
    peer: str | None = None  # has a prefix for whichever of the two computes the prompt


@dataclass(slots=True)
class _Way:
    """How one worker would get through the prompt."""

    worker: Candidate
    peer: str | None
    computed: int  # tokens
    wait_seconds: float
    fetch_seconds: float
    compute_seconds: float
    work: float  # in computed tokens

    @property
    def seconds(self) -> float:
        return max(self.wait_seconds, self.fetch_seconds) + self.compute_seconds


def place(demand: Demand, workers: Sequence[Candidate], split: Literal["auto", "always"]) -> Placement | None:
    ready = [worker for worker in workers if not worker.draining]
    if not ready:
        return None
    generators = [worker for worker in ready if worker.role != "prefill"] or ready
    prefills = [worker for worker in ready if worker.role == "prefill"]
    if split == "always" and prefills:
        generators = [worker for worker in generators if worker.role == "decode"] or generators
    # Sorted once, so that a request costs time in proportion to the fleet and not to its square.
    holders = sorted(workers, key=lambda worker: (-worker.stored, worker.requests))
    usual_rate = max(worker.prefill_rate for worker in workers) or GUESSED_PREFILL_RATE

    def best(among: list[Candidate], tokens_per_stream: int) -> _Way:
        def cost(way: _Way) -> tuple[float, float]:
            load = way.worker.requests * tokens_per_stream + way.worker.waiting_tokens
            load += ADAPTER_TOKENS * way.worker.lacks_adapter
            return load + WORK_WEIGHT * way.work, way.worker.recent_tokens

        return min((_way(demand, worker, holders, usual_rate) for worker in among), key=cost)

    alone = best(generators, TOKENS_PER_STREAM)
    worker = alone.worker
    prefills = [prefill for prefill in prefills if prefill.revision == worker.revision]
    # A client is watching a resumed stream stand still, so it takes the way with the fewest parts.
    if worker.role == "decode" and prefills and not demand.resumed:
        prefill = best(prefills, 1)
        if split == "always" or _split_pays(demand, alone, prefill):
            if demand.output_tokens == 1:  # the prefill is the whole job: nobody would read its pages
                return Placement(prefill.worker.address, peer=prefill.peer)
            return Placement(worker.address, prefill.worker.address, prefill.peer)
    return Placement(worker.address, peer=alone.peer)


def _way(demand: Demand, worker: Candidate, holders: list[Candidate], usual_rate: float) -> _Way:
    rate, missing = worker.prefill_rate or usual_rate, demand.tokens - worker.cached
    wait = worker.waiting_tokens / rate
    holder = next(holder for holder in holders if holder.revision == worker.revision)
    gain = holder.stored - worker.cached
    if gain >= SHORT_TOKENS:
        fetch = _fetch_seconds(worker, gain)
        if fetch < wait + gain / rate and _fetch_seconds(worker, gain, queued=False) < gain / rate:
            rest, share = missing - gain, max(COPY_SHARE, min(1.0, fetch * rate / gain))
            return _Way(worker, holder.address, rest, wait, fetch, rest / rate, rest + gain * share)
    return _Way(worker, None, missing, wait, 0.0, missing / rate, missing)


def _fetch_seconds(worker: Candidate, tokens: int, queued: bool = True) -> float:
    if not worker.fetch_rate:
        return 0.0
    return DETOUR_SECONDS + (tokens + queued * worker.fetching_tokens) / worker.fetch_rate


def _split_pays(demand: Demand, alone: _Way, prefill: _Way) -> bool:
    """False when the uncached part is short, the link is slow, or the prefill worker is behind."""
    if alone.computed < SHORT_TOKENS:
        return False
    decode = alone.worker
    # Pages move while later ones are computed.
    split = max(prefill.seconds + DETOUR_SECONDS, _fetch_seconds(decode, demand.tokens - decode.cached))
    stalls = alone.compute_seconds * (1 + min(decode.requests, STALLED_STREAMS))
    return split < alone.seconds + stalls
