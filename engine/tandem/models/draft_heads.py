"""Heads that draft from the model's own states: EAGLE, EAGLE-3, and DeepSeek's layer for the next token.

Each is one decoder layer. It takes a state and the token after it, and gives the state that comes next.
"""

from collections.abc import Callable, Mapping
from typing import Any, Protocol

import torch
from torch import Tensor

from tandem.config.errors import SetupError
from tandem.layers.attention import Batch, HeadShape
from tandem.layers.embedding import Embedding
from tandem.layers.linear import Linear
from tandem.layers.parts import Parts
from tandem.layers.rotary import rotary_angles
from tandem.models import deepseek, llama, mixtures
from tandem.models.decoder import Layer
from tandem_kernels.attention import Softmax
from tandem_kernels.norm import Norm
from tandem_kernels.rope import Rotary


class Borrowed(Protocol):
    """The model's own two ends."""

    def embedding(self) -> Embedding: ...

    def logits(self, norm: Norm | None) -> Linear:
        """With this norm in place of its own."""


class DraftHead:
    # The model's layers whose inputs `fuse` makes a state of. With none, it is the model's hidden state.
    taps: tuple[int, ...] = ()
    fuse: Linear
    embedding: Embedding
    layer: Layer
    logits: Callable[[Tensor, Tensor | None], Tensor]

    def body(self, embedded: Tensor, states: Tensor, batch: Batch) -> tuple[Tensor, Tensor]:
        """Both are [tokens, width]. As `Model.body`."""
        raise NotImplementedError

    def head(self, x: Tensor, attended: Tensor, out: Tensor | None = None) -> Tensor:
        self.layer.finish(x, attended)
        return self.logits(x, out)

    def next_states(self, x: Tensor) -> Tensor:
        """From the x that `head` has finished."""
        return x


class _EagleLayer(llama.Layer):
    """Llama's, with no norm before attention, whose input may be wider."""

    def __init__(self, config: Any, at: str, inputs: int, context: int, parts: Parts) -> None:
        hidden, heads, attn = config.hidden_size, config.num_attention_heads, f"{at}.self_attn"
        dim = getattr(config, "head_dim", None) or hidden // heads
        q, kv = heads * dim, config.num_key_value_heads * dim
        names = {f"{attn}.q_proj": q, f"{attn}.k_proj": kv, f"{attn}.v_proj": kv}
        self.qkv = parts.linear(names, inputs, config.qkv_bias)
        rotary = Rotary(rotary_angles(config, dim, context, parts.device))
        shape = HeadShape(heads, config.num_key_value_heads, dim)
        self.attention = parts.attention(shape, rotary, None, Softmax(dim**-0.5))
        self.out = parts.linear({f"{attn}.o_proj": hidden}, q)
        norm = parts.norm(f"{at}.post_attention_layernorm", hidden, config.rms_norm_eps)
        self.feed_forward = llama.Mlp(config, at, 0, norm, parts)


class Eagle(DraftHead):
    def __init__(
        self, config: Any, stored: Mapping[str, Tensor], context: int, parts: Parts, borrowed: Borrowed
    ) -> None:
        hidden = config.hidden_size
        self.embedding, self.logits = borrowed.embedding(), borrowed.logits(None)
        self._join = parts.linear({"fc": hidden}, 2 * hidden, "fc.bias" in stored)
        self.layer = _EagleLayer(config, "layers.0", hidden, context, parts)

    def body(self, embedded: Tensor, states: Tensor, batch: Batch) -> tuple[Tensor, Tensor]:
        x = self._join(torch.cat([embedded, states], dim=1))
        return x, self.layer.attend(x, batch)


class Eagle3(DraftHead):
    """It may score only some of the vocabulary. `d2t` has the distance from each of those to its token id."""

    def __init__(
        self, config: Any, stored: Mapping[str, Tensor], context: int, parts: Parts, borrowed: Borrowed
    ) -> None:
        hidden, eps, self._vocab = config.hidden_size, config.rms_norm_eps, config.vocab_size
        at = "midlayer" if "midlayer.hidden_norm.weight" in stored else "layers.0"
        self.taps, self._normalise = config.taps, parts.kernels.rms_norm
        self._adds_to_normed = getattr(config, "norm_before_residual", False)
        if "embed_tokens.weight" in stored:
            self.embedding = parts.embedding("embed_tokens", self._vocab, hidden)
        else:
            self.embedding = borrowed.embedding()
        self.fuse = parts.linear({"fc": hidden}, len(self.taps) * hidden)
        self._token_norm = parts.norm(f"{at}.input_layernorm", hidden, eps)
        self._state_norm = parts.norm(f"{at}.hidden_norm", hidden, eps)
        self.layer = _EagleLayer(config, at, 2 * hidden, context, parts)

        scored = config.draft_vocab_size
        self.logits = self._scores = parts.head = parts.linear(
            {"lm_head": scored}, hidden, norm=parts.norm("norm", hidden, eps)
        )
        if scored != self._vocab:
            self._ids, self.logits = _token_ids(stored, scored, self._vocab).to(parts.device), self._spread

    def body(self, embedded: Tensor, states: Tensor, batch: Batch) -> tuple[Tensor, Tensor]:
        normed = self._normalise(states, self._state_norm)
        both = torch.cat([self._normalise(embedded, self._token_norm), normed], dim=1)
        return normed if self._adds_to_normed else states, self.layer.attend(both, batch)

    def _spread(self, x: Tensor, out: Tensor | None) -> Tensor:
        """Over the whole vocabulary, since a token's noise goes by its id."""
        out = x.new_empty(len(x), self._vocab) if out is None else out
        return out.fill_(-torch.inf).index_copy_(1, self._ids, self._scores(x))


class NextToken(DraftHead):
    """The layer after a DeepSeek checkpoint's last."""

    def __init__(self, config: Any, context: int, parts: Parts, borrowed: Borrowed) -> None:
        index, hidden = config.num_hidden_layers, config.hidden_size
        at, self._normalise = f"model.layers.{index}", parts.kernels.rms_norm
        self._token_norm, self._state_norm, self._last_norm = (
            parts.norm(f"{at}.{name}", hidden, config.rms_norm_eps)
            for name in ("enorm", "hnorm", "shared_head.norm")
        )
        self.embedding, self.logits = borrowed.embedding(), borrowed.logits(self._last_norm)
        self._join = parts.linear({f"{at}.eh_proj": hidden}, 2 * hidden)
        rotary = deepseek.rotary_of(config, context, parts)
        self.layer = deepseek.Layer(config, index, rotary, parts, mixtures.deepseek)

    def body(self, embedded: Tensor, states: Tensor, batch: Batch) -> tuple[Tensor, Tensor]:
        both = [self._normalise(embedded, self._token_norm), self._normalise(states, self._state_norm)]
        x = self._join(torch.cat(both, dim=1))
        return x, self.layer.attend(x, batch)

    def next_states(self, x: Tensor) -> Tensor:
        return self._normalise(x, self._last_norm)


def _token_ids(stored: Mapping[str, Tensor], scored: int, vocab: int) -> Tensor:
    if "d2t" in stored and stored["d2t"].shape == (scored,):
        ids = stored["d2t"].long() + torch.arange(scored)
        if ids.min() >= 0 and ids.max() < vocab:
            return ids
    raise SetupError(f"the draft model lacks a tensor d2t that maps its {scored} tokens into {vocab}")
