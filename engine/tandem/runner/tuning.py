"""The fastest method for each of a model's matrix products at each step size, timed once and kept in a file.

The file only ever changes speed. One that is missing, torn or from other code is ignored.
"""

import contextlib
import json
import os
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import torch
import triton
import xxhash

from tandem.layers.linear import Linear
from tandem_kernels import matmul, matmul_choice
from tandem_kernels.matmul import Method

LAUNCHES = 12  # in a timed chain, over different layers' weights so that L2 does not hold them
Timings = dict[str, dict[int, dict[Method, float]]]  # by kind of product, tokens and method: seconds


def tuning_file(cache: Path, device: torch.device) -> Path:
    sources = b"".join(Path(str(module.__file__)).read_bytes() for module in (matmul, matmul_choice))
    setting = f"{torch.cuda.get_device_name(device)} {torch.__version__} {triton.__version__}"
    return cache / f"matmul-{xxhash.xxh3_64_hexdigest(sources + setting.encode())}.json"


def apply_tuning(linears: list[Linear], file: Path) -> bool:
    """Returns whether every product was found."""
    known = _read(file)
    for linear in linears:
        linear.tuned = known.get(_kind(linear), [])
    return all(linear.tuned for linear in linears)


def tune(linears: list[Linear], sizes: list[int], file: Path) -> Timings:
    """Time every candidate at each of `sizes`, and add the winners to `file`."""
    kinds: dict[str, list[Linear]] = {}
    for linear in linears:
        kinds.setdefault(_kind(linear), []).append(linear)
    with ThreadPoolExecutor() as compilers, triton.AsyncCompileMode(compilers), _compile_only():
        for alike in kinds.values():
            for tokens in sizes:
                for launches in _chains(alike, tokens).values():
                    launches[0]()
    timings: Timings = {
        kind: {tokens: _time(_chains(alike, tokens)) for tokens in sizes} for kind, alike in kinds.items()
    }
    best = {
        kind: [(tokens, min(times, key=times.__getitem__)) for tokens, times in by_size.items()]
        for kind, by_size in timings.items()
    }
    scratch = file.with_suffix(f".{os.getpid()}")
    scratch.write_text(json.dumps(_read(file) | best))
    scratch.replace(file)
    return timings


def _kind(linear: Linear) -> str:
    weight, bias, norm, gated = linear.product
    extras = {"bias": bias is not None, "norm": norm is not None, "gate": gated}
    return " ".join([f"{weight.shape[0]}x{weight.shape[1]}", str(weight.dtype), *filter(extras.get, extras)])


def _chains(alike: list[Linear], tokens: int) -> dict[Method, list[Callable[[], object]]]:
    weight = alike[0].product.weight
    x = torch.randn(tokens, weight.shape[1], dtype=weight.dtype, device=weight.device)
    adds = (
        alike[0].product.norm is None
    )  # a product either reads the residual stream, by a norm, or adds to it
    residual = x.new_zeros(tokens, weight.shape[0]) if adds else None
    layers = alike[: LAUNCHES if tokens > 256 or weight.nbytes > 1 << 25 else None]
    return {
        method: [partial(matmul.matmul, x, linear.product, method, residual, adds) for linear in layers]
        for method in matmul_choice.candidates(alike[0].product, tokens)
    }


def _time(chains: dict[Method, list[Callable[[], object]]]) -> dict[Method, float]:
    times = {}
    for method, launches in chains.items():
        with contextlib.suppress(triton.OutOfResources):  # a tile too large for this GPU
            times[method] = matmul_choice.seconds_each(launches)
    return times


@contextlib.contextmanager
def _compile_only() -> Iterator[None]:
    """Make launches of Triton kernels only ask for their compilation, so that many compile at once."""
    run = triton.JITFunction.run
    triton.JITFunction.run = lambda self, *args, warmup, **options: run(self, *args, warmup=True, **options)
    try:
        yield
    finally:
        triton.JITFunction.run = run


def _read(file: Path) -> dict[str, list[tuple[int, Method]]]:
    try:
        stored = json.loads(file.read_bytes())
        return {kind: [(most, Method(*method)) for most, method in table] for kind, table in stored.items()}
    except (OSError, ValueError, TypeError, AttributeError):
        return {}
