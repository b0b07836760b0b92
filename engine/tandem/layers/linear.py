"""A matrix product, with its norm, bias and gate."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from tandem.parallel.ranks import Group
from tandem_kernels.matmul import Method, Product
from tandem_kernels.matmul_choice import candidates, usual_method
from tandem_kernels.norm import Norm
from tandem_kernels.quantized import choice
from tandem_kernels.quantized.matmul import PackedProduct
from tandem_kernels.suite import Suite


class Linear:
    def __init__(self, product: Product | PackedProduct, kernels: Suite) -> None:
        self.product: Any = product  # only its weight's shape, and what stands around it, are common to all
        self.scale = 1.0  # of the result
        self.after: Norm | None = None  # of the result, before it is added
        self.summed: Group | None = None  # the ranks that each have some of its inputs
        self.fuses = True  # its norm and gate, which beside adapters it cannot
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

    @property
    def launched(self) -> Any:
        """What of the product its kernel computes."""
        return self.product if self.fuses else self.product._replace(norm=None, gated=None)

    @property
    def storage(self) -> str:
        """How its weights are held, as far as that decides which method is fastest."""
        return str(self.product.weight.dtype)

    @property
    def weight_bytes(self) -> int:
        return int(self.product.weight.nbytes)

    def candidates(self, tokens: int) -> list[Method]:
        return candidates(self.launched, tokens)

    def random_input(self, tokens: int) -> Tensor:
        weight = self.product.weight
        return torch.randn(tokens, weight.shape[1], dtype=weight.dtype, device=weight.device)

    def surround(self, outer: Callable[..., Tensor]) -> None:
        """Have `outer` multiply from now on. It is given the kernel, and then that kernel's arguments."""
        self._matmul = partial(outer, self._matmul)

    def multiply_by(self, method: Method, x: Tensor, out: Tensor | None, add: bool) -> Tensor:
        """This rank's product alone, for timing it."""
        return self._matmul(x, self.launched, method, out, add)

    def _multiply(self, x: Tensor, out: Tensor | None, add: bool = False) -> Tensor:
        tokens = x.shape[0]
        tuned = next((method for most, method in self.tuned if tokens <= most), None)
        return self._matmul(x, self.product, tuned or usual_method(self.product, tokens), out, add)


class PackedLinear(Linear):
    """With quantised weights, and inputs and results in `dtype`."""

    def __init__(self, product: PackedProduct, dtype: torch.dtype, kernels: Suite) -> None:
        super().__init__(product, kernels)
        self._matmul, self._dtype = kernels.packed_matmul, dtype

    @property
    def storage(self) -> str:
        return f"{self._dtype} {choice.describe(self.product.weight, self._dtype)}"

    @property
    def weight_bytes(self) -> int:
        return int(self.product.weight.values.nbytes)

    def candidates(self, tokens: int) -> list[Method]:
        return choice.candidates(self.product.weight, self._dtype, tokens)

    def random_input(self, tokens: int) -> Tensor:
        weight = self.product.weight
        return torch.randn(tokens, weight.inputs, dtype=self._dtype, device=weight.values.device)

    def _multiply(self, x: Tensor, out: Tensor | None, add: bool = False) -> Tensor:
        tokens = x.shape[0]
        tuned = next((method for most, method in self.tuned if tokens <= most), None)
        method = tuned or choice.usual_method(self.product.weight, self._dtype, tokens)
        return self._matmul(x, self.product, method, out, add)
