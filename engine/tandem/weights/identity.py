"""A short name for a checkpoint's content, the same on every machine that holds it."""

from collections.abc import Mapping

import torch
import xxhash
from torch import Tensor

SAMPLE_BYTES = 4096


def weights_digest(stored: Mapping[str, Tensor]) -> str:
    """Covers each tensor's name and shape, and its start, middle and end.

    Training changes all of those. Reading every byte would add seconds to each start.
    """
    digest = xxhash.xxh3_128()
    for name, tensor in sorted(stored.items()):
        digest.update(f"{name}{tensor.dtype}{list(tensor.shape)}".encode())
        raw = tensor.reshape(-1).view(torch.uint8).numpy()
        for at in (0, len(raw) // 2, max(0, len(raw) - SAMPLE_BYTES)):
            digest.update(raw[at : at + SAMPLE_BYTES].tobytes())
    return digest.hexdigest()
