"""Pictures from the `openai` client, through a real router and real workers in fp32."""

import functools
import http.server
import signal
import threading

import numpy as np
import openai
import pytest
import torch
import transformers
from PIL import Image

from fake_worker import Call
from rank_processes import answer, nodes
from rig import run_rig
from service import wait_until
from vision_models import asking, data_url, drawing, part, saved, tiny_vision_model
from vision_runs import case_of

PICTURE = drawing(1, 90, 60)
FILM = [drawing(seed, 40, 30) for seed in range(4)]
GREEDY = {"temperature": 0, "max_tokens": 12}


class Site(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.asked += 1
        self.send_response(200)
        self.send_header("Content-Type", "text/html")
        self.end_headers()
        self.wfile.write(saved(PICTURE))


@pytest.fixture
def sites():
    """The router may fetch from the first. No URL here names any other host."""
    servers = [http.server.HTTPServer((host, 0), Site) for host in ("127.0.0.2", "127.0.0.1")]
    for server in servers:
        server.asked, server.url = 0, "http://{}:{}/a".format(*server.server_address)
        threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
    yield servers
    for server in servers:
        server.shutdown()
        server.server_close()


@pytest.fixture(scope="module")
def rig():
    flags = ["--kv-tokens=256", "--step-tokens=32", "--dtype=float32", "--host-cache-gb=0.01"]
    with run_rig(
        tiny_vision_model("qwen2_5_vl"), 2, flags, ["--split=always", "--media-networks=127.0.0.2"]
    ) as rig:
        rig.restart("prefill", "decode")
        yield rig


def chat(rig, messages, **fields):
    return rig.router.client.chat.completions.create(
        model="tiny", messages=messages, extra_body={"ignore_eos": True}, **GREEDY | fields
    )


def said(rig, *parts):
    """With its logprobs, which any change in the pixels moves."""
    [choice] = chat(rig, [{"role": "user", "content": list(parts)}], logprobs=True).choices
    return choice.message.content, pytest.approx([one.logprob for one in choice.logprobs.content], abs=1e-4)


def linked(url, kind="image_url"):
    return {"type": kind, kind: {"url": url}}


def test_a_picture_gives_one_answer_however_it_is_sent(rig, sites):
    text, logprobs = said(rig, part(PICTURE), part("What?"))
    exif = Image.Exif()
    exif[0x0112] = 3
    upside_down = saved(PICTURE.rotate(180), "WEBP", lossless=True, exif=exif)
    for url in (data_url(upside_down, "image/jpeg"), sites[0].url):
        assert said(rig, linked(url), part("What?")) == (text, logprobs.expected)
    assert said(rig, part(drawing(2, 90, 60)), part("What?"))[1].expected != logprobs
    assert rig.seen(rig.workers[1])["fetched_tokens"] > 0

    content = [{"type": "input_image", "image_url": sites[0].url}, {"type": "input_text", "text": "What?"}]
    asked = {"input": [{"role": "user", "content": content}], "max_output_tokens": 12, "temperature": 0}
    response = rig.router.client.responses.create(model="tiny", **asked, extra_body={"ignore_eos": True})
    assert response.output_text == text


def test_what_cannot_be_used_gets_400_with_its_cause(rig, sites):
    for messages, cause in (
        ([linked(sites[1].url)], "image 1 .* private, loopback or link-local"),
        (
            [linked(tiny_vision_model("qwen2_5_vl").joinpath("config.json").as_uri())],
            "local files are refused",
        ),
        ([part(PICTURE), linked(data_url(saved(PICTURE)[:99]))], "image 2 .* corrupt"),
        ([linked(data_url(saved(PICTURE)), "video_url")], "video 1 .* none of the formats"),
        ([part(PICTURE)] * 65, "over the limit of 64"),
        ([part(PICTURE)] * 5, "maximum context length"),
        ([part(PICTURE, detail="huge")], "detail"),
    ):
        with pytest.raises(openai.BadRequestError, match=cause):
            said(rig, *messages)
    assert sites[1].asked == 0
    # The template drops a system message's picture. A typed mark must not take its place.
    with pytest.raises(openai.BadRequestError, match="takes no image there"):
        chat(
            rig,
            [{"role": "system", "content": [part(PICTURE)]}, {"role": "user", "content": "<|image_pad|>"}],
        )
    assert rig.router.http.post("/tokenize", json={"messages": asking(PICTURE)}).status_code == 400
    assert chat(rig, asking("<|image_pad|><|video_pad|>" * 9)).usage.completion_tokens == 12


def test_pages_of_a_picture_come_back_from_the_host_tier(rig):
    prefill, messages = rig.workers[0], asking(drawing(20, 90, 60), "and a question")
    first = chat(rig, messages)
    other = chat(rig, asking(drawing(21, 90, 60), "and a question"))
    assert other.usage.prompt_tokens_details.cached_tokens == 0
    rig.complete(prompt=[7] * 250, max_tokens=2)  # takes every page of the device
    rig.wait_until_idle()
    before = rig.seen(prefill)["host_hit_tokens"]
    again = chat(rig, messages)
    assert again.choices[0].message.content == first.choices[0].message.content
    assert again.usage.prompt_tokens_details.cached_tokens == (first.usage.prompt_tokens - 1) // 16 * 16
    wait_until(lambda: rig.seen(prefill)["host_hit_tokens"] > before, 60, "a hit in the host tier")


def test_a_stream_with_a_picture_and_a_video_outlives_its_worker(rig):
    messages = asking("A", FILM, "and", PICTURE)
    whole = chat(rig, messages, max_tokens=30).choices[0].message.content
    rig.restart("mixed", "mixed")  # the survivor has no page, so it needs the pixels
    for worker in rig.workers:
        worker.brake.stop()
    call = Call(
        rig.router,
        "/v1/chat/completions",
        messages=messages,
        stream=True,
        ignore_eos=True,
        **GREEDY | {"max_tokens": 30},
    )
    [taker] = wait_until(lambda: [worker for worker in rig.workers if rig.seen(worker)["waiting"]])
    taker.brake.step(15)
    wait_until(lambda: rig.router.metric("running_requests") == 1, what="its first token")
    taker.signal(signal.SIGKILL)
    next(worker for worker in rig.workers if worker is not taker).brake.release()
    assert "".join(event["choices"][0]["delta"].get("content") or "" for event in call.rest()) == whole
    assert rig.router.metric("recoveries_total", cause="died") > 0


def test_clip_embeds_a_text_or_a_picture():
    folder = tiny_vision_model("clip")
    inputs = dict(transformers.CLIPImageProcessorPil.from_pretrained(folder)([PICTURE], return_tensors="pt"))
    inputs["input_ids"] = torch.tensor(
        [transformers.PreTrainedTokenizerFast.from_pretrained(folder).encode("a cat")]
    )
    with torch.no_grad():
        theirs = transformers.CLIPModel.from_pretrained(folder)(**inputs)
    with run_rig(folder, 1) as rig:
        rig.restart("mixed")
        embed = functools.partial(rig.router.http.post, "/v1/embeddings")
        for body, expected in (
            ({"input": "a cat"}, theirs.text_embeds),
            ({"messages": asking(PICTURE)}, theirs.image_embeds),
        ):
            [row] = embed(json=body).raise_for_status().json()["data"]
            np.testing.assert_allclose(row["embedding"], expected[0], atol=1e-5)
        assert "one image with nothing beside it" in embed(json={"messages": asking(PICTURE, "a")}).text
        assert "takes text in `input`" in embed(json={"messages": [{"role": "user", "content": "a"}]}).text
        for unended in ({"input": [5, 6, 7]}, {"input": "a cat", "add_special_tokens": False}):
            assert "lacks the end token" in embed(json=unended).text


def test_every_rank_of_a_cut_model_gets_the_pictures():
    case = case_of("qwen2_5_vl")
    asks = [case.ask("A", PICTURE, "and", FILM[0]), case.ask(FILM[1])]
    with nodes(case.folder, tp=2, pp=2) as worker:
        answer({worker.replicas()[0]: asks})
    case.check(asks[0], PICTURE, FILM[0])
    case.check(asks[1], FILM[1])
