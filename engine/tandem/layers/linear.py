"""A matrix product, with its norm, bias and gate."""

from torch import Tensor

from tandem.parallel.ranks import Group
from tandem_kernels.matmul import Method, Product
from tandem_kernels.matmul_choice import usual_method
from tandem_kernels.norm import Norm
from tandem_kernels.suite import Suite


class Linear:
    def __init__(self, product: Product, kernels: Suite) -> None:
        self.product = product
        self.scale = 1.0  # of the result
        self.after: Norm | None = None  # of the result, before it is added
        self.summed: Group | None = None  # the ranks that each have some of its inputs
        self.tuned: list[tuple[int, Method]] = []  # (most tokens, method), ascending
        self._matmul, self._norm = kernels.matmul, kernels.rms_norm

    def __call__(self, x: Tensor, out: Tensor | None = None) -> Tensor:
        """[tokens, inputs] -> [tokens, outputs]."""
        y = self._multiply(x, out)
        if self.summed:
            self.summed.sum_(y)
        return y if self.scale == 1 else y.mul_(self.scale)

    def add_to(self, residual: Tensor, x: Tensor) -> None:
        """residual: [tokens, outputs], changed in place."""
        if self.after:
            self._norm(self(x), self.after, residual)
        elif self.scale != 1:
            residual += self(x)
        elif self.summed:  # every rank has the residual, and the sum must count it once
            self.summed.sum_(self._multiply(x, residual, add=self.summed.index == 0))
        else:
            self._multiply(x, residual, add=True)

    def _multiply(self, x: Tensor, out: Tensor | None, add: bool = False) -> Tensor:
        tokens = x.shape[0]
        tuned = next((method for most, method in self.tuned if tokens <= most), None)
        return self._matmul(x, self.product, tuned or usual_method(self.product, tokens), out, add)
