"""A mixture of experts: routing, grouped matrix products and the weighted sum, with no wait on the host.

A pair is a token and one of its experts. Routing files each pair in its expert's list, and a program of a
product finds its tile from the lists' lengths, so no launch depends on the routing. The lists' order varies
from run to run, and no result depends on it.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from tandem_kernels.activation import gate_pairs, gate_reference
from tandem_kernels.launch import cdiv, let_next_start, overlap, power_of_two, wait_for_inputs


class Experts(NamedTuple):
    up: Tensor  # [experts, 2 * inner, hidden]; gate and up rows alternate
    down: Tensor  # [experts, hidden, inner]
    chosen: int  # experts a token
    renormalise: bool  # whether the chosen experts' shares of the softmax are scaled to sum to 1
    scale: float = 1.0


class Tile(NamedTuple):
    pairs: int
    outputs: int
    depth: int
    warps: int
    stages: int


# By the most pairs that an expert gets on average: the tiles of the up and of the down product.
TILES = [
    (8, Tile(16, 64, 256, 4, 3), Tile(16, 64, 128, 4, 4)),
    (24, Tile(32, 128, 128, 4, 3), Tile(32, 128, 128, 4, 3)),
    (56, Tile(64, 128, 64, 4, 4), Tile(64, 128, 64, 4, 3)),
    (1 << 30, Tile(128, 256, 64, 8, 4), Tile(128, 256, 64, 8, 4)),
]
SMALL_TILE = Tile(16, 64, 32, 4, 2)  # for fp32, and GPUs with little shared memory
VECTOR_WEIGHTS = 16384  # that a program holds, in a step of one token


def add_experts_reference(residual: Tensor, x: Tensor, logits: Tensor, experts: Experts) -> None:
    """residual, x: [tokens, hidden]; logits: [tokens, experts]. Of equals, the first is chosen."""
    ordered = logits.float().softmax(1).sort(dim=1, descending=True, stable=True)
    shares, ids = ordered.values[:, : experts.chosen], ordered.indices[:, : experts.chosen]
    if experts.renormalise:
        shares = shares / shares.sum(1, keepdim=True)
    total = torch.zeros_like(x, dtype=torch.float32)
    for expert in ids.unique().tolist():
        token, place = (ids == expert).nonzero(as_tuple=True)
        y = gate_reference(x[token] @ experts.up[expert].t()) @ experts.down[expert].t()
        total[token] += y * shares[token, place, None]
    residual += total * experts.scale


def add_experts(residual: Tensor, x: Tensor, logits: Tensor, experts: Experts) -> None:
    """See `add_experts_reference`. All tensors are contiguous."""
    (tokens, hidden), (count, _, inner), chosen = x.shape, experts.down.shape, experts.chosen
    pairs, options = tokens * chosen, overlap(x.device)
    shares = torch.empty(pairs, device=x.device)
    inside = x.new_empty(pairs, inner)
    # With one token, `lists` is just its experts.
    lists = torch.empty(count * tokens, dtype=torch.int32, device=x.device)
    lengths = torch.zeros(count, dtype=torch.int32, device=x.device) if tokens > 1 else None
    _route[(tokens,)](
        logits, shares, lists, lengths, experts.scale, count, chosen, experts.renormalise,
        power_of_two(count), power_of_two(chosen), num_warps=1, **options,
    )  # fmt: skip
    if tokens == 1:
        block = max(2, VECTOR_WEIGHTS // power_of_two(hidden))
        _up_vector[(cdiv(2 * inner, block), chosen)](
            x, experts.up, lists, inside, hidden, inner, block, power_of_two(hidden), num_warps=8, **options
        )
        sides = power_of_two(chosen), power_of_two(inner)
        block = max(1, VECTOR_WEIGHTS // (sides[0] * sides[1]))
        _down_vector[(cdiv(hidden, block),)](
            inside, experts.down, lists, shares, residual, hidden, inner, chosen, block, *sides,
            num_warps=8, **options,
        )  # fmt: skip
        return

    tiles = next(tiles for most, *tiles in TILES if pairs <= most * count)
    if x.element_size() > 2 or not options["OVERLAP"]:
        tiles = [SMALL_TILE._replace(pairs=min(64, tile.pairs)) for tile in tiles]
    results = x.new_empty(pairs, hidden)
    for source, weight, out, tile in (
        (x, experts.up, inside, tiles[0]),
        (inside, experts.down, results, tiles[1]),
    ):
        _, outputs, inputs = weight.shape
        most_tiles = min(pairs, pairs // tile.pairs + count)
        _grouped[(most_tiles * cdiv(outputs, tile.outputs),)](
            source, weight, lists, lengths, out, tokens, count, chosen, outputs, inputs, source is x,
            *tile[:3], power_of_two(count), num_warps=tile.warps, num_stages=tile.stages, **options,
        )  # fmt: skip
    _combine[(tokens, cdiv(hidden, 1024))](results, shares, residual, hidden, chosen, 1024, **options)


@triton.jit
def _route(
    logits_ptr: tl.tensor,
    shares_ptr: tl.tensor,
    lists_ptr: tl.tensor,
    lengths_ptr: tl.tensor,
    scale: tl.tensor,
    COUNT: tl.constexpr,
    CHOSEN: tl.constexpr,
    RENORMALISE: tl.constexpr,
    BLOCK_COUNT: tl.constexpr,
    BLOCK_CHOSEN: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    let_next_start(OVERLAP)
    token, expert, place = tl.program_id(0), tl.arange(0, BLOCK_COUNT), tl.arange(0, BLOCK_CHOSEN)
    wait_for_inputs(OVERLAP)
    logits = tl.load(logits_ptr + token * COUNT + expert, expert < COUNT).to(tl.float32)
    # A padding token's logits may be anything, and it must still choose distinct experts that exist.
    logits = tl.where(expert < COUNT, tl.where(tl.abs(logits) < 1e30, logits, 0.0), -float("inf"))
    top = tl.max(logits)
    total = tl.sum(tl.exp(logits - top))
    ids, shares = tl.zeros((BLOCK_CHOSEN,), tl.int32), tl.zeros((BLOCK_CHOSEN,), tl.float32)
    for turn in tl.static_range(CHOSEN):
        best = tl.max(logits)
        winner = tl.min(tl.where(logits == best, expert, COUNT))
        ids, shares = (
            tl.where(place == turn, winner, ids),
            tl.where(place == turn, tl.exp(best - top), shares),
        )
        logits = tl.where(expert == winner, -float("inf"), logits)
    if RENORMALISE:
        total = tl.sum(shares)
    pair, real = token * CHOSEN + place, place < CHOSEN
    tl.store(shares_ptr + pair, shares * scale / total, real)
    if lengths_ptr is None:
        tl.store(lists_ptr + place, ids, real)
    else:
        rank = tl.atomic_add(lengths_ptr + ids, 1, real, sem="relaxed")
        tl.store(lists_ptr + ids * tl.num_programs(0) + rank, pair, real)


@triton.jit(do_not_specialize=["tokens"])
def _grouped(
    x_ptr: tl.tensor,
    weight_ptr: tl.tensor,
    lists_ptr: tl.tensor,
    lengths_ptr: tl.tensor,
    out_ptr: tl.tensor,
    tokens: tl.tensor,
    COUNT: tl.constexpr,
    CHOSEN: tl.constexpr,
    OUTPUTS: tl.constexpr,
    INPUTS: tl.constexpr,
    UP: tl.constexpr,
    BLOCK_PAIRS: tl.constexpr,
    BLOCK_OUT: tl.constexpr,
    BLOCK_IN: tl.constexpr,
    BLOCK_COUNT: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    """The up product reads a row a token, and gates its result. The down product reads a row a pair."""
    let_next_start(OVERLAP)
    wait_for_inputs(OVERLAP)
    across = (OUTPUTS + BLOCK_OUT - 1) // BLOCK_OUT
    tile, first = tl.program_id(0) // across, tl.program_id(0) % across * BLOCK_OUT
    everyone = tl.arange(0, BLOCK_COUNT)
    tiles = tl.cdiv(tl.load(lengths_ptr + everyone, everyone < COUNT, other=0), BLOCK_PAIRS)
    before = tl.cumsum(tiles, 0) <= tile
    expert = tl.sum(before.to(tl.int32))
    if expert < COUNT:
        length = tl.load(lengths_ptr + expert)
        rank = (tile - tl.sum(tl.where(before, tiles, 0))) * BLOCK_PAIRS + tl.arange(0, BLOCK_PAIRS)
        pair = tl.load(lists_ptr + expert * tokens + tl.minimum(rank, length - 1)).to(tl.int64)
        x_rows = x_ptr + (pair // CHOSEN if UP else pair)[:, None] * INPUTS
        output = tl.minimum(first + tl.arange(0, BLOCK_OUT), OUTPUTS - 1)
        weight_rows = weight_ptr + expert.to(tl.int64) * OUTPUTS * INPUTS + output[:, None] * INPUTS
        acc = tl.zeros((BLOCK_PAIRS, BLOCK_OUT), tl.float32)
        for block in range(0, INPUTS, BLOCK_IN):
            column = block + tl.arange(0, BLOCK_IN)[None, :]
            if INPUTS % BLOCK_IN == 0:
                x, weight = tl.load(x_rows + column), tl.load(weight_rows + column)
            else:
                x = tl.load(x_rows + column, column < INPUTS, other=0.0)
                weight = tl.load(weight_rows + column, column < INPUTS, other=0.0)
            acc = tl.dot(x, tl.trans(weight), acc, input_precision="ieee")
        width = OUTPUTS
        if UP:
            acc, first, width = (
                gate_pairs(tl.reshape(acc, (BLOCK_PAIRS, BLOCK_OUT // 2, 2)), "silu"),
                first // 2,
                OUTPUTS // 2,
            )
        stored = first + tl.arange(0, acc.shape[1])[None, :]
        tl.store(out_ptr + pair[:, None] * width + stored, acc, (rank < length)[:, None] & (stored < width))


@triton.jit
def _combine(
    results_ptr: tl.tensor,
    shares_ptr: tl.tensor,
    residual_ptr: tl.tensor,
    HIDDEN: tl.constexpr,
    CHOSEN: tl.constexpr,
    BLOCK: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    let_next_start(OVERLAP)
    token, column = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    wait_for_inputs(OVERLAP)
    total = tl.load(residual_ptr + token * HIDDEN + column, column < HIDDEN).to(tl.float32)
    for place in tl.static_range(CHOSEN):
        pair = token * CHOSEN + place
        total += tl.load(results_ptr + pair * HIDDEN + column, column < HIDDEN) * tl.load(shares_ptr + pair)
    tl.store(residual_ptr + token * HIDDEN + column, total, column < HIDDEN)


@triton.jit
def _up_vector(
    x_ptr: tl.tensor,
    weight_ptr: tl.tensor,
    ids_ptr: tl.tensor,
    out_ptr: tl.tensor,
    HIDDEN: tl.constexpr,
    INNER: tl.constexpr,
    BLOCK_OUT: tl.constexpr,
    BLOCK_IN: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    # Waiting first lets the down product read the routing, and so its weights, before it waits itself.
    wait_for_inputs(OVERLAP)
    let_next_start(OVERLAP)
    first, place, column = tl.program_id(0) * BLOCK_OUT, tl.program_id(1), tl.arange(0, BLOCK_IN)[None, :]
    row = tl.load(ids_ptr + place).to(tl.int64) * 2 * INNER + tl.minimum(
        first + tl.arange(0, BLOCK_OUT), 2 * INNER - 1
    )
    weight = tl.load(
        weight_ptr + row[:, None] * HIDDEN + column, column < HIDDEN, other=0.0, eviction_policy="evict_first"
    )
    y = tl.sum(weight.to(tl.float32) * tl.load(x_ptr + column, column < HIDDEN, other=0.0).to(tl.float32), 1)
    stored = first // 2 + tl.arange(0, BLOCK_OUT // 2)
    tl.store(
        out_ptr + place * INNER + stored,
        gate_pairs(tl.reshape(y, (BLOCK_OUT // 2, 2)), "silu"),
        stored < INNER,
    )


@triton.jit
def _down_vector(
    x_ptr: tl.tensor,
    weight_ptr: tl.tensor,
    ids_ptr: tl.tensor,
    shares_ptr: tl.tensor,
    residual_ptr: tl.tensor,
    HIDDEN: tl.constexpr,
    INNER: tl.constexpr,
    CHOSEN: tl.constexpr,
    BLOCK_OUT: tl.constexpr,
    BLOCK_CHOSEN: tl.constexpr,
    BLOCK_IN: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    let_next_start(OVERLAP)
    output = tl.program_id(0) * BLOCK_OUT + tl.arange(0, BLOCK_OUT)
    flat = tl.arange(0, BLOCK_CHOSEN * BLOCK_IN)[None, :]
    place, column = tl.minimum(flat // BLOCK_IN, CHOSEN - 1), flat % BLOCK_IN
    inside = (flat < CHOSEN * BLOCK_IN) & (column < INNER)
    row = tl.load(ids_ptr + place).to(tl.int64) * HIDDEN + tl.minimum(output, HIDDEN - 1)[:, None]
    weight = tl.load(weight_ptr + row * INNER + column, inside, other=0.0, eviction_policy="evict_first")
    shares = tl.load(shares_ptr + place)

    wait_for_inputs(OVERLAP)
    x = tl.load(x_ptr + place * INNER + column, inside, other=0.0).to(tl.float32) * shares
    before = tl.load(residual_ptr + output, output < HIDDEN).to(tl.float32)
    tl.store(residual_ptr + output, before + tl.sum(weight.to(tl.float32) * x, 1), output < HIDDEN)
