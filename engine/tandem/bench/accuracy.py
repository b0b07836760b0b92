"""How far the engine's logits are from transformers' in fp32, on the tokens that the engine chose.

In 16 bits the shape of a batch changes rounding, so equal text cannot be asked for. The yardstick is the
error that transformers itself makes in the same type.
"""

from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

from tandem.runner.runner import Launched, Runner
from tandem.scheduler.step import Step
from tandem.worker.engine import Engine

FLOAT32_ERROR = 1e-4  # allowed where transformers, in fp32 too, makes none


class Errors(NamedTuple):
    """Relative errors of the logits at each sampled position."""

    ours: Tensor
    transformers: Tensor

    @property
    def acceptable(self) -> bool:
        """No worse on average, and no position stands out: a wrong mask or page shows in a few alone."""
        mean = self.ours.mean() <= max(float(self.transformers.mean()), FLOAT32_ERROR)
        return bool(mean and self.ours.max() <= max(2 * float(self.transformers.max()), FLOAT32_ERROR))

    def __str__(self) -> str:
        ours, theirs = (f"mean {errors.mean():.2e}, worst {errors.max():.2e}" for errors in self)
        return f"error of {len(self.ours)} rows of logits against fp32: Tandem {ours}; transformers {theirs}"


class _Recorder:
    """A runner that keeps each request's logits. It does not wait, so the loop stays a step ahead."""

    def __init__(self, runner: Runner) -> None:
        self.capacity, self.prepare, self.idle = runner.capacity, runner.prepare, runner.idle
        self.logits: dict[bytes, dict[int, Tensor]] = {}  # by prompt, and by the position that they predict
        self._runner = runner
        self._of_row: dict[int, dict[int, Tensor]] = {}

    def launch(self, step: Step) -> Launched:
        for admission in step.admissions:
            self._of_row[admission.row] = self.logits.setdefault(
                admission.tokens[: 4 * admission.prompt_len], {}
            )
        logits = self._runner.forward(step)
        for row, start, count, kept in zip(step.rows, step.starts, step.counts, logits.clone(), strict=True):
            self._of_row[row][start + count] = kept
        return self._runner.sample(logits)


def compare(runner: Runner, folder: Path, prompts: Sequence[list[int]], outputs: Sequence[int]) -> Errors:
    """Generate greedily from distinct prompts, all at once, and force the result on transformers."""
    from transformers import AutoConfig, AutoModelForCausalLM

    recorder = _Recorder(runner)
    texts = Engine(recorder).generate(prompts, outputs)
    found = []
    for prompt, text in zip(prompts, texts, strict=True):
        by_position = recorder.logits[torch.tensor(prompt, dtype=torch.int32).numpy().tobytes()]
        found.append(torch.stack([by_position[len(prompt) + i] for i in range(len(text))]))
        if found[-1].argmax(1).tolist() != text:
            raise AssertionError("the engine's greedy tokens are not those of its own logits")
    ours = torch.cat(found)

    # Its default attention leaves a cap on the scores out.
    attention = (
        "eager" if getattr(AutoConfig.from_pretrained(folder), "attn_logit_softcapping", None) else None
    )

    @torch.no_grad()
    def forced(dtype: torch.dtype) -> Tensor:
        model = AutoModelForCausalLM.from_pretrained(folder, dtype=dtype, attn_implementation=attention).to(
            ours.device
        )
        inputs = [
            torch.tensor([[*p, *t[:-1]]], device=ours.device) for p, t in zip(prompts, texts, strict=True)
        ]
        return torch.cat(
            [model(ids, logits_to_keep=len(t)).logits[0] for ids, t in zip(inputs, texts, strict=True)]
        )

    exact = forced(torch.float32)
    return Errors(*((x.float() - exact).norm(dim=1) / exact.norm(dim=1) for x in (ours, forced(ours.dtype))))
