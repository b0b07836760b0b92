"""Files as people send them, and the guard on URLs.

Every name here is resolved by a stub, and every address that a fetch could reach is a server of the test's.
Other addresses appear only as text, given to a function that opens nothing.
"""

import asyncio
import base64
import contextlib
import io
import os
import re
import signal
import socket
import struct
import textwrap
import zlib
from fractions import Fraction
from ipaddress import ip_network
from urllib.parse import quote

import numpy as np
import pytest
from aiohttp import web
from PIL import Image, ImageOps

from tandem.api.errors import ApiError
from tandem.api.media import decode, fetch, library
from tandem.api.media.decode import Video, from_data_url, open_picture
from tandem.api.media.fetch import BadMedia, Fetcher, is_allowed
from tandem.api.media.library import Library
from tandem.api.media.pool import Job
from tandem.api.media.processors import load_processor
from tandem.api.schema.content import Link
from tandem.config.router import RouterSettings
from tandem.protocol.media import Sight
from vision_models import data_url, drawing, filmed, saved

CLEAN = drawing(0)
GREY = CLEAN.convert("L")
CELLS = Sight(28, cell_frames=2)


def turned(format, **options):
    exif = Image.Exif()
    exif[0x0112] = 6  # to be shown a quarter turn clockwise
    return saved(CLEAN.transpose(Image.Transpose.ROTATE_90), format, exif=exif, **options)


def with_mistyped_tag():
    """Its resolution is text, beside a good orientation."""
    tags = struct.pack("<HHHII HHI4s I", 2, 0x0112, 3, 1, 6, 0x011A, 2, 3, b"72", 0)
    return saved(CLEAN.transpose(Image.Transpose.ROTATE_90), exif=b"Exif\0\0II*\0\x08\0\0\0" + tags)


def deep_see_through():
    deep = np.asarray(GREY).astype(np.uint16) * 257
    deep[deep == 65535] = 1
    return saved(Image.fromarray(deep), transparency=1)


def see_through():
    """Its white is transparent, over black."""
    rgba = np.array(CLEAN.convert("RGBA"))
    rgba[(rgba == 255).all(axis=2)] = 0
    return Image.fromarray(rgba)


def png_of_size(width, height):
    """A header, which is all that a refusal may need."""
    head = b"IHDR" + struct.pack(">IIBBBBB", width, height, 8, 2, 0, 0, 0)
    return saved(CLEAN)[:12] + head + struct.pack(">I", zlib.crc32(head)) + saved(CLEAN)[33:]


SAME_AS_CLEAN = {
    "exif png": (turned("PNG"), CLEAN),
    "exif webp": (turned("WEBP", lossless=True), CLEAN),
    "exif tiff": (turned("TIFF"), CLEAN),
    "exif packed tiff": (turned("TIFF", compression="tiff_lzw"), CLEAN),
    "exif with a mistyped tag": (with_mistyped_tag(), CLEAN),
    "unreadable exif": (saved(CLEAN, "WEBP", lossless=True, exif=b"Exif\0\0not a TIFF header"), CLEAN),
    "large profile": (saved(CLEAN, icc_profile=bytes(3 << 20)), CLEAN),
    "transparent 16 bits": (deep_see_through(), GREY),
    "transparent": (saved(see_through()), CLEAN),
    "transparent gif": (saved(see_through(), "GIF"), CLEAN),
    "transparent grey": (saved(see_through().convert("LA")), GREY),
    "grey": (saved(GREY), GREY),
    "16 bits": (saved(Image.fromarray(np.asarray(GREY).astype(np.uint16) * 257)), GREY),
    "cmyk": (saved(CLEAN.convert("CMYK"), "TIFF"), CLEAN),
    "palette": (saved(CLEAN.quantize()), CLEAN),
    "bmp": (saved(CLEAN, "BMP"), CLEAN),
    "animated": (saved(CLEAN, "WEBP", lossless=True, save_all=True, append_images=[drawing(1)]), CLEAN),
}


@pytest.mark.parametrize("kind", SAME_AS_CLEAN)
def test_a_picture_is_what_a_viewer_shows(kind):
    data, clean = SAME_AS_CLEAN[kind]
    assert np.array_equal(open_picture(data), clean.convert("RGB"))


def test_a_jpeg_is_too_within_its_loss():
    best = {"quality": 100, "subsampling": 0}
    with_depth_map = turned("MPO", save_all=True, append_images=[GREY], **best)
    for data in (turned("JPEG", **best), saved(CLEAN.convert("CMYK"), "JPEG", **best), with_depth_map):
        assert np.abs(np.asarray(open_picture(data), int) - CLEAN).max() <= 4


@pytest.mark.parametrize("orientation", range(10))
def test_every_orientation_is_turned_as_pillow_turns_it(orientation):
    exif = Image.Exif()
    exif[0x0112] = orientation
    data = saved(CLEAN, exif=exif)
    assert np.array_equal(open_picture(data), ImageOps.exif_transpose(Image.open(io.BytesIO(data))))


def test_data_urls_as_people_write_them():
    data = saved(CLEAN) + b"\xff\xfe\xfb" * 3
    text = base64.b64encode(data).decode()
    for url in (
        f"data:image/jpeg;base64,{text}",
        "data:image/png;base64," + "\r\n".join(textwrap.wrap(text, 76)) + "\n",
        f"DATA:;charset=utf-8;BASE64, {quote(text, safe='')}",
        "data:text/plain;base64," + base64.urlsafe_b64encode(data).decode().rstrip("="),
        "data:image/png," + quote(data),
    ):
        assert from_data_url(url.encode()) == data
    for url, cause in ((b"data:image/png;base64", "comma"), (b"data:;base64,a*bc", "base64")):
        with pytest.raises(BadMedia, match=cause):
            from_data_url(url)


BAD_PICTURES = {
    "text": (b"<html>", "none of the formats"),
    "postscript": (saved(CLEAN, "EPS"), "none of the formats"),
    "cut png": (saved(CLEAN)[:200], "corrupt"),
    "cut jpeg": (saved(CLEAN, "JPEG")[:-300], "corrupt"),
    "large": (png_of_size(8000, 8000), "8000x8000 pixels are over the limit"),
    "bomb": (png_of_size(100_000, 100_000), "pixels are over the limit"),
    "floats": (saved(Image.new("F", (4, 4), 0.5), "TIFF"), "white is unknown"),
    "32 bits": (saved(Image.new("I", (4, 4), 200), "TIFF"), "white is unknown"),
    "sliver": (png_of_size(1, 40_000), "200 to 1"),
}


@pytest.mark.parametrize("kind", BAD_PICTURES)
def test_a_bad_picture_is_refused_with_its_cause(kind):
    data, cause = BAD_PICTURES[kind]
    with pytest.raises(BadMedia, match=cause):
        open_picture(data)


def fading(count, size=(32, 16)):
    return [Image.new("RGB", size, (8 * number,) * 3) for number in range(count)]


@pytest.mark.parametrize(("format", "codec"), [("mp4", "libx264"), ("webm", "libvpx-vp9"), ("mov", "mpeg4")])
def test_frames_are_taken_evenly_across_key_frames(format, codec):
    video = Video(filmed(fading(30), 10, format, codec, "yuv420p", g="12", crf="1", qmax="2"))
    assert (video.frames, video.seconds) == (30, pytest.approx(3))
    shades = [frame.mean() / 8 for frame in video.sample(5, np.asarray)]
    assert shades == pytest.approx(range(3, 30, 6), abs=0.49)


def test_a_video_is_turned_as_its_phone_was_held():
    [frame] = Video(filmed([CLEAN.transpose(Image.Transpose.ROTATE_90)], rotation=-90)).sample(1, np.asarray)
    assert np.array_equal(frame, CLEAN)


def recorded(format, times=range(30), skip=0, title="", stretch=1, **options):
    """H.264 of `fading` frames at those tenths of a second, without its first `skip` packets."""
    av, file = pytest.importorskip("av"), io.BytesIO()
    with av.open(file, "w", format=format) as container:
        container.metadata["title"] = title
        track = container.add_stream("libx264", 10, {"crf": "1", "sc_threshold": "0"} | options)
        track.width, track.height, track.sample_aspect_ratio = 32, 16, Fraction(stretch)
        frames = [av.VideoFrame.from_image(image) for image in fading(len(times))]
        for frame, time in zip(frames, times, strict=True):
            frame.pts, frame.time_base = time, Fraction(1, 10)
        container.mux([packet for frame in [*frames, None] for packet in track.encode(frame)][skip:])
    return file.getvalue()


def shown(data, count):
    """Which of the `fading` frames are taken."""
    return [round(frame.mean() / 8) for frame in Video(data).sample(count, np.asarray)]


@pytest.mark.parametrize("format", ["mp4", "matroska"])
class TestVideosAsPeopleSendThem:
    def test_a_title_need_not_be_utf_8(self, format):
        assert shown(recorded(format, title="caf?").replace(b"caf?", b"caf\xe9"), 2) == [7, 22]

    def test_one_cut_between_key_frames_begins_at_its_first(self, format):
        assert shown(recorded(format, skip=2, g="12", bf="0"), 6) == [13, 16, 19, 22, 25, 28]

    def test_one_trimmed_by_its_header_keeps_all_that_it_shows(self, format):
        first = 5 if format == "mp4" else 0  # Matroska has no edit list
        assert shown(recorded(format, range(-5, 25), g="12"), 30 - first) == list(range(first, 30))

    def test_frames_that_lean_on_a_later_key_frame_are_found(self, format):
        data = recorded(format, g="6", **{"x264-params": "open-gop=1:bframes=3:b-adapt=0"})
        assert (shown(data, 30), shown(data, 3)) == (list(range(30)), [5, 15, 25])

    def test_a_screen_recording_is_sampled_by_time_and_not_by_frame(self, format):
        assert shown(recorded(format, [*range(27), 100, 200, 300], bf="0"), 3) == [26, 27, 28]

    def test_pixels_that_are_not_square_are_made_so(self, format):
        assert Video(recorded(format, stretch=1.5)).sample(1, np.asarray)[0].shape == (16, 48, 3)


def test_a_bad_video_is_refused_with_its_cause(monkeypatch):
    good = filmed(fading(9))
    for data, cause in ((saved(CLEAN), "none of the formats"), (good[: len(good) // 3], "corrupt: [A-Z]")):
        with pytest.raises(BadMedia, match=cause):
            Video(data)
    monkeypatch.setattr(decode, "MAX_FRAMES", 9)
    assert Video(good).frames == 9
    with pytest.raises(BadMedia, match="frames are over the limit of 9"):
        Video(filmed(fading(10)))
    monkeypatch.setattr(decode, "MAX_FRAME_PIXELS", 500)
    with pytest.raises(BadMedia, match="32x16 pixels are over the limit"):
        Video(good)


@pytest.fixture(scope="module")
def qwen(tmp_path_factory):
    """All that a router reads of a Qwen2.5-VL to process pictures, at the real sizes."""
    folder = tmp_path_factory.mktemp("qwen")
    (folder / "config.json").write_text('{"model_type": "qwen2_5_vl"}')
    (folder / "preprocessor_config.json").write_text(
        '{"image_processor_type": "Qwen2_5_VLImageProcessor", "min_pixels": 3136, "max_pixels": 12845056}'
    )
    return folder


def test_detail_and_a_videos_budget_bound_the_tokens(qwen):
    def shape(data, **job):
        [pixels] = processor.process(Job(CELLS, False, **job), data).pieces
        return pixels.shape[0], CELLS.tokens(pixels)

    processor, picture = load_processor(qwen), saved(drawing(0, 1024, 1024), "BMP")
    assert (shape(picture), shape(picture, low=True)) == ((1, 37 * 37), (1, 16 * 16))
    film = filmed(fading(24, (448, 448)))
    sizes = [shape(film, video=True, tokens=tokens) for tokens in (8192, 2400, 400)]
    assert sizes == [(24, 12 * 16**2), (24, 12 * 14**2), (6, 3 * 11**2)]


def test_a_digest_covers_pixels_shape_time_and_salt(qwen):
    def digest(data, **job):
        return processor.process(Job(CELLS, False, **job), data).pieces[0].digest

    processor, grey, film = (
        load_processor(qwen),
        Image.new("RGB", (56, 112), "grey"),
        {"video": True, "tokens": 99},
    )
    dotted = grey.copy()
    dotted.putpixel((55, 111), (128, 128, 129))
    digests = [digest(saved(one)) for one in (grey, dotted, grey.transpose(Image.Transpose.ROTATE_90))]
    digests += [digest(saved(grey), salt="a"), *(digest(filmed([grey] * 2, rate), **film) for rate in (1, 2))]
    assert len(set(digests)) == 6
    assert digest(saved(grey, "BMP")) == digests[0]


def test_a_library_outlives_its_processes_and_bounds_each_request(qwen, monkeypatch):
    def link(image):
        return Link("image", data_url(saved(image)), False)

    async def refusal(links, context=9999):
        with pytest.raises(ApiError) as caught:
            await shelf.load(links, CELLS, context, "")
        return f"{caught.value.status} {caught.value}"

    async def main():
        [first] = await shelf.load([link(CLEAN)], CELLS, 9999, "")
        [child] = shelf.pool.idle.queue
        child.process.send_signal(signal.SIGSTOP)
        assert (await shelf.load([link(CLEAN)], CELLS, 9999, ""))[0] is first  # with no process
        with monkeypatch.context() as patch:
            patch.setattr(shelf.pool, "_seconds", 0.05)
            assert "decoding it is over the limit" in await refusal([link(GREY)])
        assert child.process.poll() == -signal.SIGKILL
        bad = Link("image", data_url(b"nothing"), False)
        assert (await refusal([link(GREY), bad])).startswith("400 image 2 of the request")
        assert "65 images and videos are over the limit" in await refusal([bad] * 65)
        assert "maximum context length is 9 tokens" in await refusal([link(CLEAN)] * 3, 9)
        monkeypatch.setattr(library, "MAX_REQUEST_BYTES", len(first.pieces[0].data))
        assert "pixels are over the limit" in await refusal([link(CLEAN)] * 2)
        monkeypatch.setattr(library, "MAX_HELD_BYTES", 1)
        assert (await refusal([link(CLEAN)])).startswith("429")

    monkeypatch.setattr("tandem.api.media.pool.MOST_PROCESSES", 1)
    shelf = Library(qwen, RouterSettings())
    try:
        asyncio.run(main())
    finally:
        shelf.pool.idle.get().end()


@pytest.mark.parametrize("networks", ["10.0.0.0/33", "10.0.0", "fd00::/8,10.1.2.3/8"])
def test_a_network_that_is_malformed_or_wider_than_it_looks_is_refused(networks):
    assert RouterSettings(media_networks="fd00::/8, 10.1.2.3").media_networks
    with pytest.raises(ValueError, match=re.escape(networks.split(",")[-1])):
        RouterSettings(media_networks=networks)


def test_only_public_addresses_are_allowed():
    """As text: `is_allowed` opens nothing."""
    refused = """127.0.0.1 0.0.0.0 10.1.2.3 172.16.0.1 192.168.0.1 169.254.1.1 100.64.0.1 224.0.0.1 240.0.0.1
        168.63.129.16 :: ::1 fe80::1%eth0 fd00::1 fec0::1 ff0e::1 ::ffff:127.0.0.1 ::10.0.0.1
        64:ff9b::10.0.0.1 2002:a00:1:: 2001::1 0x7f.1 2130706433 localhost"""
    assert [host for host in refused.split() if is_allowed(host, [])] == []
    assert all(
        is_allowed(host, []) for host in ("8.8.8.8", "2606:4700::1", "::ffff:8.8.8.8", "64:ff9b::8.8.8.8")
    )
    ours = [ip_network("10.1.0.0/16")]
    assert [is_allowed(host, ours) for host in ("10.1.2.3", "::ffff:10.1.2.3", "10.2.0.1")] == [
        True,
        True,
        False,
    ]


SIGNED = "echo/a%2Cb%281%29%7E.png?expires=12%3A00&key=a%2Fb%2b~"


class Site:
    """A server on each of two loopback addresses, and a resolver that knows no others."""

    OPEN, SHUT = "127.0.0.1", "127.0.0.2"

    def __init__(self):
        self.ports, self.seen, self.over = {}, [], asyncio.Event()
        self.names = {"open.test": [self.OPEN], "shut.test": [self.SHUT], "both.test": [self.SHUT, self.OPEN]}

    def url(self, name, path):
        return f"http://{name}:{self.ports[self.names.get(name, [name])[-1]]}/{path}"

    def fetcher(self, **options):
        return Fetcher([ip_network(self.OPEN)], look_up=self.look_up, **options)

    def look_up(self, host, port, family, kind):
        return [(socket.AF_INET, kind, 0, "", (at, self.ports[at])) for at in self.names[host]]

    async def handle(self, request):
        self.seen.append(request.transport.get_extra_info("sockname")[0])
        path = request.path[1:]
        if path == "to":
            return web.Response(status=302, headers={"Location": request.query["url"]})
        if path.startswith("echo"):
            return web.Response(text=request.raw_path)
        if path == "signed":
            return web.Response(status=307, headers={"Location": SIGNED})
        if path.isdigit() and int(path):
            raise web.HTTPFound(f"/{int(path) - 1}")
        if path == "moves":  # the name changes its address between two requests
            self.names["open.test"] = [self.SHUT]
            raise web.HTTPFound(self.url("open.test", "0"))
        if path in ("endless", "slow"):
            await (response := web.StreamResponse()).prepare(request)
            with contextlib.suppress(ConnectionError):
                await response.write(bytes(2000 if path == "endless" else 1))
                await self.over.wait()
            return response
        return web.Response(
            body=bytes(2000) if path == "large" else b"file", status=404 if path == "gone" else 200
        )


def with_site(test):
    async def main():
        site = Site()
        await (runner := web.ServerRunner(web.Server(site.handle))).setup()
        for address in (site.OPEN, site.SHUT):
            listener = socket.create_server((address, 0))
            site.ports[address] = listener.getsockname()[1]
            await web.SockSite(runner, listener).start()
        try:
            await test(site)
        finally:
            site.over.set()
            await runner.cleanup()

    asyncio.run(main())


def test_the_guard_holds_after_resolution_and_on_each_redirect():
    @with_site
    async def _(site):
        shut = [site.url("shut.test", "0"), site.url(site.SHUT, "0")]
        redirects = [site.url("open.test", f"to?url={quote(url)}") for url in shut]
        assert await site.fetcher().fetch(site.url("both.test", "3")) == b"file"
        with pytest.raises(BadMedia, match="private, loopback or link-local"):
            await Fetcher(look_up=site.look_up).fetch(site.url("open.test", "0"))
        for url in [*shut, *redirects, site.url("open.test", "moves")]:
            with pytest.raises(BadMedia, match="private, loopback or link-local"):
                await site.fetcher().fetch(url)
        assert site.seen == [site.OPEN] * 7
        assert await Fetcher([ip_network(site.SHUT)], look_up=site.look_up).fetch(shut[0]) == b"file"


def test_a_signed_url_is_sent_as_it_was_written():
    @with_site
    async def _(site):
        for path, sent in {
            SIGNED: SIGNED,
            "signed": SIGNED,
            "echo/é 100%.png?a b#c": "echo/%C3%A9%20100%25.png?a%20b",
        }.items():
            assert await site.fetcher().fetch(site.url("open.test", path)) == f"/{sent}".encode()


def test_a_fetch_has_limits(monkeypatch, tmp_path):
    monkeypatch.setattr(fetch, "MAX_BYTES", 1000)
    (tmp_path / "a").write_text("secret")

    @with_site
    async def _(site):
        for path, cause in {
            "4": "redirects are over the limit",
            "large": "over the limit of 0 MiB",
            "endless": "over the limit of 0 MiB",
            "gone": "status 404",
            "to?url=http://open.test:99999/": "no valid HTTP URL",
            f"to?url={(tmp_path / 'a').as_uri()}": "no valid HTTP URL",
        }.items():
            with pytest.raises(BadMedia, match=cause):
                await site.fetcher(folder=tmp_path).fetch(site.url("open.test", path))
        with pytest.raises(BadMedia, match=r"over the limit of 0\.05 s"):
            await site.fetcher(seconds=0.05).fetch(site.url("open.test", "slow"))
        for url in (str(tmp_path / "a"), "ftp://open.test/a", ""):
            with pytest.raises(BadMedia, match="must begin with"):
                await site.fetcher().fetch(url)


def test_local_files_are_read_only_under_the_folder_that_allows_them(tmp_path):
    (folder := tmp_path / "pictures").mkdir()
    (inside := folder / "a cat.png").write_bytes(b"file")
    (outside := tmp_path / "pictures-private").write_text("secret")
    (folder / "link").symlink_to(outside)
    os.mkfifo(folder / "pipe")
    assert asyncio.run(Fetcher(folder=folder).fetch(inside.as_uri())) == b"file"
    with pytest.raises(BadMedia, match="local files are refused"):
        asyncio.run(Fetcher().fetch(inside.as_uri()))
    for name in (f"../{outside.name}", f"%2e%2e/{outside.name}", "link", "pipe", "missing", "", "a%00"):
        with pytest.raises(BadMedia, match="no readable file under"):
            asyncio.run(Fetcher(folder=folder).fetch(f"{folder.as_uri()}/{name}"))
