"""Evaluating a window task's `where` and `target` in DuckDB, with no access to files or the network."""

from collections.abc import Iterator
from contextlib import contextmanager
from itertools import pairwise

import duckdb
import numpy as np
import pyarrow as pa

from sageserve.errors import InvalidInputError, quote
from sageserve_graph_store.schema import format_names
from sageserve_graph_store.timestamps import SECOND
from sageserve_kernels.arrays import Ints
from sageserve_tables.config import TaskSection
from sageserve_tables.label_windows.events import Events
from sageserve_tables.readers.row_filter import open_sandbox

_INDEX, _CUTOFF = "sageserve_index", "cutoff"
_ROWS_PER_QUERY = 2**20


def filter_events(task: TaskSection, events: Events) -> Events:
    """Return the events for which `where` is true."""
    if not task.where:
        return events
    table = events.cells.append_column(_INDEX, pa.array(np.arange(len(events.cells))))
    is_selected = np.zeros(len(table), np.bool_)
    with open_sandbox() as connection, _translate_errors("where", task.where, events):
        selected = connection.from_arrow(table).filter(duckdb.SQLExpression(task.where)).select(_INDEX)
        is_selected[selected.fetchnumpy()[_INDEX]] = True
    if not (mask := is_selected[events.rows]).any():
        raise InvalidInputError(f"`where` is {quote(task.where)}, which selects no event.")
    return events._replace(nodes=events.nodes[mask], times=events.times[mask], rows=events.rows[mask])


class TargetEvaluator:
    """Window i has the events `starts[i]:stops[i]`, and a node's example in it has the index `offsets[i] + rank`."""

    def __init__(self, task: TaskSection, events: Events, cutoffs: Ints, horizon: int, counted: bool) -> None:
        self._task, self._events = task, events
        self._cutoffs = pa.array(cutoffs / SECOND) if counted else pa.array(cutoffs, pa.timestamp("us"))
        self._starts = np.searchsorted(events.times, cutoffs)
        self._stops = np.searchsorted(events.times, cutoffs + horizon)
        # Nodes are ranked by their first events, so those with an event before a cutoff are a prefix of them.
        nodes, first_events, inverse = np.unique(events.nodes, return_index=True, return_inverse=True)
        order = np.argsort(first_events)
        self.nodes, self._ranks = nodes[order], np.argsort(order)[inverse]
        self.example_counts = np.searchsorted(first_events[order], self._starts)
        self.offsets = np.append(0, self.example_counts.cumsum())

    @property
    def row_count(self) -> int:
        """The number of events, summed over the windows."""
        return int((self._stops - self._starts).sum())

    def evaluate(self) -> tuple[pa.Array, Ints]:
        """Return the targets, and each example's index into them. The first is the target of an empty window."""
        value_indices = np.zeros(self.offsets[-1], np.int64)
        with open_sandbox() as connection:
            values = [self._aggregate(connection, self._build_table(0, 0), is_grouped=False)[0]]
            value_count = 1
            for table in self._iter_tables():
                targets, examples = self._aggregate(connection, table, is_grouped=True)
                value_indices[examples.to_numpy()] = value_count + np.arange(len(targets))
                value_count += len(targets)
                values.append(targets)
        return pa.concat_arrays(values), value_indices

    def _iter_tables(self) -> Iterator[pa.Table]:
        query_indices = (self._stops - self._starts).cumsum() // _ROWS_PER_QUERY
        for first, last in pairwise([*np.unique(query_indices, return_index=True)[1], len(query_indices)]):
            yield self._build_table(first, last)

    def _build_table(self, first: int, last: int) -> pa.Table:
        """Return the examples' events in the windows `first:last`, in order of time within each window."""
        starts = self._starts[first:last]
        lengths = self._stops[first:last] - starts
        windows = np.repeat(np.arange(first, last), lengths)
        events = np.arange(len(windows)) + np.repeat(starts - (lengths.cumsum() - lengths), lengths)
        is_example = self._ranks[events] < self.example_counts[windows]
        windows, events = windows[is_example], events[is_example]
        table = self._events.cells.take(self._events.rows[events])
        if _CUTOFF not in map(str.casefold, table.column_names):
            table = table.append_column(_CUTOFF, self._cutoffs.take(windows))
        return table.append_column(_INDEX, pa.array(self.offsets[windows] + self._ranks[events]))

    def _aggregate(self, connection: duckdb.DuckDBPyConnection, table: pa.Table, is_grouped: bool) -> list[pa.Array]:
        """Return the column of targets and, if `is_grouped`, that of the examples' indices."""
        # The grouping is explicit, so that a `target` that is not an aggregate is an error.
        key, groups = (_INDEX, _INDEX) if is_grouped else ("count(*)", "()")
        with _translate_errors("target", self._task.target, self._events):
            columns = duckdb.SQLExpression(self._task.target), duckdb.SQLExpression(key)
            result = connection.from_arrow(table).aggregate(columns, groups).to_arrow_table()
        return [column.combine_chunks() for column in result.columns]


@contextmanager
def _translate_errors(setting: str, expression: str, events: Events) -> Iterator[None]:
    try:
        yield
    except duckdb.Error as error:
        raise InvalidInputError(
            f"`{setting}` is {quote(expression)}, which fails: {str(error).splitlines()[0]} "
            f"The columns are {format_names(events.column_names)}."
        ) from None
