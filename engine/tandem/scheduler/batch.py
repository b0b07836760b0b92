"""The scheduler's side of a step. The runner's is `step.Step`."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace

from tandem.scheduler.request import Request


@dataclass(slots=True)
class Batch:
    """What the scheduler remembers of a step in flight."""

    # The requests of the entries that sample. Only a step's last entry can stop short of that.
    sampling: list[Request] = field(default_factory=list)
    decodes: int = 0  # how many of those, at the front, sampled before
    chunks: list[tuple[Request, int]] = field(default_factory=list)  # the other entries, and where they end
    prompt_tokens: int = 0  # that those compute
    pixels: int = 0  # of the pictures and videos that begin in those
    draft: int = 0  # as in the step
    leaves: int = 0
    drafted: list[int] = field(default_factory=list)
    leaving: list[Request] = field(default_factory=list)  # their pages are released when this step ends
    behind: list[int] = field(default_factory=list)  # and so are these, which windows have left
    then: list[Callable[[], None]] = field(default_factory=list)

    def void(self, request: Request) -> None:
        """Have the request's token go to waste, as that of an ended one does."""
        self.sampling[self.sampling.index(request)] = replace(request, ended=True, arrived=None)
