"""The workers that a router knows. One that is no longer listed stays until its link closes.

Each data-parallel rank of a worker counts as a worker, and is listed for as long as the first rank names it.
They drain and die together, so once one of them does, none takes a request.
"""

import asyncio
from collections.abc import AsyncIterator, Coroutine
from dataclasses import dataclass, field
from itertools import chain
from typing import Any

import msgspec

from tandem.protocol.options import Abilities
from tandem.router.link import Address, Link, Owner


@dataclass(frozen=True, slots=True)
class Limits:
    """What every loaded worker can take, so that a stream can move to any of them."""

    max_model_len: int
    vocab_size: int
    abilities: Abilities = field(default_factory=Abilities)


class Fleet:
    def __init__(self, owner: Owner) -> None:
        self.links: dict[str, Link] = {}
        self.limits: Limits | None = None  # outlasts the workers that it came from
        self._owner = owner
        self._listed: list[Address] = []
        self._ranks: dict[Link, list[Address]] = {}  # by the first rank, while it is connected
        self._tasks: set[asyncio.Task[None]] = set()

    async def follow(self, listings: AsyncIterator[list[Address]]) -> None:
        async for self._listed in listings:
            self._relist()

    def note(self, link: Link) -> None:
        """Follow a link's new status, or its loss."""
        named = link.status.ranks if link.status and link.state != "dead" else []
        ranks = [link.address.beside(rank) for rank in named]
        if ranks != self._ranks.get(link, []):
            if link not in self._ranks:
                link.group = object()
            self._ranks[link] = ranks
            if not ranks:
                del self._ranks[link]
            self._relist()
        for first in self.links.values():
            others = [self.links[str(rank)] for rank in self._ranks.get(first, [])]
            first.was_ready |= all(rank.state == "ready" for rank in (first, *others))

    def _relist(self) -> None:
        addresses = dict.fromkeys(chain(self._listed, *self._ranks.values()))
        for link in self.links.values():
            link.listed = link.address in addresses
        for address in addresses:
            if str(address) not in self.links:
                link = self.links[str(address)] = Link(address, self._owner)
                self.spawn(self._keep(link))
        for first, ranks in self._ranks.items():
            for rank in ranks:
                self.links[str(rank)].group = first.group

    def spawn(self, work: Coroutine[Any, Any, None]) -> None:
        task = asyncio.create_task(work)
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)

    async def _keep(self, link: Link) -> None:
        await link.run()
        del self.links[link.name]

    def workers(self) -> list[Link]:
        return [link for link in self.links.values() if not (link.status and link.status.state == "follower")]

    def ready(self) -> list[Link]:
        links = self.links.values()
        ready = [link for link in links if link.state == "ready" and not (link.silent or link.outdated)]
        if failing := {link.group for link in links if link.group and _fails(link)}:
            return [link for link in ready if link.group not in failing]
        return ready

    def outdated(self) -> list[Link]:
        return [link for link in self.links.values() if link.state == "ready" and link.outdated]

    def draining(self) -> list[Link]:
        return [link for link in self.links.values() if link.state == "draining" and not link.silent]

    def watch_caches(self) -> None:
        """Reports of cache contents cost both sides time, so they begin only when there is a choice."""
        loaded = [link for link in self.links.values() if link.state in ("ready", "draining")]
        if len(loaded) > 1:
            for link in loaded:
                link.watch()

    def all_were_ready(self) -> bool:
        return all(link.was_ready for link in self.workers() if link.address in self._listed)

    def update_limits(self) -> None:
        if known := [link.status.capacity for link in self.ready() if link.status and link.status.capacity]:
            self.limits = Limits(
                min(c.max_model_len for c in known), min(c.vocab_size for c in known), known[0].abilities
            )

    def describe(self) -> list[dict[str, Any]]:
        """The answer of /admin/workers."""
        return [_describe(link) for link in self.workers()]


def _fails(link: Link) -> bool:
    """One that has never answered may just be out of this router's reach."""
    return link.silent or (link.status is not None and link.state in ("draining", "dead"))


def _describe(link: Link) -> dict[str, Any]:
    live = link.status if link.state != "dead" else None
    state = "outdated" if link.state == "ready" and link.outdated else link.state
    return {
        "id": link.id,
        "address": link.name,
        "role": link.role,
        "state": "silent" if link.silent else state,
        "progress": live.progress if live else "",
        "pid": live.pid if live else 0,
        "pages": live.capacity.pages if live and live.capacity else 0,
        "indexed_pages": len(link.index),
        **msgspec.structs.asdict(link.load),
    }
