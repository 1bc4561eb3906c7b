"""Tracks the nodes and edges that are dated after the graph's clock. They change vectors when the clock passes them."""

import heapq
from collections.abc import Iterator
from itertools import compress

import numpy as np

from sageserve_graph_store.change_log import Change
from sageserve_graph_store.codecs import get_codec
from sageserve_graph_store.half_edges import HalfEdgePage, read_half_edges, to_half_edge_page
from sageserve_graph_store.node_times import read_node_times
from sageserve_graph_store.records import decode_headers
from sageserve_graph_store.schema import Schema
from sageserve_graph_store.set_names import strip_tag
from sageserve_graph_store.snapshot import scan_distinct_ids
from sageserve_graph_store.store import GraphReader, Query

TimedNode = tuple[int, bytes]  # a time in microseconds, and the node that has it or has an edge with it


class FutureRows:
    def __init__(self) -> None:
        self._heap: list[TimedNode] = []

    def add(self, timed_nodes: list[TimedNode]) -> None:
        for timed_node in timed_nodes:
            heapq.heappush(self._heap, timed_node)

    def take_visible(self, clock: int) -> set[bytes]:
        """Remove and return the nodes whose times `clock` has reached."""
        nodes = set()
        while self._heap and self._heap[0][0] <= clock:
            nodes.add(heapq.heappop(self._heap)[1])
        return nodes


def list_future_writes(change: Change, clock: int) -> list[TimedNode]:
    """Return the times after `clock` that a change to a graph of records writes."""
    times = np.concatenate([decode_headers(change.list_rows())[0], change.times.repeat(2)])
    names = np.concatenate([change.nodes, change.edges.ravel()])
    return [(int(times[index]), strip_tag(change.ids[names[index]])) for index in np.flatnonzero(times > clock)]


def scan_future_rows(store: GraphReader, schema: Schema, clock: int, fanout: int | None) -> Iterator[list[TimedNode]]:
    """Yield pages of the stored times after `clock`, except those of edges that no sample of `fanout` can reach."""
    codec = get_codec(schema)
    is_timed = np.array([relation.timed for relation in schema.relations], np.bool_)

    def list_future_edges(page: HalfEdgePage) -> list[TimedNode]:
        # Only a half-life makes the time depend on the weight.
        times = codec.read_edge_values(store.read, page, is_weighted)[1]
        return list(compress(zip(times.tolist(), page.owners), times > clock))

    for ids in scan_distinct_ids(store):
        is_weighted = bool(schema.half_life) and store.ensure_applied().weighted
        times = read_node_times(store, schema, ids)
        yield list(compress(zip(times.tolist(), ids), times > clock))
        names = codec.list_set_names(ids)
        names = list(compress(names, is_timed[codec.get_sides(names) // 2]))
        # Without a half-life, a set begins with its newest edge.
        if depth := fanout if schema.half_life else 1:
            reply = store.read(Query(samples=names, depth=depth, with_scores=True))
            names = list({name for _, name in list_future_edges(to_half_edge_page(names, reply))})
        for page in read_half_edges(store, names) if names else ():
            yield [(time, strip_tag(name)) for time, name in list_future_edges(page)]
