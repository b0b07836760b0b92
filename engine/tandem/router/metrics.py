"""A router's Prometheus metrics.

They count this router's own requests, so they add up over routers; those with a `worker` label repeat what
the worker reports. Nothing here takes a lock for a token: gauges are computed when they are scraped.
"""

from bisect import bisect_left
from collections import Counter as Tally
from collections.abc import Collection, Iterator
from itertools import accumulate

from prometheus_client import CollectorRegistry, Counter, ProcessCollector, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily, Metric

from tandem.router.fleet import Fleet
from tandem.router.stream import Stream

PREFIX = "tandem_router_"
FIRST_TOKEN_BOUNDS = (0.01, 0.025, 0.05, 0.1, 0.2, 0.3, 0.5, 0.75, 1.0, 2.0, 3.0, 5.0, 10.0, 30.0, 60.0)
BETWEEN_TOKENS_BOUNDS = (0.001, 0.0025, 0.005, 0.01, 0.015, 0.02, 0.03, 0.05, 0.075, 0.1, 0.25, 0.5, 1.0, 5.0)


class Durations:
    """A histogram for the event loop's thread alone."""

    def __init__(self, bounds: tuple[float, ...]) -> None:
        self._bounds = bounds
        self._counts = [0] * (len(bounds) + 1)
        self._sum = 0.0

    def add(self, seconds: float) -> None:
        self._counts[bisect_left(self._bounds, seconds)] += 1
        self._sum += seconds

    def __len__(self) -> int:
        return sum(self._counts)

    def family(self, name: str, text: str) -> Metric:
        buckets = list(zip([*map(str, self._bounds), "+Inf"], accumulate(self._counts), strict=True))
        return HistogramMetricFamily(PREFIX + name, text, buckets=buckets, sum_value=self._sum)


class Metrics:
    def __init__(self, fleet: Fleet, streams: Collection[Stream]) -> None:
        self._fleet, self._streams = fleet, streams
        self._registry = CollectorRegistry()
        self._registry.register(self)
        ProcessCollector(registry=self._registry)

        self.first_token = Durations(FIRST_TOKEN_BOUNDS)
        self.between_tokens = Durations(BETWEEN_TOKENS_BOUNDS)
        self.held = 0  # requests that wait for a worker's limits or adapters, and are no stream yet
        self.requests = self._counter("requests", "Generation requests that ended, by HTTP status.", "status")
        self.recoveries = self._counter("recoveries", "Times that a worker's part was taken over.", "cause")
        self.splits = self._counter("split_requests", "Requests sent to a prefill and a decode worker.")
        self.prompt_tokens = self._counter("prompt_tokens", "Prompt tokens of requests that gave a token.")
        self.cached_tokens = self._counter("cached_tokens", "Prompt tokens that nobody had to compute.")
        self.fetched_tokens = self._counter("fetched_tokens", "Prompt tokens fetched from another worker.")
        # A series that first appears at 1 is invisible to `rate`.
        for status in ("200", "400", "404", "429", "499", "503"):
            self.requests.labels(status)
        for cause in ("died", "silent", "drained", "refused"):
            self.recoveries.labels(cause)

    def _counter(self, name: str, text: str, *labels: str) -> Counter:
        return Counter(PREFIX + name, text, labels, registry=self._registry)

    def render(self) -> bytes:
        return generate_latest(self._registry)

    def collect(self) -> Iterator[Metric]:
        waiting = [stream for stream in self._streams if not (stream.leg and stream.output)]
        for name, text, value in (
            ("waiting_requests", "Requests with no first token or no worker.", len(waiting) + self.held),
            ("waiting_tokens", "Prompt tokens of the waiting requests.", sum(s.prompt_len for s in waiting)),
            ("running_requests", "Requests that are generating.", len(self._streams) - len(waiting)),
        ):
            yield GaugeMetricFamily(PREFIX + name, text, value)
        tokens = len(self.first_token) + len(self.between_tokens)
        yield CounterMetricFamily(PREFIX + "output_tokens", "Tokens generated.", tokens)
        yield self.first_token.family("time_to_first_token_seconds", "From arrival to the first token.")
        yield self.between_tokens.family("time_between_tokens_seconds", "From a stream's token to its next.")

        described = self._fleet.describe()
        workers = GaugeMetricFamily(PREFIX + "workers", "Known workers.", labels=["role", "state"])
        for labels, count in Tally((worker["role"], worker["state"]) for worker in described).items():
            workers.add_metric(labels, count)
        yield workers
        by_id = {worker["id"]: worker for worker in described if worker["state"] != "dead"}
        for name, text in (("pages", "A worker's device pages."), ("pages_in_use", "Those that are held.")):
            pages = GaugeMetricFamily(PREFIX + name, text, labels=["worker"])
            for worker_id, worker in by_id.items():
                pages.add_metric([worker_id], worker[name])
            yield pages
