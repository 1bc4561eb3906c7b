"""The events of a window task. They keep the raw cells that its expressions name, which the graph may not store."""

from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from sageserve.errors import InvalidInputError, quote
from sageserve_graph_store.schema import Relation, Schema, format_names
from sageserve_graph_store.timestamps import NO_TIME
from sageserve_kernels.arrays import Ints
from sageserve_tables.config import TaskSection
from sageserve_tables.dataset import Dataset
from sageserve_tables.readers.chunks import EdgeChunk
from sageserve_tables.readers.row_filter import ExpressionColumns
from sageserve_tables.sources.base import GraphSource

ROW_INDEX = "sageserve_event_row"  # a column that every table of cells has, so that it keeps its row count


class Events(NamedTuple):
    """Sorted by time. An event of several nodes occurs once for each."""

    nodes: Ints
    times: Ints
    rows: Ints  # indices into `cells`
    cells: pa.Table
    column_names: list[str]  # all those of the events' tables


class _Page(NamedTuple):
    sources: pa.Array
    targets: pa.Array
    times: Ints  # as written in the rows, with NO_TIME for a blank
    cells: pa.Table


class EventRecorder:
    """Pass `record_edges` to `StagedGraph.read`, so that the tables are read once for the graph and for the labels."""

    def __init__(self, task: TaskSection, source: GraphSource) -> None:
        self._task, self._source = task, source
        self._pages = list[_Page]()
        self._columns = dict[object, ExpressionColumns]()  # by table
        self._column_names = dict[str, None]()

    def record_edges(self, chunk: EdgeChunk) -> None:
        relation = self._source.schema.relations[int(chunk.relations)]
        if not (chunk.origin and self._is_event_relation(relation, self._source.schema)):
            return
        table, batch, times = chunk.origin
        if table.batches not in self._columns:
            self._columns[table.batches] = ExpressionColumns(table, f"{self._task.where} {self._task.target}")
        columns = self._columns[table.batches]
        self._column_names |= dict.fromkeys(columns.names)
        indices = np.searchsorted(batch.rows, chunk.rows)
        cells = pa.table(columns.read(batch) | {ROW_INDEX: pa.nulls(len(batch.rows))}).take(indices)
        times = np.full(len(indices), NO_TIME) if times is None else times[indices]
        self._pages.append(_Page(chunk.sources, chunk.targets, times, cells))

    def build_events(self, data: Dataset) -> Events:
        """`data` is the graph that was read. Rows that it left out as dangling are no events."""
        relation_index = self._find_relation(data.schema)
        relation = data.schema.relations[relation_index]
        if not self._pages:
            raise InvalidInputError(f"`events` is {quote(self._task.events)}, which has no rows.")
        sources, targets, page_times, page_cells = zip(*self._pages)
        ids = pa.array(data.ids, pa.large_binary())
        sources, targets = (
            pc.index_in(pa.chunked_array(each).cast(ids.type), ids).fill_null(-1).to_numpy().astype(np.int64)
            for each in (sources, targets)
        )
        times, rows = np.concatenate(page_times), np.flatnonzero((sources >= 0) & (targets >= 0))
        if relation.key_column:
            rows = _select_latest_rows(rows, sources, targets, times)
            nodes, times = targets[rows], data.first_times[sources[rows]]
        else:
            nodes = (sources if relation.source == self._task.kind else targets)[rows]
            if data.schema.symmetric[relation_index]:
                reverse_rows = rows[sources[rows] != targets[rows]]
                rows, nodes = np.append(rows, reverse_rows), np.append(nodes, targets[reverse_rows])
            times = times[rows]
        order = np.argsort(times, kind="stable")
        order = order[(times[order] != NO_TIME) & (times[order] <= data.newest_time)]
        return Events(nodes[order], times[order], rows[order], _concatenate(page_cells), list(self._column_names))

    def _is_event_relation(self, relation: Relation, schema: Schema) -> bool:
        kind, events = self._task.kind, self._task.events
        if relation.key_column:
            return relation.target == kind and events in (relation.name, relation.source)
        is_shadowed = any(each.key_column and (each.source, each.target) == (events, kind) for each in schema.relations)
        return relation.name == events and kind in (relation.source, relation.target) and not is_shadowed

    def _find_relation(self, schema: Schema) -> int:
        kind, events = self._task.kind or "", self._task.events
        if kind not in schema.kind_numbers:
            raise InvalidInputError(
                f"`kind` is {quote(kind)}; expected one of {format_names(list(schema.kind_numbers))}."
            )
        matches = [each.name for each in schema.relations if self._is_event_relation(each, schema)]
        if len(matches) > 1:
            raise InvalidInputError(
                f"{quote(events)} has several keys of {quote(kind)}. In `events`, name one: {format_names(matches)}."
            )
        if not matches:
            candidates = {
                each.source if each.key_column else each.name: None
                for each in schema.relations
                if each.timed and kind in (each.target, each.target if each.key_column else each.source)
            }
            raise InvalidInputError(
                f"`events` is {quote(events)}; expected a timed kind that links to {quote(kind)}, or a timed relation "
                f"of it. The graph has {format_names(list(candidates)) if candidates else 'none'}."
            )
        index = schema.relation_numbers[matches[0]]
        if not schema.relations[index].timed:
            raise InvalidInputError(f"`events` is {quote(events)}, which has no times. Set `time` in its section.")
        return index


def _select_latest_rows(rows: Ints, events: Ints, nodes: Ints, times: Ints) -> Ints:
    """An event with several versions counts once for each node that its latest version links to."""
    latest_times = np.full(events.max(initial=0) + 1, NO_TIME)
    np.maximum.at(latest_times, events[rows], times[rows])
    rows = rows[times[rows] == latest_times[events[rows]]]
    return np.asarray(rows[np.unique(events[rows] << 32 | nodes[rows], return_index=True)[1]])


def _concatenate(tables: tuple[pa.Table, ...]) -> pa.Table:
    try:
        return pa.concat_tables(tables, promote_options="permissive").combine_chunks()
    except (pa.ArrowTypeError, pa.ArrowInvalid) as error:
        raise InvalidInputError(f"The tables of `events` differ in a column's type: {error}.") from None
