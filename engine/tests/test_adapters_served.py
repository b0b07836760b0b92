"""Adapters behind a real router, on real workers, and across the ranks of one."""

import asyncio
import shutil
import signal

import aiohttp
import psutil
import pytest
from transformers import AutoTokenizer

from fake_runner import prompt_of
from option_runs import check, one_thread  # noqa: F401
from peft_adapters import KINDS, asks_for, save_adapter
from rank_processes import answer, nodes, status_of
from rig import Listener, run_rig
from service import serve, wait_until
from tandem.protocol.adapters import Adapter, Named
from tandem.protocol.commands import call
from tandem_operator.kubernetes import adapters, ranks
from tiny_models import reference_tokens, tiny_model

PROMPT, NEW = prompt_of(40, vocab=500), 12


@pytest.fixture(scope="module")
def tuned(tmp_path_factory):
    return {
        kind: save_adapter(tiny_model(), tmp_path_factory.mktemp("lora"), **KINDS[kind])
        for kind in ("all", "some", "uneven")
    }


@pytest.fixture(scope="module")
def rig(tuned):
    flags = ["--kv-tokens=2048", "--dtype=float32", f"--lora=first={tuned['uneven'].path}"]
    with run_rig(tiny_model(), 2, flags, ["--split=always"]) as rig:
        rig.restart("prefill", "decode")
        yield rig


def body(model):
    return {"model": model, "prompt": PROMPT, "max_tokens": NEW, "temperature": 0, "ignore_eos": True}


def text_of(model):
    tokens, decode = reference_tokens(model, PROMPT, NEW), AutoTokenizer.from_pretrained(tiny_model()).decode
    return decode(tokens, skip_special_tokens=True)


def listed(rig):
    return [card["id"] for card in rig.router.http.get("/v1/models").json()["data"]]


def load(rig, name, path):
    return rig.router.http.post("/admin/adapters", json={"name": name, "path": str(path)})


def unload(rig, name):
    return rig.router.http.delete(f"/admin/adapters/{name}")


def test_a_request_picks_its_adapter_and_is_split(rig, tuned):
    assert listed(rig) == ["tiny", "first"]
    assert rig.router.http.get("/v1/models/first").json()["parent"] == "tiny"
    assert rig.complete(**body("tiny")) == (text_of(tiny_model()), 0)
    fetched = rig.seen(rig.workers[1])["fetched_tokens"]
    assert rig.complete(**body("first")) == (text_of(tuned["uneven"].merged), 0)
    wait_until(lambda: rig.seen(rig.workers[1])["fetched_tokens"] > max(fetched, len(PROMPT)))
    [shown] = rig.router.http.get("/admin/adapters").json()
    assert (shown["path"], shown["on_device"]) == (str(tuned["uneven"].path), ["w0", "w1"])

    short = {"model": "first", "temperature": 0}
    chat = short | {"messages": [{"role": "user", "content": "hi"}], "max_tokens": 16}
    chats = [
        rig.router.http.post("/v1/chat/completions", json=chat | {"model": m}).json() for m in listed(rig)
    ]
    assert [one["model"] for one in chats] == ["tiny", "first"]
    base, own = (one["choices"][0]["message"]["content"] for one in chats)
    response = rig.router.http.post("/v1/responses", json=short | {"input": "hi", "max_output_tokens": 16})
    assert response.json()["model"] == "first"
    assert response.json()["output"][0]["content"][0]["text"] == own != base


def test_a_name_that_is_loaded_again_shares_no_page_with_its_past(rig, tuned, tmp_path):
    for kind in ("all", "some"):
        shutil.copytree(tuned[kind].path, tmp_path, dirs_exist_ok=True)
        load(rig, "team/next é", tmp_path).raise_for_status()
        assert rig.complete(**body("team/next é")) == (text_of(tuned[kind].merged), 0)
        assert rig.complete(**body("team/next é"))[1] == 32
    unload(rig, "team/next é").raise_for_status()
    assert rig.router.http.post("/v1/completions", json=body("team/next é")).status_code == 404
    assert unload(rig, "team/next é").status_code == 404


def test_a_refused_adapter_leaves_the_old_one_serving(rig, tuned, tmp_path):
    broken = shutil.copytree(tuned["all"].path, tmp_path / "broken")
    (broken / "adapter_model.safetensors").write_bytes(b"\x08")
    refusal = load(rig, "first", broken)
    assert refusal.status_code == 409 and "not a whole safetensors file" in refusal.text
    assert load(rig, "first", "/no\0where").status_code == 409
    for name in ("tiny", "", "a\nb", 7):
        assert load(rig, name, tuned["all"].path).status_code == 400
    assert listed(rig) == ["tiny", "first"]
    assert rig.complete(**body("first"))[0] == text_of(tuned["uneven"].merged)


def test_a_router_with_no_worker_holds_a_request_until_its_adapter_is_named(tuned):
    """As when it has restarted beside a service that sleeps, whose worker the operator tells afterwards."""
    with run_rig(tiny_model(), 1, ["--kv-tokens=2048", "--dtype=float32", "--lora-slots=1"]) as rig:
        listener = Listener(rig.router, body("late"))
        wait_until(lambda: rig.router.metric("waiting_requests") == 1)
        rig.restart("mixed")
        load(rig, "late", tuned["some"].path).raise_for_status()
        assert listener.text() == text_of(tuned["some"].merged)
        assert rig.router.http.post("/v1/completions", json=body("other")).status_code == 404


def test_a_request_for_an_adapter_that_no_worker_can_read_fails_without_retries(rig):
    def tell(since, adapter):
        names = {"names": {"lost": Named(since, adapter)}}
        assert not call("127.0.0.1", rig.workers[0].port, "adapters.name", names, 120).error
        wait_until(lambda: ("lost" in listed(rig)) == bool(adapter))

    tell(1, Adapter("0" * 32, "/nowhere"))  # as a worker that has restarted is told of a deleted folder
    before = rig.router.metric("recoveries_total", cause="refused")
    refusal = rig.router.http.post("/v1/completions", json=body("lost"))
    tell(2, None)
    assert refusal.status_code == 503 and "cannot read the adapter: '/nowhere'" in refusal.text
    assert rig.router.metric("recoveries_total", cause="refused") - before <= 3
    rig.wait_until_idle()


def test_the_operator_keeps_a_specs_adapters_and_leaves_others_alone(rig, tuned, monkeypatch):
    async def one_round(wanted):
        found = []
        async with aiohttp.ClientSession() as session:
            for worker in rig.workers:
                monkeypatch.setattr(ranks, "PORT", worker.port)
                found += await ranks.find(session, {"status": {"podIP": "127.0.0.1"}, "metadata": {}}, "")
        return await adapters.hold(wanted, found, "")

    def served_from():
        return {one["name"]: one["path"] for one in rig.router.http.get("/admin/adapters").json()}

    for kind in ("all", "some"):
        path = str(tuned[kind].path)
        trouble = asyncio.run(one_round({"bad": "/nowhere", "spec": path}))
        assert trouble.startswith("adapter bad: '/nowhere' is not") and "adapter spec" not in trouble
        wait_until(lambda path=path: served_from().get("spec") == path)
        assert rig.complete(**body("spec"))[0] == text_of(tuned[kind].merged)
    names = status_of(rig.workers[0].port)["adapters"]
    assert not asyncio.run(one_round({"spec": path})) and status_of(rig.workers[0].port)["adapters"] == names
    assert not asyncio.run(one_round({}))
    wait_until(lambda: listed(rig) == ["tiny", "first"])


def test_a_stream_outlives_its_adapter_and_its_worker_and_a_new_worker_catches_up(rig, tuned, tmp_path):
    load(rig, "brief", shutil.copytree(tuned["some"].path, tmp_path / "brief")).raise_for_status()
    load(rig, "lasting", tuned["all"].path).raise_for_status()
    prefill, decode = rig.workers
    rig.wait_until_idle()
    decode.brake.stop()
    listener = Listener(rig.router, body("brief"))
    decode.brake.step(3)
    for name in ("brief", "first"):
        unload(rig, name).raise_for_status()
    shutil.rmtree(tmp_path / "brief")
    decode.brake.step(3)
    decode.signal(signal.SIGKILL)
    assert listener.text() == text_of(tuned["some"].merged)

    prefill.close()
    decode.start("decode")  # with the flag for "first", and no word of "lasting"
    rig.wait_for(decode, state="ready", pid=decode.process.pid)
    assert listed(rig) == ["tiny", "lasting"]
    assert rig.complete(**body("lasting"))[0] == text_of(tuned["all"].merged)
    wait_until(lambda: "lasting" in status_of(decode.port)["adapters"])  # for the next router to learn


def test_tensor_and_pipeline_ranks_each_take_their_share(tuned):
    with nodes(tiny_model(), tp=2, pp=2, lora_slots=2, lora_rank=20) as worker:
        [port] = worker.replicas()
        assert "folder" in call("127.0.0.1", port, "adapters.read", {"path": "nowhere"}, 120).error
        asks = {tiny_model(): asks_for(None)}
        for path, merged in tuned.values():
            digest = call("127.0.0.1", port, "adapters.read", {"path": str(path)}, 120).result["digest"]
            asks[merged] = asks_for(Adapter(digest, str(path)))
        answer({port: [ask for some in asks.values() for ask in some]})
    for model, some in asks.items():
        for ask in some:
            check(model, ask)


def test_a_worker_comes_back_though_the_folder_of_its_flag_has_gone(tuned, tmp_path):
    folder = shutil.copytree(tuned["all"].path, tmp_path / "gone")
    with serve(tiny_model(), "--kv-tokens=512", "--dtype=float32", f"--lora=gone={folder}") as service:
        wait_until(lambda: "Ctrl-C" in service.log())  # the supervisor too has seen it ready
        shutil.rmtree(folder)
        [worker] = [p for p in psutil.Process(service.process.pid).children() if "worker" in p.cmdline()]
        worker.kill()
        wait_until(lambda: "going on without --lora gone" in service.log())
        wait_until(service.healthy)
        answer = service.client.completions.create(
            model=service.model, prompt=PROMPT, max_tokens=NEW, temperature=0, extra_body={"ignore_eos": True}
        )
        assert answer.choices[0].text == text_of(tiny_model())
