"""A link on a blocking socket, for programs that use threads.

One thread receives. Any thread may send, and none ever waits for the other side: what the socket does not
take at once goes to a backlog, and a link whose backlog passes its limit is closed.
"""

import socket
import threading
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Any

from tandem.protocol.framing import FrameError, FrameReader, upgrade_request

MAX_BACKLOG_BYTES = 32 << 20
UNACKNOWLEDGED_MILLISECONDS = 30_000


class Connection:
    def __init__(self, sock: socket.socket, read: Callable[[int], bytes] | None = None) -> None:
        """`read` replaces `sock.recv` where a buffer may hold the first frames already."""
        sock.settimeout(None)
        sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        sock.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
        if hasattr(socket, "TCP_USER_TIMEOUT"):  # notices a host that vanished without closing
            sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, UNACKNOWLEDGED_MILLISECONDS)
        self._socket = sock
        self._read = read or sock.recv
        self._lock = threading.Lock()
        self._backlog: deque[bytes] = deque()
        self.backlog_bytes, self.most_backlog_bytes = 0, MAX_BACKLOG_BYTES
        self.closed = False

    def messages(self, kinds: Any) -> Iterator[Any]:
        """Yield messages until the link closes or breaks. Raises `FrameError` on other bytes."""
        reader: FrameReader[Any] = FrameReader(kinds)
        with suppress(OSError):
            while data := self._read(1 << 18):
                yield from reader.feed(data)

    def send(self, data: bytes) -> None:
        """Send frames. On a broken link this does nothing, and `messages` ends."""
        with self._lock:
            if self.closed:
                return
            if not self.backlog_bytes:
                try:
                    data = data[self._socket.send(data, socket.MSG_DONTWAIT) :]
                except BlockingIOError:
                    pass
                except OSError:
                    return self._shut()
                if not data:
                    return
                threading.Thread(target=self._drain, name="backlog", daemon=True).start()
            self._backlog.append(data)
            self.backlog_bytes += len(data)
            if self.backlog_bytes > self.most_backlog_bytes:
                self._shut()

    def close(self) -> None:
        """End the link, and wake the thread that receives. Whoever made the socket closes that."""
        with self._lock:
            self._shut()

    def _shut(self) -> None:
        self.closed = True
        with suppress(OSError):
            self._socket.shutdown(socket.SHUT_RDWR)

    def _drain(self) -> None:
        sent = 0
        while True:
            with self._lock:
                self.backlog_bytes -= sent
                if self.closed or not self._backlog:
                    return
                data = b"".join(self._backlog)
                self._backlog.clear()
            try:
                self._socket.sendall(data)
            except OSError:
                return self.close()
            sent = len(data)


def dial(host: str, port: int, path: str, timeout: float, key: str | None = None) -> socket.socket:
    """Open a link to a worker. The socket keeps the timeout, and its next byte is the first frame's."""
    sock = socket.create_connection((host, port), timeout)
    try:
        sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        sock.sendall(upgrade_request(path, key))
        head = b""
        while not head.endswith(b"\r\n\r\n") and len(head) < 4096 and (byte := sock.recv(1)):
            head += byte
        if not head.startswith(b"HTTP/1.1 101 "):
            raise FrameError(f"{host}:{port} answered {head[:40]!r} when asked for a link")
    except BaseException:
        sock.close()
        raise
    return sock
