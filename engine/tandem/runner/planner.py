"""Puts a step's changes, plan and inputs on the device."""

from collections.abc import Callable

import numpy as np
from torch import Tensor

from tandem.layers.attention import Attend
from tandem.layers.backends.base import Backend, Entries, Ints
from tandem.parallel.experts.setup import ExpertLayers
from tandem.runner.forward import Forward
from tandem.runner.sampler import Sampler
from tandem.runner.speculation.leaves import Leaves
from tandem.runner.state import DeviceState
from tandem.scheduler.step import Step
from tandem_kernels.suite import Suite


class Planner:
    def __init__(
        self,
        state: DeviceState,
        backend: Backend,
        forward: Forward,
        kernels: Suite,
        page_size: int,
        experts: ExpertLayers,
    ):
        self.state, self.backend, self.forward, self.kernels = state, backend, forward, kernels
        self.page_size, self.experts = page_size, experts
        self.sampler = Sampler(state, kernels)
        self.leaves: Leaves | None = None  # if drafts may be trees

    def begin(self, step: Step, least_tokens: int = 0) -> tuple[Attend, int, Ints]:
        """Returns the step's attention, its padded size, and the index of each entry's first token."""
        state = self.state
        for admission in step.admissions:
            state.admit(admission)
        for added in step.pages:
            state.add_pages(*added)

        rows, starts, counts = np.array([step.rows, step.starts, step.counts], np.int32)
        order = np.argsort(-counts, kind="stable")
        ends = np.cumsum(counts[order], dtype=np.int32)
        entries = Entries(rows[order], starts[order], counts[order], ends - counts[order])
        used = int(ends[-1]) if step.rows else 0
        padded = self.forward.padded(max(used, least_tokens))

        table = np.empty((len(rows), 3), np.int32)
        table[:, 0], table[order, 1], table[:, 2] = rows, entries.firsts, counts
        last = np.zeros(min(padded, len(state.last)), np.int32)
        last[order] = ends - 1
        if step.drafted:
            drafted = table[step.drafted]
            last[step.drafted] = drafted[:, 1]
            last[len(rows) : step.draws] = (drafted[:, 1] + np.arange(1, step.draft + 1)[:, None]).ravel()
            table = np.concatenate([table, drafted])
        state.write(state.entries, table.ravel())
        state.write(state.last, last)
        if self.leaves:
            self.leaves.plan(step, table[:, 1], padded)
        attend = self.backend.plan(entries, state.host_pages, padded, state.write)
        state.flush()

        self.sampler.propose(step)
        self.gather(len(rows), padded, used)
        if self.leaves and step.leaves:
            self.leaves.lower(padded)
        return attend, padded, table[: len(rows), 1]

    def gather(self, entries: int, padded: int, used: int) -> None:
        state, inputs = self.state, self.forward.inputs(padded)
        self.kernels.gather_inputs(state.rows, state.entries[:entries], self.page_size, inputs, used)

    def head(self, draws: int) -> Tensor:
        return self.forward.head(draws)

    def draw(self, logits: Tensor, out: Tensor) -> None:
        self.sampler.draw(logits, out)

    def capture(self, step_tokens: int, progress: Callable[[str], None]) -> None:
        """On a step of padding alone, which can run at any size and writes no page."""
        state = self.state
        self.backend.plan(Entries(*np.zeros((4, 0), np.int32)), state.host_pages, step_tokens, state.write)
        state.flush()
        state.last.zero_()
        state.inputs.slots.fill_(-1)
        self.forward.capture(
            self.backend.replayable,
            step_tokens,
            self.experts.graph_tokens,
            lambda share: progress(f"capturing graphs, {share:.0%}"),
        )
        self.sampler.capture(step_tokens, progress)

    def drop_graphs(self) -> None:
        self.forward.drop_graphs()
        self.sampler.drop_graphs()
