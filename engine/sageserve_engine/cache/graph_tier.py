"""The graph tier: ids, raw values and samples at one version of the graph, independent of any model."""

import secrets
from collections.abc import Iterator
from contextlib import contextmanager
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from sageserve_engine.cache import id_index, nodes, records, samples
from sageserve_engine.cache.budget import GraphShape, allocate_graph_budget, get_slot_bytes
from sageserve_engine.cache.locks import TierLocks
from sageserve_engine.cache.memory import PrivateMemory, SharedMemory
from sageserve_engine.cache.samples import NO_EDGE_VALUES, EdgeValues, HalfEdgeEdits
from sageserve_engine.cache.tables import (
    COUNTERS,
    NODE,
    RESOURCE,
    ROWS,
    SAMPLE,
    SLOTS,
    TICKS,
    WORDS,
    Tables,
)
from sageserve_engine.segment_reduce import Rows, gather
from sageserve_graph_store import sampling_priority
from sageserve_graph_store.change_log import Change, HalfEdges, Head
from sageserve_graph_store.codecs import get_codec
from sageserve_graph_store.codecs.base import StorageCodec
from sageserve_graph_store.header import GraphHeader
from sageserve_graph_store.sampling_priority import NO_SCORE
from sageserve_kernels.arrays import Flags, Floats, Hashes, Ints
from sageserve_kernels.ids import Ids
from sageserve_model_store.encoders.inputs import NodeInputs

_MAX_SLOTS = 2**29  # so that a slot, and a block's key, fit in a word
_MAX_WORDS = 2**32 - 1
_NO_SLOTS = np.empty(0, np.int64)


class ReadSamples(NamedTuple):
    """Owner i has `members[offsets[i]:offsets[i + 1]]`, from a read of at most `depth` members."""

    relations: Ints
    owners: Ints
    offsets: Ints
    members: Ints
    scores: Ints  # empty where the hashes give them
    depth: int
    times: Ints = NO_EDGE_VALUES.times  # empty where the scores give them
    weights: Floats = NO_EDGE_VALUES.weights  # empty where the scores give them, or all are 1


class GraphTier:
    """Read it under `locks.lock_shared()`, and change it under `begin_change()`."""

    def __init__(self, budget_bytes: int, memory: PrivateMemory) -> None:
        self._budget_bytes = budget_bytes
        self.locks = TierLocks(memory.file if isinstance(memory, SharedMemory) else None)
        # Each array reserves address space for the whole budget. The counters keep their total use within it.
        self.slot_capacity = min(_MAX_SLOTS, budget_bytes // get_slot_bytes(1)) + 1
        floats = budget_bytes // 4
        self._head = memory.reserve((1,), "S128").array
        counters = memory.reserve((1,), COUNTERS).array
        self.counters = counters[0]
        self._resources = memory.reserve((3,), RESOURCE).array
        self._regions = (
            memory.reserve((max(4, 4 * self.slot_capacity),), np.int32),
            memory.reserve((self.slot_capacity,), NODE),
            memory.reserve((budget_bytes // SAMPLE.itemsize + 1,), SAMPLE),
            memory.reserve((min(_MAX_WORDS, floats),), np.int32),
            memory.reserve((floats,), np.float32),
            memory.reserve((self.slot_capacity,), np.int32),
        )
        buckets, node_records, self._samples, words, self._floats, row_owners = (r.array for r in self._regions)
        self.codec: StorageCodec
        self.stores_records = False  # in the arena, in place of dense rows
        self.stores_times = False  # of the samples' edges, beside their scores
        no_features = self._floats[:0].reshape(0, 1)
        self.tables = Tables(
            counters,
            self._resources,
            buckets,
            node_records,
            self._samples[:0].reshape(0, 1),
            words,
            words.view(np.uint8),
            no_features,
            row_owners,
        )

    @property
    def head(self) -> Head | None:
        """Its version, or None before its first reset, during a change, or after a writer died in one."""
        return _decode(self._head.item(0))

    def get_encoded_head(self) -> bytes:
        """Needs no lock."""
        return self._head.item(0)  # type: ignore[no-any-return]

    def is_at(self, head: Head) -> bool:
        """Needs no lock."""
        return bool(self._head[0] == head.encode())

    @property
    def used_bytes(self) -> int:
        return int(self._resources["count"] @ self._resources["unit_bytes"])

    def count(self, resource: int) -> int:
        """Return the number of slots, rows or words that have been allocated."""
        return int(self._resources[resource]["count"])

    def get_capacity(self, resource: int) -> int:
        """Return the number of slots, rows or words that the budget allows."""
        record = self._resources[resource]
        return int(record["granted"] + self.counters["spare_bytes"] // max(1, record["unit_bytes"]))

    @property
    def can_add_features(self) -> bool:
        return bool(self.count(ROWS) < self.get_capacity(ROWS) or self._resources[ROWS]["first_vacant"])

    def set_header(self, header: GraphHeader) -> None:
        """Set this process's view of the shared arrays to the layout that `header` requires."""
        self.codec = get_codec(header.schema)
        self.stores_records = not header.schema.is_dense
        self.stores_times = header.schema.half_life > 0
        self._reshape(*get_layout(header))

    def find(self, ids: Ids, hashes: Hashes) -> Ints:
        """Return each id's slot if it exists, its negated slot if it is cached as absent, or else 0."""
        return id_index.find(self.tables, ids.buffer, ids.starts, ids.ends, hashes)

    def get_ids(self, slots: Ints) -> list[bytes]:
        return self.copy_ids(slots).tolist()

    def copy_ids(self, slots: Ints) -> Ids:
        text, offsets = id_index.copy_ids(self.tables, slots)
        return Ids(text.tobytes(), offsets[:-1], offsets[1:])

    def list_feature_rows(self, slots: Ints) -> Ints:
        """Return each node's feature row, or 0 if its values are not cached."""
        rows: Ints = self.tables.nodes["feature_row"][slots].astype(np.int64)
        if self.stores_records:
            rows *= self.tables.samples["length"][slots, -1] > 0
        return rows

    def copy_inputs(self, references: Ints, request_inputs: NodeInputs, hashes: Hashes | None = None) -> NodeInputs:
        """Return copies of nodes' values. A reference is a feature row, or ~i for node i of `request_inputs`."""
        sent = request_inputs.values
        if hashes is None:
            hashes = nodes.gather_hashes(self.tables, references, request_inputs.hashes)
        if not self.stores_records:
            return NodeInputs(gather(Rows(self.tables.features, sent), references), hashes)
        text, offsets = records.copy(self.tables, references, sent.buffer, sent.starts, sent.ends)
        return NodeInputs(Ids(text.tobytes(), offsets[:-1], offsets[1:]), hashes)

    def create_empty_inputs(self) -> NodeInputs:
        values = self.tables.features[:0] if not self.stores_records else Ids.from_list([])
        return NodeInputs(values, np.empty(0, np.uint64))

    def list_slots_by_use(self) -> Ints:
        """Return the slots of the nodes that exist, most used first."""
        node_records = self.tables.nodes[: self.count(SLOTS) + 1]
        order = np.argsort(~node_records["uses"], kind="stable")
        return np.asarray(order[node_records["exists"][order]])

    @contextmanager
    def begin_change(self, head: Head) -> Iterator[None]:
        """Lock the tier while the block brings it to `head`. If the block does not finish, the tier has no version."""
        with self.locks.lock_exclusive():
            self._head[0] = b""
            self.counters["sequence"] = head.sequence
            yield
            self._head[0] = head.encode()

    def reset(self, shape: GraphShape) -> None:
        """Empty the tier, and divide its budget for a graph of this `shape`."""
        for region in self._regions:
            region.release_from(0)
        self._reshape(shape.feature_width, shape.relation_count)
        budget = allocate_graph_budget(self._budget_bytes, shape)
        counters = self.counters
        resources = self._resources
        tables = self.tables
        # The clock is monotonic, so a cached state never matches a later node in the same slot.
        preserved = {name: counters[name] for name in ("sequence", "clock", "resets", "sample_depth")}
        for name in COUNTERS.names or ():
            counters[name] = preserved.get(name, 0)
        counters["resets"] += 1
        counters["tick"] = 1
        counters["last_node_change"] = counters["last_removal_change"] = counters["sequence"]
        counters["bucket_multiplier"] = secrets.randbits(64) | 1
        counters["bucket_bits"] = (2 * max(2, min(shape.node_count, budget.granted[SLOTS])) - 1).bit_length()
        tables.buckets[: 1 << counters["bucket_bits"]] = 0
        resources[:] = 0
        resources["unit_bytes"] = shape.unit_bytes
        resources["granted"] = budget.granted
        resources["max_count"] = len(tables.samples) - 1, len(tables.features) - 1, len(tables.arena)
        counters["limit_bytes"] = budget.limit_bytes
        counters["expected_bytes"] = shape.total_bytes
        counters["spare_bytes"] = budget.limit_bytes - resources["granted"] @ resources["unit_bytes"]

    def use_huge_pages(self) -> None:
        """For a shared tier that has been filled. It changes no value, and so needs no lock."""
        slots, rows, words = (self.count(resource) for resource in (SLOTS, ROWS, WORDS))
        used = (
            1 << int(self.counters["bucket_bits"]),
            slots,
            slots * self.tables.samples.shape[1],
            words,
            rows * self.tables.features.shape[1],
            rows,
        )
        for region, length in zip(self._regions, used):
            region.use_huge_pages(length)

    def advance_tick(self) -> None:
        """Unpin every node. Nodes that are used from now on are pinned until the next tick."""
        self.counters["tick"] = self.counters["tick"] % TICKS + 1
        self._resources["exhausted_at"] = 0

    def add(self, ids: Ids, hashes: Hashes, exists: Flags) -> Ints:
        """Insert the ids, and return their slots, with 0 where the tier is full."""
        return nodes.add(self.tables, ids.buffer, ids.starts, ids.ends, hashes, exists)

    def put_features(self, slots: Ints, features: Floats, changed: int = 0) -> None:
        # Always as read-only, or Numba would compile the kernel twice.
        read_only = features.view()
        read_only.flags.writeable = False
        nodes.put_features(self.tables, slots, read_only, changed)

    def put_records(self, slots: Ints, rows: Ids, changed: int = 0) -> None:
        self.put_features(slots, np.zeros((len(slots), 1), np.float32), changed)
        records.put(self.tables, slots, rows.buffer, rows.starts, rows.ends)

    def put_samples(self, read: ReadSamples) -> None:
        samples.put(self.tables, *read)

    def apply(self, change: Change, sequence: int, directed: bool) -> None:
        """Apply one entry of the log. Replaying entries in order is idempotent."""
        ids, relations = self.codec.decode_names(change.packed_ids)
        counters = self.counters
        slots = self.find(ids, change.hashes)
        if len(change.removed_nodes):
            nodes.evict(self.tables, slots[change.removed_nodes])
            slots[np.isin(slots, slots[change.removed_nodes])] = 0
            counters["last_removal_change"] = max(counters["last_removal_change"], sequence)
        if len(change.removed_nodes) or (len(change.nodes) and not change.created.all()):
            counters["last_node_change"] = max(counters["last_node_change"], sequence)
        if len(change.removed_edges):
            ends = change.list_removed_half_edges(directed)
            ends = ends._replace(scores=np.full_like(ends.scores, NO_SCORE))
            values = EdgeValues(ends.scores) if self.stores_times else NO_EDGE_VALUES
            self._edit(slots, relations, change.hashes, ends, values, sequence)
        if len(change.nodes):
            upserted = change.nodes
            slots[upserted] = self.add(ids.take(upserted), change.hashes[upserted], np.ones(len(upserted), np.bool_))
            if self.stores_records:
                self.put_records(slots[upserted], Ids.from_list(change.list_rows()), sequence)
            else:
                self.put_features(slots[upserted], change.features, sequence)
            self._clear_samples(slots[upserted[change.created]], self.tables.samples.shape[1] - self.stores_records)
            if len(change.ids) > len(upserted):  # the edges may name the new nodes by their sets
                slots = self.find(ids, change.hashes)
        if len(change.edges):
            values = EdgeValues(change.times.repeat(2)) if self.stores_times else NO_EDGE_VALUES
            if self.codec.schema.timed and np.count_nonzero(change.weights != 1):
                values = values._replace(weights=change.weights.repeat(2))
            self._edit(slots, relations, change.hashes, change.list_added_half_edges(directed), values, sequence)

    def compile_kernels(self) -> None:
        """Run, on empty inputs, each kernel that an update or a read from the store needs."""
        no_ids = Ids.from_list([])
        self.add(no_ids, no_ids.compute_hashes(), np.empty(0, np.bool_))
        self.put_features(_NO_SLOTS, self.tables.features[:0])
        if self.stores_records:
            self.put_records(_NO_SLOTS, no_ids)
        self._clear_samples(_NO_SLOTS, 1)
        no_scores = sampling_priority.compute_scores(
            no_ids.compute_hashes(), no_ids.compute_hashes(), np.empty(0, np.float32)
        )
        no_ends = HalfEdges(_NO_SLOTS, _NO_SLOTS, no_scores)
        self._edit(_NO_SLOTS, _NO_SLOTS, no_ids.compute_hashes(), no_ends, NO_EDGE_VALUES, 0)
        nodes.evict(self.tables, _NO_SLOTS)
        self.get_ids(_NO_SLOTS)

    def _reshape(self, width: int, relation_count: int) -> None:
        rows = min(self.slot_capacity, len(self._floats) // width)
        slots = min(self.slot_capacity, _MAX_SLOTS // relation_count, len(self._samples) // relation_count)
        self.tables = self.tables._replace(
            features=self._floats[: rows * width].reshape(rows, width),
            samples=self._samples[: slots * relation_count].reshape(slots, relation_count),
        )

    def _clear_samples(self, slots: Ints, relation_count: int) -> None:
        relations = np.arange(relation_count * len(slots)) % relation_count
        offsets = np.zeros(len(relations) + 1, np.int64)
        self.put_samples(ReadSamples(relations, slots.repeat(relation_count), offsets, _NO_SLOTS, _NO_SLOTS, 1))

    def _edit(
        self, slots: Ints, relations: Ints, hashes: Hashes, ends: HalfEdges, values: EdgeValues, sequence: int
    ) -> None:
        order = ends.owners.argsort()
        if self.stores_records:  # whose weight entries belong to no sample
            order = order[relations[ends.owners[order]] >= 0]
        owners, neighbors = ends.owners[order], ends.neighbors[order]
        values = values if values is NO_EDGE_VALUES else values.take(order)
        edits = HalfEdgeEdits(
            slots[owners], relations[owners], slots[neighbors], hashes[neighbors], ends.scores[order], *values
        )
        samples.apply_edits(self.tables, edits, sequence)


def get_layout(header: GraphHeader) -> tuple[int, int]:
    """Return the width of a feature row, and the number of entries in `Tables.samples` for each slot."""
    adjacency_count = max(map(len, get_codec(header.schema).sides_by_kind))
    return (header.feature_width, adjacency_count) if header.schema.is_dense else (1, adjacency_count + 1)


@lru_cache(maxsize=4)
def _decode(head: bytes) -> Head | None:
    return Head.decode(head) if head else None
