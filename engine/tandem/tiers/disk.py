"""The disk tier: a folder of page files under a size limit, which outlives the worker.

A name covers the model, so another model's files are never asked for, and are the first to be evicted.
Whatever goes wrong with a file makes a miss. One thread changes the folder, and only files that are pages.
"""

import contextlib
import fcntl
import itertools
import logging
import os
import threading
from collections import OrderedDict
from collections.abc import Callable, MutableSequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from pathlib import Path
from time import monotonic, time_ns
from typing import IO

from torch import Tensor

from tandem.config.errors import SetupError
from tandem.parallel.pages import Pages
from tandem.tiers.page_file import FILE_NAME, HEADER, path_of, read_page, write_page
from tandem.tiers.speed import Speed
from tandem.tiers.staging import Slot

log = logging.getLogger(__name__)

BLOCK_BYTES = 4096  # a file takes whole blocks
READERS = 4
SCAN_SECONDS = 1.0  # a folder that takes longer to list does not delay the start


class DiskTier:
    def __init__(self, root: Path, limit_bytes: int, device_pages: Pages) -> None:
        """Raises `SetupError` for a folder that cannot be used at all."""
        self._device_pages, self._limit = device_pages, limit_bytes
        self._file_bytes = _blocks(HEADER.size + device_pages.shape[1])
        if limit_bytes < self._file_bytes:
            raise SetupError(
                f"the disk tier has no room for one page of {self._file_bytes} bytes: "
                "raise `engine.diskCacheGb` (--disk-cache-gb)"
            )
        self.folder, self._lock_file = _own_folder(root)
        self.changed: MutableSequence[bytes] | None = None  # as a `PagePool`'s
        self.speed = Speed()  # of loads, in pages
        self.used_bytes = self.errors = 0
        self._sizes: OrderedDict[bytes, int] = OrderedDict()  # least recently used first
        self._flushes = self._flushed = 0  # asked for, and done: between them the tier is empty
        self._warned_at = float("-inf")
        self._writer, self._loader = ThreadPoolExecutor(1, "disk-store"), ThreadPoolExecutor(1, "disk-load")
        self._readers, self._reader = ThreadPoolExecutor(READERS, "disk-read"), threading.local()
        self._last_write = self._writer.submit(self._scan)
        wait([self._last_write], SCAN_SECONDS)

    def __contains__(self, name: bytes) -> bool:
        return self._flushed == self._flushes and name in self._sizes

    @property
    def busy(self) -> bool:
        return not self._last_write.done()

    def names(self) -> list[bytes]:
        return list(dict.keys(self._sizes)) if self._flushed == self._flushes else []

    def store(self, names: list[bytes], page: Callable[[bytes], Tensor]) -> "Future[None]":
        """Keep the pages of a prefix, as the most recently used. They must not change until it is done."""
        self._last_write = self._writer.submit(self._store, names[: self._limit // self._file_bytes], page)
        return self._last_write

    def load(self, names: list[bytes], pages: list[int]) -> "Future[int]":
        """Copy as many of the first names as it has into device pages. Those after may hold anything."""
        return self._loader.submit(self._load, list(itertools.takewhile(self.__contains__, names)), pages)

    def read(self, name: bytes, page: Tensor) -> bool:
        """Fill a page in host memory, on the calling thread."""
        if read_page(self.folder, name, page.numpy().data):
            return True
        self._writer.submit(self._discard, name)
        return False

    def flush(self) -> "Future[None]":
        """Forget every page now. It is done when the files are gone."""
        self._flushes += 1
        self._last_write = self._writer.submit(self._clear)
        return self._last_write

    def close(self) -> None:
        self._writer.shutdown()
        self._lock_file.close()

    def _load(self, names: list[bytes], pages: list[int]) -> int:
        started = monotonic()
        reads = [self._readers.submit(self._load_page, *place) for place in zip(names, pages, strict=False)]
        wait(reads)  # all of them, even if one fails: the caller may give the pages away
        arrived = [read.result() for read in reads]
        if count := [*arrived, False].index(False):
            self.speed.observe(count, started)
        return count

    def _load_page(self, name: bytes, page: int) -> bool:
        if not hasattr(self._reader, "slot"):
            self._reader.slot = Slot(self._device_pages, 1, on_device=False)
        slot: Slot = self._reader.slot
        if whole := self.read(name, slot.place(0)):
            slot.scatter([page])
        return whole

    # On the writer's thread.

    def _scan(self) -> None:
        found = []
        for entry in os.scandir(self.folder):
            with contextlib.suppress(OSError):
                if (match := FILE_NAME.fullmatch(entry.name)) and entry.is_file(follow_symlinks=False):
                    if match[2] == "part":
                        os.unlink(entry)
                    else:
                        found.append(
                            (entry.stat().st_mtime_ns, bytes.fromhex(match[1]), entry.stat().st_size)
                        )
        for _, name, size in sorted(found):
            self._note(name, _blocks(size))
        self._make_room(0)

    def _store(self, names: list[bytes], page: Callable[[bytes], Tensor]) -> None:
        for name in names:  # so that the room for a prefix's end is not taken from its start
            if name in self._sizes:
                self._sizes.move_to_end(name)
        try:
            for name in names:
                if name not in self._sizes:
                    self._make_room(self._file_bytes)
                    write_page(self.folder, name, page(name).numpy().data)
                    self._note(name, self._file_bytes)
        except FileNotFoundError:
            self._start_again()
        except OSError as error:
            self._complain(f"cannot write to {self.folder}: {error}")
            self._make_room(self._limit - self.used_bytes + 1)  # on a full disk, new pages replace old ones
        now = time_ns()
        for at, name in enumerate(reversed(names)):
            if name in self._sizes:
                self._sizes.move_to_end(name)
                with contextlib.suppress(OSError):
                    os.utime(path_of(self.folder, name), ns=(now + at, now + at))

    def _start_again(self) -> None:
        """Its folder was deleted, and another worker may have taken that name since."""
        self._complain(f"{self.folder} is gone")
        for name in list(self._sizes):
            self._remove(name)
        with contextlib.suppress(SetupError):  # the next store tries again
            lock = self._lock_file
            self.folder, self._lock_file = _own_folder(self.folder.parent)
            lock.close()
            self._scan()

    def _make_room(self, size: int) -> None:
        while self._sizes and self.used_bytes + size > self._limit:
            self._remove(next(iter(self._sizes)))

    def _discard(self, name: bytes) -> None:
        if name in self._sizes:  # or it was evicted just before the read
            self._remove(name)
            self._complain(f"{path_of(self.folder, name)} is missing or damaged")

    def _clear(self) -> None:
        for name in list(self._sizes):
            self._remove(name)
        self._flushed += 1

    def _note(self, name: bytes, size: int) -> None:
        self._sizes[name] = size
        self.used_bytes += size
        if (changed := self.changed) is not None:
            changed.append(name)

    def _remove(self, name: bytes) -> None:
        self.used_bytes -= self._sizes.pop(name)
        if (changed := self.changed) is not None:
            changed.append(name)
        try:
            path_of(self.folder, name).unlink(missing_ok=True)
        except OSError as error:
            self._complain(f"cannot delete a page: {error}")

    def _complain(self, problem: str) -> None:
        self.errors += 1
        if monotonic() > self._warned_at + 60:
            self._warned_at = monotonic()
            log.warning("disk tier: %s", problem)


def _own_folder(root: Path) -> tuple[Path, IO[str]]:
    """The first numbered folder that no living worker has, and the open file that keeps it ours."""
    number = 0
    while True:
        folder = root / f"pages-{number}"
        try:
            folder.mkdir(0o700, parents=True, exist_ok=True)
            lock = (folder / "lock").open("a")
            try:
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
                return folder, lock
            except BlockingIOError:
                lock.close()
        except (OSError, ValueError) as error:
            raise SetupError(
                f"the disk tier cannot use {root} ({error}): "
                "set `engine.diskCacheDir` (--disk-cache-dir) to a folder that the worker may write"
            ) from None
        number += 1


def _blocks(size: int) -> int:
    return -(-size // BLOCK_BYTES) * BLOCK_BYTES
