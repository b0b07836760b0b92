"""A router's connection to one worker, kept up for as long as the worker is listed.

A link that breaks or falls silent is closed, and its owner is told before it is dialled again. A worker
drops a closed link's requests, so nothing from an earlier connection arrives on a later one.
"""

import asyncio
import logging
from typing import NamedTuple, Protocol, cast

from tandem.protocol.framing import ROUTER_PATH, FrameError, FrameReader, encode, upgrade_request
from tandem.protocol.messages import HEARTBEAT_SECONDS, Output, ToRouter, ToWorker
from tandem.protocol.status import Load, State, Status
from tandem.router.placement import Candidate
from tandem.router.stream import Leg

log = logging.getLogger("tandem.router")

REDIAL_SECONDS = 0.1
DIAL_TIMEOUT_SECONDS = 2.0
# Counted in the router's own wake-ups, so that a router that was itself held up blames no worker.
MISSED_HEARTBEATS = 20
MAX_HEAD_BYTES = 8192


class Address(NamedTuple):
    host: str
    port: int

    def __str__(self) -> str:
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"


class Owner(Protocol):
    def on_status(self, link: "Link") -> None: ...

    def on_outputs(self, link: "Link", outputs: list[Output]) -> None: ...

    def on_lost(self, link: "Link", expected: bool) -> None: ...


class Link(asyncio.Protocol):
    def __init__(self, address: Address, owner: Owner) -> None:
        self.address = address
        self.name = str(address)
        self.listed = True
        self.state: State = "dead"
        self.was_ready = False
        self.status: Status | None = None  # the last one, kept after a death for the worker's id and role
        self.load = Load()
        self.legs: dict[int, Leg] = {}
        self._owner = owner
        self._transport: asyncio.Transport | None = None
        self._closed = asyncio.Event()
        self._missed = 0
        self._complaint = ""
        self._waiting_tokens = 0  # of `legs`
        # The part of the last report that this router's own legs do not explain.
        self._other_requests = self._other_tokens = 0

    async def run(self) -> None:
        """Returns once the worker is neither listed nor connected."""
        loop = asyncio.get_running_loop()
        while self.listed:
            try:
                async with asyncio.timeout(DIAL_TIMEOUT_SECONDS):
                    await loop.create_connection(lambda: self, *self.address)
            except OSError:
                pass
            else:
                await self._watch()
            await asyncio.sleep(REDIAL_SECONDS)

    async def _watch(self) -> None:
        while self._transport is not None:
            try:
                async with asyncio.timeout(HEARTBEAT_SECONDS):
                    await self._closed.wait()
            except TimeoutError:
                self._missed += 1
                if self._missed > MISSED_HEARTBEATS:
                    self._drop(f"it has been silent for {MISSED_HEARTBEATS * HEARTBEAT_SECONDS:g} s")

    def _drop(self, why: str) -> None:
        if why != self._complaint:
            self._complaint = why
            log.warning("dropping the link to %s: %s", self.name, why)
        if self._transport is not None:
            self._transport.abort()

    def send(self, message: ToWorker) -> None:
        """A message to a link that is closing is dropped: `on_lost` follows."""
        if self._transport is not None and not self._transport.is_closing():
            self._transport.write(encode(message))

    def add(self, leg: Leg) -> None:
        self.legs[leg.id] = leg
        self._waiting_tokens += leg.waiting_tokens

    def start(self, leg: Leg) -> None:
        leg.started = True
        self._waiting_tokens -= leg.waiting_tokens

    def remove(self, leg: Leg) -> None:
        if self.legs.pop(leg.id, None) and not leg.started:
            self._waiting_tokens -= leg.waiting_tokens

    def candidate(self) -> Candidate:
        assert self.status and self.status.capacity
        return Candidate(
            self.name,
            self.status.role,
            len(self.legs) + self._other_requests,
            self._waiting_tokens + self._other_tokens,
            self.status.capacity.step_tokens,
            self.status.capacity.fingerprint,
        )

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)
        self._head: bytes | None = b""
        self._frames: FrameReader[ToRouter] = FrameReader(ToRouter)
        self._missed = 0
        self._closed.clear()
        self._transport.write(upgrade_request(ROUTER_PATH))

    def data_received(self, data: bytes) -> None:
        self._missed = 0
        try:
            messages = self._frames.feed(data if self._head is None else self._after_head(self._head + data))
        except FrameError as error:
            self._drop(str(error))
            return
        outputs = []
        for message in messages:
            if isinstance(message, Output):
                outputs.append(message)
            else:
                self._take_status(message)
        if messages:
            self._owner.on_outputs(self, outputs)
            self._report(messages[-1].load)

    def _after_head(self, data: bytes) -> bytes:
        head, blank_line, rest = data.partition(b"\r\n\r\n")
        if not blank_line and len(data) <= MAX_HEAD_BYTES:
            self._head = data
            return b""
        if not blank_line or not head.startswith(b"HTTP/1.1 101"):
            raise FrameError(f"it is not a Tandem worker: it answered {head.splitlines()[:1]!r:.100}")
        self._head = None
        return rest

    def _report(self, load: Load) -> None:
        self.load = load
        self._other_requests = max(0, load.running + load.waiting - len(self.legs))
        self._other_tokens = max(0, load.waiting_tokens - self._waiting_tokens)

    def _take_status(self, status: Status) -> None:
        if status.state != self.state:
            log.info("worker %s at %s is %s", status.id, self.name, status.state)
        self.status, self.state, self._complaint = status, status.state, ""
        self._report(status.load)
        self.was_ready |= status.state == "ready"
        self._owner.on_status(self)

    def connection_lost(self, exc: Exception | None) -> None:
        before, self.state = self.state, "dead"
        self._transport = None
        self._closed.set()
        self._report(Load())
        if self.status and before != "dead":
            level = logging.INFO if before == "draining" else logging.WARNING
            log.log(level, "worker %s at %s is gone", self.status.id, self.name)
        self._owner.on_lost(self, expected=before == "draining")
