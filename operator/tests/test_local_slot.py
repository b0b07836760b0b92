"""Restarts and clean-up, with shell scripts in the place of workers."""

import asyncio
import os
import subprocess
import sys

import psutil
import pytest

from service import wait_until
from tandem.config.errors import SetupError
from tandem_operator.local import slot as slots
from tandem_operator.local.ports import LOOPBACK, reachable, reserve


async def live_once(slot):
    slot.start()
    while slot.child.running:
        await asyncio.sleep(0.01)
    slot.clear()


@pytest.fixture
def clock(monkeypatch):
    class Clock:
        now = 0.0

        def monotonic(self):
            return self.now

    monkeypatch.setattr(slots, "time", Clock())
    return slots.time


@pytest.fixture
def make_slot():
    with reserve(LOOPBACK) as port:

        def make(script):
            said = []
            command = ["sh", "-c", script]
            return slots.WorkerSlot(
                "w", reachable(port), command, os.environ, lambda _, t: said.append(t)
            ), said

        yield make


def test_a_crash_loop_pauses_ever_longer_and_never_gives_up(make_slot, clock):
    slot, said = make_slot("echo 'tandem: error: the GPU is full'; exit 78")
    slot.was_ready = True

    async def crash():
        await live_once(slot)
        for pause in (1, 2, 4, 8, 16, 30, 30):
            await live_once(slot)
            assert said[-1] == f"ended: the GPU is full; restarting it in {pause} s"
            clock.now += pause - 0.25
            slot.start()
            assert slot.child is None
            clock.now += 0.25

    asyncio.run(crash())
    assert said[0] == "ended: the GPU is full; restarting it"


def test_a_worker_that_never_starts_ends_the_service(make_slot, clock):
    slot, said = make_slot("printf 'last words'; kill -s ABRT $$")
    asyncio.run(live_once(slot))
    asyncio.run(live_once(slot))
    clock.now += 1
    with pytest.raises(SetupError, match=r"w failed to start 3 times, and last was ended by signal 6"):
        asyncio.run(live_once(slot))
    assert said.count("last words") == 3


def test_a_setup_error_is_raised_whole_and_not_printed(make_slot):
    slot, said = make_slot(r"printf 'loading\ntandem: error: no room\nset --kv-tokens\n' >&2; exit 78")
    with pytest.raises(SetupError, match=r"^no room\nset --kv-tokens$"):
        asyncio.run(live_once(slot))
    assert said == ["loading"]


def test_a_download_bar_is_progress_and_not_log(make_slot):
    slot, said = make_slot(r"printf '\rFetching 8 files:   0%%|  |\rFetching 8 files:  25%%|# |'; sleep 200")

    async def watch():
        slot.start()
        while slot.doing != "fetching 8 files, 25%":
            await asyncio.sleep(0.01)
            await slot.look()
        slot.child.close()

    asyncio.run(asyncio.wait_for(watch(), 60))
    assert said == []


def gone(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


PARENT = """
import asyncio, os
from tandem_operator.local.child import Child

async def main():
    child = Child(["sh", "-c", "sleep 200 & echo $!; wait"], os.environ, lambda line: print(line, flush=True))
    await asyncio.sleep(200)

asyncio.run(main())
"""


def test_what_a_child_started_ends_when_its_supervisor_is_killed():
    with subprocess.Popen([sys.executable, "-c", PARENT], stdout=subprocess.PIPE) as parent:
        try:
            grandchild = psutil.Process(int(parent.stdout.readline()))
            assert not gone(grandchild)
        finally:
            parent.kill()
    wait_until(lambda: gone(grandchild), timeout=60)
