"""A stream's life among the workers.

A stream is placed on one worker, or on two when it is split (see `protocol.messages`). When the worker
that generates dies, falls silent, drains or refuses, the stream is placed again as its prompt and the output
so far. With no worker to take it, it is parked until one is ready or its deadline passes.

Only a leg in its link's `legs` is listened to, and each placement has a new id. So the reader gets every
token once and in order, whatever a worker that was given up on still sends.
"""

import asyncio
import contextlib
import logging
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from time import monotonic

from tandem.config.router import RouterSettings
from tandem.protocol.adapters import UNREADABLE
from tandem.protocol.messages import Abort, Ended, Output, Resume
from tandem.router import admission, freshness, handover
from tandem.router.adapters import Catalogue
from tandem.router.assign import Assigner
from tandem.router.fleet import Fleet, Limits
from tandem.router.link import Address, Link
from tandem.router.metrics import Metrics
from tandem.router.stream import Leg, Outcome, Stream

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
        self._queued: set[Stream] = set()  # those with no token yet
        self._leaving: set[Link] = set()
        self._suspects: dict[Link, list[Stream]] = {}  # the streams that left each silent worker
        self._has_limits = asyncio.Event()
        self._freshness = freshness.Freshness()
        self.fleet = Fleet(self)
        self.adapters = Catalogue()
        self._assigner = Assigner(self.fleet, settings)
        self.metrics = Metrics(self.fleet, self._streams)
        self.no_worker = f"no worker took the request within {settings.worker_wait_seconds} s"

    async def run(self, listings: AsyncIterator[list[Address]]) -> None:
        async with asyncio.TaskGroup() as tasks:
            tasks.create_task(self.fleet.follow(listings))
            while True:
                await asyncio.sleep(RETRY_SECONDS)
                self._retry_parked()

    async def limits(self) -> Limits | None:
        """What the workers can take. Only they know, so this waits, for a bounded time, for the first.

        Raises `Overloaded`.
        """
        if self.fleet.limits is None:
            await self._hold(self._has_limits.wait)
        return self.fleet.limits

    async def learn_name(self, name: str) -> bool:
        """Only workers know the adapters, so with none ready this waits like `limits`. False if none came."""
        if name in self.adapters.names or self.fleet.ready():
            return True
        await self._hold(lambda: self.adapters.wait_for(name, self.fleet.ready))
        return name in self.adapters.names or bool(self.fleet.ready())

    async def _hold(self, wait: Callable[[], Awaitable[object]]) -> None:
        """It counts as a waiting request meanwhile, which wakes a service that has no workers."""
        if refusal := admission.refusal(self.metrics.held, self._settings.max_waiting, []):
            raise refusal
        self.metrics.held += 1
        try:
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(wait(), self._settings.worker_wait_seconds)
        finally:
            self.metrics.held -= 1

    def start(self, stream: Stream) -> None:
        ready = [link.load for link in self.fleet.ready()]
        if refusal := admission.refusal(len(self._queued), self._settings.max_waiting, ready):
            stream.retry_after = refusal.retry_after
            return self._end(stream, "overloaded", str(refusal))
        self._streams.add(stream)
        self._queued.add(stream)
        self._place(stream)

    def abort(self, stream: Stream) -> None:
        """Stop the stream's work on every worker. Harmless after its end."""
        if stream.outcome is None:
            self._end(stream, "aborted")

    # Placing

    def _place(self, stream: Stream) -> None:
        if self._assigner.assign(stream):
            if stream.prefill:
                self.metrics.splits.inc()
            return
        if stream.deadline is None:
            stream.deadline = monotonic() + self._settings.worker_wait_seconds
        if monotonic() < stream.deadline:
            self._parked[stream] = None
        else:
            cause = f"a worker {freshness.ADVICE}" if self.fleet.outdated() else stream.detail
            self._end(stream, "unavailable", ": ".join(filter(None, [self.no_worker, cause])))

    def _retry_parked(self) -> None:
        parked, self._parked = self._parked, {}
        # Streams that have begun come first: a client is watching them stand still.
        for stream in sorted(parked, key=lambda stream: (not stream.output, stream.priority)):
            if stream.outcome is None:
                stream.refused_by.clear()
                self._place(stream)

    # What links report

    def on_status(self, link: Link) -> None:
        fleet = self.fleet
        fleet.note(link)
        self._freshness.mark(fleet.links.values())
        for outdated in fleet.outdated():
            fleet.spawn(self._freshness.catch_up(outdated))
        for behind in self.adapters.learn(link, fleet.links.values()):
            fleet.spawn(self.adapters.tell(behind))
        fleet.update_limits()
        fleet.watch_caches()
        if link.state == "ready":
            self._has_limits.set()
            self._retry_parked()
        for leaver in fleet.draining():  # also one that had no peer until now
            self._hand_over(leaver)

    def on_empty(self, link: Link) -> None:
        if link.state == "ready":
            self.fleet.spawn(handover.welcome(link, self.fleet.ready()))

    def on_silent(self, link: Link) -> None:
        for leg in self._movable(link):
            # The worker may only be slow, and a suspicion must not fail a request.
            stream = leg.stream
            if stream.is_new_death(link):
                if stream.deaths + 1 >= MAX_DEATHS:
                    continue
                stream.deaths, stream.died_with = stream.deaths + 1, link.group
                self._suspects.setdefault(link, []).append(stream)
            self._move(stream, "silent")
        for stream in self._readers_of(link):  # they would wait until the read timed out
            self._move(stream, "silent")

    def on_heard(self, link: Link) -> None:
        """It has not died. That excuses a stream only once, or one that stalls workers would circle."""
        for stream in self._suspects.pop(link, ()):
            stream.deaths -= not stream.acquitted
            stream.acquitted, stream.died_with = True, None

    def on_outputs(self, link: Link, outputs: list[Output]) -> None:
        # A write is most of a token's cost, so a router that is behind catches up with one for each stream.
        behind = len(outputs) > 2 and sum(len(output.ids) for output in outputs[:-1]) > BEHIND_TOKENS
        for output in outputs:
            self._read(link, output, behind)
        if behind:
            for leg in link.legs.values():
                leg.stream.reader.flush()

    def on_lost(self, link: Link, expected: bool) -> None:
        self.fleet.note(link)
        self.fleet.update_limits()
        self._leaving.discard(link)
        self._suspects.pop(link, None)
        for leg in list(link.legs.values()):
            stream = leg.stream
            if stream.outcome:  # a reader may end other streams along with its own
                continue
            if not expected and stream.is_new_death(link):
                stream.deaths, stream.died_with = stream.deaths + 1, link.group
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
        for phase in output.phases:
            if (leg := legs.get(phase.id)) and leg.stream.phases is not None:
                leg.stream.phases.append((link.id, phase.name, now - phase.began, now - phase.ended))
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
        stream.deadline = stream.handed_over_by = None
        stream.refused_by.clear()
        self._queued.discard(stream)
        (metrics.between_tokens if stream.output else metrics.first_token).add(now - stream.token_at)
        stream.token_at = now
        self._count_cached(leg)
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

    def _count_cached(self, leg: Leg) -> None:
        """Tokens from a peer's cache cost nobody anything. Those from a prefill worker cost what it said."""
        stream = leg.stream
        known = stream.cached_tokens
        reused = leg.found + (0 if leg.leased and known is None else leg.fetched)
        stream.cached_tokens = min(reused, stream.prompt_len if known is None else known)

    def _ended(self, leg: Leg, ended: Ended) -> None:
        stream = leg.stream
        if ended.reason == "invalid":
            self._end(stream, "invalid", ended.detail)
        elif ended.reason in ("refused", "full") or leg is stream.prefill:
            stream.refused_by.add(leg.link.name)
            stream.detail = ended.detail
            if ended.detail.startswith(UNREADABLE):
                stream.unreadable_for |= {leg.link.name}
            self._recover(leg, "refused")
            if ended.reason == "full" and stream in self._parked and not stream.output:
                stream.retry_after = admission.retry_after([link.load for link in self.fleet.ready()])
                self._end(stream, "overloaded", "the service is overloaded: every worker's queue is full")
            elif stream in self._parked and not stream.output and stream.refused_by <= stream.unreadable_for:
                # Each retry would read the folder again, while the request took up a place in the queue.
                self._end(stream, "unavailable", ended.detail)
        else:
            if stream.cached_tokens is None:  # it asked for no token
                self._count_cached(leg)
            self._forget(leg)
            self._end(stream, ended.reason)

    # Moving

    def _recover(self, leg: Leg, cause: str) -> None:
        stream = leg.stream
        if leg is stream.prefill and stream.leg and not stream.lacks_prompt_rows:
            self.metrics.recoveries.labels(cause).inc()
            self._cancel(leg)
            stream.prefill = stream.leg.source = None
            stream.leg.link.send(Resume(stream.leg.id, None))
        else:
            self._move(stream, cause)

    def _move(self, stream: Stream, cause: str) -> None:
        self.metrics.recoveries.labels(cause).inc()
        self._pin(stream)
        self._withdraw(stream)
        self._place(stream)

    def _pin(self, stream: Stream) -> None:
        """An answer that one revision began is never finished by another."""
        if stream.output and stream.leg:
            stream.revision = stream.leg.link.revision

    def _movable(self, link: Link) -> Iterator[Leg]:
        """Those of the link's legs that another worker could take."""
        for leg in list(link.legs.values()):
            if leg.id in link.legs:
                self._pin(leg.stream)
                if self._assigner.takers(leg.stream):
                    yield leg

    def _readers_of(self, link: Link) -> list[Stream]:
        """The streams that may still be fetching pages from the worker."""
        return [
            stream
            for stream in self._streams
            if any(leg and leg.source is link and not leg.started for leg in (stream.prefill, stream.leg))
            and not (stream.prefill and stream.prefill.id in link.legs)
        ]

    def _hand_over(self, link: Link) -> None:
        for leg in self._movable(link):
            if leg.stream.cached_tokens is None:  # or what was computed for it here would count as cached
                self._count_cached(leg)
            leg.stream.handed_over_by = link
            self._move(leg.stream, "drained")
        if link not in self._leaving:
            self._leaving.add(link)
            self.fleet.spawn(handover.see_off(link, self.fleet.ready(), lambda: bool(self._readers_of(link))))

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
        self._queued.discard(stream)
        self._parked.pop(stream, None)
        stream.outcome, stream.detail = outcome, detail
        if stream.cached_tokens is not None:
            self.metrics.prompt_tokens.inc(stream.prompt_len)
            self.metrics.cached_tokens.inc(stream.cached_tokens)
        stream.reader.ended()
        del stream.reader  # the two point at each other, and the collector seldom runs
