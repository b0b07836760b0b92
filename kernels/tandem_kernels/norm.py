"""RMS norm. A residual sum before it is part of the matrix product that makes the summand."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from tandem_kernels.launch import let_next_start, overlap, power_of_two, wait_for_inputs


class Norm(NamedTuple):
    weight: Tensor  # [width]
    eps: float
    offset: float = 0.0  # added to the weight, in fp32


def rms_norm_reference(x: Tensor, norm: Norm, residual: Tensor | None = None) -> Tensor:
    """x: [..., width]. With `residual`, the result is added to that, in place."""
    exact = x.float()
    scaled = exact * torch.rsqrt(exact.square().mean(-1, keepdim=True) + norm.eps)
    y = scaled * (norm.weight.float() + norm.offset)
    return y.to(x.dtype) if residual is None else residual.add_(y)


def rms_norm(x: Tensor, norm: Norm, residual: Tensor | None = None) -> Tensor:
    """x: [tokens, width], contiguous."""
    tokens, width = x.shape
    out = torch.empty_like(x) if residual is None else residual
    block = power_of_two(width)
    warps = max(1, min(16, block // 512))
    _rms_norm[(tokens,)](
        x,
        norm.weight,
        out,
        norm.eps,
        norm.offset,
        residual is not None,
        width,
        block,
        num_warps=warps,
        **overlap(x.device),
    )
    return out


@triton.jit
def _rms_norm(
    x_ptr: tl.tensor,
    weight_ptr: tl.tensor,
    out_ptr: tl.tensor,
    eps: tl.tensor,
    OFFSET: tl.constexpr,
    ADD: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    let_next_start(OVERLAP)
    column = tl.arange(0, BLOCK)
    inside = column < WIDTH
    at = tl.program_id(0).to(tl.int64) * WIDTH + column
    weight = tl.load(weight_ptr + column, inside).to(tl.float32) + OFFSET
    wait_for_inputs(OVERLAP)
    x = tl.load(x_ptr + at, inside, other=0.0).to(tl.float32)
    y = x * tl.rsqrt(tl.sum(x * x) / WIDTH + eps) * weight
    if ADD:
        y += tl.load(out_ptr + at, inside).to(tl.float32)
    tl.store(out_ptr + at, y, inside)
