"""A request's bytes, and the JSON in them, within limits.

Decoding holds the interpreter, and so every stream, for a time that grows with the number of values. A body
that could have too many is counted first, a slice at a time.
"""

import codecs
from typing import Any

import msgspec
import numpy as np
from starlette.requests import Request

from tandem.api.errors import CLIENT_LEFT, ApiError

MAX_BODY_BYTES = 16 << 20
MAX_DEPTH = 128
MAX_VALUES = 1_200_000  # a prompt of 2**20 token ids has room
MAX_CONTAINERS = 200_000
SLICE_BYTES = 64 << 10


async def read_body(http: Request) -> bytes:
    parts, size, more = [], 0, True
    while more:
        message = await http.receive()
        if message["type"] == "http.disconnect":
            raise ApiError("the client went away", status=CLIENT_LEFT)
        parts.append(message["body"])
        size, more = size + len(message["body"]), message["more_body"]
        if size > MAX_BODY_BYTES:
            raise _over(f"the body is over the limit of {MAX_BODY_BYTES >> 20} MiB")
    return b"".join(parts)


def decode(body: bytes) -> dict[str, Any]:
    if len(body) > SLICE_BYTES or body.count(b"[") + body.count(b"{") > MAX_DEPTH:
        _check_structure(body)
    try:
        given = msgspec.json.decode(body.removeprefix(codecs.BOM_UTF8))
    except ValueError as error:
        raise ApiError(f"the body is not valid JSON in UTF-8: {error}") from None
    if not isinstance(given, dict):
        raise ApiError("the body must be a JSON object")
    return given


def decode_inner(text: str) -> Any:
    """JSON that a body holds as a string, under the same limits. Raises ValueError if it is no JSON."""
    data = text.encode()
    if len(data) > MAX_DEPTH:
        _check_structure(data)
    return msgspec.json.decode(data)


def _over(message: str) -> ApiError:
    return ApiError(message, code="body_too_large")


def _check_structure(body: bytes) -> None:
    depth = containers = values = 0
    in_string = escaped = False
    for start in range(0, len(body), SLICE_BYTES):
        part = body[start + escaped : start + SLICE_BYTES].replace(b"\\\\", b"").replace(b'\\"', b"")
        escaped = part.endswith(b"\\")
        data = np.frombuffer(part, np.uint8)
        quotes = data == ord('"')
        outside = data[np.logical_xor.accumulate(quotes) == in_string]
        in_string ^= bool(np.count_nonzero(quotes) % 2)
        folded = outside | 0x20  # which makes [ and ] into { and }
        opens = folded[(folded == ord("{")) | (folded == ord("}"))] == ord("{")
        depths = depth + np.cumsum(np.where(opens, 1, -1))
        if depths.max(initial=0) > MAX_DEPTH:
            raise _over(f"the JSON's nesting is over the limit of {MAX_DEPTH} levels")
        depth = int(depths[-1]) if len(depths) else depth
        containers += int(np.count_nonzero(opens))
        containers += int(np.count_nonzero(outside == ord(":")))  # a key is hashed, and costs as much
        values += int(np.count_nonzero(outside == ord(",")))
        if containers > MAX_CONTAINERS:
            raise _over(f"the JSON is over the limit of {MAX_CONTAINERS:,} arrays, objects and keys")
        if values > MAX_VALUES:
            raise _over(f"the JSON is over the limit of {MAX_VALUES:,} values")
