"""gpt-oss: Llama with experts, biases, a window in every other layer, and a sink for each head."""

from collections.abc import Mapping
from typing import Any

from torch import Tensor

from tandem.layers.attention import HeadShape
from tandem.layers.parts import Parts
from tandem.layers.rotary import rotary_angles
from tandem.models import mixtures
from tandem.models.decoder import Decoder, Ends
from tandem.models.llama import Family, Layer
from tandem.weights.checkpoint import stored_tensor
from tandem_kernels.rope import Rotary


def gpt_oss(config: Any, context: int, parts: Parts) -> Decoder:
    shape = HeadShape(config.num_attention_heads, config.num_key_value_heads, config.head_dim)
    rotary = Rotary(rotary_angles(config, shape.head_dim, context, parts.device))
    family, own = Family(feed_forward=mixtures.gpt_oss), parts.share(shape.heads)

    def layer(index: int) -> Layer:
        made, name = (
            Layer(config, family, index, shape, rotary, parts),
            f"model.layers.{index}.self_attn.sinks",
        )

        def read(stored: Mapping[str, Tensor]) -> Tensor:
            return stored_tensor(stored, name, [shape.heads])[own.start : own.stop]

        sinks = parts.want(name, parts.empty(len(own)), read)
        made.attention.softmax = made.attention.softmax._replace(sinks=sinks)
        return made

    return Decoder(config, parts, layer, Ends())
