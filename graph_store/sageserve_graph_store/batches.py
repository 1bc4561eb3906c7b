"""Nodes and edges as callers send them, in columns."""

from collections.abc import Collection, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from sageserve.errors import quote
from sageserve_graph_store.cell_table import CellTable
from sageserve_kernels.arrays import Floats, Ints, compute_offsets, get_lengths, select_runs
from sageserve_kernels.ids import Ids

_NO_FLOATS, _NO_IDS = np.empty(0, np.float32), Ids.from_list([])


class EdgeBatch(NamedTuple):
    sources: Sequence[bytes] = ()
    targets: Sequence[bytes] = ()
    weights: Sequence[float | None] = ()  # empty, or one for each edge; None keeps the stored weight
    # Each is empty, or has one entry for each edge, which is "" where none was given.
    relations: Sequence[str] = ()
    times: Sequence[str] = ()

    def list_weights(self) -> Sequence[float | None]:
        return self.weights or [None] * len(self.sources)

    def concatenate(self, others: EdgeBatch) -> EdgeBatch:
        return EdgeBatch(
            [*self.sources, *others.sources],
            [*self.targets, *others.targets],
            [*self.list_weights(), *others.list_weights()],
        )


class NodeDetails(NamedTuple):
    """A node's named values, its time and its links by relation."""

    values: Mapping[str, Any] = {}
    time: str = ""
    # Each is a relation, neighbours, and their weights and times, either of which may be empty.
    links: Sequence[tuple[str, Sequence[bytes], Sequence[float], Sequence[str]]] = ()


NO_DETAILS = NodeDetails()


class NodeBatch(NamedTuple):
    """Node i has `features[feature_offsets[i]:feature_offsets[i + 1]]`, and so on. Any run may be empty."""

    ids: Ids
    feature_offsets: Ints
    features: Floats
    neighbor_offsets: Ints
    neighbors: Ids
    weight_offsets: Ints
    weights: Floats
    details: Collection[NodeDetails] = ()  # empty, or for each node in order
    cells: CellTable | None = None  # all of `details` again, for kernels

    @classmethod
    def from_lists(
        cls,
        ids: list[bytes],
        features: Floats | None = None,
        neighbors: list[list[bytes]] | None = None,
        weights: Floats | None = None,
    ) -> NodeBatch:
        """`weights` are those of all the neighbours, concatenated."""
        zero_offsets = np.zeros(len(ids) + 1, np.int64)
        neighbor_offsets = compute_offsets(get_lengths(neighbors)) if neighbors else zero_offsets
        return cls(
            Ids.from_list(ids),
            zero_offsets if features is None else np.arange(len(ids) + 1) * features.shape[1],
            _NO_FLOATS if features is None else np.ascontiguousarray(features, np.float32).ravel(),
            neighbor_offsets,
            Ids.from_list([neighbor for listed in neighbors for neighbor in listed]) if neighbors else _NO_IDS,
            zero_offsets if weights is None else neighbor_offsets,
            _NO_FLOATS if weights is None else weights,
        )

    @property
    def size(self) -> int:
        return len(self.ids.starts)

    def take(self, nodes: Ints) -> NodeBatch:
        feature_offsets = compute_offsets(self.feature_offsets[nodes + 1] - self.feature_offsets[nodes])
        width = max(1, int(np.diff(self.feature_offsets).max()))
        rows = self.feature_offsets[nodes][np.diff(feature_offsets) > 0] // width
        neighbor_offsets, neighbors = select_runs(self.neighbor_offsets, nodes)
        weight_offsets, weights = select_runs(self.weight_offsets, nodes)
        return NodeBatch(
            self.ids.take(nodes),
            feature_offsets,
            self.features.reshape(-1, width)[rows].ravel(),
            neighbor_offsets,
            self.neighbors.take(neighbors),
            weight_offsets,
            self.weights[weights],
        )

    def append_stored_ids(self, ids: list[bytes]) -> NodeBatch:
        """Return these nodes, followed by bare ids."""

        def extend_offsets(offsets: Ints) -> Ints:
            return np.append(offsets, np.full(len(ids), offsets[-1]))

        return self._replace(
            ids=self.ids.concatenate(Ids.from_list(ids)),
            feature_offsets=extend_offsets(self.feature_offsets),
            neighbor_offsets=extend_offsets(self.neighbor_offsets),
            weight_offsets=extend_offsets(self.weight_offsets),
            details=[*self.details, *[NO_DETAILS] * len(ids)] if self.details else (),
            cells=None,
        )

    def describe(self, field: str, index: int) -> str:
        return f"{field}[{index}] ({quote(self.ids.get(index))})"


NO_NODES, NO_EDGES = NodeBatch.from_lists([]), EdgeBatch()
