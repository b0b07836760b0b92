"""Requests with options, run in this process and gathered as a router gathers them."""

import shutil
import time
from array import array
from dataclasses import dataclass, field

import pytest
import torch
from safetensors.torch import load_file, save_file

from fake_runner import prompt_of
from tandem.config.engine import EngineSettings
from tandem.protocol.messages import Sampling, Submit
from tandem.protocol.options import Options, read_logprobs
from tandem.protocol.status import Load
from tandem.router.results import Results
from tandem.runner.build import make_runner
from tandem.runner.load import load_model
from tandem.scheduler.request import Client
from tiny_models import reference_model, reference_tokens

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]
NEW = 9
CLOSE = {"atol": 2e-4, "rtol": 0}


class Runners:
    """One loaded model in fp32, and runners of any size for it."""

    def __init__(self, model, device, **settings):
        self.model, self._settings = (
            model,
            {"device": device, "dtype": "float32", "max_running": 4} | settings,
        )
        self.loaded = load_model(str(model), EngineSettings(**self._settings), lambda _: None)
        self.page = 64 if device == "cuda" else 16

    def __call__(self, **settings):
        return make_runner(
            self.loaded,
            EngineSettings(**{"kv_tokens": 2048, "step_tokens": 512} | self._settings | settings),
            lambda _: None,
        )


@dataclass
class Ask:
    prompt: list
    max_tokens: int
    options: Options | None = None
    sampling: Sampling = field(default_factory=Sampling)
    stop_tokens: frozenset = frozenset()

    def __post_init__(self):
        self.output, self.ended, self.cached, self.rows_sent = [], None, None, 0
        self.results = Results(self.options) if self.options else None

    def submit(self, id):
        """For a worker that takes it from where it is."""
        tokens = array("i", self.prompt + self.output).tobytes()
        options = self.results.missing() if self.results else None
        return Submit(
            id, tokens, len(self.prompt), self.max_tokens, self.sampling, self.stop_tokens, options=options
        )

    def take(self, id, output):
        self.cached = next((found for i, found, _ in output.reused if i == id), self.cached)
        for result in output.results:
            if result.id == id:
                self.results.add(result)
                self.rows_sent += len(result.rows)
        self.output += [token for i, token in zip(output.ids, output.tokens, strict=True) if i == id]
        self.ended = next((ended for ended in output.ended if ended.id == id), self.ended)


def run(engine, asks, until=lambda: False):
    """Run them together to their ends; or until then, and lose the rest as if the worker had died."""
    client = Client()
    requests = [engine.accept(ask.submit(id), client) for id, ask in enumerate(asks) if not ask.ended]
    for request in requests:
        engine.scheduler.add(request)
    while client.requests and not until():
        if not engine.turn():
            if engine.in_flight:
                engine.finish()
            else:
                time.sleep(0.0001)  # or a grammar's thread would wait for the interpreter
        output = client.take(Load())
        for id, ask in enumerate(asks):
            ask.take(id, output)
    for request in list(client.requests.values()):
        engine.scheduler.end(request)
    while engine.in_flight:
        engine.finish()
    assert engine.scheduler.pool.in_use == 0
    return asks


def mixed(page):
    """Every option, at different depths and starts, beside a request with none."""
    lengths = [3 * page - 4, 2 * page - 2, page - 1, 2 * page, 1]
    options = [
        Options(logprobs=5, prompt_logprobs=3, hidden_from=0),
        Options(logprobs=0, prompt_logprobs=0, prompt_logprobs_from=page + 3),
        None,
        Options(logprobs=2, hidden_from=2 * page - 1),
        Options(logprobs=1, prompt_logprobs=1, hidden_from=0),
    ]
    return [Ask(prompt_of(n, vocab=500), NEW, how) for n, how in zip(lengths, options, strict=True)]


def check(model, ask):
    assert ask.ended.reason == "length"
    assert ask.output == reference_tokens(model, ask.prompt, ask.max_tokens)
    if not ask.options:
        return
    options, results, tokens, length = ask.options, ask.results, ask.prompt + ask.output, len(ask.prompt)
    with torch.no_grad():
        exact = reference_model(str(model))(torch.tensor([tokens]), output_hidden_states=True)
    table = exact.logits[0].log_softmax(1)

    def check_scores(rows, positions, top):
        for row, position in zip(rows, positions if top is not None else [], strict=True):
            found, scores = read_logprobs(row), table[position - 1]
            own = scores[tokens[position]]
            torch.testing.assert_close(torch.tensor(found.logprob), own, **CLOSE)
            assert (scores > own + CLOSE["atol"]).sum() < found.rank <= (scores >= own - CLOSE["atol"]).sum()
            listed = torch.tensor([logprob for _, logprob in found.top])
            torch.testing.assert_close(listed, scores.topk(top).values, **CLOSE)
            torch.testing.assert_close(listed, scores[[token for token, _ in found.top]], **CLOSE)

    check_scores(results.logprobs, range(length, len(tokens)), options.logprobs)
    check_scores(
        results.prompt_logprobs, range(options.prompt_logprobs_from, length), options.prompt_logprobs
    )
    if options.hidden_from is not None:
        states = exact.hidden_states[-1][0, options.hidden_from : max(length, len(tokens) - 1)]
        torch.testing.assert_close(floats(results.hidden), states, **CLOSE)
    assert ask.rows_sent == len(results.logprobs) + len(results.prompt_logprobs) + len(results.hidden)


def trained(folder, source, names=None):
    """A copy of the checkpoint in which the named tensors, or all, have changed."""
    shutil.copytree(source, folder)
    tensors, generator = load_file(source / "model.safetensors"), torch.Generator().manual_seed(1)
    for name in names or tensors:
        tensors[name] = tensors[name] + torch.randn(tensors[name].shape, generator=generator) * 0.2
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    return folder


def floats(rows):
    return torch.stack([torch.frombuffer(bytearray(row), dtype=torch.float32) for row in rows])


@pytest.fixture(scope="module", autouse=True)
def one_thread():
    """On a busy machine, threads that wait for each other are many times slower."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(threads)
