"""The `openai` client against the real `tandem serve` with SmolLM2, mixed and split."""

import itertools
import os
import signal
from concurrent.futures import ThreadPoolExecutor

import openai
import pytest
from transformers import AutoTokenizer

from service import serve, wait_until
from tiny_models import SMOL, reference_tokens

pytestmark = pytest.mark.filterwarnings("ignore:deprecated")  # the client's word on /v1/completions

LAYOUTS = {"mixed": [], "split": ["--prefill=1", "--decode=1", "--split=always"]}
ENDLESS = {"temperature": 0, "extra_body": {"ignore_eos": True}}


@pytest.fixture(scope="module", params=LAYOUTS)
def service(request):
    flags = ["--device=cpu", "--dtype=float32", "--max-model-len=2048", "--kv-tokens=4096"]
    with serve(SMOL, *flags, *LAYOUTS[request.param]) as service:
        service.is_split = request.param == "split"
        yield service


@pytest.fixture(scope="module")
def tokenizer():
    return AutoTokenizer.from_pretrained(SMOL)


def expected(tokenizer, ids, n, ignore_eos=False):
    tokens = reference_tokens(SMOL, ids, n)
    if not ignore_eos:
        tokens = list(itertools.takewhile(lambda token: token != tokenizer.eos_token_id, tokens))
    return tokenizer.decode(tokens, skip_special_tokens=True, clean_up_tokenization_spaces=False)


def total(service, field):
    return sum(worker[field] for worker in service.workers())


def complete(service, prompt, **fields):
    return service.client.completions.create(model=SMOL, prompt=prompt, **fields)


def text_of(chunks):
    return "".join(chunk.choices[0].text for chunk in chunks)


def test_a_chat_equals_transformers_whole_and_streamed_from_the_cache(service, tokenizer):
    messages = [{"role": "user", "content": "What is the capital of France?"}]
    ids = tokenizer.apply_chat_template(messages, add_generation_prompt=True)["input_ids"]
    ask = {"model": SMOL, "messages": messages, "temperature": 0, "max_completion_tokens": 16}
    whole = service.client.chat.completions.create(**ask)
    text = expected(tokenizer, ids, 16)
    assert (whole.choices[0].message.content, whole.choices[0].finish_reason) == (text, "stop")
    assert (whole.usage.prompt_tokens, whole.usage.prompt_tokens_details.cached_tokens) == (len(ids), 0)

    *chunks, last = service.client.chat.completions.create(
        **ask, stream=True, stream_options={"include_usage": True}
    )
    assert "".join(chunk.choices[0].delta.content for chunk in chunks) == text
    assert last.usage.completion_tokens == whole.usage.completion_tokens
    assert last.usage.prompt_tokens_details.cached_tokens == len(ids) // 16 * 16


@pytest.mark.parametrize("length", [5, 16, 70], ids=["under a page", "one page", "many pages"])
def test_a_completion_equals_transformers_and_its_pages_move(service, tokenizer, length):
    ids = [1000 + length, *tokenizer.encode("The river ran past the old mill, and " * 10)][:length]
    before, metrics = total(service, "fetched_tokens"), service.metrics()
    answer = complete(service, ids, max_tokens=6, **ENDLESS)
    assert answer.choices[0].text == expected(tokenizer, ids, 6, ignore_eos=True)
    fetched = length if service.is_split else 0
    assert total(service, "fetched_tokens") - before == fetched
    after = service.metrics()
    growth = {
        "fetched_tokens_total": fetched,
        "prompt_tokens_total": length,
        "output_tokens_total": 6,
        "time_to_first_token_seconds_count": 1,
        "time_between_tokens_seconds_count": 5,
        "recoveries_total": 0,
    }
    assert {key: after[f"tandem_router_{key}"] - metrics[f"tandem_router_{key}"] for key in growth} == growth


def test_a_stream_goes_on_beside_bad_requests(service, tokenizer):
    prompt = "Once upon a time"
    stream = complete(service, prompt, max_tokens=12, stream=True, **ENDLESS)
    for bad in ([10**6], [-1], "word " * 3000, ""):
        with pytest.raises(openai.BadRequestError):
            complete(service, bad)
    with pytest.raises(openai.NotFoundError):
        service.client.completions.create(model="other", prompt=prompt)
    assert text_of(stream) == expected(tokenizer, tokenizer.encode(prompt), 12, ignore_eos=True)


def test_a_seed_gives_the_same_text_alone_and_in_a_batch(service):
    def sample(seed):
        fields = {"temperature": 1.5, "top_p": 0.95, "frequency_penalty": 0.5, "max_tokens": 8}
        return complete(service, "My favourite", seed=seed, **fields).choices[0].text

    with ThreadPoolExecutor(3) as threads:
        batch = list(threads.map(sample, [1, 2, 3]))
    assert sample(2) == batch[1]
    assert len(set(batch)) == 3


def test_a_disconnect_stops_the_work_and_frees_its_pages(service):
    before = service.metrics()["tandem_router_output_tokens_total"]
    with complete(service, "Count: 1, 2,", max_tokens=2000, stream=True, **ENDLESS) as stream:
        assert len(list(itertools.islice(stream, 3))) == 3
        assert total(service, "pages_in_use") > 0
    # Left alone, the request would hold its pages for far longer than this.
    wait_until(lambda: total(service, "pages_in_use") == total(service, "running") == 0, timeout=20)
    assert service.metrics()["tandem_router_output_tokens_total"] - before < 1000


def test_a_killed_workers_stream_goes_on_with_the_same_text(service):
    """Mixed, it waits for the restart. Split, the prefill worker takes it over."""
    fields = {"seed": 7, "presence_penalty": 1, "extra_body": {"ignore_eos": True}}
    undisturbed = complete(service, "A short story:", max_tokens=20, **fields).choices[0].text
    [victim] = [worker["pid"] for worker in service.workers() if worker["role"] != "prefill"]
    assert victim > 0
    # So long that it cannot end before the kill, however late that comes.
    with complete(service, "A short story:", max_tokens=2000, stream=True, **fields) as stream:
        text = text_of(itertools.islice(stream, 3))
        os.kill(victim, signal.SIGKILL)
        while len(text) < len(undisturbed):
            text += next(stream).choices[0].text
        assert text.startswith(undisturbed)
        wait_until(lambda: service.metrics().total("tandem_router_recoveries_total", cause="died") == 1)
    wait_until(lambda: total(service, "pages_in_use") == 0)
