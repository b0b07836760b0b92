"""From a run's answers to its figures. Those that the yardstick has keep its names and definitions."""

import math
import re
import statistics
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from tandem.bench.stream import Answer, Failure

Figures = dict[str, Any]


@dataclass(frozen=True)
class Slo:
    """Limits in seconds, on each request."""

    ttft: float | None = None
    tpot: float | None = None

    def met_by(self, answer: Answer) -> bool:
        quick = self.ttft is None or answer.ttft <= self.ttft
        return quick and (self.tpot is None or answer.output_tokens < 2 or answer.tpot <= self.tpot)


def summarize(outcomes: Sequence[Answer | Failure], seconds: float, slo: Slo) -> Figures:
    """A failed request adds to no speed and no latency, and misses the SLO."""
    answers = [outcome for outcome in outcomes if isinstance(outcome, Answer)]
    figures: Figures = {
        "seconds": round(seconds, 2),
        "requests": len(outcomes),
        "failed": len(outcomes) - len(answers),
        "request_s": round(len(answers) / seconds, 2),
    }
    if answers:
        figures |= _speeds(answers, seconds)
    if slo != Slo():
        good = sum(map(slo.met_by, answers))
        figures |= {"goodput_request_s": round(good / seconds, 2), "slo_met": round(good / len(outcomes), 4)}
    return figures | {"failures": _causes([o.reason for o in outcomes if isinstance(o, Failure)])}


def _speeds(answers: list[Answer], seconds: float) -> Figures:
    ttft = [1e3 * answer.ttft for answer in answers]
    tpot = [1e3 * answer.tpot for answer in answers]
    stall = [1e3 * answer.stall for answer in answers]
    generated = sum(answer.output_tokens for answer in answers)
    read = _total([answer.input_tokens for answer in answers])
    cached = _total([answer.cached_tokens for answer in answers])
    return {
        "input_tok_s": None if read is None else round(read / seconds),
        "output_tok_s": round(generated / seconds),
        "ttft_ms_p50": round(statistics.median(ttft), 1),
        "ttft_ms_p99": round(_p99(ttft), 1),
        "ttft_ms_max": round(max(ttft), 1),
        "tpot_ms_p50": round(statistics.median(tpot), 3),
        "tpot_ms_p99": round(_p99(tpot), 3),
        "stall_ms_p50": round(statistics.median(stall), 1),
        "stall_ms_max": round(max(stall), 1),
        "tokens_per_event": round(generated / sum(answer.events for answer in answers), 2),
        "words_per_token": round(sum(answer.words for answer in answers) / max(generated, 1), 2),
        "cached_share": round(cached / read, 4) if read and cached is not None else None,
    }


def _total(counts: list[int | None]) -> int | None:
    known = [count for count in counts if count is not None]
    return sum(known) if known else None


def _p99(values: list[float]) -> float:
    return sorted(values)[math.ceil(0.99 * len(values)) - 1]


def _causes(reasons: list[str]) -> dict[str, int]:
    """How often each cause came, the commonest first. Reasons that differ only in numbers are one cause."""
    groups: dict[str, list[str]] = {}
    for reason in reasons:
        groups.setdefault(re.sub(r"(?<!HTTP )\b\d[\d,.]*", "", reason), []).append(reason)
    return {group[0]: len(group) for group in sorted(groups.values(), key=len, reverse=True)}
