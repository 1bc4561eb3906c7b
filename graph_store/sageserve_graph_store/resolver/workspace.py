"""The resolver's arrays, and the scopes in which it changes them.

A node or an edge is changed in place. Its first change in a scope appends a delta, which also holds its old state.
Closing the scope completes those deltas and, if the scope is private, restores the old states.
"""

from functools import lru_cache
from typing import NamedTuple

import numpy as np

from sageserve_graph_store.clock import observe_time
from sageserve_graph_store.schema import MAX_COLUMNS, Schema
from sageserve_kernels.arrays import Bytes, Flags, Ints, Records
from sageserve_kernels.jit import helper, inlined

# Every row sees the stored graph and the shared scope. A private row's own scope is FIRST_PRIVATE plus its index.
STORED, SHARED, FIRST_PRIVATE = range(3)
UNKNOWN, ABSENT, PRESENT = range(3)  # the status of a stored edge
READ_RECORD, READ_EDGE, READ_SIDE = range(3)  # the type of a read request
NONE = -1
NO_RECORD = -2  # in place of a record's start, where the store has none

KIND = np.dtype(
    [
        ("column_count", "i8"),
        ("field_count", "i8"),  # of columns and keys, or 0 if its records store no field times
        ("time_relation", "i8"),  # the key whose target gives a new row its time, or NONE
        ("timed", "?"),
        ("implicit", "?"),
    ],
    align=True,
)
RELATION = np.dtype(
    [
        ("source", "i8"),
        ("target", "i8"),
        ("timed", "?"),
        ("symmetric", "?"),
        ("is_key", "?"),
        ("is_acyclic_key", "?"),
        ("accumulates", "?"),
    ],
    align=True,
)
COUNTERS = np.dtype(
    [
        *((name, "i8") for name in ("scope", "tick", "step", "text_length", "edge_count")),
        *((name, "i8") for name in ("clock", "future_time", "system_time", "as_of", "default_time")),
        *((name, "i8") for name in ("node_delta_count", "edge_delta_count", "request_count")),
        *((name, "?") for name in ("is_dense", "is_weighted", "uses_clock", "overflowed")),
    ],
    align=True,
)
# A tick orders creations, removals and writes of edges. A step numbers one atomic group, or one private row.
NODE = np.dtype(
    [
        ("start", "i8"),  # of its record in `text`, or NONE if that is not known; or the index of its feature row
        ("end", "i8"),
        ("scope", "i4"),  # of its last change
        ("reset_tick", "i4"),  # when it was last created or removed, which deletes all its earlier edges
        ("first_out", "i4"),  # 1 + the head of the linked list of edges of which it is the source
        ("first_in", "i4"),
        ("declared_step", "i4"),  # the last step that has a row which may create it
        ("removed_step", "i4"),
        ("counted_step", "i4"),
        ("key_tick", "i4"),  # marks it as a target of the key that is being replaced
        ("exists", "?"),
        ("is_requested", "?"),
    ],
    align=True,
)
EDGE = np.dtype(
    [
        ("time", "i8"),
        ("weight", "f4"),
        *((name, "i4") for name in ("source", "target", "scope", "tick", "next_out", "next_in", "counted_step")),
        ("relation", "i2"),
        ("status", "i1"),
        *((name, "?") for name in ("is_requested", "is_in_out_list", "is_in_in_list")),
    ],
    align=True,
)
NODE_DELTA = np.dtype(
    [
        *((name, "i8") for name in ("start", "end", "old_start", "old_end")),
        *((name, "i4") for name in ("scope", "node", "old_scope", "old_reset_tick")),
        ("existed", "?"),
        ("exists", "?"),  # if so, it has new values
        ("is_reset", "?"),  # whether it was created or removed, so that it has none of its earlier edges
    ],
    align=True,
)
EDGE_DELTA = np.dtype(
    [
        *((name, "i8") for name in ("time", "old_time")),
        *((name, "f4") for name in ("weight", "old_weight")),
        *((name, "i4") for name in ("scope", "source", "target", "edge", "old_scope", "old_tick")),
        ("relation", "i2"),
        ("old_status", "i1"),  # UNKNOWN if the result did not depend on it
        ("existed", "?"),  # whether that is PRESENT
        ("exists", "?"),
    ],
    align=True,
)
# What one group did. The counts are the fields of `Counts`.
COUNT_NAMES = (
    *("nodes_added", "nodes_changed", "nodes_removed", "edges_added", "edges_changed", "edges_removed"),
    *("nodes_late", "edges_late"),
)
OUTCOME = np.dtype([*((name, "i8") for name in COUNT_NAMES), ("unknown_count", "i8")])


class SchemaTables(NamedTuple):
    kinds: Records
    relations: Records


class Workspace(NamedTuple):
    """Nodes are canonical names: the first index of each distinct id."""

    counters: Records  # one record
    kinds: Records
    relations: Records
    canonical: np.ndarray  # int32, for each name
    nodes: Records
    side_is_handled: Flags  # [node, side]: whether all its stored edges there are known, or have been requested
    edge_keys: Ints  # a pair table
    edge_indices: np.ndarray  # int32, parallel to `edge_keys`
    edges: Records
    text: Bytes  # the stored records, and then the new ones
    node_deltas: Records
    edge_deltas: Records
    # int32 rows of (READ_RECORD, node), (READ_SIDE, node, side) or (READ_EDGE, source, target, relation)
    requests: np.ndarray
    edge_list: np.ndarray  # int32 scratch space, as long as `edges`


@lru_cache(maxsize=8)
def get_schema_tables(schema: Schema) -> SchemaTables:
    kinds, relations = np.zeros(len(schema.kinds), KIND), np.zeros(len(schema.relations), RELATION)
    for number, kind in enumerate(schema.kinds):
        keys = schema.list_key_relations(kind.name)
        field_count = len(kind.columns) + len(keys) if kind.timed and len(kind.columns) < MAX_COLUMNS else 0
        time_relation = next((key for key in keys if schema.relations[key].key_column == kind.time_from), NONE)
        kinds[number] = len(kind.columns), field_count, time_relation, kind.timed, kind.implicit
    for number, relation in enumerate(schema.relations):
        relations[number] = (
            *(schema.kind_numbers[relation.source], schema.kind_numbers[relation.target]),
            *(relation.timed, schema.symmetric[number], bool(relation.key_column)),
            *(number in schema.acyclic_key_relations, relation.accumulates),
        )
    return SchemaTables(kinds, relations)


@inlined
def request_read(workspace: Workspace, read_type: int, first: int, second: int, third: int) -> None:
    """The resolution goes on with a guess, to find the other reads that it needs, and is then discarded."""
    counters = workspace.counters[0]
    index = counters.request_count
    workspace.requests[index, 0], workspace.requests[index, 1] = read_type, first
    workspace.requests[index, 2], workspace.requests[index, 3] = second, third
    counters.request_count += 1


@inlined
def advance_tick(workspace: Workspace) -> int:
    workspace.counters[0].tick += 1
    return int(workspace.counters[0].tick)


@inlined
def update_clock(workspace: Workspace, time: int) -> None:
    """Account for a node or an edge that is written with `time`, which may be NO_TIME."""
    counters = workspace.counters[0]
    if time > counters.clock:
        counters.clock, counters.future_time = observe_time(
            counters.clock, counters.future_time, time, counters.system_time
        )


@inlined
def begin_node_change(workspace: Workspace, name: int) -> None:
    counters, node = workspace.counters[0], workspace.nodes[name]
    if node.scope != counters.scope:
        delta = workspace.node_deltas[counters.node_delta_count]
        counters.node_delta_count += 1
        delta.scope, delta.node, delta.existed = counters.scope, name, node.exists
        delta.old_start, delta.old_end = node.start, node.end
        delta.old_scope, delta.old_reset_tick = node.scope, node.reset_tick
        node.scope = counters.scope


@inlined
def begin_edge_change(workspace: Workspace, index: int) -> None:
    counters, edge = workspace.counters[0], workspace.edges[index]
    if edge.scope == counters.scope:
        return
    if counters.edge_delta_count == len(workspace.edge_deltas):
        counters.overflowed = True
        return
    delta = workspace.edge_deltas[counters.edge_delta_count]
    counters.edge_delta_count += 1
    delta.scope, delta.edge, delta.old_scope, delta.old_tick = counters.scope, index, edge.scope, edge.tick
    delta.old_status, delta.old_weight, delta.old_time = edge.status, edge.weight, edge.time
    edge.scope = counters.scope


@inlined
def get_reset_tick(workspace: Workspace, edge: Records) -> int:
    """Return the tick before which anything that was written to the edge no longer holds."""
    return int(max(workspace.nodes[edge.source].reset_tick, workspace.nodes[edge.target].reset_tick))


@helper
def close_scope(workspace: Workspace, first_node_delta: int, first_edge_delta: int) -> None:
    """Complete the scope's deltas, which begin at these indices. Those of edges that have no effect are dropped."""
    counters = workspace.counters[0]
    is_private = counters.scope >= FIRST_PRIVATE
    count = first_edge_delta
    for index in range(first_edge_delta, counters.edge_delta_count):
        delta = workspace.edge_deltas[index]
        edge = workspace.edges[delta.edge]
        reset_tick = get_reset_tick(workspace, edge)
        delta.relation, delta.source, delta.target = edge.relation, edge.source, edge.target
        delta.weight, delta.time = edge.weight, edge.time
        delta.exists = edge.status == PRESENT and edge.tick >= reset_tick
        if is_private:
            edge.scope, edge.tick, edge.status = delta.old_scope, delta.old_tick, delta.old_status
            edge.weight, edge.time = delta.old_weight, delta.old_time
        if delta.old_tick < reset_tick:
            delta.old_status = ABSENT
        delta.existed = delta.old_status == PRESENT
        if delta.exists or delta.old_status != ABSENT:
            if count < index:
                workspace.edge_deltas[count] = delta
            count += 1
    counters.edge_delta_count = count
    for index in range(first_node_delta, counters.node_delta_count):
        change = workspace.node_deltas[index]
        node = workspace.nodes[change.node]
        change.start, change.end, change.exists = node.start, node.end, node.exists
        change.is_reset = node.reset_tick != change.old_reset_tick
        if is_private:
            node.scope, node.reset_tick, node.exists = change.old_scope, change.old_reset_tick, change.existed
            node.start, node.end = change.old_start, change.old_end
