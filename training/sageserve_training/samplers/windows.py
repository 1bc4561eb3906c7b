"""The history windows that a server would have read for a node, as of any time."""

import numpy as np

from sageserve_graph_store.schema import Schema
from sageserve_kernels.arrays import Flags, Hashes, Ints, Records
from sageserve_kernels.jit import kernel
from sageserve_model_store.aggregates.layout import get_anchor_kind
from sageserve_model_store.aggregates.windows import OWN_ANCHOR, WINDOW_LENGTH, Windows
from sageserve_model_store.schema_binding import SchemaBinding
from sageserve_tables.dataset import Dataset
from sageserve_tables.row_versions import BLANK_ROW, find_row
from sageserve_training.samplers.neighbor_sets import NeighborSets
from sageserve_training.samplers.visibility import create_views, select_earlier_edges, select_sample
from sageserve_training.training_graph import TrainingGraph, get_row_inputs

# A window with the graph's numbers: the node's kind, and the adjacency indices of its key and of the anchor's side.
_WINDOW = np.dtype([("kind", "i8"), ("key", "i8"), ("side", "i8")])


class WindowSampler:
    """A call costs O(log(degree) + WINDOW_LENGTH) for each window."""

    def __init__(self, graph: TrainingGraph, binding: SchemaBinding) -> None:
        self._data, self._sets = graph.data, graph.history.sets
        spec = self._spec = binding.model.spec
        adjacency_indices = binding.sides[0]["adjacency_index"]
        windows = [
            (
                graph.data.schema.kind_numbers[spec.kinds[window.kind].name],
                OWN_ANCHOR if window.key == OWN_ANCHOR else adjacency_indices[window.kind, window.key],
                adjacency_indices[get_anchor_kind(spec, window), window.side],
            )
            for window in spec.windows
        ]
        self._windows = np.array(windows, _WINDOW)
        self._keys = _build_key_table(graph.data, binding)
        self._row_indices = np.full(len(self._keys), -1)

    def sample(self, nodes: Ints, times: Ints, hidden_edges: Flags) -> Windows:
        """`times` are in microseconds, and NO_TIME sees all times. The nodes' own rows come first."""
        data, nodes = self._data, nodes.astype(np.int64, copy=False)
        views = create_views(data, nodes, times, self._spec.keep)
        indices, offsets, members, member_times, member_nodes, member_rows = _sample_windows(
            self._sets, views, hidden_edges, self._windows, nodes, data.kinds[nodes], self._row_indices
        )
        rows = np.append(data.find_rows(nodes, times, is_own=True), member_rows)
        inputs = get_row_inputs(data, np.append(nodes, member_nodes), rows)
        keys = self._keys[rows]
        keys[rows == BLANK_ROW] = 0
        return Windows(inputs, keys, np.arange(len(nodes)), indices, offsets, members, member_times)


def is_single_key(schema: Schema, side_number: int) -> bool:
    """Return whether the side is a node's own key column, and names at most one node."""
    relation = schema.relations[side_number // 2]
    return bool(side_number % 2 and relation.key_column and not relation.many_keys)


def _build_key_table(data: Dataset, binding: SchemaBinding) -> Hashes:
    """Return `Windows.keys` for every row of `data.row_index`. Only single-valued keys are filled."""
    edges, source_rows = data.edges, data.find_source_rows()
    table = np.zeros((len(data.row_index.times), binding.sides.shape[2]), np.uint64)
    for sides in binding.sides[0]:
        for index, side in enumerate(sides):
            if side["fanout"] and is_single_key(data.schema, side["number"]):
                is_key = (edges.relations == side["number"] // 2) & edges.from_keys
                table[source_rows[is_key], index] = data.hashes[edges.targets[is_key]]
    return table


@kernel
def _sample_windows(
    sets: NeighborSets, views: Records, hidden: Flags, windows: Records, nodes: Ints, kinds: Ints, row_indices: Ints
) -> tuple[Ints, Ints, Ints, Ints, Ints, Ints]:
    """Return the `indices`, `offsets`, `members` and `times` of Windows, and the node and the row of each member.

    Distinct members are numbered from len(nodes). `row_indices` is scratch space by row, which is -1 between calls.
    """
    indices = np.zeros((len(nodes), len(windows)), np.int64)
    offsets = np.zeros(indices.size + 2, np.int64)
    capacity = indices.size * WINDOW_LENGTH + 1
    members, times = np.empty(capacity, np.int64), np.empty(capacity, np.int64)
    member_nodes, member_rows = np.empty(capacity, np.int64), np.empty(capacity, np.int64)
    window_count, member_count, row_count = 1, 0, 0
    for seed, node in enumerate(nodes):
        view = views[seed]
        for column, window in enumerate(windows):
            if window.kind != kinds[seed]:
                continue
            selected = members[member_count:]  # holds positions of half-edges until their rows replace them
            anchor = node
            if window.key != OWN_ANCHOR:
                if not select_sample(sets, view, node, sets.first_sets[node] + window.key, hidden, 1, selected):
                    continue
                anchor = sets.half_edges[selected[0]].member
            set_index = sets.first_sets[anchor] + window.side
            length = select_earlier_edges(sets, view, anchor, set_index, hidden, WINDOW_LENGTH, selected, node)
            for rank in range(length):
                half_edge = sets.half_edges[selected[rank]]
                row = find_row(sets.rows, half_edge.member, view.time)
                if row_indices[row] < 0:
                    row_indices[row] = len(nodes) + row_count
                    member_nodes[row_count], member_rows[row_count] = half_edge.member, row
                    row_count += 1
                selected[rank], times[member_count + rank] = row_indices[row], half_edge.time
            if length:
                member_count += length
                indices[seed, column] = window_count
                window_count += 1
                offsets[window_count] = member_count
    for row in member_rows[:row_count]:
        row_indices[row] = -1
    return (
        indices,
        offsets[: window_count + 1],
        members[:member_count],
        times[:member_count],
        member_nodes[:row_count],
        member_rows[:row_count],
    )
