"""The real `tandem serve` as a fixture: `with serve(model, "--prefill=1", "--decode=1") as service:`."""

import contextlib
import json
import os
import subprocess
import sys
import tempfile
import time
from functools import cached_property
from pathlib import Path

import httpx
import openai
from prometheus_client.parser import text_string_to_metric_families

from tandem_operator.local.ports import reserve

TANDEM = (sys.executable, "-P", "-m", "tandem")


_held_ports = []


def free_port(host="127.0.0.1"):
    """It stays bound, so no other test is given it. A server with SO_REUSEADDR can still listen on it."""
    _held_ports.append(holder := reserve(host))
    return holder.getsockname()[1]


def wait_until(condition, timeout=120, what=None):
    """Return the first true value of `condition()`."""
    deadline, pause = time.monotonic() + timeout, 0.005
    while not (value := condition()):
        if time.monotonic() > deadline:
            raise AssertionError(f"after {timeout} s, still waiting for {what or condition}")
        time.sleep(pause)
        pause = min(1.5 * pause, 0.1)
    return value


class Metrics:
    """One scrape. `metrics.total(name, role="decode")` sums the samples that have those labels."""

    def __init__(self, text):
        self.text = text
        self.samples = [s for family in text_string_to_metric_families(text) for s in family.samples]

    def total(self, name, **labels):
        values = [s.value for s in self.samples if s.name == name and labels.items() <= s.labels.items()]
        assert values, f"no sample {name} {labels} in:\n{self.text}"
        return sum(values)

    __getitem__ = total

    def __contains__(self, name):
        return any(s.name == name for s in self.samples)


class Service:
    def __init__(self, process, url, log_file):
        self.process = process
        self.url = url
        self._log_file = log_file

    @cached_property
    def client(self):
        return openai.OpenAI(base_url=f"{self.url}/v1", api_key="unused", max_retries=0, timeout=240)

    @cached_property
    def model(self):
        """The model's name in the API."""
        return self.client.models.list().data[0].id

    def get(self, path):
        return httpx.get(self.url + path, timeout=60, trust_env=False)

    def workers(self):
        return self.get("/admin/workers").raise_for_status().json()

    def metrics(self):
        return Metrics(self.get("/metrics").raise_for_status().text)

    def log(self):
        """All that the service has printed, on both streams."""
        return self._log_file.read_text(errors="replace")

    def healthy(self):
        assert self.process.poll() is None, f"tandem serve ended ({self.process.returncode}):\n{self.log()}"
        try:
            return self.get("/health").status_code == 200
        except httpx.TransportError:
            return False


@contextlib.contextmanager
def launch(*arguments, command=(*TANDEM, "serve"), env=None, cwd=None):
    """Start `tandem serve ARGUMENTS` on a free port, and wait for nothing. `env` adds to the environment."""
    port = free_port()
    with tempfile.TemporaryDirectory() as folder:
        log_file = Path(folder, "serve.log")
        with log_file.open("wb") as log:
            process = subprocess.Popen(
                [*map(str, command), f"--port={port}", *map(str, arguments)],
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=subprocess.STDOUT,
                env=os.environ | (env or {}),
                cwd=cwd,
            )
        service = Service(process, f"http://127.0.0.1:{port}", log_file)
        try:
            yield service
        finally:
            process.terminate()
            try:
                process.wait(60)
            finally:
                process.kill()
                print(service.log())  # pytest shows it when a test fails


@contextlib.contextmanager
def serve(model, *flags, **options):
    """As `launch`, and wait until the service is healthy."""
    with launch(model, *flags, **options) as service:
        wait_until(service.healthy, timeout=240, what="/health")
        yield service


def printed_request(service):
    """Run the request that the service printed, as its user would, and return the answer."""
    wait_until(lambda: "Ctrl-C" in service.log())
    request = "curl " + service.log().partition("\ncurl ")[2].partition("\n\n")[0]
    return json.loads(subprocess.check_output(request, shell=True, env={"PATH": os.environ["PATH"]}))
