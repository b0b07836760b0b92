"""A simulated worker: the engine's scheduling rule, on counts of tokens.

Each step gives every stream a token, and spends the rest of its budget on prompts in the order of arrival. As
in the engine, a step is put together while the one before it runs. Steps with no prompt are taken several at
a time, and a stream costs nothing between its first step and its last. That makes an hour take seconds.
"""

from collections import deque
from dataclasses import dataclass, field
from functools import cache
from heapq import heappop, heappush
from math import inf

from tandem.config.engine import Role
from tandem_operator.autoscaler import Sample
from tandem_operator.autoscaler.readings import WORKER_COUNTERS, WORKER_GAUGES
from tandem_operator.plan import WorkerState
from tandem_operator.simulator.scenario import Engine
from tandem_operator.simulator.timing import KEY_SECONDS, PAGE_TOKENS, PAIR_SECONDS, matrix_seconds


@dataclass
class Book:
    """The requests by number, and when each got its first and last token. Lists index faster than arrays."""

    at: list[float]
    prompt: list[int]
    output: list[int]
    first: list[float] = field(init=False)
    last: list[float] = field(init=False)
    split: list[bool] = field(init=False)  # another worker generates than computes the prompt
    handed: list[int] = field(default_factory=list)  # split requests that have just got their first token
    started: int = 0

    def __post_init__(self) -> None:
        count = len(self.at)
        self.first, self.last, self.split = [inf] * count, [inf] * count, [False] * count


@cache
def _matrices(step_tokens: int) -> list[float]:
    return list(matrix_seconds(step_tokens).tolist())


class Worker:
    def __init__(self, name: str, role: Role, engine: Engine, book: Book, asked_at: float, ready_at: float):
        self.id, self.role, self.engine, self.book = name, role, engine, book
        self.asked_at, self.ready_at = asked_at, ready_at
        self.state: WorkerState = "starting"

        self.prompts: deque[int] = deque()  # to compute here
        self.fetched: deque[int] = deque()  # computed elsewhere, and waiting for a row and pages
        self.waiting_tokens = 0
        self.streams: list[tuple[int, int]] = []  # a heap: the step that is its last, and the request
        self.clock = 0.0  # when the next step can begin
        self._began = 0.0  # when the last step began, which is when the next is put together
        self._head_done = 0  # computed tokens of the first prompt
        self._keys = 0  # of all streams
        # Preemption is not simulated. Instead, a stream claims the pages that it holds on average.
        self._claimed = 0
        self._matrices = _matrices(engine.step_tokens)

        self.busy = 0.0
        self._steps = self._prompt_tokens = self._fetched_tokens = self._started = self._decoded = 0

    @property
    def waiting(self) -> int:
        return len(self.prompts) + len(self.fetched)

    def sample(self, now: float) -> Sample:
        """What `/metrics` would say."""
        values = {
            "busy": self.busy,
            "steps": self._steps,
            "prompt": self._prompt_tokens + self._fetched_tokens,
            "cached": 0,
            "fetched": self._fetched_tokens,
            "started": self._started,
            "decoded": self._decoded,
            "running": len(self.streams) + (self.clock > now and not self.streams),
            "waiting": self.waiting,
            "waiting_tokens": self.waiting_tokens,
            "pages": -(-self.engine.cache_tokens // PAGE_TOKENS),
            "pages_in_use": min(self._keys + self._head_done, self.engine.cache_tokens) // PAGE_TOKENS,
        }
        return Sample(now, {name: values[short] for short, name in (WORKER_COUNTERS | WORKER_GAUGES).items()})

    def advance(self, until: float) -> None:
        """Run the steps that begin before `until`."""
        at, first, prompts, fetched = self.book.at, self.book.first, self.prompts, self.fetched
        while self.clock < until:
            prompt_at = at[prompts[0]] if prompts and self._has_room(prompts[0]) else inf
            if self.streams:
                if prompt_at <= self._began:
                    self._step_with_prompts(self._began)
                else:
                    self._steps_of_streams(prompt_at, until)
            elif fetched and first[fetched[0]] <= max(prompt_at, self.clock):
                self.clock = self._began = max(self.clock, first[fetched[0]])
                self._join(self.clock, 1.0)
            elif prompts:
                self.clock = max(self.clock, prompt_at)
                self._step_with_prompts(max(self._began, prompt_at))
            else:
                self.clock = until

    def _has_room(self, request: int) -> bool:
        if not self.streams or self._head_done:
            return True
        needs = self.book.prompt[request] + self.book.output[request] // 2
        return len(self.streams) < self.engine.rows and self._claimed + needs <= self.engine.cache_tokens

    def _step_with_prompts(self, arrived_by: float) -> None:
        book, prompts, engine = self.book, self.prompts, self.engine
        at, lengths = book.at, book.prompt
        streams = len(self.streams)
        budget = engine.step_tokens - streams
        rows, room = engine.rows - streams, engine.cache_tokens - self._claimed
        pairs, done = 0.0, self._head_done
        ended: list[int] = []
        while prompts and budget > 0 and rows > 0 and at[request := prompts[0]] <= arrived_by:
            length = lengths[request]
            if ended and length > room:
                break
            chunk = length - done if length - done < budget else budget
            pairs += chunk * (done + chunk / 2)
            budget -= chunk
            done += chunk
            if done == length:
                ended.append(prompts.popleft())
                done, rows, room = 0, rows - 1, room - length
        tokens = engine.step_tokens - budget
        self._head_done = done
        self.waiting_tokens -= tokens - streams
        self._prompt_tokens += tokens - streams
        self._run(1, self._matrices[tokens] + self._keys * KEY_SECONDS + pairs * PAIR_SECONDS)

        self._started += len(ended)
        book.started += len(ended)
        for request in ended:
            book.first[request] = self.clock
            output = book.output[request]
            if output == 1:
                book.last[request] = self.clock
            elif book.split[request]:
                book.handed.append(request)
            else:
                heappush(self.streams, (self._steps + output - 1, request))
                self._keys += lengths[request]
                self._claimed += lengths[request] + output // 2

    def _steps_of_streams(self, prompt_at: float, until: float) -> None:
        streams, clock = len(self.streams), self.clock
        seconds = self._matrices[streams] + self._keys * KEY_SECONDS
        # A step's time changes when a stream ends or joins: among many streams, by too little to stop for.
        change = self.streams[0][0] - self._steps
        if self.fetched and (joins := self.book.first[self.fetched[0]]) > clock:
            change = min(change, int((joins - clock) / seconds) + 1)
        count = min(max(change, streams // 16), int((until - clock) / seconds) + 1)
        if prompt_at < until:
            count = min(count, 1 if prompt_at <= clock else int((prompt_at - clock) / seconds) + 2)
        self._run(count, seconds + streams * (count - 1) / 2 * KEY_SECONDS)

    def _run(self, count: int, seconds: float) -> None:
        """Take `count` steps of `seconds` each."""
        streams, book = self.streams, self.book
        self._keys += count * len(streams)
        self._decoded += count * len(streams)
        self._steps = steps = self._steps + count
        self.busy += count * seconds
        self.clock = clock = self.clock + count * seconds
        self._began = clock - seconds
        if self.fetched:
            self._join(clock - count * seconds, seconds)
        while streams and streams[0][0] <= steps:
            last_step, request = heappop(streams)
            extra = steps - last_step
            book.last[request] = clock - extra * seconds
            prompt, output = book.prompt[request], book.output[request]
            self._keys -= prompt + output - 1 + extra
            self._decoded -= extra
            self._claimed -= prompt + output // 2

    def _join(self, since: float, seconds: float) -> None:
        """Start the fetched streams that are due. One that came after `since` has had its steps since."""
        fetched, streams, book, clock = self.fetched, self.streams, self.book, self.clock
        rows = self.engine.rows - bool(self._head_done)
        while fetched and (came := book.first[request := fetched[0]]) <= clock:
            prompt, output = book.prompt[request], book.output[request]
            claim = prompt + output // 2
            if streams and (len(streams) >= rows or self._claimed + claim > self.engine.cache_tokens):
                return
            fetched.popleft()
            had = int((clock - came) / seconds) if came > since else 0
            heappush(streams, (self._steps - had + output - 1, request))
            self._keys += prompt + had
            self._claimed += claim
            self._decoded += had
            self._fetched_tokens += prompt
            self._started += 1
