"""Reading from PostgreSQL, with each of its types converted by the server."""

from collections.abc import Iterator

import pyarrow as pa

from sageserve_tables.databases.session import MAX_BINARY_BYTES, CatalogTable, Session, TableName, alias_columns
from sageserve_tables.declared_tables import ForeignKey
from sageserve_tables.readers.table import BLOCK_BYTES

_UNCONVERTED_TYPES = ("bool", "int2", "int4", "int8", "float4", "float8", "text", "varchar")
# Any other type is read as its text, which is exact for numeric and has no padding for char(n).
_CONVERSIONS = {
    **dict.fromkeys((prefix + name for name in _UNCONVERTED_TYPES for prefix in ("", "_")), "{0}"),
    **dict.fromkeys(("date", "timestamp", "timestamptz"), "CASE WHEN isfinite({0}) THEN {0} END"),
    **dict.fromkeys(("time", "timetz"), "extract(epoch FROM {0}::time)::float8"),
    **dict.fromkeys(("json", "jsonb"), "{0} #>> '{{}}'"),
    "interval": "CASE WHEN isfinite({0}) THEN extract(epoch FROM {0})::float8 END",
    "money": "{0}::numeric::text",
    "bytea": f"CASE WHEN length({{0}}) <= {MAX_BINARY_BYTES} THEN encode({{0}}, 'hex') END",
}
# A synchronized scan starts in the middle of a table, which would change the numbers of rows that have no id.
_BEGIN = """
BEGIN ISOLATION LEVEL REPEATABLE READ READ ONLY;
SET LOCAL client_encoding = 'UTF8'; SET LOCAL TimeZone = 'UTC'; SET LOCAL DateStyle = 'ISO';
SET LOCAL synchronize_seqscans = off
"""
_LIST_TABLES = """
SELECT nspname::text, relname::text, pg_table_is_visible(class.oid), class.oid::int8,
    relispartition OR relnatts = 0 OR EXISTS (
        SELECT FROM pg_depend WHERE classid = 'pg_class'::regclass AND objid = class.oid AND deptype = 'e'
    ),
    relkind IN ('v', 'm', 'f'),
    has_table_privilege(class.oid, 'SELECT') AND has_schema_privilege(namespace.oid, 'USAGE'),
    ARRAY(
        SELECT attname::text FROM pg_attribute JOIN pg_type ON pg_type.oid = atttypid
        WHERE attrelid = class.oid AND typtype = 'e'
    )
FROM pg_class class JOIN pg_namespace namespace ON namespace.oid = relnamespace
WHERE relkind IN ('r', 'p', 'v', 'm', 'f') AND nspname !~ '^pg_' AND nspname <> 'information_schema'
ORDER BY 1, 2
"""
_LIST_KEY_COLUMNS = """ARRAY(
    SELECT attname::text FROM unnest({0}) WITH ORDINALITY AS key(number, position)
    JOIN pg_attribute ON attrelid = {1} AND attnum = number ORDER BY position
)"""
# The referenced table of a primary key is 0. Unlike information_schema, this needs no more than SELECT on a table.
_LIST_KEYS = f"""
SELECT conrelid::int8, {_LIST_KEY_COLUMNS.format("conkey", "conrelid")},
    confrelid::int8, {_LIST_KEY_COLUMNS.format("confkey", "confrelid")}
FROM pg_constraint WHERE contype IN ('p', 'f') AND conparentid = 0 ORDER BY conkey, conname
"""


class PostgreSQLSession(Session):
    def begin_transaction(self) -> None:
        with self._connection.cursor() as cursor:
            cursor.executescript(_BEGIN)

    def list_tables(self) -> list[TableName]:
        return [TableName(*row[:3]) for row in self.fetch_rows(_LIST_TABLES)]

    def read_catalog(self) -> list[CatalogTable]:
        tables = {}
        for *name, oid, is_internal, is_view, is_readable, enum_columns in self.fetch_rows(_LIST_TABLES):
            if not is_internal:
                tables[oid] = CatalogTable(TableName(*name), is_view, is_readable, (), [], enum_columns)
        for oid, columns, referenced_oid, referenced_columns in self.fetch_rows(_LIST_KEYS):
            if oid in tables and not referenced_oid:
                tables[oid] = tables[oid]._replace(primary_key=tuple(columns))
            elif oid in tables and referenced_oid in tables:
                key = ForeignKey(tuple(columns), tables[referenced_oid].name.short_name, tuple(referenced_columns))
                tables[oid].foreign_keys.append(key)
        return list(tables.values())

    def read_batches(self, query: str, table: TableName | None) -> Iterator[pa.RecordBatch]:
        schema = self._read_schema(query)
        columns = ", ".join(_get_conversion(field).format(f"c{index}") for index, field in enumerate(schema))
        return self._stream_batches(
            f"{alias_columns(query, len(schema))} SELECT {columns} FROM sageserve_source",
            schema.names,
            {"adbc.postgresql.batch_size_hint_bytes": str(BLOCK_BYTES)},
        )


def _get_conversion(field: pa.Field) -> str:
    default = "{0}::text[]" if pa.types.is_list(field.type) else "{0}::text"
    return _CONVERSIONS.get(field.metadata[b"POSTGRESQL:type"].decode(), default)
