"""A worker's Prometheus metrics. The loop only adds to plain numbers; a scrape reads them."""

from bisect import bisect_left
from collections.abc import Callable, Iterable, Iterator
from itertools import accumulate

from prometheus_client import generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily, Metric
from prometheus_client.registry import Collector

PREFIX = "tandem_worker_"
SECONDS = (0.001, 0.0025, 0.005, 0.01, 0.02, 0.03, 0.05, 0.075, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60)


class Durations:
    """A histogram that takes many equal observations at once: a step has one for each of its streams."""

    def __init__(self) -> None:
        self.counts = [0] * (len(SECONDS) + 1)
        self.total = 0.0

    def observe(self, seconds: float, times: int = 1) -> None:
        self.counts[bisect_left(SECONDS, seconds)] += times
        self.total += seconds * times


def gauge(name: str, text: str, value: float) -> Metric:
    return GaugeMetricFamily(PREFIX + name, text, value)


def counter(name: str, text: str, value: float) -> Metric:
    return CounterMetricFamily(PREFIX + name, text, value)


def histogram(name: str, text: str, durations: Durations) -> Metric:
    bounds = [*(str(float(bound)) for bound in SECONDS), "+Inf"]
    buckets = list(zip(bounds, accumulate(durations.counts.copy()), strict=True))
    return HistogramMetricFamily(PREFIX + name, text, buckets, durations.total)


class Exposition(Collector):
    def __init__(self, metrics: Callable[[], Iterable[Metric]]) -> None:
        self._metrics = metrics

    def collect(self) -> Iterator[Metric]:
        yield from self._metrics()

    def render(self) -> bytes:
        return generate_latest(self)
