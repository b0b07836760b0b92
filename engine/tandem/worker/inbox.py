"""Functions that other threads leave for the step loop.

It is no `queue.SimpleQueue`: before Python 3.13, that one's `get` can miss a short timeout and then wait for
the next item, which would leave a finished step unread.
"""

import threading
from collections import deque
from collections.abc import Callable
from contextlib import suppress


class Inbox:
    def __init__(self) -> None:
        self._calls: deque[Callable[[], None]] = deque()
        self._bell = threading.Lock()  # rung by releasing it

    def post(self, call: Callable[[], None]) -> None:
        """Safe from any thread, and from a signal handler."""
        self._calls.append(call)
        if self._bell.locked():
            with suppress(RuntimeError):  # another thread rang first
                self._bell.release()

    def run(self) -> None:
        """Call what is here now, oldest first."""
        for _ in range(len(self._calls)):
            self._calls.popleft()()

    def wait(self, seconds: float) -> None:
        """Until something is here, or for that long."""
        self._bell.acquire(blocking=False)  # it may have rung for what has run since
        if not self._calls:
            self._bell.acquire(timeout=seconds)
