"""Split requests, and streams whose workers fail, on a real router in front of scripted workers."""

from array import array
from collections import Counter

import pytest
from msgspec.structs import replace

from fake_worker import CAPACITY, Call, FakeWorker, eventually, run_router, text_model, tokens_of, words
from tandem.cache.names import extend_names, pack_keys, root_name
from tandem.protocol.messages import (
    Abort,
    Command,
    Dismiss,
    Holdings,
    Peer,
    Reply,
    Resume,
    Source,
    Submit,
    Watch,
)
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
            worker.capacity, worker.revision = CAPACITY, ""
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
    cause = {"refuses": "refused", "freezes": "silent"}.get(failure, "died")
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
    if failure == "freezes":
        one.expect(Abort)
        one.frozen = False
        one.give(submit, words(9))  # it was only slow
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
    [worker] = fleet("mixed")
    answer = call(router)
    for _ in range(2):
        worker.give(worker.expect(Submit), words(1))
        worker.become("draining")
        worker.become("dead")
        router.sees(a="dead")
        worker.become("ready")
    worker.give(worker.expect(Submit), words(2), end="length")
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


def holds(worker, router, tokens, salt=""):
    names = []
    extend_names(names, root_name(worker.capacity.fingerprint, salt), array("i", tokens), 16)
    worker.send(Holdings(reset=True, added=pack_keys(names)))
    eventually(lambda: router.workers()[worker.name]["indexed_pages"] == len(names))


def order(worker, kind):
    return eventually(lambda: next((sent for sent in worker.orders if isinstance(sent, kind)), None))


def test_caches_are_watched_only_once_there_is_a_choice(router, fleet):
    one, other = fleet("mixed", "mixed")
    fleet("mixed")
    answer = call(router)
    one.give(one.expect(Submit), words(1, 2, 3))
    answer.json()
    assert one.orders == []
    other.become("ready")
    assert order(one, Watch) and order(other, Watch)


def test_a_request_goes_to_its_prefix_or_has_it_fetched(router, fleet):
    idle, holder = fleet("mixed", "mixed")
    prompt = list(range(400))
    holds(holder, router, prompt[:320])
    answer = Call(router, prompt=prompt, max_tokens=1)
    submit = holder.expect(Submit)
    holder.give(submit, words(1), reused=(320, 0))
    assert (submit.peer, text_and_cached(answer)) == (None, (" w1", 320))

    holder.load = Load(running=100)
    eventually(lambda: router.workers()["b"]["running"])
    answer = Call(router, prompt=prompt, max_tokens=1)
    submit = idle.expect(Submit)
    idle.give(submit, words(1), reused=(16, 304))
    assert (submit.peer, text_and_cached(answer)) == (Peer("127.0.0.1", holder.port, 320), (" w1", 320))


def test_an_empty_worker_is_warmed_from_one_that_is_not(router, fleet):
    old, new = fleet("mixed", "mixed")
    holds(old, router, PROMPT)
    new.send(Holdings(reset=True))
    warm = order(new, Command)
    assert (warm.name, warm.arguments) == ("warm", {"host": "127.0.0.1", "port": old.port})
    assert eventually(lambda: old.orders) == [Watch()]


def test_a_draining_worker_is_dismissed_once_its_streams_and_prefixes_have_moved(router, fleet):
    leaver, heir = fleet("mixed", "mixed")
    answer = call(router)
    leaver.give(leaver.expect(Submit), words(1))
    leaver.become("draining")
    leaver.expect(Abort)
    moved = heir.expect(Submit)
    assert (tokens_of(moved), moved.peer) == (PROMPT + words(1), Peer("127.0.0.1", leaver.port, 41))
    heir.send(Reply(order(heir, Command).id))
    router.sees(a="draining")
    assert Dismiss() not in leaver.orders
    heir.give(moved, words(2), reused=(0, 32))
    order(leaver, Dismiss)
    heir.give(moved, words(3))
    assert text_and_cached(answer) == (" w1 w2 w3", 0)


@pytest.mark.parametrize("peer", ["none", "of another model", "of another revision"])
def test_a_draining_worker_with_no_peer_finishes_its_streams(router, fleet, peer):
    leaver, *others = fleet("mixed") if peer == "none" else fleet("mixed", "mixed")
    for other in others:
        if peer == "of another model":
            other.capacity = replace(CAPACITY, fingerprint="another")
        else:
            other.revision = "new"
        other.become("ready")
    answer = call(router)
    submit = leaver.expect(Submit)
    leaver.give(submit, words(1))
    leaver.become("draining")
    order(leaver, Dismiss)
    leaver.give(submit, words(2, 3))
    assert text_and_cached(answer) == (" w1 w2 w3", 0)


def test_pages_and_streams_never_cross_revisions(router, fleet):
    new, old = fleet("prefill", "decode")
    new.revision, new.load = "new", Load(running=1)
    new.become("ready")
    eventually(lambda: router.workers()["a"]["running"])
    answer = call(router)
    submit = old.expect(Submit)
    assert submit.source is None
    old.give(submit, words(1))
    old.become("dead")
    router.sees(b="dead")
    assert router.metric("waiting_requests") == 1
    old.become("ready")
    old.give(old.expect(Submit), words(2, 3))
    assert text_and_cached(answer) == (" w1 w2 w3", 0)


def test_a_stream_is_finished_when_all_workers_drain_at_once(router, fleet):
    one, other = fleet("mixed", "mixed")
    answer = call(router)
    one.give(one.expect(Submit), words(1))
    one.become("draining")
    one.expect(Abort)
    other.give(other.expect(Submit), [], end="refused")
    other.expect(Abort)
    back = one.expect(Submit)
    assert back.last_resort
    one.give(back, words(2, 3))
    assert text_and_cached(answer) == (" w1 w2 w3", 0)


def test_a_short_silence_of_the_only_worker_costs_nothing(router, fleet):
    [worker] = fleet("mixed")
    answer = call(router)
    submit = worker.expect(Submit)
    worker.frozen = True
    router.sees(a="silent")
    worker.frozen = False
    worker.give(submit, words(1, 2, 3))
    assert text_and_cached(answer) == (" w1 w2 w3", 0)


def test_a_worker_that_was_only_slow_is_not_held_against_a_request(router, fleet):
    slow, other = fleet("mixed", "mixed")
    answer = call(router)
    slow.expect(Submit)
    slow.frozen = True
    other.give(other.expect(Submit), words(1))
    slow.expect(Abort)
    slow.frozen = False
    router.sees(a="ready")
    other.become("dead")
    slow.give(slow.expect(Submit), words(2, 3))
    assert text_and_cached(answer) == (" w1 w2 w3", 0)


def test_a_command_that_fails_on_one_worker_says_where_it_worked(router, fleet):
    good, dying = fleet("mixed", "mixed")
    answer = Call(router, "/admin/cache/flush")
    good.send(Reply(order(good, Command).id))
    order(dying, Command)
    dying.become("dead")
    assert answer.response.status == 409
    message = answer.json()["error"]["message"]
    assert message == "`flush` failed on b: the worker went away before it answered. It worked on a"


def test_a_request_that_every_worker_is_too_full_for_gets_429(router, fleet):
    workers = fleet("mixed", "mixed")
    answer = call(router)
    for worker in workers:
        worker.give(worker.expect(Submit), [], end="full")
        worker.expect(Abort)
    assert (answer.response.status, answer.response.getheader("retry-after")) == (429, "1")
    answer.json()
