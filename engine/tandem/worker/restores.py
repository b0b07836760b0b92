"""Brings pages to the device by their names: from host memory, then disk, then a peer's cache.

A request is restored when its turn has come and it has its pages, while the steps of others go on. It gets
whatever unbroken prefix arrives, and computes the rest. Its pages are never released while a copy may write
them. Everything here runs on the loop's thread.
"""

import logging
import secrets
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass
from functools import partial
from time import monotonic

from tandem.protocol.messages import Peer, Source
from tandem.scheduler.request import Request
from tandem.scheduler.scheduler import Scheduler
from tandem.tiers.host import HostTier
from tandem.tiers.speed import Speed
from tandem.tiers.tier import Listener, Post, Tier, Wanted

log = logging.getLogger(__name__)

OFFER_SECONDS = 4.0  # a peer answers as soon as its steps in flight have ended

Done = Callable[[int], None]  # told how many pages arrived


@dataclass(slots=True)
class _Borrowing:
    pages: list[int]
    done: Done
    deadline: float
    reading: int = 0  # pages


class Restores(Listener):
    def __init__(
        self, scheduler: Scheduler, host: HostTier | None, peers: Tier, prefill: Speed, post: Post
    ) -> None:
        super().__init__(post)
        self._scheduler, self._host, self._peers, self._prefill = scheduler, host, peers, prefill
        # By the first page that a restore lacks: the requests that lack it too, and wait to share it.
        self._followers: dict[bytes, list[Request]] = {}
        self._borrowings: dict[Wanted, _Borrowing] = {}
        self.host_tokens = self.disk_tokens = self.fetched_tokens = self.skipped = 0
        scheduler.restore = self._start

    def borrow(self, peer: Peer, names: list[bytes], pages: list[int], done: Done) -> None:
        """Read as many of the first names as the peer has into device pages, which the caller holds."""
        source = Source(peer.host, peer.port, secrets.token_hex(16))
        wanted = Wanted(names[-1], source, self, b"".join(names))
        self._borrowings[wanted] = _Borrowing(pages, done, monotonic() + OFFER_SECONDS)
        self._peers.open(wanted)

    def expire(self) -> None:
        now = monotonic()
        for wanted in [wanted for wanted, borrowing in self._borrowings.items() if borrowing.deadline < now]:
            self._on_lost(wanted, "the peer does not answer")

    def _start(self, request: Request) -> bool:
        """True if the request is ours until we call `scheduler.restored`."""
        scheduler, floor = self._scheduler, request.floor
        first, last = (scheduler.groups.pages(n, floor) for n in (request.published, self._aim(request)))
        if first >= last:
            return False
        if (name := request.names[request.published]) in self._followers:
            self._scheduler.release(request)
            self._followers[name].append(request)
        elif self._ask_next_tier(request, first, last):
            self._followers[name] = []
        else:
            return False
        return True

    def _aim(self, request: Request) -> int:
        return request.aim // self._scheduler.page_size

    def _ask_next_tier(self, request: Request, at: int, last: int) -> bool:
        """`at` and `last` count in the request's list of pages."""
        host, disk = self._host, self._host and self._host.disk
        names, pages = self._scheduler.names_of(request, 0, self._aim(request))[at:], request.pages[at:last]
        done = partial(self._arrived, request, at, last)
        if host and names[0] in host and self._beats_computing(host.speed):
            host.load(names, pages, partial(done, "host"))
        elif disk and names[0] in disk and self._beats_computing(disk.speed):
            disk.load(names, pages).add_done_callback(
                lambda load: self._post(partial(done, "disk", _count(load)))
            )
        elif peer := request.peer:  # the router has weighed this one
            request.peer = None
            self.borrow(peer, names, pages, partial(done, "peer"))
        else:
            return False
        return True

    def _beats_computing(self, speed: Speed) -> bool:
        slower = 0 < speed.per_second * self._scheduler.page_size < self._prefill.per_second
        self.skipped += slower
        return not slower

    def _arrived(self, request: Request, at: int, last: int, tier: str, count: int) -> None:
        scheduler = self._scheduler
        before, after = (scheduler.groups.stretches(pages, request.floor) for pages in (at, at + count))
        tokens, at = (after - before) * scheduler.page_size, at + count
        if tier == "host":
            self.host_tokens += tokens
        elif tier == "disk":
            self.disk_tokens += tokens
        else:
            request.fetched += tokens
            self.fetched_tokens += tokens
        if count and at < last and not request.ended and self._ask_next_tier(request, at, last):
            return
        followers = self._followers.pop(request.names[request.published])
        scheduler.advance(request, after * scheduler.page_size)
        for waiting in (request, *reversed(followers)):
            scheduler.restored(waiting)

    def _on_offer(self, wanted: Wanted, tokens: int) -> None:
        borrowing = self._borrowings.get(wanted)
        if borrowing and not borrowing.reading:
            if pages := borrowing.pages[: max(0, tokens) // self._scheduler.page_size]:
                borrowing.reading = len(pages)
                self._peers.read(wanted, 0, pages)
            else:
                self._on_read(wanted, None)

    def _on_lost(self, wanted: Wanted, why: str) -> None:
        if (borrowing := self._borrowings.get(wanted)) and not borrowing.reading:
            self._on_read(wanted, why)

    def _on_read(self, wanted: Wanted, error: str | None) -> None:
        borrowing = self._borrowings.pop(wanted)
        self._peers.close(wanted)
        count = 0 if error else borrowing.reading
        if error:
            self._count_failure(wanted, error)
        borrowing.done(count)


def _count(load: "Future[int]") -> int:
    if error := load.exception():
        log.error("a load from the disk tier failed", exc_info=error)
    return 0 if error else load.result()
