"""Real workers of several ranks, each rank a node of its own. They are forked, which saves their imports."""

import json
import multiprocessing
import os
import tempfile
import urllib.request
from contextlib import contextmanager, suppress
from pathlib import Path

from service import free_port, wait_until
from tandem.protocol.connection import Connection, dial
from tandem.protocol.framing import ROUTER_PATH, encode
from tandem.protocol.messages import Output, ToRouter
from worker_link import ids

forks = multiprocessing.get_context("forkserver")
# What a child would import takes it longer than all else. The server cannot see the tests' own modules.
forks.set_forkserver_preload(
    [
        "httpx",
        "openai",
        "pytest",
        "torch._dynamo",
        "tandem.runner.build",
        "tandem.tiers.setup",
        "tandem.worker.command",
        "tandem.worker.worker",
        "transformers.modeling_rope_utils",
        "transformers.models.auto.configuration_auto",
        "transformers.models.llama.configuration_llama",
    ]
)


def run_node(arguments, log):
    from tandem.worker.command import main

    os.environ |= {"NCCL_HOSTID": log.stem, "NCCL_IB_DISABLE": "1"}  # so that nodes may share a GPU
    os.dup2(os.open(log, os.O_WRONLY | os.O_APPEND), 2)
    main(arguments)


def run_node_warming_up(arguments, log):
    """Warms up and pads its steps as on a GPU. Capturing runs each size, and keeps no graph."""
    from unittest.mock import Mock

    import torch

    from tandem.layers.backends.plain import PlainBackend
    from tandem.runner.forward import Forward
    from tandem.runner.runner import Runner

    plan, capture = PlainBackend.plan, Forward.capture

    def plan_replayable(self, entries, pages, padded, write):
        write(self._pages, entries.rows[:0])  # as every backend with graphs writes its plan
        self.replayable = {plan(self, entries.where(slice(0)), pages, padded, write): 1 << 20}
        return plan(self, entries, pages, padded, write)

    def capture_nothing(self, *arguments):
        capture(self, *arguments)
        os.write(2, f"captured {len(self._bodies)} bodies\n".encode())
        self._bodies, self._heads = {}, {}

    torch.cuda.CUDAGraph = torch.cuda.graph_pool_handle = Mock
    PlainBackend.plan, Forward.capture, Runner.warm_up = plan_replayable, capture_nothing, Runner._warm_up
    torch.use_deterministic_algorithms(True)  # which fills empty tensors with the largest value, or NaN
    run_node(arguments, log)


class Nodes:
    def __init__(self, model, folder, settings, run=run_node):
        settings = {"device": "cpu", "kv_tokens": 1024, "max_model_len": 256, "step_tokens": 29} | settings
        count = settings.get("tp", 1) * settings.get("pp", 1) * settings.get("dp", 1)
        flags = [f"--{name.replace('_', '-')}={value}" for name, value in settings.items()]
        flags += [f"--nodes={count}", f"--leader=127.0.0.1:{free_port()}", "--transport=tcp"]
        self.ports = [free_port() for _ in range(count)]
        self._logs = [Path(folder, f"{node}.log") for node in range(count)]
        self.processes = []
        for node, (port, log) in enumerate(zip(self.ports, self._logs, strict=True)):
            log.touch()
            arguments = [*flags, f"--node={node}", f"--port={port}", str(model)]
            self.processes.append(forks.Process(target=run, args=(arguments, log)))
            self.processes[-1].start()

    def log(self, node=0):
        return self._logs[node].read_text()

    def replicas(self):
        """The port of each, once all are ready."""

        def ready(port):
            assert all(process.is_alive() for process in self.processes), self.log()
            return status_of(port).get("state") == "ready"

        wait_until(lambda: ready(self.ports[0]), 300)
        others = [int(address.rpartition(":")[2]) for address in status_of(self.ports[0])["ranks"]]
        wait_until(lambda: all(map(ready, others)), 300)
        return [self.ports[0], *others]

    def exit_codes(self, but=None):
        processes = [process for node, process in enumerate(self.processes) if node != but]
        wait_until(lambda: not any(process.is_alive() for process in processes))
        return [process.exitcode for process in processes]


@contextmanager
def nodes(model, run=run_node, **settings):
    with tempfile.TemporaryDirectory() as folder:
        started = Nodes(model, folder, settings, run)
        try:
            yield started
        finally:
            for node, process in enumerate(started.processes):
                process.kill()
                process.join()
                print(started.log(node))  # pytest shows it when a test fails


def status_of(port):
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with suppress(OSError), opener.open(f"http://127.0.0.1:{port}/status", timeout=60) as response:
        return json.load(response)
    return {}


def answer(asks_by_port):
    """Send each port its asks, all at once, and gather the answers into them."""
    links = []
    for port, asks in asks_by_port.items():
        connection, by_id = Connection(sock := dial("127.0.0.1", port, ROUTER_PATH, 60)), {}
        for ask in asks:
            by_id[id := next(ids)] = ask
            connection.send(encode(ask.submit(id)))
        links.append((sock, connection, by_id))
    for sock, connection, by_id in links:
        with sock:
            for message in connection.messages(ToRouter):
                for id, ask in by_id.items() if isinstance(message, Output) else ():
                    ask.take(id, message)
                if all(ask.ended for ask in by_id.values()):
                    break
        assert all(ask.ended for ask in by_id.values()), "the worker went away"
