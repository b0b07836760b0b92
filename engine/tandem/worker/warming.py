"""Copies a peer's hottest prefixes into this worker's cache: for a new worker, or from one that drains."""

from collections.abc import Generator
from itertools import chain, islice
from time import monotonic
from typing import TYPE_CHECKING

from tandem.cache.names import split_names
from tandem.protocol.commands import NoArguments, call
from tandem.protocol.messages import Peer
from tandem.worker.command_runner import CommandError, Result, Steps, Wait, on_thread

if TYPE_CHECKING:
    from tandem.worker.loop import Loop

WARM_SECONDS = 5.0  # a draining peer waits for it
BATCH_PAGES = 64
MAX_NAMES = 1 << 14


def hottest(loop: "Loop", _: NoArguments) -> Result:
    pool = loop.scheduler.pool
    names = chain(pool.hottest(), loop.host.pool.hottest() if loop.host else ())
    unique = dict.fromkeys(islice(names, min(MAX_NAMES, pool.size)))
    return {"root": loop.scheduler.root, "names": b"".join(unique)}


def warm(loop: "Loop", peer: Peer) -> Steps:
    scheduler, pool = loop.scheduler, loop.scheduler.pool
    deadline = monotonic() + WARM_SECONDS
    try:
        reply = yield from on_thread(loop, lambda: call(peer.host, peer.port, "hottest", {}, WARM_SECONDS))
    except (OSError, ValueError, OverflowError) as error:
        raise CommandError(f"no answer from the peer: {error}") from None
    if reply.error or reply.result["root"] != scheduler.root:
        raise CommandError(reply.error or "the peer's pages are of another model")

    # Up to half of an empty cache. A full one gives up a quarter, since its own pages are of use too.
    limit = max(pool.free // 2, pool.available // 4)
    lacking = [name for name in split_names(reply.result["names"]) if not loop.has_page(name)][:limit]
    held: list[int] = []
    for first in range(0, len(lacking), BATCH_PAGES):
        names = lacking[first : first + BATCH_PAGES]
        if monotonic() > deadline or loop.paused or scheduler.starved or pool.available < 2 * len(names):
            break
        pages = pool.allocate(len(names))
        count = yield from _borrow(loop, peer, names, pages)
        pool.publish(pages[:count], names[:count])
        pool.release(pages[count:])
        held += pages[:count]
        if not count:
            break
    pool.release(held, 0)  # all at once, so that the hottest is evicted last
    tokens = len(held) * scheduler.page_size // scheduler.groups.total
    loop.restores.fetched_tokens += tokens
    return {"tokens": tokens}


def _borrow(loop: "Loop", peer: Peer, names: list[bytes], pages: list[int]) -> Generator[Wait, None, int]:
    arrived: list[int] = []
    loop.restores.borrow(peer, names, pages, arrived.append)
    yield lambda: bool(arrived)
    return arrived[0]
