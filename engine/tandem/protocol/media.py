"""Pictures and videos between a router and a worker.

A router sends bytes of RGB at the size that the model takes, which the device normalises: an eighth to a
quarter of what a processor's floats would be. Each piece says which tokens it stands in for, so a worker
never looks for placeholders, and one that a user types is a token like any other.
"""

import math
from typing import NamedTuple

from msgspec import Struct

MAX_PIECE_TOKENS = 16_384  # a worker keeps memory free to encode this many at once
MAX_REQUEST_BYTES = 128 << 20  # of pixels


class Mosaic(NamedTuple):
    """How the tiles after the first, which shows the whole picture, are put together. In patches."""

    rows: int  # of tiles
    columns: int
    top: int  # the padding to cut from both ends
    left: int
    height: int  # what the rest is resized to
    width: int


class Pixels(Struct, frozen=True, omit_defaults=True, weakref=True):
    """What an encoder turns into one run of tokens."""

    digest: bytes  # of every other field
    shape: tuple[int, int, int]  # tiles or frames, height, width
    data: bytes  # [*shape, 3]
    mean: tuple[float, float, float]  # on the scale of a byte
    std: tuple[float, float, float]
    mosaic: Mosaic | None = None
    seconds: float = 0.0  # from one frame of a video to the next; 0 for a picture


class Media(Struct, frozen=True, array_like=True):
    """Pixels in the place of the prompt's tokens from `start` to `end`."""

    start: int
    end: int
    pixels: Pixels


class Sight(Struct, frozen=True, omit_defaults=True):
    """The pixels that a model takes: square tiles of one size, or else any number of cells."""

    side: int  # of a tile or a cell
    tile_tokens: int = 0  # 0 for cells, each of which is one token
    cell_frames: int = 1  # frames of a video that share their cells
    mosaics: bool = False  # it takes mosaics and videos of tiles, and marks where rows and pieces end
    whole: bool = False  # the tokens of a piece all see each other, so no chunk may end among them

    def tokens(self, pixels: Pixels) -> int:
        """Raises ValueError for pixels that the encoder cannot take."""
        planes, height, width = pixels.shape
        if min(pixels.shape) < 1 or len(pixels.data) != planes * height * width * 3:
            raise ValueError(f"{len(pixels.data)} bytes are not RGB of the shape {pixels.shape}")
        in_range = all(abs(mean) <= 255 for mean in pixels.mean) and all(std >= 1 / 255 for std in pixels.std)
        if not (in_range and 0 <= pixels.seconds < 1e6):  # true of NaN
            raise ValueError("the pixels' mean, deviation or time is out of range")
        count = self._of_tiles(pixels) if self.tile_tokens else self._of_cells(pixels)
        if not count:
            raise ValueError(f"this model takes no pixels of the shape {pixels.shape}")
        if count > MAX_PIECE_TOKENS:
            raise ValueError(f"its {count:,} tokens are over the limit of {MAX_PIECE_TOKENS:,}")
        return count

    def _of_cells(self, pixels: Pixels) -> int:
        planes, height, width = pixels.shape
        if height % self.side or width % self.side or (planes > 1 and planes % self.cell_frames):
            return 0
        return -(-planes // self.cell_frames) * (height // self.side) * (width // self.side)

    def _of_tiles(self, pixels: Pixels) -> int:
        planes, patches = pixels.shape[0], math.isqrt(self.tile_tokens)
        if pixels.shape[1:] != (self.side, self.side):
            return 0
        if not (pixels.mosaic or pixels.seconds):
            return self.tile_tokens + self.mosaics if planes == 1 else 0
        if not self.mosaics:
            return 0
        if not pixels.mosaic:  # a frame has half the patches each way
            return planes * math.ceil(patches / 2) ** 2 + 1
        rows, columns, top, left, height, width = pixels.mosaic
        fits = 0 <= height <= rows * patches - 2 * top and 0 <= width <= columns * patches - 2 * left
        if min(pixels.mosaic) < 0 or planes != 1 + rows * columns or planes == 1 or not fits:
            return 0
        return self.tile_tokens + height * (width + 1)
