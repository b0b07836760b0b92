"""What a worker says about itself: in frames to routers, and as JSON at `GET /status`."""

from typing import Literal

from msgspec import Struct

from tandem.config.engine import Role
from tandem.protocol.adapters import Named
from tandem.protocol.groups import Groups
from tandem.protocol.options import Abilities

# A "follower" is another node of a worker that spans several. It takes no request.
State = Literal["starting", "ready", "draining", "dead", "follower"]


class Load(Struct, omit_defaults=True):
    """A worker's current numbers. Those under "counters" only grow while it lives."""

    running: int = 0
    waiting: int = 0
    waiting_tokens: int = 0  # known tokens that are still to compute, of running requests too
    pages_in_use: int = 0  # held by a request, a lease or a transfer
    # measured speeds, 0 until known
    prefill_tokens_per_second: int = 0
    fetch_tokens_per_second: int = 0  # reading from peers; forgotten after a minute without a read
    # counters
    fetched_tokens: int = 0
    host_hit_tokens: int = 0


class Speculation(Struct, frozen=True):
    """How far a worker may draft, and what it measured that to cost."""

    most: int  # tokens of a draft's chain
    draws: int  # rows of logits in a step: one for each entry and each draft token
    tokens: tuple[int, ...]  # some sizes of steps, ascending
    seconds: tuple[float, ...]  # that each takes
    draft_seconds: float  # beside that, for each token of a step's draft length
    leaves: int = 0  # that a tree has for each position of its chain
    fixed_seconds: float = 0.0  # and once in a step that drafts at all


class Capacity(Struct, frozen=True):
    """What a loaded worker can take."""

    fingerprint: str  # equal on workers whose pages are interchangeable
    max_model_len: int
    vocab_size: int
    page_size: int  # tokens
    pages: int
    max_running: int
    step_tokens: int
    tile_tokens: int = 1  # a step of a multiple of this many tokens wastes no arithmetic
    abilities: Abilities = Abilities()
    origin: str = ""  # names the weights that it started with
    stages: int = 1  # of its pipeline
    updated_at: int = 0  # orders weight updates; 0 while it has those
    updated_from: tuple[str, str] | None = None  # the last update's folder and digest, if it came from one
    adapter_slots: int = 0
    speculation: Speculation | None = None
    groups: Groups = Groups()

    @property
    def longest_chunk(self) -> int:
        """It may pass the budget, to finish a picture that no chunk may end in."""
        sight = self.abilities.sight
        return self.step_tokens + (sight.tile_tokens if sight and sight.whole else 0)


class Status(Struct, tag=True):
    """The first frame on a link, sent again whenever anything but `load` changes."""

    id: str
    pid: int
    role: Role
    state: State
    load: Load
    progress: str = ""  # while starting: what it is doing, in words
    capacity: Capacity | None = None  # once loaded
    revision: str = ""  # neither pages nor streams pass between workers that differ in it
    # host:port of its other data-parallel ranks, each a worker endpoint with its own id, cache and link
    ranks: list[str] = []
    adapters: dict[str, Named] = {}
    adapters_on_device: list[str] = []  # digests; changes come as `OnDevice`
