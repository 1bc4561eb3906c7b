"""The resolver's entry point: from a mutation and what is known of the stored graph, to a delta or to more reads."""

from typing import NamedTuple

import numpy as np

from sageserve_graph_store.change_log import Head
from sageserve_graph_store.clock import read_system_time
from sageserve_graph_store.mutation import Mutation
from sageserve_graph_store.resolver import edges, record_merge
from sageserve_graph_store.resolver.groups import apply_group
from sageserve_graph_store.resolver.rows import ROW_STATE, Inputs, is_bare
from sageserve_graph_store.resolver.stored_state import ReadRequests, StoredArrays, StoredState
from sageserve_graph_store.resolver.workspace import (
    ABSENT,
    COUNTERS,
    EDGE,
    EDGE_DELTA,
    FIRST_PRIVATE,
    NODE,
    NODE_DELTA,
    NONE,
    OUTCOME,
    PRESENT,
    SHARED,
    Workspace,
    close_scope,
    get_schema_tables,
)
from sageserve_graph_store.schema import Schema
from sageserve_graph_store.timestamps import NO_TIME
from sageserve_kernels.arrays import Bytes, Flags, Floats, Hashes, Ints, Records
from sageserve_kernels.ids import Ids
from sageserve_kernels.jit import allocating_helper, helper, kernel
from sageserve_kernels.pair_table import create_pair_table

_CAPACITY_GROWTH = 4

type MutationArrays = tuple[Records, Records, Records, Ints, Bytes]  # the fields of a `Mutation` from `groups` on
type DeltaArrays = tuple[Records, Records, Bytes, Records, Records, np.ndarray, int, int, bool]
type ResolverSettings = tuple[bool, bool, int, int, int, int]


class Delta(NamedTuple):
    """The final state of everything that a mutation changes. Nodes are canonical names in `ids`."""

    ids: Ids
    hashes: Hashes
    features: Floats  # in a dense schema, a changed node's `start` is its row in these
    nodes: Records  # of NODE_DELTA, in order of scope
    edges: Records  # of EDGE_DELTA
    text: Bytes  # a changed node's record is `text[start:end]`
    outcomes: Records  # for each group
    row_states: Records  # for each row
    unknown_endpoints: np.ndarray  # for each link: 0, or 1 + the name for which it is skipped
    clock: int  # as in `Head`, after the shared scope
    future_time: int
    uses_clock: bool  # whether something had no time, and took one from the graph's clock


def resolve_mutation(
    schema: Schema, mutation: Mutation, stored: StoredState, head: Head, as_of: int = NO_TIME
) -> Delta | ReadRequests:
    """Return the delta against the version `head`, or the reads that `stored` must make first.

    Whatever has no time gets one microsecond before `as_of`, or by default one after the clock.
    """
    settings = create_resolver_settings(schema, head, as_of)
    requests, fields = _resolve(
        get_schema_tables(schema)[:], mutation[1:6], stored.canonical, stored.exists, stored.arrays, settings
    )
    delta = Delta(stored.ids, stored.hashes, mutation.features, *fields)
    return ReadRequests(requests, delta) if len(requests) else delta


def create_resolver_settings(schema: Schema, head: Head, as_of: int) -> ResolverSettings:
    system_time = NO_TIME if schema.is_dense else read_system_time(schema)
    return schema.is_dense, head.weighted, head.clock, head.future_time, system_time, as_of


@kernel
def _resolve(
    schema: tuple[Records, Records],
    mutation: MutationArrays,
    canonical: np.ndarray,
    exists: Flags,
    stored: StoredArrays,
    settings: ResolverSettings,
) -> tuple[np.ndarray, DeltaArrays]:
    return resolve_arrays(schema, mutation, canonical, exists, stored, settings)


@allocating_helper
def resolve_arrays(
    schema: tuple[Records, Records],
    mutation: MutationArrays,
    canonical: np.ndarray,
    exists: Flags,
    stored: StoredArrays,
    settings: ResolverSettings,
) -> tuple[np.ndarray, DeltaArrays]:
    """Return the read requests, and the last fields of a `Delta`. `canonical` and `exists` are by name."""
    capacity_factor = 1
    while True:
        overflowed, requests, delta = _try_resolve(
            schema, mutation, canonical, exists, stored, settings, capacity_factor
        )
        if not overflowed:
            return requests, delta
        capacity_factor *= _CAPACITY_GROWTH


@allocating_helper
def _try_resolve(
    schema: tuple[Records, Records],
    mutation: MutationArrays,
    canonical: np.ndarray,
    exists: Flags,
    stored: StoredArrays,
    settings: ResolverSettings,
    capacity_factor: int,
) -> tuple[bool, np.ndarray, DeltaArrays]:
    """The first result is whether the workspace overflowed. Private groups come after all shared ones."""
    (kinds, relations), (groups, rows, links, fields, cells) = schema, mutation
    is_dense, is_weighted, clock, future_time, system_time, as_of = settings
    name_count, side_count = len(canonical), 2 * len(relations)
    edge_capacity = len(stored.edges) + len(links)
    text_bytes = 0 if is_dense else 2 * len(stored.text) + len(cells) + 64 * len(rows) + 24 * len(links)
    edge_keys = create_pair_table(edge_capacity)
    workspace = Workspace(
        np.zeros(1, COUNTERS),
        kinds,
        relations,
        canonical,
        np.zeros(name_count, NODE),
        np.zeros((name_count, side_count), np.bool_),
        edge_keys,
        np.empty(len(edge_keys), np.int32),
        np.zeros(edge_capacity, EDGE),
        np.empty(capacity_factor * text_bytes, np.uint8),
        np.empty(len(rows) + 2 * len(links), NODE_DELTA),
        np.empty(capacity_factor * edge_capacity, EDGE_DELTA),
        np.empty((name_count + edge_capacity + len(rows) * side_count, 4), np.int32),
        np.empty(edge_capacity, np.int32),
    )
    max_column_count = 0
    for kind in kinds:
        max_column_count = max(max_column_count, kind.column_count)
    inputs = Inputs(
        rows,
        links,
        fields,
        cells,
        np.zeros(len(rows), ROW_STATE),
        np.zeros(len(links), np.int32),
        np.zeros(len(fields), np.bool_),
        np.empty(max(2 * max_column_count, side_count), np.int64),
        np.empty(max_column_count, np.bool_),
    )
    outcomes = np.zeros(len(groups), OUTCOME)
    counters = workspace.counters[0]
    counters.is_dense, counters.is_weighted = is_dense, is_weighted
    counters.clock, counters.future_time, counters.system_time, counters.as_of = clock, future_time, system_time, as_of
    _load_stored_state(workspace, exists, stored)

    counters.scope = SHARED
    for index, group in enumerate(groups):
        if not (group.is_private or counters.overflowed):
            apply_group(workspace, inputs, group, outcomes[index])
    close_scope(workspace, 0, 0)
    clock, future_time = counters.clock, counters.future_time
    row_group = groups[:1].copy()
    for index, group in enumerate(groups):
        if group.is_private:
            row_group[0] = group
            for row in range(group.rows_start, group.rows_end):
                inputs.row_states[row].clock = clock
                if is_bare(rows[row]) and workspace.nodes[canonical[rows[row].node]].exists:
                    continue
                first_node_delta, first_edge_delta = counters.node_delta_count, counters.edge_delta_count
                counters.scope = FIRST_PRIVATE + row
                _narrow_to_row(row_group[0], rows, row)
                if not counters.overflowed:
                    apply_group(workspace, inputs, row_group[0], outcomes[index])
                close_scope(workspace, first_node_delta, first_edge_delta)
                inputs.row_states[row].clock = counters.clock
                counters.clock, counters.future_time = clock, future_time
                if counters.node_delta_count > first_node_delta or counters.edge_delta_count > first_edge_delta:
                    inputs.row_states[row].scope = counters.scope

    deltas = workspace.node_deltas[: counters.node_delta_count], workspace.edge_deltas[: counters.edge_delta_count]
    text = workspace.text[: counters.text_length]
    results = (
        *deltas,
        text,
        outcomes,
        inputs.row_states,
        inputs.unknown_endpoints,
        clock,
        future_time,
        counters.uses_clock,
    )
    return counters.overflowed, workspace.requests[: counters.request_count], results


@helper
def _load_stored_state(workspace: Workspace, exists: Flags, stored: StoredArrays) -> None:
    for name in range(len(exists)):
        workspace.nodes[name].exists = exists[name]
        workspace.nodes[name].start = NONE
    record_merge.append_bytes(workspace, stored.text, 0, len(stored.text))
    for index in range(len(stored.records)):
        node = workspace.nodes[stored.records[index, 0]]
        node.start, node.end = stored.records[index, 1], stored.records[index, 2]
    for index in range(len(stored.sides)):
        workspace.side_is_handled[stored.sides[index, 0], stored.sides[index, 1]] = True
    for edge in stored.edges:
        index = edges.find_edge(workspace, edge.relation, edge.source, edge.target)
        edges.set_edge(workspace, index, PRESENT if edge.exists else ABSENT, edge.weight, edge.time)


@helper
def _narrow_to_row(group: Records, rows: Records, index: int) -> None:
    group.removed_rows_start = group.rows_start = index
    group.rows_end = index + 1
    group.removed_links_start = group.row_links_start = rows[index].links_start
    group.links_start = group.links_end = rows[index].links_end
