"""Options and weight updates through a real router and two real workers, split, and across a death."""

import re
import shutil
import signal
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from safetensors.torch import load_file, save

from fake_runner import prompt_of
from option_runs import trained
from rig import FAULTS, run_rig
from service import wait_until
from tandem.protocol.commands import call
from tiny_models import reference_model, reference_tokens, tiny_model

pytestmark = pytest.mark.filterwarnings("ignore:deprecated")  # the client's word on /v1/completions

STEP = 32
PROMPT = prompt_of(3 * STEP + 5, vocab=500)


@pytest.fixture(scope="module")
def rig():
    flags = ["--kv-tokens=1024", f"--step-tokens={STEP}", "--dtype=float32"]
    with run_rig(tiny_model(), 2, flags, ["--split=always"]) as rig:
        yield rig


def generate(rig, **sampling):
    body = {"input_ids": PROMPT, "sampling_params": {"max_new_tokens": 12, "temperature": 0} | sampling}
    body |= {"return_logprob": True, "logprob_start_len": 0, "return_hidden_states": True}
    return rig.router.http.post("/generate", json=body).raise_for_status().json()


def check_rows(answer, model):
    meta, tokens = answer["meta_info"], PROMPT + answer["output_ids"]
    with torch.no_grad():
        exact = reference_model(str(model))(torch.tensor([tokens[:-1]]), output_hidden_states=True)
    listed = meta["input_token_logprobs"][1:] + meta["output_token_logprobs"]
    assert [token for _, token, _ in listed] == tokens[1:]
    logprobs = exact.logits[0].log_softmax(1)[range(len(listed)), tokens[1:]]
    torch.testing.assert_close(torch.tensor([row[0] for row in listed]), logprobs, atol=2e-4, rtol=0)
    of_prompt, *of_output = meta["hidden_states"]
    states = torch.tensor(of_prompt + of_output)
    torch.testing.assert_close(states, exact.hidden_states[-1][0], atol=2e-4, rtol=0)


@pytest.mark.parametrize(("victim", "steps"), [(None, 0), (0, 2), (1, 5)], ids=["split", "prefill", "decode"])
def test_rows_and_grammar_survive(rig, victim, steps):
    rig.restart("prefill", "decode")
    worker = None if victim is None else rig.workers[victim]
    if worker:
        worker.brake.stop()
    with ThreadPoolExecutor(1) as client:
        coming = client.submit(generate, rig, regex="[a-f]{4}-[0-9]{4}")
        if worker:
            worker.brake.step(steps + 1)  # the last one proves that those before it have been reported
            worker.signal(signal.SIGKILL)
        answer = coming.result()

    assert re.fullmatch("[a-f]{4}-[0-9]{4}", answer["text"])
    check_rows(answer, tiny_model())
    if worker is None:
        assert rig.seen(rig.workers[1])["fetched_tokens"] == len(PROMPT)


@pytest.mark.parametrize("fault", ["killed", "terminated"])
def test_choices_with_a_grammar_and_logprobs_outlive_their_worker(rig, fault):
    def run():
        fields = {"model": "tiny", "prompt": PROMPT, "n": 3, "seed": 5, "logprobs": 1, "max_tokens": 50}
        texts, logprobs = [""] * 3, [[], [], []]
        for chunk in rig.router.client.completions.create(
            **fields, presence_penalty=1, stream=True, extra_body={"regex": "(a[0-9]){20}"}
        ):
            [choice] = chunk.choices
            texts[choice.index] += choice.text
            logprobs[choice.index] += choice.logprobs.token_logprobs
        return texts, logprobs

    rig.restart("prefill", "decode")
    decode, cause = rig.workers[1], "died" if fault == "killed" else "drained"
    calm, moved = run(), rig.router.metric("recoveries_total", cause=cause)
    rig.wait_until_idle()
    decode.brake.stop()
    with ThreadPoolExecutor(1) as client:
        coming = client.submit(run)
        wait_until(lambda: rig.router.metric("running_requests") == 3)
        decode.brake.step(10)
        decode.signal(FAULTS[fault])
        disturbed = coming.result()
    assert calm[0] == disturbed[0] and len(set(calm[0])) == 3
    assert all(re.fullmatch("(a[0-9]){20}", text) for text in calm[0])
    torch.testing.assert_close(torch.tensor(disturbed[1]), torch.tensor(calm[1]), atol=2e-4, rtol=0)
    assert rig.router.metric("recoveries_total", cause=cause) == moved + 3


def test_weights_change_on_every_worker_or_on_none(rig, tmp_path):
    old, new = tiny_model(), trained(tmp_path / "new", tiny_model())
    rig.restart("prefill", "decode")

    def versions():
        return {worker["weights"] for worker in rig.router.http.get("/admin/weights").json()}

    def post(route, path):
        return rig.router.http.post(f"/admin/{route}", json={"path": path})

    def send(body):
        headers = {"content-type": "application/octet-stream"}
        return rig.router.http.post("/admin/weights", content=body, headers=headers)

    def serves(model):
        fetched = rig.seen(rig.workers[1])["fetched_tokens"]
        answer = generate(rig, ignore_eos=True)
        assert answer["output_ids"] == reference_tokens(model, PROMPT, 12)
        check_rows(answer, model)
        return rig.seen(rig.workers[1])["fetched_tokens"] - fetched

    [first] = versions()
    assert serves(old) == len(PROMPT)
    for refused in (
        send(b"\x80\x04N."),
        send(b""),
        rig.admin("weights"),
        post("weights", "/nowhere"),
    ):
        assert refused.status_code in (400, 409) and "no weights were changed" in refused.text

    rig.admin("memory/release").raise_for_status()
    assert rig.admin("resume").status_code == 409
    post("weights", str(new)).raise_for_status()
    rig.admin("memory/retake").raise_for_status()
    assert not any(worker["paused"] for worker in rig.admin("resume").json())
    assert serves(new) == len(PROMPT)
    post("weights/save", str(tmp_path / "saved")).raise_for_status()

    tensors = load_file(old / "model.safetensors")
    assert all(worker["paused"] for worker in rig.admin("pause").json())
    send(save(tensors)).raise_for_status()
    rig.admin("resume").raise_for_status()
    assert serves(old) == len(PROMPT)

    # One worker is busy with another's update, so the other, which would take this one, must not.
    [before] = versions()
    assert not call(
        "127.0.0.1", rig.workers[1].port, "weights.append", {"update": "x", "data": b"0"}, 60
    ).error
    assert "another update" in post("weights", str(new)).text
    assert versions() == {before}
    call("127.0.0.1", rig.workers[1].port, "weights.discard", {"update": "x"}, 60)
    post("weights", str(tmp_path / "saved")).raise_for_status()
    assert serves(new) == len(PROMPT)
    assert len(versions()) == 1 and not versions() & {first, before}

    rig.workers[0].close()
    rig.wait_for(rig.workers[0], state="dead")
    assert "not every worker is loaded" in post("weights", str(old)).text

    rig.workers[0].start("prefill")  # with the old weights, until it has read the last update's folder
    rig.wait_until_ready()
    assert len(versions()) == 1 and serves(new) > 0

    post("weights", str(folder := shutil.copytree(new, tmp_path / "latest"))).raise_for_status()
    shutil.copy(old / "model.safetensors", folder)
    rig.workers[0].start("prefill")
    wait_until(lambda: "has changed since the other workers read it" in rig.router.log())
    assert rig.seen(rig.workers[0])["state"] == "outdated" and serves(new) == 0
    norm = "model.norm.weight"
    assert "would end up with different weights" in send(save({norm: tensors[norm]})).text
    post("weights", str(old)).raise_for_status()
    rig.wait_until_ready()
    assert serves(old) == len(PROMPT)
