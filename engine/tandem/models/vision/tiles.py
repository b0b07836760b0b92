"""The encoders that put a projection after a `Vit`: SmolVLM's, Gemma 3's and LLaVA's."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from tandem.config.errors import SetupError
from tandem.layers.parts import Parts
from tandem.models.vision.base import Dense, Mlp
from tandem.models.vision.vit import Vit
from tandem.protocol.media import Pixels, Sight

PROJECTOR = "multi_modal_projector"


class SmolVlm:
    """A token is a square of patches, side by side."""

    def __init__(self, config: Any, parts: Parts) -> None:
        self._vit, self._fold = Vit(config.vision_config, parts), config.scale_factor
        widths = config.vision_config.hidden_size * self._fold**2, config.text_config.hidden_size
        self._out = Dense(parts, "connector.modality_projection.proj", *widths, bias=False)
        self.sight = Sight(self._vit.side, (self._vit.across // self._fold) ** 2)
        self.working_values = self._vit.working_values

    def __call__(self, pieces: Sequence[Pixels]) -> Sequence[Tensor]:
        return self._vit(pieces, self._project).unbind()

    def _project(self, x: Tensor) -> Tensor:
        across, fold = self._vit.across // self._fold, self._fold
        squares = x.view(len(x), across, fold, across, fold, -1).transpose(2, 3)
        return self._out(squares.reshape(len(x), across**2, -1))


class Gemma3:
    """A token is the mean of a square of patches."""

    def __init__(self, config: Any, parts: Parts) -> None:
        vision = config.vision_config
        self._vit, self._normalise = Vit(vision, parts), parts.kernels.rms_norm
        self._norm = parts.norm(
            f"{PROJECTOR}.mm_soft_emb_norm", vision.hidden_size, vision.layer_norm_eps, 1.0
        )
        widths = vision.hidden_size, config.text_config.hidden_size
        self._out = parts.tensor(f"{PROJECTOR}.mm_input_projection_weight", *widths)
        self.sight = Sight(self._vit.side, config.mm_tokens_per_image, whole=True)
        self.working_values = self._vit.working_values

    def __call__(self, pieces: Sequence[Pixels]) -> Sequence[Tensor]:
        return self._vit(pieces, self._project).unbind()

    def _project(self, x: Tensor) -> Tensor:
        across = math.isqrt(self.sight.tile_tokens)
        fold = self._vit.across // across
        means = x.view(len(x), across, fold, across, fold, -1).mean((2, 4))
        return (self._normalise(means.flatten(0, 2), self._norm) @ self._out).view(len(x), across**2, -1)


class Llava:
    """A token is a patch. NeXT and OneVision also put tiles together, and end each row with a token."""

    def __init__(self, config: Any, parts: Parts) -> None:
        taps = config.vision_feature_layer
        taps = [taps] if isinstance(taps, int) else taps
        self._vit = vit = Vit(config.vision_config, parts, taps)
        self._skip = int(config.vision_feature_select_strategy == "default")
        width, mosaics = config.text_config.hidden_size, config.model_type != "llava"
        if mosaics and self._skip != vit.has_class:
            raise SetupError("`vision_feature_select_strategy` must leave one token for each patch")
        self._mlp = Mlp(
            parts,
            (f"{PROJECTOR}.linear_1", f"{PROJECTOR}.linear_2"),
            (len(taps) * config.vision_config.hidden_size, width, width),
            config.projector_hidden_act,
            config.multimodal_projector_bias,
        )
        if mosaics:
            self._newline = parts.tensor("image_newline", width)
        self.sight = Sight(vit.side, vit.across**2 + vit.has_class - self._skip, mosaics=mosaics)
        self.working_values = 2 * vit.working_values  # its tokens are many, and as wide as the model

    def __call__(self, pieces: Sequence[Pixels]) -> Sequence[Tensor]:
        tiles = self._vit(pieces, lambda x: self._mlp(x[:, self._skip :]))
        if not self.sight.mosaics:
            return tiles.unbind()
        each = tiles.split([piece.shape[0] for piece in pieces])
        return [self._joined(own, piece) for own, piece in zip(each, pieces, strict=True)]

    def _joined(self, tiles: Tensor, pixels: Pixels) -> Tensor:
        """[tiles, patches, width] -> [tokens, width]."""
        across = self._vit.across
        if not pixels.mosaic:
            if pixels.seconds:
                tiles = _resized(tiles.unflatten(1, (across, across)), *[math.ceil(across / 2)] * 2)
            return torch.cat([tiles.flatten(0, -2), self._newline[None]])
        rows, columns, top, left, height, width = pixels.mosaic
        grid = tiles[1:].view(rows, columns, across, across, -1).transpose(1, 2).flatten(2, 3).flatten(0, 1)
        grid = grid[top : rows * across - top, left : columns * across - left]
        grid = _resized(grid[None], height, width)[0] if height and width else grid[:height, :width]
        return torch.cat([tiles[0], torch.cat([grid, self._newline.expand(height, 1, -1)], 1).flatten(0, 1)])


def _resized(grids: Tensor, height: int, width: int) -> Tensor:
    """[grids, rows, columns, values] -> [grids, height, width, values]."""
    if grids.shape[1:3] == (height, width):
        return grids
    return functional.interpolate(grids.permute(0, 3, 1, 2), (height, width), mode="bilinear").permute(
        0, 2, 3, 1
    )
