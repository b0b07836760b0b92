"""For latent attention: the rotary embedding, the latent's norm and its write into a page, in one pass."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from tandem_kernels.launch import cdiv, let_next_start, overlap, power_of_two, wait_for_inputs
from tandem_kernels.norm import Norm, rms_norm_reference
from tandem_kernels.rope import Rotary

HEADS_A_PROGRAM = 32


def store_latent_reference(
    q: Tensor, latent: Tensor, cache: Tensor, rotary: Rotary, positions: Tensor, slots: Tensor, norm: Norm
) -> None:
    """Turn the end of each query in place, and store the latent: its start normalised, and its end turned.

    q: [tokens, heads, plain + turned]; latent: [tokens, rank + turned]; both contiguous
    cache: [pages, 1, 1, page_size, rank + turned], one layer of the pool
    positions, slots: [tokens]. A slot is page * page_size + offset, or -1 for padding.
    """
    page_size, rank = cache.shape[3], len(norm.weight)
    cos, sin = rotary.angles[positions, None].chunk(2, dim=-1)
    half = cos.shape[-1]
    lows, highs = (
        (slice(0, None, 2), slice(1, None, 2)) if rotary.neighbours else (slice(half), slice(half, None))
    )

    def turned(x: Tensor) -> Tensor:
        y = torch.empty_like(x)
        low, high = x[..., lows].float(), x[..., highs].float()
        y[..., lows], y[..., highs] = low * cos - high * sin, high * cos + low * sin
        return y

    q[..., -2 * half :] = turned(q[..., -2 * half :])
    stored = torch.cat([rms_norm_reference(latent[:, :rank], norm), turned(latent[:, None, rank:])[:, 0]], 1)
    real = slots >= 0
    cache[slots[real] // page_size, 0, 0, slots[real] % page_size] = stored[real]


def store_latent(
    q: Tensor, latent: Tensor, cache: Tensor, rotary: Rotary, positions: Tensor, slots: Tensor, norm: Norm
) -> None:
    """See `store_latent_reference`."""
    (tokens, heads, width), rank, half = q.shape, len(norm.weight), rotary.angles.shape[1] // 2
    _store_latent[(tokens, 1 + cdiv(heads, HEADS_A_PROGRAM))](
        q, latent, cache, rotary.angles, positions, slots, norm.weight, norm.eps, cache.stride(0),
        norm.offset, heads, width, rank, half, rotary.neighbours, cache.shape[3],
        HEADS_A_PROGRAM, power_of_two(rank), power_of_two(half), **overlap(q.device),
    )  # fmt: skip


@triton.jit
def _store_latent(
    q_ptr: tl.tensor,
    latent_ptr: tl.tensor,
    cache_ptr: tl.tensor,
    angles_ptr: tl.tensor,
    positions_ptr: tl.tensor,
    slots_ptr: tl.tensor,
    weight_ptr: tl.tensor,
    eps: tl.tensor,
    page_stride: tl.tensor,
    NORM_OFFSET: tl.constexpr,
    HEADS: tl.constexpr,
    WIDTH: tl.constexpr,
    RANK: tl.constexpr,
    HALF: tl.constexpr,
    NEIGHBOURS: tl.constexpr,
    PAGE: tl.constexpr,
    BLOCK_HEADS: tl.constexpr,
    BLOCK_RANK: tl.constexpr,
    BLOCK_HALF: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    """A token's first program takes its latent, and the others its queries."""
    let_next_start(OVERLAP)
    token, pair = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK_HALF)[None, :]
    angles = angles_ptr + tl.load(positions_ptr + token).to(tl.int64) * 2 * HALF + pair
    cos, sin = tl.load(angles, pair < HALF), tl.load(angles + HALF, pair < HALF)
    slot = tl.load(slots_ptr + token).to(tl.int64)
    wait_for_inputs(OVERLAP)
    if tl.program_id(1) > 0:
        head = (tl.program_id(1) - 1) * BLOCK_HEADS + tl.arange(0, BLOCK_HEADS)[:, None]
        ends = q_ptr + (token * HEADS + head + 1) * WIDTH - 2 * HALF
        _turn(ends, ends, cos, sin, pair, (head < HEADS) & (pair < HALF), HALF, NEIGHBOURS)
    elif slot >= 0:
        source = latent_ptr + token * (RANK + 2 * HALF)
        target = cache_ptr + slot // PAGE * page_stride + slot % PAGE * (RANK + 2 * HALF)
        column = tl.arange(0, BLOCK_RANK)
        x = tl.load(source + column, column < RANK, other=0.0).to(tl.float32)
        weight = tl.load(weight_ptr + column, column < RANK).to(tl.float32) + NORM_OFFSET
        tl.store(target + column, x * tl.rsqrt(tl.sum(x * x) / RANK + eps) * weight, column < RANK)
        _turn(source + RANK, target + RANK, cos, sin, pair, pair < HALF, HALF, NEIGHBOURS)


@triton.jit
def _turn(
    source: tl.tensor,
    target: tl.tensor,
    cos: tl.tensor,
    sin: tl.tensor,
    pair: tl.tensor,
    inside: tl.tensor,
    HALF: tl.constexpr,
    NEIGHBOURS: tl.constexpr,
) -> None:
    if NEIGHBOURS:
        first, second = 2 * pair, 2 * pair + 1
    else:
        first, second = pair, pair + HALF
    low, high = (
        tl.load(source + first, inside).to(tl.float32),
        tl.load(source + second, inside).to(tl.float32),
    )
    tl.store(target + first, low * cos - high * sin, inside)
    tl.store(target + second, high * cos + low * sin, inside)
