"""Which cached page goes when a free one is needed. A policy sees only pages that nobody holds."""

from collections import OrderedDict
from typing import Protocol


class EvictionPolicy(Protocol):
    def add(self, pages: list[int]) -> None:
        """These lost their last holder. The deepest page of a prefix comes first."""

    def remove(self, pages: list[int]) -> None:
        """These were hit, and are held again."""

    def evict(self, count: int) -> list[int]:
        """Choose and forget `count` pages. There are at least so many."""


class LeastRecentlyUsed:
    """Evicts in the order of release, so a prefix shrinks from its end."""

    def __init__(self) -> None:
        self._order: OrderedDict[int, None] = OrderedDict()

    def add(self, pages: list[int]) -> None:
        order = self._order
        for page in pages:
            order[page] = None

    def remove(self, pages: list[int]) -> None:
        order = self._order
        for page in pages:
            del order[page]

    def evict(self, count: int) -> list[int]:
        return [self._order.popitem(last=False)[0] for _ in range(count)]
