"""The header of a GGUF file: its metadata, and where each tensor lies. A truncated file is refused here.

The `gguf` package's reader makes an array of each token, which takes many seconds for a large vocabulary.
"""

import math
import mmap
import struct
from pathlib import Path
from typing import Any, NamedTuple

from tandem.config.errors import SetupError


class Kind(NamedTuple):
    """A type of tensor."""

    name: str
    weights: int  # in a block
    size: int  # of a block, in bytes


KINDS = {
    0: Kind("F32", 1, 4),
    1: Kind("F16", 1, 2),
    30: Kind("BF16", 1, 2),
    2: Kind("Q4_0", 32, 18),
    3: Kind("Q4_1", 32, 20),
    6: Kind("Q5_0", 32, 22),
    7: Kind("Q5_1", 32, 24),
    8: Kind("Q8_0", 32, 34),
    10: Kind("Q2_K", 256, 84),
    11: Kind("Q3_K", 256, 110),
    12: Kind("Q4_K", 256, 144),
    13: Kind("Q5_K", 256, 176),
    14: Kind("Q6_K", 256, 210),
}
_NUMBERS = dict(zip((0, 1, 2, 3, 4, 5, 6, 7, 10, 11, 12), "BbHhIif?Qqd", strict=True))
_STRING, _ARRAY = 8, 9


class Entry(NamedTuple):
    kind: Kind
    shape: tuple[int, ...]  # outermost first, as torch has it
    start: int  # in the file

    @property
    def size(self) -> int:
        return math.prod(self.shape) // self.kind.weights * self.kind.size


class Header(NamedTuple):
    metadata: dict[str, Any]
    tensors: dict[str, Entry]


def read_header(file: Path) -> Header:
    try:
        with file.open("rb") as stream:
            if stream.read(4) != b"GGUF":
                raise ValueError("it does not start as a GGUF file does: copy or fetch it again")
            with mmap.mmap(stream.fileno(), 0, access=mmap.ACCESS_READ) as data:
                return _Reader(data).header()
    except (OSError, ValueError) as error:
        raise SetupError(f"cannot read {file}: {error}") from None


class _Reader:
    def __init__(self, data: mmap.mmap) -> None:
        self._data, self._at = data, 4

    def header(self) -> Header:
        if (version := self._number("I")) not in (2, 3):
            raise ValueError(
                f"it has version {version}, and only 2 and 3 in little-endian order are supported"
            )
        tensor_count, key_count = self._number("Q"), self._number("Q")
        metadata = {self._string(): self._value(self._number("I")) for _ in range(key_count)}
        if metadata.get("split.count", 1) not in (0, 1):
            raise ValueError(
                "it is one of several parts: join them with llama.cpp's `llama-gguf-split --merge`"
            )
        entries = dict(self._entry() for _ in range(tensor_count))
        alignment = metadata.get("general.alignment", 32)
        if not isinstance(alignment, int) or alignment <= 0 or alignment % 8:
            raise ValueError(f"its alignment, {alignment!r:.20}, is no multiple of 8")
        start = self._at + -self._at % alignment
        tensors = {name: entry._replace(start=start + entry.start) for name, entry in entries.items()}
        self._require(max((entry.start + entry.size for entry in tensors.values()), default=0))
        return Header(metadata, tensors)

    def _entry(self) -> tuple[str, Entry]:
        name, shape = self._string(), self._numbers("Q", self._number("I"))[::-1]
        if (number := self._number("I")) not in KINDS:
            known = ", ".join(kind.name for kind in KINDS.values())
            raise ValueError(f"{name:.80} has type {number}, which is not supported; these are: {known}")
        entry = Entry(KINDS[number], shape, self._number("Q"))
        if not (shape and all(shape)) or shape[-1] % entry.kind.weights or entry.start % 8:
            raise ValueError(f"{name:.80} is not stored in whole blocks of {entry.kind.name}")
        return name, entry

    def _value(self, kind: int) -> Any:
        if kind in _NUMBERS:
            return self._number(_NUMBERS[kind])
        if kind == _STRING:
            return self._string()
        if kind == _ARRAY:
            kind, count = self._number("I"), self._number("Q")
            if kind in _NUMBERS:
                return list(self._numbers(_NUMBERS[kind], count))
            if kind == _STRING:
                return [self._string() for _ in range(count)]
        raise ValueError(f"its metadata has a value of type {kind}, which is not supported")

    def _string(self) -> str:
        return self._bytes(self._number("Q")).decode(errors="replace")

    def _number(self, code: str) -> Any:
        return self._numbers(code, 1)[0]

    def _numbers(self, code: str, count: int) -> tuple[Any, ...]:
        raw = self._bytes(count * struct.calcsize(code))
        return struct.unpack(f"<{count}{code}", raw)

    def _bytes(self, count: int) -> bytes:
        self._require(end := self._at + count)
        raw, self._at = self._data[self._at : end], end
        return raw

    def _require(self, end: int) -> None:
        if end > len(self._data):
            raise ValueError(
                f"it is truncated, with {len(self._data)} bytes of at least {end}: copy or fetch it again"
            )
