"""Latent attention in its absorbed form, from the same work lists as `attention`.

All heads share one key, the cached latent, whose first `rank` values are also the value. So a block of keys
is read once and serves both products. The reference is `attention.attend_reference` on a cache of one plane.
"""

import math

import triton
import triton.language as tl
from torch import Tensor

from tandem_kernels.attention import Tile, Work, causal_mask, merge
from tandem_kernels.launch import (
    cdiv,
    let_next_start,
    overlap,
    power_of_two,
    processors,
    shared_bytes,
    wait_for_inputs,
)

MOST_QUERIES = 64  # their weighted values, 512 each in fp32, are half of a processor's registers
TILES = {16: Tile(16, 32, 4, 3, 8), 32: Tile(32, 32, 8, 3, 8), 64: Tile(64, 64, 8, 2, 8)}


def heads_a_program(heads: int) -> int:
    return min(heads, MOST_QUERIES)


def tiles(heads: int) -> tuple[Tile, Tile]:
    """For thin items and for wide ones."""
    return TILES[max(16, power_of_two(heads_a_program(heads)))], TILES[MOST_QUERIES]


def attend_absorbed(
    q: Tensor,
    cache: Tensor,
    pages: Tensor,
    positions: Tensor,
    work: Work,
    scale: float,
    any_wide: bool,
    lifts: Tensor | None = None,
) -> Tensor:
    """Returns [tokens, heads, rank], which takes the place of the start of each query.

    q: [tokens, heads, rank + turned], contiguous; cache: [pages, 1, 1, page_size, rank + turned]
    pages: [rows, most pages]; positions, lifts: [tokens]
    """
    (tokens, heads, width), rank = q.shape, work.partial.shape[2]
    group, slots = heads_a_program(heads), processors(q.device)
    block_rank, block_turned = max(16, power_of_two(rank)), max(16, power_of_two(width - rank))
    room = shared_bytes(q.device) // ((block_rank + block_turned) * q.element_size())  # in queries and keys

    def launch(items: Tensor, tile: Tile) -> None:
        if tile.queries + tile.keys * tile.stages + 8 > room:
            tile = tile._replace(keys=16, stages=2 if tile.queries + 40 <= room else 1)
        programs = min(tokens * cdiv(heads, group) + 2 * slots, tile.programs * slots)
        _attend_absorbed[(programs,)](
            q, cache, pages, positions, items, work.members, work.parts, work.partial, work.partial_lse,
            lifts, scale * math.log2(math.e), cache.stride(0), pages.stride(0),
            heads, group, rank, width, cache.shape[3], tile.queries, tile.keys, block_rank, block_turned,
            num_warps=tile.warps, num_stages=tile.stages, **overlap(q.device),
        )  # fmt: skip

    # A query is overwritten only by its one item, or by the merge, so nobody reads it afterwards.
    thin, wide = tiles(heads)
    if any_wide:
        launch(work.wide, wide)
    launch(work.thin, thin)
    merge(q[..., :rank], work, block_rank)
    return q[..., :rank]


@triton.jit(do_not_specialize=["pages_stride"])
def _attend_absorbed(
    q_ptr: tl.tensor,
    cache_ptr: tl.tensor,
    pages_ptr: tl.tensor,
    positions_ptr: tl.tensor,
    items_ptr: tl.tensor,
    members_ptr: tl.tensor,
    parts_ptr: tl.tensor,
    partial_ptr: tl.tensor,
    partial_lse_ptr: tl.tensor,
    lifts_ptr: tl.tensor,
    scale: tl.tensor,
    page_stride: tl.tensor,
    pages_stride: tl.tensor,
    HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    RANK: tl.constexpr,
    WIDTH: tl.constexpr,
    PAGE: tl.constexpr,
    BLOCK_Q: tl.constexpr,
    BLOCK_K: tl.constexpr,
    BLOCK_RANK: tl.constexpr,
    BLOCK_TURNED: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    let_next_start(OVERLAP)
    GROUPS: tl.constexpr = (HEADS + GROUP - 1) // GROUP
    lane, column = tl.arange(0, BLOCK_Q), tl.arange(0, BLOCK_RANK)[None, :]
    tail = RANK + tl.arange(0, BLOCK_TURNED)[None, :]
    units = tl.load(items_ptr) * GROUPS
    wait_for_inputs(OVERLAP)
    # An item's groups of heads run side by side, so all but one find its keys in L2.
    for unit in range(tl.program_id(0), units, tl.num_programs(0)):
        item, head = items_ptr + 1 + unit // GROUPS * 6, unit % GROUPS * GROUP + lane % GROUP
        table = pages_ptr + tl.load(item).to(tl.int64) * pages_stride
        count, start, end = tl.load(item + 2), tl.load(item + 3), tl.load(item + 4)
        real = (lane // GROUP < count) & (head < HEADS)
        token = tl.load(members_ptr + tl.load(item + 1) + tl.minimum(lane // GROUP, count - 1))
        position = tl.load(positions_ptr + token)
        place = None if lifts_ptr is None else position + tl.load(lifts_ptr + token)
        end = tl.minimum(end, tl.max(position if lifts_ptr is None else place) + 1)

        q_ptrs = q_ptr + ((token.to(tl.int64) * HEADS + head) * WIDTH)[:, None]
        q = tl.load(q_ptrs + column, real[:, None] & (column < RANK), other=0.0)
        q_tail = tl.load(q_ptrs + tail, real[:, None] & (tail < WIDTH), other=0.0)
        acc = tl.zeros((BLOCK_Q, BLOCK_RANK), tl.float32)
        top, total = tl.full((BLOCK_Q,), -1e30, tl.float32), tl.zeros((BLOCK_Q,), tl.float32)
        # The page is read a turn early: as part of a load's address it would cost a stage of the pipeline.
        page = tl.load(table + start // PAGE, start < end, other=0)
        for block in range(start, end, BLOCK_K):
            key = block + tl.arange(0, BLOCK_K)
            if PAGE % BLOCK_K == 0:
                at = page.to(tl.int64) * page_stride + block % PAGE * WIDTH
                k_ptrs = cache_ptr + at + tl.arange(0, BLOCK_K)[:, None] * WIDTH
                page = tl.load(table + (block + BLOCK_K) // PAGE, block + BLOCK_K < end, other=0)
            else:
                each = tl.load(table + key // PAGE, key < end, other=0).to(tl.int64)
                k_ptrs = cache_ptr + (each * page_stride + key % PAGE * WIDTH)[:, None]
            # What lies past `end` in a page is another request's, and may not even be finite.
            k = tl.load(k_ptrs + column, (key < end)[:, None] & (column < RANK), other=0.0)
            k_tail = tl.load(k_ptrs + tail, (key < end)[:, None] & (tail < WIDTH), other=0.0)
            scores = tl.dot(q_tail, tl.trans(k_tail), input_precision="ieee")
            scores = tl.dot(q, tl.trans(k), scores, input_precision="ieee")
            scores = tl.where(causal_mask(key, position, place, end), scores * scale, -float("inf"))
            new_top = tl.maximum(top, tl.max(scores, 1))
            weights, fade = tl.exp2(scores - new_top[:, None]), tl.exp2(top - new_top)
            acc = tl.dot(weights.to(k.dtype), k, acc * fade[:, None], input_precision="ieee")
            top, total = new_top, total * fade + tl.sum(weights, 1)

        total = tl.maximum(total, 1e-30)  # a query may see none of an item's keys
        acc *= (1 / total)[:, None]
        part = tl.load(parts_ptr + token)
        whole = tl.load(parts_ptr + token + 1) == part
        tl.store(q_ptrs + column, acc, (real & whole)[:, None] & (column < RANK))
        part_at = (part + tl.load(item + 5)) * HEADS + head
        partial_ptrs = partial_ptr + part_at[:, None] * RANK + column
        tl.store(partial_ptrs, acc, (real & ~whole)[:, None] & (column < RANK))
        tl.store(partial_lse_ptr + part_at, top + tl.log2(total), real & ~whole)
