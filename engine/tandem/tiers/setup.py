"""The host and disk tiers that a worker's settings ask for."""

import logging
from pathlib import Path

import torch

from tandem.config.engine import EngineSettings
from tandem.config.errors import SetupError
from tandem.parallel.pages import Pages
from tandem.runner.memory import GIB, free_bytes
from tandem.tiers.disk import DiskTier
from tandem.tiers.host import HostTier
from tandem.tiers.host_memory import HostMemory

log = logging.getLogger(__name__)

DEFAULT_RATIO = 2.0
DEFAULT_SHARE = 0.25  # of free memory
# Workers that start together see the same free memory, so each stops growing when this share of it is left.
LEFT_FREE = 0.5
LEFT_FREE_IF_CHOSEN = GIB  # as much as the pieces that two workers pin at once
HEADROOM = GIB // 4  # for the rest of the process to grow
MAX_PAGES = 1 << 20  # the bookkeeping takes memory too


def open_tiers(pages: Pages, settings: EngineSettings) -> HostTier | None:
    """pages: uint8 [pages, page_bytes], the device cache. Raises `SetupError`."""

    def free() -> int:
        return free_bytes(torch.device("cpu"), settings)

    at_start = free()
    size = host_bytes(settings, pages.numel(), pages.is_cuda, at_start)
    count = min(size // pages.shape[1], MAX_PAGES)
    if not count:
        if settings.disk_cache_dir is not None:
            raise SetupError(
                "the disk tier is filled from the host tier, which has no room for a page: "
                "raise `engine.hostCacheGb` (--host-cache-gb)"
            )
        return None
    disk = None
    if settings.disk_cache_dir is not None:
        disk = DiskTier(Path(settings.disk_cache_dir).expanduser(), int(settings.disk_cache_gb * GIB), pages)
    chosen = settings.host_cache_gb is not None or settings.host_cache_ratio is not None
    floor = LEFT_FREE_IF_CHOSEN if chosen else at_start * LEFT_FREE
    may_grow = (lambda: free() > floor) if pages.is_cuda else None  # a CPU's takes memory only as it fills
    return HostTier(HostMemory(pages, count), settings.host_cache_write, disk, may_grow)


def host_bytes(settings: EngineSettings, device_bytes: int, on_gpu: bool, free: int) -> int:
    """The size of the host tier, with `free` bytes left on the machine or under the container's limit."""
    if not on_gpu:
        free -= device_bytes  # a CPU's cache takes its memory only as it fills
    if settings.host_cache_gb is not None:
        size, setting = settings.host_cache_gb * GIB, "`engine.hostCacheGb` (--host-cache-gb)"
    elif settings.host_cache_ratio is not None:
        size, setting = (
            settings.host_cache_ratio * device_bytes,
            "`engine.hostCacheRatio` (--host-cache-ratio)",
        )
    elif on_gpu or settings.disk_cache_dir is not None:
        return max(0, int(min(DEFAULT_RATIO * device_bytes, DEFAULT_SHARE * free)))
    else:
        return 0  # it would be the same memory as the device cache
    if size and size > free - HEADROOM:
        raise SetupError(
            f"too little memory: the host tier needs {size / GIB:.1f} GiB, and "
            f"{max(0, free - HEADROOM) / GIB:.1f} are free: lower {setting}, or raise the memory limit"
        )
    return int(size)
