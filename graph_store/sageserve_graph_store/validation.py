"""The rules that nodes and edges must meet, whether they come in a request or in a file."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from sageserve.errors import InvalidInputError
from sageserve.limits import MAX_FEATURE_MAGNITUDE, Limits
from sageserve_graph_store.batches import EdgeBatch, NodeBatch
from sageserve_kernels.arrays import Floats, Ints
from sageserve_kernels.jit import inlined, kernel


# Each rule takes a number or an array, so NumPy and the kernel below run the same one.
def is_valid_id(length: Any, max_length: int) -> Any:
    return (length > 0) & (length <= max_length)


def is_valid_feature(value: Any) -> Any:
    return abs(value) <= np.float32(MAX_FEATURE_MAGNITUDE)


def is_valid_weight(weight: Any) -> Any:
    return (weight > 0) & (weight < np.inf)


_is_valid_id = inlined(is_valid_id)
_is_valid_feature = inlined(is_valid_feature)
_is_valid_weight = inlined(is_valid_weight)


def check_nodes(nodes: NodeBatch, field: str, width: int, limits: Limits, ids_required: bool) -> None:
    if not nodes.size:
        return
    index = _find_invalid_node(
        *(nodes.ids.starts, nodes.ids.ends, nodes.feature_offsets, nodes.features),
        *(nodes.neighbor_offsets, nodes.neighbors.starts, nodes.neighbors.ends),
        nodes.weight_offsets,
        nodes.weights,
        (width, limits.max_id_bytes, limits.max_neighbors, int(ids_required)),
    )
    if index < 0:
        return
    name = nodes.describe(field, index)
    span = slice(index, index + 2)
    features = nodes.features[slice(*nodes.feature_offsets[span])]
    neighbors = nodes.neighbors.take(slice(*nodes.neighbor_offsets[span]))
    weights = nodes.weights[slice(*nodes.weight_offsets[span])]
    if ids_required or nodes.ids.get(index) or not len(features):
        check_id(nodes.ids.get(index), name, limits)
    if len(features) not in (0, width):
        raise InvalidInputError(f"{name} has {len(features)} features; this graph has {width}.")
    for position in np.flatnonzero(~is_valid_feature(features)).tolist():
        raise InvalidInputError(f"{name}: feature {position} is NaN, infinite or beyond ±{MAX_FEATURE_MAGNITUDE:g}.")
    limits.enforce("max_neighbors", len(neighbors.starts), f"{field}[{index}] has {{}} neighbours")
    for position, neighbor in enumerate(neighbors.tolist()):
        check_id(neighbor, f"{name}.neighbor_ids[{position}]", limits)
    if len(weights) != len(neighbors.starts):
        raise InvalidInputError(f"{name} has {len(weights)} neighbor_weights for {len(neighbors.starts)} neighbours.")
    for position, weight in enumerate(weights.tolist()):
        check_weight(weight, f"{name}.neighbor_weights[{position}]")


def check_edges(edges: EdgeBatch, field: str, limits: Limits) -> None:
    if not edges.sources:
        return
    check_ids(edges.sources, field + "[{}].source_id", limits)
    check_ids(edges.targets, field + "[{}].target_id", limits)
    for index, weight in enumerate(edges.weights):
        if weight is not None and not is_valid_weight(weight):
            check_weight(weight, f"{field}[{index}].weight")


def check_ids(ids: Sequence[bytes], field: str, limits: Limits) -> None:
    """`field` holds a {} for the index."""
    if len(ids) and not all(is_valid_id(length, limits.max_id_bytes) for length in set(map(len, ids))):
        for index, node_id in enumerate(ids):
            check_id(node_id, field.format(index), limits)


def check_id(node_id: bytes, name: str, limits: Limits) -> None:
    if not node_id:
        raise InvalidInputError(f"{name} has an empty id. Only a new node with features, in a read, may have none.")
    limits.enforce("max_id_bytes", len(node_id), f"{name.partition(' ')[0]} has an id of {{}} bytes")


def check_weight(weight: float, name: str) -> None:
    if not is_valid_weight(weight):
        raise InvalidInputError(f"{name} is {weight:g}; a weight must be positive and finite.")


@kernel
def _find_invalid_node(
    id_starts: Ints,
    id_ends: Ints,
    feature_offsets: Ints,
    features: Floats,
    neighbor_offsets: Ints,
    neighbor_starts: Ints,
    neighbor_ends: Ints,
    weight_offsets: Ints,
    weights: Floats,
    rules: tuple[int, int, int, int],
) -> int:
    """The first node that breaks a rule, or -1. `check_nodes` says which rule."""
    width, max_id_bytes, max_neighbors, ids_required = rules
    for node in range(len(id_starts)):
        values = features[feature_offsets[node] : feature_offsets[node + 1]]
        neighbor_count = neighbor_offsets[node + 1] - neighbor_offsets[node]
        own_weights = weights[weight_offsets[node] : weight_offsets[node + 1]]
        valid_count = 0
        for index in range(len(values)):
            valid_count += _is_valid_feature(values[index])
        for index in range(neighbor_offsets[node], neighbor_offsets[node + 1]):
            valid_count += _is_valid_id(neighbor_ends[index] - neighbor_starts[index], max_id_bytes)
        for index in range(len(own_weights)):
            valid_count += _is_valid_weight(own_weights[index])
        may_lack_an_id = len(values) > 0 and not ids_required
        if (
            valid_count < len(values) + neighbor_count + len(own_weights)
            or (len(values) != 0 and len(values) != width)
            or (len(own_weights) != 0 and len(own_weights) != neighbor_count)
            or neighbor_count > max_neighbors
            or not _is_valid_id(max(id_ends[node] - id_starts[node], int(may_lack_an_id)), max_id_bytes)
        ):
            return node
    return -1
