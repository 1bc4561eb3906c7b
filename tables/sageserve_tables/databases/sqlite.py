"""Reading from SQLite, where each cell has its own type. A scan finds one type that holds all of a column's cells."""

import re
from collections.abc import Iterator
from itertools import batched, groupby
from typing import NamedTuple

import pyarrow as pa

from sageserve_tables.databases.session import MAX_BINARY_BYTES, CatalogTable, Session, TableName, alias_columns
from sageserve_tables.declared_tables import ForeignKey
from sageserve_tables.readers.table import BLOCK_BYTES

_COLUMNS_PER_SCAN = 250  # SQLite allows 2,000 aggregates in a query
_MAX_BATCH_ROWS = 2**16
_IS_JULIAN_DAY = "typeof({0}) IN ('integer', 'real') AND {0} BETWEEN 2299160 AND 2816788"  # the years 1582 to 3000
_TO_TEXT = (
    "CASE WHEN typeof({0}) <> 'blob' THEN CAST({0} AS TEXT) "
    f"WHEN length({{0}}) <= {MAX_BINARY_BYTES} THEN lower(hex({{0}})) END"
)
_TO_ISO_TIME = "CASE WHEN typeof({0}) = 'text' THEN {0} ELSE strftime('%Y-%m-%dT%H:%M:%fZ', {0}, 'auto') END"
_IS_DATE_NUMBER = f"({_IS_JULIAN_DAY} OR {{0}} BETWEEN 1e8 AND 1e11)"  # or epoch seconds


class _ColumnScan(NamedTuple):
    storage_classes: set[str]  # without null
    is_binary_flag: bool  # whether every cell is 0 or 1
    has_only_date_numbers: bool  # whether each of its numbers is a Julian day or epoch seconds


class _Conversion(NamedTuple):
    expression: str
    example: str  # an SQL literal of the result's type
    type: pa.DataType


class SQLiteSession(Session):
    def begin_transaction(self) -> None:
        with self._connection.cursor() as cursor:
            for statement in "PRAGMA busy_timeout = 10000", "PRAGMA query_only = true", "BEGIN":
                cursor.execute(statement).fetchall()
        self.fetch_rows("SELECT count(*) FROM sqlite_schema")  # the first read takes the snapshot

    def list_tables(self) -> list[TableName]:
        query = "SELECT name FROM sqlite_schema WHERE type IN ('table', 'view') AND name NOT GLOB 'sqlite_*' ORDER BY 1"
        return [TableName("main", name, True) for (name,) in self.fetch_rows(query)]

    def read_catalog(self) -> list[CatalogTable]:
        query = "SELECT name, type FROM pragma_table_list WHERE type IN ('table', 'view') AND name NOT GLOB 'sqlite_*'"
        tables = {
            name.lower(): CatalogTable(
                TableName("main", name, True), kind == "view", True, self._read_primary_key(name, kind), [], []
            )
            for name, kind in sorted(self.fetch_rows(query))
        }
        for table in (table for table in tables.values() if not table.is_view):
            table.foreign_keys.extend(self._read_foreign_keys(table, tables))
        return list(tables.values())

    def read_batches(self, query: str, table: TableName | None) -> Iterator[pa.RecordBatch]:
        names = self._read_schema(query).names
        declared_types = self._read_declared_types(table) if table else {}
        source = alias_columns(query, len(names))
        scans, row_bytes = self._scan_columns(source, len(names))
        conversions = [_select_conversion(scan, declared_types.get(name, "")) for name, scan in zip(names, scans)]
        # The driver takes a column's type from its first batch, and fails on a later cell of another type. So a
        # row of examples comes first, and is then dropped.
        examples = ", ".join(conversion.example for conversion in conversions)
        columns = ", ".join(conversion.expression.format(f"c{index}") for index, conversion in enumerate(conversions))
        batch_rows = min(_MAX_BATCH_ROWS, 1 + int(BLOCK_BYTES / row_bytes))
        skipped_row_count = 0
        for batch in self._stream_batches(
            f"{source} SELECT {examples} UNION ALL SELECT {columns} FROM sageserve_source",
            names,
            {"adbc.sqlite.query.batch_rows": str(batch_rows)},
        ):
            rows = batch.slice(1 - skipped_row_count) if len(batch) else batch
            skipped_row_count |= len(batch) > 0
            yield pa.record_batch([each.cast(to.type) for each, to in zip(rows.columns, conversions)], names)

    def _read_primary_key(self, name: str, kind: str) -> tuple[str, ...]:
        query = f"SELECT name FROM pragma_table_info({_quote_literal(name)}) WHERE pk ORDER BY pk"
        return () if kind == "view" else tuple(column for (column,) in self.fetch_rows(query))

    def _read_foreign_keys(self, table: CatalogTable, tables: dict[str, CatalogTable]) -> Iterator[ForeignKey]:
        """SQLite does not check a declaration. Its names may be in any letter case, or name nothing."""
        rows = self.fetch_rows(
            """SELECT id, lower("table"), "from", lower(coalesce("to", '')) """
            f"FROM pragma_foreign_key_list({_quote_literal(table.name.name)}) ORDER BY id DESC, seq"
        )
        for (_, referenced_name), group in groupby(rows, lambda row: row[:2]):
            _, _, columns, declared_columns = zip(*group)
            if not (referenced := tables.get(referenced_name.lower())) or referenced.is_view:
                continue
            names = {name.lower(): name for name in self._read_declared_types(referenced.name)}
            found = tuple(names[column.lower()] for column in declared_columns if column.lower() in names)
            if len(referenced_columns := found if any(declared_columns) else referenced.primary_key) == len(columns):
                yield ForeignKey(columns, referenced.name.short_name, referenced_columns)

    def _read_declared_types(self, table: TableName) -> dict[str, str]:
        return dict(self.fetch_rows(f"SELECT name, lower(type) FROM pragma_table_xinfo({_quote_literal(table.name)})"))

    def _scan_columns(self, source: str, column_count: int) -> tuple[list[_ColumnScan], float]:
        """Also return the mean size of a row in bytes."""
        aggregates = (
            "group_concat(DISTINCT typeof({0})), min({0} IN (0, 1)), "
            f"min(typeof({{0}}) = 'text' OR {_IS_DATE_NUMBER}), "
            "avg(CASE typeof({0}) WHEN 'text' THEN length({0}) ELSE 0 END)"
        )
        scans = []
        row_bytes = 8.0 * column_count
        for indices in batched(range(column_count), _COLUMNS_PER_SCAN, strict=False):
            selected = ", ".join(aggregates.format(f"c{index}") for index in indices)
            (row,) = self.fetch_rows(f"{source} SELECT {selected} FROM sageserve_source")
            for classes, *flags, mean_length in batched(row, 4, strict=True):
                scans.append(_ColumnScan(set((classes or "null").split(",")) - {"null"}, *map(bool, flags)))
                row_bytes += mean_length or 0
        return scans, row_bytes


def _quote_literal(text: str) -> str:
    return "'" + text.replace("'", "''") + "'"


def _select_conversion(scan: _ColumnScan, declared_type: str) -> _Conversion:
    classes = scan.storage_classes
    if re.search("date|timestamp", declared_type) and scan.has_only_date_numbers:
        return _Conversion(_TO_ISO_TIME, "''", pa.string())
    if classes == {"integer"}:
        return _Conversion("{0}", "0", pa.bool_() if "bool" in declared_type and scan.is_binary_flag else pa.int64())
    if classes and classes <= {"integer", "real"}:
        return _Conversion("CAST({0} AS REAL)", "0.5", pa.float64())
    return _Conversion(_TO_TEXT, "''", pa.string())
