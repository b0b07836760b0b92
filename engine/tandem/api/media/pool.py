"""Processes that decode and resize, so that the router's loop never does, and no file can crash it.

Each has one job at a time, and a thread of the router that waits for it. One that dies or takes too long is
replaced, and only its own job fails. A child ends when its socket closes, so none outlives the router.
"""

import asyncio
import os
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from io import BufferedRWPair
from pathlib import Path
from queue import LifoQueue

from msgspec import Struct, msgpack

from tandem.api.media.fetch import BadMedia
from tandem.protocol.media import Pixels, Sight

MOST_PROCESSES = 4
START_SECONDS = 300.0
JOB_SECONDS = 60.0


class Job(Struct, frozen=True):
    """All but the bytes that decides the result."""

    sight: Sight
    data_url: bool
    video: bool = False
    low: bool = False  # detail
    alone: bool = True  # the request's only picture
    tokens: int = 0  # that a video may take
    salt: str = ""


class Processed(Struct):
    text: str  # in the place of the template's mark, with a slot for each piece
    pieces: list[Pixels]


def send(link: BufferedRWPair, data: bytes) -> None:
    link.write(len(data).to_bytes(4, "little"))
    link.write(data)
    link.flush()


def receive(link: BufferedRWPair) -> bytes:
    size = int.from_bytes(head := link.read(4), "little")
    if len(head) < 4 or len(data := link.read(size)) < size:
        raise ConnectionError("the other side has gone")
    return data


class Child:
    def __init__(self, folder: Path) -> None:
        self._socket, theirs = socket.socketpair()
        with theirs:
            self.process = subprocess.Popen(
                [sys.executable, "-P", "-m", "tandem.api.media.child", str(folder)],
                stdin=theirs.fileno(),
                env=os.environ | {"OPENBLAS_NUM_THREADS": "1"},
                start_new_session=True,  # Ctrl-C is for the router, which finishes its requests first
            )
        self._link = self._socket.makefile("rwb")
        self._started = False

    def run(self, job: Job, data: bytes, seconds: float) -> Processed | str:
        """Text says what is wrong with the file."""
        if not self._started:
            self._socket.settimeout(START_SECONDS)
            receive(self._link)
            self._started = True
        self._socket.settimeout(seconds)
        send(self._link, msgpack.encode(job))
        send(self._link, data)
        return msgpack.decode(receive(self._link), type=Processed | str)

    def end(self) -> None:
        self.process.kill()
        self.process.wait()
        with suppress(OSError), self._socket:
            self._link.close()


class Pool:
    def __init__(self, folder: Path, seconds: float = JOB_SECONDS) -> None:
        count = max(1, min(MOST_PROCESSES, (os.cpu_count() or 1) // 2))
        self._folder, self._seconds = folder, seconds
        self._threads = ThreadPoolExecutor(count, "media")
        self.idle: LifoQueue[Child] = LifoQueue()
        for _ in range(count):
            self.idle.put(Child(folder))

    async def process(self, job: Job, data: bytes) -> Processed:
        return await asyncio.wrap_future(self._threads.submit(self._process, job, data))

    def _process(self, job: Job, data: bytes) -> Processed:
        child = self.idle.get()
        try:
            if child.process.poll() is not None:  # through no fault of this file
                child = self._replaced(child)
            answer = child.run(job, data, self._seconds)
        except OSError as error:
            child, late = self._replaced(child), isinstance(error, TimeoutError)
            answer = (
                f"decoding it is over the limit of {self._seconds:g} s" if late else "its decoder crashed"
            )
        finally:
            self.idle.put(child)
        if isinstance(answer, str):
            raise BadMedia(answer)
        return answer

    def _replaced(self, child: Child) -> Child:
        child.end()
        return Child(self._folder)
