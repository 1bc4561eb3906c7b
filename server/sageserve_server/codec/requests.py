"""Decodes requests into columnar batches.

Kernels parse `Node` messages directly into arrays, since creating a Python object for every neighbour id costs more
than embedding the node. The protobuf library parses everything else, and rewrites the nodes that are *irregular*:
those with unknown fields or with two ids.
"""

from collections.abc import Sequence
from itertools import accumulate
from typing import Any

import numpy as np
from google.protobuf.message import DecodeError

from sageserve.errors import InvalidInputError, LimitExceededError
from sageserve.limits import Limits
from sageserve.packed import SERVER_MESSAGES, STREAMED_METHODS
from sageserve.v1.embedding_pb2 import Node
from sageserve_graph_store.batch_parser import MIN_BATCH_SIZE
from sageserve_graph_store.batches import NO_EDGES, NO_NODES, EdgeBatch, NodeBatch
from sageserve_kernels.arrays import Bytes, Floats, Ints
from sageserve_kernels.ids import Ids
from sageserve_kernels.jit import helper, kernel
from sageserve_server.codec.cells import scan_cells
from sageserve_server.codec.values import MALFORMED_MESSAGE, LazyDetails, read_details
from sageserve_server.codec.wire import END_GROUP, FIXED32, LENGTH_DELIMITED, START_GROUP, copy_bytes, read_field

_ID, _FEATURES, _NEIGHBOR_IDS, _NEIGHBOR_WEIGHTS = 1, 2, 3, 4
_VALUES, _LINKS = 5, 7  # fields 5 to 7 are the details
_ITEMS = 5  # of a `Value`
_MALFORMED = -1
_FIELD_COUNT_THRESHOLD_BYTES = 2**19
_MAX_DETAILS_PER_NODE = 2**20  # with their nested fields. An empty one takes two bytes serialized, and far more parsed.
_UPDATE_REQUEST = SERVER_MESSAGES.UpdateGraphRequest  # in which a removed node is two fields: its id and its time


def parse_request(message_type: Any, raw: bytes, limits: Limits) -> Any:
    # Millions of empty items take far more memory parsed than serialized, so count them before parsing.
    max_field_count = 2 * limits.max_nodes + limits.max_update_items * (2 if message_type is _UPDATE_REQUEST else 1)
    if (
        len(raw) > _FIELD_COUNT_THRESHOLD_BYTES
        and (count := _count_fields(np.frombuffer(raw, np.uint8))) > max_field_count
    ):
        raise LimitExceededError(
            f"The request has {count:,} items; the limits are {limits.max_nodes:,} nodes a read (`max_nodes`) "
            f"and {limits.max_update_items:,} items an update (`max_update_items`)."
        )
    try:
        return message_type.FromString(raw)
    except DecodeError:
        raise InvalidInputError(MALFORMED_MESSAGE) from None


def parse_stream_item(raw: bytes) -> tuple[str, bytes]:
    """Return the unary method of a serialized `StreamRequest`, and that method's serialized request."""
    try:
        ((field, item),) = SERVER_MESSAGES.MergedStreamRequest.FromString(raw).ListFields()
    except DecodeError, ValueError:
        raise InvalidInputError("An item of a stream must be an embed, a predict or an update.") from None
    return STREAMED_METHODS[field.name], item.SerializeToString()


def decode_nodes(messages: Sequence[bytes], limits: Limits, neighbor_limit: str) -> NodeBatch:
    """Decode serialized `Node` messages. `neighbor_limit` names the field of `limits` that bounds their neighbours."""
    if not messages:
        return NO_NODES
    messages = list(messages)
    text, bounds = b"".join(messages), np.fromiter(accumulate(map(len, messages), initial=0), np.int64)
    neighbor_count, is_regular, max_detail_count, is_ascii, offsets, spans, features, weights = _decode_nodes(
        np.frombuffer(text, np.uint8), bounds, getattr(limits, neighbor_limit)
    )
    if neighbor_count == _MALFORMED:
        raise InvalidInputError(MALFORMED_MESSAGE)
    limits.enforce(neighbor_limit, neighbor_count, "The request lists {} neighbours")
    if max_detail_count > _MAX_DETAILS_PER_NODE:
        raise LimitExceededError(
            f"A node has {max_detail_count:,} `values` and `links`, with their items, ids and times; "
            f"the limit is {_MAX_DETAILS_PER_NODE:,}."
        )
    if not is_regular:
        return decode_nodes(list(map(_rewrite_node, messages)), limits, neighbor_limit)
    count, has_details = len(messages), max_detail_count > 0
    ids, neighbors = Ids(text, spans[0, :count], spans[1, :count]), Ids(text, spans[0, count:], spans[1, count:])
    if not is_ascii:
        try:
            b" ".join(ids.tolist() + neighbors.tolist()).decode()
        except UnicodeDecodeError:
            raise InvalidInputError(MALFORMED_MESSAGE) from None
    cells = scan_cells(Ids(text, bounds[:-1], bounds[1:])) if has_details and count >= MIN_BATCH_SIZE else None
    details = (LazyDetails if cells else read_details)(messages, limits, neighbor_limit) if has_details else ()
    return NodeBatch(ids, offsets[0], features, offsets[1], neighbors, offsets[2], weights, details, cells)


def decode_edges(messages: Sequence[Any]) -> EdgeBatch:
    if not messages:
        return NO_EDGES
    rows = [
        (e.source_id.encode(), e.target_id.encode(), e.weight if e.HasField("weight") else None, e.relation, e.time)
        for e in messages
    ]
    return EdgeBatch(*zip(*rows))


def _rewrite_node(message: bytes) -> bytes:
    """Return the same node, serialized as protobuf does and without its unknown fields."""
    try:
        node = Node.FromString(message)
    except DecodeError:
        raise InvalidInputError(MALFORMED_MESSAGE) from None
    node.DiscardUnknownFields()
    return node.SerializeToString()


@kernel
def _count_fields(buffer: Bytes) -> int:
    """Return the number of top-level fields in a serialized message."""
    offset = count = 0
    while offset < len(buffer):
        offset = read_field(buffer, offset, len(buffer))[3]
        count += 1
    return count


@kernel
def _decode_nodes(
    buffer: Bytes, bounds: Ints, max_neighbors: int
) -> tuple[int, bool, int, bool, Ints, Ints, Floats, Floats]:
    """Decode the N messages `buffer[bounds[i]:bounds[i + 1]]`, if they are regular and within `max_neighbors`.

    Return the number of neighbours, or _MALFORMED; whether all are regular; the largest number of details in one
    node; whether every id is ASCII; the (3, N + 1) cumulative counts of features, neighbours and weights; the
    (2, N + neighbours) byte spans of the nodes' ids and then of the neighbours'; the features; and the weights.
    """
    starts, ends = bounds[:-1], bounds[1:]
    offsets = np.zeros((3, len(bounds)), np.int64)
    is_well_formed, is_regular, max_detail_count = _measure_nodes(buffer, starts, ends, offsets)
    neighbor_count = offsets[1, -1] if is_well_formed else _MALFORMED
    count = len(starts) if is_regular and 0 <= neighbor_count <= max_neighbors else 0
    spans = np.zeros((2, count + offsets[1, count]), np.int64)
    features, weights = np.empty(4 * offsets[0, count], np.uint8), np.empty(4 * offsets[2, count], np.uint8)
    is_ascii = _extract_columns(buffer, starts[:count], ends, spans, features, weights)
    floats = features.view(np.float32), weights.view(np.float32)
    return neighbor_count, is_regular, max_detail_count, is_ascii, offsets, spans, floats[0], floats[1]


@helper
def _measure_nodes(buffer: Bytes, starts: Ints, ends: Ints, offsets: Ints) -> tuple[bool, bool, int]:
    """Fill `offsets`. Return whether all messages are well formed, whether all are regular, and `max_detail_count`."""
    features = neighbors = weights = max_detail_count = 0
    is_regular = True
    for node in range(len(starts)):
        offset, end = starts[node], ends[node]
        group_depth, detail_count, has_id = 0, 0, False
        may_exceed_limit = end - offset > _MAX_DETAILS_PER_NODE
        while offset < end:
            field_number, wire_type, start, offset = read_field(buffer, offset, end)
            if offset > end:
                return False, False, 0
            is_delimited = wire_type == LENGTH_DELIMITED
            if group_depth or wire_type in (START_GROUP, END_GROUP):
                group_depth += int(wire_type == START_GROUP) - int(wire_type == END_GROUP)
                is_regular = False
            elif field_number == _NEIGHBOR_IDS and is_delimited:
                neighbors += 1
            elif field_number in (_FEATURES, _NEIGHBOR_WEIGHTS) and (is_delimited or wire_type == FIXED32):
                if (offset - start) % 4:
                    return False, False, 0
                if field_number == _FEATURES:
                    features += (offset - start) // 4
                else:
                    weights += (offset - start) // 4
            elif _VALUES <= field_number <= _LINKS and is_delimited:
                detail_count += 1
                if may_exceed_limit:
                    detail_count += _count_nested_fields(buffer, field_number, start, offset)
            elif field_number == _ID and is_delimited and not has_id:
                has_id = True
            else:
                is_regular = False
        offsets[0, node + 1] = features
        offsets[1, node + 1] = neighbors
        offsets[2, node + 1] = weights
        max_detail_count = max(max_detail_count, detail_count)
    return True, is_regular, max_detail_count


@helper
def _count_nested_fields(buffer: Bytes, detail_number: int, offset: int, end: int) -> int:
    """Return the number of fields in a `Links` message, or of the items in a `Value`."""
    if detail_number == _LINKS:
        return _count_fields(buffer[offset:end])
    count = 0
    while detail_number == _VALUES and offset < end:
        field_number, wire_type, start, offset = read_field(buffer, offset, end)
        if field_number == _ITEMS and wire_type == LENGTH_DELIMITED and offset <= end:
            count += _count_fields(buffer[start:offset])
    return count


@helper
def _extract_columns(buffer: Bytes, starts: Ints, ends: Ints, spans: Ints, features: Bytes, weights: Bytes) -> bool:
    """Copy out the fields that `_measure_nodes` counted, and return whether every id is ASCII."""
    feature = weight = high_bits = 0
    neighbor = len(starts)
    for node in range(len(starts)):
        offset, end = starts[node], ends[node]
        while offset < end:
            field_number, wire_type, start, offset = read_field(buffer, offset, end)
            if field_number in (_ID, _NEIGHBOR_IDS) and wire_type == LENGTH_DELIMITED:
                for index in range(start, offset):
                    high_bits |= buffer[index]
                name = neighbor if field_number == _NEIGHBOR_IDS else node
                spans[0, name], spans[1, name] = start, offset
                neighbor += field_number == _NEIGHBOR_IDS
            elif field_number == _FEATURES and wire_type in (LENGTH_DELIMITED, FIXED32):
                feature += copy_bytes(buffer[start:offset], features[feature:])
            elif field_number == _NEIGHBOR_WEIGHTS and wire_type in (LENGTH_DELIMITED, FIXED32):
                weight += copy_bytes(buffer[start:offset], weights[weight:])
    return high_bits < 0x80
