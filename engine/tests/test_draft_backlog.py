"""A draft model rests while nothing is drafted, and neither its drafts nor its pages show it."""

import random

import pytest
import torch

import draft_models
from draft_models import a_step_ahead, method  # noqa: F401
from fake_runner import prompt_of
from option_runs import DEVICES, Runners, one_thread  # noqa: F401
from tandem.runner.speculation.backlog import Span, passes
from tandem.scheduler import speculating
from tandem.worker.engine import Engine
from test_speculation import Meddler, accepted_share
from tiny_models import reference_tokens, tiny_model

PROMPTS = [prompt_of(length, seed, 500) for seed, length in enumerate((3, 14, 45, 1))]


@pytest.fixture
def draft_in(monkeypatch):
    """Sets the share of steps with drafts, each for some of its streams."""

    def choose(share):
        def sometimes(*arguments):
            length, streams = draft_models.always_draft(*arguments)
            if chance.random() >= share:
                return 0, []
            return length, chance.sample(streams, chance.randint(1, len(streams)))

        chance = random.Random(0)
        monkeypatch.setattr(speculating, "choose_drafts", sometimes)
        monkeypatch.setattr(speculating, "probe_is_due", lambda *_: False)

    return choose


def drafting_itself(device, **settings):
    """Its drafts are all right, unless it lacks a key or a value."""
    return Runners(tiny_model(), device, speculate="draft", draft_model=str(tiny_model()), **settings)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("step_tokens", [12, 512])
def test_drafts_after_a_rest_are_those_of_the_draft_model(step_tokens, device, draft_in):
    model, settings, drafts = method("draft")
    runner = Runners(model, device, **settings, draft_tokens=3)(step_tokens=step_tokens)
    meddler, texts = Meddler(runner), [prompt + reference_tokens(model, prompt, 73) for prompt in PROMPTS]
    meddler.expect(texts, 0.5)
    draft_in(0.15)
    assert Engine(runner).generate(PROMPTS, 70) == [text[-73:-3] for text in texts]
    assert len(meddler.seen) > 8
    assert all(proposed == drafts(known, len(proposed)) for known, proposed in meddler.seen)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("share", [0, 0.3])
def test_every_cached_page_has_the_drafters_keys_and_values(share, device, draft_in):
    """Some drafts miss, so a step is planned from bounds. Rows are reused, and streams preempted."""
    runners, prompts = drafting_itself(device, max_running=3), [*PROMPTS, prompt_of(20, 9, 500)]
    new = 2 * runners.page + 5
    engine = Engine(runner := runners(kv_tokens=45 + new + runners.page))
    Meddler(runner).expect([prompt + reference_tokens(tiny_model(), prompt, new) for prompt in prompts], 0.5)
    draft_in(share)
    pool, checked = engine.scheduler.pool, set()

    def finish(original=engine.finish):
        original()
        if engine.in_flight:
            engine.in_flight[0][0].tokens()
        for name in set(pool.names()) - checked:
            model, draft = runner.pages[pool.find(name)].view(torch.float32).chunk(2)
            torch.testing.assert_close(draft, model, atol=1e-4, rtol=0)
            checked.add(name)

    engine.finish = finish
    engine.generate(prompts, new)
    assert len(checked) >= 2 * len(prompts)
    assert engine.scheduler.preemptions > 0
    assert (engine.scheduler.draft_tokens > 0) == (share > 0)


@pytest.mark.parametrize("device", DEVICES)
def test_it_runs_once_a_page_and_the_next_turn_drafts_from_those_pages(device, draft_in):
    runners = drafting_itself(device)
    engine, page, sizes = Engine(runner := runners()), runners.page, []
    planner = runner._planner.sampler._drafter._planner
    planner.begin = lambda step, begin=planner.begin: sizes.append(step.counts) or begin(step)
    draft_in(0)
    [text] = engine.generate([PROMPTS[3]], 3 * page + 2)
    assert sizes == [[1], [page - 1], [page], [page]]  # a prompt, which may be leased, never waits

    draft_in(1)
    engine.generate([PROMPTS[3] + text], 12)
    assert engine.scheduler.cached_tokens == 3 * page
    assert accepted_share(engine) == 1


def test_spans_are_cut_into_steps_in_their_order():
    steps = passes([Span(5, 10, 3), Span(2, 0, 9), Span(7, 4, 1)], room=4)
    assert [list(zip(step.rows, step.starts, step.counts, strict=True)) for step in steps] == [
        [(5, 10, 3), (2, 0, 1)],
        [(2, 1, 4)],
        [(2, 5, 4)],
        [(7, 4, 1)],
    ]
