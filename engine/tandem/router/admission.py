"""Whether a new request may join the queue. Pure.

The queue is every request of this router that has no token yet, wherever it waits. A request that is past
the bound is told so at once. One that was let in is never turned away to make room for another.
"""

from collections.abc import Sequence
from math import ceil

from tandem.protocol.status import Load

MAX_RETRY_SECONDS = 60


class Overloaded(Exception):
    """The queue is full. The message says how full."""

    def __init__(self, message: str, retry_after: int) -> None:
        super().__init__(message)
        self.retry_after = retry_after  # seconds


def refusal(waiting: int, max_waiting: int, ready: Sequence[Load]) -> Overloaded | None:
    """`max_waiting` is for each ready worker. With none, one worker's share is held for the first."""
    if waiting < max_waiting * max(1, len(ready)):
        return None
    return Overloaded(
        f"the service is overloaded: {waiting} requests are waiting already", retry_after(ready)
    )


def retry_after(ready: Sequence[Load]) -> int:
    """Seconds until the workers are half way through their queues: there is room then, and none is idle."""
    rate = sum(load.prefill_tokens_per_second for load in ready)
    seconds = sum(load.waiting_tokens for load in ready) / rate / 2 if rate else 0
    return min(max(1, ceil(seconds)), MAX_RETRY_SECONDS)
