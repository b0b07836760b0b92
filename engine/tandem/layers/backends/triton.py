"""Attention on our Triton kernel. Any step of it can be replayed from a CUDA graph."""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from tandem.layers.attention import Attend, HeadShape
from tandem.layers.backends.base import Entries, Ints, Write
from tandem.layers.backends.sharing import shared_prefixes
from tandem.layers.backends.worklist import ALIGN, Machine, Worklist, make_worklist
from tandem_kernels import attention
from tandem_kernels.attention import Softmax
from tandem_kernels.launch import processors
from tandem_kernels.rows import Inputs, Rows

MOST_PARTS = 8192


class TritonBackend:
    def __init__(
        self, shape: HeadShape, page_size: int, rows: Rows, inputs: Inputs, words: Callable[[int], Tensor]
    ) -> None:
        """`words(n)` gives n int32 on the device that a step's `write` can reach."""
        device, step_tokens = rows.pages.device, len(inputs.tokens)
        self._pages, self._positions, self._page_size = rows.pages, inputs.positions, page_size
        self._lifts = inputs.lifts
        self._machine, self._most_parts = self._fit(shape, processors(device), step_tokens)
        most_parts = self._most_parts
        # Each item has a token of its own or makes a partial result, and so does each listed member.
        most_items = 1 + attention.ITEM_WORDS * (step_tokens + most_parts)
        self._work = attention.Work(
            thin=words(most_items),
            wide=words(most_items),
            members=words(step_tokens + most_parts),
            parts=words(step_tokens + 1),
            partial=torch.empty(most_parts, shape.heads, shape.head_dim, device=device),
            partial_lse=torch.empty(most_parts, shape.heads, device=device),
        )
        self._work.members[:step_tokens] = torch.arange(step_tokens)
        self._listed = self._work.members[step_tokens:]
        self.replayable: dict[Attend, int] = {
            self._attend_thin: len(rows.known),
            self._attend_both: step_tokens,
        }

    def _fit(self, shape: HeadShape, slots: int, step_tokens: int) -> tuple[Machine, int]:
        """How the kernel takes its work, and the most partial results of a step."""
        group = shape.heads // shape.kv_heads
        thin, wide = (attention.tile_tokens(tile, group) for tile in (attention.THIN, attention.WIDE))
        programs = slots * attention.WIDE.programs
        return Machine(thin, wide, shape.kv_heads, slots, programs, step_tokens), MOST_PARTS

    def plan(self, entries: Entries, pages: Ints, padded: int, write: Write) -> Attend:
        worklist = self._worklist(entries, pages, padded)
        for target, items in ((self._work.thin, worklist.thin), (self._work.wide, worklist.wide)):
            write(target, np.concatenate([[len(items)], items.ravel()], dtype=np.int32))
        write(self._listed, worklist.members)
        write(self._work.parts, worklist.parts)
        return self._attend_both if len(worklist.wide) else self._attend_thin

    def _worklist(self, entries: Entries, pages: Ints, padded: int) -> Worklist:
        groups = []
        if len(entries.rows) > 1:
            # A chunk that fills a tile by itself gains nothing from company.
            limits = entries.starts * (entries.counts < self._machine.wide_tokens)
            groups = shared_prefixes(pages, entries.rows, limits, self._page_size, ALIGN)
        # When the partial results do not fit, give up cutting first, and then sharing.
        for chosen, cut in ((groups, True), (groups, False), ([], False)):
            worklist = make_worklist(entries, chosen, padded, self._machine, cut)
            if worklist.parts[-1] <= self._most_parts:
                break
        return worklist

    def _attend_thin(self, q: Tensor, cache: Tensor, softmax: Softmax) -> Tensor:
        return self._attend(q, cache, softmax, any_wide=False)

    def _attend_both(self, q: Tensor, cache: Tensor, softmax: Softmax) -> Tensor:
        return self._attend(q, cache, softmax, any_wide=True)

    def _attend(self, q: Tensor, cache: Tensor, softmax: Softmax, any_wide: bool) -> Tensor:
        out = torch.empty(q.shape, dtype=q.dtype, device=q.device)
        attention.attend(
            q, cache, out, self._pages, self._positions, self._work, softmax, any_wide, self._lifts
        )
        return out
