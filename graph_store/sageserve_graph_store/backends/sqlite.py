"""`GraphStore` on an SQLite file, the default store. This module owns the connections and transactions."""

import secrets
import sqlite3
import threading
from collections.abc import Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, closing, contextmanager, nullcontext, suppress
from functools import lru_cache
from pathlib import Path
from typing import Any

from sageserve.errors import GraphMissingError, PreconditionError, SageServeError, StoreFullError, UnavailableError
from sageserve_graph_store.backends.sqlite_lock import acquire_write_lock
from sageserve_graph_store.backends.sqlite_queries import run_query
from sageserve_graph_store.backends.sqlite_tables import (
    HALF_EDGE_COLUMNS,
    TABLE_DEFINITIONS,
    GraphTables,
    MissingTablesError,
)
from sageserve_graph_store.backends.sqlite_writes import (
    append_log_entry,
    apply_change,
    delete_half_edges,
    store_receipts,
    upsert_batch,
)
from sageserve_graph_store.bulk_load import BulkLoadBatch
from sageserve_graph_store.change_log import HASHED_KEY, Entry, Head, Retention
from sageserve_graph_store.header import GraphHeader
from sageserve_graph_store.set_names import WEIGHT_MARKER
from sageserve_graph_store.store import (
    LOG_PAGE,
    NO_PRECONDITION,
    SCAN_PAGE,
    Pair,
    Precondition,
    Query,
    Reply,
    create_missing_graph_error,
    create_superseded_error,
)

_STAGING_PREFIX = "staging-"
_LOCK_WAIT_SECONDS = 30
_decode_header = lru_cache(maxsize=4)(GraphHeader.decode)


class SqliteStore:
    def __init__(self, path: Path, graph: str, retention: Retention, table_prefix: str = "") -> None:
        """`table_prefix` distinguishes the tables of a replacement that is being built."""
        self.location = str(path)
        self._path = path
        self._graph = graph
        self._retention = retention
        self._tables = GraphTables(graph, table_prefix, self._get_connection)
        self._connections: dict[int, tuple[sqlite3.Connection, int]] = {}  # by thread, each with its file's inode
        self._repair_transaction = ExitStack()

    def create(self, header: GraphHeader) -> GraphHeader:
        self._path.parent.mkdir(parents=True, exist_ok=True)
        if not self._path.exists():  # closing a descriptor of an open database would drop this process's locks on it
            self._path.touch()
        with self._open_connection(), self._lock_for_writing():
            self._tables.execute("PRAGMA journal_mode = WAL")
        with self._begin_transaction("IMMEDIATE"):
            for table, columns in TABLE_DEFINITIONS.items():
                self._tables.execute(f"CREATE TABLE IF NOT EXISTS {{{table}}} {columns}")
            initial_values = header.encode(), Head.create_first(header.uid).encode()
            self._tables.execute(
                "INSERT INTO {meta} SELECT ?, ?, 0, 0 WHERE NOT EXISTS (SELECT * FROM {meta})", *initial_values
            )
        return self.read_header()

    def drop(self) -> None:
        if self._path.exists():
            with self._begin_transaction("IMMEDIATE"):
                self._tables.drop_with_prefix("")

    @contextmanager
    def build_replacement(self, header: GraphHeader, over: Head | None = None) -> Iterator[SqliteStore]:
        table_prefix = f"{_STAGING_PREFIX}{secrets.token_hex(4)}:"
        with closing(SqliteStore(self._path, self._graph, self._retention, table_prefix)) as staged:
            try:
                if self._path.exists():
                    with self._begin_transaction("IMMEDIATE"):
                        self._tables.drop_with_prefix(_STAGING_PREFIX)  # left by a killed or superseded load
                staged.create(header)
                # Building the index holds the write lock, so it is deferred only if the live graph is empty.
                with staged._defer_neighbor_index() if over and not over.sequence else nullcontext():
                    yield staged
                with self._begin_transaction("IMMEDIATE"):
                    if over and self.ensure_applied() != over:
                        raise create_superseded_error()
                    staged.read_header()  # raises if a later load has dropped the staged tables
                    for table in TABLE_DEFINITIONS:
                        self._tables.execute(f"DROP TABLE IF EXISTS {{{table}}}")
                        self._tables.execute(f"ALTER TABLE {staged._tables.quoted_names[table]} RENAME TO {{{table}}}")
                    self._tables.execute("DELETE FROM {log}")
            except GraphMissingError:
                raise create_superseded_error() from None
            finally:
                with suppress(SageServeError), self._begin_transaction("IMMEDIATE"):
                    self._tables.drop_with_prefix(table_prefix)

    def fill(self, batches: Iterable[BulkLoadBatch]) -> None:
        head = self.ensure_applied().create_next(0)
        for batch in batches:
            head = batch.update_head(head)
            with self._begin_transaction("IMMEDIATE"):
                added_count = upsert_batch(self._tables, batch, all_new=True)
                self._tables.execute(
                    "UPDATE {meta} SET head = ?, end_count = end_count + ?", head.encode(), added_count
                )

    def begin_load(self, name: str) -> None:
        with self._begin_transaction("IMMEDIATE"):
            self._tables.execute(f"CREATE TABLE IF NOT EXISTS {{loads}} {TABLE_DEFINITIONS['loads']}")
            self._tables.execute("INSERT OR IGNORE INTO {loads} VALUES (?)", name)

    def finish_load(self, name: str) -> None:
        with self._begin_transaction("IMMEDIATE"):
            self._tables.execute("DELETE FROM {loads} WHERE name = ?", name)
            self._tables.execute("UPDATE {meta} SET loaded = 1")

    def list_unfinished_loads(self) -> list[str]:
        with self._begin_transaction("DEFERRED"):
            if not self._tables.list_names(
                self._tables.quoted_names["loads"].strip('"')
            ):  # release 0.1.0 has no such table
                return []
            return [row[0] for row in self._tables.execute("SELECT name FROM {loads} ORDER BY name")]

    def has_finished_load(self) -> bool:
        return bool(self._read_meta("loaded"))

    def read_header(self) -> GraphHeader:
        return _decode_header(self._read_meta("header"))

    def ensure_applied(self, known: Head | None = None, verify: bool = False) -> Head:
        return known or Head.decode(self._read_meta("head"))

    def count_half_edges(self) -> int:
        return int(self._read_meta("end_count"))

    def log_after(self, sequence: int) -> tuple[Head, list[Entry]]:
        head = self.ensure_applied()
        if head.sequence <= sequence:
            return head, []
        with self._open_connection():
            rows = self._tables.execute(
                "SELECT previous, head, change FROM {log} WHERE sequence > ? LIMIT ?", sequence, LOG_PAGE
            )
            return head, [Entry.decode(*row) for row in rows]

    def read(self, query: Query) -> Reply:
        with self._begin_transaction("DEFERRED"):
            return run_query(self._tables, query)

    def scan(self) -> Iterator[list[bytes]]:
        page = [b""]
        while True:
            with self._open_connection():
                rows = self._tables.execute(
                    "SELECT id FROM {nodes} WHERE id > ? ORDER BY id LIMIT ?", page[-1], SCAN_PAGE
                )
                page = [row[0] for row in rows]
            if not page:
                return
            yield page

    def commit(
        self,
        entry: Entry,
        receipts: dict[bytes, bytes],
        header: GraphHeader | None = None,
        precondition: Precondition = NO_PRECONDITION,
    ) -> bool:
        with self._begin_transaction("IMMEDIATE"):
            if self.ensure_applied() != entry.previous or not precondition.holds_in(self):
                return False
            added_count = apply_change(self._tables, entry.change, self.read_header().directed)
            self._tables.execute(
                "UPDATE {meta} SET head = ?, end_count = end_count + ?", entry.head.encode(), added_count
            )
            if header:
                self._tables.execute("UPDATE {meta} SET header = ?", header.encode())
            append_log_entry(self._tables, entry, self._retention)
            store_receipts(self._tables, receipts, self._retention)
            return True

    def delete_log(self, last: Head) -> None:
        with self._begin_transaction("IMMEDIATE"):
            if self.ensure_applied().graph_uid == last.graph_uid:
                self._tables.execute("DELETE FROM {log} WHERE sequence <= ?", last.sequence)

    def erase_deleted_data(self) -> None:
        with self._begin_transaction("IMMEDIATE"):
            self._tables.execute("DELETE FROM {receipts} WHERE substr(request_id, 1, 1) != ?", HASHED_KEY)
            self._tables.drop_with_prefix(_STAGING_PREFIX)
        with self._open_connection(), self._lock_for_writing():
            try:
                self._tables.execute("VACUUM")  # deleted rows stay in free pages, and in the unused parts of others
                is_blocked = self._tables.fetch_value("PRAGMA wal_checkpoint(TRUNCATE)")
            except sqlite3.OperationalError as error:
                if error.sqlite_errorcode & 0xFF not in (sqlite3.SQLITE_FULL, sqlite3.SQLITE_IOERR):
                    raise
                raise PreconditionError(
                    f"Rewriting {self.location} failed ({error}). It needs {self._path.stat().st_size:,} free bytes "
                    "beside the file, and as many in the temporary directory (SQLITE_TMPDIR or TMPDIR)."
                ) from error
            if is_blocked:
                raise UnavailableError(f"A reader kept {self.location} from emptying its WAL. Erase again.")

    def list_graph_names(self) -> list[str]:
        if not self._path.exists():
            return []
        with self._open_connection():
            parts = [name.split(":") for name in self._tables.list_names("sageserve:*:meta")]
        return sorted(part[1] for part in parts if len(part) == 3)

    @contextmanager
    def acquire_write_lease(self) -> Iterator[None]:
        with self._begin_transaction("IMMEDIATE"):
            yield

    def open_head_probe(self) -> None:
        return None

    def pin_master(self) -> AbstractContextManager[None]:
        return nullcontext()

    def require_durability(self) -> AbstractContextManager[None]:
        return nullcontext()  # a commit is already on disk

    def begin_repair(self) -> str | None:
        self._repair_transaction.enter_context(self._begin_transaction("IMMEDIATE"))
        return None  # transactions leave nothing to restore

    def discard_ends(self, ends: Sequence[Pair], outgoing: bool) -> None:
        with self._begin_transaction("IMMEDIATE"):
            delete_half_edges(self._tables, [pair[::-1] for pair in ends] if outgoing else ends)

    def finish_repair(self) -> None:
        with self._repair_transaction:
            head = self.ensure_applied().create_next(self._tables.fetch_value("SELECT count(*) FROM {nodes}"))
            count_statement = "SELECT count(*) FROM {ends} WHERE substr(owner, 1, 1) != ?"
            self._tables.execute(
                "UPDATE {meta} SET head = ?, end_count = ?",
                head.encode(),
                self._tables.fetch_value(count_statement, bytes([WEIGHT_MARKER])),
            )
            self._tables.execute("DELETE FROM {log}")

    def close(self) -> None:
        with suppress(SageServeError):  # rolls back a repair that was interrupted
            interrupted = UnavailableError("The store was closed during a repair.")
            self._repair_transaction.__exit__(type(interrupted), interrupted, None)
        while self._connections:
            self._connections.popitem()[1][0].close()

    @contextmanager
    def _defer_neighbor_index(self) -> Iterator[None]:
        """Build the neighbour index last. Half-edges arrive sorted by node, so maintaining it is random I/O."""
        with self._begin_transaction("IMMEDIATE"):
            self._tables.execute("DROP TABLE {ends}")
            self._tables.execute(f"CREATE TABLE {{ends}} ({HALF_EDGE_COLUMNS}) WITHOUT ROWID")
        yield
        with self._begin_transaction("IMMEDIATE"):
            self._tables.execute(
                f"CREATE UNIQUE INDEX by_neighbor_{secrets.token_hex(8)} ON {{ends}} (neighbor, owner)"
            )

    def _read_meta(self, column: str) -> Any:
        with self._open_connection():
            return self._tables.fetch_value(f"SELECT {column} FROM {{meta}}")

    def _get_connection(self) -> sqlite3.Connection:
        return self._connections[threading.get_ident()][0]

    def _reconnect_if_replaced(self) -> None:
        """Connect this thread. Reconnect if the file was replaced, or updates would go to the deleted file."""
        connection, opened_inode = self._connections.get(threading.get_ident(), (None, 0))
        if connection and connection.in_transaction:
            return
        try:
            inode = self._path.stat().st_ino
        except FileNotFoundError:
            raise create_missing_graph_error(self._graph, self.location) from None
        if connection is None or inode != opened_inode:
            if connection:
                connection.close()
            connection = sqlite3.connect(
                self._path, timeout=_LOCK_WAIT_SECONDS, isolation_level=None, check_same_thread=False
            )
            self._connections[threading.get_ident()] = connection, inode
            connection.executescript("PRAGMA synchronous = FULL; PRAGMA cache_size = -16384")

    @contextmanager
    def _begin_transaction(self, mode: str) -> Iterator[None]:
        with self._open_connection():
            connection = self._get_connection()
            if connection.in_transaction:
                yield
                return
            with self._lock_for_writing() if mode == "IMMEDIATE" else nullcontext():
                connection.execute(f"BEGIN {mode}")
                with connection:
                    yield

    def _lock_for_writing(self) -> AbstractContextManager[None]:
        return acquire_write_lock(self._path, _LOCK_WAIT_SECONDS)

    @contextmanager
    def _open_connection(self) -> Iterator[None]:
        """Ensure that this thread is connected, and translate SQLite's errors in the block."""
        try:
            self._reconnect_if_replaced()
            yield
        except MissingTablesError:
            raise create_missing_graph_error(self._graph, self.location) from None
        except sqlite3.Error as error:
            code = getattr(error, "sqlite_errorcode", 0) & 0xFF
            if code == sqlite3.SQLITE_FULL:
                raise StoreFullError(
                    f"The disk that holds {self.location} is full. The update was refused whole."
                ) from error
            error_type = UnavailableError if code in (sqlite3.SQLITE_BUSY, sqlite3.SQLITE_IOERR) else PreconditionError
            raise error_type(f"Cannot use {self.location} as an SQLite store: {error}.") from error
