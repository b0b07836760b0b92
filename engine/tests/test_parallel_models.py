"""However a model is cut over ranks, its tokens, logprobs and hidden states are transformers' in fp32."""

import pytest

from fake_runner import prompt_of
from option_runs import Ask, Runners, check, mixed, one_thread  # noqa: F401
from rank_processes import answer, nodes, run_node_warming_up
from tiny_models import SHAPES, save_model, tiny_model

EXPERT_FAMILIES = ["qwen2_moe", "qwen3_moe", "mixtral", "granitemoe", "deepseek_v2", "deepseek_v3"]
KINDS = {
    "tp": {"tp": 2},
    "pp": {"pp": 2},
    "dp+ep": {"dp": 2, "ep": 2},
    "tp+pp": {"tp": 2, "pp": 2},
    "tp+dp+ep": {"tp": 2, "dp": 2, "ep": 4},
    "pp+dp+ep": {"pp": 2, "dp": 2, "ep": 2},
}


def check_worker(model, **settings):
    """The first replica has many requests, the second one short one, and any other none."""
    with nodes(model, **settings) as worker:
        asks = dict(zip(worker.replicas(), [mixed(16), [Ask(prompt_of(7, vocab=500), 3)]], strict=False))
        answer(asks)
        log = worker.log()
    for some in asks.values():
        for ask in some:
            check(model, ask)
    return log


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("family", EXPERT_FAMILIES)
def test_each_family_with_experts_under_each_kind_and_pair(family, kind):
    check_worker(tiny_model(family), **KINDS[kind])


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("llama", {"tp": 4}),  # two key-value heads
        ("qwen2", {"tp": 2}),  # biases
        ("qwen3", {"tp": 2, "pp": 2}),  # tied embeddings, at both ends of the pipeline
        ("gemma2", {"tp": 2}),  # norms after the sums, and capped logits
        ("phi3", {"tp": 2}),  # stacked matrices
        ("minicpm3", {"tp": 2}),
        ("gpt_oss", {"tp": 2}),
        ("llama4_text", {"tp": 2, "ep": 2}),
        ("deepseek_v2", {"tp": 3}),  # divides neither the vocabulary nor the experts' width
        ("granitemoe", {"dp": 3, "ep": 3, "redundant_experts": 2}),  # seven experts
        ("qwen3_moe", {"pp": 3}),  # a stage with no experts
        ("llama", {"tp": 2, "dp": 2}),
    ],
    ids=str,
)
def test_odd_sizes_and_other_families(family, settings):
    check_worker(tiny_model(family), **settings)


def test_a_bias_after_a_sum_over_ranks_counts_once(tmp_path):
    check_worker(save_model(tmp_path, **SHAPES["llama"], attention_bias=True, mlp_bias=True), tp=2)


@pytest.mark.parametrize("kind", ["tp+pp", "pp+dp+ep"])
def test_ranks_warm_up_and_capture_in_one_order(kind):
    assert "captured 7 bodies" in check_worker(tiny_model("mixtral"), run=run_node_warming_up, **KINDS[kind])


@pytest.mark.parametrize("family", ["phi3", "granitemoe"])
def test_a_checkpoint_that_one_rank_saved_can_be_cut(family, tmp_path):
    Runners(model := tiny_model(family), "cpu")().residence.save(tmp_path)
    with nodes(tmp_path, tp=2) as worker:
        answer({worker.replicas()[0]: [ask := Ask(prompt_of(7, vocab=500), 5)]})
    check(model, ask)
