"""Which adapters are in host memory, and which have a slot on the device.

A request holds its adapter's slot from before it is queued until the last step with it has ended. Slots that
nobody holds are given away, the longest idle first. While a request waits for one, one slot takes no new
request, so the wait ends however popular the others are.
"""

from collections import OrderedDict
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass
from typing import Protocol

from tandem.protocol.adapters import UNREADABLE, Adapter
from tandem.scheduler.request import NO_SLOT, Request

# Adapters that stay in host memory without a name, for streams that began with one and may yet move here.
SPARE_ADAPTERS = 8


class Store(Protocol):
    """Does its jobs in order, on another thread. Each future gives the digest, or the cause of a failure."""

    def read(self, path: str, digest: str = "") -> "Future[str]": ...

    def put(self, slot: int, digest: str) -> "Future[str]": ...

    def drop(self, digest: str) -> None: ...


class AdapterMissing(Exception):
    """This worker cannot get the adapter. Another may have it."""


@dataclass(slots=True, eq=False)
class _Slot:
    index: int
    digest: str = ""  # empty once it takes no new request
    filled: "Future[str] | None" = None
    users: int = 0


class AdapterSlots:
    def __init__(self, store: Store, slots: int) -> None:
        self.store = store
        self.on_change: Callable[[], None] = lambda: None
        self.on_device: list[str] = []  # replaced and never changed, so any thread may read it
        self.copies = 0
        self._slots = [_Slot(index) for index in range(slots)]
        self._idle = OrderedDict.fromkeys(self._slots)
        self._open: dict[str, _Slot] = {}
        self._closing: _Slot | None = None
        self._held: OrderedDict[str, Future[str]] = OrderedDict()
        self._named: set[str] = set()
        self._waiting: dict[Request, Future[str]] = {}  # with no slot yet, and the reading of their adapters

    @property
    def in_host_memory(self) -> int:
        return len(self._held)

    def hold(self, adapter: Adapter) -> "Future[str]":
        """Have it in host memory. One that could not be read before is tried again."""
        reading = self._held.get(adapter.digest)
        if reading is None or (reading.done() and reading.exception()):
            reading = self.store.read(adapter.path, adapter.digest)
        self._note(adapter.digest, reading)
        return reading

    def adopt(self, reading: "Future[str]") -> None:
        """For what the store has read on another's word."""
        self._note(reading.result(), reading)

    def keep(self, named: set[str]) -> None:
        for digest in (self._named - named) & self._held.keys():
            self._held.move_to_end(digest)
        self._named = named
        self._trim()

    def ready(self, request: Request) -> bool:
        """Whether its adapter is in its slot. Ask for waiting requests in order. Raises `AdapterMissing`."""
        if request.slot == NO_SLOT and not self._seat(request):
            return False
        slot = self._slots[request.slot]
        assert slot.filled
        try:
            return _done(slot.filled)
        except AdapterMissing:
            self._held.pop(slot.digest, None)  # the next request reads it again
            self._close(slot)
            raise

    def leave(self, request: Request) -> None:
        """It has ended, and so has every step with it."""
        self._waiting.pop(request, None)
        if request.slot == NO_SLOT:
            return
        slot = self._slots[request.slot]
        slot.users -= 1
        if not slot.users:
            self._idle[slot] = None
            self._idle.move_to_end(slot, last=bool(slot.digest))
            if slot is self._closing:
                self._closing = None

    def _seat(self, request: Request) -> bool:
        assert request.adapter
        digest = request.adapter.digest
        if (slot := self._open.get(digest)) is None:
            if request not in self._waiting:
                self._waiting[request] = self.hold(request.adapter)
            if not _done(self._waiting[request], UNREADABLE):
                return False
            if not self._idle:
                if not self._closing:
                    self._closing = min(self._slots, key=lambda slot: slot.users)
                    self._close(self._closing)
                return False
            slot = next(iter(self._idle))
            self._open.pop(slot.digest, None)
            slot.digest, slot.filled, self._open[digest] = digest, self.store.put(slot.index, digest), slot
            self.copies += 1
            self._changed()
        self._waiting.pop(request, None)
        self._idle.pop(slot, None)
        slot.users += 1
        request.slot = slot.index
        return True

    def _close(self, slot: _Slot) -> None:
        self._open.pop(slot.digest, None)
        slot.digest = ""
        self._changed()

    def _changed(self) -> None:
        self.on_device = list(self._open)
        self.on_change()

    def _note(self, digest: str, reading: "Future[str]") -> None:
        is_new, self._held[digest] = digest not in self._held, reading
        self._held.move_to_end(digest)
        if is_new:
            self._trim()

    def _trim(self) -> None:
        wanted = self._named.union(
            self._open, (request.adapter.digest for request in self._waiting if request.adapter)
        )
        for digest in [digest for digest in self._held if digest not in wanted][:-SPARE_ADAPTERS]:
            del self._held[digest]
            self.store.drop(digest)


def _done(job: "Future[str]", failure: str = "") -> bool:
    if not job.done():
        return False
    if error := job.exception():
        raise AdapterMissing(f"{failure}{error}")
    return True
