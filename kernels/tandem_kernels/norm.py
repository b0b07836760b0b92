"""RMS norm. The residual sum before it is part of the matrix product that makes the summand."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from tandem_kernels.launch import let_next_start, overlap, power_of_two, wait_for_inputs


class Norm(NamedTuple):
    weight: Tensor  # [width]
    eps: float


def rms_norm_reference(x: Tensor, norm: Norm) -> Tensor:
    """x: [..., width]."""
    exact = x.float()
    scaled = exact * torch.rsqrt(exact.square().mean(-1, keepdim=True) + norm.eps)
    return (scaled * norm.weight).to(x.dtype)


def rms_norm(x: Tensor, norm: Norm) -> Tensor:
    """x: [tokens, width], contiguous."""
    tokens, width = x.shape
    out = torch.empty_like(x)
    block = power_of_two(width)
    warps = max(1, min(16, block // 512))
    _rms_norm[(tokens,)](x, norm.weight, out, norm.eps, width, block, num_warps=warps, **overlap(x.device))
    return out


@triton.jit
def _rms_norm(
    x_ptr: tl.tensor,
    weight_ptr: tl.tensor,
    out_ptr: tl.tensor,
    eps: tl.tensor,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    let_next_start(OVERLAP)
    column = tl.arange(0, BLOCK)
    inside = column < WIDTH
    at = tl.program_id(0).to(tl.int64) * WIDTH + column
    weight = tl.load(weight_ptr + column, inside).to(tl.float32)
    wait_for_inputs(OVERLAP)
    x = tl.load(x_ptr + at, inside, other=0.0).to(tl.float32)
    tl.store(out_ptr + at, x * tl.rsqrt(tl.sum(x * x) / WIDTH + eps) * weight, inside)
