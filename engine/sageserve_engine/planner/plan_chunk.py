"""The one kernel that takes a mutation to a plan, since each call from Python costs more than a small plan's work.

It finds the names in the graph tier, resolves the mutation, overlays the delta and plans every level. Python supplies
what it reports as missing, and calls it again.
"""

from typing import Any, NamedTuple

import numpy as np

from sageserve_engine.cache import id_index
from sageserve_engine.cache.state_tier import PARTIAL_SUMS
from sageserve_engine.planner.first_layer import find_leaf_encodings
from sageserve_engine.planner.overlay import Overlay, OverlayTables, PageTables, index_delta
from sageserve_engine.planner.plan_levels import plan_levels
from sageserve_engine.planner.visibility import assign_views
from sageserve_graph_store.resolver.resolve import ResolverSettings, resolve_arrays
from sageserve_graph_store.resolver.stored_state import StoredArrays
from sageserve_graph_store.resolver.workspace import FIRST_PRIVATE, NONE, SHARED, STORED
from sageserve_kernels.arrays import Bytes, Flags, Hashes, Ints, Records
from sageserve_kernels.ids import compute_siphash, find_first_occurrences
from sageserve_kernels.jit import allocating_helper, kernel, read_word
from sageserve_kernels.packed_arguments import PackedArguments


class BindingTables(NamedTuple):
    """A graph's schema and a model's binding to it, as in `SchemaTables` and `SchemaBinding`."""

    schema_kinds: Records
    relations: Records
    kinds: Ints
    source_sides: Ints
    side_is_used: Flags
    sides: Records
    kind_times: tuple[Flags, Flags]
    # In microseconds.
    half_life: int
    keep: int
    is_timed: bool
    has_records: bool
    describes_members: bool
    always_encodes: bool  # whether the first layer reads rows of level 0 even without partial sums


@kernel
def plan_chunk(
    cache: PackedArguments,
    names: tuple[Bytes, Ints, Ints],
    mutation: tuple[Records, Records, Records, Ints, Bytes],
    fetched: PackedArguments,
    resolver_settings: ResolverSettings,
    settings: tuple[int, int, int, int, int],
    flags: tuple[bool, bool, bool],
) -> tuple[Any, ...]:
    """Plan the rows from `first_row` on. `cache` has the tables, the states, the miss list and the `BindingTables`.

    `fetched` has the `StoredArrays` and the `PageTables`. `node_count` is the graph's. Return:
    - a list with the fields of a `Resolution`, if it is requested, or anything is unknown or missing;
    - the id hashes of the request's inputs, and whether each target is stored;
    - a list with the result of `find_encodings` for the first layer, if it needs that;
    - the results of `plan_levels`, which has no targets if anything above is missing.
    """
    tables, states, misses, binding = cache.values
    stored: StoredArrays = fetched.values[0]
    pages: PageTables = fetched.values[1]
    first_row, node_count, feature_row_count, top_level, max_members = settings
    whole_trees, returns_stages, returns_resolution = flags
    (text, starts, ends), groups, rows = names, mutation[0], mutation[1]
    misses[0].node = 0

    hashes = compute_siphash(text, starts, ends)
    canonical = find_first_occurrences(text, starts, ends, hashes)
    slots = id_index.find(tables, text, starts, ends, hashes)
    exists, unread_names, unread_count = np.empty(len(slots), np.bool_), np.empty(len(slots), np.int64), 0
    for name, slot in enumerate(slots):
        exists[name], unread_names[unread_count] = slot > 0, name
        # A tier that holds as many nodes as the graph knows that no other exists.
        unread_count += slot == 0 and tables.counters[0].existing != node_count and starts[name] < ends[name]
    schema = binding.schema_kinds, binding.relations
    requests, delta = resolve_arrays(schema, mutation, canonical, exists, stored, resolver_settings)
    node_deltas, edge_deltas, records, outcomes, row_states, _, shared_clock, _, _ = delta
    if unread_count or len(requests):  # so the delta is a guess
        node_deltas, edge_deltas, first_row = node_deltas[:0], edge_deltas[:0], len(rows)

    numbers = np.empty(len(slots), np.int64)
    for name, slot in enumerate(slots):
        numbers[name] = slot if slot > 0 else len(tables.nodes) + canonical[name]
    _, is_weighted, clock, _, _, as_of = resolver_settings
    has_context = len(groups) > 1
    known, targets = _list_targets(rows, row_states, numbers, binding.kinds, first_row, has_context)
    index_settings = len(tables.nodes), FIRST_PRIVATE + len(rows), feature_row_count, binding.half_life, is_weighted
    overlay_tables, input_hashes = index_delta(
        node_deltas, edge_deltas, numbers, hashes, binding.source_sides, binding.side_is_used, index_settings
    )
    overlay = Overlay(*_join_overlay_fields(overlay_tables, hashes, has_context, node_deltas, records, binding, pages))
    times, follows_clock, unread_slots = slots[:0], exists[:0], slots[:0]
    if binding.is_timed:
        view_settings = first_row, as_of, binding.keep, clock, shared_clock
        times, follows_clock, unread_slots = assign_views(
            tables, overlay, row_states, known, targets, binding.kind_times, view_settings
        )

    scopes, nodes, kinds = targets
    count = 0 if len(unread_slots) else len(nodes)
    level_settings = top_level, binding.half_life, max_members, binding.describes_members, whole_trees
    planned = scopes[:count], nodes[:count], kinds[:count]
    plan = plan_levels(
        tables, states, overlay, misses, binding.sides, planned, level_settings, binding.has_records, returns_stages
    )
    _, work, raw_references, _, (is_complete, _, _) = plan
    encodings = []
    if is_complete and (binding.always_encodes or states[PARTIAL_SUMS].counters[0].capacity):
        leaves = work[-1][3][: len(raw_references)], raw_references, work[-1][5]  # none, unless that is level 1
        encodings.append(find_leaf_encodings(tables, states[0], leaves, input_hashes, is_complete))

    is_stored = np.empty(len(nodes), np.bool_)
    for target, node in enumerate(nodes):
        is_stored[target] = node < len(tables.nodes)
    is_settled = len(known) == len(rows) - settings[0] and unread_count + len(requests) + len(unread_slots) == 0
    for outcome in outcomes:
        is_settled &= outcome.unknown_count == 0
    resolutions = []
    if returns_resolution or not is_settled or misses[0].node:
        details = (unread_names[:unread_count], requests, unread_slots, exists), delta
        packed = PackedArguments((tables, misses, overlay, targets, details))
        resolutions.append((packed, is_settled, known, times, follows_clock, _list_records(node_deltas, records)))
    return resolutions, input_hashes, is_stored, encodings, plan


@allocating_helper
def _list_records(node_deltas: Records, text: Bytes) -> tuple[Bytes, Ints, Ints]:
    starts, ends = np.empty(len(node_deltas), np.int64), np.empty(len(node_deltas), np.int64)
    for index, node_delta in enumerate(node_deltas):
        starts[index], ends[index] = node_delta.start, node_delta.end
    return text, starts, ends


@allocating_helper
def _list_targets(
    rows: Records, row_states: Records, numbers: Ints, model_kinds: Ints, first_row: int, has_context: bool
) -> tuple[Ints, tuple[Ints, Ints, Ints]]:
    """Return which of the rows from `first_row` on can be embedded, and their scopes, nodes and kinds."""
    known, scopes = np.empty(len(rows), np.int64), np.empty(len(rows), np.int64)
    nodes, kinds = np.empty(len(rows), np.int64), np.empty(len(rows), np.int64)
    count = 0
    for index in range(first_row, len(rows)):
        known[count], nodes[count] = index - first_row, numbers[rows[index].node]
        scopes[count] = max(row_states[index].scope, SHARED if has_context else STORED)
        kinds[count] = model_kinds[rows[index].kind]
        count += row_states[index].scope != NONE and kinds[count] >= 0
    return known[:count], (scopes[:count], nodes[:count], kinds[:count])


@allocating_helper
def _join_overlay_fields(
    tables: OverlayTables,
    hashes: Hashes,
    has_context: bool,
    node_deltas: Records,
    records: Bytes,
    binding: BindingTables,
    pages: PageTables,
) -> tuple[Any, ...]:
    input_times = np.empty(len(node_deltas) * binding.is_timed, np.int64)
    for index in range(len(input_times)):
        input_times[index] = np.uint64(read_word(records, node_deltas[index].start)).view(np.int64)
    return tables + (hashes, has_context, input_times) + pages  # noqa: RUF005
