"""Which method a matrix product takes: a rule of thumb, and a timed choice among candidates."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from tandem_kernels.launch import is_hopper_or_later, power_of_two
from tandem_kernels.matmul import LIBRARY, Method, Product

_SKINNY = {  # by tokens a tile: (folds, depth, stages)
    2: [(8, 128, 4), (8, 256, 2)],
    4: [(4, 128, 5), (4, 256, 2), (8, 128, 4)],
    8: [(2, 128, 5), (2, 256, 3), (4, 128, 4), (4, 128, 3)],
    16: [(1, 128, 5), (1, 256, 3), (2, 128, 4), (2, 256, 4), (4, 128, 3)],
    32: [(1, 128, 4), (1, 256, 4), (2, 128, 3), (2, 128, 6)],
    64: [(1, 128, 3), (1, 128, 6)],
}
_TILED = [(128, 256, 64, 8, 4), (128, 256, 64, 8, 3), (128, 128, 64, 4, 5), (64, 128, 128, 4, 4)]


def _vector(inputs: int, gated: object, weights: int, warps: int) -> Method:
    """The vector method in which a program holds about `weights` weights."""
    return Method("vector", 1, max(2 if gated else 1, weights // power_of_two(inputs)), warps=warps)


def _skinny(side: int, folds: int, depth: int, stages: int) -> Method:
    return Method("skinny", side, 64 // folds, depth, 4, stages, folds)


def _fits_our_kernels(weight: Tensor) -> bool:
    return weight.element_size() == 2 and weight.shape[1] % 16 == 0 and weight.shape[1] <= 32768


def usual_method(product: Product, tokens: int) -> Method:
    """What to take when nothing has been timed."""
    if not _fits_our_kernels(product.weight) or tokens > 16:
        return LIBRARY
    if tokens == 1:
        return _vector(product.weight.shape[1], product.gated, 16384, 8)
    return _skinny(16, *_SKINNY[16][0])


def candidates(product: Product, tokens: int) -> list[Method]:
    methods = [LIBRARY]
    if not _fits_our_kernels(product.weight):
        return methods
    if tokens == 1:
        sizes = [(4096, 2), (8192, 4), (16384, 4), (16384, 8), (32768, 8), (32768, 16)]
        methods += [_vector(product.weight.shape[1], product.gated, *size) for size in sizes]
    for side, tiles in _SKINNY.items():
        if side // 4 <= tokens <= (side if side < 32 else 4 * side):
            methods += [
                _skinny(side, *tile) for tile in tiles if product.weight.shape[1] % (16 * tile[0]) == 0
            ]
    if tokens >= 64 and is_hopper_or_later(product.weight.device):
        methods += [Method("tiled", *tile) for tile in _TILED]
    return list(dict.fromkeys(methods))


def seconds_each(launches: Sequence[Callable[[], object]]) -> float:
    """The mean time of the launches, run back to back in a CUDA graph as a step runs them."""
    launches[0]()
    graph = torch.cuda.CUDAGraph()
    graph.capture_begin()
    for launch in launches:
        launch()
    graph.capture_end()
    marks = [torch.cuda.Event(enable_timing=True) for _ in range(4)]
    for mark in marks:
        graph.replay()
        mark.record()
    marks[-1].synchronize()
    return sorted(marks[i].elapsed_time(marks[i + 1]) for i in range(3))[1] / 1e3 / len(launches)
