"""Which slot holds which expert, as pure functions of the load.

Every expert has a home slot, which it never leaves. Spare slots take copies of busy experts. So no move
overwrites what another reads, and none needs room on the side. Slots are numbered through all the ranks.
"""

from collections.abc import Sequence
from typing import NamedTuple

TICKETS = 16  # an expert's tokens are dealt to its slots in so many parts
WORTHWHILE = 0.98  # a new placement must bring the busiest rank's load below this share of what it is


class Layout(NamedTuple):
    experts: int
    ranks: int
    slots: int  # of each rank

    @classmethod
    def of(cls, experts: int, ranks: int, redundant: int) -> "Layout":
        """No rank has more slots than there are experts: it could not use them."""
        return cls(experts, ranks, min(experts, -(-(experts + redundant) // ranks)))

    def home(self, rank: int) -> range:
        """The experts in the rank's first slots."""
        return range(self.experts * rank // self.ranks, self.experts * (rank + 1) // self.ranks)

    def home_slots(self) -> list[int]:
        return [rank * self.slots + i for rank in range(self.ranks) for i in range(len(self.home(rank)))]

    def spare_slots(self, rank: int) -> range:
        return range(rank * self.slots + len(self.home(rank)), (rank + 1) * self.slots)


class Placement(NamedTuple):
    copies: dict[int, int]  # the expert in each spare slot that has one
    tickets: list[list[int]]  # [experts][TICKETS]: the slot that gets each part of an expert's tokens


def at_home(layout: Layout) -> Placement:
    return Placement({}, [[slot] * TICKETS for slot in layout.home_slots()])


def rank_loads(layout: Layout, placement: Placement, load: Sequence[int]) -> list[float]:
    """load: each expert's tokens."""
    loads = [0.0] * layout.ranks
    for tokens, slots in zip(load, placement.tickets, strict=True):
        for slot in slots:
            loads[slot // layout.slots] += tokens / TICKETS
    return loads


def balance(layout: Layout, load: Sequence[int], before: Placement) -> Placement:
    """A placement whose busiest rank has less of `load`, or else `before`. A copy stays where it is."""
    given = _give(layout, load)
    copies, dealt = dict(before.copies), [list[int]() for _ in load]
    for rank, taken in enumerate(given):
        spare = layout.spare_slots(rank)
        held = {copies[slot]: slot for slot in spare if slot in copies}
        free = (slot for slot in spare if before.copies.get(slot) not in taken)
        for expert, tickets in taken.items():
            slot = held[expert] if expert in held else next(free)
            copies[slot] = expert
            dealt[expert] += [slot] * tickets
    homes = layout.home_slots()
    whole = [slots + [home] * (TICKETS - len(slots)) for slots, home in zip(dealt, homes, strict=True)]
    # A stride that shares no factor with TICKETS mixes them, so that a step's few tokens are spread too.
    after = Placement(copies, [[slots[7 * i % TICKETS] for i in range(TICKETS)] for slots in whole])
    busiest = [max(rank_loads(layout, placement, load)) for placement in (before, after)]
    return after if busiest[1] < WORTHWHILE * busiest[0] else before


def _give(layout: Layout, load: Sequence[int]) -> list[dict[int, int]]:
    """For each rank, the tickets that it takes over, by expert.

    Time after time, the busiest rank gives part of a busy expert to the idlest that has a slot left.
    """
    ranks = range(layout.ranks)
    loads = [float(sum(load[expert] for expert in layout.home(rank))) for rank in ranks]
    mean, left = sum(loads) / layout.ranks, [TICKETS] * len(load)
    given: list[dict[int, int]] = [{} for _ in ranks]
    while takers := [rank for rank in ranks if len(given[rank]) < len(layout.spare_slots(rank))]:
        giver, taker = max(ranks, key=loads.__getitem__), min(takers, key=loads.__getitem__)
        gap = loads[giver] - loads[taker]
        wanted = mean - loads[taker] if loads[taker] < mean else gap / 2
        # A taker's last slot is its last chance to fill up. A giver that has slots can take load back.
        if len(given[taker]) + 1 < len(layout.spare_slots(taker)) or giver not in takers:
            wanted = min(wanted, loads[giver] - mean)
        for expert in sorted(layout.home(giver), key=lambda expert: -load[expert] * left[expert]):
            ticket = load[expert] / TICKETS
            tickets = min(left[expert], round(wanted / ticket)) if ticket else 0
            if 0 < tickets * ticket < gap:
                break
        else:
            break
        given[taker][expert] = given[taker].get(expert, 0) + tickets
        left[expert] -= tickets
        loads[giver] -= tickets * ticket
        loads[taker] += tickets * ticket
    return given
