"""Workers on threads of the test's process, and the router's end of a link to one."""

import itertools
import json
import threading
import urllib.request
from array import array
from collections import defaultdict
from contextlib import contextmanager

from prometheus_client.parser import text_string_to_metric_families

from service import wait_until
from tandem.protocol.connection import Connection, dial
from tandem.protocol.framing import ROUTER_PATH, encode
from tandem.protocol.messages import Output, Resume, Source, Submit, ToRouter
from tandem.worker.loop import Loop
from tandem.worker.worker import Worker

ids = itertools.count()


class Link:
    def __init__(self, port, host="127.0.0.1"):
        self.host, self.port = host, port
        self.socket = dial(host, port, ROUTER_PATH, 60)
        self.connection = Connection(self.socket)
        self.tokens, self.ended, self.reused = defaultdict(list), {}, {}
        self.statuses, self.frames, self.fetched_tokens, self.closed = [], 0, 0, False
        self._changed = threading.Condition()
        threading.Thread(target=self._receive, daemon=True).start()

    def _receive(self):
        for message in self.connection.messages(ToRouter):
            with self._changed:
                if isinstance(message, Output):
                    self.frames += 1
                    self.fetched_tokens = message.load.fetched_tokens
                    self.reused |= {id: (cached, fetched) for id, cached, fetched in message.reused}
                    for id, token in zip(message.ids, message.tokens, strict=True):
                        self.tokens[id].append(token)
                    self.ended |= {ended.id: ended for ended in message.ended}
                else:
                    self.statuses.append(message)
                self._changed.notify_all()
        self.socket.close()
        with self._changed:
            self.closed = True
            self._changed.notify_all()

    def wait(self, condition):
        with self._changed:
            self._changed.wait_for(lambda: condition() or self.closed, 120)
            assert condition()

    def send(self, message):
        self.connection.send(encode(message))

    def submit(self, prompt, max_tokens, **fields):
        id = next(ids)
        self.send(Submit(id, array("i", prompt).tobytes(), len(prompt), max_tokens, **fields))
        return id

    def result(self, id):
        self.wait(lambda: id in self.ended)
        return self.tokens[id]

    def source(self, lease):
        return Source(self.host, self.port, lease)

    def get(self, path):
        host = f"[{self.host}]" if ":" in self.host else self.host
        opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        with opener.open(f"http://{host}:{self.port}{path}", timeout=60) as response:
            return response.read().decode()

    def load(self, field):
        return json.loads(self.get("/status"))["load"].get(field, 0)

    def metric(self, name):
        families = text_string_to_metric_families(self.get("/metrics"))
        [value] = [
            s.value for family in families for s in family.samples if s.name == f"tandem_worker_{name}"
        ]
        return value

    def wait_for_free_pages(self):
        wait_until(lambda: self.load("pages_in_use") == 0)


class Split:
    """One request on two workers, as a router runs it."""

    def __init__(self, prefill, decode, prompt, max_tokens, **fields):
        self.prefill, self.decode, lease = prefill, decode, f"lease-{next(ids)}"
        self.decode_id = decode.submit(prompt, max_tokens, source=prefill.source(lease), **fields)
        self.prefill_id = prefill.submit(prompt, 1, lease=lease, **fields)

    def result(self):
        [first] = self.prefill.result(self.prefill_id)
        self.decode.send(Resume(self.decode_id, first))
        return [first, *self.decode.result(self.decode_id)]

    @property
    def reused(self):
        return self.decode.reused[self.decode_id]


@contextmanager
def running(runner, host="127.0.0.1"):
    """A link to a new worker. `link.worker` is the worker, and `link.mooncake` its transfer engine."""
    from tandem.tiers.mooncake import Mooncake

    worker = Worker("test", "mixed", host, 0)
    mooncake = Mooncake(runner.pages, "tcp", host)
    thread = threading.Thread(target=worker.serve, args=(Loop(runner, mooncake, worker.links),), daemon=True)
    thread.start()
    link = Link(worker.server.port, host)
    link.worker, link.mooncake, link.thread = worker, mooncake, thread
    link.wait(lambda: link.statuses and link.statuses[-1].state == "ready")
    try:
        yield link
    finally:
        link.connection.close()
        worker.drain()
        if getattr(runner, "allowed", None):
            runner.allowed.release(1000)
        thread.join(60)
        worker.server.shutdown()
        worker.server.server_close()
    assert not thread.is_alive()
    assert worker.loop.load().pages_in_use == 0
