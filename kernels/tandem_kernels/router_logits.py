"""A router's norm and product. Logits stay in fp32, as rounding them would tie experts that differ.

The plain-torch reference is the start of `routing.route_reference`.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from tandem_kernels.launch import cdiv, let_next_start, overlap, power_of_two, wait_for_inputs
from tandem_kernels.norm import Norm, rms_norm

FEW_TOKENS = 8  # up to here, one kernel does the norm and the product
FEW_WEIGHTS = 8192  # that one of its programs holds


def router_logits(
    x: Tensor, norm: Norm, weight: Tensor, bias: Tensor | None, lengths: Tensor | None
) -> tuple[Tensor, Tensor]:
    """x: [tokens, hidden] -> the normed x, and logits [tokens, experts].

    It also zeroes `lengths`: a fill between two kernels would keep them from overlapping.
    """
    (tokens, hidden), count, options = x.shape, weight.shape[0], overlap(x.device)
    logits, lists = (
        x.new_empty(tokens, count, dtype=torch.float32),
        0 if lengths is None else lengths.shape[0],
    )
    if tokens <= FEW_TOKENS:
        normed, block = torch.empty_like(x), max(1, FEW_WEIGHTS // power_of_two(hidden))
        _few_logits[(cdiv(count, block), tokens)](
            x, norm.weight, weight, bias, normed, logits, lengths, norm.eps, norm.offset, count, lists,
            hidden, block, power_of_two(hidden), num_warps=8, **options,
        )  # fmt: skip
    else:
        normed = rms_norm(x, norm)
        tile = (16, 16, 512 // x.element_size()) if tokens <= 1024 else (64, 64, 128 // x.element_size())
        _many_logits[(cdiv(tokens, tile[0]) * cdiv(count, tile[1]),)](
            normed, weight, bias, logits, lengths, tokens, count, lists, hidden, *tile,
            num_stages=4, **options,
        )  # fmt: skip
    return normed, logits


@triton.jit
def _store_logits(
    logits: tl.tensor,
    bias_ptr: tl.tensor,
    logits_ptr: tl.tensor,
    lengths_ptr: tl.tensor,
    token: tl.tensor,
    expert: tl.tensor,
    tokens: tl.tensor,
    leads: tl.tensor,
    COUNT: tl.constexpr,
    LISTS: tl.constexpr,
) -> None:
    """logits: [tokens, experts]. The program that `leads` zeroes the lengths."""
    if bias_ptr is not None:
        logits += tl.load(bias_ptr + expert, expert < COUNT, other=0.0).to(tl.float32)
    tl.store(logits_ptr + token * COUNT + expert, logits, (token < tokens) & (expert < COUNT))
    if lengths_ptr is not None:
        for first in range(0, tl.where(leads, LISTS, 0), 256):
            each = first + tl.arange(0, 256)
            tl.store(lengths_ptr + each, 0, each < LISTS)


@triton.jit
def _few_logits(
    x_ptr: tl.tensor,
    norm_ptr: tl.tensor,
    weight_ptr: tl.tensor,
    bias_ptr: tl.tensor,
    normed_ptr: tl.tensor,
    logits_ptr: tl.tensor,
    lengths_ptr: tl.tensor,
    eps: tl.tensor,
    NORM_OFFSET: tl.constexpr,
    COUNT: tl.constexpr,
    LISTS: tl.constexpr,
    HIDDEN: tl.constexpr,
    BLOCK_OUT: tl.constexpr,
    BLOCK_IN: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    let_next_start(OVERLAP)
    expert, token = tl.program_id(0) * BLOCK_OUT + tl.arange(0, BLOCK_OUT), tl.program_id(1)
    column = tl.arange(0, BLOCK_IN)[None, :]
    inside = column < HIDDEN
    weight = tl.load(weight_ptr + tl.minimum(expert, COUNT - 1)[:, None] * HIDDEN + column, inside, other=0.0)
    norm = tl.load(norm_ptr + column, inside, other=0.0).to(tl.float32) + NORM_OFFSET

    wait_for_inputs(OVERLAP)
    x = tl.load(x_ptr + token * HIDDEN + column, inside, other=0.0).to(tl.float32)
    # Rounded as the many tokens' kernel reads it, so that a token's experts do not depend on its company.
    normed = (x * tl.rsqrt(tl.sum(x * x) / HIDDEN + eps) * norm).to(normed_ptr.dtype.element_ty)
    if tl.program_id(0) == 0:
        tl.store(normed_ptr + token * HIDDEN + column, normed, inside)
    logits = tl.sum(weight.to(tl.float32) * normed.to(tl.float32), 1)[None, :]
    leads, row = tl.program_id(0) + token == 0, token + tl.zeros((1, 1), tl.int32)
    _store_logits(
        logits, bias_ptr, logits_ptr, lengths_ptr, row, expert[None, :], token + 1, leads, COUNT, LISTS
    )


@triton.jit(do_not_specialize=["tokens"])
def _many_logits(
    x_ptr: tl.tensor,
    weight_ptr: tl.tensor,
    bias_ptr: tl.tensor,
    logits_ptr: tl.tensor,
    lengths_ptr: tl.tensor,
    tokens: tl.tensor,
    COUNT: tl.constexpr,
    LISTS: tl.constexpr,
    HIDDEN: tl.constexpr,
    BLOCK_TOKENS: tl.constexpr,
    BLOCK_OUT: tl.constexpr,
    BLOCK_IN: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    let_next_start(OVERLAP)
    across = (COUNT + BLOCK_OUT - 1) // BLOCK_OUT
    token = tl.program_id(0) // across * BLOCK_TOKENS + tl.arange(0, BLOCK_TOKENS)[:, None]
    expert = tl.program_id(0) % across * BLOCK_OUT + tl.arange(0, BLOCK_OUT)
    x_rows = x_ptr + tl.minimum(token, tokens - 1).to(tl.int64) * HIDDEN
    weight_rows = weight_ptr + tl.minimum(expert, COUNT - 1)[:, None] * HIDDEN
    wait_for_inputs(OVERLAP)
    acc = tl.zeros((BLOCK_TOKENS, BLOCK_OUT), tl.float32)
    for block in range(0, HIDDEN, BLOCK_IN):
        column = block + tl.arange(0, BLOCK_IN)[None, :]
        x = tl.load(x_rows + column, column < HIDDEN, other=0.0)
        weight = tl.load(weight_rows + column, column < HIDDEN, other=0.0)
        acc = tl.dot(x, tl.trans(weight), acc, input_precision="ieee")
    leads = tl.program_id(0) == 0
    _store_logits(acc, bias_ptr, logits_ptr, lengths_ptr, token, expert[None, :], tokens, leads, COUNT, LISTS)
