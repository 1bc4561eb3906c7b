"""A graph's files, read and validated in full before anything is written."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack
from typing import Any, Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from sageserve.errors import InvalidInputError
from sageserve.limits import Limits
from sageserve_graph_store.clock import NO_CLOCK
from sageserve_graph_store.schema import Schema
from sageserve_graph_store.timestamps import NO_TIME
from sageserve_graph_store.validation import is_valid_id, is_valid_weight
from sageserve_kernels.arrays import Ints
from sageserve_tables.dataset import MIN_REPEAT_SHARE
from sageserve_tables.merging import ExistingGraph, RowMerger
from sageserve_tables.options import DataOptions
from sageserve_tables.partial_rows import complete_partial_rows
from sageserve_tables.readers.chunks import EdgeChunk, FileRows, LabelChunk, NodeChunk, create_row_error
from sageserve_tables.sources.base import GraphSource
from sageserve_tables.sources.selection import open_source
from sageserve_tables.staging_database import ROW_BITS, open_staging_database

NODE_ORDER = "kind, location, id"  # within a kind, the order of the files


class StagedGraph:
    """After `read`, `database` has these relations:

    - `node_rows (location, kind, id, value_offset, value_length, time, labels, number, split)`: each node once. The
      offset and the length are null for a node that only an edge names.
    - `occurrences (relation, source, target, time, weight, is_key)`: each edge at each of its times.
    - `edges (relation, source, target, time, weight)`: each edge at its latest time, with its total weight if its
      relation accumulates.
    - `earlier_rows`, like `node_rows`: the timed rows that later ones replaced, one for each id and time.
    - `earlier_keys (relation, source, target, time)`: their keys, whose targets need not be in `node_rows`.
    """

    def __init__(self, data: GraphSource | DataOptions) -> None:
        self.source = data if isinstance(data, GraphSource) else open_source(data)
        self.summary = self.source.summary
        self.has_weights = False
        self.clock_state = NO_CLOCK  # of the graph, once these rows are stored
        self._last_node_row = -1
        self._columns_by_file: dict[int, tuple[int, set[int]]] = {}

    def __enter__(self) -> Self:
        self._cleanup = ExitStack()
        self.database = self._cleanup.enter_context(open_staging_database())
        return self

    def __exit__(self, *exception: Any) -> None:
        self._cleanup.__exit__(*exception)

    @property
    def schema(self) -> Schema:
        return self.source.schema

    def read(
        self,
        existing: ExistingGraph | None = None,
        progress: Callable[[int], object] = lambda _: None,
        on_edges: Callable[[EdgeChunk], object] | None = None,
    ) -> None:
        """An edge can name a node that only the `existing` graph has."""
        for chunk in self.source.read_chunks():
            if isinstance(chunk, NodeChunk):
                self._insert_nodes(chunk)
            else:
                self._insert_edges(chunk)
                if on_edges:
                    on_edges(chunk)
            progress(0 if isinstance(chunk, EdgeChunk) and chunk.from_keys else len(chunk.rows))
        self.source.infer_repeats(self._has_repeats)
        self.has_weights |= bool(self.schema.list_accumulating_relations())
        summary, header = self.summary, self.source.create_header()
        summary.files = list(dict.fromkeys(self.database.files))
        summary.directed, summary.feature_width = header.is_directed, header.feature_width
        if self.schema.timed:
            complete_partial_rows(self.database, self._columns_by_file)
        merger = RowMerger(self.database, self.schema, summary, existing)
        merger.merge(self.source.options.drop_dangling, self.has_weights)
        self.clock_state = self.source.clock_state or merger.clock_state
        # An update can have no edges, but an empty graph indicates a failed export.
        if self.source.first_edge_file and not (existing or summary.nodes or summary.edges):
            raise InvalidInputError(f"{self.source.first_edge_file} has no rows.")

    def read_labels(self) -> Iterator[LabelChunk]:
        """Yield the label and split cells of all nodes, file by file."""
        for index, file in enumerate(self.database.files):
            for rows, ids, *columns in self.database.query(
                f"""SELECT location % {2**ROW_BITS}, id, labels, number, split FROM node_rows
                    WHERE location >> {ROW_BITS} = {index} ORDER BY location"""
            ):
                yield LabelChunk(file, rows.to_numpy(), ids, None, (columns[0], columns[1], columns[2]))

    def _has_repeats(self, relation: int) -> bool:
        pair_count, occurrence_count = (
            self.database.count_rows(f"(SELECT DISTINCT {columns} FROM edge_rows WHERE relation = {relation})")
            for columns in ("source, target", "source, target, time")
        )
        return occurrence_count - pair_count > MIN_REPEAT_SHARE * occurrence_count

    def _insert_nodes(self, chunk: NodeChunk) -> None:
        _check_ids(chunk, chunk.ids)
        if not (count := len(chunk.rows)):
            return
        locations = self.database.locate_rows(chunk, is_new_file=chunk.rows[0] <= self._last_node_row)
        self._last_node_row = chunk.rows[-1]
        if chunk.provided_columns is not None:
            self._columns_by_file[int(locations[0]) >> ROW_BITS] = int(chunk.kinds), chunk.provided_columns
        self.database.insert(
            "node_rows",
            locations,
            np.full(count, chunk.kinds, np.uint8),
            chunk.ids,
            *self.database.write_values(chunk.values),
            _to_nullable_times(chunk.times, count),
            *chunk.labels.to_arrow(count),
        )

    def _insert_edges(self, chunk: EdgeChunk) -> None:
        _check_ids(chunk, chunk.sources)
        _check_ids(chunk, chunk.targets)
        count = len(chunk.rows)
        self.has_weights |= chunk.weights is not None
        self.database.insert(
            "edge_rows",
            self.database.locate_rows(chunk),
            np.full(count, chunk.relations, np.uint8),
            chunk.sources,
            chunk.targets,
            _validate_weights(chunk),
            _to_nullable_times(chunk.times, count),
            pa.repeat(chunk.from_keys, count),
        )


def _check_ids(chunk: FileRows, ids: pa.Array) -> None:
    lengths = pc.binary_length(ids).to_numpy()
    max_bytes = Limits().max_id_bytes
    for index in np.flatnonzero(~is_valid_id(lengths, max_bytes)):
        cause = (
            f"an id has {lengths[index]:,} bytes; the limit is {max_bytes}." if lengths[index] else "an id is empty."
        )
        raise create_row_error(chunk.file, chunk.rows[index], cause)


def _validate_weights(chunk: EdgeChunk) -> pa.Array:
    """Return the weights, with null for a blank."""
    if (weights := chunk.weights) is None:
        return pa.nulls(len(chunk.rows), pa.float32())
    for index in np.flatnonzero(~is_valid_weight(weights) & ~np.isnan(weights)):
        cause = f"the weight is {weights[index]:g}; a weight must be positive and finite."
        remedy = (
            'To leave such rows out, give their table a `where` in a graph.toml, as in where = "rating > 0". '
            "If these are no weights, put the column in `ignore_columns`."
        )
        raise create_row_error(chunk.file, chunk.rows[index], f"{cause} {remedy}")
    return pa.array(weights, from_pandas=True)


def _to_nullable_times(times: Ints | None, count: int) -> pa.Array:
    return pa.nulls(count, pa.int64()) if times is None else pa.array(times, mask=times == NO_TIME)
