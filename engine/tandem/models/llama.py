"""The Llama architecture, and the families that differ from it only in biases, QK-norm and windows."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from tandem.config.errors import SetupError
from tandem.layers.attention import Batch, HeadShape
from tandem.layers.parts import Parts
from tandem.layers.rotary import rotary_angles
from tandem_kernels.matmul import Product


class Family(NamedTuple):
    qkv_bias: bool = False  # always, whatever the config says
    qk_norm: bool = False
    windows: bool = True  # whether the config's sliding window counts


class Layer:
    def __init__(
        self, config: Any, family: Family, index: int, shape: HeadShape, angles: Tensor, parts: Parts
    ):
        at, hidden, eps = f"model.layers.{index}", config.hidden_size, config.rms_norm_eps
        attn, mlp, inner = f"{at}.self_attn", f"{at}.mlp", config.intermediate_size
        q, kv = shape.heads * shape.head_dim, shape.kv_heads * shape.head_dim
        attn_bias = not family.qkv_bias and getattr(config, "attention_bias", False)
        mlp_bias = getattr(config, "mlp_bias", False)

        self.qkv = parts.linear(
            {f"{attn}.q_proj": q, f"{attn}.k_proj": kv, f"{attn}.v_proj": kv},
            hidden,
            bias=family.qkv_bias or attn_bias,
            norm=parts.norm(f"{at}.input_layernorm", hidden, eps),
        )
        norms = None
        if family.qk_norm:
            q_norm, k_norm = (parts.norm(f"{attn}.{x}_norm", shape.head_dim, eps) for x in "qk")
            norms = (q_norm, k_norm)
        self.attention = parts.attention(
            shape, angles, norms, _window(config, index) if family.windows else None
        )
        self.out = parts.linear({f"{attn}.o_proj": hidden}, q, bias=attn_bias)
        self.up = parts.linear(
            {f"{mlp}.gate_proj": inner, f"{mlp}.up_proj": inner},
            hidden,
            bias=mlp_bias,
            norm=parts.norm(f"{at}.post_attention_layernorm", hidden, eps),
            gated=True,
        )
        self.down = parts.linear({f"{mlp}.down_proj": hidden}, inner, bias=mlp_bias)

    def attend(self, x: Tensor, batch: Batch) -> Tensor:
        return self.attention(self.qkv(x), batch)

    def finish(self, x: Tensor, attended: Tensor) -> None:
        """Adds to the residual stream x: [tokens, hidden]."""
        self.out.add_to(x, attended)
        self.down.add_to(x, self.up(x))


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

    def body(self, batch: Batch) -> tuple[Tensor, ...]:
        x = torch.embedding(self.embedding, batch.inputs.tokens)
        for layer in self.layers[:-1]:
            layer.finish(x, layer.attend(x, batch))
        return x, self.layers[-1].attend(x, batch)

    def head(self, *state: Tensor, out: Tensor | None = None) -> Tensor:
        x, attended = state
        self.layers[-1].finish(x, attended)
        return self.logits(x, out)


def _window(config: Any, index: int) -> int | None:
    kinds = getattr(config, "layer_types", None)
    return config.sliding_window if not kinds or kinds[index] == "sliding_attention" else None
