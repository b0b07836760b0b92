"""uvicorn, set up for streams: a response may write straight to its connection's transport.

Through ASGI, a token would cost a task switch and a pass through each layer of the application.
"""

import asyncio
import contextlib
import gc
import resource
import socket
import sys
from collections.abc import Coroutine
from typing import Any

import uvicorn
import uvloop
from starlette.types import ASGIApp, Scope
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

from tandem.config.errors import SetupError

BACKLOG = 4096
# Longer than proxies keep an idle connection, so that none sends a request on one that is closing.
KEEP_ALIVE_SECONDS = 620
# A client that takes no byte for this long, while some are waiting, is gone.
STALLED_SECONDS = 300
_TRANSPORT = "tandem.transport"


class _Connection(HttpToolsProtocol):
    def on_message_begin(self) -> None:
        super().on_message_begin()
        self.scope["state"][_TRANSPORT] = self.transport


def transport_of(scope: Scope) -> asyncio.Transport:
    return scope["state"][_TRANSPORT]


def listen(host: str, port: int) -> socket.socket:
    """`::` takes IPv4 too."""
    try:
        found = socket.getaddrinfo(host or "0.0.0.0", port, type=socket.SOCK_STREAM)
        family, *_, address = min(found, key=lambda entry: entry[0] != socket.AF_INET)
        both = family == socket.AF_INET6 and address[0] == "::"
        listener = socket.create_server(address, family=family, backlog=BACKLOG, dualstack_ipv6=both)
    except (OSError, ValueError) as error:
        raise SetupError(
            f"cannot listen on {host} port {port}: {error}; set another --host or --port"
        ) from None
    if hasattr(socket, "TCP_USER_TIMEOUT"):  # connections inherit it
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, STALLED_SECONDS * 1000)
    return listener


def serve(app: ASGIApp, listener: socket.socket, beside: Coroutine[Any, Any, None]) -> None:
    """Serve until a signal has come and the open requests have ended. `beside` runs all that time."""
    config = uvicorn.Config(
        app,
        http=_Connection,
        ws="none",
        lifespan="off",
        log_config=None,
        access_log=False,
        server_header=False,
        proxy_headers=False,  # /admin trusts the peer's address, which a header must not replace
        backlog=BACKLOG,
        timeout_keep_alive=KEEP_ALIVE_SECONDS,
    )

    async def run() -> None:
        async with asyncio.TaskGroup() as tasks:
            background = tasks.create_task(beside)
            await uvicorn.Server(config).serve([listener])
            background.cancel()

    with contextlib.suppress(ValueError, OSError):  # a stream is a socket, and the usual allowance is 1,024
        _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
        resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
    # A full collection of what the imports left would stop every stream for tens of milliseconds.
    gc.freeze()
    gc.set_threshold(50_000, 20, 100)
    sys.setswitchinterval(0.001)  # how long a thread that renders a template can hold up the loop
    uvloop.run(run())
