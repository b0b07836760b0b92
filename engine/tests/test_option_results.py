"""Logprobs and hidden states are transformers' in fp32, each sent once, however a request is scheduled."""

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from fake_runner import prompt_of
from option_runs import CLOSE, DEVICES, NEW, Ask, Runners, check, floats, mixed, one_thread, run  # noqa: F401
from tandem.protocol.options import Options
from tandem.runner.stages import hidden, logprobs
from tandem.worker.engine import Engine
from tiny_models import CONTEXT, VOCAB, tiny_model


@pytest.fixture(scope="module", params=DEVICES)
def runners(request):
    return Runners(tiny_model("qwen3"), request.param)


def test_batched_and_then_with_the_prefix_cached(runners):
    engine, page = Engine(runners()), runners.page
    for cached in ([0, 0, 0, 0, 0], [0, page, 0, page, 0]):
        asks = run(engine, mixed(page))
        assert [ask.cached for ask in asks] == cached
        for ask in asks:
            check(runners.model, ask)


@pytest.mark.parametrize("step_tokens", [1, 7])
def test_chunked(runners, step_tokens):
    for ask in run(Engine(runners(step_tokens=step_tokens)), mixed(runners.page)):
        check(runners.model, ask)


@pytest.mark.parametrize("step_tokens", [4, 512])
def test_preempted(runners, step_tokens):
    engine = Engine(runners(kv_tokens=5 * runners.page, step_tokens=step_tokens))
    for ask in run(engine, mixed(runners.page)):
        check(runners.model, ask)
    assert engine.scheduler.preemptions > 0


def test_recovered_on_another_worker_after_every_few_rows(runners):
    engines, asks = [Engine(runners(step_tokens=11)) for _ in range(2)], mixed(runners.page)

    def progress():
        return sum(ask.rows_sent + len(ask.output) for ask in asks)

    moves = 0
    while not all(ask.ended for ask in asks):
        before, moves = progress(), moves + 1
        run(engines[moves % 2], asks, until=lambda before=before: progress() > before + 12)
    assert moves > 8
    for ask in asks:
        check(runners.model, ask)


def test_a_prompt_that_fills_the_context_is_scored_with_no_token(runners):
    options = Options(prompt_logprobs=1, hidden_from=CONTEXT - 2)
    asks = [
        Ask(prompt_of(CONTEXT, vocab=500), 0, options),
        Ask([7], 0, Options(prompt_logprobs=1)),
        Ask([8], 3),
    ]
    for ask in run(Engine(runners()), asks):
        check(runners.model, ask)
    assert [len(ask.output) for ask in asks] == [0, 0, 3]


def test_only_a_slice_of_a_long_prompt_has_logits_at_a_time(runners):
    rows = []

    class Watch(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            result = function(*args, **kwargs or {})
            if isinstance(result, torch.Tensor) and result.dim() == 2 and result.shape[1] == VOCAB:
                rows.append(len(result))
            return result

    engine = Engine(runners(step_tokens=1000))
    with Watch():
        [ask] = run(engine, [Ask(prompt_of(900, vocab=500), 0, Options(prompt_logprobs=20))])
    assert len(ask.results.prompt_logprobs) == 899
    assert max(rows) == logprobs.SLICE_ROWS


def test_a_step_sends_a_bounded_share_of_hidden_states(runners, monkeypatch):
    monkeypatch.setattr(hidden, "STEP_BYTES", 10 * 4 * runners.loaded.model.width)
    runner, sizes = runners(), []
    launch = runner.launch
    runner.launch = lambda step: sizes.append(sum(n for n in step.counts if n > 1)) or launch(step)
    asks = [Ask(prompt_of(n, vocab=500), 2, Options(hidden_from=0)) for n in (35, 8, 8)]
    for ask in run(Engine(runner), asks):
        check(runners.model, ask)
    assert max(sizes) == 10
