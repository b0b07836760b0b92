"""`tandem router` as a process: starting, health, discovery, its size, and ending."""

import asyncio
import socket
import subprocess
import sys
from pathlib import Path

import httpx
import psutil
import pytest

from fake_worker import Call, FakeWorker, eventually, run_router, text_model, words
from tandem.api.app import build_app
from tandem.config.errors import SETUP_EXIT_CODE
from tandem.config.keys import Keys
from tandem.config.router import RouterSettings
from tandem.protocol.messages import Abort, Submit
from tandem.protocol.status import Load
from tandem.router import discovery
from tandem.router.dispatcher import Dispatcher
from tandem.router.link import Address
from tiny_models import SMOL


def has_ipv6():
    try:
        socket.create_server(("::1", 0), family=socket.AF_INET6).close()
    except OSError:
        return False
    return True


def test_health_and_the_worker_list_follow_the_workers():
    one, two = FakeWorker("one", "prefill", "starting"), FakeWorker("two", "decode", "dead")
    with run_router(text_model(), [one, two], "--wait-for-all", "--worker-wait-seconds=1") as router:

        def status(path):
            return router.http.get(path).status_code

        router.sees(one="starting", **{two.address: "dead"})
        assert (status("/live"), status("/ready"), status("/health")) == (200, 200, 503)
        assert "no worker took the request within 1 s" in Call(router).json()["error"]["message"]
        one.load = Load(running=1, waiting=2, pages_in_use=3, fetched_tokens=4, host_hit_tokens=5)
        one.become("ready")
        router.sees(one="ready")
        assert status("/health") == 503
        numbers = ["pid", "running", "waiting", "pages_in_use", "fetched_tokens", "host_hit_tokens"]
        assert [router.workers()["one"][name] for name in numbers] == [4242, 1, 2, 3, 4, 5]
        two.become("ready")
        one.become("dead")
        router.sees(one="dead", two="ready")
        assert status("/health") == 200
        assert [router.workers()["one"][name] for name in ["role", *numbers]] == ["prefill", 0, 0, 0, 0, 0, 0]

        refused = Call(router, stream=True)

        def refuse_until_it_gives_up():
            for message in two.unexpected():
                if not isinstance(message, Abort):
                    two.give(message, [], end="refused", detail="the queue is full")
            return router.metric("requests_total", status="503") == 2

        eventually(refuse_until_it_gives_up)
        assert refused.response.status == 503
        assert "the queue is full" in refused.json()["error"]["message"]


def test_an_idle_router_is_small_and_holds_no_torch_and_finds_workers_by_name():
    worker = FakeWorker("w")
    with run_router(SMOL, [], f"--discover=localhost:{worker.port}") as router:
        router.sees(w="ready")
        assert psutil.Process(router.process.pid).memory_info().rss < 400e6
        assert "libtorch" not in Path(f"/proc/{router.process.pid}/maps").read_text()
        forwarded = router.http.get("/admin/workers", headers={"x-forwarded-for": "192.0.2.1"})
        assert forwarded.status_code == 403, "a proxy on this host opened /admin to its own clients"
        assert router.http.get("/admin/workers").status_code == 200
    worker.close()


def test_sigterm_finishes_open_streams_over_ipv6_where_there_is_any():
    host = "::1" if has_ipv6() else "127.0.0.1"
    worker = FakeWorker("w", host=host)
    with run_router(text_model(), [worker], host=host) as router:
        router.sees(w="ready")
        call = Call(router, stream=True, max_tokens=2)
        submit = worker.expect(Submit)
        worker.give(submit, words(1))
        assert call.text() == " w1"
        router.process.terminate()
        eventually(lambda: not router.is_up())
        worker.give(submit, words(2))
        assert [event["choices"][0]["text"] for event in call.rest()] == [" w2"]
        assert router.process.wait(60) == 0


@pytest.mark.parametrize(
    ("peer", "status"),
    [
        ("127.0.0.1", 200),
        ("::1", 200),
        ("::ffff:127.0.0.1", 200),
        ("192.0.2.1", 403),
        ("::ffff:192.0.2.1", 403),
    ],
)
def test_admin_answers_on_loopback_only(peer, status):
    async def ask():
        settings = RouterSettings(request_log="off")
        app = build_app("tiny", text_model(), settings, Keys(), Dispatcher(settings), wait_for_all=False)
        async with httpx.AsyncClient(transport=httpx.ASGITransport(app, client=(peer, 1))) as http:
            return await http.get("http://router/admin/workers")

    assert asyncio.run(ask()).status_code == status


def test_a_worker_that_leaves_dns_stays_until_its_link_closes():
    worker = FakeWorker("w")

    async def scenario():
        dispatcher, listings = Dispatcher(RouterSettings()), asyncio.Queue()
        fleet = dispatcher.fleet

        async def listed():
            while True:
                yield await listings.get()

        running = asyncio.create_task(dispatcher.run(listed()))
        listings.put_nowait([Address("127.0.0.1", worker.port)])
        await asyncio.to_thread(eventually, fleet.ready)
        listings.put_nowait([])
        await asyncio.to_thread(eventually, lambda: not fleet.links[worker.address].listed)
        assert fleet.ready()
        worker.close()
        await asyncio.to_thread(eventually, lambda: not fleet.links)
        running.cancel()

    asyncio.run(scenario())


def test_a_failed_lookup_keeps_the_list_and_a_missing_name_empties_it(monkeypatch):
    def record(family, host):
        return family, socket.SOCK_STREAM, 0, "", (host, 9)

    v4, v6 = record(socket.AF_INET, "192.0.2.1"), record(socket.AF_INET6, "2001:db8::1")
    answers = iter([[v6, v4], socket.EAI_AGAIN, [v6], socket.EAI_NONAME])

    def getaddrinfo(*_, **__):
        if isinstance(answer := next(answers), int):
            raise socket.gaierror(answer, "failed")
        return answer

    async def first_three():
        listings = discovery.from_dns(Address("workers", 9))
        return [[str(address) for address in await anext(listings)] for _ in range(3)]

    monkeypatch.setattr(socket, "getaddrinfo", getaddrinfo)
    monkeypatch.setattr(discovery, "POLL_SECONDS", 0)
    assert asyncio.run(first_three()) == [["192.0.2.1:9"], ["[2001:db8::1]:9"], []]


def test_a_port_that_is_taken_ends_the_router_with_one_message():
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        flags = [f"--port={port}", f"--worker=127.0.0.1:{port}"]
        command = [sys.executable, "-m", "tandem", "router", text_model(), *flags]
        ended = subprocess.run(command, capture_output=True, text=True)
    assert ended.returncode == SETUP_EXIT_CODE
    [message] = ended.stderr.splitlines()
    assert f"cannot listen on 127.0.0.1 port {port}" in message
