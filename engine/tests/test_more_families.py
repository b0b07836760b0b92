"""Models with latent attention, sinks or chunked windows equal transformers, however they are scheduled."""

import json
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

from more_models import LATENT, WINDOWED
from tandem.bench.accuracy import compare
from tandem.config.engine import EngineSettings
from tandem.config.errors import SetupError
from tandem.layers.backends.latent import LatentBackend
from tandem.runner.build import load_runner
from tandem.worker.engine import Engine
from test_gpu_engine import random_prompts
from tiny_models import RELATIVES, SHAPES, reference_tokens, save_model, tiny_model
from worker_link import Split, running

PROMPTS, NEW = random_prompts([2, 37, 150]), 5


def runner_of(folder, **settings):
    settings = {"dtype": "float32", "kv_tokens": 1024, "max_running": 4} | settings
    return load_runner(str(folder), EngineSettings(**settings), lambda _: None)


def assert_equals_transformers(folder, **settings):
    """Chunked, then cold, cached and split."""
    errors = compare(runner_of(folder, step_tokens=48, **settings), folder, PROMPTS, [NEW] * 3)
    assert errors.acceptable, str(errors)

    answers = [reference_tokens(folder, prompt, NEW) for prompt in PROMPTS]
    engine = Engine(runner_of(folder, device="cpu", **settings))
    assert engine.generate(PROMPTS, NEW) == answers
    assert engine.scheduler.cached_tokens == 0
    assert engine.generate(PROMPTS, NEW) == answers
    assert engine.scheduler.cached_tokens == 32 + 144

    first, second = (runner_of(folder, device="cpu", step_tokens=64, **settings) for _ in range(2))
    with running(first) as prefill, running(second) as decode:
        assert Split(prefill, decode, PROMPTS[2], NEW).result() == answers[2]
        assert decode.load("fetched_tokens") == len(PROMPTS[2])


@pytest.mark.parametrize("family", LATENT | WINDOWED | RELATIVES)
def test_a_family_equals_transformers(family):
    assert_equals_transformers(tiny_model(family))


def test_the_first_glm_4_is_native_too(tmp_path, caplog):
    assert_equals_transformers(save_model(tmp_path, **SHAPES["glm4"] | {"model_type": "glm"}))
    assert "fallback" not in caplog.text


def test_latent_attention_on_tritons_kernels_takes_both_forms(monkeypatch, tmp_path):
    starts, expand = [], LatentBackend._expand
    monkeypatch.setattr(LatentBackend, "_expand", lambda *args: starts.append(args[4]) or expand(*args))
    folder = save_model(tmp_path, **SHAPES["minicpm3"], num_hidden_layers=1)
    runner = runner_of(folder, attention="triton", step_tokens=32)
    errors = compare(runner, folder, random_prompts([66]), [2])
    assert errors.acceptable, str(errors)
    if not torch.cuda.is_available():  # a GPU replays steps this short from graphs
        assert starts == [0, 32]


def test_a_latent_page_holds_one_vector_a_token_and_layer():
    runner = runner_of(tiny_model("minicpm3"), device="cpu")
    assert runner.pages.shape[1] == 2 * runner.capacity.page_size * (48 + 8) * 4


def test_phi_3_passes_its_original_context_on_request_and_then_shares_no_pages(caplog):
    folder, [prompt] = tiny_model("phi3"), random_prompts([530])
    usual, long = runner_of(folder), runner_of(folder, max_model_len=600)
    errors = compare(long, folder, [prompt], [NEW])
    assert errors.acceptable, str(errors)
    assert "long context's angles" in caplog.text
    assert (usual.capacity.max_model_len, long.capacity.max_model_len) == (512, 600)
    assert usual.capacity.fingerprint != long.capacity.fingerprint
    with pytest.raises(SetupError, match="context is 1024 tokens"):
        runner_of(folder, max_model_len=1025)


def rewritten(family, folder, tensors, config):
    shutil.copytree(tiny_model(family), folder)
    save_file(tensors(load_file(folder / "model.safetensors")), folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps(config(json.loads((folder / "config.json").read_text()))))
    return folder


def assert_answers_as(family, folder):
    expected = reference_tokens(tiny_model(family), PROMPTS[1], NEW)
    assert Engine(runner_of(folder)).generate([PROMPTS[1]], NEW) == [expected]


def test_deepseeks_layers_for_further_tokens_are_passed_over(tmp_path):
    def with_next(stored):
        extra = {name.replace("layers.1", "layers.2"): -x for name, x in stored.items() if "layers.1" in name}
        return stored | extra | {"model.layers.2.eh_proj.weight": torch.ones(96, 192)}

    folder = rewritten(
        "deepseek_v3", tmp_path / "m", with_next, lambda c: c | {"num_nextn_predict_layers": 1}
    )
    assert_answers_as("deepseek_v3", folder)


def test_llama_4_is_served_from_a_checkpoint_with_a_vision_tower(tmp_path):
    def tensors(stored):
        tower = {"vision_model.class_embedding": torch.ones(8)}
        return tower | {f"language_model.{name}": x for name, x in stored.items()}

    whole = {"model_type": "llama4", "architectures": ["Llama4ForConditionalGeneration"]}
    folder = rewritten("llama4_text", tmp_path / "m", tensors, lambda text: whole | {"text_config": text})
    assert_answers_as("llama4_text", folder)


@pytest.mark.parametrize("change", [{"swiglu_limit": 1.0}, {"swiglu_alpha": 1.0}])
def test_gpt_oss_with_another_activation_is_refused(change, tmp_path):
    folder = rewritten("gpt_oss", tmp_path / "m", lambda stored: stored, lambda config: config | change)
    with pytest.raises(SetupError, match=f"{next(iter(change))}` of 1.0 is not supported"):
        runner_of(folder)


def test_a_quantised_llama_4_has_each_expert_by_itself(tmp_path):
    """As Llama-4-Maverick-17B-128E-Instruct-FP8 does."""
    formats = pytest.importorskip("quantized_models")
    settings, writer = formats.compressed("float-quantized", type="float", strategy="channel")
    exact = load_file(tiny_model("llama4_text") / "model.safetensors")
    stored = {name: x for name, x in exact.items() if ".experts." not in name}
    for at in {name.rpartition(".")[0] for name in exact.keys() - stored.keys()}:
        gate, up = exact[f"{at}.gate_up_proj"].chunk(2, dim=2)
        for kind, stack in (("gate", gate), ("up", up), ("down", exact[f"{at}.down_proj"])):
            for number, matrix in enumerate(stack):
                tensors, rounded = writer(matrix.t().contiguous())
                stored |= {f"{at}.{number}.{kind}_proj{suffix}": x for suffix, x in tensors.items()}
                matrix.copy_(rounded.t())

    def whole(text):
        settings["ignore"] = ["re:(?!.*[.]experts[.]).*"]
        return {"model_type": "llama4", "text_config": text, "quantization_config": settings}

    stored = {f"language_model.{name}": x for name, x in stored.items()}
    runner = runner_of(rewritten("llama4_text", tmp_path / "quantised", lambda _: stored, whole))
    reference = rewritten("llama4_text", tmp_path / "exact", lambda _: exact, lambda text: text)
    errors = compare(runner, reference, PROMPTS[:2], [NEW] * 2)
    assert errors.acceptable, str(errors)
    assert runner.residence.parts.mixtures[0].experts.tensors[0].dtype == torch.uint8
