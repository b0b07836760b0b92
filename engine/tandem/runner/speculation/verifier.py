"""Verifying drafts, with no wait on the host.

Each position is sampled as it would be without them: from the model's logits, with that position's noise.
A draft is accepted if it is the token drawn. So a stream's tokens do not depend on its drafts at all.
"""

from collections.abc import Callable

import torch
from torch import Tensor

from tandem.runner.sampler import Sampler
from tandem.runner.speculation.drafters import Drafter
from tandem.runner.speculation.leaves import Leaves
from tandem.runner.stages.base import download
from tandem.runner.state import DeviceState
from tandem.scheduler.step import Step
from tandem_kernels.suite import Suite


class Verifier(Sampler):
    def __init__(self, state: DeviceState, kernels: Suite, drafter: Drafter, leaves: Leaves | None) -> None:
        super().__init__(state, kernels)
        self._drafter, self._leaves = drafter, leaves
        self._step, self._drafted = Step(), state.entries[:0]  # a step is sampled before the next begins

    def propose(self, step: Step) -> None:
        self._step, self._drafted = step, self._state.entries[len(step.rows) :][: len(step.drafted)]
        self._drafter.propose(step, self._drafted)

    def fetch_drafts(self) -> Callable[[], list[int]]:
        state, step = self._state, self._step
        if not step.drafted:
            return list
        drafts = download(state.inputs.tokens.index_select(0, state.last[len(step.rows) : step.draws]))
        copied = torch.cuda.current_stream().record_event() if state.last.is_cuda else None

        def read() -> list[int]:
            if copied:
                copied.synchronize()
            return drafts.tolist()

        return read

    def draw(self, logits: Tensor, out: Tensor) -> None:
        """In rounds, one for each depth, so that penalties count the tokens of the rounds before."""
        state, step, drafted = self._state, self._step, self._drafted
        super().draw(logits[: len(step.rows)], out)
        for depth in range(step.depth):
            at = len(step.rows) + depth * len(drafted)
            self._kernels.judge_drafts(state.rows, drafted, state.inputs.tokens, depth + 1, out[at:])
            self._kernels.sample(logits[at : at + len(drafted)], state.rows, drafted, out[at:])
        if self._leaves and step.leaves:
            self._draw_after_leaves(self._leaves, logits, out[len(step.rows) + step.depth * len(drafted) :])
        self._drafter.follow(step)

    def _draw_after_leaves(self, leaves: Leaves, logits: Tensor, out: Tensor) -> None:
        state, step, drafted = self._state, self._step, self._drafted
        moves = leaves.moves[: len(drafted)]
        self._kernels.judge_leaves(state.rows, drafted, state.inputs, step.depth, step.leaves, moves, out)
        by_draft = logits[len(step.rows) :].unflatten(0, (step.draft, -1))
        streams = torch.arange(len(drafted), device=logits.device)
        # A stream that drew no leaf gets some logits too, and is left alone.
        self._kernels.sample(by_draft[moves[:, 0] - drafted[:, 1] - 1, streams], state.rows, drafted, out)
        leaves.keep(len(drafted))
        self._drafter.take_leaves(moves)

    def capture(self, step_tokens: int, progress: Callable[[str], None]) -> None:
        # With an odd vocabulary, a later round's logits are unaligned, which takes a kernel of its own.
        # Timing the drafts loads it for the model's type, and this for the logits that a stage has widened.
        state = self._state
        widened = torch.zeros_like(state.rows.seen[:2], dtype=torch.float32)
        super().draw(widened[1:], torch.zeros_like(state.last))
        self._drafter.capture(step_tokens, progress)

    def drop_graphs(self) -> None:
        self._drafter.drop_graphs()
