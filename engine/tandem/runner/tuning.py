"""The fastest method for each of a model's matrix products at each step size, timed once and kept in a file.

The file only ever changes speed. One that is missing, torn or from other code is ignored.
"""

import contextlib
import fcntl
import json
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


def tuning_file(cache: Path, device: torch.device) -> Path:
    sources = b"".join(Path(str(module.__file__)).read_bytes() for module in (matmul, matmul_choice))
    setting = f"{torch.cuda.get_device_name(device)} {torch.__version__} {triton.__version__}"
    return cache / f"matmul-{xxhash.xxh3_64_hexdigest(sources + setting.encode())}.json"


def tune(sizes: dict[Linear, list[int]], file: Path) -> None:
    """Give each product its fastest method for each of its sizes. Only what `file` lacks is timed."""
    kinds: dict[str, list[Linear]] = {}
    for linear in sizes:
        kinds.setdefault(_kind(linear), []).append(linear)
    with file.with_suffix(".lock").open("a") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)  # workers that start together time it once
        known = _read(file)
        missing = [
            (kind, n) for kind, alike in kinds.items() for n in sizes[alike[0]] if f"{n} {kind}" not in known
        ]
        with ThreadPoolExecutor() as compilers, triton.AsyncCompileMode(compilers), compile_only():
            for kind, tokens in missing:
                for launches in _chains(kinds[kind], tokens).values():
                    launches[0]()
        timings = {f"{tokens} {kind}": _time(_chains(kinds[kind], tokens)) for kind, tokens in missing}
        if timings:
            known |= {key: min(times, key=times.__getitem__) for key, times in timings.items()}
            file.with_suffix(".new").write_text(json.dumps(known))
            file.with_suffix(".new").replace(file)
    for kind, alike in kinds.items():
        for linear in alike:
            linear.tuned = [(tokens, known[f"{tokens} {kind}"]) for tokens in sizes[alike[0]]]


def _kind(linear: Linear) -> str:
    weight, bias, norm, gated = linear.launched
    extras = {"bias": bias is not None, "norm": norm is not None, "gate": gated}
    return " ".join([f"{weight.shape[0]}x{weight.shape[1]}", linear.storage, *filter(extras.get, extras)])


def _chains(alike: list[Linear], tokens: int) -> dict[Method, list[Callable[[], object]]]:
    x = alike[0].random_input(tokens)
    # A product either reads the residual stream, by a norm, or adds to it.
    adds = alike[0].product.norm is None and not alike[0].product.gated
    residual = x.new_zeros(tokens, alike[0].product.weight.shape[0]) if adds else None
    layers = alike[: LAUNCHES if tokens > 256 or alike[0].weight_bytes > 1 << 25 else None]
    return {
        method: [partial(linear.multiply_by, method, x, residual, adds) for linear in layers]
        for method in alike[0].candidates(tokens)
    }


def _time(chains: dict[Method, list[Callable[[], object]]]) -> dict[Method, float]:
    times = {}
    for method, launches in chains.items():
        with contextlib.suppress(triton.OutOfResources):  # a tile too large for this GPU
            times[method] = matmul_choice.seconds_each(launches)
    return times


@contextlib.contextmanager
def compile_only() -> Iterator[None]:
    """Make launches of Triton kernels only ask for their compilation, so that many compile at once."""
    run = triton.JITFunction.run
    triton.JITFunction.run = lambda self, *args, warmup, **options: run(self, *args, warmup=True, **options)
    try:
        yield
    finally:
        triton.JITFunction.run = run


def _read(file: Path) -> dict[str, Method]:
    try:
        return {key: Method(*method) for key, method in json.loads(file.read_bytes()).items()}
    except (OSError, ValueError, TypeError, AttributeError):
        return {}
