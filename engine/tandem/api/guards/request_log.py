"""One line of JSON for each request that has ended, on standard error.

A thread writes them, so a pipe that nobody empties stops no stream: lines are dropped instead, and counted.
"""

import contextlib
import os
import sys
import threading
from collections import deque
from datetime import UTC, datetime
from time import monotonic

from msgspec.json import encode

from tandem.api.guards.exchange import Exchange

MAX_WAITING_LINES = 10_000
MAX_BODY_BYTES = 8192
WRITE_SECONDS = 0.2


class RequestLog:
    def __init__(self, with_bodies: bool) -> None:
        self._with_bodies = with_bodies
        self._lines: deque[bytes] = deque()
        self._dropped = 0
        self._closed = threading.Event()
        self._writer = threading.Thread(target=self._write, name="request log", daemon=True)
        self._writer.start()

    def add(self, exchange: Exchange) -> None:
        if len(self._lines) >= MAX_WAITING_LINES:
            self._dropped += 1
            return
        line = {
            "time": datetime.now(UTC),
            "request_id": exchange.id,
            "method": exchange.method,
            "path": exchange.path[:200],
            "status": exchange.status,
            "seconds": round(monotonic() - exchange.arrived, 4),
            **exchange.figures(),
        }
        if exchange.first_token_at:
            line["first_token_seconds"] = round(exchange.first_token_at - exchange.arrived, 4)
        if self._with_bodies:
            line["body"] = exchange.body[:MAX_BODY_BYTES].decode(errors="replace")
        if self._dropped:
            line["lines_dropped"], self._dropped = self._dropped, 0
        self._lines.append(encode(line) + b"\n")

    def close(self) -> None:
        self._closed.set()
        self._writer.join(timeout=2)

    def _write(self) -> None:
        closed = False
        while not closed:
            closed = self._closed.wait(WRITE_SECONDS)
            data = b"".join([self._lines.popleft() for _ in range(len(self._lines))])
            with contextlib.suppress(OSError):
                while data:
                    data = data[os.write(sys.stderr.fileno(), data) :]
