"""Validating callers' nodes and edges against a dense schema."""

from itertools import pairwise, repeat
from typing import Any

import numpy as np

from sageserve.errors import InvalidInputError, quote
from sageserve.features import find_feature_indices, parse_kind
from sageserve.limits import Limits
from sageserve_graph_store.batches import EdgeBatch, NodeBatch
from sageserve_graph_store.edits import Link, Row, create_links
from sageserve_graph_store.header import GraphHeader
from sageserve_graph_store.validation import check_nodes
from sageserve_kernels.arrays import Floats, compute_offsets, get_lengths

_NO_TIMES_OR_RELATIONS = "this graph has none. Load it with `typed`, or from a directory with a graph.toml."
_VECTOR_COLUMN = (0,)


class DenseParser:
    def __init__(self, header: GraphHeader) -> None:
        self._header = header

    def validate_nodes(self, nodes: NodeBatch, field: str, limits: Limits, ids_required: bool = True) -> NodeBatch:
        """Return the same nodes, with any named values as features."""
        if nodes.details:
            nodes = self._convert_values(nodes, field)
        check_nodes(nodes, field, self._header.feature_width, limits, ids_required)
        return nodes

    def parse_rows(self, nodes: NodeBatch, field: str, limits: Limits, ids_required: bool = True) -> list[Row]:
        if not nodes.size:
            return []
        nodes = self.validate_nodes(nodes, field, limits, ids_required)
        features, neighbors, weights = nodes.features.tobytes(), nodes.neighbors.tolist(), nodes.weights.tolist()
        offsets = nodes.feature_offsets, nodes.neighbor_offsets, nodes.weight_offsets
        rows = []
        for node, (start, end), listed, weighted in zip(
            nodes.ids.tolist(), *(pairwise(each.tolist()) for each in offsets)
        ):
            own_weights = weights[slice(*weighted)] or repeat(None)
            links = create_links(repeat(0), neighbors[slice(*listed)], repeat(node), own_weights)
            rows.append(
                Row(node, 0, _VECTOR_COLUMN if start < end else None, features[4 * start : 4 * end], links=links)
            )
        return rows

    def parse_links(self, edges: EdgeBatch, field: str) -> list[Link]:
        if (any(edges.relations) and set(edges.relations) - {"", self._header.schema.relations[0].name}) or any(
            edges.times
        ):
            raise InvalidInputError(f"{field} has times or relations, and {_NO_TIMES_OR_RELATIONS}")
        return create_links(repeat(0), edges.sources, edges.targets, edges.list_weights())

    def parse_time(self, value: Any, description: str) -> None:
        if value:
            raise InvalidInputError(f"{description} is a time, and this graph has no times.")

    def _convert_values(self, nodes: NodeBatch, field: str) -> NodeBatch:
        rows = np.split(nodes.features, nodes.feature_offsets[1:-1])
        for index, details in enumerate(nodes.details):
            try:
                if details.time or details.links:
                    raise InvalidInputError(f"It has times or relations, and {_NO_TIMES_OR_RELATIONS}")
                if details.values:
                    rows[index] = self._to_features(nodes.ids.get(index).decode(), dict(details.values))
            except InvalidInputError as error:
                raise InvalidInputError(f"{nodes.describe(field, index)}: {error}") from None
        offsets = compute_offsets(get_lengths(rows))
        return nodes._replace(feature_offsets=offsets, features=np.concatenate(rows), details=())

    def _to_features(self, node: str, values: dict[str, object]) -> Floats:
        header = self._header
        if not header.feature_names:
            raise InvalidInputError("This graph's features have no names. Give them as an array.")
        other_kinds = set(header.kinds or ()) - {parse_kind(node)}
        indices = find_feature_indices(list(values), header.feature_names, "the graph", other_kinds)
        features = np.zeros(header.feature_width, np.float32)
        for index, (name, value) in zip(indices, values.items()):
            if not isinstance(value, float | bool):
                raise InvalidInputError(f"The feature {quote(name)} must be a number.")
            with np.errstate(over="ignore"):
                features[index] = value
        return features
