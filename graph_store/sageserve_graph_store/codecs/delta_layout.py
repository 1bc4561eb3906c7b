"""From a delta to the arrays of a log entry, which refer to a list of distinct names. Both codecs use it."""

from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from sageserve_graph_store.set_names import EDGE_MARKER, WEIGHT_MARKER
from sageserve_graph_store.timestamps import NO_TIME
from sageserve_kernels.arrays import Flags, Floats, Ints, Records
from sageserve_kernels.jit import inlined, kernel
from sageserve_kernels.pair_table import create_pair_table, find_pair, pack_pair

if TYPE_CHECKING:
    from sageserve_graph_store.resolver.resolve import Delta

_TO_WEIGHT_TAG = (WEIGHT_MARKER - EDGE_MARKER) << 8


class DeltaLayout(NamedTuple):
    # Name i is the delta's node `nodes[i]`, under a tag that begins with the two bytes `tags[i]`, or with 0 untagged.
    nodes: Ints
    tags: Ints
    # The rest are as in a `Change`, in which a timed edge whose weight is not 1 is followed by its weight entry.
    removed_nodes: Ints
    removed_edges: Ints
    written_nodes: Ints
    created: Flags
    starts: Ints  # of the written nodes' values, as in the delta
    ends: Ints
    edges: Ints
    weights: Floats
    times: Ints


def lay_out_delta(delta: Delta, tags: Ints) -> DeltaLayout:
    """`tags` is (relation_count, 2): the first two bytes of a tag at a relation's source and at its target, or 0."""
    return DeltaLayout(*_lay_out_delta(delta.nodes, delta.edges, tags))


class _Names(NamedTuple):
    length: Ints  # one value
    keys: Ints  # a pair table of (1 + tag, node)
    indices: Ints  # parallel to `keys`
    nodes: Ints
    tags: Ints


@inlined
def _intern(names: _Names, tag: int, node: int) -> int:
    entry = find_pair(names.keys, tag + 1, node)
    if not names.keys[entry]:
        names.keys[entry] = pack_pair(tag + 1, node)
        names.indices[entry] = index = names.length[0]
        names.nodes[index], names.tags[index] = node, tag
        names.length[0] += 1
    return int(names.indices[entry])


@kernel
def _lay_out_delta(
    nodes: Records, edges: Records, tags: Ints
) -> tuple[Ints, Ints, Ints, Ints, Ints, Flags, Ints, Ints, Ints, Floats, Ints]:
    capacity = len(nodes) + 4 * len(edges)
    keys = create_pair_table(capacity)
    names = _Names(
        np.zeros(1, np.int64),
        keys,
        np.empty(len(keys), np.int64),
        np.empty(capacity, np.int64),
        np.empty(capacity, np.int64),
    )
    removed, written = np.empty(len(nodes), np.int64), np.empty(len(nodes), np.int64)
    starts, ends, created = (
        np.empty(len(nodes), np.int64),
        np.empty(len(nodes), np.int64),
        np.empty(len(nodes), np.bool_),
    )
    removed_count = count = 0
    for node in nodes:
        if node.existed and node.is_reset:
            removed[removed_count] = _intern(names, 0, node.node)
            removed_count += 1
        if node.exists:
            written[count], created[count] = _intern(names, 0, node.node), node.is_reset
            starts[count], ends[count] = node.start, node.end
            count += 1

    added, deleted = np.empty((2 * len(edges), 2), np.int64), np.empty((2 * len(edges), 2), np.int64)
    weights, times = np.empty(2 * len(edges), np.float32), np.empty(2 * len(edges), np.int64)
    added_count = deleted_count = 0
    for edge in edges:
        has_weight_entry = edge.exists and edge.time != NO_TIME and edge.weight != 1
        had_weight_entry = edge.existed and edge.old_time != NO_TIME and edge.old_weight != 1
        for is_weight_entry in range(1 + (has_weight_entry or had_weight_entry)):
            source = _intern(names, tags[edge.relation, 0] + is_weight_entry * _TO_WEIGHT_TAG, edge.source)
            target = _intern(names, tags[edge.relation, 1] + is_weight_entry * _TO_WEIGHT_TAG, edge.target)
            if has_weight_entry if is_weight_entry else edge.exists:
                added[added_count, 0], added[added_count, 1] = source, target
                weights[added_count], times[added_count] = edge.weight, edge.time
                added_count += 1
            else:
                deleted[deleted_count, 0], deleted[deleted_count, 1] = source, target
                deleted_count += 1
    return (
        *(
            names.nodes[: names.length[0]],
            names.tags[: names.length[0]],
            removed[:removed_count],
            deleted[:deleted_count],
        ),
        *(written[:count], created[:count], starts[:count], ends[:count]),
        *(added[:added_count], weights[:added_count], times[:added_count]),
    )
