"""Reads a PEFT adapter into host memory, and checks it against the model. Only safetensors are read.

Its digest covers every value and scale, and is the same on every rank.
"""

import re
import shutil
from collections.abc import Mapping
from hashlib import sha256
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

from tandem.config.adapters import WEIGHTS, read_adapter_config
from tandem.config.errors import SetupError
from tandem.config.memory_file import memory_file
from tandem.layers.share import Share
from tandem.weights.checkpoint import safe_tensors

KEY = re.compile(r"base_model\.model\.(.+)\.lora_([AB])\.weight")
FLOATS = (torch.float32, torch.float16, torch.bfloat16, torch.float64)
OTHER_MODEL = "the adapter is for another model"


class Pair(NamedTuple):
    """A rank's share of one module's factors."""

    a: Tensor  # [rank, inputs]
    b: Tensor  # [outputs, rank], scaled


class Fit(NamedTuple):
    """What an adapter has to fit."""

    shapes: Mapping[str, tuple[int, int]]  # outputs and inputs of each module that can be adapted
    shares: Mapping[str, Share]  # of those on this rank
    most_rank: int
    dtype: torch.dtype


def read_adapter(folder: str, fit: Fit) -> tuple[str, dict[str, Pair]]:
    """Its digest, and its pairs by module. Raises `SetupError`."""
    config, file = read_adapter_config(folder), Path(folder, WEIGHTS)
    if not file.is_file():
        raise SetupError(f"{folder} has no {WEIGHTS}, and no other format is read: save it as safetensors")
    modules = _by_module(_snapshot(file), fit, file)
    if absent := [name for name in fit.shapes if name not in modules and config.surely_targets(name)]:
        raise SetupError(f"{OTHER_MODEL}: it targets {absent[0]}, and {file} has nothing for that")
    digest, pairs = sha256(), {}
    for name, stored in sorted(modules.items()):
        rank, scale = config.rank(name), config.scale(name)
        _check(name, stored, rank, fit, file)
        a, b = stored["A"].to(fit.dtype, copy=True), (stored["B"].float() * scale).to(fit.dtype)
        if not (a.isfinite().all() and b.isfinite().all()):
            raise SetupError(f"{file} has values for {name} that are not finite in {fit.dtype}")
        digest.update(f"{name} {rank} {scale!r}".encode())
        for factor in (stored["A"], stored["B"]):
            digest.update(str(factor.dtype).encode())
            digest.update(factor.flatten().view(torch.uint8).numpy().data)
        if share := fit.shares.get(name):
            own = a[:, share.columns.start : share.columns.stop], share.take_rows(b)
            pairs[name] = Pair(*(own if share.is_whole else map(torch.clone, own)))
    return digest.hexdigest()[:32], pairs


def _snapshot(file: Path) -> dict[str, Tensor]:
    """From a copy in memory: a mapped file that a trainer cuts short meanwhile would end the process."""
    with memory_file("adapter") as copy:
        path = shutil.copyfile(file, Path(f"/proc/self/fd/{copy.fileno()}"))
        try:
            return safe_tensors(path)
        except SetupError:
            raise SetupError(f"{file} is not a whole safetensors file: copy or save it again") from None


def _by_module(tensors: dict[str, Tensor], fit: Fit, file: Path) -> dict[str, dict[str, Tensor]]:
    modules: dict[str, dict[str, Tensor]] = {}
    for key, tensor in tensors.items():
        if not ((match := KEY.fullmatch(key)) and match[1] in fit.shapes):
            kinds = ", ".join(sorted({re.sub(r".*layers\.\d+\.", "", name) for name in fit.shapes}))
            raise SetupError(
                f"{file} has {key:.200}: {OTHER_MODEL}, or for a module that cannot be adapted. "
                f"Those that can are the layers' {kinds}"
            )
        modules.setdefault(match[1], {})[match[2]] = tensor
    if not modules:
        raise SetupError(f"{file} holds no tensor")
    return modules


def _check(name: str, stored: dict[str, Tensor], rank: int, fit: Fit, file: Path) -> None:
    if len(stored) < 2 or any(factor.dim() != 2 or factor.dtype not in FLOATS for factor in stored.values()):
        raise SetupError(f"{file} must have two matrices of floats for {name}, lora_A and lora_B")
    (a_rank, inputs), (outputs, b_rank) = stored["A"].shape, stored["B"].shape
    if (outputs, inputs) != fit.shapes[name]:
        raise SetupError(f"{OTHER_MODEL}: its {name} is {(outputs, inputs)}, and here {fit.shapes[name]}")
    if not a_rank == b_rank == rank:
        raise SetupError(f"{file} has the ranks {a_rank} and {b_rank} for {name}, and its config says {rank}")
    if rank > fit.most_rank:
        raise SetupError(
            f"the adapter has rank {rank}, and slots hold {fit.most_rank}: "
            "raise `engine.loraRank` (--lora-rank)"
        )
