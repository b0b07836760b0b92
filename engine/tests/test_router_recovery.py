"""Split requests, and streams whose workers fail, on a real router in front of scripted workers."""

from collections import Counter

import pytest

from fake_worker import Call, FakeWorker, eventually, run_router, text_model, tokens_of, words
from tandem.protocol.messages import Abort, Resume, Source, Submit
from tandem.protocol.status import Load

PROMPT = list(range(40))


@pytest.fixture(scope="module")
def running():
    workers = [FakeWorker(name) for name in "abc"]
    with run_router(text_model(), workers, "--split=always") as router:
        yield router, workers


@pytest.fixture
def router(running):
    return running[0]


@pytest.fixture
def fleet(running):
    """`fleet("prefill", "decode")` gives fresh, ready workers with those roles. The others stay dead."""
    router, workers = running

    def start(*roles):
        for worker in workers:
            worker.become("dead")
        eventually(lambda: all(seen["state"] == "dead" for seen in router.workers().values()))
        for worker, role in zip(workers, roles, strict=False):
            worker.role, worker.load, worker.frozen = role, Load(), False
            worker.become("ready")
            router.sees(**{worker.name: "ready"})
        return workers[: len(roles)]

    yield start
    assert router.metric("waiting_requests") == router.metric("running_requests") == 0
    assert [worker.unexpected() for worker in workers] == [[], [], []]


def call(router, **fields):
    return Call(router, prompt=PROMPT, **{"max_tokens": 3} | fields)


def text_and_cached(answer):
    body = answer.json()
    return body["choices"][0]["text"], body["usage"]["prompt_tokens_details"]["cached_tokens"]


@pytest.mark.parametrize(("fetched", "cached"), [(40, 16), (0, 0)])
def test_a_split_request_passes_its_first_token_on_and_frees_its_lease(router, fleet, fetched, cached):
    prefill, decode = fleet("prefill", "decode")
    before = router.metric("fetched_tokens_total")
    answer = call(router)
    first, second = prefill.expect(Submit), decode.expect(Submit)
    assert (first.max_tokens, second.max_tokens, first.sampling) == (1, 3, second.sampling)
    assert tokens_of(first) == tokens_of(second) == PROMPT
    assert second.source == Source("127.0.0.1", prefill.port, first.lease)
    decode.give(second, [], reused=(0, fetched))
    prefill.give(first, words(1), end="length", reused=(16, 0))
    assert decode.expect(Resume) == Resume(second.id, *words(1))
    assert prefill.inbox.empty(), "the lease must last until the decode worker has read it"
    decode.give(second, words(2, 3), end="length")
    assert text_and_cached(answer) == (" w1 w2 w3", cached)
    assert prefill.expect(Abort).id == first.id
    assert router.metric("fetched_tokens_total") == before + fetched


@pytest.mark.parametrize("ending", ["stop token", "invalid", "disconnect"])
def test_a_split_request_that_ends_early_is_aborted_on_both_workers(router, fleet, ending):
    prefill, decode = fleet("prefill", "decode")
    answer = call(router)
    first, second = prefill.expect(Submit), decode.expect(Submit)
    if ending == "stop token":
        prefill.give(first, [511], end="stop")
        assert answer.json()["choices"][0]["finish_reason"] == "stop"
    elif ending == "invalid":
        prefill.give(first, [], end="invalid", detail="the reason")
        assert answer.json()["error"]["message"] == "the reason"
    else:
        answer.connection.close()
    assert (prefill.expect(Abort).id, decode.expect(Abort).id) == (first.id, second.id)


@pytest.mark.parametrize("failure", ["dies", "refuses"])
def test_the_decode_worker_goes_on_alone_when_the_prefill_worker_fails(router, fleet, failure):
    prefill, decode = fleet("prefill", "decode")
    answer = call(router)
    first, second = prefill.expect(Submit), decode.expect(Submit)
    if failure == "dies":
        prefill.become("dead")
    else:
        prefill.give(first, [], end="refused")
        prefill.expect(Abort)
    assert decode.expect(Resume) == Resume(second.id, None)
    decode.give(second, words(1, 2, 3), end="length", reused=(16, 16))
    assert text_and_cached(answer) == (" w1 w2 w3", 16)


def test_the_prefill_worker_does_the_whole_job_when_the_decode_worker_dies(router, fleet):
    prefill, decode = fleet("prefill", "decode")
    answer = call(router)
    first = prefill.expect(Submit)
    decode.expect(Submit)
    decode.become("dead")
    assert prefill.expect(Abort).id == first.id
    again = prefill.expect(Submit)
    assert (again.lease, again.source, again.max_tokens) == (None, None, 3)
    prefill.give(first, words(9), end="length")  # was on its way before the abort
    prefill.give(again, words(1, 2, 3), end="length")
    assert text_and_cached(answer) == (" w1 w2 w3", 0)


@pytest.mark.parametrize("failure", ["dies", "freezes", "refuses", "babbles"])
def test_a_stream_moves_with_no_lost_or_repeated_text(router, fleet, failure):
    one, other = fleet("mixed", "mixed")
    cause = "refused" if failure == "refuses" else "died"
    before = router.metric("recoveries_total", cause=cause)
    answer = call(router, stream=True, max_tokens=4, stop=" w2 w9", frequency_penalty=1)
    submit = one.expect(Submit)
    one.give(submit, words(1, 2))
    assert answer.text() == " w1"
    if failure == "dies":
        one.become("dead")
    elif failure == "freezes":
        one.frozen = True
    elif failure == "babbles":
        one.send(b"\x01\x00\x00\x00\xc1")
    else:
        one.give(submit, [], end="refused")
        one.expect(Abort)
    moved = other.expect(Submit)
    assert tokens_of(moved) == PROMPT + words(1, 2)
    assert (moved.prompt_len, moved.max_tokens, moved.sampling) == (40, 4, submit.sampling)
    other.give(moved, words(3, 4), end="length")
    assert "".join(event["choices"][0]["text"] for event in answer.rest()) == " w2 w3 w4"
    assert router.metric("recoveries_total", cause=cause) == before + 1


def test_a_stream_waits_for_its_only_worker_to_come_back(router, fleet):
    [worker] = fleet("mixed")
    answer = call(router)
    worker.give(worker.expect(Submit), words(1))
    worker.become("dead")
    router.sees(a="dead")
    assert router.http.get("/health").status_code == 503
    assert router.metric("waiting_requests") == 1
    worker.become("ready")
    worker.give(worker.expect(Submit), words(2, 3), end="length")
    assert text_and_cached(answer) == (" w1 w2 w3", 0)


def test_a_client_that_leaves_while_there_is_no_worker_is_forgotten(router, fleet):
    fleet("mixed")
    fleet()
    answer = call(router)
    eventually(lambda: router.metric("waiting_requests") == 1)
    answer.connection.close()
    eventually(lambda: router.metric("waiting_requests") == 0)
    fleet("mixed")


def test_a_request_that_was_on_two_dying_workers_is_not_given_a_third(router, fleet):
    one, two, _ = fleet("mixed", "mixed", "mixed")
    answer = call(router, stream=True)
    one.give(one.expect(Submit), words(1))
    assert answer.text() == " w1"
    one.become("dead")
    two.expect(Submit)
    two.become("dead")
    [event] = answer.rest()
    assert "2 workers died" in event["error"]["message"]


def test_workers_that_leave_after_draining_are_not_held_against_a_request(router, fleet):
    *leaving, last = fleet("mixed", "mixed", "mixed")
    answer = call(router)
    for worker in leaving:
        worker.give(worker.expect(Submit), words(1))
        worker.become("draining")
        worker.become("dead")
    last.give(last.expect(Submit), words(2), end="length")
    assert text_and_cached(answer) == (" w1 w1 w2", 0)


def test_a_burst_spreads_before_any_worker_reports_it(router, fleet):
    workers = fleet("mixed", "mixed", "mixed")
    workers[2].load = Load(running=1000)  # another router's
    eventually(lambda: router.workers()["c"]["running"])
    answers = [call(router, max_tokens=1) for _ in range(12)]
    eventually(lambda: sum(worker.inbox.qsize() for worker in workers) == 12)
    for number, worker in enumerate(workers):
        while not worker.inbox.empty():
            worker.give(worker.expect(Submit), words(number), end="length")
    assert Counter(text_and_cached(answer)[0] for answer in answers) == {" w0": 6, " w1": 6}
