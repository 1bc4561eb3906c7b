"""Converting the trees of LightGBM to the arrays that a model stores."""

from collections.abc import Iterable
from typing import Any

import numpy as np

from sageserve_model_store.heads import trees

_MAX_THRESHOLD = float(np.finfo(np.float32).max)


def convert_trees(structures: Iterable[tuple[dict[str, Any], int]], leaf_factor: float = 1.0) -> dict[str, np.ndarray]:
    """Take each tree's root in LightGBM's JSON, with the output that it adds to."""
    roots, values = [], []
    nodes: list[tuple[int, int, int, int]] = []
    category_sets: list[np.ndarray] = []
    for root, output in structures:
        first = len(nodes)
        roots.append((first, output))
        queue = [root]
        for node in queue:  # breadth first, so that siblings are adjacent
            if "leaf_value" in node:
                nodes.append((trees.LEAF, 0, 0, trees.NUMERIC))
                values.append(node["leaf_value"] * leaf_factor)
                continue
            left = first + len(queue)
            queue += node["left_child"], node["right_child"]
            if node["decision_type"] == "==":
                nodes.append((node["split_feature"], left, left + 1, len(category_sets)))
                values.append(0.0)
                is_left = np.zeros(8 * trees.CATEGORY_SET_BYTES, np.bool_)
                is_left[list(map(int, str(node["threshold"]).split("||")))] = True
                category_sets.append(np.packbits(is_left, bitorder="little"))
            else:
                # If no value was missing in training, LightGBM treats NaN as 0.
                missing_goes_left = node["default_left"] if node["missing_type"] == "NaN" else node["threshold"] >= 0
                nodes.append((node["split_feature"], left, left + (not missing_goes_left), trees.NUMERIC))
                values.append(_round_down(node["threshold"]))
    return {
        trees.ROOTS: np.array(roots, np.int32).reshape(-1, 2),
        trees.NODES: np.array(nodes, np.int32).reshape(-1, 4),
        trees.VALUES: np.array(values, np.float32),
        trees.CATEGORY_SETS: np.array(category_sets, np.uint8).reshape(-1, trees.CATEGORY_SET_BYTES),
    }


def _round_down(threshold: float) -> float:
    """Return the largest float32 up to `threshold`, which splits float32 features as it does."""
    rounded = np.float32(min(max(threshold, -_MAX_THRESHOLD / 2), _MAX_THRESHOLD))
    return float(np.nextafter(rounded, np.float32(-np.inf)) if float(rounded) > threshold else rounded)
