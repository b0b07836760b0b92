"""A rank's experts as two `Packed` matrices, each filled an expert at a time."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from tandem.layers.expert_weights import ExpertShares, Stack, stack_biases
from tandem.layers.formats.packing import Matrix, empty_packed, want_packed
from tandem.layers.formats.scheme import Scheme, Stored, tensor_of
from tandem.layers.share import Share
from tandem_kernels.quantized.experts import PackedGrouped
from tandem_kernels.quantized.inputs import in_bytes
from tandem_kernels.quantized.packed import SPAN
from tandem_kernels.routing import Pairs, Routes

if TYPE_CHECKING:
    from tandem.layers.parts import Parts


class PackedExperts:
    def __init__(self, parts: "Parts", shares: ExpertShares, experts: Sequence[Sequence[Matrix]]) -> None:
        """`experts` has each slot's gate, up and down."""
        up = empty_packed(parts, [expert[:2] for expert in experts], True, shares.slots)
        down = empty_packed(parts, [expert[2:] for expert in experts], False, shares.slots)
        stack = shares.stored if isinstance(shares.stored, Stack) else None
        scheme = experts[0][0].scheme
        up_source, down_source = _sources_of_scales(stack, scheme) if stack else ("", "")
        for slot, expert in enumerate(experts):
            view = partial(_of_stack, stack, stack.experts[slot], scheme.at_load) if stack else None
            want_packed(parts, up.expert(slot), expert[:2], f".{slot}", view, up_source)
            want_packed(parts, down.expert(slot), expert[2:], f".{slot}", view, down_source)
        biases = stack_biases(parts, stack, shares.slots) if stack else (None, None)
        self.up, self.down = PackedGrouped(up, biases[0], shares.activation), PackedGrouped(down, biases[1])
        self.tensors = [tensor for tensor in (*up[2:6], *down[2:6], *biases) if tensor is not None]
        self._kernels, self._dtype = parts.kernels, parts.dtype

    @property
    def to_fp8(self) -> Callable[[Tensor], tuple[Tensor, Tensor]] | None:
        (code, group, _, rounds), inputs = self.up.weight[:2]
        return self._to_fp8 if rounds and code == "fp8" and group == SPAN and inputs % SPAN == 0 else None

    def __call__(self, x: Tensor, pairs: Pairs, scales: Tensor | None = None) -> Tensor:
        inside = self._kernels.packed_grouped(x, self.up, pairs, self._dtype, scales)
        return self._kernels.packed_grouped(inside, self.down, pairs, self._dtype)

    def add_token(self, residual: Tensor, x: Tensor, routes: Routes) -> None:
        self._kernels.packed_add_token(residual, x, routes, self.up, self.down)

    def _to_fp8(self, x: Tensor) -> tuple[Tensor, Tensor]:
        codes, scales = in_bytes(x, None, self.up.weight.coding)
        return codes, scales.t()[: len(x)].contiguous()


def as_modules(stored: Sequence[tuple[Share, Share, Share]] | Stack) -> list[tuple[Share, Share, Share]]:
    """The same experts as llm-compressor saves them: each matrix by itself, under the usual names.

    It does so whether the model's own checkpoint stacks them, as Granite's, or names them as Mixtral's.
    """
    if isinstance(stored, Stack):
        at, shares = f"{stored.up.rpartition('.')[0]}.experts", _shares_of(stored)
        experts = [(f"{at}.{expert}", shares) for expert in stored.experts]
    else:
        experts = [(shares[0].name.rpartition(".")[0], shares) for shares in stored]
    return [
        (
            gate._replace(name=f"{at}.gate_proj"),
            up._replace(name=f"{at}.up_proj"),
            down._replace(name=f"{at}.down_proj"),
        )
        for at, (gate, up, down) in experts
    ]


def stacked_matrices(stack: Stack, scheme: Scheme) -> list[Matrix]:
    """Gate, up and down of any of a stack's experts, under the names that `_of_stack` gives them."""
    return [Matrix(scheme, share) for share in _shares_of(stack)]


def _shares_of(stack: Stack) -> tuple[Share, Share, Share]:
    hidden, up_shape = range(stack.hidden), (stack.inner, stack.hidden)
    gate, up = (Share(f"{stack.up}.{half}", up_shape, (stack.columns,), hidden) for half in ("gate", "up"))
    return gate, up, Share(stack.down, (stack.hidden, stack.inner), (hidden,), stack.columns)


def _sources_of_scales(stack: Stack, scheme: Scheme) -> tuple[str, str]:
    name = stack.key if scheme.at_load else scheme.source_of_scales
    return name(stack.up), name(stack.down)


def _of_stack(stack: Stack, expert: int, exact: bool, stored: Stored) -> Stored:
    """One expert's tensors, as if the checkpoint held it by itself. They are exact, or else in MXFP4."""
    if exact:
        whole = stack._replace(experts=range(expert, expert + 1), columns=range(stack.inner))
        (gate, up), down = whole.up_weight(stored)[0].unbind(1), whole.down_weight(stored)[0]
        return {f"{stack.up}.gate.weight": gate, f"{stack.up}.up.weight": up, f"{stack.down}.weight": down}
    own = {}
    for suffix, last in (("_blocks", [16]), ("_scales", [])):
        up_shape = stack.count, 2 * stack.inner, stack.hidden // 32, *last
        both = tensor_of(stored, stack.up + suffix, torch.uint8, up_shape)[expert]
        own[f"{stack.up}.gate{suffix}"], own[f"{stack.up}.up{suffix}"] = both[0::2], both[1::2]
        down_shape = stack.count, stack.hidden, stack.inner // 32, *last
        own[stack.down + suffix] = tensor_of(stored, stack.down + suffix, torch.uint8, down_shape)[expert]
    return own
