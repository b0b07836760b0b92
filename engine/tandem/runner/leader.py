"""The runner of a rank that has a scheduler, and needs other ranks for its steps.

It is the last stage of its replica, and alone samples. It sends each step to its followers, which run the
same layers in the same order. Replicas that share experts run every step together, at one size, and one with
nothing to do runs padding.

A step goes to the earlier stages at once. This stage starts it only when each of those has a later one to
work on, or nobody has more. That rule has no clock in it, so all leaders start their steps alike.
"""

from collections import deque
from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor

from tandem.layers.attention import Attend
from tandem.layers.backends.base import Ints
from tandem.models.base import Model
from tandem.parallel.link import Link
from tandem.parallel.messages import Capture, Head, Message, Order, Score, Show, Verified, Want
from tandem.parallel.ranks import Group
from tandem.protocol.framing import encode
from tandem.protocol.status import Capacity
from tandem.runner.launched import Launched
from tandem.runner.planner import Planner
from tandem.runner.residence import Residence
from tandem.runner.runner import Runner
from tandem.runner.stages.base import Report
from tandem.runner.stages.pipeline import Pipeline
from tandem.scheduler.step import Step


def tell(links: Sequence[Link], message: Message) -> None:
    frame = encode(message)
    for link in links:
        link.send(frame)


def _give(followers: Sequence[Link], order: Order, step: Step) -> None:
    for admission in step.admissions:
        if admission.media and followers:
            tell(followers, Show(admission.row, admission.media))
    tell(followers, order)


class LeadingPlanner(Planner):
    def __init__(
        self,
        plain: Planner,
        group: Group,
        earlier: Sequence[Link],
        beside: Sequence[Link],
        leaders: Sequence[Link],
    ) -> None:
        """The followers of earlier stages and of this one, and the leaders that step with this one."""
        super().__init__(
            plain.state, plain.backend, plain.forward, plain.kernels, plain.page_size, plain.experts
        )
        self.sampler, self.leaves, self._group = plain.sampler, plain.leaves, group
        self._earlier, self._beside, self._leaders = earlier, beside, leaders
        self._announced: deque[Order] = deque()
        self._begun = Step()

    @property
    def is_called(self) -> bool:
        """Another replica waits for a step."""
        return any(not link.wants.empty() for link in self._leaders)

    def announce(self, step: Step) -> bool:
        """Agree on its size, and send it to the earlier stages. False if no replica has a token."""
        tokens = sum(step.counts)
        tell(self._leaders, Want(tokens))
        if not (most := max([tokens, *(link.wants.get().tokens for link in self._leaders)])):
            return False
        admissions = [(admission.row, admission.computed, admission.slot) for admission in step.admissions]
        entries = step.rows, step.starts, step.counts
        order = Order(
            most, admissions, step.pages, *entries, step.tokens, step.draft, step.drafted, step.leaves
        )
        _give(self._earlier, order, step)
        self._announced.append(order)
        return True

    def begin(self, step: Step, least_tokens: int = 0) -> tuple[Attend, int, Ints]:
        if not self._announced:  # as for a step that is run outside the loop
            self.announce(step)
        order = self._announced.popleft()
        _give(self._beside, order, step)
        self.experts.between_steps()
        self._begun = step
        return super().begin(step, order.least_tokens)

    def head(self, draws: int) -> Tensor:
        tell(self._beside, Head(draws))
        return super().head(draws)

    def draw(self, logits: Tensor, out: Tensor) -> None:
        super().draw(logits, out)
        if self._begun.drafted:
            trees = len(self._begun.drafted) if self._begun.leaves else 0
            tell(self._beside, Verified(trees))
            self._group.broadcast_(self.state.rows.computed)
            if self.leaves and trees:
                self._group.broadcast_(self.leaves.moves)

    def capture(self, step_tokens: int, progress: Callable[[str], None]) -> None:
        tell([*self._earlier, *self._beside], Capture())
        super().capture(step_tokens, progress)


class Scoring:
    """The model as stages have it: the logits that they ask for, beside a step's own, need all the parts."""

    def __init__(self, model: Model, group: Group, beside: Sequence[Link]) -> None:
        self._model, self._group, self._beside = model, group, beside

    def __getattr__(self, name: str) -> Any:
        return getattr(self._model, name)

    def head(self, *state: Tensor, out: Tensor | None = None) -> Tensor:
        [x] = state
        tell(self._beside, Score(len(x)))
        return self._model.head(self._group.broadcast_(x), out=out)


class Sent:
    """A step that has gone to the earlier stages."""

    def __init__(self, step: Step, advance: Callable[[], bool]) -> None:
        self.step, self._advance = step, advance
        self.here: Launched | None = None

    @property
    def unsampled(self) -> bool:
        return bool(self.here and self.here.unsampled)

    def sample(self) -> None:
        self._started().sample()

    def done(self) -> bool:
        return bool(self.here and self.here.done())

    def tokens(self) -> list[int]:
        return self._started().tokens()

    def results(self) -> list[Report]:
        return self._started().results()

    def _started(self) -> Launched:
        while not self.here:
            self._advance()
        return self.here


class Leader(Runner):
    _planner: LeadingPlanner

    def __init__(
        self, capacity: Capacity, residence: Residence, planner: LeadingPlanner, pipeline: Pipeline
    ) -> None:
        super().__init__(capacity, residence, planner, pipeline)
        self._sent: deque[Sent] = deque()

    def launch(self, step: Step) -> Sent:  # type: ignore[override]
        sent, stages = Sent(step, self.idle), self.capacity.stages
        if is_step := self._planner.announce(step):
            self._sent.append(sent)
        if len(self._sent) >= (stages if is_step else 1):
            self._start(self._sent.popleft())
        return sent

    def idle(self) -> bool:
        if not (self._sent or self._planner.is_called):
            return False
        self.launch(Step())
        return True

    def _start(self, sent: Sent) -> None:
        if sent.step.rows:
            sent.here = super().launch(sent.step)
            if self.capacity.stages > 1:  # its requests' earlier tokens are all known
                sent.here.sample()
        else:
            attend, padded, _ = self._planner.begin(sent.step)
            self._forward.body(attend, padded)
