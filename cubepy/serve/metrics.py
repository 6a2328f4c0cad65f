"""An endpoint's figures, for Prometheus."""

from __future__ import annotations

from collections.abc import Iterator

from prometheus_client import CollectorRegistry, Counter, Histogram, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily, Metric
from prometheus_client.registry import Collector

from cubepy.nn.serving.axes import doubling
from cubepy.nn.serving.serving import Serving

CONTENT_TYPE = "text/plain; version=0.0.4; charset=utf-8"
_SECONDS = (0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30)


class Metrics(Collector):
    def __init__(self, name: str, serving: Serving) -> None:
        self._name, self._serving = name, serving
        registry = self._registry = CollectorRegistry()
        self._responses = Counter("cubepy_responses", "Inference responses", ["model", "status"], registry=registry)
        self._seconds = Histogram(
            "cubepy_response_seconds", "Time to a successful response", ["model"], buckets=_SECONDS, registry=registry
        ).labels(name)
        registry.register(self)

    def count(self, status: int, seconds: float) -> None:
        self._responses.labels(self._name, int(status)).inc()
        if status == 200:
            self._seconds.observe(seconds)

    def collect(self) -> Iterator[Metric]:
        found = self._serving.statistics()
        requests = CounterMetricFamily(
            "cubepy_requests", "Requests that reached the queue", labels=["model", "outcome"]
        )
        for outcome in ("answered", "failed", "expired", "cancelled", "refused"):
            requests.add_metric([self._name, outcome], getattr(found, outcome))
        depth = GaugeMetricFamily("cubepy_queue_depth", "Requests waiting for the model", labels=["model"])
        depth.add_metric([self._name], found.queue_depth)
        sizes = found.batch_sizes.items()
        buckets = [
            (str(float(bound)), float(sum(count for rows, count in sizes if rows <= bound)))
            for bound in doubling(range(1, self._serving.batch_size + 1))
        ]
        batches = HistogramMetricFamily("cubepy_batch_rows", "Rows in a batch, before padding", labels=["model"])
        batches.add_metric([self._name], [*buckets, ("+Inf", buckets[-1][1])], sum(n * count for n, count in sizes))
        yield from (requests, depth, batches)

    def text(self) -> bytes:
        return generate_latest(self._registry)
