"""Workers of several ranks: their pages, their refusals, and how they end."""

import os
import signal
import threading

import pytest
import torch
from llguidance import LLMatcher

import quantized_models
from fake_runner import prompt_of
from option_runs import Ask, Runners, one_thread, run  # noqa: F401
from rank_processes import answer, nodes, run_node, status_of
from service import serve, wait_until
from tandem.config.engine import EngineSettings
from tandem.config.errors import SETUP_EXIT_CODE, SetupError
from tandem.config.sharding import Sharding
from tandem.layers.parts import Parts
from tandem.models.registry import read_config
from tandem.parallel.ranks import Ranks, make_ranks
from tandem.protocol.messages import Sampling
from tandem.protocol.options import Options
from tandem.runner.cuts import measure_rank
from tandem.runner.follower import Follower
from tandem.worker import loop
from tandem.worker.engine import Engine
from tandem_kernels.suite import TORCH
from tiny_models import SHAPES, reference_tokens, save_model, tiny_model
from worker_link import Link, Split

PROMPTS = [prompt_of(length, vocab=500) for length in (5, 32, 75)]


@pytest.mark.parametrize(
    ("family", "prefill", "decode"),
    [
        ("llama", {"tp": 4}, {"pp": 2}),
        ("qwen3_moe", {"pp": 2, "tp": 2}, {"dp": 2, "ep": 2}),
        ("deepseek_v3", {"pp": 2}, {"tp": 2, "dp": 2, "ep": 4}),
    ],
    ids=str,
)
def test_pages_move_between_workers_that_are_cut_differently(family, prefill, decode):
    model = tiny_model(family)
    with nodes(model, role="prefill", **prefill) as first, nodes(model, role="decode", **decode) as second:
        source, reader = Link(first.replicas()[-1]), Link(second.replicas()[-1])
        splits = [Split(source, reader, prompt, 8) for prompt in PROMPTS]
        assert [split.result() for split in splits] == [reference_tokens(model, p, 8) for p in PROMPTS]
        assert [split.reused for split in splits] == [(0, len(prompt)) for prompt in PROMPTS]
        assert reader.metric("failed_transfers_total") == 0
        source.wait_for_free_pages()
        reader.wait_for_free_pages()


@pytest.mark.parametrize("family", ["llama", "deepseek_v3"])
def test_pages_come_back_from_the_host_and_from_the_disk_of_another_sharding(family, tmp_path):
    model, prompt = tiny_model(family), PROMPTS[-1]
    tiers = {"kv_tokens": 128, "max_model_len": 128, "host_cache_gb": 0.01, "disk_cache_dir": tmp_path}

    def cached_tokens(link, prompt):
        id = link.submit(prompt, 4)
        assert link.result(id) == reference_tokens(model, prompt, 4)
        link.wait_for_free_pages()
        return link.reused[id][0]

    with nodes(model, tp=2, pp=2, **tiers) as worker:
        link = Link(*worker.replicas())
        assert [cached_tokens(link, p) for p in (prompt, prompt_of(124, vocab=500), prompt)] == [0, 0, 64]
        assert link.load("host_hit_tokens") == 64
        link.connection.close()
        worker.processes[0].terminate()
        assert worker.exit_codes() == [0] * 4
    with nodes(model, pp=2, **tiers) as worker:
        link = Link(*worker.replicas())
        wait_until(lambda: link.metric("disk_bytes"))
        assert cached_tokens(link, prompt) == 64


def test_sampling_grammars_and_preemption_in_a_pipeline_are_those_of_one_rank():
    def asks():
        digits = Options(grammar=LLMatcher.grammar_from_regex("[0-9]{20}"))
        sampled = Sampling(seed=3, temperature=1.3, top_k=50, repetition_penalty=1.3)
        return [Ask(prompt_of(30, n, 500), 20, digits if n % 2 else None, sampled) for n in range(4)]

    model, found = tiny_model(), asks()
    with nodes(model, pp=2, tp=2, kv_tokens=96, max_model_len=64) as worker:
        [port] = worker.replicas()
        answer({port: found})
        link = Link(port)
        assert link.metric("preemptions_total") > 0
        assert "engine.tp" in link.command("release").error
    assert [ask.output for ask in found] == [
        ask.output for ask in run(Engine(Runners(model, "cpu")()), asks())
    ]


def test_a_signal_to_any_node_drains_all_and_the_idle_replica_serves_its_experts_to_the_end():
    model = tiny_model("mixtral")
    with nodes(model, tp=2, dp=2, ep=4) as worker:
        idle, busy = map(Link, worker.replicas())
        assert status_of(worker.ports[3])["state"] == "follower"
        id = busy.submit(PROMPTS[0], 100)
        busy.wait(lambda: busy.tokens[id])
        idle.connection.close()  # so that no router keeps it
        worker.processes[3].terminate()
        assert busy.result(id)[:20] == reference_tokens(model, PROMPTS[0], 20)
        assert busy.ended[id].reason == "length"
        assert worker.exit_codes() == [0] * 4


@pytest.mark.parametrize(
    ("node", "fault", "cause"),
    [
        (2, signal.SIGKILL, "rank 2 is gone"),
        (0, signal.SIGKILL, "rank 0 is gone"),
        (1, signal.SIGSTOP, "is frozen"),
    ],
)
def test_a_dead_or_frozen_rank_ends_every_node(node, fault, cause):
    with nodes(tiny_model("qwen3_moe"), pp=3) as worker:
        link = Link(*worker.replicas())
        link.result(link.submit(PROMPTS[0], 2))
        os.kill(worker.processes[node].pid, fault)
        assert worker.exit_codes(but=node) == [1, 1]
        assert cause in worker.log(1 if node == 0 else 0)


def run_node_that_hangs(arguments, log):
    """A follower never joins the collectives of its first step."""
    loop.STUCK_SECONDS, Follower._step = 1, lambda *_: threading.Event().wait()
    Engine.finish = lambda _: threading.Event().wait()
    run_node(arguments, log)


@pytest.mark.parametrize("ranks", [1, 2])
def test_a_step_that_never_ends_ends_every_node(ranks):
    with nodes(tiny_model(), run_node_that_hangs, tp=ranks) as worker:
        Link(*worker.replicas()).submit(PROMPTS[0], 2)
        assert worker.exit_codes() == [1] * ranks
        assert "does not end" in worker.log()


def test_an_impossible_sharding_ends_every_node_with_the_sizes_that_work():
    with nodes(tiny_model("qwen2"), tp=3) as worker:
        assert worker.exit_codes() == [SETUP_EXIT_CODE] * 3
        for node in range(3):
            assert worker.log(node).strip().endswith("that work are 1, 2, 6")
            assert "weights" not in worker.log(node)


def measure(family, rank=0, **sizes):
    make, config = read_config(tiny_model(family))

    def build(ranks):
        parts = Parts(torch.device("meta"), torch.float32, TORCH, ranks=ranks)
        return make(config, 1, parts), parts

    return measure_rank(build, make_ranks(Sharding.of(EngineSettings(**sizes)), rank), *build(Ranks()))


@pytest.mark.parametrize(
    ("family", "sizes", "message"),
    [
        ("llama", {"tp": 8}, "that work are 1, 2, 4$"),
        ("llama", {"pp": 3}, "to 2 or less"),
        ("llama", {"tp": 2, "ep": 2}, "no experts"),
        ("mixtral", {"tp": 2, "dp": 2, "ep": 2}, r"\(--ep\) to 4"),
        ("mixtral", {"redundant_experts": 1}, "need expert parallelism"),
    ],
)
def test_what_cannot_be_cut_is_refused_with_a_way_out(family, sizes, message):
    with pytest.raises(SetupError, match=message):
        measure(family, **sizes)


@pytest.mark.parametrize(
    ("family", "sizes"), [("llama", {"tp": 2, "pp": 2}), ("qwen3_moe", {"tp": 2, "ep": 2})]
)
def test_ranks_together_hold_the_weights_once_but_for_norms_and_routers(family, sizes):
    held = [measure(family, rank, **sizes).weight_bytes for rank in range(sizes["tp"] * sizes.get("pp", 1))]
    assert 1 <= sum(held) / measure(family).weight_bytes < 1.01


def test_a_stream_outlives_a_rank_of_a_served_worker():
    with serve(
        tiny_model("granitemoe"), "--dp=2", "--ep=2", "--device=cpu", "--worker-wait-seconds=240"
    ) as service:

        def stream():
            fields = {"max_tokens": 300, "temperature": 0, "stream": True, "extra_body": {"ignore_eos": True}}
            chunks = service.client.completions.create(model=service.model, prompt=PROMPTS[0], **fields)
            return (chunk.choices[0].text for chunk in chunks)

        pids = [worker["pid"] for worker in service.workers()]
        undisturbed, pieces = "".join(stream()), stream()
        first = next(pieces)
        os.kill(pids[1], signal.SIGKILL)
        assert first + "".join(pieces) == undisturbed
        wait_until(lambda: [w["state"] for w in service.workers() if w["pid"] not in pids] == ["ready"] * 2)
        assert "the worker ends, since rank 1" in service.log()


def test_deepseek_in_fp8_blocks_is_cut_by_tensor_and_by_expert(tmp_path):
    source = save_model(tmp_path / "source", **SHAPES["deepseek_v3"] | {"moe_intermediate_size": 64})
    quantised, exact = quantized_models.write_pair(source, tmp_path, *quantized_models.fp8_blocks())
    with nodes(quantised, tp=2, ep=2, redundant_experts=2) as worker:
        link = Link(*worker.replicas())
        assert link.result(link.submit(PROMPTS[0], 8)) == reference_tokens(exact, PROMPTS[0], 8)
