"""QK-norm, rotary embedding and the write of keys and values into their pages, in one pass."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from tandem_kernels.cache import exponent_for, page_tokens, to_codes, write_slots
from tandem_kernels.launch import cdiv, let_next_start, overlap, power_of_two, wait_for_inputs
from tandem_kernels.norm import Norm, rms_norm_reference

HEADS_A_PROGRAM = 16


class Rotary(NamedTuple):
    angles: (
        Tensor  # [positions, turned] in fp32: cosines, then sines. A head's other values stay as they are.
    )
    neighbours: bool = False  # whether a value turns with the next one, and not with the one half-way on


def rope_and_store_reference(
    qkv: Tensor,
    cache: Tensor,
    rotary: Rotary,
    positions: Tensor,
    slots: Tensor,
    norms: tuple[Norm, Norm] | None,
) -> None:
    """Turn the queries in place, and store keys and values.

    qkv: [tokens, query heads + 2 * kv heads, head_dim]
    cache: one layer of the pool, see `tandem_kernels.cache`
    positions, slots: [tokens]. A slot is page * page_size + offset, or -1 for padding.
    norms: of queries and of keys
    """
    kv_heads = cache.shape[2]
    q, k, v = qkv.split([qkv.shape[1] - 2 * kv_heads, kv_heads, kv_heads], dim=1)
    cos, sin = rotary.angles[positions, None].chunk(2, dim=-1)
    half = cos.shape[-1]
    lows, highs = (
        (slice(0, 2 * half, 2), slice(1, 2 * half, 2))
        if rotary.neighbours
        else (slice(half), slice(half, 2 * half))
    )

    def turned(x: Tensor, norm: Norm | None) -> Tensor:
        y = rms_norm_reference(x.float(), norm) if norm else x.float().clone()
        low, high = y[..., lows], y[..., highs]
        y[..., lows], y[..., highs] = low * cos - high * sin, high * cos + low * sin
        return y.to(x.dtype)

    q.copy_(turned(q, norms[0] if norms else None))
    real = slots >= 0
    write_slots(cache, slots[real], torch.stack([turned(k, norms[1] if norms else None), v], dim=1)[real])


def rope_and_store(
    qkv: Tensor,
    cache: Tensor,
    rotary: Rotary,
    positions: Tensor,
    slots: Tensor,
    norms: tuple[Norm, Norm] | None,
) -> None:
    """See `rope_and_store_reference`."""
    tokens, heads, head_dim = qkv.shape
    _, _, kv_heads, rows, _ = cache.shape
    q_weight, eps, offset = norms[0] if norms else (None, 0.0, 0.0)
    _rope_and_store[(tokens, cdiv(heads, HEADS_A_PROGRAM))](
        qkv, cache, rotary.angles, positions, slots, q_weight, norms and norms[1].weight, eps,
        cache.stride(0), offset, heads - 2 * kv_heads, kv_heads, head_dim // 2, rotary.angles.shape[1] // 2,
        rotary.neighbours, page_tokens(cache), rows, HEADS_A_PROGRAM, power_of_two(head_dim // 2),
        **overlap(qkv.device),
    )  # fmt: skip


@triton.jit
def _rope_and_store(
    qkv_ptr: tl.tensor,
    cache_ptr: tl.tensor,
    angles_ptr: tl.tensor,
    positions_ptr: tl.tensor,
    slots_ptr: tl.tensor,
    q_weight_ptr: tl.tensor,
    k_weight_ptr: tl.tensor,
    eps: tl.tensor,
    page_stride: tl.tensor,
    NORM_OFFSET: tl.constexpr,
    Q_HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    HALF: tl.constexpr,
    TURNED: tl.constexpr,
    NEIGHBOURS: tl.constexpr,
    PAGE: tl.constexpr,
    ROWS: tl.constexpr,
    BLOCK_HEADS: tl.constexpr,
    BLOCK_HALF: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    let_next_start(OVERLAP)
    token = tl.program_id(0).to(tl.int64)
    head = tl.program_id(1) * BLOCK_HEADS + tl.arange(0, BLOCK_HEADS)[:, None]
    pair = tl.arange(0, BLOCK_HALF)[None, :]  # a head has HALF pairs, and the first TURNED of them turn
    if NEIGHBOURS:
        first, second = 2 * pair, 2 * pair + 1
    elif TURNED == HALF:
        first, second = pair, pair + HALF
    else:
        first, second = (
            tl.where(pair < TURNED, pair, pair + TURNED),
            pair + tl.where(pair < TURNED, TURNED, HALF),
        )
    inside = (head < Q_HEADS + 2 * KV_HEADS) & (pair < HALF)
    is_query, is_value = head < Q_HEADS, head >= Q_HEADS + KV_HEADS
    slot = tl.load(slots_ptr + token).to(tl.int64)
    angles = angles_ptr + tl.load(positions_ptr + token).to(tl.int64) * 2 * TURNED + pair
    cos, sin = tl.load(angles, pair < TURNED, other=1.0), tl.load(angles + TURNED, pair < TURNED, other=0.0)
    if q_weight_ptr is not None:
        low_weight = _of_head(q_weight_ptr + first, k_weight_ptr + first, is_query, pair < HALF)
        high_weight = _of_head(q_weight_ptr + second, k_weight_ptr + second, is_query, pair < HALF)

    wait_for_inputs(OVERLAP)
    source = qkv_ptr + (token * (Q_HEADS + 2 * KV_HEADS) + head) * 2 * HALF
    raw_low = tl.load(source + first, inside, other=0.0).to(tl.float32)
    raw_high = tl.load(source + second, inside, other=0.0).to(tl.float32)
    low, high = raw_low, raw_high
    if q_weight_ptr is not None:
        scale = tl.rsqrt(tl.sum(low * low + high * high, 1, keep_dims=True) / (2 * HALF) + eps)
        low, high = low * scale * (low_weight + NORM_OFFSET), high * scale * (high_weight + NORM_OFFSET)
    new_low = tl.where(is_value, raw_low, low * cos - high * sin)
    new_high = tl.where(is_value, raw_high, high * cos + low * sin)

    tl.store(source + first, new_low, inside & is_query)
    tl.store(source + second, new_high, inside & is_query)
    # Value heads follow key heads in a page as they do in `qkv`.
    target = cache_ptr + slot // PAGE * page_stride + ((head - Q_HEADS) * ROWS + slot % PAGE) * 2 * HALF
    cached = inside & (head >= tl.where(slot < 0, Q_HEADS + 2 * KV_HEADS, Q_HEADS))
    if ROWS > PAGE:
        exponent = exponent_for(tl.max(tl.maximum(tl.abs(new_low), tl.abs(new_high)), 1, keep_dims=True))
        own_byte = target + (PAGE - slot % PAGE) * 2 * HALF + slot % PAGE
        tl.store(own_byte + pair, exponent.to(tl.uint8), cached & (pair == 0))
        new_low, new_high = to_codes(new_low, exponent), to_codes(new_high, exponent)
    tl.store(target + first, new_low, cached)
    tl.store(target + second, new_high, cached)


@triton.jit
def _of_head(q_ptrs: tl.tensor, k_ptrs: tl.tensor, is_query: tl.tensor, mask: tl.tensor) -> tl.tensor:
    return tl.where(is_query, tl.load(q_ptrs, mask), tl.load(k_ptrs, mask)).to(tl.float32)
