"""Drawing the trees that a server would have sampled, as of any time. visibility.py has the rule."""

from copy import copy
from typing import NamedTuple

import numpy as np

from sageserve_graph_store.timestamps import NO_TIME
from sageserve_kernels.arrays import Flags, Floats, Ints, Records
from sageserve_kernels.jit import kernel
from sageserve_kernels.pair_table import create_pair_table, find_pair, pack_pair
from sageserve_model_store.layers.summaries import OWN, Samples
from sageserve_tables.dataset import END_OF_TIME as END_OF_TIME
from sageserve_tables.dataset import Dataset
from sageserve_tables.row_versions import BLANK_ROW
from sageserve_training.samplers.neighbor_sets import NO_NODE, NeighborSets, build_neighbor_sets
from sageserve_training.samplers.visibility import create_views, select_sample


class TreeBatch(NamedTuple):
    levels: list[tuple[Samples, Ints]]  # from the first layer up; each with its members' positions one level down
    leaves: Ints  # nodes
    leaf_rows: Ints | None = None  # as from `Dataset.find_rows`, or None if each leaf has its latest row


class History:
    def __init__(self, data: Dataset) -> None:
        self.data = data
        edges, first_times = data.edges, data.first_times
        # When each occurrence can first be seen by a node that it does not touch.
        self.since = np.maximum(edges.times, np.maximum(first_times[edges.sources], first_times[edges.targets]))
        self.sets = build_neighbor_sets(data)
        self.weights = np.array(edges.weights)

    def replace_weights(self, weights: Floats) -> History:
        """Return a history whose samples report these weights. They are still drawn by the original ones."""
        history = copy(self)
        history.weights = weights
        return history

    def sample(
        self,
        nodes: Ints,
        times: Ints | None,
        kinds: Ints,
        sides: list[Records],
        hidden: Flags,
        sees_own_links: bool = True,
        keep: int = 0,
    ) -> TreeBatch:
        """Sample the trees of `nodes`, skipping the edges in the mask `hidden`. None or NO_TIME sees all times.

        `kinds` maps the graph's kind numbers to the model's, `sides` has a table for each layer, and `keep` is in
        microseconds.
        """
        nodes = nodes.astype(np.int64, copy=False)
        views = create_views(self.data, nodes, times, keep, sees_own_links)
        # Seeds that see the same graph have one view, identified by the first of them, and share their visits.
        view_keys = np.where(views["node"] == NO_NODE, views["time"], NO_TIME - 1 - np.arange(len(nodes)))
        _, first_seeds, view_indices = np.unique(view_keys, return_index=True, return_inverse=True)
        view_indices = first_seeds[view_indices]
        has_blank_rows = sees_own_links and bool((views["row_time"] > views["time"]).any())
        reads_latest_rows = self.data.earlier_rows is None and not has_blank_rows
        levels = []
        leaf_rows = None
        for layer in reversed(range(len(sides))):
            node_kinds = kinds[self.data.kinds[nodes]]
            weights = self.weights if sides[layer]["reads_weights"].any() else self.weights[:0]
            samples, members = _sample_level(
                self.sets, views, hidden, weights, sides[layer], nodes, node_kinds, view_indices
            )
            if layer:
                below = view_indices.repeat(np.diff(samples.offsets))
                view_indices, nodes, positions = _deduplicate_visits(below, members)
            elif reads_latest_rows:
                _, nodes, positions = _deduplicate_visits(np.zeros(len(members), np.int64), members)
            else:
                rows = self._find_leaf_rows(views, view_indices.repeat(np.diff(samples.offsets)), members)
                leaf_rows, nodes, positions = _deduplicate_visits(rows - BLANK_ROW, members)
                leaf_rows += BLANK_ROW
            levels.append((samples, positions))
        return TreeBatch(levels[::-1], nodes, leaf_rows)

    def _find_leaf_rows(self, views: Records, view_indices: Ints, nodes: Ints) -> Ints:
        """Only a seed can have a blank row. A candidate for a link that does not exist yet has its first row."""
        times, is_own = views["time"][view_indices], views["node"][view_indices] == nodes
        times = np.where(is_own, times, np.maximum(times, self.data.first_times[nodes]))
        return self.data.find_rows(nodes, times, is_own)


@kernel
def _sample_level(
    sets: NeighborSets,
    views: Records,
    hidden: Flags,
    edge_weights: Floats,
    sides: Records,
    nodes: Ints,
    kinds: Ints,
    view_indices: Ints,
) -> tuple[Samples, Ints]:
    """Return the samples of `nodes` and their members. `kinds` and `view_indices` are by node.

    `hidden` and `edge_weights` are by edge, and the second may be empty.
    """
    capacity = len(nodes)
    for visit, node in enumerate(nodes):
        for side in sides[kinds[visit]]:
            if side.fanout:
                set_index = sets.first_sets[node] + side.adjacency_index
                capacity += min(side.fanout, sets.offsets[set_index + 1] - sets.offsets[set_index])
    offsets = np.zeros(len(nodes) + 1, np.int64)
    members = np.empty(capacity, np.int64)
    side_indices, edge_values = np.empty(capacity, np.int16), np.zeros(capacity, np.float64)
    weights = np.zeros(capacity if len(edge_weights) else 0, np.float32)
    member_count = 0
    for visit, node in enumerate(nodes):
        members[member_count], side_indices[member_count] = node, OWN
        member_count += 1
        view = views[view_indices[visit]]
        for index in range(sides.shape[1]):
            side = sides[kinds[visit], index]
            if not side.fanout:
                break
            set_index = sets.first_sets[node] + side.adjacency_index
            selected = members[member_count:]  # holds positions of half-edges until their members replace them
            for rank in range(select_sample(sets, view, node, set_index, hidden, side.fanout, selected)):
                half_edge = sets.half_edges[selected[rank]]
                members[member_count] = half_edge.member
                side_indices[member_count] = index
                edge_values[member_count] = half_edge.edge_value
                if len(weights):
                    weights[member_count] = edge_weights[half_edge.edge]
                member_count += 1
        offsets[visit + 1] = member_count
    samples = Samples(kinds, offsets, side_indices[:member_count], edge_values[:member_count], weights[:member_count])
    return samples, members[:member_count]


@kernel
def _deduplicate_visits(views: Ints, nodes: Ints) -> tuple[Ints, Ints, Ints]:
    """Return the distinct (view, node) pairs as two arrays, and each input pair's index among them."""
    keys = create_pair_table(len(nodes))
    visit_indices = np.empty(len(keys), np.int32)
    distinct_views = np.empty_like(nodes)
    distinct_nodes = np.empty_like(nodes)
    positions = np.empty_like(nodes)
    count = 0
    for position, node in enumerate(nodes):
        index = find_pair(keys, views[position] + 1, node)
        if not keys[index]:
            keys[index] = pack_pair(views[position] + 1, node)
            visit_indices[index] = count
            distinct_views[count] = views[position]
            distinct_nodes[count] = node
            count += 1
        positions[position] = visit_indices[index]
    return distinct_views[:count], distinct_nodes[:count], positions
