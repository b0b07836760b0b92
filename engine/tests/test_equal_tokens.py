"""However a request is scheduled, it gets the same tokens: when greedy, those of transformers in fp32."""

from contextlib import contextmanager

import pytest
import torch

from fake_runner import prompt_of
from tandem.config.engine import EngineSettings
from tandem.protocol.messages import Sampling
from tandem.runner.build import make_runner
from tandem.runner.load import load_model
from tandem.worker.engine import Engine
from tiny_models import FAMILIES, SMOL, reference_tokens, tiny_model
from worker_link import Split, running

PAGE = 16
LENGTHS = [5, PAGE, 3 * PAGE + 9]
NEW = 14  # takes the first prompt and the last over the end of a page
SAMPLED = [
    Sampling(seed=1, temperature=1.5, top_k=40, repetition_penalty=1.4),
    Sampling(seed=2, choice=1, temperature=1.0, top_p=0.95, presence_penalty=1.0),
    Sampling(seed=2**64 - 1, temperature=0.9, min_p=0.01, frequency_penalty=1.5, repetition_penalty=1.2),
]


class Case:
    def __init__(self, name, sampled):
        model = SMOL if name == "smol" else str(tiny_model(name))
        self.loaded = load_model(model, self.settings(), lambda _: None)
        self.prompts = [prompt_of(length, vocab=500) for length in LENGTHS]
        self.sampling = SAMPLED if sampled else [Sampling()] * len(LENGTHS)
        self.answers = [reference_tokens(model, prompt, NEW) for prompt in self.prompts]
        if sampled:
            greedy, self.answers = self.answers, self.alone()
            assert all(answer != other for answer, other in zip(self.answers, greedy, strict=True))

    @staticmethod
    def settings(kv_tokens=256, **fields):
        return EngineSettings(device="cpu", max_model_len=80, kv_tokens=kv_tokens, max_running=4, **fields)

    def runner(self, **fields):
        runner = make_runner(self.loaded, self.settings(**fields), lambda _: None)
        assert runner.capacity.page_size == PAGE
        return runner

    def alone(self):
        engine = Engine(self.runner())
        return [engine.generate([p], NEW, how)[0] for p, how in zip(self.prompts, self.sampling, strict=True)]

    @contextmanager
    def checked_engine(self, **fields):
        """Yields an engine that has given the right answers, and its steps."""
        runner, steps = self.runner(**fields), []
        launch = runner.launch
        runner.launch = lambda step: steps.append(step) or launch(step)
        engine = Engine(runner)
        assert engine.generate(self.prompts, NEW, self.sampling) == self.answers
        yield engine, steps
        assert engine.scheduler.pool.in_use == 0


@pytest.fixture(scope="module", params=[*FAMILIES, "smol", "llama-sampled"])
def case(request):
    name, _, sampled = request.param.partition("-")
    threads = torch.get_num_threads()
    torch.set_num_threads(1)  # on a busy machine, threads that wait for each other are many times slower
    yield Case(name, sampled)
    torch.set_num_threads(threads)


def test_alone(case):
    assert case.alone() == case.answers


def test_batched_and_then_cached(case):
    with case.checked_engine() as (engine, steps):
        assert {len(step.rows) for step in steps} == {3}
        assert engine.scheduler.cached_tokens == 0
        assert engine.generate(case.prompts, NEW, case.sampling) == case.answers
        assert engine.scheduler.cached_tokens == 3 * PAGE


def test_chunked_and_mixed_with_decodes(case):
    with case.checked_engine(step_tokens=13) as (_, steps):
        assert sum(step.counts == [1, 1, 11] for step in steps) >= 3


def test_preempted(case):
    with case.checked_engine(kv_tokens=7 * PAGE) as (engine, steps):
        assert engine.scheduler.preemptions > 0
        returns = [a for step in steps for a in step.admissions if len(a.tokens) // 4 > a.prompt_len]
        assert returns


def test_split(case):
    with running(case.runner(step_tokens=24)) as prefill, running(case.runner()) as decode:
        requests = zip(case.prompts, case.sampling, strict=True)
        splits = [Split(prefill, decode, prompt, NEW, sampling=how) for prompt, how in requests]
        assert [split.result() for split in splits] == case.answers
        assert [split.reused for split in splits] == [(0, length) for length in LENGTHS]
        assert decode.load("fetched_tokens") == sum(LENGTHS)
        assert decode.metric("failed_transfers_total") == 0
