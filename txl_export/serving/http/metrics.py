"""What /metrics reports, in Prometheus's format."""

from collections.abc import Iterator, Sized

from prometheus_client import CollectorRegistry, Counter, Histogram, ProcessCollector
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from txl_export.streams.scheduler import Scheduler


class Metrics(Collector):
    def __init__(self, scheduler: Scheduler, sessions: Sized, slots: Sized) -> None:
        self._scheduler, self._sessions, self._slots = scheduler, sessions, slots
        self.registry = registry = CollectorRegistry()
        self.requests = Counter(
            "txl_requests", "Requests answered; 499 is a client that left.", ["route", "status"],
            registry=registry,
        )  # fmt: skip
        self.seconds = Histogram(
            "txl_request_seconds", "Time to answer.", ["route"], registry=registry
        )
        ProcessCollector(registry=registry)
        registry.register(self)

    def collect(self) -> Iterator[Metric]:
        scheduler = self._scheduler
        yield CounterMetricFamily("txl_steps", "Steps of the model.", scheduler.steps)
        yield CounterMetricFamily("txl_prompt_tokens", "Tokens read.", scheduler.tokens_read)
        yield CounterMetricFamily(
            "txl_generated_tokens", "Tokens made.", scheduler.tokens_generated
        )
        yield GaugeMetricFamily("txl_running", "Choices being run.", scheduler.running)
        yield GaugeMetricFamily("txl_waiting", "Choices in the queue.", scheduler.waiting)
        yield GaugeMetricFamily("txl_sessions", "Open sessions.", len(self._sessions))
        yield GaugeMetricFamily("txl_slots", "Memories in the pool.", len(self._slots))
