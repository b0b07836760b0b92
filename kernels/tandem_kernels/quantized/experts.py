"""The experts' products with `Packed` matrices. They find their work as the unquantised ones do."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from tandem_kernels.experts import (
    Gate,
    Tile,
    activate,
    activate_reference,
    combine,
    count_tiles,
    find_tile,
    grid,
)
from tandem_kernels.launch import cdiv, let_next_start, overlap, power_of_two, shared_bytes, wait_for_inputs
from tandem_kernels.quantized.choice import vector_method
from tandem_kernels.quantized.inputs import in_bytes
from tandem_kernels.quantized.packed import SPAN, Packed, dequantize, rounded
from tandem_kernels.quantized.tiles import layout_of, scales_at, times_bytes, times_tile
from tandem_kernels.quantized.vector import times_vector
from tandem_kernels.routing import Pairs, Routes


class PackedGrouped(NamedTuple):
    weight: Packed  # of every expert
    bias: Tensor | None = None  # [experts, outputs]
    gated: Gate | None = None


# By the most pairs that an expert gets on average.
TILES = [
    (6, Tile(16, 64, SPAN, 4, 4)),
    (18, Tile(32, 64, SPAN, 4, 4)),
    (160, Tile(64, 128, SPAN, 4, 3)),
    (1 << 30, Tile(128, 128, SPAN, 8, 3)),
]
SMALL_TILE = Tile(16, 64, SPAN, 4, 2)  # for fp32, and GPUs with little shared memory


def _rounds(x: Tensor, weight: Packed, pairs: Pairs) -> bool:
    """Rounding is a launch over all rows. It pays unless experts are nearly idle, or rows mostly unused."""
    return weight.coding.rounds and pairs.usual > 2 * len(pairs.lengths) and len(x) <= 4 * pairs.usual


def _product_reference(x: Tensor, product: PackedGrouped, expert: int) -> Tensor:
    weight, bias, gated = product
    exact = dequantize(weight.expert(expert)).to(x.dtype)
    y = torch.nn.functional.linear(x, exact, None if bias is None else bias[expert])
    return activate_reference(y, gated) if gated else y


def packed_grouped_reference(
    x: Tensor, product: PackedGrouped, pairs: Pairs, dtype: torch.dtype, x_scales: Tensor | None = None
) -> Tensor:
    """As `grouped_reference`, in `dtype`. With x_scales: [rows, inputs / 128], x is in FP8 already."""
    if x_scales is not None:
        x = (x.float() * x_scales.repeat_interleave(SPAN, 1)).to(dtype)
    elif _rounds(x, product.weight, pairs):
        x = rounded(x, product.weight.coding).to(dtype)
    out = x.new_empty(pairs.rows, product.weight.shape[1] // (2 if product.gated else 1))
    sources = pairs.sources if product.gated else pairs.targets
    for expert, length in enumerate(pairs.lengths.tolist()):
        if length:
            out[pairs.targets[expert, :length]] = _product_reference(
                x[sources[expert, :length]], product, expert
            )
    return out


def packed_grouped(
    x: Tensor, product: PackedGrouped, pairs: Pairs, dtype: torch.dtype, x_scales: Tensor | None = None
) -> Tensor:
    """See `packed_grouped_reference`. All tensors are contiguous."""
    weight, bias, gated = product
    count, outputs, _ = weight.shape
    if x_scales is None and _rounds(x, weight, pairs):
        x, x_scales = in_bytes(x, None, weight.coding)
        x_scales = x_scales.t()
    tile = next(tile for most, tile in TILES if pairs.usual <= most * count)
    if (
        dtype.itemsize > 2
        or (tile.pairs * 2 + tile.outputs) * SPAN * tile.stages > shared_bytes(x.device) * 0.75
    ):
        tile = SMALL_TILE._replace(pairs=min(64, tile.pairs))
    out = x.new_empty(pairs.rows, outputs // 2 if gated else outputs, dtype=dtype)
    values, steps = (
        (weight.values, (0, 0)) if x_scales is None else (weight.values.view(x.dtype), x_scales.stride())
    )
    _grouped[grid(pairs, tile.pairs, cdiv(outputs, tile.outputs))](
        x, x_scales, values, weight.scales, weight.offsets, weight.order, bias,
        pairs.sources if gated else pairs.targets, pairs.targets, pairs.lengths, out, pairs.targets.shape[1],
        *steps, count, outputs, weight.scales.stride(0), gated, tile.pairs, tile.outputs, power_of_two(count),
        tile.stages, num_warps=tile.warps, **layout_of(weight), **overlap(x.device),
    )  # fmt: skip
    return out


def packed_add_token_reference(
    residual: Tensor, x: Tensor, routes: Routes, up: PackedGrouped, down: PackedGrouped
) -> None:
    """As `add_token_reference`."""
    total = residual.float()
    for expert, share in zip(routes.ids[0].tolist(), routes.shares[0].tolist(), strict=True):
        if expert >= 0:
            total = (
                total + share * _product_reference(_product_reference(x, up, expert), down, expert).float()
            )
    residual.copy_(total)


def packed_add_token(
    residual: Tensor, x: Tensor, routes: Routes, up: PackedGrouped, down: PackedGrouped
) -> None:
    """See `packed_add_token_reference`. All tensors are contiguous."""
    width, spots = routes.ids.shape[1], torch.empty_like(routes.ids)
    for weight, bias, gated in (up, down):
        outputs, method = weight.shape[1], vector_method(weight, 8, 4)
        out = x.new_empty(width, outputs // 2 if gated else outputs)
        _vector[(cdiv(outputs, method.outputs), width)](
            x, weight.values, weight.scales, weight.offsets, weight.order, bias, routes.ids, spots, out,
            outputs, weight.scales.stride(0), gated, method.outputs, method.depth, num_warps=method.warps,
            **layout_of(weight), **overlap(x.device),
        )  # fmt: skip
        x = out
    combine(residual, x, spots, routes.shares, True)


@triton.jit(do_not_specialize=["capacity", "row_step", "group_step"])
def _grouped(
    x_ptr: tl.tensor,
    x_scales_ptr: tl.tensor,
    values_ptr: tl.tensor,
    scales_ptr: tl.tensor,
    offsets_ptr: tl.tensor,
    order_ptr: tl.tensor,
    bias_ptr: tl.tensor,
    sources_ptr: tl.tensor,
    targets_ptr: tl.tensor,
    lengths_ptr: tl.tensor,
    out_ptr: tl.tensor,
    capacity: tl.tensor,
    row_step: tl.tensor,
    group_step: tl.tensor,
    COUNT: tl.constexpr,
    OUTPUTS: tl.constexpr,
    SCALES: tl.constexpr,
    GATED: tl.constexpr,
    BLOCK_PAIRS: tl.constexpr,
    BLOCK_OUT: tl.constexpr,
    BLOCK_COUNT: tl.constexpr,
    STAGES: tl.constexpr,
    CODE: tl.constexpr,
    BITS: tl.constexpr,
    GROUP: tl.constexpr,
    HEIGHT: tl.constexpr,
    INPUTS: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    """SCALES is how many an expert has."""
    let_next_start(OVERLAP)
    wait_for_inputs(OVERLAP)
    PADDED: tl.constexpr = (INPUTS + 127) // 128 * 128
    DISTINCT: tl.constexpr = HEIGHT // 128 if HEIGHT >= BLOCK_OUT else BLOCK_OUT  # scales among its outputs
    across = (OUTPUTS + BLOCK_OUT - 1) // BLOCK_OUT
    tiles = count_tiles(lengths_ptr, COUNT, BLOCK_COUNT, BLOCK_PAIRS)
    for work in range(tl.program_id(0), tl.sum(tiles) * across, tl.num_programs(0)):
        expert, rank = find_tile(tiles, work // across, BLOCK_PAIRS)
        length, first = tl.load(lengths_ptr + expert), work % across * BLOCK_OUT
        listed = expert * capacity + tl.minimum(rank, length - 1)
        source = tl.load(sources_ptr + listed).to(tl.int64)
        output = tl.minimum(first + tl.arange(0, BLOCK_OUT), OUTPUTS - 1)
        rows = values_ptr + (expert.to(tl.int64) * OUTPUTS + output) * (PADDED * BITS // 8)
        scale_at = expert * SCALES + scales_at(output, OUTPUTS, GROUP, HEIGHT, INPUTS)
        if x_scales_ptr is None:
            y = tl.trans(
                times_tile(
                    x_ptr + source * INPUTS, rows, scales_ptr, offsets_ptr, order_ptr, expert * INPUTS,
                    scale_at, CODE, BITS, GROUP, INPUTS, STAGES,
                )
            )  # fmt: skip
        else:
            x_rows, x_scales = x_ptr + source * PADDED, x_scales_ptr + source * row_step
            if BLOCK_PAIRS < 64:  # the matrix instruction wants 64 rows
                y = tl.trans(
                    times_bytes(
                        rows, scales_ptr + scale_at, 1, x_rows, x_scales, group_step, GROUP, PADDED, STAGES
                    )
                )
            else:
                few = tl.minimum(first + tl.arange(0, DISTINCT), OUTPUTS - 1)
                scales = scales_ptr + expert * SCALES + scales_at(few, OUTPUTS, GROUP, HEIGHT, INPUTS)
                y = times_bytes(x_rows, x_scales, group_step, rows, scales, 1, GROUP, PADDED, STAGES)
        if bias_ptr is not None:
            y += tl.load(bias_ptr + expert * OUTPUTS + output).to(tl.float32)[None, :]
        width = OUTPUTS
        if GATED is not None:
            y, first, width = activate(y, GATED), first // 2, OUTPUTS // 2
        target, stored = tl.load(targets_ptr + listed).to(tl.int64), first + tl.arange(0, y.shape[1])[None, :]
        tl.store(out_ptr + target[:, None] * width + stored, y, (rank < length)[:, None] & (stored < width))


@triton.jit
def _vector(
    x_ptr: tl.tensor,
    values_ptr: tl.tensor,
    scales_ptr: tl.tensor,
    offsets_ptr: tl.tensor,
    order_ptr: tl.tensor,
    bias_ptr: tl.tensor,
    ids_ptr: tl.tensor,
    spots_ptr: tl.tensor,
    out_ptr: tl.tensor,
    OUTPUTS: tl.constexpr,
    SCALES: tl.constexpr,
    GATED: tl.constexpr,
    BLOCK_OUT: tl.constexpr,
    BLOCK_IN: tl.constexpr,
    CODE: tl.constexpr,
    BITS: tl.constexpr,
    GROUP: tl.constexpr,
    HEIGHT: tl.constexpr,
    INPUTS: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    """A row of the result for each of one token's experts. The down product notes which rows count."""
    UP: tl.constexpr = GATED is not None
    # With the up product waiting first, the down product can read the routing, and its weights, early.
    wait_for_inputs(OVERLAP and UP)
    let_next_start(OVERLAP)
    first, place = tl.program_id(0) * BLOCK_OUT, tl.program_id(1)
    chosen = tl.load(ids_ptr + place)  # -1 for padding
    expert, output = tl.maximum(chosen, 0), tl.minimum(first + tl.arange(0, BLOCK_OUT), OUTPUTS - 1)
    if order_ptr is not None:
        order_ptr += expert * INPUTS
    y = times_vector(
        x_ptr if UP else x_ptr + place * INPUTS, None, values_ptr, scales_ptr, offsets_ptr, order_ptr,
        expert * OUTPUTS + output, expert * SCALES + scales_at(output, OUTPUTS, GROUP, HEIGHT, INPUTS),
        0.0, 0.0, CODE, BITS, GROUP, INPUTS, BLOCK_IN, OVERLAP and not UP,
    )[None, :]  # fmt: skip
    if bias_ptr is not None:
        y += tl.load(bias_ptr + expert * OUTPUTS + output).to(tl.float32)[None, :]
    width = OUTPUTS
    if UP:
        y, first, width = activate(y, GATED), first // 2, OUTPUTS // 2
    else:
        tl.store(spots_ptr + place, tl.where(chosen < 0, -1, place), first == 0)
    stored = first + tl.arange(0, y.shape[1])[None, :]
    tl.store(out_ptr + place * width + stored, y, stored < width)
