#!/usr/bin/env python3
"""Check and time the experts' kernels on a GPU, and print the table of tiles that they call for.

Each figure is the mean of several layers replayed from a graph, so that L2 does not hold the weights.
"""

import argparse
import contextlib
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import NamedTuple

import torch
import triton
from torch import Tensor

from tandem.runner.tuning import compile_only
from tandem_kernels import experts, routing
from tandem_kernels.experts import Grouped, Tile
from tandem_kernels.matmul_choice import seconds_each
from tandem_kernels.norm import Norm
from tandem_kernels.routing import Router, Rule

MODELS = {  # experts, hidden, inner, rule
    "qwen3-30b": (128, 2048, 768, Rule(8, True)),
    "deepseek-v3": (256, 7168, 2048, Rule(8, True, 2.5, True, None, 8, 4, 2, shared=1)),
    "mixtral": (8, 4096, 14336, Rule(2, True)),
}
PAIRS_AN_EXPERT = [0.25, 1, 4, 8, 16, 32, 48, 64, 128, 256, 512]
CANDIDATES = {  # by pairs a tile: outputs, depth, warps, stages
    16: [
        (64, 128, 4, 3),
        (64, 128, 4, 4),
        (64, 64, 4, 5),
        (64, 256, 4, 2),
        (128, 64, 4, 4),
        (128, 128, 8, 3),
    ],
    32: [(64, 128, 4, 3), (64, 128, 4, 4), (64, 64, 4, 5), (128, 64, 4, 4), (128, 128, 8, 3)],
    64: [(128, 64, 4, 3), (128, 64, 4, 4), (64, 128, 4, 3), (256, 64, 8, 4)],
    128: [(128, 64, 4, 3), (128, 64, 8, 3), (128, 64, 8, 5), (256, 64, 8, 3), (256, 64, 8, 4)],
}
VECTOR_WEIGHTS = [8192, 16384, 32768]
TOLERANCE = 0.016  # of a row's length: a few roundings to bfloat16


class Layer(NamedTuple):
    router: Router
    up: Grouped
    down: Grouped


def random(*shape: int, scale: float = 1.0) -> Tensor:
    return torch.randn(shape, dtype=torch.bfloat16, device="cuda").mul_(scale)


def make_layer(count: int, hidden: int, inner: int, rule: Rule, skew: float) -> Layer:
    if rule.sigmoid:
        rule = rule._replace(correction=torch.zeros(count, device="cuda"))
    norm, weight = Norm(1 + random(hidden, scale=0.1), 1e-6), random(count, hidden, scale=hidden**-0.5)
    up = random(count + rule.shared, 2 * inner, hidden, scale=hidden**-0.5)
    down = random(count + rule.shared, hidden, inner, scale=inner**-0.5)
    return Layer(
        Router(norm, weight, random(count, scale=skew), rule), Grouped(up, None, "silu"), Grouped(down)
    )


def whole(layer: Layer, residual: Tensor, x: Tensor) -> None:
    normed, routes, pairs = routing.route(x, layer.router, len(x) > 1)
    if pairs is None:
        experts.add_token(residual, normed, routes, layer.up, layer.down)
    else:
        results = experts.grouped(experts.grouped(normed, layer.up, pairs), layer.down, pairs)
        experts.combine(residual, results, *routes, True)


def check(actual: Tensor, wanted: Tensor, what: object) -> None:
    error = ((actual.float() - wanted.float()).norm(dim=1) / wanted.float().norm(dim=1)).max()
    if not error < TOLERANCE:
        raise SystemExit(f"{what} is wrong: a row is off by {error:.3f} of its length")


def microseconds(launches: Sequence[Callable[[], object]]) -> float:
    torch.cuda.empty_cache()  # what earlier graphs held, which a capture cannot free
    return 1e6 * seconds_each([*launches] * 3)


def tiles_for(each: float) -> list[Tile]:
    sides = [side for side in CANDIDATES if min(each / 2, 128) <= side <= max(4 * each, 16)]
    return [Tile(side, *rest) for side in sides for rest in CANDIDATES[side]]


def compile_all(layer: Layer) -> None:
    count, _, hidden = layer.up.weight.shape
    pairs, _ = routing.file_pairs(torch.zeros(16, 1, dtype=torch.int32, device="cuda"), 0, count, 16, 16)
    with ThreadPoolExecutor() as compilers, triton.AsyncCompileMode(compilers), compile_only():
        for tile in {tile for each in PAIRS_AN_EXPERT for tile in tiles_for(each)}:
            experts.grouped(
                experts.grouped(random(16, hidden), layer.up, pairs, tile), layer.down, pairs, tile
            )


def time_one_token(layers: list[Layer]) -> None:
    xs, usual = [random(1, layers[0].up.weight.shape[2]) for _ in range(4)], experts.VECTOR_WEIGHTS
    normed, routes, _ = routing.route(xs[0], layers[0].router, False)
    experts.add_token_reference(wanted := torch.zeros_like(normed), normed, routes, *layers[0][1:])
    for experts.VECTOR_WEIGHTS in VECTOR_WEIGHTS:
        whole(layers[0], residual := torch.zeros_like(normed), xs[0])
        check(residual, wanted, f"VECTOR_WEIGHTS = {experts.VECTOR_WEIGHTS}")
        time = microseconds([partial(whole, layer, residual, x) for x in xs for layer in layers])
        print(f"1 token, VECTOR_WEIGHTS = {experts.VECTOR_WEIGHTS}: the whole layer {time:.1f} µs")
    experts.VECTOR_WEIGHTS = usual
    print(
        f"  of which routing {microseconds([partial(routing.route, xs[0], layers[0].router, False)] * 8):.1f}"
    )


def time_tokens(layers: list[Layer], tokens: int, tiles: list[Tile]) -> list[Tile]:
    """Returns the fastest tiles of the up and of the down product."""
    x = random(tokens, layers[0].up.weight.shape[2])
    total = microseconds([partial(whole, layer, torch.zeros_like(x), x) for layer in layers])
    routes = microseconds([partial(routing.route, x, layer.router, True) for layer in layers])
    print(
        f"{tokens} tokens: the whole layer {total:.1f} µs with today's table, of which routing {routes:.1f}"
    )
    routed, best = [routing.route(x, layer.router, True) for layer in layers], []
    inputs, pairs = [each.x for each in routed], [each.pairs for each in routed if each.pairs]
    touched = sum(int(each.lengths.count_nonzero()) for each in pairs) / len(pairs)
    for name in ("up", "down"):
        calls = list(zip(inputs, [getattr(layer, name) for layer in layers], pairs, strict=True))
        wanted, times = experts.grouped_reference(*calls[0]), {}
        for tile in tiles:
            with contextlib.suppress(triton.OutOfResources):
                check(experts.grouped(*calls[0], tile), wanted, tile)
                times[tile] = microseconds([partial(experts.grouped, *call, tile) for call in calls])
        ranked, matrix = sorted(times, key=times.__getitem__), calls[0][1].weight[0]
        read, flops = touched * matrix.nbytes / 1e6, 2 * pairs[0].rows * matrix.numel() / 1e6
        print(
            f"  {name}: {read / times[ranked[0]]:.2f} TB/s, {flops / times[ranked[0]]:.0f} TFLOP/s at best;",
            end="",
        )
        print(*(f" {tuple(tile)} {times[tile]:.1f}" for tile in ranked), sep=",")
        best.append(ranked[0])
        inputs = [experts.grouped(*call) for call in calls]
    return best


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", choices=MODELS, nargs="?", default="qwen3-30b")
    parser.add_argument(
        "--skew", type=float, default=0.3, help="spread of the experts' mean logits; 0 is even"
    )
    arguments = parser.parse_args()
    if not torch.cuda.is_available():
        raise SystemExit("no GPU is visible")
    torch.manual_seed(0)
    torch.cuda.set_stream(torch.cuda.Stream())
    count, hidden, inner, rule = MODELS[arguments.model]
    layers = [make_layer(count, hidden, inner, rule, arguments.skew) for _ in range(2 if count > 128 else 4)]
    compile_all(layers[0])
    time_one_token(layers)
    table = {
        each: time_tokens(layers, int(each * count / rule.chosen), tiles_for(each))
        for each in PAIRS_AN_EXPERT
        if each * count >= 2 * rule.chosen
    }
    print("TILES = [", *(f"    ({each}, {up}, {down})," for each, (up, down) in table.items()), "]", sep="\n")


if __name__ == "__main__":
    main()
