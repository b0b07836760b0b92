"""The tier that reads other workers' leases and caches.

Each peer has a thread that listens for offers. A few lanes, one thread each, take as many queued pages of one
peer as fit in a slot, whichever requests they are for. Bytes reach device pages only after the source has
confirmed the lease, so a transfer that fails or never ends cannot touch them.
"""

import socket
import threading
from collections import deque
from dataclasses import dataclass, field
from time import monotonic
from typing import TYPE_CHECKING, TypeVar

from tandem.protocol.connection import Connection, dial
from tandem.protocol.framing import FrameReader, encode
from tandem.tiers.peer_messages import (
    LEASE_PATH,
    PEER_SECONDS,
    READ_PATH,
    Borrow,
    Confirm,
    Confirmed,
    Offer,
    Release,
    Revoked,
    Span,
    Stage,
    Staged,
    Subscribe,
)
from tandem.tiers.speed import Speed
from tandem.tiers.tier import Wanted

if TYPE_CHECKING:
    from tandem.tiers.mooncake import Mooncake

Answer = TypeVar("Answer", Staged, Confirmed)


@dataclass(slots=True, eq=False)
class _Peer:
    address: tuple[str, int]
    wanted: dict[str, Wanted] = field(default_factory=dict)  # by lease
    link: Connection | None = None
    idle: list[socket.socket] = field(default_factory=list)  # links for batches


@dataclass(slots=True, eq=False)
class _Read:
    wanted: Wanted
    peer: _Peer
    first: int
    pages: list[int]  # those from `first` on that no lane has taken
    lanes: int = 0  # that are working on it
    error: str | None = None


class PeerTier:
    def __init__(self, mooncake: "Mooncake") -> None:
        self._mooncake = mooncake
        self.speed = Speed()  # in pages
        self._changed = threading.Condition()  # guards everything below, and every peer and read
        self._peers: dict[tuple[str, int], _Peer] = {}
        self._queue: deque[_Read] = deque()
        self.received_bytes = 0
        for _ in range(mooncake.lanes):
            threading.Thread(target=self._run_lane, name="lane", daemon=True).start()

    def open(self, wanted: Wanted) -> None:
        address, lease = (wanted.source.host, wanted.source.port), wanted.source.lease
        with self._changed:
            if (peer := self._peers.get(address)) is None:
                peer = self._peers[address] = _Peer(address)
                threading.Thread(target=self._listen, args=(peer,), name="peer", daemon=True).start()
            if peer.wanted.setdefault(lease, wanted) is not wanted:
                wanted.listener.lost(wanted, "another request reads that lease")
            elif peer.link:
                peer.link.send(_opening(wanted))

    def read(self, wanted: Wanted, first: int, pages: list[int]) -> None:
        with self._changed:
            if peer := self._peer_of(wanted):
                self._queue.append(_Read(wanted, peer, first, pages))
                self._changed.notify()
            else:
                wanted.listener.read_ended(wanted, "the link to the source closed")

    def close(self, wanted: Wanted) -> None:
        with self._changed:
            if peer := self._peer_of(wanted):
                del peer.wanted[wanted.source.lease]
                if peer.link:
                    peer.link.send(encode(Release(wanted.source.lease)))
                self._cancel([read for read in self._queue if read.wanted is wanted], "no longer wanted")

    def _peer_of(self, wanted: Wanted) -> _Peer | None:
        peer = self._peers.get((wanted.source.host, wanted.source.port))
        return peer if peer and peer.wanted.get(wanted.source.lease) is wanted else None

    def _cancel(self, queued: list[_Read], why: str) -> None:
        for read in queued:
            self._queue.remove(read)
            read.pages, read.error = [], why
            if not read.lanes:
                read.wanted.listener.read_ended(read.wanted, why)

    def _drop(self, peer: _Peer, why: str) -> None:
        """Give up all that is wanted from a peer. The next request for its address starts afresh."""
        with self._changed:
            if self._peers.get(peer.address) is not peer:
                return
            del self._peers[peer.address]
            for wanted in peer.wanted.values():
                wanted.listener.lost(wanted, why)
            self._cancel([read for read in self._queue if read.peer is peer], why)
            while peer.idle:
                peer.idle.pop().close()
            if peer.link:
                peer.link.close()

    def _listen(self, peer: _Peer) -> None:
        why = "the link to the source closed"
        try:
            with dial(*peer.address, LEASE_PATH, PEER_SECONDS) as sock:
                link = Connection(sock)
                with self._changed:
                    peer.link = link
                    link.send(b"".join(map(_opening, peer.wanted.values())))
                try:
                    for message in link.messages(Offer | Revoked):
                        self._hear(peer, message)
                finally:
                    link.close()
        except (OSError, ValueError) as error:
            why = f"no link to the source: {error}"
        finally:
            self._drop(peer, why)

    def _hear(self, peer: _Peer, message: Offer | Revoked) -> None:
        if (wanted := peer.wanted.get(message.lease)) is None:
            return
        if isinstance(message, Revoked):
            wanted.listener.lost(wanted, "the source revoked the lease")
        elif message.content != wanted.content:
            wanted.listener.lost(wanted, "the lease is for other tokens, or a model of another fingerprint")
        else:
            wanted.listener.offered(wanted, message.tokens)

    def _run_lane(self) -> None:
        while True:
            peer, reads, spans, pages = self._take_batch()
            try:
                held = self._transfer(peer, spans, pages)
                errors = [None if ok else "the lease ended during the read" for ok in held]
            except Exception as error:  # whatever it was, the requests can still be computed
                why = str(error) or type(error).__name__
                errors = [why] * len(reads)
                self._drop(peer, why)
            with self._changed:
                for read, failure in zip(reads, errors, strict=True):
                    read.lanes -= 1
                    read.error = read.error or failure
                    if not read.lanes and not read.pages:
                        read.wanted.listener.read_ended(read.wanted, read.error)

    def _take_batch(self) -> tuple[_Peer, list[_Read], list[Span], list[list[int]]]:
        reads, spans, pages = [], [], []
        room = self._mooncake.slot_pages
        with self._changed:
            self._changed.wait_for(lambda: self._queue)
            peer = self._queue[0].peer
            for read in [read for read in self._queue if read.peer is peer]:
                taken, read.pages = read.pages[:room], read.pages[room:]
                reads.append(read)
                spans.append(Span(read.wanted.source.lease, read.wanted.content, read.first, len(taken)))
                pages.append(taken)
                read.first += len(taken)
                read.lanes += 1
                if not read.pages:
                    self._queue.remove(read)
                if not (room := room - len(taken)):
                    break
            if self._queue:
                self._changed.notify()
        return peer, reads, spans, pages

    def _transfer(self, peer: _Peer, spans: list[Span], pages: list[list[int]]) -> list[bool]:
        """Bring each span into its device pages, and say for which the lease held."""
        mooncake = self._mooncake
        mooncake.start()
        started = monotonic()
        sock, staged = self._stage(peer, Stage(spans, mooncake.transport, mooncake.page_bytes))
        try:
            if staged.error:
                raise ConnectionError(staged.error)
            slot = mooncake.read(staged.segment, staged.address, sum(span.pages for span in spans))
            try:
                held = _ask(sock, Confirm(), Confirmed).held
                targets = [page if ok else None for ok, run in zip(held, pages, strict=True) for page in run]
                slot.scatter(targets)
            finally:
                mooncake.recycle(slot)
        except BaseException:
            sock.close()
            raise
        with self._changed:
            self.received_bytes += len(targets) * mooncake.page_bytes
            self.speed.observe(len(targets), started)
            if self._peers.get(peer.address) is peer:
                peer.idle.append(sock)
            else:
                sock.close()
        return held

    def _stage(self, peer: _Peer, stage: Stage) -> tuple[socket.socket, Staged]:
        while True:
            with self._changed:
                idle = peer.idle.pop() if peer.idle else None
            sock = idle or dial(*peer.address, READ_PATH, PEER_SECONDS)
            try:
                return sock, _ask(sock, stage, Staged)
            except BaseException as error:
                sock.close()
                if not (idle and isinstance(error, ConnectionError)):  # a link may be closed while it is idle
                    raise


def _opening(wanted: Wanted) -> bytes:
    lease = wanted.source.lease
    return encode(Borrow(lease, wanted.content, wanted.names) if wanted.names else Subscribe(lease))


def _ask(sock: socket.socket, question: Stage | Confirm, kind: type[Answer]) -> Answer:
    sock.sendall(encode(question))
    reader: FrameReader[Answer] = FrameReader(kind)
    while data := sock.recv(1 << 16):
        if answers := reader.feed(data):
            return answers[0]
    raise ConnectionError("the source closed the link during a read")
