"""A short name for a checkpoint's content, the same on every machine that holds it."""

import json
from collections.abc import Mapping
from typing import Any

import torch
import xxhash
from torch import Tensor

SAMPLE_BYTES = 4096
# They say how a config was saved, and change no result.
INCIDENTAL = frozenset({"_name_or_path", "transformers_version", "use_cache", "dtype", "torch_dtype"})
ROPE = frozenset({"rope_parameters", "rope_scaling", "rope_theta"})  # spelt in several ways, and named apart


def config_digest(config: Mapping[str, Any]) -> str:
    """Of the file's own values, so that it does not depend on the release of transformers."""
    kept = {key: value for key, value in config.items() if value is not None and key not in INCIDENTAL | ROPE}
    return xxhash.xxh3_128_hexdigest(json.dumps(kept, sort_keys=True).encode())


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
