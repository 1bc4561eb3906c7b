"""The rows that the model read for sampled nodes: those that were sent, completed by those that are stored."""

from collections import defaultdict

import numpy as np

from sageserve.limits import Limits
from sageserve_graph_store.dense_parser import DenseParser
from sageserve_graph_store.edits import Row
from sageserve_graph_store.header import GraphHeader
from sageserve_graph_store.records import HEAD, iter_cells
from sageserve_graph_store.row_parser import get_parser
from sageserve_graph_store.store import GraphReader, Query
from sageserve_graph_store.timestamps import NO_TIME
from sageserve_kernels.ids import Ids
from sageserve_model_store.encoders.inputs import NodeInputs
from sageserve_server.codec import requests

_NO_LIMITS = Limits(max_neighbors=2**62, max_id_bytes=2**62, max_sampled_nodes=2**62)  # each call was checked


def read_sampled_rows(store: GraphReader, header: GraphHeader, messages: list[bytes]) -> dict[str, NodeInputs]:
    """Return, by kind, the rows of serialized `Node` messages. A node with no sent or stored row is left out."""
    schema = header.schema
    rows = [row for row in _parse_rows(header, messages) if schema.kinds[row.kind].columns]
    partial_ids = list({row.id for row in rows if len(row.columns or ()) < len(schema.kinds[row.kind].columns)} - {b""})
    stored_rows = dict(zip(partial_ids, store.read(Query(features=partial_ids)).features)) if partial_ids else {}
    rows_by_kind = defaultdict[str, list[bytes]](list)
    for row in rows:
        if (stored := stored_rows.get(row.id)) or row.columns is not None:
            merged = (row.cells or stored or b"") if schema.is_dense else _merge_record(row, stored)
            rows_by_kind[schema.kinds[row.kind].name].append(merged)
    return {kind: _pack_rows(own_rows, schema.is_dense) for kind, own_rows in rows_by_kind.items()}


def _parse_rows(header: GraphHeader, messages: list[bytes]) -> list[Row]:
    nodes, parser = requests.decode_nodes(messages, _NO_LIMITS, "max_sampled_nodes"), get_parser(header)
    if isinstance(parser, DenseParser):  # which would create an object for each neighbour
        offsets = np.zeros_like(nodes.neighbor_offsets)
        nodes = nodes._replace(
            neighbor_offsets=offsets, neighbors=Ids.from_list([]), weight_offsets=offsets, weights=nodes.weights[:0]
        )
    return parser.parse_rows(nodes, "nodes", _NO_LIMITS, ids_required=False)


def _merge_record(row: Row, stored: bytes | None) -> bytes:
    """The cells are in no particular order, which their reader does not need."""
    if stored and row.columns is None:
        return stored
    unchanged = [cell for column, cell in iter_cells((stored or b"")[HEAD.size :]) if column not in (row.columns or ())]
    return b"".join([HEAD.pack(NO_TIME, row.kind), row.cells, *unchanged])


def _pack_rows(rows: list[bytes], is_dense: bool) -> NodeInputs:
    values = np.frombuffer(b"".join(rows), np.float32).reshape(len(rows), -1) if is_dense else Ids.from_list(rows)
    return NodeInputs(values, np.zeros(len(rows), np.uint64))
