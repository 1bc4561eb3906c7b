"""The SQLite tables of one graph. Statements name them with placeholders, as in `SELECT id FROM {nodes}`."""

import sqlite3
from collections.abc import Callable, Sequence
from typing import Any

HALF_EDGE_COLUMNS = "owner BLOB, score INTEGER, neighbor BLOB, PRIMARY KEY (owner, score, neighbor)"
TABLE_DEFINITIONS = {
    "meta": "(header TEXT NOT NULL, head BLOB NOT NULL, end_count INTEGER NOT NULL, loaded INTEGER NOT NULL)",
    "nodes": "(id BLOB PRIMARY KEY, features BLOB NOT NULL)",
    "ends": f"({HALF_EDGE_COLUMNS}, UNIQUE (neighbor, owner)) WITHOUT ROWID",
    "log": "(sequence INTEGER PRIMARY KEY, bytes_so_far INTEGER UNIQUE, previous BLOB, head BLOB, change BLOB)",
    "loads": "(name TEXT PRIMARY KEY)",  # unfinished loads
    "receipts": "(number INTEGER PRIMARY KEY, request_id BLOB UNIQUE, receipt BLOB)",
}


class MissingTablesError(sqlite3.OperationalError):
    """A statement failed because the graph's tables do not exist."""


class GraphTables:
    def __init__(self, graph: str, prefix: str, get_connection: Callable[[], sqlite3.Connection]) -> None:
        """`prefix` is empty for the live graph. `get_connection` returns the calling thread's connection."""
        self.quoted_names = {table: f'"sageserve:{graph}:{prefix}{table}"' for table in TABLE_DEFINITIONS}
        self._graph = graph
        self._get_connection = get_connection

    def execute(self, statement: str, *values: object) -> sqlite3.Cursor:
        return self._run_statement(self._get_connection().execute, statement, values)

    def execute_many(self, statement: str, rows: Sequence[tuple[object, ...]]) -> int:
        """Return the number of modified rows."""
        return self._run_statement(self._get_connection().executemany, statement, rows).rowcount if rows else 0

    def fetch_value(self, statement: str, *values: object) -> Any:
        return self.execute(statement, *values).fetchall()[0][0]

    def list_names(self, pattern: str) -> list[str]:
        """Return the names of the file's tables, of any graph, that match the glob `pattern`."""
        rows = self.execute("SELECT name FROM sqlite_master WHERE type = 'table' AND name GLOB ?", pattern)
        return [row[0] for row in rows]

    def drop_with_prefix(self, prefix: str) -> None:
        for name in self.list_names(f"sageserve:{self._graph}:{prefix}*"):
            self.execute(f'DROP TABLE "{name}"')

    def _run_statement(
        self, run: Callable[[str, Any], sqlite3.Cursor], statement: str, values: object
    ) -> sqlite3.Cursor:
        """A missing table has only the generic code SQLITE_ERROR, so the catalog decides whether it was the cause."""
        statement = statement.format_map(self.quoted_names)
        try:
            return run(statement, values)
        except sqlite3.OperationalError as error:
            if error.sqlite_errorcode != sqlite3.SQLITE_ERROR:
                raise
            names = {f'"{name}"' for (name,) in self._get_connection().execute("SELECT name FROM sqlite_master")}
            if any(name in statement and name not in names for name in self.quoted_names.values()):
                raise MissingTablesError from error
            if self._get_connection().in_transaction:
                raise
        return run(statement, values)  # another connection may have just created the tables
