"""The forward pass of a step: replayed from CUDA graphs where it can be, and run op by op otherwise.

A step is padded to the next captured size. The body is captured by tokens and the head by entries, so a mixed
step costs two replays and computes logits only for its entries.
"""

import bisect
from collections.abc import Callable

import torch
from torch import Tensor

from tandem.layers.attention import Attend, Batch
from tandem.models.base import Model
from tandem.runner.state import DeviceState
from tandem_kernels.rows import Inputs

# Past the last size, launching op by op is hidden behind the step that is running.
SIZES = [1, 2, 4, 8, 16, 24, 32, *range(48, 128, 16), *range(128, 256, 32), *range(256, 1024, 64)]
SIZES += range(1024, 2049, 128)


def sizes_up_to(most: int) -> list[int]:
    """The sizes that cover 1 to `most`, as far as graphs go."""
    return [size for size in SIZES if size < most] + ([most] if most <= SIZES[-1] else [])


class Forward:
    def __init__(self, model: Model, state: DeviceState, caches: tuple[Tensor, ...]) -> None:
        self._model, self._state, self._caches = model, state, caches
        self._token_sizes: list[int] = []
        self._entry_sizes: list[int] = []
        self._bodies: dict[tuple[Attend, int], torch.cuda.CUDAGraph] = {}
        self._heads: dict[int, torch.cuda.CUDAGraph] = {}
        self.kept: list[Tensor] = []  # from body to head
        self._logits = torch.empty(0)

    def padded(self, tokens: int) -> int:
        return _next_size(self._token_sizes, tokens)

    def inputs(self, tokens: int) -> Inputs:
        return Inputs(*(column[..., :tokens] for column in self._state.inputs[:3]))

    def body(self, attend: Attend, tokens: int) -> list[Tensor]:
        """Returns the body's result for each entry's last token, good until `head`. `tokens` is padded."""
        if body := self._bodies.get((attend, tokens)):
            body.replay()
        else:
            self.whole_body(attend, tokens)
        return self.kept

    def whole_body(self, attend: Attend, tokens: int) -> tuple[Tensor, ...]:
        """The same op by op, which returns the result for every token: a graph keeps none of that."""
        results = self._model.body(Batch(self.inputs(tokens), self._caches, attend))
        last = self._state.last
        self.kept = self.kept or [result.new_zeros(len(last), *result.shape[1:]) for result in results]
        for result, kept in zip(results, self.kept, strict=True):
            torch.index_select(result, 0, last[:tokens], out=kept[:tokens])
        return results

    def head(self, entries: int) -> Tensor:
        """Logits [entries, vocabulary], good until the next call."""
        padded = _next_size(self._entry_sizes, entries)
        if head := self._heads.get(padded):
            head.replay()
            return self._logits[:entries]
        return self._head(padded)[:entries]

    def drop_graphs(self) -> None:
        self._token_sizes, self._entry_sizes, self._bodies, self._heads = [], [], {}, {}
        self._logits = torch.empty(0)

    def capture(
        self,
        replayable: dict[Attend, int],
        step_tokens: int,
        graph_tokens: int,
        progress: Callable[[float], None],
    ) -> None:
        """Call it after a step has run, with an empty plan and inputs that are all padding.

        No body of more than `graph_tokens` is captured.
        """
        rows = len(self._state.last)
        self._token_sizes = sizes_up_to(min(step_tokens, graph_tokens))
        if self.kept:  # a stage before the last has no head
            self._entry_sizes = sizes_up_to(min(rows, step_tokens))
            self._logits = self._head(self._entry_sizes[-1])
        pool = torch.cuda.graph_pool_handle()

        def captured(run: Callable[..., object], *arguments: object) -> torch.cuda.CUDAGraph:
            graph = torch.cuda.CUDAGraph()
            run(*arguments)  # compiles and loads its kernels
            graph.capture_begin(pool, capture_error_mode="thread_local")
            run(*arguments)
            graph.capture_end()
            return graph

        # The largest go first, so that the others reuse their memory.
        for done, size in enumerate(reversed(self._token_sizes)):
            progress(done / len(self._token_sizes))
            for attend, most in replayable.items():
                if size <= self.padded(most):
                    self._bodies[attend, size] = captured(self.whole_body, attend, size)
        for size in reversed(self._entry_sizes):
            self._heads[size] = captured(lambda n: self._head(n, self._logits[:n]), size)

    def _head(self, entries: int, out: Tensor | None = None) -> Tensor:
        return self._model.head(*(kept[:entries] for kept in self.kept), out=out)


def _next_size(sizes: list[int], n: int) -> int:
    at = bisect.bisect_left(sizes, n)
    return sizes[at] if at < len(sizes) else n
