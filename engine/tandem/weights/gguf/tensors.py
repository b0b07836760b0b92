"""A GGUF file's tensors as views of a memory map. A quantised one is its blocks: [rows, blocks, bytes]."""

from pathlib import Path

import torch
from torch import Tensor

from tandem.weights.gguf.header import read_header
from tandem.weights.gguf.model import named_tensors

_TYPES = {"F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16}


def gguf_tensors(file: Path) -> dict[str, Tensor]:
    entries = named_tensors(read_header(file))
    data = torch.from_file(str(file), shared=False, size=file.stat().st_size, dtype=torch.uint8)
    tensors = {}
    for name, entry in entries.items():
        kind, raw = entry.kind, data[entry.start : entry.start + entry.size]
        if kind.name in _TYPES:
            tensors[name] = raw.view(_TYPES[kind.name]).view(entry.shape)
        else:
            tensors[name] = raw.view(*entry.shape[:-1], -1, kind.size)
    return tensors
