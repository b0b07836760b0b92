"""Moves hot prefixes to a worker that arrives, and off one that leaves.

Nothing depends on it: what does not move is computed when it is next asked for.
"""

import asyncio
import logging
from collections.abc import Callable

from tandem.protocol.messages import Dismiss
from tandem.router.link import Link

log = logging.getLogger("tandem.router")

WARMING_PEERS = 2
WARM_SECONDS = 10.0  # a worker gives up by itself sooner
POLL_SECONDS = 0.05


async def welcome(newcomer: Link, ready: list[Link]) -> None:
    """Fill an empty worker from the fullest of its peers, those of its own role first."""
    peers = [link for link in _alike(newcomer, ready) if len(link.index)]
    peers.sort(key=lambda link: (link.role != newcomer.role, -len(link.index)))
    for peer in peers[:WARMING_PEERS]:
        await _warm(newcomer, peer)


async def see_off(leaver: Link, ready: list[Link], still_read: Callable[[], bool]) -> None:
    """Have one peer take a draining worker's prefixes, and let it go once nobody needs its pages."""
    if heirs := _alike(leaver, ready):
        await _warm(min(heirs, key=lambda link: (link.role != leaver.role, len(link.index))), leaver)
    while leaver.state == "draining":
        if not still_read():
            return leaver.send(Dismiss())
        await asyncio.sleep(POLL_SECONDS)


def _alike(worker: Link, ready: list[Link]) -> list[Link]:
    return [link for link in ready if link is not worker and link.revision == worker.revision]


async def _warm(reader: Link, source: Link) -> None:
    reply = await reader.call("warm", source.address._asdict(), WARM_SECONDS)
    if reply.error:
        log.info("%s took no prefixes from %s: %s", reader.name, source.name, reply.error)
