"""Pages between two workers, through the real Mooncake engine."""

import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from fake_runner import FakeRunner, expected, prompt_of
from service import free_port, wait_until
from tandem.config.errors import SetupError
from tandem.protocol.messages import Abort, Resume, Source
from tandem.tiers import mooncake
from tandem.worker import fetches, loop
from worker_link import Link, Split, hold_reads, running


@pytest.fixture(scope="module")
def pair():
    with running(FakeRunner()) as prefill, running(FakeRunner()) as decode:
        yield prefill, decode


@pytest.mark.parametrize("length", [1, 3, 4, 5, 64, 101])
def test_the_whole_prompt_is_fetched_and_the_lease_released(pair, length):
    split = Split(*pair, prompt_of(length), 7)
    assert split.result() == expected(prompt_of(length), 7)
    assert split.reused == (0, length)
    for link in pair:
        link.wait_for_free_pages()


def test_both_workers_time_a_traced_request(pair, monkeypatch):
    arrived, go = hold_reads(monkeypatch, pair[1])
    split = Split(*pair, prompt_of(10, seed=10), 3, traced=True)
    assert arrived.wait(60)
    go.set()
    split.result()
    for link, names in zip(pair, (["queue", "compute"], ["queue", "fetch", "compute"]), strict=True):
        assert [phase.name for phase in link.phases] == names
        ages = [age for phase in link.phases for age in (phase.began, phase.ended)]
        assert sorted(ages, reverse=True) == ages and all(phase.began > phase.ended for phase in link.phases)


def test_only_what_the_reader_lacks_is_fetched(pair):
    prompt = prompt_of(16, seed=1)
    Split(*pair, prompt, 2).result()
    for longer, pages in ((prompt, 0), (prompt + prompt_of(6), 2)):
        before = pair[1].metric("transfer_received_bytes_total")
        split = Split(*pair, longer, 5)
        assert split.result() == expected(longer, 5)
        assert split.reused == (16, len(longer) - 16)
        assert pair[1].metric("transfer_received_bytes_total") - before == pages * pair[1].mooncake.page_bytes
    pair[0].wait_for_free_pages()


def test_a_cold_shared_prefix_is_fetched_once(pair):
    prompts = [prompt_of(40, seed=2) + prompt_of(3, seed) for seed in range(5)]
    splits = [Split(*pair, prompt, 4) for prompt in prompts]
    assert [split.result() for split in splits] == [expected(prompt, 4) for prompt in prompts]
    assert sum(split.reused[1] for split in splits) == 40 + 5 * 3


def test_a_chunk_is_fetched_while_the_next_is_computed():
    with running(runner := FakeRunner(step_tokens=16).gate()) as prefill, running(FakeRunner()) as decode:
        id = decode.submit(prompt_of(42), 3, source=prefill.source("early"))
        wait_until(lambda: prefill.worker.loop.leases._readers)
        first = prefill.submit(prompt_of(42), 1, lease="early")
        for fetched in (16, 32):
            runner.allowed.release()
            wait_until(lambda fetched=fetched: decode.load("fetched_tokens") == fetched)
            assert runner.pending and not prefill.tokens
        runner.allowed.release()
        decode.send(Resume(id, *prefill.result(first)))
        assert prefill.result(first) + decode.result(id) == expected(prompt_of(42), 3)
        assert decode.reused[id] == (0, 42)


def test_full_caches_on_both_sides_and_reads_larger_than_a_slot(monkeypatch):
    monkeypatch.setattr(mooncake, "CPU_SLOTS", (2, 3 * 32))
    monkeypatch.setattr(loop, "LEASE_SECONDS", 600)
    with running(FakeRunner(pages=10)) as prefill, running(FakeRunner(pages=10)) as decode:
        prompts = [prompt_of(1 + 7 * seed % 30, seed) for seed in range(20)]
        splits = [Split(prefill, decode, prompt, 10) for prompt in prompts]
        with ThreadPoolExecutor(len(splits)) as routers:
            assert list(routers.map(Split.result, splits)) == [expected(prompt, 10) for prompt in prompts]
        assert decode.load("fetched_tokens") == sum(map(len, prompts))
        assert decode.metric("failed_transfers_total") == 0


def test_workers_full_of_leases_for_each_other_do_not_hang(monkeypatch):
    monkeypatch.setattr(loop, "LEASE_SECONDS", 0.1)
    with running(FakeRunner(pages=4)) as a, running(FakeRunner(pages=4)) as b:
        sides = [(a, b, prompt_of(13, 1)), (b, a, prompt_of(13, 2))]
        firsts = [source.result(source.submit(prompt, 1, lease="x"))[0] for source, _, prompt in sides]
        reads = [reader.submit(prompt, 3, source=source.source("x")) for source, reader, prompt in sides]
        for (_, reader, _), id, first in zip(sides, reads, firsts, strict=True):
            reader.send(Resume(id, first))
        for (_, reader, prompt), id in zip(sides, reads, strict=True):
            assert reader.result(id) == expected(prompt, 3)[1:]


def test_pages_of_a_lease_that_ended_during_the_read_are_discarded(pair, monkeypatch):
    monkeypatch.setattr(loop, "ABORTED_SECONDS", 0)
    prefill, decode = pair
    failures = decode.metric("failed_transfers_total")
    arrived, go = hold_reads(monkeypatch, decode)
    split = Split(prefill, decode, prompt_of(10, seed=3), 4)
    assert arrived.wait(60)
    prefill.send(Abort(split.prefill_id))
    prefill.wait_for_free_pages()
    go.set()
    assert split.result() == expected(prompt_of(10, seed=3), 4)
    assert split.reused == (0, 0)
    assert decode.metric("failed_transfers_total") == failures + 1


def test_a_disconnect_is_no_failed_transfer_even_if_the_source_hears_of_it_first(pair, monkeypatch):
    monkeypatch.setattr(loop, "ABORTED_SECONDS", 600)
    prefill, decode = pair
    failures, fetched = decode.metric("failed_transfers_total"), decode.load("fetched_tokens")
    arrived, go = hold_reads(monkeypatch, decode)
    split = Split(prefill, decode, prompt_of(10, seed=11), 4)
    assert arrived.wait(60)
    prefill.send(Abort(split.prefill_id))
    prefill.command("role", role="mixed")  # so the abort has been read
    go.set()
    wait_until(lambda: decode.load("fetched_tokens") > fetched or decode.loop.fetches.failures > failures)
    decode.send(Abort(split.decode_id))
    for link in pair:
        link.wait_for_free_pages()
    assert decode.metric("failed_transfers_total") == failures


def test_an_abort_during_a_read_frees_the_pages_only_after_it(pair, monkeypatch):
    prefill, decode = pair
    arrived, go = hold_reads(monkeypatch, decode)
    split = Split(prefill, decode, prompt_of(10, seed=4), 4)
    assert arrived.wait(60)
    decode.send(Abort(split.decode_id))
    prefill.wait_for_free_pages()
    assert decode.load("pages_in_use") == 3
    go.set()
    decode.wait_for_free_pages()


@pytest.mark.parametrize("fault", ["no source", "no lease", "no first token", "other tokens"])
def test_what_cannot_be_fetched_is_computed_and_counted(pair, fault, monkeypatch):
    monkeypatch.setattr(fetches, "OFFER_SECONDS", 0.1)
    prefill, decode = pair
    failures = decode.metric("failed_transfers_total")
    prompt = prompt_of(3, seed=5)
    answer = expected(prompt, 4)
    if fault == "other tokens":
        prefill.result(prefill.submit(prompt_of(3, seed=6), 1, lease=fault))
    source = Source("127.0.0.1", free_port(), fault) if fault == "no source" else prefill.source(fault)
    id = decode.submit(prompt, 4, source=source)
    decode.send(Resume(id, None if fault == "no first token" else answer[0]))
    assert decode.result(id) == (answer if fault == "no first token" else answer[1:])
    assert decode.reused[id] == (0, 0)
    assert decode.metric("failed_transfers_total") == failures + 1
    prefill.wait_for_free_pages()


def test_pages_of_another_model_are_not_fetched(pair):
    with running(FakeRunner(name="another")) as prefill:
        split = Split(prefill, pair[1], prompt_of(9, seed=7), 3)
        assert split.result() == expected(prompt_of(9, seed=7), 3)
        assert split.reused == (0, 0)


def test_a_first_token_that_ends_the_request_needs_no_decode(pair):
    prompt = prompt_of(6, seed=8)
    split = Split(*pair, prompt, 5, stop_tokens=frozenset(expected(prompt, 1)))
    assert split.result() == expected(prompt, 1)
    assert pair[1].ended[split.decode_id].reason == "stop"


def test_a_lease_serves_a_reader_that_comes_late_on_another_routers_link(pair):
    prefill, decode = pair[0], Link(pair[1].port)
    prompt = prompt_of(11, seed=9)
    [first] = prefill.result(prefill.submit(prompt, 1, lease="late"))
    id = decode.submit(prompt, 3, source=prefill.source("late"))
    decode.send(Resume(id, first))
    assert [first, *decode.result(id)] == expected(prompt, 3)
    assert decode.reused[id] == (0, 11)
    decode.connection.close()


def test_a_missing_mooncake_library_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "mooncake.engine", None)
    with pytest.raises(SetupError, match="libibverbs1"):
        mooncake.Mooncake(FakeRunner().pages, "tcp", "127.0.0.1").start()


def test_a_start_that_works_logs_no_error(capfd):
    mooncake.Mooncake(FakeRunner().pages, "tcp", "127.0.0.1").start()
    assert "descriptor not found" not in capfd.readouterr().err
