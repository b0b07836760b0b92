"""Cache groups: which pages a request has, when some of a model's layers see only a window.

A page holds one stretch of tokens for the layers of one group, and the pages of all groups have one size. A
request has a page of every full group for each stretch, and one of every window group from its floor on: the
first stretch that a window can still reach. It keeps them in one list, by stretch and then by group, so a
tier sees only a list of names, as ever. A model with no window has one full group, and a page a stretch.
"""

from collections.abc import Callable, Sequence

from msgspec import Struct

ALIGN = 64  # attention reads keys in blocks of up to so many, each from its start


class Groups(Struct, frozen=True):
    full: int = 1
    windowed: int = 0
    window: int = 0  # keys that must be there for a query, its own included

    @property
    def total(self) -> int:
        return self.full + self.windowed

    def floor(self, position: int, page_size: int) -> int:
        """The first stretch whose window pages the query at `position` needs."""
        return max(0, position - self.window + 1) // ALIGN * ALIGN // page_size if self.windowed else 0

    def pages(self, stretches: int, floor: int) -> int:
        """How many pages the first stretches have."""
        return stretches * self.full + max(0, stretches - floor) * self.windowed

    def stretches(self, pages: int, floor: int) -> int:
        """How many stretches the first pages complete."""
        below = floor * self.full
        if pages < below:
            return pages // self.full
        whole = (pages - below) // self.total
        return floor + whole if below or whole else 0

    def names(self, chain: Sequence[bytes], first: int, end: int, floor: int) -> list[bytes]:
        """Of the pages of those stretches. The first group's are those of the `chain` itself."""
        if not self.windowed:
            return list(chain[first:end])
        return [
            _in_group(chain[at], group)
            for at in range(first, end)
            for group in range(self.full if at < floor else self.total)
        ]

    def table(self, pages: list[int], group: int, first: int, floor: int) -> tuple[int, list[int]]:
        """One group's pages from the stretch `first` on, and the stretch that they begin at."""
        upper = pages[self.pages(max(first, floor), floor) + group :: self.total]
        if group >= self.full:
            return max(first, floor), upper
        return first, pages[first * self.full + group : floor * self.full : self.full] + upper

    def split(self, pages: list[int], floor: int, higher: int) -> tuple[list[int], list[int]]:
        """The list for a higher floor, and the pages that it no longer has."""
        first, end = self.pages(floor, floor), self.pages(higher, floor)
        between = list(enumerate(pages[first:end]))
        kept = [page for at, page in between if at % self.total < self.full]
        behind = [page for at, page in between if at % self.total >= self.full]
        return pages[:first] + kept + pages[end:], behind

    def longest_hit(self, chain: Sequence[bytes], page_size: int, has: Callable[[bytes], bool]) -> int:
        """The most stretches of the chain that a request can go on from, with the pages that are there."""

        def whole(at: int, groups: range) -> bool:
            return all(has(_in_group(chain[at], group)) for group in groups)

        hit = next((at for at in range(len(chain)) if not whole(at, range(self.full))), len(chain))
        at = hit
        while at > self.floor(hit * page_size, page_size):
            at -= 1
            if not whole(at, range(self.full, self.total)):
                hit = at
        return hit

    def peak(self, tokens: int, chunk: int, page_size: int) -> int:
        """The most pages that a request of `tokens` needs at once, if it is computed in such chunks."""
        stretches = -(-tokens // page_size)
        near = -(-(self.window + ALIGN + chunk) // page_size) + 1
        return self.pages(stretches, max(0, stretches - near))


def _in_group(name: bytes, group: int) -> bytes:
    """It differs in the part that routers know pages by."""
    return bytes([name[0] ^ group]) + name[1:]
