"""Completing a staged row whose table lacks some of its kind's columns, from the earlier rows of the same id.

This is the store's rule for partial rows: each column has the value from the newest row that gave it. Keys need no
completion, since all of a kind's tables have the same key columns.
"""

from collections.abc import Mapping

from sageserve_graph_store.records import iter_cells
from sageserve_tables.staging_database import ROW_BITS, StagingDatabase, format_sql_list

_ROWS_PER_READ = 4096
_VERSIONED_ROWS = """
SELECT location, id, value_offset, value_length FROM node_rows
WHERE id IN (SELECT id FROM node_rows WHERE kind IN {kinds} GROUP BY id
             HAVING min(time) < max(time) OR count(time) BETWEEN 1 AND count(*) - 1)
ORDER BY id, time NULLS LAST, location
"""


def complete_partial_rows(database: StagingDatabase, columns_by_file: Mapping[int, tuple[int, set[int]]]) -> None:
    """`columns_by_file` has the kind and the columns of each node table, by its index in `database.files`."""
    columns_by_kind = dict(columns_by_file.values())
    kinds = {kind for kind, columns in columns_by_file.values() if columns != columns_by_kind[kind]}
    if not kinds:
        return
    database.execute(
        "CREATE TABLE completed_rows (location BIGINT, value_offset BIGINT, value_length INTEGER, value_hash BIGINT)"
    )
    current_id = None
    cells: dict[int, bytes] = {}  # by column
    for batch in database.query(_VERSIONED_ROWS.format(kinds=format_sql_list(sorted(kinds))), _ROWS_PER_READ):
        values = []
        for location, node, offset, length in zip(*(column.to_pylist() for column in batch.columns)):
            _, provided = columns_by_file[location >> ROW_BITS]
            cells = {column: cell for column, cell in cells.items() if node == current_id and column not in provided}
            cells.update(iter_cells(database.read_value(offset, length)))
            values.append(b"".join(cells[column] for column in sorted(cells)))
            current_id = node
        database.insert("completed_rows", batch[0], *database.write_values(values))
    database.execute(
        """UPDATE node_rows n
           SET value_offset = c.value_offset, value_length = c.value_length, value_hash = c.value_hash
           FROM completed_rows c WHERE n.location = c.location"""
    )
