"""Where a model gets its layers from, so that it needs to know no device, type or kernel."""

import torch
from torch import Tensor

from tandem.layers.attention import Attention, HeadShape
from tandem.layers.experts import Mixture, Shared
from tandem.layers.linear import Linear
from tandem_kernels.activation import Activation
from tandem_kernels.attention import Softmax
from tandem_kernels.experts import Experts
from tandem_kernels.matmul import Product
from tandem_kernels.norm import Norm
from tandem_kernels.rope import Rotary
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
        self.mixtures: list[Mixture] = []

    @property
    def weight_bytes(self) -> int:
        return sum(target.nbytes for target in self.targets.values())

    @property
    def token_values(self) -> int:
        """About the most activations that one token of a step needs at a time."""
        shapes = [linear.product.weight.shape for linear in self.linears[:-1]]
        widest = [outputs * 3 // 2 for outputs, _ in shapes]
        widest += [m.experts.chosen * sum(m.experts.down.shape[1:]) for m in self.mixtures]
        return max(widest) + 4 * shapes[0][1]

    def tensor(self, name: str, *shape: int) -> Tensor:
        self.targets[name] = self._empty(*shape)
        return self.targets[name]

    def norm(self, name: str, width: int, eps: float, offset: float = 0.0) -> Norm:
        return Norm(self.tensor(f"{name}.weight", width), eps, offset)

    def linear(
        self,
        outputs: dict[str, int],
        inputs: int,
        bias: bool = False,
        norm: Norm | None = None,
        gated: Activation | None = None,
    ) -> Linear:
        """One product for the checkpoint's matrices in `outputs`: side by side, or gate and up."""

        def joined(suffix: str, *shape: int) -> Tensor:
            whole = self._empty(sum(outputs.values()), *shape)
            pieces = (whole[0::2], whole[1::2]) if gated else whole.split(list(outputs.values()))
            self.targets |= {f"{name}.{suffix}": piece for name, piece in zip(outputs, pieces, strict=True)}
            return whole

        return self.linear_of(
            Product(joined("weight", inputs), joined("bias") if bias else None, norm, gated)
        )

    def stacked_gated_linear(
        self, name: str, inner: int, inputs: int, norm: Norm, gated: Activation
    ) -> Linear:
        """From one matrix of the checkpoint, in which gate rows precede up rows."""
        weight = self._empty(2 * inner, inputs)
        self.targets[f"{name}.weight"] = weight.view(inner, 2, inputs).transpose(0, 1)
        return self.linear_of(Product(weight, None, norm, gated))

    def linear_of(self, product: Product) -> Linear:
        self.linears.append(Linear(product, self.kernels))
        return self.linears[-1]

    def expert_weights(
        self, name: str, matrices: tuple[str, str, str], count: int, hidden: int, inner: int
    ) -> tuple[Tensor, Tensor]:
        """Up and down weights, from the gate, up and down `matrices` that each expert has by itself."""
        up, down = self._empty(count, 2 * inner, hidden), self._empty(count, hidden, inner)
        for expert in range(count):
            pieces = (up[expert, 0::2], up[expert, 1::2], down[expert])
            self.targets |= {
                f"{name}.{expert}.{m}.weight": piece for m, piece in zip(matrices, pieces, strict=True)
            }
        return up, down

    def stacked_expert_weights(
        self, up_name: str, down_name: str, count: int, hidden: int, inner: int
    ) -> tuple[Tensor, Tensor]:
        """The same from two tensors for all experts, in the first of which gate rows precede up rows."""
        up = self._empty(count, 2 * inner, hidden)
        self.targets[f"{up_name}.weight"] = up.view(count, inner, 2, hidden).transpose(1, 2)
        return up, self.tensor(f"{down_name}.weight", count, hidden, inner)

    def mixture(
        self, norm: Norm, router_name: str, experts: Experts, shared: Shared | None = None
    ) -> Mixture:
        count, hidden, _ = experts.down.shape
        self.mixtures.append(
            Mixture(norm, self.linear({router_name: count}, hidden), experts, shared, self.kernels)
        )
        return self.mixtures[-1]

    def _empty(self, *shape: int) -> Tensor:
        return torch.empty(shape, dtype=self.dtype, device=self.device)

    def attention(
        self,
        shape: HeadShape,
        rotary: Rotary,
        norms: tuple[Norm, Norm] | None,
        softmax: Softmax,
    ) -> Attention:
        """The next attention layer. Each has its own slice of every page."""
        self.attentions.append(Attention(len(self.attentions), shape, rotary, norms, softmax, self.kernels))
        return self.attentions[-1]
