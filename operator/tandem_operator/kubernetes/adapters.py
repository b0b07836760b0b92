"""Keeps the adapters of a service's spec on its workers, which restart for none of it.

Names that came from the spec are marked, so an entry that is removed unloads nothing that `/admin` loaded.
Routers learn the names from the workers, and pass them on to those that start later.
"""

import asyncio
import time
from collections.abc import Mapping, Sequence
from typing import Any

from tandem.protocol.adapters import Adapter, Named, newer
from tandem.protocol.commands import call
from tandem.protocol.framing import FrameError
from tandem.protocol.messages import Reply
from tandem_operator.kubernetes.ranks import Rank

READ_SECONDS = 120.0


async def hold(wanted: Mapping[str, str], ranks: Sequence[Rank], key: str) -> str:
    """`wanted` has a path for each name. Returns what went wrong. One that is refused stops no other."""
    ranks = [rank for rank in ranks if rank.adapters is not None]
    known: dict[str, Named] = {}
    for rank in ranks:
        known |= newer(rank.adapters or {}, known)
    have = {name: one.adapter.path for name, one in known.items() if one.adapter and one.declared}

    async def tell(command: str, arguments: dict[str, Any]) -> list[Reply]:
        return await asyncio.gather(
            *(asyncio.to_thread(_call, rank, command, arguments, key) for rank in ranks)
        )

    async def change(name: str, path: str | None) -> str:
        adapter = None
        if path:
            replies = await tell("adapters.read", {"path": path})
            if error := max(reply.error for reply in replies):
                return error
            if len({reply.result["digest"] for reply in replies}) > 1:
                return f"the workers see different files in {path}"
            adapter = Adapter(replies[0].result["digest"], path)
        since = max(time.time_ns(), known[name].since + 1 if name in known else 0)
        replies = await tell("adapters.name", {"names": {name: Named(since, adapter, declared=True)}})
        return max(reply.error for reply in replies)

    troubles = []
    for name in {**have, **wanted} if ranks else ():
        if have.get(name) != wanted.get(name) and (cause := await change(name, wanted.get(name))):
            troubles.append(f"adapter {name}: {cause}")
    return "; ".join(troubles)[:1000]


def _call(rank: Rank, command: str, arguments: dict[str, Any], key: str) -> Reply:
    try:
        return call(rank.host, rank.port, command, arguments, READ_SECONDS, key)
    except (OSError, FrameError) as error:
        return Reply(0, error=str(error) or type(error).__name__)
