"""The tuned path as a whole: Triton kernels, FlashInfer, graphs and the step-ahead loop."""

import random

import pytest
import torch

from tandem.bench.accuracy import compare
from tandem.config.engine import EngineSettings
from tandem.layers.backends.flashinfer import FlashInferBackend
from tandem.protocol.messages import Sampling
from tandem.runner.build import load_runner
from tandem.worker.engine import Engine
from tiny_models import FAMILIES, SHAPES, reference_tokens, save_model, tiny_model


def runner_of(model, **settings):
    return load_runner(str(model), EngineSettings(**settings), lambda _: None)


def random_prompts(lengths, vocab=500, seed=0):
    rng = random.Random(seed)
    return [rng.choices(range(vocab), k=length) for length in lengths]


@pytest.mark.parametrize(
    "family", [pytest.param(f, marks=() if f == "qwen2" else pytest.mark.gpu) for f in FAMILIES]
)
def test_triton_kernels_give_transformers_text_in_fp32(family):
    """Without a GPU, they run in the interpreter."""
    model, prompts, limits = tiny_model(family), random_prompts([3, 70, 130]), [9, 3, 5]
    runner = runner_of(
        model, dtype="float32", attention="triton", kv_tokens=1024, step_tokens=96, max_running=4
    )
    expected = [reference_tokens(model, prompt, n) for prompt, n in zip(prompts, limits, strict=True)]
    assert Engine(runner).generate(prompts, limits) == expected


@pytest.mark.gpu
def test_a_gpu_samples_the_same_tokens_as_a_cpu_even_when_preempted():
    model, prompts = tiny_model("qwen3"), random_prompts([60, 61, 100, 9])
    sampling = [Sampling(seed, 0, 0.9, 40, 0.9, 0.01, 0.4, 0.2, 1.2) for seed in range(4)]
    settings = {"dtype": "float32", "kv_tokens": 384, "max_running": 4}
    engine = Engine(runner_of(model, device="cuda", **settings))
    on_cpu = Engine(runner_of(model, device="cpu", **settings)).generate(prompts, 100, sampling)
    assert engine.generate(prompts, 100, sampling) == on_cpu
    assert engine.scheduler.preemptions > 0


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("family", "dtype", "attention"),
    [
        ("qwen3", "bfloat16", "flashinfer"),
        ("llama", "bfloat16", "flashinfer"),
        ("qwen2", "bfloat16", "triton"),
        ("mistral", "float16", "triton"),
    ],
)
def test_logits_are_as_close_to_fp32_as_transformers_own(family, dtype, attention, tmp_path, monkeypatch):
    sizes = {"hidden_size": 1024, "intermediate_size": 3072, "num_hidden_layers": 4, "head_dim": 128}
    sizes |= {"num_attention_heads": 8, "vocab_size": 4096, "max_position_embeddings": 8192}
    model = save_model(tmp_path, **SHAPES[family] | sizes, spread=1.0)
    runner = runner_of(model, dtype=dtype, attention=attention, kv_tokens=65536, step_tokens=4096)
    prefix, *rest = random_prompts([2000, 1, 17, 300, 3000, 6000, *range(5, 45)], vocab=4096)
    prompts = rest[:5] + [prefix + own for own in rest[5:]]
    calls = {"replay": 0, "plan_long": 0}
    for owner, name in ((torch.cuda.CUDAGraph, "replay"), (FlashInferBackend, "plan_long")):

        def counted(*args, name=name, original=getattr(owner, name)):  # noqa: B008
            calls[name] += 1
            return original(*args)

        monkeypatch.setattr(owner, name, counted)

    errors = compare(runner, model, prompts, [70, *range(5, 49)])

    print(errors)
    assert errors.acceptable, str(errors)
    assert calls["replay"] > 120
    assert (calls["plan_long"] > 1) == (attention == "flashinfer")


REAL_WIDTHS = {
    "qwen3_moe": {"head_dim": 128, "num_experts": 32, "num_experts_per_tok": 8, "mlp_only_layers": []},
    "deepseek_v3": {
        "n_routed_experts": 24,
        "num_experts_per_tok": 6,
        "q_lora_rank": 384,
        "kv_lora_rank": 512,
        "qk_nope_head_dim": 128,
        "qk_rope_head_dim": 64,
        "v_head_dim": 128,
    },
}


@pytest.mark.gpu
@pytest.mark.parametrize("family", REAL_WIDTHS)
def test_experts_and_latents_in_bf16_are_as_close_to_fp32_as_transformers_own(family, tmp_path):
    sizes = {"hidden_size": 1024, "intermediate_size": 2048, "moe_intermediate_size": 256}
    sizes |= {"num_attention_heads": 8, "num_hidden_layers": 3, "vocab_size": 4096}
    sizes |= {"max_position_embeddings": 8192} | REAL_WIDTHS[family]
    model = save_model(tmp_path, **SHAPES[family] | sizes, spread=1.0)
    runner = runner_of(model, dtype="bfloat16", attention="flashinfer", kv_tokens=32768, step_tokens=4096)
    prompts = random_prompts([1, 17, 300, 3000, 6000, *range(5, 45)], vocab=4096)

    errors = compare(runner, model, prompts, [70, *range(5, 49)])

    print(errors)
    assert errors.acceptable, str(errors)
