"""Attention as a model sees it: queries, keys and values in, and no word of pages."""

from collections.abc import Callable
from typing import NamedTuple

from torch import Tensor

from tandem_kernels.norm import Norm
from tandem_kernels.rows import Inputs
from tandem_kernels.suite import Suite


class HeadShape(NamedTuple):
    heads: int
    kv_heads: int
    head_dim: int


# (queries [tokens, heads, head_dim], one layer of the pool, scale, window) -> [tokens, heads, head_dim]
Attend = Callable[[Tensor, Tensor, float, int | None], Tensor]


class Batch(NamedTuple):
    """One step's tokens. A model passes it on to its attention layers."""

    inputs: Inputs
    caches: tuple[Tensor, ...]  # for each layer, [pages, 2, kv heads, page_size, head_dim]
    attend: Attend


class Attention:
    def __init__(
        self,
        index: int,
        shape: HeadShape,
        angles: Tensor,
        norms: tuple[Norm, Norm] | None,
        window: int | None,
        scale: float,
        kernels: Suite,
    ) -> None:
        self.shape, self.window, self._scale = shape, window, scale
        self._index, self._angles, self._norms, self._kernels = index, angles, norms, kernels

    def __call__(self, qkv: Tensor, batch: Batch) -> Tensor:
        """[tokens, (heads + 2 * kv heads) * head_dim] -> [tokens, heads * head_dim]."""
        heads, _, head_dim = self.shape
        qkv, cache, inputs = qkv.view(qkv.shape[0], -1, head_dim), batch.caches[self._index], batch.inputs
        self._kernels.rope_and_store(qkv, cache, self._angles, inputs.positions, inputs.slots, self._norms)
        return batch.attend(qkv[:, :heads], cache, self._scale, self.window).flatten(1)
