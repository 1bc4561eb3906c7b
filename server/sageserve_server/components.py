"""Starts and stops everything in a server except gRPC: the store, the cache, the models and background tasks."""

import threading
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from dataclasses import replace
from functools import partial
from typing import NamedTuple

from sageserve_engine.cache.graph_cache import GraphCache
from sageserve_engine.cache.memory import SharedMemory
from sageserve_engine.cache.writer_cache import GraphWriterCache
from sageserve_graph_store.opening import SERVER_TIMEOUT_SECONDS
from sageserve_server.background import BackgroundTasks
from sageserve_server.drift.monitor import DriftMonitor
from sageserve_server.handlers.context import ReadContext
from sageserve_server.handlers.dispatch import ReadDispatcher
from sageserve_server.handlers.event_runs import EventModel
from sageserve_server.handlers.update_graph import UpdateHandler
from sageserve_server.health import HealthMonitor
from sageserve_server.metrics import Metrics
from sageserve_server.models import ServedModels
from sageserve_server.settings import ServerSettings
from sageserve_server.warmup import compile_kernels


class Components(NamedTuple):
    models: ServedModels
    reads: ReadDispatcher
    updates: UpdateHandler
    health: HealthMonitor
    drift: DriftMonitor | None


@contextmanager
def start_components(
    settings: ServerSettings, metrics: Metrics | None, on_switch: Callable[[int], object]
) -> Iterator[Components]:
    stopping = threading.Event()
    timeout_seconds = settings.store.timeout_seconds or SERVER_TIMEOUT_SECONDS
    with replace(settings.store, timeout_seconds=timeout_seconds).opened() as opened:
        store = metrics.instrument_store(opened) if metrics else opened
        memory = None if settings.shared_cache is None else SharedMemory(settings.shared_cache)
        graph = GraphCache(store, settings.cache_bytes, memory, settings.workers)
        with closing(ServedModels(graph, settings, stopping, on_switch)) as models:
            compile_kernels(models.promoted.engine)
            context = ReadContext(store, models, settings)
            health = HealthMonitor(store, models, settings.max_staleness_seconds)
            drift = None
            if metrics and settings.drift_half_life_seconds:
                drift = DriftMonitor(models, settings.drift_half_life_seconds, metrics.publish_drift)
            background = BackgroundTasks(store, models, health, metrics, drift, stopping, settings)
            background.start()
            try:
                updates = UpdateHandler(
                    store,
                    settings.limits,
                    context.record_write,
                    GraphWriterCache(graph),
                    partial(_describe_model, models),
                )
                yield Components(models, ReadDispatcher(context), updates, health, drift)
            finally:
                stopping.set()
                background.join(1)


def _describe_model(models: ServedModels) -> EventModel:
    served = models.promoted
    return EventModel(served.version, served.engine.model.spec.event_kinds, models.graph.header)
