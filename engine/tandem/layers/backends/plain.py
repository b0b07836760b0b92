"""Attention in plain torch, one request at a time. It serves on a CPU, and is the others' reference."""

import torch
from torch import Tensor

from tandem.layers.attention import Attend
from tandem.layers.backends.base import Entries, Ints, Write
from tandem_kernels.attention import Softmax, attend_reference


class PlainBackend:
    def __init__(self, pages: Tensor) -> None:
        self.replayable: dict[Attend, int] = {}
        self._pages = pages

    def plan(self, entries: Entries, pages: Ints, padded: int, write: Write) -> Attend:
        spans = list(zip(*(column.tolist() for column in entries), strict=True))

        def attend(q: Tensor, cache: Tensor, softmax: Softmax) -> Tensor:
            out = torch.zeros(q.shape, dtype=q.dtype, device=q.device)
            for row, start, count, first in spans:
                span = slice(first, first + count)
                out[span] = attend_reference(q[span], cache, self._pages[row], start, softmax)
            return out

        return attend
