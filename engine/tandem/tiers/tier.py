"""What a worker asks of pages that another process holds.

No call waits. A tier answers through a `Listener`, from any thread. It writes device pages only between a
`read` and that read's `read_ended`, and a read that ends with no error has brought exactly the right bytes.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Protocol

from tandem.protocol.messages import Source

Post = Callable[[Callable[[], None]], None]  # has the loop's thread run a function


@dataclass(frozen=True, slots=True, eq=False)
class Wanted:
    """The pages that one reader wants: those of a lease, or with `names` those in the source's cache."""

    content: bytes  # the `content_name` of a lease's tokens, or the last of the names
    source: Source
    listener: "Listener"
    names: bytes = b""


class Listener(Protocol):
    def offered(self, wanted: Wanted, tokens: int) -> None:
        """The pages of the first `tokens` tokens can be read. The number may grow."""

    def lost(self, wanted: Wanted, why: str) -> None:
        """Nothing more can be read. A read under way still ends with `read_ended`."""

    def read_ended(self, wanted: Wanted, error: str | None) -> None: ...


class Tier(Protocol):
    def open(self, wanted: Wanted) -> None:
        """Look for the pages, and keep them readable until `close`."""

    def read(self, wanted: Wanted, first: int, pages: list[int]) -> None:
        """Copy offered pages, from number `first` on, into these device pages. One read at a time."""

    def close(self, wanted: Wanted) -> None:
        """A read under way ends as soon as it can."""
