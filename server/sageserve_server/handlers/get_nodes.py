"""The GetNodes RPC."""

from typing import Any

import numpy as np

from sageserve.errors import InvalidInputError, NotFoundError, quote
from sageserve.packed import SERVER_MESSAGES as MESSAGES
from sageserve_graph_store import composite_keys, records, timestamps
from sageserve_graph_store.reader import StoredNode, read_nodes
from sageserve_graph_store.schema import NUMERIC_TYPES, Schema
from sageserve_graph_store.validation import check_ids
from sageserve_kernels.blocking_hook import notify_blocking_operation
from sageserve_server.batching import Call
from sageserve_server.codec.values import encode_value
from sageserve_server.handlers.context import ReadContext

_DEFAULT_NEIGHBOR_LIMIT = 100


def handle_get_nodes(context: ReadContext, call: Call) -> Any:
    store, request, limits = context.store, call.request, context.limits
    page_size = request.neighbor_limit or _DEFAULT_NEIGHBOR_LIMIT
    if not request.ids or page_size < 0 or not 0 <= request.neighbor_offset < 2**53:
        raise InvalidInputError("Give one or more ids, and a neighbor_limit and neighbor_offset of 0 or more.")
    limits.enforce("max_nodes", len(request.ids), "The request has {} ids")
    limits.enforce("max_neighbors", page_size, "neighbor_limit is {}")
    limits.enforce("max_sampled_nodes", 10 * page_size * len(request.ids), "The pages asked for count as {} nodes")
    ids = [node_id.encode() for node_id in request.ids]
    check_ids(ids, "ids[{}]", limits)
    notify_blocking_operation()
    schema = store.read_header().schema
    head, nodes = read_nodes(store, schema, ids, request.neighbor_offset, page_size)
    node_fields = [node and _encode_node(schema, node_id, node) for node_id, node in zip(ids, nodes)]

    response = MESSAGES.GetNodesResponse(graph_version=head.version)
    for index, (node_id, fields) in enumerate(zip(request.ids, node_fields)):
        if not (fields or request.skip_unknown_nodes):
            raise NotFoundError(f"ids[{index}] ({quote(node_id)}) is not in the graph.")
        response.nodes.add(id=node_id, **(fields or {"unknown": True}))
    return response


def _encode_node(schema: Schema, node_id: bytes, node: StoredNode) -> dict[str, Any]:
    sampled = [each for each in node.neighbors if each.side.sampled]
    fields = {
        "neighbor_ids": [neighbor for each in sampled for neighbor in each.ids],
        "neighbor_weights": b"".join([each.weights.tobytes() for each in sampled]),
        "degree": sum(each.degree for each in sampled),
    }
    return fields | ({"features": node.row} if schema.is_dense else _encode_record(schema, node_id, node))


def _encode_record(schema: Schema, node_id: bytes, node: StoredNode) -> dict[str, Any]:
    kind = schema.kinds[schema.get_kind(node_id)]
    values = records.decode_values(node.row, kind)
    numbers = [
        np.broadcast_to(values.get(column.name, np.nan), column.width or 1)
        for column in kind.columns
        if column.type in NUMERIC_TYPES
    ]
    node_time = records.decode_time(node.row) if kind.timed else timestamps.NO_TIME
    links: list[dict[str, Any]] = []
    for direction, degree, ids, weights, times in node.neighbors:
        relation = schema.relations[direction.relation]
        if relation.key_column and direction.number % 2 and ids and len(ids) == degree:
            keys = [name.decode().removeprefix(schema.kinds[direction.neighbor].prefix) for name in ids]
            if relation.key_parts:
                values = composite_keys.split_key(relation.key_parts, keys[0]) | values
            else:
                values[relation.key_column] = keys if relation.many_keys or len(keys) > 1 else keys[0]
        links.append(
            {
                "relation": direction.name,
                "neighbor_ids": ids,
                "weights": weights.tobytes(),
                "times": [timestamps.as_text(time, schema.counted_time) for time in times.tolist() if relation.timed],
                "degree": degree,
            }
        )
    return {
        "features": np.concatenate([[], *numbers]).astype("<f4").tobytes(),
        "values": [encode_value(name, value) for name, value in values.items()],
        "time": "" if node_time == timestamps.NO_TIME else timestamps.as_text(node_time, schema.counted_time),
        "links": links,
    }
