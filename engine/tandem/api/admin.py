"""The routes under /admin: look at the workers, and give them commands. The caller guards them."""

from typing import Any

from fastapi import APIRouter

from tandem.router.dispatcher import Dispatcher


def admin_routes(dispatcher: Dispatcher) -> APIRouter:
    routes, fleet = APIRouter(), dispatcher.fleet

    @routes.get("/workers")
    async def workers() -> list[dict[str, Any]]:
        return fleet.describe()

    return routes
