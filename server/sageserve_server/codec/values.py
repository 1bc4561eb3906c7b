"""Decodes and encodes a node's raw column values, time and per-relation links."""

from collections.abc import Collection, Iterator, Sequence
from functools import cache, partial
from typing import Any

import numpy as np
from google.protobuf.message import DecodeError

from sageserve.errors import InvalidInputError
from sageserve.limits import Limits
from sageserve.v1.embedding_pb2 import Node, Value
from sageserve_graph_store.batches import NO_DETAILS, NodeDetails

MALFORMED_MESSAGE = "The request is not a valid protocol buffer of its type, or holds text that is not UTF-8."


def read_details(messages: Sequence[bytes], limits: Limits, neighbor_limit: str) -> list[NodeDetails]:
    details = []
    neighbor_count = 0
    for index, message in enumerate(messages):
        try:
            node = Node.FromString(message)
        except DecodeError:
            raise InvalidInputError(MALFORMED_MESSAGE) from None
        cells = node.values
        values = {cell.name: _decode_value(cell) for cell in cells}
        if len(values) < len(cells):
            raise InvalidInputError(f"Node {index} is given one column twice.")
        links = []
        for link in node.links:
            neighbor_count += max(1, len(link.neighbor_ids))  # an empty link costs as much to decode
            limits.enforce(neighbor_limit, neighbor_count, "The request lists at least {} neighbours")
            links.append(
                (link.relation, list(map(str.encode, link.neighbor_ids)), list(link.weights), list(link.times))
            )
        details.append(NodeDetails(values, node.time, links) if values or links or node.time else NO_DETAILS)
    return details


class LazyDetails(Collection[NodeDetails]):
    """The result of `read_details`, which is called when it is first needed."""

    def __init__(self, messages: Sequence[bytes], limits: Limits, neighbor_limit: str) -> None:
        self._length = len(messages)
        self._read = cache(partial(read_details, messages, limits, neighbor_limit))

    def __len__(self) -> int:
        return self._length

    def __iter__(self) -> Iterator[NodeDetails]:
        return iter(self._read())

    def __contains__(self, details: object) -> bool:
        return details in self._read()


def decode_value(message: bytes) -> Any:
    """Return the raw value of a serialized `Value`."""
    try:
        return _decode_value(Value.FromString(message))
    except DecodeError:
        raise InvalidInputError(MALFORMED_MESSAGE) from None


def encode_value(name: str, value: Any) -> dict[str, Any]:
    if isinstance(value, np.ndarray):
        return {"name": name, "vector": {"numbers": value.tobytes()}}
    if isinstance(value, list):
        return {"name": name, "items": {"items": value}}
    return {"name": name, {bool: "flag", float: "number", str: "text"}[type(value)]: value}


def _decode_value(cell: Any) -> Any:
    # Try the two common fields first, since WhichOneof takes twice as long.
    if value := cell.text or cell.number:
        return value
    match cell.WhichOneof("value"):
        case "items":
            return list(cell.items.items)
        case "vector":
            return np.array(cell.vector.numbers, np.float32)
        case None:
            return None
        case field:
            return getattr(cell, field)
