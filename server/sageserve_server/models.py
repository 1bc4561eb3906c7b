"""A server's loaded models: the promoted version, and a few that calls have pinned. All share one graph cache."""

import threading
import time
from collections.abc import Callable
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from sageserve.errors import ModelError, ModelNotFoundError, PreconditionError, UnavailableError
from sageserve_engine.cache.graph_cache import GraphCache
from sageserve_engine.engine import Engine
from sageserve_kernels.blocking_hook import notify_blocking_operation
from sageserve_model_store.versions import ModelStore
from sageserve_server import logs
from sageserve_server.history_limit import HistoryLimit, HistoryLimits
from sageserve_server.settings import ServerSettings
from sageserve_server.warmup import compile_kernels

if TYPE_CHECKING:
    from sageserve_search.live_index import SearchIndex

_MAX_PINNED_MODELS = 2
_PINNED_SHARE = 1 / 8  # state cache capacity, relative to the promoted model's
_PINNED_IDLE_SECONDS = 300
_PRELOADING_THREADS = 6
_SATURATED_CPU_SHARE = 0.7  # of one core
_RECENT_CALL_SECONDS = 0.02
# After this timeout the new version takes the calls, which warm the most used states.
_SWITCH_WARMUP_TIMEOUT_SECONDS = 4
_UNUSABLE_MODEL_ERRORS = (ModelError, ModelNotFoundError, PreconditionError)


@dataclass(eq=False)
class ServedModel:
    version: int
    engine: Engine
    loaded_lock: ExitStack  # tells the expiry of every worker that the version is served
    index: SearchIndex | None = None
    index_lock: threading.Lock = field(default_factory=threading.Lock)
    last_used_at: float = field(default_factory=time.monotonic)

    def close(self) -> None:
        self.loaded_lock.close()
        if self.index:
            self.index.close()


class ServedModels:
    def __init__(
        self, graph: GraphCache, settings: ServerSettings, stopping: threading.Event, on_switch: Callable[[int], object]
    ) -> None:
        """`on_switch` is called with each version that starts being served."""
        self.graph = graph
        self._settings = settings
        self._stopping = stopping
        self._on_switch = on_switch
        self._model_store = ModelStore(settings.models)
        self._history_limits = HistoryLimits(self._model_store)
        self._pinned: dict[int, ServedModel] = {}
        self._pinned_lock = threading.Lock()
        self._in_use = ExitStack()
        self._last_rejection = ""
        self._storage_warning = ""
        self._next_attempt = 0, 0.0  # the version that was last tried, and when it may be loaded again
        self._last_call_at = 0.0
        self._graph_fit_in_cache = True
        try:
            initial = self._open(self._model_store.get_promoted_version())
        except _UNUSABLE_MODEL_ERRORS as error:
            if not (fallback := self._open_fallback()):
                raise
            initial = fallback
            self._log_rejection(error, initial.version)
        self._set_promoted(initial)

    def get(self, version: int) -> ServedModel:
        self._last_call_at = time.monotonic()
        promoted = self.promoted
        if version in (0, promoted.version):
            return promoted
        if not (served := self._pinned.get(version)):
            notify_blocking_operation()
            served = self._pin(version)
        served.last_used_at = self._last_call_at
        return served

    def find_loaded(self, version: int) -> ServedModel | None:
        """Unlike `get`, this loads nothing and does not count as a use."""
        promoted = self.promoted
        return promoted if version == promoted.version else self._pinned.get(version)

    def find_history_limit(self) -> HistoryLimit | None:
        """Return the limit of the promoted or pinned model that reads furthest back, if any reads history."""
        served = self.promoted, *self._pinned.copy().values()
        return self._history_limits.find_max_limit({each.version: each.engine.model.spec for each in served})

    def ensure_index(self, served: ServedModel) -> SearchIndex:
        """Return the search index of `served`, and start building it on first use."""
        from sageserve_search.live_index import SearchIndex

        with served.index_lock:
            if served.index is None:
                served.index = SearchIndex(
                    served.engine, self._settings.search_bytes // self._settings.workers, logs.log_internal_error
                )
            return served.index

    def refresh_models(self) -> None:
        """Evict idle versions, switch to a newly promoted version, and warm its cache."""
        self._log_storage_warning()
        self._evict_pinned_models()
        self._switch_to_promoted()  # first, since a model that no longer fits the graph cannot be warmed
        served = self.promoted
        self._warn_if_cache_too_small()
        if self._settings.warm and not served.engine.is_warm:
            if not self.graph.is_preloaded:
                return
            self._warm(served, lambda: self._is_superseded(served))
        if self._settings.build_index:
            self.ensure_index(served)

    def preload_graph(self) -> None:
        """Read the graph into the cache. Every version needs it, so no promotion interrupts it."""
        for _ in () if self.graph.is_preloaded else self.graph.preload(_PRELOADING_THREADS):
            if self._stopping.is_set():
                return

    def close(self) -> None:
        for served in self.promoted, *self._pinned.values():
            served.close()
        self._in_use.close()

    def _switch_to_promoted(self) -> None:
        """Warm and serve the promoted version. If it is unusable, keep serving the current one."""
        current = self.promoted
        try:
            if (version := self._model_store.get_promoted_version()) == current.version:
                return
            if version == self._next_attempt[0] and time.monotonic() < self._next_attempt[1]:
                return
            self._next_attempt = version, time.monotonic() + self._model_store.storage.retry_seconds
            successor = self._pin(version)  # calls may pin it already, if other servers switched first
            successor.engine.check_binding()
        except (*_UNUSABLE_MODEL_ERRORS, UnavailableError) as error:
            return self._log_rejection(error, current.version)
        compile_kernels(successor.engine)  # its head may need kernels that the current one does not
        successor.last_used_at = time.monotonic()
        successor.engine.set_share(1)
        deadline = time.monotonic() + _SWITCH_WARMUP_TIMEOUT_SECONDS
        has_cached_graph = current.engine.is_warm or self.graph.is_preloaded  # if not, neither version is faster
        if has_cached_graph and self._settings.warm and not successor.engine.is_warm:
            self._warm(successor, lambda: self.graph.is_preloaded and time.monotonic() > deadline)
        if current.index:
            index = self.ensure_index(successor)
            if current.index.is_built:
                index.wait_until_built(self._stopping.is_set)
        if self._model_store.get_promoted_version() != version:  # it was rolled back meanwhile
            self._next_attempt = 0, 0.0
            return successor.engine.set_share(_PINNED_SHARE)
        with self._pinned_lock:
            self._set_promoted(successor)
            self._pinned.pop(version, None)
            # Keep it pinned for chunked reads in progress, and so that a rollback finds a warm cache.
            current.last_used_at = time.monotonic()
            self._pinned[current.version] = current
        current.engine.set_share(_PINNED_SHARE)
        logs.info("model_switched", model_version=version, previous=current.version)

    def _set_promoted(self, served: ServedModel) -> None:
        in_use = ExitStack()
        in_use.enter_context(self._model_store.lock_in_use(served.version))
        self._in_use.close()
        self._in_use = in_use
        self.promoted = served
        self._last_rejection = ""
        self._next_attempt = 0, 0.0
        self._on_switch(served.version)

    def _warm(self, served: ServedModel, should_stop: Callable[[], bool]) -> None:
        started_at = checked_at = time.monotonic()
        saturated = False
        for _ in served.engine.warm(_PRELOADING_THREADS):
            now = time.monotonic()
            # Preloading is not throttled, since calls are slow until it finishes.
            if self.graph.is_preloaded and self._last_call_at > started_at - _RECENT_CALL_SECONDS:
                saturated = self._sleep_and_check_saturation(
                    (now - started_at) * self._get_sleep_ratio(served, saturated)
                )
            if self._stopping.is_set():
                return
            if now > checked_at + 0.25:
                checked_at = now
                if should_stop():
                    return
            started_at = time.monotonic()
        logs.info("warmed", model_version=served.version)

    def _get_sleep_ratio(self, served: ServedModel, saturated: bool) -> float:
        """Return the warmup's sleep time per unit of work time while calls are arriving."""
        return 15 if saturated and served is self.promoted else 1  # calls compute the states that they need

    def _sleep_and_check_saturation(self, seconds: float) -> bool:
        """Sleep for `seconds`, up to 1, and return whether other threads saturated the CPU meanwhile."""
        started_at, cpu_start = time.monotonic(), time.process_time()
        self._stopping.wait(min(1, seconds))
        return time.process_time() - cpu_start > _SATURATED_CPU_SHARE * (time.monotonic() - started_at)

    def _is_superseded(self, served: ServedModel) -> bool:
        return not self._last_rejection and self._model_store.get_promoted_version() != served.version

    def _warn_if_cache_too_small(self) -> None:
        size = self.graph.format_required_cache_size()
        if size and self._graph_fit_in_cache:
            logs.warning("graph_exceeds_cache", cache_size_to_hold_it=size)
        self._graph_fit_in_cache = size is None

    def _pin(self, version: int) -> ServedModel:
        with self._pinned_lock:
            if version == self.promoted.version:
                return self.promoted
            served = self._pinned.get(version) or self._open(version, _PINNED_SHARE)
            self._pinned[version] = served
            return served

    def _evict_pinned_models(self) -> None:
        versions = self._model_store.list_versions()
        idle_before = time.monotonic() - _PINNED_IDLE_SECONDS
        with self._pinned_lock:
            newest_first = sorted(self._pinned.values(), key=lambda served: -served.last_used_at)
            active = [
                served for served in newest_first if served.version in versions and served.last_used_at > idle_before
            ]
            self._pinned = {served.version: served for served in active[:_MAX_PINNED_MODELS]}
        for served in newest_first:
            if served not in active[:_MAX_PINNED_MODELS]:
                served.close()

    def _log_rejection(self, error: Exception, still_serving: int) -> None:
        if str(error) != self._last_rejection:
            logs.warning("model_refused", reason=str(error), still_serving=still_serving)
        self._last_rejection = str(error)

    def _log_storage_warning(self) -> None:
        warning = self._model_store.storage.get_warning()
        if warning and not self._storage_warning:
            logs.warning("model_store_unavailable", reason=warning)
        elif self._storage_warning and not warning:
            logs.info("model_store_available")
        self._storage_warning = warning

    def _open_fallback(self) -> ServedModel | None:
        """Open the version that a server would still be serving if it had been running through the promotions."""
        for version in filter(None, [self._settings.fallback_version, *self._model_store.list_previously_promoted()]):
            with suppress(*_UNUSABLE_MODEL_ERRORS):
                return self._open(version)
        return None

    def _open(self, version: int, share: float = 1) -> ServedModel:
        model = self._model_store.load(version)
        try:
            engine = Engine(self.graph, model, self._settings.limits, share)
        except ModelError as error:
            raise ModelError(f"Model version {version}: {error} See `sageserve models list`.") from None
        loaded_lock = ExitStack()
        loaded_lock.enter_context(self._model_store.lock_loaded(version))
        return ServedModel(version, engine, loaded_lock)
