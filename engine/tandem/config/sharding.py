"""How a worker is spread over ranks, and what each rank is.

Ranks are numbered by stage from the last to the first, then by replica, then by place in the tensor group. So
the ranks that talk most are neighbours, and rank 0 has the logits.
"""

from typing import NamedTuple

from tandem.config.engine import EngineSettings
from tandem.config.errors import SetupError


class Place(NamedTuple):
    stage: int  # of the pipeline
    replica: int  # its data-parallel rank: the requests and the cache that it serves
    part: int  # its tensor-parallel rank


class Sharding(NamedTuple):
    tp: int = 1
    pp: int = 1
    dp: int = 1
    ep: int = 1

    @classmethod
    def of(cls, settings: EngineSettings) -> "Sharding":
        """Raises `SetupError` for one that no model could have."""
        tp, dp, ep = settings.tp, settings.dp, settings.ep
        if ep not in (1, tp * dp):
            raise SetupError(
                f"experts are spread over all the ranks of a stage, and tp {tp} x dp {dp} makes {tp * dp}, "
                f"not {ep}: set `engine.ep` (--ep) to {tp * dp}, or raise `engine.dp` or `engine.tp`"
            )
        if settings.redundant_experts and ep == 1:
            raise SetupError(
                "redundant experts need expert parallelism: set `engine.ep` (--ep), "
                "or leave `engine.redundantExperts` (--redundant-experts) out"
            )
        return cls(tp, settings.pp, dp, ep)

    @property
    def ranks(self) -> int:
        """Each takes one GPU."""
        return self.tp * self.pp * self.dp

    @property
    def splits_model(self) -> bool:
        """Whether a step needs more ranks than one."""
        return self.tp * self.pp * self.ep > 1

    def place(self, rank: int) -> Place:
        rest, part = divmod(rank, self.tp)
        from_last, replica = divmod(rest, self.dp)
        return Place(self.pp - 1 - from_last, replica, part)

    def rank(self, stage: int, replica: int, part: int) -> int:
        return ((self.pp - 1 - stage) * self.dp + replica) * self.tp + part

    def leader(self, replica: int) -> int:
        """The rank that has a replica's scheduler, and samples."""
        return self.rank(self.pp - 1, replica, 0)

    def members(self, replica: int) -> list[int]:
        """A replica's ranks, its leader first."""
        return [rank for rank in range(self.ranks) if self.place(rank).replica == replica]
