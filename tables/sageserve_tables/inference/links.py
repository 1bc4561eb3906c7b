"""Assigning ids and links to all tables: first the declared ones, then those that names and values show."""

import re
from collections import Counter, defaultdict
from collections.abc import Sequence

import pyarrow.compute as pc

from sageserve_tables.inference import ids, names, references
from sageserve_tables.inference.candidates import Candidate, Column, Key, Link
from sageserve_tables.inference.references import Reference
from sageserve_tables.inference.times import list_date_columns
from sageserve_tables.options import DataOptions
from sageserve_tables.readers import cells

_MIN_SHARED_VALUE_SHARE = 0.3  # for two columns to hold one kind
_MIN_SERIAL_NUMBER = 100


class LinkFinder:
    def __init__(self, tables: Sequence[Candidate], options: DataOptions, trusts_names: bool) -> None:
        """With `trusts_names`, a conventional name makes an id or a link whatever the values are."""
        self._tables = tables
        self._options = options
        self.trusts_names = trusts_names
        has_named_kinds = len(tables) > 1 and all(table.kind or "edges" in table.words for table in tables)
        # Of an edge's end that matches no table. With None, it is the graph's only kind.
        self.default_kind = "node" if has_named_kinds and not trusts_names else None
        self._by_value = not any(table.source.foreign_keys for table in tables)
        self.notes = defaultdict[Candidate, list[str]](list)
        self.references: list[Reference] = []  # to the chosen ids, including those that made no link

    def assign_ids_and_links(self) -> None:
        self._assign_declared_keys()
        for table in self._tables:
            if table.id:
                self.references += references.measure_references(table, table.id, self._tables, self._by_value)
            elif not is_declared_edge_table(table, self._options):
                self._infer_id(table)
        for reference in sorted(self.references, key=lambda each: each.score, reverse=True):
            if self._is_accepted(reference):
                reference.child.links[reference.key] = Link(reference.parent.kind, reference.parent)
        self._link_featureless_kinds()
        self._link_isolated_tables()

    def _assign_declared_keys(self) -> None:
        by_name = {table.source.name: table for table in self._tables}
        foreign_keys = [
            (table, key, by_name[key.table])
            for table in self._tables
            for key in table.source.foreign_keys
            if key.table in by_name
        ]
        for table in self._tables:
            referenced = [key.referenced_columns for _, key, parent in foreign_keys if parent is table]
            primary_key = table.source.primary_key or ()
            is_unused = referenced and set(primary_key) not in map(set, referenced)
            table.id = _find_columns(table, Counter(referenced).most_common()[0][0] if is_unused else primary_key)
        for table, key, parent in foreign_keys:
            by_target = dict(zip(key.referenced_columns, key.columns))
            id_names = [part.header.raw_name for part in parent.id]
            if set(id_names) != set(by_target):
                self.notes[table].append(
                    f"{', '.join(key.columns)} is no link, as it refers to no id of {parent.kind}."
                )
            elif columns := _find_columns(table, [by_target[name] for name in id_names]):
                table.links[columns] = Link(parent.kind, parent)

    def _infer_id(self, table: Candidate) -> None:
        """Take the first unique candidate that another column refers to, or else the first that is a default."""
        named = ids.find_named_id(table, self._options)
        other_kinds = [other.kind for other in self._tables if other is not table]
        measured = {}
        for key in ids.list_id_candidates(table, named, other_kinds):
            measured[key] = references.measure_references(table, key, self._tables, self._by_value)
            is_referenced = any(each.child is not table and self._is_evidence(each) for each in measured[key])
            if is_referenced and self._verify_id(table, key, named):
                table.id = key
                break
            if key == (named,) and self.trusts_names and self._options.id_column:
                break
        else:
            defaults = (key for key in measured if key == (named,) or ids.is_default_id(table, key))
            table.id = next((key for key in defaults if self._verify_id(table, key, named)), ())
        if not table.id and named and self.trusts_names:
            table.id = (named,)
        self.references += measured.get(table.id, [])
        if named and named.can_be_key and len(table.id) != 1 and named not in table.id and table.kind:
            self._link_repeated_id(table, named)

    def _is_evidence(self, reference: Reference) -> bool:
        """A column that is unique too may be the id that the other refers to."""
        column = reference.key[0]
        is_own_id = len(reference.key) == 1 and names.is_named_after(column.header, reference.child.kind)
        return references.is_convincing(reference) and not is_own_id

    def _verify_id(self, table: Candidate, key: Key, named: Column | None) -> bool:
        if named and key == (named,):
            return self.trusts_names or "nodes" in table.words or ids.verify_named_id(table, named)
        return table.has_unique_rows(key)

    def _link_repeated_id(self, table: Candidate, column: Column) -> None:
        """Rows that share what should be their id are linked to one featureless node, which takes the kind's name."""
        self.notes[table].append(f"{column.header.raw_name} repeats or is blank in some rows, so it is a key.")
        table.links[column,] = Link(table.kind)
        table.kind += "_row"

    def _is_accepted(self, reference: Reference) -> bool:
        child, key, parent = reference.child, reference.key, reference.parent
        if key in child.links:
            return False
        if key == child.id:  # of two tables with the same ids, one extends the other
            is_reverse_linked = (link := parent.links.get(parent.id)) is not None and link.parent is child
            is_extension = reference.name_evidence == references.KIND_NAME or (
                reference.name_evidence
                and not names.is_named_after(key[-1].header, child.kind)
                and reference.share >= 0.9
            )
            if is_reverse_linked or not is_extension:
                return False
        if reference.name_evidence and key[0].header.is_id and len(key) == 1:
            has_lists = cells.is_list(key[0].profile.sample) or key[0].profile.compute_match_share(r"[;|\[]") > 0
            if self.trusts_names or has_lists:
                return True
        # Two keys with consecutive integers, such as users and items, can have the same range by chance.
        is_dense = not reference.name_evidence and reference.chance > 0.5 * reference.share
        if is_dense and child is not parent and self._has_competing_reference(reference):
            return False
        return references.is_convincing(reference)

    def _has_competing_reference(self, reference: Reference) -> bool:
        """Whether another column is named after the same parent, or another parent fits the column as well."""
        return any(
            other.name_evidence and other.is_loadable and other.key != reference.key
            if other.parent is reference.parent
            else other.key == reference.key and (other.name_evidence or other.score[:3] == reference.score[:3])
            for other in self.references
            if other.child is reference.child and other is not reference
        )

    def _link_featureless_kinds(self) -> None:
        """Link the columns that identify entities with no table, such as merchants, as opposed to categories."""
        free = [(table, column) for table in self._tables for column in list_free_columns(table)]
        free = [(table, column) for table, column in free if table.table.has_header]
        table_counts = Counter(names.infer_target_name(column.header) for _, column in free)
        known = {link.kind for table in self._tables for link in table.links.values() if not link.parent}
        for table, column in free:
            name = names.infer_target_name(column.header)
            is_shared = name in known or (column.header.is_id and table_counts[name] > 1)
            if is_shared or _is_entity_column(table, column, is_only_table=len(self._tables) == 1):
                self.link_featureless(table, column)

    def _link_isolated_tables(self) -> None:
        """Join two tables of events that have no link in common by the categories that they share."""
        events = [table for table in self._tables if list_date_columns(table) and not self.is_referenced(table)]
        targets = {table: {link.kind for link in table.links.values()} for table in events}
        columns = [
            (table, column)
            for table in events
            for column in list_free_columns(table)
            if column.profile.type == "category"
        ]
        for table, column in columns:
            for other_table, other in columns:
                is_same = other_table is not table and names.fold_name(other.header) == names.fold_name(column.header)
                if is_same and targets[table].isdisjoint(targets[other_table]) and _have_common_values(column, other):
                    self.link_featureless(table, column)
                    break

    def is_referenced(self, table: Candidate) -> bool:
        return any(
            link.parent is table for other in self._tables if other is not table for link in other.links.values()
        )

    def link_featureless(self, table: Candidate, column: Column) -> None:
        """Link `column` to a kind with no table: that of a column with the same values, or else one with its name."""
        kind = re.sub(r"(_\d+)?(_name)?$", "", names.infer_target_name(column.header)) or "key"
        if any(other.kind == kind for other in self._tables):
            note = f"{column.header.raw_name} is no link, since its values are not ids of {kind}."
            self.notes[table].append(note)
            return
        for (other, *rest), link in table.links.items():
            is_pair = {column, other} == set(table.endpoints)
            is_text = not column.is_mostly_integers
            if not (link.parent or rest) and (is_text or is_pair) and _have_common_values(column, other):
                kind = link.kind
                break
        table.links[column,] = Link(kind)


def is_declared_edge_table(table: Candidate, options: DataOptions) -> bool:
    """Whether its name, or the lack of a header, says that it holds edges."""
    if "nodes" in table.words or len(table.profiles) < 2:
        return False
    has_labelled_rows = ids.find_named_id(table, options) and (table.label or table.split)
    return not table.table.has_header or ("edges" in table.words and not has_labelled_rows)


def list_free_columns(table: Candidate) -> list[Column]:
    """Return the columns that could be keys, and have no role yet. The last part of a composite id has one."""
    taken = {*table.reserved, *table.id[-1:], *(key[-1] for key in table.links)}
    return [
        column
        for column in table.columns
        if column not in taken and not names.is_generic_id(column.header)
        if (names.is_key_name(column.header) or column in table.endpoints or column.profile.type == "category")
        and column.can_be_key
    ]


def _find_columns(table: Candidate, column_names: Sequence[str]) -> Key:
    columns = tuple(filter(None, map(table.find_column, column_names)))
    return columns if len(columns) == len(column_names) else ()


def _is_entity_column(table: Candidate, column: Column, is_only_table: bool) -> bool:
    if column.is_unique and column not in table.endpoints:
        return False
    if column in table.endpoints or column in table.id:
        return True
    if column.profile.has_low_cardinality:
        return False
    may_be_count = column.integers is not None and column.integers.min() < _MIN_SERIAL_NUMBER
    if may_be_count and not names.is_code_name(column.header):
        return False
    has_repeats = len(column.distinct) <= 0.75 * len(column.profile.non_blank)
    return column.header.is_id or (has_repeats and (names.is_key_name(column.header) or is_only_table))


def _have_common_values(column: Column, other: Column) -> bool:
    shared_count = cells.to_flags(pc.is_in(column.distinct, other.distinct)).sum()
    return bool(shared_count >= max(2, _MIN_SHARED_VALUE_SHARE * min(len(column.distinct), len(other.distinct))))
