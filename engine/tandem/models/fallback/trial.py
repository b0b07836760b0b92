"""A check that a model gives its own results when it is run our way, made before its weights are read.

Both runs are in fp32 on seeded weights. Those are all views of one buffer, so the check takes little memory.
"""

import inspect
import math
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from transformers import DynamicCache

from tandem.layers.attention import Batch
from tandem.layers.backends.base import Entries
from tandem.layers.backends.plain import PlainBackend
from tandem.layers.parts import Parts
from tandem.models.fallback.bridge import Unfit, skeleton, trunk_of
from tandem.models.fallback.model import Adapted
from tandem.models.fallback.trace import Trace
from tandem_kernels.rows import Inputs
from tandem_kernels.suite import TORCH

TOKENS = 8
PERIOD = 1_000_003  # of the seeded values: a prime, so that no two rows of a matrix are equal
TOLERANCE = 1e-3


class _SeededParts(Parts):
    def __init__(self, device: torch.device, largest: int, width: int) -> None:
        super().__init__(device, torch.float32, TORCH)
        self._generator = torch.Generator().manual_seed(0)
        values = (torch.randn(PERIOD, generator=self._generator) * width**-0.5).to(device)
        self._values = values.repeat(largest // PERIOD + 2)

    def empty(self, *shape: int) -> Tensor:
        if len(shape) < 2:
            return (0.5 + 0.3 * torch.randn(shape, generator=self._generator)).to(self.device)
        first = 64 * int(torch.randint(PERIOD // 64, (), generator=self._generator))
        return self._values[first : first + math.prod(shape)].view(shape)


def check(kind: Any, config: Any, trace: Trace, context: int, device: torch.device) -> None:
    own = skeleton(kind, config, torch.float32, device, "eager", "eager")
    parts = _SeededParts(device, max(weight.numel() for weight in own.parameters()), trace.width)
    ours = Adapted(kind, config, trace, parts, [], "eager")
    weights = own.state_dict(keep_vars=True)
    seeded = {id(weights[name]): nn.Parameter(target, False) for name, target in parts.targets.items()}
    own.load_state_dict({name: seeded[id(weight)] for name, weight in weights.items()}, assign=True)

    for name, target in parts.targets.items():
        if name.endswith("bias"):  # or they would drown what tells tokens apart
            target.mul_(trace.width**-0.5)

    count = min(TOKENS, context)
    tokens = torch.arange(1, count + 1, device=device) * 37 % min(trace.vocab_size, config.vocab_size)
    batch, exact, found = _batch(tokens, trace, context), _watch_layers(own), _watch_layers(ours.module)
    with torch.no_grad():
        exact.append(own(input_ids=tokens[None], use_cache=False).logits[0])

    def agrees(**more: Any) -> bool:
        found.clear()
        found.append(ours.head(*ours.body(batch, **more)))
        return len(found) == len(exact) and all(map(_near, found, exact))

    if not agrees():
        raise Unfit(
            "a trial gave other results than its own: it mixes tokens or counts positions in its own way"
        )

    # What only changes far into a context would pass so short a trial, if it goes by the cache's length.
    class LongCache(DynamicCache):
        def get_seq_length(self, *_: Any, **__: Any) -> int:
            return context - 1

    name = "cache" if "cache" in inspect.signature(trunk_of(own).forward).parameters else "past_key_values"
    if not agrees(**{name: LongCache()}):
        raise Unfit("it takes positions from the length of its cache, not from `position_ids`")


def _watch_layers(model: nn.Module) -> list[Tensor]:
    """A list that gains each layer's result, [tokens, width]. The logits alone could hide an early error."""
    results: list[Tensor] = []

    def keep(layer: nn.Module, inputs: Any, output: Any) -> None:
        x = output[0] if isinstance(output, tuple | list) else output
        if isinstance(x, Tensor) and x.dim() == 3:
            results.append(x.flatten(0, 1).clone())

    for stack in trunk_of(model).children():
        for layer in stack if isinstance(stack, nn.ModuleList) else ():
            layer.register_forward_hook(keep)
    return results


def _batch(tokens: Tensor, trace: Trace, context: int) -> Batch:
    """One request in one page, beside padding from the far end of the context, which must change nothing."""
    count, (_, kv_heads, head_dim) = len(tokens), trace.shape
    steps = torch.arange(count, device=tokens.device)
    ids, positions, slots = (
        torch.cat([column, column.new_tensor([padding])]).int()
        for column, padding in ((tokens, 0), (steps, context - 1), (steps, -1))
    )
    inputs = Inputs(ids, positions, slots[None])
    caches = torch.zeros(len(trace.calls), 1, 2, kv_heads, count, head_dim, device=tokens.device)
    entries, pages = Entries(*np.array([[0], [0], [count], [0]], np.int32)), np.zeros((1, 1), np.int32)
    attend = PlainBackend(torch.from_numpy(pages).to(tokens.device)).plan(
        entries, pages, count + 1, lambda *_: None
    )
    return Batch(inputs, caches.unbind(), attend)


def _near(found: Tensor, exact: Tensor) -> bool:
    return bool(((found[: len(exact)] - exact).norm(dim=1) < TOLERANCE * exact.norm(dim=1)).all())
