"""Window layers give up the pages behind them, and every way to reuse a prefix still gives the right text."""

import random
from array import array
from functools import partial
from types import SimpleNamespace

import numpy as np
import pytest
from msgspec.structs import replace
from transformers import AutoConfig

from fake_runner import VOCAB, FakeRunner, expected, keys, prompt_of
from option_runs import DEVICES
from service import wait_until
from tandem.config.engine import EngineSettings
from tandem.config.service import ServiceSpec
from tandem.layers.backends.base import Entries
from tandem.layers.backends.sharing import Group
from tandem.layers.backends.worklist import ROW, Machine, make_worklist
from tandem.protocol.groups import Groups
from tandem.protocol.messages import Peer, Submit
from tandem.protocol.status import Capacity
from tandem.runner import memory
from tandem.runner.groups import group_layers
from tandem.scheduler.request import Client
from tandem.scheduler.scheduler import Scheduler
from tandem.worker.engine import Engine
from tandem_kernels.attention import Softmax
from test_more_families import runner_of
from tiny_models import SHAPES, reference_tokens, save_model, tiny_model
from worker_link import Split, ask, running, tiered

PAGE, WINDOW = 16, 40
KINDS = [Groups(1, 2, WINDOW), Groups(2, 1, WINDOW), Groups(0, 1, WINDOW)]


class WindowRunner(FakeRunner):
    """It fails a step that finds anything but the right keys in a block that its window reaches."""

    def __init__(self, pages, groups, step_tokens=48, max_running=4, max_model_len=1024):
        super().__init__(pages, PAGE, max_running, step_tokens, max_model_len)
        self.capacity = replace(self.capacity, groups=groups)

    def add_pages(self, row, group, first, pages):
        self.tables[row] = dict(self.tables[row]) | {
            (group, at): page for at, page in enumerate(pages, first)
        }

    def execute(self, step, tables):
        groups, sampled = self.capacity.groups, []
        for admission in step.admissions:
            self._rows[admission.row] = array("i", admission.tokens).tolist()
        entries = list(zip(step.rows, step.starts, step.counts, tables, strict=True))
        for row, start, count, table in entries:
            for at, key in enumerate(keys(self._rows[row])[start : start + count], start):
                for group in range(groups.total):
                    self.memory[table[group, at // PAGE], at % PAGE] = key + group
        for row, start, count, table in entries:
            right = keys(self._rows[row][: start + count])
            for group in range(groups.total):
                first = 0 if group < groups.full else max(0, start - WINDOW + 1) // 64 * 64
                held = self.memory[[table[group, at] for at in range(first // PAGE, -(-len(right) // PAGE))]]
                assert (held.ravel()[: len(right) - first] - group).tolist() == right[first:]
            sampled.append(sum(right) % VOCAB)
            if start + count == len(self._rows[row]):
                self._rows[row].append(sampled[-1])
        return sampled


@pytest.mark.parametrize("groups", KINDS, ids=str)
@pytest.mark.parametrize("seed", range(6))
def test_streams_that_share_prefixes_in_a_cache_for_just_one_of_them(groups, seed):
    rng = random.Random(seed)
    step_tokens, stems = rng.choice([7, 48, 200]), [prompt_of(400, stem) for stem in range(2)]
    pages = groups.peak(500, step_tokens, PAGE) + rng.choice([0, 20])
    engine = Engine(WindowRunner(pages, groups, step_tokens, max_model_len=500))
    for _ in range(2):
        prompts = [
            rng.choice(stems)[: rng.randint(1, 400)] + prompt_of(3, rng.randrange(9)) for _ in range(7)
        ]
        limits = [rng.choice([1, 20, 90]) for _ in prompts]
        assert engine.generate(prompts, limits) == list(map(expected, prompts, limits))
        assert engine.scheduler.pool.in_use == 0
    assert engine.scheduler.cached_tokens > 0
    assert engine.scheduler.pool.allocate(pages) == list(range(pages))


def test_a_hit_ends_where_the_window_before_it_is_whole():
    groups, prompt = KINDS[0], prompt_of(330)
    engine = Engine(WindowRunner(200, groups))
    engine.generate([prompt], 1)
    scheduler, probe = (
        engine.scheduler,
        engine.accept(Submit(9, array("i", prompt).tobytes(), 330, 1), Client()),
    )
    scheduler.cached_prefix(probe, 0)
    has = set(scheduler.pool.names())

    def hit_without(stretch, group):
        gone = groups.names(probe.names, stretch, stretch + 1, 0)[group]
        return groups.longest_hit(probe.names, PAGE, (has - {gone}).__contains__)

    assert hit_without(3, 1) == 20  # far behind
    assert hit_without(17, 2) == 17
    assert hit_without(9, 0) == 9


@pytest.mark.parametrize("groups", KINDS, ids=str)
def test_a_decode_worker_fetches_only_the_last_window(groups):
    prompt = prompt_of(330)
    with running(WindowRunner(90, groups)) as prefill, running(WindowRunner(90, groups)) as decode:
        split = Split(prefill, decode, prompt, 30)
        assert split.result() == expected(prompt, 30)
        assert split.reused == (0, 330)
        moved = decode.loop.peers.received_bytes // decode.mooncake.page_bytes
        assert moved == 21 * groups.full + 5 * groups.windowed

        longer = prompt + prompt_of(20)
        again = Split(prefill, decode, longer, 5)
        assert again.result() == expected(longer, 5)
        assert again.reused == (320, 30)


@pytest.mark.parametrize("groups", KINDS, ids=str)
def test_a_prefix_comes_back_from_the_host_whole_or_from_its_middle(groups):
    prompt, make = prompt_of(330), partial(WindowRunner, groups=groups, max_model_len=340)
    with tiered(groups.peak(340, 48, PAGE), 400, make=make) as link:
        ask(link, prompt)
        for length, hit in (330, 320), (200, 192):
            ask(link, prompt_of(338, length))
            before = link.load("host_hit_tokens")
            assert ask(link, prompt[:length]) == (hit, 0)
            assert link.load("host_hit_tokens") > before


@pytest.mark.parametrize("groups", KINDS, ids=str)
@pytest.mark.parametrize(("believed", "fetched"), [(192, 192), (320, 0)])
def test_a_peer_that_has_less_than_the_router_believed_costs_only_time(groups, believed, fetched):
    prompt = prompt_of(330)
    with running(WindowRunner(90, groups)) as holder, running(WindowRunner(90, groups)) as reader:
        ask(holder, prompt[:200])
        peer = Peer("127.0.0.1", holder.worker.server.port, believed)
        assert sum(ask(reader, prompt, peer=peer)) == fetched


def test_what_the_host_has_is_still_used_when_a_peer_fails():
    groups, prompt = KINDS[0], prompt_of(330)
    make = partial(WindowRunner, groups=groups, max_model_len=340)
    with tiered(groups.peak(340, 48, PAGE), 400, make=make) as reader, running(make(90)) as empty:
        ask(reader, prompt[:260])
        ask(reader, prompt_of(338, 1))
        assert ask(reader, prompt, peer=Peer("127.0.0.1", empty.worker.server.port, 320)) == (256, 0)


def test_a_preempted_prompt_does_not_wait_for_its_own_lease(monkeypatch):
    monkeypatch.setattr("tandem.worker.loop.LEASE_SECONDS", 1000)
    groups, prompt = KINDS[0], prompt_of(300)
    runner = WindowRunner(groups.peak(301, 48, PAGE), groups, max_model_len=301).gate()
    with running(runner) as link:
        scheduler, id = link.loop.scheduler, link.submit(prompt, 1, lease="lease")
        runner.allowed.release(3)
        wait_until(lambda: len(runner.steps) == 5)

        def lose_pages():
            scheduler._vacate(scheduler._chunked)
            scheduler.after_steps(scheduler.pool.flush)

        link.loop.post(lose_pages)
        runner.allowed.release(100)
        assert link.result(id) == expected(prompt, 1)


def layers_of(windows):
    return [SimpleNamespace(softmax=Softmax(1.0, window)) for window in windows]


@pytest.mark.parametrize(("layers", "window"), [(26, 512), (34, 1024), (48, 1024), (62, 1024)])
def test_a_gemma_3_stream_of_32000_tokens_holds_at_most_30_percent(layers, window):
    """The 1B, 4B, 12B and 27B models, with a GPU's pages and steps."""
    kinds = AutoConfig.for_model("gemma3_text", num_hidden_layers=layers).layer_types
    windows = [window if kind == "sliding_attention" else None for kind in kinds]
    groups, depth, _ = group_layers(layers_of(windows), 131_072, EngineSettings())
    scheduler = Scheduler(
        Capacity("", 40_000, 9, 64, 4000, 4, 16384 if layers == 26 else 8192, groups=groups)
    )
    request = Engine(FakeRunner(10_000)).accept(Submit(0, bytes(4 * 32_000), 32_000, 200), Client())
    scheduler.add(request)
    held = []
    while not request.ended:
        scheduler.schedule()
        scheduler.finish([1])
        if request.output_len > 1:
            held.append(scheduler.pool.in_use * depth * 64 / (layers * 32_000))
    assert 1 / 7 < held[0] <= max(held) < 0.22


def test_layers_are_grouped_with_little_left_unused():
    def grouped(windows, **settings):
        return group_layers(layers_of(windows), 4096, EngineSettings(**settings))

    assert grouped([128, None] * 12)[:2] == (Groups(1, 1, 144), 12)
    assert grouped([128] * 5)[:2] == (Groups(0, 1, 144), 5)
    assert grouped([64, 64, 64, None, 64])[1:] == (1, [(1, 0), (2, 0), (3, 0), (0, 0), (4, 0)])
    for settings in ({"pp": 2}, {"window_cache": False}, {"speculate": "draft"}):
        assert grouped([128, None], **settings).groups == Groups()
    assert grouped([4096, None]).groups == Groups()


def test_a_pipeline_in_one_pool_turns_it_off_in_both():
    spec = ServiceSpec.model_validate({"model": "a/b", "prefill": {"engine": {"pp": 2}}, "decode": {}})
    assert not spec.engine_of("decode").window_cache


def test_a_context_fits_that_whole_pages_would_not_hold():
    need = memory.Need(1000, 64, Groups(1, 5, 1032), 8192)
    size = memory.size_cache(3_000_000, need, 131_072, SimpleNamespace(type="cuda"), EngineSettings())
    assert size == (3000, 131_072)
    assert need.of_tokens(131_072) > 4 * 3000


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("family", ["gemma3_text", "gpt_oss", "llama4_text", "mistral"])
def test_real_layers_equal_transformers_once_their_old_pages_are_overwritten(family, device):
    model, prompt = tiny_model(family), prompt_of(300, vocab=500)
    runner = runner_of(model, device=device, step_tokens=48, speculate="ngram")
    groups, size = runner.capacity.groups, runner.capacity.page_size
    runner.capacity = replace(runner.capacity, pages=groups.peak(340, 48, size))
    assert runner.capacity.pages < groups.total * 340 / size
    engine = Engine(runner)

    assert engine.generate([prompt], 30) == [reference_tokens(model, prompt, 30)]
    assert engine.generate([[*prompt, 7]], 5) == [reference_tokens(model, [*prompt, 7], 5)]
    assert engine.scheduler.cached_tokens == 300 // size * size


def test_a_shared_prefix_is_read_from_the_pages_of_the_hindmost_stream():
    entries = Entries(*np.array([[5, 6, 7], [900, 300, 400], [1, 1, 1], [0, 1, 2]], np.int32))
    shared = [Group(np.arange(3, dtype=np.int32), 0, 256)]
    assert make_worklist(entries, shared, 3, Machine(4, 32, 1, 4, 4, 16), False).wide[:, ROW].tolist() == [6]


@pytest.mark.gpu
def test_streams_read_a_shared_prefix_together_though_some_have_left_it_behind(tmp_path, monkeypatch):
    monkeypatch.setattr("tandem.layers.backends.sharing.WORTH_KEYS", 1)
    model = save_model(tmp_path, **SHAPES["gemma3_text"] | {"sliding_window": 90})
    runner = runner_of(model, attention="triton", step_tokens=256, kv_tokens=2048)
    stem = prompt_of(256, vocab=500)
    prompts = [stem + prompt_of(length, vocab=500) for length in (130, 2)]
    engine = Engine(runner)
    engine.generate([prompts[0]], 1)
    runner._planner.state.rows.pages.zero_()

    assert engine.generate(prompts, 3) == [reference_tokens(model, prompt, 3) for prompt in prompts]
