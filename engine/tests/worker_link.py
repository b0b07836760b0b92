"""Workers on threads of the test's process, and the router's end of a link to one."""

import itertools
import json
import socket
import threading
import urllib.request
from array import array
from collections import defaultdict, deque
from contextlib import contextmanager

from prometheus_client.parser import text_string_to_metric_families

from fake_runner import FakeRunner, expected, prompt_of
from service import wait_until
from tandem.cache.names import page_keys, root_name, unpack_keys
from tandem.protocol.connection import Connection, dial
from tandem.protocol.framing import ROUTER_PATH, encode
from tandem.protocol.messages import Command, Holdings, Output, Peer, Reply, Resume, Source, Submit, ToRouter
from tandem.tiers.host import HostTier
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
        self.replies, self.phases, self.held, self.peer = {}, [], None, Peer(host, port)
        self._changed, self._sent = threading.Condition(), None
        threading.Thread(target=self._receive, daemon=True).start()

    def _receive(self):
        for message in self.connection.messages(ToRouter):
            with self._changed:
                if isinstance(message, Output):
                    self.frames += 1
                    self.phases += message.phases
                    self.fetched_tokens = message.load.fetched_tokens
                    self.reused |= {id: (cached, fetched) for id, cached, fetched in message.reused}
                    for id, token in zip(message.ids, message.tokens, strict=True):
                        self.tokens[id].append(token)
                    self.ended |= {ended.id: ended for ended in message.ended}
                elif isinstance(message, Reply):
                    self.replies[message.id] = message
                elif isinstance(message, Holdings):
                    kept = set() if message.reset else self.held - set(unpack_keys(message.removed))
                    self.held = kept | set(unpack_keys(message.added))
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
        self._sent = message
        self.connection.send(encode(message))

    def wait_for_inbox(self, kind=None):
        """Until the last message sent, or any of this kind, is handled or is in the loop's inbox.

        A loop that waits for a gated step reads its inbox only once that step has ended.
        """
        wait_until(
            lambda: any(isinstance(got, kind) if kind else got == self._sent for got in [*self.posted])
        )

    def release_steps(self):
        """Open a gated runner for good. The last message sent is handled before any further step."""
        self.wait_for_inbox()
        self.loop.runner.allowed.release(1000)

    def resume(self):
        """End a pause, once every message sent so far is handled."""
        self.wait_for_inbox()
        self.loop.post(lambda: setattr(self.loop, "paused", False))

    def submit(self, prompt, max_tokens, **fields):
        id = next(ids)
        self.send(Submit(id, array("i", prompt).tobytes(), len(prompt), max_tokens, **fields))
        return id

    def result(self, id):
        self.wait(lambda: id in self.ended)
        return self.tokens[id]

    def start_command(self, name, **arguments):
        self.send(Command(id := next(ids), name, arguments))
        return id

    def reply(self, id):
        self.wait(lambda: id in self.replies)
        return self.replies[id]

    def command(self, name, **arguments):
        return self.reply(self.start_command(name, **arguments))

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

    def resume(self):
        [first] = self.prefill.result(self.prefill_id)
        self.decode.send(Resume(self.decode_id, first))
        return [first]

    def result(self):
        return self.resume() + self.decode.result(self.decode_id)

    @property
    def reused(self):
        return self.decode.reused[self.decode_id]


@contextmanager
def running(runner, host="127.0.0.1", port=0, tier=None, settings=None):
    """A link to a new worker. `link.worker` is the worker, and `link.mooncake` its transfer engine."""
    from tandem.tiers.mooncake import Mooncake

    worker = Worker("test", "mixed", host, port)
    mooncake = Mooncake(runner.pages, "tcp", host)
    loop = Loop(runner, mooncake, worker.links, tier, settings)
    posted, post = deque(maxlen=64), loop.post

    def post_and_note(call):
        post(call)
        posted.extend(getattr(call, "args", ())[-1:])

    loop.post = post_and_note
    thread = threading.Thread(target=worker.serve, args=(loop,), daemon=True)
    thread.start()
    link = Link(worker.server.port, host)
    link.worker, link.loop, link.mooncake, link.thread = worker, loop, mooncake, thread
    link.posted = posted
    link.wait(lambda: link.statuses and link.statuses[-1].state == "ready")
    try:
        yield link
    finally:
        link.connection.close()
        worker.drain()
        if getattr(runner, "allowed", None):
            runner.allowed.release(1000)
        thread.join(60)
        worker.server.socket.shutdown(socket.SHUT_RDWR)  # wakes it at once
        worker.server.shutdown()
        worker.server.server_close()
    assert not thread.is_alive()
    assert worker.loop.load().pages_in_use == 0


@contextmanager
def tiered(
    pages=8,
    host_pages=64,
    policy="through",
    disk=None,
    disk_pages=64,
    may_grow=None,
    make=FakeRunner,
    **runner,
):
    """A worker of the fake model with a host tier, and with a disk tier if `disk` is a folder."""
    from tandem.tiers.disk import BLOCK_BYTES, DiskTier
    from tandem.tiers.host_memory import HostMemory

    runner = make(pages, **runner)
    disk = disk and DiskTier(disk, disk_pages * BLOCK_BYTES, runner.pages)
    wait_until(lambda: not (disk and disk.busy))  # its folder is listed
    with running(runner, tier=HostTier(HostMemory(runner.pages, host_pages), policy, disk, may_grow)) as link:
        yield link
    if disk:
        disk.close()


def ask(link, prompt, **fields):
    """Check the fake model's answer, and let the tiers come to rest. Returns the tokens found and fetched."""
    id = link.submit(prompt, 2, **fields)
    assert link.result(id) == expected(prompt, 2)
    loop = link.loop
    wait_until(lambda: not (loop.load().pages_in_use or (loop.disk and loop.host._held_for_disk)))
    wait_until(lambda: not (loop.disk and loop.disk.busy))
    return link.reused[id]


def push_out(link):
    """Fill the whole device cache with a new prompt, which is returned."""
    ask(link, prompt := prompt_of(link.loop.engine.capacity.max_model_len - 2, seed=1000 + next(ids)))
    return prompt


def keys_of(prompt, salt=""):
    return set(page_keys(root_name("fake", salt), array("i", prompt).tobytes(), 4))


def hold_reads(monkeypatch, link):
    """Stop each of its reads after the bytes have arrived and before the lease is confirmed."""
    arrived, go, read = threading.Event(), threading.Event(), link.mooncake.read

    def held(*arguments):
        slot = read(*arguments)
        arrived.set()
        go.wait(60)
        return slot

    monkeypatch.setattr(link.mooncake, "read", held)
    return arrived, go
