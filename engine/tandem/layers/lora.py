"""Slots for adapters on the device, and the products that read them.

A slot is one contiguous row with a whole adapter, so one copy fills it. A product split by inputs adds its
part of the adapter before the sum over ranks, so adapters need no collective of their own.
"""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor

from tandem.layers.parts import Parts
from tandem.layers.share import Share, places
from tandem.weights.adapter import Pair
from tandem_kernels.lora import BLOCK, Factors, Tiles
from tandem_kernels.matmul import Method
from tandem_kernels.suite import Suite


def adaptable(parts: Parts) -> dict[str, Share]:
    return {
        share.name: share
        for linear, shares in parts.shares.items()
        if linear is not parts.head
        for share in shares
    }


class SlotLayout:
    def __init__(self, parts: Parts, rank: int) -> None:
        self._parts, self._blocks = parts, -(-rank // BLOCK)
        self._products = [(linear, own) for linear, own in parts.shares.items() if linear is not parts.head]
        sizes = [
            self._blocks * BLOCK * sum(len(share.columns) + share.outputs for share in shares)
            for _, shares in self._products
        ]
        *self._starts, self.values = accumulate(sizes, initial=0)  # of a slot

    def allocate(self, slots: int, **where: Any) -> tuple[Tensor, Tensor]:
        """Values: [slots, values], and the blocks that each product uses: [slots, products]."""
        used = torch.zeros(slots, len(self._products), dtype=torch.int32, **where)
        return torch.empty(slots, self.values, dtype=self._parts.dtype, **where), used

    def attach(self, values: Tensor, used: Tensor, tiles: Tiles) -> None:
        """From now on each product adds the adapters that `tiles` names."""
        for index, (linear, shares) in enumerate(self._products):
            matrix = torch.empty(sum(share.outputs for share in shares), dtype=torch.int8)
            for number, place in enumerate(places(matrix, shares, linear.product.gated)):
                place.fill_(number)
            factors = Factors(*self._views(values, index, shares), used[:, index], matrix.to(values.device))
            linear.surround(partial(_adapted, self._parts.kernels, factors, tiles))

    def fill(self, values: Tensor, used: Tensor, pairs: Mapping[str, Pair]) -> None:
        """Write an adapter into one slot on the host: values and used have one row."""
        counts = []
        for index, (linear, shares) in enumerate(self._products):
            own = [pairs.get(share.name) for share in shares]
            counts.append(blocks := max(-(-len(pair.a) // BLOCK) if pair else 0 for pair in own))
            for block in range(blocks):
                a, b = (view[0, block].zero_() for view in self._views(values, index, shares))
                ranks = slice(block * BLOCK, (block + 1) * BLOCK)
                for pair, rows, place in zip(own, a, places(b, shares, linear.product.gated), strict=True):
                    if pair and (count := len(pair.a[ranks])):
                        rows[:count] = pair.a[ranks]
                        place[..., :count] = pair.b[:, ranks].unflatten(0, place.shape[:-1])
        used[0] = torch.tensor(counts)

    def _views(self, values: Tensor, index: int, shares: Sequence[Share]) -> tuple[Tensor, Tensor]:
        inputs, outputs = len(shares[0].columns), sum(share.outputs for share in shares)
        start, ranks = self._starts[index], self._blocks * BLOCK
        a = values.narrow(1, start, ranks * len(shares) * inputs)
        b = values.narrow(1, start + a.shape[1], ranks * outputs)
        return a.unflatten(1, (-1, len(shares), BLOCK, inputs)), b.unflatten(1, (-1, outputs, BLOCK))


def _adapted(
    kernels: Suite,
    factors: Factors,
    tiles: Tiles,
    multiply: Callable[..., Tensor],
    x: Tensor,
    product: Any,
    method: Method,
    out: Tensor | None,
    add: bool,
) -> Tensor:
    """Both branches need the norm's result, and the gate needs both of theirs. So those two are not fused."""
    if product.norm:
        x = kernels.rms_norm(x, product.norm)
    low = kernels.lora_shrink(x, factors, tiles)
    y = multiply(x, product._replace(norm=None, gated=None), method, out, add)
    return kernels.lora_expand(y, low, factors, tiles, product.gated)
