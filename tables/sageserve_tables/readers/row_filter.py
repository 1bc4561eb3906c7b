"""Keeping the rows of a table for which a DuckDB expression is true."""

import re
from collections.abc import Callable, Iterator

import duckdb
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from sageserve.errors import InvalidInputError, quote
from sageserve_graph_store import records
from sageserve_graph_store.schema import format_names
from sageserve_graph_store.timestamps import NO_TIME
from sageserve_tables.readers import cells
from sageserve_tables.readers.profiles import Profile, profile_columns
from sageserve_tables.readers.table import Batch, Table
from sageserve_tables.readers.time_cells import TimeReader

_INDEX = "sageserve_row_index"
# The temporary directory, by default ./.tmp, would stay accessible. It cannot be unset once external access is off.
_SANDBOX_SETTINGS = """
SET temp_directory = ''; SET enable_external_access = false;
SET TimeZone = 'UTC'; SET enable_progress_bar = false; SET lock_configuration = true
"""


class ExpressionColumns:
    """An expression sees text columns as the numbers, flags or dates that they hold, and a blank as NULL."""

    def __init__(self, table: Table, expression: str) -> None:
        profiles = profile_columns(table)
        self.names = [profile.name for profile in profiles]
        # Only these are parsed, so a column that the expression does not name cannot cause an error.
        self._readers = {
            profile.name: _create_reader(profile, table)
            for profile in profiles
            if profile.name and re.search(rf"(?<!\w){re.escape(profile.name)}(?!\w)", expression, re.IGNORECASE)
        }

    def read(self, batch: Batch) -> dict[str, pa.Array]:
        return {name: read(batch) for name, read in self._readers.items()}


def open_sandbox() -> duckdb.DuckDBPyConnection:
    """Return a connection with no access to files or the network, for users' expressions."""
    return duckdb.connect(config={"autoload_known_extensions": False, "threads": 1}).execute(_SANDBOX_SETTINGS)


def filter_rows(table: Table, expression: str) -> Table:
    named_columns = ExpressionColumns(table, expression)

    def iter_batches() -> Iterator[Batch]:
        with open_sandbox() as connection:
            for batch in table.batches():
                columns = named_columns.read(batch) | {_INDEX: pa.array(np.arange(len(batch.rows)))}
                try:
                    selected = connection.from_arrow(pa.table(columns)).filter(duckdb.SQLExpression(expression))
                    indices = selected.select(_INDEX).order(_INDEX).fetchnumpy()[_INDEX]
                except duckdb.Error as error:
                    raise InvalidInputError(
                        f"{table.file}: `where` is {quote(expression)}, which fails: {str(error).splitlines()[0]} "
                        f"The columns are {format_names(named_columns.names)}."
                    ) from None
                if len(indices):
                    yield Batch(batch.rows[indices], [column.take(indices) for column in batch.columns])

    return table._replace(batches=iter_batches)


def _create_reader(profile: Profile, table: Table) -> Callable[[Batch], pa.Array]:
    index = profile.header.column_index
    if not cells.is_text(profile.sample):
        return lambda batch: batch.columns[index]
    if profile.type == "number":
        numbers = cells.NumberReader(table.file, table.delimiter, np.float64)
        return lambda batch: pa.array(numbers.read_column(batch, profile.header), from_pandas=True)
    if profile.type == "date":
        times = TimeReader(profile, table)
        return lambda batch: pa.array(values := times.read_times(batch), pa.timestamp("us"), mask=values == NO_TIME)

    def read_text(batch: Batch) -> pa.Array:
        column = pc.utf8_trim_whitespace(batch.columns[index])
        return pc.if_else(pc.equal(column, ""), None, column)

    # An id column has no type in its profile. Every row is checked, since one id such as C17 makes it text.
    if profile.header.is_id and all(_has_only_integers(read_text(batch)) for batch in table.batches()):
        return lambda batch: read_text(batch).cast(pa.int64())
    if profile.type == "flag":
        words, flags = pa.array(list(records.FLAGS)), pa.array(list(map(bool, records.FLAGS.values())))
        return lambda batch: flags.take(pc.index_in(pc.utf8_lower(read_text(batch)), words))
    return read_text


def _has_only_integers(column: pa.Array) -> bool:
    return bool(pc.all(pc.match_substring_regex(column, r"^(0|-?[1-9]\d{0,17})$"), min_count=0).as_py())
