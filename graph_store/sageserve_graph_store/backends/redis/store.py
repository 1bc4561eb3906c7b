"""`GraphStore` on Redis. An update commits by appending to the log, and is then applied to the partitions."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import replace

from redis.exceptions import ClusterCrossSlotError

from sageserve.errors import DataLossError, UnavailableError
from sageserve_graph_store.backends.redis import erasure, load_marks, queries, replacement
from sageserve_graph_store.backends.redis.applier import Applier, parse_sequence, read_fences
from sageserve_graph_store.backends.redis.bulk_writer import BulkWriter
from sageserve_graph_store.backends.redis.commit import CommitCall
from sageserve_graph_store.backends.redis.durability import Durability
from sageserve_graph_store.backends.redis.head_probe import RedisHeadProbe
from sageserve_graph_store.backends.redis.keyspace import Keyspace
from sageserve_graph_store.backends.redis.layout import create_generation
from sageserve_graph_store.backends.redis.repair import Repair
from sageserve_graph_store.backends.redis.shards import RoutedCommand, translate_errors
from sageserve_graph_store.backends.redis.versions import (
    REPAIRING_MESSAGE,
    AppliedVersion,
    GraphDescriptor,
    VersionTracker,
)
from sageserve_graph_store.backends.redis.write_lease import WriteLease
from sageserve_graph_store.bulk_load import BulkLoadBatch
from sageserve_graph_store.change_log import Entry, Head, Retention
from sageserve_graph_store.header import GraphHeader
from sageserve_graph_store.store import NO_PRECONDITION, Pair, Precondition, Query, Reply

_CREATE_SCRIPT = "if redis.call('EXISTS', KEYS[1]) == 0 then redis.call('HSET', KEYS[1], unpack(ARGV)) end"
# Redis refuses a script with no flags when it is out of memory, whatever the script does.
_PROBE_MEMORY_SCRIPT = "#!lua\nreturn 1"
_MAX_CHECKS_IN_COMMIT = 4000  # of nodes and half-edges, which take Redis a few milliseconds


class RedisStore:
    def __init__(self, keyspace: Keyspace, retention: Retention, durability: Durability) -> None:
        self.location = keyspace.shards.location
        self._keyspace = keyspace
        self._shards = keyspace.shards
        self._keys = keyspace.keys
        self._retention = retention
        self._durability = durability
        self._lease = WriteLease(keyspace)
        self._versions = VersionTracker(keyspace)

    def create(self, header: GraphHeader) -> GraphHeader:
        if self._keyspace.read_meta("dropping")[0]:
            self.drop()
        graph = self._versions.describe_graph(header, self._shards.partitions_for_new_graphs)
        self._durability.require(graph.hash_key_by_slot)
        # Read the partitions first, since a concurrent `create` writes the meta hash before them.
        has_partitions = any(version for version, _ in read_fences(self._shards, graph.layout))
        if has_partitions and not self._keyspace.read_meta("header")[0]:
            raise DataLossError(
                f'{self.location} holds nodes of the graph "{self._keyspace.graph}" but not its log, as when a shard '
                "has restarted empty. Restore that shard, or load the whole graph again with `replace`."
            )
        fences = "," * (len(graph.layout.partitions) - 1)
        fields = "header", header.encode(), "head", Head.create_first(header.uid).encode(), "fences", fences
        self._keyspace.call("EVAL", _CREATE_SCRIPT, 1, self._keys.meta, *fields)
        return self.read_header()

    def drop(self) -> None:
        # The graph counts as dropped from here on. If this is interrupted, the next create or drop finishes it.
        self._keyspace.set_meta("dropping", 1)
        self._keyspace.call("HDEL", self._keys.meta, "head", "header")
        self._keyspace.call("UNLINK", self._keys.building)
        replacement.sweep_dead_generations(self._keyspace)
        self._keyspace.call("UNLINK", *self._keys[1:])

    @contextmanager
    def build_replacement(self, header: GraphHeader, over: Head | None = None) -> Iterator[RedisStore]:
        generation = create_generation()
        staged = RedisStore(Keyspace(self._shards, self._keyspace.graph, generation), self._retention, self._durability)
        with replacement.stage_generation(
            self._keyspace,
            generation,
            over,
            lambda: self._durability.wait_for_replicas(self._versions.read_graph().hash_key_by_slot),
        ):
            staged.create(replace(header, generation=generation))
            yield staged

    def fill(self, batches: Iterable[BulkLoadBatch]) -> None:
        header, layout, _ = self._versions.read_graph()

        def iter_until_superseded() -> Iterator[BulkLoadBatch]:
            for batch in batches:
                self.read_header()  # raises once a later replacement has deleted this one
                yield batch

        writer = BulkWriter(self._shards, layout, header.directed, self.ensure_applied().create_next(0))
        head = writer.fill(iter_until_superseded())
        self.read_header()
        self._keyspace.set_meta("head", head.encode(), "fences", ",".join([head.version] * len(layout.partitions)))

    def begin_load(self, name: str) -> None:
        self._durability.require(self._versions.read_graph().hash_key_by_slot)
        load_marks.mark_started(self._keyspace, name)

    def finish_load(self, name: str) -> None:
        self.read_header()  # raises if the graph was dropped, so that its meta hash is not recreated
        load_marks.mark_finished(self._keyspace, name)

    def list_unfinished_loads(self) -> list[str]:
        return load_marks.list_unfinished(self._keyspace)

    def has_finished_load(self) -> bool:
        return load_marks.has_any_finished(self._keyspace)

    def read_header(self) -> GraphHeader:
        return self._versions.read_graph().header

    def log_after(self, sequence: int) -> tuple[Head, list[Entry]]:
        return self._versions.read_log_after(sequence)

    def ensure_applied(self, known: Head | None = None, verify: bool = False) -> Head:
        applied = None if verify else self._versions.applied
        if applied and applied.head == known:
            return known
        with self.pin_master():
            applied = self._versions.finish_newest_entry(applied)
            if verify:  # record each master's replicas now, so that a later disconnection is noticed
                self._durability.inspect_masters(applied.graph.hash_key_by_slot)
        return applied.head

    def read(self, query: Query) -> Reply:
        return self._read(query, ())

    def _read(self, query: Query, probes: Sequence[RoutedCommand]) -> Reply:
        graph, _, fences = self._versions.applied or self._versions.finish_newest_entry(None)
        reply, versions = queries.run_query(self._shards, self._keys, graph.layout, query, probes)
        for partition, fence in zip(graph.layout.partitions, fences):
            if partition in versions and parse_sequence((versions[partition] or b"").decode()) < parse_sequence(fence):
                # The store was rolled back or replaced, which the log shows, or this shard alone lost writes.
                self._versions.applied = None
                return self._read(query, probes)
        return reply

    def open_head_probe(self) -> RedisHeadProbe:
        with translate_errors(self.location):
            return RedisHeadProbe(self._shards.get_pool(self._keys.slot), self._keys.meta)

    def pin_master(self) -> AbstractContextManager[None]:
        return self._shards.pin_master()

    def scan(self) -> Iterator[list[bytes]]:
        for partition in self._versions.finish_newest_entry(self._versions.applied).graph.layout.partitions:
            yield from self._keyspace.scan_node_ids(partition)

    def commit(
        self,
        entry: Entry,
        receipts: dict[bytes, bytes],
        header: GraphHeader | None = None,
        precondition: Precondition = NO_PRECONDITION,
    ) -> bool:
        applied = self._versions.applied
        if applied is None or applied.head != entry.previous:
            return False
        graph = applied.graph
        applier = Applier(self._shards, graph.layout, graph.header.directed, entry)
        spans_slots = self._shards.allows_cross_slot_scripts and len(graph.layout.partitions) == 1
        in_script = precondition
        if not spans_slots or len(precondition.ids) + len(precondition.ends) > _MAX_CHECKS_IN_COMMIT:
            in_script = Precondition(receipts=precondition.receipts)
            query = Query(precondition.ids, ends=precondition.ends)
            probes = self._list_memory_probes(graph, applier) if entry.change.has_upserts else []
            if (probes or query.exists or query.ends) and not precondition.matches(self._read(query, probes)):
                return False
        fences = list(applied.fences)
        for index in applier.modified_partitions:
            fences[index] = entry.head.version
        applies_in_script = spans_slots and applier.is_small
        call = CommitCall(
            *(entry, fences, self._lease.get_writer_id(), header.encode() if header else "", self._retention),
            *(in_script, graph.layout.partitions[0], receipts),
            applier.list_step_calls(applied.fences) if applies_in_script else (),
        )
        try:
            outcome = self._shards.run([(self._keys.slot, call.build_command(self._keys))])[0]
        except UnavailableError as error:
            if not (spans_slots and isinstance(error.__cause__, ClusterCrossSlotError)):
                raise
            self._shards.allows_cross_slot_scripts = False  # a proxy that looks like one Redis, and ran nothing
            return self.commit(entry, receipts, header, precondition)
        if outcome == b"repairing":
            raise UnavailableError(REPAIRING_MESSAGE)
        if outcome not in (b"committed", b"unapplied"):
            return False
        committed = AppliedVersion(graph._replace(header=header) if header else graph, entry.head, fences)
        if not (outcome == b"committed" if applies_in_script else applier.apply(applied.fences)):
            self._versions.verify_fences(committed)
        self._versions.applied = committed
        return True

    def _list_memory_probes(self, graph: GraphDescriptor, applier: Applier) -> list[RoutedCommand]:
        """Return commands that fail if a modified shard is full. The commit itself checks only the log's shard."""
        modified_slots = [graph.layout.partitions[index].slot for index in applier.modified_partitions]
        slots = self._shards.select_slot_per_shard([self._keys.slot, *modified_slots])
        if len(slots) == 1:
            return []
        return [(slot, ("EVAL", _PROBE_MEMORY_SCRIPT, 1, graph.hash_key_by_slot[slot])) for slot in slots]

    def delete_log(self, last: Head) -> None:
        erasure.delete_log(self._keyspace, last)

    def erase_deleted_data(self) -> None:
        erasure.delete_unhashed_receipts(self._keyspace)
        erasure.delete_other_generations(self._keyspace)

    def list_graph_names(self) -> list[str]:
        return self._keyspace.list_graph_names()

    def acquire_write_lease(self) -> AbstractContextManager[None]:
        return self._lease.acquire()

    @contextmanager
    def require_durability(self) -> Iterator[None]:
        with self.pin_master():
            self._durability.require(self._versions.get_graph().hash_key_by_slot)
            yield
            self._durability.wait_for_replicas(self._versions.get_graph().hash_key_by_slot)

    def count_half_edges(self) -> int:
        partitions = self._versions.read_graph().layout.partitions
        counters = self._shards.run([(partition.slot, ("HGET", partition.state, "ends")) for partition in partitions])
        return sum(int(counter or 0) for counter in counters)

    def begin_repair(self) -> str | None:
        fences, unrestored = self._create_repair().begin(lambda sequence: self.log_after(sequence)[1])
        if fences:
            self._versions.applied = AppliedVersion(
                self._versions.read_graph(), self._versions.decode_head(self._keyspace.read_meta("head")[0]), fences
            )
        return unrestored

    def discard_ends(self, ends: Sequence[Pair], outgoing: bool) -> None:
        self._create_repair().discard_ends(ends, outgoing)

    def finish_repair(self) -> None:
        self._create_repair().finish()

    def close(self) -> None:
        self._shards.close()

    def _create_repair(self) -> Repair:
        graph = self._versions.read_graph()
        return Repair(self._keyspace, graph.layout, graph.header)
