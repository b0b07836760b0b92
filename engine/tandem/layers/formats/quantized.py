"""The format of a quantised model. A matrix that has no scheme is left to the plain format."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import TYPE_CHECKING

from torch import Tensor

from tandem.layers.expert_weights import Experts, ExpertShares, Stack
from tandem.layers.formats.experts import PackedExperts, as_modules, stacked_matrices
from tandem.layers.formats.packing import (
    SMALLEST_GROUP,
    Matrix,
    can_join,
    dequantized,
    empty_packed,
    want_packed,
)
from tandem.layers.formats.plain import Format
from tandem.layers.formats.scheme import Scheme
from tandem.layers.linear import Linear, PackedLinear
from tandem.layers.share import ShardingError, Share, places
from tandem.weights.checkpoint import Read
from tandem_kernels.activation import Activation
from tandem_kernels.matmul import Product
from tandem_kernels.norm import Norm
from tandem_kernels.quantized.matmul import PackedProduct

if TYPE_CHECKING:
    from tandem.layers.parts import Parts

SchemeOf = Callable[[str], Scheme | None]  # from a matrix's name in the checkpoint


class Quantized(Format):
    def __init__(self, name: str, details: str, scheme_of: SchemeOf) -> None:
        self.name, self.meaning, self._scheme_of = name, (name, details), scheme_of

    def dense(self, parts: "Parts", share: Share) -> Tensor:
        if (scheme := self._scheme(parts, share.name)) and not scheme.at_load:
            target = parts.empty(share.outputs, len(share.columns))
            return parts.want(f"{share.name}.weight", target, self.reader(parts, share))
        return super().dense(parts, share)

    def reader(self, parts: "Parts", share: Share) -> Read:
        scheme = self._scheme(parts, share.name)
        if scheme is None or scheme.at_load:
            return share.weight
        return partial(dequantized, Matrix(scheme, share), parts.dtype)

    def alike(self, parts: "Parts", names: Sequence[str]) -> bool:
        first, *others = (self._scheme(parts, name) for name in names)
        return all(other == first for other in others) and not (first and first.ordered)

    def unit(self, parts: "Parts", name: str) -> int:
        scheme = self._scheme(parts, name)
        return SMALLEST_GROUP if scheme and scheme.group else 1

    def linear(
        self,
        parts: "Parts",
        shares: Sequence[Share],
        bias: Tensor | None,
        norm: Norm | None,
        gated: Activation | None,
    ) -> Linear:
        if matrices := self._matrices(parts, shares):
            weight = empty_packed(parts, [matrices], bool(gated))
            want_packed(parts, weight, matrices)
            return PackedLinear(PackedProduct(weight, bias, norm, gated), parts.dtype, parts.kernels)
        dense = parts.empty(sum(share.outputs for share in shares), len(shares[0].columns))
        for share, place in zip(shares, places(dense, shares, gated), strict=True):
            parts.want(f"{share.name}.weight", place, self.reader(parts, share))
        return Linear(Product(dense, bias, norm, gated), parts.kernels)

    def experts(self, parts: "Parts", shares: ExpertShares) -> Experts:
        stored = shares.stored
        if not (stored.experts if isinstance(stored, Stack) else stored):
            raise ShardingError("every rank needs at least one of a quantised model's experts")
        if isinstance(stored, Stack):
            scheme = self._scheme(parts, stored.up)
            if scheme and (scheme.at_load or scheme.code == "fp4"):
                return PackedExperts(parts, shares, [stacked_matrices(stored, scheme)] * len(stored.experts))
            namings = [as_modules(stored)] if stored.layout == "granite" else []
        else:
            namings = [list(stored), as_modules(stored)]
        for experts in namings:
            if every := self._matrices(parts, [share for expert in experts for share in expert]):
                slots = [every[at : at + 3] for at in range(0, len(every), 3)]
                return PackedExperts(parts, shares._replace(stored=experts), slots)
        return super().experts(parts, shares)

    def _matrices(self, parts: "Parts", shares: Sequence[Share]) -> list[Matrix] | None:
        """None unless all are quantised, in ways that one product can hold."""
        found = [Matrix(scheme, share) for share in shares if (scheme := self._scheme(parts, share.name))]
        return found if len(found) == len(shares) and can_join([m.scheme for m in found]) else None

    def _scheme(self, parts: "Parts", name: str) -> Scheme | None:
        return self._scheme_of(parts.stored_name(f"{name}.weight").removesuffix(".weight"))
