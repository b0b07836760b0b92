"""Ruling tokens out, by one bit for each token of the vocabulary."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from tandem_kernels.launch import cdiv

BLOCK_WORDS = 128


def apply_masks_reference(logits: Tensor, masks: Tensor, entries: Tensor) -> None:
    """Set to -inf each logit of row `entries[i]` whose bit in `masks[i]` is 0.

    logits: [rows, vocabulary]; masks: int32 [masks, words], token t at bit t % 32 of word t // 32
    """
    masks, rows = masks.to(logits.device), entries.to(logits.device).long()
    bits = masks[:, :, None] >> torch.arange(32, dtype=torch.int32, device=logits.device) & 1
    logits[rows] = logits[rows].masked_fill(bits.flatten(1)[:, : logits.shape[1]] == 0, -torch.inf)


def apply_masks(logits: Tensor, masks: Tensor, entries: Tensor) -> None:
    """See `apply_masks_reference`. All are contiguous; `masks` and `entries` may be pinned host memory."""
    count, words = masks.shape
    _apply_masks[(count, cdiv(words, BLOCK_WORDS))](
        logits, masks, entries, logits.shape[1], words, BLOCK_WORDS
    )


@triton.jit
def _apply_masks(
    logits_ptr: tl.tensor,
    masks_ptr: tl.tensor,
    entries_ptr: tl.tensor,
    VOCAB: tl.constexpr,
    WORDS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    mask = tl.program_id(0).to(tl.int64)
    row = tl.load(entries_ptr + mask).to(tl.int64)
    word = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    bits = tl.load(masks_ptr + mask * WORDS + word, word < WORDS, other=-1)
    bit = tl.arange(0, 32)
    ids = word[:, None] * 32 + bit[None, :]
    banned = ((bits[:, None] >> bit[None, :]) & 1) == 0
    tl.store(logits_ptr + row * VOCAB + ids, -float("inf"), banned & (ids < VOCAB))
