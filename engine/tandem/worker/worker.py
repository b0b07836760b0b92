"""A worker as routers, peers and probes see it, from before its model is loaded until it has drained."""

import os
import threading
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from time import monotonic, sleep

import msgspec
from prometheus_client import CONTENT_TYPE_LATEST
from prometheus_client.core import Metric

from tandem.config.engine import Role
from tandem.protocol.connection import Connection
from tandem.protocol.framing import ROUTER_PATH, encode
from tandem.protocol.messages import HEARTBEAT_SECONDS, Command, Ended, Output, Reply, Submit, ToWorker, Watch
from tandem.protocol.status import Load, State, Status
from tandem.tiers.peer_messages import LEASE_PATH, READ_PATH, Borrow, Release, Subscribe
from tandem.worker.loop import Loop, RouterLink
from tandem.worker.metrics import Exposition, gauge
from tandem.worker.server import Server

LINGER_SECONDS = 5.0  # at exit, for routers to take their last frames


class Worker:
    def __init__(self, name: str, role: Role, host: str, port: int, revision: str = "") -> None:
        self._name, self._role, self._revision = name, role, revision
        self._progress = "starting"
        self._announcing = threading.Lock()  # so that the last status a router gets is the newest
        self._stopped = threading.Event()
        self.links: set[RouterLink] = set()
        self.loop: Loop | None = None
        self.model_metrics: Callable[[], Iterable[Metric]] = tuple
        self.on_stuck: Callable[[], None] = lambda: None
        self.ranks: list[str] = []  # where its other replicas listen
        self.server = Server(
            host,
            port,
            pages={
                "/live": self._live,
                "/ready": self._ready,
                "/status": lambda: (200, "application/json", msgspec.json.encode(self.status())),
                "/metrics": lambda: (200, CONTENT_TYPE_LATEST, Exposition(self._metrics).render()),
            },
            links={
                ROUTER_PATH: self._serve_router,
                LEASE_PATH: self._serve_leases,
                READ_PATH: self._serve_reads,
            },
        )
        threading.Thread(target=self._beat, name="heartbeat", daemon=True).start()

    @property
    def state(self) -> State:
        if self.loop is None:
            return "starting"
        return "draining" if self.loop.draining else "ready"

    def status(self) -> Status:
        loop = self.loop
        role = loop.role if loop else self._role
        status = partial(Status, self._name, os.getpid(), role, revision=self._revision, ranks=self.ranks)
        if loop is None:
            return status(self.state, Load(), self._progress)
        status = partial(status, adapters=loop.adapter_names, adapters_on_device=loop.adapters_on_device)
        return status(self.state, loop.load(), "", loop.engine.capacity)

    def report_progress(self, progress: str) -> None:
        self._progress = progress
        self._announce()

    def serve(self, loop: Loop, may_leave: Callable[[], bool] = lambda: True) -> None:
        """Become ready, and run the loop on this thread until it has drained, and no replica needs it."""
        loop.role, loop.announce = self._role, self._announce
        self.loop = loop
        self._announce()
        for link in tuple(self.links):
            if link.watches:
                loop.handle(link, Watch())
        loop.run()
        while not may_leave():
            loop.run()
        self._stopped.set()
        deadline = monotonic() + LINGER_SECONDS
        while monotonic() < deadline and any(link.connection.backlog_bytes for link in tuple(self.links)):
            sleep(0.01)

    def drain(self) -> None:
        """Refuse new requests, and let `serve` return after the last. Safe from a signal handler."""
        assert self.loop
        self.loop.draining = True
        self.loop.post(self._announce)

    def _announce(self) -> None:
        with self._announcing:
            frame = encode(self.status())
            for link in tuple(self.links):
                link.connection.send(frame)

    def _beat(self) -> None:
        """On its own thread, so that a long step is not taken for death."""
        while not self._stopped.wait(HEARTBEAT_SECONDS * 0.8):
            if self.loop and self.loop.stuck:
                self.on_stuck()
                continue  # so routers take its streams elsewhere
            for link in tuple(self.links):
                link.connection.send(encode(Output(self._load())))

    def _load(self) -> Load:
        return self.loop.load() if self.loop else Load()

    def _live(self) -> tuple[int, str, bytes]:
        return (
            (503, "text/plain", b"stuck\n")
            if self.loop and self.loop.stuck
            else (200, "text/plain", b"live\n")
        )

    def _ready(self) -> tuple[int, str, bytes]:
        state = self.state
        return 200 if state == "ready" else 503, "text/plain", f"{state}\n".encode()

    def _metrics(self) -> Iterator[Metric]:
        load = self._load()
        yield gauge("running_requests", "Requests that have a row on the device.", load.running)
        yield gauge("waiting_requests", "Requests that are queued or being fetched.", load.waiting)
        yield gauge("waiting_tokens", "Known tokens that are still to compute.", load.waiting_tokens)
        yield gauge("pages_in_use", "Pages held by a request, a lease or a transfer.", load.pages_in_use)
        if self.loop:
            yield from self.loop.metrics()
            yield from self.model_metrics()

    def _serve_router(self, connection: Connection) -> None:
        link = RouterLink(connection)
        with self._announcing:
            connection.send(encode(self.status()))
            self.links.add(link)
        try:
            for message in connection.messages(ToWorker):
                link.watches |= isinstance(message, Watch)
                if loop := self.loop:
                    loop.post(partial(loop.handle, link, message))
                elif isinstance(message, Submit):
                    refusal = Ended(message.id, "refused", "the worker is still starting")
                    connection.send(encode(Output(Load(), ended=[refusal])))
                elif isinstance(message, Command):
                    connection.send(encode(Reply(message.id, error="the worker is still starting")))
        finally:
            self.links.discard(link)
            if loop := self.loop:
                loop.post(partial(loop.router_left, link))

    def _serve_leases(self, connection: Connection) -> None:
        if loop := self.loop:
            try:
                for message in connection.messages(Subscribe | Borrow | Release):
                    loop.post(partial(loop.handle_reader, connection, message))
            finally:
                loop.post(partial(loop.reader_left, connection))

    def _serve_reads(self, connection: Connection) -> None:
        if self.loop:
            self.loop.source.serve(connection)


class OtherNode(Worker):
    """The port of a worker's node that is not its first. It is there for probes, and routers pass it over."""

    is_ready: Callable[[], bool] = staticmethod(lambda: False)

    @property
    def state(self) -> State:
        return "follower"

    def _ready(self) -> tuple[int, str, bytes]:
        return (200, "text/plain", b"follower\n") if self.is_ready() else (503, "text/plain", b"starting\n")
