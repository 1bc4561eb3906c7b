"""Tracks the nodes whose vectors may have changed, by breadth-first search from the updated nodes."""

from collections.abc import Iterator

from sageserve_graph_store.change_log import Change, Head
from sageserve_graph_store.codecs import get_codec
from sageserve_graph_store.half_edges import read_half_edges
from sageserve_graph_store.header import GraphHeader
from sageserve_graph_store.set_names import is_weight_entry, strip_tag
from sageserve_graph_store.store import GraphReader, Query

_NODES_PER_READ = 256
_MAX_TRACKED_IDS = 500_000


class DirtyNodeTracker:
    def __init__(self) -> None:
        # The log does not list a removed node's neighbours, so a removal makes every node dirty.
        self.is_all_dirty = False
        self._changed_nodes: set[bytes] = set()
        self._changed_sets: set[bytes] = set()
        self._added_neighbors: dict[bytes, set[bytes]] = {}  # by adjacency set; relevant only if in its sample
        self._tracked_id_count = 0

    def record_change(self, head: Head, change: Change, directed: bool) -> None:
        self._tracked_id_count += len(change.ids)
        self.is_all_dirty |= bool(len(change.removed_nodes)) or self._tracked_id_count > _MAX_TRACKED_IDS
        if self.is_all_dirty:
            return
        ids = change.ids
        self._changed_nodes.update(ids[node] for node in change.nodes[~change.created].tolist())
        self._changed_sets.update(ids[node] for node in change.list_removed_half_edges(directed).owners.tolist())
        nodes, neighbors, _ = (column.tolist() for column in change.list_added_half_edges(directed))
        for node, neighbor in zip(nodes, neighbors):
            if head.weighted:  # a new weight may have removed the neighbour from the sample
                self._changed_sets.add(ids[node])
            else:
                self._added_neighbors.setdefault(ids[node], set()).add(ids[neighbor])

    def record_nodes(self, nodes: set[bytes]) -> None:
        """Treat the values and all the samples of `nodes` as changed."""
        self._changed_nodes |= nodes

    def find_dirty_nodes(
        self, store: GraphReader, header: GraphHeader, hops: int, fanout: int | None, max_nodes: int
    ) -> set[bytes] | None:
        """Return the nodes within `hops` of a change, or None if there are more than `max_nodes`."""
        if self.is_all_dirty:
            return None
        if header.schema.timed:  # a sample skips later members, so it can reach any depth of its set
            fanout = None
        resampled_nodes = {
            strip_tag(name)
            for name in (*self._changed_sets, *self._find_changed_samples(store, fanout))
            if not is_weight_entry(name)
        }
        dirty, frontier = set(self._changed_nodes), set(self._changed_nodes)
        for hop in range(hops):
            next_nodes = set(resampled_nodes) if hop == 0 else set[bytes]()
            for dependents in _read_dependents(store, header, list(frontier)):
                next_nodes.update(dependents)
                if len(next_nodes) + len(dirty) > max_nodes:
                    return None
            frontier = next_nodes - dirty
            dirty |= next_nodes
        return dirty

    def _find_changed_samples(self, store: GraphReader, fanout: int | None) -> Iterator[bytes]:
        names = list(self._added_neighbors)
        for page in (names[start : start + _NODES_PER_READ] for start in range(0, len(names), _NODES_PER_READ)):
            samples = store.read(Query(samples=page, depth=fanout)).samples if fanout else [None] * len(page)
            for name, sample in zip(page, samples):
                if sample is None or not self._added_neighbors[name].isdisjoint(sample):
                    yield name


def _read_dependents(store: GraphReader, header: GraphHeader, nodes: list[bytes]) -> Iterator[list[bytes]]:
    for start in range(0, len(nodes), _NODES_PER_READ):
        page = nodes[start : start + _NODES_PER_READ]
        for half_edges in read_half_edges(store, get_codec(header.schema).list_set_names(page), header.directed):
            yield list(map(strip_tag, half_edges.neighbors))
