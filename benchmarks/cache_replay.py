#!/usr/bin/env python3
"""Replay a Mooncake trace through the router's placement and index, and the workers' page pools.

    cache_replay.py mooncake_synthetic_trace.jsonl --workers 4 --kv-tokens 550000

Only time is modelled: a worker takes its prompts in order at a fixed speed, and decodes at a fixed pace.
"""

import argparse
import heapq
import itertools
from array import array
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from tandem.cache.names import extend_names, pack_keys, root_name, unpack_keys
from tandem.cache.pool import PagePool
from tandem.config.errors import SetupError
from tandem.protocol.messages import Holdings
from tandem.protocol.trace import BLOCK_TOKENS, Arrival, read_trace
from tandem.router.index import CacheIndex
from tandem.router.placement import Candidate, Demand, place

PAGE = 64
# Of qwen3-8b on an H100. Its cache takes 147 KB a token.
PREFILL_RATE = 40_000
TOKEN_SECONDS = 0.02
LINKS = {"TCP, 3.3 GB/s": 22_000, "RDMA, 50 GB/s": 340_000}


@dataclass
class Request:
    arrival: Arrival
    names: list[bytes]  # of the prompt and the output
    keys: list[int]  # of the prompt


def make_request(number: int, arrival: Arrival) -> Request:
    """Equal blocks get equal tokens, and all else tokens that no other request has."""
    tokens = array("i")
    for block in arrival.blocks:
        tokens += array("i", [block]) * BLOCK_TOKENS
    del tokens[arrival.input_tokens :]
    tokens += array("i", [-1 - number]) * (arrival.input_tokens + arrival.output_tokens - len(tokens))
    names: list[bytes] = []
    extend_names(names, root_name("replay"), tokens, PAGE)
    return Request(arrival, names, unpack_keys(pack_keys(names[: arrival.input_tokens // PAGE])))


class Clock:
    def __init__(self) -> None:
        self.now = 0.0
        self._events: list[tuple[float, int, Callable[[], None]]] = []
        self._order = itertools.count()

    def after(self, seconds: float, event: Callable[[], None]) -> None:
        heapq.heappush(self._events, (self.now + seconds, next(self._order), event))

    def run(self) -> None:
        while self._events:
            self.now, _, event = heapq.heappop(self._events)
            event()


class Worker:
    def __init__(self, name: str, kv_tokens: int, rate: float, fetch_rate: float, clock: Clock) -> None:
        self.name, self._rate, self._fetch_rate, self._clock = name, rate, fetch_rate, clock
        self.pool, self.index = PagePool(kv_tokens // PAGE), CacheIndex()
        self.pool.changed = []
        self._queue: deque[tuple[Request, Worker | None, int]] = deque()
        self._busy = False
        self._requests = self._waiting_tokens = 0
        self.found = self.fetched = self.computed = 0
        self.first_token_seconds: list[float] = []

    def candidate(self, request: Request) -> Candidate:
        stored, cached = self.index.match(request.keys)
        return Candidate(
            self.name,
            "mixed",
            "replay",
            requests=self._requests,
            waiting_tokens=self._waiting_tokens,
            recent_tokens=self.index.recent(self._clock.now),
            prefill_rate=self._rate,
            fetch_rate=self._fetch_rate,
            stored=stored * PAGE,
            cached=cached * PAGE,
        )

    def submit(self, request: Request, peer: "Worker | None" = None) -> None:
        new = request.arrival.input_tokens - self.candidate(request).cached
        expected = request.arrival.input_tokens - peer.candidate(request).stored if peer else new
        self.index.expect(request.keys)
        self.index.add_recent(new, self._clock.now)
        self._requests += 1
        self._waiting_tokens += expected
        self._queue.append((request, peer, expected))
        self._admit()

    def _admit(self) -> None:
        if self._busy or not self._queue:
            return
        request, peer, expected = self._queue[0]
        prompt = request.arrival.input_tokens
        reusable = request.names[: (prompt - 1) // PAGE]  # the last token is always computed
        own = self.pool.match(reusable)
        pages = self.pool.claim(own, len(request.names) + 1)
        if pages is None:
            return
        self._queue.popleft()
        self._report()
        found = len(own) * PAGE
        fetched = max(0, len(peer.pool.match(reusable)) * PAGE - found) if peer else 0
        self.found += found
        self.fetched += fetched
        self.computed += prompt - found - fetched
        self._busy = True
        seconds = fetched / self._fetch_rate + (prompt - found - fetched) / self._rate
        self._clock.after(seconds, partial(self._first_token, request, pages, expected))

    def _first_token(self, request: Request, pages: list[int], expected: int) -> None:
        self.first_token_seconds.append(self._clock.now - request.arrival.at)
        self._publish(pages, request.names[: len(request.keys)])
        self._waiting_tokens -= expected
        self._busy = False
        self._clock.after(request.arrival.output_tokens * TOKEN_SECONDS, partial(self._end, request, pages))
        self._admit()

    def _end(self, request: Request, pages: list[int]) -> None:
        self._publish(pages[len(request.keys) :], request.names[len(request.keys) :])
        self.pool.release(pages, request.arrival.output_tokens)
        self.index.stop_expecting(request.keys)
        self._requests -= 1
        self._admit()

    def _publish(self, pages: list[int], names: list[bytes]) -> None:
        self.pool.publish(pages[: len(names)], names)
        self._report()

    def _report(self) -> None:
        pool = self.pool
        changed, pool.changed = pool.changed or [], []
        removed = pack_keys(name for name in changed if name not in pool)
        self.index.apply(Holdings(False, removed, pack_keys(name for name in changed if name in pool)))


def by_placement(request: Request, workers: list[Worker], _: int) -> None:
    by_name = {worker.name: worker for worker in workers}
    demand = Demand(request.arrival.input_tokens, request.arrival.output_tokens)
    placement = place(demand, [worker.candidate(request) for worker in workers], "auto")
    assert placement
    by_name[placement.worker].submit(request, by_name.get(placement.peer or ""))


def round_robin(request: Request, workers: list[Worker], number: int) -> None:
    workers[number % len(workers)].submit(request)


@dataclass
class Figures:
    found: float  # shares of all prompt tokens
    fetched: float
    imbalance: float  # the most tokens that a worker computed, over the mean
    first_token_seconds: float  # the mean

    @property
    def hits(self) -> float:
        return self.found + self.fetched


def replay(
    requests: list[Request],
    route: Callable[[Request, list[Worker], int], None],
    count: int,
    kv_tokens: int,
    rate: float = PREFILL_RATE,
    fetch_rate: float = 1,
) -> Figures:
    clock = Clock()
    workers = [Worker(str(number), kv_tokens, rate, fetch_rate, clock) for number in range(count)]
    for number, request in enumerate(requests):
        if len(request.names) >= kv_tokens // PAGE:
            raise SetupError(f"request {number + 1} does not fit in a worker's cache: raise --kv-tokens")
        clock.after(request.arrival.at, partial(route, request, workers, number))
    clock.run()
    total = sum(request.arrival.input_tokens for request in requests)
    computed = [worker.computed for worker in workers]
    return Figures(
        sum(worker.found for worker in workers) / total,
        sum(worker.fetched for worker in workers) / total,
        max(computed) * count / sum(computed),
        sum(sum(worker.first_token_seconds) for worker in workers) / len(requests),
    )


def compare(arrivals: list[Arrival], count: int, kv_tokens: int) -> dict[str, Figures]:
    requests = [make_request(number, arrival) for number, arrival in enumerate(arrivals)]
    rows = {"One pooled cache": replay(requests, round_robin, 1, count * kv_tokens, count * PREFILL_RATE)}
    for link, rate in LINKS.items():
        rows[f"Placement, {link}"] = replay(requests, by_placement, count, kv_tokens, fetch_rate=rate)
    return rows | {"Round-robin": replay(requests, round_robin, count, kv_tokens)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("trace", type=Path)
    parser.add_argument("--workers", type=int, default=4)
    parser.add_argument("--kv-tokens", type=int, default=550_000, help="of each worker")
    args = parser.parse_args()
    if args.workers < 1:
        parser.error("--workers must be at least 1")
    try:
        rows = compare(read_trace(args.trace), args.workers, args.kv_tokens)
    except SetupError as error:
        raise SystemExit(error.report()) from None
    pooled = rows["One pooled cache"].hits
    print("| Routing | Own cache | From peers | Share of pooled hits | Busiest / mean | Mean first token |")
    print("|---|---|---|---|---|---|")
    for name, row in rows.items():
        share = f"{row.hits / pooled:.1%}" if pooled else "no hits"
        print(
            f"| {name} | {row.found:.1%} | {row.fetched:.1%} | {share} | {row.imbalance:.2f} "
            f"| {row.first_token_seconds:.2f} s |"
        )


if __name__ == "__main__":
    main()
