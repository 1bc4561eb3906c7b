"""Answers a `Query` from SQLite. The caller holds a transaction."""

from collections.abc import Sequence
from typing import Any

from sageserve_graph_store.backends.sqlite_tables import GraphTables
from sageserve_graph_store.store import Query, Reply

_VALUES_PER_STATEMENT = 900


def run_query(tables: GraphTables, query: Query) -> Reply:
    node_column, neighbor_column = ("neighbor", "owner") if query.outgoing else ("owner", "neighbor")
    order = "owner" if query.outgoing else "score, neighbor"
    where = f"{node_column} = ? AND score >= ?" if query.lowest_scores else f"{node_column} = ?"
    sample_statement = f"SELECT {neighbor_column}, score FROM {{ends}} WHERE {where} ORDER BY {order} LIMIT ? OFFSET ?"
    sample_parameters = zip(query.samples, query.lowest_scores) if query.lowest_scores else zip(query.samples)
    score_statement = f"SELECT max(score) FROM {{ends}} WHERE {node_column} = ? AND {neighbor_column} = ?"
    samples = [
        tables.execute(sample_statement, *parameters, query.depth, query.skip).fetchall()
        for parameters in sample_parameters
    ]
    return Reply(
        exists=list(map(bool, _look_up(tables, "SELECT id, 1 FROM {nodes} WHERE id", query.exists))),
        features=_look_up(tables, "SELECT id, features FROM {nodes} WHERE id", query.features),
        degrees=[tables.fetch_value("SELECT count(*) FROM {ends} WHERE owner = ?", node) for node in query.degrees],
        samples=[[row[0] for row in rows] for rows in samples],
        scores=[row[1] for rows in samples for row in rows] if query.with_scores else [],
        ends=[tables.fetch_value(score_statement, *pair) for pair in query.ends],
        receipts=_look_up(tables, "SELECT request_id, receipt FROM {receipts} WHERE request_id", query.receipts),
    )


def _look_up(tables: GraphTables, select: str, keys: Sequence[bytes]) -> list[Any]:
    values_by_key: dict[bytes, Any] = {}
    for start in range(0, len(keys), _VALUES_PER_STATEMENT):
        page = keys[start : start + _VALUES_PER_STATEMENT]
        values_by_key.update(tables.execute(f"{select} IN ({','.join('?' * len(page))})", *page))
    return list(map(values_by_key.get, keys))
