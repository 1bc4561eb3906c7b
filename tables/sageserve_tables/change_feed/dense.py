"""Change lines for a dense graph, whose nodes have a row of numbers."""

from collections.abc import Sequence
from functools import lru_cache
from typing import Any

import numpy as np

from sageserve.errors import InvalidInputError
from sageserve.features import find_feature_indices, parse_kind
from sageserve.limits import MAX_FEATURE_MAGNITUDE
from sageserve_graph_store.validation import is_valid_feature
from sageserve_kernels.arrays import Floats
from sageserve_tables.change_feed.parser import SOURCE_KEYS, TARGET_KEYS, ChangeParser, Fields, is_list_with_length
from sageserve_tables.readers import headers

_find_feature_indices = lru_cache(maxsize=64)(find_feature_indices)


class DenseChangeParser(ChangeParser):
    def __init__(self, feature_width: int, feature_names: Sequence[str], block_kinds: Sequence[str]) -> None:
        super().__init__()
        self._width = feature_width
        self._names = tuple(feature_names)
        self._block_kinds = frozenset(block_kinds)
        self._full_names = {name.lower() for name in feature_names}
        # As in a kind's own table, a feature can omit its kind: `age` for `user:age`.
        self._known_names = self._full_names | {name.partition(":")[2] for name in self._full_names if block_kinds}

    def _is_edge(self, fields: Fields) -> bool:
        """An edge can have an id of its own, and a node can have a feature named `source`."""
        keys = fields.keys() - self._known_names if not fields.keys().isdisjoint(headers.IDS) else fields.keys()
        has_source, has_target = not keys.isdisjoint(SOURCE_KEYS), not keys.isdisjoint(TARGET_KEYS)
        has_features = "features" in fields or not self._known_names.isdisjoint(fields)
        # With one endpoint and no features it is a malformed edge, whose id must not remove a node.
        return (has_source and has_target) or ((has_source or has_target) and not has_features)

    def _parse_values(self, fields: Fields, node: str) -> Floats | None:
        """They are a list or an object under `features`, or else top-level keys."""
        top_level_keys = [key for key in fields if self._get_full_name(key, node) in self._full_names]
        values = fields.pop("features", None) or {key: fields.pop(key) for key in top_level_keys}
        if not values:
            return None
        if not isinstance(values, dict):
            if not is_list_with_length(values, self._width):
                raise InvalidInputError(f"Its features must be a list of {self._width} numbers, or named.")
            return _parse_floats(values)
        if not self._names:
            raise InvalidInputError("This graph's features have no names. Give them as a list.")
        names = tuple(self._get_full_name(name.lower(), node) for name in values)
        features = np.zeros(self._width, np.float32)
        absent_kinds = self._block_kinds - {parse_kind(node)}
        features[_find_feature_indices(names, self._names, "the graph", absent_kinds)] = _parse_floats(
            list(values.values())
        )
        return features

    def _get_full_name(self, name: str, node: str) -> str:
        return f"{parse_kind(node)}:{name}" if self._block_kinds and name not in self._full_names else name


def _parse_floats(values: list[Any]) -> Floats:
    try:
        with np.errstate(over="ignore"):
            floats = np.array(values, np.float32)
    except TypeError, ValueError, OverflowError:
        floats = np.array([np.nan], np.float32)
    if floats.ndim != 1 or not is_valid_feature(floats).all():
        raise InvalidInputError(f"Its features must be finite numbers within ±{MAX_FEATURE_MAGNITUDE:g}.")
    return floats
