"""The least time that a step can take on this device: by its memory, or by its arithmetic."""

import math
import time
from collections.abc import Callable
from typing import NamedTuple

import torch

from tandem.layers.latent import LatentAttention
from tandem.layers.parts import Parts


class Ceilings(NamedTuple):
    bytes_a_second: float
    flops: float


class Limit(NamedTuple):
    seconds: float
    bound: str  # "memory" or "compute"


def measure_ceilings(device: torch.device, dtype: torch.dtype) -> Ceilings:
    """From a large copy, counting bytes read and written, and a large matrix product."""
    side = 8192 if device.type == "cuda" else 1024
    source, target = torch.ones(2, side << 16, dtype=torch.uint8, device=device)
    matrix = torch.randn(side, side, device=device).to(dtype)

    def best(work: Callable[[], object]) -> float:
        times = []
        for _ in range(4):
            start = time.perf_counter()
            for _ in range(5):
                work()
            if device.type == "cuda":
                torch.cuda.synchronize()
            times.append((time.perf_counter() - start) / 5)
        return min(times)

    return Ceilings(
        2 * source.nbytes / best(lambda: target.copy_(source)),
        2 * side**3 / best(lambda: matrix @ matrix.t()),
    )


def step_limit(parts: Parts, ceilings: Ceilings, batch: int, start: int, count: int) -> Limit:
    """For `batch` requests that each compute `count` tokens from position `start`, and sample one."""
    moved = sum(linear.weight_bytes for linear in parts.linears)
    flops = 0.0
    for linear in parts.linears:
        flops += 2 * batch * (1 if linear is parts.head else count) * math.prod(linear.product.weight.shape)
    for mixture in parts.mixtures:
        rule, shares, routed = mixture.router.rule, mixture.shares, mixture.layout.experts
        touched = routed * (1 - (1 - rule.chosen / routed) ** (batch * count))  # under even routing
        each = sum(tensor[0].nbytes for tensor in mixture.experts.tensors)
        moved += int((touched + rule.shared) * each) + mixture.router.weight.nbytes
        flops += 2 * batch * count * shares.hidden * (3 * shares.inner * (rule.chosen + rule.shared) + routed)
    for layer in parts.attentions:
        heads, _, head_dim = layer.shape
        keys = min(start + (count + 1) / 2, layer.softmax.window or start + count)
        moved += batch * math.prod(layer.cache_shape) * parts.dtype.itemsize * int(max(keys, count))
        width = 2 * head_dim  # of a key and a value
        if isinstance(layer, LatentAttention):  # absorbed for a decode, and expanded for a prompt
            _, rank, plain, turned, value = layer.latent_shape
            width = turned + (2 * rank if count == 1 else plain + value)
            moved += heads * (plain + value) * rank * parts.dtype.itemsize
            flops += 2 * batch * count * heads * (plain + value) * rank
        flops += 2 * batch * count * keys * heads * width
    return max(Limit(moved / ceilings.bytes_a_second, "memory"), Limit(flops / ceilings.flops, "compute"))
