"""Validating callers' nodes and edges against a schema of records, and choosing the parser for a graph."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import cache, lru_cache
from typing import Any

import numpy as np

from sageserve.errors import InvalidInputError, quote
from sageserve.limits import Limits
from sageserve_graph_store import composite_keys, records, timestamps
from sageserve_graph_store.batches import NO_DETAILS, EdgeBatch, NodeBatch, NodeDetails
from sageserve_graph_store.dense_parser import DenseParser
from sageserve_graph_store.edits import Link, Row
from sageserve_graph_store.header import GraphHeader
from sageserve_graph_store.keys import parse_key_cell
from sageserve_graph_store.schema import NUMERIC_TYPES, Relation, Schema, format_names, normalize_column_name
from sageserve_graph_store.validation import check_id, check_weight

UNUSED_ROLE, TIME_ROLE, KEY_ROLE, STORED_ROLE = range(4)


class RecordParser:
    def __init__(self, schema: Schema) -> None:
        self.schema = schema
        self._roles = [self._build_roles(number) for number in range(len(schema.kinds))]
        self._relation_between = cache(self._find_relation)
        self._has_composite_ids = any(kind.id_parts for kind in schema.kinds)
        self._composite_links = [
            [relation for relation in schema.relations if relation.key_parts and relation.source == kind.name]
            for kind in schema.kinds
        ]

    def parse_rows(self, nodes: NodeBatch, field: str, limits: Limits, ids_required: bool = True) -> list[Row]:
        rows = []
        neighbors = nodes.neighbors.tolist()
        weights = nodes.weights.tolist()
        spans = (offsets.tolist() for offsets in (nodes.feature_offsets, nodes.neighbor_offsets, nodes.weight_offsets))
        features_at, neighbors_at, weights_at = spans
        all_details = list(nodes.details)
        for index, node in enumerate(nodes.ids.tolist()):
            details = all_details[index] if all_details else NO_DETAILS
            if neighbors_at[index] < neighbors_at[index + 1]:
                plain = "", neighbors[neighbors_at[index] : neighbors_at[index + 1]]
                own_weights = weights[weights_at[index] : weights_at[index + 1]]
                details = details._replace(links=[(*plain, own_weights, ()), *details.links])
            has_features = features_at[index] < features_at[index + 1]
            features = nodes.features[features_at[index] : features_at[index + 1]] if has_features else None
            try:
                if self._has_composite_ids and details.values:
                    node = self._complete_id(node, details.values, ids_required)
                if not node and not ids_required:
                    node = self.infer_prefix(details.values)
                elif not 0 < len(node) <= limits.max_id_bytes:
                    check_id(node, "It", limits)
                rows.append(self._parse_row(node, details, features, limits))
            except InvalidInputError as error:
                raise type(error)(f"{nodes.describe(field, index)}: {error}") from None
        return rows

    def parse_links(self, edges: EdgeBatch, field: str) -> list[Link]:
        links = []
        defaults = [""] * len(edges.sources)
        columns = (
            edges.sources,
            edges.targets,
            edges.list_weights(),
            edges.relations or defaults,
            edges.times or defaults,
        )
        for index, (source, target, weight, name, time) in enumerate(zip(*columns)):
            try:
                parsed_time = self.parse_time(time, "its time")
                links.append(self._parse_link(name, source, target, weight, parsed_time, either_way=False))
            except InvalidInputError as error:
                raise InvalidInputError(f"{field}[{index}]: {error}") from None
        return links

    def _complete_id(self, node: bytes, values: Mapping[str, Any], ids_required: bool) -> bytes:
        """A row that has no id, or only a kind as its id, takes its id from the columns of a composite id."""
        kind = self.schema.kinds[self.schema.get_kind(prefix := node or self.infer_prefix(values))]
        if not kind.id_parts or prefix != kind.prefix.encode():
            return node
        if key := composite_keys.join_id(kind.id_parts, composite_keys.normalize_names(values)):
            return prefix + key.encode()
        if ids_required:
            names = format_names([part.name for part in kind.id_parts])
            raise InvalidInputError(f"It needs an id, or a value in each of the columns {names}.")
        return node

    def _join_links(self, node: bytes, kind_index: int, values: Mapping[str, Any]) -> dict[str, Any]:
        """Return `values` with a cell for each composite key that they have."""
        kind = self.schema.kinds[kind_index]
        id_values = composite_keys.split_key(kind.id_parts, node.decode().removeprefix(kind.prefix))
        id_values, provided = map(composite_keys.normalize_names, (id_values, values))
        joined = {}
        for relation in self._composite_links[kind_index]:
            if (key := composite_keys.join_link(relation.key_parts, provided, id_values)) is not None:
                prefix = self.schema.kinds[self.schema.kind_numbers[relation.target]].prefix
                joined[normalize_column_name(relation.key_column)] = key and prefix + key
        return {name: value for name, value in values.items() if normalize_column_name(name) not in joined} | joined

    def _parse_row(self, node: bytes, details: NodeDetails, features: np.ndarray | None, limits: Limits) -> Row:
        kind = self.schema.get_kind(node)
        if details is NO_DETAILS and features is None:
            return Row(node, kind)
        roles = self._roles[kind]
        time = self.parse_time(details.time, "its time")
        values = details.values if features is None else self._name_features(kind, features) | dict(details.values)
        if self._composite_links[kind]:
            values = self._join_links(node, kind, values)
        cells: dict[int, bytes] = {}
        keys: dict[int, list[bytes]] = {}
        links = []
        for name, value in values.items():
            role, number, pack = roles.get(name) or self._require_role(kind, name)
            if number in (cells if role == STORED_ROLE else keys):
                raise InvalidInputError(f"The column {quote(name)} is given twice.")
            try:
                if role == STORED_ROLE:
                    cells[number] = pack(value)
                elif role == KEY_ROLE:
                    keys[number] = targets = pack(value)
                    links += [Link(number, node, target) for target in targets]
                elif role == TIME_ROLE and time is None:
                    time = self.parse_time(value, quote(name))
            except ValueError as error:
                raise InvalidInputError(f"{quote(str(value))} in column {quote(name)} {error}.") from None
        for name, neighbors, weights, link_times in details.links:
            links += self._parse_listed_links(node, name, neighbors, weights, link_times)
        limits.enforce("max_neighbors", len(links), "It has {} neighbours")
        for link in links:
            if len(link.source) > limits.max_id_bytes or len(link.target) > limits.max_id_bytes:
                check_id(max(link.source, link.target, key=len), "A neighbour", limits)
        if time is not None and not self.schema.timed:
            raise InvalidInputError("It has a time, and this graph has none.")
        packed = b"".join([cells[number] for number in sorted(cells)])
        return Row(node, kind, cells if values else None, packed, time, keys, links)

    def _parse_listed_links(
        self, node: bytes, name: str, neighbors: Sequence[bytes], weights: Sequence[float], link_times: Sequence[str]
    ) -> list[Link]:
        for description, provided in ("weights", weights), ("times", link_times):
            if len(provided) not in (0, len(neighbors)):
                raise InvalidInputError(f"It has {len(provided)} {description} for {len(neighbors)} neighbours.")
        if not all(neighbors):
            raise InvalidInputError("A neighbour has an empty id.")
        defaults = [None] * len(neighbors)
        parsed = [self.parse_time(time, "a link's time") for time in link_times] or defaults
        return [
            self._parse_link(name, neighbor, node, weight, time, either_way=True)
            for neighbor, weight, time in zip(neighbors, weights or defaults, parsed)
        ]

    def _parse_link(
        self, name: str, source: bytes, target: bytes, weight: float | None, time: int | None, either_way: bool
    ) -> Link:
        kind_of = self.schema.get_kind
        relation, is_reversed = self._relation_between(name, kind_of(source), kind_of(target), either_way)
        if weight is not None:
            check_weight(weight, "Its weight")
        if time is not None and not self.schema.relations[relation].timed:
            raise InvalidInputError(f"The relation {quote(self.schema.relations[relation].name)} has no times.")
        return (
            Link(relation, target, source, weight, time)
            if is_reversed
            else Link(relation, source, target, weight, time)
        )

    def _find_relation(self, name: str, source: int, target: int, either_way: bool) -> tuple[int, bool]:
        """Return the relation, and whether it goes from the target to the source. `rev_NAME` reverses a relation."""
        schema = self.schema
        ends = schema.kinds[source].name, schema.kinds[target].name
        if name not in schema.relation_numbers and name.removeprefix("rev_") in schema.relation_numbers:
            relation, is_reversed = self._find_relation(name.removeprefix("rev_"), target, source, either_way)
            return relation, not is_reversed
        candidates = [
            (number, (relation.source, relation.target) != ends)
            for number, relation in enumerate(schema.relations)
            if (relation.source, relation.target) == ends
            or ((relation.target, relation.source) == ends and (either_way or not relation.directed))
        ]
        chosen = [found for found in candidates if name in ("", schema.relations[found[0]].name)]
        if len(chosen) == 1:
            return chosen[0]
        names = format_names([schema.relations[number].name for number, _ in candidates])
        between = f"from {quote(ends[0])} to {quote(ends[1])}" if ends[0] else "in this graph"
        if chosen:
            raise InvalidInputError(f"Several relations go {between}. Name one of {names}.")
        if candidates:
            raise InvalidInputError(f"The relation {quote(name)} is not one that goes {between} ({names}).")
        known = format_names([f"{r.name} ({r.source} to {r.target})" for r in schema.relations])
        raise InvalidInputError(f"No relation goes {between}. The relations are {known}.")

    def parse_time(self, value: Any, description: str) -> int | None:
        if value is None or value == "" or value != value:
            return None
        try:
            timestamps.reject_compact_date(value, self.schema.counted_time)
            return timestamps.as_time(value, self.schema.counted_time)
        except ValueError as error:
            raise InvalidInputError(f"{quote(str(value))}, {description}, {error}.") from None

    def _name_features(self, kind: int, features: np.ndarray) -> dict[str, Any]:
        """Unnamed features are the kind's numbers, flags and vectors, in the order of its columns."""
        values = dict[str, Any]()
        index = 0
        for column in self.schema.kinds[kind].columns:
            if column.type in NUMERIC_TYPES:
                taken = features[index : index + (column.width or 1)]
                values[column.name] = taken if column.width or not len(taken) else float(taken[0])
                index += column.width or 1
        if index != len(features):
            owner = self.schema.kinds[kind].describe()
            raise InvalidInputError(
                f"It has {len(features)} features; {owner} has {index}. Or give its values by name."
            )
        return values

    def _build_roles(self, number: int) -> dict[str, tuple[int, int, Any]]:
        """Map each accepted column name to its role, its index, and the function that converts its value."""
        kind = self.schema.kinds[number]
        roles: dict[str, tuple[int, int, Any]] = dict.fromkeys(
            ("", *kind.unused, *self.schema.list_key_parts(kind)), (UNUSED_ROLE, -1, None)
        )
        if kind.time_column:
            roles[kind.time_column] = TIME_ROLE, -1, None
        for position, column in enumerate(kind.columns):
            roles[column.name] = STORED_ROLE, position, records.create_packer(position, column)
        for position, relation in enumerate(self.schema.relations):
            if relation.key_column and relation.source == kind.name:
                prefix = self.schema.kinds[self.schema.kind_numbers[relation.target]].prefix
                roles[relation.key_column] = KEY_ROLE, position, _create_key_parser(prefix, relation)
        return {normalize_column_name(name): role for name, role in roles.items()} | roles

    def find_role(self, number: int, name: str) -> tuple[int, int, Any] | None:
        """Return the entry of `_build_roles` for a column of the kind `number`, in any accepted spelling."""
        roles = self._roles[number]
        key = normalize_column_name(name)
        return (
            roles.get(name) or roles.get(key) or roles.get(key.removeprefix(self.schema.kinds[number].prefix.lower()))
        )

    def _require_role(self, number: int, name: str) -> tuple[int, int, Any]:
        if role := self.find_role(number, name):
            return role
        kind = self.schema.kinds[number]
        keys = [relation.key_column for relation in self.schema.relations if relation.source == kind.name]
        known = [column.name for column in kind.columns] + list(filter(None, [*keys, kind.time_column]))
        raise InvalidInputError(
            f"The column {quote(name)} is not one that {kind.describe()} has ({format_names(known)})."
        )

    def infer_prefix(self, column_names: Iterable[str]) -> bytes:
        """A node with no id is of the one kind that has its columns."""
        names = set(map(normalize_column_name, column_names))
        candidates = [kind for kind, roles in zip(self.schema.kinds, self._roles) if names <= roles.keys()]
        if len(self.schema.kinds) == 1 or len(candidates) == 1:
            return (candidates or self.schema.kinds)[0].prefix.encode()
        prefixes = format_names([kind.prefix for kind in self.schema.kinds])
        raise InvalidInputError(f"Its kind is not clear. With no id, give the kind alone as the id: {prefixes}.")


@lru_cache(maxsize=8)
def get_parser(header: GraphHeader) -> DenseParser | RecordParser:
    return DenseParser(header) if header.schema.is_dense else RecordParser(header.schema)


def parse_as_of(text: str, header: GraphHeader) -> int:
    """Return microseconds, or NO_TIME if `text` is empty."""
    if text and not header.schema.timed:
        raise InvalidInputError("`as_of` needs a graph with times, and this one has none.")
    time = get_parser(header).parse_time(text, "`as_of`") if text else None
    return timestamps.NO_TIME if time is None else time


def _create_key_parser(prefix: str, relation: Relation) -> Callable[[Any], list[bytes]]:
    separators, integer_keys = relation.key_separators, relation.integer_keys
    return lambda value: list(map(str.encode, parse_key_cell(value, prefix, separators, integer_keys)))
