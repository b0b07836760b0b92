"""The autoscaler's driver against a Prometheus and pods that misbehave. They are servers on loopback."""

import asyncio
import json
import threading
import time
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import aiohttp
import pytest
from test_operator_decisions import IMAGES, SERVICE, pool, routers, spec_of, worker

from service import free_port, wait_until
from tandem_operator.autoscaler import METRICS, readings
from tandem_operator.autoscaler.readings import OUTDATED
from tandem_operator.kubernetes import children, ranks, samples, scaler
from tandem_operator.kubernetes.cache import Cache
from tandem_operator.kubernetes.keys import Keys
from tandem_operator.kubernetes.objects import SERVICE as SERVICE_LABEL

WAITING = "tandem_router_waiting_requests"
PODS = ("chat-router-x", "chat-mixed-0")


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.rfile.read(int(self.headers.get("Content-Length", 0)))
        self.server.asked.append(self.path)
        if self.path.startswith("/hang"):
            self.server.ended.wait()
            return
        status, body = self.server.answers.get(self.path, (404, ""))
        self.send_response(status)
        self.end_headers()
        self.wfile.write(body.encode())

    do_POST = do_GET

    def log_message(self, *_):
        pass


@contextmanager
def serving():
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.url, server.asked, server.ended = (
            f"http://127.0.0.1:{server.server_port}",
            [],
            threading.Event(),
        )
        metrics = "".join(f"{name} 1\n" for name in METRICS if "requests_total" not in name)
        metrics += 'tandem_router_requests_total{status="503"} 0\n'
        server.answers = {"/metrics": (200, metrics), "/status": (200, '{"role": "mixed"}')}
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.ended.set()
        server.shutdown()


@pytest.fixture
def server():
    with serving() as server:
        yield server


def series(name, pod, at, value, job="a"):
    labels = {"__name__": name, "pod": pod, "job": job, "status": "503"}
    return {"metric": labels, "values": [[at - 5, "0"], [at, str(value)]]}


def matrix(*results):
    return 200, json.dumps({"status": "success", "data": {"resultType": "matrix", "result": results}})


def whole(value, age=0):
    at = time.time() - age
    return matrix(*(series(name, pod, at, value) for name in METRICS for pod in PODS))


def test_a_sample_is_the_last_scrape_of_one_job_and_never_that_of_an_earlier_pod(server):
    async def read():
        async with aiohttp.ClientSession() as session:
            return await samples.from_prometheus(session, server.url, "ai", {"a": 0, "reborn": 200})

    server.answers["/api/v1/query"] = matrix(
        series(WAITING, "a", 100, 7),
        series(WAITING, "a", 100, 7, job="b"),
        series(WAITING, "a", 90, 1),
        series(WAITING, "reborn", 100, 5),
    )
    assert {pod: (each.at, each.values) for pod, each in asyncio.run(read()).items()} == {
        "a": (100, {WAITING: 7})
    }


def add_service(cache, name, replicas, address, **fields):
    """A service with one router and `replicas` workers, whose pods all have that address."""
    spec = spec_of(mixed={"minReplicas": 0}, router={"replicas": 1}, **fields)
    service = SERVICE | {"spec": spec.model_dump(by_alias=True, exclude_unset=True)}
    objects = [children.autoscaled(pool(spec, replicas=replicas)), *routers(spec), *[worker(spec)] * replicas]
    for each in [service, *objects]:
        metadata = each["metadata"] | {"namespace": name, "resourceVersion": "1"}
        metadata["labels"] = metadata.get("labels", {}) | {SERVICE_LABEL: "chat"}
        metadata["creationTimestamp"] = "2020-01-01T00:00:00Z"
        cache.put(each | {"metadata": metadata, "status": each.get("status", {}) | {"podIP": address}})
    return name, "chat"


@pytest.fixture
def drive(server, monkeypatch):
    """Runs a Scaler. A pod's address is taken as the start of a path on `server`."""
    monkeypatch.setattr(ranks, "url_of", lambda pod: server.url + pod["status"]["podIP"].rstrip("/"))
    monkeypatch.setattr(scaler, "INTERVAL_SECONDS", 0.02)
    stop, threads = threading.Event(), []

    def is_active():
        if stop.is_set():
            raise asyncio.CancelledError
        return True

    def run(driver):
        with suppress(asyncio.CancelledError):
            driver.run(is_active)

    def drive(cache, prometheus):
        driver = scaler.Scaler(cache, IMAGES, Keys(b"root"), prometheus, lambda key: None)
        threads.append(threading.Thread(target=run, args=(driver,), daemon=True))
        threads[-1].start()
        return driver

    yield drive
    stop.set()
    for thread in threads:  # or its last round would ask the next test's server
        thread.join(60)


@pytest.mark.parametrize(
    "answer",
    [
        lambda: whole("NaN"),
        lambda: whole(0, age=300),
        lambda: matrix(*(series(WAITING, pod, time.time(), 0) for pod in PODS)),
        matrix,
        lambda: (200, "<html>Sign in</html>"),
        lambda: (503, ""),
        None,
    ],
    ids=["NaN", "stale", "partial", "missing", "not Prometheus", "failing", "down"],
)
def test_when_prometheus_is_of_no_use_the_pods_are_read_and_an_event_says_so(server, drive, answer):
    if answer:
        server.answers["/api/v1/query"] = answer()
    cache, events = Cache(), []
    key = add_service(cache, "ai", 1, "/")
    driver = drive(cache, server.url if answer else f"http://127.0.0.1:{free_port()}")

    def told():
        found = driver.take(key)
        assert found.advice is None
        events.extend(found.events)
        return events

    wait_until(told)
    assert [event.reason for event in events] == ["PrometheusUnusable"]
    assert "/metrics" in server.asked


def test_when_prometheus_has_every_pod_none_is_read(server, drive):
    server.answers["/api/v1/query"] = whole(1)
    cache = Cache()
    key = add_service(cache, "ai", 1, "/")
    driver = drive(cache, server.url)
    wait_until(lambda: server.asked.count("/api/v1/query") > 2 * scaler.ROUNDS_BEFORE_WARNING)
    found = driver.take(key)
    assert "/metrics" not in server.asked and (found.advice, found.events) == (None, [])


def test_a_service_whose_pods_hang_delays_no_other(server, drive, monkeypatch):
    monkeypatch.setattr(samples, "TIMEOUT_S", 3600)
    cache = Cache()
    for number in range(20):
        add_service(cache, f"broken-{number}", 1, "/hang")
    key = add_service(cache, "waking", 0, "/")
    driver, found = drive(cache, None), []
    wait_until(lambda: found.append(driver.take(key).advice) or found[-1])
    assert (found[-1].before["mixed"], found[-1].after["mixed"]) == (0, 1)


def status_of(**fields):
    return 200, json.dumps({"role": "mixed"} | fields)


def test_every_data_parallel_rank_is_read_and_the_worker_has_their_mean(server, drive, monkeypatch):
    cache = Cache()
    key = add_service(cache, "ai", 1, "127.0.0.1", engine={"dp": 2})
    monkeypatch.setattr(ranks, "url_of", lambda pod: server.url)
    monkeypatch.setattr(readings, "SHORTEST_SPAN", 1e-6)
    server.answers["/api/v1/query"] = whole(1)  # which has the first rank only
    with serving() as second:
        server.answers["/status"] = status_of(ranks=[f"127.0.0.1:{second.server_port}"])
        second.answers["/metrics"] = 200, server.answers["/metrics"][1].replace("in_use 1", "in_use 101")
        driver = drive(cache, server.url)
        wait_until(lambda: driver.take(key).drain_cost.get("chat-mixed-0"))
        assert driver.take(key).drain_cost == {"chat-mixed-0": (1 + 101) / 2 + 2}  # pages, and two requests


def test_no_rank_is_called_that_is_not_on_the_workers_pods(server, drive):
    cache, events = Cache(), []
    key = add_service(cache, "ai", 1, "/", engine={"dp": 2})
    with serving() as stranger:
        server.answers["/status"] = status_of(ranks=[f"127.0.0.1:{stranger.server_port}"])
        driver = drive(cache, None)
        wait_until(lambda: events.extend(driver.take(key).events) or events)
        assert events[0].reason == "WorkerUnreachable" and "none of its pods" in events[0].message
        assert not stranger.asked


@pytest.mark.parametrize(
    ("updated_at", "state", "mark"),
    [(7, "ready", "updated"), (7, "outdated", "updated"), (0, "outdated", "outdated")],
)
def test_a_worker_is_marked_by_its_own_weights_and_the_routers_word(server, drive, updated_at, state, mark):
    cache = Cache()
    key = add_service(cache, "ai", 1, "/")
    server.answers["/status"] = status_of(capacity={"updated_at": updated_at})
    server.answers["/metrics"] = 200, f'{server.answers["/metrics"][1]}{OUTDATED}{{state="{state}"}} 1\n'
    driver, found = drive(cache, None), []
    wait_until(lambda: found.append(driver.take(key).weights) or found[-1])
    assert found[-1] == {"Pod/chat-mixed-0": mark}


def test_adapters_restart_no_pod_and_one_that_cannot_be_loaded_is_an_event(server, drive, monkeypatch):
    fields = {"engine": {"loraSlots": 2}, "adapters": [{"name": "sql", "path": "/mnt/model/sql"}]}
    with_one, without = spec_of(**fields), spec_of(engine=fields["engine"])
    assert (worker(with_one), routers(with_one)) == (worker(without), routers(without))
    with pytest.raises(ValueError, match="loraSlots"):
        spec_of(adapters=fields["adapters"])

    cache, events = Cache(), []
    key = add_service(cache, "ai", 1, "127.0.0.1", **fields)
    monkeypatch.setattr(ranks, "url_of", lambda pod: server.url)
    monkeypatch.setattr(ranks, "PORT", server.server_port)  # which takes no command
    server.answers["/status"] = status_of(capacity={"adapter_slots": 2})
    driver = drive(cache, None)
    wait_until(lambda: events.extend(driver.take(key).events) or "AdapterRefused" in str(events))
    assert "adapter sql: " in str(events)
