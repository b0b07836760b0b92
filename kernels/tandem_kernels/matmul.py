"""Matrix products with what stands around them fused in: a norm before; bias, gate or residual sum after.

There are four kinds, and the number of tokens decides which is fastest:

- `vector`, for one token. A program loads its whole share of the weights while the kernel before it is still
  running, so the memory bus never rests between kernels.
- `skinny`, for a few. The weights take the long side of the matrix instruction.
- `tiled`, for many, on Hopper. It saves the activation's trip through memory.
- `library`: cuBLAS, with our norm and activation as kernels of their own.
"""

from typing import Literal, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from tandem_kernels.activation import Activation, gate, gate_pairs, gate_reference
from tandem_kernels.launch import (
    cdiv,
    let_next_start,
    overlap,
    power_of_two,
    prefetch,
    processors,
    wait_for_inputs,
)
from tandem_kernels.norm import Norm, rms_norm, rms_norm_reference


class Method(NamedTuple):
    kind: Literal["library", "vector", "skinny", "tiled"]
    tokens: int = 0  # a tile's sides
    outputs: int = 0
    depth: int = 0
    warps: int = 4
    stages: int = 1
    folds: int = 1  # of a skinny product


LIBRARY = Method("library")


class Product(NamedTuple):
    weight: Tensor  # [outputs, inputs]; when gated, gate and up rows alternate
    bias: Tensor | None = None
    norm: Norm | None = None  # of the input
    gated: Activation | None = None


def matmul_reference(
    x: Tensor, product: Product, method: Method, out: Tensor | None = None, add: bool = False
) -> Tensor:
    """x: [tokens, inputs] -> [tokens, outputs], half as wide when gated. With `add`, it is added to `out`."""
    if product.norm:
        x = rms_norm_reference(x, product.norm)
    y = torch.nn.functional.linear(x, product.weight, product.bias)
    if product.gated:
        y = gate_reference(y, product.gated)
    if out is None:
        return y
    return out.add_(y) if add else out.copy_(y)


def matmul(
    x: Tensor, product: Product, method: Method, out: Tensor | None = None, add: bool = False
) -> Tensor:
    """See `matmul_reference`. All tensors are contiguous, and a gated product takes no `out`."""
    weight, bias, norm, gated = product
    tokens, (outputs, inputs) = x.shape[0], weight.shape
    if norm and method.kind != "vector":
        x = rms_norm(x, norm)
    if method.kind == "library":
        if out is not None and add:
            return (out if bias is None else out.add_(bias)).addmm_(x, weight.t())
        y = torch.mm(x, weight.t(), out=out) if bias is None else torch.addmm(bias, x, weight.t(), out=out)
        return gate(y, gated) if gated else y

    if out is None:
        out = x.new_empty(tokens, outputs // 2 if gated else outputs)
    options = {"GATED": gated, "ADD": add, "num_warps": method.warps, "num_stages": method.stages}
    options |= overlap(x.device)
    columns = cdiv(outputs, method.outputs)
    if method.kind == "vector":
        assert tokens == 1
        norm_weight, eps, offset = norm or (None, 0.0, 0.0)
        _vector[(columns,)](
            x, weight, bias, norm_weight, out, eps, outputs, offset, inputs, method.outputs,
            power_of_two(inputs), **options,
        )  # fmt: skip
    elif method.kind == "skinny":
        width = inputs // method.folds
        _skinny[(cdiv(tokens, method.tokens), columns)](
            x, weight, bias, out, tokens, outputs, width, *method[1:4], method.folds,
            width % method.depth == 0, **options,
        )  # fmt: skip
    else:
        _tiled[(min(processors(x.device), cdiv(tokens, method.tokens) * columns),)](
            TensorDescriptor.from_tensor(x, [method.tokens, method.depth]),
            TensorDescriptor.from_tensor(weight, [method.outputs, method.depth]),
            bias, out, tokens, outputs, inputs, *method[1:4], **options,
        )  # fmt: skip
    return out


@triton.jit
def _finish(
    y: tl.tensor,
    bias_ptr: tl.tensor,
    out_ptr: tl.tensor,
    first_token: tl.tensor,
    first_output: tl.tensor,
    tokens: tl.tensor,
    outputs: tl.tensor,
    GATED: tl.constexpr,
    ADD: tl.constexpr,
) -> None:
    """Store a tile y: [tokens, outputs] in fp32."""
    if bias_ptr is not None:
        output = first_output + tl.arange(0, y.shape[1])
        y += tl.load(bias_ptr + output, output < outputs, other=0.0).to(tl.float32)[None, :]
    if GATED is not None:
        y = gate_pairs(tl.reshape(y, (y.shape[0], y.shape[1] // 2, 2)), GATED)
        first_output, outputs = first_output // 2, outputs // 2
    token = first_token + tl.arange(0, y.shape[0])[:, None]
    column = first_output + tl.arange(0, y.shape[1])[None, :]
    out_ptrs, inside = out_ptr + token.to(tl.int64) * outputs + column, (token < tokens) & (column < outputs)
    if ADD:
        y += tl.load(out_ptrs, inside, other=0.0).to(tl.float32)
    tl.store(out_ptrs, y, inside)


@triton.jit
def _vector(
    x_ptr: tl.tensor,
    weight_ptr: tl.tensor,
    bias_ptr: tl.tensor,
    norm_ptr: tl.tensor,
    out_ptr: tl.tensor,
    eps: tl.tensor,
    outputs: tl.tensor,
    NORM_OFFSET: tl.constexpr,
    INPUTS: tl.constexpr,
    BLOCK_OUT: tl.constexpr,
    BLOCK_IN: tl.constexpr,
    GATED: tl.constexpr,
    ADD: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    let_next_start(OVERLAP)
    first = tl.program_id(0) * BLOCK_OUT
    output = tl.minimum(first + tl.arange(0, BLOCK_OUT), outputs - 1).to(tl.int64)[:, None]
    column = tl.arange(0, BLOCK_IN)[None, :]
    inside = column < INPUTS
    weight = tl.load(weight_ptr + output * INPUTS + column, inside, other=0.0, eviction_policy="evict_first")
    if norm_ptr is not None:
        norm = tl.load(norm_ptr + column, inside, other=0.0)

    wait_for_inputs(OVERLAP)
    x = tl.load(x_ptr + column, inside, other=0.0).to(tl.float32)
    if norm_ptr is not None:
        y = tl.sum(weight.to(tl.float32) * (x * (norm.to(tl.float32) + NORM_OFFSET)), 1) * tl.rsqrt(
            tl.sum(x * x) / INPUTS + eps
        )
    else:
        y = tl.sum(weight.to(tl.float32) * x, 1)
    _finish(y[None, :], bias_ptr, out_ptr, 0, first, 1, outputs, GATED, ADD)


@triton.jit(do_not_specialize=["tokens"])
def _skinny(
    x_ptr: tl.tensor,
    weight_ptr: tl.tensor,
    bias_ptr: tl.tensor,
    out_ptr: tl.tensor,
    tokens: tl.tensor,
    outputs: tl.tensor,
    width: tl.tensor,
    BLOCK_TOKENS: tl.constexpr,
    BLOCK_OUT: tl.constexpr,
    BLOCK_IN: tl.constexpr,
    FOLDS: tl.constexpr,
    EVEN: tl.constexpr,
    GATED: tl.constexpr,
    ADD: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    """Each row of both operands is read as FOLDS rows of `width`, and only like folds' products are kept.

    The matrix instruction wants 64 rows. Folding gives it them from fewer outputs, so there are programs
    enough for every processor, and it wastes only arithmetic, which is idle anyway.
    """
    let_next_start(OVERLAP)
    first_token, first = tl.program_id(0) * BLOCK_TOKENS, tl.program_id(1) * BLOCK_OUT
    down, across = tl.arange(0, BLOCK_OUT * FOLDS), tl.arange(0, BLOCK_TOKENS * FOLDS)
    x_rows = x_ptr + tl.minimum(first_token * FOLDS + across, tokens * FOLDS - 1)[:, None] * width
    row = tl.minimum(first * FOLDS + down, outputs * FOLDS - 1).to(tl.int64)
    weight_rows = weight_ptr + row[:, None] * width
    if OVERLAP:
        prefetch(weight_rows + tl.minimum(tl.arange(0, 16) * 64, width - 1)[None, :])

    wait_for_inputs(OVERLAP)
    acc = tl.zeros((BLOCK_OUT * FOLDS, BLOCK_TOKENS * FOLDS), tl.float32)
    for block in range(0, width, BLOCK_IN):
        column = block + tl.arange(0, BLOCK_IN)[None, :]
        if EVEN:
            weight, x = tl.load(weight_rows + column), tl.load(x_rows + column)
        else:
            weight = tl.load(weight_rows + column, column < width, other=0.0)
            x = tl.load(x_rows + column, column < width, other=0.0)
        acc = tl.dot(weight, tl.trans(x), acc, input_precision="ieee")
    if FOLDS > 1:
        alike = tl.where(down[:, None] % FOLDS == across[None, :] % FOLDS, acc, 0.0)
        acc = tl.sum(tl.sum(tl.reshape(alike, (BLOCK_OUT, FOLDS, BLOCK_TOKENS, FOLDS)), 3), 1)
    _finish(tl.trans(acc), bias_ptr, out_ptr, first_token, first, tokens, outputs, GATED, ADD)


@triton.jit(do_not_specialize=["tokens"])
def _tiled(
    x: tl.tensor_descriptor,
    weight: tl.tensor_descriptor,
    bias_ptr: tl.tensor,
    out_ptr: tl.tensor,
    tokens: tl.tensor,
    outputs: tl.tensor,
    inputs: tl.tensor,
    BLOCK_TOKENS: tl.constexpr,
    BLOCK_OUT: tl.constexpr,
    BLOCK_IN: tl.constexpr,
    GATED: tl.constexpr,
    ADD: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    let_next_start(OVERLAP)
    wait_for_inputs(OVERLAP)
    down, across = tl.cdiv(tokens, BLOCK_TOKENS), tl.cdiv(outputs, BLOCK_OUT)
    for tile in tl.range(tl.program_id(0), down * across, tl.num_programs(0), flatten=True):
        # Tiles go in bands of 16 token tiles, so that programs that run together share both operands in L2.
        band, within = tile // (16 * across) * 16, tile % (16 * across)
        height = tl.minimum(down - band, 16)
        first_token, first = (band + within % height) * BLOCK_TOKENS, within // height * BLOCK_OUT
        acc = tl.zeros((BLOCK_TOKENS, BLOCK_OUT), tl.float32)
        for block in range(tl.cdiv(inputs, BLOCK_IN)):
            left, right = x.load([first_token, block * BLOCK_IN]), weight.load([first, block * BLOCK_IN])
            acc = tl.dot(left, right.T, acc, input_precision="ieee")
        _finish(acc, bias_ptr, out_ptr, first_token, first, tokens, outputs, GATED, ADD)
