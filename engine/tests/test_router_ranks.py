"""Workers of several data-parallel ranks or nodes, on a real router in front of scripted endpoints."""

import pytest

from fake_worker import Call, FakeWorker, eventually, run_router, text_model, words
from tandem.protocol.messages import Submit
from tandem.protocol.status import Load
from tandem.router.link import Address


@pytest.fixture(scope="module")
def running():
    first, other, follower = FakeWorker("a"), FakeWorker("b"), FakeWorker("node-1", state="follower")
    rank = FakeWorker("a-1", state="starting")
    first.ranks = [rank.address]
    with run_router(text_model(), [first, follower, other], "--wait-for-all", "--split=always") as router:
        router.sees(**{"a": "ready", "a-1": "starting", "b": "ready"})
        eventually(lambda: router.workers().keys() == {"a", "a-1", "b"})
        assert router.http.get("/health").status_code == 503
        rank.become("ready")
        eventually(lambda: router.http.get("/health").is_success)
        yield router, first, rank, other
    rank.close()


@pytest.fixture
def fleet(running):
    """Fresh links. The other worker is busy, so requests go to the ranks while they can."""
    router, *workers = running
    for worker in workers:
        worker.become("dead")
    eventually(lambda: [seen["state"] for seen in router.workers().values()] == ["dead"] * 2)
    workers[2].load = Load(running=100)
    for worker in workers:
        worker.unexpected()
        worker.become("ready")
    router.sees(**{worker.name: "ready" for worker in workers})
    return running


def test_requests_are_placed_by_rank(fleet):
    router, *ranks, _ = fleet
    calls = [Call(router, max_tokens=1) for _ in ranks]
    for number, (rank, submit) in enumerate([(rank, rank.expect(Submit)) for rank in ranks]):
        rank.give(submit, words(number))
    assert {call.json()["choices"][0]["text"] for call in calls} == {" w0", " w1"}


@pytest.mark.parametrize("state", ["draining", "dead"])
def test_a_stream_does_not_move_to_a_rank_that_is_about_to_follow(fleet, state):
    router, first, rank, other = fleet
    call = Call(router, max_tokens=2)
    first.give(first.expect(Submit), words(1))
    first.become(state)
    other.give(other.expect(Submit), words(2))
    assert call.json()["choices"][0]["text"] == " w1 w2" and rank.unexpected() == []


def test_ranks_that_die_together_are_one_death_and_a_restart_keeps_the_service_healthy(fleet):
    router, first, rank, other = fleet
    first.role, rank.role = "prefill", "decode"
    other.become("dead")
    for worker in (first, rank):
        worker.become("ready")
    eventually(lambda: [router.workers()[name]["role"] for name in ("a", "a-1")] == ["prefill", "decode"])
    router.sees(b="dead")
    call = Call(router, max_tokens=2)
    assert first.expect(Submit).lease and rank.expect(Submit).source
    first.become("dead")
    router.sees(a="dead")
    rank.become("dead")
    eventually(lambda: "a-1" not in router.workers())

    first.role, rank.role = "mixed", "mixed"
    first.become("ready")  # its other rank does not answer yet
    first.give(first.expect(Submit), words(1, 2))
    assert call.json()["choices"][0]["text"] == " w1 w2"
    assert router.http.get("/health").is_success


def test_a_worker_that_dies_twice_under_a_request_fails_it(fleet):
    router, first, rank, other = fleet
    other.become("dead")
    router.sees(b="dead")
    call = Call(router)
    first.expect(Submit)
    for worker in (first, rank):
        worker.become("dead")
    eventually(lambda: "a-1" not in router.workers())
    first.become("ready")
    first.expect(Submit)
    first.become("dead")
    assert "2 workers died" in call.json()["error"]["message"]


def test_a_rank_with_no_host_of_its_own_is_on_its_workers():
    worker = Address("192.0.2.1", 1)
    named = [":2", "0.0.0.0:2", "[::]:2", "[2001:db8::1]:2"]
    assert [worker.beside(text).host for text in named] == ["192.0.2.1"] * 3 + ["2001:db8::1"]
