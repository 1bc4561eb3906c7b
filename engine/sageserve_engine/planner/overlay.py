"""A request's delta, indexed by scope and node so that a plan can merge it with the cached graph.

A node's number is its slot in the graph tier or, if it is not stored, the slot capacity plus its name.
"""

from typing import NamedTuple

import numpy as np

from sageserve_engine.cache.tables import PREFETCH_DISTANCE
from sageserve_graph_store.resolver.workspace import FIRST_PRIVATE, SHARED, STORED, UNKNOWN
from sageserve_graph_store.sampling_priority import NO_SCORE, compute_edge_score
from sageserve_kernels.arrays import Flags, Hashes, Ints, Records
from sageserve_kernels.jit import allocating_helper, inlined, kernel, prefetch
from sageserve_kernels.pair_table import create_pair_table, find_pair, hash_pair, pack_pair

# A half-edge that the request adds to a node, changes or removes.
HALF_EDGE = np.dtype(
    [
        ("score", "i8"),  # NO_SCORE removes it
        ("hash", "u8"),  # of the member's id
        ("time", "i8"),
        ("weight", "f4"),
        ("member", "i4"),
        ("previous", "i4"),  # 1 + the index of the one before it with the same scope and node
        ("side", "i2"),
        ("replaces", "?"),  # whether the stored graph or the shared scope may have it too
        ("displaces", "?"),  # whether it may have another score there
    ],
    align=True,
)
# How one scope sees the graph. Its times are in microseconds, and are set only if the graph has any.
VIEW = np.dtype(
    [
        ("time", "i8"),  # it sees what is earlier
        ("earliest", "i8"),  # and not earlier than this, or NO_TIME
        ("clock", "i8"),  # of the stored graph
        ("own_time", "i8"),
        ("own_node", "i8"),  # a node whose own time would hide it, or NO_NODE
        ("is_limited", "?"),  # whether it may hide an edge that is not after `clock`
        ("replaces_inputs", "?"),  # whether it gives a stored node other values
    ],
    align=True,
)
# A range of one adjacency set, which takes the place of the cached sample. See pages.py.
PAGE = np.dtype(
    [
        *((name, "i8") for name in ("start", "end", "lowest_score", "highest_score")),
        *((name, "?") for name in ("is_read", "is_complete", "has_own_edge")),
    ],
    align=True,
)
PAGE_ENTRY = np.dtype([("score", "i8"), ("time", "i8"), ("member", "i4"), ("weight", "f4")])
NO_NODE = -1
_SIDE_BITS = 8

type OverlayTables = tuple[Ints, np.ndarray, np.ndarray, Records, Ints, Records]  # the first fields of an Overlay
type PageTables = tuple[Ints, Records, Records]  # its last
NO_PAGES = np.zeros(1, np.int64), np.zeros(1, PAGE), np.empty(0, PAGE_ENTRY)


class Overlay(NamedTuple):
    keys: Ints  # a pair table of (scope, node), to which the next two are parallel
    input_rows: np.ndarray  # int32: 1 + the index of the node's values among the request's inputs
    last_half_edges: np.ndarray  # int32: 1 + the index of the node's last half-edge
    half_edges: Records
    replaced: Ints  # a pair table of the half-edges that are flagged `replaces`: see `is_replaced`
    views: Records  # by scope
    hashes: Hashes  # by name
    has_context: bool
    input_times: Ints  # of the request's records
    page_keys: Ints  # a pair table of (scope and side, node), to which `pages` is parallel
    pages: Records
    page_entries: Records


@allocating_helper
def index_delta(
    nodes: Records,
    edges: Records,
    numbers: Ints,
    hashes: Hashes,
    source_sides: Ints,
    side_is_used: Flags,
    settings: tuple[int, int, int, int, bool],
) -> tuple[OverlayTables, Hashes]:
    """Return an overlay's tables, and the id hash for each of the request's inputs.

    `nodes` and `edges` are a delta's. `numbers` and `hashes` are by name, and `source_sides` by relation.
    With `feature_row_count` of -1, input i is the record of `nodes[i]`. `half_life` is in microseconds.
    """
    slot_capacity, scope_count, feature_row_count, half_life, is_weighted = settings
    pair_count = len(nodes) + scope_count
    replacing_count = 0
    for edge in edges:
        pair_count += 2 if edge.scope == SHARED else 1  # a private edge has its scope's own node at one end
        replacing_count += 2 * (edge.existed or edge.old_status == UNKNOWN)
    keys, replaced = create_pair_table(pair_count), create_pair_table(replacing_count)

    input_rows, views = np.zeros(len(keys), np.int32), np.zeros(scope_count, VIEW)
    input_hashes = np.zeros(len(nodes) if feature_row_count < 0 else feature_row_count, np.uint64)
    for index, node in enumerate(nodes):
        entry = find_pair(keys, node.scope, numbers[node.node])
        keys[entry] = pack_pair(node.scope, numbers[node.node])
        row = index if feature_row_count < 0 else node.start
        input_rows[entry], input_hashes[row] = row + 1, hashes[node.node]
        views[node.scope].replaces_inputs |= numbers[node.node] < slot_capacity
    for scope in range(FIRST_PRIVATE, scope_count):
        views[scope].replaces_inputs |= views[SHARED].replaces_inputs

    half_edges = np.empty(2 * len(edges), HALF_EDGE)
    # Scores have a loop of their own, where no mispredicted branch delays the logarithms.
    for index, edge in enumerate(edges):
        source, target = hashes[edge.source], hashes[edge.target]
        half_edges[2 * index].score = compute_edge_score(target, source, edge.weight, edge.time, half_life)
        half_edges[2 * index + 1].score = compute_edge_score(source, target, edge.weight, edge.time, half_life)
    last_half_edges = np.zeros(len(keys), np.int32)
    for index, edge in enumerate(edges):
        ahead = edges[min(index + PREFETCH_DISTANCE, len(edges) - 1)]
        prefetch(keys, hash_pair(keys, ahead.scope, numbers[ahead.source]))
        prefetch(last_half_edges, hash_pair(keys, ahead.scope, numbers[ahead.source]))
        is_unread = edge.old_status == UNKNOWN
        for at_source in range(2):
            owner, member = (edge.source, edge.target) if at_source else (edge.target, edge.source)
            side = source_sides[edge.relation] if at_source else 2 * edge.relation
            if not side_is_used[side]:
                continue
            entry = find_pair(keys, edge.scope, numbers[owner])
            keys[entry] = pack_pair(edge.scope, numbers[owner])
            half_edge = half_edges[2 * index + at_source]
            half_edge.hash, half_edge.member, half_edge.side = hashes[member], numbers[member], side
            half_edge.previous, last_half_edges[entry] = last_half_edges[entry], 2 * index + at_source + 1
            half_edge.time, half_edge.weight, half_edge.replaces = edge.time, edge.weight, edge.existed or is_unread
            half_edge.displaces = edge.existed or (is_unread and (is_weighted or edge.weight != 1))
            if not edge.exists:
                half_edge.score = NO_SCORE
            if half_edge.replaces:
                owner_key = entry << _SIDE_BITS | side
                replaced[find_pair(replaced, owner_key, numbers[member])] = pack_pair(owner_key, numbers[member])
    return (keys, input_rows, last_half_edges, half_edges, replaced, views), input_hashes


@kernel
def index_pages(pages: Records, scopes: Ints, nodes: Ints, sides: Ints) -> tuple[Ints, Records]:
    """Return an overlay's `page_keys` and `pages`. The arguments have an element for each page."""
    keys = create_pair_table(len(pages))
    table = np.zeros(len(keys), PAGE)
    for index, node in enumerate(nodes):
        if node > 0:
            entry = find_pair(keys, scopes[index] << _SIDE_BITS | sides[index], node)
            keys[entry], table[entry] = pack_pair(scopes[index] << _SIDE_BITS | sides[index], node), pages[index]
    return keys, table


@inlined
def find_page(overlay: Overlay, scope: int, node: int, side: int) -> int:
    return find_pair(overlay.page_keys, scope << _SIDE_BITS | side, node)


@inlined
def is_replaced(overlay: Overlay, scope: int, node: int, side: int, member: int) -> bool:
    """Whether this scope itself has a half-edge that takes the place of any from an enclosing scope."""
    owner_key = find_pair(overlay.keys, scope, node) << _SIDE_BITS | side
    return bool(overlay.replaced[find_pair(overlay.replaced, owner_key, member)])


@inlined
def find_input_row(overlay: Overlay, scope: int, node: int) -> int:
    """Return the index among the request's inputs of the values that the node has in this scope, or -1."""
    row = overlay.input_rows[find_pair(overlay.keys, scope, node)] if scope != STORED else 0
    if row == 0 and scope > SHARED and overlay.has_context:
        row = overlay.input_rows[find_pair(overlay.keys, SHARED, node)]
    return int(row - 1)


@inlined
def get_enclosing_scope(overlay: Overlay, scope: int) -> int:
    return SHARED if scope > SHARED and overlay.has_context else STORED


@inlined
def get_lowest_added_score(overlay: Overlay, scope: int, node: int) -> int:
    """The overlay leaves a node's sample as it is if its cutoff is at or below the result."""
    lowest = NO_SCORE
    while scope != STORED:
        number = overlay.last_half_edges[find_pair(overlay.keys, scope, node)]
        while number:
            half_edge = overlay.half_edges[number - 1]
            lowest = -NO_SCORE if half_edge.displaces else min(lowest, half_edge.score)
            number = half_edge.previous
        scope = get_enclosing_scope(overlay, scope)
    return lowest


@inlined
def prefetch_changes(overlay: Overlay, scope: int, node: int) -> None:
    entry = hash_pair(overlay.keys, scope, node)
    prefetch(overlay.keys, entry)
    prefetch(overlay.last_half_edges, entry)
