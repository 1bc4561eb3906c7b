"""What the dumps of dense graphs and of graphs of records differ in."""

from collections.abc import Callable, Collection, Iterator
from typing import Any, Protocol

import pyarrow as pa

from sageserve_graph_store.net_changes import NetChanges


class DumpLayout(Protocol):
    """A batch can have more columns than its file's schema."""

    node_file: str
    edge_file: str
    node_schema: pa.Schema

    @property
    def metadata(self) -> dict[str, Any]:
        """Is stored in both files."""

    @property
    def edge_schema(self) -> pa.Schema: ...

    @property
    def changes(self) -> NetChanges:
        """The updates since the dump began."""

    def read_nodes(self, ids: list[bytes]) -> Iterator[tuple[list[bytes], pa.RecordBatch]]:
        """Yield those of `ids` that are still stored, with their rows."""

    def read_edges(self, ids: Collection[bytes], progress: Callable[[int], object]) -> Iterator[pa.RecordBatch]:
        """Yield each edge between two of `ids` once."""

    def drop_changed_edges(self, batch: pa.RecordBatch) -> pa.RecordBatch:
        """Drop the edges that `changes` removes or overwrites."""

    def list_upserted_nodes(self) -> list[pa.RecordBatch]: ...

    def list_upserted_edges(self) -> list[pa.RecordBatch]: ...


def read_id_column(batch: pa.RecordBatch, name: str) -> list[bytes]:
    return list(batch[name].cast(pa.binary()).to_pylist())


def to_batches(rows: Collection[tuple[Any, ...]], schema: pa.Schema) -> list[pa.RecordBatch]:
    """Return one batch, or none if `rows` is empty."""
    return [pa.record_batch(list(zip(*rows)), schema)] if rows else []
