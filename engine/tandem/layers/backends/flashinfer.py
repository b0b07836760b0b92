"""FlashInfer for long prompt chunks (FlashAttention 3 on Hopper), and Triton for the rest of the step.

FlashInfer is the faster on long chunks, but plans on the host, so its steps are not replayed from graphs. It
takes the steps that are long enough to hide that.
"""

import itertools
from collections.abc import Iterable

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


def build(capability: int, dtypes: Iterable[torch.dtype], head_dims: Iterable[int]) -> None:
    """Compile the kernels into FlashInfer's cache. It needs nvcc, and no GPU."""
    from flashinfer.jit import gen_batch_prefill_module

    for dtype, dim in itertools.product(dtypes, head_dims):
        spec = gen_batch_prefill_module(
            _generation(capability), dtype, dtype, dtype, torch.int32, dim, dim, 0, False, False, False
        )
        if not spec.is_aot:
            spec.build(verbose=False)


def _generation(capability: int) -> str:
    return "fa3" if capability == 9 else "fa2"


class FlashInferBackend:
    def __init__(
        self,
        rest: TritonBackend,
        shape: HeadShape,
        page_size: int,
        dtype: torch.dtype,
        device: torch.device,
    ) -> None:
        from flashinfer import BatchPrefillWithPagedKVCacheWrapper

        self.replayable = rest.replayable
        self._rest, self._shape, self._page_size, self._dtype = rest, shape, page_size, dtype
        # Before Hopper it cuts long contexts, into at most two tiles of 128 queries for each processor.
        partials = shape.heads * (2 * processors(device) // shape.kv_heads + 1) * 128
        workspace = torch.empty(partials * (shape.head_dim + 2) * 4, dtype=torch.uint8, device=device)
        generation = _generation(torch.cuda.get_device_capability(device)[0])
        # A wrapper copies each plan from one pinned buffer, some time after `plan` returns. So take turns,
        # and never plan in a wrapper before its last copy has run.
        self._turns = itertools.cycle(
            [
                (
                    BatchPrefillWithPagedKVCacheWrapper(workspace, "HND", backend=generation),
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
        ends, tokens = long.starts + long.counts, int(long.counts.sum())
        held = -(-ends // self._page_size)
        wrapper, copied = next(self._turns)
        copied.synchronize()
        wrapper.plan(
            _pinned(np.append(long.firsts, tokens)),
            _pinned(np.append(0, np.cumsum(held))),
            _pinned(np.concatenate([pages[row, :n] for row, n in zip(long.rows, held, strict=True)])),
            _pinned(ends - (held - 1) * self._page_size),
            *self._shape,
            self._page_size,
            causal=True,
            q_data_type=self._dtype,
        )
        copied.record()
        attend_short = self._rest.plan(short, pages, padded, write) if len(short.rows) else None

        def attend(q: Tensor, cache: Tensor, softmax: Softmax) -> Tensor:
            out = attend_short(q, cache, softmax) if attend_short else q.new_empty(q.shape)
            # The plan holds the usual scale, and `q_scale` multiplies it.
            wrapper.run(
                q[:tokens],
                cache,
                out=out[:tokens],
                q_scale=softmax.scale * q.shape[2] ** 0.5,
                enable_pdl=False,
            )
            return out

        return attend


def _pinned(words: np.ndarray) -> Tensor:
    """A copy from pageable memory could wait for the step that is running."""
    return torch.from_numpy(words.astype(np.int32)).pin_memory()
