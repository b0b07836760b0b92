"""Causal attention over pages, as a list of work items that the device reads.

An item is some of the step's tokens attending to one range of one row's keys. That one form covers a decode,
a slice of a long context, a tile of a prompt, and many requests reading a prefix that they share. A token in
several items gets a partial result from each, and those are merged by their log-sum-exp.

No launch depends on what the lists hold, so one CUDA graph serves every step of a size.
"""

import math
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from tandem_kernels.cache import from_codes, page_tokens, read_pages
from tandem_kernels.launch import (
    has_fp8,
    let_next_start,
    overlap,
    power_of_two,
    prefetch,
    processors,
    shared_bytes,
    wait_for_inputs,
)

ITEM_WORDS = 6  # row, index in `members`, tokens, first key, end of keys, which of its tokens' parts it makes
KEY_ALIGN = 64  # an item's first key is a multiple of this
LOG2_E = tl.constexpr(math.log2(math.e))


class Softmax(NamedTuple):
    scale: float
    window: int | None = None  # the most keys that a query sees, its own included
    cap: float | None = None  # a score s becomes cap * tanh(s / cap)
    chunked: bool = False  # the window does not slide: it starts at the last multiple of its size
    sinks: Tensor | None = None  # [query heads]: the score of one more key, whose value is zero
    table_at: int = 0  # where in a row's page tables the one of this layer's cache group begins

    def __repr__(self) -> str:
        """It is part of the names of pages, so it holds no weights, and nothing that a model does not use."""
        chunked = ", chunked=True" if self.chunked else ""
        return f"Softmax(scale={self.scale!r}, window={self.window!r}, cap={self.cap!r}{chunked})"

    def visible(self, queries: Tensor, keys: Tensor) -> Tensor:
        """From the positions [queries] and [keys] to whether each query sees each key."""
        queries = queries[:, None]
        if not self.window:
            return keys <= queries
        first = queries - queries % self.window if self.chunked else queries - self.window + 1
        return (keys <= queries) & (keys >= first)


class Tile(NamedTuple):
    queries: int  # tokens times the query heads of one kv head
    keys: int
    warps: int
    stages: int
    programs: int  # the most that are launched for each processor


THIN = Tile(16, 64, 4, 3, 24)  # bound by memory: decodes
WIDE = Tile(128, 64, 8, 5, 1)  # bound by arithmetic: prompts and shared prefixes


class Work(NamedTuple):
    """A step's plan, all int32 but for the last two."""

    thin: Tensor  # [1 + items * ITEM_WORDS]: the number of items, then the items, longest first
    wide: Tensor
    members: Tensor  # indices of tokens
    parts: (
        Tensor  # [tokens + 1]: token t has partial results parts[t] to parts[t + 1]; none if it has one item
    )
    partial: Tensor  # [most parts, query heads, head_dim] in fp32
    partial_lse: Tensor  # [most parts, query heads] in fp32, to base 2


def tile_tokens(tile: Tile, group: int) -> int:
    """The most tokens in an item, when `group` query heads share a kv head."""
    return max(1, tile.queries // group)


def attend_reference(
    q: Tensor, cache: Tensor, pages: Tensor, start: int, softmax: Softmax, lifts: Tensor | None = None
) -> Tensor:
    """Attention of one request's tokens, which stand at positions from `start` on.

    q: [tokens, query heads, head_dim]; cache: one layer of the pool
    pages: its page tables. In a cache of one plane, keys are their own values.
    lifts: [tokens]. A token's position is lower than its place by so much. It sees the keys before its
    position, and the one at its place.
    """
    tokens, heads, head_dim = q.shape
    kv_heads, end, size = cache.shape[2], start + tokens, page_tokens(cache)
    first = max(0, start - softmax.window + 1) // size * size if softmax.window else 0
    held = pages[softmax.table_at :][first // size : math.ceil(end / size)]
    planes = read_pages(cache, held, q.dtype)[:, :, : end - first]
    k, v, positions = planes[0], planes[-1], torch.arange(first, end, device=q.device)
    places = positions[start - first :]
    visible = softmax.visible(places if lifts is None else places - lifts, positions)
    if lifts is not None:
        visible = visible & (positions != (places - lifts)[:, None]) | (positions == places[:, None])
    if softmax.cap or softmax.sinks is not None:
        grouped = q.float().view(tokens, kv_heads, -1, head_dim)
        scores = torch.einsum("thgd,hkd->hgtk", grouped, k.float()) * softmax.scale
        if softmax.cap:
            scores = softmax.cap * torch.tanh(scores / softmax.cap)
        scores = scores.masked_fill(~visible, -math.inf)
        if softmax.sinks is not None:
            sinks = softmax.sinks.float().view(kv_heads, -1, 1, 1).expand(-1, -1, tokens, 1)
            scores = torch.cat([scores, sinks], dim=-1)
        weights = scores.softmax(-1)[..., : end - first]
        return torch.einsum("hgtk,hkd->thgd", weights, v.float()).reshape(q.shape).to(q.dtype)
    out = torch.nn.functional.scaled_dot_product_attention(
        q.transpose(0, 1)[None], k[None], v[None], visible, scale=softmax.scale, enable_gqa=heads != kv_heads
    )
    return out[0].transpose(0, 1).reshape(tokens, heads, head_dim)


def attend(
    q: Tensor,
    cache: Tensor,
    out: Tensor,
    pages: Tensor,
    positions: Tensor,
    work: Work,
    softmax: Softmax,
    any_wide: bool,
    lifts: Tensor | None = None,
) -> None:
    """Write `out` for the tokens that are in some item.

    q, out: [tokens, query heads, head_dim]; only q's tokens may be strided
    cache: one layer of the pool; pages: [rows, most pages]; positions, lifts: [tokens]
    """
    tokens, heads, head_dim = q.shape
    _, _, kv_heads, rows, _ = cache.shape
    group, block_dim, slots = heads // kv_heads, max(16, power_of_two(head_dim)), processors(q.device)
    # The usual tiles fit in 99 KiB of shared memory, the least since Ampere, up to 128 values of 16 bits.
    small = q.element_size() > 2 or block_dim > 128
    few_keys = 32 if shared_bytes(q.device) > 128 << 10 else 16

    scale, window, cap, chunked, sinks, table_at = softmax
    if table_at:
        pages = pages[:, table_at:]
    # The kernel's scores are to base 2. With a cap, `scale` multiplies the tanh, and `squash` its argument.
    scale, squash = (cap or scale) * math.log2(math.e), scale / cap if cap else None

    def launch(items: Tensor, tile: Tile, programs: int, second: bool) -> None:
        _attend[(programs,)](
            q, cache, out, pages, positions, items, work.members, work.parts, work.partial, work.partial_lse,
            lifts, sinks, scale, squash, q.stride(0), cache.stride(0), pages.stride(0),
            kv_heads, group, head_dim, page_tokens(cache), rows, has_fp8(q.device), window or 0, chunked,
            max(tile.queries, power_of_two(group)), few_keys if small else tile.keys, block_dim,
            tile is WIDE, second, num_warps=tile.warps, num_stages=2 if small else tile.stages,
            **overlap(q.device),
        )  # fmt: skip

    if any_wide:
        launch(work.wide, WIDE, WIDE.programs * slots, second=False)
    launch(work.thin, THIN, min(tokens * kv_heads + 2 * slots, THIN.programs * slots), second=any_wide)
    merge(out, work, block_dim)


def merge(out: Tensor, work: Work, block_dim: int) -> None:
    """Write `out` for the tokens that have partial results. out: [tokens, heads, width], heads strided."""
    tokens, heads, width = out.shape
    block_heads, block_parts = (1, 16) if tokens <= 16 else (min(16, power_of_two(heads)), 2)
    if block_dim > 256:  # a latent: so many heads would not fit in registers
        block_heads = min(block_heads, 4)
    _merge[(tokens, -(-heads // block_heads))](
        out, work.parts, work.partial, work.partial_lse, heads, width, out.stride(1), block_heads,
        block_parts, block_dim, **overlap(out.device),
    )  # fmt: skip


@triton.jit(do_not_specialize=["pages_stride"])
def _attend(
    q_ptr: tl.tensor,
    cache_ptr: tl.tensor,
    out_ptr: tl.tensor,
    pages_ptr: tl.tensor,
    positions_ptr: tl.tensor,
    items_ptr: tl.tensor,
    members_ptr: tl.tensor,
    parts_ptr: tl.tensor,
    partial_ptr: tl.tensor,
    partial_lse_ptr: tl.tensor,
    lifts_ptr: tl.tensor,
    sinks_ptr: tl.tensor,
    scale: tl.tensor,
    squash: tl.tensor,
    q_stride: tl.tensor,
    page_stride: tl.tensor,
    pages_stride: tl.tensor,
    KV_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    DIM: tl.constexpr,
    PAGE: tl.constexpr,
    ROWS: tl.constexpr,
    NATIVE_FP8: tl.constexpr,
    WINDOW: tl.constexpr,
    CHUNKED: tl.constexpr,
    BLOCK_Q: tl.constexpr,
    BLOCK_K: tl.constexpr,
    BLOCK_DIM: tl.constexpr,
    WIDE: tl.constexpr,
    SECOND: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    # The wide launch lets the thin one start only once their common inputs are there. The thin one then
    # runs beside it, and waits last, so that its own end still implies the wide one's.
    if WIDE:
        wait_for_inputs(OVERLAP)
    let_next_start(OVERLAP)
    lane, column = tl.arange(0, BLOCK_Q), tl.arange(0, BLOCK_DIM)[None, :]
    for unit in range(tl.program_id(0), tl.load(items_ptr) * KV_HEADS, tl.num_programs(0)):
        item, kv_head = items_ptr + 1 + unit // KV_HEADS * 6, unit % KV_HEADS
        table = pages_ptr + tl.load(item).to(tl.int64) * pages_stride
        count, start, end = tl.load(item + 2), tl.load(item + 3), tl.load(item + 4)
        real, head = lane // GROUP < count, kv_head * GROUP + lane % GROUP
        token = tl.load(members_ptr + tl.load(item + 1) + tl.minimum(lane // GROUP, count - 1))
        position, part = tl.load(positions_ptr + token), tl.load(parts_ptr + token)
        whole = tl.load(parts_ptr + token + 1) == part
        part += tl.load(item + 5)
        earliest, place = (
            tl.min(position),
            None if lifts_ptr is None else position + tl.load(lifts_ptr + token),
        )
        end = tl.minimum(end, tl.max(position if lifts_ptr is None else place) + 1)
        if CHUNKED:
            start = tl.maximum(start, earliest // WINDOW * WINDOW // BLOCK_K * BLOCK_K)
        elif WINDOW:
            start = tl.maximum(start, (earliest - WINDOW + 1) // BLOCK_K * BLOCK_K)

        if not WIDE and not SECOND:
            if OVERLAP and PAGE % BLOCK_K == 0:  # with few requests, the first block is all that there is
                line = tl.minimum(tl.arange(0, BLOCK_K * BLOCK_DIM // 64) * 64, BLOCK_K * DIM - 1)
                page = tl.load(table + tl.minimum(start, end - 1) // PAGE).to(tl.int64)
                keys = cache_ptr + page * page_stride + (kv_head * ROWS + start % PAGE) * DIM + line
                prefetch(keys)
                prefetch(keys + KV_HEADS * ROWS * DIM)
            wait_for_inputs(OVERLAP)
        q_ptrs = q_ptr + (token.to(tl.int64) * q_stride + head * DIM)[:, None] + column
        q = tl.load(q_ptrs, column < DIM, other=0.0)
        state = (
            tl.zeros((BLOCK_Q, BLOCK_DIM), tl.float32),
            tl.full((BLOCK_Q,), -1e30, tl.float32),
            tl.zeros((BLOCK_Q,), tl.float32),
        )
        if sinks_ptr is not None:  # each token has exactly one item that makes its first part
            sink = tl.load(sinks_ptr + head).to(tl.float32) * LOG2_E
            leads = tl.load(item + 5) == 0
            state = (state[0], tl.where(leads, sink, state[1]), tl.where(leads, 1.0, state[2]))
        source = (q, position, scale, cache_ptr + kv_head * ROWS * DIM, table, page_stride)
        if WIDE and not WINDOW:  # keys that every query sees need no mask
            common = earliest + 1 if lifts_ptr is None else earliest
            plain = start + tl.maximum(tl.minimum(end, common) - start, 0) // BLOCK_K * BLOCK_K
            state = _scan(
                state, source, squash, None, start, plain, KV_HEADS, DIM, PAGE, ROWS, NATIVE_FP8, 0, False,
                BLOCK_K, BLOCK_DIM, False,
            )  # fmt: skip
            start = plain
        acc, top, total = _scan(
            state, source, squash, place, start, end, KV_HEADS, DIM, PAGE, ROWS, NATIVE_FP8, WINDOW, CHUNKED,
            BLOCK_K, BLOCK_DIM, True,
        )  # fmt: skip

        total = tl.maximum(total, 1e-30)  # a query may see none of an item's keys
        acc *= (1 / total)[:, None]
        out_at = (token.to(tl.int64) * KV_HEADS * GROUP + head) * DIM
        tl.store(out_ptr + out_at[:, None] + column, acc, (real & whole)[:, None] & (column < DIM))
        part_at = part * KV_HEADS * GROUP + head
        tl.store(
            partial_ptr + part_at[:, None] * DIM + column, acc, (real & ~whole)[:, None] & (column < DIM)
        )
        tl.store(partial_lse_ptr + part_at, top + tl.log2(total), real & ~whole)
    if not WIDE and tl.program_id(0) == 0:
        wait_for_inputs(OVERLAP)


@triton.jit
def causal_mask(key: tl.tensor, position: tl.tensor, place: tl.tensor, end: tl.tensor) -> tl.tensor:
    """[queries, keys]. `place` is None unless tokens may be lifted."""
    if place is None:
        visible = key[None, :] <= tl.minimum(position, end - 1)[:, None]
    else:
        visible = (key[None, :] < position[:, None]) | (key[None, :] == place[:, None])
        visible &= (key < end)[None, :]
    return visible


@triton.jit
def _scan(
    state: tl.tuple,
    source: tl.tuple,
    squash: tl.tensor,
    place: tl.tensor,
    start: tl.tensor,
    end: tl.tensor,
    KV_HEADS: tl.constexpr,
    DIM: tl.constexpr,
    PAGE: tl.constexpr,
    ROWS: tl.constexpr,
    NATIVE_FP8: tl.constexpr,
    WINDOW: tl.constexpr,
    CHUNKED: tl.constexpr,
    BLOCK_K: tl.constexpr,
    BLOCK_DIM: tl.constexpr,
    MASKED: tl.constexpr,
) -> tl.tuple:
    """Fold keys `start` to `end` into the running softmax: weighted values, top score and total weight."""
    acc, top, total = state
    q, position, scale, head_ptr, table, page_stride = source
    column = tl.arange(0, BLOCK_DIM)[None, :]
    for block in range(start, end, BLOCK_K):
        key = block + tl.arange(0, BLOCK_K)
        if PAGE % BLOCK_K == 0:
            at = tl.load(table + block // PAGE).to(tl.int64) * page_stride + block % PAGE * DIM
            k_ptrs = head_ptr + at + tl.arange(0, BLOCK_K)[:, None] * DIM + column
            exponent_ptrs = head_ptr + at + (PAGE - block % PAGE) * DIM + block % PAGE + tl.arange(0, BLOCK_K)
        else:
            page = tl.load(table + key // PAGE, key < end, other=0).to(tl.int64)
            k_ptrs = head_ptr + (page * page_stride + key % PAGE * DIM)[:, None] + column
            exponent_ptrs = head_ptr + page * page_stride + PAGE * DIM + key % PAGE
        # What lies past `end` in a page is another request's, and may not even be finite.
        inside = (key < end)[:, None] & (column < DIM) if MASKED else column < DIM
        k = tl.load(k_ptrs, inside, other=0.0)
        v = tl.load(k_ptrs + KV_HEADS * ROWS * DIM, inside, other=0.0)
        if ROWS > PAGE:
            k_exponents = tl.load(exponent_ptrs, key < end, other=0)
            v_exponents = tl.load(exponent_ptrs + KV_HEADS * ROWS * DIM, key < end, other=0)
            k = from_codes(k, k_exponents, NATIVE_FP8).to(q.dtype)
            v = from_codes(v, v_exponents, NATIVE_FP8).to(q.dtype)
        scores = tl.dot(q, tl.trans(k), input_precision="ieee")
        if squash is not None:
            scores = 2 * tl.sigmoid(2 * squash * scores) - 1
        if MASKED:
            visible = causal_mask(key, position, place, end)
            if CHUNKED:
                visible &= key[None, :] >= (position // WINDOW * WINDOW)[:, None]
            elif WINDOW:
                visible &= key[None, :] > position[:, None] - WINDOW
            scores = tl.where(visible, scores, -float("inf"))
        new_top = tl.maximum(top, tl.max(scores, 1) * scale)
        weights, fade = tl.exp2(scores * scale - new_top[:, None]), tl.exp2(top - new_top)
        acc = tl.dot(weights.to(v.dtype), v, acc * fade[:, None], input_precision="ieee")
        top, total = new_top, total * fade + tl.sum(weights, 1)
    return acc, top, total


@triton.jit
def _merge(
    out_ptr: tl.tensor,
    parts_ptr: tl.tensor,
    partial_ptr: tl.tensor,
    partial_lse_ptr: tl.tensor,
    HEADS: tl.constexpr,
    DIM: tl.constexpr,
    STRIDE: tl.constexpr,
    BLOCK_HEADS: tl.constexpr,
    BLOCK_PARTS: tl.constexpr,
    BLOCK_DIM: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    let_next_start(OVERLAP)
    token = tl.program_id(0).to(tl.int64)
    first, end = tl.load(parts_ptr + token), tl.load(parts_ptr + token + 1)
    head = tl.program_id(1) * BLOCK_HEADS + tl.arange(0, BLOCK_HEADS)[None, :, None]
    column = tl.arange(0, BLOCK_DIM)[None, None, :]
    wait_for_inputs(OVERLAP)
    if first < end:
        acc = tl.zeros((1, BLOCK_HEADS, BLOCK_DIM), tl.float32)
        top, total = (
            tl.full((1, BLOCK_HEADS, 1), -1e30, tl.float32),
            tl.zeros((1, BLOCK_HEADS, 1), tl.float32),
        )
        for block in range(first, end, BLOCK_PARTS):
            part = block + tl.arange(0, BLOCK_PARTS)[:, None, None]
            at, inside = part * HEADS + head, (part < end) & (head < HEADS)
            lse = tl.load(partial_lse_ptr + at, inside, other=-float("inf"))
            values = tl.load(partial_ptr + at * DIM + column, inside & (column < DIM), other=0.0)
            new_top = tl.maximum(top, tl.max(lse, 0, keep_dims=True))
            weights, fade = tl.exp2(lse - new_top), tl.exp2(top - new_top)
            acc = acc * fade + tl.sum(values * weights, 0, keep_dims=True)
            top, total = new_top, total * fade + tl.sum(weights, 0, keep_dims=True)
        merged = acc / tl.maximum(total, 1e-30)
        tl.store(out_ptr + (token * HEADS + head) * STRIDE + column, merged, (head < HEADS) & (column < DIM))
