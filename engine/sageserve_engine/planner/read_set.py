"""Detecting which vectors later log entries invalidate, so that a call's chunks are all at one version."""

from typing import NamedTuple

import numpy as np

from sageserve_engine.cache.graph_tier import GraphTier
from sageserve_engine.planner.chunk import Chunk
from sageserve_engine.planner.plan import Plan
from sageserve_graph_store.change_log import Change, Head
from sageserve_kernels.arrays import Flags, Hashes, Ints, compute_offsets


class WriteSet(NamedTuple):
    """What some entries of the log have touched."""

    nodes: Hashes  # added, changed or removed
    alters_stored_nodes: bool  # whether any of them was there before
    owners: Hashes  # of changed half-edges, sorted
    scores: Ints  # the lowest score, old or new, of each owner's changed half-edges
    moves_clock: bool

    @classmethod
    def from_entries(cls, first: Head, entries: list[tuple[Head, Change]], directed: bool) -> WriteSet:
        nodes = []
        owners = []
        scores = []
        for head, change in entries:
            nodes += [change.hashes[change.nodes], change.hashes[change.removed_nodes]]
            for ends in change.list_added_half_edges(directed), change.list_removed_half_edges(directed):
                owners.append(change.hashes[ends.owners])
                # In a weighted graph, the log does not hold a half-edge's previous score.
                scores.append(np.zeros_like(ends.scores) if head.weighted else ends.scores)
        all_owners, all_scores = np.concatenate(owners), np.concatenate(scores)
        order = np.lexsort((all_scores, all_owners))
        alters_stored = any(len(change.removed_nodes) or not change.created.all() for _, change in entries)
        moves_clock = entries[-1][0].clock != first.clock
        return cls(np.concatenate(nodes), alters_stored, all_owners[order], all_scores[order], moves_clock)


class SampleReads(NamedTuple):
    """What a head or a ranker has read besides the plan's samples."""

    anchors: Hashes  # (target_count, sample_count): the samples' owners
    rows: Hashes
    keyed_rows: Hashes  # those whose keys were read
    depends_on_time: bool


def get_stored_hashes(tier: GraphTier, numbers: np.ndarray) -> Hashes:
    """A node that is not stored is covered by its name, and takes the hash of the unused slot 0."""
    return np.asarray(tier.tables.nodes["hash"][np.where(numbers < tier.slot_capacity, numbers, 0)])


class ReadSet:
    """The inputs of a chunk's vectors, by id hash, so that it remains valid after evictions."""

    def __init__(self, tier: GraphTier, head: Head, chunk: Chunk, plan: Plan, history: SampleReads | None) -> None:
        self.head = head  # the version at which the vectors that are still current are known to be so
        self._indices = chunk.indices
        self._current = np.ones(len(chunk.indices), np.bool_)
        resolved = plan.resolution
        assert resolved
        self._known = resolved.known
        # A hidden node is not among the inputs, and yet a change to its time may reveal it.
        self._hides_edges = plan.depends_on_time or bool(history and history.depends_on_time)
        self._uses_clock = resolved.details.delta.uses_clock or (
            resolved.follows_clock.any() and (self._hides_edges or plan.has_keep)
        )
        self._history = history
        self._names = resolved.details.delta.hashes
        self._compute_name_owners = chunk.compute_name_owners
        self._stages = plan.stages
        self._lowest_level = plan.top_level - len(plan.stages) + 1

        self._owners = [get_stored_hashes(tier, level.nodes) for level in plan.stages]
        self._leaves = get_stored_hashes(tier, plan.stages[-1].members)

    @property
    def has_current_vectors(self) -> bool:
        return bool(self._current.any())

    def take_stale(self, writes: WriteSet | None) -> Ints:
        """Return the indices of the nodes whose vectors `writes` may have changed, or with None of all nodes."""
        stale = self._current & self._find_touched(writes) if writes else self._current.copy()
        self._current &= ~stale
        return self._indices[stale]

    def _find_touched(self, writes: WriteSet) -> Flags:
        touched = np.zeros(len(self._indices), np.bool_)
        below = np.zeros(len(self._leaves), np.bool_)
        if (self._uses_clock and writes.moves_clock) or (self._hides_edges and writes.alters_stored_nodes):
            return ~touched
        if self._history:
            if (
                np.isin(self._history.rows, writes.nodes).any()
                or np.isin(self._history.keyed_rows, writes.owners).any()
            ):
                return ~touched
            touched[self._known] = np.isin(self._history.anchors, np.append(writes.owners, writes.nodes)).any(axis=1)
        if len(writes.nodes):
            name_owners = self._compute_name_owners()[np.isin(self._names, writes.nodes)]
            if (name_owners < 0).any():
                return ~touched
            touched[name_owners] = True
            below = np.isin(self._leaves, writes.nodes)
        for number, (level, owners) in enumerate(zip(self._stages[::-1], self._owners[::-1]), self._lowest_level):
            touched_members = compute_offsets(below[level.children] if number > 1 else below)
            below = np.diff(touched_members[level.offsets]) > 0
            if number > 1 or writes.alters_stored_nodes:
                below |= np.diff(level.offsets) == 0  # it was not expanded, so its inputs are unknown
            if len(writes.owners):
                match = np.minimum(np.searchsorted(writes.owners, owners), len(writes.owners) - 1)
                below |= (writes.owners[match] == owners) & (writes.scores[match] <= level.cutoffs)
        touched[self._known] |= below
        return touched
