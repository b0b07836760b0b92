"""Checkpoints as they are found, and a clear message for each that cannot run."""

import json
import random
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

from tandem.bench import one_batch
from tandem.bench.accuracy import compare
from tandem.bench.limits import Ceilings, step_limit
from tandem.config.engine import EngineSettings
from tandem.config.errors import SetupError
from tandem.layers.linear import Linear
from tandem.layers.parts import Parts
from tandem.models import llama
from tandem.runner import memory, warmup_command
from tandem.runner.build import choose_step_tokens, load_runner
from tandem.runner.load import load_model
from tandem.worker.engine import Engine
from tandem_kernels.attention import Softmax
from tandem_kernels.matmul import Method, Product
from tandem_kernels.suite import TRITON
from tiny_models import reference_model, reference_tokens, save_model, tiny_model

PROMPT = random.Random(0).choices(range(500), k=90)


def load(model, **settings):
    return load_runner(str(model), EngineSettings(device="cpu", **settings), lambda _: None)


@pytest.fixture
def copy(tmp_path):
    return shutil.copytree(tiny_model(), tmp_path / "model")


def edit_config(folder, **changes):
    file = folder / "config.json"
    config = json.loads(file.read_text()) | changes
    file.write_text(json.dumps({key: value for key, value in config.items() if value is not None}))


@pytest.mark.parametrize(
    "config",
    [
        {"rope_parameters": {"rope_type": "linear", "factor": 3.0, "rope_theta": 500.0}},
        {"rope_parameters": {"rope_type": "dynamic", "factor": 2.0, "rope_theta": 500.0}},
        {"attention_bias": True, "mlp_bias": True, "num_key_value_heads": 4},
    ],
    ids=["linear rope", "dynamic rope", "biases"],
)
def test_llama_variants_equal_transformers(config, tmp_path):
    model = save_model(tmp_path, "llama", **config)
    assert Engine(load(model)).generate([PROMPT], 8) == [reference_tokens(model, PROMPT, 8)]


def test_shards_and_a_config_from_older_transformers_give_the_same_model(copy):
    (copy / "model.safetensors").unlink()
    reference_model(str(tiny_model())).save_pretrained(copy, max_shard_size="100KB")
    rope = json.loads((copy / "config.json").read_text())["rope_parameters"]
    edit_config(copy, rope_parameters=None, rope_theta=rope.pop("rope_theta"), rope_scaling=rope)
    assert len(list(copy.glob("*.safetensors"))) > 3
    runner = load(copy)
    assert Engine(runner).generate([PROMPT], 8) == [reference_tokens(tiny_model(), PROMPT, 8)]
    assert runner.capacity.fingerprint == load(tiny_model()).capacity.fingerprint


def test_a_stored_head_and_the_models_type_count_as_they_do_in_transformers(tmp_path):
    model = shutil.copytree(tiny_model("qwen3"), tmp_path / "merged")
    weights = load_file(model / "model.safetensors")
    weights["lm_head.weight"] = weights["model.embed_tokens.weight"].flip(0)
    save_file(weights, model / "model.safetensors", {"format": "pt"})
    edit_config(model, architectures=["LlamaForCausalLM"])
    expected = reference_tokens(model, PROMPT, 8)
    assert expected != reference_tokens(tiny_model("qwen3"), PROMPT, 8)
    assert Engine(load(model)).generate([PROMPT], 8) == [expected]


def test_a_method_tuned_for_few_tokens_is_not_taken_for_more(device, assert_near):
    weight, x = torch.randn(2, 32, 32, device=device)
    linear = Linear(Product(weight), TRITON)
    linear.tuned = [(1, Method("vector", 1, 8))]
    assert_near(linear(x[:1]), x[:1] @ weight.t())
    assert_near(linear(x), x @ weight.t())


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_sixteen_bits_on_a_cpu_stay_within_rounding_of_fp32(dtype):
    errors = compare(load(tiny_model(), dtype=dtype), tiny_model(), [PROMPT], [30])
    assert 0 < errors.ours.mean() < 8 * torch.finfo(getattr(torch, dtype)).eps


def test_pages_of_other_weights_types_or_rope_have_another_fingerprint(copy):
    seen = [load(copy).capacity.fingerprint, load(copy, dtype="bfloat16").capacity.fingerprint]
    edit_config(copy, rope_parameters={"rope_type": "default", "rope_theta": 5.0})
    seen.append(load(copy).capacity.fingerprint)
    weights = load_file(copy / "model.safetensors")
    save_file({name: tensor * 1.001 for name, tensor in weights.items()}, copy / "model.safetensors")
    seen.append(load(copy).capacity.fingerprint)
    assert len(set(seen)) == 4


def test_so_do_those_of_another_routing_but_not_of_a_config_that_was_only_saved_again(tmp_path):
    copy = shutil.copytree(tiny_model("qwen3_moe"), tmp_path / "copy")
    first = load(copy).capacity.fingerprint
    edit_config(copy, transformers_version="4.0.0", _name_or_path="elsewhere")
    assert load(copy).capacity.fingerprint == first
    edit_config(copy, num_experts_per_tok=1)
    assert load(copy).capacity.fingerprint != first


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"architectures": ["MambaForCausalLM"]}, "architecture MambaForCausalLM is not supported.*Qwen3"),
        ({"quantization_config": {"quant_method": "awq"}}, "quantised with awq"),
        ({"hidden_act": "gelu"}, "activation 'gelu'"),
        ({"num_hidden_layers": 3}, "lacks the tensor model.layers.2"),
        ({"intermediate_size": 128}, r"gate_proj.weight is torch.float32 \[160, 64\].*\[128, 64\]"),
        ({"hidden_size": "wide"}, "cannot use .*config.json"),
        ({"vocab_size": 10**10}, "too little memory: the weights need .* GiB"),
    ],
)
def test_a_config_that_cannot_run_is_refused_with_its_cause(copy, changes, message):
    edit_config(copy, **changes)
    with pytest.raises(SetupError, match=message):
        load(copy)


def test_missing_and_broken_files_are_named(copy):
    weights = copy / "model.safetensors"
    weights.write_bytes(weights.read_bytes()[:-100])
    with pytest.raises(SetupError, match=r"cannot read .*model\.safetensors"):
        load(copy)
    weights.unlink()
    with pytest.raises(SetupError, match=r"no \.safetensors file"):
        load(copy)
    (copy / "config.json").write_text("{")
    with pytest.raises(SetupError, match=r"cannot read .*config\.json"):
        load(copy)
    with pytest.raises(SetupError, match="does not exist"):
        load(copy / "nowhere")


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"max_model_len": 2000}, "context is 1024"),
        ({"max_model_len": 512, "kv_tokens": 100}, "100 tokens cannot hold a request of 512"),
        (
            {"kv_tokens": 10**12},
            r"too little memory: a cache of .* lower `engine.kvTokens` \(--kv-tokens\) to \d+",
        ),
        ({"step_tokens": 10**9}, "too much state"),
        ({"attention": "flashinfer"}, "needs a GPU"),
    ],
)
def test_settings_that_cannot_hold_are_refused_with_a_way_out(settings, message):
    with pytest.raises(SetupError, match=message):
        load(tiny_model(), **settings)


def test_the_cache_follows_free_memory_and_only_a_default_context_shrinks():
    def size(free, **settings):
        return memory.size_cache(
            free, memory.Need(1000, 16), 4096, torch.device("cuda"), EngineSettings(**settings)
        )

    assert size(10**6) == (1000, 4096)
    assert size(10**5) == (100, 1600)
    assert size(10**6, kv_tokens=4096, max_model_len=4096) == (256, 4096)
    with pytest.raises(SetupError, match=r"maxModelLen.* to 1600"):
        size(10**5, max_model_len=4096)


@pytest.mark.parametrize(
    ("gigabytes", "place", "given", "tokens"),
    [(1.2, "cuda", None, 16384), (16, "cuda", None, 8192), (1.2, "cpu", None, 512), (1.2, "cuda", 300, 300)],
)
def test_only_a_small_model_on_a_gpu_gets_longer_steps(gigabytes, place, given, tokens):
    whole = Parts(torch.device("meta"), torch.bfloat16, TRITON)
    whole.tensor("weights", int(gigabytes * 1e9) // 2)
    assert choose_step_tokens(whole, torch.device(place), EngineSettings(step_tokens=given)) == tokens


def test_one_batch_times_each_size_beside_its_limit_and_writes_both_profiles(tmp_path, capsys):
    sizes = ["--batch", "1", "3", "--input", "40", "--output", "4"]
    assert one_batch.main([str(tiny_model()), *sizes, "--json", "--profile", str(tmp_path)]) == 0
    rows = [json.loads(line) for line in capsys.readouterr().out.splitlines()]
    assert [row["batch"] for row in rows] == [1, 3]
    assert all(
        row[f"{phase}_{what}"] > 0
        for row in rows
        for phase in ("prefill", "decode")
        for what in ("ms", "limit_ms")
    )
    assert sorted(file.name for file in tmp_path.glob("batch3*")) == [
        "batch3-input40-output4-decode.json.gz",
        "batch3-input40-output4-prefill.json.gz",
    ]
    with pytest.raises(SetupError, match="--batch 9 does not fit"):
        one_batch.main([str(tiny_model()), "--batch", "9", "--kv-tokens", "1024"])


def test_one_batch_gives_a_quantised_model_a_lower_limit_by_memory():
    def seconds(**settings):
        parts = load_model(str(tiny_model()), EngineSettings(**settings), lambda _: None).parts
        return step_limit(parts, Ceilings(bytes_a_second=1, flops=1e12), 1, 5, 1).seconds

    assert 0 < seconds(quantization="fp8") < seconds()


def test_the_check_passes_and_catches_a_window_that_is_one_too_long(monkeypatch):
    command = [str(tiny_model("mistral")), "--check", "--dtype", "float32"]
    assert one_batch.main(command) == 0
    monkeypatch.setattr(llama, "Softmax", lambda scale, window, cap: Softmax(scale, window + 1, cap))
    assert one_batch.main(command) == 1


@pytest.mark.parametrize("flags", [["--speculate=ngram"], ["--check", "--quantization=fp8"]])
def test_one_batch_refuses_what_would_make_its_figures_meaningless(flags):
    with pytest.raises(SetupError, match=f"leave {flags[-1].partition('=')[0]} out"):
        one_batch.main([str(tiny_model()), *flags])


def test_warmup_says_why_it_has_nothing_to_build():
    with pytest.raises(SetupError, match="no kernels to build for a CPU"):
        warmup_command.main([str(tiny_model()), "--device", "cpu"])
    with pytest.raises(SetupError, match="no compute capability"):
        warmup_command.main(["--arch", "hopper"])
