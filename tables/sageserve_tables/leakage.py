"""Refusing data in which timed labels could see the future, because a table's time column was not recognized."""

import struct

import numpy as np

from sageserve.errors import InvalidInputError, quote
from sageserve_graph_store import records
from sageserve_graph_store.schema import Kind, Relation
from sageserve_graph_store.timestamps import NO_TIME
from sageserve_tables.dataset import Dataset


def require_declared_times(data: Dataset) -> None:
    """If the task is timed, each linked table that has a date column must name its time, or declare none."""
    schema = data.schema
    if data.recommend:
        is_timed = schema.relations[schema.relation_numbers[data.recommend]].timed
    else:
        is_timed = data.examples is not None and bool((data.examples.times != NO_TIME).any())
    if not is_timed:
        return
    for relation in filter(_has_undeclared_time, schema.relations):
        raise _create_error(f"the relation {quote(relation.name)}", relation.date_column)
    for kind in filter(_has_undeclared_time, schema.kinds):
        if column := _find_leaking_column(data, kind):
            raise _create_error(kind.describe(), column)


def _has_undeclared_time(table: Kind | Relation) -> bool:
    return bool(table.date_column) and not (table.timed or table.declared_untimed)


def _find_leaking_column(data: Dataset, kind: Kind) -> str:
    """Return a date column that would hide some of the kind's rows if it were the kind's time, or "".

    A birthday, or the date of joining, hides nothing: each link to its row has a time, and that time is no earlier.
    """
    relations = [each for each in data.schema.relations if kind.name in (each.source, each.target)]
    if not all(relation.timed for relation in relations):
        return kind.date_column
    kind_index = data.schema.kind_numbers[kind.name]
    if data.examples is not None and (data.kinds[data.examples.nodes] == kind_index).any():
        return ""  # the labels' own times say when these rows are read
    first_link_times = np.full(len(data.ids), np.inf)
    for endpoints in data.edges.sources, data.edges.targets:
        np.minimum.at(first_link_times, endpoints, data.edges.times.astype(np.float64))
    nodes = np.flatnonzero(data.kinds == kind_index)
    for index, column in enumerate(kind.columns):
        if column.type == "date" and not data.schema.counted_time:
            payloads = (records.find_payload(record, index) for record in data.records.take(nodes).tolist())
            dates = np.array([struct.unpack("<d", payload)[0] if payload else -np.inf for payload in payloads])
            if (dates > first_link_times[nodes]).any():
                return column.name
    return ""


def _create_error(table: str, column: str) -> InvalidInputError:
    return InvalidInputError(
        f"The labels have times, but {table} has none, so a label would see rows from after its time. It has the "
        f'date column {quote(column)}. In its section of graph.toml, set time = {quote(column)}, or time = "" if its '
        "rows are not events. With no graph.toml, set `time_column` in the same way. Then load the data again."
    )
