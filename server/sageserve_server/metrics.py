"""Prometheus metrics. With several workers, each writes files to a shared directory that the supervisor serves."""

import os
import time
from functools import cache
from pathlib import Path
from typing import Any

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, multiprocess, start_http_server

from sageserve.errors import PreconditionError
from sageserve_graph_store.store import GraphStore
from sageserve_server.drift.collector import DriftCollector
from sageserve_server.drift.state import DriftState, get_state_path, load_states, save_state
from sageserve_server.settings import ServerSettings

_LATENCY_BUCKETS_SECONDS = (0.0005, 0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 10)
_SIZE_BUCKETS = (1, 2, 4, 8, 16, 32, 64, 128, 256, 1024, 4096)


MULTIPROCESS_DIRECTORY_VARIABLE = "PROMETHEUS_MULTIPROC_DIR"


class Metrics:
    def __init__(self, settings: ServerSettings) -> None:
        self.registry = CollectorRegistry()
        self._shared_directory = Path(os.environ[MULTIPROCESS_DIRECTORY_VARIABLE]) if settings.workers > 1 else None
        self._drift_state: DriftState = {}
        self.registry.register(DriftCollector(lambda: [self._drift_state], settings.drift_half_life_seconds))
        common_options: dict[str, Any] = {"namespace": "sageserve", "registry": self.registry}

        def create_histogram(
            name: str, description: str, *labels: str, buckets: tuple[float, ...] = _LATENCY_BUCKETS_SECONDS
        ) -> Any:
            return cache(Histogram(name, description, labels, buckets=buckets, **common_options).labels)

        self.call_seconds = create_histogram("call_seconds", "Calls and how long they took.", "method", "status")
        self.queue_seconds = create_histogram("queue_wait_seconds", "How long a batch's oldest call waited.", "lane")
        self.batch_calls = create_histogram("batch_calls", "Calls in a batch.", "lane", buckets=_SIZE_BUCKETS)
        self.store_seconds = create_histogram("store_seconds", "How long the store took.", "operation")
        self.cache_hits = Counter("cache_hits", "States that were taken from the cache.", **common_options)
        self.cache_misses = Counter("cache_misses", "States that had to be computed.", **common_options)
        self.store_reads = Counter(
            "cache_store_reads", "Ids, features and samples read into the cache.", **common_options
        )
        self.cache_bytes = Gauge(
            "cache_bytes", "Bytes in use in the cache.", multiprocess_mode="livesum", **common_options
        )
        self.log_lag = Gauge(
            "log_lag_seconds",
            "Time since the cache was known to be current.",
            multiprocess_mode="livemax",
            **common_options,
        )
        self.model_version = Gauge(
            "model_version", "The version being served.", multiprocess_mode="livemin", **common_options
        )

    def publish_drift(self, state: DriftState) -> None:
        self._drift_state = state
        if self._shared_directory:
            save_state(state, self._shared_directory, os.getpid())

    def instrument_store(self, store: GraphStore) -> GraphStore:
        for operation in ("log_after", "read", "commit"):
            setattr(store, operation, _wrap_with_timer(getattr(store, operation), self.store_seconds(operation)))
        return store


def _wrap_with_timer(function: Any, histogram: Any) -> Any:
    def call_with_timer(*arguments: object) -> Any:
        started_at = time.perf_counter()
        try:
            return function(*arguments)
        finally:
            histogram.observe(time.perf_counter() - started_at)

    return call_with_timer


def create_multiprocess_registry(directory: str, settings: ServerSettings) -> CollectorRegistry:
    registry = CollectorRegistry()
    multiprocess.MultiProcessCollector(registry, directory)
    registry.register(DriftCollector(lambda: load_states(Path(directory)), settings.drift_half_life_seconds))
    return registry


def remove_worker_metrics(directory: str, pid: int) -> None:
    """Remove the gauges of a worker that has died."""
    multiprocess.mark_process_dead(pid, directory)
    get_state_path(Path(directory), pid).unlink(missing_ok=True)


def start_metrics_server(registry: CollectorRegistry, host: str, port: int) -> int:
    try:
        return int(start_http_server(port, host, registry)[0].server_port)
    except OSError as error:
        raise PreconditionError(
            f"Cannot serve metrics on {host}:{port}: {error.strerror}. Change `metrics_port`."
        ) from None
