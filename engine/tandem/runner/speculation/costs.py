"""Times a runner's steps, so that its scheduler knows what a draft costs.

More tokens cost a dense model nearly nothing for a while, and a quantised one, a mixture of experts or a CPU
much sooner. The trial's contexts are short. Long ones make every step dearer, and drafts the better bargain.
"""

from array import array
from itertools import accumulate
from time import perf_counter

import numpy as np

from tandem.protocol.messages import Sampling
from tandem.protocol.status import Speculation
from tandem.runner.runner import Runner
from tandem.scheduler.step import Admission, Step

RUNS = 3
MOST_CPU_STREAMS = 16  # beyond them, a CPU's time grows evenly


def measure_costs(runner: Runner, most: int, draws: int, leaves: int) -> Speculation:
    """No request may have a row or a page."""
    widest = draws if runner.pages.is_cuda else min(draws, MOST_CPU_STREAMS)
    tokens = sorted({widest, 1 + most, *(1 << doubling for doubling in range(widest.bit_length()))})
    seconds = list(accumulate((_seconds(runner, streams, 0) for streams in tokens), max))
    short, long = (max(0, _seconds(runner, 1, n) - seconds[tokens.index(1 + n)]) for n in (1, most))
    each = min(max(0, long - short) / (most - 1), long / most) if most > 1 else long
    if leaves:
        _seconds(runner, 1, 1 + leaves, leaves)  # which loads a tree's kernels
    if (full := runner.capacity.step_tokens) > widest:
        half = float(np.interp(widest / 2, tokens, seconds))
        seconds.append(seconds[-1] + (seconds[-1] - half) * (full - widest) / (widest / 2))
        tokens.append(full)
    return Speculation(most, draws, tuple(tokens), tuple(seconds), each, leaves, long - most * each)


def _seconds(runner: Runner, streams: int, draft: int, leaves: int = 0) -> float:
    """The quickest of some steps of so many streams. They differ in their tokens, and share one page."""
    rows, vocab, times = list(range(streams)), runner.capacity.vocab_size, []
    prompts = [array("i", [(1 + row) * 7919 % vocab]).tobytes() for row in rows]
    admissions = [Admission(row, prompts[row], 1, 0, Sampling()) for row in rows]
    first = Step(admissions, [(row, 0, 0, [0]) for row in rows], rows, [0] * streams, [1] * streams)
    for start in [1] * RUNS if draft else range(1, 1 + RUNS):
        if start == 1:
            runner.launch(first).tokens()
        timed = Step(rows=rows, starts=[start] * streams, counts=[1 + draft] * streams)
        timed.draft, timed.drafted, timed.leaves = draft, rows if draft else [], leaves
        started = perf_counter()
        runner.launch(timed).tokens()
        times.append(perf_counter() - started)
    return min(times)
