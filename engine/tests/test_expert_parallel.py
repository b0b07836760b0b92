"""A mixture on several real ranks equals the same on one."""

import os
import re
import sys
from functools import partial

import pytest
import torch

from expert_ranks import CPU, FAMILIES, CpuBuffer, Fp8Tokens, build, run_eager_node, run_ranks, step
from fake_runner import prompt_of
from rank_processes import nodes
from tandem.config.sharding import Sharding
from tandem.parallel.experts import deepep, rebalance
from tandem.parallel.experts.dispatch import AllToAll
from tandem.parallel.experts.setup import start_experts
from tandem.parallel.ranks import make_ranks
from tandem.worker.metrics import Exposition
from tandem_kernels.quantized.packed import to_bytes
from tiny_models import reference_tokens, tiny_model
from worker_link import Link

SHARDINGS = {
    "dp": Sharding(dp=4, ep=4),
    "tp and dp": Sharding(tp=2, dp=2, ep=4),
    "tp": Sharding(tp=4, ep=4),
    "two stages": Sharding(pp=2, dp=2, ep=2),
    "sliced": Sharding(tp=4),
}
FP8_ERROR = 0.08  # two roundings to three bits, which one rank need not make for a few tokens


def assert_near(got, wanted, error):
    assert (got - wanted).norm() <= error * wanted.norm()


def assert_steps_agree(parts, alone, sizes, what):
    """The first replica is full, the second has no request, and the others have padding."""
    for tokens in sizes:
        real = [tokens, 0, (tokens + 1) // 2, tokens - 1][parts.ranks.place.replica]
        got, wanted = step(parts, tokens, real), step(alone, tokens, real)
        torch.testing.assert_close(
            got, wanted, atol=2e-5, rtol=1e-4, msg=lambda m, n=tokens: f"{what} {n}: {m}"
        )


def every_family_under_every_sharding(groups):
    for family in FAMILIES:
        alone = build(family)
        for name, ranks in groups.items():
            start_experts(parts := build(family, ranks))
            if dispatch := parts.mixtures[0].dispatch:
                dispatch.graph_tokens = 5
            assert_steps_agree(parts, alone, [1, 5, 23], (family, name))


def fewer_experts_than_ranks(groups):
    for family in ("qwen", "granite", "gpt_oss"):
        start_experts(parts := build(family, groups["dp"], count=3))
        parts.mixtures[0].dispatch.graph_tokens = 5
        assert_steps_agree(parts, build(family, count=3), [2, 9], family)


def tokens_travel_in_fp8_and_through_the_calls_of_deepep(groups):
    deepep.LOW_LATENCY_TOKENS = 4
    for through_deepep, fp8 in (False, True), (True, True), (True, False):
        alone = build("qwen", format=Fp8Tokens() if fp8 else None)
        start_experts(parts := build("qwen", groups["tp and dp"], format=Fp8Tokens() if fp8 else None))
        mixture, group = parts.mixtures[0], parts.ranks.experts
        mixture.dispatch.graph_tokens, slots = 4, mixture.layout.slots
        if through_deepep:
            mixture.dispatch = deepep.DeepEP(CpuBuffer(group, slots), group, slots, CPU, parts.kernels)
        assert_steps_agree(parts, alone, [7, 19], (through_deepep, fp8))
        assert not fp8 or mixture.experts.got_fp8


def rebalancing_evens_the_load_and_changes_no_result(groups):
    rebalance.PERIOD, rebalance.LAG = 3, 1
    for name in ("dp", "two stages"):
        parts, alone = build("gpt_oss", groups[name], redundant=5), build("gpt_oss")
        layers, mixture, group = start_experts(parts), parts.mixtures[0], parts.ranks.experts
        held = [*mixture.experts.tensors, mixture.router.tickets]
        addresses, computed, experts = [tensor.data_ptr() for tensor in held], [], mixture.experts
        for tensor in experts.tensors:
            tensor[len(mixture.layout.home(group.index)) :] = torch.nan

        def file_pairs(*arguments, file=parts.kernels.file_pairs, computed=computed):
            pairs, spots = file(*arguments)
            computed.append(int(pairs.lengths.sum()))
            return pairs, spots

        mixture.dispatch = AllToAll(
            group, mixture.layout.slots, parts.kernels._replace(file_pairs=file_pairs)
        )
        for _ in range(8):
            assert_steps_agree(parts, alone, [64], name)
            layers.between_steps()

        before, after = group.gather(torch.tensor([computed[0], computed[-1]])).t()
        assert after.sum() == before.sum()
        assert after.max() < 1.15 * after.float().mean() < before.max(), (before, after)
        assert [tensor.data_ptr() for tensor in (*experts.tensors, mixture.router.tickets)] == addresses
        assert re.search(rb"\ntandem_worker_expert_copies_total [1-9]", Exposition(layers.metrics).render())


def fp8_experts_are_dispatched_to_and_copied_with_their_scales(groups):
    rebalance.PERIOD, rebalance.LAG = 2, 1
    sizes = {"hidden": 128, "inner": 128, "fp8": True}
    layers = start_experts(parts := build("deepseek", groups["dp"], redundant=5, **sizes))
    homes, wanted = parts.mixtures[0].router.tickets.clone(), step(build("deepseek", **sizes), 8, 8)
    # Only on a GPU do these experts ask for tokens in FP8.
    type(parts.mixtures[0].experts).to_fp8 = staticmethod(partial(to_bytes, code="fp8", group=128))
    for _ in range(4):
        assert_near(step(parts, 8, 8), wanted, FP8_ERROR)
        layers.between_steps()
    assert not parts.mixtures[0].router.tickets.equal(homes)


def all_cases(rank):
    groups = {name: make_ranks(sharding, rank, "gloo") for name, sharding in SHARDINGS.items()}
    every_family_under_every_sharding(groups)
    fewer_experts_than_ranks(groups)
    tokens_travel_in_fp8_and_through_the_calls_of_deepep(groups)
    rebalancing_evens_the_load_and_changes_no_result(groups)
    fp8_experts_are_dispatched_to_and_copied_with_their_scales(groups)


def test_four_ranks_equal_one(tmp_path):
    run_ranks(all_cases, 4, tmp_path)


def test_the_load_metric_counts_each_real_token_for_its_experts():
    layers = start_experts(parts := build("deepseek"))
    for tokens, real in (8, 5), (1, 1), (1, 0):
        step(parts, tokens, real)

    text = Exposition(layers.metrics).render().decode()

    counts = dict(re.findall(r'tandem_worker_expert_tokens_total\{expert="(\d)",layer="0"\} (\d+)', text))
    assert (len(counts), counts["1"], sum(map(int, counts.values()))) == (7, "0", 12)


def test_a_worker_copies_experts_while_it_serves_and_exports_their_load():
    model, prompt = tiny_model("mixtral"), prompt_of(9, vocab=500)
    with nodes(model, run_eager_node, tp=2, ep=2, redundant_experts=3) as worker:
        link = Link(*worker.replicas())

        assert link.result(link.submit(prompt, 20)) == reference_tokens(model, prompt, 20)

        assert link.metric("expert_copies_total") > 0
        counts = re.findall(r"expert_tokens_total{\S+ (\S+)", link.get("/metrics"))
        assert sum(map(float, counts)) == (9 + 19) * 2 * 2  # two layers, and two experts a token


def on_one_gpu(through_deepep, fp8, rank):
    os.environ.update(NCCL_HOSTID=f"rank-{rank}", NCCL_SOCKET_IFNAME="lo", NCCL_IB_DISABLE="1")
    if not through_deepep:
        sys.modules["deep_ep"] = None
    torch.cuda.set_device(device := torch.device("cuda", 0))
    torch.cuda.set_stream(torch.cuda.Stream())
    rebalance.PERIOD, rebalance.LAG = 2, 1
    sizes = {"count": 31, "hidden": 2048, "inner": 1024, "device": device, "fp8": fp8}
    parts = build("qwen", make_ranks(Sharding(dp=2, ep=2), rank, "nccl"), redundant=5, **sizes)
    alone, layers, mixture = build("qwen", **sizes), start_experts(parts), parts.mixtures[0]
    assert isinstance(mixture.dispatch, deepep.DeepEP if through_deepep else AllToAll)

    near = partial(assert_near, error=FP8_ERROR if fp8 else 0.02)
    for tokens, real in (1, 1 - rank), (64, 64 - 9 * rank), (3000, 3000 * rank), (300, 290), (16, 16):
        near(step(parts, tokens, real), step(alone, tokens, real))
        layers.between_steps()

    x, graph = torch.zeros(16, 2048, dtype=parts.dtype, device=device), torch.cuda.CUDAGraph()
    graph.capture_begin(capture_error_mode="thread_local")
    mixture.add_to(x)
    graph.capture_end()
    for _ in range(3):
        before = x.normal_().clone()
        alone.mixtures[0].add_to(wanted := x.clone())
        graph.replay()
        layers.between_steps()
        near(x.float() - before, wanted.float() - before)


@pytest.mark.gpu
@pytest.mark.parametrize("fp8", [False, True])
@pytest.mark.parametrize("through_deepep", [False, True])
def test_two_ranks_on_one_gpu_equal_one_op_by_op_and_in_a_graph(through_deepep, fp8, tmp_path):
    if through_deepep:
        pytest.importorskip("deep_ep")
    run_ranks(partial(on_one_gpu, through_deepep, fp8), 2, tmp_path)
