"""Building a data set from staged files or from a live store, and attaching its task."""

from collections.abc import Callable, Iterable
from dataclasses import replace
from itertools import chain

import numpy as np
import pyarrow as pa

from sageserve.errors import InvalidInputError, quote
from sageserve_graph_store import records
from sageserve_graph_store.reader import read_edges, read_features, read_links
from sageserve_graph_store.schema import Schema, format_names
from sageserve_graph_store.snapshot import require_same_graph, scan_distinct_ids
from sageserve_graph_store.store import SCAN_PAGE, GraphStore, Query
from sageserve_graph_store.timestamps import NO_TIME
from sageserve_kernels.arrays import Floats, Ints
from sageserve_kernels.ids import Ids
from sageserve_tables.dataset import TRAIN, UNUSED, Dataset, Edges
from sageserve_tables.label_tables import LabelRows
from sageserve_tables.readers.chunks import LabelChunk
from sageserve_tables.row_versions import EarlierRows
from sageserve_tables.staging import NODE_ORDER, StagedGraph
from sageserve_tables.staging_database import format_sql_list

_ROW_COLUMNS = f"""
kind, coalesce(value_offset, 0), coalesce(value_length, 0), coalesce(time, {NO_TIME}), labels, number, split
"""
_NODES = f"SELECT encode(id), {_ROW_COLUMNS} FROM node_rows ORDER BY {NODE_ORDER}"
_WITH_INDICES = f"""
WITH rows AS (SELECT id, (row_number() OVER (ORDER BY {NODE_ORDER}) - 1)::INTEGER AS row FROM node_rows)
"""
_EARLIER_ROWS = (
    f"{_WITH_INDICES} SELECT row::BIGINT, {_ROW_COLUMNS} FROM earlier_rows JOIN rows USING (id) ORDER BY 1, 5"
)
_EDGES = f"""
{_WITH_INDICES}
SELECT s.row, t.row, coalesce(weight, 1)::FLOAT, relation::BIGINT, coalesce(time, {NO_TIME})::BIGINT, is_key
FROM {{table}} JOIN rows s ON source = s.id JOIN rows t ON target = t.id
"""
_WITH_RUNNING_TOTALS = """(
SELECT * REPLACE (if(relation IN {relations}, sum(weight) OVER pair, weight) AS weight) FROM {table}
WINDOW pair AS (PARTITION BY relation, source, target ORDER BY time)
)"""


def build_from_staged(staged: StagedGraph, with_labels: bool = True) -> Dataset:
    """The split, and the labels if `with_labels`, come from the node tables."""
    has_versions = _prepare_versions(staged)
    batches = list(staged.database.query(_NODES))
    if not batches:
        raise InvalidInputError("The data has no nodes.")
    id_column, kinds, offsets, lengths, times, labels, numbers, split = _combine_columns(batches)
    ids, schema = id_column.to_pylist(), staged.schema
    edges = _read_staged_edges(staged, "versioned_occurrences" if has_versions else "occurrences")
    if schema.is_dense:
        features = staged.database.read_matrix(offsets.to_numpy(), staged.summary.feature_width)
        data = Dataset.from_features(schema, ids, features, edges)
    else:
        data = Dataset.from_records(schema, ids, _read_records(staged, kinds, offsets, lengths, times), edges)
    rows = LabelRows(np.arange(len(ids)), data.times, labels, numbers, split)
    if has_versions:
        data, rows = _attach_earlier_rows(staged, data, rows)
    if rows.has_split:  # timed nodes take it too, and one with several rows takes the earliest of their splits
        node_splits = np.full(len(ids), UNUSED, np.int8)
        np.minimum.at(node_splits, rows.nodes, rows.split.fill_null(TRAIN).to_numpy())
        data = replace(data, split=node_splits)
    return _attach_rows(replace(data, labels_own_rows=True), rows) if with_labels else data


def build_from_store(store: GraphStore, progress: Callable[[int], object] = lambda _: None) -> Dataset:
    """Each node is as it was when it was read. A store has only each pair's latest time, so edges have no history."""
    header = store.read_header()
    listed_ids = sorted(node for page in scan_distinct_ids(store) for node in page)
    read_graph = _read_dense_graph if header.schema.is_dense else _read_record_graph
    data = read_graph(store, header.schema, listed_ids, progress)
    if not data.ids:
        raise InvalidInputError(f"The graph in {store.location} has no nodes.")
    require_same_graph(store, header)
    return replace(data, stored_clock=store.ensure_applied().clock)


def attach_label_table(data: Dataset, chunks: Iterable[LabelChunk]) -> Dataset:
    """A node that the table does not list is unlabelled. If the table has a split, such a node is in training."""
    indices_by_id = dict(zip(data.ids, range(len(data.ids))))

    def find_nodes(ids: list[bytes]) -> tuple[Ints, Ints]:
        indices = np.array([indices_by_id.get(node, -1) for node in ids], np.int64)
        return indices, data.times[indices]

    chunks = list(chunks)
    rows = LabelRows.collect(chunks, find_nodes)
    data = replace(data, labels_own_rows=all(chunk.times is None for chunk in chunks))
    if rows.has_split and data.schema.is_dense:  # instead of the default split by hash
        data = replace(data, split=np.full(len(data.ids), TRAIN, np.int8))
    return _attach_rows(data, rows)


def attach_recommendation(data: Dataset, relation: str) -> Dataset:
    if relation not in data.schema.relation_numbers:
        names = format_names(list(data.schema.relation_numbers))
        raise InvalidInputError(f"There is no relation {quote(relation)} to recommend. The relations are {names}.")
    return replace(data, recommend=relation)


def _attach_rows(data: Dataset, rows: LabelRows) -> Dataset:
    examples = rows.create_examples(data.hashes)
    nodes, node_splits = rows.list_node_splits(examples)
    split = data.split.copy()
    split[nodes] = node_splits
    return replace(data, examples=examples, split=split)


def _combine_columns(batches: Iterable[pa.RecordBatch]) -> list[pa.Array]:
    return [column.combine_chunks() for column in pa.Table.from_batches(batches).columns]


def _read_records(
    staged: StagedGraph, kinds: pa.Array, offsets: pa.Array, lengths: pa.Array, times: pa.Array
) -> list[bytes]:
    fields = zip(*(column.to_pylist() for column in (times, kinds, offsets, lengths)))
    return [
        records.HEAD.pack(time, kind) + staged.database.read_value(offset, length)
        for time, kind, offset, length in fields
    ]


def _prepare_versions(staged: StagedGraph) -> bool:
    """Return whether there are earlier rows. If so, create `versioned_occurrences`, which includes their keys.

    An earlier key adds its target if that kind is implicit, and is otherwise left out if the target is unknown.
    """
    database, schema = staged.database, staged.schema
    if not staged.summary.earlier_rows:
        return False
    for index, relation in enumerate(schema.relations):
        if schema.kinds[kind := schema.kind_numbers[relation.target]].implicit and relation.key_column:
            database.execute(
                f"""INSERT INTO node_rows (kind, id) SELECT DISTINCT {kind}, target
                    FROM earlier_keys ANTI JOIN node_rows ON target = id WHERE relation = {index}"""
            )
    # A latest row that had no time was given one, which may not be later than all of these.
    database.execute(
        """DELETE FROM earlier_rows e USING node_rows n WHERE e.id = n.id AND e.time >= n.time;
           CREATE OR REPLACE VIEW versioned_occurrences AS
           SELECT relation, source, target, time, weight, is_key FROM occurrences UNION ALL
           SELECT relation, source, target, k.time, NULL, true FROM earlier_keys k
           SEMI JOIN earlier_rows r ON source = r.id AND k.time = r.time SEMI JOIN node_rows n ON target = n.id"""
    )
    return database.count_rows("earlier_rows") > 0


def _attach_earlier_rows(staged: StagedGraph, data: Dataset, latest_rows: LabelRows) -> tuple[Dataset, LabelRows]:
    """Also return the labels of all rows, by node and then by time."""
    nodes, kinds, offsets, lengths, times, *label_columns = _combine_columns(staged.database.query(_EARLIER_ROWS))
    stored = Ids.from_list(_read_records(staged, kinds, offsets, lengths, times))
    earlier = EarlierRows(nodes.to_numpy(), times.to_numpy(), stored)
    data = replace(data, earlier_rows=earlier)
    order = earlier.compute_row_order(len(data.ids))
    columns = (pa.concat_arrays(pair).take(order) for pair in zip(latest_rows[2:], label_columns))
    return data, LabelRows(np.append(latest_rows.nodes, earlier.nodes)[order], data.row_index.times, *columns)


def _read_staged_edges(staged: StagedGraph, table: str) -> Edges:
    """Fill preallocated columns, so that the edges are in memory only once."""
    is_dense = staged.schema.is_dense
    count = staged.database.count_rows(table)
    endpoints = np.empty((count, 2), np.int32 if is_dense else np.int64)
    dtypes = [np.float32] * staged.has_weights if is_dense else [np.float32, np.int64, np.int64, np.bool_]
    columns: list[np.ndarray] = [np.empty(count, dtype) for dtype in dtypes]
    if accumulating := staged.schema.list_accumulating_relations():
        table = _WITH_RUNNING_TOTALS.format(relations=format_sql_list(accumulating), table=table)
    start = 0
    for batch in staged.database.query(_EDGES.format(table=table) + ("" if is_dense else "ORDER BY 4, 1, 2, 5")):
        for column, values in zip([*endpoints.T, *columns], batch.columns):
            column[start : start + len(batch)] = values.to_numpy(zero_copy_only=False)
        start += len(batch)
    if is_dense:
        return Edges.from_pairs(endpoints, *columns)
    weights, relations, times, from_keys = columns
    return Edges(relations, endpoints, weights, times, from_keys)


def _read_dense_graph(
    store: GraphStore, schema: Schema, ids: list[bytes], progress: Callable[[int], object]
) -> Dataset:
    is_weighted = store.ensure_applied().weighted
    features = np.empty((len(ids), store.read_header().feature_width), np.float32)
    indices = dict[bytes, int]()
    for page, values in read_features(store, ids):
        features[len(indices) : len(indices) + len(page)] = values
        indices.update(zip(page, range(len(indices), len(indices) + len(page))))
    endpoints = [np.empty((0, 2), np.int32)]
    weights: list[Floats] = [np.empty(0, np.float32)]
    for sources, targets, page_weights in read_edges(store, indices, progress):
        endpoints.append(np.array([[indices[node] for node in column] for column in (sources, targets)], np.int32).T)
        if is_weighted:
            weights.append(page_weights)
    edges = Edges.from_pairs(np.concatenate(endpoints), np.concatenate(weights) if is_weighted else None)
    return Dataset.from_features(schema, list(indices), features[: len(indices)], edges)


def _read_record_graph(
    store: GraphStore, schema: Schema, ids: list[bytes], progress: Callable[[int], object]
) -> Dataset:
    stored: dict[bytes, bytes] = {}
    for start in range(0, len(ids), SCAN_PAGE):
        page = ids[start : start + SCAN_PAGE]
        stored.update((node, record) for node, record in zip(page, store.read(Query(features=page)).features) if record)
    ids = list(stored)
    indices = dict(zip(ids, range(len(ids))))
    rows = []
    for start in range(0, len(ids), SCAN_PAGE):
        page = ids[start : start + SCAN_PAGE]
        for link in chain.from_iterable(read_links(store, schema, page)):
            if link.source in indices:
                rows.append((link.relation, (indices[link.source], indices[link.target]), link.weight, link.time))
        progress(len(page))
    table = np.array(
        rows, [("relation", np.int64), ("endpoints", np.int64, 2), ("weight", np.float32), ("time", np.int64)]
    )
    edges = Edges.from_stored(schema, *(table[name].copy() for name in ("relation", "endpoints", "weight", "time")))
    return Dataset.from_records(schema, ids, list(stored.values()), edges)
