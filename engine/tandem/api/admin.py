"""The routes under /admin: look at the workers, and give them commands. The caller guards them.

A command goes to the worker that the path names, or to all. The worker checks its arguments.
"""

import asyncio
from typing import Any

import msgspec
from fastapi import APIRouter, Request

from tandem.api.errors import ApiError, unavailable
from tandem.api.guards.body import decode, read_body
from tandem.router.dispatcher import Dispatcher
from tandem.router.fleet import Fleet
from tandem.router.link import Link

COMMAND_SECONDS = 60.0
PROFILE_SECONDS = 720.0  # the longest profile, and time to write it


def admin_routes(dispatcher: Dispatcher) -> APIRouter:
    routes, fleet = APIRouter(), dispatcher.fleet

    @routes.get("/workers")
    async def workers() -> list[dict[str, Any]]:
        return fleet.describe()

    @routes.post("/cache/flush")
    async def flush(http: Request) -> list[dict[str, Any]]:
        return await relay(fleet, "flush", http)

    @routes.post("/workers/{worker:path}/role")
    async def role(worker: str, http: Request) -> dict[str, Any]:
        [result] = await command(fleet, "role", await read_arguments(http), worker)
        return result

    @routes.post("/profile")
    async def profile(http: Request) -> list[dict[str, Any]]:
        return await relay(fleet, "profile", http, PROFILE_SECONDS, stalls=True)

    return routes


async def relay(
    fleet: Fleet, name: str, http: Request, seconds: float = COMMAND_SECONDS, stalls: bool = False
) -> list[dict[str, Any]]:
    """A request's body as a command, for the worker that its `worker` field names, or else for all."""
    arguments = await read_arguments(http)
    worker = arguments.pop("worker", None)
    if not isinstance(worker, str | None):
        raise ApiError("`worker` must be the id of a worker", "worker")
    return await command(fleet, name, arguments, worker, seconds, stalls)


async def command(
    fleet: Fleet,
    name: str,
    arguments: dict[str, Any],
    worker: str | None = None,
    seconds: float = COMMAND_SECONDS,
    stalls: bool = False,
) -> list[dict[str, Any]]:
    """Each worker's result, with its `id`. If any fails, an `ApiError` says which did and which did not.

    `stalls` is for a command that may keep a worker from sending heartbeats.
    """
    links = _chosen(fleet, worker)
    replies = await asyncio.gather(*(link.call(name, arguments, seconds, stalls) for link in links))
    answers = [(link.id, reply) for link, reply in zip(links, replies, strict=True)]
    if invalid := next((reply for reply in replies if reply.invalid), None):
        raise ApiError(invalid.error)
    if failures := [f"{worker_id}: {reply.error}" for worker_id, reply in answers if reply.error]:
        done = ", ".join(worker_id for worker_id, reply in answers if not reply.error)
        message = f"`{name}` failed on {'; '.join(failures)}" + (f". It worked on {done}" if done else "")
        raise ApiError(message, status=409, code="command_failed")
    return [{"id": worker_id} | reply.result for worker_id, reply in answers]


async def read_arguments(http: Request) -> dict[str, Any]:
    arguments = decode((await read_body(http)).strip() or b"{}")
    try:
        msgspec.msgpack.encode(arguments)
    except OverflowError:  # JSON has integers that a link cannot carry
        raise ApiError("an integer in the body is out of range") from None
    return arguments


def _chosen(fleet: Fleet, worker: str | None) -> list[Link]:
    if worker is None:
        if loaded := [link for link in fleet.links.values() if link.state in ("ready", "draining")]:
            return loaded
        raise unavailable("no worker is ready")
    # A pod that came back at another address is listed twice for a moment.
    if named := [link for link in fleet.workers() if link.id == worker]:
        return [min(named, key=lambda link: link.state == "dead")]
    message = f"there is no worker `{worker:.200}`: /admin/workers lists their ids"
    raise ApiError(message, "worker", 404, "worker_not_found")
