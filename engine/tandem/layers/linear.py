"""A matrix product, with its norm, bias and gate."""

from torch import Tensor

from tandem_kernels.matmul import Method, Product
from tandem_kernels.matmul_choice import usual_method
from tandem_kernels.norm import Norm
from tandem_kernels.suite import Suite


class Linear:
    def __init__(self, product: Product, kernels: Suite) -> None:
        self.product = product
        self.scale = 1.0  # of the result
        self.after: Norm | None = None  # of the result, before it is added
        self.tuned: list[tuple[int, Method]] = []  # (most tokens, method), ascending
        self._matmul, self._norm = kernels.matmul, kernels.rms_norm

    def __call__(self, x: Tensor, out: Tensor | None = None) -> Tensor:
        """[tokens, inputs] -> [tokens, outputs]."""
        y = self._matmul(x, self.product, self._method(x.shape[0]), out)
        return y if self.scale == 1 else y.mul_(self.scale)

    def add_to(self, residual: Tensor, x: Tensor) -> None:
        """residual: [tokens, outputs], changed in place."""
        if self.after:
            self._norm(self(x), self.after, residual)
        elif self.scale == 1:
            self._matmul(x, self.product, self._method(x.shape[0]), residual, add=True)
        else:
            residual += self(x)

    def _method(self, tokens: int) -> Method:
        tuned = next((method for most, method in self.tuned if tokens <= most), None)
        return tuned or usual_method(self.product, tokens)
