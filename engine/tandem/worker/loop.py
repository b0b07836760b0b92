"""The step loop: the one thread that touches requests, pages and the runner.

Other threads reach it by posting functions to its inbox. It waits for nothing but the device and, when idle,
that inbox.
"""

from collections.abc import Callable, Generator, Iterator
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import dataclass, field
from time import monotonic
from typing import TYPE_CHECKING, cast

from prometheus_client.core import Metric

from tandem.config.engine import EngineSettings, Role
from tandem.protocol.adapters import Named, OnDevice
from tandem.protocol.connection import Connection
from tandem.protocol.framing import encode
from tandem.protocol.messages import Abort, Command, Ended, Resume, Submit, ToWorker, Watch
from tandem.protocol.status import Load
from tandem.scheduler.request import Client
from tandem.scheduler.task import InvalidRequest
from tandem.tiers.host import HostTier
from tandem.tiers.leases import Leases
from tandem.tiers.loans import Loans
from tandem.tiers.peer import PeerTier
from tandem.tiers.peer_messages import Borrow, Offer, Release, Subscribe
from tandem.tiers.peer_source import PeerSource
from tandem.worker.adapters import adapter_metrics
from tandem.worker.command_runner import STILL, CommandRunner, Wait
from tandem.worker.commands import COMMANDS
from tandem.worker.engine import Engine, StepRunner
from tandem.worker.fetches import Fetches
from tandem.worker.holdings import Store, Watchers
from tandem.worker.inbox import Inbox
from tandem.worker.metrics import counter
from tandem.worker.phases import Phases
from tandem.worker.restores import Restores
from tandem.worker.tier_metrics import tier_metrics

if TYPE_CHECKING:
    from tandem.runner.runner import Runner
    from tandem.tiers.mooncake import Mooncake

POLL_SECONDS = 0.0002  # with a step in flight and none to follow, both it and the inbox are watched
EXPIRY_SECONDS = 0.5
# A lease that stands in the way is revoked after this. Two workers may be full of leases for each other.
LEASE_SECONDS = 10.0
ABORTED_SECONDS = 1.0  # for the reader of an aborted request's lease to release it
QUIET_SECONDS = 3.0  # how long a drained worker waits for peers that want its cache, unless it is dismissed
STUCK_SECONDS = 120.0
MAX_WAITING = 4096
# Hidden states can be made faster than a router reads them, so steps wait for one that is this far behind.
BEHIND_BYTES = 4 << 20
BEHIND_SECONDS = 2.0  # but not for longer: a router that has stopped must not stop the others' streams


@dataclass(slots=True, eq=False)
class RouterLink:
    connection: Connection
    client: Client = field(default_factory=Client)
    load: Load | None = None  # as the loop last sent it
    watches: bool = False  # it asked before there was a loop
    dismissed: bool = False
    behind_since: float | None = None

    def is_catching_up(self) -> bool:
        if self.connection.backlog_bytes < BEHIND_BYTES:
            self.behind_since = None
            return False
        self.behind_since = self.behind_since or monotonic()
        return monotonic() - self.behind_since < BEHIND_SECONDS


class Loop:
    def __init__(
        self,
        runner: StepRunner,
        mooncake: "Mooncake",
        links: set[RouterLink],
        host: HostTier | None = None,
        settings: EngineSettings | None = None,
    ) -> None:
        """`links` are the routers that are connected; other threads add and remove them."""
        self._inbox = Inbox()
        self.post = self._inbox.post
        self.runner, self.settings = cast("Runner", runner), settings or EngineSettings()
        self.engine = Engine(runner)
        self.scheduler = scheduler = self.engine.scheduler

        self.host, self.disk = host, host.disk if host else None
        if host:
            host.attach(scheduler.pool, self.post)
        self.peers = PeerTier(mooncake)
        self.leases, self.loans = Leases(scheduler), Loans(scheduler, host)
        self.source = PeerSource(mooncake, self.leases, self.loans)
        self.fetches = Fetches(scheduler, self.peers, self.post)
        self.restores = Restores(scheduler, host, self.peers, self.engine.prefill_speed, self.post)
        self._stores: list[Store] = [tier for tier in (scheduler.pool, host and host.pool, self.disk) if tier]
        self.watchers = Watchers(self._stores)
        scheduler.stored = self.has_page
        self.commands = CommandRunner(self, COMMANDS)
        self._phases = Phases()
        self.adapter_names: dict[str, Named] = {}  # replaced and never changed, so any thread may read it
        if scheduler.adapters:
            scheduler.adapters.on_change = self._report_adapters

        self.role: Role = "mixed"
        self.announce: Callable[[], None] = lambda: None  # sends every router a new `Status`
        self.paused = False  # no step is launched, and requests queue up
        self.draining = False
        self._links, self._mooncake = links, mooncake
        self._turned_at = monotonic()
        self._quiet_since: float | None = None
        self._stalled_since: float | None = None  # both paused and draining
        self._router_behind = False

    def run(self) -> None:
        """Serve until `draining` is set and no work is left."""
        engine, inbox, commands = self.engine, self._inbox, self.commands
        expire_at = 0.0
        while True:
            inbox.run()
            self.leases.flush()  # before the launch, which on a CPU takes a whole step
            self._turned_at = now = monotonic()
            if now > expire_at:
                expire_at = now + EXPIRY_SECONDS
                self._expire()
            worked = bool(commands.running) and commands.advance()
            worked |= engine.turn(not (self.paused or commands.holds_steps or self._router_behind))
            if self._phases.open:
                self._phases.look(engine.in_flight[-1][1] if engine.in_flight else now, self.load())
            worked |= self._flush()
            worked |= not self.paused and self.fetches.reserve()
            if self.draining and (self._drained() or self._cannot_finish()):
                return
            if worked:
                continue
            watching = engine.in_flight or (self.scheduler.has_tasks_to_watch and not self.paused)
            inbox.wait(POLL_SECONDS if watching or self._router_behind else EXPIRY_SECONDS)

    @property
    def stuck(self) -> bool:
        """A step has not ended in far too long. A command may take its time. Safe from any thread."""
        since = self._turned_at
        with suppress(IndexError):  # the loop may be polling for a step, and so turn all the while
            since = min(since, self.engine.in_flight[0][1])
        return monotonic() - max(since, self.commands.busy_until) > STUCK_SECONDS

    def load(self) -> Load:
        """Safe from any thread."""
        scheduler = self.scheduler
        return Load(
            running=scheduler.running,
            waiting=scheduler.waiting + len(self.fetches),
            waiting_tokens=scheduler.waiting_tokens,
            pages_in_use=scheduler.pool.in_use,
            prefill_tokens_per_second=round(self.engine.prefill_speed.per_second),
            fetch_tokens_per_second=round(self.peers.speed.per_second * scheduler.page_size),
            fetched_tokens=self.fetches.fetched_tokens + self.restores.fetched_tokens,
            host_hit_tokens=self.restores.host_tokens,
        )

    def metrics(self) -> Iterator[Metric]:
        yield from self.engine.metrics()
        yield from tier_metrics(self)
        if self.scheduler.adapters:
            yield from adapter_metrics(self.scheduler.adapters)
        if self.engine.capacity.abilities.sight and (encoded := self.runner.residence.encoded):
            yield counter("encoded_tokens", "Tokens made from pictures and videos.", encoded.tokens)

    @property
    def adapters_on_device(self) -> list[str]:
        return self.scheduler.adapters.on_device if self.scheduler.adapters else []

    def _report_adapters(self) -> None:
        frame = encode(OnDevice(self.adapters_on_device))
        for link in tuple(self._links):
            link.connection.send(frame)

    def has_page(self, name: bytes) -> bool:
        return any(name in store for store in self._stores)

    def flush_cache(self) -> "tuple[int, Future[None] | None]":
        """Forget every page in every tier. Returns how many, and the deletion of the disk's files."""
        pages = len({name for store in self._stores for name in store.names()})
        self.scheduler.pool.flush()
        if self.host:
            self.host.flush()
        return pages, self.disk.flush() if self.disk else None

    def vacate_pool(self) -> Generator[Wait, None, None]:
        """For a command, once `paused`: ends when nothing holds, reads or writes a device page.

        Requests go back to the queue, and name their pages afresh when they are next scheduled.
        """

        def vacant() -> bool:
            self.leases.expire(-1)
            self.loans.expire(-1)
            self.fetches.discard_all()
            self.scheduler.preempt_all()
            return not self.scheduler.pool.in_use and self.source.idle

        assert self.paused
        yield STILL
        if not vacant():
            yield vacant
        for link in tuple(self._links):
            for request in link.client.requests.values():
                request.names.clear()

    def handle(self, link: RouterLink, message: ToWorker) -> None:
        if isinstance(message, Submit):
            self._submit(link.client, message)
            if message.traced and (request := link.client.requests.get(message.id)):
                self._phases.add(request, link.connection)
        elif isinstance(message, Resume):
            self._resume(link.client, message)
        elif isinstance(message, Abort):
            self._abort(link.client, message.id)
        elif isinstance(message, Command):
            self.commands.start(link.connection, message)
        elif isinstance(message, Watch):
            self.watchers.add(link.connection)
            self._mooncake.start_soon()  # a router asks only when there are peers
        else:
            link.dismissed = True

    def router_left(self, link: RouterLink) -> None:
        for request_id in list(link.client.requests):
            self._abort(link.client, request_id)
        self.leases.client_left(link.client)
        self.watchers.remove(link.connection)

    def handle_reader(self, reader: Connection, message: Subscribe | Borrow | Release) -> None:
        if isinstance(message, Borrow):
            if self.paused:  # the device's pages may have no memory behind them
                return reader.send(encode(Offer(message.lease, message.content, 0)))
            return self.loans.lend(reader, message)
        self.leases.handle(reader, message)
        if isinstance(message, Release):
            self.loans.take_back(reader, message.lease)

    def reader_left(self, reader: Connection) -> None:
        self.leases.reader_left(reader)
        self.loans.reader_left(reader)

    def _submit(self, client: Client, submit: Submit) -> None:
        try:
            if submit.id in client.requests or self.leases.covers(client, submit.id):
                self._abort(client, submit.id)
                raise InvalidRequest(f"the id {submit.id} is in use on this link")
            if self.draining and not submit.last_resort:
                return client.ended.append(Ended(submit.id, "refused", "the worker is draining"))
            is_new = len(submit.tokens) // 4 <= submit.prompt_len  # a stream that has begun must go on
            if is_new and self.scheduler.waiting + len(self.fetches) >= MAX_WAITING:
                return client.ended.append(Ended(submit.id, "full", f"{MAX_WAITING} requests are waiting"))
            if submit.lease is not None and submit.lease in self.leases:
                return client.ended.append(Ended(submit.id, "refused", "that lease exists already"))
            request = self.engine.accept(submit, client)
        except InvalidRequest as error:
            return client.ended.append(Ended(submit.id, "invalid", str(error)))
        if submit.lease is not None:
            self.leases.grant(submit.lease, request)
        if submit.source:
            self.fetches.start(request, submit.source)
            if self.paused:  # the weights may be others by the time it runs
                self.fetches.discard_all()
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

    def _flush(self) -> bool:
        """Send the news. True if steps that waited for a router can go on."""
        self.leases.flush()
        if len(self.engine.in_flight) == self.engine.depth:
            return False  # the next turn reads tokens, and one frame a step is enough
        self.watchers.flush()
        load, was_behind, self._router_behind = self.load(), self._router_behind, False
        for link in tuple(self._links):
            if link.client.has_news or load != link.load:
                link.load = load
                link.connection.send(encode(link.client.take(load)))
            self._router_behind |= link.is_catching_up()
        return was_behind and not self._router_behind

    def _expire(self) -> None:
        self.fetches.expire()
        self.restores.expire()
        self.loans.expire(LEASE_SECONDS)
        self.leases.revoke_aborted(ABORTED_SECONDS)
        if self.draining or self.scheduler.starved or self.fetches.starved:
            self.leases.expire(LEASE_SECONDS)
        if self.scheduler.groups.windowed and self.scheduler.starved and not self.scheduler.running:
            self.leases.revoke_preempted()

    def _drained(self) -> bool:
        load = self.load()
        if self.engine.in_flight or load.waiting or load.pages_in_use or len(self.leases) or len(self.loans):
            self._quiet_since = None
            return False
        self._quiet_since = self._quiet_since or monotonic()
        dismissed = all(link.dismissed for link in tuple(self._links)) and not (self.disk and self.disk.busy)
        return dismissed or monotonic() - self._quiet_since > QUIET_SECONDS

    def _cannot_finish(self) -> bool:
        """A paused worker that drains resumes itself for what routers leave with it, if it has its memory."""
        if not self.paused or self.commands.running:
            self._stalled_since = None
            return False
        self._stalled_since = self._stalled_since or monotonic()
        if monotonic() - self._stalled_since < QUIET_SECONDS:
            return False
        self.paused = self.runner.residence.released
        return self.paused
