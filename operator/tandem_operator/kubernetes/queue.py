"""Work that is due, by key. However often a key is added it waits once, and one thread at a time holds it."""

import threading
import time
from collections.abc import Hashable, Iterator
from contextlib import contextmanager
from typing import Generic, TypeVar

K = TypeVar("K", bound=Hashable)

HEAD_START_S = 60.0  # urgent keys pass those that have been due for less than this, so none waits for ever


class WorkQueue(Generic[K]):
    def __init__(self) -> None:
        self._due: dict[K, float] = {}
        self._urgent: set[K] = set()
        self._held: set[K] = set()
        self._changed = threading.Condition()

    def add(self, key: K, delay: float = 0.0, urgent: bool = False) -> None:
        """Have `key` taken after `delay` seconds, unless it is due sooner."""
        due = time.monotonic() + delay
        with self._changed:
            if urgent:
                self._urgent.add(key)
            if key not in self._due or due < self._due[key]:
                self._due[key] = due
                self._changed.notify()

    @contextmanager
    def take(self) -> Iterator[K]:
        """Wait for a key and hold it. If it is added meanwhile, it comes up again afterwards."""
        key = self._next()
        try:
            yield key
        finally:
            with self._changed:
                self._held.remove(key)
                self._changed.notify()

    def _next(self) -> K:
        with self._changed:
            while True:
                now = time.monotonic()
                free = {key: due for key, due in self._due.items() if key not in self._held}
                if keys := [key for key, due in free.items() if due <= now]:
                    break
                self._changed.wait(min(free.values()) - now if free else None)
            key = min(keys, key=lambda key: free[key] - HEAD_START_S * (key in self._urgent))
            del self._due[key]
            self._urgent.discard(key)
            self._held.add(key)
            self._changed.notify()  # this may have been the only thread that waited for the next one
            return key
