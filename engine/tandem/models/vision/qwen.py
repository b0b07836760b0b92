"""The encoder of Qwen2-VL and Qwen2.5-VL, which takes pictures of any size. A token is a cell of patches.

Most of Qwen2.5-VL's layers attend within small windows. The patches of a call are ordered so that windows of
one size lie together, whichever picture they are of. Such a layer is then one dense attention for each size,
with no padding, mask or gather.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from tandem.config.errors import SetupError
from tandem.layers.parts import Parts
from tandem.models.vision.base import Dense, LayerNorm, Mlp, attend, normalised, upload
from tandem.protocol.media import MAX_PIECE_TOKENS, Pixels, Sight
from tandem_kernels.matmul import LIBRARY, Product
from tandem_kernels.rope import Rotary

EPS = 1e-6
THETA = 10_000.0
ALIGN = 64  # Qwen2.5-VL's 3,420 inner values are no multiple of 8, which cuBLAS's fast kernels need

Grid = tuple[int, int, int]  # of cells: in time, down, across
Runs = list[tuple[int, int]]  # so many runs of so many cells, one after another


class Layout(NamedTuple):
    order: np.ndarray  # the cells, window by window
    windows: Runs  # in that order
    frames: Runs  # in the pictures' own
    places: np.ndarray  # [cells, 2]: row and column, in `order`


@functools.lru_cache(256)
def _of_grid(grid: Grid, window: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Each cell's window, that window's size, and the cell's place."""
    time, row, column = np.indices(grid).reshape(3, -1)
    _, number, sizes = np.unique(
        (time * grid[1] + row // window) * grid[2] + column // window, return_inverse=True, return_counts=True
    )
    return number, sizes[number], np.stack([row, column], axis=1)


def lay_out(grids: Sequence[Grid], window: int) -> Layout:
    """`window` is a side, in cells."""
    numbers, sizes, places = map(
        np.concatenate, zip(*(_of_grid(grid, window) for grid in grids), strict=True)
    )
    pieces = np.repeat(np.arange(len(grids)), [np.prod(grid) for grid in grids])
    order = np.lexsort((numbers, pieces, sizes))
    windows = [
        (int(n // size), int(size)) for size, n in zip(*np.unique(sizes, return_counts=True), strict=True)
    ]
    return Layout(order, windows, [(time, down * across) for time, down, across in grids], places[order])


class GatedMlp:
    """With its norm. Its inner width is padded with zeros."""

    def __init__(self, config: Any, at: str, parts: Parts) -> None:
        if config.hidden_act != "silu":
            raise SetupError(f"the encoder's activation {config.hidden_act!r} is not supported, only silu")
        width, inner = config.hidden_size, config.intermediate_size
        padded = -(-inner // ALIGN) * ALIGN
        up, bias = parts.empty(2 * padded, width).zero_(), parts.empty(2 * padded).zero_()
        for first, name in enumerate(("gate_proj", "up_proj")):
            parts.want(f"{at}.mlp.{name}.weight", up[first : 2 * inner : 2])
            parts.want(f"{at}.mlp.{name}.bias", bias[first : 2 * inner : 2])
        down = parts.empty(width, padded).zero_()
        parts.want(f"{at}.mlp.down_proj.weight", down[:, :inner])
        self._up = Product(up, bias, parts.norm(f"{at}.norm2", width, EPS), "silu")
        self._down = Product(down, parts.tensor(f"{at}.mlp.down_proj.bias", width))
        self._matmul = parts.kernels.matmul

    def __call__(self, x: Tensor) -> Tensor:
        return self._matmul(self._matmul(x, self._up, LIBRARY), self._down, LIBRARY)


class Block:
    def __init__(self, config: Any, at: str, width: int, parts: Parts) -> None:
        self.norm = _norm(config, f"{at}.norm1", width, parts)
        self.qkv = Dense(parts, f"{at}.attn.qkv", width, 3 * width)
        self.out = Dense(parts, f"{at}.attn.proj", width, width)
        self.feed_forward: Callable[[Tensor], Tensor]
        if _has_windows(config):
            self.feed_forward = GatedMlp(config, at, parts)
        else:
            norm, widths = (
                _norm(config, f"{at}.norm2", width, parts),
                (width, int(width * config.mlp_ratio), width),
            )
            mlp = Mlp(parts, (f"{at}.mlp.fc1", f"{at}.mlp.fc2"), widths, config.hidden_act)
            self.feed_forward = lambda x: mlp(norm(x))


class Qwen:
    def __init__(self, whole: Any, parts: Parts) -> None:
        config = whole.vision_config
        windows, self._heads = _has_windows(config), config.num_heads
        width = config.hidden_size if windows else config.embed_dim
        self._patch, self._merge, frames = (
            config.patch_size,
            config.spatial_merge_size,
            config.temporal_patch_size,
        )
        if self._heads % 2:
            raise SetupError(f"an encoder with an odd number of heads, {self._heads}, is not supported")
        self.sight = Sight(self._patch * self._merge, cell_frames=frames)
        self.working_values = MAX_PIECE_TOKENS * self._merge**2 * 16 * width
        self._window = config.window_size // self.sight.side if windows else MAX_PIECE_TOKENS
        self._across_windows = set(config.fullatt_block_indexes) if windows else set()

        self._weight = parts.tensor(
            "visual.patch_embed.proj.weight", width, 3, frames, self._patch, self._patch
        )
        self._blocks = [Block(config, f"visual.blocks.{i}", width, parts) for i in range(config.depth)]
        self._norm, cell = _norm(config, "visual.merger.ln_q", width, parts), width * self._merge**2
        names = "visual.merger.mlp.0", "visual.merger.mlp.2"
        self._merger = Mlp(parts, names, (cell, cell, whole.text_config.hidden_size), "gelu")

        half = width // self._heads // 2
        self._frequencies = (1 / THETA ** (torch.arange(0, half, 2).float() / half)).to(parts.device)
        self._turn = parts.kernels.rope_and_store
        # To that kernel, queries and keys are all queries, and the values are keys and values of padding.
        self._no_cache = parts.empty(1, 2, self._heads // 2, 1, 2 * half)

    def __call__(self, pieces: Sequence[Pixels]) -> Sequence[Tensor]:
        device, grids = self._weight.device, [grid_of(piece, self.sight) for piece in pieces]
        layout = lay_out(grids, self._window)
        order, back = upload(np.stack([layout.order, np.argsort(layout.order)]), device)
        cells = torch.cat([self._cells(piece) for piece in pieces])[order]
        x = torch.nn.functional.linear(cells.flatten(0, 1), self._weight.flatten(1))
        rotary = self._rotary(layout.places)
        each = torch.arange(len(x), dtype=torch.int32, device=device)
        padding = torch.full_like(each, -1)
        for number, block in enumerate(self._blocks):
            qkv = block.qkv(block.norm(x)).view(len(x), 3 * self._heads, -1)
            self._turn(qkv, self._no_cache, rotary, each, padding, None)
            by_cell = qkv.view(len(order), -1, 3, self._heads, qkv.shape[2])
            if number in self._across_windows:
                attended = _attend_runs(by_cell[back], layout.frames)[order]
            else:
                attended = _attend_runs(by_cell, layout.windows)
            x += block.out(attended.flatten(0, 1))
            x += block.feed_forward(x)
        tokens = self._merger(self._norm(x).view(len(order), -1))[back]
        return tokens.split([int(np.prod(grid)) for grid in grids])

    def _cells(self, pixels: Pixels) -> Tensor:
        """[cells, patches of a cell, values of a patch]. A picture is a video that stands still."""
        (time, down, across), merge, patch = grid_of(pixels, self.sight), self._merge, self._patch
        x = normalised(pixels, self._weight).view(time, -1, down, merge, patch, across, merge, patch, 3)
        x = x.expand(-1, self.sight.cell_frames, *x.shape[2:])
        return x.permute(0, 2, 5, 3, 6, 8, 1, 4, 7).reshape(time * down * across, merge**2, -1)

    def _rotary(self, places: np.ndarray) -> Rotary:
        """A row of angles for each patch: half go by its row, and half by its column."""
        within = np.indices((self._merge, self._merge)).reshape(2, -1).T
        patches = (places[:, None] * self._merge + within).reshape(-1, 2).astype(np.float32)
        angles = (upload(patches, self._weight.device)[:, :, None] * self._frequencies).flatten(1)
        return Rotary(torch.cat([angles.cos(), angles.sin()], dim=1))


def grid_of(pixels: Pixels, sight: Sight) -> Grid:
    frames, height, width = pixels.shape
    return -(-frames // sight.cell_frames), height // sight.side, width // sight.side


def _attend_runs(qkv: Tensor, runs: Runs) -> Tensor:
    """[cells, patches, 3, heads, head_dim] -> [cells, patches, heads * head_dim]."""
    groups = qkv.split([count * cells for count, cells in runs])
    results = [
        attend(group.view(count, -1, *qkv.shape[2:])).reshape(*group.shape[:2], -1)
        for group, (count, _) in zip(groups, runs, strict=True)
    ]
    return results[0] if len(results) == 1 else torch.cat(results)


def _has_windows(config: Any) -> bool:
    return hasattr(config, "fullatt_block_indexes")


def _norm(config: Any, name: str, width: int, parts: Parts) -> Callable[[Tensor], Tensor]:
    if _has_windows(config):
        return functools.partial(parts.kernels.rms_norm, norm=parts.norm(name, width, EPS))
    return LayerNorm(parts, name, width, EPS)
