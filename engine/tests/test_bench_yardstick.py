"""`tandem bench` sends the yardstick's requests and computes the yardstick's figures."""

import asyncio
import contextlib
import json
import random
import runpy
import time
from pathlib import Path
from types import SimpleNamespace

import aiohttp
import pytest

from tandem.bench import client, command, session
from tandem.bench.figures import Slo, summarize
from tandem.bench.workloads import VARIANTS, WORKLOADS, workload

YARDSTICK = runpy.run_path(str(Path(__file__).parents[2] / "benchmarks/yardstick.py"))


@pytest.mark.parametrize("name", WORKLOADS)
def test_each_workload_has_the_yardsticks_tokens(name):
    ours = workload(name, seed=5)
    pairs = ([(r["prompt"], r["max_tokens"]) for r in requests] for requests in (ours.warm_up, ours.timed))
    same = (ours.concurrency, *pairs) == YARDSTICK["workload"](name, 5)
    assert same  # apart, or pytest would spell out millions of tokens


def test_the_variants_are_the_yardsticks():
    assert YARDSTICK["VARIANTS"] == VARIANTS


class Scripted:
    """An aiohttp session and a clock in one, so that two clients can be given the very same timings."""

    status = 200

    def __init__(self):
        self.now, self.bodies, self._delays = 0.0, [], random.Random(1)

    def get(self, url):
        return Listing()

    @contextlib.asynccontextmanager
    async def post(self, url, data, headers=None):
        self.bodies.append(json.loads(data))
        yield SimpleNamespace(status=200, content=SimpleNamespace(iter_any=self._chunks))

    async def _chunks(self):
        body = self.bodies[-1]
        tokens = body["max_tokens"]
        texts = ["", *(" w1" * min(3, tokens - sent) for sent in range(0, tokens, 3))]
        usage = {"prompt_tokens": len(body["prompt"]), "completion_tokens": tokens}
        events = [{"choices": [{"text": text}]} for text in texts] + [{"choices": [], "usage": usage}]
        for event in [*map(json.dumps, events), "[DONE]"]:
            self.now += self._delays.expovariate(100)
            yield f"data: {event}\n\n".encode()


class Listing(contextlib.AbstractAsyncContextManager):
    status = 200

    def __await__(self):
        return self.__aenter__().__await__()

    async def __aexit__(self, *error):
        pass

    async def json(self):
        return {"data": [{"id": "the-model"}]}

    async def read(self):
        return json.dumps(await self.json()).encode()


@pytest.mark.parametrize(("name", "variant"), [("single", "json"), ("prefill", "lora"), ("chat", "sampled")])
def test_equal_timings_give_the_yardsticks_figures(monkeypatch, name, variant):
    def scripted(coroutine):
        server = Scripted()
        with monkeypatch.context() as patch:
            patch.setattr(time, "perf_counter", lambda: server.now)
            patch.setattr(aiohttp, "ClientSession", lambda *_, **__: contextlib.nullcontext(server))
            return asyncio.run(coroutine), server.bodies

    theirs, their_bodies = scripted(YARDSTICK["measure"]("http://127.0.0.1", name, variant, 5))
    (load,) = session.loads(command.parse(["http://127.0.0.1", name, f"--variant={variant}", "--seed=5"]))
    run, our_bodies = scripted(client.run(client.Endpoint("/v1", None, None, 1), load, lambda _: None))
    ours = {"workload": load.name, **load.labels, **summarize(run.outcomes, run.seconds, Slo())}
    assert {key: ours[key] for key in theirs} == theirs
    same = our_bodies == their_bodies
    assert same
