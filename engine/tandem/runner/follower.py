"""A rank with no scheduler: it runs its part of the model for each step that its leader sends."""

from collections.abc import Callable
from typing import NoReturn

import numpy as np

from tandem.layers.backends.base import Ints
from tandem.layers.parts import Parts
from tandem.models.base import Model
from tandem.parallel.link import Link
from tandem.parallel.messages import Head, Order, Score, Show, Verified
from tandem.protocol.media import Media
from tandem.protocol.messages import Sampling
from tandem.runner.planner import Planner
from tandem.runner.stages.base import upload
from tandem.scheduler.step import Admission, Step


class Follower:
    def __init__(self, model: Model, parts: Parts, planner: Planner, step_tokens: int, leader: Link) -> None:
        self._model, self._parts, self._planner, self._leader = model, parts, planner, leader
        self._step_tokens = step_tokens
        self._shown: dict[int, tuple[Media, ...]] = {}  # by row

    def follow(self, progress: Callable[[str], None]) -> NoReturn:
        parts = self._parts
        while True:
            work = self._leader.work.get()
            if isinstance(work, Order):
                self._step(work)
            elif isinstance(work, Show):
                self._shown[work.row] = work.media
            elif isinstance(work, Head):
                self._planner.head(work.entries)
            elif isinstance(work, Verified):
                parts.ranks.tensor.broadcast_(self._planner.state.rows.computed)
                if (leaves := self._planner.leaves) and work.trees:
                    parts.ranks.tensor.broadcast_(leaves.moves)
                    leaves.keep(work.trees)
            elif isinstance(work, Score):
                self._model.head(parts.ranks.tensor.broadcast_(parts.empty(work.rows, self._model.width)))
            else:
                self._planner.capture(self._step_tokens, progress)

    def _step(self, order: Order) -> None:
        ranks, forward = self._parts.ranks, self._planner.forward
        admissions = [
            Admission(row, b"", 0, computed, Sampling(), media=self._shown.pop(row, ()), slot=slot)
            for row, computed, slot in order.admissions
        ]
        step = Step(admissions, order.pages, order.rows, order.starts, order.counts)
        step.draft, step.drafted, step.leaves = order.draft, order.drafted, order.leaves
        self._planner.experts.between_steps()
        attend, padded, firsts = self._planner.begin(step, order.least_tokens)
        if order.tokens and ranks.is_first_stage:
            tokens = _in_step_order(np.frombuffer(order.tokens, "<i4"), order.counts, firsts)
            forward.inputs(len(tokens)).tokens.copy_(upload(tokens, self._parts.device, np.int32))
        forward.body(attend, padded)


def _in_step_order(tokens: Ints, counts: list[int], firsts: Ints) -> Ints:
    """From entry after entry, to each entry's tokens at its first index."""
    moves = np.repeat(firsts - (np.cumsum(counts) - counts), counts)
    placed = np.empty_like(tokens)
    placed[np.arange(len(tokens)) + moves] = tokens
    return placed
