"""Reading the columns of a composite key as one column of ids."""

from collections.abc import Sequence
from functools import partial

import pyarrow as pa
import pyarrow.compute as pc

from sageserve.errors import InvalidInputError, quote
from sageserve_graph_store import composite_keys
from sageserve_graph_store.schema import KeyPart
from sageserve_tables.readers import cells, headers
from sageserve_tables.readers.chunks import create_row_error
from sageserve_tables.readers.headers import Header
from sageserve_tables.readers.id_cells import require_exact_floats
from sageserve_tables.readers.profiles import Profile
from sageserve_tables.readers.table import Batch, Table

_PLAIN_CELL = r"^([0-9]+|[A-Za-z][A-Za-z0-9_-]{4,})$"  # which `encode_part` returns unchanged


class CompositeColumn:
    def __init__(self, table: Table, profiles: list[Profile], names: Sequence[str], role: str) -> None:
        """`names` are the key's columns among `profiles`, and `role` names its setting in messages."""
        columns = [profile.header for profile in profiles]
        self.headers = [headers.get_header(columns, name, role, table.file) for name in names]
        if len(set(self.headers)) < len(names):
            raise InvalidInputError(f"{table.file} has one column twice in {role}.")
        self._table = table
        selected = [profiles[header.column_index] for header in self.headers]
        self.parts = tuple(KeyPart(profile.name, profile.has_integer_keys) for profile in selected)
        name = " + ".join(part.name for part in self.parts)
        self.header = Header(-1, name, name)  # stands for the key among the table's own columns

    def read_ids(self, batch: Batch, kind: str | None) -> pa.Array:
        """Return the ids with the prefix of `kind`, and "" where any cell is null."""
        encoded = [self._encode_cells(batch, header, part) for header, part in zip(self.headers, self.parts)]
        ids = pc.binary_join_element_wise(*encoded, composite_keys.SEPARATOR)
        return (pc.binary_join_element_wise(kind, ids, ":") if kind else ids).fill_null("")

    def _encode_cells(self, batch: Batch, header: Header, part: KeyPart) -> pa.Array:
        """Return text, with null for a null. Each distinct cell is converted once."""
        column = batch.columns[header.column_index]
        if cells.is_list(column):
            raise InvalidInputError(f"{self._table.file}: the key column {quote(part.name)} has lists.")
        if pa.types.is_integer(column.type):
            return column.cast(pa.string())
        if cells.is_text(column) and cells.to_flags(pc.match_substring_regex(column, _PLAIN_CELL)).all():
            return column
        require_exact_floats(self._table, column, batch.rows)
        dictionary = pc.dictionary_encode(column)
        values, encoded = dictionary.dictionary.to_pylist(), list[str]()
        try:
            encoded.extend(map(partial(composite_keys.encode_part, is_integer=part.is_integer), values))
        except ValueError as error:
            row = batch.rows[pc.index(dictionary.indices, len(encoded)).as_py()]
            cause = f"{quote(str(values[len(encoded)]))} in column {quote(part.name)} {error}."
            raise create_row_error(self._table.file, row, cause) from None
        return pa.array([text or None for text in encoded], pa.string()).take(dictionary.indices)


def find_composite(
    table: Table, profiles: list[Profile], setting: str | list[str] | None, role: str
) -> CompositeColumn | None:
    """Return None unless `setting` lists several columns."""
    return CompositeColumn(table, profiles, setting, role) if isinstance(setting, list) else None


def get_last_name(setting: str | list[str] | None) -> str | None:
    """Return one column of a key, by which its table's header is recognized."""
    return setting[-1] if isinstance(setting, list) else setting
