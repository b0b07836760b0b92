"""Token ids between a client's lists and the wire. None outside the vocabulary gets through."""

import struct
from typing import Any

import numpy as np

from tandem.api.errors import ApiError
from tandem.router.fleet import Limits
from tandem.router.stream import pack


def bad_ids(param: str, limits: Limits) -> ApiError:
    return ApiError(f"token ids in `{param}` must be integers from 0 to {limits.vocab_size - 1}", param)


def packed(ids: list[Any], param: str, limits: Limits) -> bytes:
    try:
        data = pack(ids)
    except struct.error:
        raise bad_ids(param, limits) from None
    unsigned = np.frombuffer(data, "<u4")  # which makes a negative id a huge one
    if unsigned.max() >= limits.vocab_size:
        raise bad_ids(param, limits)
    if unsigned.min() <= 1 and bool in map(type, ids):  # true and false pack as 1 and 0
        raise bad_ids(param, limits)
    return data


def unpack(data: bytes) -> list[int]:
    return np.frombuffer(data, "<i4").tolist()
