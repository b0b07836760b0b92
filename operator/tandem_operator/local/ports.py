"""The ports of local processes: reserving them, and asking what runs there."""

import asyncio
import errno
import socket

from tandem.config.errors import SetupError

LOOPBACK = "127.0.0.1"


def reserve(host: str, port: int = 0) -> socket.socket:
    """Bind a port, or any free one, without listening on it.

    While the socket is open, a child that sets SO_REUSEADDR can listen on the port, but the kernel hands it
    to nobody who asks for a free one. So a restarted child finds its port as it left it.
    """
    try:
        found = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)
    except (OSError, UnicodeError):
        raise SetupError(
            f"--host {host!r} is not an address or a known name: try 127.0.0.1 or 0.0.0.0"
        ) from None
    family, kind, _, _, address = min(found, key=lambda entry: entry[0] != socket.AF_INET)  # IPv4 first
    try:
        with socket.socket(family, kind) as holder:
            holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            holder.bind(address)
            return holder.dup()
    except OSError as error:
        if error.errno == errno.EADDRINUSE:
            raise SetupError(f"port {port} is in use on {host}: choose another with --port") from None
        raise SetupError(
            f"cannot listen on {host} port {port}: {error.strerror}; see --host and --port"
        ) from None


def reachable(holder: socket.socket) -> tuple[str, int]:
    """Where a client on this machine finds the server of a reserved port."""
    host, port = holder.getsockname()[:2]
    return {"0.0.0.0": LOOPBACK, "::": "::1"}.get(host, host), port


async def get(address: tuple[str, int], path: str) -> bytes | None:
    """The body of a 200 answer from one of our own servers, or None.

    Written out because importing an HTTP client would delay every launch, and would honour proxy settings.
    """
    try:
        async with asyncio.timeout(1):
            reader, writer = await asyncio.open_connection(*address)
            try:
                writer.write(f"GET {path} HTTP/1.0\r\nHost: localhost\r\nConnection: close\r\n\r\n".encode())
                head, _, body = (await reader.read()).partition(b"\r\n\r\n")
            finally:
                writer.close()
    except OSError:
        return None
    return body if head.split()[1:2] == [b"200"] else None
