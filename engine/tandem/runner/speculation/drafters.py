"""What proposes drafts: a stream's own text, a small model, or a head that reads the model's states.

A drafter's keys and values lie in the same pages as the model's, so they follow a request through the cache,
the tiers and transfers. Nothing that a drafter does can change a stream's tokens, only its speed.
"""

from collections.abc import Callable, Iterator
from itertools import islice

import numpy as np
import torch
from torch import Tensor

from tandem.runner.planner import Planner
from tandem.runner.speculation.backlog import Backlog, Span, passes
from tandem.runner.speculation.fitting import FittedHead
from tandem.runner.state import DeviceState
from tandem.scheduler.step import Step
from tandem_kernels import sampling
from tandem_kernels.suite import Suite


class Drafter:
    def propose(self, step: Step, drafted: Tensor) -> None:
        """Before every step: write `step.draft` tokens after the known ones of the rows in `drafted`."""
        raise NotImplementedError

    def take_leaves(self, moves: Tensor) -> None:
        """Before `follow`, in a step of trees. See `Leaves.moves`."""

    def follow(self, step: Step) -> None:
        """After every step's sampling."""

    def capture(self, step_tokens: int, progress: Callable[[str], None]) -> None:
        pass

    def drop_graphs(self) -> None:
        pass


class Repeater(Drafter):
    def __init__(self, state: DeviceState, kernels: Suite) -> None:
        self._rows, self._repeat = state.rows, kernels.repeat_drafts
        state.holds_cached_tokens = True

    def propose(self, step: Step, drafted: Tensor) -> None:
        if step.drafted:
            self._repeat(self._rows, drafted, step.draft)


class ModelDrafter(Drafter):
    """Draws with the stream's own filters and noise, so it picks the model's token wherever they agree."""

    def __init__(self, target: DeviceState, planner: Planner) -> None:
        """`planner` is the drafter's own. Its rows have the target's tokens and pages."""
        self._target, self._planner, self._own = target.rows, planner, planner.state.rows
        self._starts = torch.zeros_like(self._own.computed)  # of each row, in the current step
        self._drawn = torch.zeros_like(self._starts)
        self._drawing = self._own._replace(tokens=target.rows.tokens, computed=self._own.known)
        # With no penalties, which would count the drafts as seen.
        self._own.sampling[:] = torch.frombuffer(bytearray(sampling.pack(0, 0)), dtype=torch.int32)

    def propose(self, step: Step, drafted: Tensor) -> None:
        own, target = self._own, self._target
        self._starts.copy_(target.computed)
        if not step.drafted:
            return
        own.known.copy_(target.known)
        own.computed.copy_(target.computed)
        own.sampling[:, : sampling.FILTER_WORDS] = target.sampling[:, : sampling.FILTER_WORDS]
        leaves = []
        for logits in islice(self._logits(step, drafted), step.depth):
            self._planner.kernels.sample(logits, self._drawing, drafted, self._drawn)
            if step.leaves:  # the likeliest of the other tokens
                others = logits.scatter_(1, self._drawn[: len(logits), None].long(), -torch.inf)
                leaves.append(others.topk(step.leaves).indices)
        if leaves:
            rows, after = drafted[:, :1], torch.arange(step.depth, step.draft, device=drafted.device)
            target.tokens[rows, target.known[rows] + after] = torch.cat(leaves, 1).int()

    def capture(self, step_tokens: int, progress: Callable[[str], None]) -> None:
        self._planner.capture(step_tokens, progress)

    def drop_graphs(self) -> None:
        self._planner.forward.drop_graphs()

    def _logits(self, step: Step, drafted: Tensor) -> Iterator[Tensor]:
        """Of one pass after another. The plan for the last serves them all, as its starts are bounds."""
        planner, count = self._planner, len(drafted)
        rows = [step.rows[entry] for entry in step.drafted]
        starts = [step.starts[entry] + step.depth - 1 for entry in step.drafted]
        attend, padded, _ = planner.begin(Step(rows=rows, starts=starts, counts=[1] * count))
        while True:
            planner.forward.body(attend, padded)
            yield planner.head(count)
            planner.gather(count, padded, count)


class SmallModelDrafter(ModelDrafter):
    """It needs only tokens, which stay in the rows, so it computes them as late as it may."""

    def __init__(self, target: DeviceState, planner: Planner, step_tokens: int) -> None:
        super().__init__(target, planner)
        self._backlog, self._step_tokens = Backlog(planner.page_size), step_tokens

    def propose(self, step: Step, drafted: Tensor) -> None:
        self._compute(self._backlog.before(step))
        super().propose(step, drafted)

    def follow(self, step: Step) -> None:
        if spans := self._backlog.after(step):
            self._own.computed.copy_(self._starts)
            self._compute(spans)

    def _compute(self, spans: list[Span]) -> None:
        planner = self._planner
        for span in spans:
            if span.late:
                planner.state.write(self._own.computed, np.array([span.start], np.int32), span.row)
        for each in passes(spans, self._step_tokens):
            attend, padded, _ = planner.begin(each)
            planner.forward.body(attend, padded)


class HeadDrafter(ModelDrafter):
    """At each position, a head takes the model's state there and the token after it.

    So following a step ends where the next draft begins, and each row keeps that result.
    """

    def __init__(self, target: DeviceState, planner: Planner, head: FittedHead) -> None:
        super().__init__(target, planner)
        self._head = head
        self._by_row: list[Tensor] = []

    def take_leaves(self, moves: Tensor) -> None:
        self._head.move_states(moves)

    def follow(self, step: Step) -> None:
        """The model's states are gone after the step, so it cannot wait."""
        self._own.computed.copy_(self._starts)
        attend, padded, _ = self._planner.begin(Step(rows=step.rows, starts=step.starts, counts=step.counts))
        if step.drafted:
            self._keep_last_accepted(step)
        self._planner.forward.body(attend, padded)
        kept, rows = self._planner.forward.kept, self._planner.state.entries[: len(step.rows), 0].long()
        self._by_row = self._by_row or [torch.zeros_like(result) for result in kept]
        for by_row, result in zip(self._by_row, kept, strict=True):
            by_row.index_copy_(0, rows, result[: len(rows)])

    def _keep_last_accepted(self, step: Step) -> None:
        """Have the pass keep its result for that token, and not for the last draft."""
        state = self._planner.state
        rows, firsts, counts = state.entries[: len(step.rows)].unbind(1)
        within = (self._target.known - self._starts - 2).index_select(0, rows).clamp_(min=0)
        torch.add(firsts, within.minimum(counts - 1), out=state.last[: len(rows)])

    def _logits(self, step: Step, drafted: Tensor) -> Iterator[Tensor]:
        kept = [result[: len(drafted)] for result in self._planner.forward.kept]
        for by_row, result in zip(self._by_row, kept, strict=True):
            torch.index_select(by_row, 0, drafted[:, 0], out=result)
        yield self._planner.head(len(drafted))
        passes = super()._logits(step, drafted)
        while True:
            self._head.carry(kept[0])  # which `head` has finished in place
            yield next(passes)
