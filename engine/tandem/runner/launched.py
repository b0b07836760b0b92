"""A step on its way. Read it before the runner has launched one more than it has stages."""

from collections.abc import Callable, Iterable, Sequence

import torch
from torch import Tensor

from tandem.runner.stages.base import Report


class Launched:
    __slots__ = ("_ended", "_reports", "_rest", "_sampled")

    def __init__(
        self,
        sampled: Tensor,
        ended: torch.cuda.Event | None,
        reports: Sequence[Callable[[], Iterable[Report]]] = (),
        rest: Callable[[], None] | None = None,
    ) -> None:
        """sampled: [draws], in host memory. `rest` launches the sampling, if that is still to do."""
        self._sampled, self._ended, self._reports, self._rest = sampled, ended, reports, rest

    @property
    def unsampled(self) -> bool:
        return self._rest is not None

    def sample(self) -> None:
        """Call it once the tokens of every earlier step are in their requests, and before the next launch."""
        rest, self._rest = self._rest, None
        if rest:
            rest()

    def done(self) -> bool:
        return self._rest is None and (self._ended is None or self._ended.query())

    def tokens(self) -> list[int]:
        """One for each draw: -1 after a rejected draft, and meaningless before the end of a prompt."""
        if self._ended:
            self._ended.synchronize()
        return self._sampled.tolist()

    def results(self) -> list[Report]:
        """After `tokens`."""
        return [report for read in self._reports for report in read()]
