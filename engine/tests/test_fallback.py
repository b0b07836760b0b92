"""Decoders with no code of ours run through transformers' and equal it, or are refused with the cause."""

import argparse
import json
import logging
import sys

import pytest
import torch
from transformers import CONFIG_MAPPING

from tandem.api.tokenizer import Tokenizer
from tandem.bench.accuracy import compare
from tandem.config.engine import EngineSettings
from tandem.config.errors import SetupError
from tandem.config.flags import add_flags, from_flags, to_flags
from tandem.config.sharding import Sharding
from tandem.layers.parts import Parts
from tandem.models import registry
from tandem.parallel.ranks import Ranks
from tandem.weights.source import model_folder
from tandem.worker.engine import Engine
from tandem_kernels.suite import TORCH
from test_gpu_engine import random_prompts
from test_more_families import NEW, PROMPTS, assert_equals_transformers, rewritten, runner_of
from tiny_models import reference_tokens, save_model, tiny_model


def test_windows_parallel_blocks_and_scaled_logits_equal_transformers(tmp_path, caplog):
    types = {"layer_types": ["sliding_attention", "full_attention"], "sliding_window": 24}
    folder = save_model(tmp_path, "cohere2", **types, logit_scale=0.5, pad_token_id=None)
    with caplog.at_level(logging.WARNING):
        assert_equals_transformers(folder)
    assert (
        "Cohere2ForCausalLM is not a native family: it runs through the transformers fallback" in caplog.text
    )


@pytest.mark.parametrize(
    ("model_type", "shape"),
    [
        ("opt", {"ffn_dim": 96, "word_embed_proj_dim": 32}),  # learned positions, and a narrower head
        ("gpt_neox", {}),  # its checkpoint names the head differently
        # What it calls its decoder is its head.
        ("modernbert-decoder", {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}),
        ("olmoe", {"num_experts": 12, "num_experts_per_tok": 2, "intermediate_size": 32}),  # stacked at load
    ],
)
def test_other_decoders_equal_transformers(model_type, shape, tmp_path):
    folder = save_model(tmp_path, model_type, **shape)
    errors = compare(runner_of(folder, step_tokens=48, device="cpu"), folder, PROMPTS, [NEW] * 3)
    assert errors.acceptable, str(errors)


@pytest.mark.parametrize(
    ("model_type", "architecture"),
    [
        ("llama", "LLaMAForCausalLM"),
        ("ernie4_5", "Ernie4_5_ForCausalLM"),
        ("exaone", "ExaoneForCausalLM"),  # Llama's class, with other names in the config and the weights
        ("gemma", "LlamaForCausalLM"),
    ],
)
def test_the_model_type_decides_as_in_transformers(model_type, architecture, tmp_path):
    if model_type not in CONFIG_MAPPING:
        pytest.skip("this release of transformers lacks it")
    file = save_model(tmp_path, model_type, head_dim=16, hidden_act="silu") / "config.json"
    published = {"architectures": [architecture], "auto_map": {"AutoModelForCausalLM": "absent.Model"}}
    file.write_text(json.dumps(json.loads(file.read_text()) | published))
    errors = compare(runner_of(tmp_path, device="cpu"), tmp_path, PROMPTS[1:2], [NEW])
    assert errors.acceptable, str(errors)


def test_an_unknown_type_under_a_native_name_is_refused_without_advice_to_trust_it(tmp_path):
    config = {"architectures": ["DeepseekV3ForCausalLM"], "auto_map": {"AutoConfig": "own.OwnConfig"}}
    (tmp_path / "config.json").write_text(json.dumps(config | {"model_type": "own"}))
    with pytest.raises(SetupError, match="does not know the model type 'own'"):
        registry.read_config(tmp_path, trust_remote_code=True)


@pytest.mark.parametrize("family", ["gemma2", "gpt_oss", "phi3"])
def test_caps_sinks_and_stretched_rope_carry_over(family, monkeypatch):
    monkeypatch.setattr(registry, "ARCHITECTURES", {})
    folder = tiny_model(family)
    errors = compare(runner_of(folder, step_tokens=48, device="cpu"), folder, PROMPTS, [NEW] * 3)
    assert errors.acceptable, str(errors)


def test_real_gpt2_equals_transformers():
    assert_equals_transformers(model_folder("openai-community/gpt2", weights=True))


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("family", "dtype"), [("qwen3", "float32"), ("qwen3", "bfloat16"), ("qwen3_moe", "bfloat16")]
)
def test_its_steps_are_replayed_from_graphs(family, dtype, monkeypatch):
    monkeypatch.setattr(registry, "ARCHITECTURES", {})
    replays, replay = [], torch.cuda.CUDAGraph.replay
    monkeypatch.setattr(torch.cuda.CUDAGraph, "replay", lambda graph: replays.append(replay(graph)))
    runner = runner_of(tiny_model(family), dtype=dtype, step_tokens=48)
    errors = compare(runner, tiny_model(family), random_prompts([2, 37, 150]), [20] * 3)
    assert errors.ours.max() <= max(2 * float(errors.transformers.max()), 1e-4), str(errors)
    assert len(replays) >= 40


DECODER = {"is_decoder": True, "is_encoder_decoder": False}


@pytest.mark.parametrize(
    ("config", "cause"),
    [
        ({"model_type": "mamba", "max_position_embeddings": 64}, "layers that are not plain attention"),
        (
            {"model_type": "gpt_neox_japanese", "num_hidden_layers": 1},
            "does not go through transformers' AttentionInterface",
        ),
        ({"model_type": "bloom"}, "no `max_position_embeddings`"),
        ({"model_type": "bert", "num_hidden_layers": 1}, "neither causal nor"),
        # So deep a seeded model forgets by its last layer that it was given wrong positions.
        (
            {"model_type": "bart", "vocab_size": 99, "d_model": 32, "decoder_ffn_dim": 32, **DECODER},
            "a trial",
        ),
    ],
)
def test_a_model_that_it_cannot_run_is_refused_before_its_weights(config, cause, tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(config))
    with pytest.raises(SetupError, match=f"fallback cannot run it: .*{cause}"):
        runner_of(tmp_path)


def test_it_does_not_split_a_model(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "gpt2", "n_layer": 2}))
    make, config = registry.read_config(tmp_path)
    with pytest.raises(SetupError, match=r"leave `engine\.tp`"):
        make(config, 1, Parts(torch.device("meta"), torch.float32, TORCH, ranks=Ranks(Sharding(tp=2))))


# Llama under another name, with something done to what each layer's feed-forward block reads.
CODE = """
import torch
from transformers import LlamaConfig, LlamaForCausalLM
from transformers.models.llama.modeling_llama import LlamaDecoderLayer

class OwnConfig(LlamaConfig):
    model_type = "own"

class OwnLayer(LlamaDecoderLayer):
    def forward(self, x, *args, **options):
        cache = options.get("cache", options.get("past_key_values"))
        return super().forward({change}, *args, **options)

class OwnForCausalLM(LlamaForCausalLM):
    config_class = OwnConfig

    def __init__(self, config):
        super().__init__(config)
        for layer in self.model.layers:
            layer.__class__ = OwnLayer
"""


def own_checkpoint(folder, **config):
    config |= {"model_type": "own", "architectures": ["OwnForCausalLM"]}
    return rewritten("llama", folder, lambda stored: stored, lambda usual: usual | config)


@pytest.fixture
def install(tmp_path, monkeypatch):
    """Installs a package that adds the model, and gives a checkpoint of it."""

    def with_change(change, target="own_model:OwnForCausalLM"):
        (info := tmp_path / "site" / "own_model-1.0.dist-info").mkdir(parents=True)
        (info / "METADATA").write_text("Name: own-model\nVersion: 1.0\n")
        (info / "entry_points.txt").write_text(f"[tandem.models]\nOwnForCausalLM = {target}\n")
        (info.parent / "own_model.py").write_text(CODE.format(change=change))
        monkeypatch.syspath_prepend(info.parent)
        return own_checkpoint(tmp_path / "model")

    yield with_change
    sys.modules.pop("own_model", None)


def assert_is_llama(runner):
    expected = reference_tokens(tiny_model("llama"), PROMPTS[1], NEW)
    assert Engine(runner).generate([PROMPTS[1]], NEW) == [expected]


def test_a_package_adds_a_model_through_an_entry_point(install):
    assert_is_llama(runner_of(install("x")))


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ("x + 0.1 * x.cumsum(1)", "mixes tokens"),
        ("x + 0.1 * torch.arange(x.shape[1], device=x.device)[:, None]", "counts positions"),
        ("x * (1 + (options['position_ids'].max() > 500))", "a trial gave other results"),
        ("x * (1 + (cache is not None and cache.get_seq_length() > 500))", "length of its cache"),
        ("x if x.max() < 1e4 else x / 2", "reads values on the host"),
        ("x + options['attention_mask'].sum()", "computes with its attention mask"),
        ("x, bias=x", "takes `bias`"),
    ],
)
def test_a_model_that_would_answer_wrongly_is_refused(change, cause, install):
    with pytest.raises(SetupError, match=cause):
        runner_of(install(change))


@pytest.mark.parametrize(
    ("target", "cause"),
    [("own_model:torch", "is no PreTrainedModel"), ("absent:Own", "No module named 'absent'")],
)
def test_a_broken_entry_point_is_named(target, cause, install):
    with pytest.raises(SetupError, match=f"OwnForCausalLM .*{cause}"):
        runner_of(install("x", target))


def test_a_checkpoints_code_runs_only_when_it_is_trusted(tmp_path, monkeypatch):
    monkeypatch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", str(tmp_path / "modules"))
    monkeypatch.setattr(sys, "path", [*sys.path])
    classes = {"AutoConfig": "own.OwnConfig", "AutoModelForCausalLM": "own.OwnForCausalLM"}
    folder, ran = own_checkpoint(tmp_path / "model", auto_map=classes), tmp_path / "ran"
    (folder / "own.py").write_text(CODE.format(change="x") + f"\nopen({str(ran)!r}, 'w').close()\n")

    with pytest.raises(SetupError, match="--trust-remote-code"):
        runner_of(folder)
    assert Tokenizer(folder).size == 512  # as a router loads it
    assert not ran.exists()

    add_flags(parser := argparse.ArgumentParser(), EngineSettings, "engine")
    flags = to_flags(EngineSettings(trust_remote_code=True))
    assert flags == ["--trust-remote-code"]
    trusted = from_flags(EngineSettings, parser.parse_args(flags)).trust_remote_code
    assert_is_llama(runner_of(folder, trust_remote_code=trusted))
    assert ran.exists()
