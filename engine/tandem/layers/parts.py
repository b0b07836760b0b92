"""Where a model gets its layers from, so that it needs to know no device, type, format, rank or kernel.

A model states whole sizes, and which way a matrix may be cut. It gets this rank's share.
"""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from itertools import accumulate
from typing import Literal

import torch
from torch import Tensor

from tandem.layers.attention import Attention, HeadShape
from tandem.layers.embedding import Embedding, Logits
from tandem.layers.experts import Mixture
from tandem.layers.formats.plain import Format
from tandem.layers.linear import Linear
from tandem.layers.share import ShardingError, Share, even_part, places
from tandem.parallel.ranks import Ranks
from tandem.weights.checkpoint import Read, Renamed
from tandem_kernels.activation import Activation
from tandem_kernels.attention import Softmax
from tandem_kernels.matmul import Product
from tandem_kernels.norm import Norm
from tandem_kernels.rope import Rotary
from tandem_kernels.suite import Suite

Split = Literal["outputs", "inputs"]


class Parts:
    """Makes layers with empty weights, and notes which tensor of the checkpoint fills each.

    On the "meta" device it only measures.
    """

    def __init__(
        self,
        device: torch.device,
        dtype: torch.dtype,
        kernels: Suite,
        format: Format | None = None,
        ranks: Ranks | None = None,
        redundant_experts: int = 0,
    ) -> None:
        self.device, self.dtype, self.kernels = device, dtype, kernels
        self.format, self.ranks = format or Format(), ranks or Ranks()
        self.redundant_experts = redundant_experts
        self.targets: dict[str, Tensor] = {}
        self.readers: dict[str, Read] = {}  # for the targets that are not simply the tensor of their name
        self.linears: list[Linear] = []
        self.shares: dict[Linear, list[Share]] = {}  # what those that `linear` has made consist of
        self.adapted = False  # each token of a step may have its own adapter
        self.head: Linear | None = None  # the one of them that gives logits
        self.attentions: list[Attention] = []
        self.mixtures: list[Mixture] = []
        self.padding = torch.empty(0)  # once there is a runner: a value a token of the step, < 0 for padding
        self._rename: Callable[[str], str] | None = None

    @property
    def weight_bytes(self) -> int:
        spare = sum(mixture.spare_bytes for mixture in self.mixtures)
        return spare + sum(target.nbytes for target in self.targets.values())

    @property
    def token_values(self) -> int:
        """About the most activations that one token of a step needs at a time."""
        shapes = [linear.product.weight.shape for linear in self.linears if linear is not self.head]
        widest = [outputs * 3 // 2 for outputs, _ in shapes]
        widest += [mixture.token_values for mixture in self.mixtures]
        widest += [attention.token_values for attention in self.attentions]
        return max(widest) + 4 * (shapes[0][1] if shapes else 0)

    def empty(self, *shape: int) -> Tensor:
        return torch.empty(shape, dtype=self.dtype, device=self.device)

    def want(self, key: str, target: Tensor, read: Read | None = None) -> Tensor:
        """Have `target` filled with the checkpoint's tensor `key`, or with what `read` makes of others."""
        if rename := self._rename:
            key, read = rename(key), read and partial(_read_renamed, read, rename)
        self.targets[key] = target
        if read:
            self.readers[key] = read
        return target

    @contextmanager
    def within(self, rename: Callable[[str], str]) -> Iterator[None]:
        """For a model inside another: `rename` gives the checkpoint's name for each name that it uses."""
        self._rename = rename
        try:
            yield
        finally:
            self._rename = None

    def stored_name(self, name: str) -> str:
        return self._rename(name) if self._rename else name

    def tensor(self, name: str, *shape: int) -> Tensor:
        """Whole on every rank."""
        return self.want(name, self.empty(*shape))

    def norm(self, name: str, width: int, eps: float, offset: float = 0.0) -> Norm:
        return Norm(self.tensor(f"{name}.weight", width), eps, offset)

    def layers(self, count: int) -> range:
        """The layers of this rank's stage."""
        stages = self.ranks.pipeline
        if count < stages.size:
            raise ShardingError(f"{count} layers cannot fill {stages.size} stages")
        # Counted from the end, so that the last stage, which has the logits too, never has the most.
        own = even_part(count, stages.size, stages.size - 1 - stages.index)
        return range(count - own.stop, count - own.start)

    def share(self, count: int) -> range:
        """This rank's heads. Where there are fewer than ranks, several ranks hold each."""
        group = self.ranks.tensor
        if count % group.size and group.size % count:
            raise ShardingError(f"{count} heads cannot be shared evenly among {group.size} ranks")
        first = count * group.index // group.size
        return range(first, first + max(1, count // group.size))

    def linear(
        self,
        outputs: Mapping[str, int | tuple[int, ...]],
        inputs: int,
        bias: bool = False,
        norm: Norm | None = None,
        gated: Activation | None = None,
        split: Split | None = None,
        unit: int = 1,
    ) -> Linear:
        """One product for the checkpoint's matrices in `outputs`: side by side, or gate and up.

        A tuple gives the sizes of matrices that the checkpoint stacks in one. `split` is the side that ranks
        share, in whole heads of `unit` values. One that is split by inputs sums its result over the ranks.
        """
        group = self.ranks.tensor
        if split == "inputs" and inputs // unit < group.size:
            raise ShardingError(f"{inputs // unit} heads are too few for {group.size} ranks")
        shares = [self._share(name, sizes, inputs, split, unit) for name, sizes in outputs.items()]
        biases = None
        if bias and not (split == "inputs" and group.index):
            biases = self.empty(sum(share.outputs for share in shares))
            for share, place in zip(shares, places(biases, shares, gated), strict=True):
                self.want(
                    f"{share.name}.bias", place, None if share.outputs == share.shape[0] else share.bias
                )
        self.linears.append(linear := self.format.linear(self, shares, biases, norm, gated))
        self.shares[linear], linear.fuses = shares, not self.adapted
        if split == "inputs" and group.size > 1:
            linear.summed = group
        return linear

    def linear_of(self, product: Product) -> Linear:
        self.linears.append(Linear(product, self.kernels))
        return self.linears[-1]

    def embedding(self, name: str, vocab_size: int, hidden: int) -> Embedding:
        share = self._share(name, vocab_size, hidden, "outputs", 1)
        return Embedding(self.format.dense(self, share), vocab_size, self.ranks.tensor)

    def logits(self, matrix: str | Embedding, vocab_size: int, hidden: int, norm: Norm) -> Logits:
        """From a matrix of the checkpoint, or tied to the embedding."""
        if isinstance(matrix, Embedding):
            self.head = self.linear_of(Product(matrix.weight, norm=norm))
        else:
            self.head = self.linear({matrix: vocab_size}, hidden, norm=norm, split="outputs")
            self.head.fuses = True  # it takes no adapter
        return Logits(self.head, vocab_size, self.ranks.tensor)

    def attention(
        self,
        shape: HeadShape,
        rotary: Rotary,
        norms: tuple[Norm, Norm] | None,
        softmax: Softmax,
    ) -> Attention:
        """The next attention layer, with this rank's heads. Each has its own slice of every page."""
        own = HeadShape(len(self.share(shape.heads)), len(self.share(shape.kv_heads)), shape.head_dim)
        self.attentions.append(Attention(len(self.attentions), own, rotary, norms, softmax, self.kernels))
        return self.attentions[-1]

    def _share(
        self, name: str, sizes: int | tuple[int, ...], inputs: int, split: Split | None, unit: int
    ) -> Share:
        def held(size: int, side: Split, first: int = 0) -> range:
            if side != split:
                return range(first, first + size)
            group = self.ranks.tensor
            units = self.share(size // unit) if unit > 1 else even_part(size, group.size, group.index)
            return range(first + units.start * unit, first + units.stop * unit)

        stacked = (sizes,) if isinstance(sizes, int) else sizes
        firsts = accumulate(stacked, initial=0)
        rows = tuple(held(size, "outputs", first) for size, first in zip(stacked, firsts, strict=False))
        return Share(name, (sum(stacked), inputs), rows, held(inputs, "inputs"))


def _read_renamed(read: Read, rename: Callable[[str], str], stored: Mapping[str, Tensor]) -> Tensor:
    return read(Renamed(stored, rename))
