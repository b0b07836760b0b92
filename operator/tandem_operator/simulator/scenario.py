"""What is replayed: the requests, and the service that they are sent to."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from tandem.config.engine import Role
from tandem.config.service import PoolSpec, ServiceSpec
from tandem.protocol.trace import Arrival
from tandem_operator.autoscaler import Goal, goal_of
from tandem_operator.simulator import timing

TTFT, TPOT = 0.5, 0.03
MOST_WORKERS = 64
START_SECONDS = 60.0
JITTER_SECONDS = 30.0  # either way, and at most a hundredth of the trace
DEFAULT_SPEC = ServiceSpec(model=timing.MODEL, prefill=PoolSpec(), decode=PoolSpec())


@dataclass(frozen=True)
class Requests:
    """Columns, in the order of arrival."""

    at: np.ndarray
    prompt: np.ndarray
    output: np.ndarray

    @staticmethod
    def of(arrivals: Sequence[Arrival]) -> "Requests":
        # A trace may log 0 tokens. A worker still computes one, and samples one.
        return Requests(
            np.array([arrival.at for arrival in arrivals], float),
            np.array([min(max(arrival.input_tokens, 1), 2**31) for arrival in arrivals]),
            np.array([min(max(arrival.output_tokens, 1), 2**31) for arrival in arrivals]),
        )

    def __len__(self) -> int:
        return len(self.at)

    def select(self, which: np.ndarray) -> "Requests":
        return Requests(self.at[which], self.prompt[which], self.output[which])

    def scaled(self, copies: int) -> "Requests":
        """Itself and `copies - 1` more, in which each request is moved a little, within the same duration."""
        duration = self.at[-1]
        reach = min(JITTER_SECONDS, duration / 100)
        moved = self.at + np.random.default_rng(0).uniform(-reach, reach, (copies - 1, len(self)))
        reflected = duration - np.abs(duration - np.abs(moved))
        at = np.concatenate([self.at, reflected.ravel()])
        overlaid = Requests(at, np.tile(self.prompt, copies), np.tile(self.output, copies))
        return overlaid.select(np.argsort(at, kind="stable"))


@dataclass(frozen=True)
class Engine:
    """The settings of a pool that change how its workers behave."""

    cache_tokens: int
    step_tokens: int
    rows: int
    longest: int  # request, prompt and output together


@dataclass(frozen=True)
class Scenario:
    requests: Requests
    spec: ServiceSpec = DEFAULT_SPEC
    start_seconds: float = START_SECONDS

    @cached_property
    def roles(self) -> list[Role]:
        return list(self.spec.pools())

    @cached_property
    def stream_role(self) -> Role:
        """The pool that generates."""
        return "decode" if self.spec.decode else self.roles[-1]

    @cached_property
    def prompt_role(self) -> Role:
        return "prefill" if self.spec.prefill and self.spec.decode else self.stream_role

    @cached_property
    def goal(self) -> Goal:
        """The spec's, with the simulator's defaults for what it leaves out."""
        goal = goal_of(self.spec)
        pools = {
            role: replace(goal.pools[role], most=pool.max_replicas or max(MOST_WORKERS, pool.min_replicas))
            for role, pool in self.spec.pools().items()
        }
        return replace(goal, pools=pools, ttft=self.ttft, tpot=self.tpot)  # type: ignore[arg-type]

    @cached_property
    def ttft(self) -> float:
        return goal_of(self.spec).ttft or TTFT

    @cached_property
    def tpot(self) -> float:
        return goal_of(self.spec).tpot or TPOT

    @cached_property
    def engines(self) -> dict[Role, Engine]:
        engines = {}
        for role in self.roles:
            given = self.spec.engine_of(role)
            cache, step = given.kv_tokens or timing.CACHE_TOKENS, given.step_tokens or timing.STEP_TOKENS
            longest = min(given.max_model_len or cache, cache)
            engines[role] = Engine(cache, min(step, cache), min(given.max_running, step, cache), longest)
        return engines

    @cached_property
    def fits(self) -> np.ndarray:
        """Which requests the workers accept. The others get an error, and cost nothing."""
        longest = min(engine.longest for engine in self.engines.values())
        return self.requests.prompt + self.requests.output <= longest

    @cached_property
    def servable(self) -> np.ndarray:
        """Which requests an idle fleet would serve within the SLO."""
        step_tokens = self.engines[self.prompt_role].step_tokens
        ttft, tpot = timing.idle_latency(self.requests.prompt, self.requests.output, step_tokens)
        return self.fits & (ttft <= self.ttft) & (tpot <= self.tpot)

    @cached_property
    def work(self) -> tuple[np.ndarray, np.ndarray]:
        """The least GPU seconds of each request's prompt, and of its stream."""
        prompt, output = self.requests.prompt, self.requests.output
        return timing.prompt_work(prompt) * self.fits, timing.stream_work(prompt, output) * self.fits

    @cached_property
    def lower_bound(self) -> float:
        """GPU-hours to serve every request, if each step were full and no worker ever idled or started."""
        kept = sum(self.goal.pools[role].least for role in self.roles) * self.requests.at[-1]
        return float(max(sum(part.sum() for part in self.work), kept)) / 3600
