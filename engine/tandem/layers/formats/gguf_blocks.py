"""GGUF's quantised blocks. Each function takes [rows, blocks, bytes], and gives [rows, blocks, n].

Types of up to four bits are held in four, and the others in eight. A K-quant's two levels of scales are
multiplied out.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from tandem.layers.formats.scheme import Scheme, Stored, tensor_of
from tandem.layers.share import Share
from tandem.weights.gguf.header import KINDS
from tandem_kernels.launch import cdiv
from tandem_kernels.quantized.packed import Code

Part = Callable[[Tensor], Tensor]


def _bits(blocks: Tensor, start: int, stop: int, bits: int, run: int) -> Tensor:
    """Fields of `bits` from those bytes. Each `run` of bytes gives all its lowest fields, then the next."""
    shifts = torch.arange(0, 8, bits, dtype=torch.uint8)[:, None]
    return (blocks[..., start:stop].unflatten(2, (-1, 1, run)) >> shifts & 2**bits - 1).flatten(2)


def _half(blocks: Tensor, at: int) -> Tensor:
    return blocks[..., at : at + 2].reshape(-1).clone().view(torch.float16).view(*blocks.shape[:2], 1).float()


def _five_bits(blocks: Tensor, at: int) -> Tensor:
    return _bits(blocks, at + 4, at + 20, 4, 16) | _bits(blocks, at, at + 4, 1, 1) << 4


def _six_bits(blocks: Tensor, minimums: bool) -> Tensor:
    """Q4_K's and Q5_K's scales or minimums. The first four's bytes hold the others' top bits."""
    first = blocks[..., 8:12] if minimums else blocks[..., 4:8]
    low = blocks[..., 12:16] >> 4 if minimums else blocks[..., 12:16] & 15
    return torch.cat([first & 63, low | first >> 6 << 4], 2)


def _k_scales(blocks: Tensor) -> Tensor:
    return _half(blocks, 0) * _six_bits(blocks, False)


def _k_minimums(blocks: Tensor) -> Tensor:
    return -_half(blocks, 2) * _six_bits(blocks, True)


class Blocks(NamedTuple):
    """A weight is `(number - zero) * scale`, or `number * scale + minimum`.

    Those too are held as counted from a zero in their middle, so that offsets are small and round well.
    """

    code: Code
    group: int
    numbers: Part
    zero: int
    scales: Part
    minimums: Part | None = None


def _first_half(blocks: Tensor) -> Tensor:
    return _half(blocks, 0)


BLOCKS = {
    "Q4_0": Blocks("int4", 32, lambda b: _bits(b, 2, 18, 4, 16), 8, _first_half),
    "Q4_1": Blocks("int4", 32, lambda b: _bits(b, 4, 20, 4, 16), 8, _first_half, lambda b: _half(b, 2)),
    "Q5_0": Blocks("int8", 32, lambda b: _five_bits(b, 2), 16, _first_half),
    "Q5_1": Blocks("int8", 32, lambda b: _five_bits(b, 4), 16, _first_half, lambda b: _half(b, 2)),
    "Q8_0": Blocks("int8", 32, lambda b: b[..., 2:] ^ 128, 128, _first_half),
    "Q2_K": Blocks(
        "int4",
        16,
        lambda b: _bits(b, 16, 80, 2, 32),
        2,
        lambda b: _half(b, 80) * (b[..., :16] & 15),
        lambda b: -_half(b, 82) * (b[..., :16] >> 4),
    ),
    "Q3_K": Blocks(
        "int4",
        16,
        lambda b: _bits(b, 32, 96, 2, 32) | _bits(b, 0, 32, 1, 32) << 2,
        4,
        lambda b: _half(b, 108) * ((_bits(b, 96, 104, 4, 8) | _bits(b, 104, 108, 2, 4) << 4).float() - 32),
    ),
    "Q4_K": Blocks("int4", 32, lambda b: _bits(b, 16, 144, 4, 32), 8, _k_scales, _k_minimums),
    "Q5_K": Blocks(
        "int8",
        32,
        lambda b: _bits(b, 48, 176, 4, 32) | _bits(b, 16, 48, 1, 32) << 4,
        16,
        _k_scales,
        _k_minimums,
    ),
    "Q6_K": Blocks(
        "int8",
        16,
        lambda b: _bits(b, 0, 128, 4, 64) | _bits(b, 128, 192, 2, 32) << 4,
        32,
        lambda b: _half(b, 208) * b[..., 192:208].view(torch.int8),
    ),
}
_KINDS = {kind.name: kind for kind in KINDS.values()}


@dataclass(frozen=True)
class Gguf(Scheme):
    kind: str = ""

    @classmethod
    def of(cls, kind: str) -> "Gguf":
        blocks = BLOCKS[kind]
        return cls(blocks.code, blocks.group, has_offsets=blocks.minimums is not None, kind=kind)

    def codes(self, stored: Stored, matrix: Share, rows: slice) -> Tensor:
        blocks = BLOCKS[self.kind]
        shift = (8 if self.code == "int4" else 0) - blocks.zero
        return self._read(blocks.numbers, stored, matrix, rows) + shift % 256

    def scales(self, stored: Stored, matrix: Share, rows: slice) -> Tensor:
        return self._read(BLOCKS[self.kind].scales, stored, matrix, rows)

    def offsets(self, stored: Stored, matrix: Share, rows: slice) -> Tensor:
        blocks = BLOCKS[self.kind]
        assert blocks.minimums
        return self._read(blocks.minimums, stored, matrix, rows) + blocks.zero * self.scales(
            stored, matrix, rows
        )

    def _read(self, part: Part, stored: Stored, matrix: Share, rows: slice) -> Tensor:
        kind, (outputs, inputs) = _KINDS[self.kind], matrix.shape
        shape = outputs, cdiv(inputs, kind.weights), kind.size
        return part(tensor_of(stored, f"{matrix.name}.weight", torch.uint8, shape)[rows]).flatten(1)
