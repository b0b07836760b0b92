"""The router's routes. Every failure, a wrong path included, is answered in OpenAI's error shape."""

import ipaddress
import time
from typing import Any

from fastapi import APIRouter, Depends, FastAPI, Request, Response
from prometheus_client import CONTENT_TYPE_LATEST
from starlette.exceptions import HTTPException

from tandem.api.admin import admin_routes
from tandem.api.errors import ApiError, unavailable
from tandem.api.generate import Generator
from tandem.api.tokenizer import Tokenizer
from tandem.router.dispatcher import Dispatcher


def build_app(model: str, tokenizer: Tokenizer, dispatcher: Dispatcher, wait_for_all: bool) -> FastAPI:
    app = FastAPI(openapi_url=None)
    fleet = dispatcher.fleet
    generator = Generator(model, tokenizer, dispatcher)
    card = {"id": model, "object": "model", "created": int(time.time()), "owned_by": "tandem"}

    # Plain routes, matched first: they read their own bodies, and need nothing injected.
    app.add_route("/v1/completions", generator.completion, ["POST"])
    app.add_route("/v1/chat/completions", generator.chat, ["POST"])

    def model_card() -> dict[str, Any]:
        return card | {"max_model_len": fleet.limits.max_model_len if fleet.limits else None}

    @app.get("/v1/models")
    async def models() -> dict[str, Any]:
        return {"object": "list", "data": [model_card()]}

    @app.get("/v1/models/{name:path}")
    async def one_model(name: str) -> dict[str, Any]:
        generator.check_model(name)
        return model_card()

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

    admin = APIRouter(prefix="/admin", dependencies=[Depends(_loopback_only)])
    admin.include_router(admin_routes(dispatcher))
    app.include_router(admin)

    @app.exception_handler(ApiError)
    async def api_error(_: Request, error: ApiError) -> Response:
        return error.response()

    @app.exception_handler(HTTPException)
    async def no_route(request: Request, error: HTTPException) -> Response:
        message = f"{error.detail}: {request.method} {request.scope['path']:.200}"
        response = ApiError(message, status=error.status_code).response()
        response.headers.update(error.headers or {})
        return response

    return app


async def _loopback_only(request: Request) -> None:
    # A dual-stack socket shows an IPv4 peer as ::ffff:a.b.c.d.
    if not (request.client and ipaddress.ip_address(request.client.host.removeprefix("::ffff:")).is_loopback):
        raise ApiError("/admin answers on loopback only", status=403)
