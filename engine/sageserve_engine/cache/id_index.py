"""The index from ids to slots: a hash table with linear probing, which doubles as it fills."""

import numpy as np

from sageserve_engine.cache.tables import PREFETCH_DISTANCE, SLOTS, VACANT, Tables, record_use
from sageserve_kernels.arrays import Bytes, Hashes, Ints
from sageserve_kernels.ids import has_same_bytes, load_word
from sageserve_kernels.jit import helper, inlined, kernel, prefetch

_PREFIX_BYTES = 8


@kernel
def find(tables: Tables, text: Bytes, starts: Ints, ends: Ints, hashes: Hashes) -> Ints:
    """Return, for each id `text[starts[i]:ends[i]]`, its slot, its negated slot if cached as absent, or else 0."""
    slots = np.zeros(len(hashes), np.int64)
    for index in range(len(hashes)):
        prefetch_ahead(tables, hashes, index)
        slot = find_slot(tables, text, starts[index], ends[index], hashes[index])
        if slot:
            record_use(tables, slot)
            slots[index] = slot if tables.nodes[slot].exists else -slot
    return slots


@inlined
def prefetch_ahead(tables: Tables, hashes: Hashes, index: int) -> None:
    """Prefetch the dependent reads of later lookups: the bucket, its node and the next, and a long id's bytes."""
    last, buckets = len(hashes) - 1, tables.buckets
    prefetch(buckets, _hash_to_bucket(tables, hashes[min(index + 3 * PREFETCH_DISTANCE, last)]))
    bucket = _hash_to_bucket(tables, hashes[min(index + 2 * PREFETCH_DISTANCE, last)])
    prefetch(tables.nodes, np.int64(buckets[bucket]))
    prefetch(tables.nodes, np.int64(buckets[_advance_bucket(tables, bucket)]))
    id_hash = hashes[min(index + PREFETCH_DISTANCE, last)]
    bucket = _hash_to_bucket(tables, id_hash)
    first, second = buckets[bucket], buckets[_advance_bucket(tables, bucket)]
    node = tables.nodes[first if tables.nodes[first].hash == id_hash else second]
    prefetch(tables.arena, np.int64(node.id_start) * (node.id_length > _PREFIX_BYTES))


@inlined
def find_slot(tables: Tables, text: Bytes, start: int, end: int, id_hash: np.uint64) -> int:
    bucket = _hash_to_bucket(tables, id_hash)
    while tables.buckets[bucket]:
        slot = np.int64(tables.buckets[bucket])
        node = tables.nodes[slot]
        if node.hash == id_hash and node.id_length == end - start:
            rest = 4 * int(node.id_start) + _PREFIX_BYTES
            has_same_rest = has_same_bytes(
                text, start + _PREFIX_BYTES, tables.arena_bytes, rest, end - start - _PREFIX_BYTES
            )
            if has_same_rest and node.id_prefix == load_word(text, start, end - start):
                return int(slot)
        bucket = _advance_bucket(tables, bucket)
    return 0


@helper
def insert_slot(tables: Tables, slot: int) -> None:
    """Insert a slot whose id is not in the table."""
    counters = tables.counters[0]
    slot_count = tables.resources[SLOTS].count
    if 2 * slot_count <= 1 << counters.bucket_bits:
        _insert_bucket(tables, slot)
        return
    while 2 * slot_count > 1 << counters.bucket_bits:
        counters.bucket_bits += 1
    for bucket in range(1 << counters.bucket_bits):
        tables.buckets[bucket] = 0
    for other in range(1, slot_count + 1):
        if tables.nodes[other].slot_generation != VACANT:
            _insert_bucket(tables, other)


@inlined
def remove_slot(tables: Tables, slot: int) -> None:
    buckets = tables.buckets
    mask = (1 << tables.counters[0].bucket_bits) - 1
    gap = _hash_to_bucket(tables, tables.nodes[slot].hash)
    while buckets[gap] != slot:
        gap = _advance_bucket(tables, gap)
    # Later entries move back into the gap, or probing would stop short of them.
    bucket = _advance_bucket(tables, gap)
    while buckets[bucket]:
        first_bucket = _hash_to_bucket(tables, tables.nodes[buckets[bucket]].hash)
        if (bucket - first_bucket) & mask >= (bucket - gap) & mask:
            buckets[gap] = buckets[bucket]
            gap = bucket
        bucket = _advance_bucket(tables, bucket)
    buckets[gap] = 0


@kernel
def copy_ids(tables: Tables, slots: Ints) -> tuple[Bytes, Ints]:
    """Return these slots' ids concatenated, and `len(slots) + 1` byte offsets."""
    offsets = np.zeros(len(slots) + 1, np.int64)
    for index, slot in enumerate(slots):
        offsets[index + 1] = offsets[index] + tables.nodes[slot].id_length
    text = np.empty(offsets[-1], np.uint8)
    for index, slot in enumerate(slots):
        prefetch(tables.arena, np.int64(tables.nodes[slots[min(index + PREFETCH_DISTANCE, len(slots) - 1)]].id_start))
        start = 4 * np.int64(tables.nodes[slot].id_start)
        for byte in range(offsets[index + 1] - offsets[index]):
            text[offsets[index] + byte] = tables.arena_bytes[start + byte]
    return text, offsets


@inlined
def _insert_bucket(tables: Tables, slot: int) -> None:
    bucket = _hash_to_bucket(tables, tables.nodes[slot].hash)
    while tables.buckets[bucket]:
        bucket = _advance_bucket(tables, bucket)
    tables.buckets[bucket] = slot


@inlined
def _hash_to_bucket(tables: Tables, id_hash: np.uint64) -> int:
    counters = tables.counters[0]
    return int(np.int64((id_hash * counters.bucket_multiplier) >> np.uint64(64 - counters.bucket_bits)))


@inlined
def _advance_bucket(tables: Tables, bucket: int) -> int:
    return int((bucket + 1) & ((1 << tables.counters[0].bucket_bits) - 1))
