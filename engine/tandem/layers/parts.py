"""Where a model gets its layers from, so that it needs to know no device, type or kernel."""

import torch
from torch import Tensor

from tandem.layers.attention import Attention, HeadShape
from tandem.layers.linear import Linear
from tandem_kernels.matmul import Product
from tandem_kernels.norm import Norm
from tandem_kernels.suite import Suite


class Parts:
    """Makes layers with empty weights, and notes which tensor of the checkpoint fills each.

    On the "meta" device it only measures.
    """

    def __init__(self, device: torch.device, dtype: torch.dtype, kernels: Suite) -> None:
        self.device, self.dtype, self.kernels = device, dtype, kernels
        self.targets: dict[str, Tensor] = {}
        self.linears: list[Linear] = []
        self.attentions: list[Attention] = []

    @property
    def weight_bytes(self) -> int:
        return sum(target.nbytes for target in self.targets.values())

    def tensor(self, name: str, *shape: int) -> Tensor:
        self.targets[name] = torch.empty(shape, dtype=self.dtype, device=self.device)
        return self.targets[name]

    def norm(self, name: str, width: int, eps: float) -> Norm:
        return Norm(self.tensor(f"{name}.weight", width), eps)

    def linear(
        self,
        outputs: dict[str, int],
        inputs: int,
        bias: bool = False,
        norm: Norm | None = None,
        gated: bool = False,
    ) -> Linear:
        """One product for the checkpoint's matrices in `outputs`: side by side, or gate and up."""

        def joined(suffix: str, *shape: int) -> Tensor:
            whole = torch.empty(sum(outputs.values()), *shape, dtype=self.dtype, device=self.device)
            pieces = (whole[0::2], whole[1::2]) if gated else whole.split(list(outputs.values()))
            self.targets |= {f"{name}.{suffix}": piece for name, piece in zip(outputs, pieces, strict=True)}
            return whole

        return self.linear_of(
            Product(joined("weight", inputs), joined("bias") if bias else None, norm, gated)
        )

    def linear_of(self, product: Product) -> Linear:
        self.linears.append(Linear(product, self.kernels))
        return self.linears[-1]

    def attention(
        self, shape: HeadShape, angles: Tensor, norms: tuple[Norm, Norm] | None, window: int | None
    ) -> Attention:
        """The next attention layer. Each has its own slice of every page."""
        self.attentions.append(Attention(len(self.attentions), shape, angles, norms, window, self.kernels))
        return self.attentions[-1]
