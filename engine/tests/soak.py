"""`make soak`: many requests to real processes, under random faults and disconnects.

A fault waits for the streams that met the one before it, since a stream that two workers die under is failed
by design. The first worker is never ended, so that its memory can be compared with its start.
"""

import argparse
import asyncio
import json
import os
import random
import signal
import sys
import tempfile
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import httpx
import psutil

from rig import FAULTS, run_rig
from service import wait_until

ROLES = ["decode", "prefill", "prefill", "decode"]
CLIENTS = 24
DISCONNECTS = 0.1
DISTINCT_REQUESTS = 500
WARM_UP = 0.2  # of the requests; memory is compared from there on
RELEASE_SECONDS = 5


def make_bodies(rng, count):
    """Prompts that share prefixes, and are together far more than the caches hold."""

    def tokens(most):
        return [rng.randrange(500) for _ in range(rng.randint(1, most))]

    documents = [tokens(400) for _ in range(20)]
    sampled = {"temperature": 1.0, "top_k": 50, "frequency_penalty": 0.5, "repetition_penalty": 1.2}
    return [
        {"prompt": rng.choice(documents) + tokens(100), "max_tokens": rng.randint(1, 32), "ignore_eos": True}
        | (sampled | {"seed": number} if number % 2 else {"temperature": 0})
        for number in range(count)
    ]


class Soak:
    def __init__(self, rig, requests, seed):
        self.rig, self.requests, self.rng = rig, requests, random.Random(seed)
        self.bodies = make_bodies(self.rng, min(requests, DISTINCT_REQUESTS))
        with ThreadPoolExecutor(8) as threads:
            self.texts = list(threads.map(lambda body: rig.complete(**body)[0], self.bodies))
        rig.admin("cache/flush").raise_for_status()
        self.numbers, self.open = iter(range(requests)), set()
        self.outcomes, self.faults, self.warm_memory = Counter(), Counter(), None

    def memory(self):
        processes = {"router": self.rig.router.process, "worker": self.rig.workers[0].process}
        return {name: psutil.Process(process.pid).memory_info().rss for name, process in processes.items()}

    async def run(self):
        async with httpx.AsyncClient(base_url=self.rig.router.url, timeout=120, trust_env=False) as http:
            await asyncio.gather(self.disturb(), *(self.client(http) for _ in range(CLIENTS)))

    async def client(self, http):
        for number in self.numbers:
            if number == int(self.requests * WARM_UP):
                self.warm_memory = self.memory()
            if number % 500 == 0:
                print(f"request {number:,} of {self.requests:,}: {dict(self.outcomes)}", flush=True)
            which = self.rng.randrange(len(self.bodies))
            patience = self.rng.uniform(0, 0.3) if self.rng.random() < DISCONNECTS else None
            self.open.add(number)
            try:
                text = await asyncio.wait_for(read(http, self.bodies[which]), patience)
                outcome = "right" if text == self.texts[which] else "wrong"
                if outcome == "wrong":
                    print(f"request {number}: {text!r} should be {self.texts[which]!r}")
            except TimeoutError:
                outcome = "disconnected"
            except (httpx.HTTPError, BrokenStream) as error:
                print(f"request {number} broke: {error!r}")
                outcome = "broken"
            self.outcomes[outcome] += 1
            self.open.remove(number)

    async def disturb(self):
        while True:
            await asyncio.sleep(self.rng.uniform(0.2, 2))
            if not self.open:
                return
            fault = self.rng.choice([*FAULTS, "given a role", "flushed"])
            spared = fault in ("killed", "terminated")
            self.faults[fault] += 1
            await asyncio.to_thread(self.strike, self.rng.choice(self.rig.workers[spared:]), fault)
            met = set(self.open)
            while met & self.open:
                await asyncio.sleep(0.05)

    def strike(self, worker, fault):
        if fault == "given a role":
            worker.role = self.rng.choice(["prefill", "decode", "mixed"])
            self.rig.admin(f"workers/{worker.name}/role", role=worker.role).raise_for_status()
        elif fault == "flushed":
            self.rig.admin("cache/flush", worker=worker.name).raise_for_status()
        elif fault == "frozen":
            worker.signal(signal.SIGSTOP)
            time.sleep(self.rng.choice([1, 4, 12]))  # unnoticed, silent, and given up for dead
            worker.signal(signal.SIGCONT)
        else:
            worker.signal(FAULTS[fault])
            worker.process.join(60)
            assert fault == "killed" or worker.process.exitcode == 0, "a terminated worker did not exit"
            worker.start(worker.role)
        self.rig.wait_until_ready()


class BrokenStream(Exception):
    pass


async def read(http, body):
    text, choice = "", {}
    async with http.stream("POST", "/v1/completions", json=body | {"stream": True}) as response:
        if response.is_error:
            raise BrokenStream(await response.aread())
        async for line in response.aiter_lines():
            if line.startswith("data: {"):
                if "error" in (event := json.loads(line.removeprefix("data: "))):
                    raise BrokenStream(event)
                [choice] = event["choices"]
                text += choice["text"]
    if choice.get("finish_reason") != "length":
        raise BrokenStream("it has no end")
    return text


def soak(rig, requests, seed):
    """Returns the number of broken streams, wrong texts and leaked pages."""
    rig.restart(*ROLES)
    run, started = Soak(rig, requests, seed), time.monotonic()
    asyncio.run(run.run())
    seconds = time.monotonic() - started
    time.sleep(RELEASE_SECONDS)
    wait_until(lambda: all(seen["state"] == "ready" for seen in rig.router.workers().values()))
    leaked = sum(seen["pages_in_use"] for seen in rig.router.workers().values())

    def listed(counts):
        return ", ".join(f"{count:,.0f} {name}" for name, count in sorted(counts.items()))

    causes = ("died", "silent", "drained", "refused")
    print(f"\n{requests:,} requests in {seconds:.0f} s: {listed(run.outcomes)}")
    print(f"Workers: {listed(run.faults)}")
    print(f"Recoveries: {listed({c: rig.router.metric('recoveries_total', cause=c) for c in causes})}")
    print(f"Tokens fetched from peers: {rig.router.metric('fetched_tokens_total'):,.0f}\n")
    failures = run.outcomes["broken"], run.outcomes["wrong"], leaked
    print("Broken streams: {}\nWrong texts: {}\nLeaked pages: {}".format(*failures))
    for name, size in run.memory().items():
        warm = run.warm_memory[name]
        print(f"Memory growth, {name}: {(size - warm) / 2**20:+.1f} MiB, from {warm / 2**20:.0f} MiB")
    return failures


def main():
    from tiny_models import tiny_model

    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--requests", type=int, default=10_000)
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    if args.requests < 1:
        parser.error("--requests must be at least 1")
    flags = ["--kv-tokens=4096", "--host-cache-gb=0.004", "--step-tokens=128", "--dtype=float32"]
    # The workers inherit standard error. Ours stays where it was.
    with tempfile.NamedTemporaryFile(prefix="tandem-soak-", suffix=".log", delete=False) as log:
        print(f"The workers log to {log.name}")
        sys.stderr = os.fdopen(os.dup(2), "w", buffering=1)
        os.dup2(log.fileno(), 2)
    with run_rig(tiny_model(), len(ROLES), flags, ["--split=always"]) as rig:
        return int(any(soak(rig, args.requests, args.seed)))


if __name__ == "__main__":
    sys.exit(main())
