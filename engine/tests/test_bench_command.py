"""`tandem bench` over HTTP: against Tandem, and against a server that fails in every way that it can."""

import json
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from matplotlib.image import imread

from service import serve
from tandem.bench.command import main
from tandem.config.errors import SetupError
from tandem_operator.local.ports import LOOPBACK, reserve
from tiny_models import VOCAB, tiny_model

TEXT = b'data: {"choices": [{"text": "hi"}]}\n\n'
DONE = b"data: [DONE]\n\n"


class Handler(BaseHTTPRequestHandler):
    """The prompt says how to answer."""

    def do_GET(self):
        allowed = self.headers["Authorization"] == "Bearer key"
        self.answer(*((200, b'{"data": [{"id": "m"}]}') if allowed else (401, b'{"error": "who?"}')))

    def do_POST(self):
        prompt = json.loads(self.rfile.read(int(self.headers["Content-Length"])))["prompt"]
        self.server.arrivals.append(time.monotonic())
        match prompt:
            case "error":
                self.answer(200, TEXT + b'data: {"error": {"message": "worker lost"}}\n\n' + DONE)
            case "unfinished":
                self.answer(200, TEXT)
            case "cut":
                self.answer(200, TEXT, length=1000)
            case "short":
                self.answer(200, TEXT + b'data: {"usage": {"completion_tokens": 1}}\n\n' + DONE)
            case "hang":
                self.rfile.read(1)  # until the client gives up
            case "7" | "8":
                self.answer(400, json.dumps({"error": {"message": f"{prompt} tokens are too many"}}).encode())
            case _:
                self.server.together.wait(60)
                self.answer(200, TEXT * 3 + DONE)

    def answer(self, status, body, length=None):
        self.send_response(status)
        self.send_header("Content-Length", length or len(body))
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *_):
        pass


@pytest.fixture
def other():
    with ThreadingHTTPServer((LOOPBACK, 0), Handler) as server:
        server.url = f"http://{LOOPBACK}:{server.server_port}"
        server.arrivals, server.together = [], threading.Barrier(1)
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield server
        server.shutdown()


@pytest.fixture(scope="module")
def service():
    with serve(tiny_model()) as service:
        yield service


@pytest.fixture
def bench(capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def bench(url, *flags, file=()):
        (tmp_path / "file.jsonl").write_text("\n".join(map(json.dumps, file)))
        capsys.readouterr()
        code = main([url, *flags])
        out, err = capsys.readouterr()
        return code, [json.loads(line) for line in out.splitlines()] if "--json" in flags else out, err

    return bench


def test_a_workload_gives_a_table(service, bench):
    code, table, _ = bench(service.url, "single", f"--vocab={VOCAB}", "--slo-ttft=10m")
    rows = [" ".join(line.split()) for line in table.splitlines()]
    assert code == 0
    assert {"single", "1 at once", "Requests 2", "Failed 0", "Within the SLO 100.0%"} <= set(rows)


def test_a_sweep_over_prompts_gives_json_and_a_plot(service, bench, tmp_path):
    prompts = [{"prompt": f"Question {i}", "ignore_eos": True} for i in range(6)]
    flags = [
        "--prompts=file.jsonl",
        "--chat",
        "--max-tokens=9",
        "--concurrency=1,4",
        "--plot=p.png",
        "--json",
    ]
    code, runs, _ = bench(service.url, *flags, file=prompts)
    assert code == 0
    assert [(run["concurrency"], run["requests"], run["failed"]) for run in runs] == [(1, 6, 0), (4, 6, 0)]
    assert runs[0]["output_tok_s"] / runs[0]["request_s"] == pytest.approx(9, rel=0.1)
    red, _, blue, _ = imread(tmp_path / "p.png").T
    assert (blue - red > 0.4).sum() > 500, "the plot has lines"


def test_a_trace_hits_the_cache_where_it_shares_blocks(service, bench):
    line = {"timestamp": 0, "input_length": 600, "output_length": 2}
    trace = [line | {"hash_ids": [0, 1]}]
    flags = ["--trace=file.jsonl", f"--vocab={VOCAB}", "--seed=1", "--json"]
    assert bench(service.url, *flags, file=trace)[1][0]["cached_share"] == 0
    trace = [line | {"hash_ids": [0, 2]}, line | {"input_length": 5000}]
    code, (run,), err = bench(service.url, *flags, file=trace)
    assert run["cached_share"] == round(512 / 600, 4)
    assert (code, run["failed"]) == (1, 1)
    assert "1 of 2 failed: HTTP 400" in err


def test_a_trace_keeps_its_pace_without_waiting_for_answers(other, bench):
    other.together = threading.Barrier(3)  # nobody is answered until all have come
    trace = [{"timestamp": ms, "input_length": 4, "output_length": 3} for ms in (0, 100, 5000)]
    start = time.monotonic()
    code, (run,), _ = bench(other.url, "--trace=file.jsonl", "--speed=10", "--model=m", "--json", file=trace)
    assert (code, run["requests"]) == (0, 3)
    assert max(other.arrivals) - start >= 0.49


def test_every_failure_is_counted_and_explained(other, bench):
    prompts = ["fine", "error", "unfinished", "cut", "7", "8", {"prompt": "short", "ignore_eos": True}]
    code, (run,), err = bench(other.url, "--prompts=file.jsonl", "--api-key=key", "--json", file=prompts)
    assert (code, run["requests"], run["failed"]) == (1, 7, 6)
    assert run["failures"] == {
        "HTTP 400: 7 tokens are too many": 2,
        "an error in the stream: worker lost": 1,
        "the stream ended before its answer did": 1,
        "the connection broke in the middle of the answer": 1,
        "asked for 128 tokens with ignore_eos, and got 1": 1,
    }
    assert "2 of 7 failed: HTTP 400: 7 tokens are too many" in err


def test_a_run_with_no_answer_still_reports(other, bench, tmp_path):
    flags = ["--prompts=file.jsonl", "--model=m", "--timeout=50ms", "--plot=p.png"]
    code, table, err = bench(other.url, *flags, file=["hang"])
    assert code == 1
    assert "Failed" in table
    assert "no end after 0.05 s" in err


def test_a_server_that_cannot_be_used_is_one_message(other, bench):
    with pytest.raises(SetupError, match=r"HTTP 401: who\?; give a key with --api-key"):
        bench(other.url, "single")
    with reserve(LOOPBACK) as silent, pytest.raises(SetupError, match="cannot reach"):
        bench(f"{LOOPBACK}:{silent.getsockname()[1]}", "single")
