import numpy as np
import pytest
import torch

from tandem_kernels.masks import apply_masks, apply_masks_reference


@pytest.mark.parametrize("apply", [apply_masks, apply_masks_reference])
@pytest.mark.parametrize("vocab", [45, 4096 + 33, pytest.param(151_936, marks=pytest.mark.gpu)])
def test_only_the_listed_rows_lose_their_banned_tokens(device, dtype, apply, vocab):
    logits = torch.randn(5, vocab, device=device).to(dtype)
    allowed = torch.rand(2, -(-vocab // 32) * 32) < 0.5
    masks = torch.from_numpy(np.packbits(allowed.numpy(), axis=1, bitorder="little").view(np.int32))
    entries = torch.tensor([3, 0], dtype=torch.int32)
    if device.type == "cuda":
        masks, entries = masks.pin_memory(), entries.pin_memory()
    expected = logits.cpu().clone()
    for row, kept in zip(entries, allowed, strict=True):
        expected[row, ~kept[:vocab]] = -torch.inf

    apply(logits, masks, entries)

    assert logits.cpu().equal(expected)
