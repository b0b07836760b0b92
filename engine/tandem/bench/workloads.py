"""Requests of random tokens: the yardstick's workloads, and prompts for a trace.

The workloads are those of `benchmarks/yardstick.py`, token for token, so their figures compare with the
published ones. The order of the draws is part of that, and a test holds the two equal.
"""

import itertools
import random
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

from tandem.bench.load import Request, exact
from tandem.protocol.trace import BLOCK_TOKENS, Arrival

FIRST_TOKEN = 256  # lower ids are special tokens or single bytes in most vocabularies
VOCAB = 49_000

# Fields that requests take in turn. No answer is long enough to end this array.
_ENDLESS = {"type": "array", "items": {"type": "string"}, "minItems": 1000}
VARIANTS: dict[str, list[dict[str, Any]]] = {
    "greedy": [{}],
    "sampled": [{"temperature": 0.7, "top_p": 0.9}],
    "json": [
        {},
        {"response_format": {"type": "json_schema", "json_schema": {"name": "x", "schema": _ENDLESS}}},
    ],
    "lora": [{"model": f"lora{i}"} for i in range(32)],
}


@dataclass(frozen=True)
class Workload:
    concurrency: int
    warm_up: list[Request]
    timed: list[Request]


class _Draw:
    """The seed picks the tokens and never the lengths, so runs do equal work and share no cached prefix."""

    def __init__(self, seed: str, vocab: int) -> None:
        self._tokens, self._lengths = random.Random(seed), random.Random(0)
        self._ids = range(FIRST_TOKEN, vocab)

    def text(self, tokens: int) -> list[int]:
        return self._tokens.choices(self._ids, k=tokens)

    def length(self, median: int, top: int) -> int:
        return max(8, min(top, int(median * self._lengths.lognormvariate(0, 0.7))))


def _single(draw: _Draw) -> Workload:
    return Workload(1, [exact(draw.text(512), 32)], [exact(draw.text(512), 384) for _ in range(2)])


def _chat(draw: _Draw) -> Workload:
    timed = [exact(draw.text(draw.length(384, 3072)), draw.length(192, 768)) for _ in range(768)]
    return Workload(256, [exact(draw.text(len(request["prompt"])), 16) for request in timed[:256]], timed)


def _prefill(draw: _Draw) -> Workload:
    requests = [exact(draw.text(4096), 1) for _ in range(4 + 48)]
    return Workload(16, requests[:4], requests[4:])


def _agents(draw: _Draw) -> Workload:
    prefixes = [draw.text(8192) for _ in range(4)]
    timed = [
        exact(prefix + draw.text(draw.length(48, 256)), draw.length(128, 384)) for prefix in prefixes * 128
    ]
    return Workload(256, [exact(prefix + draw.text(8), 4) for prefix in prefixes], timed)


def _revisit(draw: _Draw) -> Workload:
    documents = [draw.text(6144) for _ in range(32)]
    visits = [exact(document + draw.text(32), 1) for document in documents * 3]
    return Workload(4, visits[:32], visits[32:])


WORKLOADS = {"single": _single, "chat": _chat, "prefill": _prefill, "agents": _agents, "revisit": _revisit}


def workload(name: str, seed: int, variant: str = "greedy", vocab: int = VOCAB) -> Workload:
    plain = WORKLOADS[name](_Draw(f"{name}{seed}", vocab))
    extras = itertools.cycle(VARIANTS[variant])
    warm_up = [request | next(extras) for request in plain.warm_up]
    return Workload(plain.concurrency, warm_up, [request | next(extras) for request in plain.timed])


def trace_requests(trace: Iterable[Arrival], seed: int, vocab: int = VOCAB) -> Iterator[Request]:
    """A request for each arrival. Prompts share tokens exactly where the trace gives them equal blocks."""
    for number, arrival in enumerate(trace):
        length = max(1, arrival.input_tokens)
        prompt: list[int] = []
        for block in arrival.blocks:
            prompt += _Draw(f"{seed} block {block}", vocab).text(min(BLOCK_TOKENS, length - len(prompt)))
        prompt += _Draw(f"{seed} request {number}", vocab).text(length - len(prompt))
        yield exact(prompt, max(1, arrival.output_tokens))
