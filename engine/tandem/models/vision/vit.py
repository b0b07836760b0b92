"""The vision transformer of CLIP and SigLIP, on square tiles. The two differ only at their ends."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from tandem.config.errors import SetupError
from tandem.layers.parts import Parts
from tandem.models.vision.base import Dense, LayerNorm, Mlp, attend, normalised
from tandem.protocol.media import Pixels

KINDS = ("clip_vision_model", "siglip_vision_model", "idefics3_vision", "idefics3", "smolvlm_vision")
PATCHES_AT_ONCE = 32_768


class Block:
    def __init__(self, config: Any, at: str, parts: Parts) -> None:
        width, eps, self._heads = config.hidden_size, config.layer_norm_eps, config.num_attention_heads
        self._first, self._second = (LayerNorm(parts, f"{at}.layer_norm{n}", width, eps) for n in (1, 2))
        self._qkv = Dense(parts, [f"{at}.self_attn.{x}_proj" for x in "qkv"], width, width)
        self._out = Dense(parts, f"{at}.self_attn.out_proj", width, width)
        widths = width, config.intermediate_size, width
        self._mlp = Mlp(parts, (f"{at}.mlp.fc1", f"{at}.mlp.fc2"), widths, config.hidden_act)

    def __call__(self, x: Tensor, causal: bool = False) -> Tensor:
        """x: [runs, tokens, width]."""
        x = x + self._out(attend(self._qkv(self._first(x)).unflatten(2, (3, self._heads, -1)), causal))
        return x.add_(self._mlp(self._second(x)))


class Vit:
    def __init__(self, config: Any, parts: Parts, taps: Sequence[int] | None = None) -> None:
        """`taps` are the hidden states to give side by side, 0 being the embeddings. Default: the output."""
        if config.model_type not in KINDS:
            raise SetupError(f"the vision tower {config.model_type} is not supported, only CLIP and SigLIP")
        width, depth, eps = config.hidden_size, config.num_hidden_layers, config.layer_norm_eps
        self.side, self._patch = config.image_size, config.patch_size
        self.across: int = self.side // self._patch  # patches
        self.has_class = config.model_type == "clip_vision_model"  # a token before the patches
        self.working_values = PATCHES_AT_ONCE * (2 * config.intermediate_size + 8 * width)
        self._taps = [tap % (depth + 1) for tap in taps or [depth]]

        at = "vision_model.embeddings"
        self._weight = parts.tensor(f"{at}.patch_embedding.weight", width, 3, self._patch, self._patch)
        self._bias = None if self.has_class else parts.tensor(f"{at}.patch_embedding.bias", width)
        self._places = parts.tensor(f"{at}.position_embedding.weight", self.across**2 + self.has_class, width)
        if self.has_class:
            self._class = parts.tensor(f"{at}.class_embedding", width)
            self._before = LayerNorm(parts, "vision_model.pre_layrnorm", width, eps)
        self._blocks = [
            Block(config, f"vision_model.encoder.layers.{i}", parts) for i in range(max(self._taps))
        ]
        self._after = None if taps else LayerNorm(parts, "vision_model.post_layernorm", width, eps)

    def __call__(self, pieces: Sequence[Pixels], project: Callable[[Tensor], Tensor]) -> Tensor:
        """What `project` makes of [tiles, tokens, width], for the tiles of all pieces."""
        tiles = torch.cat([normalised(piece, self._weight) for piece in pieces])
        at_once = max(1, PATCHES_AT_ONCE // self.across**2)
        return torch.cat([project(self._encode(some)) for some in tiles.split(at_once)])

    def _encode(self, tiles: Tensor) -> Tensor:
        across, patch = self.across, self._patch
        patches = tiles[:, : across * patch, : across * patch].reshape(-1, across, patch, across, patch, 3)
        patches = patches.permute(0, 1, 3, 5, 2, 4).reshape(len(tiles), across**2, -1)
        x = functional.linear(patches, self._weight.flatten(1), self._bias)
        if self.has_class:
            x = self._before(torch.cat([self._class.expand(len(x), 1, -1), x], dim=1) + self._places)
        else:
            x += self._places
        kept = {0: x}
        for number, block in enumerate(self._blocks, 1):
            x = block(x)
            if number in self._taps:
                kept[number] = x
        return self._after(x) if self._after else torch.cat([kept[tap] for tap in self._taps], dim=2)
