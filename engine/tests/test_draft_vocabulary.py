"""A draft model may differ from the model in padding and added tokens, and in no other token."""

import json
import shutil

import pytest
import torch
from llguidance import LLMatcher
from safetensors.torch import load_file, save_file

from draft_models import a_step_ahead  # noqa: F401
from fake_runner import prompt_of
from option_runs import DEVICES, Ask, Runners, one_thread, run  # noqa: F401
from quantized_models import edit_config
from tandem.config.errors import SetupError
from tandem.protocol.messages import Sampling
from tandem.protocol.options import Options
from tandem.runner.speculation.vocabulary import check_vocabulary
from tandem.weights.source import model_folder
from tandem.worker.engine import Engine
from test_draft_trees import TREE, always_trees  # noqa: F401
from test_speculation import Meddler, accepted_share
from tiny_models import SHAPES, SMOL, VOCAB, reference_model, reference_tokens, save_model

NARROW, WIDE, NEW = VOCAB + 8, VOCAB + 192, 24


@pytest.fixture(scope="module")
def sizes(tmp_path_factory):
    """One model and one tokenizer, with two amounts of padding. Being random, the padding is often drawn."""
    root = tmp_path_factory.mktemp("sizes")
    wide = save_model(root / "wide", **SHAPES["llama"], vocab_size=WIDE)
    narrow, tensors = shutil.copytree(wide, root / "narrow"), load_file(wide / "model.safetensors")
    tensors |= {name: tensors[name][:NARROW] for name in ("model.embed_tokens.weight", "lm_head.weight")}
    save_file(tensors, narrow / "model.safetensors", {"format": "pt"})
    edit_config(narrow, vocab_size=NARROW)
    return {NARROW: narrow, WIDE: wide}


def drafting(sizes, vocab, device="cpu", **settings):
    other = sizes[NARROW + WIDE - vocab]
    return Runners(sizes[vocab], device, speculate="draft", draft_model=str(other), **settings)()


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("settings", [{"draft_tokens": 3}, TREE], ids=["chains", "trees"])
def test_tokens_beyond_the_drafters_embedding_cost_only_drafts(settings, device, sizes):
    prompts = [prompt_of(14, vocab=500), [*prompt_of(30, vocab=500), NARROW, 7, WIDE - 1]]
    meddler, engine = Meddler(runner := drafting(sizes, WIDE, device, **settings)), Engine(runner)
    texts = engine.generate(prompts, NEW)
    assert texts == [reference_tokens(sizes[WIDE], prompt, NEW) for prompt in prompts]
    assert all(max(text[:-1]) >= NARROW for text in texts)
    assert 0 < accepted_share(engine) < 1
    for known, proposed in meddler.seen[::2]:
        assert proposed[:3] == reference_tokens(sizes[NARROW], [min(t, NARROW - 1) for t in known], 3)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("settings", [{"draft_tokens": 3}, TREE], ids=["chains", "trees"])
def test_a_drafter_proposes_no_token_beyond_the_models_embedding(settings, device, sizes):
    """Without those, the two are one model, so every chain is right."""
    prompt = prompt_of(14, vocab=500)
    meddler, engine = Meddler(runner := drafting(sizes, NARROW, device, **settings)), Engine(runner)
    [text] = engine.generate([prompt], NEW)
    assert text == reference_tokens(sizes[NARROW], prompt, NEW)
    assert accepted_share(engine) == 3 / len(meddler.seen[0][1])
    assert max(token for _, proposed in meddler.seen for token in proposed) < NARROW
    with torch.no_grad():
        favourites = reference_model(str(sizes[WIDE]))(torch.tensor([prompt + text])).logits.argmax(-1)
    assert favourites[0, len(prompt) :].max() >= NARROW


@pytest.mark.parametrize("vocab", [NARROW, WIDE])
def test_seeds_penalties_and_grammars_give_the_plain_text_whichever_is_wider(vocab, sizes):
    def asks():
        words = Options(grammar=LLMatcher.grammar_from_regex("( w[0-9]+){200}"))
        ways = [
            (None, Sampling(1, temperature=0.8, top_k=NARROW + 9, top_p=0.9)),
            (None, Sampling(2, temperature=0.8, frequency_penalty=0.5, repetition_penalty=1.2)),
            (words, Sampling(3, temperature=0.8)),
        ]
        return [Ask([*prompt_of(9, vocab=500), vocab - 1], NEW, *way) for way in ways]

    plain, runner = run(Engine(Runners(sizes[vocab], "cpu")()), asks()), drafting(sizes, vocab)
    for ask, wanted in zip(asks(), plain, strict=True):
        run(engine := Engine(runner), [ask])
        assert ask.output == wanted.output and len(ask.output) == NEW
        assert accepted_share(engine) > 0


def rewritten(folder, change):
    """SmolLM2's tokenizer, with its `vocab` and `merges` changed."""
    tokenizer = json.loads((model_folder(SMOL, weights=False) / "tokenizer.json").read_text())
    change(tokenizer["model"]["vocab"], tokenizer["model"]["merges"], tokenizer["added_tokens"])
    (folder / "tokenizer.json").write_text(json.dumps(tokenizer))
    return folder


@pytest.mark.parametrize("listed", [False, True], ids=["merges as text", "merges as lists"])
def test_a_tokenizer_that_stops_short_of_the_models_is_refused(listed, tmp_path):
    def spell(vocab, merges, added):
        pairs = [pair.split(" ") if isinstance(pair, str) else pair for pair in merges]
        merges[:] = pairs if listed else map(" ".join, pairs)

    def shorten(vocab, merges, added):
        for token in sorted(vocab, key=vocab.get)[-1000:]:
            del vocab[token]
        del merges[-1000:]

    (tmp_path / "short").mkdir()
    whole, short = rewritten(tmp_path, spell), rewritten(tmp_path / "short", shorten)
    with pytest.raises(SetupError, match="another vocabulary, which lacks 1000 of the model's tokens"):
        check_vocabulary(short, whole)
    check_vocabulary(whole, short)


def test_added_tokens_and_padding_may_follow_as_in_a_gguf_file(tmp_path):
    def pad(vocab, merges, added):
        added.append({"id": len(vocab), "content": "<tool_call>"})
        vocab |= {"<tool_call>": len(vocab), f"[PAD{len(vocab) + 1}]": len(vocab) + 1}

    def swap(vocab, merges, added):
        pad(vocab, merges, added)
        vocab["a"], vocab["b"] = vocab["b"], vocab["a"]

    plain = model_folder(SMOL, weights=False)
    check_vocabulary(plain, rewritten(tmp_path, pad))
    check_vocabulary(tmp_path, plain)
    with pytest.raises(SetupError, match=r"with 'b' for the model's token \d+, 'a'"):
        check_vocabulary(rewritten(tmp_path, swap), plain)


def test_of_scored_pieces_only_added_ones_may_be_missing(tmp_path):
    def scored(*pieces):
        (folder := tmp_path / str(len(pieces))).mkdir()
        model, added = {"vocab": [[piece, -len(pieces)] for piece in pieces]}, [{"content": "<x>"}]
        (folder / "tokenizer.json").write_text(json.dumps({"model": model, "added_tokens": added}))
        return folder

    check_vocabulary(draft := scored("a", "b"), scored("a", "b", "<x>"))
    with pytest.raises(SetupError, match="lacks 1 of the model's tokens, such as 'c'"):
        check_vocabulary(draft, scored("a", "b", "<x>", "c"))
