"""Talks to a worker. One with data parallelism has a port for each rank, with a role and metrics of its own.

Invariant: only the addresses of the worker's own pods are called, whatever it lists.
"""

import asyncio
from dataclasses import dataclass

import aiohttp
import msgspec

from tandem.protocol.adapters import Named
from tandem.protocol.commands import call
from tandem.protocol.framing import FrameError, authorization
from tandem_operator.autoscaler import Sample
from tandem_operator.kubernetes import samples
from tandem_operator.kubernetes.groups import pods_of
from tandem_operator.kubernetes.objects import Object
from tandem_operator.kubernetes.pods import PORT


class _Capacity(msgspec.Struct):
    updated_at: int = 0
    adapter_slots: int = 0


class _Status(msgspec.Struct):
    """The part that we read, so that workers of other releases are understood too."""

    role: str
    capacity: _Capacity | None = None
    ranks: list[str] = []
    adapters: dict[str, Named] = {}


@dataclass(frozen=True)
class Rank:
    host: str
    port: int
    url: str
    role: str
    updated: bool  # its weights are not those that it started with
    adapters: dict[str, Named] | None = None  # None if it takes none


def address_of(pod: Object) -> str:
    return pod.get("status", {}).get("podIP", "")


def url_of(pod: Object) -> str:
    return f"http://{address_of(pod)}:{PORT}"


async def find(session: aiohttp.ClientSession, worker: Object, key: str) -> list[Rank]:
    """Raises `Unreadable`, unless every rank answers."""

    async def ask(host: str, port: int, url: str) -> tuple[Rank, list[str]]:
        body = await samples.fetch(session, f"{url}/status", authorization=authorization(key))
        try:
            status = msgspec.json.decode(body, type=_Status)
        except msgspec.DecodeError as error:
            raise samples.Unreadable(str(error)) from None
        updated = bool(status.capacity and status.capacity.updated_at)
        adapters = status.adapters if status.capacity and status.capacity.adapter_slots else None
        return Rank(host, port, url, status.role, updated, adapters), status.ranks

    first, listed = await ask(address_of(worker), PORT, url_of(worker))
    own, others = set(map(address_of, pods_of(worker))), []
    for address in listed:
        host, _, port = address.rpartition(":")
        if host not in own or not (port.isdecimal() and len(port) < 6):
            raise samples.Unreadable(f"it lists a rank at {address!r:.80}, which is none of its pods")
        others.append((host, int(port), f"http://{address}"))
    return [first, *(rank for rank, _ in await asyncio.gather(*(ask(*each) for each in others)))]


async def measure(session: aiohttp.ClientSession, urls: list[str]) -> Sample | None:
    """The mean of the ranks. It is to one rank's capacity what the worker's load is to the worker's."""
    read = [each for each in await asyncio.gather(*(samples.from_pod(session, url) for url in urls)) if each]
    if not read or len(read) < len(urls):
        return None
    names = set(read[0].values).intersection(*(each.values for each in read))
    return Sample(read[0].at, {name: sum(each.values[name] for each in read) / len(read) for name in names})


async def give_role(ranks: list[Rank], role: str, key: str) -> str:
    """Returns what went wrong, if anything."""

    async def tell(rank: Rank) -> str:
        command = rank.host, rank.port, "role", {"role": role}, samples.TIMEOUT_S, key
        try:
            return (await asyncio.to_thread(call, *command)).error
        except (OSError, FrameError) as error:
            return str(error) or type(error).__name__

    return max(await asyncio.gather(*map(tell, ranks)), default="it did not answer")
