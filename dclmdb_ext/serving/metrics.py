"""Prometheus metrics, summed over the workers."""

import datetime
import functools
import os
import time
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import prometheus_client as prometheus
from prometheus_client.core import GaugeMetricFamily, Metric
from prometheus_client.multiprocess import MultiProcessCollector
from prometheus_client.registry import Collector
from starlette.responses import Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from dclmdb_ext.experiments.ab_test import CONTROL
from dclmdb_ext.persistence.store.records import MICROSECONDS_PER_SECOND
from dclmdb_ext.serving.options import METRICS_VARIABLE
from dclmdb_ext.serving.reloader import ModelReloader, ServedModel
from dclmdb_ext.serving.store_client import StoreClient

_LATENCY_BUCKETS_SECONDS = (0.0005, 0.001, 0.0025, 0.005, 0.01, 0.025, 0.1, 0.5, 2.5)


class Metrics(Collector):
    """One worker's request metrics, and a collector of gauges that describe its model.

    Args:
        reloaders: Provide the current models, by variant.
        worker_count: With more than one, workers share their metrics through mapped files.
    """

    def __init__(self, reloaders: dict[str, ModelReloader], worker_count: int) -> None:
        self._reloaders, self._registry = reloaders, prometheus.CollectorRegistry()
        self._registry.register(self)
        if worker_count > 1:
            MultiProcessCollector(self._registry)
        local_registry = None if worker_count > 1 else self._registry
        latency = prometheus.Histogram(
            "dclmdb_request_seconds",
            "Request latency in seconds",
            ["route", "status"],
            registry=local_registry,
            buckets=_LATENCY_BUCKETS_SECONDS,
        )
        self.get_latency_histogram = functools.cache(latency.labels)
        create_counter = functools.partial(prometheus.Counter, registry=local_registry)
        self._list_counter = create_counter("dclmdb_lists", "Responses of /recommend")
        self._empty_counter = create_counter("dclmdb_empty_lists", "Of those, with no item")
        self._fallback_counter = create_counter("dclmdb_fallbacks", "Cold-start fallback responses")
        self.event_counter = create_counter("dclmdb_events", "Events that were stored")
        self.unlogged_counter = create_counter("dclmdb_unlogged_lists", "Lists that the store lost")
        if worker_count > 1:
            self.get_latency_histogram("/health", 200)  # creates the histogram's file
            _preallocate_metric_files()

    def record_list(self, served: ServedModel, items: np.ndarray, is_fallback: bool) -> None:
        """Counts one response of /recommend."""
        served.is_listed[items] = True
        self._list_counter.inc()
        if is_fallback:
            self._fallback_counter.inc()
        if not len(items):
            self._empty_counter.inc()

    def watch_store(self, store: StoreClient) -> None:
        """Adds gauges that report the state of the event store `store`."""
        self._registry.register(_StoreCollector(store, self._reloaders[CONTROL]))

    def collect(self) -> Iterator[Metric]:
        served = self._reloaders[CONTROL].served
        statuses = [reloader.served.status for reloader in self._reloaders.values()]
        model_gauge = GaugeMetricFamily(
            "dclmdb_model", "The model in use", labels=["version", "method"]
        )
        model_gauge.add_metric([served.status["version"], served.status["method"]], 1)
        yield model_gauge
        yield GaugeMetricFamily(
            "dclmdb_model_file_refused",
            "1 while the latest model file cannot be served",
            value=any(status["problem"] is not None for status in statuses),
        )
        saved_time = datetime.datetime.fromisoformat(served.status["saved"]).timestamp()
        yield GaugeMetricFamily(
            "dclmdb_model_age_seconds",
            "Time since the model was last fitted or updated",
            value=time.time() - saved_time,
        )
        yield GaugeMetricFamily(
            "dclmdb_coverage",
            "The share of the items that this version has listed",
            value=np.count_nonzero(served.is_listed) / len(served.is_listed),
        )

    def render_response(self) -> Response:
        """Returns all metrics in the Prometheus text format."""
        text = prometheus.generate_latest(self._registry)
        return Response(text, media_type=prometheus.CONTENT_TYPE_LATEST)


class _StoreCollector(Collector):
    def __init__(self, store: StoreClient, reloader: ModelReloader) -> None:
        self._store, self._reloader = store, reloader

    def collect(self) -> Iterator[Metric]:
        backlog = self._store.measure_backlog(self._reloader.served.engine.model.event_offsets)
        yield GaugeMetricFamily(
            "dclmdb_store_up",
            "0 while the event store cannot be read or written",
            value=backlog is not None and self._store.problem is None,
        )
        if backlog is None:
            return
        yield GaugeMetricFamily(
            "dclmdb_pending_events",
            "Events that the model has not learnt",
            value=backlog.event_count,
        )
        first_time = backlog.first_sequence and backlog.first_sequence / MICROSECONDS_PER_SECOND
        yield GaugeMetricFamily(
            "dclmdb_event_lag_seconds",
            "The age of the oldest of them",
            value=max(time.time() - first_time, 0) if first_time else 0,
        )


def _preallocate_metric_files() -> None:
    """Preallocates this worker's sparse mapped files, to prevent SIGBUS on a full disk."""
    for path in Path(os.environ[METRICS_VARIABLE]).glob(f"*_{os.getpid()}.db"):
        contents = path.read_bytes()
        with path.open("r+b") as file:
            # prometheus_client doubles a file when it is full.
            file.write(contents.ljust(2 * len(contents), b"\0"))


class LatencyMiddleware:
    """Records the latency of each request, by route and status code."""

    def __init__(self, app: ASGIApp, metrics: Metrics) -> None:
        self._app, self._get_latency_histogram = app, metrics.get_latency_histogram

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        start, status = time.perf_counter(), 500

        async def send_and_record_status(message: Message) -> None:
            nonlocal status
            status = message.get("status", status)
            await send(message)

        try:
            await self._app(scope, receive, send_and_record_status)
        finally:  # labelling by raw path would make the metric's cardinality unbounded
            route = getattr(scope.get("route"), "path", "other")
            self._get_latency_histogram(route, status).observe(time.perf_counter() - start)
