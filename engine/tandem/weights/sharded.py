"""Checkpoints that hold the weights as they lie in a worker's memory: converted, joined and interleaved.

Loading one is a few plain copies. The manifest says where each tensor lies, so a release that lays its
weights out otherwise can still read it.
"""

import shutil
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

import msgspec
import torch
from safetensors.torch import save_file
from torch import Tensor

from tandem.config.errors import SetupError
from tandem.weights.checkpoint import safe_tensors
from tandem.weights.source import TEXT_FILES, read_json

MANIFEST = "tandem-checkpoint.json"
FORMAT = 1
SHARD_BYTES = 2 << 30


class Place(msgspec.Struct, array_like=True):
    """A tensor as a view of a flat buffer, in elements."""

    buffer: str
    offset: int
    shape: list[int]
    strides: list[int]


class Manifest(msgspec.Struct):
    format: int
    digest: str  # of the weights that it was made from
    shards: list[str]
    tensors: dict[str, Place]


class Sharded(NamedTuple):
    manifest: Manifest
    buffers: dict[str, Tensor]

    def tensors(self) -> dict[str, Tensor]:
        try:
            return views(self.buffers, self.manifest.tensors)
        except (KeyError, RuntimeError, TypeError) as error:
            raise SetupError(
                f"{MANIFEST} does not match its shards ({error!r:.200}): save it again"
            ) from None


def layout(targets: Mapping[str, Tensor]) -> tuple[dict[str, Tensor], dict[str, Place]]:
    """The flat buffers that hold `targets`, each named after its first tensor, and each tensor's place."""
    buffers, places, names = {}, {}, dict[int, str]()
    for name, target in targets.items():
        storage = target.untyped_storage()
        buffer = names.setdefault(storage.data_ptr(), name)
        if buffer == name:
            buffers[name] = target.as_strided([storage.nbytes() // target.element_size()], [1], 0)
        places[name] = Place(buffer, int(target.storage_offset()), list(target.shape), list(target.stride()))
    return buffers, places


def views(buffers: Mapping[str, Tensor], places: Mapping[str, Place]) -> dict[str, Tensor]:
    """The reverse of `layout`."""
    return {name: _view(buffers[place.buffer], place) for name, place in places.items()}


def read_sharded(folder: Path) -> Sharded | None:
    """None for a checkpoint in transformers' format."""
    file = folder / MANIFEST
    if not file.is_file():
        return None
    raw = read_json(file)
    if raw.get("format") != FORMAT:
        found = f"{raw.get('format')!r:.20}"
        raise SetupError(f"{file} has format {found}, and this release reads {FORMAT}: upgrade Tandem")
    try:
        manifest = msgspec.convert(raw, Manifest)
    except msgspec.ValidationError as error:
        raise SetupError(f"cannot read {file}: {error}") from None
    shards = [safe_tensors(folder / shard) for shard in manifest.shards]
    return Sharded(manifest, {name: buffer for shard in shards for name, buffer in shard.items()})


def save_sharded(targets: Mapping[str, Tensor], digest: str, source: Path, folder: Path) -> None:
    """Write a new folder, whole or not at all, with the config and tokenizer of `source`."""
    if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        raise FileExistsError(f"{folder} exists already: name a new or empty folder")
    buffers, places = layout(targets)
    groups: list[dict[str, Tensor]] = [{}]
    for name, buffer in buffers.items():
        if groups[-1] and sum(held.nbytes for held in groups[-1].values()) + buffer.nbytes > SHARD_BYTES:
            groups.append({})
        groups[-1][name] = buffer
    shards = [f"model-tandem-{number:05}.safetensors" for number in range(1, len(groups) + 1)]

    folder.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=f".{folder.name}.", dir=folder.parent) as scratch:
        draft = Path(scratch, "draft")
        draft.mkdir()
        for pattern in [*TEXT_FILES, "*_Pooling/config.json"]:
            for file in source.glob(pattern):
                if file.is_file() and not file.name.endswith(".index.json"):
                    (copy := draft / file.relative_to(source)).parent.mkdir(exist_ok=True)
                    shutil.copyfile(file, copy)
        for shard, group in zip(shards, groups, strict=True):
            save_file(
                {name: buffer.to(torch.device("cpu"), copy=True) for name, buffer in group.items()},
                draft / shard,
            )
        (draft / MANIFEST).write_bytes(msgspec.json.encode(Manifest(FORMAT, digest, shards, places)))
        draft.replace(folder)


def _view(buffer: Tensor, place: Place) -> Tensor:
    last = place.offset + sum(
        (size - 1) * stride for size, stride in zip(place.shape, place.strides, strict=False)
    )
    if not 0 <= place.offset <= last < buffer.numel():  # its storage may be the whole file
        raise KeyError(place.buffer)
    return buffer.as_strided(place.shape, place.strides, int(buffer.storage_offset()) + place.offset)
