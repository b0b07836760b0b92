"""Requests whose pages come from a tier, from their arrival until the scheduler takes them.

A request gets pages only when the first of its tokens are on offer, so it never holds any while it waits in
another worker's queue. It goes to the scheduler once reading is over and the router has resumed it. Whatever
is missing by then, for whatever cause, is computed. Its pages are never released while a read may write them.

Everything here runs on the loop's thread.
"""

from collections import deque
from dataclasses import dataclass, field
from time import monotonic

from tandem.cache.names import content_name
from tandem.protocol.messages import Source
from tandem.scheduler.request import Request
from tandem.scheduler.scheduler import Scheduler
from tandem.tiers.tier import Listener, Post, Tier, Wanted

OFFER_SECONDS = 5.0  # the first token proves that the prompt is computed, so its offer must be close behind


@dataclass(slots=True, eq=False)
class _Fetch:
    request: Request
    wanted: Wanted
    length: int  # tokens wanted
    offered: int = 0
    reading_to: int = 0  # tokens, while a read is under way
    open: bool = True
    discarded: bool = False  # what it has read is not to be used
    resumed_at: float | None = None
    # The first page of each read, and the fetches that lack one too: they wait, and then share its pages.
    leads: list[bytes] = field(default_factory=list)
    followers: "list[_Fetch]" = field(default_factory=list)


class Fetches(Listener):
    def __init__(self, scheduler: Scheduler, tier: Tier, post: Post) -> None:
        super().__init__(post)
        self._scheduler = scheduler
        self._by_request: dict[Request, _Fetch] = {}
        self._by_wanted: dict[Wanted, _Fetch] = {}
        self._need_pages: deque[_Fetch] = deque()
        self._leaders: dict[bytes, _Fetch] = {}
        self.fetched_tokens = 0
        self.tier = tier

    def __len__(self) -> int:
        return len(self._by_request)

    @property
    def starved(self) -> bool:
        return bool(self._need_pages)

    def start(self, request: Request, source: Source) -> None:
        content = content_name(self._scheduler.root_of(request), request.tokens, request.media)
        wanted = Wanted(content, source, self)
        self._by_request[request] = self._by_wanted[wanted] = _Fetch(request, wanted, len(request.tokens))
        self.tier.open(wanted)

    def resume(self, request: Request, token: int | None) -> None:
        fetch = self._by_request.get(request)
        if fetch is None or fetch.resumed_at is not None:
            return
        fetch.resumed_at = monotonic()
        if token is None:
            self._close(fetch, "the source gave no first token")
        else:
            request.tokens.append(token)
            if reason := request.end_reason():
                self._scheduler.end(request, reason)
                self._close(fetch)
        self._proceed(fetch)

    def abort(self, request: Request) -> None:
        """For a request that has ended."""
        if fetch := self._by_request.get(request):
            self._close(fetch)
            self._proceed(fetch)

    def discard_all(self) -> None:
        """Have every request give up its pages as soon as it can, and be computed."""
        for fetch in list(self._by_request.values()):
            fetch.discarded = True
            self._close(fetch)
            self._proceed(fetch)

    def reserve(self) -> bool:
        """Give pages to the fetches that have an offer, in order, while there is room. True if any moved."""
        moved = False
        while self._need_pages:
            fetch = self._need_pages[0]
            if fetch.open and not self._place(fetch):
                break
            self._need_pages.popleft()
            moved = True
        self._scheduler.turned_away = self._need_pages[0].request if self._need_pages else None
        return moved

    def expire(self) -> None:
        before = monotonic() - OFFER_SECONDS
        for fetch in list(self._by_request.values()):
            if fetch.resumed_at is not None and fetch.resumed_at < before and fetch.offered < fetch.length:
                self._on_lost(fetch.wanted, "the source does not offer the pages")

    def _on_offer(self, wanted: Wanted, tokens: int) -> None:
        fetch = self._by_wanted.get(wanted)
        if fetch is None:
            return
        usable = fetch.length if tokens >= fetch.length else tokens - tokens % self._scheduler.page_size
        if usable > fetch.offered:
            if not fetch.offered:
                self._need_pages.append(fetch)
            fetch.offered = usable
            self._proceed(fetch)

    def _on_lost(self, wanted: Wanted, why: str) -> None:
        if fetch := self._by_wanted.get(wanted):
            self._close(fetch, why)
            self._proceed(fetch)

    def _on_read(self, wanted: Wanted, error: str | None) -> None:
        fetch = self._by_wanted[wanted]
        if error:
            self._close(fetch, error)
        else:
            gained = fetch.reading_to - fetch.request.computed
            fetch.request.fetched += gained
            self.fetched_tokens += gained
            self._scheduler.advance(fetch.request, fetch.reading_to)
            self._lead(fetch)
        fetch.reading_to = 0
        self._proceed(fetch)

    def _place(self, fetch: _Fetch) -> bool:
        scheduler, request = self._scheduler, fetch.request
        cached = scheduler.cached_prefix(request, fetch.length)
        has = scheduler.groups.stretches(len(cached), request.floor)
        lacked = request.names[has] if has < fetch.length // scheduler.page_size else None
        if lacked in self._leaders:
            self._leaders[lacked].followers.append(fetch)
            return True
        if not scheduler.reserve(request, cached):
            return False
        self._lead(fetch)
        self._proceed(fetch)
        return True

    def _lead(self, fetch: _Fetch) -> None:
        """Have later fetches wait for this one, if they lack the next whole page that it reads."""
        request = fetch.request
        if fetch.open and request.published < fetch.length // self._scheduler.page_size:
            name = request.names[request.published]
            if name not in self._leaders:
                self._leaders[name] = fetch
                fetch.leads.append(name)

    def _proceed(self, fetch: _Fetch) -> None:
        """Do whatever comes next for a fetch that something has happened to."""
        request, size = fetch.request, self._scheduler.page_size
        if fetch.reading_to:
            return
        if request.computed == fetch.length:
            self._close(fetch)
        if fetch.open:
            if request.pages and fetch.offered > request.computed:
                first, fetch.reading_to = request.computed // size, fetch.offered
                pages = self._scheduler.pages_of(request, first, -(-fetch.offered // size))
                self.tier.read(fetch.wanted, self._scheduler.groups.pages(first, request.floor), pages)
            return
        if request.ended or fetch.discarded or request.computed < fetch.length:
            self._scheduler.release(request)
        if request.ended or fetch.resumed_at is not None:
            del self._by_request[request], self._by_wanted[fetch.wanted]
            if not request.ended:
                self._scheduler.add(request)

    def _close(self, fetch: _Fetch, failure: str | None = None) -> None:
        if not fetch.open:
            return
        fetch.open = False
        self.tier.close(fetch.wanted)
        for name in fetch.leads:
            del self._leaders[name]
        self._need_pages += fetch.followers
        if failure:
            self._count_failure(fetch.wanted, failure)
