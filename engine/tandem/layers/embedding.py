"""The two ends of a model. Each rank of a tensor group holds a part of the vocabulary."""

import torch
from torch import Tensor

from tandem.layers.linear import Linear
from tandem.layers.share import even_part
from tandem.parallel.ranks import Group


class Embedding:
    def __init__(self, weight: Tensor, vocab_size: int, group: Group) -> None:
        """weight: [this rank's tokens, hidden]."""
        self.weight, self._group = weight, group
        self._first = even_part(vocab_size, group.size, group.index).start

    def __call__(self, tokens: Tensor) -> Tensor:
        """[tokens] -> [tokens, hidden]. Only the group's first rank, which samples, has to know them."""
        if self._group.size == 1:
            return torch.embedding(self.weight, tokens)
        wanted = self._group.broadcast_(tokens) - self._first
        held = wanted.clamp(0, len(self.weight) - 1)
        return self._group.sum_(torch.embedding(self.weight, held).masked_fill_((held != wanted)[:, None], 0))


class Logits:
    def __init__(self, linear: Linear, vocab_size: int, group: Group) -> None:
        self.linear, self._group = linear, group
        self._widths = [len(even_part(vocab_size, group.size, index)) for index in range(group.size)]

    def __call__(self, x: Tensor, out: Tensor | None = None) -> Tensor:
        """[rows, hidden] -> [rows, vocabulary]."""
        if self._group.size == 1:
            return self.linear(x, out)
        own = self.linear(x)
        if short := max(self._widths) - own.shape[1]:
            own = torch.nn.functional.pad(own, (0, short))
        every = zip(self._group.gather(own), self._widths, strict=True)
        return torch.cat([part[:, :width] for part, width in every], dim=1, out=out)
