"""What to send, and when. Plain data: the sources of requests make it, and the client sends it."""

import itertools
import random
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

Request = dict[str, Any]  # the fields of an OpenAI request, but for the model and those of streaming


@dataclass(frozen=True)
class Load:
    """One timed run. It keeps `concurrency` requests going, or else sends each at its time in `arrivals`."""

    name: str
    count: int
    requests: Iterable[Request]  # may be lazy: a long trace's prompts would fill memory
    concurrency: int | None = None
    arrivals: Sequence[float] = ()  # seconds from the start
    warm_up: Sequence[Request] = ()
    labels: dict[str, str | float] = field(default_factory=dict)  # what sets it apart, for the report


def exact(prompt: list[int], tokens: int) -> Request:
    """A request whose answer is as long as it says, whatever the model."""
    return {"prompt": prompt, "max_tokens": tokens, "temperature": 0, "ignore_eos": True}


def poisson(count: int, rate: float) -> list[float]:
    """Arrival times of independent users, `rate` a second. The pattern is the same in every run."""
    rng = random.Random(0)
    return list(itertools.accumulate((rng.expovariate(rate) for _ in range(count - 1)), initial=0.0))
