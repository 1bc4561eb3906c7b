"""Probes of the store, which determine the health status of the server."""

import time

from sageserve.errors import DataLossError, SageServeError, UnavailableError
from sageserve_graph_store.store import GraphStore
from sageserve_server.models import ServedModels

PROBE_INTERVAL_SECONDS = 0.1
_UNHEALTHY_AFTER_SECONDS = 2.0


class HealthMonitor:
    def __init__(self, store: GraphStore, models: ServedModels, max_staleness_seconds: float) -> None:
        self._store = store
        self._models = models
        self._max_staleness_seconds = max_staleness_seconds
        self._probe_started_at: float | None = None
        self._probe_error: SageServeError | None = None
        self._data_loss_error: DataLossError | None = None

    @property
    def stalled_seconds(self) -> float:
        """The duration of the probe in progress, or 0 if there is none."""
        started_at = self._probe_started_at
        return 0.0 if started_at is None else time.monotonic() - started_at

    def get_health_error(self) -> SageServeError | None:
        """Return the reason why the server should receive no calls, or None if it is healthy."""
        if self._data_loss_error or self._models.graph.seconds_since_sync < self._max_staleness_seconds:
            return self._data_loss_error
        is_stalled = self.stalled_seconds > _UNHEALTHY_AFTER_SECONDS
        return self._probe_error or (self.create_stall_error() if is_stalled else None)

    def create_stall_error(self) -> UnavailableError:
        return UnavailableError(f"The store at {self._store.location} is not answering.")

    def probe_store(self) -> None:
        """Apply new log entries to the cache, and check that the model fits the graph and all shards respond."""
        self._probe_started_at = started_at = time.monotonic()
        try:
            self._models.graph.synchronize(started_at - PROBE_INTERVAL_SECONDS)
            self._models.promoted.engine.check_binding()
            self._store.count_half_edges()  # queries every shard
            self._probe_error = None
        except SageServeError as error:
            self._probe_error = error.with_traceback(None)
        finally:
            self._probe_started_at = None

    def verify_store(self) -> None:
        """Finish applying an update whose writer died, and detect a shard that has lost writes."""
        try:
            self._store.ensure_applied(verify=True)
            self._data_loss_error = None
        except DataLossError as error:
            self._data_loss_error = error
