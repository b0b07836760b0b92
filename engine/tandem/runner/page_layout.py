"""The shape and type of a page: [layers, planes, kv heads, rows, width]. See `tandem_kernels.cache`."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from tandem.config.engine import EngineSettings
from tandem.config.errors import SetupError
from tandem.layers.latent import LatentAttention
from tandem.layers.parts import Parts
from tandem_kernels.cache import fp8_rows


class PageLayout(NamedTuple):
    shape: tuple[int, ...]
    dtype: torch.dtype

    @property
    def values(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        return self.values * self.dtype.itemsize


def page_layout(parts: Parts, page_size: int, settings: EngineSettings, layers: int = 0) -> PageLayout:
    """Of a page with so many layers, or with all."""
    planes, kv_heads, width = parts.attentions[0].cache_shape
    rows, dtype = page_size, parts.dtype
    if settings.kv_cache_dtype == "fp8":
        rows, dtype = fp8_rows(page_size, width), torch.uint8
    return PageLayout((layers or len(parts.attentions), planes, kv_heads, rows, width), dtype)


def allocate_pages(
    count: int, layouts: Sequence[PageLayout], device: torch.device
) -> tuple[Tensor, list[Tensor]]:
    """Pages that hold each layout in turn: [pages, values], and the view of each, [pages, *its shape]."""
    # FlashInfer may load past a request's last key, so a GPU's pages start finite. A CPU's stay untouched.
    allocate, sizes = torch.zeros if device.type == "cuda" else torch.empty, [each.values for each in layouts]
    pages = allocate(count, sum(sizes), dtype=layouts[0].dtype, device=device)
    return pages, [
        part.unflatten(1, each.shape) for part, each in zip(pages.split(sizes, 1), layouts, strict=True)
    ]


def check_cache_type(parts: Parts, settings: EngineSettings) -> None:
    if settings.kv_cache_dtype == "fp8" and any(isinstance(a, LatentAttention) for a in parts.attentions):
        raise SetupError(
            "a model with latent attention has no FP8 cache: "
            "leave `engine.kvCacheDtype` (--kv-cache-dtype) out"
        )
