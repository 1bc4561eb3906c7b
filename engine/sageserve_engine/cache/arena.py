"""An allocator for variable-length blocks (ids, samples and records) in one array of int32 words.

Blocks are contiguous, except for one gap. The gap grows by absorbing the next block if it is free, or else by moving
that block to its other side. So compaction is incremental, with no long pause.
"""

from sageserve_engine.cache.eviction import (
    FREED,
    HEADER_WORDS,
    PINNED,
    compute_retention_score,
    drop_sample,
    evict_node,
    get_block_words,
)
from sageserve_engine.cache.tables import SLOTS, WORDS, Tables, grow
from sageserve_kernels.jit import helper, inlined

# Above this, compaction would cost too much for each word that it frees, so the arena grows or evicts.
_MAX_LOAD_FACTOR = 7 / 8
_MAX_PASSES = 3
_SCORE_SAMPLE_SIZE = 3
_STRIDE = 1_000_003  # a prime


@inlined
def get_sample_key(tables: Tables, slot: int, relation: int) -> int:
    return int(slot * (tables.samples.shape[1] + 1) + relation)


@inlined
def get_id_key(tables: Tables, slot: int) -> int:
    """Return the block key of a slot's id, which follows the keys of its samples."""
    return get_sample_key(tables, slot, tables.samples.shape[1])


@inlined
def reserve(tables: Tables, slot: int, relation: int, words: int, spare: int) -> bool:
    """Give a sample an uninitialized block of at least `words`. If the arena is full, empty it and return False."""
    sample = tables.samples[slot, relation]
    if words <= (get_block_words(tables, sample.start) if sample.start else 0):
        return True
    drop_sample(tables, slot, relation)
    sample.start = allocate(tables, get_sample_key(tables, slot, relation), words + spare)
    return bool(sample.start)


@helper
def allocate(tables: Tables, key: int, words: int) -> int:
    """Return the start of a new block, or 0 if the arena is full. It may move blocks and evict unpinned nodes."""
    counters = tables.counters[0]
    resource = tables.resources[WORDS]
    size = HEADER_WORDS + words
    pass_count = 0
    while True:
        is_overloaded = counters.arena_live + size > _MAX_LOAD_FACTOR * resource.count
        if counters.gap_start + size <= counters.gap_end:
            header = counters.gap_start
            counters.gap_start += size
            break
        shortfall = counters.arena_end + size - resource.count
        if shortfall <= 0 or (is_overloaded and grow(tables, WORDS, shortfall)):
            header = counters.arena_end
            counters.arena_end += size
            break
        if size > resource.count or (is_overloaded and resource.exhausted_at == counters.tick):
            return 0
        if counters.gap_end < counters.arena_end:
            max_evicted_score = -1
            if is_overloaded:
                max_evicted_score = min(_estimate_low_score(tables) if pass_count < 2 else PINNED, PINNED - 1)
            _grow_gap(tables, max_evicted_score)
            continue
        counters.arena_end = counters.gap_start
        counters.gap_start = counters.gap_end = 0
        pass_count += 1
        if pass_count > _MAX_PASSES and counters.arena_end + size > resource.count:
            resource.exhausted_at = counters.tick
            return 0
    tables.arena[header] = key
    tables.arena[header + 1] = words
    counters.arena_live += size
    return int(header + HEADER_WORDS)


@inlined
def _estimate_low_score(tables: Tables) -> int:
    """Return the lowest retention score among a few strided slots, which is about the lower quartile."""
    words = tables.resources[WORDS]
    slot_count = tables.resources[SLOTS].count
    lowest = PINNED
    for _ in range(_SCORE_SAMPLE_SIZE):
        words.cursor = (words.cursor + _STRIDE) % slot_count
        lowest = min(lowest, compute_retention_score(tables, words.cursor + 1))
    return lowest


@inlined
def _grow_gap(tables: Tables, max_evicted_score: int) -> None:
    """Free, evict or move the block after the gap."""
    counters = tables.counters[0]
    arena = tables.arena
    key = arena[counters.gap_end]
    size = HEADER_WORDS + arena[counters.gap_end + 1]
    slot, relation = divmod(key, tables.samples.shape[1] + 1)
    is_id = relation == tables.samples.shape[1]
    if key != FREED and max_evicted_score >= 0 and compute_retention_score(tables, slot) <= max_evicted_score:
        if is_id:
            evict_node(tables, slot)
        else:
            drop_sample(tables, slot, relation)
    if arena[counters.gap_end] != FREED:
        for word in range(size):
            arena[counters.gap_start + word] = arena[counters.gap_end + word]
        if is_id:
            tables.nodes[slot].id_start = counters.gap_start + HEADER_WORDS
        else:
            tables.samples[slot, relation].start = counters.gap_start + HEADER_WORDS
        counters.gap_start += size
    counters.gap_end += size
