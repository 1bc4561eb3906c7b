"""Inserting nodes and their features into the graph tier, and evicting them. What does not fit is skipped."""

import numpy as np

from sageserve_engine.cache import arena, id_index
from sageserve_engine.cache.eviction import evict_node, free_slot, take_row, take_slot
from sageserve_engine.cache.tables import PREFETCH_DISTANCE, VACANT, Tables, record_use
from sageserve_kernels.arrays import Bytes, Flags, Floats, Hashes, Ints
from sageserve_kernels.ids import load_word
from sageserve_kernels.jit import inlined, kernel, prefetch


@kernel
def add(tables: Tables, text: Bytes, starts: Ints, ends: Ints, hashes: Hashes, exists: Flags) -> Ints:
    """Return the slot of each id `text[starts[i]:ends[i]]`, or 0 if the tier is full. `exists` is never cleared."""
    slots = np.zeros(len(hashes), np.int64)
    for index in range(len(hashes)):
        id_index.prefetch_ahead(tables, hashes, index)
        slot = id_index.find_slot(tables, text, starts[index], ends[index], hashes[index])
        if not slot:
            slot = _create_node(tables, text, starts[index], ends[index], hashes[index])
        if slot:
            record_use(tables, slot)
            if exists[index] and not tables.nodes[slot].exists:
                tables.nodes[slot].exists = True
                tables.counters[0].existing += 1
        slots[index] = slot
    return slots


@kernel
def put_features(tables: Tables, slots: Ints, features: Floats, changed: int) -> None:
    """`features` is (len(slots), width). `changed` is the sequence of the entry that set them, or 0 for a read."""
    for index, slot in enumerate(slots):
        prefetch(tables.nodes, slots[min(index + PREFETCH_DISTANCE, len(slots) - 1)])
        if slot <= 0:
            continue
        node = tables.nodes[slot]
        node.features_changed = max(node.features_changed, changed)
        if not node.feature_row:
            node.feature_row = take_row(tables)
        if node.feature_row:
            tables.row_owners[node.feature_row] = slot
            source = features[index]
            target = tables.features[node.feature_row]
            for column in range(len(source)):
                target[column] = source[column]


@kernel
def gather_hashes(tables: Tables, references: Ints, request_hashes: Hashes) -> Hashes:
    """Return the id hash behind each reference, which is a feature row, or ~i for `request_hashes[i]`."""
    hashes = np.empty(len(references), np.uint64)
    for index, row in enumerate(references):
        hashes[index] = tables.nodes[tables.row_owners[row]].hash if row >= 0 else request_hashes[~row]
    return hashes


@kernel
def evict(tables: Tables, slots: Ints) -> None:
    for slot in slots:
        if slot > 0 and tables.nodes[slot].slot_generation != VACANT:
            evict_node(tables, slot)


@inlined
def _create_node(tables: Tables, text: Bytes, start: int, end: int, id_hash: np.uint64) -> int:
    slot = take_slot(tables)
    if not slot:
        return 0
    id_start = arena.allocate(tables, arena.get_id_key(tables, slot), (end - start + 3) // 4)
    if not id_start:
        free_slot(tables, slot)
        return 0
    for byte in range(end - start):
        tables.arena_bytes[4 * id_start + byte] = text[start + byte]
    counters = tables.counters[0]
    node = tables.nodes[slot]
    counters.clock += 1
    node.hash = id_hash
    node.slot_generation = counters.clock
    node.id_start = id_start
    node.id_length, node.id_prefix = end - start, load_word(text, start, end - start)
    node.feature_row = 0
    node.uses = 0
    node.exists = False
    # Its last change is unknown, so its stamps are the latest possible.
    node.features_changed, node.edited = counters.last_node_change, counters.sequence
    for relation in range(tables.samples.shape[1]):
        sample = tables.samples[slot, relation]
        sample.changed = counters.sequence
        sample.start = 0
        sample.length = 0
        sample.complete = False
    id_index.insert_slot(tables, slot)
    return slot
