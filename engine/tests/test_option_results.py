"""Logprobs and hidden states are transformers' in fp32, each sent once, however a request is scheduled."""

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from fake_runner import prompt_of
from option_runs import DEVICES, Ask, Runners, floats, one_thread, run  # noqa: F401
from tandem.protocol.options import Options, read_logprobs
from tandem.runner.stages import hidden, logprobs
from tandem.worker.engine import Engine
from tiny_models import CONTEXT, VOCAB, reference_model, reference_tokens, tiny_model

NEW = 9
CLOSE = {"atol": 2e-4, "rtol": 0}


@pytest.fixture(scope="module", params=DEVICES)
def runners(request):
    return Runners(tiny_model("qwen3"), request.param)


def mixed(page):
    """Every option, at different depths and starts, beside a request with none."""
    lengths = [3 * page - 4, 2 * page - 2, page - 1, 2 * page, 1]
    options = [
        Options(logprobs=5, prompt_logprobs=3, hidden_from=0),
        Options(logprobs=0, prompt_logprobs=0, prompt_logprobs_from=page + 3),
        None,
        Options(logprobs=2, hidden_from=2 * page - 1),
        Options(logprobs=1, prompt_logprobs=1, hidden_from=0),
    ]
    return [Ask(prompt_of(n, vocab=500), NEW, how) for n, how in zip(lengths, options, strict=True)]


def check(model, ask):
    assert ask.ended.reason == "length"
    assert ask.output == reference_tokens(model, ask.prompt, ask.max_tokens)
    if not ask.options:
        return
    options, results, tokens, length = ask.options, ask.results, ask.prompt + ask.output, len(ask.prompt)
    with torch.no_grad():
        exact = reference_model(str(model))(torch.tensor([tokens]), output_hidden_states=True)
    table = exact.logits[0].log_softmax(1)

    def check_scores(rows, positions, top):
        for row, position in zip(rows, positions if top is not None else [], strict=True):
            found, scores = read_logprobs(row), table[position - 1]
            own = scores[tokens[position]]
            torch.testing.assert_close(torch.tensor(found.logprob), own, **CLOSE)
            assert (scores > own + CLOSE["atol"]).sum() < found.rank <= (scores >= own - CLOSE["atol"]).sum()
            listed = torch.tensor([logprob for _, logprob in found.top])
            torch.testing.assert_close(listed, scores.topk(top).values, **CLOSE)
            torch.testing.assert_close(listed, scores[[token for token, _ in found.top]], **CLOSE)

    check_scores(results.logprobs, range(length, len(tokens)), options.logprobs)
    check_scores(
        results.prompt_logprobs, range(options.prompt_logprobs_from, length), options.prompt_logprobs
    )
    if options.hidden_from is not None:
        states = exact.hidden_states[-1][0, options.hidden_from : max(length, len(tokens) - 1)]
        torch.testing.assert_close(floats(results.hidden), states, **CLOSE)
    assert ask.rows_sent == len(results.logprobs) + len(results.prompt_logprobs) + len(results.hidden)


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
