"""What a worker asks of pages that another process holds.

No call waits. A tier answers through a `Listener`, from any thread. It writes device pages only between a
`read` and that read's `read_ended`, and a read that ends with no error has brought exactly the right bytes.
"""

import logging
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from time import monotonic
from typing import Protocol

from tandem.protocol.messages import Source

log = logging.getLogger(__name__)

Post = Callable[[Callable[[], None]], None]  # has the loop's thread run a function


@dataclass(frozen=True, slots=True, eq=False)
class Wanted:
    """The pages that one reader wants: those of a lease, or with `names` those in the source's cache."""

    content: bytes  # the `content_name` of a lease's tokens, or the last of the names
    source: Source
    listener: "Listener"
    names: bytes = b""


class Listener(ABC):
    """A tier calls it from any thread, and it acts on the loop's."""

    def __init__(self, post: Post) -> None:
        self.failures = 0
        self._post = post
        self._warned_at = float("-inf")

    def offered(self, wanted: Wanted, tokens: int) -> None:
        """The pages of the first `tokens` tokens can be read. The number may grow."""
        self._post(partial(self._on_offer, wanted, tokens))

    def lost(self, wanted: Wanted, why: str) -> None:
        """Nothing more can be read. A read under way still ends with `read_ended`."""
        self._post(partial(self._on_lost, wanted, why))

    def read_ended(self, wanted: Wanted, error: str | None) -> None:
        self._post(partial(self._on_read, wanted, error))

    @abstractmethod
    def _on_offer(self, wanted: Wanted, tokens: int) -> None: ...

    @abstractmethod
    def _on_lost(self, wanted: Wanted, why: str) -> None: ...

    @abstractmethod
    def _on_read(self, wanted: Wanted, error: str | None) -> None: ...

    def _count_failure(self, wanted: Wanted, why: str) -> None:
        self.failures += 1
        if monotonic() > self._warned_at + 1:  # a dead peer fails hundreds at once
            self._warned_at = monotonic()
            source = wanted.source.host, wanted.source.port
            log.warning("computing what could not be fetched from %r: %s", source, why)


class Tier(Protocol):
    def open(self, wanted: Wanted) -> None:
        """Look for the pages, and keep them readable until `close`."""

    def read(self, wanted: Wanted, first: int, pages: list[int]) -> None:
        """Copy offered pages, from number `first` on, into these device pages. One read at a time."""

    def close(self, wanted: Wanted) -> None:
        """A read under way ends as soon as it can."""
