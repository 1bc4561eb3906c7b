"""The history windows of a chunk's nodes, from the graph tier and the overlay."""

from typing import NamedTuple

import numpy as np

from sageserve_engine.cache import samples
from sageserve_engine.cache.graph_tier import GraphTier
from sageserve_engine.cache.tables import PREFETCH_DISTANCE, Tables
from sageserve_engine.planner.first_layer import find_input
from sageserve_engine.planner.merge import Scratch, count_added, create_scratch, merge_sample
from sageserve_engine.planner.misses import MISSING_SAMPLE, add_miss
from sageserve_engine.planner.overlay import NO_NODE, Overlay, get_enclosing_scope
from sageserve_engine.planner.read_set import SampleReads
from sageserve_engine.planner.resolution import Resolution
from sageserve_engine.request import History
from sageserve_graph_store.resolver.workspace import FIRST_PRIVATE, STORED
from sageserve_kernels.arrays import Flags, Hashes, Ints, Records, grow_array, select_runs
from sageserve_kernels.jit import helper, inlined, kernel, prefetch
from sageserve_kernels.packed_arguments import PackedArguments
from sageserve_kernels.pair_table import create_pair_table, find_pair, pack_pair
from sageserve_model_store.aggregates.windows import OWN_ANCHOR, WINDOW_LENGTH, Windows
from sageserve_model_store.schema_binding import SchemaBinding

_ANY_TIME = -2  # in place of an excluded node: no edge is hidden


class GatheredWindows(NamedTuple):
    windows: Windows
    anchors: Hashes  # (node_count, window_count): id hashes, or 0 where there is no anchor
    has_keys: Flags  # for each row, whether its kind has any
    depends_on_time: bool  # whether any window could differ for another time after the graph's clock

    def list_reads(self) -> SampleReads:
        rows = self.windows.rows.hashes
        return SampleReads(self.anchors, rows, rows[self.has_keys], self.depends_on_time)

    def take(self, target: int) -> History:
        """Return one target's windows, with only the rows that they need."""
        windows = self.windows
        offsets, members = select_runs(windows.offsets, np.append(0, windows.indices[target]))
        rows, inverse = np.unique(np.append(windows.own_rows[target], windows.members[members]), return_inverse=True)
        indices = np.arange(1, len(offsets) - 1)[None]
        own = Windows(
            windows.rows.take(rows),
            windows.keys[rows],
            inverse[:1],
            indices,
            offsets,
            inverse[1:],
            windows.times[members],
        )
        return History(own, self.anchors[target])


class WindowGatherer:
    def __init__(self, binding: SchemaBinding) -> None:
        specs = [(window.kind, window.key, window.side) for window in binding.model.spec.windows]
        self._specs = np.array(specs, np.int64).reshape(-1, 3)
        self._half_life = binding.schema.half_life
        # The first is for windows, and the second for keys.
        self._sides = np.stack([binding.sides[0], binding.sides[0]], dtype=binding.sides.dtype)
        is_used = binding.sides[0]["fanout"] > 0
        self._sides["fanout"][0] = WINDOW_LENGTH * is_used
        self._sides["fanout"][1] = is_used & binding.sides[0]["is_key"] & (binding.sides[0]["number"] % 2 == 1)

        self._has_keys = self._sides["fanout"][1].any(axis=1)

    def gather(self, tier: GraphTier, resolution: Resolution, misses: Records) -> GatheredWindows | None:
        """Return None if it has added to `misses`."""
        references, arrays, anchors, row_kinds, depends_on_time = _gather_windows(
            resolution.packed, self._sides, self._specs, self._half_life
        )
        if misses[0]["node"]:
            return None
        rows = tier.copy_inputs(references, resolution.request_inputs)
        return GatheredWindows(Windows(rows, *arrays), anchors, self._has_keys[row_kinds], depends_on_time)


@kernel
def _gather_windows(
    resolution: PackedArguments, sides: Records, specs: Ints, half_life: int
) -> tuple[Ints, tuple[Hashes, Ints, Ints, Ints, Ints, Ints], Hashes, Ints, bool]:
    """Return the rows' references, the other fields of `Windows`, the anchors, the rows' kinds, and `depends_on_time`.

    `specs` has rows of (kind, key, side).
    """
    tables, misses, overlay, (scopes, nodes, kinds), _ = resolution.values
    scratch = create_scratch(overlay, WINDOW_LENGTH)
    indices, anchors = np.zeros((len(nodes), len(specs)), np.int64), np.zeros((len(nodes), len(specs)), np.uint64)
    offsets = np.zeros(indices.size + 2, np.int64)
    window_scopes, window_kinds = np.zeros(len(offsets), np.int64), np.zeros(len(offsets), np.int64)
    members, times = np.empty(len(specs) * WINDOW_LENGTH + 1, np.int32), np.empty(len(specs) * WINDOW_LENGTH + 1)
    latest_keys = create_pair_table(indices.size)  # by spec and anchor: the latest window
    latest_windows = np.zeros(len(latest_keys), np.int64)
    window_count, depends_on_time = 1, False
    for target, node in enumerate(nodes):
        scope = scopes[target]
        member_scope = _get_member_scope(tables, overlay, sides[0, kinds[target]], scope, node)
        for index in range(len(specs)):
            kind, key, side_index = specs[index, 0], specs[index, 1], specs[index, 2]
            if kind != kinds[target]:
                continue
            start, anchor = offsets[window_count], node
            if start + WINDOW_LENGTH > len(members):
                members, times = grow_array(members, start, 2 * len(members)), grow_array(times, start, 2 * len(times))
            if key != OWN_ANCHOR:
                key_side = sides[1, kind, key]
                length, is_limited = _sample(
                    tables,
                    overlay,
                    misses,
                    scope,
                    node,
                    key_side,
                    half_life,
                    NO_NODE,
                    scratch,
                    members[start:],
                    times[:0],
                )
                depends_on_time |= is_limited
                if length <= 0:
                    continue
                anchor, kind = np.int64(members[start]), key_side.neighbor
            anchors[target, index] = _get_hash(tables, overlay, anchor)
            side = sides[0, kind, side_index]
            length, is_limited = _sample(
                tables, overlay, misses, scope, anchor, side, half_life, node, scratch, members[start:], times[start:]
            )
            depends_on_time |= is_limited
            if length <= 0:
                continue
            entry = find_pair(latest_keys, index + 1, anchor)
            latest = latest_windows[entry]
            is_shared = latest > 0 and window_scopes[latest] == member_scope
            if is_shared and _has_same_members(members, times, offsets[latest], offsets[latest + 1], start, length):
                indices[target, index] = latest
                continue
            latest_keys[entry] = pack_pair(index + 1, anchor)
            latest_windows[entry] = indices[target, index] = window_count
            window_scopes[window_count], window_kinds[window_count] = member_scope, side.neighbor
            window_count += 1
            offsets[window_count] = start + length

    # The targets' rows come first, and then the members'.
    total = offsets[window_count]
    row_keys = create_pair_table(len(nodes) + total)
    row_indices = np.empty(len(row_keys), np.int32)
    row_nodes, row_scopes = np.empty(len(nodes) + total, np.int64), np.empty(len(nodes) + total, np.int64)
    row_kinds, rows = np.empty(len(nodes) + total, np.int64), np.empty(len(nodes) + total, np.int64)
    exact_times = np.empty(total, np.int64)
    row_count = window = 0
    for index in range(len(rows)):
        if index < len(nodes):
            scope, node, kind = scopes[index], nodes[index], kinds[index]
        else:
            position = index - len(nodes)
            while position >= offsets[window + 1]:
                window += 1
            scope, node, kind = window_scopes[window], np.int64(members[position]), window_kinds[window]
            exact_times[position] = np.int64(times[position])
        entry = find_pair(row_keys, scope, node)
        if not row_keys[entry]:
            row_keys[entry], row_indices[entry] = pack_pair(scope, node), row_count
            row_scopes[row_count], row_nodes[row_count], row_kinds[row_count] = scope, node, kind
            row_count += 1
        rows[index] = row_indices[entry]

    references, keys = np.zeros(row_count, np.int64), np.zeros((row_count, sides.shape[2]), np.uint64)
    key_members = np.empty(1, np.int32)
    for row in range(row_count):
        _prefetch_ahead(tables, row_nodes[:row_count], row)
        scope, node = row_scopes[row], row_nodes[row]
        references[row] = find_input(tables, overlay, misses, True, scope, node)
        for side_index, side in enumerate(sides[1, row_kinds[row]]):
            if not side.fanout:
                continue
            if node >= len(tables.nodes) or count_added(overlay, scope, node):
                side_length = _sample(
                    tables, overlay, misses, scope, node, side, half_life, _ANY_TIME, scratch, key_members, times[:0]
                )[0]
            else:
                side_length = _get_first_member(tables, misses, node, side.adjacency_index, key_members)
            if side_length > 0:
                keys[row, side_index] = _get_hash(tables, overlay, key_members[0])
    arrays = keys, rows[: len(nodes)], indices, offsets[: window_count + 1], rows[len(nodes) :], exact_times
    return references, arrays, anchors, row_kinds[:row_count], depends_on_time


@helper
def _sample(
    tables: Tables,
    overlay: Overlay,
    misses: Records,
    scope: int,
    node: int,
    side: Records,
    half_life: int,
    excluded: int,
    scratch: Scratch,
    members: np.ndarray,
    times: np.ndarray,
) -> tuple[int, bool]:
    """Return the sample's length, and whether it depends on the time."""
    scopes = scope, scope if count_added(overlay, scope, node) else STORED
    settings = half_life, side.has_times and excluded != _ANY_TIME, excluded
    length, _, depends_on_time, _ = merge_sample(
        tables, overlay, misses, scopes, node, side, settings, scratch, (members, times, scratch.weights[:0])
    )
    return length, depends_on_time


@inlined
def _get_first_member(tables: Tables, misses: Records, slot: int, adjacency_index: int, out: np.ndarray) -> int:
    length = samples.get_usable_length(tables, slot, adjacency_index, 1)
    if length:
        out[0] = samples.get_member(tables, slot, adjacency_index, 0)
    elif not samples.is_complete(tables, slot, adjacency_index, 0):
        add_miss(misses, MISSING_SAMPLE, slot, 1)
    return length


@inlined
def _get_member_scope(tables: Tables, overlay: Overlay, sides: Records, scope: int, node: int) -> int:
    """Return the scope that gives the rows and the keys of the node's windows' members.

    That is its private scope only if it points a key to the node, or creates a member.
    """
    if scope < FIRST_PRIVATE:
        return scope
    number = overlay.last_half_edges[find_pair(overlay.keys, scope, node)]
    while number:
        half_edge = overlay.half_edges[number - 1]
        for side in sides:
            affects_member = side.number % 2 == 0 if side.is_key else half_edge.member >= len(tables.nodes)
            if side.number == half_edge.side and affects_member:
                return scope
        number = half_edge.previous
    return get_enclosing_scope(overlay, scope)


@inlined
def _has_same_members(members: np.ndarray, times: np.ndarray, start: int, end: int, other: int, length: int) -> bool:
    if end - start != length:
        return False
    differences = 0
    for index in range(length):
        differences += (members[start + index] != members[other + index]) | (
            times[start + index] != times[other + index]
        )
    return differences == 0


@inlined
def _get_hash(tables: Tables, overlay: Overlay, node: int) -> np.uint64:
    slot_count = len(tables.nodes)
    return np.uint64(tables.nodes[node].hash if node < slot_count else overlay.hashes[node - slot_count])


@inlined
def _prefetch_ahead(tables: Tables, nodes: Ints, index: int) -> None:
    """A row needs its node record and its samples' descriptors, and then their blocks in the arena."""
    far, near = (
        nodes[min(index + 2 * PREFETCH_DISTANCE, len(nodes) - 1)],
        nodes[min(index + PREFETCH_DISTANCE, len(nodes) - 1)],
    )
    prefetch(tables.nodes, far)
    for adjacency_index in range(tables.samples.shape[1]):
        prefetch(tables.samples, far * tables.samples.shape[1] + adjacency_index)
        if near < len(tables.nodes):
            prefetch(tables.arena, np.int64(tables.samples[near, adjacency_index].start))
