"""How many drafts a step should verify, and for which streams. Pure.

It takes the choice that promises the most tokens a second, from each stream's acceptance so far and the step
times that the worker measured when it started. Often that is no draft at all.
"""

from functools import lru_cache

import numpy as np

from tandem.protocol.status import Speculation

FIRST_CHANCE = 0.7  # that a draft is accepted, before any has been tried
FIRST_RESCUE = 0.4  # that a leaf is, where the chain misses
PROBE_STEPS = 32, 128  # the fewest and the most between two probes
PROBE_STREAMS = 16  # the most in one
PROBE_SHARE = 0.0025  # of the time, within those limits


def choose_drafts(chances: list[float], tokens: int, room: int, costs: Speculation) -> tuple[int, list[int]]:
    """The length, and indices into `chances`, for a step of `tokens` tokens that has `room` for more."""
    if max(chances) < _least_chance(tokens, min(room, len(chances) * costs.most), costs):
        return 0, []  # as below, but at little cost to a worker whose drafts keep missing
    each, lengths = np.array(chances), np.arange(1, costs.most + 1)
    best_first = np.argsort(-each, kind="stable")
    # [streams, length]: for so many of the best streams, with drafts that long
    gained = (each[best_first, None] ** lengths).cumsum(1).cumsum(0)
    drafts = np.arange(1, len(each) + 1)[:, None] * lengths
    seconds = np.interp(tokens + drafts, costs.tokens, costs.seconds) + _drafting(lengths, costs)
    speeds = np.where(drafts <= room, (tokens + gained) / seconds, 0)
    if speeds.max() <= tokens / np.interp(tokens, costs.tokens, costs.seconds):
        return 0, []
    last, longest = divmod(int(speeds.argmax()), costs.most)
    return longest + 1, best_first[: last + 1].tolist()


def _drafting(length: int | np.ndarray, costs: Speculation) -> float | np.ndarray:
    """The seconds beside the model's own."""
    return costs.fixed_seconds + length * costs.draft_seconds


@lru_cache(1024)
def _least_chance(tokens: int, room: int, costs: Speculation) -> float:
    """With less, no number of drafts pays, since none is likelier to be accepted than a stream's first."""
    drafts = np.arange(room + 1)
    seconds = np.interp(tokens + drafts, costs.tokens, costs.seconds)
    return tokens * float((((seconds[1:] + _drafting(1, costs)) / seconds[0] - 1) / drafts[1:]).min())


def probe_is_due(quiet_steps: int, streams: int, tokens: int, costs: Speculation) -> bool:
    """After steps without drafts, streams try one, or their acceptance could never rise."""
    if not PROBE_STEPS[0] <= quiet_steps < PROBE_STEPS[1]:
        return quiet_steps >= PROBE_STEPS[1]
    plain, probing = np.interp([tokens, tokens + streams], costs.tokens, costs.seconds)
    return bool(probing + _drafting(1, costs) - plain <= quiet_steps * plain * PROBE_SHARE)


def learned(chance: float, accepted: int, length: int, rate: float) -> float:
    """A moving average over single drafts. Those after a miss were never tried."""
    chance = 1 - (1 - chance) * (1 - rate) ** accepted
    return chance * (1 - rate) if accepted < length else chance


def leaves_pay(chances: list[float], depth: int, tokens: int, rescue: float, costs: Speculation) -> bool:
    """For streams that get chains of `depth` in a step of `tokens`. `rescue` of the misses are a leaf."""
    each = np.array(chances)[:, None] ** np.arange(1, depth + 1)
    chains = tokens + len(chances) * depth
    sizes = np.array([chains, chains + len(chances) * depth * costs.leaves])
    gained = each.sum() + np.array([0, rescue * (1 - each[:, -1]).sum()])
    speeds = (tokens + gained) / (np.interp(sizes, costs.tokens, costs.seconds) + _drafting(depth, costs))
    return bool(speeds[1] > speeds[0])
