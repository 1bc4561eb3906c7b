"""An in-memory graph: immutable CSR arrays, with an overlay of later changes."""

from functools import cached_property
from typing import NamedTuple

import numpy as np

from sageserve_graph_store import sampling_priority
from sageserve_graph_store.adjacency import Adjacency
from sageserve_graph_store.bulk_load import BulkLoadBatch
from sageserve_graph_store.change_log import Change
from sageserve_graph_store.set_names import is_weight_entry, strip_tag
from sageserve_kernels.arrays import Floats, Hashes


class GraphArrays(NamedTuple):
    ids: list[bytes]
    hashes: Hashes
    features: Floats
    adjacency: Adjacency


NO_ARRAYS = GraphArrays(
    [],
    np.empty(0, np.uint64),
    np.empty((0, 0), np.float32),
    Adjacency(np.zeros(1, np.int64), np.empty(0, np.int32), np.empty(0, np.float32)),
)


class MemoryGraph:
    def __init__(self, arrays: GraphArrays, directed: bool) -> None:
        self._arrays = arrays
        self._directed = directed
        self.half_edge_count = len(arrays.adjacency.neighbors)
        self._rows = dict(zip(arrays.ids, range(len(arrays.ids))))
        # For each node, its row in the arrays, or its updated features.
        self.nodes: dict[bytes, int | bytes] = dict(self._rows.items())
        # For each node whose edges have changed, the score of every neighbour.
        self._modified_scores: dict[bytes, dict[bytes, int]] = {}
        self._sorted_neighbors: dict[bytes, list[bytes]] = {}

    def get_features(self, node: bytes) -> bytes | None:
        row_or_features = self.nodes.get(node)
        return self._arrays.features[row_or_features].tobytes() if isinstance(row_or_features, int) else row_or_features

    def get_neighbors(self, node: bytes, ranks: slice) -> list[bytes]:
        """Return the node's incoming neighbours at `ranks`, in priority order."""
        if (scores := self._modified_scores.get(node)) is None:
            rows = self._arrays.adjacency.neighbors[self._get_neighbor_slice(node)][ranks]
            return list(map(self._arrays.ids.__getitem__, rows.tolist()))
        if node not in self._sorted_neighbors:
            self._sorted_neighbors[node] = sorted(scores, key=lambda neighbor: (scores[neighbor], neighbor))
        return self._sorted_neighbors[node][ranks]

    def get_scores(self, node: bytes, ranks: slice) -> list[int]:
        if (scores := self._modified_scores.get(node)) is not None:
            return [scores[neighbor] for neighbor in self.get_neighbors(node, ranks)]
        _, hashes, _, adjacency = self._arrays
        span = self._get_neighbor_slice(node)
        if not len(rows := adjacency.neighbors[span][ranks]):
            return []
        weights = adjacency.weights[span][ranks] if len(adjacency.weights) else np.ones(len(rows), np.float32)
        return list(
            sampling_priority.compute_scores(
                np.full(len(rows), hashes[self._rows[node]]), hashes[rows], weights
            ).tolist()
        )

    def get_degree(self, node: bytes) -> int:
        if (scores := self._modified_scores.get(node)) is not None:
            return len(scores)
        span = self._get_neighbor_slice(node)
        return int(span.stop - span.start)

    def get_score(self, node: bytes, neighbor: bytes) -> int | None:
        return self._load_mutable_scores(node).get(neighbor) if strip_tag(node) in self.nodes else None

    def get_dependents(self, node: bytes) -> list[bytes]:
        """Return the nodes that have `node` as an incoming neighbour, sorted by id."""
        return sorted(self._dependents.get(node, ()) if self._directed else self._load_mutable_scores(node))

    def apply(self, change: Change) -> None:
        ids = change.ids
        for node in change.removed_nodes.tolist():
            self._remove_node(ids[node])
        nodes, neighbors, _ = (column.tolist() for column in change.list_removed_half_edges(self._directed))
        for node, neighbor in zip(nodes, neighbors):
            self.set_half_edge(ids[node], ids[neighbor], None)
        self.upsert(BulkLoadBatch.from_change(change, self._directed))

    def upsert(self, batch: BulkLoadBatch) -> None:
        ids = batch.ids
        for node, row in zip(batch.nodes.tolist(), batch.rows):
            self.nodes[ids[node]] = row
        for node, neighbor, score in zip(*(column.tolist() for column in batch.ends)):
            self.set_half_edge(ids[node], ids[neighbor], score)

    def set_half_edge(self, node: bytes, neighbor: bytes, score: int | None) -> None:
        """Insert or update a half-edge, or remove it if `score` is None."""
        if strip_tag(node) not in self.nodes and node not in self._modified_scores:
            return
        dependents = self._dependents.setdefault(neighbor, set()) if self._directed else set()
        scores = self._load_mutable_scores(node)
        previous_degree = len(scores)
        if score is None:
            scores.pop(neighbor, None)
            dependents.discard(node)
        else:
            scores[neighbor] = score
            dependents.add(node)
        if not is_weight_entry(node):
            self.half_edge_count += len(scores) - previous_degree
        self._sorted_neighbors.pop(node, None)

    def _remove_node(self, node: bytes) -> None:
        for dependent in self.get_dependents(node):
            self.set_half_edge(dependent, node, None)
        for neighbor in list(self._load_mutable_scores(node)):
            self.set_half_edge(node, neighbor, None)
        for table in self.nodes, self._rows, self._modified_scores, self._sorted_neighbors:
            table.pop(node, None)

    def _load_mutable_scores(self, node: bytes) -> dict[bytes, int]:
        if node not in self._modified_scores:
            all_ranks = slice(None)
            self._modified_scores[node] = dict(
                zip(self.get_neighbors(node, all_ranks), self.get_scores(node, all_ranks))
            )
        return self._modified_scores[node]

    def _get_neighbor_slice(self, node: bytes) -> slice:
        """Return the node's range in `adjacency.neighbors`."""
        row = self._rows.get(node)
        offsets = self._arrays.adjacency.offsets
        return slice(offsets[row], offsets[row + 1]) if isinstance(row, int) else slice(0, 0)

    @cached_property
    def _dependents(self) -> dict[bytes, set[bytes]]:
        """The reverse adjacency. It is built lazily, since sampling never needs it."""
        dependents: dict[bytes, set[bytes]] = {}
        for node in self.nodes:
            for neighbor in self.get_neighbors(node, slice(None)):
                dependents.setdefault(neighbor, set()).add(node)
        return dependents
