"""Commands to a live worker, its bounded queue, and what happens when its loop is stuck."""

import json
import pickle
import urllib.error
from array import array
from pathlib import Path

import pytest
import torch

from fake_runner import FakeRunner, expected, prompt_of
from service import wait_until
from tandem.config.engine import EngineSettings
from tandem.protocol.commands import NoArguments, call
from tandem.protocol.messages import Resume, Submit
from tandem.worker import loop
from tandem.worker.command_runner import STILL
from tandem.worker.commands import COMMANDS
from worker_link import ask, ids, running, tiered


class TorchRunner(FakeRunner):
    """Each step makes one call that a profiler can see."""

    def __init__(self, device="cpu"):
        super().__init__()
        self.device = device

    @property
    def pages(self):
        return super().pages.to(self.device)

    def launch(self, step):
        torch.ones(7, device=self.device).cumsum(0)
        return super().launch(step)


@pytest.fixture(scope="module")
def link():
    with running(FakeRunner()) as link:
        yield link


@pytest.mark.parametrize(
    ("name", "arguments", "cause"),
    [
        ("reboot", {}, "no such command"),
        ("role", {}, "role"),
        ("role", {"role": "leader"}, "leader"),
        ("flush", {"tier": "host"}, "tier"),
        ("profile", {"steps": 0}, "steps"),
        ("profile", {"file": "../elsewhere"}, "file"),
    ],
)
def test_a_wrong_command_is_told_why(link, name, arguments, cause):
    reply = call(link.host, link.port, name, arguments, 60)
    assert reply.invalid and cause in reply.error


def test_a_role_changes_with_no_router_and_the_cache_stays(link):
    ask(link, prompt_of(9))
    assert call(link.host, link.port, "role", {"role": "prefill"}, 60).result == {"role": "prefill"}
    link.wait(lambda: link.statuses[-1].role == "prefill")
    assert json.loads(link.get("/status"))["role"] == "prefill"
    assert ask(link, prompt_of(9)) == (8, 0)


def test_a_command_can_wait_for_stillness_and_fail_with_no_harm_to_a_stream(monkeypatch):
    def look(loop, _):
        seen.append(len(runner.pending))
        yield STILL
        seen.append(len(runner.pending))
        raise RuntimeError("a bug")

    seen = []
    monkeypatch.setitem(COMMANDS, "look", (NoArguments, look))
    with running(runner := FakeRunner().gate()) as link:
        id = link.submit([1], 200)
        wait_until(lambda: len(runner.pending) == 2)
        command = link.start_command("look")
        link.release_steps()
        assert link.reply(command).error == "RuntimeError: a bug" and seen[0] > seen[1] == 0
        assert link.result(id) == expected([1], 200)


def test_a_flush_does_not_disturb_a_running_request():
    with running(runner := FakeRunner().gate()) as link:
        id = link.submit(prompt_of(20), 30)
        wait_until(lambda: runner.pending)
        command = link.start_command("flush")
        link.release_steps()
        assert link.reply(command).result == {"pages": 5}
        assert link.result(id) == expected(prompt_of(20), 30)
        assert ask(link, prompt_of(20)) == (0, 0)


def test_a_vacated_pool_may_be_overwritten(monkeypatch):
    def wipe(loop, _):
        loop.paused = True
        yield from loop.vacate_pool()
        loop.runner.memory[:] = -1
        loop.scheduler.pool.flush()
        loop.paused = False
        return {}

    monkeypatch.setitem(COMMANDS, "wipe", (NoArguments, wipe))
    with tiered(pages=64) as link, running(FakeRunner()) as prefill:
        [first] = prefill.result(prefill.submit(prompt_of(9), 1, lease="read"))
        fetched = link.submit(prompt_of(9), 5, source=prefill.source("read"))
        link.wait(lambda: link.fetched_tokens)
        link.result(link.submit(prompt_of(10), 1, lease="unread"))
        link.loop.runner.gate().allowed.release(5)
        decoding = link.submit(prompt_of(11), 100)
        link.wait(lambda: len(link.tokens[decoding]) == 5)
        command = link.start_command("wipe")
        link.release_steps()
        assert link.reply(command).error == ""
        link.send(Resume(fetched, first))
        assert link.result(decoding) == expected(prompt_of(11), 100)
        assert [first, *link.result(fetched)] == expected(prompt_of(9), 5)


def profiled(link, **arguments):
    command = link.start_command("profile", **arguments)
    assert "already" in link.command("profile").error
    link.result(link.submit([1], 50))
    reply = link.reply(command)
    assert reply.error == ""
    return reply.result


def test_a_trace_holds_the_next_steps_and_goes_to_the_configured_folder(link, tmp_path):
    assert "--profile-dir" in link.command("profile").error
    with running(TorchRunner(), settings=EngineSettings(profile_dir=str(tmp_path / "new"))) as link:
        for details in (False, True):
            result = profiled(link, steps=4, stacks=details, shapes=details)
            assert result["steps"] == 4 and Path(result["file"]).parent == tmp_path / "new"
            events = json.loads(Path(result["file"]).read_text())["traceEvents"]
            calls = [event for event in events if event["name"] == "aten::cumsum"]
            assert ["Input Dims" in event["args"] for event in calls] == [details] * 4
            assert any("launch" in event["name"] for event in events) == details
        assert link.command("profile", seconds=0.01).result["steps"] == 0
        assert "needs a GPU" in link.command("profile", kind="memory").error


@pytest.mark.gpu
def test_a_memory_snapshot_and_a_range_for_nsight(tmp_path):
    with running(TorchRunner("cuda"), settings=EngineSettings(profile_dir=str(tmp_path))) as link:
        snapshot = pickle.loads(Path(profiled(link, kind="memory", steps=3)["file"]).read_bytes())
        assert snapshot["segments"] and any(snapshot["device_traces"])
        assert profiled(link, kind="nsight", steps=3) == {"steps": 3}


def test_a_full_queue_refuses_new_requests_but_not_a_stream_that_has_begun(monkeypatch):
    monkeypatch.setattr(loop, "MAX_WAITING", 2)
    with running(FakeRunner()) as link:
        link.loop.paused = True
        *queued, refused = [link.submit([token], 3) for token in range(3)]
        link.send(moved := Submit(next(ids), array("i", [7, *expected([7], 1)]).tobytes(), 1, 3))
        assert link.result(refused) == [] and link.ended[refused].reason == "full"
        link.resume()
        assert [link.result(id) for id in queued] == [expected([0], 3), expected([1], 3)]
        assert link.result(moved.id) == expected([7], 3)[1:]


@pytest.mark.parametrize(("tokens", "command"), [(5, None), (1, None), (1, "waits")])
def test_a_stuck_loop_fails_the_liveness_probe(monkeypatch, tokens, command):
    """With one step in flight the loop goes on turning, and a command may wait for that step."""
    monkeypatch.setitem(COMMANDS, "waits", (NoArguments, lambda *_: (yield STILL) or {}))
    with running(runner := FakeRunner().gate()) as link:
        link.submit([1], tokens)
        wait_until(lambda: len(runner.pending) == min(tokens, 2))
        if command:
            link.start_command(command)
            wait_until(lambda: link.loop.commands.holds_steps)
        assert link.get("/live") == "live\n"
        monkeypatch.setattr(loop, "STUCK_SECONDS", 0.2)
        wait_until(lambda: link.loop.stuck)
        with pytest.raises(urllib.error.HTTPError, match="503"):
            link.get("/live")
