"""The graph tier as a `WriterCache`: it answers the resolver's reads, and takes this process's commits directly."""

from itertools import pairwise

import numpy as np

from sageserve_engine.cache import samples
from sageserve_engine.cache.graph_cache import GraphCache
from sageserve_engine.cache.tables import Tables
from sageserve_graph_store.change_log import Entry, Head
from sageserve_graph_store.store import Pair, Query, Reply
from sageserve_kernels.arrays import Flags, Hashes, Ints
from sageserve_kernels.ids import Ids
from sageserve_kernels.jit import kernel

# A larger query seldom has all its answers in the tier, and would hold its lock for long.
_MAX_ITEMS_PER_QUERY = 128
# A larger entry is read from the log instead, so that applying it overlaps the next commit's wait for the store.
_MAX_EDGES_PER_APPEND = 512
_NO_SLOTS = np.empty(0, np.int64)


class GraphWriterCache:
    def __init__(self, graph: GraphCache) -> None:
        self._sync = graph.sync
        self._tier = graph.tier

    def get_head(self) -> Head:
        head = self._sync.position.head
        if self._tier.is_at(head):
            return head
        with self._tier.locks.lock_shared():  # another process that shares the tier may have moved it
            return self._sync.get_usable_head() or head

    def record_commit(self, entry: Entry) -> None:
        if len(entry.change.edges) <= _MAX_EDGES_PER_APPEND:
            self._sync.append_entry(entry)

    def find_nodes(self, head: Head, ids: Ids, hashes: Hashes) -> tuple[Flags, Flags] | None:
        tier = self._tier
        with tier.locks.lock_shared():
            if not self._is_at(head):
                return None
            slots = tier.find(ids, hashes)
            has_all_ids = tier.counters["existing"] == head.node_count
        return slots > 0, np.zeros(len(slots), np.bool_) if has_all_ids else slots == 0

    def read(self, head: Head, query: Query) -> Reply | None:
        if len(query.features) + len(query.samples) + len(query.ends) > _MAX_ITEMS_PER_QUERY:
            return None
        _list_members(self._tier.tables, _NO_SLOTS, _NO_SLOTS)  # so that it is not compiled under the lock
        with self._tier.locks.lock_shared():
            if not self._is_at(head):
                return None
            reply = Reply()
            is_answered = (
                (not query.features or self._read_records(list(query.features), reply))
                and (not query.samples or self._read_samples(list(query.samples), reply))
                and (not query.ends or self._read_half_edges(list(query.ends), reply))
            )
        return reply if is_answered else None

    def _is_at(self, head: Head) -> bool:
        return head.graph_uid == self._sync.header.uid and self._tier.is_at(head)

    def _read_records(self, ids: list[bytes], reply: Reply) -> bool:
        tier = self._tier
        slots = self._find_slots(ids)[0]
        if not tier.stores_records or slots.min() <= 0:
            return False
        rows = tier.tables.nodes["feature_row"][slots].astype(np.int64)
        if not (rows.all() and tier.tables.samples["length"][slots, -1].all()):
            return False
        reply.features += tier.copy_inputs(rows, tier.create_empty_inputs()).values.tolist()
        return True

    def _read_samples(self, set_names: list[bytes], reply: Reply) -> bool:
        tier = self._tier
        offsets, members, scores, is_complete = _list_members(tier.tables, *self._find_slots(set_names))
        if not is_complete.all():
            return False
        names = tier.codec.get_member_names(tier.get_ids(members), set_names, np.diff(offsets))
        reply.samples = [names[start:end] for start, end in pairwise(offsets.tolist())]
        reply.scores = scores.tolist()
        return True

    def _read_half_edges(self, pairs: list[Pair], reply: Reply) -> bool:
        slots, adjacency_indices = self._find_slots([name for pair in pairs for name in pair])
        sampled = _list_members(self._tier.tables, slots[::2].copy(), adjacency_indices[::2].copy())
        offsets, members, scores, is_complete = (array.tolist() for array in sampled)
        for index, neighbor in enumerate(slots[1::2].tolist()):
            cached = members[offsets[index] : offsets[index + 1]]
            if neighbor not in cached and not is_complete[index]:
                return False
            reply.ends.append(scores[offsets[index] + cached.index(neighbor)] if neighbor in cached else None)
        return True

    def _find_slots(self, names: list[bytes]) -> tuple[Ints, Ints]:
        """Return the slots and the adjacency indices of ids or set names."""
        ids, adjacency_indices = self._tier.codec.decode_names(Ids.from_list(names))
        return self._tier.find(ids, ids.compute_hashes()), adjacency_indices


@kernel
def _list_members(tables: Tables, slots: Ints, adjacency_indices: Ints) -> tuple[Ints, Ints, Ints, Flags]:
    """Return N samples' (N + 1,) offsets, their cached members' slots and scores, and which of the N are complete."""
    offsets, is_complete = np.zeros(len(slots) + 1, np.int64), np.zeros(len(slots), np.bool_)
    for index, slot in enumerate(slots):
        adjacency, length = adjacency_indices[index], 0
        if slot > 0 and adjacency >= 0:
            length = samples.get_usable_length(tables, slot, adjacency, tables.samples[slot, adjacency].length)
            is_complete[index] = samples.is_complete(tables, slot, adjacency, length)
        offsets[index + 1] = offsets[index] + length
    members, scores = np.empty(offsets[-1], np.int64), np.empty(offsets[-1], np.int64)
    for index, slot in enumerate(slots):
        for rank in range(offsets[index + 1] - offsets[index]):
            members[offsets[index] + rank] = samples.get_member(tables, slot, adjacency_indices[index], rank)
            scores[offsets[index] + rank] = samples.get_score(tables, slot, adjacency_indices[index], rank)
    return offsets, members, scores, is_complete
