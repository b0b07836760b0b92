"""Which cached page goes when a free one is needed. A policy sees only pages that nobody holds."""

from array import array
from collections import OrderedDict
from collections.abc import Iterator
from typing import Protocol


class EvictionPolicy(Protocol):
    def add(self, pages: list[int], names: list[bytes], output_tokens: int | None) -> None:
        """These lost their last holder, the deepest page of a prefix first.

        `output_tokens` is how many its request generated, or None if it only moved the pages.
        """

    def remove(self, pages: list[int]) -> None:
        """These are held again, or forgotten."""

    def evict(self, count: int) -> list[int]:
        """Choose and forget `count` pages. There are at least so many."""

    def hottest(self) -> Iterator[int]:
        """Its pages, from the one that it would evict last."""


class LeastRecentlyUsed:
    """Evicts in the order of release, so a prefix shrinks from its end. The baseline of the benchmark."""

    def __init__(self) -> None:
        self._order: OrderedDict[int, None] = OrderedDict()

    def add(self, pages: list[int], names: list[bytes], output_tokens: int | None) -> None:
        self._order.update(dict.fromkeys(pages))

    def remove(self, pages: list[int]) -> None:
        for page in pages:
            del self._order[page]

    def evict(self, count: int) -> list[int]:
        return [self._order.popitem(last=False)[0] for _ in range(count)]

    def hottest(self) -> Iterator[int]:
        return reversed(self._order)


ANSWER_CLASSES = 8  # by the answer's length, each four times the last
KINDS = 2 * ANSWER_CLASSES  # odd: the page had been used before
# Time is counted in released pages, and these in multiples of the cache's size.
SOON = 0.5  # a page that is back this soon is kept by any rule, so it says nothing about which to keep
MEMORY = 16  # how long returns are waited for, and the half-life of what they taught
PRIOR = 0.5  # a kind counts as average until it has been seen for about this long
NOISE = 1.7  # kinds within this factor of the average are treated alike
MAX_HISTORY = 1 << 21


class LikeliestToReturn:
    """LRU in which a page ages more slowly, the more often pages of its kind have been seen to come back.

    A kind is whether the page had been used before, and how long its request's answer was, which tells one
    application from another. Nothing is assumed of any kind: until returns set them apart, this is LRU.
    """

    def __init__(self, pages: int) -> None:
        self._size = max(1, pages)
        self._queues: list[OrderedDict[int, int]] = [OrderedDict() for _ in range(KINDS)]  # page: its time
        self._kinds = bytearray(pages)
        # The last release of each name, evicted or not, at a place given by the name: tag, time and kind in
        # one word. A newer name overwrites an older, so the memory that it takes is fixed.
        self._history = array("Q", [0]) * min(4 * MEMORY * self._size, MAX_HISTORY)
        self._released, self._returned = [0.0] * KINDS, [0.0] * KINDS
        self._patience = [1.0] * KINDS
        self._now = self._learned_at = 0

    def add(self, pages: list[int], names: list[bytes], output_tokens: int | None) -> None:
        self._now += len(pages)
        if output_tokens is not None:
            self._classify(pages, names, min(output_tokens.bit_length() // 2, ANSWER_CLASSES - 1))
            if self._now - self._learned_at > self._size / 16:
                self._learn()
        queues, kinds, now = self._queues, self._kinds, self._now
        for page in pages:
            queues[kinds[page]][page] = now

    def remove(self, pages: list[int]) -> None:
        queues, kinds = self._queues, self._kinds
        for page in pages:
            del queues[kinds[page]][page]

    def evict(self, count: int) -> list[int]:
        pages: list[int] = []
        while len(pages) < count:
            oldest = [(next(iter(queue.values())), kind) for kind, queue in enumerate(self._queues) if queue]
            time, kind = max(oldest, key=lambda head: self._age(*head))
            queue = self._queues[kind]
            while len(pages) < count and next(iter(queue.values()), None) == time:
                pages.append(queue.popitem(last=False)[0])
        return pages

    def hottest(self) -> Iterator[int]:
        ages = [
            (self._age(time, kind), page)
            for kind in reversed(range(KINDS))
            for page, time in reversed(self._queues[kind].items())
        ]
        return (page for _, page in sorted(ages, key=lambda entry: entry[0]))

    def _age(self, time: int, kind: int) -> float:
        return (self._now + 1 - time) / self._patience[kind]

    def _classify(self, pages: list[int], names: list[bytes], answer: int) -> None:
        history, kinds, released, returned = self._history, self._kinds, self._released, self._returned
        places, now = len(history), self._now & 0xFFFFFFFF
        soon, late = SOON * self._size, MEMORY * self._size
        kind = 2 * answer
        for page, name in zip(pages, names, strict=True):
            key = int.from_bytes(name[:8], "little")
            place, tag = key % places, key >> 36
            last = history[place]
            if last >> 36 == tag:
                kind |= 1  # and so had every page before it
                age = (now - (last >> 4)) & 0xFFFFFFFF
                if age < soon:
                    released[last & 15] -= 1
                elif age < late:
                    returned[last & 15] += 1
            history[place] = tag << 36 | now << 4 | kind
            kinds[page] = kind
            released[kind] += 1

    def _learn(self) -> None:
        fade = 0.5 ** ((self._now - self._learned_at) / (MEMORY * self._size))
        self._learned_at = self._now
        self._released = released = [max(0.0, count) * fade for count in self._released]
        self._returned = returned = [count * fade for count in self._returned]
        prior = PRIOR * self._size + 1
        average = (sum(returned) + prior) / (sum(released) + prior)
        for kind in range(KINDS):
            ratio = (returned[kind] / average + prior) / (released[kind] + prior)
            patience = (max(1.0, ratio / NOISE) * min(1.0, ratio * NOISE)) ** 3
            # The used start of a prefix must outlast its new end, which is worthless without it.
            self._patience[kind] = max(patience, self._patience[kind - 1]) if kind & 1 else patience
