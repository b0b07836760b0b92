"""A real router and real workers that a test can stop at any step, kill, and start again.

Each worker is `tandem worker` in a process of its own. It is forked from one that has imported torch, which
makes a restart cheap, and has a brake on its steps and its reads from peers, which makes a state certain.
"""

import contextlib
import json
import os
import signal
import threading
import time

import httpx

from fake_worker import run_router
from rank_processes import forks
from service import free_port, wait_until
from tandem.router.link import Address

FREE = 2**62
FAULTS = {"killed": signal.SIGKILL, "frozen": signal.SIGSTOP, "terminated": signal.SIGTERM}


class Brake:
    def __init__(self):
        self.steps, self.last_step = forks.RawValue("q", 0), forks.RawValue("q", FREE)
        self.holds_reads, self.reading = forks.RawValue("b", False), forks.RawValue("b", False)
        self.objection = forks.RawArray("c", 16)  # if set, the reason with which it ends every new request

    def stop(self):
        """For a worker that is idle or stopped."""
        self.last_step.value = self.steps.value

    def step(self, count=1):
        """Let a stopped worker take exactly so many steps."""
        self.last_step.value += count
        wait_until(lambda: self.steps.value == self.last_step.value, what="a step")

    def release(self):
        self.last_step.value, self.holds_reads.value = FREE, False

    def fit(self):
        """In the worker's process."""
        from tandem.protocol.messages import Ended, Submit
        from tandem.scheduler.scheduler import Scheduler
        from tandem.tiers.mooncake import Mooncake
        from tandem.worker import loop as step_loop
        from tandem.worker.loop import Loop

        step_loop.EXPIRY_SECONDS = 0.02  # how long an idle loop sleeps, which a brake cannot cut short
        schedule, read, handle = Scheduler.schedule, Mooncake.read, Loop.handle

        def braked_schedule(*args):
            step = schedule(*args) if self.steps.value < self.last_step.value else None
            self.steps.value += step is not None
            return step

        def braked_read(*args):
            """The source has staged the pages by now, and has not confirmed them."""
            while self.holds_reads.value:
                self.reading.value = True
                time.sleep(0.01)
            self.reading.value = False
            return read(*args)

        def braked_handle(loop, link, message):
            if isinstance(message, Submit) and (reason := self.objection.value.decode()):
                link.client.ended.append(Ended(message.id, reason, "the test objects"))
            else:
                handle(loop, link, message)

        Scheduler.schedule, Mooncake.read, Loop.handle = braked_schedule, braked_read, braked_handle


def run_braked(argv, brake):
    import torch

    from tandem.worker.command import main

    torch.set_num_threads(1)
    brake.fit()
    main(argv)


class Worker:
    """One address, and whichever process serves it."""

    def __init__(self, name, model, flags, host="127.0.0.1"):
        self.name, self.port, self.process = name, free_port(host), None
        self.address = str(Address(host, self.port))
        self._argv = [str(model), f"--host={host}", f"--port={self.port}", f"--id={name}", "--device=cpu"]
        self._argv += flags

    def start(self, role):
        self.close()
        self.role, self.brake = role, Brake()
        argv = [*self._argv, f"--role={role}", "--transport=tcp"]
        self.process = forks.Process(target=run_braked, args=(argv, self.brake), daemon=True)
        self.process.start()

    def signal(self, number):
        os.kill(self.process.pid, number)

    def close(self):
        if self.process:
            self.process.kill()
            self.process.join()


class Rig:
    def __init__(self, router, workers):
        self.router, self.workers = router, workers

    def seen(self, worker):
        return self.router.workers().get(worker.name, {})

    def wait_for(self, worker, **fields):
        wait_until(lambda: fields.items() <= self.seen(worker).items(), 60, f"{worker.name}: {fields}")

    def wait_until_ready(self):
        for worker in self.workers:
            self.wait_for(worker, state="ready", pid=worker.process.pid)

    def restart(self, *roles):
        """New processes with empty caches, one for each role."""
        for worker in self.workers:
            worker.close()
        for worker, role in zip(self.workers, roles, strict=True):
            worker.start(role)
        self.wait_until_ready()
        # Each reports its empty cache before it replies. One that did so later would be warmed from a peer.
        self.router.http.get("/admin/weights").raise_for_status()

    def wait_until_idle(self):
        for worker in self.workers:
            self.wait_for(worker, running=0, waiting=0, pages_in_use=0)

    def admin(self, path, **body):
        return self.router.http.post(f"/admin/{path}", json=body)

    def complete(self, **body):
        """The text, and how many tokens of the prompt nobody computed."""
        answer = self.router.http.post("/v1/completions", json=body).raise_for_status().json()
        return answer["choices"][0]["text"], answer["usage"]["prompt_tokens_details"]["cached_tokens"]


@contextlib.contextmanager
def run_rig(model, count, worker_flags=(), router_flags=()):
    """The workers are not started yet."""
    workers = [Worker(f"w{number}", model, worker_flags) for number in range(count)]
    with run_router(model, workers, *router_flags) as router:
        yield Rig(router, workers)


class Listener(threading.Thread):
    """A client that reads a stream, and notes when each piece came."""

    def __init__(self, router, body):
        super().__init__(daemon=True)
        self._url, self._body = f"{router.url}/v1/completions", body | {"stream": True}
        self.pieces, self.times, self.finish_reason = [], [], None
        self.start()

    def run(self):
        with httpx.stream("POST", self._url, json=self._body, timeout=120, trust_env=False) as response:
            for line in response.raise_for_status().iter_lines():
                if line.startswith("data: {"):
                    [choice] = json.loads(line.removeprefix("data: "))["choices"]
                    self.times.append(time.monotonic())
                    self.pieces.append(choice["text"])
                    self.finish_reason = choice["finish_reason"]

    def text(self):
        self.join()
        assert self.finish_reason == "length", "the stream broke"
        return "".join(self.pieces)
