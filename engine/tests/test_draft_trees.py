"""A tree's leaves give tokens where its chain misses, and the text stays the model's own."""

import pytest
import torch

import draft_models
from draft_models import a_step_ahead, method  # noqa: F401
from fake_runner import prompt_of
from option_runs import DEVICES, Ask, Runners, check, one_thread, run  # noqa: F401
from rank_processes import answer, nodes
from tandem.config.engine import EngineSettings, check_speculation
from tandem.config.errors import SetupError
from tandem.protocol.messages import Sampling
from tandem.protocol.options import Options
from tandem.protocol.status import Speculation
from tandem.runner import build
from tandem.scheduler import speculating
from tandem.scheduler.draft_length import leaves_pay
from tandem.worker.engine import Engine
from test_speculation import NEW, PROMPTS, Meddler, run_drafting_node
from tiny_models import VOCAB, reference_model, reference_tokens, tiny_model
from worker_link import Link

TREE = {"draft_tokens": 3, "draft_branches": 3}


@pytest.fixture(autouse=True)
def always_trees(monkeypatch):
    monkeypatch.setattr(speculating, "choose_drafts", draft_models.always_draft)
    monkeypatch.setattr(speculating, "leaves_pay", lambda *_: True)


class LeafMeddler(Meddler):
    """Where it makes the chain wrong, the right token is one of the leaves."""

    def propose(self, step, drafted):
        self._propose(step, drafted)
        for row in drafted[:, 0].tolist():
            tokens, known = self._rows.tokens[row], int(self._rows.known[row])
            text = tokens[:known].tolist()
            self.seen.append((text, tokens[known : known + step.draft].tolist()))
            for whole in (whole for whole in self._texts if whole[:known] == text):
                for at, token in enumerate(whole[known : known + step.depth]):
                    wrong = self._random.random() >= self._chance
                    tokens[known + at] = (token + 1) % VOCAB if wrong else token
                    if wrong and step.leaves:
                        leaf = at * step.leaves + self._random.randrange(step.leaves)
                        tokens[known + step.depth + leaf] = token


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("name", ["draft", "eagle", "eagle3", "mtp"])
def test_leaves_are_accepted_and_the_drafter_goes_on_from_them(name, device):
    model, settings, drafts = method(name)
    runner = Runners(model, device, **settings, **TREE)(step_tokens=48)
    meddler, texts = LeafMeddler(runner), [p + reference_tokens(model, p, NEW + 4) for p in PROMPTS]
    for chance in (0, 0.6, 1):
        engine = Engine(runner)
        meddler.expect(texts, chance)
        assert engine.generate(PROMPTS, NEW) == [text[-NEW - 4 : -4] for text in texts]
        assert engine.scheduler.accepted_tokens >= len(PROMPTS) * (NEW // 2 - 2)
        for known, proposed in meddler.seen[::2]:
            assert proposed[:3] == drafts(known, 3)


def test_leaves_are_the_drafters_next_best_tokens():
    model, settings, _ = method("draft")
    runner = Runners(model, "cpu", **settings, **TREE)()
    meddler = LeafMeddler(runner)
    Engine(runner).generate(PROMPTS[:2], 4)
    assert meddler.seen
    for known, proposed in meddler.seen:
        with torch.no_grad():
            logits = reference_model(settings["draft_model"])(torch.tensor([known + proposed[:2]])).logits
        assert proposed[3:] == logits[0, -3:].topk(3).indices[:, 1:].flatten().tolist()


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("gpt_oss", {"kv_cache_dtype": "fp8"}),
        ("llama4_text", {}),
        ("llama", {"attention": "triton"}),
        pytest.param("deepseek_v3", {"attention": "triton"}, marks=pytest.mark.gpu),
    ],
    ids=str,
)
def test_seeded_text_with_penalties_is_that_of_a_run_without_drafts(family, settings, monkeypatch):
    """The prompt ends so that a leaf lies in another page than the position that it moves to."""
    monkeypatch.setattr(
        build, "measure_costs", lambda _, *sizes: Speculation(*sizes[:2], (), (), 0, sizes[2])
    )
    model, prompt, new = tiny_model(family), prompt_of(59, vocab=500), 7
    sampling = Sampling(2, 0, 0.9, 40, 0.9, 0.01, 0.4, 0.7, 1.2)
    plain = Engine(Runners(model, "cpu", **settings | {"attention": "torch"})()).generate(
        [prompt], new, sampling
    )
    drafting = {"speculate": "draft", "draft_model": str(tiny_model()), "max_running": 1}
    runner = Runners(model, "auto", **settings, **drafting, draft_tokens=2, draft_branches=3)()
    LeafMeddler(runner).expect([prompt + plain[0]], 0.4)
    engine = Engine(runner)
    assert engine.generate([prompt], new, sampling) == plain
    assert engine.scheduler.accepted_tokens >= 3


def test_a_request_with_options_gets_chains():
    model, settings, _ = method("draft")
    engine = Engine(Runners(model, "cpu", **settings, **TREE)())
    [ask] = run(engine, [Ask(PROMPTS[1], 6, Options(logprobs=2))])
    check(model, ask)
    assert 0 < engine.scheduler.draft_tokens <= 3 * 5


def test_every_rank_of_a_tensor_group_moves_its_leaves():
    """The drafter is the model, which draws as it would without penalties: they make its chain miss."""
    model, sampling = tiny_model(), Sampling(frequency_penalty=1.0)
    plain = Engine(Runners(model, "cpu")()).generate([PROMPTS[2]], 80, sampling)
    with nodes(model, run_drafting_node, tp=2, speculate="draft", draft_model=model, **TREE) as worker:
        answer({(port := worker.replicas()[0]): [ask := Ask(PROMPTS[2], 80, None, sampling)]})
        assert Link(port).metric("draft_tokens_total") % 9 == 0
    assert [ask.output] == plain


def test_leaves_pay_while_tokens_are_cheap_and_chains_miss():
    costs = Speculation(4, 512, (1, 64, 512), (5e-3, 5.5e-3, 20e-3), 2e-4, 2)
    assert leaves_pay([0.7], 4, 1, 0.4, costs)
    assert not leaves_pay([0.7], 4, 1, 0.0, costs)
    assert not leaves_pay([1.0], 4, 1, 0.4, costs)
    assert not leaves_pay([0.7] * 30, 4, 30, 0.4, costs)


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"speculate": "ngram"}, "draft, eagle or mtp"),
        ({"speculate": "mtp", "draft_tokens": 6}, "at most 16"),
    ],
)
def test_an_impossible_tree_is_refused(settings, cause):
    with pytest.raises(SetupError, match=cause):
        check_speculation(EngineSettings(**settings, draft_branches=3))
