"""A worker's one port: probes, status and metrics over HTTP, and links that start as HTTP upgrades.

It needs only the standard library, so it answers while torch is still being imported.
"""

import hmac
import logging
import socket
import socketserver
import sys
import threading
from collections.abc import Callable, Mapping
from http.server import BaseHTTPRequestHandler
from typing import Any, cast

from tandem.config.errors import SetupError
from tandem.protocol.connection import Connection
from tandem.protocol.framing import UPGRADE, FrameError, authorization

log = logging.getLogger(__name__)

OPEN_PATHS = ("/live", "/ready", "/metrics")  # for the kubelet and Prometheus, which have no key

Page = Callable[[], tuple[int, str, bytes]]  # status, content type, body
LinkHandler = Callable[[Connection], None]  # runs on the link's own thread until the link ends


class Server(socketserver.ThreadingTCPServer):
    allow_reuse_address = True
    daemon_threads = True
    request_queue_size = 128

    def __init__(self, host: str, port: int, pages: Mapping[str, Page], links: Mapping[str, LinkHandler]):
        self.pages, self.links = pages, links
        try:
            self.address_family = socket.AF_INET6 if ":" in host else socket.AF_INET
            super().__init__((host, port), _Handler)
        except (OSError, OverflowError) as error:
            raise SetupError(f"cannot listen on {host} port {port} ({error}): set --host or --port") from None
        self.port: int = self.server_address[1]
        threading.Thread(target=self.serve_forever, name="http", daemon=True).start()

    def server_bind(self) -> None:
        if self.address_family == socket.AF_INET6:  # so that "::" means every address of both families
            self.socket.setsockopt(socket.IPPROTO_IPV6, socket.IPV6_V6ONLY, 0)
        super().server_bind()

    def handle_error(self, request: Any, client_address: Any) -> None:
        if not isinstance(sys.exception(), OSError):  # a client that hangs up is no news
            log.exception("a connection from %s failed", client_address[0])


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True
    timeout = 120

    def do_GET(self) -> None:
        server = cast(Server, self.server)
        path = self.path.partition("?")[0]
        if path not in OPEN_PATHS and not self._has_key():
            self._answer(401, "text/plain", b"this path needs the service's worker key\n")
        elif path in server.pages:
            self._answer(*server.pages[path]())
        elif path not in server.links:
            self._answer(404, "text/plain", b"not found\n")
        elif self.headers.get("Upgrade") != UPGRADE:
            self._answer(426, "text/plain", f"this path needs the header Upgrade: {UPGRADE}\n".encode())
        else:
            self._link(server.links[path])

    def _has_key(self) -> bool:
        wanted, given = authorization(), self.headers.get("Authorization", "")
        return not wanted or hmac.compare_digest(given.encode(), wanted.encode())

    def _answer(self, status: int, content_type: str, body: bytes) -> None:
        self.send_response(status)
        self.send_header("Content-Type", content_type)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    def _link(self, serve: LinkHandler) -> None:
        self.send_response_only(101)
        self.send_header("Connection", "Upgrade")
        self.send_header("Upgrade", UPGRADE)
        self.end_headers()
        self.close_connection = True
        connection = Connection(self.connection, cast(Any, self.rfile).read1)
        try:
            serve(connection)
        except FrameError as error:
            log.warning("closing the link from %s: %s", self.client_address[0], error)
        finally:
            connection.close()

    def log_message(self, format: str, *args: Any) -> None:
        log.debug(format, *args)
