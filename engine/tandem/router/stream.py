"""One generation, as the router remembers it.

A stream holds every token that its reader has been given, and all else that a worker needs to go on from
there. So it outlives any worker.
"""

from __future__ import annotations

import struct
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Literal, Protocol

from tandem.protocol.adapters import Adapter
from tandem.protocol.media import Media
from tandem.protocol.messages import Sampling
from tandem.router.results import Results

if TYPE_CHECKING:
    from tandem.router.link import Link

# "invalid": no worker would take it. "unavailable": no worker could finish it.
# "overloaded": too many requests wait already.
Outcome = Literal["stop", "length", "aborted", "invalid", "unavailable", "overloaded"]


class Reader(Protocol):
    """Where a stream's tokens go. It is called from a link's callback, and must not block."""

    def read(self, token: int, hold: bool) -> bool:
        """Take the next token, which is never a stop token. Return True to end the stream there.

        With `hold`, `flush` or `ended` follows at once, so the token need not be written yet.
        """

    def flush(self) -> None: ...

    def ended(self) -> None:
        """The stream has its outcome. Called once."""


def pack(tokens: list[int]) -> bytes:
    """Token ids as the wire has them. Raises struct.error for one that is no int32."""
    return struct.pack(f"<{len(tokens)}i", *tokens)


@dataclass(slots=True, eq=False)
class Stream:
    prompt: bytes  # packed
    max_tokens: int
    sampling: Sampling
    stop_tokens: frozenset[int]
    token_at: float  # monotonic time of the last token, or of the request's arrival
    results: Results | None = None  # holds its options, if it has any; filled before the reader is called
    priority: int = 0  # lower is sooner
    cache_salt: str = ""
    media: tuple[Media, ...] = ()  # kept to the end: any worker may have to compute the prompt
    adapter: Adapter | None = None  # its content, whatever becomes of its name
    phases: list[tuple[str, str, float, float]] | None = None  # while traced: worker, name, monotonic times

    reader: Reader = field(init=False)
    output: list[int] = field(default_factory=list)
    cached_tokens: int | None = None  # of the prompt; known from the first token on
    outcome: Outcome | None = None
    detail: str = ""  # why it failed
    retry_after: int = 0  # seconds, when it is "overloaded"

    leg: Leg | None = None  # on the worker that generates
    prefill: Leg | None = None  # on the prefill worker, for as long as that may hold a lease
    deaths: int = 0  # workers that died with it
    died_with: object | None = None  # the `group` of the last of them
    acquitted: bool = False  # a worker that seemed to die with it came back
    refused_by: set[str] = field(default_factory=set)
    unreadable_for: frozenset[str] = frozenset()  # the workers that could not read its adapter
    revision: str = ""  # once it has output and has left a worker: only this one may go on with it
    handed_over_by: Link | None = None  # the draining worker that it left, until its next token
    deadline: float | None = None  # set while it looks for a worker that will take it

    @property
    def prompt_len(self) -> int:
        return len(self.prompt) // 4

    def is_new_death(self, link: Link) -> bool:
        """The ranks of one worker die one death."""
        return link.group is None or link.group is not self.died_with

    @property
    def lacks_prompt_rows(self) -> bool:
        """If so, the worker that is asked for them must compute the prompt: it can have no source."""
        return self.results is not None and self.results.lacks_prompt_rows(self.prompt_len)


@dataclass(slots=True, eq=False)
class Leg:
    """A stream's request on one worker."""

    id: int
    stream: Stream
    link: Link
    source: Link | None = None  # the worker that it fetches pages from
    leased: bool = False  # those pages are computed for it, and not from that worker's cache
    keys: list[int] = field(default_factory=list)  # of its pages, unless there is only one worker
    # What it adds to the worker's queues, until its first token.
    waiting_tokens: int = 0
    saved_tokens: int = 0  # those of them that should need no computing
    fetching_tokens: int = 0
    started: bool = False  # it has given a token
    found: int = 0  # prompt tokens in the worker's own cache
    fetched: int = 0
