"""Attention in plain torch, one request at a time. It serves on a CPU, and is the others' reference."""

import torch
from torch import Tensor

from tandem.layers.attention import Attend
from tandem.layers.backends.base import Entries, Ints, Write
from tandem_kernels.attention import Softmax, attend_reference


class PlainBackend:
    def __init__(self, pages: Tensor, positions: Tensor | None = None) -> None:
        """With the `positions` of a step's tokens, its entries' starts may be upper bounds."""
        self.replayable: dict[Attend, int] = {}
        self._pages, self._positions = pages, positions

    def plan(self, entries: Entries, pages: Ints, padded: int, write: Write) -> Attend:
        spans = list(zip(*(column.tolist() for column in entries), strict=True))

        def attend(q: Tensor, cache: Tensor, softmax: Softmax) -> Tensor:
            out = torch.zeros(q.shape, dtype=q.dtype, device=q.device)
            positions = None if self._positions is None else self._positions[: len(q)].tolist()
            for row, planned, count, first in spans:
                span, start = slice(first, first + count), positions[first] if positions else planned
                out[span] = attend_reference(q[span], cache, self._pages[row], start, softmax)
            return out

        return attend
