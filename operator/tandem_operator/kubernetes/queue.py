"""Work that is due, by key. However often a key is added it waits once, and one thread at a time holds it."""

import threading
import time
from collections.abc import Hashable, Iterator
from contextlib import contextmanager
from typing import Generic, TypeVar

K = TypeVar("K", bound=Hashable)


class WorkQueue(Generic[K]):
    def __init__(self) -> None:
        self._due: dict[K, float] = {}
        self._held: set[K] = set()
        self._changed = threading.Condition()

    def add(self, key: K, delay: float = 0.0) -> None:
        """Have `key` taken after `delay` seconds, unless it is due sooner."""
        due = time.monotonic() + delay
        with self._changed:
            self._due[key] = min(due, self._due.get(key, due))
            self._changed.notify_all()

    @contextmanager
    def take(self) -> Iterator[K]:
        """Wait for a key and hold it. If it is added meanwhile, it comes up again afterwards."""
        key = self._next()
        try:
            yield key
        finally:
            with self._changed:
                self._held.remove(key)
                self._changed.notify_all()

    def _next(self) -> K:
        with self._changed:
            while True:
                free = [key for key in self._due if key not in self._held]
                if not free:
                    self._changed.wait()
                    continue
                key = min(free, key=self._due.__getitem__)
                if (wait := self._due[key] - time.monotonic()) > 0:
                    self._changed.wait(wait)
                    continue
                del self._due[key]
                self._held.add(key)
                return key
