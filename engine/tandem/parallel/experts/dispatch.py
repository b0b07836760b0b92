"""How tokens get to their experts' ranks and back: the interface, and plain all-to-all.

All ranks of the group call it together with equally many tokens, and that number alone decides which
collectives run. So one rank may replay a graph while another runs op by op.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple, Protocol

import torch
import torch.distributed as dist
from torch import Tensor

from tandem.layers.expert_weights import Experts
from tandem.parallel.ranks import Group
from tandem_kernels.routing import Routes
from tandem_kernels.suite import Suite

GATHERED_TOKENS = 4096  # of all ranks together: up to here, every rank is sent every token


class Dispatch(Protocol):
    graph_tokens: int  # the most of one rank for which it never waits on the host

    def add(
        self, residual: Tensor, x: Tensor, routes: Routes, experts: Experts, meanwhile: Callable[[], None]
    ) -> None:
        """Add the weighted results for x: [tokens, hidden] to `residual`. The routes' ids are slots.

        `meanwhile` runs once, while the tokens travel, and may add to `residual` too.
        """


class Arrived(NamedTuple):
    """The tokens that a rank was sent."""

    x: Tensor  # [rows, hidden]
    scales: Tensor | None  # if x is in FP8
    routes: Routes
    first: int  # the id that this rank's first slot has in the routes
    most: int  # pairs for this rank
    usual: int


def answer(arrived: Arrived, experts: Experts, slots: int, dtype: torch.dtype, kernels: Suite) -> Tensor:
    """For each token that arrived, the weighted sum of this rank's experts: [rows, hidden]."""
    x, scales, (ids, shares), first, most, usual = arrived
    out = torch.empty_like(x, dtype=dtype)
    if len(x):
        pairs, spots = kernels.file_pairs(ids, first, slots, most, usual)
        kernels.combine(out, experts(x, pairs, scales), spots, shares, False)
    return out


class Plan(NamedTuple):
    tokens: Tensor  # those to send, rank after rank
    spots: Tensor  # [tokens, ranks]: where among them each token goes to each rank, or -1
    sent: list[int]  # by rank
    received: list[int]
    most: int  # pairs for this rank
    usual: int


class AllToAll:
    """Any backend of torch.distributed will do.

    A small step sends every token to every rank, so its sizes are fixed and it fits a graph. A large one
    sends a token only to its experts' ranks, and waits on the host for the counts.
    """

    def __init__(self, group: Group, slots: int, kernels: Suite) -> None:
        self.graph_tokens = max(1, GATHERED_TOKENS // group.size)
        self._group, self._slots, self._kernels = group, slots, kernels

    def add(
        self, residual: Tensor, x: Tensor, routes: Routes, experts: Experts, meanwhile: Callable[[], None]
    ) -> None:
        plan = self._to_all(routes.ids) if len(x) <= self.graph_tokens else self._to_owners(routes.ids)
        # The routes and scales travel as one tensor of words.
        values, *scales = experts.to_fp8(x) if experts.to_fp8 else (x,)
        words = torch.cat([column.view(torch.int32) for column in (*routes, *scales)], 1)
        leaving = [rows.index_select(0, plan.tokens) for rows in (values.view(torch.uint8), words)]
        (got, got_words), works = zip(
            *(self._exchange(rows, plan.sent, plan.received) for rows in leaving), strict=True
        )
        meanwhile()
        for work in works:
            work.wait()

        width = routes.ids.shape[1]
        ids, shares, got_scales = (
            part.contiguous() for part in got_words.tensor_split([width, 2 * width], 1)
        )
        arrived = Arrived(
            got.view(values.dtype),
            got_scales.view(torch.float32) if scales else None,
            Routes(ids, shares.view(torch.float32)),
            self._group.index * self._slots,
            plan.most,
            plan.usual,
        )
        sums = answer(arrived, experts, self._slots, x.dtype, self._kernels)
        returned, work = self._exchange(sums.view(torch.uint8), plan.received, plan.sent)
        work.wait()
        self._kernels.combine(residual, returned.view(x.dtype), plan.spots, None, True)

    def _to_all(self, ids: Tensor) -> Plan:
        (tokens, width), ranks = ids.shape, self._group.size
        rows, counts = torch.arange(ranks * tokens, dtype=torch.int32, device=ids.device), [tokens] * ranks
        spots, most = rows.view(ranks, tokens).t().contiguous(), len(rows) * min(width, self._slots)
        return Plan(rows % tokens, spots, counts, counts, most, ids.numel())

    def _to_owners(self, ids: Tensor) -> Plan:
        ranks = torch.arange(self._group.size, device=ids.device)
        pairs = (ids // self._slots == ranks[:, None, None]).sum(2)  # [ranks, tokens]
        goes = pairs > 0
        counts, ones = torch.stack([goes.sum(1), pairs.sum(1)], 1), [1] * len(ranks)
        theirs, work = self._exchange(counts, ones, ones)
        spots = (goes.flatten().cumsum(0).view_as(goes) * goes - 1).t().int().contiguous()
        work.wait()
        sent, _, received, arriving = torch.cat([counts, theirs], 1).t().tolist()
        return Plan(goes.nonzero()[:, 1], spots, sent, received, sum(arriving), sum(arriving))

    def _exchange(
        self, rows: Tensor, sent: Sequence[int], received: Sequence[int]
    ) -> tuple[Tensor, dist.Work]:
        out = rows.new_empty(sum(received), rows.shape[1])
        return out, dist.all_to_all_single(
            out, rows, received, sent, self._group.process_group, async_op=True
        )
