"""Boosted trees, stored as arrays."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from sageserve.errors import ModelError
from sageserve_kernels.arrays import Bytes, Doubles, Floats
from sageserve_kernels.jit import inlined, kernel

ROOTS = "trees.roots"  # for each tree: its root, and the output that it adds to. Its nodes end at the next root
# For each node: its feature, or LEAF; its left child, which the right child follows; the child for a missing value;
# and its row in CATEGORY_SETS, or NUMERIC.
NODES = "trees.nodes"
VALUES = "trees.values"  # for each node: a leaf's output, or the largest number that goes left
CATEGORY_SETS = "trees.category_sets"  # the codes that go left, as 256 bits from the lowest bit of the first byte
TREE_DTYPES: dict[str, Any] = {ROOTS: np.int32, NODES: np.int32, CATEGORY_SETS: np.uint8}
LEAF = NUMERIC = -1
CATEGORY_SET_BYTES = 32
_ROWS_PER_BLOCK = 128


@dataclass(frozen=True)
class TreesSpec:
    tree_count: int
    node_count: int
    category_set_count: int
    blend_weight: float  # logits = blend_weight * the trees' + (1 - blend_weight) * the network's

    @classmethod
    def from_weights(cls, weights: Mapping[str, Any], blend_weight: float) -> TreesSpec:
        return cls(len(weights[ROOTS]), len(weights[NODES]), len(weights[CATEGORY_SETS]), blend_weight)

    def compute_shapes(self) -> dict[str, tuple[int, ...]]:
        return {
            ROOTS: (self.tree_count, 2),
            NODES: (self.node_count, 4),
            VALUES: (self.node_count,),
            CATEGORY_SETS: (self.category_set_count, CATEGORY_SET_BYTES),
        }


def evaluate_trees(weights: Mapping[str, Any], features: Floats, output_count: int) -> Floats:
    """Return (node_count, output_count) logits or numbers."""
    arrays = (weights[name] for name in (ROOTS, NODES, VALUES, CATEGORY_SETS))
    return _sum_leaves(features, output_count, *arrays).astype(np.float32)


def check_trees(weights: Mapping[str, Any], feature_count: int, output_count: int) -> None:
    """The kernel checks no bounds, and it needs every child to come after its parent, within the same tree."""
    node_count, roots = len(weights[NODES]), weights[ROOTS][:, 0]
    splits = np.flatnonzero(weights[NODES][:, 0] != LEAF)
    features, left_children, missing_children, category_sets = weights[NODES][splits].T
    tree_ends = np.append(roots, node_count)[roots.searchsorted(splits, "right")]
    ranges = (
        (weights[ROOTS], 0, [node_count, output_count]),
        (np.diff(roots), 1, node_count),
        (features, 0, feature_count),
        (left_children, splits + 1, tree_ends - 1),
        (missing_children, splits + 1, tree_ends),
        (category_sets, NUMERIC, len(weights[CATEGORY_SETS])),
    )
    if not all(((start <= values) & (values < end)).all() for values, start, end in ranges):
        raise ModelError(f"The weight {NODES} or {ROOTS} has an index that is out of range.")


@kernel
def _sum_leaves(
    features: Floats,
    output_count: int,
    roots: NDArray[np.int32],
    nodes: NDArray[np.int32],
    values: Floats,
    category_sets: Bytes,
) -> Doubles:
    """Apply each split in turn to a block of rows. Unlike a descent, that has no branches and uses SIMD."""
    splits, split_count = np.empty(len(nodes) + 1, np.uint32), 0
    for node in range(len(nodes)):
        splits[split_count] = node
        split_count += nodes[node, 0] != LEAF
    splits[split_count] = len(nodes)
    outputs = np.zeros((len(features), output_count))
    columns = np.empty((features.shape[1], min(len(features), _ROWS_PER_BLOCK)), np.float32)
    cursors = np.empty(columns.shape[1], np.int32)
    for first in range(0, len(features), _ROWS_PER_BLOCK):
        row_count = min(_ROWS_PER_BLOCK, len(features) - first)
        for row in range(row_count):
            for feature in range(len(columns)):
                columns[feature, row] = features[first + row, feature]
        index = 0
        for tree in range(len(roots)):
            end = roots[tree + 1, 0] if tree + 1 < len(roots) else len(nodes)
            for row in range(row_count):
                cursors[row] = roots[tree, 0]
            while splits[index] < end:
                _apply_split(cursors, columns, row_count, nodes, values, category_sets, splits[index])
                index += 1
            for row in range(row_count):
                outputs[first + row, np.uint32(roots[tree, 1])] += values[np.uint32(cursors[row])]
    return outputs


@inlined
def _apply_split(
    cursors: NDArray[np.int32],
    columns: Floats,
    row_count: int,
    nodes: NDArray[np.int32],
    values: Floats,
    category_sets: Bytes,
    node: np.uint32,
) -> None:
    """Move the cursors that are at `node` to its children. `columns` is (feature_count, at least row_count)."""
    feature, category_set, threshold = np.uint32(nodes[node, 0]), nodes[node, 3], values[node]
    parent, left, missing = np.int32(node), nodes[node, 1], nodes[node, 2]
    if category_set == NUMERIC:
        for row in range(row_count):
            value, cursor = columns[feature, row], cursors[row]
            child = missing if np.isnan(value) else np.int32(left + (value > threshold))
            cursors[row] = child if cursor == parent else cursor
        return
    for row in range(row_count):
        if cursors[row] == parent:
            value = columns[feature, row]
            code = 0 if np.isnan(value) else int(value) & 255
            goes_left = category_sets[category_set, code >> 3] >> (code & 7) & 1
            cursors[row] = missing if np.isnan(value) else left + 1 - goes_left
