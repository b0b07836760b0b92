"""Embedders, rerankers and classifiers agree with transformers in fp32."""

import json

import pytest
import torch
from transformers import AutoConfig, AutoModel, AutoModelForSequenceClassification, AutoTokenizer

from fake_runner import prompt_of
from option_runs import DEVICES, Ask, Runners, floats, one_thread, run  # noqa: F401
from tandem.config.errors import SetupError
from tandem.protocol.options import Options
from tandem.scheduler.request import Client
from tandem.scheduler.task import InvalidRequest
from tandem.weights.source import model_folder
from tandem.worker.engine import Engine
from tiny_models import save_tokenizer

CLOSE = {"atol": 1e-4, "rtol": 0}
POOL = Options(pool=True)
CONTEXT = 160
POOLINGS = {
    "cls": lambda states: states[0],
    "mean": lambda states: states.mean(0),
    "max": lambda states: states.amax(0),
    "mean_sqrt_len_tokens": lambda states: states.sum(0) / len(states) ** 0.5,
    "lasttoken": lambda states: states[-1],
}
TEXTS = [
    "A cat sits.",
    "",
    "Berlin has 3.5 million inhabitants, and many museums. " * 9,
    "Où est la gare ? 駅",
]


def save(folder, kind, model_type, **fields):
    sizes = {"vocab_size": 512, "hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 2}
    sizes |= {"num_attention_heads": 4, "pad_token_id": 1, "bos_token_id": None, "eos_token_id": None}
    sizes |= {"max_position_embeddings": CONTEXT + 2 * ("roberta" in model_type)}
    if "bert" not in model_type:
        sizes |= {"num_key_value_heads": 2, "head_dim": 16}
    torch.manual_seed(0)
    model = kind.from_config(AutoConfig.for_model(model_type, **sizes | fields)).eval().requires_grad_(False)
    for name, weight in model.named_parameters():
        if weight.dim() == 2:
            weight.normal_(0, 1.5 * weight.shape[1] ** -0.5)
        else:
            weight.normal_("norm.weight" in name.lower(), 0.3)
    model.save_pretrained(folder)
    save_tokenizer(folder)
    return model


def add_modules(folder, pooling, *more):
    kinds = ["Transformer", "Pooling", *more]
    modules = [
        {"path": f"{i}_{kind}" if i else "", "type": f"sentence_transformers.models.{kind}"}
        for i, kind in enumerate(kinds)
    ]
    (folder / "modules.json").write_text(json.dumps(modules))
    (folder / "1_Pooling").mkdir()
    (folder / "1_Pooling/config.json").write_text(json.dumps(pooling))


def prompts():
    """With no padding token, which transformers would pass over."""
    return [[token + 2 for token in prompt_of(n, vocab=500)] for n in (1, 5, 7, 33, 70, CONTEXT, 2)]


def pooled(engine, asks):
    for ask in run(engine, asks):
        assert (ask.ended.reason, ask.output, ask.rows_sent) == ("length", [], 1)
    return floats([ask.results.pooled[0] for ask in asks])


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(
    ("model_type", "mode"),
    [("bert", "cls"), ("xlm-roberta", "mean"), *(("qwen3", mode) for mode in POOLINGS)],
)
def test_embedders_pool_as_their_checkpoint_says(tmp_path, device, model_type, mode):
    model = save(tmp_path, AutoModel, model_type)
    add_modules(tmp_path, {"pooling_mode": mode})
    engine = Engine(Runners(tmp_path, device)(step_tokens=24))
    expected = torch.stack([POOLINGS[mode](model(torch.tensor([p])).last_hidden_state[0]) for p in prompts()])

    assert (engine.capacity.abilities.task, engine.capacity.abilities.width) == ("embed", 64)
    for _ in ("cold", "cached"):
        asks = [Ask(prompt, 0, POOL) for prompt in prompts()]
        torch.testing.assert_close(pooled(engine, asks), expected, **CLOSE)
    assert any(ask.cached for ask in asks) == (mode == "lasttoken")


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(
    ("model_type", "labels", "activation"),
    [("bert", 3, "softmax"), ("roberta", 1, "sigmoid"), ("llama", 1, "sigmoid"), ("qwen2", 2, "softmax")],
)
def test_classifiers_give_a_logit_for_each_label(tmp_path, device, model_type, labels, activation):
    names = {index: f"kind {index}" for index in range(labels)}
    model = save(tmp_path, AutoModelForSequenceClassification, model_type, id2label=names)
    engine = Engine(Runners(tmp_path, device)(step_tokens=50))

    found = pooled(engine, [Ask(prompt, 0, POOL) for prompt in prompts()])

    torch.testing.assert_close(
        found, torch.cat([model(torch.tensor([p])).logits for p in prompts()]), **CLOSE
    )
    abilities = engine.capacity.abilities
    assert (abilities.task, abilities.labels, abilities.activation) == (
        "classify",
        (*names.values(),),
        activation,
    )


@torch.no_grad()
def test_a_real_embedder():
    folder = model_folder("sentence-transformers/all-MiniLM-L6-v2", weights=True)
    ids, model = AutoTokenizer.from_pretrained(folder)(TEXTS).input_ids, AutoModel.from_pretrained(folder)
    means = torch.cat([model(torch.tensor([tokens])).last_hidden_state.mean(1) for tokens in ids])
    engine = Engine(Runners(folder, "cpu")())

    found = pooled(engine, [Ask(tokens, 0, POOL) for tokens in ids])

    torch.testing.assert_close(found, means / means.norm(dim=1, keepdim=True), atol=1e-5, rtol=0)
    assert engine.capacity.max_model_len == 256


@torch.no_grad()
def test_a_real_reranker():
    folder = model_folder("cross-encoder/ms-marco-MiniLM-L6-v2", weights=True)
    tokenizer, queries = (
        AutoTokenizer.from_pretrained(folder),
        ["How many people live in Berlin?"] * len(TEXTS),
    )
    padded = tokenizer(queries, TEXTS, padding=True, return_tensors="pt")
    expected = AutoModelForSequenceClassification.from_pretrained(folder)(**padded).logits
    pairs, engine = tokenizer(queries, TEXTS), Engine(Runners(folder, "cpu")())

    options = [Options(pool=True, second_text_at=types.count(0)) for types in pairs.token_type_ids]
    found = pooled(engine, [Ask(ids, 0, how) for ids, how in zip(pairs.input_ids, options, strict=True)])

    torch.testing.assert_close(found, expected, **CLOSE)
    assert found.argmax() == 2 and engine.capacity.abilities.activation == "none"


def test_the_context_is_the_tokenizers_where_the_embedder_names_none(tmp_path):
    save(tmp_path, AutoModel, "bert")
    (tmp_path / "sentence_bert_config.json").write_text("{}")
    (tmp_path / "tokenizer_config.json").write_text('{"model_max_length": 48}')
    assert Runners(tmp_path, "cpu").loaded.context == 48
    assert Runners(tmp_path, "cpu", max_model_len=CONTEXT).loaded.context == CONTEXT


def test_what_it_cannot_do_is_refused(tmp_path):
    save(tmp_path, AutoModel, "bert")
    engine = Engine(Runners(tmp_path, "cpu")())
    for ask, cause in [
        (Ask([1], 3), "does not generate"),
        (Ask([1], 3, POOL), "does not generate"),
        (Ask([1], 0, Options(pool=True, logprobs=1)), "no option but pooling"),
        (Ask([1], 0, Options(pool=True, second_text_at=2)), "outside the prompt"),
        (Ask([1] * (CONTEXT + 1), 0, POOL), "more than the context"),
        (Ask([512], 0, POOL), "outside the vocabulary"),
    ]:
        with pytest.raises(InvalidRequest, match=cause):
            engine.accept(ask.submit(0), Client())


@pytest.mark.parametrize(
    ("pooling", "more", "cause"),
    [
        ({"pooling_mode": "mean"}, ["Dense"], "Dense module"),
        ({"pooling_mode_weightedmean_tokens": True}, [], "weightedmean"),
        ({"pooling_mode_cls_token": True, "pooling_mode_max_tokens": True}, [], "exactly one"),
    ],
)
def test_a_module_that_would_change_the_vector_is_never_skipped(tmp_path, pooling, more, cause):
    save(tmp_path, AutoModel, "bert")
    add_modules(tmp_path, pooling, *more)
    with pytest.raises(SetupError, match=cause):
        Runners(tmp_path, "cpu")
