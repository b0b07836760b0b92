"""From a request's links to their pixels, within limits on what one request and all of them may hold.

A chat sends its pictures again with every turn, so recent results are kept by the content of their files.
"""

import asyncio
import hashlib
from collections import OrderedDict
from collections.abc import Sequence
from pathlib import Path
from weakref import WeakValueDictionary

from tandem.api.errors import ApiError, overloaded, too_long
from tandem.api.media.fetch import BadMedia, Fetcher
from tandem.api.media.pool import Job, Pool, Processed
from tandem.api.schema.content import Link
from tandem.config.router import RouterSettings, parse_networks
from tandem.protocol.media import MAX_REQUEST_BYTES, Pixels, Sight

MAX_LINKS = 64  # in one request
MAX_VIDEO_TOKENS = 8192  # or half the context, shared among a request's videos
AT_ONCE = 4  # of one request's links
DOWNLOADS = 32  # files that are on their way, or wait to be decoded
KEPT_BYTES = 256 << 20
MAX_HELD_BYTES = 4 << 30  # a stream holds its pixels to its end


class Library:
    def __init__(self, folder: Path, settings: RouterSettings) -> None:
        local = Path(settings.media_dir) if settings.media_dir else None
        self._fetcher = Fetcher(parse_networks(settings.media_networks), local)
        self.pool = Pool(folder)
        self._downloads = asyncio.Semaphore(DOWNLOADS)
        self._kept: OrderedDict[tuple[Job, bytes], Processed] = OrderedDict()
        self._kept_bytes = 0
        self._held: WeakValueDictionary[int, Pixels] = WeakValueDictionary()

    async def load(self, links: Sequence[Link], sight: Sight, context: int, salt: str) -> list[Processed]:
        if len(links) > MAX_LINKS:
            raise _refusal(f"{len(links)} images and videos are over the limit of {MAX_LINKS} in one request")
        if sum(len(pixels.data) for pixels in self._held.values()) > MAX_HELD_BYTES:
            raise overloaded(f"requests hold over {MAX_HELD_BYTES >> 30} GiB of pictures already", 1)
        videos = sum(link.kind == "video" for link in links)
        each_video = min(MAX_VIDEO_TOKENS, context // 2 // max(1, videos))
        turns, tokens, size = asyncio.Semaphore(AT_ONCE), 0, 0

        async def load(number: int, link: Link) -> Processed:
            nonlocal tokens, size
            video, inline = link.kind == "video", link.url[:5].lower() == "data:"
            alone = len(links) - videos == 1 or not sight.mosaics  # it matters to no other model
            job = Job(sight, inline, video, link.low, alone, each_video if video else 0, salt)
            try:
                async with turns:
                    done = await self._load(job, link.url)
                tokens += sum(map(sight.tokens, done.pieces))
            except ValueError as error:
                message = f"{link.kind} {number} of the request cannot be used: {error}"
                raise ApiError(message, "messages", code=f"invalid_{link.kind}") from None
            if tokens > context:
                limit = f"this model's maximum context length is {context} tokens"
                raise too_long(f"{limit}, and the images take more: send fewer, or `detail: low`", "messages")
            if (size := size + _size(done)) > MAX_REQUEST_BYTES:
                raise _refusal(
                    f"the pixels are over the limit of {MAX_REQUEST_BYTES >> 20} MiB in one request"
                )
            return done

        tasks = [asyncio.create_task(load(number, link)) for number, link in enumerate(links, 1)]
        try:
            return await asyncio.gather(*tasks)
        finally:
            for task in tasks:
                task.cancel()

    async def _load(self, job: Job, url: str) -> Processed:
        if job.data_url:
            return await self._process(job, url.encode(errors="replace"))
        async with self._downloads:
            return await self._process(job, await self._fetcher.fetch(url))

    async def _process(self, job: Job, data: bytes) -> Processed:
        if not data:
            raise BadMedia("it is empty")
        key = job, (await asyncio.to_thread(hashlib.sha256, data)).digest()
        if key not in self._kept:
            done = await self.pool.process(job, data)
            if self._kept.setdefault(key, done) is done:
                self._kept_bytes += _size(done)
                self._held.update({id(pixels): pixels for pixels in done.pieces})
        self._kept.move_to_end(key)
        done = self._kept[key]
        while self._kept_bytes > KEPT_BYTES:
            self._kept_bytes -= _size(self._kept.popitem(last=False)[1])
        return done


def _size(done: Processed) -> int:
    return sum(len(pixels.data) for pixels in done.pieces)


def _refusal(message: str) -> ApiError:
    return ApiError(message, "messages", code="too_many_images")
