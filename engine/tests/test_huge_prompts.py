"""A huge prompt stalls no other stream: not while it is parsed, templated, tokenized or computed."""

import asyncio
import sys
import threading
from array import array

import httpx
import pytest

from fake_runner import FakeRunner, prompt_of
from fake_worker import text_model
from tandem.api.app import build_app
from tandem.api.routes import call
from tandem.api.template import Template
from tandem.api.tokenizer import Tokenizer
from tandem.config.keys import Keys
from tandem.config.router import RouterSettings
from tandem.protocol.messages import Submit
from tandem.router.dispatcher import Dispatcher
from tandem.router.fleet import Limits
from tandem.scheduler.request import Client
from tandem.worker.engine import Engine

HUGE = "word " * 60_000
CHAT = {"messages": [{"role": "user", "content": HUGE}]}
PARSING, TEMPLATING, TOKENIZING = (call, "parse"), (Template, "render"), (Tokenizer, "_encode")


@pytest.fixture(scope="module")
def app():
    dispatcher = Dispatcher(settings := RouterSettings(request_log="off"))
    dispatcher.fleet.limits = Limits(max_model_len=1024, vocab_size=512)
    return build_app("tiny", text_model(), settings, Keys(), dispatcher, wait_for_all=False)


@pytest.mark.parametrize(
    ("path", "body", "work"),
    [
        *(("/v1/chat/completions", CHAT, work) for work in (PARSING, TEMPLATING, TOKENIZING)),
        *(("/v1/responses", {"input": HUGE}, work) for work in (TEMPLATING, TOKENIZING)),
        ("/v1/completions", {"prompt": HUGE}, TOKENIZING),
        ("/generate", {"text": HUGE}, TOKENIZING),
    ],
)
def test_the_router_answers_others_while_huge_prompts_take_all_their_threads(
    app, path, body, work, monkeypatch
):
    """Tokens are written by the event loop, so it must be free. The huge ones go on only after the answer."""
    real, began, answered = getattr(*work), threading.Event(), threading.Event()

    def held(*arguments):
        if "word word" in str(arguments):
            assert threading.current_thread() is not threading.main_thread()
            began.set()
            assert answered.wait(120)
        return real(*arguments)

    async def scenario():
        async with httpx.AsyncClient(transport=httpx.ASGITransport(app), base_url="http://router") as http:
            huge = asyncio.gather(*(http.post(path, json=body) for _ in range(5)))
            while not (began.is_set() or huge.done()):
                await asyncio.sleep(0.001)
            usual = await http.post("/tokenize", json={"prompt": "a" * 2000})
            assert usual.json()["count"] == 2000 and not huge.done()
            answered.set()
            assert all("context length" in answer.text for answer in await huge)

    monkeypatch.setattr(*work, held)
    try:
        asyncio.run(scenario())
    finally:
        answered.set()


def test_tokenizing_lets_go_of_the_interpreter():
    """With no forced switches, this thread can run before the other ends only if the tokenizer lets it."""
    tokenizer, interval, seen, rounds = Tokenizer(text_model()), sys.getswitchinterval(), [], []

    def tokenize():
        while not seen and len(rounds) < 200:
            rounds.append(tokenizer.encode(HUGE[:50_000], False, 1 << 20))

    sys.setswitchinterval(600)
    try:
        (thread := threading.Thread(target=tokenize)).start()
        seen.append(len(rounds))
        thread.join()
    finally:
        sys.setswitchinterval(interval)
    assert seen[0] < 200


def test_a_stream_gets_a_token_in_every_step_of_a_huge_prompt():
    engine, client = Engine(runner := FakeRunner(pages=256, step_tokens=32)), Client()
    for id, (prompt, max_tokens) in enumerate([([1], 100), (prompt_of(800), 1)]):
        submit = Submit(id, array("i", prompt).tobytes(), len(prompt), max_tokens)
        engine.scheduler.add(engine.accept(submit, client))
    while not client.ended:
        engine.turn()
    assert client.ids.index(1) == -(-800 // 31) and max(sum(step.counts) for step in runner.steps) == 32
