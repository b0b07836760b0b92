"""The fastest attention backend that serves a model on its device."""

import importlib.util
import logging
from collections.abc import Callable
from typing import Protocol

import torch
from torch import Tensor

from tandem.config.engine import EngineSettings
from tandem.config.errors import SetupError
from tandem.layers.backends import flashinfer
from tandem.layers.backends.base import Backend
from tandem.layers.backends.plain import PlainBackend
from tandem.layers.backends.triton import TritonBackend
from tandem.layers.parts import Parts
from tandem_kernels.rows import Inputs, Rows
from tandem_kernels.suite import TORCH

log = logging.getLogger(__name__)


class State(Protocol):
    """What a backend needs of the runner's state on the device."""

    rows: Rows
    inputs: Inputs

    def words(self, count: int) -> Tensor: ...


def choose_backend(
    parts: Parts, state: State, page_size: int, settings: EngineSettings, progress: Callable[[str], None]
) -> Backend:
    if settings.attention == "torch" or parts.kernels is TORCH:
        return PlainBackend(state.rows.pages)
    shape = parts.attentions[0].shape
    ours = TritonBackend(shape, page_size, state.rows, state.inputs, state.words)
    if settings.attention == "triton":
        return ours
    context, softmaxes = state.rows.tokens.shape[1], [layer.softmax for layer in parts.attentions]
    if importlib.util.find_spec("flashinfer") is None:
        obstacle = "it is not installed"
    elif parts.dtype not in flashinfer.DTYPES or shape.head_dim not in flashinfer.HEAD_DIMS:
        obstacle = f"it has no kernel for {parts.dtype} and heads of {shape.head_dim}"
    elif any(cap or (window or context) < context for _, window, cap in softmaxes):
        obstacle = "the model has sliding windows or capped scores"
    else:
        try:
            progress("preparing FlashInfer (minutes the first time; `tandem warmup` does it ahead)")
            flashinfer.build(
                torch.cuda.get_device_capability(parts.device)[0], [parts.dtype], [shape.head_dim]
            )
            return flashinfer.FlashInferBackend(ours, shape, page_size, parts.dtype, parts.device)
        except (ImportError, RuntimeError, OSError) as error:
            obstacle = f"its kernels did not build ({str(error).strip().partition(chr(10))[0]})"
    if settings.attention == "flashinfer":
        raise SetupError(
            f"FlashInfer cannot be used, as {obstacle}: leave `engine.attention` (--attention) out"
        )
    log.warning("Triton attention serves in place of FlashInfer, as %s", obstacle)
    return ours
