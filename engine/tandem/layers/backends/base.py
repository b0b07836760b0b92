"""What an attention backend is."""

from collections.abc import Callable
from typing import NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from tandem.layers.attention import Attend

Ints = NDArray[np.int32]
Write = Callable[[Tensor, Ints], None]  # queues words for the start of a device tensor, ahead of the step


class Entries(NamedTuple):
    """A step's entries in the order of their tokens, which is longest entry first."""

    rows: Ints
    starts: Ints  # position of the first token; for a short entry, perhaps only an upper bound
    counts: Ints
    firsts: Ints  # index of the first token in the step

    def where(self, chosen: slice | NDArray) -> "Entries":
        return Entries(*(column[chosen] for column in self))


class Backend(Protocol):
    # What `plan` may return for a step that can be replayed from a CUDA graph, each with the most tokens
    # that such a step has. They read the plan from fixed addresses.
    replayable: dict[Attend, int]

    def plan(self, entries: Entries, pages: Ints, padded: int, write: Write) -> Attend:
        """Prepare a step of `padded` tokens. pages: [rows, most pages], the page tables on the host."""
