"""The router's routes. Every failure, a wrong path included, is answered in OpenAI's error shape."""

import time
from pathlib import Path
from typing import Any

from fastapi import FastAPI, Request, Response
from prometheus_client import CONTENT_TYPE_LATEST
from starlette.exceptions import HTTPException
from starlette.types import ASGIApp, Receive, Scope, Send

from tandem.api.adapters import adapter_routes
from tandem.api.admin import admin_routes
from tandem.api.errors import ApiError, unavailable
from tandem.api.guards.access import Access
from tandem.api.guards.gate import Gate
from tandem.api.guards.request_log import RequestLog
from tandem.api.guards.successor import Successor
from tandem.api.routes.call import Served
from tandem.api.routes.table import OTHER_PATHS, ROUTES, openapi
from tandem.api.training import training_routes
from tandem.config.keys import Keys
from tandem.config.router import RouterSettings
from tandem.router.dispatcher import Dispatcher


def build_app(
    model: str,
    folder: Path,
    settings: RouterSettings,
    keys: Keys,
    dispatcher: Dispatcher,
    wait_for_all: bool,
    successor: Successor | None = None,
) -> Gate:
    served = Served(settings.served_model_name or model, folder, settings, dispatcher)
    log = None if settings.request_log == "off" else RequestLog(with_bodies=settings.request_log == "prompts")
    tracer = None
    if settings.otlp_endpoint:
        from tandem.api.guards.tracing import Tracer

        tracer = Tracer(settings.otlp_endpoint, served.name)
    routes = _routes(served, wait_for_all)
    return Gate(successor.around(routes) if successor else routes, Access(keys), log, tracer)


def _routes(served: Served, wait_for_all: bool) -> ASGIApp:
    app = FastAPI(openapi_url=None)
    dispatcher, fleet = served.dispatcher, served.dispatcher.fleet
    card = {"id": served.name, "object": "model", "created": int(time.time()), "owned_by": "tandem"}

    # These read their own bodies, and need nothing injected.
    posts = {path: served.endpoint(route) for path, (route, _) in ROUTES.items()}
    posts |= {path: posts[same] for path, same in OTHER_PATHS.items()}
    for path, endpoint in posts.items():
        app.add_route(path, endpoint, ["POST"])
    app.get("/openapi.json")(openapi)

    def model_card(name: str) -> dict[str, Any]:
        own = {} if name == served.name else {"id": name, "parent": served.name}
        return card | own | {"max_model_len": fleet.limits.max_model_len if fleet.limits else None}

    @app.get("/v1/models")
    async def models() -> dict[str, Any]:
        names = dict.fromkeys([served.name, *dispatcher.adapters.loaded()])
        return {"object": "list", "data": [model_card(name) for name in names]}

    @app.get("/v1/models/{name:path}")
    async def one_model(name: str) -> dict[str, Any]:
        served.check_name(name)
        return model_card(name)

    @app.get("/health")
    async def health() -> dict[str, str]:
        if not fleet.ready():
            raise unavailable("no worker is ready")
        if wait_for_all and not fleet.all_were_ready():
            raise unavailable("some workers are still starting")
        return {"status": "ok"}

    @app.get("/live")
    @app.get("/ready")
    async def probe() -> dict[str, str]:
        return {"status": "ok"}

    @app.get("/metrics")
    async def metrics() -> Response:
        return Response(dispatcher.metrics.render(), media_type=CONTENT_TYPE_LATEST)

    app.include_router(admin_routes(dispatcher), prefix="/admin")  # which the gate guards
    app.include_router(training_routes(fleet), prefix="/admin")
    app.include_router(adapter_routes(dispatcher, served.name), prefix="/admin")

    @app.exception_handler(ApiError)
    async def api_error(_: Request, error: ApiError) -> Response:
        return error.response()

    @app.exception_handler(HTTPException)
    async def no_route(request: Request, error: HTTPException) -> Response:
        message = f"{error.detail}: {request.method} {request.scope['path']:.200}"
        return ApiError(message, status=error.status_code, headers=error.headers).response()

    async def route(scope: Scope, receive: Receive, send: Send) -> None:
        """Passing FastAPI's layers, in and out, would be a good part of a short request's time."""
        if scope["method"] == "POST" and (endpoint := posts.get(scope["path"])):
            response = await endpoint(Request(scope, receive))
            await response(scope, receive, send)
        else:
            await app(scope, receive, send)

    return route
