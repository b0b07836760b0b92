"""Prefixes from a peer's cache through the real Mooncake engine: hand-over, warming, and links that fail."""

import socket
import threading
from array import array
from contextlib import suppress

import numpy as np
import psutil
import pytest
import torch

from fake_runner import FakeRunner, expected, prompt_of
from service import free_port, wait_until
from tandem.protocol.messages import Abort, Dismiss, Peer, Submit
from tandem.tiers.peer_messages import Borrow
from tandem.worker import loop, restores
from worker_link import Split, ask, hold_reads, ids, push_out, running, tiered


@pytest.fixture(scope="module")
def pair(tmp_path_factory):
    with tiered(host_pages=16, disk=tmp_path_factory.mktemp("disk")) as source, tiered() as reader:
        yield source, reader


def document():
    return prompt_of(21, seed=next(ids))


@pytest.mark.parametrize(("tier", "push_outs"), [("device", 0), ("host", 1), ("disk", 4)])
def test_a_prefix_is_fetched_from_any_tier(pair, tier, push_outs):
    source, reader = pair
    source.command("flush")
    ask(source, prompt := document())
    names = source.loop.scheduler.pool.names()
    for _ in range(push_outs):
        push_out(source)
    tiers = {"device": source.loop.scheduler.pool, "host": source.loop.host, "disk": source.loop.disk}
    assert next(title for title, pages in tiers.items() if names[0] in pages) == tier
    assert ask(reader, prompt + prompt_of(6), peer=source.peer) == (0, 20)
    wait_until(lambda: not (len(source.loop.loans) or source.loop.host.pool.in_use))


def test_a_second_turn_reuses_the_first_turns_output_and_its_own_tiers_first(pair):
    source, reader = pair
    ask(reader, (prompt := document())[:9]), push_out(reader)
    answer = source.result(source.submit(prompt, 8))
    assert ask(reader, [*prompt, *answer, 1], peer=source.peer) == (8, 20)


def test_a_prefill_for_a_split_starts_from_a_peers_prefix(pair):
    source, prefill = pair
    ask(source, prompt := document())
    id = prefill.submit(prompt, 1, lease="from a peer", peer=source.peer)
    assert prefill.result(id) == expected(prompt, 1) and prefill.reused[id] == (0, 20)
    prefill.send(Abort(id))
    prefill.wait_for_free_pages()


def test_pages_are_not_offered_before_the_step_that_computes_them_has_ended(pair):
    with running(runner := FakeRunner().gate()) as source:
        source.submit(prompt := document(), 1)
        wait_until(lambda: runner.pending)
        id = pair[1].submit(prompt, 2, peer=source.peer)
        wait_until(lambda: len(source.loop.loans))
        runner.allowed.release()
        assert pair[1].result(id) == expected(prompt, 2) and pair[1].reused[id] == (0, 20)


def test_a_loan_that_expires_during_the_read_is_discarded(pair, monkeypatch):
    source, reader = pair
    ask(source, prompt := document())
    arrived, go = hold_reads(monkeypatch, reader)
    id = reader.submit(prompt, 2, peer=source.peer)
    assert arrived.wait(60)
    monkeypatch.setattr(loop, "LEASE_SECONDS", 0)
    source.wait_for_free_pages()
    push_out(source)
    go.set()
    assert reader.result(id) == expected(prompt, 2) and reader.reused[id] == (0, 0)


def test_a_lease_that_expires_during_the_read_and_whose_pages_are_reused(pair, monkeypatch):
    prefill, decode = pair
    arrived, go = hold_reads(monkeypatch, decode)
    split = Split(prefill, decode, prompt := document(), 3)
    assert arrived.wait(60)
    monkeypatch.setattr(loop, "LEASE_SECONDS", 0)
    push_out(prefill)  # it needs every page, so the lease is in its way
    go.set()
    assert split.result() == expected(prompt, 3) and split.reused == (0, 0)


@pytest.mark.parametrize("fault", ["no worker", "silent"])
def test_a_peer_that_does_not_answer_is_counted_and_its_prefix_computed(pair, fault, monkeypatch):
    monkeypatch.setattr(restores, "OFFER_SECONDS", 0.1)
    reader, failures = pair[1], pair[1].metric("failed_transfers_total")
    with socket.create_server(("127.0.0.1", 0)) as silent:
        peer = Peer("127.0.0.1", silent.getsockname()[1] if fault == "silent" else free_port())
        assert ask(reader, document(), peer=peer) == (0, 0)
    assert reader.metric("failed_transfers_total") == failures + 1


def links_to(reader, source):
    return reader.loop.peers._peers[source.host, source.port]


def test_the_link_drops_in_mid_transfer(pair, monkeypatch):
    source, reader = pair
    ask(source, prompt := document())
    ask(source, later := document()[:9])
    arrived, go = hold_reads(monkeypatch, reader)
    id = reader.submit(prompt, 2, peer=source.peer)
    assert arrived.wait(60)
    links_to(reader, source).link.close()
    source.wait_for_free_pages()
    wait_until(lambda: (source.host, source.port) not in reader.loop.peers._peers)
    go.set()
    assert reader.result(id) == expected(prompt, 2) and reader.reused[id] == (0, 0)
    assert ask(reader, later, peer=source.peer) == (0, 8)


def test_the_peer_restarts_on_the_same_address(pair):
    reader, port = pair[1], free_port()
    for _ in range(2):
        with running(FakeRunner(), port=port) as source:
            ask(source, prompt := document())
            assert ask(reader, prompt, peer=source.peer) == (0, 20)
            peer = links_to(reader, source)
        peer.link.close()  # as the end of its process would
        wait_until(lambda: ("127.0.0.1", port) not in reader.loop.peers._peers)


def cut_connections_to(ports):
    """As a firewall does to those that are idle. Both ends are in this process."""
    cut = 0
    for connection in psutil.Process().net_connections():
        if connection.raddr and connection.laddr.port in ports:
            # It may have closed since it was listed, and another may have its number.
            with (
                suppress(OSError),
                socket.fromfd(connection.fd, connection.family, socket.SOCK_STREAM) as sock,
            ):
                if (sock.getsockname()[1], sock.getpeername()[1]) == (
                    connection.laddr.port,
                    connection.raddr.port,
                ):
                    sock.shutdown(socket.SHUT_RDWR)
                    cut += 1
    return cut


def start_mooncake(link):
    """Returns the ports that it listens on."""

    def listening():
        return {link.laddr.port for link in psutil.Process().net_connections() if link.status == "LISTEN"}

    before = listening()
    link.mooncake.start()
    return listening() - before


class LargePages(FakeRunner):
    """Its keys are a page's last bytes, so a page that arrives only in part gives wrong text."""

    def __init__(self):
        super().__init__(pages=16)
        self._whole = np.zeros((16, 1 << 20), np.int64)
        self.memory = self._whole[:, -4:]

    @property
    def pages(self):
        return torch.from_numpy(self._whole.view(np.uint8))


def test_mooncakes_own_connections_drop_while_pages_move():
    """A read may be repeated in time or be given up. Either way the text is right, and later reads work."""
    with running(LargePages()) as source, running(LargePages()) as reader:
        ports, cuts = start_mooncake(source), 0
        while cuts < 4:
            ask(source, prompt := document())
            id = reader.submit(prompt, 2, peer=source.peer)
            while id not in reader.reused:
                cuts += cut_connections_to(ports)
            assert reader.result(id) == expected(prompt, 2)
        ask(source, prompt := document())
        wait_until(lambda: not reader.load("pages_in_use"))
        assert ask(reader, prompt, peer=source.peer) == (0, 20)


def test_the_first_transfer_after_connections_have_idled_out():
    """Large pages take all of Mooncake's pooled connections."""
    with running(LargePages()) as source, running(LargePages()) as reader:
        mooncakes_ports = start_mooncake(source)
        for _ in range(3):
            ask(source, prompt := document())
            assert ask(reader, prompt, peer=source.peer) == (0, 20)
            for idle in links_to(reader, source).idle:
                idle.shutdown(socket.SHUT_RDWR)
            assert cut_connections_to(mooncakes_ports)


def test_thousands_of_transfers_open_no_more_sockets():
    with running(FakeRunner()) as source, running(FakeRunner()) as reader:
        ask(source, prompt := prompt_of(5))

        def transfer(times):
            for _ in range(times):
                reader.start_command("flush")
                reader.result(reader.submit(prompt, 1, peer=source.peer))
            return psutil.Process().num_fds(), threading.active_count()

        early, late = transfer(50), transfer(2000)
        assert reader.load("fetched_tokens") == 2050 * 4
        assert late[0] < early[0] + 10 and late[1] < early[1] + 10
        assert reader.load("fetch_tokens_per_second") > 0


@pytest.mark.parametrize("how", ["peer", "split"])
def test_a_fetched_request_that_is_preempted_goes_on(pair, how, monkeypatch):
    source, prompt, older = pair[0], document()[:13], prompt_of(3)
    ask(source, prompt)
    with running(runner := FakeRunner(pages=8)) as reader:
        arrived, go = hold_reads(monkeypatch, reader)
        if how == "peer":
            id, answer = reader.submit(prompt, 18, peer=source.peer), []
        else:
            split = Split(source, reader, prompt, 18)
            id, answer = split.decode_id, split.resume()
        assert arrived.wait(60)

        def launch_and_pause(step):
            del runner.launch
            reader.loop.paused = True
            return runner.launch(step)

        runner.launch = launch_and_pause
        first = reader.submit(older, 28)  # it gets its row first, so the fetched one is the younger
        reader.wait(lambda: reader.tokens[first])
        go.set()
        wait_until(lambda: reader.load("fetched_tokens"))
        reader.resume()
        assert answer + reader.result(id) == expected(prompt, 18)
        assert reader.result(first) == expected(older, 28)
        assert reader.reused[id][1] >= 12 and reader.metric("preemptions_total") > 0


def test_workers_with_full_caches_that_all_fetch_from_each_other_do_not_hang():
    with tiered(host_pages=128) as a, tiered(host_pages=128) as b:
        prompts = [document() for _ in range(12)]
        sides = [(prompt, *((a, b) if at % 2 else (b, a))) for at, prompt in enumerate(prompts)]
        for id, owner in [(owner.submit(prompt, 1), owner) for prompt, owner, _ in sides]:
            owner.result(id)
        asked = [other.submit(prompt, 10, peer=owner.peer) for prompt, owner, other in sides]
        for id, (prompt, _, other) in zip(asked, sides, strict=True):
            assert other.result(id) == expected(prompt, 10)
        assert a.load("fetched_tokens") + b.load("fetched_tokens") == 12 * 20


@pytest.mark.parametrize("first", ["abort", "borrow"])
def test_a_draining_worker_hands_over_a_stream_and_its_hottest_prefix_and_leaves(first, monkeypatch):
    """The router's abort and the new worker's request for pages come on different links, in either order."""
    monkeypatch.setattr(loop, "QUIET_SECONDS", 600)
    monkeypatch.setattr(restores, "OFFER_SECONDS", 600)
    with running(runner := FakeRunner()) as old, running(FakeRunner()) as new:
        ask(old, hot := document())
        runner.gate()
        id = old.submit(prompt := prompt_of(30), 100)
        runner.allowed.release(20)
        old.wait(lambda: len(old.tokens[id]) == 20)
        old.worker.drain()
        output = old.tokens[id][:20]
        moved = Submit(next(ids), array("i", prompt + output).tobytes(), 30, 100, peer=old.peer)
        if first == "borrow":
            new.send(moved)
            old.wait_for_inbox(Borrow)
        old.send(Abort(id))
        old.release_steps()
        if first == "abort":
            new.send(moved)

        assert output + new.result(moved.id) == expected(prompt, 100)
        assert new.load("fetched_tokens") == 48
        assert new.command("warm", host=old.host, port=old.port).result["tokens"] >= 20
        assert old.thread.is_alive()
        old.send(Dismiss())
        wait_until(lambda: not old.thread.is_alive())
        assert ask(new, hot) == (20, 0)


def test_warming_takes_the_hottest_pages_that_fit_in_half_the_cache():
    with running(FakeRunner()) as old, running(FakeRunner(pages=14)) as new:
        cold, warm, hot = document(), document(), document()
        for prompt in (hot, cold, warm, hot):
            ask(old, prompt)
        assert new.command("warm", host=old.host, port=old.port).result == {"tokens": 28}
        assert [ask(new, prompt) for prompt in (hot, warm, cold)] == [(20, 0), (8, 0), (0, 0)]


def test_warming_from_no_worker_or_another_model_is_an_error(pair):
    reader = pair[1]
    assert "no answer" in reader.command("warm", host="127.0.0.1", port=free_port()).error
    with running(FakeRunner(name="another")) as other:
        assert "another model" in reader.command("warm", host=other.host, port=other.port).error
