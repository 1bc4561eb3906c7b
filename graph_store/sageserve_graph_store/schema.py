"""A graph's kinds of node, their columns, and its relations.

A schema only grows. Stored data refers to each part by its position, and models refer to it by its name.
"""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Literal, NamedTuple

from sageserve.errors import InvalidInputError, LimitExceededError, format_list, quote

ColumnType = Literal["number", "flag", "category", "list", "text", "date", "vector"]
# What a pair's weight is: that of its latest occurrence, the number of its occurrences, or the sum of their weights.
Repeats = Literal["latest", "count", "sum"]
NUMERIC_TYPES = ("number", "flag", "vector")
MAX_COLUMNS = 4096  # of one kind
MAX_RELATIONS = 120
MAX_KINDS = 2 * MAX_RELATIONS
DENSE_COLUMN, DENSE_RELATION = "features", "edges"
_NAMES_SHOWN = 24


class Column(NamedTuple):
    name: str
    type: ColumnType
    width: int = 0  # of a vector
    element_names: tuple[str, ...] = ()  # of a dense schema's vector: empty, or one for each element


class KeyPart(NamedTuple):
    """One column of a composite key."""

    name: str
    is_integer: bool = False


@dataclass(frozen=True)
class Kind:
    name: str  # its ids are `name:id`; the ids of a graph's one unnamed kind have no prefix
    columns: tuple[Column, ...] = ()
    implicit: bool = False  # its nodes come into being when something links to them, with blank columns and no time
    timed: bool = False
    time_column: str = ""  # where a row has its time
    time_from: str = ""  # or else the key column that links to the row whose time it takes
    unused: tuple[str, ...] = ()  # columns that a raw row may hold, and that are not stored
    date_column: str = ""  # of an untimed kind: a column of its table that could be its time
    declared_untimed: bool = False  # whether `time` was set to ""
    id_parts: tuple[KeyPart, ...] = ()  # if its id joins several columns

    @property
    def prefix(self) -> str:
        return f"{self.name}:" if self.name else ""

    def describe(self) -> str:
        return f"the kind {quote(self.name)}" if self.name else "this graph"


@dataclass(frozen=True)
class Relation:
    name: str
    source: str  # a kind
    target: str
    directed: bool = False  # whether only the target draws from the source
    timed: bool = False
    key_column: str = ""  # of the source's kind, if the relation comes from a foreign key
    key_separators: str = ""  # if that column holds lists: the characters between the keys in a text cell
    integer_keys: bool = False  # whether that column holds integers
    date_column: str = ""  # as in Kind
    declared_untimed: bool = False
    repeats: Repeats = "latest"
    key_parts: tuple[KeyPart, ...] = ()  # if its key joins several columns; `key_column` is then the key's name

    @property
    def accumulates(self) -> bool:
        """Whether an occurrence of a pair adds to its weight."""
        return self.repeats != "latest"

    @property
    def many_keys(self) -> bool:
        return bool(self.key_separators)


class RelationDirection(NamedTuple):
    """One end of a relation: nodes of the kind `owner` each have a set of nodes of the kind `neighbor`."""

    number: int
    relation: int
    owner: int
    neighbor: int
    sampled: bool  # by models that are trained here; it is not, at the sources of a directed relation
    name: str  # the relation's, with rev_ before it at the sources, where both ends are of one kind


@dataclass(frozen=True)
class Schema:
    kinds: tuple[Kind, ...]
    relations: tuple[Relation, ...] = ()
    half_life: int = 0  # in microseconds; with 0, a timed sample is the newest neighbours
    counted_time: bool = False  # whether times are plain counters, with one step stored as one second
    is_dense: bool = False  # see `create_dense`

    @classmethod
    def create_dense(cls, width: int, element_names: tuple[str, ...] = (), directed: bool = False) -> Schema:
        """Return a schema with one unnamed kind, one vector column that is never missing, and one untimed relation."""
        kind = Kind("", (Column(DENSE_COLUMN, "vector", width, element_names),))
        return cls((kind,), (Relation(DENSE_RELATION, "", "", directed),), is_dense=True)

    def __post_init__(self) -> None:
        if len(self.kinds) > MAX_KINDS:
            raise LimitExceededError(f"The graph has {len(self.kinds):,} kinds of node; the limit is {MAX_KINDS}.")
        if len(self.relations) > MAX_RELATIONS:
            raise LimitExceededError(f"The graph has {len(self.relations):,} relations; the limit is {MAX_RELATIONS}.")
        for kind in self.kinds:
            if len(kind.columns) > MAX_COLUMNS:
                raise LimitExceededError(
                    f"{kind.describe().capitalize()} has {len(kind.columns):,} columns; the limit is "
                    f"{MAX_COLUMNS:,}. Put the numbers in one column of lists."
                )
            if ":" in kind.name or (not kind.name and len(self.kinds) > 1):
                raise InvalidInputError(
                    f"{quote(kind.name)} cannot name a kind. In a graph of several kinds each has a name, with no "
                    "colon, and ids are written kind:id."
                )

    def __hash__(self) -> int:
        return self._hash

    @cached_property
    def _hash(self) -> int:
        """Kept, since every call looks its schema's reader up."""
        return hash((self.kinds, self.relations))

    @cached_property
    def kind_numbers(self) -> dict[str, int]:
        return {kind.name: number for number, kind in enumerate(self.kinds)}

    @cached_property
    def relation_numbers(self) -> dict[str, int]:
        return {relation.name: number for number, relation in enumerate(self.relations)}

    @cached_property
    def timed(self) -> bool:
        return any(relation.timed for relation in self.relations) or any(kind.timed for kind in self.kinds)

    @cached_property
    def sides(self) -> tuple[RelationDirection, ...]:
        """Relation r has the side 2r at its targets and, unless it is symmetric, the side 2r + 1 at its sources."""
        sides = []
        for number, relation in enumerate(self.relations):
            source, target = self.kind_numbers[relation.source], self.kind_numbers[relation.target]
            sides.append(RelationDirection(2 * number, number, target, source, True, relation.name))
            if not self.symmetric[number]:
                sampled = not relation.directed
                name = f"rev_{relation.name}" if source == target else relation.name
                sides.append(RelationDirection(2 * number + 1, number, source, target, sampled, name))
        return tuple(sides)

    @cached_property
    def symmetric(self) -> tuple[bool, ...]:
        """For each relation, whether its two ends are alike. A key column always tells them apart."""
        return tuple(r.source == r.target and not r.directed and not r.key_column for r in self.relations)

    @cached_property
    def sides_by_kind(self) -> tuple[tuple[RelationDirection, ...], ...]:
        return tuple(tuple(side for side in self.sides if side.owner == kind) for kind in range(len(self.kinds)))

    @cached_property
    def _kinds_by_prefix(self) -> dict[bytes, int]:
        return {kind.name.encode(): number for number, kind in enumerate(self.kinds)}

    @cached_property
    def referenced_kinds(self) -> dict[str, set[str]]:
        """For each kind, the kinds that a chain of timed key columns leads to."""
        reachable = {kind.name: set[str]() for kind in self.kinds}
        for relation in self.relations:
            if relation.key_column and relation.timed:
                reachable[relation.source].add(relation.target)
        for intermediate, onward in reachable.items():
            for targets in reachable.values():
                if intermediate in targets:
                    targets |= onward
        return reachable

    @cached_property
    def acyclic_key_relations(self) -> frozenset[int]:
        """The timed key relations from whose target no chain of keys leads back to the source."""
        return frozenset(
            index
            for index, each in enumerate(self.relations)
            if each.key_column and each.timed and each.source not in self.referenced_kinds[each.target]
        )

    def list_key_relations(self, kind_name: str) -> list[int]:
        return [index for index, each in enumerate(self.relations) if each.key_column and each.source == kind_name]

    @cached_property
    def featureless_kinds(self) -> frozenset[str]:
        """The kinds whose nodes are nothing but the ends of links."""
        return frozenset(
            kind.name
            for kind in self.kinds
            if kind.implicit and not (kind.columns or kind.timed or self.list_key_relations(kind.name))
        )

    def list_key_parts(self, kind: Kind) -> list[str]:
        """Return the columns of the kind's composite id and of its composite keys."""
        keys = [kind.id_parts, *(self.relations[index].key_parts for index in self.list_key_relations(kind.name))]
        return list(dict.fromkeys(part.name for parts in keys for part in parts))

    def list_accumulating_relations(self) -> list[int]:
        return [index for index, relation in enumerate(self.relations) if relation.accumulates]

    def get_source_side(self, relation: int) -> int:
        return 2 * relation + (not self.symmetric[relation])

    def find_kind(self, node: bytes) -> int:
        """The kind of an id, or -1."""
        if not self.kinds[0].name:
            return 0
        prefix, colon, _ = node.partition(b":")
        return self._kinds_by_prefix.get(prefix, -1) if colon else -1

    def get_kind(self, node: bytes) -> int:
        if (kind := self.find_kind(node)) < 0:
            raise InvalidInputError(
                f"The id {quote(node)} is of no kind that the graph has. Write it as kind:id, with one of "
                f"{format_names([kind.name for kind in self.kinds])}."
            )
        return kind

    def merge(self, other: Schema) -> Schema:
        """This schema, followed by whatever only the other has. Refuses what they disagree on."""
        kinds = {kind.name: kind for kind in self.kinds}
        for kind in other.kinds:
            kinds[kind.name] = _merge_kinds(kinds[kind.name], kind) if kind.name in kinds else kind
        relations = {relation.name: relation for relation in self.relations}
        for relation in other.relations:
            stored = relations.setdefault(relation.name, relation)
            if (stored.source, stored.target) != (relation.source, relation.target):
                ends = f"{quote(stored.source)} to {quote(stored.target)}"
                raise InvalidInputError(f"The stored relation {quote(stored.name)} goes from {ends}.")
            if relation.timed and not stored.timed:
                raise InvalidInputError(f"The stored relation {quote(stored.name)} has no times, and this data does.")
            if relation.directed and not stored.directed:
                raise InvalidInputError(
                    f"The stored relation {quote(stored.name)} is undirected, and this data is not."
                )
            relations[relation.name] = _merge_time_declarations(stored, relation)
        if other.half_life and other.half_life != self.half_life and self.timed:
            raise InvalidInputError("The stored graph has another `half_life`.")
        if self.timed and other.timed and self.counted_time != other.counted_time:
            raise InvalidInputError("Of the stored graph and this data, one has dates as times and the other counters.")
        with_times = self if self.timed else other
        return Schema(tuple(kinds.values()), tuple(relations.values()), with_times.half_life, with_times.counted_time)

    def to_json(self) -> dict[str, Any]:
        """The keys are part of the stored format, so they are independent of the attributes' names."""
        if self.is_dense:
            column = self.kinds[0].columns[0]
            return {"width": column.width, "names": list(column.element_names), "directed": self.relations[0].directed}
        return {
            "kinds": list(map(_serialize_kind, self.kinds)),
            "relations": list(map(_serialize_relation, self.relations)),
            "half_life": self.half_life,
            "counted_time": self.counted_time,
        }

    @classmethod
    def from_json(cls, fields: dict[str, Any]) -> Schema:
        if "kinds" not in fields:
            return cls.create_dense(fields["width"], tuple(fields["names"]), fields["directed"])
        kinds = tuple(map(_deserialize_kind, fields["kinds"]))
        relations = tuple(map(_deserialize_relation, fields["relations"]))
        return cls(kinds, relations, fields["half_life"], fields["counted_time"])


def normalize_column_name(name: str) -> str:
    """Columns are matched in any letter case, and with any spacing."""
    return " ".join(name.lower().split())


def format_names(names: list[str]) -> str:
    return format_list(names, _NAMES_SHOWN) or "none"


def _merge_kinds(stored: Kind, other: Kind) -> Kind:
    columns = {normalize_column_name(column.name): column for column in stored.columns}
    for column in other.columns:
        if (known := columns.setdefault(normalize_column_name(column.name), column))[1:] != column[1:]:
            width = f" of {known.width}" if known.width else ""
            raise InvalidInputError(f"The stored column {quote(known.name)} is a {known.type}{width}, and this is not.")
    if other.timed and not stored.timed:
        raise InvalidInputError(f"In the stored graph {stored.describe()} has no times, and in this data it does.")
    if stored.timed and len(stored.columns) < MAX_COLUMNS == len(columns):  # the last index holds its field times
        raise LimitExceededError(f"A stored kind with times can grow to {MAX_COLUMNS - 1:,} columns, and no further.")
    unused = (
        name for name in dict.fromkeys((*stored.unused, *other.unused)) if normalize_column_name(name) not in columns
    )
    stored_id, other_id = ([normalize_column_name(part.name) for part in kind.id_parts] for kind in (stored, other))
    is_reordered = stored_id != other_id and sorted(stored_id) == sorted(other_id)
    if stored_id and other_id and (is_reordered or len(stored_id) != len(other_id)):
        raise InvalidInputError(
            f"The `id` of {stored.describe()} is {format_names(other_id)}, but the stored graph uses "
            f"{format_names(stored_id)}."
        )
    id_parts = stored.id_parts or other.id_parts
    merged = replace(stored, columns=tuple(columns.values()), unused=tuple(unused), id_parts=id_parts)
    return _merge_time_declarations(merged, other)


def _merge_time_declarations[Table: (Kind, Relation)](stored: Table, other: Table) -> Table:
    if stored.timed:
        return stored
    return replace(
        stored,
        date_column=stored.date_column or other.date_column,
        declared_untimed=stored.declared_untimed or other.declared_untimed,
    )


def _serialize_kind(kind: Kind) -> dict[str, Any]:
    return {
        "name": kind.name,
        "columns": [[column.name, column.type, column.width] for column in kind.columns],
        "implicit": kind.implicit,
        "timed": kind.timed,
        "time_column": kind.time_column,
        "time_from": kind.time_from,
        "unused": list(kind.unused),
        "date_column": kind.date_column,
        "declared_untimed": kind.declared_untimed,
        "id_parts": list(map(list, kind.id_parts)),
    }


def _deserialize_kind(fields: dict[str, Any]) -> Kind:
    columns = tuple(Column(name, column_type, width) for name, column_type, width in fields["columns"])
    first_date = next((column.name for column in columns if column.type == "date" and not fields["timed"]), "")
    return Kind(
        name=fields["name"],
        columns=columns,
        implicit=fields["implicit"],
        timed=fields["timed"],
        time_column=fields["time_column"],
        time_from=fields["time_from"],
        unused=tuple(fields["unused"]),
        # Format 3 lacks the keys from here on.
        date_column=fields.get("date_column", first_date),
        declared_untimed=fields.get("declared_untimed", False),
        id_parts=tuple(KeyPart(*part) for part in fields.get("id_parts", ())),
    )


def _serialize_relation(relation: Relation) -> dict[str, Any]:
    return {
        "name": relation.name,
        "source": relation.source,
        "target": relation.target,
        "directed": relation.directed,
        "timed": relation.timed,
        "key_column": relation.key_column,
        "key_separators": relation.key_separators,
        "integer_keys": relation.integer_keys,
        "date_column": relation.date_column,
        "declared_untimed": relation.declared_untimed,
        "repeats": relation.repeats,
        "key_parts": list(map(list, relation.key_parts)),
    }


def _deserialize_relation(fields: dict[str, Any]) -> Relation:
    return Relation(
        name=fields["name"],
        source=fields["source"],
        target=fields["target"],
        directed=fields["directed"],
        timed=fields["timed"],
        key_column=fields["key_column"],
        # Format 3 has the flag `many_keys`, and lacks the keys from here on.
        key_separators=fields.get("key_separators", ";|" if fields.get("many_keys") else ""),
        integer_keys=fields.get("integer_keys", False),
        repeats=fields.get("repeats", "latest"),
        key_parts=tuple(KeyPart(*part) for part in fields.get("key_parts", ())),
        date_column=fields.get("date_column", ""),
        declared_untimed=fields.get("declared_untimed", False),
    )
