"""Pages cross between two processes byte for byte, on each device and transport.

Mooncake's transport is chosen once a process, so both ends are children that run this file. They have no
model: a step does nothing, and the source's pages hold seeded noise.
"""

import json
import os
import signal
import subprocess
import sys
import threading
from contextlib import ExitStack
from types import SimpleNamespace

import pytest
import torch
import xxhash

from fake_runner import prompt_of
from tandem.protocol.status import Capacity
from worker_link import Link, Split, running

PAGE_SIZE, PAGES = 16, 96
PAGE_BYTES = {"cpu": 589_824, "cuda": 9_437_184}  # either way a slot holds few, so several lanes work at once


class IdleRunner:
    def __init__(self, device, noise):
        self.capacity = Capacity("idle", 1024, 50, PAGE_SIZE, PAGES, 8, 512)
        self.pages = torch.zeros(PAGES, PAGE_BYTES[device], dtype=torch.uint8, device=device)
        if noise:
            self.pages.view(torch.int64).random_()
        self.pages.sum().item()  # waits for the device
        self.admitted = {}

    def idle(self):
        return False

    def launch(self, step):
        tables = {row: pages for row, _, _, pages in step.pages}
        self.admitted |= {admission.prompt_len: tables[admission.row] for admission in step.admissions}
        tokens = [0] * len(step.rows)
        return SimpleNamespace(unsampled=False, done=lambda: True, tokens=lambda: tokens, results=tuple)

    def digests(self, length):
        pages = self.admitted[length][: -(-length // PAGE_SIZE)]
        return [xxhash.xxh3_64_hexdigest(self.pages[page].cpu().numpy()) for page in pages]


def child(device, transport, role):
    from tandem.tiers.mooncake import Mooncake
    from tandem.worker.loop import Loop
    from tandem.worker.worker import Worker

    answers = os.fdopen(os.dup(1), "w", buffering=1)
    os.dup2(2, 1)  # libraries print too
    runner = IdleRunner(device, noise=role == "prefill")
    mooncake = Mooncake(runner.pages, transport, "127.0.0.1")
    mooncake.start()
    worker = Worker(role, role, "127.0.0.1", 0)
    threading.Thread(target=worker.serve, args=(Loop(runner, mooncake, worker.links),), daemon=True).start()
    print(worker.server.port, file=answers)
    for line in sys.stdin:
        print(json.dumps(runner.digests(int(line))), file=answers)
    os._exit(0)


def start(stack, *arguments):
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    process = stack.enter_context(subprocess.Popen([sys.executable, __file__, *arguments], **pipes))
    stack.callback(process.kill)
    return process


def link_to(process):
    link = Link(int(process.stdout.readline()))
    link.wait(lambda: link.statuses and link.statuses[-1].state == "ready")
    return link


def digests(process, length):
    print(length, file=process.stdin, flush=True)
    return json.loads(process.stdout.readline())


@pytest.mark.parametrize(
    ("place", "transport"),
    [
        ("cpu", "tcp"),
        pytest.param("cuda", "tcp", marks=pytest.mark.gpu),
        pytest.param("cuda", "ipc", marks=pytest.mark.gpu),
    ],
)
def test_pages_cross_byte_for_byte(place, transport):
    with ExitStack() as stack:
        processes = [start(stack, place, transport, role) for role in ("prefill", "decode")]
        links = [link_to(process) for process in processes]
        lengths = [3, PAGE_SIZE, 100, 777]
        splits = [Split(*links, prompt_of(length), 2) for length in lengths]
        for length, split in zip(lengths, splits, strict=True):
            split.result()
            assert split.reused == (0, length)
        for length in lengths:
            sent, received = (digests(process, length) for process in processes)
            assert sent == received
            assert len(set(sent)) == len(sent)


def test_a_slot_whose_read_timed_out_is_never_used_again(monkeypatch):
    with ExitStack() as stack:
        source = start(stack, "cpu", "tcp", "prefill")
        decode = stack.enter_context(running(runner := IdleRunner("cpu", noise=False)))
        prefill = link_to(source)
        Split(prefill, decode, prompt_of(5), 2).result()
        engine, targets = decode.mooncake._engine, []

        def read(segment, target, *rest):
            targets.append(target)
            if len(targets) == 1:
                prefill.wait(lambda: len(prefill.ended) == 2)
                source.send_signal(signal.SIGSTOP)
                os.waitpid(source.pid, os.WUNTRACED)
            return engine.transfer_sync_read(segment, target, *rest)

        spy = SimpleNamespace(transfer_sync_read=read, register_memory=engine.register_memory)
        monkeypatch.setattr(decode.mooncake, "_engine", spy)
        (frozen := Split(prefill, decode, prompt_of(20), 2)).result()
        assert frozen.reused == (0, 0)
        assert decode.metric("failed_transfers_total") == 1

        source.send_signal(signal.SIGCONT)
        (later := Split(prefill, decode, prompt_of(900), 2)).result()
        assert later.reused == (0, 900)
        assert runner.digests(900) == digests(source, 900)
        assert len(targets) > 3 and targets[0] not in targets[1:]


if __name__ == "__main__":
    child(*sys.argv[1:])
