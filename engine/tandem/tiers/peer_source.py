"""Answers a reader's batches, on the thread of its link.

A slot belongs to one batch from `Staged` until `Confirm`. If the reader takes too long its link is closed
before the slot is reused, so it can never confirm bytes that were overwritten.
"""

import threading
from collections.abc import Iterator
from queue import Empty
from typing import TYPE_CHECKING

from tandem.config.errors import SetupError
from tandem.protocol.connection import Connection
from tandem.protocol.framing import FrameError, encode
from tandem.tiers.leases import Lease, Leases
from tandem.tiers.loans import Loan, Loans
from tandem.tiers.peer_messages import PEER_SECONDS, Confirm, Confirmed, Span, Stage, Staged

if TYPE_CHECKING:
    from tandem.tiers.mooncake import Mooncake


class PeerSource:
    def __init__(self, mooncake: "Mooncake", leases: Leases, loans: Loans) -> None:
        self._mooncake = mooncake
        self._leases, self._loans = leases, loans
        self._lock = threading.Lock()
        self.sent_bytes = 0

    @property
    def idle(self) -> bool:
        """No batch has a slot, so none reads the device's pages."""
        return not self._mooncake.segment or self._mooncake.outgoing.qsize() == self._mooncake.lanes

    def serve(self, link: Connection) -> None:
        messages = link.messages(Stage | Confirm)
        for stage in messages:
            if not isinstance(stage, Stage):
                raise FrameError("a Confirm came with nothing staged")
            if error := self._objection(stage):
                link.send(encode(Staged(error=error)))
            else:
                self._serve_batch(link, stage, messages)

    def _find(self, span: Span) -> Lease | Loan | None:
        return self._leases.find(span) or self._loans.find(span)

    def _objection(self, stage: Stage) -> str:
        mooncake = self._mooncake
        if stage.transport != mooncake.transport:
            return f"the source's transport is {mooncake.transport}, and the reader's is {stage.transport}"
        counts = [span.pages for span in stage.spans]
        fits = min(counts, default=0) > 0 and sum(counts) <= mooncake.slot_pages
        if not fits or stage.page_bytes != mooncake.page_bytes:
            return f"a batch must be 1 to {mooncake.slot_pages} pages of {mooncake.page_bytes} bytes"
        try:
            mooncake.start()
        except SetupError as error:
            return str(error)
        return ""

    def _serve_batch(self, link: Connection, stage: Stage, messages: Iterator[Stage | Confirm]) -> None:
        mooncake = self._mooncake
        try:
            slot = mooncake.outgoing.get(timeout=PEER_SECONDS)
        except Empty:
            return link.send(encode(Staged(error="the source has no free slot")))
        deadline = threading.Timer(2 * PEER_SECONDS, link.close)
        deadline.daemon = True
        try:
            leases = [self._find(span) for span in stage.spans]
            pages: list[int | None] = []
            for at, (span, lease) in enumerate(zip(stage.spans, leases, strict=True)):
                if isinstance(lease, Loan) and not self._loans.stage_stored(lease, span, slot, len(pages)):
                    leases[at] = None
                pages += lease.pages[span.first : span.first + span.pages] if lease else [None] * span.pages
            slot.gather(pages)
            link.send(encode(Staged(mooncake.segment, slot.address)))
            deadline.start()
            if not isinstance(next(messages, None), Confirm):
                return link.close()
        finally:
            deadline.cancel()
            mooncake.outgoing.put(slot)
        with self._lock:
            self.sent_bytes += len(pages) * mooncake.page_bytes
        held = [
            lease is not None and self._find(span) is lease
            for span, lease in zip(stage.spans, leases, strict=True)
        ]
        link.send(encode(Confirmed(held)))
