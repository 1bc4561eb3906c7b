"""Upserting a row: first its values, and then, once every row of its group exists, its keys and links."""

from typing import NamedTuple

import numpy as np

from sageserve_graph_store.resolver import edges, record_merge
from sageserve_graph_store.resolver.workspace import NONE, Workspace, advance_tick, begin_node_change
from sageserve_graph_store.timestamps import NO_TIME
from sageserve_kernels.arrays import Bytes, Flags, Ints, Records
from sageserve_kernels.jit import helper, inlined

# What upserting a row's values decides about its links.
ROW_STATE = np.dtype(
    [
        ("link_time", "i8"),  # for a listed link that has none of its own
        ("key_time", "i8"),  # that of the merged row
        ("clock", "i8"),  # for a private row: the graph's clock, were the shared scope and this row stored
        ("scope", "i4"),  # a private row's own if it changes anything, or else STORED; NONE if the row is skipped
        ("may_have_keys", "?"),  # whether the node existed before
        ("is_newer", "?"),  # whether it moves the node's time forward
    ],
    align=True,
)


class Inputs(NamedTuple):
    """A mutation's arrays, and the resolver's arrays that are parallel to them."""

    rows: Records
    links: Records
    fields: Ints
    cells: Bytes
    row_states: Records
    unknown_endpoints: np.ndarray  # int32, for each link: 0, or 1 + the name for which it is skipped
    field_is_late: Flags
    # Scratch space: one entry for each field number, and one for each column.
    field_times: Ints
    column_is_replaced: Flags


@helper
def create_node(workspace: Workspace, outcome: Records, name: int) -> None:
    begin_node_change(workspace, name)
    node = workspace.nodes[name]
    node.exists = True
    node.reset_tick = advance_tick(workspace)
    node.counted_step = workspace.counters[0].step
    outcome.nodes_added += 1


@inlined
def _count_change(workspace: Workspace, outcome: Records, name: int) -> None:
    outcome.nodes_changed += workspace.nodes[name].counted_step != workspace.counters[0].step
    workspace.nodes[name].counted_step = workspace.counters[0].step


@inlined
def _get_field(inputs: Inputs, row: Records, index: int) -> int:
    return int(2 * inputs.fields[index] + (index >= row.keys_start))


@inlined
def is_bare(row: Records) -> bool:
    """Whether the row is only an id, which has no effect on a node that exists."""
    return not (
        row.has_values or row.time != NO_TIME or row.links_start < row.links_end or row.keys_start < row.keys_end
    )


@helper
def upsert_values(workspace: Workspace, inputs: Inputs, outcome: Records, index: int) -> None:
    row, state = inputs.rows[index], inputs.row_states[index]
    name = workspace.canonical[row.node]
    node = workspace.nodes[name]
    state.link_time = state.key_time = row.time
    state.may_have_keys = node.exists
    if workspace.counters[0].is_dense:
        if row.has_values:
            if not node.exists:
                create_node(workspace, outcome, name)
            _count_change(workspace, outcome, name)
            begin_node_change(workspace, name)
            node.start = row.cells_start
    elif not node.exists:
        _create_record(workspace, inputs, outcome, row, state)
    else:
        changes_record = row.has_values or (workspace.kinds[row.kind].timed and not is_bare(row))
        if changes_record and record_merge.require_record(workspace, name):
            _merge_record(workspace, inputs, outcome, row, state)


@helper
def _create_record(workspace: Workspace, inputs: Inputs, outcome: Records, row: Records, state: Records) -> None:
    kind = workspace.kinds[row.kind]
    if kind.timed and row.time == NO_TIME:
        state.link_time = state.key_time = _infer_time(workspace, inputs, row)
    time = state.key_time if kind.timed else NO_TIME
    start = record_merge.begin_record(workspace, row.kind, time)
    record_merge.append_bytes(workspace, inputs.cells, row.cells_start, row.cells_end)
    if row.keys_end - row.columns_start < kind.field_count:
        record_merge.fill_field_times(workspace, row.kind, NO_TIME, inputs.field_times)
        for index in range(row.columns_start, row.keys_end):
            inputs.field_times[_get_field(inputs, row, index)] = time
        record_merge.append_field_times(workspace, row.kind, time, inputs.field_times)
    create_node(workspace, outcome, workspace.canonical[row.node])
    record_merge.finish_record(workspace, workspace.canonical[row.node], start)


@inlined
def _infer_time(workspace: Workspace, inputs: Inputs, row: Records) -> int:
    """Return the time of the row from which the kind takes its times, or else the default."""
    for index in range(row.links_start, row.links_end):
        link = inputs.links[index]
        target = workspace.canonical[link.target]
        if link.relation == workspace.kinds[row.kind].time_relation and link.source == row.node:
            time = record_merge.get_record_time(workspace, target) if workspace.nodes[target].exists else NO_TIME
            if time != NO_TIME:
                return time
    return edges.take_default_time(workspace)


@helper
def _merge_record(workspace: Workspace, inputs: Inputs, outcome: Records, row: Records, state: Records) -> None:
    """Write each of the row's fields that no newer row has written."""
    name, kind = workspace.canonical[row.node], workspace.kinds[row.kind]
    stored_time = record_merge.get_record_time(workspace, name)
    time = row.time if kind.timed and row.time != NO_TIME else stored_time
    if kind.timed:
        if time == NO_TIME:  # the first row of a blank node, which a link created
            time = _infer_time(workspace, inputs, row)
        state.link_time, state.key_time, state.is_newer = time, max(time, stored_time), time > stored_time
    record_merge.decode_field_times(workspace, name, row.kind, inputs.field_times)
    is_replaced = inputs.column_is_replaced[: kind.column_count]
    for column in range(len(is_replaced)):
        is_replaced[column] = False
    late_count = 0
    for index in range(row.columns_start, row.keys_end):
        field = _get_field(inputs, row, index)
        inputs.field_is_late[index] = inputs.field_times[field] > time
        if inputs.field_is_late[index]:
            late_count += 1
        else:
            inputs.field_times[field] = time
            if index < row.keys_start:
                is_replaced[field // 2] = True
    outcome.nodes_late += late_count > 0
    if late_count < row.keys_end - row.columns_start or time > stored_time or (time == stored_time and row.has_values):
        start = record_merge.begin_record(workspace, row.kind, max(time, stored_time))
        record_merge.append_merged_cells(workspace, name, inputs.cells[row.cells_start : row.cells_end], is_replaced)
        record_merge.append_field_times(workspace, row.kind, max(time, stored_time), inputs.field_times)
        record_merge.finish_record(workspace, name, start)
        _count_change(workspace, outcome, name)


@inlined
def _find_key(inputs: Inputs, row: Records, relation: int) -> int:
    """Return the index in `fields` of the row's key for this relation, or NONE."""
    for index in range(row.keys_start, row.keys_end):
        if inputs.fields[index] == relation:
            return index
    return NONE


@helper
def upsert_row_links(workspace: Workspace, inputs: Inputs, group: Records, outcome: Records, index: int) -> None:
    row, state = inputs.rows[index], inputs.row_states[index]
    if state.may_have_keys and (state.is_newer or row.keys_start < row.keys_end):
        for relation in range(len(workspace.relations)):
            if workspace.relations[relation].is_key and workspace.relations[relation].source == row.kind:
                _replace_key(workspace, inputs, group, outcome, index, relation)
    for link in range(row.links_start, row.links_end):
        key = _find_key(inputs, row, inputs.links[link].relation)
        if key == NONE or not inputs.field_is_late[key]:
            upsert_link(workspace, inputs, group, outcome, link, state.link_time if key == NONE else state.key_time)


@helper
def _replace_key(
    workspace: Workspace, inputs: Inputs, group: Records, outcome: Records, index: int, relation: int
) -> None:
    """Remove the links that the row's key replaces. If the row leaves the key as it is, they take its newer time."""
    row, state = inputs.rows[index], inputs.row_states[index]
    name = workspace.canonical[row.node]
    key = _find_key(inputs, row, relation)
    is_replaced = key != NONE and not inputs.field_is_late[key]
    if not (is_replaced or (state.is_newer and workspace.relations[relation].timed)):
        return
    tick = advance_tick(workspace)
    for link in inputs.links[row.links_start : row.links_end]:
        if link.relation == relation and link.source == row.node:
            workspace.nodes[workspace.canonical[link.target]].key_tick = tick
    edges.require_side(workspace, name, 2 * relation + 1)
    for position in range(edges.list_edges(workspace, name, True)):
        edge = workspace.edge_list[position]
        if workspace.edges[edge].relation != relation:
            continue
        if not is_replaced:
            edges.upsert_edge(workspace, group, outcome, edge, np.float32(0), state.key_time)
        elif workspace.nodes[workspace.edges[edge].target].key_tick != tick:
            edges.remove_edge(workspace, outcome, edge, NO_TIME, NO_TIME)


@inlined
def upsert_link(
    workspace: Workspace, inputs: Inputs, group: Records, outcome: Records, index: int, default_time: int
) -> None:
    """An endpoint that does not exist is of an implicit kind, and is created."""
    link = inputs.links[index]
    source, target = workspace.canonical[link.source], workspace.canonical[link.target]
    if source == target or link.is_key_only or inputs.unknown_endpoints[index]:
        return
    if not workspace.nodes[source].exists:
        _create_implicit_node(workspace, outcome, source, workspace.relations[link.relation].source)
    if not workspace.nodes[target].exists:
        _create_implicit_node(workspace, outcome, target, workspace.relations[link.relation].target)
    edge = edges.find_edge(workspace, link.relation, source, target)
    edges.upsert_edge(workspace, group, outcome, edge, link.weight, default_time if link.time == NO_TIME else link.time)


@helper
def _create_implicit_node(workspace: Workspace, outcome: Records, name: int, kind: int) -> None:
    start = record_merge.begin_record(workspace, kind, NO_TIME)
    create_node(workspace, outcome, name)
    record_merge.finish_record(workspace, name, start)
