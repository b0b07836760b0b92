"""A rank's place among the others, and the collectives that layers need. They run on the current stream."""

from collections.abc import Iterable, Sequence
from datetime import timedelta
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from tandem.config.sharding import Place, Sharding


class Group(NamedTuple):
    members: tuple[int, ...] = (0,)  # ranks
    index: int = 0  # type: ignore[assignment]  # this rank's place among them
    process_group: "dist.ProcessGroup | None" = None  # none for one member, or where a model is only measured

    @property
    def size(self) -> int:
        return len(self.members)

    def sum_(self, x: Tensor) -> Tensor:
        if self.size > 1:
            dist.all_reduce(x, group=self.process_group)
        return x

    def broadcast_(self, x: Tensor) -> Tensor:
        """From the first member."""
        if self.size > 1:
            dist.broadcast(x, self.members[0], self.process_group)
        return x

    def gather(self, x: Tensor) -> Tensor:
        """Every member's x: [size, *x.shape]."""
        every = x.new_empty(self.size, *x.shape)
        dist.all_gather(list(every), x, self.process_group)
        return every

    def send(self, x: Tensor, index: int) -> None:
        dist.send(x, self.members[index], self.process_group)

    def receive(self, x: Tensor, index: int) -> Tensor:
        dist.recv(x, self.members[index], self.process_group)
        return x


class Ranks(NamedTuple):
    sharding: Sharding = Sharding()
    rank: int = 0
    tensor: Group = Group()  # they have the same tokens, and each a part of the same layers
    experts: Group = Group()  # they share a layer's experts
    pipeline: Group = Group()  # the same part of each stage, first stage first
    pages: Group = Group()  # the replica, for pages on their way to or from a tier

    @property
    def place(self) -> Place:
        return self.sharding.place(self.rank)

    @property
    def is_first_stage(self) -> bool:
        return self.place.stage == 0

    @property
    def is_last_stage(self) -> bool:
        return self.place.stage == self.sharding.pp - 1

    @property
    def leads(self) -> bool:
        return self.rank == self.sharding.leader(self.place.replica)

    def each(self, value: int) -> list[int]:
        """The value of each rank of the worker. Every rank has to ask."""
        if self.sharding.ranks == 1:
            return [value]
        return Group(tuple(range(self.sharding.ranks))).gather(torch.tensor([value]))[:, 0].tolist()


def make_ranks(
    sharding: Sharding, rank: int, backend: str | None = None, timeout: timedelta | None = None
) -> Ranks:
    """With a `backend`, every rank calls it, once torch.distributed has started. Without, none can talk."""
    tp, pp, dp, ep = sharding

    def own(groups: Iterable[Sequence[int]]) -> Group:
        found = Group((rank,))
        for members in groups:
            made = dist.new_group(members, timeout, backend) if backend and len(members) > 1 else None
            if rank in members:
                found = Group(tuple(members), members.index(rank), made)
        return found

    def runs(size: int) -> list[range]:
        return [range(first, first + size) for first in range(0, sharding.ranks, size)]

    pipelines = [[sharding.rank(s, d, t) for s in range(pp)] for d in range(dp) for t in range(tp)]
    replicas = map(sharding.members, range(dp))
    return Ranks(sharding, rank, own(runs(tp)), own(runs(ep)), own(pipelines), own(replicas))
