"""The metrics of everything that moves pages. They are read from a scrape's thread."""

from collections.abc import Iterator
from typing import TYPE_CHECKING

from prometheus_client.core import Metric

from tandem.worker.metrics import counter, gauge

if TYPE_CHECKING:
    from tandem.worker.loop import Loop


def tier_metrics(loop: "Loop") -> Iterator[Metric]:
    restores, host, disk = loop.restores, loop.host, loop.disk
    failures = loop.fetches.failures + restores.failures
    yield counter("fetched_tokens", "Tokens whose pages came from peers.", loop.load().fetched_tokens)
    yield counter("transfer_received_bytes", "Bytes of pages read from peers.", loop.peers.received_bytes)
    yield counter("transfer_sent_bytes", "Bytes of pages that peers read.", loop.source.sent_bytes)
    yield counter("failed_transfers", "Fetches that were given up, and computed.", failures)
    yield counter("host_hit_tokens", "Tokens whose pages came from the host tier.", restores.host_tokens)
    yield counter("disk_hit_tokens", "Tokens whose pages came from the disk tier.", restores.disk_tokens)
    yield counter("skipped_loads", "Loads that would have been slower than computing.", restores.skipped)
    yield gauge("host_pages", "Most pages that the host tier holds.", host.pool.size if host else 0)
    yield counter("host_stored_pages", "Pages copied to the host tier.", host.stored_pages if host else 0)
    yield gauge("disk_bytes", "Size of the disk tier's files.", disk.used_bytes if disk else 0)
    yield counter(
        "disk_errors", "Pages that were damaged or could not be written.", disk.errors if disk else 0
    )
