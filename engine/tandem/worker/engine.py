"""A scheduler and a runner, kept one step apart. It has no sockets and no threads.

`Engine(runner).generate(prompts, max_tokens)` is the whole engine in one process.
"""

from array import array
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from math import inf
from time import monotonic
from typing import TYPE_CHECKING, Protocol, cast

from prometheus_client.core import Metric

from tandem.protocol.messages import Sampling, Submit
from tandem.protocol.options import Options, Result
from tandem.protocol.status import Capacity
from tandem.scheduler.adapters import AdapterSlots
from tandem.scheduler.pipelined import PipelinedScheduler
from tandem.scheduler.request import Client, Request
from tandem.scheduler.scheduler import Scheduler
from tandem.scheduler.speculating import SpeculatingScheduler
from tandem.scheduler.step import Step
from tandem.scheduler.task import InvalidRequest, Redraw, Task
from tandem.tiers.speed import Speed
from tandem.worker.metrics import Durations, counter, gauge, histogram
from tandem.worker.validation import make_request

if TYPE_CHECKING:
    from tandem.runner.runner import Runner

MEASURED_PROMPT_TOKENS = 64  # a step with fewer says little about the speed of computing prompts


class Launched(Protocol):
    @property
    def unsampled(self) -> bool:
        """Only its forward is launched: its sampling needs the tokens of the step before, on the host."""

    def sample(self) -> None:
        """Launch the rest of an unsampled step, once every earlier one is finished."""

    def done(self) -> bool: ...

    def tokens(self) -> list[int]: ...

    def results(self) -> Iterable[tuple[Request, Result | Redraw | InvalidRequest]]:
        """After `tokens`: what the step has for requests with options, or why one cannot go on."""


class StepRunner(Protocol):
    @property
    def capacity(self) -> Capacity: ...

    def prepare(self, request: Request, options: Options) -> Task:
        """Returns at once, or raises `InvalidRequest`."""

    def launch(self, step: Step) -> Launched: ...

    def idle(self) -> bool:
        """There is no step to launch. True if it had work for the worker's other ranks all the same."""


def _scheduler_for(capacity: Capacity) -> Scheduler:
    if capacity.stages > 1:
        return PipelinedScheduler(capacity)
    return SpeculatingScheduler(capacity) if capacity.speculation else Scheduler(capacity)


class Engine:
    def __init__(self, runner: StepRunner) -> None:
        self.capacity = runner.capacity
        self.scheduler = _scheduler_for(self.capacity)
        if self.capacity.adapter_slots and (store := cast("Runner", runner).residence.adapters):
            self.scheduler.adapters = AdapterSlots(store, self.capacity.adapter_slots)
        self.depth = self.capacity.stages + 1  # the most steps in flight
        self.in_flight: deque[tuple[Launched, float]] = deque()  # with the time of launch
        self.launches = 0
        self.prefill_speed = Speed(forget_seconds=inf)  # in tokens
        self._runner = runner
        self._last_finish = 0.0
        self._step_seconds, self._first_token, self._between_tokens = Durations(), Durations(), Durations()

    def accept(self, submit: Submit, client: Client) -> Request:
        """Make a request, not yet queued, or raise `InvalidRequest`."""
        request = make_request(submit, client, self.capacity)
        if submit.options:
            request.task = self._runner.prepare(request, submit.options)
            if submit.source and request.reusable(request.prompt_len) < request.prompt_len:
                request.task = None
                raise InvalidRequest("a request for the results of its prompt cannot have a source")
        client.requests[submit.id] = request
        request.arrived = monotonic()
        return request

    def turn(self, may_launch: bool = True) -> bool:
        """Read one step or launch one, so tokens never wait for a launch. False if neither is due."""
        in_flight = self.in_flight
        if in_flight and in_flight[0][0].unsampled:
            in_flight[0][0].sample()
            return True
        if len(in_flight) == self.depth or (in_flight and in_flight[0][0].done()):
            self.finish()
            return True
        step = self.scheduler.schedule() if may_launch else None
        if step is None:
            return self._runner.idle()
        now = monotonic()
        in_flight.append((self._runner.launch(step), now))
        self.launches += 1
        return True

    def finish(self) -> None:
        """Wait for the oldest step in flight, and give its tokens to their clients."""
        launched, launched_at = self.in_flight.popleft()
        if launched.unsampled:
            launched.sample()
        tokens = launched.tokens()
        for request, result in launched.results():
            if request.ended:
                continue
            if isinstance(result, Result):
                request.client.results.append(result)
            elif isinstance(result, Redraw):
                self.scheduler.redraw(request)
            else:
                self.scheduler.end(request, "invalid", str(result))
        batch = self.scheduler.finish(tokens)
        now = monotonic()
        self._step_seconds.observe(now - max(launched_at, self._last_finish))
        if batch.prompt_tokens >= MEASURED_PROMPT_TOKENS:
            self.prefill_speed.observe(
                batch.prompt_tokens + batch.decodes, max(launched_at, self._last_finish)
            )
        if batch.decodes:
            self._between_tokens.observe(now - self._last_finish, batch.decodes)
        for request in batch.sampling[batch.decodes :]:
            if request.arrived is not None:
                self._first_token.observe(now - request.arrived)
                request.arrived = None
        self._last_finish = now

    def generate(
        self,
        prompts: Sequence[Sequence[int]],
        max_tokens: int | Sequence[int],
        sampling: Sampling | Sequence[Sampling] | None = None,
    ) -> list[list[int]]:
        """Run the prompts together to their ends. `max_tokens` and `sampling` are for all, or one each."""
        client = Client()
        for index, prompt in enumerate(prompts):
            limit = max_tokens if isinstance(max_tokens, int) else max_tokens[index]
            how = sampling[index] if isinstance(sampling, Sequence) else sampling or Sampling()
            self.accept(Submit(index, array("i", prompt).tobytes(), len(prompt), limit, how), client)
        requests = list(client.requests.values())
        for request in requests:
            self.scheduler.add(request)
        while client.requests or self.in_flight:
            if not self.turn():
                self.finish()
        return [request.tokens[request.prompt_len :].tolist() for request in requests]

    def metrics(self) -> Iterator[Metric]:
        scheduler = self.scheduler
        yield gauge("pages", "Pages of the device cache.", scheduler.pool.size)
        yield counter("prompt_tokens", "Prompt tokens of started requests.", scheduler.prompt_tokens)
        yield counter("cache_hit_tokens", "Prompt tokens found in any tier here.", scheduler.cached_tokens)
        yield counter("generated_tokens", "Output tokens.", scheduler.generated_tokens)
        yield counter("preemptions", "Times that a request lost its pages to another.", scheduler.preemptions)
        if isinstance(scheduler, SpeculatingScheduler):
            yield counter("draft_tokens", "Draft tokens that were verified.", scheduler.draft_tokens)
            yield counter("accepted_draft_tokens", "Draft tokens that were right.", scheduler.accepted_tokens)
        yield counter("steps", "Steps that have ended.", sum(self._step_seconds.counts))
        yield histogram("step_seconds", "Time that a step took.", self._step_seconds)
        yield histogram("time_to_first_token_seconds", "From arrival to first token here.", self._first_token)
        yield histogram(
            "time_between_tokens_seconds", "Between a running stream's tokens.", self._between_tokens
        )
