"""The one door to the routes: it names a request, checks its key, and reports how it ended."""

import random
import re
from time import monotonic
from typing import TYPE_CHECKING

from starlette.types import ASGIApp, Message, Receive, Scope, Send

from tandem.api.errors import ApiError
from tandem.api.guards import cors
from tandem.api.guards.access import OPEN_PATHS, Access
from tandem.api.guards.exchange import KEY, Exchange
from tandem.api.guards.request_log import RequestLog

if TYPE_CHECKING:
    from tandem.api.guards.tracing import Tracer

REQUEST_ID = re.compile(rb"[!-~]{1,128}")


class Gate:
    def __init__(self, app: ASGIApp, access: Access, log: RequestLog | None, tracer: "Tracer | None") -> None:
        self._app, self._access, self._log, self._tracer = app, access, log, tracer

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        path = scope["path"]
        if path in OPEN_PATHS:
            return await self._app(scope, receive, send)
        headers = dict(scope["headers"])
        request_id = headers.get(b"x-request-id", b"")
        if not REQUEST_ID.fullmatch(request_id):
            request_id = b"req-%024x" % random.getrandbits(96)
        exchange = scope.setdefault("state", {})[KEY] = Exchange(
            request_id.decode(), scope["method"], path, monotonic()
        )
        if self._tracer:
            exchange.traceparent, exchange.stays = headers.get(b"traceparent", b""), []

        for_page = cors.allows(path, headers)

        async def send_named(message: Message) -> None:
            if message["type"] == "http.response.start":
                exchange.status = message["status"]
                message["headers"] = [*message["headers"], (b"x-request-id", request_id)]
                if for_page:
                    message["headers"] += cors.ALLOWING
            await send(message)

        if for_page and (leave := cors.preflight(exchange.method, headers)):
            return await leave(scope, receive, send_named)

        try:
            peer = scope["client"][0] if scope.get("client") else None
            self._access.check(path, headers, peer)
            await self._app(scope, receive, send_named)
        except ApiError as error:
            exchange.error = error
            await error.response()(scope, receive, send_named)
        finally:
            if exchange.error:  # a stream that fails midway has sent 200
                exchange.status = exchange.error.status
            # Reads that succeed are polls, and would drown the rest.
            if exchange.method != "GET" or exchange.status != 200:
                if self._log:
                    self._log.add(exchange)
                if self._tracer:
                    self._tracer.add(exchange)

    def close(self) -> None:
        """Write out what is still waiting."""
        if self._log:
            self._log.close()
        if self._tracer:
            self._tracer.close()
