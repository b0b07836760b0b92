"""Gumbel noise as a pure function of (key, position, token id), the same on every device.

A stream that moves to another worker, or is preempted, therefore draws the same numbers.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

MASK = 0xFFFFFFFF


def gumbel_reference(key: tuple[int, int], position: int, tokens: Tensor) -> Tensor:
    """key: two 32-bit words. tokens: int64 ids."""

    def mix(x: Tensor) -> Tensor:
        x = (x ^ x >> 16) * 0x21F0AAAD & MASK
        x = (x ^ x >> 15) * 0x735A2D97 & MASK
        return x ^ x >> 15

    first = mix(mix(tokens.new_tensor(position)) ^ key[0] & MASK)
    second = mix(first + key[1] & MASK)
    uniform = (mix(mix(tokens + first & MASK) ^ second).float() + 0.5) * 2.0**-32
    return -torch.log(-torch.log1p(-uniform.clamp(max=1 - 2.0**-24)))


@triton.jit
def _mix(x: tl.tensor) -> tl.tensor:
    """A bijection of uint32 in which each input bit flips about half of the output bits."""
    x = (x ^ (x >> 16)) * 0x21F0AAAD
    x = (x ^ (x >> 15)) * 0x735A2D97
    return x ^ (x >> 15)


@triton.jit
def gumbel(key0: tl.tensor, key1: tl.tensor, position: tl.tensor, tokens: tl.tensor) -> tl.tensor:
    first = _mix(_mix(position.to(tl.uint32)) ^ key0.to(tl.uint32))
    second = _mix(first + key1.to(tl.uint32))
    bits = _mix(_mix(tokens.to(tl.uint32) + first) ^ second)
    uniform = tl.minimum((bits.to(tl.float32) + 0.5) * 2.0**-32, 1 - 2.0**-24)
    # The winners are the smallest draws, and there 1 - uniform would round away all that tells them apart.
    series = uniform * (1 + uniform * (1 / 2 + uniform * (1 / 3 + uniform / 4)))
    return -tl.log(tl.where(uniform < 1 / 32, series, -tl.log(1 - uniform)))
