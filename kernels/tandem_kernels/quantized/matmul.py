"""Products with a `Packed` matrix, with the same fusions and kinds of method as unquantised ones.

- `vector`, for one token, takes the norm in and leaves the input as it is.
- `skinny` dequantises in registers, or multiplies in 8 bits if the coding rounds its inputs.
- `tiled`, for many tokens on Hopper, multiplies in 8 bits.
- `library` is in `library.py`.
"""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from tandem_kernels.activation import Activation
from tandem_kernels.launch import cdiv, let_next_start, overlap, prefetch, processors, wait_for_inputs
from tandem_kernels.matmul import Method, Product, _finish, matmul_reference
from tandem_kernels.norm import Norm, rms_norm_reference
from tandem_kernels.quantized import library
from tandem_kernels.quantized.inputs import in_bytes, ordered
from tandem_kernels.quantized.packed import SPAN, Packed, dequantize, rounded
from tandem_kernels.quantized.tiles import factors, layout_of, scales_at, times_bytes, times_tile
from tandem_kernels.quantized.vector import times_vector


class PackedProduct(NamedTuple):
    weight: Packed
    bias: Tensor | None = None
    norm: Norm | None = None
    gated: Activation | None = None


def packed_matmul_reference(
    x: Tensor, product: PackedProduct, method: Method, out: Tensor | None = None, add: bool = False
) -> Tensor:
    """As `matmul_reference`."""
    weight, bias, norm, gated = product
    if norm:
        x = rms_norm_reference(x, norm)
    if weight.coding.rounds and method.kind != "vector":
        x = rounded(x, weight.coding).to(x.dtype)
    return matmul_reference(x, Product(dequantize(weight).to(x.dtype), bias, None, gated), method, out, add)


def packed_matmul(
    x: Tensor, product: PackedProduct, method: Method, out: Tensor | None = None, add: bool = False
) -> Tensor:
    """As `matmul`. A skinny method's folds must divide the inputs into whole spans."""
    weight, bias, norm, gated = product
    coding, _, values, scales, offsets, order, _ = weight
    tokens, outputs = x.shape[0], values.shape[0]
    if method.kind == "library":
        return library.multiply(x, weight, bias, norm, gated, out, add)

    if out is None:
        out = x.new_empty(tokens, outputs // 2 if gated else outputs)
    options = {
        "GATED": gated,
        "ADD": add,
        "num_warps": method.warps,
        **layout_of(weight),
        **overlap(x.device),
    }
    columns = cdiv(outputs, method.outputs)
    if method.kind == "vector":
        assert tokens == 1
        norm_weight, eps, offset = norm or (None, 0.0, 0.0)
        _vector[(columns,)](
            x, norm_weight, values, scales, offsets, order, bias, out, eps, outputs, offset, method.outputs,
            method.depth, **options,
        )  # fmt: skip
        return out

    if coding.rounds:
        x, x_scales = in_bytes(x, norm, coding)
        values = values.view(x.dtype)
    else:
        x, x_scales = ordered(x, norm, order), None
    if method.kind == "skinny":
        _skinny[(cdiv(tokens, method.tokens), columns)](
            x, x_scales, values, scales, offsets, bias, out, tokens, outputs, method.tokens, method.outputs,
            method.folds, method.stages, **options,
        )  # fmt: skip
    else:
        # Block scales interrupt the matrix instructions, so processors take turns between programs.
        programs = cdiv(tokens, method.tokens) * columns
        _tiled[(programs if coding.group else min(programs, processors(x.device)),)](
            TensorDescriptor.from_tensor(x, [method.tokens, SPAN]), x_scales,
            TensorDescriptor.from_tensor(values, [method.outputs, SPAN]), scales,
            bias, out, tokens, outputs, method.tokens, method.outputs, method.stages,
            num_stages=method.stages, **options,
        )  # fmt: skip
    return out


@triton.jit
def _vector(
    x_ptr: tl.tensor,
    norm_ptr: tl.tensor,
    values_ptr: tl.tensor,
    scales_ptr: tl.tensor,
    offsets_ptr: tl.tensor,
    order_ptr: tl.tensor,
    bias_ptr: tl.tensor,
    out_ptr: tl.tensor,
    eps: tl.tensor,
    outputs: tl.tensor,
    NORM_OFFSET: tl.constexpr,
    BLOCK_OUT: tl.constexpr,
    BLOCK_IN: tl.constexpr,
    CODE: tl.constexpr,
    BITS: tl.constexpr,
    GROUP: tl.constexpr,
    HEIGHT: tl.constexpr,
    INPUTS: tl.constexpr,
    GATED: tl.constexpr,
    ADD: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    let_next_start(OVERLAP)
    first = tl.program_id(0) * BLOCK_OUT
    output = tl.minimum(first + tl.arange(0, BLOCK_OUT), outputs - 1)
    y = times_vector(
        x_ptr, norm_ptr, values_ptr, scales_ptr, offsets_ptr, order_ptr, output,
        scales_at(output, outputs, GROUP, HEIGHT, INPUTS), eps, NORM_OFFSET, CODE, BITS, GROUP, INPUTS,
        BLOCK_IN, OVERLAP,
    )  # fmt: skip
    _finish(y[None, :], bias_ptr, out_ptr, 0, first, 1, outputs, GATED, ADD)


@triton.jit(do_not_specialize=["tokens"])
def _skinny(
    x_ptr: tl.tensor,
    x_scales_ptr: tl.tensor,
    values_ptr: tl.tensor,
    scales_ptr: tl.tensor,
    offsets_ptr: tl.tensor,
    bias_ptr: tl.tensor,
    out_ptr: tl.tensor,
    tokens: tl.tensor,
    outputs: tl.tensor,
    BLOCK_TOKENS: tl.constexpr,
    BLOCK_OUT: tl.constexpr,
    FOLDS: tl.constexpr,
    STAGES: tl.constexpr,
    CODE: tl.constexpr,
    BITS: tl.constexpr,
    GROUP: tl.constexpr,
    HEIGHT: tl.constexpr,
    INPUTS: tl.constexpr,
    GATED: tl.constexpr,
    ADD: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    """It folds rows as the unquantised one does, so that there are programs for every processor."""
    let_next_start(OVERLAP)
    PADDED: tl.constexpr = (INPUTS + 127) // 128 * 128 // FOLDS
    WIDTH: tl.constexpr = INPUTS // FOLDS if x_scales_ptr is None else PADDED
    GROUPS: tl.constexpr = PADDED // GROUP if GROUP > 0 else 0
    first_token, first = tl.program_id(0) * BLOCK_TOKENS, tl.program_id(1) * BLOCK_OUT
    down, across = tl.arange(0, BLOCK_OUT * FOLDS), tl.arange(0, BLOCK_TOKENS * FOLDS)
    token = tl.minimum(first_token + across // FOLDS, tokens - 1)
    output = tl.minimum(first + down // FOLDS, outputs - 1)
    x_rows = x_ptr + (token * FOLDS + across % FOLDS).to(tl.int64) * WIDTH
    rows = values_ptr + (output * FOLDS + down % FOLDS).to(tl.int64) * (PADDED * BITS // 8)
    scale_at = scales_at(output, outputs, GROUP, HEIGHT, INPUTS) + down % FOLDS * GROUPS
    if OVERLAP:
        prefetch(rows[:, None] + tl.minimum(tl.arange(0, 16) * 128, PADDED * BITS // 8 - 1)[None, :])
        prefetch(scales_ptr + scale_at)
        if offsets_ptr is not None:
            prefetch(offsets_ptr + scale_at)

    wait_for_inputs(OVERLAP)
    if x_scales_ptr is None:
        acc = times_tile(
            x_rows, rows, scales_ptr, offsets_ptr, None, 0, scale_at, CODE, BITS, GROUP, WIDTH, STAGES
        )
    else:
        step = (tokens + 3) // 4 * 4
        x_scales = x_scales_ptr + across % FOLDS * GROUPS * step + token
        acc = times_bytes(rows, scales_ptr + scale_at, 1, x_rows, x_scales, step, GROUP, WIDTH, STAGES)
    if FOLDS > 1:
        alike = tl.where(down[:, None] % FOLDS == across[None, :] % FOLDS, acc, 0.0)
        acc = tl.sum(tl.sum(tl.reshape(alike, (BLOCK_OUT, FOLDS, BLOCK_TOKENS, FOLDS)), 3), 1)
    _finish(tl.trans(acc), bias_ptr, out_ptr, first_token, first, tokens, outputs, GATED, ADD)


@triton.jit(do_not_specialize=["tokens"])
def _tiled(
    x: tl.tensor_descriptor,
    x_scales_ptr: tl.tensor,
    values: tl.tensor_descriptor,
    scales_ptr: tl.tensor,
    bias_ptr: tl.tensor,
    out_ptr: tl.tensor,
    tokens: tl.tensor,
    outputs: tl.tensor,
    BLOCK_TOKENS: tl.constexpr,
    BLOCK_OUT: tl.constexpr,
    STAGES: tl.constexpr,
    CODE: tl.constexpr,
    BITS: tl.constexpr,
    GROUP: tl.constexpr,
    HEIGHT: tl.constexpr,
    INPUTS: tl.constexpr,
    GATED: tl.constexpr,
    ADD: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    let_next_start(OVERLAP)
    wait_for_inputs(OVERLAP)
    SUM: tl.constexpr = tl.int32 if CODE == "int8" else tl.float32
    DISTINCT: tl.constexpr = HEIGHT // 128 if HEIGHT >= BLOCK_OUT else BLOCK_OUT  # scales among its outputs
    down, across, step = tl.cdiv(tokens, BLOCK_TOKENS), tl.cdiv(outputs, BLOCK_OUT), (tokens + 3) // 4 * 4
    for tile in tl.range(tl.program_id(0), down * across, tl.num_programs(0), flatten=GROUP == 0):
        # Tiles go in bands of 16 token tiles, so that programs that run together share both operands in L2.
        band, within = tile // (16 * across) * 16, tile % (16 * across)
        height = tl.minimum(down - band, 16)
        first_token, first = (band + within % height) * BLOCK_TOKENS, within // height * BLOCK_OUT
        x_scales = x_scales_ptr + tl.minimum(first_token + tl.arange(0, BLOCK_TOKENS), tokens - 1)
        output = tl.minimum(first + tl.arange(0, DISTINCT), outputs - 1)
        scales = scales_ptr + scales_at(output, outputs, GROUP, HEIGHT, INPUTS)
        if GROUP:
            y = tl.zeros((BLOCK_TOKENS, BLOCK_OUT), tl.float32)
            for index in tl.range((INPUTS + 127) // 128, num_stages=STAGES):
                left, right = x.load([first_token, index * 128]), values.load([first, index * 128])
                both = factors(x_scales + index * step, scales + index, BLOCK_OUT)
                y += tl.dot(left, right.T, out_dtype=SUM) * both
        else:
            acc = tl.zeros((BLOCK_TOKENS, BLOCK_OUT), SUM)
            for index in range((INPUTS + 127) // 128):
                left, right = x.load([first_token, index * 128]), values.load([first, index * 128])
                acc = tl.dot(left, right.T, acc, out_dtype=SUM)
            y = acc.to(tl.float32) * factors(x_scales, scales, BLOCK_OUT)
        _finish(y, bias_ptr, out_ptr, first_token, first, tokens, outputs, GATED, ADD)
