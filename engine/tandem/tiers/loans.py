"""The source's side of a fetch by name: cached pages, from any tier, held for a peer.

A loan is a lease that no request made. Like one it can be revoked at any time, which the reader learns when
it confirms. Everything here runs on the loop's thread, except `find` and `stage_stored`.
"""

from dataclasses import dataclass
from time import monotonic
from typing import TYPE_CHECKING

from tandem.cache.names import split_names
from tandem.protocol.connection import Connection
from tandem.protocol.framing import encode
from tandem.scheduler.scheduler import Scheduler
from tandem.tiers.host import HostTier
from tandem.tiers.peer_messages import Borrow, Offer, Revoked, Span

if TYPE_CHECKING:
    from tandem.tiers.staging import Slot


@dataclass(slots=True, eq=False)
class Loan:
    reader: Connection
    content: bytes
    names: list[bytes]
    pages: list[int | None]  # on the device
    host_pages: list[int | None]  # where both are None, the page is on disk
    read_at: float


class Loans:
    def __init__(self, scheduler: Scheduler, host: HostTier | None) -> None:
        self._scheduler, self._host = scheduler, host
        self._by_name: dict[str, Loan] = {}

    def __len__(self) -> int:
        return len(self._by_name)

    def lend(self, reader: Connection, borrow: Borrow) -> None:
        """Hold as many of the first names as this worker has, and offer them."""
        if borrow.lease in self._by_name:
            return reader.send(encode(Revoked(borrow.lease)))
        scheduler, host = self._scheduler, self._host
        loan = self._by_name[borrow.lease] = Loan(reader, borrow.content, [], [], [], monotonic())
        for name in dict.fromkeys(split_names(borrow.names)):
            page = scheduler.pool.find(name)
            host_page = host.pool.find(name) if host and page is None else None
            if page is None and host_page is None and not (host and host.disk and name in host.disk):
                break
            loan.names.append(name)
            loan.pages.append(page)
            loan.host_pages.append(host_page)
        scheduler.pool.share(_present(loan.pages))
        if host:
            host.pool.share(_present(loan.host_pages))
        offer = Offer(borrow.lease, loan.content, len(loan.names) * scheduler.page_size)
        scheduler.after_steps(lambda: reader.send(encode(offer)))  # a page has its name before its bytes

    def find(self, span: Span) -> Loan | None:
        loan = self._by_name.get(span.lease)
        if loan and loan.content == span.content and 0 <= span.first <= len(loan.names) - span.pages:
            loan.read_at = monotonic()
            return loan
        return None

    def stage_stored(self, loan: Loan, span: Span, slot: "Slot", place: int) -> bool:
        """Copy the span's pages that are off the device to a slot, from `place` on. False if one is lost."""
        for at, number in enumerate(range(span.first, span.first + span.pages), place):
            if loan.pages[number] is not None:
                continue
            assert self._host
            if (host_page := loan.host_pages[number]) is not None:
                page = self._host.memory.page(host_page)
            else:
                page = slot.place(at).new_empty(slot.place(at).shape, device="cpu")
                if not (self._host.disk and self._host.disk.read(loan.names[number], page)):
                    return False
            slot.put(at, page)
        return True

    def take_back(self, reader: Connection, name: str) -> None:
        if (loan := self._by_name.get(name)) and loan.reader is reader:
            del self._by_name[name]
            self._scheduler.pool.release(_present(loan.pages))
            if self._host:
                self._host.pool.release(_present(loan.host_pages))

    def reader_left(self, reader: Connection) -> None:
        for name in list(self._by_name):
            self.take_back(reader, name)

    def expire(self, seconds: float) -> None:
        """Revoke the loans that nobody has read for this long."""
        before = monotonic() - seconds
        for name, loan in list(self._by_name.items()):
            if loan.read_at < before:
                self.take_back(loan.reader, name)
                loan.reader.send(encode(Revoked(name)))


def _present(pages: list[int | None]) -> list[int]:
    return [page for page in pages if page is not None]
