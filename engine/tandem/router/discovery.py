"""Where the workers are: a fixed list, or the addresses behind a headless Service's name."""

import asyncio
import logging
import socket
from collections.abc import AsyncIterator

from tandem.router.link import Address

log = logging.getLogger("tandem.router")

POLL_SECONDS = 1.0


async def fixed(addresses: list[Address]) -> AsyncIterator[list[Address]]:
    yield addresses


async def from_dns(name: Address) -> AsyncIterator[list[Address]]:
    """Yield the name's addresses for ever. A lookup that fails yields nothing, so the last list holds."""
    failing = False
    while True:
        try:
            found = await asyncio.to_thread(socket.getaddrinfo, *name, type=socket.SOCK_STREAM)
        except OSError as error:
            if error.errno in (socket.EAI_NONAME, socket.EAI_NODATA):  # a Service with no pods has no record
                yield []
            elif not failing:
                log.warning("cannot look up %s: %s", name.host, error)
            failing = True
        else:
            failing = False
            # A dual-stack Service lists each pod twice.
            found = [entry for entry in found if entry[0] == socket.AF_INET] or found
            yield [Address(str(entry[4][0]), name.port) for entry in found]
        await asyncio.sleep(POLL_SECONDS)
