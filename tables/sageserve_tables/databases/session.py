"""One read-only transaction on a database, and what PostgreSQL and SQLite have in common."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property
from typing import TYPE_CHECKING, Any, NamedTuple

import pyarrow as pa
from adbc_driver_manager import Error, dbapi

from sageserve.errors import InvalidInputError, escape_unprintable, format_list, quote

if TYPE_CHECKING:
    from sageserve_tables.declared_tables import ForeignKey

MAX_BINARY_BYTES = 64  # a longer binary value is content, such as an image, and is read as NULL


class TableName(NamedTuple):
    schema: str
    name: str
    is_visible: bool  # whether its name alone selects it

    @property
    def short_name(self) -> str:
        return self.name if self.is_visible else f"{self.schema}.{self.name}"

    @property
    def sql(self) -> str:
        return f"{quote_identifier(self.schema)}.{quote_identifier(self.name)}"


class CatalogTable(NamedTuple):
    name: TableName
    is_view: bool
    is_readable: bool
    primary_key: tuple[str, ...]
    foreign_keys: list[ForeignKey]  # which name their tables by `short_name`
    enum_columns: list[str]


class Session(ABC):
    def __init__(self, connection: dbapi.Connection) -> None:
        self._connection = connection

    @abstractmethod
    def begin_transaction(self) -> None:
        """After this, every query sees the same snapshot, and none can write."""

    @abstractmethod
    def list_tables(self) -> list[TableName]:
        """Return the tables and the views."""

    @abstractmethod
    def read_catalog(self) -> list[CatalogTable]:
        """Return the users' tables and views, without those that are parts of another or belong to an extension."""

    @abstractmethod
    def read_batches(self, query: str, table: TableName | None) -> Iterator[pa.RecordBatch]:
        """Yield an empty batch and then the rows, in types that the readers parse. `query` selects from `table`."""

    def find_table(self, name: str) -> TableName:
        """`name` is TABLE or SCHEMA.TABLE, with or without SQL's quotes. Letter case matters only to break a tie."""
        for normalize in str, str.casefold:
            matches = [
                table
                for table in self._tables
                for spelling in (table.short_name, f"{table.schema}.{table.name}")[: 1 + table.is_visible]
                if normalize(spelling) in (normalize(name), normalize(name.replace('"', "")))
            ]
            if len(matches) > 1:
                raise InvalidInputError(f"`table` {quote(name)} could be {' or '.join(each.sql for each in matches)}.")
            if matches:
                return matches[0]
        names = format_list([table.short_name for table in self._tables], 20) or "none"
        raise InvalidInputError(f"The database has no table {quote(name)}. Its tables are {names}.")

    def fetch_rows(self, query: str) -> list[tuple[Any, ...]]:
        with self._connection.cursor() as cursor:
            return list(cursor.execute(query).fetchall())

    @cached_property
    def _tables(self) -> list[TableName]:
        return self.list_tables()

    def _read_schema(self, query: str) -> pa.Schema:
        with self._connection.cursor() as cursor:
            return cursor.execute(f"SELECT * FROM (\n{query}\n) AS source LIMIT 0").fetch_arrow_table().schema

    def _stream_batches(self, query: str, names: list[str], options: dict[str, str]) -> Iterator[pa.RecordBatch]:
        with self._connection.cursor(adbc_stmt_kwargs=options) as cursor:
            reader = cursor.execute(query).fetch_record_batch()
            yield pa.record_batch([pa.array([], field.type) for field in reader.schema], names)
            for batch in reader:
                batch.validate(full=True)  # a database may hold text that is not UTF-8
                yield pa.record_batch(batch.columns, names)


def quote_identifier(name: str) -> str:
    return '"' + name.replace('"', '""') + '"'


def alias_columns(query: str, column_count: int) -> str:
    """Return a WITH clause that defines sageserve_source, with the columns of `query` as c0, c1 and so on."""
    return f"WITH sageserve_source({', '.join(f'c{index}' for index in range(column_count))}) AS (\n{query}\n)"


@contextmanager
def translate_database_errors(subject: str) -> Iterator[None]:
    try:
        yield
    except (Error, OSError, pa.ArrowException) as error:  # a stream that fails raises an OSError
        # Drivers put their own context before the database's message, and the whole query after it.
        cause = str(error).partition("\n")[0].rpartition("ERROR: ")[2].rpartition("] ")[2].strip()[:400].rstrip(".")
        raise InvalidInputError(f"{subject} cannot be read: {escape_unprintable(cause)}.") from None
