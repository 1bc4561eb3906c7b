"""The first-layer state of a stored node whose sample a new node enters, at the cost of one row and one addition.

A mean is linear up to the layer's steps. So beside a state, the cache holds its *partial sum*: the value before those
steps, with a zero message where a new member would be. It is computed from the whole sample, so no error accumulates.
Each kind has at most one side that takes such a member.
"""

import numpy as np

from sageserve_engine.cache import samples
from sageserve_engine.cache.records import UNREAD
from sageserve_engine.cache.state_tier import States, find_row
from sageserve_engine.cache.tables import Tables
from sageserve_engine.planner import visibility
from sageserve_engine.planner.overlay import NO_NODE, Overlay, find_input_row, get_enclosing_scope
from sageserve_graph_store.resolver.workspace import STORED
from sageserve_kernels.arrays import Floats, Ints, Records
from sageserve_kernels.jit import helper, inlined, kernel, prefetch
from sageserve_kernels.pair_table import find_pair

_ROWS_AHEAD = 4
_FLOATS_PER_CACHE_LINE = 16


@inlined
def find_inserted_input(
    tables: Tables, overlay: Overlay, misses: Records, scope: int, node: int, sides: Records, side_index: int
) -> int:
    """If the overlay's only change to the node is a new node that enters this side, return its input row, or else -1.

    The caller has compared the edge's score with the state's cutoff, which covers a single untimed side.
    """
    count, last, current = 0, 0, scope
    while current != STORED:
        number = overlay.last_half_edges[find_pair(overlay.keys, current, node)]
        if number:
            count += 1 + (overlay.half_edges[number - 1].previous > 0)
            last = number - 1
        current = get_enclosing_scope(overlay, current)
    half_edge, side = overlay.half_edges[last], sides[side_index]
    if count != 1 or half_edge.member < len(tables.nodes) or half_edge.side != side.number:
        return -1
    if (len(sides) > 1 or side.has_times) and not _enters_sample(tables, overlay, misses, scope, node, side, half_edge):
        return -1
    return find_input_row(overlay, scope, half_edge.member)


@helper
def _enters_sample(
    tables: Tables, overlay: Overlay, misses: Records, scope: int, node: int, side: Records, half_edge: Records
) -> bool:
    """Return False where that is not certain. The view must hide none of the node's cached sample."""
    length = samples.get_usable_length(tables, node, side.adjacency_index, side.fanout)
    if length == side.fanout:
        if half_edge.score >= samples.get_score(tables, node, side.adjacency_index, length - 1):
            return False
    elif not samples.is_complete(tables, node, side.adjacency_index, length):
        return False
    if not side.has_times:
        return True
    owner = node, visibility.get_owner_time(tables, overlay, misses, scope, node, side)
    member, time = int(np.int64(half_edge.member)), half_edge.time
    status, _ = visibility.classify_edge(tables, overlay, misses, scope, side, owner, member, time, NO_NODE)
    return owner[1] != UNREAD and status == visibility.VISIBLE


@kernel
def store_partial_sums(states: States, partials: States, cache_writes: Records, sums: Floats, scales: Floats) -> None:
    """Cache row i of `sums` beside the state of `cache_writes[i]`. `scales[i]` is a new member's weight in its mean."""
    counters = partials.counters[0]
    for index, cache_write in enumerate(cache_writes):
        row = find_row(states, cache_write.slot, cache_write.slot_generation)
        state = states.records[row]
        if row and not state.partial_row and counters.filled < counters.capacity:
            counters.filled += 1
            state.partial_row = counters.filled
        if state.partial_row:
            state.insertion_scale = scales[index]
            source, target = sums[index], partials.values[state.partial_row]
            for column in range(len(source)):
                target[column] = source[column]


@kernel
def add_messages(
    records: Records, sums: Floats, rows: Ints, messages: Floats, references: Ints, first: int, result: Floats
) -> None:
    """Set `result[i]` to the partial sum of `rows[i]`, plus the message at `messages[~references[i], first:]`."""
    width = sums.shape[1]
    for index, row in enumerate(rows):
        prefetch(records, rows[min(index + 3 * _ROWS_AHEAD, len(rows) - 1)])
        ahead = np.int64(records[rows[min(index + _ROWS_AHEAD, len(rows) - 1)]].partial_row) * width
        for column in range(ahead, ahead + width, _FLOATS_PER_CACHE_LINE):
            prefetch(sums, column)
        partial, message, out = sums[records[row].partial_row], messages[~references[index], first:], result[index]
        scale = records[row].insertion_scale
        for column in range(width):
            out[column] = partial[column] + scale * message[column]
