"""Two ranks on NCCL, which may share one card, under graphs."""

from pathlib import Path

import pytest
import torch

from fake_runner import prompt_of
from option_runs import Ask, check, mixed
from rank_processes import answer, nodes
from tandem.config.engine import EngineSettings
from tandem.protocol.options import Options, read_logprobs
from tandem.runner.load import load_model
from tiny_models import SHAPES, reference_tokens, save_model, tiny_model
from worker_link import Link, Split

pytestmark = pytest.mark.gpu
ON_GPU = {"device": "cuda", "gpu_memory_fraction": 0.1, "host_cache_gb": 0, "max_running": 8}
EXACT = ON_GPU | {"dtype": "float32", "step_tokens": 96}
PARALLEL = [{"tp": 2}, {"pp": 2}, {"dp": 2, "ep": 2}]


@pytest.mark.parametrize("settings", PARALLEL, ids=str)
@pytest.mark.parametrize("family", ["qwen3_moe", "deepseek_v3"])
def test_two_ranks_equal_transformers_in_fp32(family, settings):
    with nodes(model := tiny_model(family), **EXACT, **settings) as worker:
        answer({worker.replicas()[0]: (asks := mixed(64))})
    for ask in asks:
        check(model, ask)


def test_whole_pages_move_from_a_tensor_group_to_a_pipeline():
    model, prompt = tiny_model(), prompt_of(200, vocab=500)
    with nodes(model, tp=2, **EXACT) as first, nodes(model, pp=2, **EXACT) as second:
        split = Split(Link(*first.replicas()), Link(*second.replicas()), prompt, 8)
        assert split.result() == reference_tokens(model, prompt, 8)
        assert split.reused == (0, 200)


def test_pages_go_to_the_host_and_back_while_steps_run():
    model, prompts = tiny_model(), [prompt_of(130, seed, 500) for seed in range(12)]
    with nodes(model, tp=2, **EXACT | {"host_cache_gb": 0.1, "kv_tokens": 768}) as worker:
        [port] = worker.replicas()
        for _ in range(2):
            answer({port: (asks := [Ask(prompt, 20) for prompt in prompts])})
        assert Link(port).load("host_hit_tokens") > 0
    for ask in asks:
        check(model, ask)


def test_deepep_in_both_modes_is_as_close_to_fp32_as_one_rank(tmp_path):
    pytest.importorskip("deep_ep")
    sizes = {"hidden_size": 2048, "head_dim": 128, "num_experts": 8, "moe_intermediate_size": 256}
    model = save_model(tmp_path, **SHAPES["qwen3_moe"] | sizes, spread=1.0)

    def logprobs(**settings):
        """One prompt is long enough for normal mode, and the other is computed in low-latency mode."""
        asks = [Ask(prompt_of(length, vocab=500), 1, Options(prompt_logprobs=0)) for length in (240, 100)]
        with nodes(model, **ON_GPU, step_tokens=256, **settings) as worker:
            for ask in asks:
                answer({worker.replicas()[0]: [ask]})
            assert ("DeepEP dispatches" in worker.log()) == ("ep" in settings)
        return [torch.tensor([read_logprobs(row).logprob for row in a.results.prompt_logprobs]) for a in asks]

    runs = logprobs(dtype="float32"), logprobs(dtype="bfloat16"), logprobs(dtype="bfloat16", dp=2, ep=2)
    for exact, alone, spread in zip(*runs, strict=True):
        assert (spread - exact).abs().median() <= 1.5 * (alone - exact).abs().median()


@pytest.mark.parametrize(("family", "quantization"), [("qwen3", None), ("qwen3_moe", "fp8")])
def test_loading_takes_little_beside_the_weights(tmp_path, family, quantization):
    def anonymous_bytes():
        return int(Path("/proc/self/status").read_text().partition("RssAnon:")[2].split()[0]) << 10

    sizes = {"hidden_size": 2048, "intermediate_size": 8192, "num_hidden_layers": 24, "head_dim": 128}
    sizes |= {"moe_intermediate_size": 1536} if family == "qwen3_moe" else {}
    model = save_model(tmp_path, **SHAPES[family] | sizes)
    torch.cuda.reset_peak_memory_stats()
    device, host = torch.cuda.memory_allocated(), [anonymous_bytes()]
    settings = EngineSettings(device="cuda", dtype="bfloat16", quantization=quantization)
    weights = load_model(str(model), settings, lambda _: host.append(anonymous_bytes())).parts.weight_bytes
    assert torch.cuda.max_memory_allocated() - device <= 1.1 * weights
    assert max(host) - host[0] < weights / 2
