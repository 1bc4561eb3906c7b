"""Whether a cached state is current. No other module decides that, or writes a state's stamps.

A state at level l depends on its node's samples, and on the states at level l - 1 of the node and the samples' members.
At level 0 it depends on the node's values. It is current if none of these has changed since the version at which it was
last verified. Stamps are versions of the graph, so reads and evictions have no effect on them.

A state is cached only if it hides no edge and reads none after the graph's clock. So it serves any time after that,
and serves another view only once that view's samples are found to hide nothing.

Each visit is validated independently, and the result is final, so a plan may reach one state by many paths.
"""

import numpy as np

from sageserve_engine.cache.state_tier import States, claim_row, find_row, pin
from sageserve_engine.cache.tables import PREFETCH_DISTANCE, Tables, record_use
from sageserve_engine.planner.insertion import find_inserted_input
from sageserve_engine.planner.level import OVERLAID, Level
from sageserve_engine.planner.overlay import Overlay, find_input_row, get_lowest_added_score, prefetch_changes
from sageserve_graph_store.resolver.workspace import STORED
from sageserve_kernels.arrays import Floats, Ints, Records
from sageserve_kernels.jit import inlined, kernel, prefetch

# A state that is about to be computed and cached. `index` is its row among the results.
CACHE_WRITE = np.dtype(
    [("index", "i8"), ("slot", "i8"), ("slot_generation", "i8"), ("changed", "i8"), ("cutoff", "i8")]
)


@inlined
def find_current(
    tables: Tables,
    states: States,
    overlay: Overlay,
    misses: Records,
    number: int,
    sides: Records,
    visits: tuple[Ints, Ints, Ints],
    out: tuple[Ints, Ints, Ints],
) -> None:
    """Set a level's `rows`, `inserted` and `cutoffs`, for the visits that need not read their samples."""
    (scopes, nodes, kinds), (rows, inserted, cutoffs) = visits, out
    counters = tables.counters[0]
    for visit in range(len(nodes)):
        _prefetch_ahead(tables, states, overlay, scopes, nodes, visit)
        scope, node = scopes[visit], nodes[visit]
        if node >= len(tables.nodes):
            continue
        record_use(tables, node)
        # Below level 1 there are only features, so there the overlay matters only if it replaces some.
        view = overlay.views[scope]
        if view.is_limited or (scope != STORED and (number > 1 or view.replaces_inputs)):
            continue
        row = find_row(states, node, tables.nodes[node].slot_generation)
        if not row:
            continue
        state = states.records[row]
        if state.verified < counters.sequence:
            if number > 1 or state.verified < counters.last_node_change:
                continue
            if state.verified < tables.nodes[node].edited:
                continue
        if get_lowest_added_score(overlay, scope, node) < state.cutoff:
            own_sides = sides[kinds[visit]]
            for side in range(len(own_sides) if state.insertion_scale else 0):
                if own_sides[side].takes_insertions:
                    inserted[visit] = 1 + find_inserted_input(tables, overlay, misses, scope, node, own_sides, side)
            if not inserted[visit]:
                continue
        _confirm(tables, states, row)
        rows[visit] = row
        cutoffs[visit] = state.cutoff


@inlined
def validate_cached_states(
    tables: Tables, states: States, overlay: Overlay, number: int, level: Level, children: Ints, below: Ints, out: Ints
) -> None:
    """Set `level.rows` for each expanded visit whose state is current, and `out[visit]` to its last change.

    `below` is `out` of the level below, and `children` has each member's visit in that level.
    """
    for visit, node in enumerate(level.nodes):
        if level.rows[visit]:
            out[visit] = OVERLAID if level.inserted[visit] else states.records[level.rows[visit]].changed
            continue
        if level.overlaid[visit]:
            out[visit] = OVERLAID
            continue
        scope = level.scopes[visit]
        changed = 0
        for relation in range(tables.samples.shape[1]):
            changed = max(changed, tables.samples[node, relation].changed)
        for index in range(level.offsets[visit], level.offsets[visit + 1]):
            member = level.members[index]
            if number > 1:
                changed = max(changed, below[children[index]])
            elif overlay.views[scope].replaces_inputs and find_input_row(overlay, scope, member) >= 0:
                changed = OVERLAID
            else:
                changed = max(changed, tables.nodes[member].features_changed)
        row = find_row(states, node, tables.nodes[node].slot_generation)
        if row and changed <= states.records[row].verified:
            _confirm(tables, states, row)
            level.rows[visit] = row
            changed = min(changed, states.records[row].changed)
        out[visit] = changed


@inlined
def find_current_encoding(tables: Tables, states: States, slot: int) -> int:
    """Return the row of a node's state at level 0 if it is current, or else 0."""
    node = tables.nodes[slot]
    row = find_row(states, slot, node.slot_generation)
    if row and node.features_changed <= states.records[row].verified:
        pin(states, row)
        return row
    return 0


@inlined
def record_cache_write(cache_write: Records, tables: Tables, index: int, slot: int, changed: int, cutoff: int) -> None:
    cache_write.index = index
    cache_write.slot = slot
    cache_write.slot_generation = tables.nodes[slot].slot_generation
    cache_write.changed = changed
    cache_write.cutoff = cutoff


@kernel
def store_states(tables: Tables, states: States, cache_writes: Records, results: Floats, sequence: int) -> None:
    """Cache rows of `results`, which were computed at version `sequence`, where the eviction policy admits them.

    The graph tier may have changed meanwhile, and need not be locked: only its use counts are read.
    """
    for cache_write in cache_writes:
        row = claim_row(states, tables, cache_write.slot, cache_write.slot_generation)
        if not row:
            continue
        state = states.records[row]
        state.verified = sequence
        state.changed = cache_write.changed
        state.cutoff = cache_write.cutoff
        state.insertion_scale = 0
        source = results[cache_write.index]
        target = states.values[row]
        for column in range(len(source)):
            target[column] = source[column]


@inlined
def _confirm(tables: Tables, states: States, row: int) -> None:
    states.records[row].verified = tables.counters[0].sequence
    pin(states, row)


@inlined
def _prefetch_ahead(tables: Tables, states: States, overlay: Overlay, scopes: Ints, nodes: Ints, visit: int) -> None:
    far = min(visit + 2 * PREFETCH_DISTANCE, len(nodes) - 1)
    near = min(visit + PREFETCH_DISTANCE, len(nodes) - 1)
    prefetch_changes(overlay, scopes[far], nodes[far])
    prefetch(tables.nodes, nodes[far])
    prefetch(states.row_of, nodes[far])
    if nodes[near] < len(tables.nodes):
        prefetch(states.records, np.int64(states.row_of[nodes[near]]))
        if tables.samples.shape[1] > 1:  # for `find_inserted_input`
            prefetch(tables.samples, nodes[near] * tables.samples.shape[1])
