"""The net effect of the log since one version. Applied to a concurrent scan, it gives one exact version."""

from sageserve.errors import UnavailableError
from sageserve_graph_store.change_log import Entry
from sageserve_graph_store.store import GraphStore, Pair
from sageserve_kernels.arrays import Floats


class NetChanges:
    def __init__(self, store: GraphStore) -> None:
        self._store = store
        self.first = self.head = store.ensure_applied()
        self._directed = store.read_header().directed
        self.nodes: dict[bytes, Floats] = {}
        self._removed_at: dict[bytes, int] = {}
        self._edges: dict[Pair, tuple[int, float | None]] = {}  # when it was last set, and its weight unless removed

    def follow(self) -> None:
        """Apply the entries up to now. Call it often, since the log's retention is limited."""
        goal = None
        while goal is None or self.head.sequence < goal.sequence:
            newest, entries = self._store.log_after(self.head.sequence)
            goal = goal or newest
            for entry in entries:
                if entry.previous == self.head and entry.head.graph_uid == self.head.graph_uid:
                    self._take(entry)
            if self.head != (entries[-1].head if entries else newest):
                raise UnavailableError(
                    "The graph was replaced, repaired or given a new schema meanwhile, or changed faster than its "
                    "log could be followed. Run this again."
                )

    def has_node_change(self, node: bytes) -> bool:
        return node in self.nodes or node in self._removed_at

    def has_edge_change(self, source: bytes, target: bytes) -> bool:
        """Of an undirected edge, the source is the lower id."""
        return source in self._removed_at or target in self._removed_at or (source, target) in self._edges

    def edges(self) -> list[tuple[bytes, bytes, float]]:
        """Those that were set and are still there. Within an entry, removals come first."""
        return [
            (*pair, weight)
            for pair, (sequence, weight) in self._edges.items()
            if weight is not None and all(self._removed_at.get(end, 0) <= sequence for end in pair)
        ]

    def _take(self, entry: Entry) -> None:
        change = entry.change
        sequence = entry.head.sequence
        for node in change.removed_nodes.tolist():
            self._removed_at[change.ids[node]] = sequence
            self.nodes.pop(change.ids[node], None)
        for node, features in zip(change.nodes.tolist(), change.features):
            self.nodes[change.ids[node]] = features
        removals = ((edge, None) for edge in change.removed_edges.tolist())
        for ends, weight in [*removals, *zip(change.edges.tolist(), change.weights.tolist())]:
            source, target = (change.ids[end] for end in ends)
            pair = (source, target) if self._directed or source < target else (target, source)
            self._edges[pair] = sequence, weight
        self.head = entry.head
