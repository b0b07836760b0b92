"""QK-norm, rotary embedding and the write of keys and values into their pages, in one pass."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from tandem_kernels.launch import cdiv, let_next_start, overlap, power_of_two, wait_for_inputs
from tandem_kernels.norm import Norm, rms_norm_reference

HEADS_A_PROGRAM = 16


def rope_and_store_reference(
    qkv: Tensor,
    cache: Tensor,
    angles: Tensor,
    positions: Tensor,
    slots: Tensor,
    norms: tuple[Norm, Norm] | None,
) -> None:
    """Turn the queries in place, and store keys and values.

    qkv: [tokens, query heads + 2 * kv heads, head_dim]
    cache: [pages, 2, kv heads, page_size, head_dim], one layer of the pool
    angles: [positions, head_dim] in fp32: the cosines, then the sines
    positions, slots: [tokens]. A slot is page * page_size + offset, or -1 for padding.
    norms: of queries and of keys
    """
    _, _, kv_heads, page_size, _ = cache.shape
    q, k, v = qkv.split([qkv.shape[1] - 2 * kv_heads, kv_heads, kv_heads], dim=1)
    cos, sin = angles[positions, None].chunk(2, dim=-1)

    def turned(x: Tensor, norm: Norm | None) -> Tensor:
        low, high = (rms_norm_reference(x.float(), norm) if norm else x.float()).chunk(2, dim=-1)
        return torch.cat([low * cos - high * sin, high * cos + low * sin], dim=-1).to(x.dtype)

    q.copy_(turned(q, norms[0] if norms else None))
    real = slots >= 0
    page, offset = slots[real] // page_size, slots[real] % page_size
    cache[page, :, :, offset] = torch.stack([turned(k, norms[1] if norms else None), v], dim=1)[real]


def rope_and_store(
    qkv: Tensor,
    cache: Tensor,
    angles: Tensor,
    positions: Tensor,
    slots: Tensor,
    norms: tuple[Norm, Norm] | None,
) -> None:
    """See `rope_and_store_reference`."""
    tokens, heads, head_dim = qkv.shape
    _, _, kv_heads, page_size, _ = cache.shape
    q_weight, k_weight, eps = (norms[0].weight, norms[1].weight, norms[0].eps) if norms else (None, None, 0.0)
    _rope_and_store[(tokens, cdiv(heads, HEADS_A_PROGRAM))](
        qkv, cache, angles, positions, slots, q_weight, k_weight, eps, cache.stride(0),
        heads - 2 * kv_heads, kv_heads, head_dim // 2, page_size, HEADS_A_PROGRAM,
        power_of_two(head_dim // 2), **overlap(qkv.device),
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
    Q_HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    HALF: tl.constexpr,
    PAGE: tl.constexpr,
    BLOCK_HEADS: tl.constexpr,
    BLOCK_HALF: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    let_next_start(OVERLAP)
    token = tl.program_id(0).to(tl.int64)
    head = tl.program_id(1) * BLOCK_HEADS + tl.arange(0, BLOCK_HEADS)[:, None]
    column = tl.arange(0, BLOCK_HALF)[None, :]
    inside = (head < Q_HEADS + 2 * KV_HEADS) & (column < HALF)
    is_query, is_value = head < Q_HEADS, head >= Q_HEADS + KV_HEADS
    slot = tl.load(slots_ptr + token).to(tl.int64)
    angles = angles_ptr + tl.load(positions_ptr + token).to(tl.int64) * 2 * HALF + column
    cos, sin = tl.load(angles, column < HALF), tl.load(angles + HALF, column < HALF)
    if q_weight_ptr is not None:
        low_weight = _of_head(q_weight_ptr + column, k_weight_ptr + column, is_query, column < HALF)
        high_weight = _of_head(
            q_weight_ptr + HALF + column, k_weight_ptr + HALF + column, is_query, column < HALF
        )

    wait_for_inputs(OVERLAP)
    source = qkv_ptr + (token * (Q_HEADS + 2 * KV_HEADS) + head) * 2 * HALF + column
    raw_low = tl.load(source, inside, other=0.0).to(tl.float32)
    raw_high = tl.load(source + HALF, inside, other=0.0).to(tl.float32)
    low, high = raw_low, raw_high
    if q_weight_ptr is not None:
        scale = tl.rsqrt(tl.sum(low * low + high * high, 1, keep_dims=True) / (2 * HALF) + eps)
        low, high = low * scale * low_weight, high * scale * high_weight
    new_low = tl.where(is_value, raw_low, low * cos - high * sin)
    new_high = tl.where(is_value, raw_high, high * cos + low * sin)

    tl.store(source, new_low, inside & is_query)
    tl.store(source + HALF, new_high, inside & is_query)
    # Value heads follow key heads in a page as they do in `qkv`.
    target = (
        cache_ptr + slot // PAGE * page_stride + ((head - Q_HEADS) * PAGE + slot % PAGE) * 2 * HALF + column
    )
    cached = inside & (head >= tl.where(slot < 0, Q_HEADS + 2 * KV_HEADS, Q_HEADS))
    tl.store(target, new_low, cached)
    tl.store(target + HALF, new_high, cached)


@triton.jit
def _of_head(q_ptrs: tl.tensor, k_ptrs: tl.tensor, is_query: tl.tensor, mask: tl.tensor) -> tl.tensor:
    return tl.where(is_query, tl.load(q_ptrs, mask), tl.load(k_ptrs, mask)).to(tl.float32)
