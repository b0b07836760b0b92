"""What a router sees of one worker."""

import socket
import urllib.error
from array import array

import pytest
from msgspec.structs import replace

from fake_runner import VOCAB, FakeRunner, expected, prompt_of
from service import wait_until
from tandem.protocol.connection import MAX_BACKLOG_BYTES, Connection
from tandem.protocol.messages import Abort, Resume, Sampling, Source, Submit
from tandem.worker.loop import RouterLink
from tandem.worker.worker import Worker
from worker_link import Link, ids, running


@pytest.fixture(scope="module")
def link():
    with running(FakeRunner()) as link:
        yield link


def packed(*tokens):
    return array("i", tokens).tobytes()


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"tokens": b"12345"}, "int32"),
        ({"tokens": b"", "prompt_len": 0}, "prompt_len"),
        ({"prompt_len": 3}, "prompt_len"),
        ({"tokens": packed(1, VOCAB)}, "vocabulary"),
        ({"tokens": packed(1, -1)}, "vocabulary"),
        ({"tokens": packed(1) * 256, "prompt_len": 256}, "context"),
        ({"max_tokens": 0}, "max_tokens"),
        ({"prompt_len": 1, "max_tokens": 1}, "max_tokens"),
        ({"sampling": Sampling(temperature=float("nan"))}, "temperature"),
        ({"sampling": Sampling(seed=-1)}, "seed"),
        ({"sampling": Sampling(top_p=1.5)}, "top_p"),
        ({"sampling": Sampling(repetition_penalty=0)}, "repetition_penalty"),
        ({"source": Source("127.0.0.1", 70000, "x")}, "port"),
    ],
)
def test_an_invalid_request_is_told_why_and_others_go_on(link, fields, cause):
    link.send(bad := replace(Submit(next(ids), packed(1, 2), 2, 4), **fields))
    assert link.result(bad.id) == []
    assert link.ended[bad.id].reason == "invalid"
    assert cause in link.ended[bad.id].detail
    assert link.result(link.submit([1, 2], 4)) == expected([1, 2], 4)


def test_unknown_ids_are_ignored_and_garbage_closes_only_its_own_link(link):
    link.send(Abort(-1))
    link.send(Resume(-1, 3))
    other = Link(link.port)
    other.connection.send(b"\x03\x00\x00\x00abc")
    other.wait(lambda: other.closed)
    assert link.result(link.submit([3], 2)) == expected([3], 2)


def test_a_stream_continues_from_its_output_so_far(link):
    answer = expected([7, 8], 6)
    link.send(submit := Submit(next(ids), packed(7, 8, *answer[:2]), 2, 6))
    assert link.result(submit.id) == answer[2:]


def test_metrics_count_requests_and_tokens():
    with running(FakeRunner()) as link:
        for _ in range(2):
            link.result(link.submit(prompt_of(10), 5))
        wanted = {
            "prompt_tokens_total": 20,
            "cache_hit_tokens_total": 8,
            "generated_tokens_total": 10,
            "steps_total": 10,
            "time_to_first_token_seconds_count": 2,
            "time_between_tokens_seconds_count": 8,
            "running_requests": 0,
            "pages_in_use": 0,
        }
        assert {name: link.metric(name) for name in wanted} == wanted


def test_heartbeats_go_on_during_a_long_step():
    with running(runner := FakeRunner().gate()) as link:
        link.submit([1], 5)
        wait_until(lambda: len(runner.pending) == 2)
        seen = link.frames
        link.wait(lambda: link.frames >= seen + 3)
        assert link.load("running") == 1


def test_a_closed_link_frees_its_requests_and_leases():
    with running(runner := FakeRunner().gate()) as link:
        other = Link(link.port)
        leased = other.submit(prompt_of(9), 1, lease="held")
        runner.allowed.release()
        other.result(leased)
        other.submit(prompt_of(5), 200)
        wait_until(lambda: link.load("pages_in_use") == 3 + 2)
        other.connection.close()
        link.wait_for_inbox(RouterLink)  # that it has left
        runner.allowed.release(10)  # far too few for 200 tokens
        link.wait_for_free_pages()


def test_a_draining_worker_finishes_its_requests_and_refuses_new_ones(monkeypatch):
    monkeypatch.setattr("tandem.worker.loop.QUIET_SECONDS", 0.0)
    with running(runner := FakeRunner().gate()) as link:
        first = link.submit([1], 200)
        wait_until(lambda: runner.pending)
        link.worker.drain()
        runner.allowed.release()
        link.wait(lambda: link.statuses[-1].state == "draining")
        late = link.submit([2], 9)
        link.release_steps()
        assert link.result(late) == [] and link.ended[late].reason == "refused"
        assert link.result(first) == expected([1], 200)
        wait_until(lambda: not link.thread.is_alive())


def test_a_loading_worker_is_live_but_not_ready_and_says_what_it_does():
    worker = Worker("w", "decode", "127.0.0.1", 0)
    link = Link(worker.server.port)
    worker.report_progress("reading weights")
    link.wait(lambda: link.statuses and link.statuses[-1].progress == "reading weights")
    assert link.get("/live") == "live\n"
    with pytest.raises(urllib.error.HTTPError, match="503"):
        link.get("/ready")
    link.result(early := link.submit([1], 1))
    assert link.ended[early].reason == "refused"
    link.connection.close()
    worker.server.shutdown()
    worker.server.server_close()


def test_sending_never_waits_keeps_order_and_gives_up_on_a_link_that_is_not_read():
    with (
        socket.create_server(("127.0.0.1", 0)) as server,
        socket.create_connection(server.getsockname()) as near,
    ):
        far, _ = server.accept()
        connection, pieces = Connection(near), [bytes([n]) * (1 << 20) for n in range(24)]
        for piece in pieces:
            connection.send(piece)
        assert connection.backlog_bytes > 0
        with far, far.makefile("rb") as stream:
            assert stream.read(24 << 20) == b"".join(pieces)
            for _ in range(2 * MAX_BACKLOG_BYTES >> 20):
                connection.send(pieces[0])
            assert connection.closed
