"""A stream's life among the workers.

A stream is placed on one worker, or on two when it is split (see `protocol.messages`). When the worker
that generates dies or refuses, the stream is placed again as its prompt and the output so far. With no
worker to take it, it is parked until one is ready or its deadline passes.

Only a leg in its link's `legs` is listened to, and each placement has a new id. So the reader gets every
token once and in order, whatever a worker that was given up on still sends.
"""

import asyncio
import contextlib
import itertools
import logging
import secrets
from collections.abc import AsyncIterator
from time import monotonic

from tandem.config.router import RouterSettings
from tandem.protocol.messages import Abort, Ended, Output, Resume, Source, Submit
from tandem.router.fleet import Fleet, Limits
from tandem.router.link import Address, Link
from tandem.router.metrics import Metrics
from tandem.router.placement import Demand, Placement, place
from tandem.router.stream import Leg, Outcome, Stream, pack

log = logging.getLogger("tandem.router")

MAX_DEATHS = 2  # a request may be what kills them, and must not get to kill a third
RETRY_SECONDS = 0.25
# Tokens of earlier steps that are still unread when a step's frame is: some 10 ms of writes.
BEHIND_TOKENS = 1024


class Dispatcher:
    def __init__(self, settings: RouterSettings) -> None:
        self._settings = settings
        self._streams: set[Stream] = set()
        self._parked: dict[Stream, None] = {}  # oldest first
        self._ids = itertools.count(1)
        self._has_limits = asyncio.Event()
        self.fleet = Fleet(self)
        self.metrics = Metrics(self.fleet, self._streams)
        self.no_worker = f"no worker took the request within {settings.worker_wait_seconds} s"

    async def run(self, listings: AsyncIterator[list[Address]]) -> None:
        async with asyncio.TaskGroup() as tasks:
            tasks.create_task(self.fleet.follow(listings))
            while True:
                await asyncio.sleep(RETRY_SECONDS)
                self._retry_parked()

    async def limits(self) -> Limits | None:
        """What the workers can take. Only they know, so this waits, for a bounded time, for the first."""
        if self.fleet.limits is None:
            self.metrics.held += 1
            try:
                with contextlib.suppress(TimeoutError):
                    await asyncio.wait_for(self._has_limits.wait(), self._settings.worker_wait_seconds)
            finally:
                self.metrics.held -= 1
        return self.fleet.limits

    def start(self, stream: Stream) -> None:
        self._streams.add(stream)
        self._place(stream)

    def abort(self, stream: Stream) -> None:
        """Stop the stream's work on every worker. Harmless after its end."""
        if stream.outcome is None:
            self._end(stream, "aborted")

    # Placing

    def _place(self, stream: Stream) -> None:
        ready = [link.candidate() for link in self.fleet.ready() if link.name not in stream.refused_by]
        done = len(stream.output)
        demand = Demand(stream.prompt_len, max(1, stream.max_tokens - done), resumed=done > 0)
        if placement := place(demand, ready, self._settings.split):
            self._submit(stream, placement)
            return
        if stream.deadline is None:
            stream.deadline = monotonic() + self._settings.worker_wait_seconds
        if monotonic() < stream.deadline:
            self._parked[stream] = None
        else:
            self._end(stream, "unavailable", ": ".join(filter(None, [self.no_worker, stream.detail])))

    def _retry_parked(self) -> None:
        parked, self._parked = self._parked, {}
        for stream in parked:
            stream.refused_by.clear()
            self._place(stream)

    def _submit(self, stream: Stream, placement: Placement) -> None:
        leg_id = next(self._ids)
        tokens = stream.prompt + pack(stream.output) if stream.output else stream.prompt
        shared = leg_id, tokens, stream.prompt_len
        source, to_compute = None, len(tokens) // 4
        results = stream.results
        options = results.missing() if results else None
        if placement.prefill:
            link, lease = self.fleet.links[placement.prefill], secrets.token_hex(16)
            link.send(Submit(*shared, 1, stream.sampling, stream.stop_tokens, lease=lease, options=options))
            options = results.after_prompt(stream.prompt_len) if results else None
            stream.prefill = Leg(leg_id, stream, link, to_compute)
            link.add(stream.prefill)
            source, to_compute = Source(link.address.host, link.address.port, lease), 0
            self.metrics.splits.inc()
        link = self.fleet.links[placement.worker]
        how = stream.max_tokens, stream.sampling, stream.stop_tokens
        link.send(Submit(*shared, *how, source=source, options=options))
        stream.leg = Leg(leg_id, stream, link, to_compute)
        link.add(stream.leg)

    # What links report

    def on_status(self, link: Link) -> None:
        self.fleet.update_limits()
        if link.state == "ready":
            self._has_limits.set()
            self._retry_parked()

    def on_outputs(self, link: Link, outputs: list[Output]) -> None:
        # A write is most of a token's cost, so a router that is behind catches up with one for each stream.
        behind = len(outputs) > 2 and sum(len(output.ids) for output in outputs[:-1]) > BEHIND_TOKENS
        for output in outputs:
            self._read(link, output, behind)
        if behind:
            for leg in link.legs.values():
                leg.stream.reader.flush()

    def on_lost(self, link: Link, expected: bool) -> None:
        self.fleet.update_limits()
        for leg in list(link.legs.values()):
            stream = leg.stream
            stream.deaths += not expected
            stream.deadline = None
            if stream.deaths >= MAX_DEATHS:
                self._end(stream, "unavailable", f"{MAX_DEATHS} workers died while they ran this request")
            else:
                self._recover(leg, "died")

    def _read(self, link: Link, output: Output, hold: bool) -> None:
        legs, now, gap = link.legs, monotonic(), self.metrics.between_tokens.add
        for leg_id, found, fetched in output.reused:
            if leg := legs.get(leg_id):
                leg.found, leg.fetched = found, fetched
        for result in output.results:
            if (leg := legs.get(result.id)) and leg.stream.results:
                leg.stream.results.add(result)
        for leg_id, token in zip(output.ids, output.tokens, strict=True):
            leg = legs.get(leg_id)
            if leg is None:
                continue
            stream = leg.stream
            if leg.started:
                gap(now - stream.token_at)
                stream.token_at = now
                self._deliver(leg, token, hold)
            else:
                self._first_token(leg, token, now)
        for ended in output.ended:
            if leg := legs.get(ended.id):
                self._ended(leg, ended)

    def _deliver(self, leg: Leg, token: int, hold: bool = False) -> None:
        stream = leg.stream
        stream.output.append(token)
        last = len(stream.output) >= stream.max_tokens
        try:
            stopped = token in stream.stop_tokens or stream.reader.read(token, hold or last)
        except Exception:  # let through, it would close the link and count as a death for every stream
            log.exception("a stream's reader failed")
            self._end(stream, "unavailable", "the router could not write the answer")
            return
        if stopped or last:
            if leg is stream.leg and (last or token in stream.stop_tokens):
                self._forget(leg)
            self._end(stream, "stop" if stopped else "length")

    def _first_token(self, leg: Leg, token: int, now: float) -> None:
        stream, metrics = leg.stream, self.metrics
        leg.link.start(leg)
        stream.deadline = None
        stream.refused_by.clear()
        (metrics.between_tokens if stream.output else metrics.first_token).add(now - stream.token_at)
        stream.token_at = now
        # Fetched tokens were computed for this request, unless an earlier worker said that it had them.
        if stream.cached_tokens is None:
            stream.cached_tokens = min(leg.found, stream.prompt_len)
        else:
            stream.cached_tokens = min(leg.found + leg.fetched, stream.cached_tokens)
        if leg.fetched:
            metrics.fetched_tokens.inc(leg.fetched)

        if leg is stream.prefill:
            leg.link.remove(leg)
            self._deliver(leg, token)
            if stream.leg:
                stream.leg.link.send(Resume(stream.leg.id, token))
        else:
            self._cancel(stream.prefill)  # frees the lease, even if the decode worker never reached it
            stream.prefill = None
            self._deliver(leg, token)

    def _ended(self, leg: Leg, ended: Ended) -> None:
        stream = leg.stream
        if ended.reason == "invalid":
            self._end(stream, "invalid", ended.detail)
        elif ended.reason == "refused" or leg is stream.prefill:
            stream.refused_by.add(leg.link.name)
            stream.detail = ended.detail
            self._recover(leg, "refused")
        else:
            if stream.cached_tokens is None:  # it asked for no token
                stream.cached_tokens = min(leg.found, stream.prompt_len)
            self._forget(leg)
            self._end(stream, ended.reason)

    def _recover(self, leg: Leg, cause: str) -> None:
        stream = leg.stream
        self.metrics.recoveries.labels(cause).inc()
        if leg is stream.prefill and stream.leg and not stream.lacks_prompt_rows:
            self._cancel(leg)
            stream.prefill = None
            stream.leg.link.send(Resume(stream.leg.id, None))
        else:
            self._withdraw(stream)
            self._place(stream)

    # Ending

    def _forget(self, leg: Leg) -> None:
        """For a generating leg that its worker has ended too, which needs no abort."""
        leg.link.remove(leg)
        leg.stream.leg = None

    def _cancel(self, leg: Leg | None) -> None:
        if leg:
            leg.link.remove(leg)
            leg.link.send(Abort(leg.id))

    def _withdraw(self, stream: Stream) -> None:
        self._cancel(stream.leg)
        self._cancel(stream.prefill)
        stream.leg = stream.prefill = None

    def _end(self, stream: Stream, outcome: Outcome, detail: str = "") -> None:
        self._withdraw(stream)
        self._streams.discard(stream)
        self._parked.pop(stream, None)
        stream.outcome, stream.detail = outcome, detail
        if stream.cached_tokens is not None:
            self.metrics.prompt_tokens.inc(stream.prompt_len)
            self.metrics.cached_tokens.inc(stream.cached_tokens)
        stream.reader.ended()
        del stream.reader  # the two point at each other, and the collector seldom runs
