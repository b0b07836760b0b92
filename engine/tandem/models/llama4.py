"""Llama 4's language model.

Most layers turn their queries and keys, and attend within a chunk. The others see the whole context with no
positions, and sharpen their scores as it grows.
"""

from typing import Any

import torch
from torch import Tensor

from tandem.config.errors import SetupError
from tandem.layers.attention import Batch, HeadShape
from tandem.layers.parts import Parts
from tandem.layers.rotary import rotary_angles
from tandem.models import llama, mixtures
from tandem.models.decoder import Decoder, Ends
from tandem_kernels.norm import Norm
from tandem_kernels.rope import Rotary


class Layer(llama.Layer):
    sharpening: Tensor | None = None  # [positions, 1]: multiplies the queries

    def attend(self, x: Tensor, batch: Batch) -> Tensor:
        qkv, (heads, _, head_dim) = self.qkv(x), self.attention.shape
        if self.sharpening is not None:
            qkv[:, : heads * head_dim].mul_(torch.embedding(self.sharpening, batch.inputs.positions))
        return self.attention(qkv, batch)


def llama4(config: Any, context: int, parts: Parts) -> Decoder:
    shape, device = (
        HeadShape(config.num_attention_heads, config.num_key_value_heads, config.head_dim),
        parts.device,
    )
    # The model normalises after turning, and the kernel before. That is the same while turning keeps lengths.
    scaling = config.rope_parameters.get("rope_type")
    if config.use_qk_norm and scaling in ("yarn", "longrope"):
        raise SetupError(f"Llama 4 with `use_qk_norm` and the rope scaling {scaling!r} is not supported")
    norm = Norm(parts.empty(shape.head_dim).fill_(1), config.rms_norm_eps)
    turning = Rotary(rotary_angles(config, shape.head_dim, context, device), neighbours=True)
    still = Rotary(torch.tensor([1.0, 0.0], device=device).repeat(context, 1), neighbours=True)
    steps = torch.arange(1, context + 1, device=device)[:, None] // config.floor_scale
    sharpening = 1 + config.attn_scale * steps.float().log1p() if config.attn_temperature_tuning else None
    family = llama.Family(windows=False, feed_forward=mixtures.llama4)

    def layer(index: int) -> Layer:
        turns = config.no_rope_layers[index]  # 1 where there is rope, despite the name
        made = Layer(config, family, index, shape, turning if turns else still, parts)
        if not turns:
            made.sharpening = sharpening
        elif config.use_qk_norm:
            made.attention.norms = (norm, norm)
        if config.layer_types[index] == "chunked_attention":
            softmax = made.attention.softmax
            made.attention.softmax = softmax._replace(window=config.attention_chunk_size, chunked=True)
        return made

    return Decoder(config, parts, layer, Ends())


def llama4_within(config: Any, context: int, parts: Parts) -> Decoder:
    """The same from a checkpoint that has a vision tower too, which is left out."""
    with parts.within(lambda name: f"language_model.{name}"):
        return llama4(config, context, parts)
