"""What an encoder of pixels is, and the layers that all of them use.

Encoders run op by op, whole on every rank, and in the model's type whatever the language model's format.
None waits for the device: all that shapes their work is known on the host.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Protocol

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional
from torch.nn.attention import sdpa_kernel

from tandem.config.errors import SetupError
from tandem.layers.bidirectional import KERNELS
from tandem.layers.parts import Parts
from tandem.protocol.media import Pixels, Sight

ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "gelu": functional.gelu,
    "gelu_pytorch_tanh": partial(functional.gelu, approximate="tanh"),
    "quick_gelu": lambda x: x.mul_((1.702 * x).sigmoid_()),
}


class Encoder(Protocol):
    sight: Sight
    working_values: int  # about the most activations that a call holds

    def __call__(self, pieces: Sequence[Pixels]) -> Sequence[Tensor]:
        """[tokens, the language model's width] for each. Together they have at most `MAX_PIECE_TOKENS`."""


def activation(name: str) -> Callable[[Tensor], Tensor]:
    if name not in ACTIVATIONS:
        raise SetupError(f"the encoder's activation {name!r} is not supported, only {', '.join(ACTIVATIONS)}")
    return ACTIVATIONS[name]


def upload(values: np.ndarray, device: torch.device) -> Tensor:
    """Through pinned memory: a copy from pageable memory could wait for the step that is running."""
    host = torch.empty(
        values.shape, dtype=getattr(torch, values.dtype.name), pin_memory=device.type == "cuda"
    )
    host.numpy()[...] = values
    return host.to(device, non_blocking=True)


def normalised(pixels: Pixels, like: Tensor) -> Tensor:
    """[tiles or frames, height, width, 3], on the device and in the type of `like`."""
    data = upload(np.frombuffer(pixels.data, np.uint8).reshape(*pixels.shape, 3), like.device)
    mean, std = upload(np.array([pixels.mean, pixels.std], np.float32), like.device)
    return (data - mean).div_(std).to(like.dtype)


def attend(qkv: Tensor, causal: bool = False) -> Tensor:
    """Within each run: [runs, tokens, 3, heads, head_dim] -> [runs, tokens, heads * head_dim]."""
    q, k, v = qkv.permute(2, 0, 3, 1, 4)
    with sdpa_kernel(KERNELS):
        return functional.scaled_dot_product_attention(q, k, v, is_causal=causal).transpose(1, 2).flatten(2)


class Dense:
    """One product for the checkpoint's matrices in `names`, side by side."""

    def __init__(self, parts: Parts, names: str | list[str], inputs: int, outputs: int, bias: bool = True):
        names = [names] if isinstance(names, str) else names
        self.weight = parts.empty(len(names) * outputs, inputs)
        self.bias = parts.empty(len(names) * outputs) if bias else None
        for suffix, joined in (("weight", self.weight), ("bias", self.bias)):
            for name, place in zip(names, () if joined is None else joined.split(outputs), strict=False):
                parts.want(f"{name}.{suffix}", place)

    def __call__(self, x: Tensor) -> Tensor:
        return functional.linear(x, self.weight, self.bias)


class LayerNorm:
    def __init__(self, parts: Parts, name: str, width: int, eps: float) -> None:
        self._weight, self._bias = (parts.tensor(f"{name}.{part}", width) for part in ("weight", "bias"))
        self._eps = eps

    def __call__(self, x: Tensor) -> Tensor:
        return functional.layer_norm(x, self._weight.shape, self._weight, self._bias, self._eps)


class Mlp:
    def __init__(
        self, parts: Parts, names: tuple[str, str], widths: tuple[int, int, int], act: str, bias: bool = True
    ) -> None:
        self._up = Dense(parts, names[0], *widths[:2], bias)
        self._down = Dense(parts, names[1], *widths[1:], bias)
        self._act = activation(act)

    def __call__(self, x: Tensor) -> Tensor:
        return self._down(self._act(self._up(x)))
