"""`tandem serve` and `tandem status`, with real routers and workers."""

import json
import os
import pty
import shutil
import signal
import socket
import subprocess
import sys

import openai
import psutil
import pytest

from service import TANDEM, free_port, launch, printed_request, serve, wait_until
from tandem_operator.local.ports import LOOPBACK, reserve
from tiny_models import tiny_model

NAME = """it's "$HOME" `id` [b]é\\"""


@pytest.fixture(scope="module")
def service(tmp_path_factory):
    folder = tmp_path_factory.mktemp("serve")
    (folder / "tokenizers.py").write_text("raise SystemExit('imported from the current folder')")
    shutil.copytree(tiny_model(), folder / "-my model")
    spec = {"model": "-my model", "prefill": {}, "decode": {"minReplicas": 3}, "router": {"split": "always"}}
    (folder / "service.yaml").write_text(json.dumps({"kind": "InferenceService", "spec": spec}), "utf-16")
    flags = ["--decode=1", "--device=cpu", "--max-model-len=128", f"--served-model-name={NAME}"]
    with serve("--file=service.yaml", *flags, cwd=folder) as service:
        yield service
        processes = family(service)
        service.process.kill()
        wait_until_gone(processes)


def tandem(*arguments):
    return subprocess.run([*TANDEM, *map(str, arguments)], capture_output=True, text=True, timeout=240)


def family(service):
    return psutil.Process(service.process.pid).children(recursive=True)


def wait_until_gone(processes):
    def gone(process):
        try:
            return process.status() == psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return True

    assert processes
    wait_until(lambda: all(map(gone, processes)), timeout=60, what="the service's processes to end")


def test_the_file_and_the_flags_reach_the_workers(service):
    assert sorted(worker["id"] for worker in service.workers()) == ["decode-0", "prefill-0"]
    service.client.completions.create(model=NAME, prompt=[7] * 40, max_tokens=2)
    wait_until(lambda: sum(worker["fetched_tokens"] for worker in service.workers()))
    with pytest.raises(openai.BadRequestError, match="128"):
        service.client.completions.create(model=NAME, prompt=[7] * 130, max_tokens=2)


def test_the_printed_request_works_in_a_shell(service):
    answer = printed_request(service)
    assert (answer["model"], answer["object"]) == (NAME, "chat.completion")


def test_progress_is_plain_lines_in_a_file(service):
    wait_until(lambda: "Serving" in service.log())
    assert "[decode-0] importing torch\n" in service.log()
    assert service.log().count("[decode-0] ready\n") == 1
    assert "\x1b" not in service.log()


def test_workers_take_requests_on_loopback_only(service):
    for worker in service.workers():
        process = psutil.Process(worker["pid"])
        (port,) = (int(word[7:]) for word in process.cmdline() if word.startswith("--port="))
        listening = [c.laddr for c in process.net_connections() if c.status == psutil.CONN_LISTEN]
        assert [address.ip for address in listening if address.port == port] == [LOOPBACK]


def test_status_shows_health_and_workers(service):
    workers = service.workers()
    table = tandem("status", f"{service.url}/v1/")
    assert table.returncode == 0
    assert f"{service.url} is healthy: 2 of 2 workers ready." in table.stdout
    rows = [line.split()[:4] for line in table.stdout.splitlines()]
    assert all([w["id"], w["role"], "ready", str(w["pid"])] in rows for w in workers)
    status = json.loads(tandem("status", service.url.removeprefix("http://"), "--json").stdout)
    assert status["healthy"] is True
    assert [worker["pid"] for worker in status["workers"]] == [worker["pid"] for worker in workers]


def test_status_says_when_nothing_answers(service):
    with reserve(LOOPBACK) as silent:
        result = tandem("status", f"{LOOPBACK}:{silent.getsockname()[1]}")
    assert result.returncode == 78
    assert result.stderr.startswith("tandem: error: no service answers at")
    assert "is that a Tandem service?" in tandem("status", f"{service.url}/elsewhere").stderr


def test_dead_processes_come_back_on_their_ports(service):
    wait_until(lambda: "Ctrl-C" in service.log())  # the supervisor too has seen them ready
    before = {worker["id"]: psutil.Process(worker["pid"]) for worker in service.workers()}
    (router,) = (process for process in family(service) if "router" in process.cmdline())
    command = before["decode-0"].cmdline()
    before["decode-0"].kill()
    router.kill()
    wait_until_gone([router, before["decode-0"]])
    wait_until(service.healthy, timeout=240)
    after = {worker["id"]: psutil.Process(worker["pid"]) for worker in service.workers()}
    assert after["prefill-0"] == before["prefill-0"]
    assert after["decode-0"] != before["decode-0"]
    assert after["decode-0"].cmdline() == [*command[:-2], "--restarted", *command[-2:]]
    assert "[decode-0] was ended by signal 9 (Killed); restarting it" in service.log()
    service.client.completions.create(model=NAME, prompt=[9] * 40, max_tokens=2)
    wait_until(lambda: any(w["fetched_tokens"] for w in service.workers() if w["id"] == "decode-0"))


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGKILL])
def test_a_signal_while_loading_leaves_no_process(number):
    with launch(tiny_model(), command=["env", "--default-signal", *TANDEM, "serve"]) as service:
        wait_until(lambda: "importing torch" in service.log())
        processes = family(service)
        service.process.send_signal(number)
        assert service.process.wait(60) == (-number if number == signal.SIGKILL else 0)
        wait_until_gone(processes)
        assert "Traceback" not in service.log()


def test_an_open_stream_is_not_cut_by_sigterm():
    with serve(tiny_model()) as service:
        processes = family(service)
        stream = service.client.chat.completions.create(
            model=service.model,
            messages=[{"role": "user", "content": "Hi"}],
            max_tokens=40,
            stream=True,
            extra_body={"ignore_eos": True},
        )
        next(stream)
        service.process.terminate()
        assert list(stream)[-1].choices[0].finish_reason == "length"
        assert service.process.wait(60) == 0
        wait_until_gone(processes)


def test_a_terminal_shows_progress_then_a_request_that_suits_a_base_model(tmp_path):
    model = shutil.copytree(tiny_model(), tmp_path / "base")
    (model / "chat_template.jinja").unlink()
    ours, theirs = pty.openpty()
    command = [*TANDEM, "serve", model, "--port=0"]
    with subprocess.Popen(
        command, stdout=theirs, stderr=theirs, env=os.environ | {"TERM": "xterm"}
    ) as process:
        os.close(theirs)
        try:
            screen = b""
            while b"Ctrl-C" not in screen:
                screen += os.read(ours, 4096)
            text = screen.decode().replace("\r", "")
            request = text[text.index("curl ") : text.index("Ctrl-C")]
            answer = subprocess.check_output(request, shell=True, env={"PATH": os.environ["PATH"]})
            processes = psutil.Process(process.pid).children(recursive=True)
        finally:
            os.close(ours)  # as a closed window does: nothing more can be printed
            process.terminate()
    assert "importing torch" in text
    assert text.rindex("\x1b[?25h") > text.rindex("\x1b[?25l"), "the cursor is shown again"
    assert json.loads(answer)["object"] == "text_completion"
    assert process.returncode == 0
    wait_until_gone(processes)


def assert_one_error(result, words):
    assert result.returncode == 78, result.stderr
    assert result.stderr.count("tandem: error:") == 1
    assert words in result.stderr.splitlines()[-1]
    assert "Traceback" not in result.stderr


def test_a_missing_model_is_one_message(tmp_path):
    result = tandem("serve", tmp_path / "absent", "--workers=2", "--port=0")
    assert_one_error(result, "absent' does not exist")


def test_an_unsupported_architecture_is_one_message(tmp_path):
    model = shutil.copytree(tiny_model(), tmp_path / "odd")
    config = json.loads((model / "config.json").read_text())
    (model / "config.json").write_text(json.dumps(config | {"model_type": "rwkv", "architectures": ["Rwkv"]}))
    assert_one_error(tandem("serve", model, "--port=0"), "not supported")


def test_too_little_memory_is_one_message():
    assert_one_error(tandem("serve", tiny_model(), f"--kv-tokens={10**12}", "--port=0"), "GiB")


def test_a_port_in_use_is_one_message():
    port = free_port()
    with socket.create_server((LOOPBACK, port)):
        result = tandem("serve", tiny_model(), f"--port={port}")
    assert_one_error(result, f"port {port} is in use")
    assert len(result.stderr.splitlines()) == 1


def test_the_supervisor_imports_nothing_heavy():
    code = "import sys, tandem_operator.local.command, tandem_operator.local.supervisor; print(*sys.modules)"
    modules = set(subprocess.check_output([sys.executable, "-c", code], text=True).split())
    assert "tandem_operator.plan" in modules
    assert not modules & {"torch", "transformers", "kopf", "kubernetes", "aiohttp", "rich", "yaml", "numpy"}
