"""Finding the columns whose values are ids of another table.

Text that is included in a table's ids is rarely so by chance, but small integers always are. So integers also need a
name, or ids with gaps that they avoid, or a range that coincides with that of the ids.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from sageserve_tables.blank_nodes import is_plausible_match
from sageserve_tables.inference import names
from sageserve_tables.inference.candidates import Candidate, Column, Key, join_keys
from sageserve_tables.readers import cells

_MAX_PROBES = 2000  # distinct values that are looked up for each column
_DECOY_OFFSETS = (1, 3)  # integers this close to a column's values show how often a value is an id by chance
_MAX_CHANCE_PROBABILITY = 1e-6
_MIN_DENSE_VALUES = 30
# The strength of a name's evidence.
NO_NAME, SAME_NAME, KIND_NAME = range(3)


class Reference(NamedTuple):
    child: Candidate
    key: Key
    parent: Candidate
    parent_key: Key
    name_evidence: int
    share: float  # of the key's distinct values, that are ids of the parent
    value_count: int  # of those distinct values
    id_count: int
    chance: float  # the share of decoys that are ids
    range_share: float  # for integers: the share of the ids' range that the key's range covers

    @property
    def match_count(self) -> int:
        return round(self.share * self.value_count)

    @property
    def score(self) -> tuple[float, ...]:
        """Among the parents of one column, the highest is the best."""
        return self.name_evidence, round(self.share, 2), round(self.range_share, 2), -self.id_count

    @property
    def is_loadable(self) -> bool:
        return is_plausible_match(self.match_count, self.value_count, self.id_count)


def measure_references(
    parent: Candidate, parent_key: Key, children: Sequence[Candidate], by_value: bool
) -> list[Reference]:
    """Compare the columns of `children` with `parent_key`, in one scan. Without `by_value`, they need its name."""
    pairs = [
        (child, key, evidence)
        for child in children
        for key, evidence in _list_possible_keys(child, parent, parent_key)
        if key not in child.links and (by_value or evidence)
    ]
    if not pairs:
        return []
    values = [_list_values(key, parent.kind) for _, key, _ in pairs]
    probes = [each.take(np.linspace(0, len(each) - 1, min(len(each), _MAX_PROBES)).astype(np.int64)) for each in values]
    decoys = [_create_decoys(key, each) for (_, key, _), each in zip(pairs, probes)]
    matches, id_count, id_range = _scan_ids(parent, parent_key, pa.concat_arrays([*probes, *decoys]).unique())

    def compute_share(keys: pa.Array) -> float:
        return sum(map(matches.__contains__, keys.to_pylist())) / max(1, len(keys))

    return [
        Reference(
            *(child, key, parent, parent_key, evidence),
            *(compute_share(own_probes), len(own_values), id_count, compute_share(own_decoys)),
            _compute_range_share(key, id_range),
        )
        for (child, key, evidence), own_values, own_probes, own_decoys in zip(pairs, values, probes, decoys)
    ]


def is_convincing(reference: Reference) -> bool:
    """Whether the values, with the name, rule out an inclusion by chance."""
    column, share, match_count = reference.key[-1], reference.share, reference.match_count
    if len(reference.key) > 1:
        return share >= 0.9
    if reference.name_evidence:
        return reference.is_loadable
    if reference.child is reference.parent:
        return share >= 0.9 and (not column.is_mostly_integers or names.is_self_reference_name(column.header))
    if not column.is_mostly_integers:
        if np.mean(pc.binary_length(column.distinct).to_numpy()) < 3:  # such short codes recur in unrelated lists
            return share >= 0.95 and match_count >= 5
        is_partial_table = match_count >= 20 and reference.is_loadable
        return (share >= 0.8 and match_count >= 2) or is_partial_table
    if names.is_measure_name(column.header):
        return False
    has_key_name = names.is_key_name(column.header)
    chance = max(reference.chance, 1 / (2 + len(_DECOY_OFFSETS) * reference.value_count))
    if chance <= 0.5 * share and share >= (0.3 if has_key_name else 0.8):
        return match_count >= 8 and (chance / share) ** min(match_count, 100) < _MAX_CHANCE_PROBABILITY
    if has_key_name:
        return share >= 0.98 and match_count >= _MIN_DENSE_VALUES and reference.range_share >= 0.8
    is_spread = reference.range_share >= 0.95 and match_count >= 0.5 * min(
        reference.id_count, reference.child.row_count
    )
    return share == 1 and match_count >= _MIN_DENSE_VALUES and is_spread


def _list_possible_keys(child: Candidate, parent: Candidate, parent_key: Key) -> list[tuple[Key, int]]:
    """Return the keys of `child` that could refer to `parent_key`, each with the evidence of its name."""
    if len(parent_key) > 1:
        key = tuple(filter(None, (_find_same_name(child, part) for part in parent_key)))
        return [(key, SAME_NAME)] if child is not parent and len(set(key)) == len(parent_key) else []
    (target,) = parent_key
    keys: list[tuple[Key, int]] = []
    for column in child.columns:
        header = column.header
        if column is target or column in child.reserved or (names.is_generic_id(header) and "label" not in child.kind):
            continue
        # A table of ratings has a column of ratings.
        if names.is_named_after(header, parent.kind) and (child is not parent or header.is_id):
            evidence = KIND_NAME
        else:
            evidence = SAME_NAME if names.fold_name(header) == names.fold_name(target.header) else NO_NAME
        if child is parent and not (evidence or names.is_key_name(header) or names.is_self_reference_name(header)):
            continue
        if column.can_be_key or (evidence and header.is_id and len(column.profile.non_blank)):
            keys.append(((column,), evidence))
    return keys


def _find_same_name(table: Candidate, target: Column) -> Column | None:
    """`order_line_number` has the name of `line_number` too."""
    name = names.fold_name(target.header)
    matches = [each for each in table.columns if names.fold_name(each.header).endswith(name) and each.can_be_key]
    return min(matches, key=lambda column: len(column.header.name), default=None)


def _list_values(key: Key, kind: str) -> pa.Array:
    """Return the distinct keys, without the prefix of `kind`. Lists give their items."""
    if len(key) > 1:
        return join_keys(key).drop_null().unique()
    (column,) = key
    sample = column.profile.non_blank
    if cells.is_list(sample):
        return column.convert_to_keys(sample.flatten()).drop_null().unique()
    values = column.distinct
    has_prefix = pc.starts_with(values, f"{kind}:")
    return pc.if_else(has_prefix, pc.utf8_slice_codeunits(values, len(kind) + 1), values)


def _create_decoys(key: Key, probes: pa.Array) -> pa.Array:
    is_integer = pc.match_substring_regex(probes, r"^-?\d{1,18}$")
    integers = (probes.filter(is_integer) if len(key) == 1 else probes[:0]).cast(pa.int64())
    return pa.concat_arrays([pc.add(integers, offset).cast(pa.string()) for offset in _DECOY_OFFSETS])


def _scan_ids(table: Candidate, key: Key, probes: pa.Array) -> tuple[set[str], int, list[int]]:
    """Return the `probes` that are ids, the number of ids, and the least and the greatest id if they are integers."""
    matches, id_count, id_range = set[str](), 0, list[int]()
    for ids in table.iter_keys(key):
        matches.update(ids.filter(pc.is_in(ids, probes)).unique().to_pylist())
        id_count += len(ids)
        if len(key) == 1 and key[0].integers is not None:
            integers = ids.filter(pc.match_substring_regex(ids, r"^-?\d{1,18}$")).cast(pa.int64())
            extremes = [*id_range, *(pc.min_max(integers).as_py().values() if len(integers) else ())]
            id_range = [min(extremes), max(extremes)] if extremes else []
    return matches, id_count, id_range


def _compute_range_share(key: Key, id_range: list[int]) -> float:
    if not id_range or cells.is_list(key[0].profile.sample) or (integers := key[0].integers) is None:
        return 0
    overlap = min(int(integers.max()), id_range[1]) - max(int(integers.min()), id_range[0]) + 1
    return max(0, overlap) / (id_range[1] - id_range[0] + 1)
