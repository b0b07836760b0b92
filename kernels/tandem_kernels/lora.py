"""Low-rank adapters beside a matrix product, for a step whose tokens have different ones, or none.

The step's tokens are sorted by adapter and cut into tiles, so a tile is two small matrix products and an
adapter is read once for all of its streams. `shrink` multiplies by A before the base product. `expand` adds
B's part to the base's result, and applies the gate that the base product had to leave out.

Grids depend only on the number of tokens, and all else is read from the device, so both fit a CUDA graph.
"""

from typing import NamedTuple

import numpy as np
import torch
import triton
import triton.language as tl
from numpy.typing import NDArray
from torch import Tensor

from tandem_kernels.activation import Activation, gate_pairs, gate_reference
from tandem_kernels.launch import cdiv, let_next_start, overlap, power_of_two, prefetch, wait_for_inputs

BLOCK = 16  # ranks come in blocks of this many, padded with zeros
NARROW_TOKENS = 2048  # up to here many tiles hold a few decodes, and a wide one would be mostly empty


class Factors(NamedTuple):
    """Every slot's adapter for one product, which stacks `matrices`. Each slot's part is contiguous."""

    a: Tensor  # [slots, blocks, matrices, BLOCK, inputs]
    b: Tensor  # [slots, blocks, outputs, BLOCK], scaled
    used: Tensor  # [slots] int32: its blocks. The others are never read
    matrix: Tensor  # [outputs] int8: the one that each output belongs to


class Tiles(NamedTuple):
    order: Tensor  # [tokens] int32: the step's tokens, by slot
    table: Tensor  # [tiles, 3] int32: slot or -1, first index in `order`, tokens (0 if the tile is spare)


def tile_tokens(tokens: int) -> int:
    return 16 if tokens <= NARROW_TOKENS else 32


def most_tiles(tokens: int, slots: int) -> int:
    return min(tokens, cdiv(tokens, tile_tokens(tokens)) + slots)


def cut_tiles(slot_of: NDArray[np.int32], slots: int) -> tuple[NDArray[np.int32], NDArray[np.int32]]:
    """The content of `Tiles`, on the host. slot_of: [tokens], with -1 for no adapter."""
    size, counts = tile_tokens(len(slot_of)), np.bincount(slot_of + 1)
    each, ends = -(-counts // size), counts.cumsum()
    group = np.repeat(np.arange(len(counts)), each)
    firsts = (ends - counts)[group] + (np.arange(len(group)) - (each.cumsum() - each)[group]) * size
    table = np.zeros((most_tiles(len(slot_of), slots), 3), np.int32)
    table[: len(group)] = np.stack([group - 1, firsts, np.minimum(size, ends[group] - firsts)], 1)
    return np.argsort(slot_of.astype(np.int16), kind="stable").astype(np.int32), table


def _adapted(tokens: int, factors: Factors, tiles: Tiles) -> list[tuple[int, int, Tensor]]:
    """The slot, blocks and tokens of each tile that has an adapter for this product."""
    used, table = factors.used.tolist(), tiles.table[: most_tiles(tokens, len(factors.used))].tolist()
    return [
        (slot, used[slot], tiles.order[first : first + count].long())
        for slot, first, count in table
        if count and slot >= 0 and used[slot]
    ]


def shrink_reference(x: Tensor, factors: Factors, tiles: Tiles) -> Tensor:
    """x: [tokens, inputs] -> [parts to be summed, tokens, blocks, matrices, BLOCK] in fp32, where in use."""
    low = x.new_empty(1, len(x), *factors.a.shape[1:4], dtype=torch.float32)
    for slot, blocks, rows in _adapted(len(x), factors, tiles):
        a = factors.a[slot, :blocks]
        low[0, rows, :blocks] = (x[rows] @ a.flatten(0, 2).T).float().unflatten(1, a.shape[:3])
    return low


def expand_reference(
    y: Tensor, low: Tensor, factors: Factors, tiles: Tiles, gated: Activation | None
) -> Tensor:
    """Adds to y: [tokens, outputs] in place, and returns it. When gated, returns the sum's activation."""
    for slot, blocks, rows in _adapted(len(y), factors, tiles):
        own, b = low[:, rows, :blocks].sum(0).to(y.dtype), factors.b[slot, :blocks]
        products = torch.einsum("tkmr,kor->tmo", own, b)
        y[rows] += products.gather(1, factors.matrix.long().expand(len(rows), 1, -1))[:, 0]
    return gate_reference(y, gated) if gated else y


class Cut(NamedTuple):
    """How a kernel's work is dealt out to programs."""

    width: int  # inputs of `shrink`, or outputs of `expand`, that a program takes at a time
    pieces: int  # `shrink` has so many programs for a row of inputs. `expand` takes so many widths in each
    warps: int
    stages: int


def shrink_cut(tokens: int, inputs: int) -> Cut:
    """A has few rows, so a small step gets programs enough only by cutting the inputs."""
    parts, warps = (8, 2) if tokens <= 256 else (4, 2) if tokens <= NARROW_TOKENS else (1, 4)
    return Cut(128, min(power_of_two(cdiv(inputs, 128)), parts), warps, 4)


def expand_cut(tokens: int) -> Cut:
    """A program's start takes three trips to memory, one after another. So it goes on for several widths."""
    return Cut(256, 1, 4, 2) if tokens <= 16 else Cut(128, 4, 4, 3)


def shrink(x: Tensor, factors: Factors, tiles: Tiles) -> Tensor:
    """See `shrink_reference`. x is contiguous."""
    tokens, (slots, blocks, matrices, _, inputs) = len(x), factors.a.shape
    depth, parts, warps, stages = shrink_cut(tokens, inputs)
    low = x.new_empty(parts, tokens, blocks, matrices, BLOCK, dtype=torch.float32)
    _shrink[(blocks * matrices, parts, most_tiles(tokens, slots))](
        x, factors.a, factors.used, tiles.order, tiles.table, low, tokens, factors.a.stride(0),
        factors.used.stride(0), inputs, cdiv(inputs, parts * depth) * depth, blocks, matrices,
        tile_tokens(tokens), BLOCK, depth, num_warps=warps, num_stages=stages, **overlap(x.device),
    )  # fmt: skip
    return low


def expand(y: Tensor, low: Tensor, factors: Factors, tiles: Tiles, gated: Activation | None) -> Tensor:
    """See `expand_reference`. y is contiguous, and a gated one stays as it is."""
    (tokens, outputs), (parts, _, blocks, matrices, _) = y.shape, low.shape
    out = y.new_empty(tokens, outputs // 2) if gated else y
    columns, rounds, warps, stages = expand_cut(tokens)
    _expand[(cdiv(outputs, columns * rounds), most_tiles(tokens, len(factors.used)))](
        y, low, factors.b, factors.used, factors.matrix, tiles.order, tiles.table, out, tokens,
        factors.b.stride(0), factors.used.stride(0), outputs, parts, blocks, matrices, gated,
        tile_tokens(tokens), BLOCK, columns, rounds, stages, num_warps=warps, num_stages=1,
        **overlap(y.device),
    )  # fmt: skip
    return out


@triton.jit
def _tile(
    table_ptr: tl.tensor,
    order_ptr: tl.tensor,
    used_ptr: tl.tensor,
    used_stride: tl.tensor,
    tokens: tl.tensor,
    TILE: tl.constexpr,
) -> tuple[tl.tensor, ...]:
    """Its slot, blocks, size, tokens and which of those exist: capture runs on a larger step's plan."""
    slot, first, count = tl.load(table_ptr), tl.load(table_ptr + 1), tl.load(table_ptr + 2)
    blocks = tl.load(used_ptr + slot * used_stride, (slot >= 0) & (count > 0), other=0)
    token = tl.load(order_ptr + first + tl.arange(0, TILE), tl.arange(0, TILE) < count, other=tokens)
    return slot.to(tl.int64), blocks, count, token.to(tl.int64)[:, None], (token < tokens)[:, None]


@triton.jit(do_not_specialize=["tokens", "used_stride"], do_not_specialize_on_alignment=["used_ptr"])
def _shrink(
    x_ptr: tl.tensor,
    a_ptr: tl.tensor,
    used_ptr: tl.tensor,
    order_ptr: tl.tensor,
    table_ptr: tl.tensor,
    low_ptr: tl.tensor,
    tokens: tl.tensor,
    slot_stride: tl.tensor,
    used_stride: tl.tensor,
    INPUTS: tl.constexpr,
    SPAN: tl.constexpr,
    BLOCKS: tl.constexpr,
    MATRICES: tl.constexpr,
    TILE: tl.constexpr,
    BLOCK: tl.constexpr,
    DEPTH: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    let_next_start(OVERLAP)
    piece, part, table_ptr = tl.program_id(0), tl.program_id(1), table_ptr + 3 * tl.program_id(2)
    slot, blocks, _, token, inside = _tile(table_ptr, order_ptr, used_ptr, used_stride, tokens, TILE)
    rank = piece * BLOCK + tl.arange(0, BLOCK)
    a_rows, works = a_ptr + slot * slot_stride + rank[:, None] * INPUTS, piece < blocks * MATRICES
    if OVERLAP:  # noqa: SIM102
        if works:
            ahead = tl.minimum(tl.arange(0, 32) * 64, SPAN - 1)
            prefetch(a_rows + tl.minimum(part * SPAN + ahead, INPUTS - 1)[None, :])

    wait_for_inputs(OVERLAP)  # even with no work, or the next kernel could overtake the one before
    if works:
        acc = tl.zeros((TILE, BLOCK), tl.float32)
        for block in range(0, SPAN, DEPTH):
            column = part * SPAN + block + tl.arange(0, DEPTH)[None, :]
            x = tl.load(x_ptr + token * INPUTS + column, inside & (column < INPUTS), other=0.0)
            a = tl.load(a_rows + column, column < INPUTS, other=0.0)
            acc = tl.dot(x, tl.trans(a), acc, input_precision="ieee")
        tl.store(low_ptr + (part * tokens + token) * (BLOCKS * MATRICES * BLOCK) + rank[None, :], acc, inside)


@triton.jit
def _lows(low_rows: tl.tensor, inside: tl.tensor, MATRICES: tl.constexpr, DTYPE: tl.constexpr) -> tl.tuple:
    """[tile, BLOCK] for each matrix. low_rows: [parts, tile, BLOCK], at the first matrix of a block."""
    lows: tl.tuple = ()
    for own in tl.static_range(MATRICES):
        parts = tl.load(low_rows + own * low_rows.shape[2], inside[None, :, :], other=0.0)
        lows += (tl.sum(parts, 0).to(DTYPE),)
    return lows


@triton.jit
def _times(lows: tl.tuple, b: tl.tensor, matrix: tl.tensor, MATRICES: tl.constexpr) -> tl.tensor:
    """[tile, columns], each column from its own matrix's low. b: [columns, BLOCK]; matrix: [1, columns]."""
    product = tl.dot(lows[0], tl.trans(b), input_precision="ieee")
    for own in tl.static_range(1, MATRICES):
        product = tl.where(matrix == own, tl.dot(lows[own], tl.trans(b), input_precision="ieee"), product)
    return product


@triton.jit(do_not_specialize=["tokens", "used_stride"], do_not_specialize_on_alignment=["used_ptr"])
def _expand(
    y_ptr: tl.tensor,
    low_ptr: tl.tensor,
    b_ptr: tl.tensor,
    used_ptr: tl.tensor,
    matrix_ptr: tl.tensor,
    order_ptr: tl.tensor,
    table_ptr: tl.tensor,
    out_ptr: tl.tensor,
    tokens: tl.tensor,
    slot_stride: tl.tensor,
    used_stride: tl.tensor,
    OUTPUTS: tl.constexpr,
    PARTS: tl.constexpr,
    BLOCKS: tl.constexpr,
    MATRICES: tl.constexpr,
    GATED: tl.constexpr,
    TILE: tl.constexpr,
    BLOCK: tl.constexpr,
    COLUMNS: tl.constexpr,
    ROUNDS: tl.constexpr,
    STAGES: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    DTYPE: tl.constexpr = y_ptr.dtype.element_ty
    let_next_start(OVERLAP)
    start, table_ptr = tl.program_id(0) * COLUMNS * ROUNDS, table_ptr + 3 * tl.program_id(1)
    slot, blocks, count, token, inside = _tile(table_ptr, order_ptr, used_ptr, used_stride, tokens, TILE)
    b_ptr, rank = b_ptr + slot * slot_stride, tl.arange(0, BLOCK)[None, :]
    if OVERLAP:  # noqa: SIM102
        if blocks > 0:
            prefetch(b_ptr + tl.minimum(start + tl.arange(0, COLUMNS * ROUNDS // 4) * 4, OUTPUTS - 1) * BLOCK)

    wait_for_inputs(OVERLAP)
    if (blocks if GATED is None else count) > 0:
        rows = tl.arange(0, PARTS)[:, None, None] * tokens + token[None, :, :]
        low_rows = low_ptr + rows * (BLOCKS * MATRICES * BLOCK) + rank[None, :, :]
        used = rank < blocks * BLOCK  # none for a gated tile without an adapter
        lows = _lows(low_rows, inside & used, MATRICES, DTYPE)
        for offset in tl.range(0, COLUMNS * ROUNDS, COLUMNS, num_stages=STAGES):
            output = start + offset + tl.arange(0, COLUMNS)
            exists = output < OUTPUTS
            at, stored = token * OUTPUTS + output[None, :], inside & exists[None, :]
            y = tl.load(y_ptr + at, stored, other=0.0)
            b_rows, matrix = b_ptr + output[:, None] * BLOCK + rank, output[None, :] % 2
            if GATED is None:
                matrix = tl.load(matrix_ptr + output, exists, other=0)[None, :]
            added = _times(lows, tl.load(b_rows, exists[:, None] & used, other=0.0), matrix, MATRICES)
            if BLOCKS > 1:
                for block in range(1, blocks):
                    more = _lows(low_rows + block * MATRICES * BLOCK, inside, MATRICES, DTYPE)
                    b = tl.load(b_rows + block * OUTPUTS * BLOCK, exists[:, None], other=0.0)
                    added += _times(more, b, matrix, MATRICES)
            total = y.to(tl.float32) + added.to(DTYPE).to(tl.float32)
            if GATED is None:
                tl.store(out_ptr + at, total, stored)
            else:
                half = (start + offset) // 2 + tl.arange(0, COLUMNS // 2)[None, :]
                gated = gate_pairs(tl.reshape(total, (TILE, COLUMNS // 2, 2)), GATED)
                tl.store(out_ptr + token * (OUTPUTS // 2) + half, gated, inside & (half < OUTPUTS // 2))
