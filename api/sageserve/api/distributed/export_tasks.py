"""What a Ray worker does in an export: it computes and writes one part, from its own nodes' neighbourhoods."""

import pickle
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import pyarrow as pa
from threadpoolctl import threadpool_limits

from sageserve.api.distributed.cluster import SharedValue
from sageserve.api.distributed.export_directory import ExportDirectory
from sageserve.errors import UnavailableError
from sageserve_engine.engine import create_engine
from sageserve_engine.predictions import iter_prediction_batches
from sageserve_graph_store.header import GraphHeader
from sageserve_graph_store.node_times import select_earlier_nodes
from sageserve_graph_store.opening import StoreSettings
from sageserve_graph_store.row_parser import parse_as_of
from sageserve_graph_store.snapshot import require_same_graph
from sageserve_graph_store.store import SCAN_PAGE
from sageserve_model_store.model import Model
from sageserve_search.index_builder import index_nodes
from sageserve_search.top_lists import create_top_list_batch, find_top_lists
from sageserve_search.vector_index import VectorIndex
from sageserve_tables.writing import create_vector_batch

_RETRY_DELAY_SECONDS = 5  # Ray retries at once, and a Redis failover takes seconds


@dataclass(frozen=True)
class ExportJob:
    """The driver fixes all of this before the first task starts."""

    store: StoreSettings
    header: GraphHeader
    model: Model
    cache_bytes: int
    top_k: int | None
    predictions: bool
    as_of: str  # the user's, or empty
    default_as_of: str  # without the user's, the time for every node that is not answered as of its own
    directory: ExportDirectory
    schema: pa.Schema
    metadata: dict[str, Any]


class _Worker:
    """It lasts between the tasks that a process runs for one job, so that they share a cache."""

    def __init__(self, job: ExportJob) -> None:
        self.job = job
        self.store = job.store.open()
        self.engine = create_engine(self.store, job.model, job.cache_bytes, caches_outputs=bool(job.top_k))
        self.shared_index: SharedValue[VectorIndex] | None = None
        self._before = parse_as_of(job.as_of, job.header)

    @cached_property
    def _index(self) -> VectorIndex:
        assert self.shared_index
        return self.shared_index.load()

    def write_part(self, part_index: int, ids: list[bytes]) -> int:
        node_count = 0

        def generate_batches() -> Iterator[pa.RecordBatch]:
            nonlocal node_count
            for page, as_of in self._split_pages(ids):
                for count, batch in self._compute_batches(page, as_of):
                    node_count += count
                    yield batch
            require_same_graph(self.store, self.job.header)

        self.job.directory.write_part(part_index, self.job.schema, generate_batches(), self.job.metadata)
        return node_count

    def _split_pages(self, ids: list[bytes]) -> Iterator[tuple[list[bytes], str]]:
        """Yield pages of ids, each with the `as_of` of its requests."""
        job = self.job
        event_prefixes = tuple(f"{kind}:".encode() for kind in job.model.spec.event_kinds)
        for start in range(0, len(ids), SCAN_PAGE):
            page = select_earlier_nodes(self.store, job.header.schema, ids[start : start + SCAN_PAGE], self._before)
            if events := [node for node in page if node.startswith(event_prefixes)]:
                yield events, job.as_of
            if others := [node for node in page if not node.startswith(event_prefixes)]:
                yield others, job.as_of or job.default_as_of

    def _compute_batches(self, ids: list[bytes], as_of: str) -> Iterator[tuple[int, pa.RecordBatch]]:
        """Yield each batch with its number of nodes."""
        if self.job.top_k:
            top_lists = find_top_lists(self.engine, self._index, ids, self.job.top_k, as_of, self._before)
            yield len(top_lists), create_top_list_batch(top_lists)
        elif self.job.predictions:
            yield from ((len(batch), batch) for batch in iter_prediction_batches(self.engine, ids, as_of))
        else:
            for page in self.engine.embed_stored_nodes(ids, as_of):
                yield len(page.ids), create_vector_batch(self.job.schema, page.ids, page.vectors)


_workers: dict[str, _Worker] = {}  # at most one, under its job's key


def export_part(
    shared_job: SharedValue[ExportJob], shared_index: SharedValue[VectorIndex] | None, part_index: int, ids: list[bytes]
) -> int:
    """Return the number of nodes. Running this again replaces the part's file, so a retry repeats no node."""
    with _use_worker(shared_job) as worker:
        worker.shared_index = shared_index
        return worker.write_part(part_index, ids)


def build_match_index(shared_job: SharedValue[ExportJob], ids: list[bytes], queries: list[bytes]) -> bytes:
    """Return the pickled index of the matches `ids`, tuned for `queries`."""
    with _use_worker(shared_job) as worker:
        job = worker.job
        as_of = job.as_of or ("" if job.model.spec.event_kinds else job.default_as_of)
        return pickle.dumps(index_nodes(worker.engine, ids, queries, job.cache_bytes, lambda _: True, as_of))


@contextmanager
def _use_worker(shared_job: SharedValue[ExportJob]) -> Iterator[_Worker]:
    try:
        if shared_job.key not in _workers:
            while _workers:
                _workers.popitem()[1].store.close()
            _workers[shared_job.key] = _Worker(shared_job.load())
        _workers[shared_job.key].job.directory.require_visible()
        with threadpool_limits(1):
            yield _workers[shared_job.key]
    except UnavailableError:
        time.sleep(_RETRY_DELAY_SECONDS)
        raise
