"""From a picture or a video to a model's pixels, by its transformers processor. It runs in `pool`'s children.

The processors are those on PIL, which need no torch. They resize, crop and tile; scaling to floats is left to
the device. The video processors do need torch, so a frame is resized as a picture would be.
"""

import hashlib
import math
from pathlib import Path
from typing import Any

import numpy as np
from msgspec import msgpack
from msgspec.structs import replace
from PIL import Image

from tandem.api.media.decode import Video, from_data_url, open_picture
from tandem.api.media.families import WORDS
from tandem.api.media.fetch import BadMedia
from tandem.api.media.pool import Job, Processed
from tandem.protocol.media import MAX_PIECE_TOKENS, Mosaic, Pixels, Sight
from tandem.weights.source import read_json

FRAMES_A_SECOND = 2
MOST_TILE_FRAMES = 32
LOW_DETAIL_CELLS = 256
FRAME_CELLS = (128, 768)  # the range that Qwen's videos were trained in


class Tiles:
    """One tile a picture: LLaVA 1.5, Gemma 3 and CLIP."""

    def __init__(self, folder: Path) -> None:
        self._config = read_json(folder / "config.json")
        self._words = WORDS[self._config["model_type"]]
        self._own = own = image_processor(folder)
        scale = own.rescale_factor if own.do_rescale else 1.0
        mean, std = (own.image_mean, own.image_std) if own.do_normalize else (0.0, 1.0)
        self._mean, self._std = (tuple((np.broadcast_to(x, 3) / scale).tolist()) for x in (mean, std))

    def process(self, job: Job, data: bytes) -> Processed:
        data = from_data_url(data) if job.data_url else data
        done = self.video(Video(data), job) if job.video else self.picture(open_picture(data), job)
        for at, piece in enumerate(done.pieces):
            digest = hashlib.sha256(msgpack.encode((job.salt, replace(piece, data=b""))))
            digest.update(piece.data)
            done.pieces[at] = replace(piece, digest=digest.digest())
        return done

    def picture(self, image: Image.Image, job: Job) -> Processed:
        return Processed(self._text("image"), [self._pixels(self._tile(image, job)[None])])

    def video(self, video: Video, job: Job) -> Processed:
        """As pictures, one after another. Their text has a few tokens too."""
        tiles = video.sample(_frames(video, job, job.sight.tile_tokens + 4), lambda x: self._tile(x, job))
        return Processed(self._text("image") * len(tiles), [self._pixels(tile[None]) for tile in tiles])

    def _tile(self, image: Image.Image, job: Job) -> np.ndarray:
        return self._run(image)[0][0]

    def _run(self, images: Any, **options: Any) -> tuple[np.ndarray, Any]:
        """Returns [tiles, height, width, 3], and the processor's whole answer."""
        answer = self._own(images, do_rescale=False, do_normalize=False, **options)
        tiles = np.asarray(answer["pixel_values"], np.uint8)
        return tiles.reshape(-1, *tiles.shape[-3:]).transpose(0, 2, 3, 1), answer

    def _resized(self, image: Image.Image, height: int, width: int) -> np.ndarray:
        return np.asarray(image.resize((width, height), self._own.resample))

    def _text(self, kind: str) -> str:
        return self._words[kind].around.format(self._words[kind].slot)

    def _pixels(self, planes: np.ndarray, mosaic: Mosaic | None = None, seconds: float = 0.0) -> Pixels:
        count, height, width, _ = planes.shape
        return Pixels(b"", (count, height, width), planes.tobytes(), self._mean, self._std, mosaic, seconds)


class LabelledTiles(Tiles):
    """SmolVLM: each tile is a piece, which the text names by its row and column."""

    EDGE = "<fake_token_around_image>"

    def picture(self, image: Image.Image, job: Job) -> Processed:
        options = {"do_image_splitting": False} if job.low else {}
        tiles, answer = self._run([[image]], do_pad=False, return_row_col_info=True, **options)
        rows, columns = range(answer["rows"][0][0]), range(answer["cols"][0][0])
        lines = ["".join(f"{self.EDGE}<row_{r + 1}_col_{c + 1}><image>" for c in columns) for r in rows]
        text = "\n".join([*lines, "", self._text("image")]) if lines else self._text("image")
        return Processed(text, [self._pixels(tile[None]) for tile in tiles])

    def _tile(self, image: Image.Image, job: Job) -> np.ndarray:
        return self._run([[image]], do_pad=False, do_image_splitting=False)[0][0]

    def _text(self, kind: str) -> str:
        return f"{self.EDGE}<global-img><image>{self.EDGE}"


class Mosaics(Tiles):
    """LLaVA-NeXT: the whole picture as one tile, and then in as many as suit its shape."""

    def picture(self, image: Image.Image, job: Job) -> Processed:
        if job.low:
            return super().picture(image, job)
        tiles = self._run(image)[0]
        return Processed(self._text("image"), [self._pixels(tiles, self._mosaic(image, job.sight))])

    def _tile(self, image: Image.Image, job: Job) -> np.ndarray:
        return self._resized(image, job.sight.side, job.sight.side)

    def _mosaic(self, image: Image.Image, sight: Sight) -> Mosaic:
        from transformers.image_processing_utils import select_best_resolution

        best = select_best_resolution((image.height, image.width), self._own.image_grid_pinpoints)
        rows, columns = (side // sight.side for side in best)
        height, width = (tiles * math.isqrt(sight.tile_tokens) for tiles in (rows, columns))
        top = left = 0
        if image.width / image.height > width / height:
            top = (height - int(round(image.height * (width / image.width), 7))) // 2
        else:
            left = (width - int(round(image.width * (height / image.height), 7))) // 2
        return Mosaic(rows, columns, top, left, height - 2 * top, width - 2 * left)


class OneVision(Mosaics):
    """It bounds a mosaic's tokens, takes one tile for each of several pictures, and knows videos."""

    def picture(self, image: Image.Image, job: Job) -> Processed:
        if job.alone and not job.low:
            return super().picture(image, job)
        tile = self._run([[image, Image.new("RGB", (8, 8))]])[0][:1]  # its way with one of several
        return Processed(self._text("image"), [self._pixels(tile)])

    def video(self, video: Video, job: Job) -> Processed:
        count = _frames(video, job, math.ceil(math.isqrt(job.sight.tile_tokens) / 2) ** 2 + 1)
        frames = np.stack(video.sample(count, lambda image: self._tile(image, job)))
        return Processed(self._text("video"), [self._pixels(frames, seconds=video.seconds / count)])

    def _mosaic(self, image: Image.Image, sight: Sight) -> Mosaic:
        mosaic = super()._mosaic(image, sight)
        most = int(self._config.get("vision_aspect_ratio", "anyres_max_9").rpartition("_")[2])
        ratio = math.sqrt(mosaic.height * mosaic.width / (most * sight.tile_tokens))
        if ratio <= 1.1:
            return mosaic
        return mosaic._replace(height=int(mosaic.height // ratio), width=int(mosaic.width // ratio))


class Cells(Tiles):
    """Qwen: the picture at about its own size. The processor's patches are cut on the device."""

    def picture(self, image: Image.Image, job: Job) -> Processed:
        cell, size = job.sight.side**2, self._own.size
        most = min(size["longest_edge"], cell * (LOW_DETAIL_CELLS if job.low else MAX_PIECE_TOKENS))
        fitted = self._resized(image, *self._fit(image, job.sight, size["shortest_edge"], most))
        return Processed(self._text("image"), [self._pixels(fitted[None])])

    def video(self, video: Video, job: Job) -> Processed:
        """A longer video first gets smaller frames, and then fewer."""
        sight, (least, most) = job.sight, FRAME_CELLS
        wanted = min(video.frames, round(video.seconds * FRAMES_A_SECOND)) // sight.cell_frames
        groups = max(1, min(wanted, job.tokens // least))
        cells, count = max(1, min(most, job.tokens // groups)), groups * sight.cell_frames
        sizes: list[tuple[int, int]] = []

        def shrink(image: Image.Image) -> np.ndarray:
            sizes.append(self._fit(image, sight, self._own.size["shortest_edge"], cells * sight.side**2))
            return self._resized(image, *sizes[0])  # a stream may change its size on the way

        frames = np.stack(video.sample(count, shrink))
        return Processed(self._text("video"), [self._pixels(frames, seconds=video.seconds / count)])

    def _fit(self, image: Image.Image, sight: Sight, least: int, most: int) -> tuple[int, int]:
        from transformers.models.qwen2_vl.image_processing_pil_qwen2_vl import smart_resize

        return smart_resize(image.height, image.width, sight.side, min(least, most), most)


def _frames(video: Video, job: Job, tokens_each: int) -> int:
    if job.tokens < tokens_each:
        raise BadMedia(f"one frame takes {tokens_each} tokens, and the context leaves it {job.tokens}")
    wanted = max(1, round(video.seconds * FRAMES_A_SECOND))
    return min(wanted, video.frames, job.tokens // tokens_each, MOST_TILE_FRAMES)


def image_processor(folder: Path) -> Any:
    """The checkpoint's own, on PIL."""
    from transformers.models.auto.image_processing_auto import AutoImageProcessor
    from transformers.models.idefics3.image_processing_pil_idefics3 import Idefics3ImageProcessorPil
    from transformers.models.qwen2_vl.image_processing_pil_qwen2_vl import Qwen2VLImageProcessorPil

    kind = read_json(folder / "config.json")["model_type"]
    if kind.startswith("qwen"):  # early checkpoints of 2.5 name a class that is gone
        return Qwen2VLImageProcessorPil.from_pretrained(folder)
    # SmolVLM's is a copy of this one. By name, transformers 5.17 gives neither without torchvision.
    if kind in ("idefics3", "smolvlm"):
        return Idefics3ImageProcessorPil.from_pretrained(folder)
    return AutoImageProcessor.from_pretrained(folder, backend="pil", trust_remote_code=False)


def load_processor(folder: Path) -> Tiles:
    kinds: dict[str, type[Tiles]] = {
        "idefics3": LabelledTiles,
        "smolvlm": LabelledTiles,
        "qwen2_vl": Cells,
        "qwen2_5_vl": Cells,
        "llava_next": Mosaics,
        "llava_onevision": OneVision,
    }
    return kinds.get(read_json(folder / "config.json")["model_type"], Tiles)(folder)
