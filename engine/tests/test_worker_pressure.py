"""A worker that is held up, by a pause, a slow router or a steady flow of requests, leaves nobody waiting."""

import socket
import threading
from array import array
from types import SimpleNamespace

import pytest

from fake_runner import FakeRunner, expected, prompt_of
from service import wait_until
from tandem.protocol.connection import MAX_BACKLOG_BYTES, Connection
from tandem.protocol.messages import Source, Submit
from tandem.protocol.options import Result
from tandem.scheduler.queue import LEAD_SECONDS
from tandem.scheduler.request import Client
from tandem.worker import loop as loop_module
from tandem.worker.engine import Engine
from tandem.worker.fetches import Fetches
from tandem.worker.loop import Loop, RouterLink

NO_MOONCAKE = SimpleNamespace(lanes=0)


def submit(id, prompt, max_tokens):
    return Submit(id, array("i", prompt).tobytes(), len(prompt), max_tokens)


@pytest.fixture
def sockets():
    with (
        socket.create_server(("127.0.0.1", 0)) as server,
        socket.create_connection(server.getsockname()) as near,
        server.accept()[0] as far,
    ):
        yield near, far


def drain(runner, link, max_tokens, paused=False):
    """Give a loop one request, and run it on a thread until it has drained."""
    loop = Loop(runner, NO_MOONCAKE, {link})
    loop.handle(link, submit(1, [1], max_tokens))
    request = link.client.requests[1]
    loop.paused, loop.draining, link.dismissed = paused, True, True
    thread = threading.Thread(target=loop.run, daemon=True)
    thread.start()
    return loop, request, thread


@pytest.mark.parametrize("released", [False, True])
def test_a_paused_worker_that_drains_finishes_its_requests_or_leaves(released, sockets, monkeypatch):
    monkeypatch.setattr(loop_module, "QUIET_SECONDS", 0.0)
    runner = FakeRunner()
    runner.residence = SimpleNamespace(released=released)
    _, request, thread = drain(runner, RouterLink(Connection(sockets[0])), 5, paused=True)
    thread.join(60)
    assert not thread.is_alive()
    assert request.tokens[1:].tolist() == ([] if released else expected([1], 5))


@pytest.mark.parametrize("reads", [True, False])
def test_steps_wait_for_a_router_that_is_behind_but_not_for_ever(reads, sockets, monkeypatch):
    monkeypatch.setattr(loop_module, "BEHIND_SECONDS", 600 if reads else 0.01)
    runner, link, row = FakeRunner(), RouterLink(Connection(sockets[0])), bytes(2 << 20)
    launch, steps = runner.launch, 2 * MAX_BACKLOG_BYTES // len(row)

    def launch_with_results(step):
        link.client.results.append(Result(1, "hidden", 0, [row]))
        return launch(step)

    runner.launch = launch_with_results
    loop, request, thread = drain(runner, link, steps)
    if reads:
        wait_until(lambda: link.behind_since and not loop.engine.in_flight)
        received = 0
        while received < steps * len(row):
            data = sockets[1].recv(1 << 20)
            assert data
            received += len(data)
    thread.join(60)
    assert request.tokens[1:].tolist() == expected([1], steps)
    assert link.connection.closed != reads


class Flow:
    """An engine with a clock of its own, and a prefill worker whose pages arrive at once."""

    def __init__(self, **runner):
        self.engine, self.client, self.now, self.posted = Engine(FakeRunner(**runner)), Client(), 100, []
        self.fetches = Fetches(self.engine.scheduler, self, self.posted.append)

    def open(self, wanted):
        wanted.listener.offered(wanted, 1000)

    def read(self, wanted, first, pages):
        wanted.listener.read_ended(wanted, None)

    def close(self, wanted):
        pass

    def add(self, fetched):
        self.now += 1
        request = self.engine.accept(submit(self.now, prompt_of(10, self.now), 5), self.client)
        request.arrived = float(self.now)
        if fetched:
            self.fetches.start(request, Source("peer", 1, str(self.now)))
            self.fetches.resume(request, 1)
        else:
            self.engine.scheduler.add(request)
        return request

    def turn(self):
        while self.posted:
            self.posted.pop(0)()
        self.engine.turn()
        self.fetches.reserve()


@pytest.mark.parametrize(
    ("fetched", "runner"), [(True, {"pages": 4}), (False, {"max_running": 1})], ids=["fetched", "local"]
)
def test_a_steady_flow_of_the_other_kind_does_not_starve_a_request(fetched, runner):
    flow = Flow(**runner)
    for _ in range(4):
        flow.add(not fetched)
    for _ in range(6):
        flow.turn()
    request = flow.add(fetched)
    while not request.ended:
        assert flow.now < request.id + 5 * LEAD_SECONDS
        if len(flow.client.requests) < 6:
            flow.add(not fetched)
        flow.turn()
    assert request.fetched == (10 if fetched else 0)


def test_a_fetch_that_comes_between_two_chunks_of_a_shared_prefix_does_not_read_it_again(monkeypatch):
    flow, opened = Flow(), []
    monkeypatch.setattr(flow, "open", opened.append)
    first, second = (flow.engine.accept(submit(id, [*prompt_of(12), id], 5), flow.client) for id in (1, 2))
    for request in (first, second):
        flow.fetches.start(request, Source("peer", 1, str(request.id)))
    for reader, tokens in ((0, 8), (1, 13), (0, 13)):
        flow.fetches.offered(opened[reader], tokens)
        flow.turn(), flow.turn()
    assert (first.fetched, second.fetched) == (13, 1)
