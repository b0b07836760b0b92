"""Copies busy experts into spare slots, while the worker serves.

The ranks run the same steps and sum the same load, so each works out the same moves at the same step, and
they need no message to agree. Weights and tickets change in place, between two steps on the steps' stream,
so graphs stay valid and no token meets half an expert.
"""

from collections.abc import Sequence

import torch
import torch.distributed as dist
from torch import Tensor

from tandem.layers.experts import Mixture
from tandem.parallel.experts.placement import Placement, at_home, balance
from tandem.parallel.ranks import Group

PERIOD = 1000  # steps whose load decides a placement
LAG = 8  # steps between asking the device for the load and reading it, so that reading does not wait


def tickets_of(placement: Placement, group: Group) -> Tensor:
    """Each rank starts at another ticket, as steps of one token would otherwise all draw the first."""
    return torch.tensor(placement.tickets, dtype=torch.int32).roll(group.index, 1)


class Rebalancer:
    """One layer moves in a step, which keeps the pause between two tokens short."""

    def __init__(self, mixtures: Sequence[Mixture], load: Tensor, group: Group) -> None:
        """load: [mixtures, experts], this rank's tokens so far."""
        self.moves = 0  # copies made, on all ranks
        self._mixtures, self._load, self._group = mixtures, load, group
        self._placements = [at_home(mixture.layout) for mixture in mixtures]
        self._steps, self._period = 0, max(PERIOD, LAG + len(mixtures))
        self._counted = torch.zeros_like(load)
        self._recent = torch.zeros(load.shape, dtype=load.dtype, pin_memory=load.is_cuda)
        self._copied = torch.cuda.Event() if load.is_cuda else None

    def between_steps(self) -> None:
        self._steps += 1
        periods, step = divmod(self._steps, self._period)
        if step == 0:
            self._recent.copy_(self._group.sum_(self._load - self._counted), non_blocking=True)
            self._counted.copy_(self._load)
            if self._copied:
                self._copied.record()
        elif periods and 0 <= step - LAG < len(self._mixtures):
            if self._copied:
                self._copied.synchronize()
            self._rebalance(step - LAG)

    def _rebalance(self, index: int) -> None:
        mixture, before = self._mixtures[index], self._placements[index]
        after = self._placements[index] = balance(mixture.layout, self._recent[index].tolist(), before)
        if after is before:
            return
        homes = mixture.layout.home_slots()
        moves = [(homes[e], slot) for slot, e in sorted(after.copies.items()) if before.copies.get(slot) != e]
        self._copy(mixture, moves)
        self.moves += len(moves)
        tickets, table = tickets_of(after, self._group), mixture.router.tickets
        assert table is not None
        table.copy_(tickets.pin_memory() if table.is_cuda else tickets, non_blocking=True)

    def _copy(self, mixture: Mixture, moves: Sequence[tuple[int, int]]) -> None:
        """moves: from a slot, to a slot on another rank."""
        group, operations = self._group, []
        for move in moves:
            (giver, source), (taker, target) = (divmod(slot, mixture.layout.slots) for slot in move)
            if group.index in (giver, taker):
                gives = group.index == giver
                operation, slot, peer = (dist.isend, source, taker) if gives else (dist.irecv, target, giver)
                for tensor in mixture.experts.tensors:
                    own = tensor[slot : slot + 1].view(-1).view(torch.uint8)
                    operations.append(dist.P2POp(operation, own, group.members[peer], group.process_group))
        for work in dist.batch_isend_irecv(operations) if operations else ():
            work.wait()
