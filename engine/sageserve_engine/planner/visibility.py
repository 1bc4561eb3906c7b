"""Which edges a node sees as of a time. Times are in microseconds.

An edge is visible if it and both of its ends are earlier than the view's time, and it is not older than the model's
`keep`. The time of the view's own node is ignored, and that node's own links are always visible.
"""

import numpy as np

from sageserve_engine.cache import records, samples
from sageserve_engine.cache.records import UNREAD
from sageserve_engine.cache.tables import Tables
from sageserve_engine.planner.misses import MISSING_PAGE, MISSING_RECORD, MISSING_SAMPLE, add_miss
from sageserve_engine.planner.overlay import NO_NODE, Overlay, find_input_row, find_page
from sageserve_graph_store.resolver.workspace import FIRST_PRIVATE, SHARED, STORED
from sageserve_graph_store.sampling_priority import NO_SCORE
from sageserve_graph_store.timestamps import NO_TIME
from sageserve_kernels.arrays import Flags, Ints, Records
from sageserve_kernels.jit import allocating_helper, helper, inlined

HIDDEN, VISIBLE, UNKNOWN = range(3)


@allocating_helper
def assign_views(
    tables: Tables,
    overlay: Overlay,
    row_states: Records,
    rows: Ints,
    targets: tuple[Ints, Ints, Ints],
    kinds: tuple[Flags, Flags],
    settings: tuple[int, int, int, int, int],
) -> tuple[Ints, Flags, Ints]:
    """Set every scope's view, and move each target whose own time matters to the private scope of its row.

    `rows` are the targets' indices in `row_states`, less `first_row`. `kinds` says which of the model's kinds have
    times, and which are answered as of their own. `as_of` may be NO_TIME, and `keep` 0.
    Return each target's time, whether that follows the graph's clock, and the slots whose records must first be read.
    """
    first_row, as_of, keep, stored_clock, shared_clock = settings
    scopes, nodes, target_kinds = targets
    is_timed, is_event = kinds
    _set_view(overlay.views[STORED], _choose_time(as_of, stored_clock), keep, stored_clock)
    _set_view(overlay.views[SHARED], _choose_time(as_of, shared_clock), keep, stored_clock)
    times, follows_clock = np.empty(len(nodes), np.int64), np.empty(len(nodes), np.bool_)
    unread, unread_count = np.empty(len(nodes), np.int64), 0
    for target, node in enumerate(nodes):
        kind, row = target_kinds[target], first_row + rows[target]
        own_time = get_node_time(tables, overlay, scopes[target], node) if is_timed[kind] else NO_TIME
        unread[unread_count] = node
        unread_count += own_time == UNREAD
        is_own_time = as_of == NO_TIME and own_time != NO_TIME and is_event[kind]
        time = own_time if is_own_time else _choose_time(as_of, row_states[row].clock)
        times[target], follows_clock[target] = time, as_of == NO_TIME and not is_own_time
        is_hidden = own_time != NO_TIME and (own_time >= time or (keep > 0 and own_time < time - keep))
        if is_hidden or scopes[target] >= FIRST_PRIVATE:
            scopes[target] = FIRST_PRIVATE + row
            view = overlay.views[scopes[target]]
            _set_view(view, time, keep, stored_clock)
            view.own_node, view.own_time = node if is_hidden else NO_NODE, own_time
    return times, follows_clock, unread[:unread_count]


def get_default_time(clock: int) -> int:
    return clock + 1 if clock != NO_TIME else 0


_get_default_time = inlined(get_default_time)


@inlined
def _choose_time(as_of: int, clock: int) -> int:
    return as_of if as_of != NO_TIME else _get_default_time(clock)


@inlined
def _set_view(view: Records, time: int, keep: int, clock: int) -> None:
    view.time, view.earliest, view.clock = time, time - keep if keep else NO_TIME, clock
    view.own_node, view.is_limited = NO_NODE, time <= clock or keep > 0


@inlined
def get_node_time(tables: Tables, overlay: Overlay, scope: int, node: int) -> int:
    """Return the time of the node's record as this scope sees it, or UNREAD."""
    if node >= len(tables.nodes) or overlay.views[scope].replaces_inputs:
        row = find_input_row(overlay, scope, node)
        if row >= 0:
            return int(overlay.input_times[row])
    return records.get_time(tables, node)


@inlined
def get_owner_time(tables: Tables, overlay: Overlay, misses: Records, scope: int, node: int, side: Records) -> int:
    """Return NO_TIME if the side's owners have no times, or only those of its edges."""
    time = get_node_time(tables, overlay, scope, node) if side.checks_owner_time else NO_TIME
    if time == UNREAD:
        add_miss(misses, MISSING_RECORD, node, 0)
    return time


@inlined
def classify_edge(
    tables: Tables,
    overlay: Overlay,
    misses: Records,
    scope: int,
    side: Records,
    owner: tuple[int, int],
    member: int,
    edge_time: int,
    excluded: int,
) -> tuple[int, int]:
    """Return HIDDEN, VISIBLE or UNKNOWN, and the latest time among the half-edge and its ends.

    `owner` is a node and its time. Unless `excluded` is NO_NODE, that member is hidden, and so are own links.
    """
    view, (node, owner_time) = overlay.views[scope], owner
    member_time = get_node_time(tables, overlay, scope, member) if side.checks_member_time else NO_TIME
    if member_time == UNREAD:
        add_miss(misses, MISSING_RECORD, member, 0)
        return UNKNOWN, NO_TIME
    latest = since = max(edge_time, max(owner_time, member_time))
    if view.own_node in (node, member):
        other_time = member_time if node == view.own_node else owner_time
        since = max(edge_time, other_time)
        if side.is_key:
            is_own_link = (node == view.own_node) == (side.number % 2 == 1) and since <= view.own_time
        else:
            is_own_link = edge_time == view.own_time and other_time < view.own_time
        if is_own_link and excluded == NO_NODE:
            return VISIBLE, latest
    age_time = edge_time if side.timed else latest
    is_visible = since < view.time and (age_time >= view.earliest or age_time == NO_TIME) and member != excluded
    return VISIBLE if is_visible else HIDDEN, latest


@helper
def list_visible(
    tables: Tables,
    overlay: Overlay,
    misses: Records,
    scope: int,
    side: Records,
    owner: tuple[int, int],
    depth: int,
    half_life: int,
    excluded: int,
    out: Records,
) -> tuple[int, bool]:
    """Write a stored node's first `depth` visible half-edges to `out`, from its cached sample or from a page.

    Return their number, or -1 after a miss; and whether they could differ for another time after the graph's clock.
    """
    view, node, adjacency = overlay.views[scope], owner[0], side.adjacency_index
    lowest_score, highest_score = _find_score_range(view, side, owner, half_life)
    # Outside that range of scores, only an edge with the view's own node can be visible.
    seeks_own_edge = view.own_node != NO_NODE and view.own_node != node and excluded == NO_NODE
    page = overlay.pages[find_page(overlay, scope, node, side.number)]
    has_page = page.is_read and page.lowest_score <= lowest_score and page.highest_score >= highest_score
    has_page &= page.has_own_edge or not seeks_own_edge
    length = page.end - page.start if has_page else tables.samples[node, adjacency].length
    is_complete = page.is_complete if has_page else tables.samples[node, adjacency].complete
    count = unknown_count = 0
    first_rank = 0
    if not has_page and -NO_SCORE < lowest_score < NO_SCORE:
        first_rank = _seek_score(tables, node, adjacency, lowest_score, view.own_node if seeks_own_edge else NO_NODE)
    depends_on_time = has_page or first_rank > 0
    for rank in range(first_rank, length):
        if has_page:
            entry = overlay.page_entries[page.start + rank]
            member, score, time, weight = np.int64(entry.member), entry.score, entry.time, entry.weight
        elif samples.is_member_cached(tables, node, adjacency, rank):
            member = np.int64(samples.get_member(tables, node, adjacency, rank))
            score = samples.get_score(tables, node, adjacency, rank)
            time = samples.get_time(tables, node, adjacency, rank, half_life) if side.timed else NO_TIME
            weight = samples.get_weight(tables, node, adjacency, rank, True)  # which a graph with times stores
        else:
            length, is_complete = rank, False
            break
        if score > highest_score and not (seeks_own_edge and (view.own_time < view.earliest or lowest_score > score)):
            depends_on_time = is_complete = True
            break
        status, latest = classify_edge(tables, overlay, misses, scope, side, owner, int(member), time, excluded)
        depends_on_time |= status == HIDDEN or latest > view.clock
        seeks_own_edge &= member != view.own_node
        unknown_count += status == UNKNOWN
        if status == VISIBLE:
            out[count].member, out[count].score, out[count].time, out[count].weight = member, score, time, weight
            count += 1
        if count == depth or unknown_count > 4 * depth:
            break
    if unknown_count:
        return -1, True
    if count == depth or is_complete:
        return count, depends_on_time
    if length < depth and not has_page:
        add_miss(misses, MISSING_SAMPLE, node, depth)
    else:
        miss = add_miss(misses, MISSING_PAGE, node, depth)
        miss.scope, miss.side = scope, side.number
        miss.lowest_score, miss.highest_score = lowest_score, highest_score
    return -1, True


@helper
def _seek_score(tables: Tables, node: int, adjacency: int, lowest_score: int, own_node: int) -> int:
    """Return a rank of the cached sample, before which all scores are below `lowest_score` and none is `own_node`'s."""
    low, high = 0, int(np.int64(tables.samples[node, adjacency].length))
    if not high or samples.get_score(tables, node, adjacency, 0) >= lowest_score:
        return 0
    while low < high:
        middle = (low + high) // 2
        if samples.get_score(tables, node, adjacency, middle) < lowest_score:
            low = middle + 1
        else:
            high = middle
    low = samples.get_usable_length(tables, node, adjacency, low)  # edits do not reach past an evicted member
    for rank in range(low - 1 if own_node != NO_NODE else -1, -1, -1):
        if samples.get_member(tables, node, adjacency, rank) == own_node:
            return rank
    return low


@inlined
def _find_score_range(view: Records, side: Records, owner: tuple[int, int], half_life: int) -> tuple[int, int]:
    """Return the lowest and the highest score of a visible edge, other than one with the view's own node as member."""
    node, owner_time = owner
    is_own = node == view.own_node
    if owner_time >= view.time and not is_own:
        return NO_SCORE, -NO_SCORE
    if half_life or not side.timed:  # so scores are not in order of time
        return -NO_SCORE, NO_SCORE
    if is_own and (side.number % 2 == 1 or not side.is_key):
        return -max(view.time - 1, view.own_time), -min(view.earliest, view.own_time)
    return 1 - view.time, -view.earliest
