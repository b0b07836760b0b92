"""A quantised product's input in one pass: normed, put in the weights' order, or rounded to 8 bits."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from tandem_kernels.launch import cdiv, let_next_start, overlap, power_of_two, wait_for_inputs
from tandem_kernels.norm import Norm, rms_norm
from tandem_kernels.quantized.packed import BYTE_TYPES, LARGEST, Coding


def ordered(x: Tensor, norm: Norm | None, order: Tensor | None) -> Tensor:
    """x: [tokens, inputs], contiguous -> the same shape."""
    if order is None:
        return rms_norm(x, norm) if norm else x
    out = torch.empty_like(x)
    _launch(x, norm, order, out, None, 0.0, 0)
    return out


def in_bytes(x: Tensor, norm: Norm | None, coding: Coding) -> tuple[Tensor, Tensor]:
    """Codes [tokens, inputs in whole spans] and scales [groups, tokens in fours], as DeepGEMM wants them."""
    tokens, inputs = x.shape
    codes = x.new_empty(tokens, coding.row_bytes(inputs), dtype=BYTE_TYPES[coding.code])
    scales = x.new_empty(coding.groups(inputs), cdiv(tokens, 4) * 4, dtype=torch.float32)
    _launch(x, norm, None, codes, scales, LARGEST[coding.code], coding.group)
    return codes, scales


def _launch(
    x: Tensor,
    norm: Norm | None,
    order: Tensor | None,
    out: Tensor,
    scales: Tensor | None,
    largest: float,
    group: int,
) -> None:
    weight, eps, offset = norm or (None, 0.0, 0.0)
    whole_rows = norm or (scales is not None and not group)
    block = power_of_two(out.shape[1] if whole_rows else min(2048, out.shape[1]))
    _prepare[(x.shape[0], cdiv(out.shape[1], block))](
        x, weight, order, out, scales, eps, offset, largest, x.shape[1], out.shape[1], group or block, block,
        num_warps=max(1, min(16, block // 512)), **overlap(x.device),
    )  # fmt: skip


@triton.jit
def _prepare(
    x_ptr: tl.tensor,
    norm_ptr: tl.tensor,
    order_ptr: tl.tensor,
    out_ptr: tl.tensor,
    scales_ptr: tl.tensor,
    eps: tl.tensor,
    NORM_OFFSET: tl.constexpr,
    LARGEST: tl.constexpr,
    INPUTS: tl.constexpr,
    PADDED: tl.constexpr,
    GROUP: tl.constexpr,
    BLOCK: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    let_next_start(OVERLAP)
    token = tl.program_id(0).to(tl.int64)
    group = tl.program_id(1) * (BLOCK // GROUP) + tl.arange(0, BLOCK // GROUP)
    column = group[:, None] * GROUP + tl.arange(0, GROUP)[None, :]
    inside = column < INPUTS
    source = column if order_ptr is None else tl.load(order_ptr + column, inside, other=0)
    if norm_ptr is not None:
        norm = tl.load(norm_ptr + source, inside, other=0.0).to(tl.float32) + NORM_OFFSET

    wait_for_inputs(OVERLAP)
    x = tl.load(x_ptr + token * INPUTS + source, inside, other=0.0).to(tl.float32)
    if norm_ptr is not None:
        x = x * tl.rsqrt(tl.sum(x * x) / INPUTS + eps) * norm
    if scales_ptr is not None:
        scale = tl.maximum(tl.max(tl.abs(x), 1), 1e-12) / LARGEST
        tl.store(
            scales_ptr + group * ((tl.num_programs(0) + 3) // 4 * 4) + token, scale, group * GROUP < PADDED
        )
        x *= (1 / scale)[:, None]
        if out_ptr.dtype.element_ty == tl.int8:
            x = tl.floor(x + 0.5)
    tl.store(out_ptr + token * PADDED + column, x.to(out_ptr.dtype.element_ty), column < PADDED)
