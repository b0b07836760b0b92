"""The HTTP side of a real router, in front of a scripted worker."""

import json
import socket
from concurrent.futures import ThreadPoolExecutor

import openai
import pytest
from msgspec.structs import replace
from transformers import AutoTokenizer

from fake_worker import CAPACITY, Call, FakeWorker, eventually, run_router, text_model, tokens_of, words
from tandem.api.guards.body import MAX_BODY_BYTES
from tandem.protocol.framing import encode
from tandem.protocol.messages import Abort, Output, Sampling, Submit
from tandem.protocol.status import Load

END = 511
HI = [{"role": "user", "content": "hi"}]


@pytest.fixture(scope="module")
def running():
    worker = FakeWorker("w")
    with run_router(text_model(), [worker]) as router:
        router.sees(w="ready")
        yield router, worker


@pytest.fixture
def router(running):
    return running[0]


@pytest.fixture
def worker(running):
    yield running[1]
    assert running[1].unexpected() == []


@pytest.fixture
def long_context(router, worker):
    def announce(capacity):
        worker.capacity = capacity
        worker.become("ready")
        eventually(lambda: router.client.models.retrieve("tiny").max_model_len == capacity.max_model_len)

    announce(replace(CAPACITY, max_model_len=1 << 20))
    yield
    announce(CAPACITY)


@pytest.fixture(scope="module")
def ids():
    return AutoTokenizer.from_pretrained(text_model()).encode


@pytest.mark.parametrize("stream", [False, True])
def test_the_openai_client_reads_a_chat(router, worker, ids, stream):
    options = {"stream": True, "stream_options": {"include_usage": True}} if stream else {}
    with ThreadPoolExecutor() as threads:
        pending = threads.submit(router.client.chat.completions.create, model="tiny", messages=HI, **options)
        submit = worker.expect(Submit)
        worker.give(submit, [*ids('100% "🦊"\n'), END], end="stop", reused=(16, 0))
        answer = pending.result()
    assert tokens_of(submit) == ids("user: hi\nassistant:")
    assert submit.prompt_len + submit.max_tokens == CAPACITY.max_model_len
    if stream:
        *chunks, answer = answer
        assert chunks[0].choices[0].delta.role == "assistant"
        text, choice = "".join(chunk.choices[0].delta.content for chunk in chunks), chunks[-1].choices[0]
    else:
        text, choice = answer.choices[0].message.content, answer.choices[0]
    assert (text, choice.finish_reason) == ('100% "🦊"\n', "stop")
    usage = answer.usage
    assert (usage.prompt_tokens, usage.completion_tokens, usage.total_tokens) == (19, 13, 32)
    assert usage.prompt_tokens_details.cached_tokens == 16


def test_each_token_is_sent_before_the_next_exists(router, worker, ids):
    call = Call(router, stream=True, max_tokens=8)
    submit = worker.expect(Submit)
    for piece in ["%", "é", '"', "世"]:
        for token in ids(piece):
            worker.give(submit, [token])
        assert call.text() == piece
    worker.give(submit, words(7), end="length")
    [last] = call.rest()
    assert (last["choices"][0]["text"], last["choices"][0]["finish_reason"]) == (" w7", "length")
    assert "usage" not in last


def test_sampling_fields_reach_the_worker(router, worker):
    fields = {"temperature": 0.5, "top_k": 7, "top_p": 0.9, "min_p": 0.1, "seed": 12}
    fields |= {"presence_penalty": 1, "frequency_penalty": -0.5, "repetition_penalty": 1.2}

    def submitted(**body):
        call = Call(router, **body)
        submit = worker.expect(Submit)
        worker.give(submit, words(1), end="length")
        assert call.json()["choices"][0]["text"] == " w1"
        return submit

    submit = submitted(**fields, stop_token_ids=[5], max_tokens=9, max_completion_tokens=4.0)
    assert (submit.sampling, submit.stop_tokens, submit.max_tokens) == (Sampling(**fields), {5, END}, 4)
    assert submitted(ignore_eos=True, stop_token_ids=[5]).stop_tokens == {5}
    assert submitted(seed=-1, top_k=10**30).sampling == Sampling(seed=2**64 - 1, temperature=1.0)
    assert submitted(temperature=1e-30).sampling.temperature == 0
    assert submitted().sampling.seed != submitted().sampling.seed
    assert submitted(prompt=[[3, 4]], n=1, echo=False, logprobs=None, user="u", stop=None).max_tokens == 16
    assert submitted(prompt=[3] * 1020).max_tokens == 4


@pytest.mark.parametrize(
    ("fields", "output", "text", "reason", "used"),
    [
        ({"stop": "1 w2"}, words(0, 1, 2, 3), " w0 w", "stop", 3),
        ({"stop": [" w1 w9"], "max_tokens": 2}, words(0, 1), " w0 w1", "length", 2),
        ({"stop": [" w1 w9"]}, [*words(0, 1), END], " w0 w1", "stop", 3),
        ({"stop": [" w1"], "max_tokens": 2}, words(0, 1), " w0", "stop", 2),
        ({"stop_token_ids": words(1)}, words(0, 1), " w0", "stop", 2),
        ({"ignore_eos": True, "max_tokens": 3}, [END, *words(0), END], " w0", "length", 3),
    ],
)
@pytest.mark.parametrize("stream", [False, True])
def test_an_answer_ends_where_it_should(router, worker, stream, fields, output, text, reason, used):
    call = Call(router, stream=stream, stream_options={"include_usage": True}, **fields)
    submit = worker.expect(Submit)
    for token in output:
        worker.give(submit, [token])
    events = call.rest() if stream else [call.json()]
    choices = [choice for event in events for choice in event["choices"]]
    assert ("".join(choice["text"] for choice in choices), choices[-1]["finish_reason"]) == (text, reason)
    assert events[-1]["usage"]["completion_tokens"] == used
    if used < len(output):
        assert worker.expect(Abort).id == submit.id


def completion(**fields):
    return "/v1/completions", json.dumps({"prompt": "hi"} | fields).encode()


def chat(**fields):
    return "/v1/chat/completions", json.dumps({"messages": HI} | fields).encode()


BAD = [
    (("/v1/completions", b""), "not valid JSON"),
    (("/v1/completions", b"prompt=hi"), "not valid JSON"),
    (("/v1/completions", b'{"prompt": "\xff"}'), "not valid JSON"),
    (("/v1/completions", b"[" * 100_000), "128 levels"),
    (("/v1/completions", b'{"prompt": "a", "seed": %b}' % (b"9" * 9000)), "not valid JSON"),
    (("/v1/completions", b"[]"), "JSON object"),
    (("/v1/completions", b"{}"), "`prompt`"),
    (("/v1/completions", b" " * (MAX_BODY_BYTES + 1)), "16 MiB"),
    (completion(prompt="\ud800"), "not valid JSON"),
    (completion(temperature=float("nan")), "not valid JSON"),
    *((completion(prompt=empty), "empty") for empty in ("", [], [[]], [""])),
    *((completion(prompt=[5, id]), "0 to 511") for id in (512, -1, 2**31, 10**30, 1.5, True, None, "a", [1])),
    (completion(prompt=7), "`prompt`"),
    (completion(prompt=[5] * 1024), "context length is 1024"),
    (completion(prompt="long " * 500_000), "context length is 1024"),
    (completion(max_tokens=1023), "can be 1022"),
    (chat(max_completion_tokens=1023), "max_completion_tokens"),
    *((completion(max_tokens=n), "`max_tokens`") for n in (0, -1, 2.5, 10**30, "5", True)),
    *((completion(temperature=t), "`temperature`") for t in (-1, 1e300, 10**400, "hot")),
    (completion(top_p=1.5), "`top_p`"),
    (completion(top_k=-2), "`top_k`"),
    (completion(repetition_penalty=0), "`repetition_penalty`"),
    (completion(seed=2**64), "`seed`"),
    (completion(stop=""), "`stop"),
    (completion(stop=["a"] * 65), "at most 64"),
    (completion(stop_token_ids=[512]), "`stop_token_ids`"),
    (completion(stream_options=3), "`stream_options`"),
    (completion(temprature=0), "`temprature` is not supported"),
    (chat(messages=[]), "`messages`"),
    (chat(messages=["hi"]), "`messages.0`"),
    (chat(messages=[{"role": "king", "content": "hi"}]), "`messages.0.role`"),
    (chat(messages=[{"role": "user", "content": [3]}]), "`messages.0.content.0`"),
    (
        chat(messages=[{"role": "user", "content": [{"type": "image_url", "image_url": {}}]}]),
        "image_url.url`",
    ),
    (
        chat(messages=[{"role": "user", "content": [{"type": "image_url", "image_url": "data:,"}]}]),
        "only text",
    ),
]


@pytest.mark.parametrize(("sent", "complaint"), BAD, ids=range(len(BAD)))
def test_a_bad_request_gets_400_that_names_the_cause(router, worker, sent, complaint):
    response = router.http.post(sent[0], content=sent[1], headers={"content-type": "text/plain"})
    assert response.status_code == 400
    error = response.json()["error"]
    assert complaint in error["message"]
    assert error.keys() == {"message", "type", "param", "code"}


def test_an_unknown_model_or_route_gets_an_openai_error(router):
    assert [model.id for model in router.client.models.list()] == ["tiny"]
    with pytest.raises(openai.NotFoundError, match="does not exist"):
        router.client.chat.completions.create(model="other", messages=HI)
    with pytest.raises(openai.NotFoundError, match="does not exist"):
        router.client.models.retrieve("org/other")
    assert "/v1/nothing" in router.http.get("/v1/nothing").json()["error"]["message"]
    assert router.http.get("/v1/completions").status_code == 405


def test_a_workers_objection_is_a_400_even_when_streaming(router, worker):
    call = Call(router, stream=True)
    worker.give(worker.expect(Submit), [], end="invalid", detail="no such adapter")
    assert (call.response.status, call.json()["error"]["message"]) == (400, "no such adapter")
    worker.expect(Abort)


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("given", [0, 2])
def test_a_disconnect_aborts_the_work(router, worker, long_context, stream, given):
    left = router.metric("requests_total", status="499")
    call = Call(router, stream=stream, prompt=[300] * 40_000)  # so long that the server pauses its reading
    submit = worker.expect(Submit)
    worker.give(submit, words(1) * given)
    call.connection.close()
    assert worker.expect(Abort).id == submit.id
    worker.give(submit, words(2))
    eventually(lambda: router.metric("requests_total", status="499") == left + 1)
    assert router.metric("waiting_requests") == router.metric("running_requests") == 0


def test_a_client_that_stops_reading_costs_only_its_text_and_holds_up_nobody(router, worker, long_context):
    stalled, batches, batch = Call(router, stream=True, max_tokens=100_001), 100, 1000
    stalled.connection.sock.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 1 << 16)
    submit = worker.expect(Submit)
    other = Call(router, stream=True, max_tokens=batches)
    other_submit = worker.expect(Submit)
    for _ in range(batches):
        worker.give(submit, words(1) * batch)
        worker.give(other_submit, words(2))
        assert other.text() == " w2"
    worker.give(submit, words(3))
    texts = [event["choices"][0]["text"] for event in stalled.rest()]
    assert "".join(texts) == " w1" * batches * batch + " w3"
    assert len(texts) < batches * batch / 2, "events were queued, where text should have been"


def test_a_router_that_is_behind_merges_events_and_withholds_nothing(router, worker, long_context):
    call = Call(router, stream=True, max_tokens=2002)
    submit = worker.expect(Submit)
    worker.give(submit, words(0))
    assert call.text() == " w0"
    worker.send(encode(Output(Load(), ids=[submit.id] * 200, tokens=words(1) * 200)) * 10)
    assert call.text() == " w1" * 2000
    worker.give(submit, words(2))
    assert call.text() == " w2"


def test_metrics_follow_a_request(router, worker):
    names = ["prompt_tokens_total", "cached_tokens_total", "output_tokens_total"]
    names += ["time_to_first_token_seconds_count", "time_between_tokens_seconds_count"]
    before = [router.metric(name) for name in names]
    worker.load = Load(running=1, pages_in_use=5)
    call = Call(router, stream=True, max_tokens=3)
    submit = worker.expect(Submit)
    assert (router.metric("waiting_requests"), router.metric("waiting_tokens")) == (1, 3)
    worker.give(submit, words(1), reused=(2, 0))
    call.event()
    assert (router.metric("waiting_requests"), router.metric("running_requests")) == (0, 1)
    assert (router.metric("pages_in_use", worker="w"), router.metric("pages", worker="w")) == (5, 64)
    worker.load = Load()
    worker.give(submit, words(2, 3))
    call.rest()
    assert [router.metric(name) - old for name, old in zip(names, before, strict=True)] == [3, 2, 3, 1, 2]
