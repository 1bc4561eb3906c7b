"""Converting a column of ids to text, whatever type its file gives it."""

import re

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from sageserve.errors import InvalidInputError, quote
from sageserve.features import format_decimal
from sageserve_kernels.arrays import Ints
from sageserve_tables.readers import cells
from sageserve_tables.readers.chunks import EdgeChunk, NodeChunk, create_row_error
from sageserve_tables.readers.table import Batch, Table

TOTALS_ROW = re.compile(r"(grand )?(totals?|sum):?", re.IGNORECASE)


def read_ids(table: Table, column: pa.Array, rows: Ints) -> pa.Array:
    """Return text, with "" for a blank. Spaces around a cell of a text file are layout; elsewhere an id is exact."""
    if pa.types.is_floating(column.type):  # whole numbers, which pandas converts to floats around a blank
        require_exact_floats(table, column, rows)
        is_whole = pc.equal(column, pc.floor(column))
        fractions = pc.if_else(pc.is_nan(column), None, column.cast(pa.string()))
        column = pc.if_else(is_whole, pc.if_else(is_whole, column, None).cast(pa.int64()).cast(pa.string()), fractions)
    elif pa.types.is_decimal(column.type):
        column = pa.array(["" if value is None else format_decimal(value) for value in column.to_pylist()], pa.string())
    ids = pc.utf8_trim_whitespace(column) if table.delimiter else cells.to_text(column)
    last = ids[-1].as_py() if len(ids) > 1 else ""
    if TOTALS_ROW.fullmatch(last or "") and cells.mask_number_like(ids[:-1]).all():
        raise InvalidInputError(f"{table.file} ends with a row named {quote(last)}, among numbered rows. Delete it.")
    return ids


def reject_totals_row(table: Table, last_batch: Batch) -> None:
    """Refuse a last row that starts with a word such as "Total", and alone has a blank in some column."""
    first = last_batch.columns[0]
    if (
        len(first) < 3
        or not cells.is_text(first)
        or not TOTALS_ROW.fullmatch(word := (first[-1].as_py() or "").strip())
    ):
        return
    blanks = map(cells.mask_blanks, last_batch.columns[1:])
    if any(is_blank[-1] and not is_blank[:-1].any() for is_blank in blanks):
        raise InvalidInputError(f"{table.file} ends with a row of totals, named {quote(word)}. Delete it.")


def require_exact_floats(table: Table, column: pa.Array, rows: Ints) -> None:
    """Refuse floating-point ids that are too large for their type to tell consecutive integers apart."""
    if pa.types.is_floating(column.type):
        values = column.to_numpy(zero_copy_only=False)
        for index in np.flatnonzero(np.abs(values) >= 2.0 ** (np.finfo(values.dtype).nmant + 1)):
            cause = f"the id {values[index]} has lost digits as a {values.dtype}. Give the ids as integers or text."
            raise create_row_error(table.file, rows[index], cause)


def add_kind_prefix(kind: str | None, ids: pa.Array) -> pa.Array:
    """A blank id stays blank, so that it is refused later."""
    return pc.if_else(pc.equal(ids, ""), ids, pc.binary_join_element_wise(kind, ids, ":")) if kind else ids


def read_neighbor_edges(nodes: NodeChunk, column: pa.Array) -> EdgeChunk:
    """Return an edge from each id that `column` lists to its row's node, at that row's time."""
    lists = cells.split_lists(column, cells.LIST_SEPARATORS)
    indices = pc.list_parent_indices(lists).to_numpy()
    times = None if nodes.times is None else nodes.times[indices]
    return EdgeChunk(
        nodes.file, nodes.rows[indices], cells.to_text(lists.flatten()), nodes.ids.take(indices), times=times
    )
