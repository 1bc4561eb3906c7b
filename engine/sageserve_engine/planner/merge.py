"""One node's sample on one side: its cached sample, merged with the half-edges that the overlay gives it."""

from typing import NamedTuple

import numpy as np

from sageserve_engine.cache import samples
from sageserve_engine.cache.records import UNREAD
from sageserve_engine.cache.tables import Tables
from sageserve_engine.planner import visibility
from sageserve_engine.planner.misses import MISSING_SAMPLE, add_miss
from sageserve_engine.planner.overlay import NO_NODE, PAGE_ENTRY, Overlay, get_enclosing_scope, is_replaced
from sageserve_graph_store.resolver.workspace import STORED
from sageserve_graph_store.sampling_priority import NO_SCORE, comes_after, decode_score
from sageserve_kernels.arrays import Floats, Hashes, Ints, Records
from sageserve_kernels.jit import allocating_helper, helper, inlined
from sageserve_kernels.pair_table import find_pair

_MAX_COUNTING_SORT_LENGTH = 256


class Scratch(NamedTuple):
    """The candidates, which are the half-edges that the overlay adds to one sample, and the visible stored ones."""

    members: Ints
    scores: Ints
    times: Ints
    hashes: Hashes
    order: Ints
    visible: Records
    weights: Floats


@allocating_helper
def create_scratch(overlay: Overlay, max_timed_fanout: int) -> Scratch:
    size = len(overlay.half_edges)
    visible = np.empty(max_timed_fanout + size if max_timed_fanout else 0, PAGE_ENTRY)
    members, scores, times = np.empty(size, np.int64), np.empty(size, np.int64), np.empty(size, np.int64)
    hashes, order = np.empty(size, np.uint64), np.empty(size, np.int64)
    return Scratch(members, scores, times, hashes, order, visible, np.empty(size, np.float32))


@inlined
def count_added(overlay: Overlay, scope: int, node: int) -> int:
    """Return the number of half-edges that the overlay has for the node, on all sides."""
    count = 0
    while scope != STORED:
        number = overlay.last_half_edges[find_pair(overlay.keys, scope, node)]
        while number:
            count += 1
            number = overlay.half_edges[number - 1].previous
        scope = get_enclosing_scope(overlay, scope)
    return count


@inlined
def merge_sample(
    tables: Tables,
    overlay: Overlay,
    misses: Records,
    scopes: tuple[int, int],
    node: int,
    side: Records,
    settings: tuple[int, bool, int],
    scratch: Scratch,
    out: tuple[np.ndarray, np.ndarray, Floats],
) -> tuple[int, bool, bool, int]:
    """Write the sample's members, edge values and weights to `out`, as in `Samples`. The last two may be empty.

    `scopes` are the view's, and then the same one, or STORED if the overlay has no half-edge for the node. Unless
    `excluded` is NO_NODE, the sample is a history window without that node, and `edge_values` are the edges' times.
    Return its length, or 0 after a miss; whether the overlay changes it; whether it depends on the view's time; and
    its last score if it is full, or else NO_SCORE.
    """
    (view, scope), (half_life, has_times, excluded) = scopes, settings
    members, edge_values, weights = out
    added_count, displaced_count, has_replacements = _collect_candidates(overlay, scope, node, side.number, scratch)
    adjacency, fanout = side.adjacency_index, side.fanout
    is_new = node >= len(tables.nodes)
    # Each displaced member may let one in from beyond the fanout.
    depth, stored_count, cutoff = fanout + displaced_count, 0, NO_SCORE
    is_changed, depends_on_time = is_new or displaced_count > 0, False
    if has_times:
        stored_count, added_count, depends_on_time = _hide_edges(
            tables, overlay, misses, view, node, side, depth, half_life, excluded, scratch, added_count
        )
        if stored_count < 0:
            return 0, False, False, NO_SCORE
    elif not is_new:
        stored_count = samples.get_usable_length(tables, node, adjacency, depth)
        if stored_count < depth and not samples.is_complete(tables, node, adjacency, stored_count):
            add_miss(misses, MISSING_SAMPLE, node, depth)
            return 0, False, False, NO_SCORE
    if not is_new:
        last_hash = np.uint64(0)
        if stored_count >= fanout:
            cutoff = _get_score(tables, node, adjacency, fanout - 1, has_times, scratch)
            last_hash = tables.nodes[_get_member(tables, node, adjacency, fanout - 1, has_times, scratch)].hash
        for index in range(added_count):
            is_changed |= comes_after(cutoff, last_hash, scratch.scores[index], scratch.hashes[index])
    if not is_changed:
        added_count, has_replacements = 0, False
    _sort_candidates(scratch, added_count)

    owner_hash = overlay.hashes[node - len(tables.nodes)] if is_new else tables.nodes[node].hash
    writes_times = len(edge_values) > 0 and has_times and side.timed
    # A model sees a time plus its weight's offset, which only a half-life gives.
    decodes_scores = writes_times and half_life > 0 and excluded == NO_NODE
    writes_weights = len(weights) > 0 and side.reads_weights
    length = rank = taken = 0
    if not (is_changed or has_times or writes_weights):  # the cached members need no merging
        length = rank = min(fanout, stored_count)
        samples.copy_members(tables, node, adjacency, members[:length])
    while length < fanout and (rank < stored_count or taken < added_count):
        member, score, member_hash, time = 0, NO_SCORE, np.uint64(0), 0
        if rank < stored_count:
            member = _get_member(tables, node, adjacency, rank, has_times, scratch)
            if has_replacements and _is_replaced_in_any_scope(overlay, scope, node, side.number, member):
                rank += 1
                continue
            if decodes_scores or taken < added_count or (is_changed and length == fanout - 1):
                score = _get_score(tables, node, adjacency, rank, has_times, scratch)
                member_hash = tables.nodes[member].hash
            time = scratch.visible[rank].time if writes_times else 0
        next_added = scratch.order[taken] if taken < added_count else 0
        if taken < added_count and comes_after(
            score, member_hash, scratch.scores[next_added], scratch.hashes[next_added]
        ):
            member, score = scratch.members[next_added], scratch.scores[next_added]
            member_hash, time = scratch.hashes[next_added], scratch.times[next_added]
            if writes_weights:
                weights[length] = scratch.weights[next_added]
            taken += 1
        else:
            if writes_weights:
                weights[length] = _get_weight(tables, node, adjacency, rank, has_times, scratch)
            rank += 1
        members[length] = member
        if writes_times:
            edge_values[length] = (
                decode_score(score, owner_hash, member_hash, True, half_life) if decodes_scores else time
            )
        length += 1
        if is_changed:
            cutoff = score
    if length < fanout:
        return length, is_changed, depends_on_time, NO_SCORE
    if len(edge_values) and not side.timed:
        edge_values[length - 1] = decode_score(cutoff, owner_hash, owner_hash, False, half_life)
    return length, is_changed, depends_on_time, cutoff


@inlined
def _get_member(tables: Tables, node: int, adjacency: int, rank: int, is_filtered: bool, scratch: Scratch) -> int:
    return int(scratch.visible[rank].member) if is_filtered else samples.get_member(tables, node, adjacency, rank)


@inlined
def _get_score(tables: Tables, node: int, adjacency: int, rank: int, is_filtered: bool, scratch: Scratch) -> int:
    return int(scratch.visible[rank].score) if is_filtered else samples.get_score(tables, node, adjacency, rank)


@helper
def _get_weight(
    tables: Tables, node: int, adjacency: int, rank: int, is_filtered: bool, scratch: Scratch
) -> np.float32:
    if is_filtered:
        return np.float32(scratch.visible[rank].weight)
    return samples.get_weight(tables, node, adjacency, rank, False)


@helper
def _hide_edges(
    tables: Tables,
    overlay: Overlay,
    misses: Records,
    scope: int,
    node: int,
    side: Records,
    depth: int,
    half_life: int,
    excluded: int,
    scratch: Scratch,
    added_count: int,
) -> tuple[int, int, bool]:
    """List the visible stored half-edges, and drop the hidden candidates.

    Return the number of the first, or -1 after a miss; the number of candidates; and whether they depend on the time.
    """
    owner = node, visibility.get_owner_time(tables, overlay, misses, scope, node, side)
    if owner[1] == UNREAD:
        return -1, 0, False
    stored_count, depends_on_time = 0, False
    if node < len(tables.nodes):
        stored_count, depends_on_time = visibility.list_visible(
            tables, overlay, misses, scope, side, owner, depth, half_life, excluded, scratch.visible
        )
    count = 0
    for index in range(added_count):
        member, time = scratch.members[index], scratch.times[index]
        status, _ = visibility.classify_edge(tables, overlay, misses, scope, side, owner, member, time, excluded)
        scratch.members[count], scratch.times[count], scratch.weights[count] = member, time, scratch.weights[index]
        scratch.scores[count], scratch.hashes[count] = scratch.scores[index], scratch.hashes[index]
        count += status == visibility.VISIBLE
        depends_on_time |= status == visibility.HIDDEN and member != excluded
        stored_count = -1 if status == visibility.UNKNOWN else stored_count
    return stored_count, count, depends_on_time


@inlined
def _collect_candidates(overlay: Overlay, scope: int, node: int, side: int, scratch: Scratch) -> tuple[int, int, bool]:
    """Return the number of half-edges that it lists, how many displace a stored one, and whether any replaces one."""
    count = displaced_count = 0
    has_replacements = False
    current = scope
    while current != STORED:
        number = overlay.last_half_edges[find_pair(overlay.keys, current, node)]
        while number:
            half_edge = overlay.half_edges[number - 1]
            number = half_edge.previous
            if half_edge.side != side:
                continue
            has_replacements |= half_edge.replaces
            displaced_count += half_edge.displaces
            is_overridden = current != scope and is_replaced(overlay, scope, node, side, half_edge.member)
            if half_edge.score != NO_SCORE and not is_overridden:
                scratch.members[count], scratch.scores[count] = half_edge.member, half_edge.score
                scratch.hashes[count], scratch.times[count] = half_edge.hash, half_edge.time
                scratch.weights[count] = half_edge.weight
                count += 1
        current = get_enclosing_scope(overlay, current)
    return count, displaced_count, has_replacements


@helper
def _is_replaced_in_any_scope(overlay: Overlay, scope: int, node: int, side: int, member: int) -> bool:
    while scope != STORED and not is_replaced(overlay, scope, node, side, member):
        scope = get_enclosing_scope(overlay, scope)
    return scope != STORED


@inlined
def _sort_candidates(scratch: Scratch, count: int) -> None:
    """Set `order` to the indices of the first `count` candidates, by score and then by hash."""
    scores, hashes, order = scratch.scores, scratch.hashes, scratch.order
    if count > _MAX_COUNTING_SORT_LENGTH:
        _sort_large(scores, hashes, order, count)
        return
    for index in range(count):
        order[index] = -1
    for index in range(count):  # counting has no branches to mispredict
        score, own_hash = scores[index], hashes[index]
        rank = 0
        for other in range(count):
            rank += (scores[other] < score) | ((scores[other] == score) & (hashes[other] < own_hash))
        while order[rank] >= 0:  # two ids with one hash
            rank += 1
        order[rank] = index


@helper
def _sort_large(scores: Ints, hashes: Hashes, order: Ints, count: int) -> None:
    for index in range(count):
        order[index] = index
    gap = count
    while gap > 1:
        gap = max(1, gap * 5 // 11)
        for last in range(gap, count):
            moved, index = order[last], last
            while index >= gap and comes_after(
                scores[order[index - gap]], hashes[order[index - gap]], scores[moved], hashes[moved]
            ):
                order[index] = order[index - gap]
                index -= gap
            order[index] = moved
