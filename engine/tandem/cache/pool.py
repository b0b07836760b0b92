"""The device's pages: who holds them, and which prefixes they cache.

A page is held (its reference count is above 0), cached (not held, but named) or free. Only the holder that
allocated a page writes it, and once named it is full and never written again.
"""

from tandem.cache.eviction import EvictionPolicy, LeastRecentlyUsed


class PagePool:
    def __init__(self, pages: int, policy: EvictionPolicy | None = None) -> None:
        self.size = pages
        self.in_use = 0
        self._policy = policy or LeastRecentlyUsed()
        self._holders = [0] * pages
        self._names: list[bytes | None] = [None] * pages
        self._by_name: dict[bytes, int] = {}
        self._free = list(reversed(range(pages)))

    @property
    def available(self) -> int:
        return self.size - self.in_use

    def match(self, names: list[bytes]) -> list[int]:
        """The pages of the longest cached prefix. They are not held for the caller."""
        pages = []
        find = self._by_name.get
        for name in names:
            if (page := find(name)) is None:
                break
            pages.append(page)
        return pages

    def claim(self, cached: list[int], total: int, spare: int = 0) -> list[int] | None:
        """Hold `cached`, and new pages after them up to `total`; or nothing, unless `spare` pages remain."""
        holders = self._holders
        idle = [page for page in cached if not holders[page]]
        missing = total - len(cached)
        if missing + len(idle) + spare > self.available:
            return None
        self._policy.remove(idle)
        self.in_use += len(idle)
        for page in cached:
            holders[page] += 1
        return cached + self.allocate(missing)

    def allocate(self, count: int) -> list[int]:
        """Hold `count` new pages, which must be available."""
        pages = [self._free.pop() for _ in range(min(count, len(self._free)))]
        for page in self._policy.evict(count - len(pages)):
            name = self._names[page]
            assert name is not None
            del self._by_name[name]
            self._names[page] = None
            pages.append(page)
        for page in pages:
            self._holders[page] = 1
        self.in_use += count
        pages.sort()  # neighbours move between tiers in one copy
        return pages

    def share(self, pages: list[int]) -> None:
        """Add a holder to pages that are held already."""
        for page in pages:
            self._holders[page] += 1

    def publish(self, pages: list[int], names: list[bytes]) -> None:
        """Let others find full pages. Of two pages with the same content, the first keeps the name."""
        for page, name in zip(pages, names, strict=True):
            if self._by_name.setdefault(name, page) == page:
                self._names[page] = name

    def release(self, pages: list[int]) -> None:
        holders, names = self._holders, self._names
        cached: list[int] = []
        free: list[int] = []
        for page in reversed(pages):
            holders[page] -= 1
            if not holders[page]:
                (free if names[page] is None else cached).append(page)
        self._free += free
        self._policy.add(cached)
        self.in_use -= len(free) + len(cached)
