"""What the ranks of one worker tell each other. Tensors go through torch.distributed instead."""

from typing import Literal

from msgspec import Struct

from tandem.protocol.media import Media

Address = tuple[str, int]


class Message(Struct, tag=True, array_like=True):
    pass


class Hello(Message):
    """The first message on a link."""

    rank: int
    layout: str  # the sharding and the number of nodes, in words
    address: Address  # where it takes links from other ranks
    endpoint: str  # where it takes links from routers, if it leads a replica


class Roster(Message):
    """From rank 0, once all have said hello."""

    ranks: list[Hello]
    store_port: int  # of torch.distributed


class Beat(Message):
    ready: bool  # from now on, silence means that it is frozen


class End(Message):
    """To rank 0: end the worker. From it: the worker ends."""

    code: int
    cause: str = ""


class Drain(Message):
    """To rank 0, and from there to the leader of each replica."""


class Drained(Message):
    """From a leader to rank 0."""


class Want(Message):
    """Between leaders whose replicas share experts: the tokens of the sender's next step."""

    tokens: int


class Show(Message):
    """The pictures of a request that the next `Order` admits. Those of a whole step might not fit a frame."""

    row: int
    media: tuple[Media, ...]


class Order(Message):
    """A step, as far as a rank that does not sample needs it."""

    least_tokens: int  # it is padded to at least this many
    admissions: list[tuple[int, int, int]]  # row, computed tokens, adapter's slot
    pages: list[tuple[int, int, int, list[int]]]
    rows: list[int]
    starts: list[int]
    counts: list[int]
    tokens: bytes
    draft: int
    drafted: list[int]
    leaves: int


class Head(Message):
    """Help to compute the logits of the last step's entries."""

    entries: int


class Verified(Message):
    """The leader broadcasts how many tokens each row has computed, without the drafts that it rejected."""

    trees: int  # entries whose drafts were trees; if any, their moves follow


class Score(Message):
    """Help to compute the logits of this many rows, which the leader broadcasts."""

    rows: int


class Capture(Message):
    """Capture graphs, as the leader does now."""


class ReadPages(Message):
    pages: list[int]


class WritePages(Message):
    pages: list[int]


class Written(Message):
    pass


class AdapterJob(Message):
    kind: Literal["read", "put", "drop"]
    digest: str  # for "read", empty if any will do
    path: str = ""
    slot: int = 0


class AdapterDone(Message):
    digest: str
    error: str = ""


AdapterWork = AdapterJob | AdapterDone
Work = Show | Order | Head | Verified | Score | Capture
PageWork = ReadPages | WritePages | Written
ToRank = Hello | Roster | Beat | End | Drain | Drained | Want | Work | PageWork | AdapterWork
