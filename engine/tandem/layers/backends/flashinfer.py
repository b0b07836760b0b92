"""FlashInfer for long prompt chunks (FlashAttention 3 on Hopper), and Triton for the rest of the step.

FlashInfer is the faster on long chunks, but plans on the host, so its steps are not replayed from graphs. It
takes the steps that are long enough to hide that.
"""

import itertools
import math
from collections.abc import Collection, Iterable
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from tandem.layers.attention import Attend, HeadShape
from tandem.layers.backends.base import Entries, Ints, Write
from tandem.layers.backends.triton import TritonBackend
from tandem_kernels.attention import Softmax
from tandem_kernels.launch import processors

HEAD_DIMS = (64, 128, 256)
DTYPES = (torch.bfloat16, torch.float16)
LONG_CHUNK = 128  # tokens
# A step is long with more than so many tokens, or so many (token, key) pairs in its long chunks.
LONG_STEP_TOKENS, LONG_STEP_PAIRS = 2048, 2_000_000


class Kind(NamedTuple):
    """What of a layer's softmax is fixed in a plan."""

    window: int | None = None
    cap: float | None = None
    chunked: bool = False
    table_at: int = 0

    @property
    def slides(self) -> bool:
        return bool(self.window) and not self.chunked


def kind_of(softmax: Softmax, context: int) -> Kind:
    if (softmax.window or context) >= context:
        return Kind(cap=softmax.cap, table_at=softmax.table_at)
    return Kind(softmax.window, softmax.cap, softmax.chunked, softmax.table_at)


def build(
    capability: int,
    dtypes: Iterable[torch.dtype],
    head_dims: Iterable[int],
    kinds: Collection[Kind] = (Kind(),),
) -> None:
    """Compile the kernels into FlashInfer's cache. It needs nvcc, and no GPU."""
    from flashinfer.jit import gen_batch_prefill_module

    for dtype, dim, kind in itertools.product(dtypes, head_dims, kinds):
        spec = gen_batch_prefill_module(
            generation(capability), dtype, dtype, dtype, torch.int32, dim, dim, 0,
            kind.slides, bool(kind.cap), False,
        )  # fmt: skip
        if not spec.is_aot:
            spec.build(verbose=False)


def generation(capability: int) -> str:
    return "fa3" if capability == 9 else "fa2"


class FlashInferBackend:
    def __init__(
        self,
        rest: TritonBackend,
        shape: HeadShape,
        page_size: int,
        dtype: torch.dtype,
        device: torch.device,
        kinds: Collection[Kind] = (Kind(),),
        context: int = 1 << 31,
    ) -> None:
        """`kinds` are those of the model's layers, for requests of up to `context` tokens."""
        from flashinfer import BatchPrefillWithPagedKVCacheWrapper

        self.replayable = rest.replayable
        self._rest, self._shape, self._page_size, self._dtype = rest, shape, page_size, dtype
        # Before Hopper it cuts long contexts, into at most two tiles of 128 queries for each processor.
        partials = shape.heads * (2 * processors(device) // shape.kv_heads + 1) * 128
        workspace = torch.empty(partials * (shape.head_dim + 2) * 4, dtype=torch.uint8, device=device)
        self._context, backend = context, generation(torch.cuda.get_device_capability(device)[0])
        # A wrapper copies each plan from one pinned buffer, some time after `plan` returns. So take turns,
        # and never plan in a wrapper before its last copy has run.
        self._turns = itertools.cycle(
            [
                (
                    {
                        kind: BatchPrefillWithPagedKVCacheWrapper(workspace, "HND", backend=backend)
                        for kind in kinds
                    },
                    torch.cuda.Event(),
                )
                for _ in range(2)
            ]
        )

    def plan(self, entries: Entries, pages: Ints, padded: int, write: Write) -> Attend:
        chunks = int(np.count_nonzero(entries.counts >= LONG_CHUNK))
        long = entries.where(slice(chunks))
        pairs = (long.counts * (long.starts + long.counts / 2)).sum() if chunks else 0
        if not chunks or (padded <= LONG_STEP_TOKENS and pairs <= LONG_STEP_PAIRS):
            return self._rest.plan(entries, pages, padded, write)
        return self.plan_long(long, entries.where(slice(chunks, None)), pages, padded, write)

    def plan_long(self, long: Entries, short: Entries, pages: Ints, padded: int, write: Write) -> Attend:
        """FlashInfer takes `long`, whose tokens come first in the step."""
        tokens, (wrappers, copied) = int(long.counts.sum()), next(self._turns)
        copied.synchronize()
        for kind, wrapper in wrappers.items():
            self._plan_in(wrapper, kind, long, pages)
        copied.record()
        attend_short = self._rest.plan(short, pages, padded, write) if len(short.rows) else None

        def attend(q: Tensor, cache: Tensor, softmax: Softmax) -> Tensor:
            out = attend_short(q, cache, softmax) if attend_short else q.new_empty(q.shape)
            # The plan holds the usual scale, and `q_scale` multiplies it.
            result = wrappers[kind_of(softmax, self._context)].run(
                q[:tokens],
                cache,
                out=out[:tokens],
                q_scale=softmax.scale * q.shape[2] ** 0.5,
                return_lse=softmax.sinks is not None,
                enable_pdl=False,
            )
            if softmax.sinks is not None:  # a sink takes its share of the weight; the sum's log is to base 2
                out[:tokens].mul_(torch.sigmoid(result[1] * math.log(2) - softmax.sinks)[..., None])
            return out

        return attend

    def _plan_in(self, wrapper: Any, kind: Kind, long: Entries, pages: Ints) -> None:
        skipped = np.zeros_like(long.rows)  # pages
        if kind.chunked:
            assert kind.window
            long = within_windows(long, kind.window)
            skipped = long.starts // kind.window * kind.window // self._page_size
        elif kind.window:
            skipped = np.maximum(0, long.starts - kind.window + 1) // self._page_size
        ends, pages = long.starts + long.counts, pages[:, kind.table_at :]
        held = -(-ends // self._page_size)
        wrapper.plan(
            _pinned(np.append(long.firsts, long.counts.sum())),
            _pinned(np.append(0, np.cumsum(held - skipped))),
            _pinned(
                np.concatenate([pages[row, a:b] for row, a, b in zip(long.rows, skipped, held, strict=True)])
            ),
            _pinned(ends - (held - 1) * self._page_size),
            *self._shape,
            self._page_size,
            causal=True,
            window_left=kind.window - 1 if kind.window and kind.slides else -1,
            logits_soft_cap=kind.cap,
            q_data_type=self._dtype,
        )


def within_windows(entries: Entries, window: int) -> Entries:
    """Cut entries at the multiples of `window`. Each piece is then a request whose keys start at one."""
    pieces = []
    for row, start, count, first in zip(*(column.tolist() for column in entries), strict=True):
        edges = [start, *range(start - start % window + window, start + count, window), start + count]
        pieces += [(row, a, b - a, first + a - start) for a, b in itertools.pairwise(edges)]
    return Entries(*np.array(pieces, np.int32).T)


def _pinned(words: np.ndarray) -> Tensor:
    """A copy from pageable memory could wait for the step that is running."""
    return torch.from_numpy(words.astype(np.int32)).pin_memory()
