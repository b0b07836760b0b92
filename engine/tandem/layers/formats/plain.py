"""Weights in the model's own type. Every other format extends it, for the matrices that it leaves alone."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

from torch import Tensor

from tandem.layers.expert_weights import Experts, ExpertShares, plain_experts
from tandem.layers.linear import Linear
from tandem.layers.share import Share, places
from tandem.weights.checkpoint import Read
from tandem_kernels.activation import Activation
from tandem_kernels.matmul import Product
from tandem_kernels.norm import Norm

if TYPE_CHECKING:
    from tandem.layers.parts import Parts


class Format:
    name = ""  # of the quantisation, as messages give it
    meaning: tuple[str, ...] = ()  # what it adds to the fingerprint that names pages

    def dense(self, parts: "Parts", share: Share) -> Tensor:
        """[outputs, columns] in the model's type, however the checkpoint stores it."""
        target = parts.empty(share.outputs, len(share.columns))
        return parts.want(f"{share.name}.weight", target, None if share.is_whole else share.weight)

    def reader(self, parts: "Parts", share: Share) -> Read:
        """What reads those same values, for a layer that lays them out in its own way."""
        return share.weight

    def alike(self, parts: "Parts", names: Sequence[str]) -> bool:
        """Whether these matrices are stored in one way, so that one product can hold them."""
        return True

    def unit(self, parts: "Parts", name: str) -> int:
        """A rank's inputs of this matrix should start at a multiple of this."""
        return 1

    def linear(
        self,
        parts: "Parts",
        shares: Sequence[Share],
        bias: Tensor | None,
        norm: Norm | None,
        gated: Activation | None,
    ) -> Linear:
        """One product for `shares`, with rows as `places` has them."""
        weight = parts.empty(sum(share.outputs for share in shares), len(shares[0].columns))
        for share, place in zip(shares, places(weight, shares, gated), strict=True):
            parts.want(f"{share.name}.weight", place, None if share.is_whole else share.weight)
        return Linear(Product(weight, bias, norm, gated), parts.kernels)

    def experts(self, parts: "Parts", shares: ExpertShares) -> Experts:
        return plain_experts(parts, shares)
