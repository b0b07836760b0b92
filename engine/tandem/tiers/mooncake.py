"""The Mooncake transfer engine and its registered slots.

Mooncake never sees the device cache, only slots. Nothing cancels a transfer, so a slot whose transfer timed
out is never used again, and never freed.
"""

import logging
import os
import re
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from queue import Queue, SimpleQueue
from time import monotonic
from typing import Any

import torch

from tandem.config.errors import SetupError
from tandem.config.memory_file import memory_file
from tandem.parallel.pages import Pages
from tandem.tiers.peer_messages import PEER_SECONDS
from tandem.tiers.staging import Slot

log = logging.getLogger(__name__)

# (slots in each direction, bytes a slot). On a GPU every wait can cost a time slice, so batches are large.
GPU_SLOTS = (4, 64 << 20)
CPU_SLOTS = (2, 8 << 20)
MAX_ABANDONED_SLOTS = 6
TCP_CONNECTIONS = 4  # that Mooncake pools for each peer
ATTEMPTS = TCP_CONNECTIONS + 1  # each may find only one of those that were closed while they were idle
# Logged by every start that works: the first before the engine has described itself.
FALSE_ALARMS = re.compile(rb"Local segment descriptor not found|Logging before InitGoogleLogging")
_stderr_lock = threading.Lock()


class TransferError(Exception):
    """Pages did not arrive."""


class Mooncake:
    """Costs nothing until `start`."""

    def __init__(self, pages: Pages, transport: str, host: str) -> None:
        if transport == "auto":
            transport = "rdma" if _has_rdma() else "tcp"
        if transport == "rdma" and not _has_rdma():
            raise SetupError("--transport rdma needs a device in /dev/infiniband: use --transport tcp")
        if transport == "ipc" and not pages.is_cuda:
            raise SetupError("--transport ipc needs a GPU: use --transport tcp")
        self.transport = transport
        self.page_bytes = pages.shape[1]
        self.lanes, slot_bytes = GPU_SLOTS if pages.is_cuda else CPU_SLOTS
        self.slot_pages = max(1, slot_bytes // self.page_bytes)
        self.segment = ""  # this engine's address
        self.outgoing: Queue[Slot] = Queue()  # before Python 3.13, a `SimpleQueue` can miss a timeout
        self._incoming: SimpleQueue[Slot] = SimpleQueue()
        self._abandoned: list[Slot] = []
        self._pages = pages
        self._host = f"[{host}]" if ":" in host else host
        self._engine: Any = None
        self._failure: SetupError | None = None
        self._lock = threading.Lock()

    def start(self) -> None:
        """Any thread may call this, any number of times. Raises `SetupError`."""
        with self._lock:
            if not self.segment and not self._failure:
                try:
                    self._start()
                except SetupError as error:
                    self._failure = error
            if self._failure:
                raise SetupError(str(self._failure))

    def start_soon(self) -> None:
        """Start in the background, so that the first transfer, perhaps of a stream, need not wait for it."""

        def start() -> None:
            try:
                self.start()
            except SetupError as error:
                log.warning("no pages can move between workers: %s", error)

        if not self.segment:
            threading.Thread(target=start, name="mooncake", daemon=True).start()

    def read(self, segment: str, address: int, pages: int) -> Slot:
        """Read pages from a peer's slot into one of ours, to be given to `recycle`. One call a lane."""
        with self._lock:
            if not self._incoming.empty():
                slot = self._incoming.get()
            elif len(self._abandoned) <= MAX_ABANDONED_SLOTS:
                slot = self._new_slot()
            else:
                raise TransferError("too many transfers have timed out: restart this worker")
        if self._pages.is_cuda:
            torch.cuda.set_device(self._pages.device)
        for _ in range(ATTEMPTS):
            started = monotonic()
            if self._engine.transfer_sync_read(segment, slot.address, address, pages * self.page_bytes) == 0:
                return slot
            # Both outcomes have one code. A transfer that ended sooner than the timeout has failed for good.
            if monotonic() - started >= PEER_SECONDS:
                self._abandoned.append(slot)
                raise TransferError(f"Mooncake's read from {segment} over {self.transport} timed out")
        self.recycle(slot)
        raise TransferError(f"Mooncake could not read from {segment} over {self.transport}")

    def recycle(self, slot: Slot) -> None:
        self._incoming.put(slot)

    def _start(self) -> None:
        # Mooncake takes its settings, the choice of transport among them, from the environment.
        os.environ["MC_TRANSFER_TIMEOUT"] = str(PEER_SECONDS)
        os.environ.setdefault("MC_LOG_LEVEL", "ERROR")
        os.environ.setdefault("MC_TCP_ENABLE_CONNECTION_POOL", "1")
        os.environ.setdefault("MC_TCP_LANES_PER_PEER", str(TCP_CONNECTIONS))
        os.environ.setdefault("MC_TCP_SLICE_SIZE", str(1 << 20))
        if self._host.startswith("["):
            os.environ["MC_USE_IPV6"] = "1"
        for transport, switch in (("tcp", "MC_FORCE_TCP"), ("ipc", "MC_INTRANODE_NVLINK")):
            if transport == self.transport:
                os.environ[switch] = "1"
            else:
                os.environ.pop(switch, None)  # it counts as on whatever its value
        try:
            from mooncake.engine import TransferEngine
        except ImportError as error:
            raise SetupError(
                f"moving pages between workers needs Mooncake, which does not load ({error}): install "
                "tandem-serve[cpu] or tandem-serve[gpu], and the system packages libibverbs1, libnuma1, "
                "libcurl4 and, for a GPU, ibverbs-providers"
            ) from None
        protocol = "nvlink_intra" if self.transport == "ipc" else self.transport
        if self._pages.is_cuda:
            torch.cuda.set_device(self._pages.device)  # a new thread's is GPU 0
        with _without_false_alarms():
            self._engine = TransferEngine()
            failed = self._engine.initialize(self._host, "P2PHANDSHAKE", protocol, "")
        if failed:
            raise SetupError(
                f"Mooncake cannot start {self.transport} on {self._host}: check --advertise and --transport"
            )
        # All at once, since a peer remembers the buffers that it saw first.
        for _ in range(self.lanes):
            self.outgoing.put(self._new_slot())
            self._incoming.put(self._new_slot())
        self.segment = f"{self._host}:{self._engine.get_rpc_port()}"

    def _new_slot(self) -> Slot:
        slot = Slot(self._pages, self.slot_pages, on_device=self.transport == "ipc")
        if self._engine.register_memory(slot.address, slot.size):
            raise SetupError(f"Mooncake cannot register memory for {self.transport}: try --transport tcp")
        return slot


@contextmanager
def _without_false_alarms() -> Iterator[None]:
    """Hold back what the process writes to stderr, native code too, and pass on the other lines."""
    with _stderr_lock, memory_file("stderr") as held, open(os.dup(2), "wb") as stderr:
        os.dup2(held.fileno(), 2)
        try:
            yield
        finally:
            os.dup2(stderr.fileno(), 2)
            held.seek(0)
            stderr.writelines(line for line in held if not FALSE_ALARMS.search(line))


def _has_rdma() -> bool:
    return any(Path("/dev/infiniband").glob("uverbs*"))
