"""The driver of an export on Ray. It lists the ids once, and Ray schedules and retries a task for each part."""

from collections.abc import Callable, Generator, Iterator
from contextlib import closing
from itertools import batched, chain, islice
from typing import Any

import ray

from sageserve.api.distributed.cluster import (
    MAX_RETRIES,
    SharedValue,
    connect,
    count_resources,
    resolve_store_path,
    share_value,
)
from sageserve.api.distributed.export_directory import ExportDirectory
from sageserve.api.distributed.export_tasks import ExportJob, build_match_index, export_part
from sageserve.api.watching import Watcher
from sageserve.errors import PreconditionError, UnavailableError
from sageserve_engine.planner.visibility import get_default_time
from sageserve_engine.predictions import create_prediction_schema, select_predicted_nodes
from sageserve_graph_store.header import GraphHeader
from sageserve_graph_store.opening import StoreSettings
from sageserve_graph_store.row_parser import parse_as_of
from sageserve_graph_store.snapshot import require_same_graph
from sageserve_graph_store.store import GraphStore
from sageserve_graph_store.timestamps import NO_TIME, as_text
from sageserve_kernels.locations import Location
from sageserve_kernels.progress import Advance
from sageserve_model_store.model import Model
from sageserve_search.index_builder import get_model_prefixes
from sageserve_search.top_lists import TOP_LIST_SCHEMA
from sageserve_search.vector_index import TUNING_QUERIES, VectorIndex, estimate_index_bytes, sample_ids
from sageserve_tables.id_listing import IdListing
from sageserve_tables.staging_database import open_staging_database
from sageserve_tables.writing import create_vector_schema

DEFAULT_CACHE_BYTES = 10**9
_MAX_NODES_PER_PART = 2**16
_MIN_NODES_PER_PART = 256
_PARTS_PER_WORKER = 8  # so that the workers of a small job finish at about the same time
_TASKS_PER_CPU = 2  # one is queued, which also shows Ray's autoscaler the demand
_CANCEL_TIMEOUT_SECONDS = 10
_TASK_OPTIONS: dict[str, Any] = {
    "num_cpus": 1,
    "max_retries": MAX_RETRIES,
    "retry_exceptions": [UnavailableError, OSError],
}


def create_job(
    out: Location,
    settings: StoreSettings,
    store: GraphStore,
    model: Model,
    cache_bytes: int | None,
    top_k: int | None,
    predictions: bool,
    metadata: dict[str, Any],
) -> ExportJob:
    """Check the input, before any connection to Ray. `metadata` has the user's `as_of`, if there is one."""
    directory, header = ExportDirectory(out), store.read_header()
    directory.require_empty()
    as_of = metadata.get("as_of", "")
    default_as_of = "" if as_of else format_default_as_of(header, store.ensure_applied().clock)
    if top_k:
        schema = TOP_LIST_SCHEMA
    elif predictions:
        schema = create_prediction_schema(model, header.schema)
    else:
        schema = create_vector_schema("embedding", model.spec.dimension)
    return ExportJob(
        store=resolve_store_path(settings),
        header=header,
        model=model,
        cache_bytes=cache_bytes or DEFAULT_CACHE_BYTES,
        top_k=top_k,
        predictions=predictions,
        as_of=as_of,
        default_as_of=default_as_of,
        directory=directory,
        schema=schema,
        metadata=metadata | ({"default_as_of": default_as_of} if default_as_of else {}),
    )


def format_default_as_of(header: GraphHeader, clock: int) -> str:
    """Return the time just after `clock`, or "" if the graph has none."""
    if clock == NO_TIME:
        return ""
    time = get_default_time(clock)
    # A large counter's text has fewer than six exact decimals.
    while parse_as_of(text := as_text(time, header.schema.counted_time), header) <= clock:
        time += time - clock
    return text


def export_on_ray(
    address: str, job: ExportJob, store: GraphStore, worker_count: int | None, watcher: Watcher
) -> tuple[int, dict[str, str]]:
    """Return the number of nodes, and the graph's first and last version."""
    first_head = store.ensure_applied()
    with connect(address), job.directory.open_for_parts(), open_staging_database() as database:
        scan = _IdScan(job)
        with watcher.progress("Listing nodes", first_head.node_count) as advance:
            listing = IdListing(database, scan.iter_ids(store, advance))
        shared_job, shared_index = share_value(job), None
        if job.top_k:
            with watcher.progress("Indexing matches", None):
                shared_index = _build_index(shared_job, listing, scan)
        node_counts = []
        with (
            watcher.progress("Exporting nodes", scan.query_count) as advance,
            closing(_run_parts(shared_job, shared_index, listing, scan, worker_count)) as results,
        ):
            for node_count in results:
                node_counts.append(node_count)
                advance(node_count)
        require_same_graph(store, job.header)
        versions = {"graph_version": first_head.version, "last_graph_version": store.ensure_applied().version}
        counts = {"nodes": sum(node_counts), "parts": len(node_counts)}
        job.directory.mark_complete(len(node_counts), job.metadata | counts | versions)
    return sum(node_counts), versions


class _IdScan:
    """Selects and counts the ids to export, which are the queries, and those that may be their matches."""

    def __init__(self, job: ExportJob) -> None:
        self._job = job
        prefixes = get_model_prefixes(job.model, job.header.schema) if job.top_k else (b"", b"")
        self.query_prefix, self.match_prefix = prefixes
        self.query_count = self._match_count = 0

    def iter_ids(self, store: GraphStore, advance: Advance) -> Iterator[bytes]:
        for page in store.scan():
            advance(len(page))
            ids = select_predicted_nodes(self._job.model, page) if self._job.predictions else page
            ids = [node for node in ids if node.startswith((self.query_prefix, self.match_prefix))]
            self.query_count += sum(node.startswith(self.query_prefix) for node in ids)
            if self._job.top_k:
                self._match_count += sum(node.startswith(self.match_prefix) for node in ids)
                self._require_index_capacity()
            yield from ids

    def _require_index_capacity(self) -> None:
        if estimate_index_bytes(self._match_count, self._job.model.spec.dimension) > self._job.cache_bytes:
            raise PreconditionError(
                f"With `top_k`, each task holds an index of all possible matches. There are {self._match_count:,} or "
                f"more, and their index exceeds `cache_size`, which is {self._job.cache_bytes:,} bytes. Raise it, or "
                "export the vectors."
            )


def _build_index(shared_job: SharedValue[ExportJob], listing: IdListing, scan: _IdScan) -> SharedValue[VectorIndex]:
    stride = max(1, scan.query_count // TUNING_QUERIES)
    queries = list(islice(listing.iter_ids(scan.query_prefix), 0, None, stride))
    matches = list(listing.iter_ids(scan.match_prefix))
    task = ray.remote(**_TASK_OPTIONS)(build_match_index)
    reference = task.remote(shared_job, matches, sample_ids(queries or matches, TUNING_QUERIES))
    (pickled_index,) = _iter_results(iter([reference]), lambda: 1)
    return SharedValue(pickled_index)


def _run_parts(
    shared_job: SharedValue[ExportJob],
    shared_index: SharedValue[VectorIndex] | None,
    listing: IdListing,
    scan: _IdScan,
    worker_count: int | None,
) -> Generator[int]:
    """Yield each part's number of nodes, as it finishes."""
    min_part_count = _PARTS_PER_WORKER * (worker_count or max(1, count_resources("CPU")))
    part_size = min(_MAX_NODES_PER_PART, max(_MIN_NODES_PER_PART, -(-scan.query_count // min_part_count)))
    parts = batched(listing.iter_ids(scan.query_prefix), part_size, strict=False)
    task = ray.remote(**_TASK_OPTIONS)(export_part)
    references = (
        task.remote(shared_job, shared_index, part_index, list(ids))
        # With no nodes, one empty part still gives readers the columns.
        for part_index, ids in enumerate(chain([next(parts, ())], parts))
    )
    return _iter_results(references, lambda: worker_count or _TASKS_PER_CPU * max(1, count_resources("CPU")))


def _iter_results(references: Iterator[Any], count_slots: Callable[[], int]) -> Generator[Any]:
    """Taking a reference submits its task. Only `count_slots()` are pending at once, which bounds their ids' memory."""
    pending: list[Any] = []
    try:
        while pending := pending + list(islice(references, max(0, count_slots() - len(pending)))):
            finished, pending = ray.wait(pending)
            yield ray.get(finished[0])
    finally:
        for reference in pending:
            ray.cancel(reference, force=True)
        if pending:
            ray.wait(pending, num_returns=len(pending), timeout=_CANCEL_TIMEOUT_SECONDS)
