"""The parts of a change line that do not depend on the graph's schema."""

import json
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from sageserve.errors import InvalidInputError, quote
from sageserve_graph_store.validation import is_valid_weight
from sageserve_tables.readers import headers

OPERATION_KEYS = ("op", "operation", "_op", "__op")
# The single letters are those of change-data-capture tools.
UPSERT_OPERATIONS = frozenset({"upsert", "insert", "add", "create", "update", "set", "c", "i", "u", "r"})
REMOVE_OPERATIONS = frozenset({"delete", "remove", "d"})
SOURCE_KEYS, TARGET_KEYS = frozenset(headers.SOURCES), frozenset(headers.TARGETS)
_MAX_WEIGHT = float(np.finfo(np.float32).max)

type Fields = dict[str, Any]  # a line's keys, in lower case. Parsing removes those that it uses.


class ChangeLine(NamedTuple):
    removes: bool
    node: str | None
    features: Any  # a dense row, a record's values by column name, or None
    # (source, target, weight), with a relation and a time in a graph of records. A node's are from its neighbours.
    edges: list[Any]
    keys: Sequence[str] = ()  # the ids that the node's key columns may name
    time: Any = None  # of a node's removal


class ChangeParser(ABC):
    def __init__(self) -> None:
        self.ignored_keys: set[str] = set()

    def parse_line(self, line: bytes) -> ChangeLine | None:
        """Return None for a blank line."""
        if not line.strip():
            return None
        try:
            fields = {key.lower(): value for key, value in json.loads(line).items()}
        except ValueError, AttributeError, RecursionError:
            raise InvalidInputError("It is not a JSON object.") from None
        operation = str(pop_first(fields, OPERATION_KEYS) or "upsert").lower()
        removes = operation in REMOVE_OPERATIONS
        if not removes and operation not in UPSERT_OPERATIONS:
            raise InvalidInputError(f"Its op is {quote(operation)}; use upsert or delete.")
        change = self._parse_fields(fields, removes)
        self.ignored_keys.update(key for key, value in fields.items() if value is not None)
        return change

    def _parse_fields(self, fields: Fields, removes: bool) -> ChangeLine:
        return self._parse_edge(fields, removes) if self._is_edge(fields) else self._parse_node(fields, removes)

    @abstractmethod
    def _is_edge(self, fields: Fields) -> bool: ...

    @abstractmethod
    def _parse_values(self, fields: Fields, node: str) -> Any:
        """Return `ChangeLine.features`."""

    def _parse_edge(self, fields: Fields, removes: bool) -> ChangeLine:
        source = parse_id(pop_first(fields, headers.SOURCES), "a source")
        target = parse_id(pop_first(fields, headers.TARGETS), "a target")
        weight = pop_first(fields, headers.WEIGHTS)
        return ChangeLine(removes, None, None, [(source, target, None if removes else _parse_weight(weight))])

    def _parse_node(self, fields: Fields, removes: bool) -> ChangeLine:
        node = parse_id(pop_first(fields, headers.IDS), "an id, or a source and a target")
        if removes and any(map(fields.get, headers.NEIGHBORS)):
            raise InvalidInputError("It would delete the node whole. To delete an edge, give its source and target.")
        if removes:
            return ChangeLine(True, node, None, [])
        values = self._parse_values(fields, node)
        neighbors = pop_first(fields, headers.NEIGHBORS) or []
        weights = pop_first(fields, ["weights"])
        if not isinstance(neighbors, list) or not (weights is None or is_list_with_length(weights, len(neighbors))):
            raise InvalidInputError("Its neighbors must be a list, and its weights one of the same length.")
        if values is None and not neighbors:
            raise InvalidInputError(
                f"It gives the node {quote(node)} no features that the graph has, and no neighbors."
            )
        edges = [
            (parse_id(neighbor, "ids as neighbors"), node, _parse_weight(weight))
            for neighbor, weight in zip(neighbors, weights or [None] * len(neighbors))
        ]
        return ChangeLine(False, node, values, edges)


def pop_first(fields: Fields, keys: Sequence[str]) -> Any:
    """Remove and return the first of `keys` whose value is not null, or return None."""
    return next((fields.pop(key) for key in keys if fields.get(key) is not None), None)


def is_list_with_length(value: Any, length: int) -> bool:
    return isinstance(value, list) and len(value) == length


def parse_id(value: Any, expected: str) -> str:
    if type(value) not in (str, int) or value == "":
        raise InvalidInputError(f"It needs {expected}, as text or whole numbers.")
    return str(value)


def _parse_weight(value: Any) -> float | None:
    if value is not None and not (type(value) in (int, float) and value < _MAX_WEIGHT and is_valid_weight(value)):
        raise InvalidInputError("A weight must be a positive, finite number.")
    return value  # type: ignore[no-any-return]
