"""OpenTelemetry traces: a span for the request, and under it one for each stay on a worker and for each
phase that a worker timed itself.

The router writes them all once the request has ended, so a worker that died has its span too. This module is
imported only when tracing is on.
"""

import os
import time

from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
from opentelemetry.sdk.resources import Resource
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor
from opentelemetry.trace import SpanKind, StatusCode, set_span_in_context
from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

from tandem.api.guards.exchange import Exchange

TRACES_PATH = "/v1/traces"
STANDARD_NAMES = {
    "prompt_tokens": "gen_ai.usage.input_tokens",
    "output_tokens": "gen_ai.usage.output_tokens",
    "answer_id": "gen_ai.response.id",
}


class Tracer:
    def __init__(self, endpoint: str, model: str) -> None:
        resource = Resource.create({"service.name": os.environ.get("OTEL_SERVICE_NAME", "tandem")})
        exporter = OTLPSpanExporter(endpoint.rstrip("/").removesuffix(TRACES_PATH) + TRACES_PATH)
        self._provider = TracerProvider(resource=resource, shutdown_on_exit=False)
        self._provider.add_span_processor(BatchSpanProcessor(exporter))
        self._tracer = self._provider.get_tracer("tandem")
        self._model = model

    def add(self, exchange: Exchange) -> None:
        now, now_ns = time.monotonic(), time.time_ns()

        def clock(moment: float) -> int:
            return now_ns - int((now - moment) * 1e9)

        figures = exchange.figures().items()
        request = self._tracer.start_span(
            exchange.method if exchange.status in (401, 404) else f"{exchange.method} {exchange.path:.200}",
            TraceContextTextMapPropagator().extract({"traceparent": exchange.traceparent.decode("latin-1")}),
            SpanKind.SERVER,
            {
                "http.request.method": exchange.method,
                "http.response.status_code": exchange.status,
                "url.path": exchange.path[:200],
                "gen_ai.request.model": self._model,
                "tandem.request_id": exchange.id,
                **{STANDARD_NAMES.get(name, f"tandem.{name}"): value for name, value in figures},
            },
            start_time=clock(exchange.arrived),
        )
        if exchange.status >= 500:
            request.set_status(StatusCode.ERROR)
        for stay in exchange.stays or ():
            span = self._tracer.start_span(
                stay.phase,
                set_span_in_context(request),
                SpanKind.CLIENT,
                {"tandem.worker": stay.worker, "tandem.role": stay.role, "tandem.choice": stay.choice},
                start_time=clock(stay.start),
            )
            if stay.lost:
                span.set_status(StatusCode.ERROR, "another worker took over")
            span.end(clock(stay.end or now))
        for choice, stream in enumerate(exchange.streams):
            for worker, name, start, end in stream.phases or ():
                self._tracer.start_span(
                    f"worker.{name}",
                    set_span_in_context(request),
                    attributes={"tandem.worker": worker, "tandem.choice": choice},
                    start_time=clock(start),
                ).end(clock(end))
        request.end(now_ns)

    def close(self) -> None:
        self._provider.shutdown()
