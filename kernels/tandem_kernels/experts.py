"""The experts' matrix products and the weighted sum of their results, with no wait on the host.

A program of a product finds its tile from the lengths of the experts' lists, so no launch depends on the
routing.
"""

from typing import Literal, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from tandem_kernels.activation import gate_pairs, gate_reference
from tandem_kernels.launch import cdiv, let_next_start, overlap, power_of_two, shared_bytes, wait_for_inputs
from tandem_kernels.routing import Pairs, Routes

Gate = Literal["silu", "gelu", "clamped"]  # the last is gpt-oss's


class Grouped(NamedTuple):
    """One matrix of each expert. The up product is gated, and the down product is not."""

    weight: Tensor  # [experts, outputs, inputs]; when gated, gate and up rows alternate
    bias: Tensor | None = None  # [experts, outputs]
    gated: Gate | None = None


class Tile(NamedTuple):
    pairs: int
    outputs: int
    depth: int
    warps: int
    stages: int


# By the most pairs that an expert gets on average: the tiles of the up and of the down product. A tile has
# room for a busy expert's pairs too, as a second one would read the weights again.
TILES = [
    (6, Tile(16, 64, 128, 4, 3), Tile(16, 64, 128, 4, 3)),
    (18, Tile(32, 64, 128, 4, 3), Tile(32, 64, 128, 4, 3)),
    (44, Tile(64, 128, 64, 4, 4), Tile(64, 128, 64, 4, 3)),
    (160, Tile(128, 128, 64, 8, 3), Tile(128, 128, 64, 4, 3)),
    (1 << 30, Tile(128, 256, 64, 8, 4), Tile(128, 256, 64, 8, 4)),
]
SMALL_TILE = Tile(16, 64, 32, 4, 2)  # for fp32, and GPUs with little shared memory
VECTOR_WEIGHTS = 16384  # that a program holds, in a step of one token


def activate_reference(y: Tensor, gated: Gate) -> Tensor:
    """[rows, 2 * width] -> [rows, width]."""
    if gated != "clamped":
        return gate_reference(y, gated)
    gate, up = y[:, 0::2].float().clamp(max=7), y[:, 1::2].float().clamp(-7, 7)
    return (gate * torch.sigmoid(1.702 * gate) * (up + 1)).to(y.dtype)


def _product_reference(x: Tensor, product: Grouped, expert: int) -> Tensor:
    weight, bias, gated = product
    y = torch.nn.functional.linear(x, weight[expert], None if bias is None else bias[expert])
    return activate_reference(y, gated) if gated else y


def grouped_reference(x: Tensor, product: Grouped, pairs: Pairs) -> Tensor:
    """Returns [pairs.rows, outputs], half as wide when gated. A down product reads the `targets` too."""
    out = x.new_empty(pairs.rows, product.weight.shape[1] // (2 if product.gated else 1))
    sources = pairs.sources if product.gated else pairs.targets
    for expert, length in enumerate(pairs.lengths.tolist()):
        if length:
            out[pairs.targets[expert, :length]] = _product_reference(
                x[sources[expert, :length]], product, expert
            )
    return out


def usual_tile(product: Grouped, pairs: Pairs) -> Tile:
    weight = product.weight
    tile = next(tiles[not product.gated] for most, *tiles in TILES if pairs.usual <= most * len(weight))
    needed = (tile.pairs + tile.outputs) * tile.depth * tile.stages * 2
    if weight.element_size() > 2 or needed > shared_bytes(weight.device):
        return SMALL_TILE._replace(pairs=min(64, tile.pairs))
    return tile


def grid(pairs: Pairs, tile_pairs: int, across: int) -> tuple[int]:
    """A program for each tile that the usual number of pairs can make. With more, programs take several."""
    return (max(1, min(pairs.usual, pairs.usual // tile_pairs + len(pairs.lengths))) * across,)


def grouped(x: Tensor, product: Grouped, pairs: Pairs, tile: Tile | None = None) -> Tensor:
    """See `grouped_reference`. All tensors are contiguous."""
    weight, bias, gated = product
    (count, outputs, inputs), tile = weight.shape, tile or usual_tile(product, pairs)
    out = x.new_empty(pairs.rows, outputs // 2 if gated else outputs)
    _grouped[grid(pairs, tile.pairs, cdiv(outputs, tile.outputs))](
        x, weight, bias, pairs.sources if gated else pairs.targets, pairs.targets, pairs.lengths, out,
        pairs.targets.shape[1], count, outputs, inputs, gated, *tile[:3], power_of_two(count),
        num_warps=tile.warps, num_stages=tile.stages, **overlap(x.device),
    )  # fmt: skip
    return out


def combine_reference(out: Tensor, results: Tensor, spots: Tensor, shares: Tensor | None, add: bool) -> None:
    """Sum the rows `spots`: [tokens, width] of `results`, by their `shares`, into out: [tokens, hidden].

    A spot of -1 counts for nothing.
    """
    token, place = (spots >= 0).nonzero(as_tuple=True)
    terms = results[spots[token, place]].float()
    total = out.float() if add else torch.zeros_like(out, dtype=torch.float32)
    out.copy_(total.index_add(0, token, terms if shares is None else terms * shares[token, place, None]))


def combine(out: Tensor, results: Tensor, spots: Tensor, shares: Tensor | None, add: bool) -> None:
    """See `combine_reference`. All tensors are contiguous."""
    (tokens, hidden), width = out.shape, spots.shape[1]
    _combine[(tokens, cdiv(hidden, 1024))](
        results, spots, shares, out, hidden, width, add, 1024, **overlap(out.device)
    )


def add_token_reference(residual: Tensor, x: Tensor, routes: Routes, up: Grouped, down: Grouped) -> None:
    """Both products and the sum for a step of one token. residual, x: [1, hidden]."""
    total = residual.float()
    for expert, share in zip(routes.ids[0].tolist(), routes.shares[0].tolist(), strict=True):
        if expert >= 0:
            total = (
                total + share * _product_reference(_product_reference(x, up, expert), down, expert).float()
            )
    residual.copy_(total)


def add_token(residual: Tensor, x: Tensor, routes: Routes, up: Grouped, down: Grouped) -> None:
    """See `add_token_reference`. All tensors are contiguous."""
    (_, hidden, inner), width, options = down.weight.shape, routes.ids.shape[1], overlap(x.device)
    inside = x.new_empty(width, inner)
    block = max(2, VECTOR_WEIGHTS // power_of_two(hidden))
    _up_vector[(cdiv(2 * inner, block), width)](
        x, up.weight, up.bias, routes.ids, inside, hidden, inner, up.gated, block, power_of_two(hidden),
        num_warps=8, **options,
    )  # fmt: skip
    block = max(1, VECTOR_WEIGHTS // power_of_two(width) // power_of_two(inner))
    _down_vector[(cdiv(hidden, block),)](
        inside, down.weight, down.bias, *routes, residual, hidden, inner, width, block, power_of_two(inner),
        num_warps=8, **options,
    )  # fmt: skip


@triton.jit
def activate(y: tl.tensor, GATED: tl.constexpr) -> tl.tensor:
    """[rows, 2 * width] in fp32 -> [rows, width]."""
    pairs = tl.reshape(y, (y.shape[0], y.shape[1] // 2, 2))
    if GATED == "clamped":
        gate, up = tl.split(pairs)
        gate = tl.minimum(gate, 7.0)
        result = gate * tl.sigmoid(1.702 * gate) * (tl.minimum(tl.maximum(up, -7.0), 7.0) + 1)
    else:
        result = gate_pairs(pairs, GATED)
    return result


@triton.jit
def count_tiles(
    lengths_ptr: tl.tensor, COUNT: tl.constexpr, BLOCK_COUNT: tl.constexpr, BLOCK_PAIRS: tl.constexpr
) -> tl.tensor:
    """[BLOCK_COUNT]: how many tiles each expert's list makes."""
    expert = tl.arange(0, BLOCK_COUNT)
    return tl.cdiv(tl.load(lengths_ptr + expert, expert < COUNT, other=0), BLOCK_PAIRS)


@triton.jit
def find_tile(tiles: tl.tensor, tile: tl.tensor, BLOCK_PAIRS: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """The expert of the tile with that number, and the tile's places in its list, which may pass its end."""
    before = tl.cumsum(tiles, 0) <= tile
    first = (tile - tl.sum(tl.where(before, tiles, 0))) * BLOCK_PAIRS
    return tl.sum(before.to(tl.int32)), first + tl.arange(0, BLOCK_PAIRS)


@triton.jit(do_not_specialize=["capacity"])
def _grouped(
    x_ptr: tl.tensor,
    weight_ptr: tl.tensor,
    bias_ptr: tl.tensor,
    sources_ptr: tl.tensor,
    targets_ptr: tl.tensor,
    lengths_ptr: tl.tensor,
    out_ptr: tl.tensor,
    capacity: tl.tensor,
    COUNT: tl.constexpr,
    OUTPUTS: tl.constexpr,
    INPUTS: tl.constexpr,
    GATED: tl.constexpr,
    BLOCK_PAIRS: tl.constexpr,
    BLOCK_OUT: tl.constexpr,
    BLOCK_IN: tl.constexpr,
    BLOCK_COUNT: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    let_next_start(OVERLAP)
    wait_for_inputs(OVERLAP)
    across = (OUTPUTS + BLOCK_OUT - 1) // BLOCK_OUT
    tiles = count_tiles(lengths_ptr, COUNT, BLOCK_COUNT, BLOCK_PAIRS)
    for work in range(tl.program_id(0), tl.sum(tiles) * across, tl.num_programs(0)):
        expert, rank = find_tile(tiles, work // across, BLOCK_PAIRS)
        real, first = rank < tl.load(lengths_ptr + expert), work % across * BLOCK_OUT
        source = tl.load(sources_ptr + expert * capacity + rank, real, other=0)
        x_rows = x_ptr + source.to(tl.int64)[:, None] * INPUTS
        output = tl.minimum(first + tl.arange(0, BLOCK_OUT), OUTPUTS - 1)
        weight_rows = weight_ptr + expert.to(tl.int64) * OUTPUTS * INPUTS + output[:, None] * INPUTS
        # Hopper's matrix instruction wants 64 rows. With fewer pairs, the weights take that side.
        if BLOCK_PAIRS < 64:
            acc = tl.zeros((BLOCK_OUT, BLOCK_PAIRS), tl.float32)
        else:
            acc = tl.zeros((BLOCK_PAIRS, BLOCK_OUT), tl.float32)
        for block in range(0, INPUTS, BLOCK_IN):
            column = block + tl.arange(0, BLOCK_IN)[None, :]
            if INPUTS % BLOCK_IN == 0:
                x, weight = tl.load(x_rows + column, real[:, None], other=0.0), tl.load(weight_rows + column)
            else:
                x = tl.load(x_rows + column, real[:, None] & (column < INPUTS), other=0.0)
                weight = tl.load(weight_rows + column, column < INPUTS, other=0.0)
            if BLOCK_PAIRS < 64:
                acc = tl.dot(weight, tl.trans(x), acc, input_precision="ieee")
            else:
                acc = tl.dot(x, tl.trans(weight), acc, input_precision="ieee")
        y = tl.trans(acc) if BLOCK_PAIRS < 64 else acc
        if bias_ptr is not None:
            y += tl.load(bias_ptr + expert * OUTPUTS + output).to(tl.float32)[None, :]
        width = OUTPUTS
        if GATED is not None:
            y, first, width = activate(y, GATED), first // 2, OUTPUTS // 2
        target = tl.load(targets_ptr + expert * capacity + rank, real, other=0).to(tl.int64)
        stored = first + tl.arange(0, y.shape[1])[None, :]
        tl.store(out_ptr + target[:, None] * width + stored, y, real[:, None] & (stored < width))


@triton.jit
def _combine(
    results_ptr: tl.tensor,
    spots_ptr: tl.tensor,
    shares_ptr: tl.tensor,
    out_ptr: tl.tensor,
    HIDDEN: tl.constexpr,
    WIDTH: tl.constexpr,
    ADD: tl.constexpr,
    BLOCK: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    let_next_start(OVERLAP)
    token, column = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    inside = column < HIDDEN
    wait_for_inputs(OVERLAP)
    total = tl.zeros((BLOCK,), tl.float32)
    if ADD:
        total = tl.load(out_ptr + token * HIDDEN + column, inside).to(tl.float32)
    for place in tl.static_range(WIDTH):
        spot = tl.load(spots_ptr + token * WIDTH + place).to(tl.int64)
        wanted = inside & (tl.broadcast_to(spot, (BLOCK,)) >= 0)
        term = tl.load(results_ptr + spot * HIDDEN + column, wanted, other=0.0).to(tl.float32)
        if shares_ptr is not None:
            term *= tl.load(shares_ptr + token * WIDTH + place, spot >= 0, other=0.0)
        total += term
    tl.store(out_ptr + token * HIDDEN + column, total, inside)


@triton.jit
def _up_vector(
    x_ptr: tl.tensor,
    weight_ptr: tl.tensor,
    bias_ptr: tl.tensor,
    ids_ptr: tl.tensor,
    out_ptr: tl.tensor,
    HIDDEN: tl.constexpr,
    INNER: tl.constexpr,
    GATED: tl.constexpr,
    BLOCK_OUT: tl.constexpr,
    BLOCK_IN: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    # Waiting first lets the down product read the routing, and so its weights, before it waits itself.
    wait_for_inputs(OVERLAP)
    let_next_start(OVERLAP)
    first, place, column = tl.program_id(0) * BLOCK_OUT, tl.program_id(1), tl.arange(0, BLOCK_IN)[None, :]
    x = tl.load(x_ptr + column, column < HIDDEN, other=0.0)
    expert = tl.maximum(tl.load(ids_ptr + place), 0).to(tl.int64)
    row = expert * 2 * INNER + tl.minimum(first + tl.arange(0, BLOCK_OUT), 2 * INNER - 1)
    weight = tl.load(
        weight_ptr + row[:, None] * HIDDEN + column, column < HIDDEN, other=0.0, eviction_policy="evict_first"
    )
    y = tl.sum(weight.to(tl.float32) * x.to(tl.float32), 1)
    if bias_ptr is not None:
        y += tl.load(bias_ptr + row).to(tl.float32)
    stored = first // 2 + tl.arange(0, BLOCK_OUT // 2)[None, :]
    tl.store(out_ptr + place * INNER + stored, activate(y[None, :], GATED), stored < INNER)


@triton.jit
def _down_vector(
    x_ptr: tl.tensor,
    weight_ptr: tl.tensor,
    bias_ptr: tl.tensor,
    ids_ptr: tl.tensor,
    shares_ptr: tl.tensor,
    residual_ptr: tl.tensor,
    HIDDEN: tl.constexpr,
    INNER: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK_OUT: tl.constexpr,
    BLOCK_IN: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    """A program has a few outputs of all the chosen experts, and loads their weights before it waits."""
    let_next_start(OVERLAP)
    output = tl.program_id(0) * BLOCK_OUT + tl.arange(0, BLOCK_OUT)
    row = tl.minimum(output, HIDDEN - 1)
    column = tl.broadcast_to(tl.arange(0, BLOCK_IN)[None, :], (BLOCK_OUT, BLOCK_IN))
    total = tl.zeros((BLOCK_OUT,), tl.float32)
    loaded = ()  # type: tuple[tl.tensor, ...]
    for place in tl.static_range(WIDTH):
        rows = tl.maximum(tl.load(ids_ptr + place), 0).to(tl.int64) * HIDDEN + row
        share = tl.load(shares_ptr + place)
        at = weight_ptr + rows[:, None] * INNER + column
        loaded += (tl.load(at, column < INNER, other=0.0, eviction_policy="evict_first"), share)
        if bias_ptr is not None:
            total += tl.load(bias_ptr + rows).to(tl.float32) * share

    wait_for_inputs(OVERLAP)
    total += tl.load(residual_ptr + output, output < HIDDEN).to(tl.float32)
    terms = tl.zeros((BLOCK_OUT, BLOCK_IN), tl.float32)
    for place in tl.static_range(WIDTH):
        x = tl.load(x_ptr + place * INNER + column, column < INNER, other=0.0).to(tl.float32)
        terms += loaded[2 * place].to(tl.float32) * x * loaded[2 * place + 1]
    # Padding has read the first expert, with a token that may hold anything.
    if tl.load(ids_ptr) >= 0:
        tl.store(residual_ptr + output, total + tl.sum(terms, 1), output < HIDDEN)
