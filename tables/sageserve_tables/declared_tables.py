"""What a database's catalogue declares about a table, which schema inference takes as given."""

from typing import NamedTuple

from sageserve_tables.readers.table_files import TableFile


class ForeignKey(NamedTuple):
    columns: tuple[str, ...]
    table: str  # the `name` of a DeclaredTable
    referenced_columns: tuple[str, ...]


class DeclaredTable(NamedTuple):
    name: str
    files: list[TableFile]
    primary_key: tuple[str, ...] | None = None  # with None, the id is inferred from the values
    foreign_keys: tuple[ForeignKey, ...] = ()
