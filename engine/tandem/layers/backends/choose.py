"""The fastest attention backend that serves a model on its device."""

import importlib.util
import logging
from collections.abc import Callable
from typing import Protocol, TypeVar

import torch
from torch import Tensor

from tandem.config.engine import EngineSettings
from tandem.config.errors import SetupError
from tandem.layers.backends import flashinfer, flashinfer_latent
from tandem.layers.backends.base import Backend
from tandem.layers.backends.latent import TORCH_PIECES, TRITON_PIECES, AbsorbedTriton, LatentBackend
from tandem.layers.backends.plain import PlainBackend
from tandem.layers.backends.triton import TritonBackend
from tandem.layers.latent import LatentAttention
from tandem.layers.parts import Parts
from tandem_kernels.rows import Inputs, Rows
from tandem_kernels.suite import TORCH

log = logging.getLogger(__name__)
T = TypeVar("T")
Progress = Callable[[str], None]


class State(Protocol):
    """What a backend needs of the runner's state on the device."""

    rows: Rows
    inputs: Inputs

    def words(self, count: int) -> Tensor: ...


def choose_backend(
    parts: Parts, state: State, page_size: int, settings: EngineSettings, progress: Progress
) -> Backend:
    plain = settings.attention == "torch" or parts.kernels is TORCH
    first, pages = parts.attentions[0], state.rows.pages
    reference = PlainBackend(pages, state.inputs if settings.speculate else None)
    if not isinstance(first, LatentAttention):
        return reference if plain else _paged(parts, state, page_size, settings, progress)

    shape, room = first.latent_shape, len(state.inputs.tokens)
    if plain:
        return LatentBackend(reference, TORCH_PIECES, shape, pages, room)
    heads = first.shape._replace(head_dim=shape.rank)
    absorbed = AbsorbedTriton(heads, page_size, state.rows, state.inputs, state.words)
    pieces = _from_flashinfer(
        lambda capability: flashinfer_latent.pieces(capability, shape, parts.dtype, parts.device),
        flashinfer_latent.obstacle(shape, parts.dtype),
        parts.device,
        settings,
        progress,
    )
    return LatentBackend(absorbed, pieces or TRITON_PIECES, shape, pages, room)


def _paged(
    parts: Parts, state: State, page_size: int, settings: EngineSettings, progress: Progress
) -> Backend:
    shape, context = parts.attentions[0].shape, state.rows.tokens.shape[1]
    ours = TritonBackend(shape, page_size, state.rows, state.inputs, state.words)
    kinds = {flashinfer.kind_of(layer.softmax, context) for layer in parts.attentions}
    sinks = any(layer.softmax.sinks is not None for layer in parts.attentions)
    obstacle = None
    if parts.dtype not in flashinfer.DTYPES or shape.head_dim not in flashinfer.HEAD_DIMS:
        obstacle = f"it has no kernel for {parts.dtype} and heads of {shape.head_dim}"
    elif settings.kv_cache_dtype == "fp8":
        obstacle = "it does not read the scales of an FP8 cache"
    elif any(kind.chunked and (kind.window or 0) % page_size for kind in kinds):
        obstacle = "the model's chunked window is no whole number of pages"
    elif settings.attention == "auto" and (sinks or kinds != {flashinfer.Kind()}):
        obstacle = "the model has windows, sinks or capped scores, and `engine.attention` does not ask for it"

    def make(capability: int) -> Backend:
        flashinfer.build(capability, [parts.dtype], [shape.head_dim], kinds)
        return flashinfer.FlashInferBackend(ours, shape, page_size, parts.dtype, parts.device, kinds, context)

    return _from_flashinfer(make, obstacle, parts.device, settings, progress) or ours


def _from_flashinfer(
    make: Callable[[int], T],
    obstacle: str | None,
    device: torch.device,
    settings: EngineSettings,
    progress: Progress,
) -> T | None:
    """What `make` gives for the GPU's compute capability, or None where Triton is to serve."""
    if settings.attention == "triton":
        return None
    if importlib.util.find_spec("flashinfer") is None:
        obstacle = "it is not installed"
    elif not obstacle:
        try:
            progress("preparing FlashInfer (minutes the first time; `tandem warmup` does it ahead)")
            return make(torch.cuda.get_device_capability(device)[0])
        except (ImportError, RuntimeError, OSError) as error:
            obstacle = f"its kernels did not build ({str(error).strip().partition(chr(10))[0]})"
    if settings.attention == "flashinfer":
        raise SetupError(
            f"FlashInfer cannot be used, as {obstacle}: leave `engine.attention` (--attention) out"
        )
    log.warning("Triton attention serves in place of FlashInfer, as %s", obstacle)
    return None
