"""Placement, admission and /admin, with a real router in front of two real workers."""

import json
import signal
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import openai
import pytest
from transformers import AutoTokenizer

from fake_runner import prompt_of
from fake_worker import Call
from rig import Listener, run_rig
from service import wait_until
from tiny_models import reference_tokens, tiny_model

pytestmark = pytest.mark.filterwarnings("ignore:deprecated")  # the client's word on /v1/completions

PAGE, ROWS, MAX_WAITING = 16, 2, 4
GREEDY = {"temperature": 0, "ignore_eos": True}


@pytest.fixture(scope="module")
def rig(tmp_path_factory):
    profiles = tmp_path_factory.mktemp("profiles")
    flags = ["--kv-tokens=1024", f"--max-running={ROWS}", "--dtype=float32", f"--profile-dir={profiles}"]
    with run_rig(tiny_model(), 2, flags, ["--split=always", f"--max-waiting={MAX_WAITING}"]) as rig:
        rig.profiles = profiles
        yield rig


@pytest.fixture(autouse=True)
def no_page_is_left_held(rig):
    yield
    rig.wait_until_idle()


def expected(prompt, count):
    tokens = reference_tokens(tiny_model(), prompt, count)
    return AutoTokenizer.from_pretrained(tiny_model()).decode(tokens, skip_special_tokens=True)


def check(rig, prompt, count=4, **fields):
    """Ask for a completion, compare it with transformers, and return its cached tokens."""
    text, cached = rig.complete(prompt=prompt, max_tokens=count, **GREEDY, **fields)
    assert text == expected(prompt, count)
    return cached


def holder_of(rig, pages):
    return wait_until(lambda: next((w for w in rig.workers if rig.seen(w)["indexed_pages"] >= pages), None))


def test_requests_follow_their_prefixes_within_a_salt_until_a_flush(rig):
    rig.restart("mixed", "mixed")
    one, two = prompt_of(200, 1, vocab=500), prompt_of(200, 2, vocab=500)
    assert [check(rig, prompt) for prompt in (one, two, two, one, one, two)] == [0, 0, 192, 192, 192, 192]
    for worker in rig.workers:
        rig.wait_for(worker, indexed_pages=12, fetched_tokens=0)
    assert [check(rig, one, cache_salt=salt) for salt in ("a", "b", "b", "a")] == [0, 0, 192, 192]

    flushed = rig.admin("cache/flush").raise_for_status().json()
    assert [worker["id"] for worker in flushed] == ["w0", "w1"]
    for worker in rig.workers:
        rig.wait_for(worker, indexed_pages=0)
    assert check(rig, one) == 0


def test_a_second_turn_reuses_the_first_turns_output_across_the_split(rig):
    rig.restart("prefill", "decode")
    prefill, decode = rig.workers
    first = prompt_of(40, vocab=500)
    check(rig, first, 200)
    rig.wait_for(decode, indexed_pages=239 // PAGE)
    second = first + reference_tokens(tiny_model(), first, 200) + prompt_of(30, vocab=500)
    assert check(rig, second) == 239 // PAGE * PAGE
    rig.wait_for(prefill, fetched_tokens=(239 // PAGE - 40 // PAGE) * PAGE)


def test_what_the_prefill_worker_refuses_is_computed_by_the_decode_worker_unless_it_is_invalid(rig):
    rig.restart("prefill", "decode")
    prefill, decode = rig.workers
    for seed, reason in enumerate([b"refused", b"full"]):
        prefill.brake.objection.value = reason
        assert check(rig, prompt_of(70, seed, vocab=500)) == 0
    assert rig.seen(decode)["fetched_tokens"] == 0
    prefill.brake.objection.value = b"invalid"
    answer = Call(rig.router)
    assert (answer.response.status, answer.json()["error"]["message"]) == (400, "the test objects")


def test_hot_prefixes_outlive_their_worker_and_warm_its_successor(rig):
    rig.restart("mixed", "mixed")
    prompt = prompt_of(200, vocab=500)
    assert [check(rig, prompt), check(rig, prompt)] == [0, 192]
    leaver = holder_of(rig, 12)
    [heir] = [worker for worker in rig.workers if worker is not leaver]
    leaver.signal(signal.SIGTERM)
    leaver.process.join(60)
    assert leaver.process.exitcode == 0
    assert check(rig, prompt) == 192

    leaver.start("mixed")
    rig.wait_for(leaver, state="ready", indexed_pages=12)
    heir.close()
    rig.wait_for(heir, state="dead")
    assert check(rig, prompt) == 192


def test_streams_are_finished_when_every_worker_is_terminated(rig):
    rig.restart("mixed", "mixed")
    prompts = [prompt_of(50, seed, vocab=500) for seed in range(2)]
    for worker in rig.workers:
        worker.brake.stop()
    clients = [Listener(rig.router, {"prompt": prompt, "max_tokens": 30} | GREEDY) for prompt in prompts]
    for worker in rig.workers:
        worker.brake.step(10)
    for worker in rig.workers:
        worker.signal(signal.SIGTERM)
    for worker in rig.workers:
        wait_until(lambda worker=worker: rig.seen(worker)["state"] != "ready")
    for worker in rig.workers:
        worker.brake.release()
    assert [client.text() for client in clients] == [expected(prompt, 30) for prompt in prompts]
    for worker in rig.workers:
        worker.process.join(60)
        assert worker.process.exitcode == 0


def test_ten_times_capacity_gets_429_at_once_and_the_rest_their_answers(rig):
    """The workers stand still until the last refusal has come, and then the prompts overfill both caches."""
    rig.restart("prefill", "decode")
    for worker in rig.workers:
        worker.brake.stop()
    bound = 2 * MAX_WAITING
    prompts = [prompt_of(600, seed, vocab=500) for seed in range(10 * bound)]

    def ask(prompt):
        try:
            ask = {"prompt": prompt, "max_tokens": 8, "temperature": 0, "extra_body": {"ignore_eos": True}}
            return rig.router.client.completions.create(model="tiny", **ask).choices[0].text
        except openai.RateLimitError as error:
            assert int(error.response.headers["retry-after"]) >= 1

    with ThreadPoolExecutor(len(prompts)) as threads:
        answers = [threads.submit(ask, prompt) for prompt in prompts]
        wait_until(lambda: sum(answer.done() for answer in answers) == 9 * bound)
        for worker in rig.workers:
            worker.brake.release()
    served = [(p, answer.result()) for p, answer in zip(prompts, answers, strict=True) if answer.result()]
    assert [text for _, text in served] == [expected(prompt, 8) for prompt, _ in served]
    assert len(served) == bound
    assert rig.router.metric("requests_total", status="429") == 9 * bound
    check(rig, prompts[0])


def test_an_urgent_request_passes_those_that_wait(rig):
    rig.restart("prefill", "mixed")
    worker = rig.workers[1]
    worker.brake.stop()
    calls = []
    for seed, priority in enumerate([0, 0, 0, 0, -1]):
        calls.append(Call(rig.router, prompt=prompt_of(20, seed), max_tokens=1, priority=priority))
        rig.wait_for(worker, waiting=len(calls))
    worker.brake.step()  # which has rows for two
    assert calls.pop().json()["usage"]["completion_tokens"] == 1
    rig.wait_for(worker, waiting=5 - ROWS)
    worker.brake.release()
    assert [call.json()["usage"]["completion_tokens"] for call in calls] == [1] * 4


def test_roles_change_in_the_same_processes(rig):
    rig.restart("mixed", "mixed")
    for worker, role in zip(rig.workers, ("prefill", "decode"), strict=True):
        assert rig.admin(f"workers/{worker.name}/role", role=role).json() == {"id": worker.name, "role": role}
        assert (rig.seen(worker)["role"], rig.seen(worker)["pid"]) == (role, worker.process.pid)
    check(rig, prompt_of(70, vocab=500))
    rig.wait_for(rig.workers[1], fetched_tokens=70)


def test_a_profile_covers_the_next_steps_of_a_live_worker(rig):
    rig.restart("prefill", "mixed")
    with ThreadPoolExecutor() as threads:
        profile = threads.submit(rig.admin, "profile", worker="w1", steps=3, shapes=True)
        wait_until(lambda: rig.complete(prompt=[1, 2], max_tokens=4, **GREEDY) and profile.done())
    [result] = profile.result().raise_for_status().json()
    assert (result["id"], result["steps"], Path(result["file"]).parent) == ("w1", 3, rig.profiles)
    events = json.loads(Path(result["file"]).read_text())["traceEvents"]
    assert any(event["name"].startswith("aten::") for event in events)


def test_a_bad_command_is_told_why(rig):
    rig.restart("mixed", "mixed")
    for path, body, status, cause in [
        ("workers/w0/role", '{"role": "boss"}', 400, "boss"),
        ("workers/w0/role", "", 400, "role"),
        ("workers/w9/role", '{"role": "mixed"}', 404, "w9"),
        ("cache/flush", '{"worker": 1}', 400, "`worker`"),
        ("cache/flush", "[]", 400, "JSON object"),
        ("profile", '{"steps": 99999999999999999999999}', 400, "out of range"),
        ("profile", '{"file": "elsewhere.json"}', 400, "file"),
    ]:
        answer = rig.router.http.post(f"/admin/{path}", content=body)
        assert (answer.status_code, cause in answer.json()["error"]["message"]) == (status, True), answer.text
