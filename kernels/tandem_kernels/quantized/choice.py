"""Which method a quantised product takes: a rule of thumb, and the candidates that the tuning times."""

import functools
from pathlib import Path

import torch
import xxhash

from tandem_kernels.launch import cdiv, is_hopper_or_later, power_of_two
from tandem_kernels.matmul import LIBRARY, Method
from tandem_kernels.quantized import library
from tandem_kernels.quantized.packed import SPAN, Packed

_SKINNY = {  # by tokens a tile: (rows, folds, stages)
    2: [(64, 8, 6)],
    4: [(64, 4, 6), (64, 8, 4)],
    8: [(64, 2, 8), (64, 4, 6), (128, 4, 4)],
    16: [(64, 1, 8), (64, 2, 6), (64, 4, 4), (128, 2, 4)],
    32: [(64, 1, 6), (64, 2, 6), (128, 1, 4)],
    64: [(64, 1, 6), (128, 1, 4)],
    128: [(64, 1, 4), (128, 1, 3)],
}
# (tokens, outputs, warps, stages). Scales by groups need a second accumulator, and so smaller tiles.
_TILED = [(128, 256, 8, 4), (128, 256, 8, 3), (128, 128, 4, 3), (64, 128, 4, 6)]
_TILED_BY_GROUPS = [(64, 128, 4, 4), (64, 128, 4, 3), (128, 128, 8, 4), (64, 64, 4, 6)]


def describe(weight: Packed, dtype: torch.dtype) -> str:
    """All that a timed choice depends on beside the shape: layout, libraries, and these kernels' code."""
    has = {"offsets": weight.offsets is not None, "order": weight.order is not None}
    has["library"] = library.serves(weight, dtype)
    return " ".join([*map(str, weight.coding), *filter(has.get, has), _sources_digest()])


@functools.cache
def _sources_digest() -> str:
    return xxhash.xxh32_hexdigest(b"".join(map(Path.read_bytes, sorted(Path(__file__).parent.glob("*.py")))))


def vector_method(weight: Packed, rows: int, warps: int) -> Method:
    """The one in which a thread holds 16 bytes of each of `rows` rows at a time."""
    a_warp = 32 * 16 * 8 // weight.coding.bits
    warps = min(warps, power_of_two(cdiv(weight.inputs, a_warp)))
    return Method("vector", 1, rows, warps * a_warp, warps)


def _skinny(side: int, rows: int, folds: int, stages: int) -> Method:
    return Method("skinny", side, rows // folds, SPAN, 8 if rows * side >= 8192 else 4, stages, folds)


def _tiled(tokens: int, outputs: int, warps: int, stages: int) -> Method:
    return Method("tiled", tokens, outputs, SPAN, warps, stages)


def usual_method(weight: Packed, dtype: torch.dtype, tokens: int) -> Method:
    """What to take when nothing has been timed. It fits the shared memory of every GPU that it is for."""
    if tokens == 1:
        return vector_method(weight, 8, 4)
    if weight.coding.rounds:
        if tokens > 64 and is_hopper_or_later(weight.values.device):
            return _tiled(*_TILED_BY_GROUPS[0])
    elif tokens > 256 and library.serves(weight, dtype):
        return LIBRARY
    return _skinny(16 if tokens <= 16 or dtype.itemsize > 2 else 64, 64, 1, 3)


def candidates(weight: Packed, dtype: torch.dtype, tokens: int) -> list[Method]:
    methods = [usual_method(weight, dtype, tokens)]
    if tokens == 1:
        sizes = [(4, 4), (16, 4), (4, 8), (8, 8), (8, 2)]
        methods += [vector_method(weight, *size) for size in sizes]
    for side, tiles in _SKINNY.items():
        if side // 4 <= tokens <= (side if side < 32 else 4 * side):
            fitting = [tile for tile in tiles if tile[1] == 1 or weight.inputs % (SPAN * tile[1]) == 0]
            methods += [_skinny(side, *tile) for tile in fitting]
    if tokens >= 64 and weight.coding.rounds and is_hopper_or_later(weight.values.device):
        methods += [_tiled(*tile) for tile in (_TILED_BY_GROUPS if weight.coding.group else _TILED)]
    if tokens >= 16 and library.serves(weight, dtype):
        methods.append(LIBRARY)
    return list(dict.fromkeys(methods))
