"""From a file's bytes to upright RGB, as a viewer would show it.

The bytes decide the format, whatever type they were sent as. Sizes are checked before any pixel is decoded.
"""

import binascii
import bisect
import io
import warnings
from collections.abc import Callable, Iterator
from typing import Any
from urllib.parse import unquote_to_bytes

import numpy as np
from PIL import ExifTags, Image, PngImagePlugin, UnidentifiedImageError

from tandem.api.media.fetch import BadMedia

FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF", "AVIF")  # some of the others start programs
MAX_PIXELS = 52_000_000  # a phone's 50 megapixels have room
MAX_ASPECT = 200  # a processor that scales up the short side would need gigabytes for more
MAX_FRAME_PIXELS = 4096 * 2304
MAX_FRAMES = 108_000  # an hour at 30 a second
MAX_STRETCH = 4  # of a video's pixel, in width to height. More is taken for a mistake.
URL_SAFE = bytes.maketrans(b"-_", b"+/")
TURNS = {  # by EXIF's orientation
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}

# Editors write profiles and histories of several megabytes. Pillow's limit on their sum still holds.
PngImagePlugin.MAX_TEXT_CHUNK = 16 << 20


def from_data_url(url: bytes) -> bytes:
    head, comma, data = url.partition(b",")
    if not comma:
        raise BadMedia("a data: URL needs a comma before its data")
    if b"%" in data:
        data = unquote_to_bytes(data)
    if not head.lower().rstrip().endswith(b";base64"):
        return data
    data = data.translate(URL_SAFE, b" \t\r\n").rstrip(b"=")
    try:
        return binascii.a2b_base64(data + b"=" * (-len(data) % 4), strict_mode=True)
    except binascii.Error as error:
        raise BadMedia(f"its base64 is not valid: {error}") from None


def open_picture(data: bytes) -> Image.Image:
    """The first frame, if it has several."""
    Image.init()
    known = [name for name in FORMATS if name in Image.OPEN]
    try:
        with warnings.catch_warnings(action="ignore"):  # of sizes, for which the limit here is lower
            image = Image.open(io.BytesIO(data), formats=known)
            _check_size(*image.size, MAX_PIXELS)
            image.load()
            turn, clean = _turn(image), _rgb(image)
            del image  # or a large one would be held three times
            return clean if turn is None else clean.transpose(turn)
    except BadMedia:
        raise
    except Image.DecompressionBombError:
        raise BadMedia(f"its pixels are over the limit of {MAX_PIXELS:,}") from None
    except UnidentifiedImageError:
        raise BadMedia(f"it is corrupt, or in none of the formats {', '.join(known)}") from None
    except Exception as error:  # decoders share no exception type
        raise BadMedia(f"it is corrupt: {error!s:.200}") from None


def _check_size(width: int, height: int, most: int) -> None:
    if width * height > most:
        raise BadMedia(f"its {width}x{height} pixels are over the limit of {most:,}")
    if not 0 < max(width, height) <= MAX_ASPECT * min(width, height):
        raise BadMedia(f"its {width}x{height} pixels are over the limit of {MAX_ASPECT} to 1 in shape")


def _turn(image: Image.Image) -> Image.Transpose | None:
    """Pillow's `exif_transpose` also writes the other tags back, and fails on one of an unexpected type."""
    try:
        return TURNS.get(image.getexif().get(ExifTags.Base.Orientation, 1))
    except Exception:  # of no one type. A viewer shows the picture all the same.
        return None


def _rgb(image: Image.Image) -> Image.Image:
    if image.mode in ("I", "F"):
        raise BadMedia(
            "its greys are signed, of 32 bits or floats, so white is unknown: save it in 8 or 16 bits"
        )
    if image.mode.startswith("I"):  # 16 bits of grey, which `convert` would clip
        deep = np.asarray(image)
        grey = (deep >> 8).clip(0, 255).astype(np.uint8)
        if "transparency" in image.info:
            grey[deep == image.info["transparency"]] = 255
        image = Image.fromarray(grey)
    if not image.has_transparency_data:
        return image if image.mode == "RGB" else image.convert("RGB")
    image = image if image.mode == "RGBA" else image.convert("RGBA")
    white = Image.new("RGB", image.size, "white")
    white.paste(image, mask=image)
    return white


def _corrupt(error: Exception) -> BadMedia:
    """FFmpeg's errors also carry a number and a file name, which mean nothing to a client."""
    return BadMedia(f"it is corrupt: {getattr(error, 'strerror', None) or error!s:.200}")


class Video:
    """An MP4, MOV, WebM or Matroska file. Only what leads up to the chosen frames is decoded."""

    def __init__(self, data: bytes) -> None:
        import av

        # The format is never left to FFmpeg: some, such as playlists, have it open other files and URLs.
        if data[4:8] in (b"ftyp", b"moov", b"mdat", b"wide", b"free"):
            kind = "mp4"
        elif data.startswith(b"\x1a\x45\xdf\xa3"):
            kind = "matroska"
        else:
            raise BadMedia("it is corrupt, or in none of the formats MP4, MOV, WebM, Matroska")
        self._errors = (av.FFmpegError, UnicodeError)
        limit = {"max_pixels": str(2 * MAX_FRAME_PIXELS)}  # a frame may be larger than the header says
        # A title that is no UTF-8 must not matter. PyAV 19 dropped the argument for that.
        lenient: dict[str, Any] = (
            {"metadata_errors": "ignore"} if int(av.__version__.split(".")[0]) < 19 else {}
        )
        try:
            self._file: Any = av.open(io.BytesIO(data), format=kind, options=limit, **lenient)
            if not self._file.streams.video or not self._file.streams.video[0].codec_context:
                raise BadMedia("it has no video track that can be decoded")
            track: Any = self._file.streams.video[0]
            self._track = track
            track.codec_context.options = limit
            _check_size(track.codec_context.width, track.codec_context.height, MAX_FRAME_PIXELS)
            self._times, self._keys = self._index()
        except self._errors as error:
            raise _corrupt(error) from None
        self.frames = count = len(self._times)
        span = float((self._times[-1] - self._times[0]) * track.time_base)
        self.seconds = span * count / (count - 1) if span else 1.0

    def _index(self) -> tuple[list[int], list[int]]:
        """When each frame is shown, and each key frame."""
        times, keys = [], []
        for number, packet in enumerate(self._file.demux(self._track)):
            if number > MAX_FRAMES:  # the last packet is an empty one
                raise BadMedia(f"its frames are over the limit of {MAX_FRAMES:,}")
            if packet.pts is not None:
                times += [packet.pts] * (not packet.is_discard)
                keys += [packet.pts] * packet.is_keyframe
        if keys:  # a recording of a stream may begin with frames that cannot be decoded
            times = [time for time in times if time >= keys[0]]
        if not times:
            raise BadMedia("it is corrupt: it has no frame")
        return sorted(times), sorted(keys)

    def sample(self, count: int, shrink: Callable[[Image.Image], np.ndarray]) -> list[np.ndarray]:
        """What is shown in the middle of `count` equal times. One frame at a time has its full size."""
        first, span = self._times[0], self._times[-1] - self._times[0]
        # The last frame is taken to last as long as the average one. In integers, so a tie is exact.
        whole, parts = span * self.frames, 2 * count * max(1, self.frames - 1)
        middles = [first + (2 * part + 1) * whole // parts for part in range(count)]
        wanted = [self._times[bisect.bisect(self._times, time) - 1] for time in middles]
        try:
            return [shrink(self._upright(frame)) for frame in self._frames_at(wanted)]
        except self._errors as error:
            raise _corrupt(error) from None

    def _upright(self, frame: Any) -> Image.Image:
        image, stretch = frame.to_image(), self._track.sample_aspect_ratio or 1
        if stretch != 1 and 1 / MAX_STRETCH <= stretch <= MAX_STRETCH:
            image = image.resize((max(1, round(image.width * stretch)), image.height))
        return image.rotate(frame.rotation, expand=True)

    def _frames_at(self, times: list[int]) -> Iterator[Any]:
        frame: Any = None
        for time in times:
            keys = bisect.bisect(self._keys, time)
            if frame is None or keys > bisect.bisect(self._keys, frame.pts):
                # Asked for `time`, MP4 may give the next key frame, if that is stored before the frame.
                self._file.seek(self._keys[keys - 1] if keys else time, stream=self._track)
                frame, frames = None, self._file.decode(self._track)
            while frame is None or frame.pts is None or frame.pts < time:
                if (frame := next(frames, None)) is None:
                    raise BadMedia("it is corrupt: a frame that it lists cannot be decoded")
            _check_size(frame.width, frame.height, MAX_FRAME_PIXELS)
            yield frame
