"""The weights and the pool of pages as memory: filling it, giving it up and taking it again.

Every tensor keeps its identity throughout. Only its storage comes and goes, so the layers need not know.
"""

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import NamedTuple

import torch
import xxhash
from torch import Tensor

from tandem.layers.parts import Parts
from tandem.models.pooled import renamed
from tandem.weights import checkpoint
from tandem.weights.identity import weights_digest
from tandem.weights.sharded import Sharded, layout, read_sharded


class Stored(NamedTuple):
    """A checkpoint's tensors under the model's names, mapped and not yet read."""

    tensors: dict[str, Tensor]
    digest: str
    sharded: Sharded | None = None

    def copy_to(self, targets: Mapping[str, Tensor], progress: Callable[[float], None]) -> None:
        buffers, places = layout(targets)
        if self.sharded and self.sharded.manifest.tensors == places:
            checkpoint.fill(buffers, self.sharded.buffers, progress)
        else:
            checkpoint.fill(targets, self.tensors, progress)


def open_checkpoint(folder: Path, targets: Mapping[str, Tensor]) -> Stored:
    if sharded := read_sharded(folder):
        return Stored(sharded.tensors(), sharded.manifest.digest, sharded)
    stored = checkpoint.stored_tensors(checkpoint.weight_files(folder))
    return Stored(renamed(stored, targets), weights_digest(stored))


class Residence:
    def __init__(self, parts: Parts, pool: Tensor, folder: Path, digest: str, meaning: str) -> None:
        """`meaning` is all beside the weights that decides what a page's bytes mean."""
        self.parts, self.pool, self.folder, self.digest = parts, pool, folder, digest
        self._meaning = meaning
        self._pool_bytes = pool.untyped_storage().nbytes()
        self._parked: list[tuple[Tensor, Tensor]] = []  # (buffer, its copy on the host)

    @property
    def fingerprint(self) -> str:
        return xxhash.xxh3_128_hexdigest(
            f"{self.digest} {self._meaning} {tuple(self.pool.shape[1:])}".encode()
        )

    @property
    def released(self) -> bool:
        return bool(self._parked)

    def release(self) -> None:
        """Move the weights to the host and drop the pages. Nothing may use either until `retake`."""
        self.synchronize()
        buffers, _ = layout(self.parts.targets)
        self._parked = [(buffer, buffer.to("cpu", copy=True)) for buffer in buffers.values()]
        self._free()

    def retake(self) -> None:
        """Raises `torch.OutOfMemoryError`, and stays released, if the memory is not there."""
        try:
            for buffer, copy in self._parked:
                _resize(buffer, copy.nbytes)
            _resize(self.pool, self._pool_bytes)
        except torch.OutOfMemoryError:
            self._free()
            raise
        for buffer, copy in self._parked:
            buffer.copy_(copy)
        if self.pool.is_cuda:
            self.pool.zero_()
        self._parked = []

    def synchronize(self) -> None:
        if self.pool.is_cuda:
            torch.cuda.synchronize()

    def _free(self) -> None:
        for tensor in (self.pool, *(buffer for buffer, _ in self._parked)):
            _resize(tensor, 0)
        if self.pool.is_cuda:
            torch.cuda.empty_cache()


def _resize(tensor: Tensor, size: int) -> None:
    storage = tensor.untyped_storage()
    if storage.resizable():  # one on a CPU that numpy has looked at is not, and stays
        storage.resize_(size)
