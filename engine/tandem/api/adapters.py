"""The routes under /admin that load and unload adapters. The caller guards them.

Every worker checks an adapter before it gets its name. A stream keeps the adapter that it began with.
"""

import asyncio
from typing import Any

from fastapi import APIRouter, Request

from tandem.api.admin import command, read_arguments
from tandem.api.errors import ApiError
from tandem.config.adapters import check_adapter_name
from tandem.config.errors import SetupError
from tandem.protocol.adapters import Adapter
from tandem.router.dispatcher import Dispatcher
from tandem.router.freshness import SLOW_SECONDS


def adapter_routes(dispatcher: Dispatcher, model: str) -> APIRouter:
    routes, fleet, catalogue = APIRouter(), dispatcher.fleet, dispatcher.adapters

    def describe(name: str, adapter: Adapter) -> dict[str, Any]:
        holders = [link.id for link in fleet.workers() if adapter.digest in link.adapters_on_device]
        return {"name": name, "path": adapter.path, "digest": adapter.digest, "on_device": holders}

    async def publish(name: str, adapter: Adapter | None) -> None:
        catalogue.set(name, adapter)
        await asyncio.gather(*map(catalogue.tell, fleet.workers()))

    @routes.get("/adapters")
    async def adapters() -> list[dict[str, Any]]:
        return [describe(name, one.adapter) for name, one in catalogue.loaded().items() if one.adapter]

    @routes.post("/adapters")
    async def load(http: Request) -> dict[str, Any]:
        arguments = await read_arguments(http)
        if arguments.keys() != {"name", "path"} or not isinstance(path := arguments["path"], str):
            raise ApiError('send {"name": NAME, "path": FOLDER}')
        try:
            name = check_adapter_name(arguments["name"])
        except SetupError as error:
            raise ApiError(str(error), "name") from None
        if name == model:
            raise ApiError(f"`{name}` is the name of the base model", "name")
        read = await command(fleet, "adapters.read", {"path": path}, seconds=SLOW_SECONDS)
        if len({worker["digest"] for worker in read}) > 1:
            raise ApiError(f"the workers see different files in {path}", "path", 409, "command_failed")
        await publish(name, adapter := Adapter(read[0]["digest"], path))
        return describe(name, adapter)

    @routes.delete("/adapters/{name:path}")
    async def unload(name: str) -> dict[str, Any]:
        if not (adapter := catalogue.find(name)):
            message = f"there is no adapter `{name:.200}`: /admin/adapters lists them"
            raise ApiError(message, "name", 404, "model_not_found")
        await publish(name, None)
        return describe(name, adapter)

    return routes
