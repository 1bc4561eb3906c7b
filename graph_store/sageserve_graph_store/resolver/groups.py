"""Applying one group of a mutation, whole or not at all."""

from sageserve_graph_store.clock import begin_write, move_clock
from sageserve_graph_store.resolver import edges, record_merge, rows
from sageserve_graph_store.resolver.rows import Inputs
from sageserve_graph_store.resolver.workspace import NONE, Workspace, advance_tick, begin_node_change
from sageserve_graph_store.timestamps import NO_TIME
from sageserve_kernels.arrays import Records
from sageserve_kernels.jit import helper, inlined


@helper
def apply_group(workspace: Workspace, inputs: Inputs, group: Records, outcome: Records) -> None:
    counters = workspace.counters[0]
    counters.step += 1
    for index in range(group.removed_rows_start, group.rows_start):
        _select_removal(workspace, outcome, inputs.rows[index], group.expire_before)
    unknown_count = _mark_unknown(workspace, inputs, group)
    outcome.unknown_count += unknown_count
    if unknown_count and not group.skip_unknown:
        return
    _apply_removals(workspace, inputs, group, outcome)

    clock, future_time = begin_write(counters.clock, counters.future_time, counters.system_time)
    if counters.as_of != NO_TIME:
        counters.default_time = counters.as_of - 1
    else:
        counters.default_time = clock + 1 if clock != NO_TIME else 0
    counters.clock, counters.future_time = move_clock(clock, future_time, group.clock)
    # A row that takes its time from another comes after all the rows that it could take it from.
    for takes_time in range(2):
        for index in range(group.rows_start, group.rows_end):
            is_due = (workspace.kinds[inputs.rows[index].kind].time_relation != NONE) == takes_time
            if is_due and inputs.row_states[index].scope != NONE and not counters.overflowed:
                rows.upsert_values(workspace, inputs, outcome, index)
    for index in range(group.rows_start, group.rows_end):
        if inputs.row_states[index].scope != NONE and not counters.overflowed:
            rows.upsert_row_links(workspace, inputs, group, outcome, index)
    for index in range(group.links_start, group.links_end):
        rows.upsert_link(workspace, inputs, group, outcome, index, NO_TIME)


@inlined
def _is_unknown(workspace: Workspace, name: int, is_implicit: bool) -> bool:
    """Whether the node will not exist once this step's removals and rows have been applied."""
    node, step = workspace.nodes[workspace.canonical[name]], workspace.counters[0].step
    return not (is_implicit or node.declared_step == step or (node.exists and node.removed_step != step))


@inlined
def _mark_unknown(workspace: Workspace, inputs: Inputs, group: Records) -> int:
    """Mark the rows and links that name an unknown node as skipped, and return their number."""
    for row in inputs.rows[group.rows_start : group.rows_end]:
        if row.may_create:
            workspace.nodes[workspace.canonical[row.node]].declared_step = workspace.counters[0].step
    count = 0
    for index in range(group.rows_start, group.rows_end):
        if _is_unknown(workspace, inputs.rows[index].node, False):
            inputs.row_states[index].scope = NONE
            count += 1
    for index in range(group.row_links_start, group.links_end):
        link = inputs.links[index]
        relation = workspace.relations[link.relation]
        if link.is_key_only:
            continue
        if _is_unknown(workspace, link.source, workspace.kinds[relation.source].implicit):
            inputs.unknown_endpoints[index] = link.source + 1
        elif _is_unknown(workspace, link.target, workspace.kinds[relation.target].implicit):
            inputs.unknown_endpoints[index] = link.target + 1
        count += inputs.unknown_endpoints[index] > 0
    return count


@helper
def _select_removal(workspace: Workspace, outcome: Records, row: Records, expire_before: int) -> None:
    name = workspace.canonical[row.node]
    node = workspace.nodes[name]
    if not node.exists:
        return
    if row.time != NO_TIME and record_merge.get_record_time(workspace, name) > row.time:
        outcome.nodes_late += 1
    elif expire_before == NO_TIME or _is_expired(workspace, name, row.kind, expire_before):
        node.removed_step = workspace.counters[0].step


@helper
def _is_expired(workspace: Workspace, name: int, kind: int, cutoff: int) -> bool:
    """A timed node expires if it is older than `cutoff` and no retained edge needs it, and any other with no edges."""
    is_timed = workspace.kinds[kind].timed
    for index, relation in enumerate(workspace.relations):
        if relation.target == kind and (relation.timed or not is_timed):
            edges.require_side(workspace, name, 2 * index)
        if relation.source == kind and (relation.timed or not is_timed) and not relation.symmetric:
            edges.require_side(workspace, name, 2 * index + 1)
    is_needed = is_timed and record_merge.get_record_time(workspace, name) >= cutoff
    for outgoing in range(2):
        for position in range(edges.list_edges(workspace, name, outgoing == 1)):
            edge = workspace.edges[workspace.edge_list[position]]
            is_referenced = not outgoing and workspace.relations[edge.relation].is_acyclic_key
            is_needed |= not is_timed or is_referenced or edge.time >= cutoff
    return not is_needed


@inlined
def _apply_removals(workspace: Workspace, inputs: Inputs, group: Records, outcome: Records) -> None:
    for link in inputs.links[group.removed_links_start : group.row_links_start]:
        source, target = workspace.canonical[link.source], workspace.canonical[link.target]
        if workspace.nodes[source].exists and workspace.nodes[target].exists:
            edge = edges.find_edge(workspace, link.relation, source, target)
            edges.remove_edge(workspace, outcome, edge, link.time, group.expire_before)
    for row in inputs.rows[group.removed_rows_start : group.rows_start]:
        name = workspace.canonical[row.node]
        node = workspace.nodes[name]
        if node.exists and node.removed_step == workspace.counters[0].step:
            begin_node_change(workspace, name)
            node.exists = False
            node.reset_tick = advance_tick(workspace)
            outcome.nodes_removed += 1
