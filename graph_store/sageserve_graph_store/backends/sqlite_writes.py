"""Writes nodes, half-edges, log entries and receipts to SQLite. The caller holds a write transaction."""

from collections.abc import Sequence
from typing import Any

from sageserve_graph_store.backends.sqlite_tables import GraphTables
from sageserve_graph_store.bulk_load import BulkLoadBatch
from sageserve_graph_store.change_log import RECEIPT_BYTES, Change, Entry, Retention
from sageserve_graph_store.set_names import WEIGHT_MARKER
from sageserve_graph_store.store import Pair


def apply_change(tables: GraphTables, change: Change, directed: bool) -> int:
    """Return the net change in the number of half-edges."""
    ids = change.ids
    removed = [(ids[node],) for node in change.removed_nodes.tolist()]
    tables.execute_many("DELETE FROM {nodes} WHERE id = ?", removed)
    deleted_count = _modify_half_edges(tables, "DELETE FROM {ends} WHERE owner = ?1 OR neighbor = ?1", removed)
    nodes, neighbors, _ = (column.tolist() for column in change.list_removed_half_edges(directed))
    deleted_count += delete_half_edges(tables, [(ids[node], ids[neighbor]) for node, neighbor in zip(nodes, neighbors)])
    return upsert_batch(tables, BulkLoadBatch.from_change(change, directed)) - deleted_count


def upsert_batch(tables: GraphTables, batch: BulkLoadBatch, all_new: bool = False) -> int:
    """Return the number of new half-edges."""
    ids = batch.ids
    rows = [(ids[node], row) for node, row in zip(batch.nodes.tolist(), batch.rows)]
    tables.execute_many("INSERT INTO {nodes} VALUES (?1, ?2) ON CONFLICT (id) DO UPDATE SET features = ?2", rows)
    columns = (column.tolist() for column in batch.ends)
    half_edges = sorted((ids[node], score, ids[neighbor]) for node, neighbor, score in zip(*columns))
    added_count = _modify_half_edges(tables, "INSERT OR IGNORE INTO {ends} VALUES (?, ?, ?)", half_edges)
    if added_count < len(half_edges) and not all_new:
        tables.execute_many(
            "UPDATE {ends} SET score = ?2 WHERE neighbor = ?3 AND owner = ?1 AND score != ?2", half_edges
        )
    return added_count


def delete_half_edges(tables: GraphTables, half_edges: Sequence[Pair]) -> int:
    return _modify_half_edges(tables, "DELETE FROM {ends} WHERE owner = ? AND neighbor = ?", half_edges)


def _modify_half_edges(tables: GraphTables, statement: str, rows: Sequence[tuple[Any, ...]]) -> int:
    """Run `statement` for `rows`, which each start with a set name. Return the modified count, less weight entries."""
    if weight_entries := [row for row in rows if row[0][0] == WEIGHT_MARKER]:
        tables.execute_many(statement, weight_entries)
        rows = [row for row in rows if row[0][0] != WEIGHT_MARKER]
    return tables.execute_many(statement, rows)


def append_log_entry(tables: GraphTables, entry: Entry, retention: Retention) -> None:
    change = entry.change.encode()
    sequence = entry.head.sequence
    previous_bytes = tables.fetch_value("SELECT coalesce(max(bytes_so_far), 0) FROM {log}")
    row = sequence, previous_bytes + len(change), entry.previous.encode(), entry.head.encode(), change
    tables.execute("DELETE FROM {log} WHERE sequence <= ?", sequence - retention.log_entries)
    tables.execute("DELETE FROM {log} WHERE bytes_so_far <= ?", previous_bytes + len(change) - retention.log_bytes)
    tables.execute("INSERT INTO {log} VALUES (?, ?, ?, ?, ?)", *row)


def store_receipts(tables: GraphTables, receipts: dict[bytes, bytes], retention: Retention) -> None:
    """Insert `receipts`, and delete the oldest beyond `retention.request_ids`. A long receipt counts as several."""
    tables.execute_many(
        "INSERT INTO {receipts} SELECT coalesce(max(number), 0) + 1 + length(?2) / ?3, ?1, ?2 FROM {receipts}",
        [(*receipt, RECEIPT_BYTES) for receipt in receipts.items()],
    )
    tables.execute(
        "DELETE FROM {receipts} WHERE number <= (SELECT max(number) FROM {receipts}) - ?",
        retention.request_ids,
    )
