"""Change lines for a graph of records, whose nodes have values by column name."""

from collections.abc import Collection, Mapping, Sequence
from typing import Any, NamedTuple

from sageserve.errors import InvalidInputError, quote
from sageserve_graph_store import composite_keys
from sageserve_graph_store.keys import parse_key_cell
from sageserve_graph_store.schema import KeyPart, format_names, normalize_column_name
from sageserve_tables.change_feed.parser import (
    SOURCE_KEYS,
    TARGET_KEYS,
    ChangeLine,
    ChangeParser,
    Fields,
    parse_id,
    pop_first,
)
from sageserve_tables.readers import headers


class KeyInfo(NamedTuple):
    kind: str
    name: str
    columns: Sequence[str]  # of a composite key
    target: str


class RecordChangeParser(ChangeParser):
    def __init__(
        self,
        columns: Mapping[str, Mapping[str, str]],
        keys: Sequence[KeyInfo],
        timed_kinds: Collection[str],
        id_columns: Mapping[str, Sequence[str]],
    ) -> None:
        """`columns` are each kind's, with their types. `id_columns` has the kinds whose ids join several columns."""
        super().__init__()
        self._id_parts = {kind: list(map(KeyPart, names)) for kind, names in id_columns.items()}
        self._composite_keys = [(key, list(map(KeyPart, key.columns))) for key in keys if key.columns]
        self._timed_kinds = timed_kinds
        self._columns = {
            kind: {normalize_column_name(name): type_ for name, type_ in named.items()}
            for kind, named in columns.items()
        }
        self._key_targets = {(key.kind, normalize_column_name(key.name)): key.target for key in keys}

    def _parse_fields(self, fields: Fields, removes: bool) -> ChangeLine:
        if self._id_parts:
            self._complete_id(fields)
        return super()._parse_fields(fields, removes)

    def _complete_id(self, fields: Fields) -> None:
        """Give a row of a kind with a composite id its id, unless it has one. Its kind alone, as `line:`, is none."""
        nested = fields.get("values")
        values = composite_keys.normalize_names(fields | (nested if isinstance(nested, dict) else {}))
        id_name = next((name for name in headers.IDS if fields.get(name) is not None), "id")
        named_kind, colon, local_id = str(fields.get(id_name, "")).partition(":")
        if colon and named_kind in self._columns:
            kinds = [named_kind] if named_kind in self._id_parts and not local_id else []
        else:
            counts = {kind: len(values.keys() & columns.keys()) for kind, columns in self._columns.items()}
            kinds = [
                kind
                for kind in self._id_parts
                if counts[kind] == max(counts.values()) and (id_name not in fields or id_name in self._columns[kind])
            ]
        ids = {kind: key for kind in kinds if (key := composite_keys.join_id(self._id_parts[kind], values))}
        if len(ids) > 1:
            raise InvalidInputError(f'It could be of the kinds {format_names(list(ids))}. Give one as its id: "KIND:".')
        for kind, key in ids.items():
            if id_name in self._columns[kind]:
                fields["values"] = (nested if isinstance(nested, dict) else {}) | {id_name: values[id_name]}
            fields[id_name] = f"{kind}:{key}" if kind else key

    def _is_edge(self, fields: Fields) -> bool:
        # A row of payments has a source and a target too, so a line with the id of such a row is that row.
        node = next((str(fields[key]) for key in headers.IDS if key in fields), None)
        columns = self._columns.get("" if "" in self._columns else (node or "").partition(":")[0], {}) if node else {}
        keys = fields.keys() - columns.keys()
        has_endpoint = not keys.isdisjoint(SOURCE_KEYS | TARGET_KEYS)
        return has_endpoint and columns.keys().isdisjoint(fields)

    def _parse_edge(self, fields: Fields, removes: bool) -> ChangeLine:
        change = super()._parse_edge(fields, removes)
        for endpoint in change.edges[0][:2]:
            self._get_kind(endpoint)
        return change._replace(
            edges=[(*change.edges[0], pop_first(fields, headers.RELATIONS) or "", pop_first(fields, headers.TIMES))]
        )

    def _parse_node(self, fields: Fields, removes: bool) -> ChangeLine:
        node = parse_id(
            next((fields[key] for key in headers.IDS if key in fields), None), "an id, or a source and a target"
        )
        kind = self._get_kind(node)
        change = super()._parse_node(fields, removes)
        # A removal may carry its whole row, as change-capture tools write it. Only the time is used.
        values = (self._parse_values(fields, node) if removes else change.features) or {}
        time_column = next((name for name, type_ in self._columns[kind].items() if type_ == "time"), None)
        if removes:
            time = (
                pop_first(fields, headers.TIMES)
                if time_column is None or values.get(time_column) is None
                else values[time_column]
            )
            return change._replace(time=time if kind in self._timed_kinds else None)
        if time_column and time_column not in values and (time := pop_first(fields, headers.TIMES)) is not None:
            values[time_column] = time
        keys = [
            key
            for name, value in values.items()
            if (target := self._key_targets.get((kind, name))) is not None
            for key in _list_possible_targets(name, value, target)
        ]
        keys += self._list_composite_targets(node, kind, values)
        relation_and_time = pop_first(fields, headers.RELATIONS) or "", values.get(time_column)
        return change._replace(
            features=values or None, edges=[(*edge, *relation_and_time) for edge in change.edges], keys=keys
        )

    def _list_composite_targets(self, node: str, kind: str, values: Mapping[str, Any]) -> list[str]:
        id_values = composite_keys.split_key(self._id_parts.get(kind, ()), node.removeprefix(f"{kind}:"))
        return [
            f"{key.target}:{target}"
            for key, parts in self._composite_keys
            if key.kind == kind
            and (target := composite_keys.join_link(parts, values, composite_keys.normalize_names(id_values)))
        ]

    def _parse_values(self, fields: Fields, node: str) -> Any:
        nested = fields.pop("values", None) or pop_first(
            fields, ["features"] if isinstance(fields.get("features"), dict) else []
        )
        if nested is not None and not isinstance(nested, dict):
            raise InvalidInputError("Its values must be an object.")
        columns = self._columns[self._get_kind(node)]
        top_level_values = [(key, fields.pop(key)) for key in list(fields) if normalize_column_name(key) in columns]
        values = dict[str, Any]()
        for name, value in [*(nested or {}).items(), *top_level_values]:
            if values.setdefault(normalize_column_name(name), value) != value:
                raise InvalidInputError(f"It gives the column {quote(name)} twice, with different values.")
        return values or None

    def _get_kind(self, node: str) -> str:
        kind = "" if "" in self._columns else node.partition(":")[0]
        if kind not in self._columns:
            raise InvalidInputError(
                f"The id {quote(node)} does not start with a kind ({format_names(list(self._columns))})."
            )
        return kind


def _list_possible_targets(column: str, value: Any, target_kind: str) -> set[str]:
    """Return every id that a key cell could name, since only the server knows whether its column holds lists."""
    prefix = f"{target_kind}:" if target_kind else ""
    try:
        return {key for separators in ("", ";", "|", ";|") for key in parse_key_cell(value, prefix, separators, False)}
    except ValueError as error:
        raise InvalidInputError(f"{quote(str(value))} in column {quote(column)} {error}.") from None
