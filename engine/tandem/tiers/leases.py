"""The source's side of a split request: pages held for a reader.

A lease holds only pages whose steps have ended. It can be revoked at any time, even while its pages are
being copied: the reader learns of that when it confirms, and discards what it read.

Everything here runs on the loop's thread, except `find`.
"""

from dataclasses import dataclass, field
from functools import partial
from math import inf
from time import monotonic

from tandem.cache.names import content_name
from tandem.protocol.connection import Connection
from tandem.protocol.framing import encode
from tandem.scheduler.request import Client, Request
from tandem.scheduler.scheduler import Scheduler
from tandem.tiers.peer_messages import Offer, Release, Revoked, Span, Subscribe


@dataclass(slots=True, eq=False)
class Lease:
    name: str
    request: Request
    length: int  # tokens, when it is complete
    content: bytes = b""  # named with its first pages, as the weights may change while it waits
    tokens: int = 0
    pages: list[int] = field(default_factory=list)
    grown_at: float = 0.0
    aborted_at: float = inf


class Leases:
    def __init__(self, scheduler: Scheduler) -> None:
        self._scheduler = scheduler
        self._by_name: dict[str, Lease] = {}
        self._by_request: dict[tuple[Client, int], Lease] = {}
        self._readers: dict[str, Connection] = {}
        self._unsent: dict[Connection, list[bytes]] = {}

    def __len__(self) -> int:
        return len(self._by_name)

    def __contains__(self, name: str) -> bool:
        return name in self._by_name

    def covers(self, client: Client, request_id: int) -> bool:
        return (client, request_id) in self._by_request

    def grant(self, name: str, request: Request) -> None:
        lease = Lease(name, request, len(request.tokens))
        self._by_name[name] = self._by_request[request.client, request.id] = lease
        request.on_computed = partial(self._grow, lease)

    def find(self, span: Span) -> Lease | None:
        """The lease that holds the span's pages now."""
        lease = self._by_name.get(span.lease)
        if lease and lease.content == span.content and 0 <= span.first <= len(lease.pages) - span.pages:
            return lease
        return None

    def handle(self, reader: Connection, message: Subscribe | Release) -> None:
        lease = self._by_name.get(message.lease)
        if isinstance(message, Subscribe):
            self._readers[message.lease] = reader
            if lease and lease.tokens:
                self._tell(lease.name, Offer(lease.name, lease.content, lease.tokens))
        elif self._readers.get(message.lease) is reader:
            del self._readers[message.lease]
            if lease:
                self._revoke(lease)

    def reader_left(self, reader: Connection) -> None:
        for name in [name for name, link in self._readers.items() if link is reader]:
            self.handle(reader, Release(name))

    def abort(self, client: Client, request_id: int) -> None:
        """Its reader is aborted too, on another link, and would count a failure if it heard from here first.

        So the lease is left for the reader to release, or for `revoke_aborted`.
        """
        if lease := self._by_request.get((client, request_id)):
            if lease.name in self._readers:
                lease.aborted_at = min(lease.aborted_at, monotonic())
            else:
                self._revoke(lease)

    def client_left(self, client: Client) -> None:
        for lease in [lease for lease in self._by_name.values() if lease.request.client is client]:
            self.abort(client, lease.request.id)

    def revoke_aborted(self, seconds: float) -> None:
        before = monotonic() - seconds
        for lease in [lease for lease in self._by_name.values() if lease.aborted_at < before]:
            self._revoke(lease)

    def expire(self, seconds: float) -> None:
        """Revoke the leases that have held their pages for this long without growing."""
        before = monotonic() - seconds
        for lease in [lease for lease in self._by_name.values() if lease.pages and lease.grown_at < before]:
            self._revoke(lease)

    def revoke_preempted(self) -> None:
        """With window groups, a prompt may be unable to go on from its lease's pages, and need their room."""
        for lease in list(self._by_name.values()):
            if lease.pages and lease.tokens < lease.length and not lease.request.pages:
                self._revoke(lease)

    def flush(self) -> None:
        """Send each reader its news in one piece, so that it can batch its reads."""
        while self._unsent:
            reader, frames = self._unsent.popitem()
            reader.send(b"".join(frames))

    def _grow(self, lease: Lease, computed: int) -> None:
        request, groups, size = lease.request, self._scheduler.groups, self._scheduler.page_size
        whole, rest = divmod(min(computed, lease.length), size)
        count = whole + bool(rest and computed >= lease.length)  # a partial page only if it is the last
        floor = groups.floor(lease.length, size)  # the reader needs only the last window
        pages, _ = groups.split(request.pages, request.floor, floor)
        if request.floor <= floor and (added := pages[len(lease.pages) : groups.pages(count, floor)]):
            if not lease.content:
                root = self._scheduler.root_of(request)
                lease.content = content_name(root, request.tokens[: lease.length], request.media)
            self._scheduler.pool.share(added)
            lease.pages += added
            lease.tokens = min(count * size, lease.length)
            lease.grown_at = monotonic()
            self._tell(lease.name, Offer(lease.name, lease.content, lease.tokens))

    def _revoke(self, lease: Lease) -> None:
        del self._by_name[lease.name], self._by_request[lease.request.client, lease.request.id]
        lease.request.on_computed = None
        self._scheduler.pool.release(lease.pages, lease.request.output_len)
        self._tell(lease.name, Revoked(lease.name))
        self._readers.pop(lease.name, None)

    def _tell(self, name: str, message: Offer | Revoked) -> None:
        if reader := self._readers.get(name):
            self._unsent.setdefault(reader, []).append(encode(message))
