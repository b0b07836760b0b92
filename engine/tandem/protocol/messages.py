"""Messages between a router and a worker. Workers speak tokens; the router owns the text.

A request on one worker is a `Submit`, answered in `Output` frames until it ends or is aborted.

A split request is two `Submit`s, sent at once:

1. The prefill worker's has a `lease` and `max_tokens=1`. The lease holds the prompt's pages, growing
   chunk by chunk, until the reader releases it, the router aborts that id or the router's link closes.
2. The decode worker's names that lease as its `source`. It fetches the pages that it lacks as they appear.
3. The router passes the first token on in a `Resume`, and only then does the decode worker generate. So
   the router alone decides what the stream holds. Whatever could not be fetched is computed.

A `Submit` with a `peer` needs no lease and no `Resume`: the worker takes the prefix that the peer has cached.
So a router moves a stream off a draining worker by aborting it there, and submitting it elsewhere with that
worker as its `peer`.

Fields are encoded by name, so a release can add one that has a default.
"""

from typing import Any, Literal

from msgspec import Struct

from tandem.protocol.adapters import Adapter, OnDevice
from tandem.protocol.media import Media
from tandem.protocol.options import Options, Result
from tandem.protocol.status import Load, Status


class Sampling(Struct, frozen=True, omit_defaults=True):
    """How tokens are drawn. The noise depends only on (seed, choice, position, token id)."""

    seed: int = 0  # 0 <= seed < 2**64
    choice: int = 0
    temperature: float = 0.0  # 0 is greedy
    top_k: int = 0  # 0 is off
    top_p: float = 1.0
    min_p: float = 0.0
    presence_penalty: float = 0.0  # these two count the output only
    frequency_penalty: float = 0.0
    repetition_penalty: float = 1.0  # counts the prompt too


class Source(Struct, frozen=True):
    """A lease on another worker, and that worker's address as the router reaches it."""

    host: str
    port: int
    lease: str


class Peer(Struct, frozen=True):
    """Another worker's address, as the router reaches it."""

    host: str
    port: int
    tokens: int = 0  # of the request, that the router believes it to have


class Submit(Struct, tag=True, omit_defaults=True):
    id: int  # never reused on a link
    tokens: bytes  # little-endian int32: the prompt, then any output so far
    prompt_len: int
    max_tokens: int  # of output in all, counting what `tokens` holds already; with 0, only results come
    sampling: Sampling = Sampling()
    stop_tokens: frozenset[int] = frozenset()  # end tokens included; the one that stops is sent too
    lease: str | None = None
    source: Source | None = None
    options: Options | None = None
    peer: Peer | None = None  # whose cache, in any tier, has more of `tokens`; never with a `source`
    priority: int = 0  # lower is sooner
    cache_salt: str = ""  # requests share pages only with those of the same salt
    last_resort: bool = False  # no other worker is left for it, so one that is draining takes it too
    traced: bool = False  # asks for its `Phase`s
    media: tuple[Media, ...] = ()  # in the order of their tokens
    adapter: Adapter | None = None


class Resume(Struct, tag=True):
    """Lets a request with a `source` go on."""

    id: int
    token: int | None  # the first output token, never sent back; None if the prefill worker gave none


class Abort(Struct, tag=True):
    """Ends a request and its lease. It gets no answer, and an unknown id is no error."""

    id: int


class Command(Struct, tag=True):
    """Asks for one of `worker.commands`, and gets one `Reply`. See `protocol.commands`."""

    id: int  # chosen by the sender; apart from the ids of requests
    name: str
    arguments: dict[str, Any] = {}


class Reply(Struct, tag=True, omit_defaults=True):
    id: int
    result: dict[str, Any] = {}
    error: str = ""  # empty if it worked
    invalid: bool = False  # the error is in the name or the arguments


class Watch(Struct, tag=True):
    """Asks for `Holdings` from now on. A worker that is still starting sends them once it is ready."""


class Holdings(Struct, tag=True, omit_defaults=True):
    """Changes to the whole pages that a worker has in any tier, to be read in the order of the fields.

    Pages are given by `cache.names.page_keys`, as little-endian uint64. It is a hint: a page may be gone by
    the time it is asked for.
    """

    reset: bool = False  # forget all that this worker held
    removed: bytes = b""  # may name pages that were never added
    added: bytes = b""


class Dismiss(Struct, tag=True):
    """Tells a draining worker that this router will send no more peers to read its cache."""


# "invalid": no worker would take it. "refused": this worker will not, another may.
# "full": refused because its queue is at its bound.
Reason = Literal["stop", "length", "invalid", "refused", "full"]


class Ended(Struct, array_like=True):
    id: int
    reason: Reason
    detail: str = ""


class Phase(Struct, array_like=True):
    """A part of a request's time on a worker, up to its first token there. Machines share no clock."""

    id: int
    name: Literal["queue", "fetch", "compute"]
    began: float  # seconds before this frame was sent
    ended: float


class Output(Struct, tag=True, omit_defaults=True):
    """All that one step has for one router, to be read in the order of the fields.

    It is also sent, perhaps with `load` alone, when the load changes and at least every `HEARTBEAT_SECONDS`.
    """

    load: Load
    # (id, prompt tokens that this worker found in its own cache, prompt tokens that it fetched),
    # once a request, no later than its first token from this worker
    reused: list[tuple[int, int, int]] = []
    results: list[Result] = []
    ids: list[int] = []
    tokens: list[int] = []  # tokens[i] is the next token of ids[i]; an id may repeat
    ended: list[Ended] = []
    phases: list[Phase] = []  # in a frame of their own, before that of the token


HEARTBEAT_SECONDS = 0.5

ToWorker = Submit | Resume | Abort | Command | Watch | Dismiss
ToRouter = Status | Output | Reply | Holdings | OnDevice
