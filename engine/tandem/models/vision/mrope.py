"""M-RoPE: each token has a position in time, down and across, and each turns its own share of a head.

For text the three are equal. A picture takes fewer positions than tokens, so the text after it is turned as
by ordinary rope, at its index plus a shift. The shift is never positive, so the table of angles covers it.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from tandem.config.errors import SetupError
from tandem.layers.rotary import rotary_angles
from tandem.models.vision.qwen import grid_of
from tandem.protocol.media import Media, Sight


class MRope:
    def __init__(self, config: Any, sight: Sight, context: int, device: torch.device) -> None:
        text = config.text_config
        head_dim = text.hidden_size // text.num_attention_heads
        sections = text.rope_parameters.get("mrope_section", [16, 24, 24])
        if len(sections) != 3 or 2 * sum(sections) != head_dim:
            raise SetupError(f"`mrope_section` is {sections}, and must be three parts of {head_dim // 2}")
        self._table = rotary_angles(text, head_dim, context, device)
        self._axes = torch.from_numpy(np.tile(np.repeat(range(3), sections), 2)).to(device)
        self._sight = sight
        self._rate = getattr(config.vision_config, "tokens_per_second", None)  # Qwen2-VL just counts frames

    def positions(self, media: Sequence[Media]) -> np.ndarray:
        """[tokens, 3], up to and with the first token after the last piece."""
        runs, index, position = [], 0, 0
        for piece in media:
            runs.append(np.arange(position, position + piece.start - index)[:, None].repeat(3, axis=1))
            position += piece.start - index
            grid = grid_of(piece.pixels, self._sight)
            places = np.indices(grid).reshape(3, -1).T
            if self._rate and grid[0] > 1:
                step = self._rate * piece.pixels.seconds * self._sight.cell_frames
                # Time runs faster in a video that would otherwise take more positions than tokens.
                places[:, 0] = places[:, 0] * min(step, (len(places) - 1) / (grid[0] - 1))
            runs.append(position + places)
            index, position = piece.end, position + int(places.max()) + 1
        return np.concatenate([*runs, np.full((1, 3), position)])

    def angles(self, positions: Tensor) -> Tensor:
        """[tokens, 3] -> a row of the rotary table for each token."""
        return self._table.gather(0, positions[:, self._axes])
