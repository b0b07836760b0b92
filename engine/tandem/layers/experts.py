"""A mixture of experts, behind its norm and router."""

from collections.abc import Callable

from torch import Tensor

from tandem.layers.linear import Linear
from tandem_kernels.experts import Experts
from tandem_kernels.norm import Norm
from tandem_kernels.suite import Suite

Shared = Callable[[Tensor, Tensor], None]  # adds its result for the normed input to the residual stream


class Mixture:
    def __init__(
        self, norm: Norm, router: Linear, experts: Experts, shared: Shared | None, kernels: Suite
    ) -> None:
        self.experts = experts
        self._norm, self._router, self._shared, self._kernels = norm, router, shared, kernels

    def add_to(self, x: Tensor) -> None:
        """x: [tokens, hidden], the residual stream."""
        normed = self._kernels.rms_norm(x, self._norm)
        self._kernels.add_experts(x, normed, self._router(normed), self.experts)
        if self._shared:
            self._shared(x, normed)
