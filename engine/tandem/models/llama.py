"""The Llama architecture, and the families that differ from it in details or in the feed-forward block."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor

from tandem.config.errors import SetupError
from tandem.layers.attention import Batch, HeadShape
from tandem.layers.parts import Parts
from tandem.layers.rotary import rotary_angles
from tandem_kernels.matmul import Product
from tandem_kernels.norm import Norm


class FeedForward(Protocol):
    def add_to(self, x: Tensor) -> None:
        """Reads the residual stream x: [tokens, hidden], and adds to it."""


class Mlp:
    def __init__(self, config: Any, at: str, index: int, norm: Norm, parts: Parts) -> None:
        hidden, inner, bias = config.hidden_size, config.intermediate_size, getattr(config, "mlp_bias", False)
        names = {f"{at}.mlp.gate_proj": inner, f"{at}.mlp.up_proj": inner}
        self.up = parts.linear(names, hidden, bias, norm, gated=True)
        self.down = parts.linear({f"{at}.mlp.down_proj": hidden}, inner, bias)

    def add_to(self, x: Tensor) -> None:
        self.down.add_to(x, self.up(x))


class Family(NamedTuple):
    qkv_bias: bool = False  # and then none on the output
    qk_norm: bool = False
    windows: bool = True  # whether the config's sliding window counts
    feed_forward: Callable[[Any, str, int, Norm, Parts], FeedForward] = Mlp


class Layer:
    def __init__(
        self, config: Any, family: Family, index: int, shape: HeadShape, angles: Tensor, parts: Parts
    ):
        at, hidden, eps = f"model.layers.{index}", config.hidden_size, config.rms_norm_eps
        attn = f"{at}.self_attn"
        q, kv = shape.heads * shape.head_dim, shape.kv_heads * shape.head_dim
        attn_bias = not family.qkv_bias and getattr(config, "attention_bias", False)

        self.qkv = parts.linear(
            {f"{attn}.q_proj": q, f"{attn}.k_proj": kv, f"{attn}.v_proj": kv},
            hidden,
            bias=getattr(config, "qkv_bias", family.qkv_bias) or attn_bias,
            norm=parts.norm(f"{at}.input_layernorm", hidden, eps),
        )
        norms = None
        if family.qk_norm:
            q_norm, k_norm = (parts.norm(f"{attn}.{x}_norm", shape.head_dim, eps) for x in "qk")
            norms = (q_norm, k_norm)
        window = _window(config, index) if family.windows else None
        scale = getattr(config, "attention_multiplier", shape.head_dim**-0.5)
        self.attention = parts.attention(shape, angles, norms, window, scale)
        self.out = parts.linear({f"{attn}.o_proj": hidden}, q, bias=attn_bias)
        self.out.scale = getattr(config, "residual_multiplier", 1.0)
        norm = parts.norm(f"{at}.post_attention_layernorm", hidden, eps)
        self.feed_forward = family.feed_forward(config, at, index, norm, parts)

    def attend(self, x: Tensor, batch: Batch) -> Tensor:
        return self.attention(self.qkv(x), batch)

    def finish(self, x: Tensor, attended: Tensor) -> None:
        """Adds to the residual stream x: [tokens, hidden]."""
        self.out.add_to(x, attended)
        self.feed_forward.add_to(x)


class Llama:
    def __init__(self, config: Any, context: int, parts: Parts, family: Family) -> None:
        if config.hidden_act != "silu":
            raise SetupError(f"the activation {config.hidden_act!r} is not supported, only 'silu'")
        hidden, heads = config.hidden_size, config.num_attention_heads
        shape = HeadShape(
            heads, config.num_key_value_heads, getattr(config, "head_dim", None) or hidden // heads
        )
        angles = rotary_angles(config, shape.head_dim, context, parts.device)

        self.vocab_size = vocab = config.vocab_size
        self.width = hidden
        self.embedding = parts.tensor("model.embed_tokens.weight", vocab, hidden)
        self.layers = [
            Layer(config, family, i, shape, angles, parts) for i in range(config.num_hidden_layers)
        ]
        weight = (
            self.embedding if config.tie_word_embeddings else parts.tensor("lm_head.weight", vocab, hidden)
        )
        self.logits = parts.linear_of(
            Product(weight, norm=parts.norm("model.norm", hidden, config.rms_norm_eps))
        )
        self._normalise = partial(parts.kernels.rms_norm, norm=self.logits.product.norm)
        self.logits.scale = 1 / getattr(config, "logits_scaling", 1.0)
        self.embedding_scale = getattr(config, "embedding_multiplier", 1.0)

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
        return self.logits(x, out)

    def hidden(self, *state: Tensor) -> Tensor:
        x, attended = state
        self.layers[-1].finish(x, attended)
        return self._normalise(x)


def _window(config: Any, index: int) -> int | None:
    kinds = getattr(config, "layer_types", None)
    return config.sliding_window if not kinds or kinds[index] == "sliding_attention" else None
