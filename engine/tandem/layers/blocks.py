"""Attention for blocks of tokens that all see each other, as those of a picture do in Gemma 3.

The backend's causal result is computed as ever, and replaced for those tokens, which are few.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.attention import sdpa_kernel

from tandem.layers.attention import Attend
from tandem.layers.bidirectional import KERNELS
from tandem_kernels.attention import Softmax
from tandem_kernels.cache import page_tokens, read_pages


class Block(NamedTuple):
    """The step's tokens from `first` on, which see every key before `end` that their window reaches."""

    first: int
    start: int  # positions
    end: int
    pages: Tensor  # their request's page tables


def attend_blocks(
    causal: Attend, blocks: Sequence[Block], q: Tensor, cache: Tensor, softmax: Softmax
) -> Tensor:
    out = causal(q, cache, softmax)
    kv_heads, page_size, head_dim = cache.shape[2], page_tokens(cache), cache.shape[4]
    for first, start, end, pages in blocks:
        oldest = max(0, start - softmax.window + 1) if softmax.window else 0
        held = read_pages(
            cache, pages[softmax.table_at :][oldest // page_size : -(-end // page_size)], q.dtype
        )
        k, v = held[:, None, :, oldest % page_size :][:, :, :, : end - oldest]
        span = slice(first, first + end - start)
        # The heads of a group go as more queries, which every kernel takes.
        queries = q[span].transpose(0, 1).reshape(1, kv_heads, -1, head_dim)
        visible = None
        if softmax.window and end > softmax.window:
            keys = torch.arange(oldest, end, device=q.device)
            visible = (keys > keys[start - oldest :, None] - softmax.window).repeat(q.shape[1] // kv_heads, 1)
        with sdpa_kernel(KERNELS):
            redone = torch.nn.functional.scaled_dot_product_attention(
                queries, k, v, visible, scale=softmax.scale
            )
        out[span] = redone.reshape(-1, end - start, head_dim).transpose(0, 1)
    return out
