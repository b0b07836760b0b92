"""What a step costs, learned from the steps that a pool's workers run.

A step takes a fixed time (reading the weights), plus time for each stream and each prompt token in it. Only
the second part is work that more workers would share. A worker with one stream is busy all the time, and
so is a full one: the fixed time is what tells them apart.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from tandem_operator.autoscaler.readings import Reading, computed

HALF_LIFE_SECONDS = 600.0
# The guess counts as much as measurements in which the size of steps varies by about 5%.
GUESS_WEIGHT = 0.003
COMPUTE_BOUND_TOKENS = 256  # on any current GPU, about so many tokens take as long as reading the weights


@dataclass(frozen=True)
class Cost:
    fixed: float = 0.0  # seconds a step
    prompt_token: float = 0.0  # seconds
    # The weighted sums of products of (1, streams, prompt tokens, seconds) of a step, which forget slowly.
    moments: tuple[float, ...] = (0.0,) * 16


def learn(cost: Cost, readings: Sequence[Reading], seconds: float, prompts_only: bool) -> Cost:
    """`cost` after `seconds` more of these workers."""
    # A worker that has just flipped to prefill still ends its streams, which says nothing about prompts.
    readings = [
        reading
        for reading in readings
        if reading.rate["steps"] > 0
        and not (prompts_only and reading.rate["decoded"] > reading.rate["steps"])
    ]
    if not readings or seconds <= 0:
        return cost
    rates = np.array([[r.rate["steps"], r.rate["decoded"], computed(r), r.rate["busy"]] for r in readings])
    steps = rates / rates[:, :1]
    moments = np.reshape(cost.moments, (4, 4)) * 0.5 ** (seconds / HALF_LIFE_SECONDS)
    moments += (steps.T * rates[:, 3] * seconds) @ steps
    if not moments[0, 0] > 0:
        return cost
    means = moments / moments[0, 0]
    _, streams, prompt, step = means[0].tolist()
    if prompts_only:  # prompts keep the arithmetic units busy, which hides the time to read the weights
        return Cost(0.0, step / prompt if prompt else cost.prompt_token, tuple(moments.ravel().tolist()))

    # Steps of one size cannot tell fixed time from work. All of a one-token step is fixed, less of a larger.
    tokens = max(streams + prompt, 1.0)
    guess = step / max(tokens**0.25, tokens / COMPUTE_BOUND_TOKENS)
    left = means[:3, :3] + np.diag([GUESS_WEIGHT, 1e-6 * (1 + means[1, 1]), 1e-6 * (1 + means[2, 2])])
    fixed, _, prompt_token = np.linalg.solve(left, means[:3, 3] + [GUESS_WEIGHT * guess, 0, 0]).tolist()
    return Cost(min(max(fixed, guess / 2), step), max(prompt_token, 0.0), tuple(moments.ravel().tolist()))
