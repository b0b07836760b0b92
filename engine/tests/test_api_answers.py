"""Choices, logprobs, tools, responses and sessions, from a real router in front of a scripted worker."""

import json
import struct
from concurrent.futures import ThreadPoolExecutor

import pytest
from msgspec.structs import replace
from openai.types.chat import ChatCompletion, ChatCompletionChunk
from openai.types.responses import Response, ResponseStreamEvent
from pydantic import TypeAdapter

from api_model import END, NOW, VOCAB, WEATHER, ids, row, tokenizer, tool_model
from fake_worker import CAPACITY, Call, FakeWorker, run_router, tokens_of, words
from tandem.protocol.messages import Abort, Ended, Output, Submit
from tandem.protocol.options import Abilities, Processor, Result

CHAT = "/v1/chat/completions"
HI = [{"role": "user", "content": "hi"}]
BOTH_WAYS = pytest.mark.parametrize("stream", [False, True])
CALLS = (
    "<think>\nHm.\n</think>\n\nOne moment.\n"
    '<tool_call>\n{"name": "weather", "arguments": {"city": "東京"}}\n</tool_call>\n'
    '<tool_call>\n{"name": "now", "arguments": {}}\n</tool_call>'
)


@pytest.fixture(scope="module")
def running():
    worker = FakeWorker("w")
    worker.capacity = replace(CAPACITY, vocab_size=VOCAB, abilities=Abilities(processors=("ban",)))
    with run_router(tool_model(), [worker], "--max-waiting=300") as router:
        router.sees(w="ready")
        yield router, worker


@pytest.fixture
def router(running):
    return running[0]


@pytest.fixture
def worker(running):
    yield running[1]
    assert [message for message in running[1].unexpected() if not isinstance(message, Abort)] == []


def submitted(worker):
    while isinstance(message := worker.expect(Submit | Abort), Abort):
        pass
    return message


def answer(worker, tokens, end=None, submit=None):
    """Serve the next request, with any rows that it asks for. The logprob of token t is -t."""
    submit = submit or submitted(worker)
    options, prompt = submit.options, tokens_of(submit)

    def results(kind, first, of, top):
        rows = [row(-t, [(300 + i, -0.5 - i) for i in range(top or 0)]) for t in of]
        return [] if top is None else [Result(submit.id, kind, first, rows)]

    if options:
        start = options.prompt_logprobs_from
        first = results("prompt_logprobs", start, prompt[start:], options.prompt_logprobs)
        if options.hidden_from is not None:
            first.append(Result(submit.id, "hidden", 0, [struct.pack("<f", t) for t in prompt + tokens[:-1]]))
        worker.send(Output(worker.load, results=first))
    for at, token in enumerate(tokens):
        rows = results("logprobs", at, [token], options and options.logprobs)
        worker.send(Output(worker.load, results=rows, ids=[submit.id], tokens=[token]))
    if end:
        worker.send(Output(worker.load, ended=[Ended(submit.id, end)]))
    return submit


def bodies(call, stream):
    assert call.response.status == 200, call.json()
    return call.rest() if stream else [call.json()]


def choices(events, index=0):
    return [choice for event in events for choice in event["choices"] if choice["index"] == index]


def lists(parts):
    return {key: [x for part in parts for x in part["logprobs"][key]] for key in parts[0]["logprobs"]}


@BOTH_WAYS
def test_each_prompt_gets_n_choices_that_end_apart(router, worker, stream):
    call = Call(
        router,
        prompt=["ab", [7]],
        n=2,
        seed=3,
        stop=" w9",
        stream=stream,
        stream_options={"include_usage": True},
    )
    submits = [submitted(worker) for _ in range(4)]
    assert [(tokens_of(s), s.sampling.seed, s.sampling.choice) for s in submits] == [
        (prompt, 3, choice) for prompt in (ids("ab"), [7]) for choice in (0, 1)
    ]
    for index in (2, 0, 3, 1):
        worker.give(submits[index], words(index))
    for submit, rest in zip(submits, [[END], words(9), words(5) * 15, [*words(5), END]], strict=True):
        worker.give(submit, rest)
    events = bodies(call, stream)
    parts = [choices(events, index) for index in range(4)]
    assert ["".join(c["text"] for c in part) for part in parts] == [
        " w0",
        " w1",
        " w2" + " w5" * 15,
        " w3 w5",
    ]
    assert [[c["finish_reason"] for c in part if c["finish_reason"]] for part in parts] == [
        ["stop"],
        ["stop"],
        ["length"],
        ["stop"],
    ]
    assert (events[-1]["usage"]["prompt_tokens"], events[-1]["usage"]["completion_tokens"]) == (3, 23)


def test_a_batch_larger_than_the_queue_takes_turns_and_a_full_queue_is_429(router, worker):
    large = Call(router, prompt=[[5]] * 400, max_tokens=1)
    first = [submitted(worker) for _ in range(256)]
    refused = router.http.post("/v1/completions", json={"prompt": "a", "n": 100})
    assert (refused.status_code, refused.json()["error"]["type"]) == (429, "rate_limit_error")
    assert int(refused.headers["retry-after"]) >= 1
    admitted = {worker.expect(Submit).id for _ in range(44)}
    assert {worker.expect(Abort).id for _ in range(44)} == admitted
    for submit in first:
        worker.give(submit, words(1))
    for _ in range(144):
        worker.give(submitted(worker), words(2))
    assert [choice["text"] for choice in large.json()["choices"]] == [" w1"] * 256 + [" w2"] * 144


def test_one_failed_choice_ends_the_others_with_an_error_event(router, worker):
    call = Call(router, n=2, stream=True)
    one, other = submitted(worker), submitted(worker)
    worker.give(one, words(1))
    assert call.text() == " w1"
    worker.give(other, [], end="invalid", detail="the grammar is too complex")
    assert call.rest()[-1]["error"]["message"] == "the grammar is too complex"
    assert {worker.expect(Abort).id for _ in range(2)} == {one.id, other.id}


def test_options_and_the_models_defaults_reach_the_worker(router, worker):
    def sent(**fields):
        call = Call(router, **fields)
        submit = answer(worker, [END])
        assert call.response.status == 200
        return submit

    plain = sent()
    assert (plain.options, plain.sampling.temperature, plain.sampling.top_k) == (None, 0.5, 20)
    submit = sent(
        temperature=1, top_k=-1, logit_bias={"7": -100}, min_tokens=3, priority=-2, cache_salt="tenant",
        logits_processors=["ban", {"name": "ban", "arguments": {"a": 1}}], regex="a+",
    )  # fmt: skip
    assert (submit.sampling.temperature, submit.sampling.top_k, submit.priority, submit.cache_salt) == (
        1,
        0,
        -2,
        "tenant",
    )
    assert (submit.options.logit_bias, submit.options.min_tokens) == ({7: -100}, 3)
    assert submit.options.processors == (Processor("ban"), Processor("ban", '{"a":1}'))
    assert "/a+/" in submit.options.grammar


@pytest.mark.parametrize(
    ("fields", "text"),
    [
        ({"stop": "w", "min_tokens": 2}, " w1 w2 "),
        ({"stop": "w2", "include_stop_str_in_output": True}, " w1 w2"),
        ({"skip_special_tokens": False}, " w1 w2<tool_call> w3"),
        ({}, " w1 w2 w3"),
    ],
)
def test_fields_that_shape_the_text(router, worker, fields, text):
    call = Call(router, **fields)
    answer(worker, [*words(1, 2), *ids("<tool_call>"), *words(3), END])
    assert call.json()["choices"][0]["text"] == text


@BOTH_WAYS
def test_chat_logprobs_have_each_tokens_bytes_and_none_of_a_stop_string(router, worker, stream):
    call = Call(router, CHAT, messages=HI, logprobs=True, top_logprobs=2, stop="ST!", stream=stream)
    tokens = ids("a🦊STbST!")
    answer(worker, tokens)
    events = bodies(call, stream)
    (ChatCompletionChunk if stream else ChatCompletion).model_validate(events[-1])
    entries = []
    for choice in choices(events):
        part = (choice["logprobs"] or {"content": []})["content"]
        text = choice["delta" if stream else "message"]["content"]
        assert bytes(byte for entry in part for byte in entry["bytes"]) == text.encode()
        entries += part
    assert [entry["logprob"] for entry in entries] == [-token for token in tokens[:-3]]
    assert [entry["token"] for entry in entries[:2]] == ["a", "bytes:\\xf0"]
    assert entries[0]["top_logprobs"][1] == {"token": " w45", "logprob": -1.5, "bytes": list(b" w45")}


@BOTH_WAYS
@pytest.mark.parametrize("prompt", ["aé<|endoftext|>b", ids("aéb")])
def test_an_echo_has_a_row_and_an_offset_for_each_token(router, worker, stream, prompt):
    call = Call(router, prompt=prompt, echo=True, logprobs=1, stream=stream)
    output = [*ids("世"), *words(1), END]
    tokens = tokens_of(answer(worker, output)) + output
    parts = choices(bodies(call, stream))
    text, found = "".join(part["text"] for part in parts), lists(parts)
    assert text == (prompt if isinstance(prompt, str) else "aéb") + "世 w1"
    assert found["token_logprobs"] == [None, *(-token for token in tokens[1:])]
    assert found["top_logprobs"][0] is None and found["top_logprobs"][-2] == {" w44": -0.5, " w1": -257}
    starts = "".join(text[at : at + 1] or "$" for at in found["text_offset"])
    assert starts == ("aéé<b世世世 $" if isinstance(prompt, str) else "aééb世世世 $")


@BOTH_WAYS
def test_a_prompt_that_fills_the_context_can_be_scored_with_no_output(router, worker, stream):
    call = Call(
        router, prompt=words(1) * 1024, echo=True, logprobs=0, prompt_logprobs=1, max_tokens=0, stream=stream
    )
    assert answer(worker, [], end="length").max_tokens == 0
    parts = choices(bodies(call, stream))
    assert lists(parts)["token_logprobs"] == [None] + [-257] * 1023
    assert lists(parts)["top_logprobs"][1] == {" w1": -257}
    assert parts[0]["prompt_logprobs"][:2] == [
        None,
        {
            "257": {"logprob": -257, "rank": 2, "decoded_token": " w1"},
            "300": {"logprob": -0.5, "rank": 1, "decoded_token": " w44"},
        },
    ]
    assert parts[-1]["finish_reason"] == "length"


@pytest.mark.parametrize("way", ["whole", "token by token", "all at once"])
def test_the_openai_client_reads_reasoning_and_parallel_calls_and_sends_them_back(router, worker, way):
    def ask(messages):
        fields = {"model": "tiny", "messages": messages, "tools": [WEATHER, NOW]}
        if way == "whole":
            return router.client.chat.completions.create(**fields).choices[0]
        with router.client.chat.completions.stream(
            **fields | {"tools": [], "extra_body": {"tools": fields["tools"]}}
        ) as events:
            return events.get_final_completion().choices[0]

    with ThreadPoolExecutor() as threads:
        pending = threads.submit(ask, HI)
        if way == "all at once":
            worker.give(submitted(worker), [*ids(CALLS), END])
        else:
            answer(worker, [*ids(CALLS), END])
        choice = pending.result()
        message = choice.message
        assert (message.reasoning_content, message.content, choice.finish_reason) == (
            "Hm.",
            "One moment.",
            "tool_calls",
        )
        found = [(call.function.name, call.function.arguments) for call in message.tool_calls]
        assert found == [("weather", '{"city": "東京"}'), ("now", "{}")]
        assert len({call.id for call in message.tool_calls}) == 2

        result = {"role": "tool", "tool_call_id": message.tool_calls[0].id, "content": "rain"}
        pending = threads.submit(ask, [*HI, message.model_dump() | {"content": None}, result])
        prompt = tokenizer().decode(tokens_of(answer(worker, [*words(1), END])))
        assert (pending.result().message.content, pending.result().finish_reason) == (" w1", "stop")
    assert prompt.startswith(f"Tools: {json.dumps([WEATHER, NOW])}\n")
    assert 'assistant: <tool_call>{"name": "weather", "arguments": {"city": "東京"}}</tool_call>' in prompt
    assert prompt.endswith("tool: rain\nassistant:")


@pytest.mark.parametrize(
    ("fields", "ending"),
    [
        ({"chat_template_kwargs": {"enable_thinking": False}}, "assistant:<think></think>"),
        ({"reasoning_effort": "none"}, "assistant:<think></think>"),
        ({"add_generation_prompt": False}, "user: hi\n"),
        (
            {"messages": [*HI, {"role": "assistant", "content": "It is"}], "continue_final_message": True},
            "assistant: It is",
        ),
    ],
)
def test_template_fields_shape_the_prompt_and_tokenize_agrees(router, worker, fields, ending):
    call = Call(router, CHAT, **{"messages": HI} | fields)
    prompt = tokens_of(answer(worker, [END]))
    assert call.json()["choices"][0]["message"]["content"] == ""
    counted = router.http.post("/tokenize", json={"messages": HI} | fields).json()
    assert (counted["tokens"], counted["count"], counted["max_model_len"]) == (prompt, len(prompt), 1024)
    assert router.http.post("/detokenize", json={"tokens": prompt}).json()["prompt"].endswith(ending)


@BOTH_WAYS
def test_responses_give_items_that_can_be_sent_back(router, worker, stream):
    def ask(items, **fields):
        fields |= {"model": "tiny", "input": items, "instructions": "Be brief."}
        fields["extra_body"] = {
            "tools": [{"type": "function"} | tool["function"] | {"strict": False} for tool in (WEATHER,)]
        }
        if not stream:
            return Response.model_validate(router.client.responses.create(**fields).to_dict())
        events = list(router.client.responses.create(**fields, stream=True))
        assert [event.sequence_number for event in events] == list(range(len(events)))
        for event in events:
            TypeAdapter(ResponseStreamEvent).validate_python(event.to_dict())
        final = events[-1].response
        assert [event.item for event in events if event.type == "response.output_item.done"] == final.output
        for item in final.output:
            deltas = "".join(e.delta for e in events if e.type.endswith(".delta") and e.item_id == item.id)
            assert deltas == (item.arguments if item.type == "function_call" else item.content[0].text)
        return final

    with ThreadPoolExecutor() as threads:
        pending = threads.submit(ask, "hi")
        answer(worker, [*ids(CALLS), END])
        first = pending.result()
        assert [item.type for item in first.output] == [
            "reasoning",
            "message",
            "function_call",
            "function_call",
        ]
        assert (first.status, first.output_text, first.output[2].arguments) == (
            "completed",
            "One moment.",
            '{"city": "東京"}',
        )
        assert first.usage.output_tokens_details.reasoning_tokens == len(ids("<think>\nHm."))

        result = {"type": "function_call_output", "call_id": first.output[2].call_id, "output": "rain"}
        items = [*HI, *(item.model_dump() for item in first.output), result]
        pending = threads.submit(ask, items, max_output_tokens=2, top_logprobs=1)
        prompt = tokenizer().decode(tokens_of(answer(worker, words(1, 2))))
        second = pending.result()
    assert (
        "system: Be brief.\nuser: hi\nassistant: One moment.<tool_call>" in prompt and "tool: rain" in prompt
    )
    assert (second.status, second.incomplete_details.reason, second.output_text) == (
        "incomplete",
        "max_output_tokens",
        " w1 w2",
    )
    assert [entry.logprob for entry in second.output[0].content[0].logprobs] == [-257, -258]


@BOTH_WAYS
def test_generate_answers_as_sglang_does(router, worker, stream):
    fields = {
        "return_logprob": True,
        "logprob_start_len": 1,
        "top_logprobs_num": 1,
        "return_hidden_states": True,
    }
    call = Call(
        router,
        "/generate",
        prompt=None,
        input_ids=[7, 8, 9],
        sampling_params={"max_new_tokens": 9},
        rid="r",
        stream=stream,
        **fields,
    )
    assert answer(worker, [*words(1, 2), END]).max_tokens == 9
    *earlier, last = bodies(call, stream)
    assert all(
        last["text"].startswith(event["text"]) and not event["meta_info"]["finish_reason"]
        for event in earlier
    )
    assert last == {
        "text": " w1 w2",
        "output_ids": [257, 258, END],
        "meta_info": {
            "id": "r",
            "finish_reason": {"type": "stop", "matched": END},
            "prompt_tokens": 3,
            "completion_tokens": 3,
            "cached_tokens": 0,
            "input_token_logprobs": [[None, 8, None], [-9, 9, None]],
            "input_top_logprobs": [None, [[-0.5, 300, None]]],
            "output_token_logprobs": [[-token, token, None] for token in (257, 258, END)],
            "output_top_logprobs": [[[-0.5, 300, None]]] * 3,
            "hidden_states": [[[7], [8], [9]], [257], [258]],
        },
    }


def test_generate_takes_a_batch_with_settings_for_each(router, worker):
    each = [{"max_new_tokens": 1}, {"stop": "w2"}]
    call = Call(router, "/generate", prompt=None, text=["a", "b"], sampling_params=each)
    for _ in each:
        answer(worker, words(1, 2))
    assert [(one["text"], one["meta_info"]["finish_reason"]) for one in call.json()] == [
        (" w1", {"type": "length", "length": 1}),
        (" w1 ", {"type": "stop", "matched": "w2"}),
    ]


def test_a_session_continues_and_branches_even_right_after_a_disconnect(router, worker):
    session = router.http.post("/open_session", json={"capacity_of_str_len": 1000}).json()

    def start(token, name, stream=False, **params):
        fields = {
            "input_ids": [token],
            "rid": name,
            "stream": stream,
            "session_params": {"id": session, **params},
        }
        return Call(router, "/generate", prompt=None, **fields)

    def turn(*arguments, **params):
        call = start(*arguments, **params)
        submit = answer(worker, [300], end="length")
        call.json()
        return tokens_of(submit)

    assert turn(1, "a") == [1]
    dropped = start(2, "b", stream=True, rid="a")
    worker.give(submitted(worker), [301])
    assert dropped.event()["output_ids"] == [301]
    dropped.connection.close()
    assert turn(3, "c", rid="b") == [1, 300, 2, 301, 3]
    assert turn(4, "d", rid="a", drop_previous_output=True) == [1, 4]
    assert turn(5, "e", rid="c", offset=-2) == [1, 300, 2, 301, 5]
    assert turn(6, "f", rid="a", replace=True) == [1, 300, 6]
    assert "no request `c`" in start(7, "g", rid="c").json()["error"]["message"]
    assert router.http.post("/close_session", json={"session_id": session}).is_success
    assert "not open" in start(7, "g", rid="a").json()["error"]["message"]


def test_a_streaming_session_follows_its_last_turn_that_did_not_fail(router, worker):
    assert router.http.post("/open_session", json={"session_id": "s", "streaming": True}).json() == "s"
    for token, output, end, prompt in [
        (1, [300], "length", [1]),
        (2, [], "invalid", [1, 300, 2]),
        (3, [301], "length", [1, 300, 3]),
    ]:
        call = Call(router, "/generate", prompt=None, input_ids=[token], session_params={"id": "s"})
        assert tokens_of(answer(worker, output, end)) == prompt
        call.json()


CHATTING, COMPLETING = (CHAT, {"messages": HI}), ("/v1/completions", {"prompt": "hi"})
BAD = [
    (CHATTING, {"logprobs": True, "top_logprobs": 10**9}, "less than or equal to 128"),
    (CHATTING, {"top_logprobs": 2}, "needs `logprobs"),
    (CHATTING, {"n": 129}, "less than or equal to 128"),
    (CHATTING, {"tool_choice": "required"}, "not in `tools`"),
    (CHATTING, {"tools": [NOW], "tool_choice": {"function": {"name": "other"}}}, "not in `tools`"),
    (CHATTING, {"tools": [{"type": "web_search"}]}, "`tools.0.type`"),
    (CHATTING, {"chat_template": "{{ 1 }}"}, "`chat_template` is not supported"),
    (CHATTING, {"chat_template_kwargs": {"chat_template": "{{ 1 }}"}}, "cannot set `chat_template`"),
    (CHATTING, {"continue_final_message": True, "add_generation_prompt": True}, "exclude each other"),
    (CHATTING, {"reasoning_effort": "high"}, "`reasoning_effort`"),
    (CHATTING, {"documents": [{"text": "a"}]}, "does not read `documents`"),
    (CHATTING, {"regex": "("}, "`regex` cannot be enforced"),
    *((COMPLETING, {"logit_bias": {token: 1}}, "0 to 519") for token in ("520", "-1", "9" * 20)),
    *((COMPLETING, {"logit_bias": bias}, "`logit_bias") for bias in ({"a": 1}, {"1": 101})),
    (COMPLETING, {"logprobs": 129}, "less than or equal to 128"),
    (COMPLETING, {"prompt": ["a", [VOCAB]]}, "0 to 519"),
    (COMPLETING, {"prompt": ["a"] * 17, "n": 128}, "limit of 2048"),
    (COMPLETING, {"prompt": "a" * 900, "n": 128, "prompt_logprobs": 128}, "limit of 4,194,304"),
    (COMPLETING, {"min_tokens": 5, "max_tokens": 4}, "`min_tokens`"),
    (COMPLETING, {"best_of": 2}, "`best_of`"),
    (COMPLETING, {"logits_processors": ["os.system"]}, "there are ban"),
    (("/generate", {"text": "a"}), {"custom_logit_processor": "gASV"}, "`custom_logit_processor` is not"),
    (("/generate", {"text": "a"}), {"sampling_params": {"stream": True}}, "`stream` is not supported"),
    (("/generate", {"text": "a" * 800}), {"return_hidden_states": True}, "limit of 16,777,216"),
    (("/v1/responses", {"input": "a"}), {"previous_response_id": "resp_1"}, "nothing is stored"),
    (("/v1/responses", {}), {"input": [{"type": "function_call_output", "content": "a"}]}, "no `content`"),
    (("/v1/responses", {}), {"input": [{"role": "king", "content": "a"}]}, "`input.0.role`"),
    (("/v1/responses", {"input": "a"}), {"tools": [{"type": "web_search"}]}, "`tools.0.type`"),
    (("/v1/responses", {"input": "a"}), {"tool_choice": "any"}, "`tool_choice`: Input should be 'none'"),
    (("/v1/responses", {"input": "a"}), {"max_output_tokens": 10**9}, "`max_output_tokens` can be"),
    (
        ("/generate", {"text": "a"}),
        {"sampling_params": [{"temperature": -1}]},
        "`sampling_params.0.temperature`",
    ),
    (("/v1/embeddings", {"input": "a"}), {}, "cannot embed"),
    (("/detokenize", {}), {"tokens": [VOCAB]}, "0 to 519"),
]


@pytest.mark.parametrize(("route", "fields", "complaint"), BAD, ids=range(len(BAD)))
def test_a_bad_request_names_its_cause_and_reaches_no_worker(router, worker, route, fields, complaint):
    response = router.http.post(route[0], json=route[1] | fields)
    assert response.status_code == 400
    assert complaint in response.json()["error"]["message"]


def test_no_route_takes_a_field_that_it_does_not_know(router):
    paths = router.http.get("/openapi.json").json()["paths"]
    assert len(paths) == 11
    for path in paths:
        assert router.http.post(path, json={"novel": 1}).json()["error"]["code"] == "unsupported"
