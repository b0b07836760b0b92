"""What every decoder has around its layers: the embedding, the final norm and the logits.

A stage of a pipeline has some of the layers, and takes the residual stream from the stage before it.
"""

from collections.abc import Callable
from typing import Any, NamedTuple, Protocol

from torch import Tensor

from tandem.layers.attention import Batch
from tandem.layers.parts import Parts

EMBEDDING = "model.embed_tokens"


class Layer(Protocol):
    def attend(self, x: Tensor, batch: Batch) -> Tensor:
        """Reads the residual stream x: [tokens, hidden], and fills the cache. Returns [tokens, ...]."""

    def finish(self, x: Tensor, attended: Tensor) -> None:
        """Adds attention's and the feed-forward block's results to some or all rows of x."""


class Ends(NamedTuple):
    embedding_scale: float = 1.0
    norm_offset: float = 0.0
    logit_scale: float = 1.0
    logit_cap: float | None = None


class Decoder:
    splits = True  # over ranks, by tensor, pipeline or experts

    def __init__(self, config: Any, parts: Parts, layer: Callable[[int], Layer], ends: Ends) -> None:
        self.vocab_size: int = config.vocab_size
        self.width: int = config.hidden_size
        self._ends, self._ranks, self._dtype = ends, parts.ranks, parts.dtype
        self._finishes_all = parts.ranks.sharding.splits_model or parts.adapted
        self._normalise = parts.kernels.rms_norm
        tied, sizes = config.tie_word_embeddings, (self.vocab_size, self.width)
        if parts.ranks.is_first_stage or (tied and parts.ranks.is_last_stage):
            self.embedding = parts.embedding(EMBEDDING, *sizes)
        self.layers = [layer(index) for index in parts.layers(config.num_hidden_layers)]
        if parts.ranks.is_last_stage:
            self.norm = parts.norm("model.norm", self.width, config.rms_norm_eps, ends.norm_offset)
            self.logits = parts.logits(self.embedding if tied else "lm_head", *sizes, self.norm)
            self.logits.linear.scale = ends.logit_scale

    def embed(self, batch: Batch) -> Tensor:
        """[tokens, hidden]."""
        x = self.embedding(batch.inputs.tokens)
        return x if self._ends.embedding_scale == 1 else x.mul_(self._ends.embedding_scale)

    def body(self, batch: Batch, embedded: Tensor | None = None) -> tuple[Tensor, ...]:
        """`embedded` is `embed`'s result, where the caller has changed it."""
        stages, tokens = self._ranks.pipeline, batch.inputs.tokens
        if stages.index:
            x = stages.receive(tokens.new_empty(len(tokens), self.width, dtype=self._dtype), stages.index - 1)
        else:
            x = self.embed(batch) if embedded is None else embedded
        for layer in self.layers[:-1]:
            layer.finish(x, layer.attend(x, batch))
        attended = self.layers[-1].attend(x, batch)
        if not self._finishes_all:
            return x, attended
        # Ranks finish the last layer together, for every token, since they sample different numbers of them.
        # Adapters are planned by the step's tokens, of which the head has only some.
        self.layers[-1].finish(x, attended)
        if self._ranks.is_last_stage:
            return (x,)
        stages.send(x, stages.index + 1)
        return ()

    def head(self, *state: Tensor, out: Tensor | None = None) -> Tensor:
        logits, cap = self.logits(self._finished(*state), out), self._ends.logit_cap
        return logits.div_(cap).tanh_().mul_(cap) if cap else logits

    def hidden(self, *state: Tensor) -> Tensor:
        return self._normalise(self._finished(*state), self.norm)

    def _finished(self, x: Tensor, attended: Tensor | None = None) -> Tensor:
        if attended is not None:
            self.layers[-1].finish(x, attended)
        return x
