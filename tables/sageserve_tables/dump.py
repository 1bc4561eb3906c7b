"""Writing a stored graph, at exactly one version, as files that `load` reads back."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq

from sageserve.errors import InvalidInputError
from sageserve_graph_store.snapshot import scan_distinct_ids
from sageserve_graph_store.store import GraphStore
from sageserve_kernels.atomic_files import write_atomically
from sageserve_kernels.locations import Location
from sageserve_tables.codecs.dense_dump import DenseDumpLayout
from sageserve_tables.codecs.dump_layout import DumpLayout, read_id_column
from sageserve_tables.codecs.record_dump import RecordDumpLayout
from sageserve_tables.readers.table_files import estimate_batch_size
from sageserve_tables.writing import write_parquet


@dataclass(frozen=True)
class DumpResult:
    nodes: int
    edges: int
    graph_version: str
    changed: bool  # whether the graph was updated during the dump; the files include those updates


def write_dump(
    store: GraphStore, directory: Location, progress: Callable[[int], object] = lambda _: None
) -> DumpResult:
    """Copy the graph while it changes, and then correct the copy from the change log."""
    if not _is_empty(directory):
        raise InvalidInputError(f"{directory} is not empty. Give a new folder.")
    with write_atomically(directory.resolve() if isinstance(directory, Path) else directory) as temporary_directory:
        temporary_directory.mkdir()
        layout: DumpLayout = (DenseDumpLayout if store.read_header().schema.is_dense else RecordDumpLayout)(store)
        changes = layout.changes
        node_path, edge_path = temporary_directory / layout.node_file, temporary_directory / layout.edge_file
        copied_ids: set[bytes] = set()

        def read_nodes() -> Iterator[pa.RecordBatch]:
            for page in scan_distinct_ids(store):
                for ids, batch in layout.read_nodes(page):
                    copied_ids.update(ids)
                    yield batch

        def write_file(path: Path, schema: pa.Schema, batches: Iterable[pa.RecordBatch]) -> int:
            return write_parquet(
                path, schema, (batch.select(schema.names) for batch in batches), lambda: layout.metadata
            )

        node_count = write_file(node_path, layout.node_schema, _follow_log(layout, read_nodes()))
        edge_count = write_file(
            edge_path, layout.edge_schema, _follow_log(layout, layout.read_edges(copied_ids, progress))
        )
        changes.follow()
        if changes.head != changes.first:
            uncorrected_path = temporary_directory / "uncorrected"
            node_count = write_file(
                node_path, layout.node_schema, _correct_nodes(layout, node_path.replace(uncorrected_path))
            )
            edge_count = write_file(
                edge_path, layout.edge_schema, _correct_edges(layout, edge_path.replace(uncorrected_path))
            )
            uncorrected_path.unlink()
    return DumpResult(node_count, edge_count, changes.head.version, changes.head != changes.first)


def _is_empty(directory: Location) -> bool:
    if isinstance(directory, Path):
        return not directory.exists() or (directory.is_dir() and not any(directory.iterdir()))
    return not (directory.is_file() or directory.list_files())


def _follow_log(layout: DumpLayout, batches: Iterable[pa.RecordBatch]) -> Iterator[pa.RecordBatch]:
    """Read the change log after each batch, since the store retains only its latest entries."""
    for batch in batches:
        layout.changes.follow()
        yield batch


def _correct_nodes(layout: DumpLayout, path: Path) -> Iterator[pa.RecordBatch]:
    for batch in (batch.cast(layout.node_schema) for batch in _read_batches(path)):  # Parquet has no fixed-size lists
        yield batch.filter([not layout.changes.has_node_change(node) for node in read_id_column(batch, "id")])
    yield from layout.list_upserted_nodes()


def _correct_edges(layout: DumpLayout, path: Path) -> Iterator[pa.RecordBatch]:
    yield from map(layout.drop_changed_edges, _read_batches(path))
    yield from layout.list_upserted_edges()


def _read_batches(path: Path) -> Iterator[pa.RecordBatch]:
    with pq.ParquetFile(path) as file:
        yield from filter(len, file.iter_batches(estimate_batch_size(file)))
