"""Which workers a request goes to: a pure function of what the router knows about them.

Whenever one worker is offered, the request is placed: any role can do the whole job alone.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from tandem.config.engine import Role

# Under `auto`, a prompt shorter than this costs less to compute than to move.
SHORT_PROMPT = 128
# Under `auto`, a prefill worker is clearly behind when its queue is this many steps longer.
BEHIND_STEPS = 4
# Waiting prompt tokens that weigh as much as one more stream, when choosing who generates.
TOKENS_PER_STREAM = 1024


@dataclass(slots=True)
class Candidate:
    """A ready worker. Its load counts what this router has sent and the worker has not reported yet."""

    address: str
    role: Role
    requests: int
    waiting_tokens: int
    step_tokens: int
    fingerprint: str


@dataclass(slots=True)
class Demand:
    """What placement knows of a request."""

    prompt_tokens: int
    output_tokens: int  # the most that it may still generate
    resumed: bool = False  # it has output already, from a worker that went away


@dataclass(slots=True)
class Placement:
    worker: str  # generates the output
    prefill: str | None = None  # computes the prompt for it


def place(demand: Demand, ready: Sequence[Candidate], split: Literal["auto", "always"]) -> Placement | None:
    if not ready:
        return None
    generators = [worker for worker in ready if worker.role != "prefill"] or ready
    prefills = [worker for worker in ready if worker.role == "prefill"]
    if split == "always" and prefills:
        generators = [worker for worker in generators if worker.role == "decode"] or generators
    worker = min(generators, key=lambda w: w.requests * TOKENS_PER_STREAM + w.waiting_tokens)

    prefills = [prefill for prefill in prefills if prefill.fingerprint == worker.fingerprint]
    # A client is watching a resumed stream stand still, so it takes the way with the fewest parts.
    if worker.role != "decode" or not prefills or demand.resumed:
        return Placement(worker.address)
    prefill = min(prefills, key=lambda w: (w.waiting_tokens, w.requests))
    if split == "auto":
        behind = prefill.waiting_tokens - worker.waiting_tokens > BEHIND_STEPS * prefill.step_tokens
        if behind or demand.prompt_tokens < SHORT_PROMPT:
            return Placement(worker.address)
    if demand.output_tokens == 1:  # the prefill is the whole job: nobody would read its pages
        return Placement(prefill.address)
    return Placement(worker.address, prefill.address)
