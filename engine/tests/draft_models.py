"""Tiny draft heads in their published formats, each with a reference made of transformers' layers."""

import copy
import json
import tempfile
from collections import Counter
from collections.abc import Callable
from functools import cache, partial
from pathlib import Path
from typing import NamedTuple

import pytest
import torch
from safetensors.torch import load_file, save_file
from torch import nn
from transformers.models.llama import modeling_llama as llama

from tandem.runner.launched import Launched
from tandem.scheduler import speculating
from tiny_models import SHAPES, VOCAB, reference_model, reference_tokens, save_model, tiny_model

_root = tempfile.TemporaryDirectory()


class Method(NamedTuple):
    model: Path
    settings: dict
    drafts: Callable[[list, int], list]  # from the known tokens and a length to the greedy drafts


def always_draft(chances, tokens, room, costs):
    """In place of `choose_drafts`, which would soon give up on wrong drafts."""
    length = min(costs.most, room)
    return length, list(range(min(len(chances), room // length)))


def draft_always():
    """For a worker's own process."""
    speculating.choose_drafts, speculating.leaves_pay = always_draft, lambda *_: True


@pytest.fixture(autouse=True)
def a_step_ahead(monkeypatch):
    """A CPU's step ends at its launch. Here the next is planned first, from upper bounds, as on a GPU."""
    polls, done = Counter(), Launched.done

    def done_later(launched):
        polls[launched] += 1
        return polls[launched] > 2 and done(launched)

    monkeypatch.setattr(Launched, "done", done_later)


def _seeded(module):
    generator = torch.Generator().manual_seed(2)
    for weight in module.parameters():
        noise = torch.randn(weight.shape, generator=generator)
        weight.data = noise * 1.5 * weight.shape[1] ** -0.5 if weight.dim() > 1 else 1 + noise * 0.3
    return module


def _attend(attention, rotary, x):
    """x: [tokens, width], causally."""
    mask = torch.full((len(x), len(x)), -torch.inf).triu(1)[None, None]
    angles = rotary(x[None], torch.arange(len(x))[None])
    return attention(hidden_states=x[None], position_embeddings=angles, attention_mask=mask)[0][0]


def _chain(model, first_states, step):
    """`step` goes from all states and the tokens after them to the next states and the last logits."""

    @torch.no_grad()
    def drafts(known, length):
        states = reference_model(str(model))(torch.tensor([known[:-1]]), output_hidden_states=True)
        states, tokens = first_states([layer[0] for layer in states.hidden_states]), list(known)
        for _ in range(length):
            following, logits = step(states, torch.tensor(tokens[1:]))
            states = torch.cat([states, following[-1:]])
            tokens.append(int(logits.argmax()))
        return tokens[len(known) :]

    return drafts


def _eagle_parts(model, inputs):
    target = reference_model(str(model))
    config = llama.LlamaConfig(
        vocab_size=VOCAB, hidden_size=64, intermediate_size=96, num_hidden_layers=1, num_attention_heads=2,
        num_key_value_heads=1, bos_token_id=None, eos_token_id=None, attn_implementation="eager",
    )  # fmt: skip
    layer = llama.LlamaDecoderLayer(config, 0)
    for name in ("q_proj", "k_proj", "v_proj"):
        setattr(layer.self_attn, name, nn.Linear(inputs, getattr(layer.self_attn, name).out_features, False))

    def finish(x, attention_input):
        x = x + _attend(layer.self_attn, llama.LlamaRotaryEmbedding(config), attention_input)
        return x + layer.mlp(layer.post_attention_layernorm(x))

    return target, config, layer, finish


def eagle(model, folder):
    """As its authors publish one: pickled, with a copy of the embedding."""
    target, config, layer, finish = _eagle_parts(model, 64)
    del layer.input_layernorm
    head = _seeded(nn.ModuleDict({"layers": nn.ModuleList([layer]), "fc": nn.Linear(128, 64)}))
    config.save_pretrained(folder)
    torch.save(
        head.state_dict() | {"embed_tokens.weight": target.model.embed_tokens.weight},
        folder / "pytorch_model.bin",
    )

    def step(states, tokens):
        x = head.fc(torch.cat([target.model.embed_tokens(tokens), states], 1))
        x = finish(x, x)
        return x, target.lm_head(x[-1])

    return Method(
        model, {"speculate": "eagle", "draft_model": str(folder)}, _chain(model, lambda all: all[-1], step)
    )


def eagle3(model, folder, speculators=False):
    """With a third of the vocabulary. In the format of speculators, it has an embedding of its own too."""
    target, config, layer, finish = _eagle_parts(model, 128)
    layer.hidden_norm, ids = llama.LlamaRMSNorm(64), torch.arange(1, VOCAB, 3)
    head = nn.ModuleDict({"layers": nn.ModuleList([layer])} if speculators else {"midlayer": layer})
    head.update({"fc": nn.Linear(192, 64, False), "norm": llama.LlamaRMSNorm(64)})
    head.update({"lm_head": nn.Linear(64, len(ids), False)})
    described, taps, embed = config.to_dict(), (2, 3, 4), target.model.embed_tokens
    if speculators:
        head["embed_tokens"] = embed = copy.deepcopy(embed)
        taps = [1, 0, 5]
        described = {"transformer_layer_config": described, "eagle_aux_hidden_state_layer_ids": taps}
        described["norm_before_residual"] = True
    tensors = _seeded(head).state_dict() | {
        "d2t": ids - torch.arange(len(ids)),
        "t2d": torch.zeros(VOCAB).bool(),
    }
    folder.mkdir(exist_ok=True)
    (folder / "config.json").write_text(json.dumps(described | {"draft_vocab_size": len(ids)}))
    save_file(tensors, folder / "model.safetensors")

    def step(states, tokens):
        normed = layer.hidden_norm(states)
        x = finish(
            normed if speculators else states, torch.cat([layer.input_layernorm(embed(tokens)), normed], 1)
        )
        return x, torch.full((VOCAB,), -torch.inf).index_copy(0, ids, head.lm_head(head.norm(x[-1])))

    drafts = _chain(model, lambda all: head.fc(torch.cat([all[tap] for tap in taps], 1)), step)
    return Method(model, {"speculate": "eagle", "draft_model": str(folder)}, drafts)


def next_token(folder):
    """A DeepSeek V3 of three layers becomes one of two, with the third for the next token."""
    longer = save_model(folder / "longer", **SHAPES["deepseek_v3"], num_hidden_layers=3)
    model = save_model(folder / "model", **SHAPES["deepseek_v3"], num_nextn_predict_layers=1)
    norms = {name: llama.LlamaRMSNorm(96) for name in ("enorm", "hnorm")}
    shared = nn.ModuleDict({"norm": llama.LlamaRMSNorm(96)})
    own = _seeded(nn.ModuleDict({**norms, "eh_proj": nn.Linear(192, 96, False), "shared_head": shared}))
    tensors = load_file(longer / "model.safetensors") | own.state_dict(prefix="model.layers.2.")
    save_file(tensors, model / "model.safetensors", {"format": "pt"})
    whole = reference_model(str(longer))
    layer = whole.model.layers[2]

    def step(states, tokens):
        x = own.eh_proj(torch.cat([own.enorm(whole.model.embed_tokens(tokens)), own.hnorm(states)], 1))
        x = x + _attend(layer.self_attn, whole.model.rotary_emb, layer.input_layernorm(x))
        x = shared.norm(x + layer.mlp(layer.post_attention_layernorm(x)[None])[0])
        return x, whole.lm_head(x[-1])

    return Method(model, {"speculate": "mtp"}, _chain(model, lambda all: all[-1], step))


@cache
def method(name):
    folder = Path(_root.name, name)
    folder.mkdir()
    if name == "ngram":
        return Method(tiny_model("gpt_oss"), {"speculate": "ngram"}, None)
    if name == "draft":
        small = tiny_model("qwen2")
        return Method(
            tiny_model(), {"speculate": name, "draft_model": str(small)}, partial(reference_tokens, small)
        )
    if name == "eagle":
        return eagle(tiny_model("qwen3"), folder)
    if name == "mtp":
        return next_token(folder)
    deep = save_model(folder / "model", **SHAPES["llama"], num_hidden_layers=7)
    return eagle3(deep, folder / "head", speculators=name == "speculators")
