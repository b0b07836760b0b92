"""The host tier inside a worker. The fake model's tokens are right only if every restored page is."""

import threading
from types import SimpleNamespace

import pytest
import torch

from fake_runner import FakeRunner, expected, prompt_of
from service import wait_until
from tandem.config.engine import EngineSettings
from tandem.config.errors import SetupError
from tandem.protocol.messages import Abort, Watch
from tandem.tiers import host_memory, setup
from tandem.tiers.host_memory import HostMemory
from tandem.tiers.setup import GIB, host_bytes, open_tiers
from worker_link import ask, keys_of, push_out, tiered

DOCUMENT = prompt_of(21, seed=1)  # five whole pages, and one token


def hold(monkeypatch, link, copy):
    """Stop each "store" or "load" of the host tier before it copies."""
    memory, began, go = link.loop.host.memory, threading.Event(), threading.Event()
    real = getattr(memory, copy)
    monkeypatch.setattr(memory, copy, lambda *pages: (began.set(), go.wait(60), real(*pages)))
    return began, go


@pytest.mark.parametrize(
    ("policy", "asks", "stored_at_once", "restored"),
    [("through", 1, 5, 20), ("back", 1, 0, 20), ("selective", 1, 0, 0), ("selective", 2, 5, 20)],
)
def test_evicted_pages_come_back_as_the_write_policy_says(policy, asks, stored_at_once, restored):
    with tiered(policy=policy) as link:
        for _ in range(asks):
            ask(link, DOCUMENT)
        assert link.metric("host_stored_pages_total") == stored_at_once
        push_out(link)
        assert ask(link, DOCUMENT) == (restored, 0)
        assert link.load("host_hit_tokens") == restored


def test_a_prefix_is_joined_from_the_device_and_the_host():
    with tiered() as link:
        ask(link, DOCUMENT)
        ask(link, prompt_of(19, seed=2))  # takes five of the eight pages
        assert ask(link, DOCUMENT + prompt_of(7)) == (20, 0)
        assert 0 < link.load("host_hit_tokens") < 20


def test_a_host_tier_smaller_than_a_prompt_keeps_its_start():
    with tiered(host_pages=2, policy="selective") as link:
        ask(link, DOCUMENT), ask(link, DOCUMENT), push_out(link)
        assert ask(link, DOCUMENT) == (8, 0)


def test_a_page_that_is_asked_for_while_its_copy_is_in_flight(monkeypatch):
    with tiered() as link:
        began, go = hold(monkeypatch, link, "store")
        link.result(link.submit(DOCUMENT, 2))
        assert began.wait(60)
        assert link.result(again := link.submit(DOCUMENT, 2)) == expected(DOCUMENT, 2)
        assert link.reused[again] == (20, 0) and link.load("host_hit_tokens") == 0

        # This one needs the pages that the copy reads, so it waits for them.
        large = link.submit(prompt_of(30, seed=3), 1)
        wait_until(lambda: link.loop.scheduler.starved)
        go.set()
        assert link.result(large) == expected(prompt_of(30, seed=3), 1)
        assert ask(link, DOCUMENT) == (20, 0) and link.load("host_hit_tokens") == 20


def test_others_run_during_a_write_back(monkeypatch):
    with tiered(pages=16, policy="back") as link:
        ask(link, DOCUMENT), ask(link, other := prompt_of(21, seed=2))
        began, go = hold(monkeypatch, link, "store")
        large = link.submit(prompt_of(43, seed=3), 1, priority=1)  # needs the document's five pages too
        assert began.wait(60)
        assert link.result(link.submit([1, 2], 3)) == expected([1, 2], 3) and not link.tokens[large]
        go.set()
        assert link.result(large) == expected(prompt_of(43, seed=3), 1)
        assert ask(link, other) == ask(link, DOCUMENT) == (20, 0) and link.load("host_hit_tokens") >= 20


def test_write_back_saves_the_pages_that_a_growing_answer_takes():
    with tiered(pages=128, policy="back") as link:
        ask(link, DOCUMENT)
        writer = link.loop.host._writer  # as on a device, a copy is shorter than a step

        def at_once(copy):
            (done := writer.submit(copy)).result()
            return done

        link.loop.host._writer = SimpleNamespace(submit=at_once)
        link.result(link.submit([1], 510))
        assert ask(link, DOCUMENT) == (20, 0) and link.load("host_hit_tokens") == 20


def test_others_run_during_a_load_and_those_with_its_prefix_share_it(monkeypatch):
    with tiered(pages=16) as link:
        ask(link, DOCUMENT), push_out(link)
        began, go = hold(monkeypatch, link, "load")
        prompts = [[*DOCUMENT, token] for token in range(3)]
        first, *others = [link.submit(prompt, 2) for prompt in prompts]
        assert began.wait(60)
        assert link.result(link.submit([1, 2], 3)) == expected([1, 2], 3)

        link.send(Abort(first))
        assert link.command("role", role="mixed").error == ""  # so the abort has been read
        assert link.load("pages_in_use") >= 6
        go.set()
        assert [link.result(id) for id in others] == [expected(prompt, 2) for prompt in prompts[1:]]
        assert [link.reused[id] for id in others] == [(20, 0)] * 2
        assert link.load("host_hit_tokens") == 20


@pytest.mark.parametrize("copy", ["store", "load"])
def test_a_copy_that_fails_is_a_miss(copy, monkeypatch):
    with tiered() as link:
        monkeypatch.setattr(link.loop.host.memory, copy, lambda *_: 1 / 0)
        ask(link, DOCUMENT), push_out(link)
        assert ask(link, DOCUMENT) == (0, 0)
        assert link.loop.host.pool.in_use == 0


def test_a_load_that_is_slower_than_computing_is_skipped(monkeypatch):
    from tandem.tiers import speed

    now = 1000.0
    monkeypatch.setattr(speed, "monotonic", lambda: now)
    with tiered() as link:
        ask(link, DOCUMENT), push_out(link)
        for _ in range(3):
            now += 1
            link.loop.host.speed.observe(10, now - 1)  # 40 tokens a second
            link.loop.engine.prefill_speed.observe(50, now - 1)
        assert link.load("prefill_tokens_per_second") == 50
        assert ask(link, DOCUMENT) == (0, 0)
        assert link.metric("skipped_loads_total") == 1

        push_out(link)
        now += 61
        assert ask(link, DOCUMENT) == (20, 0)


def test_preempted_requests_come_back_from_the_host():
    with tiered() as link:
        prompts = [prompt_of(5, seed) for seed in range(4)]
        link.loop.paused = True
        ids = [link.submit(prompt, 25) for prompt in prompts]
        link.resume()
        assert [link.result(id) for id in ids] == [expected(prompt, 25) for prompt in prompts]
        assert link.metric("preemptions_total") > 0 and link.load("host_hit_tokens") > 0


def test_a_flush_also_forgets_the_copies_in_flight(monkeypatch):
    with tiered() as link:
        began, go = hold(monkeypatch, link, "store")
        link.result(link.submit(DOCUMENT, 2))
        assert began.wait(60)
        assert link.command("flush").result == {"pages": 5}
        go.set()
        link.wait_for_free_pages()
        assert ask(link, DOCUMENT) == (0, 0)


def test_a_router_is_told_of_the_pages_in_every_tier():
    with tiered(host_pages=12) as link:
        ask(link, DOCUMENT)
        link.send(Watch())
        link.wait(lambda: link.held == keys_of(DOCUMENT))
        other = push_out(link)
        link.wait(lambda: link.held == keys_of(DOCUMENT) | keys_of(other))
        for _ in range(3):
            push_out(link)
        link.wait(lambda: not link.held & keys_of(DOCUMENT) and len(link.held) == 12)
        link.command("flush")
        assert link.held == set()


@pytest.mark.parametrize(
    ("settings", "on_gpu", "free", "size"),
    [
        ({}, True, 400, 20),
        ({}, True, 16, 4),
        ({}, False, 400, 0),
        ({"disk_cache_dir": "pages"}, False, 26, 4),
        ({"host_cache_ratio": 1.5}, True, 16, 15),
        ({"host_cache_gb": 3, "host_cache_ratio": 9}, True, 16, 3),
        ({"host_cache_gb": 0}, True, 0, 0),
    ],
)
def test_its_size_beside_a_device_cache_of_10_gib(settings, on_gpu, free, size):
    assert host_bytes(EngineSettings(**settings), 10 * GIB, on_gpu, free * GIB) == size * GIB


def test_settings_that_cannot_work_name_the_way_out(tmp_path):
    pages = FakeRunner().pages
    with pytest.raises(SetupError, match=r"needs 100000.0 GiB.*lower `engine.hostCacheGb`"):
        open_tiers(pages, EngineSettings(host_cache_gb=100_000))
    with pytest.raises(SetupError, match="raise `engine"):
        open_tiers(pages, EngineSettings(host_cache_gb=0, disk_cache_dir=str(tmp_path)))
    (tmp_path / "file").touch()
    with pytest.raises(SetupError, match="--disk-cache-dir"):
        open_tiers(pages, EngineSettings(disk_cache_dir=str(tmp_path / "file")))


def test_a_default_tier_stops_growing_when_memory_runs_short(monkeypatch):
    monkeypatch.setattr(host_memory, "PIECE_BYTES", 3 * 32)
    monkeypatch.setattr(host_memory, "PINNING_THREADS", 1)
    answers = [False, False, True]
    with tiered(host_pages=9, policy="selective", may_grow=answers.pop) as link:
        wait_until(lambda: not answers and link.loop.host.pool.available == 3)
        ask(link, DOCUMENT), ask(link, DOCUMENT), push_out(link)
        assert ask(link, DOCUMENT) == (12, 0)


@pytest.mark.parametrize(
    ("place", "page_bytes"), [("cpu", 70_000), pytest.param("cuda", 9_437_184, marks=pytest.mark.gpu)]
)
def test_restored_pages_equal_the_originals_byte_for_byte(place, page_bytes, tmp_path, monkeypatch):
    from tandem.cache.names import root_name
    from tandem.tiers.disk import DiskTier

    monkeypatch.setattr(host_memory, "PIECE_BYTES", 13 * page_bytes)
    with torch.inference_mode():
        pages = torch.randint(256, (96, page_bytes), dtype=torch.uint8, device=place)
    originals = pages.cpu().clone()
    memory = HostMemory(pages, 40)
    memory.pin(lambda: True, lambda _: None)
    sources, places = torch.randperm(48)[:40].tolist(), torch.randperm(40).tolist()
    memory.store(sources, places)
    assert memory.page(39).is_pinned() == (place == "cuda")
    memory.load(places, list(range(48, 88)))

    disk, names = DiskTier(tmp_path, GIB, pages), [root_name(str(number)) for number in range(8)]
    disk.store(names, lambda name: memory.page(places[names.index(name)])).result()
    assert disk.load(names, list(range(88, 96))).result() == 8
    assert torch.equal(pages.cpu(), originals[[*range(48), *sources, *sources[:8]]])


def test_a_chosen_size_stops_growing_when_other_workers_take_the_memory(monkeypatch):
    free = [50 * GIB]
    monkeypatch.setattr(setup, "free_bytes", lambda *_: free[0])
    monkeypatch.setattr(setup, "HostMemory", lambda pages, count: None)
    monkeypatch.setattr(setup, "HostTier", lambda memory, policy, disk, may_grow: may_grow)
    on_gpu = SimpleNamespace(is_cuda=True, shape=(1024, 1 << 20), numel=lambda: GIB)
    may_grow = open_tiers(on_gpu, EngineSettings(host_cache_gb=40))
    free[0] = 10 * GIB
    assert may_grow()
    free[0] = GIB // 2
    assert not may_grow()
