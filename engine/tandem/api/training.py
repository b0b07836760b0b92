"""The routes under /admin for training loops. The caller guards them.

New weights are checked by every worker before any worker takes them.
"""

import asyncio
import secrets
import time
from typing import Any

from fastapi import APIRouter, Request
from starlette.requests import ClientDisconnect

from tandem.api.admin import command, read_arguments, relay
from tandem.api.errors import CLIENT_LEFT, ApiError, unavailable
from tandem.router.fleet import Fleet
from tandem.router.freshness import SLOW_SECONDS

PIECE_BYTES = 8 << 20
TENSORS = "application/octet-stream"

Results = list[dict[str, Any]]


def training_routes(fleet: Fleet) -> APIRouter:
    routes = APIRouter()

    @routes.post("/pause")
    async def pause(http: Request) -> Results:
        return await relay(fleet, "pause", http, SLOW_SECONDS)

    @routes.post("/resume")
    async def resume(http: Request) -> Results:
        return await relay(fleet, "resume", http, SLOW_SECONDS)

    @routes.post("/memory/release")
    async def release(http: Request) -> Results:
        return await relay(fleet, "release", http, SLOW_SECONDS, stalls=True)

    @routes.post("/memory/retake")
    async def retake(http: Request) -> Results:
        return await relay(fleet, "retake", http, SLOW_SECONDS, stalls=True)

    @routes.get("/weights")
    async def weights() -> Results:
        return await command(fleet, "weights", {})

    @routes.post("/weights")
    async def update(http: Request) -> Results:
        return await _update(fleet, http)

    @routes.post("/weights/save")
    async def save(http: Request) -> dict[str, Any]:
        arguments = await read_arguments(http)
        worker = arguments.pop("worker", None) or next((link.id for link in fleet.ready()), None)
        if worker is None:
            raise unavailable("no worker is ready")
        [result] = await command(fleet, "save", arguments, str(worker), SLOW_SECONDS, stalls=True)
        return result

    return routes


async def _update(fleet: Fleet, http: Request) -> Results:
    named = {"update": secrets.token_hex(16)}
    try:
        workers = _all_loaded(fleet)
        if http.headers.get("content-type", "").partition(";")[0].strip().lower() == TENSORS:
            await _send_tensors(fleet, named, http)
            staging = named
        else:
            arguments = await read_arguments(http)
            if arguments.keys() != {"path"} or not isinstance(arguments["path"], str):
                raise ApiError(f'send {{"path": FOLDER}}, or a safetensors file as {TENSORS}', "path")
            staging = named | arguments
        staged = await command(fleet, "weights.stage", staging, seconds=SLOW_SECONDS)
        if len({worker["staged"] for worker in staged}) > 1:
            message = "the workers would end up with different weights: send a whole checkpoint"
            raise ApiError(message, status=409, code="command_failed")
        if _all_loaded(fleet) != workers:
            raise ApiError("a worker started or stopped meanwhile", status=409, code="command_failed")
    except ApiError as error:
        links = [link for link in fleet.links.values() if link.state in ("ready", "draining")]
        await asyncio.gather(*(link.call("weights.discard", named, SLOW_SECONDS) for link in links))
        raise ApiError(f"no weights were changed: {error}", error.param, error.status, error.code) from None
    commit = {**staging, "updated_at": _after_every_update(fleet)}
    return await command(fleet, "weights.commit", commit, seconds=SLOW_SECONDS, stalls=True)


def _after_every_update(fleet: Fleet) -> int:
    """From the clock, since another router may remember an update that no worker has any more."""
    known = [link.status.capacity for link in fleet.links.values() if link.status]
    return max([time.time_ns(), *(capacity.updated_at + 1 for capacity in known if capacity)])


async def _send_tensors(fleet: Fleet, named: dict[str, str], http: Request) -> None:
    """Piece by piece, so that the router never holds the file."""
    piece = bytearray()
    try:
        async for part in http.stream():  # the last one is empty
            piece += part
            if len(piece) >= PIECE_BYTES or (piece and not part):
                await command(fleet, "weights.append", named | {"data": bytes(piece)}, seconds=SLOW_SECONDS)
                piece.clear()
    except ClientDisconnect:
        raise ApiError("the client went away", status=CLIENT_LEFT) from None


def _all_loaded(fleet: Fleet) -> set[tuple[str, int]]:
    """One that is still to start would be left with the old weights."""
    links = fleet.workers()
    if absent := [link.id for link in links if link.state not in ("ready", "draining")]:
        raise ApiError(
            f"not every worker is loaded: wait for {', '.join(absent)}", status=409, code="command_failed"
        )
    return {(link.name, link.status.pid) for link in links if link.status}
