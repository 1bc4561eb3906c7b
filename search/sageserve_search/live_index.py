"""A vector index of the stored nodes that follows the change log in the background.

A node that an update names is reindexed before the next search. Nodes whose vectors depend on it are found by
traversing the graph, and reindexed by a throttled sweep. After a removal, or if the traversal reaches much of the
graph, the sweep covers all nodes. So it does when the clock moves under a model with a `keep`. Otherwise the clock
changes only the vectors that depend on the future rows that it passes.
"""

import threading
import time
from collections.abc import Callable, Iterator
from itertools import islice

from sageserve.errors import SageServeError, UnavailableError
from sageserve_engine.engine import Engine
from sageserve_graph_store.change_log import Change, Head
from sageserve_graph_store.set_names import strip_tag
from sageserve_kernels.blocking_hook import notify_blocking_operation, require_blocking_allowed
from sageserve_kernels.fair_lock import FairLock
from sageserve_search.dirty_nodes import DirtyNodeTracker
from sageserve_search.future_rows import FutureRows, list_future_writes, scan_future_rows
from sageserve_search.index_builder import PAGE_SIZE, build_index, get_search_prefixes, reindex_nodes
from sageserve_search.vector_index import VectorIndex, estimate_index_bytes

_POLL_INTERVAL_SECONDS = 0.05
_FULL_SWEEP_NODE_SHARE = 0.25  # sweep all nodes if more than this share is dirty
_MAX_REINDEXED_PER_CALL = 2000  # a search does not wait for a bulk load to be indexed
_SWEEP_SLEEP_RATIO = 3  # a sweep takes at most a quarter of a core


class SearchIndex:
    def __init__(self, engine: Engine, budget_bytes: int, on_internal_error: Callable[[Exception], None]) -> None:
        self._engine = engine
        self._store = engine.graph.store
        self._budget_bytes = budget_bytes
        self._on_internal_error = on_internal_error
        self._index: VectorIndex | None = None
        self._build_error: SageServeError | None = None
        self._progress = 0.0
        self._position = engine.graph.position
        self._update_lock = FairLock()  # guards writes to _index and _pending_ids
        self._pending_ids: dict[bytes, None] = {}
        self._pending_ids_for_rebuild: dict[bytes, None] | None = None  # set during a rebuild
        self._unswept_since: float | None = None  # time of the oldest change that no sweep covers yet
        self._sweeping_since: float | None = None  # time of the oldest change in the running sweep
        self._dirty_tracker = DirtyNodeTracker()
        self._future_rows = FutureRows()
        self._unscanned_clock: int | None = None  # that of the last rebuild, until the rows after it have been found
        self._must_rebuild = True
        self._closed = threading.Event()
        self._thread = threading.Thread(target=self._run_maintenance_loop, name="index", daemon=True)
        self._thread.start()

    @property
    def lag_seconds(self) -> float:
        unseen = self._position.next  # read first, since an entry moves from the log to the two timestamps
        times = [unseen.seen_at if unseen else None, self._unswept_since, self._sweeping_since]
        return time.monotonic() - min(filter(None, times)) if any(times) else 0.0

    @property
    def is_built(self) -> bool:
        return self._index is not None

    def wait_until_built(self, should_stop: Callable[[], bool]) -> None:
        while self._index is None and not (self._build_error or should_stop() or self._closed.wait(0.01)):
            pass

    def synchronize(self) -> None:
        """Indexes the nodes named by every update that the engine has seen."""
        graph = self._engine.graph
        if graph.get_encoded_head() != graph.position.head.encode():
            require_blocking_allowed()  # another worker has applied updates, which only a blocking call reads
        if self._position.next or self._pending_ids:  # in this order, since ids move from the log to _pending_ids
            notify_blocking_operation()
            self._consume_log()
            if len(self._pending_ids) <= _MAX_REINDEXED_PER_CALL:
                self._index_pending_ids()

    def refresh_stale(self, ids: list[bytes]) -> bool:
        """Reindex those of `ids` that are still pending after a bulk load, and return whether there were any."""
        if not (stale := [node for node in ids if node in self._pending_ids]):
            return False
        notify_blocking_operation()
        with self._update_lock:
            if self._index:
                reindex_nodes(self._index, self._engine, stale)
            for node in stale:
                self._pending_ids.pop(node, None)
        return True

    def get_vector_index(self) -> VectorIndex:
        if (index := self._index) is None:
            not_ready_error = UnavailableError(
                f"The search index is being built ({self._progress:.0%}). Try again shortly."
            )
            raise type(self._build_error)(str(self._build_error)) if self._build_error else not_ready_error
        return index

    def close(self) -> None:
        self._closed.set()
        self._thread.join(5)

    def _run_maintenance_loop(self) -> None:
        while not self._closed.is_set():
            try:
                self._consume_log()
                if self._must_rebuild or not (self._index and self._index.has_capacity()):
                    self._rebuild()
                elif self._unswept_since or self._sweeping_since:
                    self._sweep()
                self._build_error = None
            except SageServeError as error:
                self._build_error = type(error)(str(error))
                self._closed.wait(1)
            except Exception as error:
                self._on_internal_error(error)
                self._closed.wait(1)
            self._closed.wait(_POLL_INTERVAL_SECONDS)

    def _consume_log(self) -> None:
        with self._update_lock:
            prefix = get_search_prefixes(self._engine)[1]
            for position in self._position.iter_successors():
                self._unswept_since = self._unswept_since or position.seen_at
                self._must_rebuild |= position.change is None
                if position.change:
                    self._dirty_tracker.record_change(
                        position.head, position.change, self._engine.graph.header.directed
                    )
                    self._record_clock(position.head, position.change)
                    updated_ids = {
                        node: None for node in map(strip_tag, position.change.ids) if node.startswith(prefix)
                    }
                    if self._index:
                        self._pending_ids |= updated_ids
                    if self._pending_ids_for_rebuild is not None:
                        self._pending_ids_for_rebuild |= updated_ids
                self._position = position

    def _record_clock(self, head: Head, change: Change) -> None:
        if self._engine.model.spec.keep:
            self._dirty_tracker.is_all_dirty |= head.clock != self._position.head.clock
        elif self._engine.graph.header.schema.timed:
            self._future_rows.add(list_future_writes(change, head.clock))

    def _find_stored_future_rows(self) -> None:
        """Scan for the rows that were in the future at the last rebuild, once the clock has moved."""
        schema, clock = self._engine.graph.header.schema, self._unscanned_clock
        if clock is None or clock == self._position.head.clock or self._engine.model.spec.keep or not schema.timed:
            return
        started_at = time.monotonic()
        for timed_nodes in scan_future_rows(self._store, schema, clock, self._get_max_fanout()):
            with self._update_lock:
                self._future_rows.add(timed_nodes)
            if self._pause_sweep(started_at):
                return
            started_at = time.monotonic()
        self._unscanned_clock = None

    def _rebuild(self) -> None:
        def should_continue(progress: float) -> bool:
            self._progress = progress
            self._consume_log()
            return not self._closed.is_set()

        required_bytes = estimate_index_bytes(self._position.head.node_count, self._engine.model.spec.dimension)
        with self._update_lock:
            if 2 * required_bytes > self._budget_bytes:  # otherwise the old index serves during the rebuild
                self._index = None
                self._pending_ids = {}
            self._sweeping_since = self._sweeping_since or self._unswept_since
            self._unswept_since = None
            self._must_rebuild = False
            self._pending_ids_for_rebuild = {}
            self._future_rows, self._unscanned_clock = FutureRows(), self._position.head.clock
            self._dirty_tracker = DirtyNodeTracker()
        index = None
        try:
            index = build_index(self._engine, self._budget_bytes, should_continue)
        finally:
            with self._update_lock:
                if index:
                    self._index, self._pending_ids, self._sweeping_since = index, self._pending_ids_for_rebuild, None
                self._must_rebuild |= index is None
                self._pending_ids_for_rebuild = None

    def _sweep(self) -> None:
        index = self._index
        assert index
        with self._update_lock:
            tracker = self._dirty_tracker
            self._dirty_tracker = DirtyNodeTracker()
            tracker.is_all_dirty |= self._sweeping_since is not None  # the last sweep was interrupted
            self._sweeping_since = self._sweeping_since or self._unswept_since
            self._unswept_since = None
            clock = self._position.head.clock
        self._index_pending_ids()
        self._find_stored_future_rows()
        with self._update_lock:
            tracker.record_nodes(self._future_rows.take_visible(clock))
        for page in self._list_sweep_pages(index, tracker):
            with self._update_lock:
                started_at = time.monotonic()
                reindex_nodes(index, self._engine, page)
            if self._pause_sweep(started_at):
                return
        self._sweeping_since = None

    def _pause_sweep(self, started_at: float) -> bool:
        """Sleep in proportion to the work since `started_at`, and index new updates. Return whether to stop."""
        if self._closed.wait(min(0.2, _SWEEP_SLEEP_RATIO * (time.monotonic() - started_at))) or self._must_rebuild:
            return True
        self._consume_log()
        self._index_pending_ids()
        return False

    def _get_max_fanout(self) -> int | None:
        fanouts = self._engine.model.spec.fanouts
        return None if None in fanouts else max(filter(None, fanouts))

    def _list_sweep_pages(self, index: VectorIndex, tracker: DirtyNodeTracker) -> Iterator[list[bytes]]:
        hops, header = len(self._engine.model.spec.fanouts), self._engine.graph.header
        max_nodes = int(_FULL_SWEEP_NODE_SHARE * self._position.head.node_count)
        if (
            dirty_ids := tracker.find_dirty_nodes(self._store, header, hops, self._get_max_fanout(), max_nodes)
        ) is None:
            return index.iter_id_pages(PAGE_SIZE)
        prefix = get_search_prefixes(self._engine)[1]
        ids = [node for node in dirty_ids if node.startswith(prefix)]
        return (ids[start : start + PAGE_SIZE] for start in range(0, len(ids), PAGE_SIZE))

    def _index_pending_ids(self) -> None:
        for _ in range(0, len(self._pending_ids), PAGE_SIZE):
            with self._update_lock:
                if self._closed.is_set() or self._must_rebuild or not self._index:
                    return
                reindex_nodes(self._index, self._engine, ids := list(islice(reversed(self._pending_ids), PAGE_SIZE)))
                for _ in ids:
                    self._pending_ids.popitem()
