"""The workers that a router knows. One that is no longer listed stays until its link closes."""

import asyncio
from collections.abc import AsyncIterator
from dataclasses import dataclass, field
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
        self._tasks: set[asyncio.Task[None]] = set()

    async def follow(self, listings: AsyncIterator[list[Address]]) -> None:
        async for addresses in listings:
            for link in self.links.values():
                link.listed = link.address in addresses
            for address in addresses:
                if str(address) not in self.links:
                    link = self.links[str(address)] = Link(address, self._owner)
                    task = asyncio.create_task(self._keep(link))
                    self._tasks.add(task)
                    task.add_done_callback(self._tasks.discard)

    async def _keep(self, link: Link) -> None:
        await link.run()
        del self.links[link.name]

    def ready(self) -> list[Link]:
        return [link for link in self.links.values() if link.state == "ready"]

    def all_were_ready(self) -> bool:
        return all(link.was_ready for link in self.links.values())

    def update_limits(self) -> None:
        if known := [link.status.capacity for link in self.ready() if link.status and link.status.capacity]:
            self.limits = Limits(
                min(c.max_model_len for c in known), min(c.vocab_size for c in known), known[0].abilities
            )

    def describe(self) -> list[dict[str, Any]]:
        """The answer of /admin/workers."""
        return [_describe(link) for link in self.links.values()]


def _describe(link: Link) -> dict[str, Any]:
    live = link.status if link.state != "dead" else None
    return {
        "id": link.status.id if link.status else link.name,
        "address": link.name,
        "role": link.status.role if link.status else "mixed",
        "state": link.state,
        "progress": live.progress if live else "",
        "pid": live.pid if live else 0,
        "pages": live.capacity.pages if live and live.capacity else 0,
        **msgspec.structs.asdict(link.load),
    }
