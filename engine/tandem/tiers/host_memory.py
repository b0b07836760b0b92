"""The host tier's bytes, and copies between them and the device cache.

For a GPU the memory is pinned in the background, piece by piece, so that the worker is ready at once. A copy
waits for the pieces that it touches. Each page goes straight to its place, in one copy.
"""

import contextlib
import ctypes
import logging
import mmap
import threading
import weakref
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from time import monotonic

import torch
from torch import Tensor

from tandem.parallel.pages import Pages, WholePages

log = logging.getLogger(__name__)

PIECE_BYTES = 128 << 20  # pinning holds a lock of the driver that launches need too
PINNING_THREADS = 4


class HostMemory:
    def __init__(self, device_pages: Pages, count: int) -> None:
        """device_pages: uint8 [pages, page_bytes]. The `count` host pages take no memory until touched."""
        self.count = count
        self._device_pages = device_pages
        page_bytes = device_pages.shape[1]
        self._piece_pages = each = max(1, PIECE_BYTES // page_bytes)
        self._pieces = [_mapped(min(each, count - first), page_bytes) for first in range(0, count, each)]
        self._pinned: list[Future[None]] = []
        self._loads, self._stores = _Lane(device_pages.device), _Lane(device_pages.device)

    def pin(self, may_grow: Callable[[], bool], usable: Callable[[list[int]], None]) -> None:
        """Start pinning. `usable` is told of each piece's pages. Those that `may_grow` denies stay out."""
        started, pinned, short = monotonic(), [], threading.Event()

        def pin_piece(number: int) -> None:
            piece, first = self._pieces[number], number * self._piece_pages
            if may_grow():
                if self._device_pages.is_cuda:
                    _pin(piece, self._device_pages.device)
                pinned.append(piece.numel())
                usable(list(range(first, first + len(piece))))
            elif not short.is_set():
                short.set()
                log.warning("the host tier stays below its size, since the machine's memory runs short")
            if number == len(self._pieces) - 1:
                log.info("host tier: %.1f GiB after %.1f s", sum(pinned) / 2**30, monotonic() - started)

        threads = ThreadPoolExecutor(PINNING_THREADS, "pin")
        self._pinned = [threads.submit(pin_piece, number) for number in range(len(self._pieces))]
        threads.shutdown(wait=False)

    def page(self, page: int) -> Tensor:
        piece, place = divmod(page, self._piece_pages)
        return self._pieces[piece][place]

    def store(self, device: list[int], host: list[int]) -> None:
        """Copy device pages to host pages, and wait."""
        for piece in {page // self._piece_pages for page in host}:
            self._pinned[piece].result()
        if isinstance(self._device_pages, WholePages):
            return self._device_pages.read(device, [self.page(page) for page in host])
        self._stores.copy([self.page(page) for page in host], [self._device_pages[page] for page in device])

    def load(self, host: list[int], device: list[int]) -> None:
        """Copy host pages to device pages, and wait. A second caller's copies follow with no gap."""
        if isinstance(self._device_pages, WholePages):
            return self._device_pages.write(device, [self.page(page) for page in host])
        self._loads.copy([self._device_pages[page] for page in device], [self.page(page) for page in host])


class _Lane:
    """Copies in one direction, on a stream of their own."""

    def __init__(self, device: torch.device) -> None:
        self._stream = torch.cuda.Stream(device) if device.type == "cuda" else None
        self._queueing = threading.Lock()  # callers that took turns page by page would all end late

    def copy(self, targets: list[Tensor], sources: list[Tensor]) -> None:
        if self._stream is None:
            for target, source in zip(targets, sources, strict=True):
                ctypes.memmove(target.data_ptr(), source.data_ptr(), source.numel())
            return
        torch.cuda.set_device(self._stream.device)  # or leaving the stream would make a context on GPU 0
        ended = torch.cuda.Event(blocking=True)
        with self._queueing, torch.inference_mode(), torch.cuda.stream(self._stream):
            # One call, since each would have to win the GIL back from the step loop.
            torch._foreach_copy_(targets, sources, non_blocking=True)
            ended.record(self._stream)
        ended.synchronize()


def _mapped(pages: int, page_bytes: int) -> Tensor:
    """Not torch's pinned memory, which rounds each size up to a power of two."""
    memory = mmap.mmap(-1, pages * page_bytes, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
    with contextlib.suppress(OSError):  # a kernel without huge pages pins more slowly, that is all
        memory.madvise(mmap.MADV_HUGEPAGE)
    return torch.frombuffer(memory, dtype=torch.uint8).view(pages, page_bytes)


def _pin(piece: Tensor, device: torch.device) -> None:
    ctypes.memset(piece.data_ptr(), 0, piece.numel())  # takes the page faults outside the driver's lock
    torch.cuda.set_device(device)
    if error := int(torch.cuda.cudart().cudaHostRegister(piece.data_ptr(), piece.numel(), 0)):
        log.warning("a piece of the host tier is not pinned, and copies slowly: CUDA error %d", error)
    else:  # or the driver would refuse whatever is mapped at these addresses next
        weakref.finalize(piece, torch.cuda.cudart().cudaHostUnregister, piece.data_ptr()).atexit = False
