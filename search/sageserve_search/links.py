"""Finds the neighbours that a request gives its nodes."""

from itertools import chain, pairwise

from sageserve.limits import Limits
from sageserve_engine.request import Request
from sageserve_graph_store.edits import Edits
from sageserve_graph_store.header import GraphHeader
from sageserve_graph_store.row_parser import get_parser


def find_request_neighbors(request: Request, header: GraphHeader, limits: Limits) -> list[set[bytes]]:
    """Return, for each node of `request`, the ids that the request or its context links it to."""
    nodes = request.nodes
    if not (nodes.details or request.has_context):  # so there are no keys or named relations to parse
        neighbors = nodes.neighbors.tolist()
        return [set(neighbors[start:end]) for start, end in pairwise(nodes.neighbor_offsets.tolist())]
    parser = get_parser(header)
    rows = parser.parse_rows(nodes, "nodes", limits, ids_required=False)
    context_rows = parser.parse_rows(request.context_nodes, "context_nodes", limits)
    pairs = [link[1:3] for link in Edits(context_rows, parser.parse_links(request.context_edges, "")).list_links()]
    in_context: dict[bytes, set[bytes]] = {row.id: set() for row in rows}
    for source, target in chain(pairs, (pair[::-1] for pair in pairs)):
        if source in in_context:
            in_context[source].add(target)
    return [{end for link in row.links for end in link[1:3]} | in_context[row.id] for row in rows]
