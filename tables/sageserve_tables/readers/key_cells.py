"""Parsing the id and key columns of records, by the same rules as requests."""

from collections import Counter
from functools import cache, partial
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from sageserve.errors import InvalidInputError, quote
from sageserve_graph_store import keys
from sageserve_graph_store.records import NO_NUMBER
from sageserve_graph_store.schema import ColumnType, Relation
from sageserve_kernels.arrays import Ints, get_lengths
from sageserve_tables.readers import cells
from sageserve_tables.readers.chunks import create_row_error
from sageserve_tables.readers.id_cells import read_ids
from sageserve_tables.readers.profiles import Profile
from sageserve_tables.readers.table import Batch, Table

_DATABASE_NULLS = ("NULL", "\\N")
_MAX_SHORT_CODE_LENGTH = 2


class KeyLinks(NamedTuple):
    row_indices: Ints  # positions among the rows
    targets: pa.Array  # with their kind
    null_token_count: int  # cells such as NULL, which make no link


def read_normalized_ids(table: Table, batch: Batch, profile: Profile, kind: str | None) -> pa.Array:
    """Return the ids in `profile`'s column, each with the prefix of `kind` exactly once, and "" for a null."""
    ids = read_ids(table, batch.columns[profile.header.column_index], batch.rows)
    if (is_float := cells.to_flags(pc.match_substring_regex(ids, f"^({keys.FLOAT_SPELLING})$"))).any():
        parsed = list[str]()
        try:
            parsed.extend(map(keys.parse_key, ids.filter(is_float).to_pylist()))
        except ValueError as error:
            index = np.flatnonzero(is_float)[len(parsed)]
            raise create_row_error(
                table.file, batch.rows[index], f"the id {quote(ids[index].as_py())} {error}."
            ) from None
        ids = pc.replace_with_mask(ids, pa.array(is_float), pa.array(parsed, pa.string()))
    # Among text ids, a word such as "null" or "None" may be an id, as in a graph of words.
    is_null = pc.is_in(ids, pa.array(["", *_DATABASE_NULLS]))
    if cells.is_text(profile.sample) and profile.has_integer_keys:
        is_token = pc.or_(pc.is_in(ids, pa.array(keys.NULL_TOKENS)), pc.is_in(pc.ascii_lower(ids), pa.array(NO_NUMBER)))
        is_null = pc.or_(is_null, is_token)
    if kind:
        ids = pc.if_else(pc.starts_with(ids, f"{kind}:"), ids, pc.binary_join_element_wise(kind, ids, ":"))
        is_null = pc.or_(is_null, pc.equal(ids, f"{kind}:"))
    return pc.if_else(is_null, "", ids)


def read_key_links(file: str, rows: Ints, column: pa.Array, relation: Relation, prefix: str) -> KeyLinks:
    """`prefix` is that of the relation's target kind."""
    parse = partial(
        keys.parse_key_cell, prefix=prefix, separators=relation.key_separators, integer_keys=relation.integer_keys
    )
    values = (cells.to_text(column) if pa.types.is_timestamp(column.type) else column).to_pylist()  # as ids are spelt
    targets = list[list[str]]()
    try:
        targets.extend(map(parse if cells.is_list(column) else cache(parse), values))
    except ValueError as error:
        cause = f"{quote(str(values[len(targets)]))} in column {quote(relation.key_column)} {error}."
        raise create_row_error(file, rows[len(targets)], cause) from None
    counts = get_lengths(targets)
    unlinked = map(values.__getitem__, np.flatnonzero(counts == 0).tolist())
    return KeyLinks(
        np.arange(len(values)).repeat(counts),
        pa.array([target for listed in targets for target in listed], pa.string()),
        sum(isinstance(value, str) and value.strip() not in ("", "[]") for value in unlinked),
    )


def has_na_among_longer_keys(profile: Profile) -> bool:
    """Whether it has cells "NA" that are R's null, since no other key is as short as a country code."""
    if not (cells.is_text(profile.sample) and len(profile.non_blank) and pc.index(profile.sample, "NA").as_py() >= 0):
        return False
    return bool(pc.min(pc.utf8_length(profile.non_blank)).as_py() > _MAX_SHORT_CODE_LENGTH)


def infer_key_separators(file: str, profile: Profile, declared_type: ColumnType | None) -> str:
    """Return the characters between a key column's list items, or "" if each cell is a single key."""
    if declared_type == "category":
        return ""
    if cells.is_list(profile.sample) or profile.header.is_list:
        return ";"
    if not cells.is_text(profile.sample):
        return ""
    is_bracketed = profile.compute_match_share(r"^\s*\[.*\]\s*$") > 0.1
    values = (
        [value.strip(" []") for value in profile.non_blank.unique().to_pylist()]
        if profile.compute_match_share("[;|]")
        else []
    )
    separators = ""
    for separator in ";|":
        split_values = [[item.strip() for item in value.split(separator)] for value in values]
        if all(len(items) == 1 for items in split_values):
            continue
        is_list = _classify_separator(split_values, separator)
        if declared_type == "list" and not separators:
            is_list = True
        elif is_list is None and not is_bracketed:
            example = next(value for value in values if separator in value)
            raise InvalidInputError(
                f"{file}: {quote(example)} in the key column {quote(profile.name)} could be one key or a list of keys. "
                "In graph.toml, put the column under lists, or under categories if each cell is one key."
            )
        if is_list:
            separators += separator
            values = list({item for items in split_values for item in items})
    return separators or (";" if is_bracketed or declared_type == "list" else "")


def _classify_separator(split_values: list[list[str]], separator: str) -> bool | None:
    """Return whether these distinct cells are lists, or None if they could be either.

    Lists vary in length, and an item that comes first in one also stands alone or later in another. A key with a
    namespace, such as oauth|111, has a first part that repeats and never stands anywhere else.
    """
    first_items = Counter(items[0] for items in split_values if len(items) > 1)
    other_items = {item for items in split_values for item in items[1:] or items}
    varies_in_length = len(set(map(len, split_values))) > 1
    if not other_items.isdisjoint(first_items):
        return True if varies_in_length or separator == ";" else None
    has_namespaces = 2 * len(first_items) <= first_items.total()
    if separator == ";":
        return None if has_namespaces and not varies_in_length else True
    return False if has_namespaces or not varies_in_length else None
