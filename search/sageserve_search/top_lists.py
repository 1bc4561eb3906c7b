"""Every node's top k matches, excluding its neighbours. For a recommender, these are each user's recommendations."""

import sys
import time
from collections.abc import Iterator
from itertools import batched, compress
from typing import NamedTuple

import pyarrow as pa

from sageserve.limits import Limits
from sageserve_engine.engine import Engine
from sageserve_engine.request import Request
from sageserve_graph_store.batches import NodeBatch
from sageserve_graph_store.codecs import get_codec
from sageserve_graph_store.half_edges import read_half_edges
from sageserve_graph_store.node_times import select_earlier_nodes
from sageserve_graph_store.row_parser import parse_as_of
from sageserve_graph_store.set_names import strip_tag
from sageserve_graph_store.snapshot import scan_distinct_ids
from sageserve_graph_store.timestamps import NO_TIME
from sageserve_kernels.ids import Ids, assign_buckets
from sageserve_kernels.progress import Progress
from sageserve_search.index_builder import PAGE_SIZE, build_index, embed_stored_nodes, get_search_prefixes
from sageserve_search.query import EXTRA_CANDIDATES, Search, SearchOptions
from sageserve_search.vector_index import VectorIndex

TOP_LIST_SCHEMA = pa.schema(
    [("id", pa.string()), ("rank", pa.int32()), ("match", pa.string()), ("score", pa.float32())]
)
_LIMITS = Limits(max_nodes=sys.maxsize)


class TopList(NamedTuple):
    node: bytes
    matches: list[bytes]
    scores: list[float]


def compute_top_lists(
    engine: Engine, k: int, shard: tuple[int, int], progress: Progress, as_of: str = ""
) -> Iterator[list[TopList]]:
    """Yield pages of lists for the nodes of `shard`, which is (shard index, shard count).

    With `as_of`, nodes and links that are not earlier are ignored.
    """
    store, header = engine.graph.store, engine.graph.header
    before = parse_as_of(as_of, header)
    query_prefix = get_search_prefixes(engine)[0]
    with progress("Reading nodes", None) as advance:
        for count in engine.warm():
            advance(count)
    index = build_index(engine, sys.maxsize, lambda _: True, as_of)
    assert index
    with progress("Ranking for nodes", None) as advance:
        for page in scan_distinct_ids(store):
            shards = assign_buckets(Ids.from_list(page).compute_hashes(), shard[1])
            nodes = [node for node in compress(page, shards == shard[0]) if node.startswith(query_prefix)]
            nodes = select_earlier_nodes(store, header.schema, nodes, before)
            yield find_top_lists(engine, index, nodes, k, as_of, before)
            advance(len(nodes))


def find_top_lists(
    engine: Engine, index: VectorIndex, nodes: list[bytes], k: int, as_of: str, before: int
) -> list[TopList]:
    """A link excludes its match if it is earlier than `before`, or if that is NO_TIME."""
    nodes_per_search = max(1, min(PAGE_SIZE, Limits.max_nodes // (k + EXTRA_CANDIDATES)))
    linked, since = _read_neighbors(engine, nodes, before), time.monotonic()
    embeddable = (node for each in embed_stored_nodes(engine, nodes, as_of) for node in each.ids)
    top_lists = []
    for ids in batched(embeddable, nodes_per_search, strict=False):
        request = Request(NodeBatch.from_lists(list(ids)), skip_unknown_nodes=True, as_of=as_of)
        search = Search(engine, request, SearchOptions(k), since, _LIMITS)
        search.exclude([linked[node] for node in ids])
        for node, matches in zip(ids, search.find_matches(index)):
            top_lists.append(TopList(node, [match for match, _ in matches], [score for _, score in matches]))
    return top_lists


def create_top_list_batch(top_lists: list[TopList]) -> pa.RecordBatch:
    """Return a row of `TOP_LIST_SCHEMA` for each match."""
    rows = [(top.node, rank, *match) for top in top_lists for rank, match in enumerate(zip(*top[1:]), 1)]
    return pa.record_batch(list(zip(*rows)) or [()] * len(TOP_LIST_SCHEMA), TOP_LIST_SCHEMA)


def _read_neighbors(engine: Engine, nodes: list[bytes], before: int) -> dict[bytes, set[bytes]]:
    """Return each node with itself and the nodes that it is linked to by an edge that is earlier than `before`."""
    store, header = engine.graph.store, engine.graph.header
    codec = get_codec(header.schema)
    linked = {node: {node} for node in nodes}
    for outgoing in {False, header.directed}:
        for page in read_half_edges(store, codec.list_set_names(nodes), outgoing):
            edges: Iterator[tuple[bytes, bytes]] = zip(page.owners, page.neighbors)
            if before != NO_TIME:
                times = codec.read_edge_values(store.read, page, bool(header.schema.half_life))[1]
                edges = compress(edges, times < before)
            for source, neighbor in edges:
                linked[strip_tag(source)].add(strip_tag(neighbor))
    return linked
