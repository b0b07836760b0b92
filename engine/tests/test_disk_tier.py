"""The disk tier: it outlives the worker, and whatever is wrong with it makes a miss."""

import errno
import os
import resource
import shutil
import threading
from concurrent.futures import wait

import pytest
import torch

from fake_runner import prompt_of
from tandem.config.engine import EngineSettings
from tandem.runner.build import load_runner
from tandem.tiers import page_file
from tandem.tiers.disk import BLOCK_BYTES, DiskTier
from tandem.tiers.setup import open_tiers
from tiny_models import reference_tokens, tiny_model
from worker_link import ask, push_out, running, tiered

DOCUMENT = prompt_of(21, seed=1)


def files(folder):
    """From the start of the newest prefix on."""
    return sorted(folder.glob("*/*.page"), key=lambda file: -file.stat().st_mtime_ns)


@pytest.fixture
def folder(tmp_path):
    with tiered(disk=tmp_path) as link:
        ask(link, DOCUMENT)
    return tmp_path


def test_pages_survive_a_restart(folder):
    with tiered(disk=folder) as link:
        assert ask(link, DOCUMENT) == (20, 0)
        assert link.metric("disk_hit_tokens_total") == 20


def test_a_prefix_is_joined_from_the_host_and_the_disk(folder):
    with tiered(disk=folder) as link:
        ask(link, DOCUMENT[:9]), push_out(link)
        assert ask(link, DOCUMENT) == (20, 0)
        assert (link.load("host_hit_tokens"), link.metric("disk_hit_tokens_total")) == (8, 8 + 12)


DAMAGE = {
    "empty": lambda data, other: b"",
    "torn": lambda data, other: data[:-5],
    "zeroed": lambda data, other: data[:64] + bytes(len(data) - 64),
    "one bit": lambda data, other: data[:-1] + bytes([data[-1] ^ 1]),
    "longer": lambda data, other: data + b"\n",
    "a later version": lambda data, other: data[:8] + b"\2" + data[9:],
    "another page": lambda data, other: other,
    "deleted": None,
}


@pytest.mark.parametrize("damage", DAMAGE)
def test_a_damaged_file_is_a_miss_and_is_written_again(folder, damage):
    with tiered(disk=folder) as link:
        first, _, third, *_ = files(folder)
        whole = third.read_bytes()
        third.write_bytes(DAMAGE[damage](whole, first.read_bytes())) if DAMAGE[damage] else third.unlink()
        assert ask(link, DOCUMENT) == (8, 0)
        assert link.metric("disk_errors_total") == 1
        assert third.read_bytes() == whole


def test_another_models_pages_are_a_miss_and_make_room(folder):
    theirs = files(folder)
    with tiered(disk=folder, disk_pages=5, name="another") as link:
        assert ask(link, DOCUMENT) == (0, 0)
    assert len(files(folder)) == 5 and not set(theirs) & set(files(folder))


def test_the_limit_holds_and_a_prefix_shrinks_from_its_end(folder):
    with tiered(disk=folder, disk_pages=4) as link:
        assert len(files(folder)) == 4
        ask(link, prompt_of(9))
        assert link.metric("disk_bytes") == 4 * BLOCK_BYTES == len(files(folder)) * BLOCK_BYTES
        assert ask(link, DOCUMENT) == (8, 0)


def test_a_full_disk_loses_only_pages(tmp_path):
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    disk = DiskTier(tmp_path, 1 << 30, pages := torch.ones(1, 32 << 20, dtype=torch.uint8))
    resource.setrlimit(resource.RLIMIT_FSIZE, (16 << 20, limits[1]))  # the write fails half way
    try:
        disk.store([bytes(16)], lambda _: pages[0]).result()
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert bytes(16) not in disk and disk.errors == 1
    assert os.listdir(disk.folder) == ["lock"]


def test_the_tier_starts_again_when_its_folder_is_deleted(tmp_path):
    disk, names = DiskTier(tmp_path / "cache", 1 << 30, pages := torch.ones(1, 64, dtype=torch.uint8)), []
    for number in range(3):
        names.append(bytes([number]) * 16)
        disk.store(names[-1:], lambda _: pages[0]).result()
        if not number:
            shutil.rmtree(tmp_path / "cache")
    assert disk.names() == names[2:]
    assert disk.read(names[2], torch.empty_like(pages[0]))


def test_requests_go_on_while_nothing_can_be_written(tmp_path, monkeypatch):
    def full(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    with tiered(disk=tmp_path) as link:
        with monkeypatch.context() as patch:
            patch.setattr("tandem.tiers.disk.write_page", full)
            ask(link, DOCUMENT)
            assert link.metric("disk_errors_total") == 1
        push_out(link)
        assert ask(link, DOCUMENT) == (20, 0) and len(files(tmp_path)) == 12


def test_a_flush_deletes_every_page_and_nothing_else(folder):
    (notes := folder / "pages-0" / "notes.txt").write_text("mine")
    (left_over := files(folder)[0].with_suffix(".part")).write_bytes(b"half")
    with tiered(disk=folder) as link:
        ask(link, DOCUMENT)
        assert link.command("flush").result == {"pages": 5}
        assert files(folder) == [] and notes.exists() and not left_over.exists()
        assert ask(link, DOCUMENT) == (0, 0)


def test_workers_that_share_a_folder_keep_apart(folder):
    with tiered(disk=folder) as first, tiered(disk=folder) as second:
        assert ask(second, DOCUMENT) == (0, 0)
        second.command("flush")
        assert ask(first, DOCUMENT) == (20, 0)


def test_a_salt_keeps_tenants_apart_in_every_tier(tmp_path):
    with tiered(pages=16, disk=tmp_path) as link:
        assert ask(link, DOCUMENT, cache_salt="a") == (0, 0)
        assert ask(link, DOCUMENT, cache_salt="b") == (0, 0)
        push_out(link)
        assert ask(link, DOCUMENT) == (0, 0)
        assert ask(link, DOCUMENT, cache_salt="a") == (20, 0)
    with tiered(disk=tmp_path) as link, tiered() as reader:
        assert ask(link, DOCUMENT, cache_salt="c") == (0, 0)
        assert ask(link, DOCUMENT, cache_salt="b") == (20, 0)
        assert ask(reader, DOCUMENT, cache_salt="d", peer=link.peer) == (0, 0)
        assert ask(reader, DOCUMENT, cache_salt="a", peer=link.peer) == (0, 20)


def test_a_file_of_version_1_opens(tmp_path):
    """Built from the table in docs/cache.md. Every release must pass this as it stands."""
    name, checksum = bytes(range(16)), bytes.fromhex("06b05ab6733a618578af5f94892f3950")  # XXH3-128 of "abc"
    header = b"TNDMPAGE" + b"\1\0\0\0" + bytes(4) + b"\3" + bytes(7) + name + checksum + bytes(8)
    (tmp_path / "000102030405060708090a0b0c0d0e0f.page").write_bytes(header + b"abc")
    assert page_file.read_page(tmp_path, name, page := memoryview(bytearray(3))) and page == b"abc"


def test_a_real_model_gives_the_same_tokens_from_every_tier(tmp_path):
    settings = EngineSettings(device="cpu", kv_tokens=128, host_cache_ratio=4, disk_cache_dir=str(tmp_path))
    runner = load_runner(str(tiny_model()), settings, lambda _: None)
    prompt, other = prompt_of(50, vocab=500), prompt_of(126, vocab=500)
    answer = reference_tokens(tiny_model(), prompt, 8)
    for from_disk in (0, 48):
        runner.pages.zero_()
        with running(runner, tier=(tier := open_tiers(runner.pages, settings))) as link:
            link.loop.engine.prefill_speed.observe = lambda *_: None  # no load is skipped on a busy machine
            assert link.result(link.submit(prompt, 8)) == answer
            assert link.metric("disk_hit_tokens_total") == from_disk
            link.result(link.submit(other, 1))
            assert link.result(link.submit(prompt, 8)) == answer
            assert link.load("host_hit_tokens") == 48
        tier.disk.close()


def test_a_load_that_fails_ends_only_when_no_reader_can_write_a_page(tmp_path, monkeypatch):
    disk = DiskTier(tmp_path, 8 * BLOCK_BYTES, pages := torch.zeros(2, 32, dtype=torch.uint8))
    names, began, go = [bytes(16), bytes([1]) * 16], threading.Event(), threading.Event()
    disk.store(names, lambda name: pages[0]).result()

    def read(name, page):
        if name == names[0]:
            began.wait(60)
            raise MemoryError
        began.set()
        return go.wait(60)

    monkeypatch.setattr(disk, "read", read)
    load = disk.load(names, [0, 1])
    assert began.wait(60) and not wait([load], 0.2).done
    go.set()
    assert isinstance(load.exception(60), MemoryError)
    disk.close()
