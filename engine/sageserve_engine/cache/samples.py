"""Cached samples: for each node and side, a prefix of its neighbours in order of score, and then of hash.

Scores are stored only where the two ids' hashes do not determine them, as with weights and times. Times are stored
only where the scores do not determine them, which is in a graph with a half-life. Weights are stored only in a graph
with times, and only for a sample in which one is not 1.
"""

from typing import NamedTuple

import numpy as np

from sageserve_engine.cache import arena
from sageserve_engine.cache.tables import PREFETCH_DISTANCE, Tables
from sageserve_graph_store import sampling_priority
from sageserve_graph_store.sampling_priority import NO_SCORE, comes_after
from sageserve_kernels.arrays import Floats, Hashes, Ints
from sageserve_kernels.jit import helper, inlined, kernel, prefetch

# Beyond the fanout, so that removing an edge seldom forces a sample to be read again.
SPARE_MEMBERS = 3
# In a graph with times, so that an event that is tied or a little late seldom needs a page.
SPARE_TIMED_MEMBERS = 32
_SPARE_CAPACITY = 2  # members, in the block of a sample that has been edited
_Members = tuple[Ints, Hashes, Ints, Ints, Floats]  # their slots, hashes, scores, times and weights


class EdgeValues(NamedTuple):
    """Parallel to some half-edges. Either array is empty if it is not needed."""

    times: Ints = np.empty(0, np.int64)
    weights: Floats = np.empty(0, np.float32)

    def take(self, indices: Ints) -> EdgeValues:
        return EdgeValues(*(values[indices] if len(values) else values for values in self))  # type: ignore[arg-type]


NO_EDGE_VALUES = EdgeValues()


class HalfEdgeEdits(NamedTuple):
    """Changes to half-edges, grouped by sample. A node that is not cached has a slot below 1."""

    owners: Ints
    relations: Ints
    neighbors: Ints
    hashes: Hashes  # of the neighbours
    scores: Ints  # NO_SCORE removes the half-edge
    times: Ints = NO_EDGE_VALUES.times  # empty unless times are stored
    weights: Floats = NO_EDGE_VALUES.weights  # empty if all are 1, or the graph has no times


@inlined
def get_usable_length(tables: Tables, slot: int, relation: int, max_length: int) -> int:
    """Return the number of the sample's members, up to `max_length`, that precede the first evicted one."""
    sample = tables.samples[slot, relation]
    length = min(sample.length, max_length)
    if sample.written < tables.counters[0].last_eviction:
        for rank in range(length):
            if not is_member_cached(tables, slot, relation, rank):
                return rank
    return int(length)


@inlined
def is_member_cached(tables: Tables, slot: int, relation: int, rank: int) -> bool:
    written = tables.samples[slot, relation].written
    return bool(
        written >= tables.counters[0].last_eviction
        or tables.nodes[get_member(tables, slot, relation, rank)].slot_generation <= written
    )


@inlined
def is_complete(tables: Tables, slot: int, relation: int, length: int) -> bool:
    """Whether the first `length` members are all the neighbours that the node has."""
    sample = tables.samples[slot, relation]
    return bool(sample.complete and length == sample.length)


@inlined
def get_member(tables: Tables, slot: int, relation: int, rank: int) -> int:
    return int(tables.arena[np.int64(tables.samples[slot, relation].start) + rank])


@inlined
def copy_members(tables: Tables, slot: int, relation: int, out: np.ndarray) -> None:
    """Fill `out` with the sample's first members."""
    members = tables.arena[tables.samples[slot, relation].start :]
    for rank in range(len(out)):
        out[rank] = members[rank]


@inlined
def get_score(tables: Tables, slot: int, relation: int, rank: int) -> int:
    sample = tables.samples[slot, relation]
    if not sample.scored:
        return _compute_unweighted_score(tables, slot, get_member(tables, slot, relation, rank))
    return _read_integer(tables, np.int64(sample.start) + sample.length + 2 * rank)


@inlined
def get_time(tables: Tables, slot: int, relation: int, rank: int, half_life: int) -> int:
    """Return the time of a timed edge, in microseconds."""
    sample = tables.samples[slot, relation]
    if not half_life:
        return -get_score(tables, slot, relation, rank)
    return _read_integer(tables, np.int64(sample.start) + 3 * sample.length + 2 * rank)


@inlined
def get_weight(tables: Tables, slot: int, relation: int, rank: int, is_timed: bool) -> np.float32:
    if is_timed or not tables.samples[slot, relation].scored:
        return _get_stored_weight(tables, slot, relation, rank)
    member = get_member(tables, slot, relation, rank)
    priority = sampling_priority.decode_priority(get_score(tables, slot, relation, rank))
    return np.float32(sampling_priority.draw(tables.nodes[slot].hash, tables.nodes[member].hash) / priority)


@inlined
def _get_stored_weight(tables: Tables, slot: int, relation: int, rank: int) -> np.float32:
    sample = tables.samples[slot, relation]
    if not sample.weights_offset:
        return np.float32(1)
    index = np.int64(sample.start) + np.int64(sample.weights_offset) * sample.length + rank
    return np.int32(tables.arena[index]).view(np.float32)


@inlined
def _read_integer(tables: Tables, index: np.int64) -> int:
    return int(np.int64(tables.arena[index]) << 32 | np.int64(tables.arena[index + 1]) & 0xFFFFFFFF)


@inlined
def _write_integer(tables: Tables, index: np.int64, value: int) -> None:
    tables.arena[index], tables.arena[index + 1] = value >> 32, np.int32(value)


@kernel
def put(
    tables: Tables,
    relations: Ints,
    owners: Ints,
    offsets: Ints,
    members: Ints,
    scores: Ints,
    depth: int,
    times: Ints,
    weights: Floats,
) -> None:
    """Store `ReadSamples`. A member with no slot truncates its sample."""
    counters = tables.counters[0]
    for index, slot in enumerate(owners):
        prefetch(tables.samples, owners[min(index + PREFETCH_DISTANCE, len(owners) - 1)] * tables.samples.shape[1])
        if slot <= 0:
            continue
        first = offsets[index]
        read = offsets[index + 1] - offsets[index]
        length, scored = 0, len(times) > 0
        while length < read and members[first + length] > 0:
            if len(scores) and not scored:
                scored = scores[first + length] != _compute_unweighted_score(tables, slot, members[first + length])
            length += 1
        own_scores = scores[first:] if scored else scores[:0]
        is_whole = length == read and read < depth
        columns = members[first:], own_scores, times[first:], weights[first:]
        _write(tables, slot, relations[index], columns, length, is_whole, 0)
        # The part that was not cached may have been edited, or may have lost a removed node.
        sample = tables.samples[slot, relations[index]]
        sample.changed = max(tables.nodes[slot].edited, counters.last_removal_change)


@kernel
def apply_edits(tables: Tables, edits: HalfEdgeEdits, sequence: int) -> None:
    """Apply the edits of the log entry with this `sequence`."""
    first = 0
    while first < len(edits.owners):
        slot = edits.owners[first]
        relation = edits.relations[first]
        after = first + 1
        while after < len(edits.owners) and edits.owners[after] == slot and edits.relations[after] == relation:
            after += 1
        if slot > 0:
            sample = tables.samples[slot, relation]
            tables.nodes[slot].edited = max(tables.nodes[slot].edited, sequence)
            capacity = sample.length + after - first
            slots, hashes = np.empty(capacity, np.int64), np.empty(capacity, np.uint64)
            scores, times = np.empty(capacity, np.int64), np.zeros(capacity, np.int64)
            scratch = slots, hashes, scores, times, np.empty(capacity, np.float32)
            if _apply_sample_edits(tables, slot, relation, edits, first, after, scratch):
                sample.changed = max(sample.changed, sequence)
        first = after


@inlined
def _apply_sample_edits(
    tables: Tables, slot: int, relation: int, edits: HalfEdgeEdits, first: int, after: int, scratch: _Members
) -> bool:
    """Apply `edits[first:after]`, and return whether the cached prefix has changed."""
    members, hashes, scores, times, weights = scratch
    has_times = len(edits.times) > 0
    length = get_usable_length(tables, slot, relation, len(members))
    for rank in range(length):
        members[rank] = get_member(tables, slot, relation, rank)
        hashes[rank] = tables.nodes[members[rank]].hash
        scores[rank] = get_score(tables, slot, relation, rank)
        weights[rank] = _get_stored_weight(tables, slot, relation, rank)
        if has_times:
            times[rank] = get_time(tables, slot, relation, rank, 1)
    # Every neighbour that sorts at or before the horizon is cached.
    horizon, horizon_hash = _get_last(scratch, length)
    if is_complete(tables, slot, relation, length):
        horizon = NO_SCORE
    depth = max(length, tables.counters[0].sample_depth)
    scored = has_times or (length > 0 and tables.samples[slot, relation].scored)
    changed = False

    for end in range(first, after):
        neighbor = edits.neighbors[end]
        id_hash = edits.hashes[end]
        score, time = edits.scores[end], edits.times[end] if has_times else 0
        weight = edits.weights[end] if len(edits.weights) else np.float32(1)
        rank = 0
        while rank < length and members[rank] != neighbor:
            rank += 1
        if rank < length and scores[rank] == score and times[rank] == time and weights[rank] == weight:
            continue
        if rank < length:
            length -= 1
            for later in range(rank, length):
                _copy_member(scratch, later + 1, later)
            changed = True
        if score == NO_SCORE or comes_after(score, id_hash, horizon, horizon_hash):
            continue
        changed = True
        rank = length
        while rank > 0 and comes_after(scores[rank - 1], hashes[rank - 1], score, id_hash):
            _copy_member(scratch, rank - 1, rank)
            rank -= 1
        members[rank] = neighbor
        hashes[rank] = id_hash
        scores[rank], times[rank], weights[rank] = score, time, weight
        length += 1
        if neighbor <= 0 or length > depth:
            length = rank if neighbor <= 0 else depth
            horizon, horizon_hash = _get_last(scratch, length)
        scored = scored or (neighbor > 0 and score != _compute_unweighted_score(tables, slot, neighbor))

    if changed:
        columns = members, scores if scored else scores[:0], times if has_times else times[:0], weights
        _write(tables, slot, relation, columns, length, horizon == NO_SCORE, _SPARE_CAPACITY)
    return changed


@inlined
def _compute_unweighted_score(tables: Tables, slot: int, member: int) -> int:
    return sampling_priority.score(tables.nodes[slot].hash, tables.nodes[member].hash, np.float32(1))


@inlined
def _get_last(scratch: _Members, length: int) -> tuple[int, np.uint64]:
    _, hashes, scores, _, _ = scratch
    return (scores[length - 1], hashes[length - 1]) if length else (-NO_SCORE, np.uint64(0))


@inlined
def _copy_member(scratch: _Members, source: int, target: int) -> None:
    members, hashes, scores, times, weights = scratch
    members[target], times[target], weights[target] = members[source], times[source], weights[source]
    hashes[target] = hashes[source]
    scores[target] = scores[source]


@helper
def _write(
    tables: Tables,
    slot: int,
    relation: int,
    columns: tuple[Ints, Ints, Ints, Floats],
    length: int,
    complete: bool,
    spare: int,
) -> None:
    """`weights` and `times` may be empty, and `scores` if `times` is. If the arena is full, no sample is left."""
    members, scores, times, weights = columns
    sample = tables.samples[slot, relation]
    clock = tables.counters[0].clock  # read before the allocation, which may evict a member
    words_per_member = 5 if len(times) else 3 if len(scores) else 1
    weights_offset = 0
    for rank in range(min(length, len(weights))):
        weights_offset = words_per_member if weights[rank] != 1 else weights_offset
    words_per_member += weights_offset > 0
    if not arena.reserve(tables, slot, relation, words_per_member * length, words_per_member * spare):
        return
    start = np.int64(sample.start)
    for rank in range(length):
        tables.arena[start + rank] = members[rank]
        if len(scores):
            _write_integer(tables, start + length + 2 * rank, scores[rank])
        if len(times):
            _write_integer(tables, start + 3 * length + 2 * rank, times[rank])
        if weights_offset:
            tables.arena[start + weights_offset * length + rank] = np.float32(weights[rank]).view(np.int32)
    sample.length = length
    sample.weights_offset = weights_offset
    sample.complete = complete
    sample.scored = len(scores) > 0
    sample.written = clock
