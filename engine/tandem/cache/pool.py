"""The pages of the device, or of host memory: who holds them, and which prefixes they cache.

A page is held (its reference count is above 0), cached (not held, but named) or free. Only the holder that
allocated a page writes it, and once named it is full and never written again.
"""

from collections.abc import Callable, Iterator, MutableSequence
from itertools import chain
from typing import cast

from tandem.cache.eviction import EvictionPolicy, LikeliestToReturn

PAGES_PER_KEPT_FREE = 32  # with `on_evict`: running requests grow into these while others are being saved


class PagePool:
    def __init__(self, pages: int, policy: EvictionPolicy | None = None) -> None:
        self.size = pages
        self.in_use = 0
        self.lent = 0  # pages that `on_idle` or `on_evict` took, which are about to come back
        self.was_hit = bytearray(pages)  # since it was allocated
        self.changed: MutableSequence[bytes] | None = None  # gets each name that appears or goes
        # Offered the named pages that lose their last holder, in the order of their prefix. If it says True
        # it holds them, until `give_back`.
        self.on_idle: Callable[[list[int], int | None], bool] | None = None
        # Offered the cached pages that are to be freed next, in the same way. It holds them until `give_up`.
        self.on_evict: Callable[[list[int]], bool] | None = None
        self._policy = policy or LikeliestToReturn(pages)
        self._holders = [0] * pages
        self._names: list[bytes | None] = [None] * pages
        self._by_name: dict[bytes, int] = {}
        self._free = list(reversed(range(pages)))
        self.find = self._by_name.get

    def __contains__(self, name: bytes) -> bool:
        return name in self._by_name

    @property
    def available(self) -> int:
        return self.size - self.in_use

    @property
    def free(self) -> int:
        return len(self._free)

    def names(self) -> list[bytes]:
        return list(self._by_name)

    def names_of(self, pages: list[int]) -> list[bytes]:
        """For pages that have names."""
        names = self._names
        return cast(list[bytes], [names[page] for page in pages])

    def hottest(self) -> Iterator[bytes]:
        """Every name: those in use, then the others from the last to be evicted."""
        held = (name for name, page in self._by_name.items() if self._holders[page])
        return chain(held, (cast(bytes, self._names[page]) for page in self._policy.hottest()))

    def match(self, names: list[bytes]) -> list[int]:
        """The pages of the longest cached prefix. They are not held for the caller."""
        pages = []
        find = self.find
        for name in names:
            if (page := find(name)) is None:
                break
            pages.append(page)
        return pages

    def claim(self, cached: list[int], total: int, spare: int = 0) -> list[int] | None:
        """Hold `cached`, and new pages after them up to `total`; or nothing, unless `spare` pages remain.

        It also gives nothing while `on_evict` holds pages that it needs.
        """
        holders, was_hit = self._holders, self.was_hit
        missing = total - len(cached)
        if missing + [holders[page] for page in cached].count(0) + spare > self.available:
            return None
        if self.on_evict and self.free < missing <= self.free + self.lent:
            return None
        self.share(cached)
        if self.on_evict and self.free < missing:
            self._start_freeing(missing)
            if self.free < missing:
                self._cache(self._drop_holder(cached), None)
                return None
        for page in cached:
            was_hit[page] = True
        return cached + self.allocate(missing)

    def allocate(self, count: int) -> list[int]:
        """Hold `count` new pages, which must be available. Any that it must evict pass `on_evict` by."""
        pages = [self._free.pop() for _ in range(min(count, len(self._free)))]
        if evicted := self._policy.evict(count - len(pages)):
            self._forget(evicted)
            pages += evicted
        for page in pages:
            self._holders[page], self.was_hit[page] = 1, False
        self.in_use += count
        if self.on_evict and self.free + self.lent < self.size // (2 * PAGES_PER_KEPT_FREE):
            self._start_freeing(0)
        pages.sort()  # neighbours move between tiers in one copy
        return pages

    def share(self, pages: list[int]) -> None:
        """Add a holder to pages that are held or cached."""
        holders = self._holders
        if idle := [page for page in pages if not holders[page]]:
            self._policy.remove(idle)
            self.in_use += len(idle)
        for page in pages:
            holders[page] += 1

    def publish(self, pages: list[int], names: list[bytes]) -> None:
        """Let others find full pages. Of two pages with the same content, the first keeps the name."""
        for page, name in zip(pages, names, strict=True):
            if self._by_name.setdefault(name, page) == page:
                self._names[page] = name
        if self.changed is not None:
            self.changed.extend(names)

    def release(self, pages: list[int], output_tokens: int | None = None) -> None:
        """`output_tokens` is how many their request generated; None if they were not used, only moved."""
        cached = self._drop_holder(pages)
        if cached and self.on_idle and self.on_idle(cached[::-1], output_tokens):
            for page in cached:
                self._holders[page] = 1
            self.lent += len(cached)
        else:
            self._cache(cached, output_tokens)

    def give_back(self, pages: list[int], output_tokens: int | None) -> None:
        self.lent -= len(pages)
        self._cache(self._drop_holder(pages), output_tokens)

    def give_up(self, pages: list[int]) -> None:
        """Free what `on_evict` took, but for the pages that have found another holder meanwhile."""
        self.lent -= len(pages)
        idle = self._drop_holder(pages)
        self._forget(idle)
        self._free += idle
        self.in_use -= len(idle)

    def flush(self) -> int:
        """Forget every name, and say how many. Held pages stay with their holders."""
        named = list(self._by_name.values())
        idle = [page for page in named if not self._holders[page]]
        self._policy.remove(idle)
        self._free += idle
        self._forget(named)
        return len(named)

    def _start_freeing(self, count: int) -> None:
        """Have so many pages free soon, and some to spare."""
        assert self.on_evict
        wanted = min(count + self.size // PAGES_PER_KEPT_FREE - self.lent, self.available) - self.free
        if pages := self._policy.evict(wanted)[::-1]:
            for page in pages:
                self._holders[page] = 1
            self.in_use += len(pages)
            self.lent += len(pages)
            if not self.on_evict(pages):
                self.give_up(pages)

    def _drop_holder(self, pages: list[int]) -> list[int]:
        """Frees those with no holder and no name. Returns those with no holder but a name, deepest first."""
        holders, names = self._holders, self._names
        cached: list[int] = []
        free: list[int] = []
        for page in reversed(pages):
            holders[page] -= 1
            if not holders[page]:
                (free if names[page] is None else cached).append(page)
        self._free += free
        self.in_use -= len(free)
        return cached

    def _cache(self, pages: list[int], output_tokens: int | None) -> None:
        if pages:
            self._policy.add(pages, self.names_of(pages), output_tokens)
            self.in_use -= len(pages)

    def _forget(self, pages: list[int]) -> None:
        names = self.names_of(pages)
        for page, name in zip(pages, names, strict=True):
            del self._by_name[name]
            self._names[page] = None
        if self.changed is not None:
            self.changed.extend(names)
