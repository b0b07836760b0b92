"""The weights and the pool of pages as memory: filling it, giving it up and taking it again.

Every tensor keeps its identity throughout. Only its storage comes and goes, so the layers need not know.
"""

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import NamedTuple

import torch
import xxhash
from torch import Tensor

from tandem.config.errors import SetupError
from tandem.layers.parts import Parts
from tandem.models.pooled import renamed
from tandem.runner.adapters import AdapterStore
from tandem.runner.media import Encoded
from tandem.weights import checkpoint
from tandem.weights.identity import weights_digest
from tandem.weights.sharded import Sharded, layout, read_sharded, save_sharded, views


class Stored(NamedTuple):
    """A checkpoint's tensors under the model's names, mapped and not yet read."""

    tensors: dict[str, Tensor]
    digest: str
    sharded: Sharded | None = None

    def copy_to(
        self,
        targets: Mapping[str, Tensor],
        progress: Callable[[float], None],
        readers: Mapping[str, checkpoint.Read] | None = None,
    ) -> None:
        buffers, places = layout(targets)
        if self.sharded and self.sharded.manifest.tensors == places:
            checkpoint.fill(buffers, self.sharded.buffers, progress)
        else:
            checkpoint.fill(targets, self.tensors, progress, readers)


def fill_parts(parts: Parts, stored: Stored, progress: Callable[[float], None] = lambda _: None) -> None:
    if parts.device.type == "cuda":
        torch.cuda.synchronize()  # the readers' streams write into memory that this one may have used
    stored.copy_to(parts.targets, progress, parts.readers)


def open_checkpoint(folder: Path, targets: Mapping[str, Tensor], may_unpickle: bool = True) -> Stored:
    if sharded := read_sharded(folder):
        return Stored(sharded.tensors(), sharded.manifest.digest, sharded)
    files = checkpoint.weight_files(folder)
    if not may_unpickle and any(map(checkpoint.is_pickled, files)):
        raise SetupError(f"{folder} holds pickled weights, which no update reads: save them as safetensors")
    stored = checkpoint.stored_tensors(files)
    return Stored(renamed(stored, targets), weights_digest(stored))


class Origin(NamedTuple):
    """The checkpoint that a worker started from."""

    folder: Path
    digest: str
    unused: frozenset[str]  # tensors that it has and the model does without
    meaning: str  # all beside the weights that decides what a page's bytes mean
    draft: str = ""  # names the draft model, if pages hold its keys and values too


class Residence:
    def __init__(
        self,
        parts: Parts,
        pool: Tensor,
        origin: Origin,
        page_shape: tuple[int, ...] = (),
        pages: Tensor | None = None,
    ) -> None:
        """`page_shape` is that of a whole page, where `pool` has only a piece of each.

        pages: [pages, values], where each has a draft model's keys and values after those in `pool`
        """
        self.pages = (pool.flatten(1) if pages is None else pages).view(torch.uint8)
        self.draft_pages = self.pages[:, pool[0].nbytes :]
        self.page_shape = page_shape or tuple(pool.shape[1:])
        self.parts, self.pool, self.digest = parts, pool, origin.digest
        self.unused = origin.unused | {"lm_head.weight"}  # a trainer sends it even where it is tied
        self.busy = False  # a command is at work on it
        self.encoded: Encoded | None = None  # of a model that sees: results of the weights, beside pages
        self.adapters: AdapterStore | None = None  # their slots stay when the rest is released
        self._origin = origin
        self._pool_bytes = pool.untyped_storage().nbytes()
        self._buffers, self._places = layout(parts.targets)
        self._parked: dict[str, Tensor] = {}  # the buffers, on the host

    @property
    def fingerprint(self) -> str:
        own, draft = self.model_fingerprint, self._origin.draft
        return (
            xxhash.xxh3_128_hexdigest(f"{own} {draft} {self.draft_pages.shape[1]}".encode()) if draft else own
        )

    @property
    def model_fingerprint(self) -> str:
        """Without the draft model, so the same on all of a worker's ranks."""
        return xxhash.xxh3_128_hexdigest(f"{self.digest} {self._origin.meaning} {self.page_shape}".encode())

    @property
    def released(self) -> bool:
        return bool(self._parked)

    def weights(self) -> dict[str, Tensor]:
        """By their names in a checkpoint, wherever they are now."""
        return views(self._parked, self._places) if self._parked else self.parts.targets

    def require_exact_weights(self, action: str) -> None:
        if name := self.parts.format.name:
            raise SetupError(
                f"the model is quantised with {name}, and only unquantised weights can be {action}"
            )

    def save(self, folder: Path) -> None:
        self.require_exact_weights("saved")
        save_sharded(self.weights(), self.digest, self._origin.folder, folder)

    def release(self, drop_graphs: Callable[[], None]) -> None:
        """Move the weights to the host and drop the pages. Nothing may use either until `retake`."""
        self.synchronize()
        self._parked = {name: buffer.to("cpu", copy=True) for name, buffer in self._buffers.items()}
        drop_graphs()
        if self.encoded:
            self.encoded.forget()
        self._free()

    def retake(self) -> None:
        """Raises `RuntimeError`, and stays released, if the memory is not there."""
        try:
            for name, copy in self._parked.items():
                _resize(self._buffers[name], copy.nbytes)
            _resize(self.pool, self._pool_bytes)
        except RuntimeError:
            self._free()
            raise
        for name, copy in self._parked.items():
            self._buffers[name].copy_(copy)
        if self.pool.is_cuda:
            self.pages.zero_()  # as at the start
        self._parked = {}

    def synchronize(self) -> None:
        if self.pool.is_cuda:
            torch.cuda.synchronize()

    def _free(self) -> None:
        for tensor in (self.pool, *self._buffers.values()):
            _resize(tensor, 0)
        if self.pool.is_cuda:
            torch.cuda.empty_cache()


def _resize(tensor: Tensor, size: int) -> None:
    storage = tensor.untyped_storage()
    if storage.resizable():  # one on a CPU that numpy has looked at is not, and stays
        storage.resize_(size)
