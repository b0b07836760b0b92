"""The ranks of one worker as processes: they find each other, and they end together.

Every rank has a link to rank 0, which ends the worker when one of them closes or falls silent. A replica's
ranks also have one to their leader, and leaders to each other. It needs no torch, so ranks meet at once.
"""

import logging
import socket
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import NoReturn

from tandem.config.errors import SETUP_EXIT_CODE, SetupError
from tandem.config.sharding import Sharding
from tandem.parallel.link import RANK_PATH, Link
from tandem.parallel.messages import Address, Beat, Drain, Drained, End, Hello, Roster, ToRank
from tandem.protocol.connection import Connection, dial
from tandem.protocol.framing import FrameError
from tandem.worker.server import Server

log = logging.getLogger(__name__)

BEAT_SECONDS = 0.5
FROZEN_BEATS = 20  # counted, not timed, so that ranks that were all suspended do not blame each other


class Crew:
    def __init__(
        self,
        sharding: Sharding,
        rank: int,
        nodes: int,
        listen: Address,
        exit: Callable[[End], NoReturn],
    ) -> None:
        """`exit` ends this process, and its children."""
        self.sharding, self.rank, self.nodes = sharding, rank, nodes
        self.links: dict[int, Link] = {}
        self.roster: Roster | None = None
        self.ready = False
        self.drain: Callable[[], None] | None = None  # this rank's scheduler, once it has one
        self.is_stuck: Callable[[], bool] = lambda: False
        self.wake: Callable[[], None] = lambda: None  # another replica wants a step
        self._layout = "tp {}, pp {}, dp {}, ep {} on {} nodes".format(*sharding, nodes)
        self._exit = exit
        self._hellos: dict[int, Hello] = {}
        self._drained: set[int] = set()
        self._changed = threading.Condition()
        self._news = threading.Event()
        self._ending = threading.Lock()
        self._server = Server(*listen, pages={}, links={RANK_PATH: self._accept})
        self.port = self._server.port
        # Bound now, so that its port can go out before torch is imported.
        self.store = (
            None if rank else socket.create_server((listen[0], 0), family=self._server.address_family)
        )
        threading.Thread(target=self._beat, name="crew", daemon=True).start()

    @property
    def leaders(self) -> list[int]:
        return [self.sharding.leader(replica) for replica in range(self.sharding.dp)]

    def meet(self, first: Address, host: str, endpoint: str, progress: Callable[[str], None]) -> None:
        """Wait until this rank has all its links. Rank 0 is at `first`, and others reach us at `host`."""
        hello = Hello(self.rank, self._layout, (host, self.port), endpoint)
        members = self.sharding.members(self.sharding.place(self.rank).replica)
        if self.store:
            self._hellos[0] = hello
            self._await(range(1, self.sharding.ranks), progress)
            hellos = [self._hellos[rank] for rank in range(self.sharding.ranks)]
            self.roster = Roster(hellos, self.store.getsockname()[1])
            for link in self.links.values():
                link.send(self.roster)
            return
        progress("waiting for the worker's other ranks")
        self._dial(0, first, hello)
        with self._changed:
            self._changed.wait_for(lambda: self.roster)
        assert self.roster
        wanted = {*members, *self.leaders} - {self.rank} if self.rank == members[0] else {members[0]}
        for rank in sorted(wanted):
            if 0 < rank < self.rank:
                self._dial(rank, self.roster.ranks[rank].address, hello)
        self._await(wanted, progress)

    def become_ready(self) -> None:
        """It says so at once: a rank that froze before its next beat would seem to be loading for ever."""
        self.ready = True
        for link in list(self.links.values()):
            if 0 in (self.rank, link.rank):
                link.send(Beat(True))

    def ask_to_drain(self) -> None:
        """For the whole worker. Safe from a signal handler."""
        threading.Thread(target=self._drain_all, daemon=True).start()

    def may_leave(self) -> bool:
        """For a leader that has drained. Only rank 0 ever may, once all have: its end is everyone's.

        If it may not, this waits a moment, or until another replica wants a step.
        """
        if self.rank not in self._drained:
            self._drained.add(self.rank)
            if self.rank:
                self.links[0].send(Drained())
        if self._drained.issuperset(self.leaders):
            return True
        self._news.wait(0.05)
        self._news.clear()
        return False

    def end(self, end: End) -> NoReturn:
        """End the whole worker, from any thread of any rank. The first cause is the one that is reported."""
        if self.rank and 0 in self.links:
            self.links[0].send(end)
            time.sleep(FROZEN_BEATS * BEAT_SECONDS)  # for rank 0's word: our going first would hide the cause
        self._end_here(end)

    def guarded(self, work: Callable[..., object]) -> Callable[..., None]:
        """`work`, such that its failure ends the worker."""

        def run(*arguments: object) -> None:
            try:
                work(*arguments)
            except SetupError as error:
                self.end(End(SETUP_EXIT_CODE, str(error)))
            except Exception as error:
                time.sleep(2 * BEAT_SECONDS)  # if it failed because a rank is gone, that is the cause to give
                log.exception("rank %d cannot go on", self.rank)
                self.end(End(1, f"rank {self.rank} failed with {error!r:.300}"))

        return run

    def _end_here(self, end: End) -> NoReturn:
        self._ending.acquire()
        if not self.rank:
            for link in list(self.links.values()):
                link.send(end)
        self._exit(end)

    def _drain_all(self) -> None:
        if not self.ready:
            self.end(End(0))
        if self.rank:
            return self.links[0].send(Drain())
        for rank in self.leaders[1:]:
            self.links[rank].send(Drain())
        self._drain_own()

    def _drain_own(self) -> None:
        (self.drain or (lambda: self.end(End(0))))()

    def _await(self, ranks: "range | set[int]", progress: Callable[[str], None]) -> None:
        with self._changed:
            while missing := [rank for rank in ranks if rank not in self.links]:
                progress(f"waiting for {len(missing)} of the worker's ranks, the first being {min(missing)}")
                self._changed.wait()

    def _dial(self, rank: int, address: Address, hello: Hello) -> None:
        """Its node may not be up yet, nor its name known."""
        while True:
            try:
                connection = Connection(dial(*address, RANK_PATH, 10))
                break
            except OSError:
                time.sleep(0.1)
            except FrameError as error:
                cause = f"{error}: every node needs the same --leader and worker key"
                self._end_here(End(SETUP_EXIT_CODE, cause))
        link = Link(rank, connection)
        link.send(hello)
        self.links[rank] = link  # only now, or a beat could go first
        threading.Thread(target=self._read, args=(link, connection.messages(ToRank)), daemon=True).start()

    def _accept(self, connection: Connection) -> None:
        messages = connection.messages(ToRank)
        hello = next(messages, None)
        if not isinstance(hello, Hello):
            return
        link = Link(hello.rank, connection)
        with self._changed:
            if hello.layout != self._layout:
                cause = f"this node has {hello.layout}, but node 0 has {self._layout}: give all the same"
                return link.send(End(SETUP_EXIT_CODE, cause))
            if hello.rank in self.links or not self.rank < hello.rank < self.sharding.ranks:
                return link.send(End(1, f"the worker has a rank {hello.rank} already: check --node"))
            self._hellos[hello.rank], self.links[hello.rank] = hello, link
            self._changed.notify_all()
        self._read(link, messages)

    def _read(self, link: Link, messages: Iterator[ToRank]) -> None:
        with suppress(FrameError):
            link.read(messages, self._handle)
        if 0 in (self.rank, link.rank):
            self._end_here(End(1, f"rank {link.rank} is gone"))

    def _handle(self, link: Link, message: ToRank) -> None:
        if isinstance(message, End):
            self._end_here(message)
        elif isinstance(message, Roster):
            with self._changed:
                self.roster = message
                self._changed.notify_all()
        elif isinstance(message, Drain):
            (self._drain_own if self.rank else self._drain_all)()
        else:
            if isinstance(message, Drained):
                self._drained.add(link.rank)
            self._news.set()
            self.wake()

    def _beat(self) -> None:
        while True:
            time.sleep(BEAT_SECONDS)
            if self.is_stuck():
                self.end(End(1, f"a step of rank {self.rank} does not end"))
            for link in list(self.links.values()):
                if 0 in (self.rank, link.rank):
                    link.send(Beat(self.ready))
                    link.silence += link.ready
                    if link.silence > FROZEN_BEATS:
                        self._end_here(End(1, f"rank {link.rank} is frozen"))
