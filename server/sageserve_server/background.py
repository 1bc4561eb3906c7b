"""A server's periodic tasks: health probes, metrics, drift, preloading, model refresh, log trimming and expiry."""

import threading
from collections import Counter
from collections.abc import Callable
from functools import partial

from sageserve.errors import SageServeError
from sageserve_graph_store.retention import trim_log
from sageserve_graph_store.store import GraphStore
from sageserve_server import logs
from sageserve_server.drift.monitor import DriftMonitor
from sageserve_server.expiry_scheduler import ExpiryScheduler
from sageserve_server.health import PROBE_INTERVAL_SECONDS, HealthMonitor
from sageserve_server.metrics import Metrics
from sageserve_server.models import ServedModels
from sageserve_server.settings import ServerSettings

_POLL_INTERVAL_SECONDS = 0.5
_LOG_TRIM_INTERVAL_SECONDS = 600


class BackgroundTasks:
    def __init__(
        self,
        store: GraphStore,
        models: ServedModels,
        health: HealthMonitor,
        metrics: Metrics | None,
        drift: DriftMonitor | None,
        stopping: threading.Event,
        settings: ServerSettings,
    ) -> None:
        self._models = models
        self._health = health
        self._metrics = metrics
        self._stopping = stopping
        self._reported_totals: Counter[str] = Counter()
        tasks = [
            (self._probe_and_report, PROBE_INTERVAL_SECONDS),
            (health.verify_store, _POLL_INTERVAL_SECONDS),
            (models.refresh_models, _POLL_INTERVAL_SECONDS),
            (partial(trim_log, store), _LOG_TRIM_INTERVAL_SECONDS),
        ]
        if settings.warm:
            tasks.append((models.preload_graph, _POLL_INTERVAL_SECONDS))
        if drift:
            tasks.append((drift.run_pass_if_due, _POLL_INTERVAL_SECONDS))
        if settings.keep:
            expiry = ExpiryScheduler(
                store, settings.keep, settings.allow_mass_expiry, models.find_history_limit, stopping
            )
            tasks.append((expiry.run_pass_if_due, _POLL_INTERVAL_SECONDS))
        self._threads = [threading.Thread(target=self._run_periodically, args=task, daemon=True) for task in tasks]

    def start(self) -> None:
        for thread in self._threads:
            thread.start()

    def join(self, timeout_seconds: float) -> None:
        for thread in self._threads:
            thread.join(timeout_seconds)

    def _run_periodically(self, periodic_task: Callable[[], None], interval_seconds: float) -> None:
        while not self._stopping.is_set():
            try:
                periodic_task()
            except SageServeError:
                pass  # the health probe reports store errors, and the task is retried after the interval
            except Exception as error:
                logs.log_internal_error(error)
            self._stopping.wait(interval_seconds)

    def _probe_and_report(self) -> None:
        self._health.probe_store()
        if self._metrics:
            self._report_metrics(self._metrics)

    def _report_metrics(self, metrics: Metrics) -> None:
        served, graph = self._models.promoted, self._models.graph
        totals = Counter(
            cache_hits=graph.reused_states, cache_misses=graph.computed_states, store_reads=graph.store_reads
        )
        for name, increase in (totals - self._reported_totals).items():
            getattr(metrics, name).inc(increase)
        self._reported_totals = totals
        metrics.cache_bytes.set(graph.used_bytes)
        metrics.log_lag.set(graph.seconds_since_sync)
        metrics.model_version.set(served.version)
