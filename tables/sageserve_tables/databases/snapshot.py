"""Copying a database's tables to temporary files, in one transaction.

The readers make several passes over a table, and a load takes long. A copy runs each query once, and ends the
transaction early, so that it does not hold locks or delay the database's vacuum.
"""

import shutil
import tempfile
import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

import pyarrow as pa

from sageserve.errors import InvalidInputError
from sageserve_tables.databases.urls import DatabaseUrl

if TYPE_CHECKING:
    from sageserve_tables.databases.session import Session


class Selection(NamedTuple):
    """Either `table` or `query` is set."""

    title: str  # for messages
    table: str = ""
    query: str = ""
    where: str = ""


class Snapshot:
    """Nothing is read until a table is opened."""

    def __init__(self, url: DatabaseUrl) -> None:
        self.url = url
        self._paths: dict[Selection, Path | None] = {}

    def add_table(self, selection: Selection) -> DatabaseTable:
        self._paths.setdefault(selection, None)
        return DatabaseTable(self, selection)

    def get_path(self, selection: Selection) -> Path:
        """Return the file of its rows, as an Arrow IPC stream. The first call copies every table."""
        if not self._paths[selection]:
            with open_session(self.url) as session:
                self.copy_tables(session)
        path = self._paths[selection]
        assert path
        return path

    def copy_tables(self, session: Session) -> None:
        from sageserve_tables.databases.session import translate_database_errors

        directory = tempfile.mkdtemp(prefix="sageserve-")
        weakref.finalize(self, shutil.rmtree, directory, ignore_errors=True)
        paths = {selection: Path(directory, f"{index}.arrows") for index, selection in enumerate(self._paths)}
        for selection, path in paths.items():
            with translate_database_errors(f"{selection.title} in {self.url.public}"):
                _copy_rows(session, selection, path)
        self._paths.update(paths)


@dataclass(frozen=True)
class DatabaseTable:
    snapshot: Snapshot
    selection: Selection

    def open_stream(self) -> pa.RecordBatchReader:
        return pa.ipc.open_stream(pa.OSFile(str(self.snapshot.get_path(self.selection))))


@contextmanager
def open_session(url: DatabaseUrl) -> Iterator[Session]:
    try:
        import adbc_driver_postgresql.dbapi
        import adbc_driver_sqlite.dbapi
    except ModuleNotFoundError:
        raise InvalidInputError("Reading a database needs its drivers. Install sageserve[database].") from None
    from sageserve_tables.databases.postgresql import PostgreSQLSession
    from sageserve_tables.databases.session import translate_database_errors
    from sageserve_tables.databases.sqlite import SQLiteSession

    is_sqlite = url.system == "sqlite"
    connect = adbc_driver_sqlite.dbapi.connect if is_sqlite else adbc_driver_postgresql.dbapi.connect
    with translate_database_errors(url.public), connect(url.connection_uri, autocommit=True) as connection:
        session = SQLiteSession(connection) if is_sqlite else PostgreSQLSession(connection)
        session.begin_transaction()
        yield session


def _copy_rows(session: Session, selection: Selection, path: Path) -> None:
    table = session.find_table(selection.table) if selection.table else None
    # Line breaks end any comment in the user's SQL.
    query = f"SELECT * FROM {table.sql}" if table else selection.query.rstrip("; \t\r\n")
    if selection.where:
        query = f"{query if table else f'SELECT * FROM (\n{query}\n) AS source'} WHERE (\n{selection.where}\n)"
    batches = session.read_batches(query, table)
    with pa.ipc.new_stream(path, next(batches).schema, options=pa.ipc.IpcWriteOptions(compression="lz4")) as writer:
        for batch in filter(len, batches):
            writer.write_batch(batch)
