"""`tandem worker` as a process: its start, SIGTERM, and a source that dies."""

import socket
import subprocess
import sys
from contextlib import suppress

import pytest

from fake_runner import prompt_of
from rig import Worker
from service import wait_until
from tandem.config.errors import SETUP_EXIT_CODE
from tandem.protocol.messages import Resume
from tiny_models import reference_tokens, tiny_model
from worker_link import Link, Split

COMMAND = [sys.executable, "-m", "tandem", "worker"]


def loopback():
    """IPv6 where the machine has it: the other tests cover IPv4."""
    with suppress(OSError), socket.create_server(("::1", 0), family=socket.AF_INET6):
        return "::1"
    return "127.0.0.1"


def connect(host, port):
    with suppress(ConnectionError):
        return Link(port, host)


@pytest.fixture
def pair():
    host, workers, links = loopback(), [], []
    try:
        for role, step_tokens in (("prefill", 16), ("decode", 512)):
            workers.append(
                Worker(role, tiny_model(), ["--kv-tokens=2048", f"--step-tokens={step_tokens}"], host)
            )
            workers[-1].start(role)
        for worker in workers:
            links.append(link := wait_until(lambda port=worker.port: connect(host, port)))
            link.process, link.brake = worker.process, worker.brake
            link.wait(lambda link=link: link.statuses and link.statuses[-1].state == "ready")
        yield links
    finally:
        for worker in workers:
            worker.close()


def test_a_split_survives_its_source_and_sigterm_finishes_the_stream(pair):
    prefill, decode = pair
    short, long = prompt_of(21, vocab=500), prompt_of(100, vocab=500)
    split = Split(prefill, decode, short, 6)
    assert split.result() == reference_tokens(tiny_model(), short, 6)
    assert split.reused == (0, 21)

    prefill.brake.stop()
    split = Split(prefill, decode, long, 6)
    prefill.brake.step(2)
    decode.wait(lambda: decode.fetched_tokens > 21)
    prefill.process.kill()
    wait_until(lambda: decode.metric("failed_transfers_total") == 1)
    decode.wait_for_free_pages()

    decode.process.terminate()
    decode.wait(lambda: decode.statuses[-1].state == "draining")
    decode.result(late := decode.submit(short, 1))
    assert decode.ended[late].reason == "refused"
    decode.send(Resume(split.decode_id, None))
    assert decode.result(split.decode_id) == reference_tokens(tiny_model(), long, 6)
    assert 0 < split.reused[1] < len(long)
    decode.process.join(60)
    assert decode.process.exitcode == 0


def test_a_port_in_use_is_one_clear_message():
    with socket.create_server(("127.0.0.1", 0)) as taken:
        flag = f"--port={taken.getsockname()[1]}"
        result = subprocess.run([*COMMAND, "model", flag], capture_output=True, text=True)
    assert result.returncode == SETUP_EXIT_CODE
    assert "cannot listen on 127.0.0.1" in result.stderr.splitlines()[-1]
