"""New weights on their way in. All that can be wrong with them is found before the first is copied."""

import os
from collections.abc import Mapping
from pathlib import Path
from time import monotonic
from typing import BinaryIO

import torch
import xxhash
from torch import Tensor

from tandem.config.errors import SetupError
from tandem.config.memory_file import memory_file
from tandem.models.pooled import renamed
from tandem.runner.residence import Residence, Stored, open_checkpoint
from tandem.weights import checkpoint

ABANDONED_SECONDS = 600  # after so long with no word of an update, another may take its place
HEADER_BYTES = 100 << 20  # safetensors' own limit
HASHED_BYTES = 8 << 20  # at a time


class Update:
    def __init__(self, name: str, residence: Residence) -> None:
        """Raises `SetupError`."""
        residence.require_exact_weights("updated")
        self.name, self.touched_at = name, monotonic()
        self.staged: Stored | None = None
        self._residence = residence
        self._file: BinaryIO | None = None

    @property
    def abandoned(self) -> bool:
        return monotonic() > self.touched_at + ABANDONED_SECONDS

    def append(self, data: bytes) -> None:
        """Raises `SetupError`."""
        if self._file is None:
            self._file = memory_file("weights")
        most = 4 * sum(target.numel() for target in self._residence.parts.targets.values())
        if self._file.tell() + len(data) > 2 * most + HEADER_BYTES:  # a tied matrix may come twice
            raise SetupError("the tensors are larger than the whole model")
        self._file.write(data)

    def stage(self, path: str | None) -> None:
        """It reads every byte, so call it on a thread. Raises `SetupError`."""
        residence = self._residence
        targets = residence.parts.targets
        if path is None:
            stored = self._received()
        else:  # nothing that a request names is unpickled, not even by torch's restricted reader
            stored = open_checkpoint(existing_folder(path), targets, may_unpickle=False)
        if unknown := sorted(stored.tensors.keys() - targets.keys() - residence.unused):
            raise SetupError(
                f"the model has no tensor {unknown[0]:.200}: use the names in its checkpoint's files"
            )
        tensors = {name: tensor for name, tensor in stored.tensors.items() if name in targets}
        if not tensors:
            raise SetupError("the update holds none of the model's weights")
        wanted = tensors if path is None else targets
        shapes = {name: torch.empty(targets[name].shape, device="meta") for name in wanted}
        checkpoint.fill(shapes, tensors, lambda _: None, self._readers(stored))  # checks, and copies nothing
        # Unlike a checkpoint's first digest, this one covers every byte: an update may change only a few.
        digest = _digest(tensors, "" if len(tensors) == len(targets) else residence.digest)
        self.staged = Stored(tensors, digest, stored.sharded)

    def commit(self) -> None:
        """No step may be under way. If it raises, the weights are a mixture."""
        assert self.staged
        residence = self._residence
        residence.synchronize()
        if residence.encoded:
            residence.encoded.forget()
        weights = residence.weights()
        changed = {name: weights[name] for name in weights if name in self.staged.tensors}
        self.staged.copy_to(changed, lambda _: None, self._readers(self.staged))
        residence.digest = self.staged.digest

    def close(self) -> None:
        if self._file:
            self._file.close()
        self._file = self.staged = None

    def _readers(self, stored: Stored) -> Mapping[str, checkpoint.Read] | None:
        """A sharded checkpoint's tensors have their targets' shapes already."""
        return None if stored.sharded else self._residence.parts.readers

    def _received(self) -> Stored:
        if self._file is None:
            raise SetupError("the update is empty: send a safetensors file")
        self._file.flush()
        try:
            tensors = checkpoint.safe_tensors(Path(f"/proc/self/fd/{self._file.fileno()}"))
        except SetupError:
            raise SetupError(
                "the tensors are not a whole safetensors file, and no other format is read"
            ) from None
        return Stored(renamed(tensors, self._residence.parts.targets), "")


def existing_folder(path: str) -> Path:
    if not (os.path.isabs(path) and os.path.isdir(path)):
        raise SetupError(f"{path!r:.200} is not the absolute path of a folder that this worker sees")
    return Path(path)


def _digest(tensors: Mapping[str, Tensor], base: str) -> str:
    digest = xxhash.xxh3_128(base.encode())
    for name, tensor in sorted(tensors.items()):
        digest.update(f"{name}{tensor.dtype}".encode())
        for piece in tensor.reshape(-1).view(torch.uint8).split(HASHED_BYTES):
            digest.update(piece.numpy().data)
    return digest.hexdigest()
