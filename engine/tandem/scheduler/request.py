"""A request inside a worker, and the client that its tokens go to."""

from array import array
from collections.abc import Callable
from dataclasses import dataclass, field

from tandem.protocol.adapters import Adapter
from tandem.protocol.media import Media
from tandem.protocol.messages import Ended, Output, Peer, Reason, Sampling
from tandem.protocol.options import Result
from tandem.protocol.status import Load
from tandem.scheduler.task import Task

NO_ROW = NO_SLOT = -1


@dataclass(slots=True, eq=False)
class Client:
    """One router: its live requests, and what has not been sent to it yet."""

    requests: "dict[int, Request]" = field(default_factory=dict)
    reused: list[tuple[int, int, int]] = field(default_factory=list)
    results: list[Result] = field(default_factory=list)
    ids: list[int] = field(default_factory=list)
    tokens: list[int] = field(default_factory=list)
    ended: list[Ended] = field(default_factory=list)

    @property
    def has_news(self) -> bool:
        return bool(self.ids or self.ended or self.reused or self.results)

    def take(self, load: Load) -> Output:
        output = Output(load, self.reused, self.results, self.ids, self.tokens, self.ended)
        self.reused, self.results, self.ids, self.tokens, self.ended = [], [], [], [], []
        return output


@dataclass(slots=True, eq=False)
class Request:
    id: int
    client: Client
    tokens: "array[int]"  # those that the host knows; the device may be a step ahead
    prompt_len: int
    max_len: int  # it ends when it has this many tokens; or, if its prompt has, once that is computed
    sampling: Sampling
    stop_tokens: frozenset[int]
    priority: int = 0
    cache_salt: str = ""
    media: tuple[Media, ...] = ()
    adapter: Adapter | None = None
    peer: Peer | None = None  # whose cache is worth asking, until it has been asked
    arrived: float | None = None  # the worker's clock, until the first token
    # Told how many tokens of a prompt are in `pages` for good, each time a step that added some has ended.
    on_computed: Callable[[int], None] | None = None
    task: Task | None = None  # while a request with options lives

    computed: int = 0  # tokens that are in `pages` once every scheduled step has ended
    pages: list[int] = field(default_factory=list)
    names: list[bytes] = field(default_factory=list)  # of the whole pages of `tokens`, as far as needed yet
    published: int = 0  # stretches whose pages the cache has been told of
    floor: int = 0  # the first stretch for which it has pages of window groups
    aim: int = 0  # the most tokens that a cache or a tier may still spare it
    missed_aims: int = 0  # after one it no longer counts on a peer, and after two only on the device
    fetched: int = 0  # tokens that came from a peer
    row: int = NO_ROW
    slot: int = NO_SLOT  # of its adapter, on the device
    check_at: int = 0  # decoding needs no thought until `computed` gets here
    acceptance: float | None = None  # the chance of its next draft token, once it has had one
    started: bool = False
    ended: bool = False

    @property
    def output_len(self) -> int:
        return len(self.tokens) - self.prompt_len

    def reusable(self, tokens: int) -> int:
        """How many of its first `tokens` tokens may come from a cache or a tier."""
        return min(tokens, self.task.reusable) if self.task else tokens

    def check_next(self) -> None:
        """Have the scheduler ask its task before it schedules another token."""
        self.check_at = self.computed

    def end_reason(self) -> Reason | None:
        """Why the newest output token is the last, if it is."""
        if self.tokens[-1] in self.stop_tokens:
            return "stop"
        return "length" if len(self.tokens) == self.max_len else None
