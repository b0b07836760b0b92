"""Attention in plain torch, one request at a time. It serves on a CPU, and is the others' reference."""

import torch
from torch import Tensor

from tandem.layers.attention import Attend
from tandem.layers.backends.base import Entries, Ints, Write
from tandem_kernels.attention import Softmax, attend_reference
from tandem_kernels.rows import Inputs


class PlainBackend:
    def __init__(self, pages: Tensor, inputs: Inputs | None = None) -> None:
        """With a step's `inputs`, its entries may have drafts, and their starts may be upper bounds."""
        self.replayable: dict[Attend, int] = {}
        self._pages, self._inputs = pages, inputs

    def plan(self, entries: Entries, pages: Ints, padded: int, write: Write) -> Attend:
        spans = list(zip(*(column.tolist() for column in entries), strict=True))

        def attend(q: Tensor, cache: Tensor, softmax: Softmax) -> Tensor:
            out = torch.zeros(q.shape, dtype=q.dtype, device=q.device)
            positions = self._inputs.positions[: len(q)].tolist() if self._inputs else None
            lifts = self._inputs.lifts if self._inputs else None
            for row, planned, count, first in spans:
                span, start = slice(first, first + count), positions[first] if positions else planned
                own = None if lifts is None else lifts[span]
                out[span] = attend_reference(q[span], cache, self._pages[row], start, softmax, own)
            return out

        return attend
