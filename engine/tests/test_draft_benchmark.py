"""benchmarks/speculation.py tells a near tie from a wide gap, by transformers' logprobs."""

import re
import runpy
from pathlib import Path

import pytest
import torch

from fake_runner import prompt_of
from option_runs import Runners, one_thread  # noqa: F401
from tandem.worker.engine import Engine
from tiny_models import reference_model, reference_tokens, tiny_model

SCRIPT = runpy.run_path(str(Path(__file__).parents[2] / "benchmarks" / "speculation.py"))


def test_a_difference_is_placed_and_its_gap_is_that_of_a_plain_run():
    model, prompt = tiny_model(), prompt_of(20, vocab=500)
    plain = reference_tokens(model, prompt, 6)
    scored, scores = SCRIPT["score_task"](Engine(Runners(model, "cpu")()), prompt, 6)
    with torch.no_grad():
        logits, ids = reference_model(str(model))(torch.tensor([prompt + plain[:3]])).logits[0, -1].sort()

    def line(rank, scored=scored):
        return SCRIPT["first_difference"](plain, [*plain[:3], int(ids[-rank]), 0, 0], scored, scores)

    for rank, listed, words in ((2, 2, "rank 2,"), (40, 40, "rank 40,"), (300, 128, "at least")):
        assert "at token 4 of 6" in line(rank) and words in line(rank)
        [gap] = re.findall(r"([\d.]+) lower", line(rank))
        assert float(gap) == pytest.approx(float(logits[-1] - logits[-listed]), abs=2e-4)
    assert "two plain runs differ" in line(2, scored=[plain[0] + 1, *plain[1:]])
