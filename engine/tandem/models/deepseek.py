"""The families with latent attention: DeepSeek V2 and V3, and MiniCPM3.

A checkpoint's layers past `num_hidden_layers`, which predict further tokens, are for `draft_heads`.
"""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

from torch import Tensor

from tandem.layers.attention import Batch
from tandem.layers.latent import LatentAttention, LatentShape
from tandem.layers.parts import Parts
from tandem.layers.rotary import rotary_angles
from tandem.models import mixtures
from tandem.models.decoder import Decoder, Ends
from tandem.models.llama import FeedForward, Mlp
from tandem_kernels.norm import Norm
from tandem_kernels.rope import Rotary

LATENT_EPS = 1e-6  # of the norms within attention, whatever the config's


class Layer:
    def __init__(
        self,
        config: Any,
        index: int,
        rotary: Rotary,
        parts: Parts,
        feed_forward: Callable[[Any, str, int, Norm, Parts], FeedForward],
    ) -> None:
        at, hidden, bias = f"model.layers.{index}", config.hidden_size, config.attention_bias
        attn, heads, rank = f"{at}.self_attn", config.num_attention_heads, config.kv_lora_rank
        shape = LatentShape(heads, rank, config.qk_nope_head_dim, config.qk_rope_head_dim, config.v_head_dim)
        key, before = (
            shape.plain + shape.turned,
            parts.norm(f"{at}.input_layernorm", hidden, config.rms_norm_eps),
        )
        by_heads = partial(parts.linear, split="outputs", unit=key)

        if narrow := config.q_lora_rank:
            norm = parts.norm(f"{attn}.q_a_layernorm", narrow, LATENT_EPS)
            self.to_query = [
                parts.linear({f"{attn}.q_a_proj": narrow}, hidden, bias, before),
                by_heads({f"{attn}.q_b_proj": heads * key}, narrow, norm=norm),
            ]
        else:
            self.to_query = [by_heads({f"{attn}.q_proj": heads * key}, hidden, norm=before)]
        self.to_latent = parts.linear(
            {f"{attn}.kv_a_proj_with_mqa": rank + shape.turned}, hidden, bias, before
        )
        norm = parts.norm(f"{attn}.kv_a_layernorm", rank, LATENT_EPS)
        scale = key**-0.5 * _sharpening(config.rope_parameters)
        self.attention = LatentAttention(parts, f"{attn}.kv_b_proj", shape, rotary, norm, scale)
        self.out = parts.linear(
            {f"{attn}.o_proj": hidden}, heads * shape.value, bias, split="inputs", unit=shape.value
        )
        norm = parts.norm(f"{at}.post_attention_layernorm", hidden, config.rms_norm_eps)
        self.feed_forward = feed_forward(config, at, index, norm, parts)

    def attend(self, x: Tensor, batch: Batch) -> Tensor:
        q = x
        for linear in self.to_query:
            q = linear(q)
        return self.attention.attend(q, self.to_latent(x), batch)

    def finish(self, x: Tensor, attended: Tensor) -> None:
        self.out.add_to(x, attended)
        self.feed_forward.add_to(x)


def rotary_of(config: Any, context: int, parts: Parts) -> Rotary:
    angles = rotary_angles(config, config.qk_rope_head_dim, context, parts.device)
    return Rotary(angles, neighbours=bool(getattr(config, "rope_interleave", True)))


def deepseek(config: Any, context: int, parts: Parts) -> Decoder:
    rotary = rotary_of(config, context, parts)
    return Decoder(
        config, parts, lambda index: Layer(config, index, rotary, parts, mixtures.deepseek), Ends()
    )


def minicpm3(config: Any, context: int, parts: Parts) -> Decoder:
    """A dense model, which scales its embeddings, its logits and all that is added to the residual stream."""
    rotary = Rotary(rotary_angles(config, config.qk_rope_head_dim, context, parts.device))

    def layer(index: int) -> Layer:
        made = Layer(config, index, rotary, parts, Mlp)
        assert isinstance(made.feed_forward, Mlp)
        made.out.scale = made.feed_forward.down.scale = config.scale_depth / config.num_hidden_layers**0.5
        return made

    ends = Ends(embedding_scale=config.scale_emb, logit_scale=config.dim_model_base / config.hidden_size)
    return Decoder(config, parts, layer, ends)


def _sharpening(rope: dict[str, Any]) -> float:
    """YaRN's factor on the scores of a stretched context."""
    if rope.get("rope_type", "default") == "default" or not rope.get("mscale_all_dim"):
        return 1.0
    return (1 + 0.1 * rope["mscale_all_dim"] * math.log(max(1, rope["factor"]))) ** 2
