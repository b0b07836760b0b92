"""Attention as a model sees it: queries, keys and values in, and no word of pages."""

from collections.abc import Callable
from typing import Any, NamedTuple

from torch import Tensor

from tandem_kernels.attention import Softmax
from tandem_kernels.norm import Norm
from tandem_kernels.rope import Rotary
from tandem_kernels.rows import Inputs
from tandem_kernels.suite import Suite


class HeadShape(NamedTuple):
    heads: int
    kv_heads: int
    head_dim: int


# (queries [tokens, heads, head_dim], one layer of the pool, softmax) -> [tokens, heads, head_dim]
# Latent attention gives its `Expansion` for the softmax.
Attend = Callable[[Tensor, Tensor, Any], Tensor]


class Batch(NamedTuple):
    """One step's tokens. A model passes it on to its attention layers."""

    inputs: Inputs
    caches: tuple[Tensor, ...]  # one for each layer: see `tandem_kernels.cache`
    attend: Attend
    angles: Tensor | None = None  # in place of the model's rotary table, for a step with pictures


class Attention:
    token_values = 0  # activations that a token needs here, beyond those of the products around it

    def __init__(
        self,
        index: int,
        shape: HeadShape,
        rotary: Rotary,
        norms: tuple[Norm, Norm] | None,
        softmax: Softmax,
        kernels: Suite,
    ) -> None:
        self.shape, self.softmax, self.norms = shape, softmax, norms
        self.cache_shape = (2, shape.kv_heads, shape.head_dim)  # of its slice of a page: planes, heads, width
        self._index, self._rotary, self._kernels = index, rotary, kernels
        self._group = 0

    def join(self, group: int, table_at: int) -> None:
        """Have its keys and values in the pages of that cache group."""
        self._group, self.softmax = group, self.softmax._replace(table_at=table_at)

    def __call__(self, qkv: Tensor, batch: Batch) -> Tensor:
        """[tokens, (heads + 2 * kv heads) * head_dim] -> [tokens, heads * head_dim]."""
        heads, _, head_dim = self.shape
        qkv, cache, inputs = qkv.view(qkv.shape[0], -1, head_dim), batch.caches[self._index], batch.inputs
        rotary = self._rotary if batch.angles is None else self._rotary._replace(angles=batch.angles)
        slots = inputs.slots[self._group]
        self._kernels.rope_and_store(qkv, cache, rotary, inputs.positions, slots, self.norms)
        return batch.attend(qkv[:, :heads], cache, self.softmax).flatten(1)
