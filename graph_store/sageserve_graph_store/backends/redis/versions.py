"""Tracks the newest version that every partition has applied, and finishes an entry that its writer left unapplied."""

from typing import NamedTuple

from sageserve.errors import DataLossError, UnavailableError
from sageserve_graph_store.backends.redis.applier import Applier, read_fences
from sageserve_graph_store.backends.redis.keyspace import Keyspace
from sageserve_graph_store.backends.redis.layout import Layout
from sageserve_graph_store.change_log import Entry, Head
from sageserve_graph_store.header import GraphHeader
from sageserve_graph_store.store import LOG_PAGE, create_missing_graph_error

REPAIRING_MESSAGE = "The graph is being repaired. If that was interrupted, run `sageserve check --repair` again."


class GraphDescriptor(NamedTuple):
    header: GraphHeader
    layout: Layout
    hash_key_by_slot: dict[int, bytes]  # for each slot that the graph uses, the key of one of its hashes


class AppliedVersion(NamedTuple):
    """A version that is known to be fully applied, and each partition's fence at that version."""

    graph: GraphDescriptor
    head: Head
    fences: list[str]


class VersionTracker:
    def __init__(self, keyspace: Keyspace) -> None:
        self._keyspace = keyspace
        self._shards = keyspace.shards
        self._keys = keyspace.keys
        self._cached_graph: GraphDescriptor | None = None
        self.applied: AppliedVersion | None = None

    def read_log_after(self, sequence: int) -> tuple[Head, list[Entry]]:
        slot, meta, log = self._keys[:3]
        head, entries = self._shards.run_on_master(
            [(slot, ("HGET", meta, "head")), (slot, ("XRANGE", log, sequence + 1, "+", "COUNT", LOG_PAGE))]
        )
        return self.decode_head(head), [Entry.decode(*fields[1::2]) for _, fields in entries]

    def finish_newest_entry(self, known: AppliedVersion | None) -> AppliedVersion:
        """Apply the newest entry if necessary, and return its version. Return `known` if that is still the head."""
        encoded_head, fences, previous_fences = self._keyspace.read_meta("head", "fences", "previous_fences")
        head = self.decode_head(encoded_head)
        if known and known.head == head:
            return known
        graph = self._cached_graph
        if graph is None or graph.header.uid != head.graph_uid:
            graph = self.read_graph()
        if graph.header.uid != head.graph_uid:  # replaced between the two reads
            return self.finish_newest_entry(None)
        newest = AppliedVersion(graph, head, fences.decode().split(","))
        if not self._has_matching_fences(newest):
            with self._shards.pin_master():
                _, entries = self.read_log_after(head.sequence - 1)
                if entries and entries[0].head == head:
                    applier = Applier(self._shards, graph.layout, graph.header.directed, entries[0])
                    applier.apply(previous_fences.decode().split(","))
            self.verify_fences(newest)
        # Never move `applied` backwards within one history, or a concurrent commit would be rejected.
        latest = self.applied
        if not (
            latest and latest.head.sequence > head.sequence and self._keyspace.read_meta("head")[0] != encoded_head
        ):
            self.applied = newest
        return newest

    def _has_matching_fences(self, version: AppliedVersion) -> bool:
        return read_fences(self._shards, version.graph.layout) == [(fence, "done") for fence in version.fences]

    def verify_fences(self, version: AppliedVersion) -> None:
        """Raise `DataLossError` if a partition's fence differs from `version`, which is applied and still the head."""
        if self._has_matching_fences(version):
            return
        self.applied = None
        encoded_head, repairing = self._keyspace.read_meta("head", "repairing")
        if repairing:
            raise UnavailableError(REPAIRING_MESSAGE)
        if self.decode_head(encoded_head) == version.head:
            raise DataLossError(
                "A shard and the log disagree, as after a failover that lost writes. Run `sageserve check --repair`."
            )

    def get_graph(self) -> GraphDescriptor:
        """Return the last descriptor that was read, without checking whether the graph has been replaced."""
        return self._cached_graph or self.read_graph()

    def read_graph(self) -> GraphDescriptor:
        head, header, fences = self._keyspace.read_meta("head", "header", "fences")
        uid = self.decode_head(head).graph_uid
        graph = self._cached_graph
        if graph is None or graph.header.uid != uid:
            graph = self._cached_graph = self.describe_graph(GraphHeader.decode(header), fences.count(b",") + 1)
        return graph

    def describe_graph(self, header: GraphHeader, partition_count: int) -> GraphDescriptor:
        layout = Layout(self._keyspace.graph, partition_count, header.generation)
        hash_key_by_slot = {partition.slot: partition.state for partition in layout.partitions}
        return GraphDescriptor(header, layout, hash_key_by_slot | {self._keys.slot: self._keys.meta})

    def decode_head(self, encoded_head: bytes | None) -> Head:
        if encoded_head is None:
            raise create_missing_graph_error(self._keyspace.graph, self._shards.location)
        return Head.decode(encoded_head)
