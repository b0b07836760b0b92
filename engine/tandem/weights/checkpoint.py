"""Reading a checkpoint into tensors that a model has set aside, in parallel and with no copy of the whole."""

import threading
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from tandem.config.errors import SetupError
from tandem.weights.gguf.folder import LINK
from tandem.weights.gguf.tensors import gguf_tensors
from tandem.weights.names import usual_name
from tandem.weights.pickled import pickled_tensors
from tandem.weights.source import PICKLE, PICKLE_INDEX, SAFETENSORS, SAFETENSORS_INDEX, indexed_files

READERS = 8
PIECE_BYTES = 32 << 20
PACKED_WEIGHTS = ("qweight", "weight_packed")  # what quantisers store in place of `weight`

Read = Callable[[Mapping[str, Tensor]], Tensor]  # from a checkpoint's tensors to the values of one target


def weight_files(folder: Path) -> list[Path]:
    files = _named_files(folder)
    if not files:
        raise SetupError(
            f"{folder} holds no .safetensors file or pytorch_model.bin: Tandem reads those, and GGUF files"
        )
    if missing := [file.name for file in files if not file.is_file()]:
        raise SetupError(
            f"{folder} lacks {', '.join(missing)}, which its index lists: copy or fetch it again"
        )
    return files


def fetched_files(folder: Path) -> list[Path]:
    """The same, for a look ahead: none until all are there, and none for GGUF, whose config says it all."""
    files = _named_files(folder)
    return files if all(file.is_file() and file.name != LINK for file in files) else []


def _named_files(folder: Path) -> list[Path]:
    """Any safetensors win over a pickle, which may be a stale copy."""
    if (folder / LINK).exists():
        return [folder / LINK]
    if (folder / SAFETENSORS_INDEX).is_file():
        return [folder / name for name in indexed_files(folder / SAFETENSORS_INDEX)]
    others = (file for file in folder.glob("*.safetensors") if not file.name.startswith("adapter"))
    if files := sorted(folder.glob(SAFETENSORS)) or sorted(others):
        return files
    if (folder / PICKLE).is_file():
        return [folder / PICKLE]
    if (folder / PICKLE_INDEX).is_file():
        return [folder / name for name in indexed_files(folder / PICKLE_INDEX)]
    return []


def is_pickled(file: Path) -> bool:
    return file.suffix == ".bin"


def stored_tensors(files: list[Path]) -> dict[str, Tensor]:
    """Every tensor of the files by name, as a view of a memory map wherever its format allows."""
    tensors: dict[str, Tensor] = {}
    for file in files:
        if file.name == LINK:
            tensors |= gguf_tensors(file)
        else:
            tensors |= pickled_tensors(file) if is_pickled(file) else safe_tensors(file)
    return tensors


def safe_tensors(file: Path) -> dict[str, Tensor]:
    """Whatever its name says, it is read as safetensors."""
    try:
        with safe_open(file, "pt") as stored:
            return {name: stored.get_tensor(name) for name in stored.keys()}  # noqa: SIM118
    except (SafetensorError, OSError) as error:
        raise SetupError(f"cannot read {file} ({error}): copy or fetch it again") from None


def has_own_head(folder: Path) -> bool:
    """Whether it stores an output matrix that differs from the embedding, as merges of tied models may."""
    stored = stored_tensors(fetched_files(folder))
    stored = {usual_name(name): tensor for name, tensor in stored.items()}
    head, embedding = stored.get("lm_head.weight"), stored.get("model.embed_tokens.weight")
    return head is not None and embedding is not None and not head.equal(embedding)


def untie_own_head(config: Any, folder: Path) -> None:
    """As transformers has it, a stored output matrix wins over a config that ties it to the embedding."""
    if getattr(config, "tie_word_embeddings", False) and has_own_head(folder):
        config.tie_word_embeddings = False


class Renamed(Mapping[str, Tensor]):
    """A checkpoint's tensors, looked up by the names that a model inside it uses."""

    def __init__(self, stored: Mapping[str, Tensor], rename: Callable[[str], str]) -> None:
        self._stored, self._rename = stored, rename

    def __getitem__(self, name: str) -> Tensor:
        return self._stored[self._rename(name)]

    def __iter__(self) -> Iterator[str]:
        return iter(self._stored)

    def __len__(self) -> int:
        return len(self._stored)


def stored_tensor(stored: Mapping[str, Tensor], name: str, shape: Sequence[int]) -> Tensor:
    """An unquantised tensor that the model's config calls for."""
    if name not in stored:
        for packed in (name.removesuffix("weight") + end for end in PACKED_WEIGHTS):
            if packed in stored:
                raise SetupError(
                    f"the checkpoint has the quantised {packed}, and its config.json does not say how: "
                    "give it a `quantization_config` with the `quant_method`"
                )
        raise SetupError(f"the checkpoint lacks the tensor {name}, which its config.json calls for")
    source = stored[name]
    if source.dim() == len(shape) + 1 > 2 and source.shape[-3] == 2 and source.shape[-2] * 2 == shape[-2]:
        source = source.flatten(-3, -2)  # a sharded checkpoint has stacked gate and up rows as two halves
    if list(source.shape) != list(shape) or not source.is_floating_point() or source.element_size() < 2:
        raise SetupError(
            f"the checkpoint's {name} is {source.dtype} {list(source.shape)}, "
            f"but its config.json calls for unquantised {list(shape)}"
        )
    return source


def fill(
    targets: Mapping[str, Tensor],
    stored: Mapping[str, Tensor],
    progress: Callable[[float], None],
    readers: Mapping[str, Read] | None = None,
) -> None:
    """Copy into each target the stored tensor of its name, or its reader's result, converting the type.

    Reports the share done. What a reader makes is dropped as soon as it is copied.
    """
    device = next(iter(targets.values())).device
    copy = _PinnedCopier(device) if device.type == "cuda" else Tensor.copy_

    def read_and_copy(target: Tensor, read: Read) -> None:
        for piece in _pieces(target, read(stored)):
            copy(*piece)

    jobs: list[Callable[[], object]] = []
    for name, target in targets.items():
        if readers and name in readers:
            jobs.append(partial(read_and_copy, target, readers[name]))
            continue
        shape = target.shape
        if name in stored and target.dim() > stored[name].dim() > 1:
            shape = target.to("meta").flatten(-3, -2).shape
        jobs += [partial(copy, *piece) for piece in _pieces(target, stored_tensor(stored, name, shape))]

    # Or each reader that rounds or unpacks would start a team of threads, and they would fight for the cores.
    team = torch.get_num_threads()
    threads = ThreadPoolExecutor(READERS, initializer=torch.set_num_threads, initargs=(1,))
    try:
        for done, _ in enumerate(threads.map(lambda job: job(), jobs), 1):
            progress(done / len(jobs))
    finally:
        threads.shutdown(cancel_futures=True)
        torch.set_num_threads(team)  # threads that start later take the last number that was set


def _pieces(target: Tensor, source: Tensor) -> Iterable[tuple[Tensor, Tensor]]:
    source = source.reshape(target.shape)  # stacked gate and up rows go to their places half by half
    if not (target.dim() and target.numel()):
        return [(target, source)] if target.numel() else []
    rows = max(1, PIECE_BYTES // source[0].nbytes)
    return zip(target.split(rows), source.split(rows), strict=True)


class _PinnedCopier(threading.local):
    """Each thread moves its pieces through a pinned buffer and a stream of its own."""

    def __init__(self, device: torch.device) -> None:
        torch.cuda.set_device(device)  # or leaving the stream would give this process a context on GPU 0
        self._stream = torch.cuda.Stream(device)
        self._buffer = torch.empty(PIECE_BYTES, dtype=torch.uint8, pin_memory=True)

    def __call__(self, target: Tensor, source: Tensor) -> None:
        if source.nbytes > len(self._buffer):  # a piece is at least a row, and a row may be a whole expert
            self._buffer = torch.empty(source.nbytes, dtype=torch.uint8, pin_memory=True)
        pinned = self._buffer[: source.nbytes]
        # Through numpy, because torch would start a team of threads in each of ours.
        pinned.numpy()[:] = source.contiguous().view(-1).view(torch.uint8).numpy()
        with torch.cuda.stream(self._stream):
            target.copy_(pinned.view(source.dtype).view(source.shape), non_blocking=True)
        self._stream.synchronize()
