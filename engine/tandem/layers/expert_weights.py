"""Which of a layer's expert weights a rank holds, and the plain way to hold them.

A format turns `ExpertShares` into `Experts`. Routing and dispatch know nothing more of it.
"""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from itertools import groupby
from typing import TYPE_CHECKING, Literal, NamedTuple, Protocol

import torch
from torch import Tensor

from tandem.layers.share import Share
from tandem.weights.checkpoint import stored_tensor
from tandem_kernels.experts import Gate, Grouped
from tandem_kernels.routing import Pairs, Routes
from tandem_kernels.suite import Suite

if TYPE_CHECKING:
    from tandem.layers.parts import Parts

Stored = Mapping[str, Tensor]


class Stack(NamedTuple):
    """All of a layer's experts in two tensors. The layouts:

    - granite: NAME.weight is [count, outputs, inputs], and gate rows precede up rows.
    - llama4: NAME is [count, inputs, outputs], and gate columns precede up columns.
    - gpt_oss: the same, but gate and up columns alternate, and NAME_bias is [count, outputs].
    """

    up: str
    down: str
    layout: Literal["granite", "llama4", "gpt_oss"]
    count: int  # type: ignore[assignment]
    hidden: int
    inner: int
    experts: range  # those that this rank holds, from its first slot on
    columns: range  # its part of the inner width
    down_bias: bool  # whether it is the rank that adds the down product's bias, if there is one

    @property
    def is_whole(self) -> bool:
        return (len(self.experts), len(self.columns)) == (self.count, self.inner)

    def key(self, name: str) -> str:
        return f"{name}.weight" if self.layout == "granite" else name

    def up_weight(self, stored: Stored) -> Tensor:
        """A view [experts, columns, 2, hidden] of this rank's part: gate and up."""
        whole = self._matrices(stored, self.up, 2 * self.inner, self.hidden)
        if self.layout == "gpt_oss":
            return self._own(whole.unflatten(1, (-1, 2)))
        return self._own(whole.unflatten(1, (2, -1)).transpose(1, 2))

    def down_weight(self, stored: Stored) -> Tensor:
        """A view [experts, hidden, columns]."""
        return self._own(self._matrices(stored, self.down, self.hidden, self.inner).mT).mT

    def up_biases(self, stored: Stored) -> Tensor:
        """[experts, 2 * columns]."""
        whole = stored_tensor(stored, f"{self.up}_bias", (self.count, 2 * self.inner))
        return self._own(whole.unflatten(1, (-1, 2))).flatten(1)

    def down_biases(self, stored: Stored) -> Tensor:
        """[experts, hidden]."""
        whole = stored_tensor(stored, f"{self.down}_bias", (self.count, self.hidden))
        return whole[self.experts.start : self.experts.stop]

    def _matrices(self, stored: Stored, name: str, outputs: int, inputs: int) -> Tensor:
        if self.layout == "granite":
            return stored_tensor(stored, self.key(name), (self.count, outputs, inputs))
        return stored_tensor(stored, name, (self.count, inputs, outputs)).mT

    def _own(self, whole: Tensor) -> Tensor:
        return whole[self.experts.start : self.experts.stop, self.columns.start : self.columns.stop]


class ExpertShares(NamedTuple):
    slots: int  # those past the stored experts are spare, and are loaded with nothing
    hidden: int
    inner: int  # this rank's part of it
    activation: Gate
    # A list has each slot's gate, up and down. Shared experts are slices of one matrix, so names may repeat.
    stored: Sequence[tuple[Share, Share, Share]] | Stack


class Experts(Protocol):
    """The experts in a rank's slots."""

    @property
    def tensors(self) -> Sequence[Tensor]:
        """All that they hold, each [slots, ...] and contiguous, so that a slot can be copied."""

    @property
    def to_fp8(self) -> Callable[[Tensor], tuple[Tensor, Tensor]] | None:
        """If they can take tokens so: x -> (e4m3 [rows, hidden], fp32 scales [rows, hidden / 128])."""

    def __call__(self, x: Tensor, pairs: Pairs, scales: Tensor | None = None) -> Tensor:
        """Each pair's result, not yet weighted: [pairs.rows, hidden]. `scales` come with an x in FP8."""

    def add_token(self, residual: Tensor, x: Tensor, routes: Routes) -> None:
        """A step of one token: adds its experts' weighted results to residual: [1, hidden]."""


class PlainExperts:
    to_fp8 = None

    def __init__(self, up: Grouped, down: Grouped, kernels: Suite) -> None:
        self.up, self.down, self._kernels = up, down, kernels
        self.tensors = [tensor for tensor in (*up[:2], *down[:2]) if tensor is not None]

    def __call__(self, x: Tensor, pairs: Pairs, scales: Tensor | None = None) -> Tensor:
        return self._kernels.grouped(self._kernels.grouped(x, self.up, pairs), self.down, pairs)

    def add_token(self, residual: Tensor, x: Tensor, routes: Routes) -> None:
        self._kernels.add_token(residual, x, routes, self.up, self.down)


def plain_experts(parts: "Parts", shares: ExpertShares) -> Experts:
    slots, hidden, inner, activation, stored = shares
    up, down = parts.empty(slots, 2 * inner, hidden), parts.empty(slots, hidden, inner)
    up_bias = down_bias = None
    if isinstance(stored, Stack):
        _want_stack(parts, stored, up, down)
        up_bias, down_bias = stack_biases(parts, stored, slots)
    else:
        for kind, place in enumerate((up[:, 0::2], up[:, 1::2], down)):
            _want_each(parts, [expert[kind] for expert in stored], place)
    return PlainExperts(Grouped(up, up_bias, activation), Grouped(down, down_bias), parts.kernels)


def stack_biases(parts: "Parts", stack: Stack, slots: int) -> tuple[Tensor | None, Tensor | None]:
    """Those of the up and of the down product, each [slots, outputs]."""
    if stack.layout != "gpt_oss":
        return None, None
    held, up, down = len(stack.experts), parts.empty(slots, 2 * len(stack.columns)), None
    parts.want(f"{stack.up}_bias", up[:held], None if stack.is_whole else stack.up_biases)
    if stack.down_bias:
        down = parts.empty(slots, stack.hidden)
        parts.want(f"{stack.down}_bias", down[:held], None if stack.is_whole else stack.down_biases)
    return up, down


def _want_each(parts: "Parts", shares: Sequence[Share], places: Tensor) -> None:
    first = 0
    for name, run in groupby(shares, lambda share: share.name):
        share, *more = alike = list(run)
        if more:
            parts.want(f"{name}.weight", places[first : first + len(alike)], partial(_read_all, alike))
        else:
            parts.want(f"{name}.weight", places[first], None if share.is_whole else share.weight)
        first += len(alike)


def _read_all(shares: Sequence[Share], stored: Stored) -> Tensor:
    return torch.stack([share.weight(stored) for share in shares])


def _want_stack(parts: "Parts", stack: Stack, up: Tensor, down: Tensor) -> None:
    """Targets are views in the checkpoint's order, so the host copies long runs and the device transposes."""
    held = len(stack.experts)
    order = {"granite": (0, 2, 1, 3), "llama4": (0, 3, 2, 1), "gpt_oss": (0, 3, 1, 2)}[stack.layout]
    down_order = (0, 1, 2) if stack.layout == "granite" else (0, 2, 1)
    parts.want(
        stack.key(stack.up),
        up[:held].unflatten(1, (-1, 2)).permute(order),
        None if stack.is_whole and stack.layout == "granite" else lambda s: stack.up_weight(s).permute(order),
    )
    parts.want(
        stack.key(stack.down),
        down[:held].permute(down_order),
        None if stack.is_whole else lambda stored: stack.down_weight(stored).permute(down_order),
    )
