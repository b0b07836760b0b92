"""The Llama architecture, and the families that differ from it in details or in the feed-forward block."""

from collections.abc import Callable
from functools import cache, partial
from typing import Any, NamedTuple, Protocol

from torch import Tensor

from tandem.config.errors import SetupError
from tandem.layers.attention import Batch, HeadShape
from tandem.layers.parts import Parts
from tandem.layers.rotary import rotary_angles
from tandem.models.decoder import Decoder, Ends
from tandem_kernels.activation import Activation
from tandem_kernels.attention import Softmax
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
        names: dict[str, int | tuple[int, ...]] = {f"{at}.mlp.gate_proj": inner, f"{at}.mlp.up_proj": inner}
        if stacked:
            names = {f"{at}.mlp.gate_up_proj": (inner, inner)}
        self.up = parts.linear(names, hidden, bias, norm, activation(config), split="outputs")
        self.down = parts.linear({f"{at}.mlp.down_proj": hidden}, inner, bias, split="inputs")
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
        by_heads = partial(parts.linear, unit=shape.head_dim)

        names: dict[str, Any] = {f"{attn}.q_proj": q, f"{attn}.k_proj": kv, f"{attn}.v_proj": kv}
        if family.stacked_qkv:
            names = {f"{attn}.qkv_proj": (q, kv, kv)}
        self.qkv = by_heads(names, hidden, qkv_bias, norm(f"{at}.input_layernorm", hidden), split="outputs")
        norms = None
        if family.qk_norm:
            norms = (norm(f"{attn}.q_norm", shape.head_dim), norm(f"{attn}.k_norm", shape.head_dim))
        self.attention = parts.attention(shape, rotary, norms, _softmax(config, family, index, shape))
        self.out = by_heads({f"{attn}.o_proj": hidden}, q, bias and family.out_bias, split="inputs")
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


class Llama(Decoder):
    def __init__(self, config: Any, context: int, parts: Parts, family: Family) -> None:
        hidden, heads = config.hidden_size, config.num_attention_heads
        head_dim = getattr(config, "head_dim", None) or hidden // heads
        shape = HeadShape(heads, config.num_key_value_heads, head_dim)
        kinds = getattr(config, "layer_types", None) or [None] * config.num_hidden_layers

        @cache
        def rotary(kind: str | None) -> Rotary:
            return Rotary(
                rotary_angles(config, head_dim, context, parts.device, kind),
                getattr(config, "turns_neighbours", family.turns_neighbours),
            )

        def layer(index: int) -> Layer:
            angles = rotary(kinds[index] if kinds[index] in config.rope_parameters else None)
            return Layer(config, family, index, shape, angles, parts)

        ends = Ends(
            embedding_scale=getattr(config, "embedding_multiplier", hidden**0.5 if family.gemma else 1.0),
            norm_offset=float(family.gemma),
            logit_scale=1 / getattr(config, "logits_scaling", 1.0),
            logit_cap=getattr(config, "final_logit_softcapping", None),
        )
        super().__init__(config, parts, layer, ends)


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
