"""The shape and type of a page: [layers, planes, kv heads, rows, width]. See `tandem_kernels.cache`."""

import math
from typing import NamedTuple

import torch

from tandem.config.engine import EngineSettings
from tandem.config.errors import SetupError
from tandem.layers.latent import LatentAttention
from tandem.layers.parts import Parts
from tandem_kernels.cache import fp8_rows


class PageLayout(NamedTuple):
    shape: tuple[int, ...]
    dtype: torch.dtype

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize


def page_layout(parts: Parts, page_size: int, settings: EngineSettings) -> PageLayout:
    planes, kv_heads, width = parts.attentions[0].cache_shape
    rows, dtype = page_size, parts.dtype
    if settings.kv_cache_dtype == "fp8":
        rows, dtype = fp8_rows(page_size, width), torch.uint8
    return PageLayout((len(parts.attentions), planes, kv_heads, rows, width), dtype)


def check_cache_type(parts: Parts, settings: EngineSettings) -> None:
    if settings.kv_cache_dtype == "fp8" and any(isinstance(a, LatentAttention) for a in parts.attentions):
        raise SetupError(
            "a model with latent attention has no FP8 cache: "
            "leave `engine.kvCacheDtype` (--kv-cache-dtype) out"
        )
