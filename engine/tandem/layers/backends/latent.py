"""Latent attention, in whichever of two equal forms is the cheaper for each entry of a step.

Absorbed: the expansion is applied to the query and to the result, and attention runs on the cached latents
themselves. That reads the least, so decodes take it, and it can be replayed from a graph.

Expanded: the latents become each head's keys and values, which takes under a third of the arithmetic for each
(token, key) pair. Long chunks take it, a bounded piece of their context at a time.
"""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from tandem.config.engine import MOST_TREE_TOKENS
from tandem.layers.attention import Attend, HeadShape
from tandem.layers.backends.base import Backend, Entries, Ints, Write
from tandem.layers.backends.triton import TritonBackend
from tandem.layers.backends.worklist import Machine
from tandem.layers.latent import Expansion, LatentShape
from tandem_kernels import latent_absorbed, latent_expanded
from tandem_kernels.attention import Softmax
from tandem_kernels.launch import cdiv, processors

PARTIAL_VALUES = 1 << 25  # room for partial results
# Expanding is launched op by op. A step that a graph could replay must have so many (token, key, head)
# triples in its long chunks to make up for that.
REPLAYED_TOKENS, LONG_STEP_TRIPLES = 2048, 120_000_000


class Pieces(NamedTuple):
    """The kernels of the expanded form. See `tandem_kernels.latent_expanded`."""

    attend: Callable[[Tensor, Tensor, Tensor, float, bool], tuple[Tensor, Tensor]]
    fold: Callable[[Tensor, Tensor, Tensor, Tensor], Tensor]


TORCH_PIECES = Pieces(latent_expanded.attend_piece_reference, latent_expanded.fold_reference)
TRITON_PIECES = Pieces(latent_expanded.attend_piece, latent_expanded.fold)


class AbsorbedTriton(TritonBackend):
    """Attention on the latents. Its `shape` has one kv head, as wide as the latent without its position."""

    def _fit(self, shape: HeadShape, slots: int, step_tokens: int) -> tuple[Machine, int]:
        group = latent_absorbed.heads_a_program(shape.heads)
        thin, wide = (tile.queries // group for tile in latent_absorbed.tiles(shape.heads))
        most_parts = min(4096, PARTIAL_VALUES // (shape.heads * shape.head_dim))
        return Machine(thin, wide, cdiv(shape.heads, group), slots, slots, step_tokens), most_parts

    def _attend(self, q: Tensor, cache: Tensor, softmax: Softmax, any_wide: bool) -> Tensor:
        return latent_absorbed.attend_absorbed(
            q, cache, self._pages, self._positions, self._work, softmax.scale, any_wide, self._lifts
        )


class LatentBackend:
    def __init__(
        self, absorbed: Backend, pieces: Pieces, shape: LatentShape, pages: Tensor, room: int
    ) -> None:
        """pages: [rows, most pages], on the device. `room` keys, a chunk's or more, expand at a time."""
        self._absorbed, self._pieces, self._shape, self._pages, self._room = (
            absorbed,
            pieces,
            shape,
            pages,
            room,
        )
        _, rank, plain, _, value = shape
        # Expanding a key costs as much as so many tokens save on it. A chunk must also fill the device,
        # and be longer than any entry with drafts, whose true start the host does not know.
        even = rank * (plain + value) // max(1, 2 * rank - plain - value)
        self.long_chunk = max(
            even * 3 // 2, 64 * processors(pages.device) // shape.heads, MOST_TREE_TOKENS + 2
        )
        self._replayed = {inner: partial(self._attend, inner, []) for inner in absorbed.replayable}
        self.replayable: dict[Attend, int] = {
            self._replayed[inner]: most for inner, most in absorbed.replayable.items()
        }

    def plan(self, entries: Entries, pages: Ints, padded: int, write: Write) -> Attend:
        chunks = int(np.count_nonzero(entries.counts >= self.long_chunk))
        if chunks and padded <= REPLAYED_TOKENS and self._replayed and self._pages.is_cuda:
            starts, counts = entries.starts[:chunks], entries.counts[:chunks]
            chunks *= bool((counts * (starts + counts / 2)).sum() * self._shape.heads > LONG_STEP_TRIPLES)
        if not chunks:
            inner = self._absorbed.plan(entries, pages, padded, write)
            return self._replayed.get(inner) or partial(self._attend, inner, [])
        short = entries.where(slice(chunks, None))
        long = list(zip(*(column[:chunks].tolist() for column in entries), strict=True))
        return partial(
            self._attend, self._absorbed.plan(short, pages, padded, write) if len(short.rows) else None, long
        )

    def _attend(
        self,
        inner: Attend | None,
        long: list[tuple[int, ...]],
        q: Tensor,
        cache: Tensor,
        expansion: Expansion,
    ) -> Tensor:
        """q: [tokens, heads, plain + turned] -> [tokens, heads, value]. Long entries come first."""
        heads, rank, plain, turned, value = self._shape
        out, rest = q.new_empty(len(q), heads, value), 0
        for row, start, count, first in long:
            rest = first + count
            out[first:rest] = self._expand(q[first:rest], cache, self._pages[row], start, expansion)
        if inner:
            to_key, to_value = expansion.weight.split([plain, value], dim=1)
            absorbed = q.new_empty(len(q), heads, rank + turned)
            _by_head(q[rest:, :, :plain], to_key, absorbed[rest:, :, :rank])
            absorbed[rest:, :, rank:] = q[rest:, :, plain:]
            latents = inner(absorbed, cache, expansion.softmax)
            _by_head(latents[rest:, :, :rank], to_value.transpose(1, 2), out[rest:])
        return out

    def _expand(self, q: Tensor, cache: Tensor, table: Tensor, start: int, expansion: Expansion) -> Tensor:
        """One request's tokens, from position `start` on. The last piece of keys has all of their own."""
        page_size, (heads, rank, *_) = cache.shape[3], self._shape
        room, end = cdiv(self._room, page_size) * page_size, start + len(q)

        def piece(first: int, end: int, causal: bool) -> tuple[Tensor, Tensor]:
            held = cache.index_select(0, table[first // page_size : cdiv(end, page_size)])
            latents = held.view(-1, cache.shape[4])[: end - first]
            expanded = (latents[:, :rank] @ expansion.weight.view(-1, rank).t()).view(end - first, heads, -1)
            return self._pieces.attend(q, expanded, latents[:, rank:], expansion.softmax.scale, causal)

        earlier = max(0, end - room) // page_size * page_size
        out, lse = piece(earlier, end, causal=True)
        for first in range(0, earlier, room):
            out = out.float()
            lse = self._pieces.fold(out, lse, *piece(first, min(first + room, earlier), causal=False))
        return out


def _by_head(x: Tensor, weight: Tensor, out: Tensor) -> None:
    """[tokens, heads, inputs] times [heads, inputs, outputs]. cuBLAS takes the strides as they are."""
    torch.bmm(x.transpose(0, 1), weight, out=out.transpose(0, 1))
