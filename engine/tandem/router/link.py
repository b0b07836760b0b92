"""A router's connection to one worker, kept up for as long as the worker is listed.

A link that breaks or falls silent is closed, and its owner is told before it is dialled again. A worker
drops a closed link's requests, so nothing from an earlier connection arrives on a later one.

Silence has two stages. A short one makes the worker `silent`: it gets no new request, and its streams move if
they can. Only a long one closes the link. So a false alarm costs some computing, and fails nothing.
"""

import asyncio
import itertools
import logging
from collections.abc import Sequence
from typing import Any, NamedTuple, Protocol, cast

from tandem.config.engine import Role
from tandem.protocol.adapters import OnDevice
from tandem.protocol.framing import ROUTER_PATH, FrameError, FrameReader, encode, upgrade_request
from tandem.protocol.messages import (
    HEARTBEAT_SECONDS,
    Command,
    Holdings,
    Output,
    Reply,
    ToRouter,
    ToWorker,
    Watch,
)
from tandem.protocol.status import Load, State, Status
from tandem.router.index import CacheIndex
from tandem.router.placement import Candidate
from tandem.router.stream import Leg

log = logging.getLogger("tandem.router")

REDIAL_SECONDS = 0.1
DIAL_TIMEOUT_SECONDS = 2.0
# Counted in the router's own wake-ups, so that a router that was itself held up blames no worker.
SILENT_HEARTBEATS = 6
MISSED_HEARTBEATS = 20
MAX_HEAD_BYTES = 8192


class Address(NamedTuple):
    host: str
    port: int

    def beside(self, text: str) -> "Address":
        """HOST:PORT, as the worker here names it. With no host or a wildcard, it is on this host."""
        host, _, port = text.rpartition(":")
        host = host.removeprefix("[").removesuffix("]")
        return Address(self.host if host in ("", "0.0.0.0", "::") else host, int(port))

    def __str__(self) -> str:
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"


class Owner(Protocol):
    def on_status(self, link: "Link") -> None: ...

    def on_outputs(self, link: "Link", outputs: list[Output]) -> None: ...

    def on_empty(self, link: "Link") -> None:
        """The worker's first report of its cache has nothing in it."""

    def on_silent(self, link: "Link") -> None:
        """Called again and again while it lasts."""

    def on_heard(self, link: "Link") -> None:
        """A silent worker speaks again."""

    def on_lost(self, link: "Link", expected: bool) -> None: ...


class Link(asyncio.Protocol):
    def __init__(self, address: Address, owner: Owner) -> None:
        self.address = address
        self.name = str(address)
        self.listed = True
        self.state: State = "dead"
        self.was_ready = False
        self.outdated = False  # see `freshness`
        self.told_of_update = 0
        self.group: object | None = None  # the same for the data-parallel ranks of one run of a worker
        self.status: Status | None = None  # the last one, kept after a death for the worker's id and role
        self.load = Load()
        self.legs: dict[int, Leg] = {}
        self.index = CacheIndex()
        self.adapters_on_device: set[str] = set()
        self.watched = False  # the worker has been asked to keep `index` current
        self._owner = owner
        self._calls: dict[int, asyncio.Future[Reply]] = {}
        self._call_ids = itertools.count(1)
        self._stalling_calls = 0
        self._transport: asyncio.Transport | None = None
        self._closed = asyncio.Event()
        self._missed = 0
        self._complaint = ""
        self._waiting_tokens = self._saved_tokens = self._fetching_tokens = 0  # of `legs`
        # The part of the last report that this router's own legs do not explain.
        self._other_requests = self._other_tokens = 0

    @property
    def id(self) -> str:
        return self.status.id if self.status else self.name

    @property
    def role(self) -> Role:
        return self.status.role if self.status else "mixed"

    @property
    def fingerprint(self) -> str:
        return self.status.capacity.fingerprint if self.status and self.status.capacity else ""

    @property
    def revision(self) -> str:
        """Equal on the workers that may share pages and streams."""
        return f"{self.status.revision} {self.fingerprint}" if self.status else ""

    @property
    def page_size(self) -> int:
        assert self.status and self.status.capacity
        return self.status.capacity.page_size

    @property
    def takes_adapters(self) -> bool:
        capacity = self.status.capacity if self.status and self.state != "dead" else None
        return bool(capacity and capacity.adapter_slots)

    @property
    def silent(self) -> bool:
        return self._missed >= SILENT_HEARTBEATS and self.state in ("ready", "draining")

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
                self._missed = 0 if self._stalling_calls else self._missed + 1
                if self._missed > MISSED_HEARTBEATS:
                    self._drop(f"it has been silent for {MISSED_HEARTBEATS * HEARTBEAT_SECONDS:g} s")
                elif self.silent:
                    if self._missed == SILENT_HEARTBEATS:
                        log.warning("the worker at %s is silent: moving its streams", self.name)
                    self._owner.on_silent(self)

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

    def watch(self) -> None:
        if not self.watched:
            self.watched = True
            self.send(Watch())

    async def call(self, name: str, arguments: dict[str, Any], seconds: float, stalls: bool = False) -> Reply:
        """Give the worker a command. Whatever goes wrong is the reply's error.

        `stalls` is for a command that may stop the heartbeats: until it ends, silence is not held against it.
        """
        if self.state == "dead":
            return Reply(0, error="the worker is not connected")
        call_id = next(self._call_ids)
        self.send(Command(call_id, name, arguments))
        reply = self._calls[call_id] = asyncio.get_running_loop().create_future()
        self._stalling_calls += stalls
        try:
            return await asyncio.wait_for(reply, seconds)
        except TimeoutError:
            return Reply(call_id, error=f"the worker did not answer within {seconds:g} s")
        finally:
            self._stalling_calls -= stalls
            del self._calls[call_id]

    def add(self, leg: Leg) -> None:
        self.legs[leg.id] = leg
        self.index.expect(leg.keys)
        self._count(leg, 1)

    def start(self, leg: Leg) -> None:
        leg.started = True
        self._count(leg, -1)

    def remove(self, leg: Leg) -> None:
        if self.legs.pop(leg.id, None):
            self.index.stop_expecting(leg.keys)
            if not leg.started:
                self._count(leg, -1)

    def _count(self, leg: Leg, sign: int) -> None:
        self._waiting_tokens += sign * leg.waiting_tokens
        self._saved_tokens += sign * leg.saved_tokens
        self._fetching_tokens += sign * leg.fetching_tokens

    def candidate(self, keys: Sequence[int], now: float) -> Candidate:
        """The worker, as a request with these pages sees it."""
        stored, cached = self.index.match(keys)
        return Candidate(
            self.name,
            self.role,
            self.revision,
            requests=len(self.legs) + self._other_requests,
            waiting_tokens=self._waiting_tokens - self._saved_tokens + self._other_tokens,
            fetching_tokens=self._fetching_tokens,
            recent_tokens=self.index.recent(now),
            prefill_rate=self.load.prefill_tokens_per_second,
            fetch_rate=self.load.fetch_tokens_per_second,
            stored=stored * self.page_size,
            cached=cached * self.page_size,
        )

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)
        self._head: bytes | None = b""
        self._frames: FrameReader[ToRouter] = FrameReader(ToRouter)
        self._missed = 0
        self._indexed = False
        self._closed.clear()
        self._transport.write(upgrade_request(ROUTER_PATH))

    def data_received(self, data: bytes) -> None:
        if self._missed >= SILENT_HEARTBEATS:
            self._owner.on_heard(self)
        self._missed = 0
        try:
            messages = self._frames.feed(data if self._head is None else self._after_head(self._head + data))
        except FrameError as error:
            self._drop(str(error))
            return
        outputs: list[Output] = []
        for message in messages:
            if isinstance(message, Output):
                outputs.append(message)
            elif isinstance(message, Holdings):
                self._take_holdings(message)
            elif isinstance(message, OnDevice):
                self.adapters_on_device = set(message.digests)
            else:
                self._take_outputs(outputs)  # first, since a status may move the streams that they are for
                outputs = []
                if isinstance(message, Status):
                    self._take_status(message)
                else:
                    self._take_reply(message)
        self._take_outputs(outputs)

    def _take_outputs(self, outputs: list[Output]) -> None:
        if outputs:
            self._owner.on_outputs(self, outputs)
            self._report(outputs[-1].load)

    def _take_holdings(self, change: Holdings) -> None:
        self.index.apply(change)
        if not self._indexed and not change.added:
            self._owner.on_empty(self)
        self._indexed = True

    def _take_reply(self, reply: Reply) -> None:
        if (waiting := self._calls.get(reply.id)) and not waiting.done():
            waiting.set_result(reply)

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
        self.adapters_on_device = set(status.adapters_on_device)
        self._report(status.load)
        self._owner.on_status(self)

    def connection_lost(self, exc: Exception | None) -> None:
        before, self.state = self.state, "dead"
        self._transport = None
        self._closed.set()
        self._report(Load())
        self.watched, self.told_of_update = False, 0
        self.index.clear()
        self.adapters_on_device = set()
        for call_id in self._calls:
            self._take_reply(Reply(call_id, error="the worker went away before it answered"))
        if self.status and before not in ("dead", "follower"):
            level = logging.INFO if before == "draining" else logging.WARNING
            log.log(level, "worker %s at %s is gone", self.status.id, self.name)
        self._owner.on_lost(self, expected=before == "draining")
