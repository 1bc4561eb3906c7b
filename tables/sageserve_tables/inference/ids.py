"""Choosing the column, or the columns, that identify a table's rows."""

from collections.abc import Collection, Sequence

import numpy as np
import pyarrow.compute as pc

from sageserve_tables.inference import names, times
from sageserve_tables.inference.candidates import Candidate, Column, Key, join_keys
from sageserve_tables.options import DataOptions
from sageserve_tables.readers import headers

_MAX_ID_CANDIDATES = 4
_MAX_LEADING_COLUMNS = 4  # among which the parts of a composite id are searched for
_MIN_NUMBERED_GROUP_SHARE = 0.9


def find_named_id(table: Candidate, options: DataOptions) -> Column | None:
    """Return the column that has a conventional name for this table's id."""
    id_names = [*headers.IDS, f"{table.kind}_id", f"{table.kind}id"]
    declared = table.find_column(options.id_column) if options.id_column else None
    return declared or next((column for column in table.columns if column.header.key in id_names), None)


def list_id_candidates(table: Candidate, named: Column | None, other_kinds: Collection[str]) -> list[Key]:
    """Return the keys that could be the id, judging by the sample, with the most likely first."""
    first = _get_first_column(table)
    unique = [
        column
        for column in table.columns
        if column is not named and column not in (*table.endpoints, *table.reserved)
        if column is first or names.is_key_name(column.header) or column.profile.type in (None, "category", "text")
        if column.can_be_key and column.is_unique and not names.is_measure_name(column.header)
        if not _is_foreign(table, column, named, other_kinds)
    ]
    unique.sort(key=lambda column: (column is not first, not names.is_key_name(column.header)))
    singles = [(column,) for column in filter(None, [named, *unique])][:_MAX_ID_CANDIDATES]
    return [*singles, *_list_composites(table, unique)]


def is_default_id(table: Candidate, key: Key) -> bool:
    """Whether a candidate is the id even if no other table refers to it."""
    if len(key) > 1:
        return _is_numbered_within_groups(key)
    (column,) = key
    if column is not _get_first_column(table):
        is_about_row = names.infer_target_name(column.header)[:4] in table.kind or column.profile.type is None
        return names.is_key_name(column.header) and is_about_row and table.row_count >= 30
    if (integers := column.integers) is not None and not names.is_key_name(column.header):
        return table.row_count >= 30 and int(np.ptp(integers)) + 1 == len(integers)
    return names.is_key_name(column.header) or column.profile.type is None


def verify_named_id(table: Candidate, column: Column) -> bool:
    """Whether the table loads with this id. It may repeat in identical rows, or at different times as row versions."""
    if table.has_unique_rows((column,)) or table.has_unique_rows((column,), allow_copies=True):
        return True
    time = times.choose_time(table, is_referenced=False)
    table.has_row_versions = bool(time and table.has_unique_rows((column, time), allow_copies=True))
    return table.has_row_versions


def _get_first_column(table: Candidate) -> Column | None:
    return next((column for column in table.columns if not column.header.is_index), None)


def _is_foreign(table: Candidate, column: Column, named: Column | None, other_kinds: Collection[str]) -> bool:
    """Whether it looks like a key to something else, which is unique by chance. A one-to-one table has no other key."""
    header = column.header
    if names.is_named_after(header, table.kind):
        return False
    first = _get_first_column(table)
    has_leading_id = first and first is not column and first.header.is_id and first.can_be_key and first.is_unique
    if header.is_id and (named or has_leading_id):
        return True
    if not any(names.is_named_after(header, kind) for kind in other_kinds):
        return False
    has_other_keys = any(other.header.is_id for other in table.columns if other is not column)
    return bool(named) or has_other_keys or column is not first


def _list_composites(table: Candidate, unique: Sequence[Column]) -> list[Key]:
    """Return leading columns that are unique together. Nothing but foreign keys would make a table of edges."""
    leading = [
        column
        for column in table.columns[: _MAX_LEADING_COLUMNS + 1]
        if column.can_be_key and not (column in unique or column in table.reserved or column in table.endpoints)
        if not (column.is_unique or names.is_measure_name(column.header)) or column.header.key == "position"
    ]
    if not leading or not any(names.is_key_name(column.header) for column in leading):
        return []
    keys = [(leading[0], other) for other in leading[1:]] + [tuple(leading[:3])] * (len(leading) > 2)
    unique_keys = [
        key
        for key in keys
        if (_is_numbered_within_groups(key) or not all(part.header.is_id for part in key))
        and any(names.is_key_name(part.header) for part in key)
        and len(join_keys(key).drop_null().unique()) == table.row_count
    ]
    return sorted(unique_keys, key=lambda key: not _is_numbered_within_groups(key))[:2]


def _is_numbered_within_groups(key: Key) -> bool:
    """Whether the last column numbers the rows of each group from 0 or 1, as a line number does."""
    *group, counter = key
    if counter.integers is None or counter.keys.null_count or (first := counter.integers.min()) not in (0, 1):
        return False
    codes = pc.dictionary_encode(join_keys(tuple(group)).fill_null("")).indices.to_numpy()
    last_numbers = np.zeros(codes.max() + 1, np.int64)
    np.maximum.at(last_numbers, codes, np.asarray(counter.keys.cast("int64")))
    sizes = np.bincount(codes)
    is_numbered = last_numbers - first + 1 == sizes
    # A table that has every pair of two keys, such as all ratings of all users, also has that form.
    is_full_grid = counter.header.is_id and sizes.min() == sizes.max()
    is_plausible = not counter.header.is_id or (len(sizes) >= 10 and not is_full_grid)
    return bool(is_plausible and is_numbered.mean() >= _MIN_NUMBERED_GROUP_SHARE)
