"""The Llama architecture, and the families that differ from it in details or in the feed-forward block."""

from collections.abc import Callable
from functools import cache, partial
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor

from tandem.config.errors import SetupError
from tandem.layers.attention import Batch, HeadShape
from tandem.layers.parts import Parts
from tandem.layers.rotary import rotary_angles
from tandem_kernels.activation import Activation
from tandem_kernels.attention import Softmax
from tandem_kernels.matmul import Product
from tandem_kernels.norm import Norm
from tandem_kernels.rope import Rotary


class FeedForward(Protocol):
    def add_to(self, x: Tensor) -> None:
        """Reads the residual stream x: [tokens, hidden], and adds to it."""


class Mlp:
    """With `stacked`, the checkpoint has gate and up in one matrix. `after` names a norm of the result."""

    def __init__(
        self,
        config: Any,
        at: str,
        index: int,
        norm: Norm,
        parts: Parts,
        stacked: bool = False,
        after: str = "",
    ) -> None:
        hidden, inner, bias = config.hidden_size, config.intermediate_size, getattr(config, "mlp_bias", False)
        if stacked:
            self.up = parts.stacked_gated_linear(
                f"{at}.mlp.gate_up_proj", inner, hidden, norm, activation(config)
            )
        else:
            names = {f"{at}.mlp.gate_proj": inner, f"{at}.mlp.up_proj": inner}
            self.up = parts.linear(names, hidden, bias, norm, activation(config))
        self.down = parts.linear({f"{at}.mlp.down_proj": hidden}, inner, bias)
        if after:
            self.down.after = parts.norm(f"{at}.{after}", hidden, norm.eps, norm.offset)

    def add_to(self, x: Tensor) -> None:
        self.down.add_to(x, self.up(x))


class Family(NamedTuple):
    """What a config does not say."""

    qkv_bias: bool = False  # whatever the config's `attention_bias`
    out_bias: bool = True  # whether `attention_bias` covers the output too
    stacked_qkv: bool = False  # one matrix in the checkpoint
    qk_norm: bool = False
    windows: bool = True  # whether the config's sliding window counts
    turns_neighbours: bool = False
    gemma: bool = False  # norms multiply by 1 + weight, and embeddings by the root of their width
    after_attention: str = ""  # names a norm of attention's result
    before_feed_forward: str = "post_attention_layernorm"
    feed_forward: Callable[[Any, str, int, Norm, Parts], FeedForward] = Mlp


class Layer:
    def __init__(
        self, config: Any, family: Family, index: int, shape: HeadShape, rotary: Rotary, parts: Parts
    ):
        at, hidden = f"model.layers.{index}", config.hidden_size
        attn, q, kv = f"{at}.self_attn", shape.heads * shape.head_dim, shape.kv_heads * shape.head_dim
        norm = partial(parts.norm, eps=config.rms_norm_eps, offset=float(family.gemma))
        bias = getattr(config, "attention_bias", False)
        qkv_bias = getattr(config, "qkv_bias", family.qkv_bias) or bias

        names = {f"{attn}.q_proj": q, f"{attn}.k_proj": kv, f"{attn}.v_proj": kv}
        if family.stacked_qkv:
            names = {f"{attn}.qkv_proj": q + 2 * kv}
        self.qkv = parts.linear(names, hidden, qkv_bias, norm(f"{at}.input_layernorm", hidden))
        norms = None
        if family.qk_norm:
            norms = (norm(f"{attn}.q_norm", shape.head_dim), norm(f"{attn}.k_norm", shape.head_dim))
        self.attention = parts.attention(shape, rotary, norms, _softmax(config, family, index, shape))
        self.out = parts.linear({f"{attn}.o_proj": hidden}, q, bias and family.out_bias)
        self.out.scale = getattr(config, "residual_multiplier", 1.0)
        if family.after_attention:
            self.out.after = norm(f"{at}.{family.after_attention}", hidden)
        before = norm(f"{at}.{family.before_feed_forward}", hidden)
        self.feed_forward = family.feed_forward(config, at, index, before, parts)

    def attend(self, x: Tensor, batch: Batch) -> Tensor:
        return self.attention(self.qkv(x), batch)

    def finish(self, x: Tensor, attended: Tensor) -> None:
        """Adds to the residual stream x: [tokens, hidden]."""
        self.out.add_to(x, attended)
        self.feed_forward.add_to(x)


class Llama:
    def __init__(self, config: Any, context: int, parts: Parts, family: Family) -> None:
        hidden, heads, vocab = config.hidden_size, config.num_attention_heads, config.vocab_size
        head_dim = getattr(config, "head_dim", None) or hidden // heads
        shape = HeadShape(heads, config.num_key_value_heads, head_dim)

        @cache
        def rotary(kind: str | None) -> Rotary:
            return Rotary(
                rotary_angles(config, head_dim, context, parts.device, kind), family.turns_neighbours
            )

        self.vocab_size, self.width = vocab, hidden
        self.embedding = parts.tensor("model.embed_tokens.weight", vocab, hidden)
        self.embedding_scale = getattr(config, "embedding_multiplier", hidden**0.5 if family.gemma else 1.0)
        self.layers = []
        for index, kind in enumerate(
            getattr(config, "layer_types", None) or [None] * config.num_hidden_layers
        ):
            angles = rotary(kind if kind in config.rope_parameters else None)
            self.layers.append(Layer(config, family, index, shape, angles, parts))
        tied = config.tie_word_embeddings
        self.norm = parts.norm("model.norm", hidden, config.rms_norm_eps, float(family.gemma))
        weight = self.embedding if tied else parts.tensor("lm_head.weight", vocab, hidden)
        self.logits = parts.linear_of(Product(weight, norm=self.norm))
        self.logits.scale = 1 / getattr(config, "logits_scaling", 1.0)
        self.logit_cap = getattr(config, "final_logit_softcapping", None)
        self._normalise = parts.kernels.rms_norm

    def body(self, batch: Batch) -> tuple[Tensor, ...]:
        x = torch.embedding(self.embedding, batch.inputs.tokens)
        if self.embedding_scale != 1:
            x *= self.embedding_scale
        for layer in self.layers[:-1]:
            layer.finish(x, layer.attend(x, batch))
        return x, self.layers[-1].attend(x, batch)

    def head(self, *state: Tensor, out: Tensor | None = None) -> Tensor:
        x, attended = state
        self.layers[-1].finish(x, attended)
        logits = self.logits(x, out)
        return logits.div_(self.logit_cap).tanh_().mul_(self.logit_cap) if self.logit_cap else logits

    def hidden(self, *state: Tensor) -> Tensor:
        x, attended = state
        self.layers[-1].finish(x, attended)
        return self._normalise(x, self.norm)


def activation(config: Any) -> Activation:
    name = getattr(config, "hidden_activation", None) or config.hidden_act
    if name not in ("silu", "gelu_pytorch_tanh"):
        raise SetupError(f"the activation {name!r} is not supported, only 'silu' and 'gelu_pytorch_tanh'")
    return "silu" if name == "silu" else "gelu"


def _softmax(config: Any, family: Family, index: int, shape: HeadShape) -> Softmax:
    if getattr(config, "use_bidirectional_attention", False):
        raise SetupError("a decoder with bidirectional attention is not supported")
    kinds = getattr(config, "layer_types", None)
    slides = family.windows and (not kinds or kinds[index] == "sliding_attention")
    return Softmax(
        getattr(
            config, "attention_multiplier", getattr(config, "query_pre_attn_scalar", shape.head_dim) ** -0.5
        ),
        config.sliding_window if slides else None,
        getattr(config, "attn_logit_softcapping", None),
    )
