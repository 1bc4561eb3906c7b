"""Finding, writing and removing edges in the resolver's workspace."""

import numpy as np

from sageserve_graph_store.mutation_types import ADD_WEIGHT, ADD_WEIGHT_IF_NEWER
from sageserve_graph_store.resolver.workspace import (
    ABSENT,
    PRESENT,
    READ_EDGE,
    READ_SIDE,
    SHARED,
    UNKNOWN,
    Workspace,
    advance_tick,
    begin_edge_change,
    get_reset_tick,
    request_read,
    update_clock,
)
from sageserve_graph_store.timestamps import NO_TIME
from sageserve_kernels.arrays import Records
from sageserve_kernels.jit import helper, inlined
from sageserve_kernels.pair_table import find_pair, pack_pair

_NAME_BITS = 28  # so that two names and a relation fit in one key
_MAX_WEIGHT = np.finfo(np.float32).max


@inlined
def find_edge(workspace: Workspace, relation: int, source: int, target: int) -> int:
    """Return the edge's index. An edge that was not named before is appended, with the status UNKNOWN."""
    if workspace.relations[relation].symmetric and target < source:
        source, target = target, source
    key = (int(np.int64(relation + 1)) << _NAME_BITS | source) << _NAME_BITS | target
    high, low = key >> 32, key & 0xFFFFFFFF
    entry = find_pair(workspace.edge_keys, high, low)
    if not workspace.edge_keys[entry]:
        counters = workspace.counters[0]
        workspace.edge_keys[entry] = pack_pair(high, low)
        workspace.edge_indices[entry] = counters.edge_count
        edge = workspace.edges[counters.edge_count]
        counters.edge_count += 1
        edge.relation, edge.source, edge.target = relation, source, target
    return int(workspace.edge_indices[entry])


@inlined
def set_edge(workspace: Workspace, index: int, status: int, weight: float | np.float32, time: int) -> None:
    edge = workspace.edges[index]
    edge.status, edge.weight, edge.time = status, weight, time
    if status == PRESENT and not edge.is_in_out_list:
        source = workspace.nodes[edge.source]
        edge.next_out, source.first_out, edge.is_in_out_list = source.first_out, index + 1, True
    if status == PRESENT and not edge.is_in_in_list:
        target = workspace.nodes[edge.target]
        edge.next_in, target.first_in, edge.is_in_in_list = target.first_in, index + 1, True


@inlined
def _get_status(workspace: Workspace, index: int, must_read: bool) -> int:
    edge = workspace.edges[index]
    if edge.tick < get_reset_tick(workspace, edge):
        return ABSENT
    if edge.status == UNKNOWN and must_read and not edge.is_requested:
        edge.is_requested = True
        request_read(workspace, READ_EDGE, edge.source, edge.target, edge.relation)
    return int(edge.status)


@inlined
def _write_edge(workspace: Workspace, index: int, status: int, weight: float | np.float32, time: int) -> None:
    begin_edge_change(workspace, index)
    set_edge(workspace, index, status, weight, time)
    workspace.edges[index].tick = advance_tick(workspace)


@inlined
def take_default_time(workspace: Workspace) -> int:
    workspace.counters[0].uses_clock = workspace.counters[0].as_of == NO_TIME
    return int(workspace.counters[0].default_time)


@inlined
def upsert_edge(
    workspace: Workspace, group: Records, outcome: Records, index: int, weight: float | np.float32, time: int
) -> None:
    """`weight` is 0 and `time` is NO_TIME where none was given. Both endpoints exist."""
    counters, edge = workspace.counters[0], workspace.edges[index]
    is_timed, accumulates = workspace.relations[edge.relation].timed, workspace.relations[edge.relation].accumulates
    # An untimed edge's new value depends on its stored one only through a weight that it keeps.
    must_read = is_timed or accumulates or group.is_counted or (counters.is_weighted and not weight)
    existed = _get_status(workspace, index, must_read and not group.all_new) == PRESENT
    new_weight = weight if weight else edge.weight if existed and not is_timed else np.float32(1)
    if not is_timed:
        time = NO_TIME
    elif time == NO_TIME:
        time = take_default_time(workspace)
    if existed and accumulates:
        increment, adds_newer = weight if weight else np.float32(1), group.accumulation == ADD_WEIGHT_IF_NEWER
        if adds_newer and is_timed and time <= edge.time:
            outcome.edges_late += 1
            return
        adds = group.accumulation == ADD_WEIGHT or (adds_newer and is_timed)
        new_weight = min(edge.weight + increment, _MAX_WEIGHT) if adds else max(edge.weight, increment)
        time = max(time, edge.time)
    elif existed and edge.time > time:
        outcome.edges_late += 1
        return
    update_clock(workspace, time)
    differs = not existed or edge.weight != new_weight or edge.time != time
    if not existed:
        outcome.edges_added += 1
    elif (differs or weight) and edge.counted_step != counters.step:
        outcome.edges_changed += 1
    if differs or weight:
        edge.counted_step = counters.step
    if differs:
        _write_edge(workspace, index, PRESENT, new_weight, time)


@helper
def remove_edge(workspace: Workspace, outcome: Records, index: int, time: int, expire_before: int) -> None:
    """An edge that is newer than `time`, or not older than `expire_before`, stays. Either may be NO_TIME."""
    edge = workspace.edges[index]
    if _get_status(workspace, index, True) != PRESENT or (expire_before != NO_TIME and edge.time >= expire_before):
        return
    if time != NO_TIME and edge.time > time:
        outcome.edges_late += 1
    else:
        _write_edge(workspace, index, ABSENT, np.float32(1), NO_TIME)
        outcome.edges_removed += 1


@inlined
def require_side(workspace: Workspace, name: int, side: int) -> None:
    """Request the node's stored edges on one side, unless they are known."""
    if not workspace.nodes[name].reset_tick and not workspace.side_is_handled[name, side]:
        workspace.side_is_handled[name, side] = True
        request_read(workspace, READ_SIDE, name, side, 0)


@helper
def list_edges(workspace: Workspace, name: int, outgoing: bool) -> int:
    """Put the node's known edges in `edge_list`, and return their number."""
    node = workspace.nodes[name]
    count = previous = 0
    current = node.first_out if outgoing else node.first_in
    while current:
        edge = workspace.edges[current - 1]
        following = edge.next_out if outgoing else edge.next_in
        if _get_status(workspace, current - 1, False) == PRESENT:
            workspace.edge_list[count] = current - 1
            count += 1
            previous = current
        elif outgoing and (workspace.counters[0].scope == SHARED or edge.scope != workspace.counters[0].scope):
            # Unlinked, so that changing one row's key many times takes linear time.
            edge.is_in_out_list = False
            if previous:
                workspace.edges[previous - 1].next_out = following
            else:
                node.first_out = following
        else:
            previous = current
        current = following
    return count
