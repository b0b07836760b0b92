"""Keys, limits on a body, request ids, logs and traces."""

import argparse
import gzip
import http.server
import json
import threading

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest

from fake_worker import FakeWorker, eventually, run_router, text_model, words
from tandem.api.errors import ApiError
from tandem.api.guards import body
from tandem.api.guards.access import Access
from tandem.api.routes.table import OTHER_PATHS, ROUTES
from tandem.config.errors import SetupError
from tandem.config.keys import API_KEY, Keys, keys_from
from tandem.protocol.messages import Output, Phase, Resume, Submit

TRACE, PARENT = "4bf92f3577b34da6a3ce929d0e0e4736", "00f067aa0ba902b7"


def bearer(key):
    return {"authorization": f"Bearer {key}"}


class Collector(http.server.BaseHTTPRequestHandler):
    def do_POST(self):
        data = self.rfile.read(int(self.headers["content-length"]))
        data = gzip.decompress(data) if self.headers["content-encoding"] == "gzip" else data
        assert self.path == "/v1/traces"
        resources = ExportTraceServiceRequest.FromString(data).resource_spans
        self.server.spans += [span for one in resources for scope in one.scope_spans for span in scope.spans]
        self.send_response(200)
        self.end_headers()


@pytest.fixture(scope="module")
def guarded():
    workers = [FakeWorker("p", "prefill"), FakeWorker("d", "decode")]
    with (
        http.server.HTTPServer(("127.0.0.1", 0), Collector) as collector,
        pytest.MonkeyPatch.context() as patch,
    ):
        collector.spans = []
        threading.Thread(target=collector.serve_forever, daemon=True).start()
        patch.setenv(API_KEY, "sk-one, sk-two\n")
        patch.setenv("OTEL_BSP_SCHEDULE_DELAY", "50")
        flags = [
            "--admin-key=sk-admin",
            "--split=always",
            f"--otlp-endpoint=http://127.0.0.1:{collector.server_port}",
        ]
        with run_router(text_model(), workers, *flags) as router:
            router.http.headers.update(bearer("sk-admin"))
            router.sees(p="ready", d="ready")
            del router.http.headers["authorization"]
            patch.undo()
            yield router, *workers, collector.spans
        collector.shutdown()


def test_each_key_opens_its_own_routes_only(guarded):
    http = guarded[0].http
    for path in [
        *ROUTES,
        *OTHER_PATHS,
        "/v1/models",
        "/openapi.json",
        "/admin/workers",
        "/health/../v1/models",
        "/nothing",
    ]:
        for headers in (
            {},
            bearer("sk-on"),
            bearer("sk-one,"),
            {"authorization": "Basic sk-one"},
            {"authorization": b"Bearer \xff"},
        ):
            response = http.post(path, json={}, headers=headers)
            assert (response.status_code, response.headers["www-authenticate"]) == (401, "Bearer")
    assert [http.get(path).status_code for path in ("/health", "/metrics", "/live", "/ready")] == [200] * 4
    keys = ["sk-one", "sk-two", "sk-admin"]
    assert [http.get("/v1/models", headers=bearer(key)).status_code for key in keys] == [200, 200, 401]
    assert [http.get("/admin/workers", headers=bearer(key)).status_code for key in keys] == [401, 401, 200]


def test_a_web_page_may_call_the_api_with_its_key_and_never_admin(guarded):
    http, page = guarded[0].http, {"origin": "https://chat.example.com"}
    asking = page | {
        "access-control-request-method": "POST",
        "access-control-request-headers": "authorization",
    }
    leave = http.options("/v1/chat/completions", headers=asking)
    granted = [leave.headers[f"access-control-allow-{name}"] for name in ("origin", "methods", "headers")]
    assert (leave.status_code, granted) == (204, ["*", "GET, POST", "authorization"])
    for key, status in (("sk-one", 200), ("wrong", 401)):
        answer = http.get("/v1/models", headers=page | bearer(key))
        assert (answer.status_code, answer.headers["access-control-allow-origin"]) == (status, "*")
    assert http.post("/v1/completions", headers=asking, json={}).status_code == 401
    for answer in (
        http.options("/admin/pause", headers=asking),
        http.get("/admin/workers", headers=page | bearer("sk-admin")),
    ):
        assert not any(name.startswith("access-control") for name in answer.headers)


def test_only_an_admin_key_opens_admin_beyond_loopback():
    Access(Keys(admin=("a",))).check(
        "/admin/workers", {b"authorization": b"bearer a", b"via": b"proxy"}, "2001:db8::1"
    )
    with pytest.raises(ApiError, match="loopback"):
        Access(Keys(api=("a",))).check("/admin/workers", {b"authorization": b"Bearer a"}, "2001:db8::1")
    for header in (b"origin", b"x-forwarded-for"):
        with pytest.raises(ApiError, match="no proxy"):
            Access(Keys()).check("/admin/pause", {header: b"127.0.0.1"}, "127.0.0.1")


@pytest.mark.parametrize("value", ["", " \n", "schlüssel"])
def test_a_key_that_could_not_work_stops_the_start_and_is_not_shown(monkeypatch, value):
    monkeypatch.setenv(API_KEY, value)
    with pytest.raises(SetupError, match=API_KEY) as error:
        keys_from(argparse.Namespace(api_key=None, admin_key=None))
    assert "schl" not in str(error.value)


def test_a_request_is_logged_and_traced_across_workers_without_its_text(guarded):
    router, prefill, decode, spans = guarded
    headers = bearer("sk-one") | {"x-request-id": "mine-1", "traceparent": f"00-{TRACE}-{PARENT}-01"}
    fields = {"prompt": "a private matter", "max_tokens": 4, "stream": True}

    def work():
        first, second = prefill.expect(Submit), decode.expect(Submit)
        prefill.send(Output(prefill.load, phases=[Phase(first.id, "queue", 0.75, 0.5)] * first.traced))
        prefill.give(first, words(1), end="length")
        decode.expect(Resume)
        decode.give(second, words(2))
        decode.become("dead")
        while not isinstance(again := prefill.inbox.get(timeout=45), Submit):
            pass
        prefill.give(again, words(3, 4))

    threading.Thread(target=work, daemon=True).start()
    response = router.http.post("/v1/completions", json=fields, headers=headers)
    assert response.headers["x-request-id"] == "mine-1"

    [line] = eventually(lambda: [json.loads(line) for line in router.log().splitlines() if "mine-1" in line])
    assert line["answer_id"] in response.text
    assert (
        line.items()
        >= {"path": "/v1/completions", "status": 200, "prompt_tokens": 16, "output_tokens": 4}.items()
    )
    eventually(lambda: sum(span.trace_id.hex() == TRACE for span in spans) == 5)
    *stays, queued, request = [span for span in spans if span.trace_id.hex() == TRACE]
    assert (request.name, request.parent_span_id.hex()) == ("POST /v1/completions", PARENT)
    assert [(stay.name, stay.attributes[0].value.string_value, bool(stay.status.code)) for stay in stays] == [
        ("prefill", "p", False),
        ("decode", "d", True),
        ("decode", "p", False),
    ]
    assert {span.parent_span_id for span in (*stays, queued)} == {request.span_id}
    assert (queued.name, queued.attributes[0].value.string_value) == ("worker.queue", "p")
    assert queued.end_time_unix_nano - queued.start_time_unix_nano == pytest.approx(0.25e9)
    times = [time for stay in stays for time in (stay.start_time_unix_nano, stay.end_time_unix_nano)]
    assert (
        sorted(times) == times
        and request.start_time_unix_nano < times[0] < times[-1] <= request.end_time_unix_nano
    )
    assert not any(secret in router.log() + str(spans) for secret in ("private", "sk-", " w1"))


def test_every_answer_has_an_id_and_a_bad_one_is_replaced(guarded):
    sent = [{}, {}, {"x-request-id": "two words"}, {"x-request-id": "a" * 129}]
    given = {guarded[0].http.get("/v1/models", headers=headers).headers["x-request-id"] for headers in sent}
    assert len(given) == 4 and all(name.startswith("req-") for name in given)


@pytest.mark.parametrize(
    ("text", "limit"),
    [
        (b'{"a":' * 129 + b"1" + b"}" * 129, "128 levels"),
        (b'{"a":[' + b"[]," * 200_000 + b"1]}", "200,000 arrays, objects and keys"),
        (b'{"a":[' + b"1," * 1_200_001 + b"1]}", "1,200,000 values"),
    ],
    ids=["nesting", "containers", "values"],
)
def test_a_body_that_would_be_slow_to_decode_is_refused_by_its_limit(text, limit):
    with pytest.raises(ApiError, match=limit):
        body.decode(text)


@settings(derandomize=True, deadline=None, max_examples=60, database=None)
@given(st.text('\\"[]{}a', max_size=30), st.integers(-30, 2), st.sampled_from([128, 129]))
def test_nesting_is_counted_outside_strings_wherever_a_slice_ends(text, shift, depth):
    value = ["a" * (body.SLICE_BYTES - depth - 8 + shift) + text, text]
    for _ in range(depth - 3):
        value = [value]
    given = {"a": [text, value]} if shift % 2 else {"a": [value]}
    if depth > body.MAX_DEPTH:
        given = {"a": value[0], "b": json.loads("[" * 128 + "]" * 128)}
        with pytest.raises(ApiError, match="nesting"):
            body.decode(json.dumps(given).encode())
    else:
        assert body.decode(json.dumps(given).encode()) == given
