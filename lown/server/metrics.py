"""What `/metrics` reports, in Prometheus's format."""

from collections.abc import Iterator

from prometheus_client import CollectorRegistry, Counter, Histogram, ProcessCollector
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from lown.server.worker import Worker

OUTCOMES = ("ok", "invalid", "unauthorized", "queue_full", "disconnected", "failed")
_SECONDS_BUCKETS = (0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 120, 300)


def outcome_of(status: int) -> str:
    """Return the label under which a reply with this status is counted."""
    if status < 400:
        return "ok"
    usual = "failed" if status >= 500 else "invalid"
    return {401: "unauthorized", 429: "queue_full"}.get(status, usual)


class Metrics(Collector):
    """Counts chat requests as they end, and reads the engine's figures when it is asked."""

    def __init__(self, worker: Worker) -> None:
        self._worker = worker
        self.registry = CollectorRegistry()
        self._requests = Counter(
            "lown_requests", "Chat requests that have ended", ["outcome"], registry=self.registry
        )
        self._seconds = Histogram(
            "lown_request_seconds",
            "From the arrival of an answered request to the end of its reply",
            buckets=_SECONDS_BUCKETS,
            registry=self.registry,
        )
        for outcome in OUTCOMES:
            self._requests.labels(outcome)  # so that each is reported from the start, as 0
        self.registry.register(self)
        ProcessCollector(registry=self.registry)

    def count(self, outcome: str, seconds: float) -> None:
        self._requests.labels(outcome).inc()
        if outcome == "ok":
            self._seconds.observe(seconds)

    def collect(self) -> Iterator[Metric]:
        stats = self._worker.stats
        yield GaugeMetricFamily("lown_queue_length", "Answers that wait for room", stats.waiting)
        yield GaugeMetricFamily("lown_live_requests", "Answers being decoded", stats.live)
        yield GaugeMetricFamily("lown_cache_bytes", "Memory held for KV caches", stats.cache_bytes)
        yield CounterMetricFamily(
            "lown_passes", "Passes of the transformer, each shared by a batch", stats.passes
        )
        forwards = CounterMetricFamily(
            "lown_forwards", "FULL and TEXT-ONLY forwards, summed over answers", labels=["route"]
        )
        forwards.add_metric(["full"], stats.full_forwards)
        forwards.add_metric(["text"], stats.text_forwards)
        yield forwards
