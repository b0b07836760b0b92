"""What the runner needs of a model."""

from typing import Protocol

from torch import Tensor

from tandem.layers.attention import Batch


class Model(Protocol):
    """A forward pass in two halves, cut after the last attention.

    Every token needs the body, which fills the cache. Only those that are sampled from need the head.
    """

    vocab_size: int
    width: int  # of a hidden state

    def body(self, batch: Batch) -> tuple[Tensor, ...]:
        """Returns what the head needs, as tensors of shape [tokens, ...]."""

    def head(self, *state: Tensor, out: Tensor | None = None) -> Tensor:
        """From some rows of the body's result, which it may change, to their logits: [rows, vocabulary]."""

    def hidden(self, *state: Tensor) -> Tensor:
        """As `head`, but only as far as the final norm: [rows, width]."""
