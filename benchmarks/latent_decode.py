"""Time one layer's decode attention on DeepSeek V3's latents, beside the device's two limits.

python benchmarks/latent_decode.py --heads 128 16 --requests 1 32 128 --context 1024 8192
"""

import argparse
import itertools
from collections.abc import Callable

import numpy as np
import torch
from triton.testing import do_bench_cudagraph

from tandem.bench.limits import Ceilings, measure_ceilings
from tandem.layers.attention import HeadShape
from tandem.layers.backends.base import Entries
from tandem.layers.backends.latent import AbsorbedTriton
from tandem.runner.state import DeviceState
from tandem_kernels.attention import Softmax
from tandem_kernels.suite import TRITON

RANK, WIDTH, PAGE = 512, 576, 64
UNCACHED_BYTES = 1 << 28  # layers are timed in turn until they hold so much, which L2 does not


def limits(heads: int, keys: int, itemsize: int, ceilings: Ceilings) -> tuple[float, float]:
    """Seconds to read `keys` latents once, and to multiply them for scores and for values."""
    return keys * WIDTH * itemsize / ceilings.bytes_a_second, 2 * keys * heads * (
        WIDTH + RANK
    ) / ceilings.flops


def decode_step(
    heads: int, requests: int, context: int, layers: int, dtype: torch.dtype, device: torch.device
) -> Callable[[], object]:
    """One token of each request, in every layer, on pages in no order."""
    state = DeviceState(requests, context, PAGE, requests, 1, device, TRITON)
    pages = np.random.default_rng(0).permutation(state.host_pages.size).astype(np.int32).reshape(requests, -1)
    state.rows.pages.copy_(torch.from_numpy(pages))
    state.inputs.positions.fill_(context - 1)
    backend = AbsorbedTriton(HeadShape(heads, 1, RANK), PAGE, state.rows, state.inputs, state.words)
    each = np.arange(requests, dtype=np.int32)
    entries = Entries(each, np.full_like(each, context - 1), np.ones_like(each), each)
    attend = backend.plan(entries, pages, requests, state.write)
    state.flush()
    pool = torch.randn(pages.size, layers, 1, 1, PAGE, WIDTH, dtype=dtype, device=device)
    q = torch.randn(requests, heads, WIDTH, dtype=dtype, device=device)
    return lambda: [attend(q, cache, Softmax(192**-0.5)) for cache in pool.unbind(1)]


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--heads", type=int, nargs="+", default=[128, 16], help="On one rank.")
    parser.add_argument("--requests", type=int, nargs="+", default=[1, 32, 128])
    parser.add_argument("--context", type=int, nargs="+", default=[1024, 8192])
    args = parser.parse_args()
    if not torch.cuda.is_available():
        parser.error("this needs a GPU")
    device, dtype = torch.device("cuda", 0), torch.bfloat16
    ceilings = measure_ceilings(device, dtype)
    print(
        f"{torch.cuda.get_device_name()}: {ceilings.bytes_a_second / 1e12:.2f} TB/s in a copy, "
        f"{ceilings.flops / 1e12:.0f} TFLOP/s in a matrix product\n"
    )
    print("| Heads | Requests | Context | Time | Memory limit | Compute limit | Of the limit |")
    print("|---|---|---|---|---|---|---|")
    for heads, requests, context in itertools.product(args.heads, args.requests, args.context):
        layers = -(-UNCACHED_BYTES // (requests * context * WIDTH * dtype.itemsize))
        seconds = (
            do_bench_cudagraph(decode_step(heads, requests, context, layers, dtype, device)) / 1e3 / layers
        )
        least = limits(heads, requests * context, dtype.itemsize, ceilings)
        times = " | ".join(f"{time * 1e6:.1f} us" for time in (seconds, *least))
        print(f"| {heads} | {requests} | {context} | {times} | {max(least) / seconds:.0%} |")


if __name__ == "__main__":
    main()
