"""The names of adapters. A router learns them from workers, and tells them to each worker that is behind.

So a name lasts for as long as one router or worker does.
"""

import asyncio
import time
from collections.abc import Callable, Iterable

from tandem.protocol.adapters import Adapter, Named, newer
from tandem.router.freshness import SLOW_SECONDS
from tandem.router.link import Link

NAMING_SECONDS = 12.0  # the operator names a new worker's adapters within two of its rounds
POLL_SECONDS = 0.1


class Catalogue:
    def __init__(self) -> None:
        self.names: dict[str, Named] = {}

    def find(self, name: str) -> Adapter | None:
        named = self.names.get(name)
        return named.adapter if named else None

    def loaded(self) -> dict[str, Named]:
        return {name: named for name, named in sorted(self.names.items()) if named.adapter}

    def set(self, name: str, adapter: Adapter | None) -> None:
        before = self.names.get(name)
        self.names[name] = Named(max(time.time_ns(), before.since + 1 if before else 0), adapter)

    def learn(self, link: Link, links: Iterable[Link]) -> list[Link]:
        """From a new status. Returns the workers to `tell`."""
        news = newer(link.status.adapters, self.names) if link.status else {}
        self.names |= news
        return [one for one in (links if news else [link]) if self._unknown_to(one)]

    async def wait_for(self, name: str, ready: Callable[[], list[Link]]) -> None:
        """Until the name is known, or workers are ready and it can no longer be expected."""
        while name not in self.names and not ready():
            await asyncio.sleep(POLL_SECONDS)
        until = time.monotonic() + NAMING_SECONDS * any(link.takes_adapters for link in ready())
        while name not in self.names and time.monotonic() < until:
            await asyncio.sleep(POLL_SECONDS)

    async def tell(self, link: Link) -> None:
        """A worker that does not answer is told again when it is next connected."""
        if names := self._unknown_to(link):
            await link.call("adapters.name", {"names": names}, SLOW_SECONDS)

    def _unknown_to(self, link: Link) -> dict[str, Named]:
        return newer(self.names, link.status.adapters) if link.status and link.takes_adapters else {}
