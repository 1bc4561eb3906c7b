"""The input types for nodes and edges, and their conversion to message fields."""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from numbers import Integral
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import ArrayLike

from sageserve.errors import InvalidInputError, quote
from sageserve.features import find_feature_indices, parse_kind
from sageserve_client.columns import as_floats, as_ids, as_list, get_named_columns, require_order
from sageserve_client.packed_nodes import MIN_PACKED_ROWS, PackedNodes, pack_table
from sageserve_client.results import Info
from sageserve_client.values import as_text, encode_value, encode_value_rows, list_times

Id: TypeAlias = str | int
_EDGE_COLUMNS = ("source", "target", "weight", "relation", "time")


class Link(NamedTuple):
    """An edge that has a relation or a time."""

    source: Id
    target: Id
    weight: float | None = None
    relation: str = ""
    time: Any = None


Edge: TypeAlias = tuple[Id, Id] | tuple[Id, Id, float | None] | Link


@dataclass(frozen=True, eq=False)
class Nodes:
    """New or stored nodes, in columns. For a single node, each column may hold just its value.

    `features` is an array with a row for each node, or maps each column's name to its raw values, as a
    data frame does, or is a list of such mappings. `neighbors`, `weights` and `neighbor_times`
    hold a list for each node, or map relations to such.
    """

    ids: Id | Iterable[Id] | None = None
    features: ArrayLike | Mapping[str, Any] | Sequence[Mapping[str, Any]] | None = None
    neighbors: Iterable[Iterable[Id]] | Iterable[Id] | Mapping[str, Any] | None = None
    weights: Iterable[ArrayLike] | ArrayLike | Mapping[str, Any] | None = None
    times: Any = None
    neighbor_times: Any = None

    @property
    def has_named_features(self) -> bool:
        return _is_list_of_rows(self.features) or self.get_named_features() is not None

    def get_named_features(self) -> dict[str, Any] | None:
        """Return the feature columns by name, or None if the features are positional."""
        features: Any = self.features
        if _is_list_of_rows(features):
            if any(row.keys() != features[0].keys() for row in features):
                raise InvalidInputError("On a dense graph, every node must be given the same features.")
            return {str(name): [row[name] for row in features] for name in features[0]}
        if _is_single_row(features):
            return {str(name): features[name] for name in features.keys()}  # noqa: SIM118
        return get_named_columns(features)

    def pack_raw_rows(self) -> PackedNodes | None:
        """Serialize a table of raw values with its ids and times. Return None for a small one, or for other nodes."""
        has_links = any(column is not None for column in (self.neighbors, self.weights, self.neighbor_times))
        if has_links or isinstance(self.ids, str | Integral) or _is_single_row(self.features):
            return None
        # A data frame is measured first, since selecting its columns is slow.
        is_small = getattr(self.features, "shape", (MIN_PACKED_ROWS,))[:1] < (MIN_PACKED_ROWS,)
        if is_small or not (columns := get_named_columns(self.features)):
            return None
        require_order(self.ids, "ids")
        ids = None if self.ids is None else as_ids(self.ids)
        return pack_table(columns, ids, None if self.times is None else list_times(self.times))

    def encode_fields(self, graph: Info | None = None) -> list[dict[str, Any]]:
        """Return the fields of each node's message. With a plain `graph`, named features are put in its order."""
        columns: dict[str, list[Any]] = {}
        if self.ids is not None:
            if any(column is not None for column in (self.features, self.neighbors)):
                require_order(self.ids, "ids")
            columns["id"] = as_ids(self.ids)
        if graph is None and _is_list_of_rows(self.features):
            feature_rows: Any = self.features
            columns["values"] = [
                [encode_value(str(name), value) for name, value in row.items()] for row in feature_rows
            ]
        elif graph is None and (named := self.get_named_features()) is not None:
            # A table has a column of cells under each name, even if it has one row.
            is_table = not isinstance(self.features, Mapping) and not _is_single_row(self.features)
            columns["values"] = encode_value_rows(named, isinstance(self.ids, str | Integral) and not is_table)
        elif self.features is not None:
            rows = self._build_feature_rows(graph, columns.get("id", []))
            columns["features"] = np.atleast_2d(rows).view(f"V{4 * rows.shape[-1]}").ravel().tolist()
        if self.times is not None:
            columns["time"] = format_times(self.times)
        by_relation = isinstance(self.neighbors, Mapping) or self.neighbor_times is not None
        if by_relation:
            columns["links"] = self._encode_links()
        elif self.neighbors is not None:
            lists = _split_per_node(self.neighbors, "neighbors")
            if self.weights is not None:
                for id_lists in [self.neighbors, *lists]:
                    require_order(id_lists, "neighbors")
            columns["neighbor_ids"] = [as_ids(id_lists, "neighbors") for id_lists in lists]
        if self.weights is not None and not by_relation:
            require_order(self.weights, "weights")
            weights = _split_per_node(self.weights, "weights")
            columns["neighbor_weights"] = [as_floats(node_weights, "weights").tobytes() for node_weights in weights]
        if len({len(column) for column in columns.values()}) > 1:
            sizes = ", ".join(f"{len(column)} for {name}" for name, column in columns.items())
            raise InvalidInputError(f"The columns describe different numbers of nodes: {sizes}.")
        return [dict(zip(columns, values)) for values in zip(*columns.values())]

    def _encode_links(self) -> list[list[dict[str, Any]]]:
        neighbors, weights, times = map(_to_relation_mapping, (self.neighbors, self.weights, self.neighbor_times))
        if not neighbors or not weights.keys() | times.keys() <= neighbors.keys():
            raise InvalidInputError("Give weights and neighbor_times under the same relations as the neighbors.")
        by_relation = []
        for name, id_lists in neighbors.items():
            parts = {"neighbor_ids": [as_ids(ids, "neighbors") for ids in _split_per_node(id_lists, "neighbors")]}
            fields: dict[str, list[Any]] = {"relation": [name] * len(parts["neighbor_ids"]), **parts}
            if name in weights:
                fields["weights"] = [
                    as_floats(node_values, "weights").tobytes()
                    for node_values in _split_per_node(weights[name], "weights")
                ]
            if name in times:
                fields["times"] = [
                    format_times(node_values) for node_values in _split_per_node(list_times(times[name]), "times")
                ]
            by_relation.append(fields)
        if len({len(column) for fields in by_relation for column in fields.values()}) > 1:
            raise InvalidInputError("The relations, their weights and their times describe different numbers of nodes.")
        messages = [[dict(zip(fields, values)) for values in zip(*fields.values())] for fields in by_relation]
        return list(map(list, zip(*messages)))

    def _build_feature_rows(self, graph: Info | None, ids: list[str]) -> np.ndarray:
        if (named := self.get_named_features()) is None:
            rows = as_floats(self.features, "features")
        elif graph is None or not graph.feature_names:
            raise InvalidInputError("This graph's features have no names. Give them as an array.")
        else:
            absent_kinds = set(graph.kinds).difference(map(parse_kind, ids)) if named else set()
            indices = find_feature_indices(list(named), graph.feature_names, "the graph", absent_kinds)
            values = as_floats(list(named.values()), "features").T
            rows = np.zeros((*values.shape[:-1], graph.feature_width), np.float32)
            rows[..., indices] = values
        if rows.ndim not in (1, 2) or not rows.shape[-1]:
            raise InvalidInputError(f"features has the shape {rows.shape}; expected a row for each node.")
        return rows


NodesLike: TypeAlias = Nodes | Id | Iterable[Id]


def as_nodes(nodes: NodesLike) -> Nodes:
    """Wrap bare ids, which refer to stored nodes."""
    return nodes if isinstance(nodes, Nodes) else Nodes(nodes)


def encode_edges(edges: Iterable[Edge]) -> list[dict[str, Any]]:
    """Return the fields of each edge's message, from tuples or from a table with the columns of a `Link`."""
    table = get_named_columns(edges)
    sources, targets, weights, relations, times = (
        _transpose_edge_rows(edges) if table is None else _extract_edge_columns(table)
    )
    endpoints = zip(as_ids(sources), as_ids(targets))
    fields: list[dict[str, Any]] = [{"source_id": source, "target_id": target} for source, target in endpoints]
    weighted = [index for index, weight in enumerate(weights) if weight is not None]
    if (values := as_floats([weights[index] for index in weighted], "Weights")).ndim > 1:
        raise InvalidInputError("An edge's weight is a single number.")
    for index, weight in zip(weighted, values.tolist()):
        fields[index]["weight"] = weight
    for name, column in ("relation", relations), ("time", times):
        for edge, value in zip(fields, column):
            if text := as_text(value):
                edge[name] = text
    return fields


def format_times(times: Any) -> list[str]:
    return list(map(as_text, list_times(times)))


def _is_single_row(features: Any) -> bool:
    """Return whether `features` is one row of a data frame, such as a pandas Series."""
    return hasattr(features, "keys") and getattr(features, "ndim", None) == 1


def _transpose_edge_rows(edges: Iterable[Edge]) -> list[list[Any]]:
    rows = as_list(edges, "edges")
    for index, edge in enumerate(rows):
        is_row = isinstance(edge, Sequence | np.ndarray) and not isinstance(edge, str | bytes | bytearray)
        if not isinstance(edge, Link) and (not is_row or len(edge) not in (2, 3)):
            raise InvalidInputError(f"Edge {index} is not (source, target) or (source, target, weight), nor a Link.")
    width = max(map(len, rows), default=0)
    return [
        [row[field] if field < len(row) else None for row in rows] if field < width else []
        for field in range(len(_EDGE_COLUMNS))
    ]


def _extract_edge_columns(table: dict[str, Any]) -> list[list[Any]]:
    columns = {
        name.lower(): list_times(column) if name.lower() == "time" else as_list(column, name)
        for name, column in table.items()
    }
    if not {"source", "target"} <= columns.keys() <= set(_EDGE_COLUMNS):
        names = ", ".join(map(quote, list(table)[:8]))
        raise InvalidInputError(
            f"A table of edges has the columns source, target and perhaps weight, relation and time, not {names}."
        )
    if len(set(map(len, columns.values()))) > 1:
        raise InvalidInputError("The columns of a table of edges differ in length.")
    # A data frame represents a missing weight as NaN.
    weights = [None if isinstance(w, float) and math.isnan(w) else w for w in columns.get("weight", ())]
    return [columns["source"], columns["target"], weights, columns.get("relation", []), columns.get("time", [])]


def _split_per_node(column: Any, name: str) -> list[Any]:
    items = as_list(column, name)
    return items if items and isinstance(items[0], Iterable) and not isinstance(items[0], str) else [items]


def _is_list_of_rows(features: Any) -> bool:
    return isinstance(features, list) and bool(features) and all(isinstance(row, Mapping) for row in features)


def _to_relation_mapping(column: Any) -> Mapping[str, Any]:
    """Return `column` keyed by relation. A value with no relation name is keyed by the empty string."""
    if column is None:
        return {}
    return column if isinstance(column, Mapping) else {"": column}
