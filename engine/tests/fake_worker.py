"""A real `tandem router` process, and workers on real sockets whose every frame a test writes."""

import atexit
import contextlib
import functools
import http.client
import json
import queue
import select
import shutil
import socket
import struct
import subprocess
import sys
import tempfile
import threading
import time
from pathlib import Path

import httpx
import openai
from prometheus_client.parser import text_string_to_metric_families

from service import free_port
from tandem.protocol.framing import FrameReader, encode
from tandem.protocol.messages import HEARTBEAT_SECONDS, Command, Dismiss, Ended, Output, ToWorker, Watch
from tandem.protocol.status import Capacity, Load, Status
from tiny_models import save_tokenizer

PATIENCE = 45
CAPACITY = Capacity(
    "tiny", max_model_len=1024, vocab_size=512, page_size=16, pages=64, max_running=8, step_tokens=512
)


def eventually(condition):
    deadline = time.monotonic() + PATIENCE
    while not (value := condition()):
        assert time.monotonic() < deadline, "the condition never held"
        time.sleep(0.02)
    return value


def tokens_of(submit):
    return list(struct.unpack(f"<{len(submit.tokens) // 4}i", submit.tokens))


def _listen(host, port=0):
    return socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET)


class FakeWorker:
    """Takes one link at a time. It sends heartbeats, and otherwise only what it is told to."""

    def __init__(self, name, role="mixed", state="ready", host="127.0.0.1"):
        self.name, self.role, self.state = name, role, state
        self.capacity, self.load, self.frozen = CAPACITY, Load(), False
        self.revision, self.ranks = "", []
        self.inbox = queue.Queue()
        self.orders = []  # the messages of this link that are about no request
        self._listener = _listen(host)
        self.port = self._listener.getsockname()[1]
        self.address = f"[{host}]:{self.port}" if ":" in host else f"{host}:{self.port}"
        self._link, self._lock = None, threading.RLock()  # held from reading a state until it is sent
        threading.Thread(target=self._accept, daemon=True).start()

    def _accept(self):
        with contextlib.suppress(OSError):
            while True:
                with self._listener.accept()[0] as link, contextlib.suppress(OSError):
                    if self.state != "dead":
                        self._serve(link)

    def _serve(self, link):
        link.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        link.recv(4096)
        link.sendall(b"HTTP/1.1 101 Switching Protocols\r\n\r\n")
        with self._lock:
            self._link, self.orders, frames = link, [], FrameReader(ToWorker)
            self._announce()
        poll, beat_at = select.poll(), time.monotonic() + HEARTBEAT_SECONDS
        poll.register(link, select.POLLIN)  # a timeout on the socket could cut a frame that is being sent
        while True:
            if time.monotonic() > beat_at:
                beat_at = time.monotonic() + HEARTBEAT_SECONDS
                with self._lock:
                    self.send(Output(self.load))
            if not poll.poll(100):
                continue
            if not (data := link.recv(1 << 20)):
                return
            for message in frames.feed(data):
                if isinstance(message, Watch | Command | Dismiss):
                    self.orders.append(message)
                else:
                    self.inbox.put(message)

    def send(self, message):
        with self._lock, contextlib.suppress(OSError):
            if self._link and not self.frozen:
                self._link.sendall(message if isinstance(message, bytes) else encode(message))

    def become(self, state):
        """A dead worker hangs up, and goes on doing so until it becomes something else."""
        with self._lock:
            self.state = state
            self._announce()

    def _announce(self):
        if (state := self.state) != "dead":
            loaded = {"capacity": self.capacity, "revision": self.revision, "ranks": self.ranks}
            self.send(Status(self.name, 4242, self.role, state, self.load, **loaded))
        elif self._link:
            with contextlib.suppress(OSError):
                self._link.shutdown(socket.SHUT_RDWR)

    def expect(self, kind):
        message = self.inbox.get(timeout=PATIENCE)
        assert isinstance(message, kind), message
        return message

    def unexpected(self):
        """Take all the messages that no test has asked for, so that they cannot fail a later one."""
        return [self.inbox.get() for _ in range(self.inbox.qsize())]

    def give(self, submit, tokens, end=None, detail="", reused=None):
        self.send(
            Output(
                self.load,
                reused=[(submit.id, *reused)] if reused else [],
                ids=[submit.id] * len(tokens),
                tokens=list(tokens),
                ended=[Ended(submit.id, end, detail)] if end else [],
            )
        )

    def close(self):
        self.become("dead")
        self._listener.shutdown(socket.SHUT_RDWR)
        self._listener.close()


class Router:
    def __init__(self, process, host, port, log):
        self.process, self.port, self._log = process, port, log
        self.url = f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"
        self.http = httpx.Client(base_url=self.url, timeout=PATIENCE, trust_env=False)
        self.client = openai.OpenAI(base_url=f"{self.url}/v1", api_key="-", max_retries=0, timeout=PATIENCE)

    def is_up(self):
        assert self.process.poll() is None, self.log()
        with contextlib.suppress(httpx.TransportError):
            return self.http.get("/live").is_success

    def log(self):
        self._log.seek(0)
        return self._log.read()

    def workers(self):
        return {worker["id"]: worker for worker in self.http.get("/admin/workers").json()}

    def sees(self, **states):
        """Wait until the router has each named worker in the given state."""
        eventually(lambda: states.items() <= {(k, w["state"]) for k, w in self.workers().items()})

    def metric(self, name, **labels):
        families = text_string_to_metric_families(self.http.get("/metrics").text)
        samples = (sample for family in families for sample in family.samples)
        [value] = [s.value for s in samples if s.name == f"tandem_router_{name}" and s.labels == labels]
        return value


@contextlib.contextmanager
def run_router(model, workers, *flags, host="127.0.0.1"):
    port = free_port(host)
    command = [sys.executable, "-m", "tandem", "router", str(model), f"--host={host}", f"--port={port}"]
    command += ["--served-model-name=tiny", *(f"--worker={worker.address}" for worker in workers), *flags]
    with tempfile.TemporaryFile("a+") as log, subprocess.Popen(command, stderr=log) as process:
        try:
            router = Router(process, host, port, log)
            eventually(router.is_up)
            yield router
            assert "Traceback" not in router.log(), router.log()
        finally:
            process.kill()
            for worker in workers:
                worker.close()


@functools.cache
def text_model():
    """A model with no weights. Token 256 + i is " wi", 511 ends a text, and the others are bytes."""
    folder = Path(tempfile.mkdtemp(prefix="tandem-test-"))
    atexit.register(shutil.rmtree, folder, ignore_errors=True)
    save_tokenizer(folder)
    (folder / "config.json").write_text('{"model_type": "llama"}')
    return folder


def words(*numbers):
    return [256 + number for number in numbers]


class Call:
    """A request that is on its way, whose answer is read only when the test asks."""

    def __init__(self, router, path="/v1/completions", **fields):
        body = ({"prompt": [10, 11, 12]} if "messages" not in fields else {}) | fields
        self.connection = http.client.HTTPConnection(router.url.removeprefix("http://"), timeout=PATIENCE)
        self.connection.request("POST", path, json.dumps(body))

    @functools.cached_property
    def response(self):
        return self.connection.getresponse()

    def json(self):
        with contextlib.closing(self.connection):
            return json.load(self.response)

    def event(self):
        line, blank = self.response.readline(), self.response.readline()
        assert line.startswith(b"data: ") and blank == b"\n", (line, blank)
        return None if line == b"data: [DONE]\n" else json.loads(line.removeprefix(b"data: "))

    def text(self):
        """Of the next event."""
        return self.event()["choices"][0]["text"]

    def rest(self):
        with contextlib.closing(self.connection):
            return list(iter(self.event, None))
