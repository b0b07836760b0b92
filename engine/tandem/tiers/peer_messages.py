"""Messages between a worker that holds a lease (the source) and one that reads it.

A reader keeps one link to `LEASE_PATH`, where it hears how leases grow. Pages are asked for on links to
`READ_PATH`, one batch at a time: `Stage`, `Staged`, the Mooncake read, `Confirm`, `Confirmed`.
"""

from msgspec import Struct

LEASE_PATH = "/link/leases"
READ_PATH = "/link/pages"
PEER_SECONDS = 5  # how long either side waits for the other in the middle of a batch


class Subscribe(Struct, tag=True):
    lease: str  # which may not have reached the source yet


class Borrow(Struct, tag=True):
    """Asks for a lease on cached pages: as many of the first names as the source has, in any tier."""

    lease: str
    content: bytes  # repeated in the offer and the spans
    names: bytes


class Release(Struct, tag=True):
    lease: str


class Offer(Struct, tag=True):
    lease: str
    content: bytes  # `content_name` of all the tokens that it will cover, so of the fingerprint too
    tokens: int


class Revoked(Struct, tag=True):
    lease: str


class Span(Struct, array_like=True):
    lease: str
    content: bytes
    first: int
    pages: int


class Stage(Struct, tag=True):
    """Asks for the spans' pages, one after another, in a buffer that Mooncake can read."""

    spans: list[Span]
    transport: str
    page_bytes: int


class Staged(Struct, tag=True):
    segment: str = ""  # the source's Mooncake engine
    address: int = 0
    error: str = ""


class Confirm(Struct, tag=True):
    """The read is over, and the buffer may be reused."""


class Confirmed(Struct, tag=True):
    held: list[bool]  # for each span: its lease held those pages from before `Staged` until now
