"""One step, as the scheduler hands it to the runner.

Each running request has a row on the device: its known tokens, how many of them are computed, its page
table and its sampling state. A step carries only what changes in the rows. Steps run in the order in which
they are launched, so a row may be given to another request in the very next step.
"""

from dataclasses import dataclass, field

from tandem.protocol.media import Media
from tandem.protocol.messages import Sampling
from tandem.scheduler.request import NO_SLOT
from tandem.scheduler.task import Task


@dataclass(slots=True)
class Admission:
    """Gives a row to a request: a new one, or one that comes back after preemption."""

    row: int
    tokens: bytes  # every known token, as little-endian int32
    prompt_len: int
    computed: int  # tokens whose keys and values are in its pages already; fewer than are known
    sampling: Sampling
    task: Task | None = None
    generates: bool = True  # if not, it samples nothing, and may fill the whole context
    media: tuple[Media, ...] = ()
    slot: int = NO_SLOT  # of its adapter


@dataclass(slots=True)
class Step:
    """Entry i computes `counts[i]` tokens of row `rows[i]`, from position `starts[i]`.

    An entry that reaches the end of its known tokens samples one more. The device appends that token to the
    row, so the next step can compute it before the host has seen it.

    In each layer every entry writes its pages before any entry attends, so an entry may read pages that an
    earlier step, or another entry of this one, computes.

    The last `draft` tokens of a drafted entry are drafts, which the device proposes. A start may then be too
    high in the next step, by the drafts that were rejected. The device knows the true one.
    """

    admissions: list[Admission] = field(default_factory=list)
    # (row, cache group, first index in its page table, page ids), applied after the admissions
    pages: list[tuple[int, int, int, list[int]]] = field(default_factory=list)
    rows: list[int] = field(default_factory=list)
    starts: list[int] = field(default_factory=list)
    counts: list[int] = field(default_factory=list)
    tokens: bytes = b""  # only for a pipeline: what the entries compute, one after another
    draft: int = 0
    drafted: list[int] = field(default_factory=list)  # entries
    leaves: int = 0  # if drafts are trees: a chain, and then so many other guesses for each of its positions

    @property
    def depth(self) -> int:
        """Of a draft's chain."""
        return self.draft // (1 + self.leaves)

    @property
    def draws(self) -> int:
        """Rows of logits: one for each entry, then one after each first draft, each second, and so on."""
        return len(self.rows) + self.draft * len(self.drafted)
