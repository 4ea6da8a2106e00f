"""Prometheus metrics. Every label takes its values from a fixed set, never from a request."""

import time
from collections.abc import Iterator

from prometheus_client import CollectorRegistry, Counter, Histogram, ProcessCollector
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from influence.serving.service import Service

LATENCY_BUCKETS = (0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 10)  # seconds


class ServiceCollector(Collector):
    """Reads the service's state at each scrape."""

    def __init__(self, service: Service) -> None:
        self.service = service

    def collect(self) -> Iterator[Metric]:
        service = self.service
        for name, label, description, counts in (
            ("influence_stored_rows", "table", "Rows stored since the start.", service.stored_row_counts),
            ("influence_reloads", "result", "Attempts to load a replaced run.", service.reload_counts),
        ):
            counter = CounterMetricFamily(name, description, labels=[label])
            for value, count in counts.items():
                counter.add_metric([value], count)
            yield counter
        problems = service.list_problems()
        gauge = GaugeMetricFamily("influence_problem", "1 while /health reports this problem.", labels=["kind"])
        for kind in ("reload", "forecast", "journal"):
            gauge.add_metric([kind], kind in problems)
        yield gauge
        yield GaugeMetricFamily("influence_journal_requests", "Requests in the journal.", service.journal.last_sequence)
        if (lag := service.deployment.snapshot.get_lag_seconds()) is not None:
            yield GaugeMetricFamily("influence_forecast_lag_seconds", "The present minus the forecast time.", lag)


def create_registry(service: Service) -> CollectorRegistry:
    """Return a registry of one application, so that a process can have several."""
    registry = CollectorRegistry()
    registry.register(ServiceCollector(service))
    ProcessCollector(registry=registry)
    return registry


class MetricsMiddleware:
    """Counts and times HTTP requests, by the name of their endpoint."""

    def __init__(self, app: ASGIApp, registry: CollectorRegistry) -> None:
        self.app = app
        self.requests = Counter("influence_requests", "HTTP requests.", ["endpoint", "status"], registry=registry)
        self.latency = Histogram(
            "influence_request_seconds", "HTTP latency.", ["endpoint"], registry=registry, buckets=LATENCY_BUCKETS
        )

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self.app(scope, receive, send)
        status = 500  # An exception that passes through here gets this response from an outer layer.
        start = time.perf_counter()

        async def send_and_record_status(message: Message) -> None:
            nonlocal status
            status = message.get("status", status)
            await send(message)

        try:
            await self.app(scope, receive, send_and_record_status)
        except Exception as error:
            status = getattr(error, "status_code", status)
            raise
        finally:
            endpoint = getattr(scope.get("route"), "name", "other")
            self.requests.labels(endpoint, status).inc()
            self.latency.labels(endpoint).observe(time.perf_counter() - start)
