"""Beside each other feature, drafts are made and accepted, and the text stays the model's own."""

import threading
from array import array

import pytest
from msgspec.structs import replace

import draft_models
import quantized_models
from draft_models import a_step_ahead, method  # noqa: F401
from fake_runner import prompt_of
from option_runs import Runners, one_thread, run, trained  # noqa: F401
from service import wait_until
from tandem.protocol.messages import Abort, Dismiss, Submit
from tandem.worker import loop, restores
from tandem.worker.engine import Engine
from test_draft_trees import TREE, LeafMeddler, always_trees  # noqa: F401
from test_speculation import NEW, PROMPTS, Meddler, accepted_share
from test_training_commands import Trainer
from tiny_models import CONTEXT, SHAPES, VOCAB, reference_tokens, save_model, tiny_model
from vision_models import drawing
from vision_runs import assert_same, case_of
from worker_link import ids, running

PROMPT = PROMPTS[2]


def drafting(shape, draft):
    """The settings for `ngram`, or for a draft model's chains or trees."""
    if shape == "ngram":
        return {"speculate": "ngram", "draft_tokens": 3}
    chains = {"speculate": "draft", "draft_model": str(draft), "draft_tokens": 3}
    return chains | TREE if shape == "trees" else chains


def meddle(runner, texts):
    """Random weights agree with no drafter, so most drafts are made right."""
    meddler = (LeafMeddler if runner.capacity.speculation.leaves else Meddler)(runner)
    meddler.expect(texts, 0.7)
    return meddler


@pytest.mark.parametrize("shape", ["ngram", "chains", "trees"])
@pytest.mark.parametrize("family", ["qwen2_vl", "gemma3", "idefics3"])
def test_a_model_that_sees_drafts_after_its_pictures_and_beside_those_of_others(family, shape):
    """Qwen2-VL shifts the positions after a picture, and Gemma 3 has windows and whole pictures."""
    case, small = case_of(family), tiny_model()

    def asks():
        """Two run at once, so the last comes when the first has ended."""
        return [
            case.ask("What is this?", new=2),
            case.ask("Is", drawing(1), "longer than any window here?", new=2 * NEW),
            case.ask(drawing(2, 33, 80), "or", drawing(3, 90, 60), new=NEW),
        ]

    plain = run(Engine(case.runners()), asks())
    runner = Runners(case.folder, "cpu", **drafting(shape, small), max_model_len=CONTEXT, max_running=2)()
    meddler, launch, mixed = meddle(runner, [ask.prompt + ask.output for ask in plain]), runner.launch, []

    def launch_and_note(step):
        before, launched = runner.residence.encoded.tokens, launch(step)
        mixed.append(step.drafted and runner.residence.encoded.tokens > before)
        return launched

    runner.launch, bare = launch_and_note, asks()
    for ask in bare:  # logprobs would hold sampling back a step, and rule trees out
        ask.options = ask.results = None
    run(engine := Engine(runner), bare)
    assert [ask.output for ask in bare] == [ask.output for ask in plain]
    assert engine.scheduler.accepted_tokens >= NEW and any(mixed)
    for known, proposed in meddler.seen[::4] if shape != "ngram" else ():
        assert proposed[:3] == reference_tokens(small, [min(token, VOCAB - 1) for token in known], 3)

    assert_same(run(engine := Engine(runner), asks()), plain)
    assert engine.scheduler.accepted_tokens >= NEW


@pytest.mark.parametrize("shape", ["ngram", "chains", "trees"])
def test_drafts_are_verified_far_past_a_sliding_window(shape):
    """With `ngram`, the pages that a window has left are given up meanwhile, and used again."""
    model = tiny_model("gemma3_text")
    new, prompts = 70, [prompt_of(length, vocab=500) for length in (150, 20)]
    runner = Runners(model, "cpu", **drafting(shape, model))(step_tokens=48)
    groups, texts = runner.capacity.groups, [p + reference_tokens(model, p, new) for p in prompts]
    assert bool(groups.windowed) == (shape == "ngram")
    if groups.windowed:
        runner.capacity = replace(runner.capacity, pages=groups.total * sum(map(len, texts)) // 16 - 4)
    meddler, engine = meddle(runner, texts), Engine(runner)
    assert engine.generate(prompts, new) == [text[-new:] for text in texts]
    assert engine.scheduler.accepted_tokens >= new and not engine.scheduler.preemptions
    for known, proposed in meddler.seen if shape != "ngram" else ():
        [text] = [text for text in texts if text[: len(known)] == known]
        assert (known + proposed[:3])[: len(text)] == text[: len(known) + 3]


@pytest.fixture(scope="module")
def fallbacks(tmp_path_factory):
    """One turns its own keys and has a window, and one has learned positions."""
    windows = {"layer_types": ["sliding_attention", "full_attention"], "sliding_window": 24}
    return {
        "cohere2": save_model(tmp_path_factory.mktemp("cohere2"), "cohere2", **windows, pad_token_id=None),
        "opt": save_model(tmp_path_factory.mktemp("opt"), "opt", ffn_dim=96, word_embed_proj_dim=32),
    }


@pytest.mark.parametrize(
    ("family", "shape"), [("cohere2", "ngram"), ("cohere2", "trees"), ("opt", "ngram"), ("opt", "chains")]
)
def test_the_fallback_verifies_and_drafts(family, shape, fallbacks):
    model, small = fallbacks[family], fallbacks["opt" if family == "cohere2" else "cohere2"]
    runner = Runners(model, "cpu", **drafting(shape, small))(step_tokens=32)
    texts = [prompt + reference_tokens(model, prompt, NEW) for prompt in PROMPTS]
    meddler, engine = meddle(runner, texts), Engine(runner)
    assert engine.generate(PROMPTS, NEW) == [text[-NEW:] for text in texts]
    assert engine.scheduler.accepted_tokens >= NEW
    for known, proposed in meddler.seen[::3] if shape != "ngram" else ():
        assert proposed[:3] == reference_tokens(small, known, 3)


@pytest.mark.parametrize("format", ["awq", "fp8_tensors", "gguf"])
def test_a_quantised_copy_of_the_model_drafts_as_its_dequantised_weights_do(format, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    model = save_model(tmp_path / "model", **SHAPES["qwen3"])
    if format == "gguf":
        small, exact = quantized_models.write_gguf(model, tmp_path, lambda _: "Q4_0")
    else:
        small, exact = quantized_models.write_pair(model, tmp_path, *getattr(quantized_models, format)())
    runners = Runners(model, "cpu", **drafting("chains", small))
    assert runners.loaded.draft.parts.weight_bytes < runners.loaded.parts.weight_bytes
    meddler, engine = Meddler(runner := runners()), Engine(runner)
    assert engine.generate(PROMPTS, NEW) == [reference_tokens(model, prompt, NEW) for prompt in PROMPTS]
    assert 0 < accepted_share(engine) < 1
    for known, proposed in meddler.seen[::2]:
        assert proposed == reference_tokens(exact, known, 3)


def pause_midway(link, new):
    """A request for `PROMPT`, of which some drafts have been verified."""
    runner, steps = link.loop.runner, link.loop.engine.launches
    launch = runner.launch

    def launch_then_pause(step):
        link.loop.paused = link.loop.engine.launches == steps + 5
        return launch(step)

    runner.launch = launch_then_pause
    id = link.submit(PROMPT, new)
    wait_until(lambda: link.loop.paused)
    Trainer(link).tell("pause")  # which answers once the steps in flight have ended
    del runner.launch
    assert link.metric("accepted_draft_tokens_total") > 0 and 6 < len(link.tokens[id]) < new - 6
    return id


def finish(link, id):
    """Its tokens, of which some were drafts."""
    before = link.metric("accepted_draft_tokens_total")
    Trainer(link).tell("resume")
    tokens = link.result(id)
    assert link.metric("accepted_draft_tokens_total") > before
    return tokens


@pytest.mark.parametrize("name", ["ngram", "draft", "eagle", "mtp"])
def test_a_stream_drafts_on_after_its_memory_was_released(name):
    model, settings, drafts = method(name)
    runner, whole = Runners(model, "cpu", **settings, draft_tokens=3)(), reference_tokens(model, PROMPT, 32)
    meddler = meddle(runner, [PROMPT + whole])
    with running(runner) as link:
        id, trainer = pause_midway(link, 32), Trainer(link)
        trainer.tell("release")
        assert not runner.residence.draft_pages.untyped_storage().nbytes()
        trainer.tell("retake")
        runner.pages.fill_(255)  # not a number, in place of whatever the allocator kept
        meddler.seen.clear()
        assert finish(link, id) == whole
    for known, proposed in meddler.seen if drafts else ():
        assert proposed == drafts(known, 3)


@pytest.mark.parametrize("name", ["ngram", "draft", "eagle", "mtp"])
def test_new_weights_verify_the_drafts_of_a_drafter_that_keeps_its_own(name, tmp_path):
    old, settings, drafts = method(name)
    new = trained(tmp_path / "new", old)
    if name == "eagle":  # the same head, which reads the new states and borrows the new ends
        drafts = draft_models.eagle(new, tmp_path / "head").drafts
    runners = Runners(old, "cpu", **settings, draft_tokens=3)
    own = runners.loaded.draft.parts.targets if drafts else {}
    kept, whole = {key: tensor.clone() for key, tensor in own.items()}, reference_tokens(old, PROMPT, 32)
    meddler = meddle(runner := runners(), [PROMPT + whole])
    with running(runner) as link:
        start = list(link.tokens[id := pause_midway(link, 32)])
        assert start == whole[: len(start)]
        Trainer(link).update(new)
        changed = start + reference_tokens(new, PROMPT + start, 32 - len(start))
        meddler.expect([PROMPT + changed], 0.7)
        assert finish(link, id) == changed != whole
    assert all(own[key].equal(tensor) for key, tensor in kept.items())
    for known, proposed in meddler.seen if name in ("draft", "eagle") else ():
        assert proposed == drafts(known, 3)


@pytest.mark.parametrize("name", ["ngram", "draft", "eagle"])
def test_a_draining_worker_hands_a_stream_over_with_its_drafters_pages(name, monkeypatch):
    """As a router moves it. The abort comes while drafts are in flight."""
    monkeypatch.setattr(loop, "QUIET_SECONDS", 600)
    monkeypatch.setattr(restores, "OFFER_SECONDS", 600)
    model, settings, drafts = method(name)
    runners, whole = Runners(model, "cpu", **settings, draft_tokens=3), reference_tokens(model, PROMPT, 50)
    leaver, taker, allowed = runners(), runners(), threading.Semaphore(14)
    meddle(leaver, [PROMPT + whole])
    meddler, launch, held = meddle(taker, [PROMPT + whole]), leaver.launch, threading.Event()

    def launch_until_held(step):
        if not allowed.acquire(blocking=False):
            held.set()
            allowed.acquire()
        return launch(step)

    leaver.launch, leaver.allowed = launch_until_held, allowed
    with running(leaver) as old, running(taker) as new:
        id = old.submit(PROMPT, 50)
        wait_until(held.is_set)
        old.worker.drain()
        old.send(Abort(id))
        old.release_steps()
        Trainer(old).tell("weights")  # its reply follows the stream's last token
        known = PROMPT + old.tokens[id]
        assert old.metric("accepted_draft_tokens_total") > 0 and 64 < len(known) < 90

        peer = replace(old.peer, tokens=len(known))
        new.send(moved := Submit(next(ids), array("i", known).tobytes(), len(PROMPT), 50, peer=peer))
        assert known + new.result(moved.id) == PROMPT + whole
        assert new.load("fetched_tokens") == (len(known) - 1) // 16 * 16
        assert new.metric("accepted_draft_tokens_total") > 0
        old.send(Dismiss())
        wait_until(lambda: not old.thread.is_alive())
    for known, proposed in meddler.seen if drafts else ():
        assert proposed == drafts(known, 3)
