"""A draft tree's leaves: further guesses for the positions of its chain, with nothing drafted after them.

A leaf lies in the step and in the pages after the chain, so its place is higher than its position, by its
lift. It sees the keys before its position, and its own. When the model draws a leaf, the leaf's keys and
values move down to its position, and its logits give one more token.
"""

import numpy as np
import torch
from torch import Tensor

from tandem.layers.backends.base import Ints
from tandem.runner.state import DeviceState
from tandem.scheduler.step import Step
from tandem_kernels.cache import copy_slots


class Leaves:
    def __init__(self, state: DeviceState, pool: Tensor) -> None:
        """pool: [pages, layers, ...], this rank's."""
        assert state.inputs.lifts is not None
        self._state, self._lifts, self._pool = state, state.inputs.lifts, pool
        # For each drafted entry, two of the step's tokens: the leaf that was drawn, and the chain's token
        # in whose place. If none was, both are the entry's first.
        self.moves = torch.zeros(len(state.last), 2, dtype=torch.int32, device=pool.device)

    def plan(self, step: Step, firsts: Ints, padded: int) -> None:
        """`firsts` has each entry's first token in the step."""
        lifts = np.zeros(padded, np.int32)
        if step.leaves:
            leaf = np.arange(step.depth * step.leaves)
            lifts[firsts[step.drafted, None] + 1 + step.depth + leaf] = (
                step.depth + leaf - leaf // step.leaves
            )
        self._state.write(self._lifts, lifts)

    def lower(self, padded: int) -> None:
        """Turn the places that were gathered into positions."""
        self._state.inputs.positions[:padded] -= self._lifts[:padded]

    def keep(self, streams: int) -> None:
        slots = self._state.inputs.slots[:, self.moves[:streams].T]
        copy_slots(self._pool, slots[:, 0].flatten(), slots[:, 1].flatten())
