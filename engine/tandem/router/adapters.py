"""The names of adapters. A router learns them from workers, and tells them to each worker that is behind.

So a name lasts for as long as one router or worker does.
"""

import time
from collections.abc import Iterable

from tandem.protocol.adapters import Adapter, Named, newer
from tandem.router.freshness import SLOW_SECONDS
from tandem.router.link import Link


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

    async def tell(self, link: Link) -> None:
        """A worker that does not answer is told again when it is next connected."""
        if names := self._unknown_to(link):
            await link.call("adapters.name", {"names": names}, SLOW_SECONDS)

    def _unknown_to(self, link: Link) -> dict[str, Named]:
        return newer(self.names, link.status.adapters) if link.status and link.takes_adapters else {}
