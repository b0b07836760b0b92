"""Which prefixes one worker has, in any tier, as far as this router knows. Pure.

It is only a hint. A worker looks its pages up by their whole names, so a wrong entry costs time, never bytes.
"""

from collections import Counter
from collections.abc import Sequence
from itertools import takewhile

from tandem.cache.names import unpack_keys
from tandem.protocol.messages import Holdings

HALF_LIFE_SECONDS = 120.0


class CacheIndex:
    def __init__(self) -> None:
        self._stored: set[int] = set()
        # The pages of requests on their way through the worker. With them a burst that shares a cold prefix
        # stays together, and computes it once.
        self._expected: Counter[int] = Counter()
        self._recent = self._recent_at = 0.0

    def __len__(self) -> int:
        return len(self._stored)

    def clear(self) -> None:
        """For a worker that is gone."""
        self._stored.clear()
        self._recent = 0.0

    def apply(self, change: Holdings) -> None:
        if change.reset:
            self._stored.clear()
        self._stored.difference_update(unpack_keys(change.removed))
        self._stored.update(unpack_keys(change.added))

    def match(self, keys: Sequence[int]) -> tuple[int, int]:
        """How many leading pages the worker has, and how many it has or soon will."""
        stored = len(list(takewhile(self._stored.__contains__, keys)))
        return stored, stored + len(list(takewhile(self._expected.__contains__, keys[stored:])))

    def expect(self, keys: Sequence[int]) -> None:
        self._expected.update(keys)

    def stop_expecting(self, keys: Sequence[int]) -> None:
        expected = self._expected
        for key in keys:
            if (count := expected.pop(key)) > 1:
                expected[key] = count - 1

    def add_recent(self, tokens: int, now: float) -> None:
        self._recent, self._recent_at = self.recent(now) + tokens, now

    def recent(self, now: float) -> float:
        """Tokens that were new to the worker lately. Evening this out fills the caches at one pace."""
        return self._recent * 0.5 ** ((now - self._recent_at) / HALF_LIFE_SECONDS)
