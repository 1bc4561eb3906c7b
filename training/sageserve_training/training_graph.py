"""A data set's graph, as each split may see it. Indexes are built on first use, and shared by tasks and samplers."""

from functools import cached_property

import numpy as np

from sageserve_graph_store.adjacency import Adjacency
from sageserve_graph_store.timestamps import NO_TIME
from sageserve_kernels.arrays import Flags, Ints
from sageserve_model_store.encoders.inputs import NodeInputs
from sageserve_tables.dataset import UNUSED, Dataset
from sageserve_training.samplers.history import History


class TrainingGraph:
    def __init__(self, data: Dataset) -> None:
        self.data = data
        self._hidden_edges: dict[int, Flags] = {}
        self._adjacencies: dict[int, Adjacency] = {}

    @cached_property
    def history(self) -> History:
        return History(self.data)

    def get_hidden_edges(self, split: int) -> Flags:
        """Return a mask of the edges with an endpoint that is held out from `split`. It must not be modified."""
        if split not in self._hidden_edges:
            self._hidden_edges[split] = mask_incident_edges(self.data, mask_held_out_nodes(self.data, split))
        return self._hidden_edges[split]

    def get_adjacency(self, split: int) -> Adjacency:
        """Return the edges that `split` may see. Requires a single untimed relation."""
        if split not in self._adjacencies:
            self._adjacencies[split] = self.data.filter_edges(~self.get_hidden_edges(split)).build_adjacency()
        return self._adjacencies[split]


def mask_held_out_nodes(data: Dataset, split: int) -> Flags:
    """Return a mask of the nodes of later splits. A timed row with no split is hidden by its time instead."""
    return np.asarray((data.split > split) & ((data.split != UNUSED) | (data.times == NO_TIME)))


def mask_incident_edges(data: Dataset, node_mask: Flags) -> Flags:
    return np.asarray(node_mask[data.edges.sources] | node_mask[data.edges.targets])


def get_node_inputs(data: Dataset, nodes: Ints, times: Ints | None = None, is_own: bool = False) -> NodeInputs:
    """Return the row that each node had as of its element of `times`, or else its latest row.

    Pass `is_own` for the examples' own nodes, and not for their neighbours. `Dataset.find_rows` has the rule.
    """
    return get_row_inputs(data, nodes, None if times is None else data.find_rows(nodes, times, is_own))


def get_row_inputs(data: Dataset, nodes: Ints, rows: Ints | None) -> NodeInputs:
    """`rows` are from `Dataset.find_rows`, or None for the latest rows."""
    if data.schema.is_dense:
        return NodeInputs(data.features[nodes], data.hashes[nodes])
    return NodeInputs(data.records.take(nodes) if rows is None else data.read_records(nodes, rows), data.hashes[nodes])
