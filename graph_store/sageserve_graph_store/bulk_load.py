"""Batches of a graph that no reader can see yet, which a store writes with no validation and no log.

An edge's two half-edges may be in different batches. So each adjacency set can be written at once, which costs a store
far less than adding to it edge by edge.
"""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from sageserve_graph_store.change_log import Change, HalfEdges, Head
from sageserve_graph_store.clock import NO_CLOCK, ClockState
from sageserve_graph_store.set_names import WEIGHT_MARKER
from sageserve_kernels.arrays import Flags, Ints
from sageserve_kernels.ids import Ids

NO_NODES = np.empty(0, np.int64)
NO_ENDS = HalfEdges(NO_NODES, NO_NODES, NO_NODES)


@dataclass(frozen=True, eq=False)
class BulkLoadBatch:
    """No node or half-edge may be in two batches, and nodes come before their half-edges."""

    ids: list[bytes]  # `nodes` and `ends` hold indices into this
    nodes: Ints
    rows: list[bytes]  # each node's features or record
    ends: HalfEdges
    weighted: bool = False
    clock_state: ClockState = NO_CLOCK  # of the whole graph, so the same in every batch

    @classmethod
    def from_change(cls, change: Change, directed: bool, clock_state: ClockState = NO_CLOCK) -> BulkLoadBatch:
        """What a change upserts."""
        weighted = bool((change.weights != 1).any())
        return cls(
            change.ids, change.nodes, change.list_rows(), change.list_added_half_edges(directed), weighted, clock_state
        )

    @cached_property
    def spans(self) -> Ids:
        return Ids.from_list(self.ids)

    def mask_counted_half_edges(self) -> Flags:
        """Return a mask that excludes weight entries."""
        return np.asarray(self.spans.buffer[self.spans.starts[self.ends.owners]] != WEIGHT_MARKER)

    def update_head(self, head: Head) -> Head:
        return head._replace(
            node_count=head.node_count + len(self.nodes),
            weighted=head.weighted or self.weighted,
            clock=self.clock_state.clock,
            future_time=self.clock_state.future_time,
        )
