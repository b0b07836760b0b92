"""Latent attention in its expanded form: one request's queries against one piece of its keys.

Each piece gives a result and the log-sum-exp of its scores, to base 2, by which `fold` joins the pieces.
"""

import math

import torch
import triton
import triton.language as tl
from torch import Tensor

from tandem_kernels.attention import Tile
from tandem_kernels.launch import cdiv, power_of_two, shared_bytes

TILE, SMALL_TILE = Tile(128, 64, 8, 3, 0), Tile(64, 32, 4, 2, 0)
FOLD_ROWS = 16


def attend_piece_reference(
    q: Tensor, expanded: Tensor, turned: Tensor, scale: float, causal: bool
) -> tuple[Tensor, Tensor]:
    """Returns [tokens, heads, value], and [tokens, heads] in fp32.

    q: [tokens, heads, plain + turned], contiguous. If `causal`, they are the last of the keys' tokens.
    expanded: [keys, heads, plain + value], contiguous; turned: [keys, turned], which all heads share
    """
    plain, (keys, heads, _) = q.shape[2] - turned.shape[1], expanded.shape
    k = torch.cat([expanded[..., :plain], turned[:, None].expand(-1, heads, -1)], dim=2)
    scores = torch.einsum("thd,khd->htk", q.float(), k.float()) * scale
    if causal:
        scores += scores.new_full((len(q), keys), -math.inf).triu(keys - len(q) + 1)
    out = torch.einsum("htk,khd->thd", scores.softmax(-1), expanded[..., plain:].float())
    return out.to(q.dtype), scores.logsumexp(-1).t() * math.log2(math.e)


def attend_piece(
    q: Tensor, expanded: Tensor, turned: Tensor, scale: float, causal: bool
) -> tuple[Tensor, Tensor]:
    """See `attend_piece_reference`."""
    (tokens, heads, width), keys = q.shape, len(expanded)
    plain = width - turned.shape[1]
    sizes = plain, turned.shape[1], expanded.shape[2] - plain
    out, lse = q.new_empty(tokens, heads, sizes[2]), q.new_empty(tokens, heads, dtype=torch.float32)
    roomy = q.element_size() == 2 and sum(sizes) <= 320 and shared_bytes(q.device) > 200 << 10
    tile = TILE if roomy else SMALL_TILE
    _attend_piece[(cdiv(tokens, tile.queries), heads)](
        q, expanded, turned, out, lse, scale * math.log2(math.e), tokens, keys,
        keys - tokens if causal else keys, turned.stride(0), heads, *sizes, tile.queries, tile.keys,
        *(max(16, power_of_two(size)) for size in sizes), num_warps=tile.warps, num_stages=tile.stages,
    )  # fmt: skip
    return out, lse


def fold_reference(total: Tensor, total_lse: Tensor, out: Tensor, lse: Tensor) -> Tensor:
    """Join a piece's `out` into `total`, which is in fp32. Returns the log-sum-exp of both."""
    both = torch.logaddexp2(total_lse, lse)
    total.lerp_(out.float(), torch.exp2(lse - both)[..., None])
    return both


def fold(total: Tensor, total_lse: Tensor, out: Tensor, lse: Tensor) -> Tensor:
    """See `fold_reference`. All are contiguous."""
    both, rows, width = torch.empty_like(lse), lse.numel(), out.shape[2]
    _fold[(cdiv(rows, FOLD_ROWS),)](
        total, total_lse, out, lse, both, rows, width, FOLD_ROWS, power_of_two(width)
    )
    return both


@triton.jit(do_not_specialize=["tokens", "keys", "ahead"])
def _attend_piece(
    q_ptr: tl.tensor,
    expanded_ptr: tl.tensor,
    turned_ptr: tl.tensor,
    out_ptr: tl.tensor,
    lse_ptr: tl.tensor,
    scale: tl.tensor,
    tokens: tl.tensor,
    keys: tl.tensor,
    ahead: tl.tensor,
    TURNED_STRIDE: tl.constexpr,
    HEADS: tl.constexpr,
    PLAIN: tl.constexpr,
    TURNED: tl.constexpr,
    VALUE: tl.constexpr,
    BLOCK_Q: tl.constexpr,
    BLOCK_K: tl.constexpr,
    BLOCK_PLAIN: tl.constexpr,
    BLOCK_TURNED: tl.constexpr,
    BLOCK_VALUE: tl.constexpr,
) -> None:
    """Query t sees the keys up to `ahead` + t."""
    first, head = (tl.num_programs(0) - 1 - tl.program_id(0)) * BLOCK_Q, tl.program_id(1)  # longest first
    token, lane = first + tl.arange(0, BLOCK_Q), tl.arange(0, BLOCK_K)[:, None]
    plain, turned = tl.arange(0, BLOCK_PLAIN)[None, :], tl.arange(0, BLOCK_TURNED)[None, :]
    value = tl.arange(0, BLOCK_VALUE)[None, :]
    row, real = token.to(tl.int64) * HEADS + head, token < tokens
    q_ptrs = q_ptr + row[:, None] * (PLAIN + TURNED)
    q = tl.load(q_ptrs + plain, real[:, None] & (plain < PLAIN), other=0.0)
    q_turned = tl.load(q_ptrs + PLAIN + turned, real[:, None] & (turned < TURNED), other=0.0)

    acc = tl.zeros((BLOCK_Q, BLOCK_VALUE), tl.float32)
    top, total = tl.full((BLOCK_Q,), -1e30, tl.float32), tl.zeros((BLOCK_Q,), tl.float32)
    seen_by_all = tl.minimum(keys, ahead + first + 1) // BLOCK_K * BLOCK_K
    for masked in tl.static_range(2):
        start, end = (seen_by_all, tl.minimum(keys, ahead + first + BLOCK_Q)) if masked else (0, seen_by_all)
        for block in range(start, end, BLOCK_K):
            inside = block + lane < keys if masked else lane >= 0
            at = (tl.cast(block, tl.int64) * HEADS + head) * (PLAIN + VALUE)
            k_ptrs = expanded_ptr + at + lane * (HEADS * (PLAIN + VALUE))
            k = tl.load(k_ptrs + plain, inside & (plain < PLAIN), other=0.0)
            v = tl.load(k_ptrs + PLAIN + value, inside & (value < VALUE), other=0.0)
            turned_ptrs = turned_ptr + (block + lane) * TURNED_STRIDE + turned
            k_turned = tl.load(turned_ptrs, inside & (turned < TURNED), other=0.0)
            scores = tl.dot(q_turned, tl.trans(k_turned), input_precision="ieee")
            scores = tl.dot(q, tl.trans(k), scores, input_precision="ieee")
            if masked:
                visible = (
                    block + tl.arange(0, BLOCK_K)[None, :] <= tl.minimum(ahead + token, keys - 1)[:, None]
                )
                scores = tl.where(visible, scores, -float("inf"))
            new_top = tl.maximum(top, tl.max(scores, 1) * scale)
            weights, fade = tl.exp2(scores * scale - new_top[:, None]), tl.exp2(top - new_top)
            acc = tl.dot(weights.to(v.dtype), v, acc * fade[:, None], input_precision="ieee")
            top, total = new_top, total * fade + tl.sum(weights, 1)
    tl.store(out_ptr + row[:, None] * VALUE + value, acc / total[:, None], real[:, None] & (value < VALUE))
    tl.store(lse_ptr + row, top + tl.log2(total), real)


@triton.jit(do_not_specialize=["rows"])
def _fold(
    total_ptr: tl.tensor,
    total_lse_ptr: tl.tensor,
    out_ptr: tl.tensor,
    lse_ptr: tl.tensor,
    both_ptr: tl.tensor,
    rows: tl.tensor,
    WIDTH: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    BLOCK_WIDTH: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64) * BLOCK_ROWS + tl.arange(0, BLOCK_ROWS)[:, None]
    column = tl.arange(0, BLOCK_WIDTH)[None, :]
    at, inside = row * WIDTH + column, (row < rows) & (column < WIDTH)
    old, new = tl.load(total_lse_ptr + row, row < rows), tl.load(lse_ptr + row, row < rows)
    top = tl.maximum(old, new)
    both = top + tl.log2(tl.exp2(old - top) + tl.exp2(new - top))
    total = tl.load(total_ptr + at, inside)
    tl.store(total_ptr + at, total + (tl.load(out_ptr + at, inside) - total) * tl.exp2(new - both), inside)
    tl.store(both_ptr + row, both, row < rows)
