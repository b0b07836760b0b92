"""How a step's tokens are drawn from its logits. `speculation.verifier` draws several for an entry."""

from collections.abc import Callable

from torch import Tensor

from tandem.runner.state import DeviceState
from tandem.scheduler.step import Step
from tandem_kernels.suite import Suite


class Sampler:
    def __init__(self, state: DeviceState, kernels: Suite) -> None:
        self._state, self._kernels = state, kernels

    def propose(self, step: Step) -> None:
        """Put the step's drafts into the rows. Its plan is on the device, and its inputs are not yet."""

    def fetch_drafts(self) -> Callable[[], list[int]]:
        """Before the forward. The result waits for the drafts, in the order of the logits after them."""
        return list

    def draw(self, logits: Tensor, out: Tensor) -> None:
        """logits: [the step's draws, vocabulary]. `out` gets a token for each."""
        self._kernels.sample(logits, self._state.rows, self._state.entries[: len(logits)], out)

    def capture(self, step_tokens: int, progress: Callable[[str], None]) -> None:
        """Its own graphs, once a step has run."""

    def drop_graphs(self) -> None:
        pass
