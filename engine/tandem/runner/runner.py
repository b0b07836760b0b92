"""Runs steps on the device, and never waits for one to launch the next."""

import itertools
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from tandem.layers.backends.base import Backend, Entries
from tandem.protocol.options import Options
from tandem.protocol.status import Capacity
from tandem.runner.forward import Forward
from tandem.runner.state import DeviceState
from tandem.scheduler.request import Request
from tandem.scheduler.step import Step
from tandem.scheduler.task import InvalidRequest, Task
from tandem_kernels.suite import Suite


class Launched(NamedTuple):
    """A step on its way. Read it before the second step after it is launched."""

    sampled: Tensor  # [entries], in host memory
    ended: torch.cuda.Event | None

    @property
    def unsampled(self) -> bool:
        return False

    def sample(self) -> None:
        """It was launched with the forward."""

    def results(self) -> tuple[()]:
        return ()

    def done(self) -> bool:
        return self.ended is None or self.ended.query()

    def tokens(self) -> list[int]:
        """One for each entry, meaningless where the entry has known tokens left to compute."""
        if self.ended:
            self.ended.synchronize()
        return self.sampled.tolist()


class Runner:
    def __init__(
        self,
        capacity: Capacity,
        pool: Tensor,
        state: DeviceState,
        backend: Backend,
        forward: Forward,
        kernels: Suite,
    ) -> None:
        """pool: [pages, layers, 2, kv heads, page_size, head_dim]."""
        self.capacity = capacity
        self.pages = pool.flatten(1).view(torch.uint8)  # [pages, bytes]: all that a tier needs to know
        self.stream = torch.cuda.current_stream() if pool.is_cuda else None
        self._state, self._backend, self._forward, self._kernels = state, backend, forward, kernels
        results = torch.zeros(
            3, -(-capacity.max_running // 4) * 4, dtype=torch.int32, pin_memory=pool.is_cuda
        )
        self._results = itertools.cycle(
            [(out, torch.cuda.Event() if pool.is_cuda else None) for out in results]
        )

    def prepare(self, request: Request, options: Options) -> Task:
        raise InvalidRequest("this worker takes no options")

    def launch(self, step: Step) -> Launched:
        return self.sample(self.forward(step))

    def forward(self, step: Step) -> Tensor:
        """Returns logits [entries, vocabulary], good until the next step."""
        state = self._state
        for admission in step.admissions:
            state.admit(admission)
        for row, first, pages in step.pages:
            state.add_pages(row, first, pages)

        rows, starts, counts = np.array([step.rows, step.starts, step.counts], np.int32)
        order = np.argsort(-counts, kind="stable")
        ends = np.cumsum(counts[order], dtype=np.int32)
        entries = Entries(rows[order], starts[order], counts[order], ends - counts[order])
        used = int(ends[-1])
        padded = self._forward.padded(used)

        table = np.empty((len(rows), 3), np.int32)
        table[:, 0], table[order, 1], table[:, 2] = rows, entries.firsts, counts
        last = np.zeros(min(padded, len(state.last)), np.int32)
        last[order] = ends - 1
        state.write(state.entries, table.ravel())
        state.write(state.last, last)
        attend = self._backend.plan(entries, state.host_pages, padded, state.write)
        state.flush()

        inputs = self._forward.inputs(padded)
        self._kernels.gather_inputs(
            state.rows, state.entries[: len(rows)], self.capacity.page_size, inputs, used
        )
        return self._forward(attend, padded, len(rows))[: len(rows)]

    def sample(self, logits: Tensor) -> Launched:
        """End the step that `forward` began."""
        out, ended = next(self._results)
        entries = logits.shape[0]
        self._kernels.sample(logits, self._state.rows, self._state.entries[:entries], out)
        if ended:
            ended.record()
        return Launched(out[:entries], ended)
