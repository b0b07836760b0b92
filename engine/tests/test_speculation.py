"""Every method's drafts are its reference's, and whatever the drafts are, the text is the model's own."""

import random
import shutil
from collections import Counter
from functools import partial

import pytest
import torch
from llguidance import LLMatcher
from safetensors.torch import load_file, save_file

import draft_models
from draft_models import a_step_ahead, method  # noqa: F401
from fake_runner import prompt_of
from option_runs import DEVICES, Ask, Runners, check, mixed, one_thread, run  # noqa: F401
from rank_processes import answer, nodes, run_node, run_node_warming_up
from tandem.protocol.messages import Sampling
from tandem.protocol.options import Options
from tandem.protocol.status import Speculation
from tandem.runner import build
from tandem.runner.stages import grammar
from tandem.scheduler import speculating
from tandem.worker.engine import Engine
from tiny_models import SHAPES, VOCAB, reference_model, reference_tokens, save_model, tiny_model
from worker_link import Link, Split

PROMPTS, NEW = [prompt_of(length, vocab=500) for length in (3, 14, 45)], 12
METHODS = ["ngram", "draft", "eagle", "eagle3", "speculators", "mtp"]


@pytest.fixture(autouse=True)
def always_drafts(monkeypatch):
    monkeypatch.setattr(speculating, "choose_drafts", draft_models.always_draft)


class Meddler:
    """Notes a drafter's drafts, and replaces them: each is then right with the given chance."""

    def __init__(self, runner):
        self.drafter, self._rows = runner._planner.sampler._drafter, runner._planner.state.rows
        self._propose, self.drafter.propose = self.drafter.propose, self.propose
        runner._planner.state.holds_cached_tokens = True
        self.expect([], None)

    def expect(self, texts, chance):
        self._texts, self._chance, self.seen, self._random = texts, chance, [], random.Random(0)

    def propose(self, step, drafted):
        self._propose(step, drafted)
        for row in drafted[:, 0].tolist():
            tokens, known = self._rows.tokens[row], int(self._rows.known[row])
            text, tokens[known + step.draft] = tokens[:known].tolist(), 1 << 30  # a row starts out unwritten
            self.seen.append((text, tokens[known : known + step.draft].tolist()))
            for whole in (whole for whole in self._texts if whole[:known] == text):
                for at, token in enumerate(whole[known : known + step.draft], known):
                    tokens[at] = token if self._random.random() < self._chance else (token + 1) % VOCAB


def accepted_share(engine):
    return engine.scheduler.accepted_tokens / engine.scheduler.draft_tokens


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("name", METHODS)
def test_right_partly_right_and_wrong_drafts_give_transformers_text(name, device):
    model, settings, drafts = method(name)
    runner = Runners(model, device, **settings, draft_tokens=3)(step_tokens=32)
    meddler, texts = (
        Meddler(runner),
        [prompt + reference_tokens(model, prompt, NEW + 3) for prompt in PROMPTS],
    )
    for chance, least, most in ((1, 1, 1), (0.7, 0.2, 0.8), (0, 0, 0)):
        engine = Engine(runner)
        meddler.expect(texts, chance)
        assert engine.generate(PROMPTS, NEW) == [text[-NEW - 3 : -3] for text in texts]
        assert least <= accepted_share(engine) <= most
        for known, proposed in meddler.seen[::2] if drafts else ():
            assert proposed == drafts(known, len(proposed))


def test_triton_kernels_draft_and_verify_alike(monkeypatch):
    """Without a GPU, they run in the interpreter, where timing steps would take a minute."""
    monkeypatch.setattr(
        build, "measure_costs", lambda _, most, draws, leaves: Speculation(most, draws, (), (), 0)
    )
    model, settings, drafts = method("eagle")
    runner = Runners(model, "auto", **settings, attention="triton", draft_tokens=2, max_running=1)()
    meddler, text = Meddler(runner), PROMPTS[1] + reference_tokens(model, PROMPTS[1], 9)
    meddler.expect([text], 0.7)
    assert (engine := Engine(runner)).generate([PROMPTS[1]], 7) == [text[-9:-2]]
    assert 0 < accepted_share(engine) < 1
    assert all(proposed == drafts(known, 2) for known, proposed in meddler.seen)


@pytest.mark.parametrize("name", ["ngram", "draft", "eagle"])
def test_drafts_after_a_cache_hit_are_those_of_a_cold_run(name):
    model, settings, _ = method(name)
    engine = Engine(runner := Runners(model, "cpu", **settings)())
    meddler, prompt = Meddler(runner), PROMPTS[2] + PROMPTS[2][:3]
    engine.generate([prompt], NEW)
    cold = meddler.seen
    engine.generate([prompt_of(70, vocab=500)], 2)  # which takes the same row
    meddler.expect([], None)
    engine.generate([prompt], NEW)
    assert engine.scheduler.cached_tokens == 32
    assert meddler.seen == cold


@pytest.fixture(scope="module")
def runners():
    """A plain one, and one that speculates."""
    return Runners(tiny_model(), "cpu")(), Runners(tiny_model(), "cpu", speculate="ngram")()


def steered():
    thinks = 'start: /[a-c]{4}/ "</think>" %json {"type": "array", "items": {"enum": [1, 2]}, "minItems": 4}'
    ways = [
        (Options(grammar=LLMatcher.grammar_from_lark(thinks), logprobs=2), Sampling(1, temperature=1.0)),
        (Options(grammar=LLMatcher.grammar_from_regex("[0-9]{5}")), Sampling()),
        (Options(min_tokens=7, logit_bias={VOCAB - 1: 50, 9: 3}), Sampling()),
        (None, Sampling(2, 0, 0.9, 40, 0.9, 0.01, 0.4, 0.7, 1.2)),
    ]
    return [Ask(prompt_of(9, n, 500), 40, *way, frozenset([VOCAB - 1])) for n, way in enumerate(ways)]


@pytest.fixture
def meddler(runners):
    meddler = Meddler(runners[1])
    yield meddler
    del meddler.drafter.propose


@pytest.mark.parametrize("chance", [1, 0.7, 0])
def test_grammars_stops_penalties_and_seeds_give_what_they_give_without_drafts(chance, runners, meddler):
    plain = run(Engine(runners[0]), steered())
    assert [len(ask.output) for ask in plain[1:]] == [6, 8, 40]
    meddler.expect([ask.prompt + ask.output + [VOCAB - 1] * 4 for ask in plain], chance)
    drafted = run(engine := Engine(runners[1]), steered())
    assert [(ask.output, ask.ended.reason) for ask in drafted] == [(a.output, a.ended.reason) for a in plain]
    assert (accepted_share(engine) > chance / 3) == (chance > 0)


@pytest.mark.parametrize("name", ["draft", "eagle", "eagle3", "mtp"])
def test_a_drafter_with_pages_runs_past_stops_and_into_a_grammar(name):
    model, settings, _ = method(name)
    plain, runner = run(Engine(Runners(model, "cpu")()), steered()), Runners(model, "cpu", **settings)()
    Meddler(runner).expect([ask.prompt + ask.output + [VOCAB - 1] * 4 for ask in plain], 0.8)
    drafted = run(engine := Engine(runner), steered())
    assert [(ask.output, ask.ended.reason) for ask in drafted] == [(a.output, a.ended.reason) for a in plain]
    assert accepted_share(engine) > 0.2


def test_a_grammar_that_fails_only_after_a_draft_draws_again(runners, meddler, monkeypatch):
    class Failing:
        """An executor whose copies of matchers all fail."""

        def __init__(self, threads):
            self.unsafe_compute_mask_ptr, self._threads = threads.unsafe_compute_mask_ptr, threads

        def consume_token_par(self, pairs):
            wrong = [(matcher, token if matcher in originals else 300) for matcher, token in pairs]
            self._threads.consume_token_par(wrong)

    def note(wish, unseen=grammar.Constrained.unseen):
        originals.append(wish.matcher)
        return unseen(wish)

    [plain], stage, originals = run(Engine(runners[0]), steered()[:1]), runners[1]._pipeline._stages[-1], []
    monkeypatch.setattr(grammar.Constrained, "unseen", note)
    monkeypatch.setattr(stage, "_threads", Failing(stage._threads))
    meddler.expect([plain.prompt + plain.output], 1)
    [drafted] = run(engine := Engine(runners[1]), steered()[:1])
    assert (drafted.output, len(drafted.results.logprobs)) == (plain.output, len(plain.output))
    assert meddler.seen and not engine.scheduler.accepted_tokens


def test_logprobs_and_hidden_states_are_transformers(runners, meddler):
    asks = mixed(16)
    meddler.expect([ask.prompt + reference_tokens(tiny_model(), ask.prompt, 13) for ask in asks], 0.7)
    for ask in run(engine := Engine(runners[1]), asks):
        check(tiny_model(), ask)
    assert accepted_share(engine) > 0


def test_a_draft_never_passes_the_context_and_streams_survive_preemption():
    model = tiny_model()
    runners = Runners(model, "cpu", speculate="draft", draft_model=str(model), max_model_len=48)
    engine = Engine(runners(kv_tokens=80))
    assert engine.generate(PROMPTS, 99) == [reference_tokens(model, p, 48 - len(p)) for p in PROMPTS]
    assert engine.scheduler.preemptions > 0
    assert accepted_share(engine) == 1


@pytest.mark.parametrize("name", ["ngram", "eagle", "eagle3", "mtp"])
def test_no_method_drafts_past_the_context(name):
    model, settings, _ = method(name)
    runner = Runners(model, "cpu", **settings, max_model_len=48)()
    texts = [reference_tokens(model, prompt, 48 - len(prompt)) for prompt in PROMPTS]
    Meddler(runner).expect([prompt + text for prompt, text in zip(PROMPTS, texts, strict=True)], 1)
    assert (engine := Engine(runner)).generate(PROMPTS, 99) == texts
    assert accepted_share(engine) == 1


def test_sampled_text_has_the_models_distribution_and_not_the_drafters(tmp_path):
    model, draft = tiny_model(), shutil.copytree(tiny_model(), tmp_path / "draft")
    tensors = load_file(draft / "model.safetensors")
    tensors["lm_head.weight"] += torch.randn(VOCAB, 64, generator=torch.Generator().manual_seed(0)) * 0.04
    save_file(tensors, draft / "model.safetensors")
    check_distribution(
        model, Runners(model, "cpu", speculate="draft", draft_model=str(draft), max_running=16)()
    )


@pytest.mark.parametrize("name", ["ngram", "eagle", "eagle3", "mtp"])
def test_sampled_text_has_the_models_distribution_though_drafts_favour_the_likeliest(name):
    model, settings, _ = method(name)
    runner = Runners(model, "cpu", **settings, max_running=16, draft_tokens=1)()
    Meddler(runner).expect([PROMPTS[0] + reference_tokens(model, PROMPTS[0], 4)], 1)
    check_distribution(model, runner)


def check_distribution(model, runner):
    """The second token is drawn where a draft is judged, and the third after an accepted one."""
    engine, count = Engine(runner), 600
    samplings = [Sampling(seed, temperature=0.7, top_k=2) for seed in range(count)]
    found = Counter(tuple(text[:3]) for text in engine.generate([PROMPTS[0]] * count, 4, samplings))

    chances = {(): 1.0}
    for _ in range(3):
        with torch.no_grad():
            best = (
                reference_model(str(model))(torch.tensor([[*PROMPTS[0], *t] for t in chances]))
                .logits[:, -1]
                .topk(2)
            )
        chances = {
            (*text, token): chance * share
            for (text, chance), tokens, scores in zip(chances.items(), best.indices, best.values, strict=True)
            for token, share in zip(tokens.tolist(), (scores / 0.7).softmax(0).tolist(), strict=True)
        }
    assert found.keys() <= chances.keys()
    assert sum((found[text] - count * p) ** 2 / (count * p) for text, p in chances.items()) < 18.5  # p = 0.01
    assert 0.1 < accepted_share(engine) < 0.9


@pytest.mark.parametrize("vocab", [VOCAB - 64, VOCAB + 64])
def test_a_small_model_may_pad_its_vocabulary_differently(vocab, tmp_path):
    draft = save_model(tmp_path, **SHAPES["llama"], vocab_size=vocab, eos_token_id=None)
    engine = Engine(Runners(tiny_model(), "cpu", speculate="draft", draft_model=str(draft))())
    assert engine.generate(PROMPTS, NEW) == [reference_tokens(tiny_model(), p, NEW) for p in PROMPTS]


def run_drafting_node(arguments, log):
    draft_models.draft_always()
    run_node(arguments, log)


def test_a_drafters_pages_move_between_workers_that_are_cut_differently():
    """The drafter is the model itself, so it is right only if it has the prompt's keys and values."""
    model = tiny_model()
    start = partial(nodes, model, run_drafting_node, speculate="draft", draft_model=model)
    with start(role="prefill") as first, start(role="decode", tp=2) as second:
        source, reader = Link(*first.replicas()), Link(*second.replicas())
        for there, here, prompt in ((source, reader, PROMPTS[2]), (reader, source, prompt_of(50, vocab=500))):
            split = Split(there, here, prompt, NEW)
            assert (split.result(), split.reused) == (reference_tokens(model, prompt, NEW), (0, len(prompt)))
            assert here.metric("accepted_draft_tokens_total") == here.metric("draft_tokens_total") > 0


def test_a_head_drafts_beside_tensor_and_expert_parallelism():
    model, settings, _ = method("mtp")
    with nodes(model, run_drafting_node, tp=2, dp=2, ep=4, **settings) as worker:
        asks = dict(zip(worker.replicas(), (mixed(16), mixed(16)[2:3]), strict=True))
        answer(asks)
        assert all(Link(port).metric("draft_tokens_total") > 0 for port in asks)
    for ask in (ask for some in asks.values() for ask in some):
        check(model, ask)


def run_drafting_node_warming_up(arguments, log):
    draft_models.draft_always()
    run_node_warming_up(arguments, log)


def test_a_head_drafts_in_padded_steps_after_warming_up():
    model, settings, _ = method("eagle3")
    with nodes(model, run_drafting_node_warming_up, tp=2, max_running=4, **settings) as worker:
        answer({worker.replicas()[0]: (asks := mixed(16))})
        assert worker.log().count("captured") == 2
    for ask in asks:
        check(model, ask)
