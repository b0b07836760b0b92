"""Messages on a socket: a little-endian uint32 length, then that many bytes of MessagePack.

A worker has one port, which speaks HTTP. A link starts as `upgrade_request(path)`; after the blank line
that ends the worker's 101 answer, both sides send frames. Where the environment has a worker key, a worker
grants links only to those who send the same.
"""

import os
from typing import Any, Generic, TypeVar

from msgspec import Struct, msgpack

M = TypeVar("M")

ROUTER_PATH = "/link/router"
UPGRADE = "tandem/1"
WORKER_KEY = "TANDEM_WORKER_KEY"  # the variable; a command line is there for anyone to read
MAX_FRAME_BYTES = 160 << 20  # a request's pixels have room


class FrameError(ValueError):
    """The other side does not speak this protocol."""


def authorization(key: str | None = None) -> str:
    """The header's value for `key`, or else for this process's own. Empty where there is no key."""
    key = os.environ.get(WORKER_KEY, "").strip() if key is None else key
    return key and f"Bearer {key}"


def upgrade_request(path: str, key: str | None = None) -> bytes:
    head = f"GET {path} HTTP/1.1\r\nHost: worker\r\nConnection: Upgrade\r\nUpgrade: {UPGRADE}\r\n"
    if value := authorization(key):
        head += f"Authorization: {value}\r\n"
    return f"{head}\r\n".encode()


def encode(message: Struct) -> bytes:
    body = msgpack.encode(message)
    return len(body).to_bytes(4, "little") + body


class FrameReader(Generic[M]):
    """Turns bytes, however they are cut, into messages."""

    def __init__(self, kinds: Any) -> None:
        self._decode = msgpack.Decoder(kinds).decode
        self._buffer = bytearray()

    def feed(self, data: bytes) -> list[M]:
        buffer = self._buffer
        buffer += data
        messages, at = [], 0
        while len(buffer) - at >= 4:
            size = int.from_bytes(buffer[at : at + 4], "little")
            if size > MAX_FRAME_BYTES:
                raise FrameError(f"a frame of {size} bytes is over the limit of {MAX_FRAME_BYTES}")
            if len(buffer) - at - 4 < size:
                break
            try:
                messages.append(self._decode(buffer[at + 4 : at + 4 + size]))
            except ValueError as error:
                raise FrameError(f"unreadable frame: {error}") from None
            at += 4 + size
        del buffer[:at]
        return messages
