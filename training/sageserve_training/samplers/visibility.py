"""Selecting a sample from a neighbour set, as a seed x sees it as of a time T.

With tx the time of x's row, `to` the time of an edge's other endpoint, and all comparisons in microseconds:

- An edge that does not touch x is visible if its time and both endpoints' times are earlier than T.
- An edge that touches x is visible if its time and `to` are earlier than T, or if it is one of x's own links: a key of
  x with to <= tx, or an edge that is no key, has the time tx, and has to < tx.
- With `keep`, an edge other than x's own links is hidden if its time is earlier than T - keep. An untimed edge has the
  later of its endpoints' times, if any.
"""

import numpy as np

from sageserve_graph_store.timestamps import NO_TIME
from sageserve_kernels.arrays import Flags, Ints, Records
from sageserve_kernels.jit import inlined
from sageserve_tables.dataset import END_OF_TIME, Dataset
from sageserve_tables.row_versions import BLANK_ROW, find_row
from sageserve_training.samplers.neighbor_sets import NO_NODE, NeighborSets

# What one seed sees.
VIEW = np.dtype(
    [
        ("time", "i8"),  # T
        ("min_time", "i8"),  # T - keep, or NO_TIME
        ("node", "i8"),  # x, or NO_NODE if x sees the same edges as any other node does at T
        ("row", "i8"),  # x's row, or its first one if T is earlier than that
        ("row_time", "i8"),  # tx
    ],
    align=True,
)


def create_views(data: Dataset, nodes: Ints, times: Ints | None, keep: int, sees_own_links: bool = True) -> Records:
    """Return the VIEW of each of `nodes`. A time of None or NO_TIME sees all times, and `keep` back from the clock.

    Without `sees_own_links`, the rule for edges that do not touch x applies to all edges.
    """
    times = np.full(len(nodes), END_OF_TIME) if times is None else np.where(times == NO_TIME, END_OF_TIME, times)
    views = np.empty(len(nodes), VIEW)
    views["time"] = times
    views["min_time"] = np.where(times == END_OF_TIME, data.newest_time + 1, times) - keep if keep else NO_TIME
    rows = data.find_rows(nodes, times, is_own=sees_own_links)
    views["row"] = rows = np.where(rows == BLANK_ROW, data.row_index.offsets[nodes], rows)
    views["row_time"] = row_times = data.row_index.times[rows]
    has_exceptions = (row_times >= views["time"]) | ((row_times != NO_TIME) & (keep > 0))
    views["node"] = np.where(has_exceptions & sees_own_links, nodes, NO_NODE)
    return views


@inlined
def select_sample(
    sets: NeighborSets, view: Records, owner: int, set_index: int, hidden: Flags, fanout: int, selected: Ints
) -> int:
    """Write the positions of the first `fanout` visible half-edges to `selected`, and return their number.

    `set_index` is one of the sets of the node `owner`, and `hidden` is a mask of edges to skip.
    """
    length = select_earlier_edges(sets, view, owner, set_index, hidden, fanout, selected, NO_NODE)
    if view.node == NO_NODE:
        return length
    low = sets.own_offsets[view.row]
    high = end = sets.own_offsets[view.row + 1]
    while low < high:
        middle = (low + high) // 2
        if sets.own_entries[middle].set_index < set_index:
            low = middle + 1
        else:
            high = middle
    for index in range(low, end):
        entry = sets.own_entries[index]
        if entry.set_index != set_index or (length == fanout and entry.position > selected[length - 1]):
            break
        if not hidden[sets.half_edges[entry.position].edge] and _is_visible_to_seed(sets, view, owner, entry):
            length = _insert_position(selected, length, fanout, entry.position)
    return length


@inlined
def select_earlier_edges(
    sets: NeighborSets,
    view: Records,
    owner: int,
    set_index: int,
    hidden: Flags,
    fanout: int,
    selected: Ints,
    excluded_member: int,
) -> int:
    """As `select_sample`, but with no exception for own links, and without `excluded_member`, which can be NO_NODE.

    The seed as a member counts with its own time. So a history window is this with the seed as `excluded_member`.
    """
    time = view.time
    if owner != view.node and sets.rows.times[sets.rows.offsets[owner]] >= time:
        return 0
    position = sets.offsets[set_index]
    high = end = sets.offsets[set_index + 1]
    while position < high:
        middle = (position + high) // 2
        if sets.half_edges[middle].min_since < time:
            high = middle
        else:
            position = middle + 1
    may_overestimate_times = view.min_time != NO_TIME and len(sets.rows.times) > len(sets.hashes)
    length = 0
    while position < end and length < fanout:
        half_edge = sets.half_edges[position]
        if half_edge.until < time:
            position = half_edge.next_later_until
        elif half_edge.time < view.min_time:
            position = half_edge.next_later_time
        else:
            if not (
                half_edge.since >= time
                or hidden[half_edge.edge]
                or half_edge.member == excluded_member
                or (half_edge.until == time and _is_replaced_by_seed(sets, view, owner, half_edge))
                or (may_overestimate_times and _has_expired_endpoints(sets, view, owner, half_edge))
            ):
                selected[length] = position
                length += 1
            position += 1
    return length


@inlined
def _get_node_time(sets: NeighborSets, view: Records, node: int) -> int:
    return int(view.row_time if node == view.node else sets.rows.times[find_row(sets.rows, node, view.time)])


@inlined
def _is_replaced_by_seed(sets: NeighborSets, view: Records, owner: int, half_edge: Records) -> bool:
    """For a half-edge that ends exactly at T: whether the seed's own row, which is visible already, ends it."""
    if view.row_time != view.time or (view.node != owner and view.node != half_edge.member):
        return False
    return bool(sets.key_sources[half_edge.edge] == NO_NODE or sets.key_sources[half_edge.edge] == view.node)


@inlined
def _has_expired_endpoints(sets: NeighborSets, view: Records, owner: int, half_edge: Records) -> bool:
    """For an untimed edge, whose `time` is of its endpoints' latest rows: apply `keep` to the rows that held at T."""
    if sets.edge_times[half_edge.edge] != NO_TIME:
        return False
    time = max(_get_node_time(sets, view, owner), _get_node_time(sets, view, half_edge.member))
    return bool(NO_TIME < time < view.min_time)


@inlined
def _is_visible_to_seed(sets: NeighborSets, view: Records, owner: int, entry: Records) -> bool:
    half_edge = sets.half_edges[entry.position]
    if half_edge.until < view.time:
        return False
    other_time = _get_node_time(sets, view, half_edge.member if owner == view.node else owner)
    if entry.is_link and view.row_time <= view.time and view.row_time < half_edge.until:
        is_key = sets.key_sources[half_edge.edge] != NO_NODE
        if other_time < view.row_time or (is_key and other_time == view.row_time):
            return True
    # Otherwise it is an exception only if the seed's own time is all that hides it.
    return bool(
        half_edge.since >= view.time
        and max(sets.edge_times[half_edge.edge], other_time) < view.time
        and half_edge.time >= view.min_time
        and not (half_edge.until == view.time and _is_replaced_by_seed(sets, view, owner, half_edge))
    )


@inlined
def _insert_position(selected: Ints, length: int, fanout: int, position: int) -> int:
    """Insert `position` into the ascending `selected[:length]` unless it is there, and return the new length."""
    index = length
    while index > 0 and selected[index - 1] > position:
        index -= 1
    if index > 0 and selected[index - 1] == position:
        return length
    length = min(length + 1, fanout)
    for later in range(length - 1, index, -1):
        selected[later] = selected[later - 1]
    selected[index] = position
    return length
