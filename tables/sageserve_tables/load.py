"""Loading files into a store: validate everything, then build a new graph or write updates to the stored one."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Literal

from sageserve.errors import GraphMissingError, InvalidInputError, PreconditionError, SageServeError, quote
from sageserve.limits import Limits
from sageserve_graph_store.block_kinds import find_block_kinds
from sageserve_graph_store.bulk_load import BulkLoadBatch
from sageserve_graph_store.change_log import Head
from sageserve_graph_store.header import GraphHeader
from sageserve_graph_store.retention import trim_log
from sageserve_graph_store.store import GraphStore, SupersededError
from sageserve_graph_store.writer import GraphWriter, grow_schema
from sageserve_kernels.progress import Progress, discard_progress
from sageserve_tables.codecs import dense, records
from sageserve_tables.format_detection import declares_records, detect_config
from sageserve_tables.merging import ExistingGraph
from sageserve_tables.options import DataOptions
from sageserve_tables.replacement_guard import ReplacementGuard, ReplaceOptions
from sageserve_tables.sources.base import GraphSource
from sageserve_tables.sources.dense import DenseSource
from sageserve_tables.sources.selection import open_source
from sageserve_tables.staging import StagedGraph
from sageserve_tables.summary import Summary

type Mode = Literal["merge", "replace", "once"]

_PARTLY_LOADED = "The load stopped part-way, and what it wrote stays. Run it again to finish it."
_NOT_LOADED = "The graph is still empty. Run the load again."
_NOT_REPLACED = "The stored graph is as it was. A replacement needs room for both graphs until it is done."
_USE_OTHER_GRAPH = "Use another `graph`, or `replace`, which deletes the stored one."


def load(
    store: GraphStore,
    options: DataOptions,
    mode: Mode = "merge",
    progress: Progress = discard_progress,
    replace_options: ReplaceOptions | None = None,
) -> Summary | None:
    """A first load and the mode "replace" are atomic. Otherwise each update is, and a failed load can be rerun.

    The mode "once" does nothing, and returns None, if any load into this graph has ever finished.
    """
    guard = ReplacementGuard(store, replace_options or ReplaceOptions()) if mode == "replace" else None
    stored_header = None
    if not guard:
        with suppress(GraphMissingError):
            stored_header = store.read_header()
    if stored_header and mode == "once" and store.has_finished_load():
        return None
    if stored_header:
        source = _open_update_source(store, stored_header, options)
    else:
        source = open_source(options, replaced=guard.stored_record_schema if guard else None)

    with StagedGraph(source) as staged:
        with progress("Checking rows", None) as advance:
            staged.read(ExistingGraph.from_store(store) if stored_header else None, advance)
        header = source.create_header()
        if guard:
            guard.validate_header(header, is_format_inferred=options.typed is None and not declares_records(options))
            _replace_graph(store, staged, header, guard, progress)
            return staged.summary
        if stored_header:
            _reject_renumbered_rows(store, stored_header, source)
            # Data that has only edges does not define a dense graph's features.
            header = stored_header if header.schema.is_dense else header
        elif store.create(header) != header:
            raise PreconditionError("Another load has just created this graph. Run this one again.")
        if (head := store.ensure_applied()).sequence == 0:
            store.begin_load(_describe_load(source))
            # Nothing was ever written, so the graph can be bulk-loaded, which is far faster than updates.
            with suppress(SupersededError):
                _build_graph(store, staged, header, head, progress, _NOT_LOADED)
                return staged.summary
        _write_updates(store, staged, progress)
        return staged.summary


def _open_update_source(store: GraphStore, header: GraphHeader, options: DataOptions) -> GraphSource:
    """Open data in the format of the stored graph."""
    if not header.schema.is_dense:
        if options.typed is False:
            raise InvalidInputError(f"The stored graph is typed, and this data is read as `plain`. {_USE_OTHER_GRAPH}")
        return open_source(options, header.schema)
    if declares_records(options) and detect_config(options):
        raise InvalidInputError(
            f"The stored graph is plain rows of numbers, and this data is typed. {_USE_OTHER_GRAPH}"
        )
    source = DenseSource(options, header.directed)
    if source.requested_direction not in (None, header.directed):
        direction = "directed" if header.directed else "undirected"
        raise InvalidInputError(f"The stored graph is {direction}, and this data is not. {_USE_OTHER_GRAPH}")
    if source.has_nodes:
        source.require_features()
        block_kinds = find_block_kinds(store, header)
        try:
            source.match_features(header.feature_width, header.feature_names, block_kinds, "the stored graph")
        except InvalidInputError as error:
            raise InvalidInputError(f"{error} {_USE_OTHER_GRAPH}") from None
    return source


def _reject_renumbered_rows(store: GraphStore, header: GraphHeader, source: GraphSource) -> None:
    """Only a rerun of an interrupted load, with the same content, may write the same row numbers again."""
    files = [file for kind, file in source.numbered_kinds.items() if kind in header.schema.kind_numbers]
    if files and store.ensure_applied().node_count and _describe_load(source) not in store.list_unfinished_loads():
        raise InvalidInputError(
            f"{files[0]} has no ids, so its rows would overwrite the stored ones of the same numbers. "
            "Give it a column of ids, or load everything with `replace`."
        )


def _replace_graph(
    store: GraphStore, staged: StagedGraph, header: GraphHeader, guard: ReplacementGuard, progress: Progress
) -> None:
    guard.require_unchanged()
    try:
        # The check before each batch fails early. The switch checks again, atomically.
        _build_graph(store, staged, header, guard.required_head, progress, _NOT_REPLACED, guard.require_unchanged)
    except SupersededError:
        guard.require_unchanged()
        raise


def _build_graph(
    store: GraphStore,
    staged: StagedGraph,
    header: GraphHeader,
    required_head: Head | None,
    progress: Progress,
    failure_advice: str,
    before_batch: Callable[[], object] = lambda: None,
) -> None:
    """Bulk-load a new graph, and switch to it if the stored one is still at `required_head`."""
    name = _describe_load(staged.source)
    codec = dense if header.schema.is_dense else records
    half_edges_per_edge = 1 if header.directed else 2

    def generate_batches(advance: Callable[[int], object]) -> Iterator[BulkLoadBatch]:
        for batch in codec.generate_bulk_batches(staged):
            before_batch()
            yield batch
            advance(len(batch.nodes) + int(batch.mask_counted_half_edges().sum()) // half_edges_per_edge)

    with store.build_replacement(header.renew_uid(), required_head) as replacement:
        replacement.begin_load(name)
        with _track_writing(staged.summary, progress, failure_advice) as advance:
            replacement.fill(generate_batches(advance))
        replacement.finish_load(name)


def _write_updates(store: GraphStore, staged: StagedGraph, progress: Progress) -> None:
    schema, summary = staged.schema, staged.summary
    store.begin_load(name := _describe_load(staged.source))
    if not schema.is_dense and grow_schema(store, schema) != schema:
        raise PreconditionError("Another load has just changed this graph's schema. Run this one again.")
    trim_log(store)
    writer = GraphWriter(store, Limits())
    with _track_writing(summary, progress, _PARTLY_LOADED) as advance:
        for update in (dense if schema.is_dense else records).generate_updates(staged):
            counts = writer.write(update).counts
            summary.nodes_late += counts.nodes_late if update.counted else 0
            summary.edges_late += counts.edges_late
            advance(update.size)
    store.finish_load(name)


@contextmanager
def _track_writing(summary: Summary, progress: Progress, failure_advice: str) -> Iterator[Callable[[int], object]]:
    """Report progress, and append `failure_advice` to the message of any error."""
    try:
        with progress("Writing nodes and edges", summary.nodes + summary.edges) as advance:
            yield advance
    except SageServeError as error:
        raise type(error)(f"{error} {failure_advice}") from None


def _describe_load(source: GraphSource) -> str:
    """Return the name under which the store records an unfinished load. A rerun from any directory has the same."""
    summary = source.summary
    first_file = quote(Path(summary.files[0]).name) if summary.files else "no file"
    digest = f" (content {source.get_content_digest()[:12]})" if source.numbered_kinds else ""
    return f"{summary.nodes:,} nodes and {summary.edges:,} edges from {first_file}{digest}"
