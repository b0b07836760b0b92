"""The routes on real workers, against transformers in fp32."""

import base64
import json

import httpx
import numpy as np
import openai
import psutil
import pytest
import torch
from transformers import AutoModel, AutoModelForSequenceClassification, AutoTokenizer

from api_model import WEATHER
from service import printed_request, serve, wait_until
from tandem.config.keys import API_KEY
from tiny_models import reference_model, tiny_model

pytestmark = pytest.mark.filterwarnings("ignore:deprecated")  # the client's word on /v1/completions

CPU = ["--device=cpu", "--dtype=float32"]
KEY = "sk-on-no-command-line"
HI = [{"role": "user", "content": "hi"}]
TEXTS = ["A man is eating bread.", "Der Bär schläft.", "Berlin has 3.5 million people, and many museums."]


def post(service, path, **body):
    response = httpx.post(
        service.url + path,
        json=body,
        headers={"authorization": f"Bearer {KEY}"},
        timeout=240,
        trust_env=False,
    )
    assert response.is_success, response.text
    return response.json()


def close(ours, theirs):
    np.testing.assert_allclose(ours, np.asarray(theirs), atol=1e-4, rtol=1e-4)


class TestSplit:
    @pytest.fixture(scope="class")
    @staticmethod
    def service():
        flags = [
            "--prefill=1",
            "--decode=1",
            "--split=always",
            "--served-model-name=tiny",
            f"--api-key={KEY}",
        ]
        with serve(tiny_model(), *CPU, *flags, "--request-log=prompts") as service:
            service.client.api_key = KEY
            yield service

    def test_the_key_reaches_only_the_routers_environment(self, service):
        children = psutil.Process(service.process.pid).children()
        assert not any(KEY in " ".join(child.cmdline()) for child in children)
        assert [child.cmdline()[4] for child in children if child.environ().get(API_KEY) == KEY] == ["router"]
        assert printed_request(service)["error"]["code"] == "invalid_api_key"
        assert f'Bearer ${API_KEY}"' in service.log() and KEY not in service.log()

    def test_logprobs_and_hidden_states_equal_transformers_cold_and_cached(self, service):
        prompt = list(range(40, 110))
        settings = {"temperature": 0, "max_new_tokens": 5, "ignore_eos": True}
        asked = {"return_logprob": True, "logprob_start_len": 0, "return_hidden_states": True}
        for _ in ("cold", "cached"):
            answer = post(service, "/generate", input_ids=prompt, sampling_params=settings, **asked)
            meta, tokens = answer["meta_info"], prompt + answer["output_ids"]
            with torch.no_grad():
                theirs = reference_model(str(tiny_model()))(
                    torch.tensor([tokens[:-1]]), output_hidden_states=True
                )
            table = theirs.logits[0].log_softmax(-1)
            expected = table[range(len(table)), tokens[1:]]
            close(
                [row[0] for row in meta["input_token_logprobs"][1:] + meta["output_token_logprobs"]], expected
            )
            close(meta["hidden_states"][0] + meta["hidden_states"][1:], theirs.hidden_states[-1][0])

            fields = {"model": "tiny", "prompt": tokens, "echo": True, "logprobs": 3, "max_tokens": 0}
            echoed = service.client.completions.create(**fields).choices[0].logprobs
            close(echoed.token_logprobs[1:], expected)
            close([sorted(top.values())[::-1][:3] for top in echoed.top_logprobs[1:]], table.topk(3).values)
        assert (
            post(service, "/generate", input_ids=prompt, sampling_params=settings)["meta_info"][
                "cached_tokens"
            ]
            == 64
        )

    def test_a_random_model_is_held_to_a_schema_and_to_a_tool(self, service):
        schema = {"name": "city", "schema": WEATHER["function"]["parameters"]}
        fields = {"model": "tiny", "messages": HI, "seed": 1, "n": 3, "max_tokens": 600}
        answer = service.client.chat.completions.create(
            **fields, response_format={"type": "json_schema", "json_schema": schema}
        )
        cities = [json.loads(choice.message.content)["city"] for choice in answer.choices]
        assert len(set(cities)) == 3 and max(map(len, cities)) <= 12
        named = {"type": "function", "function": {"name": "weather"}}
        for choice in service.client.chat.completions.create(
            **fields | {"max_tokens": 400}, tools=[WEATHER], tool_choice=named
        ).choices:
            [call] = choice.message.tool_calls
            assert (call.function.name, list(json.loads(call.function.arguments))) == ("weather", ["city"])
            assert (choice.message.content, choice.finish_reason) == (None, "tool_calls")

    def test_logit_bias_and_min_tokens_steer_and_bad_ones_harm_no_worker(self, service):
        pids, fields = (
            [worker["pid"] for worker in service.workers()],
            {"model": "tiny", "prompt": "a", "temperature": 0},
        )
        for bad in ({"logit_bias": {"512": 1}}, {"logprobs": 10**6}, {"prompt": [512]}):
            with pytest.raises(openai.BadRequestError):
                service.client.completions.create(**fields | bad)
        bias = {"511": 100, "257": 50}
        choice = service.client.completions.create(
            **fields, logit_bias=bias, extra_body={"min_tokens": 3}
        ).choices[0]
        assert (choice.text, choice.finish_reason) == (" w1" * 3, "stop")
        assert [worker["pid"] for worker in service.workers()] == pids

    def test_the_log_has_the_prompt_when_asked_to(self, service):
        service.client.completions.create(model="tiny", prompt="abc", max_tokens=1)
        wait_until(lambda: '\\"abc\\"' in service.log())


def test_embeddings_equal_the_checkpoints_pooling():
    name = "sentence-transformers/all-MiniLM-L6-v2"
    tokenizer, model = AutoTokenizer.from_pretrained(name), AutoModel.from_pretrained(name)

    def expected(text, **cut):
        with torch.no_grad():
            mean = model(**tokenizer(text, return_tensors="pt", **cut)).last_hidden_state[0].mean(0).numpy()
        return mean / np.linalg.norm(mean)

    theirs = np.stack([expected(text) for text in TEXTS])
    with serve(name, *CPU) as service:
        answer = service.client.embeddings.create(model=name, input=TEXTS)
        close([item.embedding for item in answer.data], theirs)
        assert answer.usage.prompt_tokens == sum(map(len, tokenizer(TEXTS).input_ids))
        close(
            post(service, "/v1/embeddings", input=tokenizer(TEXTS[0]).input_ids)["data"][0]["embedding"],
            theirs[0],
        )
        [short] = post(service, "/v1/embeddings", input=TEXTS[0], dimensions=32, encoding_format="base64")[
            "data"
        ]
        close(
            np.frombuffer(base64.b64decode(short["embedding"]), "<f4"),
            theirs[0, :32] / np.linalg.norm(theirs[0, :32]),
        )
        long = "word " * 5000
        with pytest.raises(openai.BadRequestError, match="truncate_prompt_tokens"):
            service.client.embeddings.create(model=name, input=long)
        [cut] = post(service, "/v1/embeddings", input=long, truncate_prompt_tokens=20)["data"]
        close(cut["embedding"], expected(long, truncation=True, max_length=20))
        ranked = post(service, "/v1/rerank", query=TEXTS[2], documents=TEXTS)["results"]
        close([result["relevance_score"] for result in ranked], sorted(theirs @ theirs[2], reverse=True))
        with pytest.raises(openai.BadRequestError, match="/v1/embeddings"):
            service.client.completions.create(model=name, prompt="a")


def test_rerank_and_classify_give_a_cross_encoders_scores():
    name, query = "cross-encoder/ms-marco-MiniLM-L6-v2", "How many people live in Berlin?"
    tokenizer, model = (
        AutoTokenizer.from_pretrained(name),
        AutoModelForSequenceClassification.from_pretrained(name),
    )

    def logit(*texts, **cut):
        with torch.no_grad():
            return model(**tokenizer(*texts, return_tensors="pt", **cut)).logits.item()

    with serve(name, *CPU) as service:
        results = post(service, "/v1/rerank", query=query, documents=TEXTS, top_n=2)["results"]
        assert (len(results), results[0]["index"], results[0]["document"]) == (2, 2, {"text": TEXTS[2]})
        close(
            [one["relevance_score"] for one in results], sorted(logit(query, text) for text in TEXTS)[:0:-1]
        )
        [cut] = post(service, "/v1/rerank", query=query, documents=[TEXTS[2] * 9], truncate_prompt_tokens=30)[
            "results"
        ]
        close(cut["relevance_score"], logit(query, TEXTS[2] * 9, truncation=True, max_length=30))
        close(
            [one["logits"] for one in post(service, "/classify", input=TEXTS)["data"]],
            [[logit(text)] for text in TEXTS],
        )
        close(post(service, "/classify", text=TEXTS[0])["embedding"], [logit(TEXTS[0])])


def test_granite_calls_a_tool_and_answers_from_its_result():
    name = "ibm-granite/granite-3.1-1b-a400m-instruct"
    messages = [{"role": "user", "content": "What is the weather in Boston?"}]
    fields = {"model": name, "tools": [WEATHER], "temperature": 0, "max_tokens": 40}
    with serve(name, *CPU, "--max-model-len=512", "--kv-tokens=512") as service:
        first = service.client.chat.completions.create(messages=messages, **fields).choices[0]
        assert first.finish_reason == "tool_calls", first
        [call] = first.message.tool_calls
        assert (call.function.name, json.loads(call.function.arguments)) == ("weather", {"city": "Boston"})
        messages += [first.message, {"role": "tool", "tool_call_id": call.id, "content": "Snow, 23 degrees"}]
        chunks = service.client.chat.completions.create(messages=messages, stream=True, **fields)
        assert "23" in "".join(chunk.choices[0].delta.content or "" for chunk in chunks)
