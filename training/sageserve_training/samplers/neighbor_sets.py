"""Every occurrence of every edge, in the sorted sets that a store would keep, with the times at which it is visible."""

from typing import NamedTuple

import numpy as np

from sageserve_graph_store import sampling_priority
from sageserve_graph_store.timestamps import NO_TIME
from sageserve_kernels.arrays import Hashes, Ints, Records, compute_offsets
from sageserve_kernels.jit import kernel
from sageserve_tables.dataset import END_OF_TIME, Dataset
from sageserve_tables.row_versions import RowIndex, find_rows

NO_NODE = -1

# One occurrence of an edge, in the set of one endpoint, its owner. It can be seen at time t if since < t <= until.
# Times are in microseconds, and positions are indices into the array of all half-edges.
HALF_EDGE = np.dtype(
    [
        ("score", "i8"),
        ("edge_value", "f8"),
        ("since", "i8"),  # the later of its edge's time and its member's first time
        ("until", "i8"),  # when the pair occurs again, or a newer row replaces the key
        ("min_since", "i8"),  # over this half-edge and those before it in its set, for a binary search
        ("time", "i8"),  # that `keep` applies to: its edge's, or else its endpoints' latest, or else END_OF_TIME
        ("member", "i4"),
        ("edge", "i4"),  # the occurrence, in the data set
        ("next_later_until", "i4"),  # the next position in the set with a greater `until`, or the set's end
        ("next_later_time", "i4"),  # the same for `time`
    ],
    align=True,
)

# A half-edge that the node of a row may see although other nodes cannot: it can be one of the row's own links, or it
# has that node as its member and is earlier than the node's first row.
OWN_ENTRY = np.dtype([("set_index", "i8"), ("position", "i4"), ("is_link", "?")], align=True)


class NeighborSets(NamedTuple):
    """Node v has the set `first_sets[v] + adjacency_index` for each side of its kind, sorted by score."""

    first_sets: Ints
    offsets: Ints
    half_edges: Records
    hashes: Hashes  # by node
    edge_times: Ints  # by edge
    key_sources: np.ndarray  # int32, by edge: the node whose key it is, or NO_NODE
    rows: RowIndex
    own_offsets: Ints  # by row
    own_entries: Records  # sorted by row and then by position


def build_neighbor_sets(data: Dataset) -> NeighborSets:
    edges, schema = data.edges, data.schema
    adjacency_indices = np.full(2 * len(schema.relations), -1)
    for sides in schema.sides_by_kind:
        adjacency_indices[[side.number for side in sides]] = range(len(sides))
    source_sides = np.array([schema.get_source_side(relation) for relation in range(len(schema.relations))], np.int64)
    half_edge_sides = adjacency_indices[np.concatenate([2 * edges.relations, source_sides[edges.relations]])]
    sampled = np.flatnonzero(half_edge_sides >= 0)
    occurrences = sampled % max(1, len(edges))
    owners = np.concatenate([edges.targets, edges.sources], dtype=np.int64)[sampled]
    members = np.concatenate([edges.sources, edges.targets], dtype=np.int64)[sampled]
    first_sets = compute_offsets(np.array(list(map(len, schema.sides_by_kind)))[data.kinds])
    sets = first_sets[owners] + half_edge_sides[sampled]

    hashes = (data.hashes[owners], data.hashes[members])
    times = edges.times[occurrences]
    scores = sampling_priority.compute_edge_scores(*hashes, edges.weights[occurrences], times, schema.half_life)
    order = np.lexsort((hashes[1], scores, sets))
    table = np.empty(len(order), HALF_EDGE)
    table["score"] = scores[order]
    table["edge_value"] = sampling_priority.decode_scores(scores, *hashes, times, schema.half_life)[order]
    del hashes, scores, sampled, half_edge_sides
    table["edge"] = occurrences = occurrences[order]
    table["member"] = members = members[order]
    owners, times, sets = owners[order], times[order], sets[order]
    table["since"] = np.maximum(times, data.first_times[members])
    table["until"] = _compute_end_times(data)[occurrences]
    table["time"] = np.where(times == NO_TIME, np.maximum(data.times[owners], data.times[members]), times)
    table["time"][table["time"] == NO_TIME] = END_OF_TIME
    offsets = compute_offsets(np.bincount(sets, minlength=first_sets[-1]))
    _fill_search_fields(offsets, table)
    key_sources = np.where(edges.from_keys, edges.sources, NO_NODE).astype(np.int32)
    own_index = _index_own_entries(data, table, sets, owners, times, key_sources[occurrences])
    return NeighborSets(
        first_sets, offsets, table, data.hashes, np.array(edges.times), key_sources, data.row_index, *own_index
    )


def _compute_end_times(data: Dataset) -> Ints:
    """Return, for each occurrence, when its pair occurs again or its key is replaced, or END_OF_TIME."""
    edges, end_times = data.edges, data.compute_key_end_times()
    order = np.lexsort((edges.times, edges.targets, edges.sources, edges.relations))
    is_repeated = np.ones(max(0, len(order) - 1), np.bool_)
    for column in edges.relations, edges.sources, edges.targets:
        is_repeated &= column[order[1:]] == column[order[:-1]]
    repeated = order[:-1][is_repeated]
    end_times[repeated] = np.minimum(end_times[repeated], edges.times[order[1:][is_repeated]])
    return end_times


def _index_own_entries(
    data: Dataset, table: Records, sets: Ints, owners: Ints, times: Ints, key_sources: np.ndarray
) -> tuple[Ints, Records]:
    """Return `own_offsets` and `own_entries`. The arguments after `data` are by half-edge."""
    index = data.row_index
    parts = []
    for endpoints, is_member in (owners, False), (table["member"], True):
        positions = np.flatnonzero(data.times[endpoints] != NO_TIME)
        nodes, edge_times = endpoints[positions].astype(np.int64), times[positions]
        rows = find_rows(index, nodes, edge_times + 1)
        sources = key_sources[positions]
        is_link = (sources == nodes) | ((sources == NO_NODE) & (index.times[rows] == edge_times))
        is_entry = is_link | (is_member & (edge_times < data.first_times[nodes]))
        parts.append((rows[is_entry], positions[is_entry], is_link[is_entry]))
    rows, positions, is_link = (np.concatenate(columns) for columns in zip(*parts))
    order = np.argsort(rows * len(table) + positions)
    entries = np.empty(len(order), OWN_ENTRY)
    entries["position"] = positions = positions[order]
    entries["set_index"], entries["is_link"] = sets[positions], is_link[order]
    return compute_offsets(np.bincount(rows, minlength=len(index.times))), entries


@kernel
def _fill_search_fields(offsets: Ints, table: Records) -> None:
    """Fill `min_since`, `next_later_until` and `next_later_time` of the half-edges in `table`, in linear time."""
    for set_index in range(len(offsets) - 1):
        start, end = offsets[set_index], offsets[set_index + 1]
        min_since = END_OF_TIME
        for position in range(start, end):
            min_since = min(min_since, table[position].since)
            table[position].min_since = min_since
        for position in range(end - 1, start - 1, -1):
            half_edge = table[position]
            successor = position + 1
            while successor < end and table[successor].until <= half_edge.until:
                successor = table[successor].next_later_until
            half_edge.next_later_until = successor
            successor = position + 1
            while successor < end and table[successor].time <= half_edge.time:
                successor = table[successor].next_later_time
            half_edge.next_later_time = successor
