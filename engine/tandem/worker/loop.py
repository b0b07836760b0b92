"""The step loop: the one thread that touches requests, pages and the runner.

Other threads reach it by posting functions to its inbox. It waits for nothing but the device and, when idle,
that inbox.
"""

from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from queue import Empty, SimpleQueue
from time import monotonic
from typing import TYPE_CHECKING, cast

from prometheus_client.core import Metric

from tandem.protocol.connection import Connection
from tandem.protocol.framing import encode
from tandem.protocol.messages import Abort, Command, Ended, Reply, Resume, Submit, ToWorker
from tandem.protocol.status import Load
from tandem.scheduler.request import Client
from tandem.scheduler.task import InvalidRequest
from tandem.tiers.leases import Leases
from tandem.tiers.peer import PeerTier
from tandem.tiers.peer_source import PeerSource
from tandem.worker.engine import Engine, StepRunner
from tandem.worker.fetches import Fetches
from tandem.worker.metrics import counter

if TYPE_CHECKING:
    from tandem.tiers.mooncake import Mooncake

POLL_SECONDS = 0.0002  # with a step in flight and none to follow, both it and the inbox are watched
EXPIRY_SECONDS = 0.5
# A lease that stands in the way is revoked after this. Two workers may be full of leases for each other.
LEASE_SECONDS = 10.0


@dataclass(slots=True, eq=False)
class RouterLink:
    connection: Connection
    client: Client = field(default_factory=Client)
    load: Load | None = None  # as the loop last sent it


class Loop:
    def __init__(self, runner: StepRunner, mooncake: "Mooncake", links: set[RouterLink]) -> None:
        """`links` are the routers that are connected; other threads add and remove them."""
        self._inbox: SimpleQueue[Callable[[], None]] = SimpleQueue()
        self.post = self._inbox.put  # safe from any thread, and from a signal handler
        self.engine = Engine(runner)
        self.scheduler = self.engine.scheduler
        self.leases = Leases(self.scheduler)
        self.source = PeerSource(mooncake, self.leases)
        self.fetches = Fetches(self.scheduler, lambda listener: PeerTier(mooncake, listener), self.post)
        self.draining = False
        self._links = links

    def run(self) -> None:
        """Serve until `draining` is set and no work is left."""
        engine, inbox = self.engine, self._inbox
        expire_at = 0.0
        while True:
            for _ in range(inbox.qsize()):
                inbox.get()()
            self.leases.flush()  # before the launch, which on a CPU takes a whole step
            if (now := monotonic()) > expire_at:
                expire_at = now + EXPIRY_SECONDS
                self._expire()
            worked = engine.turn()
            self._flush()
            worked |= self.fetches.reserve()
            if worked:
                continue
            if self.draining and not (engine.in_flight or self.load().waiting or len(self.leases)):
                return
            watching = engine.in_flight or self.scheduler.preparing
            with suppress(Empty):
                inbox.get(timeout=POLL_SECONDS if watching else EXPIRY_SECONDS)()

    def load(self) -> Load:
        """Safe from any thread."""
        scheduler, fetches = self.scheduler, self.fetches
        return Load(
            scheduler.running,
            scheduler.waiting + len(fetches),
            scheduler.waiting_tokens,
            scheduler.pool.in_use,
            fetched_tokens=fetches.fetched_tokens,
        )

    def metrics(self) -> Iterator[Metric]:
        yield from self.engine.metrics()
        fetches, peers = self.fetches, cast(PeerTier, self.fetches.tier)
        yield counter("fetched_tokens", "Tokens whose pages came from peers.", fetches.fetched_tokens)
        yield counter("transfer_received_bytes", "Bytes of pages read from peers.", peers.received_bytes)
        yield counter("transfer_sent_bytes", "Bytes of pages that peers read.", self.source.sent_bytes)
        yield counter("failed_transfers", "Fetches that were given up, and computed.", fetches.failures)

    def handle(self, link: RouterLink, message: ToWorker) -> None:
        if isinstance(message, Submit):
            self._submit(link.client, message)
        elif isinstance(message, Resume):
            self._resume(link.client, message)
        elif isinstance(message, Abort):
            self._abort(link.client, message.id)
        elif isinstance(message, Command):
            link.connection.send(encode(Reply(message.id, error="no such command", invalid=True)))

    def router_left(self, link: RouterLink) -> None:
        for request_id in list(link.client.requests):
            self._abort(link.client, request_id)
        self.leases.client_left(link.client)

    def _submit(self, client: Client, submit: Submit) -> None:
        try:
            if submit.id in client.requests or self.leases.covers(client, submit.id):
                self._abort(client, submit.id)
                raise InvalidRequest(f"the id {submit.id} is in use on this link")
            if self.draining and not submit.last_resort:
                return client.ended.append(Ended(submit.id, "refused", "the worker is draining"))
            if submit.lease is not None and submit.lease in self.leases:
                return client.ended.append(Ended(submit.id, "refused", "that lease exists already"))
            request = self.engine.accept(submit, client)
        except InvalidRequest as error:
            return client.ended.append(Ended(submit.id, "invalid", str(error)))
        if submit.lease is not None:
            self.leases.grant(submit.lease, request)
        if submit.source:
            self.fetches.start(request, submit.source)
        else:
            self.scheduler.add(request)

    def _resume(self, client: Client, resume: Resume) -> None:
        if (request := client.requests.get(resume.id)) is None:
            return
        if resume.token is None or 0 <= resume.token < self.engine.capacity.vocab_size:
            self.fetches.resume(request, resume.token)
        else:
            self._abort(client, resume.id)
            client.ended.append(
                Ended(resume.id, "invalid", f"token {resume.token} is outside the vocabulary")
            )

    def _abort(self, client: Client, request_id: int) -> None:
        self.leases.abort(client, request_id)
        if request := client.requests.get(request_id):
            self.scheduler.end(request)
            self.fetches.abort(request)

    def _flush(self) -> None:
        self.leases.flush()
        if len(self.engine.in_flight) == 2:
            return  # the next turn reads tokens, and one frame a step is enough
        load = self.load()
        for link in tuple(self._links):
            if link.client.has_news or load != link.load:
                link.load = load
                link.connection.send(encode(link.client.take(load)))

    def _expire(self) -> None:
        self.fetches.expire()
        if self.draining or self.scheduler.starved or self.fetches.starved:
            self.leases.expire(LEASE_SECONDS)
