"""Runs steps on the device, and never waits for one to launch the next."""

import itertools
from collections.abc import Callable, Iterable
from functools import partial

import torch
from prometheus_client.core import Metric
from torch import Tensor

from tandem.layers.backends.base import Ints
from tandem.parallel.pages import Pages
from tandem.protocol.messages import Sampling
from tandem.protocol.options import Options
from tandem.protocol.status import Capacity
from tandem.runner.launched import Launched
from tandem.runner.planner import Planner
from tandem.runner.residence import Residence
from tandem.runner.stages.base import Entry
from tandem.runner.stages.pipeline import Pipeline, Route
from tandem.runner.updates import Update
from tandem.scheduler.request import Request
from tandem.scheduler.step import Admission, Step
from tandem.scheduler.task import InvalidRequest, Task


class BaseRunner:
    """What a worker needs of every kind of model."""

    def __init__(self, capacity: Capacity, residence: Residence) -> None:
        self.capacity, self.residence = capacity, residence
        self.update: Update | None = None  # new weights that are not in place yet
        self.pages: Pages = residence.pages  # all that a tier knows
        self.stream = torch.cuda.current_stream() if self.pages.is_cuda else None

    def prepare(self, request: Request, options: Options) -> Task:
        raise NotImplementedError

    def launch(self, step: Step) -> Launched:
        raise NotImplementedError

    def idle(self) -> bool:
        return False

    def warm_up(self, progress: Callable[[str], None]) -> None:
        """Build what holds the addresses of weights and pages. No request may have a row or a page."""

    def cool_down(self) -> None:
        """Drop what `warm_up` built."""

    def metrics(self) -> Iterable[Metric]:
        """For a scrape's thread."""
        return ()


class Runner(BaseRunner):
    """For a model that generates."""

    def __init__(
        self, capacity: Capacity, residence: Residence, planner: Planner, pipeline: Pipeline
    ) -> None:
        super().__init__(capacity, residence)
        self._planner, self._pipeline = planner, pipeline
        self._forward = planner.forward
        cuda = self.pages.is_cuda
        shape = capacity.stages + 2, -(-len(planner.state.last) // 4) * 4
        results = torch.zeros(shape, dtype=torch.int32, pin_memory=cuda)
        self._results = itertools.cycle([(out, torch.cuda.Event() if cuda else None) for out in results])

    def prepare(self, request: Request, options: Options) -> Task:
        if options.pool:
            raise InvalidRequest("this model generates text: it gives no embeddings or scores")
        return self._pipeline.prepare(request, options)

    def launch(self, step: Step) -> Launched:
        route = self._pipeline.route(step)
        return self._launch_by(route, step) if route else self.sample(self.forward(step))

    def forward(self, step: Step) -> Tensor:
        """Returns logits [draws, vocabulary], good until the next step."""
        attend, padded, _ = self._planner.begin(step)
        self._forward.body(attend, padded)
        return self._planner.head(step.draws)

    def sample(self, logits: Tensor) -> Launched:
        """End the step that `forward` began."""
        out, ended = next(self._results)
        self._planner.draw(logits, out)
        if ended:
            ended.record()
        return Launched(out[: len(logits)], ended)

    def _launch_by(self, route: Route, step: Step) -> Launched:
        attend, padded, firsts = self._planner.begin(step)
        drafts = self._planner.sampler.fetch_drafts()
        if route.reads_within:
            route.read(partial(_within, self._forward.whole_body(attend, padded), firsts))
        else:
            route.read(partial(_at_end, self._forward.body(attend, padded)))
        logits = self._planner.head(step.draws)
        out, ended = next(self._results)

        def rest() -> None:
            self._planner.draw(route.shape(logits, drafts(), out), out)
            route.follow_sampling()
            if ended:
                ended.record()

        launched = Launched(out[: step.draws], ended, route.step.reports, rest)
        if not route.needs_tokens:
            launched.sample()
        return launched

    def warm_up(self, progress: Callable[[str], None]) -> None:
        """Also runs prompts through, so that no request waits for a kernel to load or memory to be mapped."""
        if self.stream is not None:
            self.residence.synchronize()
            with torch.cuda.stream(self.stream):
                self._warm_up(progress)

    def _warm_up(self, progress: Callable[[str], None]) -> None:
        step_tokens = self.capacity.step_tokens
        for dtype in {self.residence.parts.dtype, torch.float32}:  # a stage may widen the logits
            logits = self.forward(self._trial(1)).to(dtype)
            self._pipeline.warm_up(logits)
            self.sample(logits).tokens()
        if self._planner.backend.replayable:
            self._planner.capture(step_tokens, progress)
        self.launch(self._trial(min(step_tokens, self.capacity.max_model_len - 1))).tokens()

    def cool_down(self) -> None:
        self._planner.drop_graphs()

    def metrics(self) -> Iterable[Metric]:
        return self._planner.experts.metrics()

    def _trial(self, tokens: int) -> Step:
        pages = list(range(-(-tokens // self.capacity.page_size)))
        admission = Admission(0, bytes(4 * tokens), tokens, 0, Sampling(repetition_penalty=1.1))
        # A pipeline's first stage knows only the tokens that a step carries.
        return Step([admission], [(0, 0, 0, pages)], [0], [0], [tokens], admission.tokens)


def _within(
    states: tuple[Tensor, ...], firsts: Ints, entry: Entry, start: int, end: int
) -> tuple[Tensor, ...]:
    at = int(firsts[entry.place]) - entry.start
    return tuple(state[at + start : at + end].clone() for state in states)


def _at_end(lasts: list[Tensor], entry: Entry, start: int, end: int) -> tuple[Tensor, ...]:
    assert (start, end) == (entry.end - 1, entry.end)
    return tuple(last[entry.place : entry.place + 1].clone() for last in lasts)
