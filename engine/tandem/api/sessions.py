"""Sessions: the tokens of earlier requests, which a later one continues or branches from.

A turn shares its stream's list of tokens from the moment that it starts. So it holds whatever its client can
have seen, however it ends. Pages are not pinned: the prefix cache finds them, or they are computed again.
"""

from dataclasses import dataclass, field
from time import monotonic

from tandem.api.errors import ApiError, overloaded
from tandem.api.schema.native import SessionParams
from tandem.api.token_ids import unpack
from tandem.router.stream import Stream

MAX_SESSIONS = 4096
MAX_TURNS = 1 << 16  # these two count all sessions together; past them, the oldest turns are forgotten
MAX_TOKENS = 1 << 23


@dataclass(eq=False)
class Turn:
    prompt: bytes
    output: list[int]
    parent: str | None


@dataclass(eq=False)
class Session:
    timeout: float
    linear: bool  # a turn that names no parent continues the last one
    used_at: float = field(default_factory=monotonic)
    turns: dict[str, Turn] = field(default_factory=dict)  # oldest first
    last: tuple[str, Stream] | None = None


class Sessions:
    def __init__(self) -> None:
        self._open: dict[str, Session] = {}
        self._sizes: dict[tuple[Session, str], int] = {}  # of each turn, oldest first
        self._tokens = 0

    def open(self, name: str, timeout: float, linear: bool) -> None:
        for idle in [key for key, session in self._open.items() if _expired(session)]:
            self.close(idle)
        if name in self._open:
            raise ApiError(f"the session `{name}` is open already", "session_id")
        if len(self._open) >= MAX_SESSIONS:
            raise overloaded(f"the limit of {MAX_SESSIONS} open sessions is reached: close some", 1)
        self._open[name] = Session(timeout, linear)

    def close(self, name: str) -> None:
        if session := self._open.pop(name, None):
            for rid in list(session.turns):
                self._forget(session, rid)

    def context(self, params: SessionParams) -> list[int]:
        """The tokens that come before a new turn's own."""
        session = self._session(params.id)
        if (parent := _parent(session, params)) is None:
            return []
        if parent not in session.turns:
            raise ApiError(f"the session `{params.id}` has no request `{parent}`", "session_params.rid")
        turn = session.turns[parent]
        tokens = unpack(turn.prompt) + ([] if params.drop_previous_output else turn.output)
        return tokens[: params.offset] if params.offset else tokens

    def add(self, params: SessionParams, rid: str, stream: Stream) -> None:
        session = self._session(params.id)
        parent = _parent(session, params)
        if params.replace:
            gone = {parent}
            for name, turn in list(session.turns.items()):
                if parent is None or turn.parent in gone:
                    gone.add(name)
                    self._forget(session, name)
        self._forget(session, rid)
        session.turns[rid] = Turn(stream.prompt, stream.output, parent)
        session.last = (rid, stream) if session.linear else None
        self._sizes[session, rid] = size = stream.prompt_len + stream.max_tokens
        self._tokens += size
        while self._tokens > MAX_TOKENS or len(self._sizes) > MAX_TURNS:
            self._forget(*next(iter(self._sizes)))

    def _session(self, name: str) -> Session:
        session = self._open.get(name)
        if not session or _expired(session):
            raise ApiError(f"the session `{name}` is not open on this router", "session_params.id")
        session.used_at = monotonic()
        return session

    def _forget(self, session: Session, rid: str) -> None:
        if session.turns.pop(rid, None):
            self._tokens -= self._sizes.pop((session, rid))


def _expired(session: Session) -> bool:
    return monotonic() - session.used_at > session.timeout


def _parent(session: Session, params: SessionParams) -> str | None:
    if params.rid or params.replace or not session.last:
        return params.rid
    rid, stream = session.last
    # A turn that was answered with an error comes again, and must not follow itself.
    failed = stream.outcome in ("invalid", "unavailable", "overloaded")
    return session.turns[rid].parent if failed and rid in session.turns else rid
