"""Streams through the Ingress that go on while a test disturbs the service. None may fail or change."""

import functools
import threading

import httpx
import openai
from kube import Service, eventually
from tokenizers import Tokenizer

from tiny_models import reference_tokens, tiny_model

NAME = "tiny"  # the model's name in the API, whichever it is
PROMPT = list(range(7, 47))
TOKENS = 200
NEVER_READY = {"kvTokens": 10**12}  # engine settings with which no worker can start


@functools.cache
def answer_of(family):
    tokenizer = Tokenizer.from_file(str(tiny_model(family) / "tokenizer.json"))
    return tokenizer.decode(reference_tokens(tiny_model(family), PROMPT, TOKENS))


class Served(Service):
    """A service with an Ingress of its own."""

    def __init__(self, name, spec, ingress):
        host = f"{name}.example.com"
        router = spec["router"] | {"servedModelName": NAME}
        super().__init__(name, spec | {"router": router, "ingress": {"host": host}})
        self.client = openai.OpenAI(
            base_url=f"http://{ingress}/v1",
            api_key="unused",
            default_headers={"Host": host},
            max_retries=0,
            http_client=httpx.Client(trust_env=False),
        )

    def wait_until_routed(self):
        def routed():
            try:
                self.client.models.list(timeout=5)
            except openai.APIError as error:
                raise AssertionError(error) from None

        self.wait_until_settled()
        eventually(routed)

    def stream(self):
        how = {"max_tokens": TOKENS, "temperature": 0, "extra_body": {"ignore_eos": True}}
        chunks = list(self.client.completions.create(model=NAME, prompt=PROMPT, stream=True, **how))
        assert chunks[-1].choices[0].finish_reason == "length"
        return "".join(chunk.choices[0].text for chunk in chunks)


class Traffic:
    """Clients that each stream one answer after another. Every answer is wholly that of one of `families`."""

    def __init__(self, service, clients, families=("llama",), pause=0.0):
        self.answers, self._failures = [], []
        self._service, self._pause, self._stop = service, pause, threading.Event()
        self._right = {answer_of(family) for family in families}
        self._threads = [threading.Thread(target=self._ask, daemon=True) for _ in range(clients)]

    def _ask(self):
        while not self._stop.wait(self._pause):
            try:
                self.answers.append(self._service.stream())
            except Exception as error:
                self._failures.append(repr(error))
                self._stop.wait(1)

    def wait_for_more(self):
        """Until a stream that began after this call has ended."""
        enough = len(self.answers) + len(self._threads) + 1

        def answered():
            assert self._failures or len(self.answers) >= enough

        eventually(answered)

    def __enter__(self):
        for thread in self._threads:
            thread.start()
        self.wait_for_more()
        return self

    def __exit__(self, failed, *_):
        if not failed:
            self.wait_for_more()
        self._stop.set()
        if not failed:
            for thread in self._threads:
                thread.join()
            assert self._failures == []
            assert set(self.answers) <= self._right
