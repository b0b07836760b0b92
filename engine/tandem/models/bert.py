"""The BERT encoder, and RoBERTa, which differs from it only in where positions start."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from tandem.config.errors import SetupError
from tandem.layers.bidirectional import AttendWithin
from tandem.layers.parts import Parts


class Dense:
    """One product for the checkpoint's matrices in `names`, side by side. Its widths may be any."""

    def __init__(self, parts: Parts, names: list[str], inputs: int, outputs: int, bias: bool = True) -> None:
        self._product = parts.linear(dict.fromkeys(names, outputs), inputs, bias).product

    def __call__(self, x: Tensor) -> Tensor:
        return functional.linear(x, self._product.weight, self._product.bias)


class LayerNorm:
    def __init__(self, parts: Parts, at: str, config: Any) -> None:
        self._weight, self._bias = (
            parts.tensor(f"{at}.LayerNorm.{x}", config.hidden_size) for x in ("weight", "bias")
        )
        self._eps = config.layer_norm_eps

    def __call__(self, x: Tensor) -> Tensor:
        return functional.layer_norm(x, self._weight.shape, self._weight, self._bias, self._eps)


class Layer:
    def __init__(self, config: Any, at: str, parts: Parts) -> None:
        hidden, inner, self.heads = config.hidden_size, config.intermediate_size, config.num_attention_heads
        self.qkv = Dense(
            parts, [f"{at}.attention.self.{x}" for x in ("query", "key", "value")], hidden, hidden
        )
        self.out = Dense(parts, [f"{at}.attention.output.dense"], hidden, hidden)
        self.first_norm = LayerNorm(parts, f"{at}.attention.output", config)
        self.up = Dense(parts, [f"{at}.intermediate.dense"], hidden, inner)
        self.down = Dense(parts, [f"{at}.output.dense"], inner, hidden)
        self.second_norm = LayerNorm(parts, f"{at}.output", config)

    def __call__(self, x: Tensor, attend: AttendWithin) -> Tensor:
        x = self.first_norm(x + self.out(attend(self.qkv(x).view(len(x), 3, self.heads, -1))))
        return self.second_norm(x + self.down(functional.gelu(self.up(x))))


def first_position(config: Any) -> int:
    return 0 if config.model_type == "bert" else config.pad_token_id + 1


class Bert:
    def __init__(self, config: Any, parts: Parts) -> None:
        if config.hidden_act != "gelu":
            raise SetupError(f"the activation {config.hidden_act!r} is not supported, only 'gelu'")
        if getattr(config, "position_embedding_type", "absolute") != "absolute" or config.is_decoder:
            raise SetupError("only BERT encoders with absolute positions are supported")
        self.vocab_size, self.width = config.vocab_size, config.hidden_size
        sizes = {
            "word": config.vocab_size,
            "position": config.max_position_embeddings,
            "token_type": config.type_vocab_size,
        }
        self.words, positions, self.types = (
            parts.tensor(f"embeddings.{name}_embeddings.weight", size, self.width)
            for name, size in sizes.items()
        )
        self.positions = positions[first_position(config) :]
        self.norm = LayerNorm(parts, "embeddings", config)
        self.layers = [Layer(config, f"encoder.layer.{i}", parts) for i in range(config.num_hidden_layers)]

    def encode(self, tokens: Tensor, positions: Tensor, types: Tensor, attend: AttendWithin) -> Tensor:
        """Three of [tokens] -> [tokens, width]."""
        x = torch.embedding(self.words, tokens) + torch.embedding(
            self.types, types.clamp(max=len(self.types) - 1)
        )
        x = self.norm(x + torch.embedding(self.positions, positions))
        for layer in self.layers:
            x = layer(x, attend)
        return x
