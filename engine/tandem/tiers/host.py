"""The host tier: copies of device pages in main memory, and the way to the disk tier.

A host page gets its name only when its copy has ended, and until then the device page is held, so whoever
asks finds it there. Both pages of a copy are held for as long as it runs. Everything but the copies runs on
the loop's thread.
"""

import logging
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial
from time import monotonic
from typing import TYPE_CHECKING, Any

from tandem.cache.pool import PagePool
from tandem.config.engine import WritePolicy
from tandem.tiers.speed import Speed
from tandem.tiers.tier import Post

if TYPE_CHECKING:
    from tandem.tiers.disk import DiskTier
    from tandem.tiers.host_memory import HostMemory

log = logging.getLogger(__name__)


class HostTier:
    def __init__(
        self,
        memory: "HostMemory",
        policy: WritePolicy = "through",
        disk: "DiskTier | None" = None,
        may_grow: Callable[[], bool] | None = None,
    ) -> None:
        """With `may_grow` the tier starts empty, and takes its memory piece by piece while that allows it."""
        self.memory, self.disk = memory, disk
        self.pool = PagePool(memory.count)
        self.speed = Speed()  # of loads, in pages
        self.stored_pages = 0
        self._policy, self._may_grow = policy, may_grow
        self._writer = ThreadPoolExecutor(1, "host-store")
        self._loaders = ThreadPoolExecutor(2, "host-load")  # one queues its copies while the other waits
        self._writing: set[bytes] = set()  # replaced by a flush, which so disowns the copies in flight
        self._held_for_disk = 0

    def __contains__(self, name: bytes) -> bool:
        return name in self.pool

    def attach(self, device: PagePool, post: Post) -> None:
        """Start to take pages from the device's pool."""
        self._device, self._post = device, post
        if self._policy == "back":
            device.on_evict = self._write_back
        else:
            device.on_idle = self._write_through
        if self._may_grow:
            self.pool.allocate(self.pool.size)
            self.memory.pin(self._may_grow, lambda pages: post(partial(self.pool.release, pages)))
        else:
            self.memory.pin(lambda: True, lambda pages: None)

    def load(self, names: list[bytes], pages: list[int], done: Callable[[int], None]) -> None:
        """Copy as many of the first names as it has into device pages. `done` is told how many."""
        held = self.pool.match(names)
        self.pool.share(held)

        def ended(worked: bool) -> None:
            self.pool.release(held)
            done(len(held) if worked else 0)

        self._then(self._loaders.submit(partial(self._load, held, pages[: len(held)])), ended)

    def flush(self) -> int:
        self._writing = set()
        return self.pool.flush()

    def _load(self, host: list[int], device: list[int]) -> None:
        started = monotonic()
        self.memory.load(host, device)
        self.speed.observe(len(host), started)

    def _write_through(self, pages: list[int], output_tokens: int | None) -> bool:
        wanted = pages
        if self._policy == "selective":
            known = zip(pages, self._device.names_of(pages), strict=True)
            wanted = [page for page, name in known if self._device.was_hit[page] or name in self.pool]
        return self._write(wanted, output_tokens, partial(self._device.give_back, pages, output_tokens))

    def _write_back(self, pages: list[int]) -> bool:
        return self._write(pages, 0, partial(self._device.give_up, pages))

    def _write(self, pages: list[int], output_tokens: int | None, then: Callable[[], None]) -> bool:
        """False if no page needs a copy. Otherwise `then` is called when the copy has ended."""
        copy, ended = self._begin(pages, output_tokens)
        if copy is None:
            ended(True)
            return False

        def copied(worked: bool) -> None:
            ended(worked)
            then()

        self._then(self._writer.submit(copy), copied)
        return True

    def _begin(
        self, pages: list[int], output_tokens: int | None
    ) -> tuple[Callable[[], None] | None, Callable[[bool], None]]:
        """Hold host pages for device pages. Returns the copy, if any is lacking, and what must follow it."""
        pool, writing = self.pool, self._writing
        names = self._device.names_of(pages)
        places = [pool.find(name) for name in names]
        pool.share([place for place in places if place is not None])
        lacking = [at for at, place in enumerate(places) if place is None and names[at] not in writing]
        del lacking[pool.available :]  # the start of a prefix is worth the most
        new, new_names = pool.allocate(len(lacking)), [names[at] for at in lacking]
        for at, page in zip(lacking, new, strict=True):
            places[at] = page
        writing.update(new_names)
        held = {name: place for name, place in zip(names, places, strict=True) if place is not None}

        def ended(worked: bool) -> None:
            writing.difference_update(new_names)
            if worked and writing is self._writing:
                pool.publish(new, new_names)
                self.stored_pages += len(new)
                self._pass_down(held, output_tokens)
            else:
                pool.release(list(held.values()))

        return partial(self.memory.store, [pages[at] for at in lacking], new) if new else None, ended

    def _pass_down(self, held: dict[bytes, int], output_tokens: int | None) -> None:
        """Release host pages once the disk has them too. A disk that is far behind goes without."""
        pages = list(held.values())
        if not (self.disk and pages) or self._held_for_disk > self.pool.size // 2:
            return self.pool.release(pages, output_tokens)
        self._held_for_disk += len(pages)

        def ended(worked: bool) -> None:
            self._held_for_disk -= len(pages)
            self.pool.release(pages, output_tokens)

        self._then(self.disk.store(list(held), lambda name: self.memory.page(held[name])), ended)

    def _then(self, work: "Future[Any]", ended: Callable[[bool], None]) -> None:
        work.add_done_callback(lambda _: self._post(partial(ended, _worked(work))))


def _worked(work: "Future[Any]") -> bool:
    if error := work.exception():
        log.error("a copy of the host tier failed", exc_info=error)
    return error is None
