"""Every stored node's vector or prediction, a page at a time."""

import shutil
import tempfile
from collections.abc import Callable, Iterable, Iterator
from itertools import batched, chain, compress

import numpy as np
import pyarrow as pa
from threadpoolctl import threadpool_limits

from sageserve.errors import PreconditionError
from sageserve_engine.cache.budget import compute_required_budget
from sageserve_engine.cache.graph_cache import GraphCache
from sageserve_engine.cache.memory import DiskMemory
from sageserve_engine.engine import Engine
from sageserve_engine.predictions import iter_prediction_batches
from sageserve_graph_store.node_times import select_earlier_nodes
from sageserve_graph_store.row_parser import parse_as_of
from sageserve_graph_store.snapshot import require_same_graph, scan_distinct_ids
from sageserve_graph_store.store import GraphReader
from sageserve_kernels.arrays import Floats
from sageserve_kernels.ids import Ids, assign_buckets
from sageserve_kernels.progress import Progress
from sageserve_kernels.read_ahead import map_ahead
from sageserve_model_store.model import Model

_HISTORY_DEPTH = 2**14  # members of a sample, which Redis reads within milliseconds
_MAX_HALF_EDGE_BYTES = 32  # in the graph tier, with a margin
_IDS_PER_SORT, _IDS_PER_PAGE = 2**22, 2048


class Export:
    """A node that exists throughout appears once, with the vector that it had at some version in between."""

    def __init__(
        self,
        store: GraphReader,
        model: Model,
        cache_bytes: int | None,
        shard: tuple[int, int],
        progress: Progress,
        as_of: str = "",
    ) -> None:
        """With `as_of`, a node whose own time is not earlier is left out."""
        self._store = store
        self._shard, self._shard_count = shard
        self._progress = progress
        self._engine = _create_engine(store, model, cache_bytes, reads_past=bool(as_of or model.spec.event_kinds))
        self._first = self._engine.graph.position.head
        self._header = self._engine.graph.header
        self._as_of = as_of
        self._time = parse_as_of(as_of, self._header)

    def pages(self) -> Iterator[tuple[list[bytes], Floats]]:
        yield [], np.empty((0, self._engine.model.spec.dimension), np.float32)  # gives the width, even with no nodes
        pages = self._map_nodes("Embedding nodes", lambda ids: self._engine.embed_stored_nodes(ids, self._as_of))
        yield from ((page.ids, page.vectors) for page in pages)

    def iter_predictions(self) -> Iterator[pa.RecordBatch]:
        return self._map_nodes("Scoring nodes", lambda ids: iter_prediction_batches(self._engine, ids, self._as_of))

    def _map_nodes[Page](self, stage: str, compute: Callable[[list[bytes]], Iterable[Page]]) -> Iterator[Page]:
        """Fill the cache, and then yield what `compute` gives for the ids of this shard."""

        def compute_pages(ids: list[bytes]) -> tuple[int, list[Page]]:
            return len(ids), list(compute(self._select_nodes(ids)))

        # Two threads with one core each, so that one computes while the other waits for the store or the disk.
        with threadpool_limits(1):
            with self._progress("Reading nodes", self._first.node_count) as advance:
                for count in self._engine.graph.preload(threads=2):
                    advance(count)
            with self._progress("Computing hidden states", None) as advance:
                for count in self._engine.warm():
                    advance(count)
            with self._progress(stage, self._first.node_count) as advance:
                for count, pages in map_ahead(compute_pages, self._iter_id_pages(), threads=2):
                    yield from pages
                    advance(count)
        require_same_graph(self._store, self._header)

    def _iter_id_pages(self) -> Iterator[list[bytes]]:
        if not self._header.schema.timed:
            yield from scan_distinct_ids(self._store)
            return
        for ids in batched(chain.from_iterable(scan_distinct_ids(self._store)), _IDS_PER_SORT, strict=False):
            yield from map(list, batched(self._engine.sort_by_locality(list(ids)), _IDS_PER_PAGE, strict=False))

    def graph_versions(self) -> dict[str, str]:
        """Equal if the graph did not change."""
        last = self._engine.graph.position.head
        return {"graph_version": self._first.version, "last_graph_version": last.version}

    def _select_nodes(self, page: list[bytes]) -> list[bytes]:
        shards = assign_buckets(Ids.from_list(page).compute_hashes(), self._shard_count)
        ours = list(compress(page, shards == self._shard))
        return select_earlier_nodes(self._store, self._header.schema, ours, self._time)


def _create_engine(store: GraphReader, model: Model, cache_bytes: int | None, reads_past: bool) -> Engine:
    """Every node is read and every hidden state is needed, so where they do not fit in memory they go to disk."""
    engine = Engine(GraphCache(store, cache_bytes), model, caches_outputs=False)
    needed = compute_required_budget(engine.graph.graph_bytes) + engine.count_hidden_state_bytes()
    if needed <= engine.graph.budget_bytes:
        # Nodes that are answered as of the past read beyond the newest members, which otherwise takes a page each.
        if reads_past and needed + store.count_half_edges() * _MAX_HALF_EDGE_BYTES <= engine.graph.budget_bytes:
            engine.graph.require_depth(_HISTORY_DEPTH)
        return engine
    # A write to a mapped file on a full disk ends the process with SIGBUS, so the space is checked first.
    if (free_bytes := shutil.disk_usage(directory := tempfile.gettempdir()).free) < needed + needed // 4:
        raise PreconditionError(
            f"The graph does not fit in `cache_size`, so it needs {needed + needed // 4:,} bytes in {directory}, which "
            f"has {free_bytes:,} free. Raise `cache_size`, or set TMPDIR to a directory with more space."
        )
    return Engine(GraphCache(store, needed + needed // 4, DiskMemory()), model, caches_outputs=False)
