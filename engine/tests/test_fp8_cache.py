"""The FP8 cache, against transformers with keys and values that are rounded in the same way."""

import pytest
import torch
from transformers import DynamicCache

from fake_runner import prompt_of
from option_runs import Runners, one_thread  # noqa: F401
from rank_processes import nodes
from tandem.config.engine import EngineSettings
from tandem.config.errors import SetupError
from tandem.runner.page_layout import page_layout
from tandem.worker.engine import Engine
from tiny_models import SHAPES, reference_model, reference_tokens, save_model, tiny_model
from worker_link import Link, Split

PROMPTS = [prompt_of(length, vocab=500) for length in (5, 32, 75)]


def rounded(x):
    scale = 2.0 ** (x.abs().amax(-1, keepdim=True).log2().floor() - 7)
    return (x / scale).to(torch.float8_e4m3fn).float() * scale


class RoundedCache(DynamicCache):
    def update(self, keys, values, *more, **named):
        return super().update(rounded(keys), rounded(values), *more, **named)


def rounded_tokens(model, prompt, count):
    tokens, fed, cache = [], prompt, RoundedCache()
    with torch.no_grad():
        for _ in range(count):
            logits = reference_model(str(model))(torch.tensor([fed]), past_key_values=cache).logits
            tokens += (fed := [int(logits[0, -1].argmax())])
    return tokens


@pytest.mark.parametrize(
    ("family", "device", "attention"),
    [
        ("llama", "cpu", "torch"),
        ("gemma2", "cpu", "torch"),
        ("qwen3", "auto", "triton"),
        pytest.param("gemma2", "cuda", "auto", marks=pytest.mark.gpu),
    ],
)
def test_it_gives_the_text_of_rounded_keys_and_values(family, device, attention):
    model, count = tiny_model(family), 4 if attention == "triton" else 16
    engine = Engine(Runners(model, device, attention=attention, kv_cache_dtype="fp8")(step_tokens=48))
    assert engine.generate(PROMPTS, count) == [rounded_tokens(model, prompt, count) for prompt in PROMPTS]


def test_scales_move_with_their_pages_between_workers_that_are_cut_differently():
    model, fp8 = tiny_model(), {"kv_cache_dtype": "fp8"}
    expected = [rounded_tokens(model, prompt, 16) for prompt in PROMPTS]
    assert expected != [reference_tokens(model, prompt, 16) for prompt in PROMPTS]
    with nodes(model, role="prefill", tp=2, **fp8) as first, nodes(model, role="decode", **fp8) as second:
        source, reader = Link(*first.replicas()), Link(*second.replicas())
        splits = [Split(source, reader, prompt, 16) for prompt in PROMPTS]
        assert [split.result() for split in splits] == expected
        assert [split.reused for split in splits] == [(0, len(prompt)) for prompt in PROMPTS]


def test_a_gpus_page_is_nearly_half_the_size_and_has_another_name(tmp_path):
    runners = Runners(save_model(tmp_path, **SHAPES["qwen3"] | {"head_dim": 128}), "cpu", dtype="bfloat16")
    plain, fp8 = (
        page_layout(runners.loaded.parts, 64, EngineSettings(kv_cache_dtype=kind)) for kind in ("auto", "fp8")
    )
    assert plain.nbytes / fp8.nbytes > 1.9
    assert runners().capacity.fingerprint != runners(kv_cache_dtype="fp8").capacity.fingerprint


def test_latent_attention_is_refused():
    with pytest.raises(SetupError, match="latent attention has no FP8 cache"):
        Runners(tiny_model("deepseek_v3"), "cpu", kv_cache_dtype="fp8")
