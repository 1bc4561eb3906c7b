"""Eviction from the graph tier: approximate LFU, with a bonus for recent use.

A cursor cycles through a resource, and evicts the lowest score among a few candidates. The bonus protects nodes of
calls that are still waiting for their other reads. Nodes used in the current tick are pinned.
"""

import numpy as np

from sageserve_engine.cache import id_index
from sageserve_engine.cache.tables import PREFETCH_DISTANCE, ROWS, SLOTS, TICKS, VACANT, Tables, grow
from sageserve_kernels.jit import helper, inlined, prefetch

# Each block of the arena follows a header of two words: its owner's key, or FREED, and its size.
HEADER_WORDS = 2
FREED = -1
PINNED = 2**20
_CANDIDATE_COUNT = 6
_RECENT_TICKS = 4
_RECENCY_BONUS = 256


@inlined
def compute_retention_score(tables: Tables, slot: int) -> int:
    """Return PINNED for a node used in this tick, or else its use count plus a recency bonus. The lowest is evicted."""
    node = tables.nodes[slot]
    age = (tables.counters[0].tick - node.touched) % TICKS
    if age == 0:
        return PINNED
    return int(node.uses + (_RECENCY_BONUS * (_RECENT_TICKS - age + 1) if age <= _RECENT_TICKS else 0))


@helper
def take_slot(tables: Tables) -> int:
    """Return a vacant slot, evicting a node if necessary, or 0 if all are pinned."""
    slots = tables.resources[SLOTS]
    if not slots.first_vacant:
        if grow(tables, SLOTS, 1):
            tables.nodes[slots.count].slot_generation = VACANT
            return int(slots.count)
        victim = _find_victim(tables, SLOTS)
        if not victim:
            return 0
        evict_node(tables, victim)
    slot = slots.first_vacant
    slots.first_vacant = tables.nodes[slot].id_start
    return int(slot)


@helper
def take_row(tables: Tables) -> int:
    """Return a vacant feature row, evicting one if necessary, or 0 if all are pinned."""
    rows = tables.resources[ROWS]
    if not rows.first_vacant:
        if grow(tables, ROWS, 1):
            return int(rows.count)
        victim = _find_victim(tables, ROWS)
        if not victim:
            return 0
        _free_row(tables, victim)
    row = rows.first_vacant
    rows.first_vacant = -tables.row_owners[row]
    return int(row)


@helper
def evict_node(tables: Tables, slot: int) -> None:
    """Samples that list the slot detect the eviction by its `slot_generation`, so no reverse index is needed."""
    counters = tables.counters[0]
    node = tables.nodes[slot]
    id_index.remove_slot(tables, slot)
    free_block(tables, node.id_start)
    for relation in range(tables.samples.shape[1]):
        drop_sample(tables, slot, relation)
    _free_row(tables, slot)
    counters.existing -= node.exists
    counters.clock += 1
    counters.last_eviction = counters.clock
    free_slot(tables, slot)


@inlined
def free_slot(tables: Tables, slot: int) -> None:
    node, slots = tables.nodes[slot], tables.resources[SLOTS]
    node.slot_generation = VACANT
    node.exists = False
    node.id_start = slots.first_vacant
    slots.first_vacant = slot


@inlined
def drop_sample(tables: Tables, slot: int, relation: int) -> None:
    sample = tables.samples[slot, relation]
    if sample.start:
        free_block(tables, sample.start)
    sample.start = 0
    sample.length = 0
    sample.complete = False


@inlined
def free_block(tables: Tables, start: int) -> None:
    tables.arena[np.int64(start) - HEADER_WORDS] = FREED
    tables.counters[0].arena_live -= HEADER_WORDS + get_block_words(tables, start)


@inlined
def get_block_words(tables: Tables, start: int) -> int:
    return int(tables.arena[np.int64(start) - 1])


@inlined
def _free_row(tables: Tables, slot: int) -> None:
    node, rows = tables.nodes[slot], tables.resources[ROWS]
    if node.feature_row:
        tables.row_owners[node.feature_row] = -rows.first_vacant
        rows.first_vacant = node.feature_row
        node.feature_row = 0


@helper
def _find_victim(tables: Tables, resource_type: int) -> int:
    """Return the slot whose node loses its slot or its row, or 0 if all are pinned. The resource has no vacancy."""
    resource = tables.resources[resource_type]
    tick = tables.counters[0].tick
    if resource.exhausted_at == tick:
        return 0
    victim = 0
    lowest = PINNED
    for examined_count in range(1, resource.count + 1):
        resource.cursor = resource.cursor + 1 if resource.cursor < resource.count else 1
        slot = resource.cursor
        if resource_type == ROWS:
            prefetch(
                tables.nodes, np.int64(tables.row_owners[min(resource.cursor + PREFETCH_DISTANCE, resource.count)])
            )
            slot = tables.row_owners[resource.cursor]
        candidate = compute_retention_score(tables, slot)
        if candidate < lowest:
            victim, lowest = slot, candidate
        if victim and examined_count >= (_CANDIDATE_COUNT if lowest < _RECENCY_BONUS else 4 * _CANDIDATE_COUNT):
            break
    if not victim:
        resource.exhausted_at = tick
    return victim
