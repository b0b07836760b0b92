"""Buffers that pages pass through on their way to or from the device.

Copies run on a side stream and are waited for by the calling thread, which is never the step loop's.
"""

import ctypes
from collections.abc import Iterator
from types import SimpleNamespace

import torch

from tandem.config.errors import SetupError
from tandem.parallel.pages import Pages, WholePages


class Slot:
    """Room for some pages. One thread uses it at a time."""

    def __init__(self, pages: Pages, count: int, on_device: bool) -> None:
        """pages: uint8 [pages, page_bytes], the device cache."""
        self._pages = pages
        self._stream = torch.cuda.Stream(pages.device, priority=-1) if pages.is_cuda else None
        self.size = count * pages.shape[1]
        if on_device:
            buffer = _exportable(self.size, pages.device)
        else:
            buffer = torch.empty(self.size, dtype=torch.uint8, device="cpu", pin_memory=pages.is_cuda)
        self._buffer = buffer.view(count, -1)
        self.address = buffer.data_ptr()

    def gather(self, pages: list[int | None]) -> None:
        """Copy device page `pages[i]` to place i. None leaves a place out."""
        if isinstance(self._pages, WholePages):
            return self._pages.read(*self._paired(pages))
        self._copy([(self._buffer[here], self._pages[there]) for here, there in _runs(pages)])

    def scatter(self, pages: list[int | None]) -> None:
        """Copy place i to device page `pages[i]`."""
        if isinstance(self._pages, WholePages):
            return self._pages.write(*self._paired(pages))
        self._copy([(self._pages[there], self._buffer[here]) for here, there in _runs(pages)])

    def place(self, place: int) -> torch.Tensor:
        return self._buffer[place]

    def put(self, place: int, page: torch.Tensor) -> None:
        """Copy a page in host memory to a place."""
        self._copy([(self._buffer[place], page)])

    def _paired(self, pages: list[int | None]) -> tuple[list[int], list[torch.Tensor]]:
        present = {place: page for place, page in enumerate(pages) if page is not None}
        return list(present.values()), [self._buffer[place] for place in present]

    def _copy(self, pairs: list[tuple[torch.Tensor, torch.Tensor]]) -> None:
        if self._stream is None:
            for target, source in pairs:  # on this thread alone: torch would start a thread pool for it
                ctypes.memmove(target.data_ptr(), source.data_ptr(), source.numel())
            return
        torch.cuda.set_device(self._stream.device)  # or leaving the stream would make a context on GPU 0
        with torch.inference_mode(), torch.cuda.stream(self._stream):
            for target, source in pairs:
                target.copy_(source, non_blocking=True)
        self._stream.synchronize()


def _runs(pages: list[int | None]) -> Iterator[tuple[slice, slice]]:
    """(places, device pages) for each run of neighbours."""
    start = 0
    for end, page in enumerate(pages, 1):
        if page is None:
            start = end
        elif end == len(pages) or pages[end] != page + 1:
            yield slice(start, end), slice(page + 1 - (end - start), page + 1)
            start = end


def _exportable(size: int, device: torch.device) -> torch.Tensor:
    """Device memory of its own, never freed. CUDA IPC exports whole allocations, which torch's are not."""
    address = ctypes.c_uint64()
    with torch.cuda.device(device):
        torch.cuda.mem_get_info()  # makes the device's context current on this thread
        status = ctypes.CDLL("libcuda.so.1").cuMemAlloc_v2(ctypes.byref(address), ctypes.c_size_t(size))
        if status:
            raise SetupError(
                f"cannot allocate {size >> 20} MiB of GPU memory for transfers (CUDA error {status}): "
                "lower --gpu-memory-fraction"
            )
        layout = {"shape": (size,), "typestr": "|u1", "data": (address.value, False), "version": 2}
        return torch.as_tensor(SimpleNamespace(__cuda_array_interface__=layout), device=device)
