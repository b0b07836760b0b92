"""The parts of `tandem bench` that need no server."""

import json
import re
from dataclasses import replace

import pytest

from tandem.bench.command import base_url, parse
from tandem.bench.figures import Slo, summarize
from tandem.bench.load import poisson
from tandem.bench.prompts import read_prompts
from tandem.bench.session import loads
from tandem.bench.stream import Answer, Failure, Stream
from tandem.bench.workloads import trace_requests
from tandem.config.errors import SetupError
from tandem.protocol.trace import Arrival

URL = "http://127.0.0.1"
HELLO = [{"role": "user", "content": "Hello"}]


def read(folder, name, content, chat=False):
    (folder / name).write_bytes(content.encode() if isinstance(content, str) else content)
    return read_prompts(folder / name, 7, chat)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_text_file_has_a_prompt_on_each_line(tmp_path, encoding):
    requests = read(tmp_path, "p.txt", '# Café\u2028"one" \r\n\r\n  {two}'.encode(encoding))
    assert [request["prompt"] for request in requests] == ['# Café\u2028"one"', "  {two}"]
    assert requests[0]["max_tokens"] == 7


def test_json_lines_keep_their_request_fields_and_drop_their_notes(tmp_path):
    lines = [
        {"prompt": "Hello", "id": 4, "max_tokens": "12", "temperature": 0.5},
        {"custom_id": "a", "body": {"model": "other", "messages": HELLO, "max_completion_tokens": 3}},
        {"prompt": [1, 2]},
        "Hello",
    ]
    assert read(tmp_path, "no-suffix", "\n".join(map(json.dumps, lines)), chat=True) == [
        {"messages": HELLO, "max_tokens": 12, "temperature": 0.5},
        {"messages": HELLO, "max_completion_tokens": 3, "temperature": 0},
        {"prompt": [1, 2], "max_tokens": 7, "temperature": 0},
        {"messages": HELLO, "max_tokens": 7, "temperature": 0},
    ]


@pytest.mark.parametrize(
    ("line", "message"),
    [
        (b'{"prompt": "cut', "not valid JSON"),
        (b'{"prompt": "a"', "not valid JSON"),
        (b'{"question": "a"}', """needs either "prompt" or "messages", and has the keys ['question']"""),
        (b'{"prompt": ""}', '"prompt" must be text'),
        (b'{"messages": "hi"}', '"messages" must be a list'),
        (b'{"prompt": "a", "max_tokens": 0}', '"max_tokens" must be a whole number above 0'),
        (b'{"prompt": "a", "top_p": "n/a"}', '"top_p" must be a number'),
        (b'{"prompt": "a", "prompt": "b"}', "the key 'prompt' is given twice"),
        (b'{"prompt": "caf\xe9"}', "this is not UTF-8"),
    ],
)
def test_an_unreadable_prompt_is_named_by_its_line(tmp_path, line, message):
    with pytest.raises(SetupError, match=re.escape(f"p.jsonl, line 3: {message}")):
        read(tmp_path, "p.jsonl", b'{"prompt": "a"}\r\n\r\n' + line + b'\r\n{"prompt": "b"}\r\n')


def test_a_traces_prompts_share_just_the_blocks_that_it_says():
    trace = [Arrival(0, 1100, 3, (1, 2, 3)), Arrival(0, 600, 3, (1, 2)), Arrival(0, 600, 3, (1, 4))]
    a, b, c, d, e = (r["prompt"] for r in trace_requests([*trace, *[Arrival(0, 50, 3)] * 2], seed=1))
    assert list(map(len, (a, b, c, d, e))) == [1100, 600, 600, 50, 50]
    assert b == a[:600]
    assert c[:512] == a[:512]
    assert c[512] != a[512]
    assert d[0] != e[0]


def test_the_runs_of_a_sweep_have_equal_lengths_and_other_tokens():
    low, high = loads(parse([URL, "prefill", "--concurrency=8,2", "--requests=3"]))
    assert (low.concurrency, high.concurrency) == (2, 8)
    assert [len(r["prompt"]) for r in [*low.requests, *high.requests]] == [4096] * 6
    assert low.requests[0]["prompt"][:4] != high.requests[0]["prompt"][:4]


def test_random_arrivals_keep_their_rate():
    times = poisson(5000, 20)
    assert len(times) == 5000
    assert times[-1] == pytest.approx(250, rel=0.05)


def test_goodput_counts_requests_that_meet_every_limit():
    good = Answer(0.1, 0.01, 0, input_tokens=10, output_tokens=5, cached_tokens=5, events=5, words=0)
    slow = [replace(good, ttft=0.6), replace(good, tpot=0.04)]
    one_token = replace(good, tpot=0.04, output_tokens=1)
    figures = summarize([good, one_token, *slow, Failure("HTTP 503: busy")], 2, Slo(ttft=0.5, tpot=0.03))
    assert (figures["goodput_request_s"], figures["slo_met"], figures["request_s"]) == (1, 0.4, 2)
    assert (figures["output_tok_s"], figures["ttft_ms_p99"], figures["cached_share"]) == (8, 600, 0.5)


def test_the_first_token_is_the_first_text_however_the_stream_is_cut():
    role = b'data: {"choices":[{"delta":{"role":"assistant","content":""}}],"usage":null}\r\n\r\n'
    text = b'data:{"choices":[{"delta":{"content":"\\"error\\": {"},"finish_reason":"stop"}]}\r\n\r\n'
    stream = Stream({"messages": HELLO}, start=0)
    for now, byte in enumerate(role + text):
        stream.add(bytes([byte]), now)
    answer = stream.outcome(200, 1000)
    assert (answer.ttft, answer.output_tokens, answer.input_tokens) == (
        len(role) + text.index(b"\\"),
        1,
        None,
    )


@pytest.mark.parametrize(
    ("given", "base"),
    [
        ("localhost:8000", "http://localhost:8000/v1"),
        ("https://localhost/v1/", "https://localhost/v1"),
        ("http://[::1]:80/team/v1/chat/completions", "http://[::1]:80/team/v1"),
        ("http://localhost/v1beta/openai", "http://localhost/v1beta/openai"),
    ],
)
def test_a_url_may_be_the_servers_or_the_apis(given, base):
    assert base_url(given) == base


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["chats"], "no workload 'chats'"),
        (["chat", "--trace=t"], "choose one of the standard workloads and --trace"),
        (["--trace=t", "--rate=2"], "--rate works only with"),
        (["--max-tokens=2"], "--max-tokens works only with --prompts"),
        (["--rate=2", "--concurrency=2"], "choose one of --concurrency and --rate"),
        (["--plot=absent/folder/p.png"], "cannot write"),
        (["--plot=p.txt"], "must end in .png"),
    ],
)
def test_flags_that_cannot_work_are_refused(flags, message):
    with pytest.raises(SetupError, match=message):
        parse([URL, *flags])
