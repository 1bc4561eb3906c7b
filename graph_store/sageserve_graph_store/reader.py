"""Reading nodes and edges back out of a store."""

from collections.abc import Callable, Collection, Iterator
from itertools import accumulate, compress, islice
from typing import NamedTuple

import numpy as np

from sageserve_graph_store.change_log import Head
from sageserve_graph_store.codecs import get_codec
from sageserve_graph_store.edits import Link
from sageserve_graph_store.half_edges import read_half_edges, to_half_edge_page
from sageserve_graph_store.schema import RelationDirection, Schema
from sageserve_graph_store.snapshot import read_at_one_version
from sageserve_graph_store.store import SCAN_PAGE, GraphStore, Query
from sageserve_kernels.arrays import Floats, Ints


class Neighbors(NamedTuple):
    side: RelationDirection
    degree: int
    ids: list[bytes]
    weights: Floats
    times: Ints


class StoredNode(NamedTuple):
    row: bytes  # its record, or its dense features
    neighbors: list[Neighbors]


def read_nodes(
    store: GraphStore, schema: Schema, ids: list[bytes], skip: int, count: int
) -> tuple[Head, list[StoredNode | None]]:
    """Return each node with a page of its neighbours on every side that the store orders."""
    codec = get_codec(schema)
    names = codec.list_set_names(ids)
    query = Query(features=ids, degrees=names, samples=names, depth=count, skip=skip, with_scores=True)
    while True:
        head, reply = read_at_one_version(store, query, {*ids, *names})
        weights, times = codec.read_edge_values(store.read, to_half_edge_page(names, reply), head.weighted)
        # The weights of timed edges are a second read, so they are of this version only if nothing has changed.
        if not (head.weighted and schema.timed) or read_at_one_version(store, query, {*ids, *names})[1] == reply:
            break
    sets = iter(zip(reply.degrees, reply.samples, accumulate(map(len, reply.samples), initial=0)))
    nodes = list[StoredNode | None]()
    for node, row in zip(ids, reply.features):
        neighbors = []
        for side, (degree, sample, start) in zip(codec.sides_by_kind[schema.get_kind(node)], sets):
            span = slice(start, start + len(sample))
            neighbors.append(Neighbors(side, degree, codec.get_node_ids(sample), weights[span], times[span]))
        nodes.append(StoredNode(row, neighbors) if row else None)
    return head, nodes


def read_links(store: GraphStore, schema: Schema, ids: list[bytes]) -> Iterator[list[Link]]:
    """Yield pages of the edges whose target is one of these nodes. Over all nodes, that is each edge once."""
    codec = get_codec(schema)
    is_weighted = store.ensure_applied().weighted
    names = codec.list_set_names(ids)
    for page in read_half_edges(store, list(compress(names, codec.get_sides(names) % 2 == 0))):
        weights, times = codec.read_edge_values(store.read, page, is_weighted)
        relations = (codec.get_sides(page.owners) // 2).tolist()
        endpoints = codec.get_node_ids(page.neighbors), codec.get_node_ids(page.owners)
        links = map(Link, relations, *endpoints, weights.tolist(), times.tolist(), strict=True)
        yield [link for link in links if not schema.symmetric[link.relation] or link.source < link.target]


def read_features(store: GraphStore, ids: list[bytes]) -> Iterator[tuple[list[bytes], Floats]]:
    """Yield pages of ids and dense rows. Nodes that have been removed are skipped."""
    for start in range(0, len(ids), SCAN_PAGE):
        rows = store.read(Query(features=(page := ids[start : start + SCAN_PAGE]))).features
        if found := list(compress(page, rows)):
            yield found, np.frombuffer(b"".join(filter(None, rows)), np.float32).reshape(len(found), -1)


def read_edges(
    store: GraphStore, among: Collection[bytes], progress: Callable[[int], object]
) -> Iterator[tuple[list[bytes], list[bytes], Floats]]:
    """Pages of the sources, targets and weights of the edges between these nodes, each edge once."""
    header = store.read_header()
    directed, codec = header.directed, get_codec(header.schema)
    remaining = iter(among)
    while ids := list(islice(remaining, SCAN_PAGE)):
        for page in read_half_edges(store, ids):
            is_selected = [
                (directed or source < target) and source in among for source, target in zip(page.neighbors, page.owners)
            ]
            yield (
                list(compress(page.neighbors, is_selected)),
                list(compress(page.owners, is_selected)),
                codec.read_edge_values(store.read, page, True)[0][np.array(is_selected, np.bool_)],
            )
        progress(len(ids))
