"""How a request gets pages, names them and gives them up. The scheduler adds when.

The pages of a request's first `published` stretches are full and known to the cache; only it may write the
others. `tandem.protocol.groups` says how they lie in its list.
"""

from collections.abc import Callable

from tandem.cache.names import extend_names, root_name, salted
from tandem.cache.pool import PagePool
from tandem.protocol.status import Capacity
from tandem.scheduler.request import Request
from tandem.scheduler.step import Step


class Paging:
    def __init__(self, capacity: Capacity) -> None:
        self.pool = PagePool(capacity.pages)
        self.root = root_name(capacity.fingerprint)
        self.page_size, self.groups = capacity.page_size, capacity.groups
        self._longest_chunk = capacity.longest_chunk
        self.stored: Callable[[bytes], bool] = self.pool.__contains__  # in any of this worker's tiers

    def root_of(self, request: Request) -> bytes:
        return salted(self.root, request.cache_salt, request.adapter)

    def room(self, request: Request) -> int:
        """The tokens that its pages reach to."""
        return self.groups.stretches(len(request.pages), request.floor) * self.page_size

    def pages_of(self, request: Request, first: int, end: int) -> list[int]:
        """Of the stretches from `first` to `end`."""
        count, floor = self.groups.pages, request.floor
        return request.pages[count(first, floor) : count(end, floor)]

    def names_of(self, request: Request, first: int, end: int) -> list[bytes]:
        return self.groups.names(request.names, first, end, request.floor)

    def cached_prefix(self, request: Request, tokens: int) -> list[int]:
        """The first of the pages that it needs to go on after `tokens` tokens, as far as they are cached."""
        self._name(request)
        request.floor = floor = self.groups.floor(tokens, self.page_size)
        pages = self.pool.match(self.names_of(request, 0, request.reusable(tokens) // self.page_size))
        return pages[: self.groups.pages(self.groups.stretches(len(pages), floor), floor)]

    def advance(self, request: Request, computed: int) -> None:
        """Its pages hold `computed` tokens, or will before any step that is scheduled from now on attends."""
        request.computed = computed
        first, full = request.published, min(computed, len(request.tokens)) // self.page_size
        if full > first:
            if full > len(request.names):
                self._name(request)
            self.pool.publish(self.pages_of(request, first, full), self.names_of(request, first, full))
            request.published = full

    def release(self, request: Request) -> None:
        """Take its pages away. No step or transfer may still use them."""
        self.advance(request, request.computed)
        self.pool.release(request.pages, request.output_len if request.started else None)
        request.pages = []
        request.computed = request.published = request.floor = 0

    def _name(self, request: Request) -> None:
        extend_names(request.names, self.root_of(request), request.tokens, self.page_size, request.media)

    def _claim_prompt(self, request: Request, spare: int) -> bool:
        """Pages for all its tokens. With window groups, for the prefix to be reused and one chunk."""
        known, size = len(request.tokens), self.page_size
        request.aim = request.reusable(known - 1)  # sampling needs the last token's logits
        if not self.groups.windowed:
            return self._claim(request, self.cached_prefix(request, request.aim), known, spare)
        request.aim = self._likely_hit(request, request.aim // size) * size
        tokens = min(known, request.aim + self._longest_chunk)
        cached = self.cached_prefix(request, request.aim)
        now = self.groups.pages(-(-tokens // size), request.floor)
        later = self.groups.peak(known, self._longest_chunk, size) - now if tokens < known else 0
        return self._claim(request, cached, tokens, spare + max(0, later))

    def _likely_hit(self, request: Request, most: int) -> int:
        """In stretches. It must be chosen before a tier is asked, since it decides which windows count."""
        self._name(request)
        has = self.pool.__contains__ if request.missed_aims > 1 else self.stored
        hit = self.groups.longest_hit(request.names[:most], self.page_size, has)
        if request.peer and not request.missed_aims:
            return max(hit, min(most, request.peer.tokens // self.page_size))
        return hit

    def _reached_aim(self, request: Request) -> bool:
        """If not, it lacks some of the window before its next token, and must start again."""
        reached = request.floor <= self.groups.floor(request.computed, self.page_size)
        if reached:
            request.missed_aims = 0
        else:
            request.missed_aims, request.fetched = request.missed_aims + 1, 0
        return reached

    def _lacks_for_chunk(self, request: Request) -> int:
        """In stretches."""
        tokens = min(len(request.tokens), request.computed + self._longest_chunk)
        return max(0, -(-(tokens - self.room(request)) // self.page_size))

    def _claim(self, request: Request, cached: list[int], tokens: int, spare: int) -> bool:
        total = self.groups.pages(-(-tokens // self.page_size), request.floor)
        pages = self.pool.claim(cached, total, spare)
        if pages is None:
            return False
        request.pages = pages
        request.published = self.groups.stretches(len(cached), request.floor)
        request.computed = request.published * self.page_size
        return True

    def _add_pages(self, request: Request, stretches: int, step: Step) -> None:
        """For a request that has a row. They must be available."""
        self.advance(request, request.computed)
        first = self.room(request) // self.page_size
        request.pages += self.pool.allocate(stretches * self.groups.total)
        self._write_tables(request, first, step)

    def _write_tables(self, request: Request, first: int, step: Step) -> None:
        for group in range(self.groups.total):
            step.pages.append(
                (request.row, group, *self.groups.table(request.pages, group, first, request.floor))
            )

    def _take_behind(self, request: Request) -> list[int]:
        """Take out the pages that its windows have left. Steps in flight may still read them."""
        floor = self.groups.floor(min(request.computed, len(request.tokens) - 1), self.page_size)
        if floor <= request.floor:
            return []
        self.advance(request, request.computed)
        request.pages, behind = self.groups.split(request.pages, request.floor, floor)
        request.floor = floor
        return behind
