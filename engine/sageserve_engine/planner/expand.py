"""The top-down pass: each visit's samples with the overlay merged in, and the visits that they lead to."""

import numpy as np

from sageserve_engine.cache import samples
from sageserve_engine.cache.state_tier import States
from sageserve_engine.cache.tables import Tables
from sageserve_engine.planner import validity
from sageserve_engine.planner.merge import count_added, create_scratch, merge_sample
from sageserve_engine.planner.overlay import NO_NODE, Overlay
from sageserve_graph_store.resolver.workspace import STORED
from sageserve_graph_store.sampling_priority import NO_SCORE
from sageserve_kernels.arrays import Flags, Floats, Ints, Records, grow_array
from sageserve_kernels.jit import allocating_helper, inlined, prefetch
from sageserve_kernels.pair_table import create_pair_table, find_pair, pack_pair
from sageserve_model_store.layers.summaries import OWN

_VISITS_AHEAD = 3
_MAX_RESERVED_MEMBERS = 2**15  # for a few long samples, so that the arrays need not grow


@allocating_helper
def expand_level(
    tables: Tables,
    states: States,
    overlay: Overlay,
    misses: Records,
    sides: Records,
    scopes: Ints,
    nodes: Ints,
    kinds: Ints,
    settings: tuple[int, int, int, bool, bool],
) -> tuple[tuple[Ints, Ints, Ints, Ints, np.ndarray, Flags], tuple[np.ndarray, np.ndarray, Floats], bool]:
    """Expand the visits whose states are not known to be current, or with `whole_trees` all of them.

    `number` is the level, or 0 if no state is computed from the samples. `sides` is the layer's table of [kind, side],
    and `half_life` is in microseconds. Return:
    - the fields of a `Level` from `rows` on, with no offsets if it would have more than `max_members`;
    - the last three fields of `Samples`, which are empty unless `describes_members`;
    - whether any sample depends on its view's time.
    """
    number, half_life, max_members, describes_members, whole_trees = settings
    count = len(nodes)
    rows, inserted, cutoffs = np.zeros(count, np.int64), np.zeros(count, np.int64), np.full(count, NO_SCORE)
    if not whole_trees:
        visits = scopes, nodes, kinds
        validity.find_current(tables, states, overlay, misses, number, sides, visits, (rows, inserted, cutoffs))
    pending = np.empty(count, np.int64)
    pending_count = 0
    for visit in range(count):
        pending[pending_count] = visit
        pending_count += rows[visit] == 0
    pending = pending[:pending_count]

    offsets, overlaid = np.zeros(count + 1, np.int64), np.zeros(count, np.bool_)
    members = np.empty(
        max(pending_count * 33, min(pending_count * sides[0, 0].fanout, _MAX_RESERVED_MEMBERS)), np.int32
    )
    member_sides = np.empty(len(members) * describes_members, np.int16)
    edge_values = np.empty(len(member_sides), np.float64)
    max_timed_fanout, reads_weights = 0, False
    for side in sides.ravel():
        reads_weights |= side.reads_weights
        max_timed_fanout = max(max_timed_fanout, side.fanout * side.has_times)
    scratch = create_scratch(overlay, max_timed_fanout)
    weights = np.empty(len(members) * reads_weights, np.float32)
    filled, any_depends_on_time = 0, False
    for index in range(pending_count):
        _prefetch_samples(tables, sides, nodes, kinds, pending, index)
        if number:
            _prefetch_members(tables, sides, nodes, kinds, pending[min(index + _VISITS_AHEAD, pending_count - 1)])
        visit = pending[index]
        node, own_sides = nodes[visit], sides[kinds[visit]]
        added_count = count_added(overlay, scopes[visit], node)
        required = filled + 1
        for side in own_sides:
            stored_count = tables.samples[node, side.adjacency_index].length if node < len(tables.nodes) else 0
            required += min(side.fanout, stored_count + added_count + len(overlay.page_entries))
        if required > len(members):
            members = grow_array(members, filled, 2 * required)
            if describes_members:
                member_sides = grow_array(member_sides, filled, 2 * required)
                edge_values = grow_array(edge_values, filled, 2 * required)
            if reads_weights:
                weights = grow_array(weights, filled, 2 * required)
        start = filled
        members[filled] = node
        if describes_members:
            member_sides[filled] = OWN
        filled += 1
        overlaid[visit] = node >= len(tables.nodes)
        own_scopes = scopes[visit], scopes[visit] if added_count else STORED
        for side_index, side in enumerate(own_sides):
            if not side.fanout:
                break
            out = members[filled:], edge_values[filled:], weights[filled:]
            length, is_changed, depends_on_time, cutoff = merge_sample(
                tables, overlay, misses, own_scopes, node, side, (half_life, side.has_times, NO_NODE), scratch, out
            )
            overlaid[visit] |= is_changed | depends_on_time
            any_depends_on_time |= depends_on_time
            if len(own_sides) == 1 and not side.timed:
                cutoffs[visit] = cutoff
            own_member_sides = member_sides[filled : filled + length]
            for rank in range(len(own_member_sides)):
                own_member_sides[rank] = side_index
            filled += length
        if filled > max_members:
            level = rows, inserted, cutoffs, offsets[:0], members, overlaid
            return level, (member_sides, edge_values, weights), False
        offsets[visit + 1] = filled - start
    for visit in range(count):
        offsets[visit + 1] += offsets[visit]
    level = rows, inserted, cutoffs, offsets, members[:filled], overlaid
    return level, (member_sides[:filled], edge_values[:filled], weights[:filled]), any_depends_on_time


@allocating_helper
def list_child_visits(
    sides: Records, scopes: Ints, kinds: Ints, offsets: Ints, members: np.ndarray, member_sides: np.ndarray
) -> tuple[tuple[Ints, Ints, Ints], Ints]:
    """Return the scopes, nodes and kinds of the distinct visits one level down, and each member's visit."""
    keys = create_pair_table(len(members))
    visit_indices = np.empty(len(keys), np.int32)
    child_scopes, child_nodes = np.empty(len(members), np.int64), np.empty(len(members), np.int64)
    child_kinds, children = np.empty(len(members), np.int64), np.empty(len(members), np.int64)
    count = 0
    for visit, scope in enumerate(scopes):
        for index in range(offsets[visit], offsets[visit + 1]):
            entry = find_pair(keys, scope, members[index])
            if not keys[entry]:
                keys[entry] = pack_pair(scope, members[index])
                visit_indices[entry] = count
                child_scopes[count], child_nodes[count], child_kinds[count] = scope, members[index], kinds[visit]
                if len(member_sides) and member_sides[index] != OWN:
                    child_kinds[count] = sides[kinds[visit], member_sides[index]].neighbor
                count += 1
            children[index] = visit_indices[entry]
    return (child_scopes[:count], child_nodes[:count], child_kinds[:count]), children


@inlined
def _prefetch_samples(tables: Tables, sides: Records, nodes: Ints, kinds: Ints, pending: Ints, index: int) -> None:
    """Expanding reads a sample's descriptor, and then its block in the arena."""
    last = len(pending) - 1
    prefetch(tables.samples, nodes[pending[min(index + 3 * _VISITS_AHEAD, last)]] * tables.samples.shape[1])
    visit = pending[min(index + 2 * _VISITS_AHEAD, last)]
    for side_index in range(sides.shape[1] if nodes[visit] < len(tables.nodes) else 0):
        side = sides[kinds[visit], side_index]
        start = np.int64(tables.samples[nodes[visit], side.adjacency_index].start)
        prefetch(tables.arena, start)
        prefetch(tables.arena, start + min(side.fanout, 16))


@inlined
def _prefetch_members(tables: Tables, sides: Records, nodes: Ints, kinds: Ints, visit: int) -> None:
    for side_index in range(sides.shape[1] if nodes[visit] < len(tables.nodes) else 0):
        side = sides[kinds[visit], side_index]
        for rank in range(min(side.fanout, 32, tables.samples[nodes[visit], side.adjacency_index].length)):
            prefetch(tables.nodes, samples.get_member(tables, nodes[visit], side.adjacency_index, rank))
