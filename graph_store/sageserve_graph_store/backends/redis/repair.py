"""Reconciles the partitions and the log after either has lost writes."""

from collections.abc import Callable, Sequence

from redis.crc import key_slot

from sageserve_graph_store.backends.redis.applier import Applier, parse_sequence, read_fences
from sageserve_graph_store.backends.redis.keyspace import Keyspace, allow_oom
from sageserve_graph_store.backends.redis.layout import Layout, Partition
from sageserve_graph_store.change_log import Entry, Head
from sageserve_graph_store.codecs import get_codec
from sageserve_graph_store.header import GraphHeader
from sageserve_graph_store.set_names import strip_tag
from sageserve_graph_store.store import Pair

_UNDER_REPAIR = "0-repair"  # a fence below every real version


class Repair:
    def __init__(self, keyspace: Keyspace, layout: Layout, header: GraphHeader) -> None:
        self._keyspace = keyspace
        self._shards = keyspace.shards
        self._layout = layout
        self._directed = header.directed
        self._codec = get_codec(header.schema)

    def begin(self, read_entries_after: Callable[[int], list[Entry]]) -> tuple[list[str] | None, str | None]:
        """Replay the log. Return the resulting fences, or None if nothing was replayed, and any unrestorable loss."""
        self._keyspace.set_meta("repairing", 1)
        self._record_losses(read_entries_after)
        replay_from, unrestored = self._keyspace.read_meta("replay_from", "unrestored")
        if not replay_from:
            return None, None
        applied = int(replay_from) - 1
        while entries := read_entries_after(applied):
            for entry in entries:
                Applier(self._shards, self._layout, self._directed, entry).apply(self._set_all_fences(_UNDER_REPAIR))
            applied = entries[-1].head.sequence
        if unrestored:
            self._delete_orphaned_sets()
        return self._set_all_fences(_UNDER_REPAIR), unrestored and unrestored.decode()

    def discard_ends(self, ends: Sequence[Pair], outgoing: bool) -> None:
        partitions = self._layout.get_partitions([node for node, _ in ends])
        commands = [
            (partition.slot, ("ZREM", (partition.outgoing if outgoing else partition.incoming) + node, neighbor))
            for partition, (node, neighbor) in zip(partitions, ends)
        ]
        self._shards.run(commands)

    def finish(self) -> None:
        node_count = sum(map(self._recount_partition, self._layout.partitions))
        encoded_head, lost_writes = self._keyspace.read_meta("head", "replay_from")
        # A lost entry may have contained the graph's first weighted edge.
        head = Head.decode(encoded_head).create_next(node_count, weighted=bool(lost_writes))
        self._keyspace.call("UNLINK", self._keyspace.keys.log)
        fences = ",".join(self._set_all_fences(head.version))
        self._keyspace.set_meta("head", head.encode(), "fences", fences, "log_bytes", 0)
        self._keyspace.call("HDEL", self._keyspace.keys.meta, "repairing", "replay_from", "unrestored")

    def _record_losses(self, read_entries_after: Callable[[int], list[Entry]]) -> None:
        """Save the lost versions in the meta hash, because the repair overwrites the fences that show them."""
        encoded_head, fences, replay_from = self._keyspace.read_meta("head", "fences", "replay_from")
        head = Head.decode(encoded_head)
        mismatches = [
            (version, step, expected)
            for (version, step), expected in zip(read_fences(self._shards, self._layout), fences.decode().split(","))
            if (version, step) != (expected, "done") and version != _UNDER_REPAIR
        ]
        if not mismatches or replay_from:
            return
        first_missing = min(parse_sequence(version) + (step == "done") for version, step, _ in mismatches)
        retained = read_entries_after(0)
        oldest_retained = retained[0].head.sequence if retained else head.sequence + 1
        newest_applied = max(parse_sequence(version) for version, _, _ in mismatches)
        if any(
            version != expected and parse_sequence(version) >= parse_sequence(expected)
            for version, _, expected in mismatches
        ):
            lost = f"The log's shard went back to version {head.sequence:,} from {newest_applied:,} or later"
            self._keyspace.set_meta("unrestored", f"{lost}, so the updates in between are only partly there.")
        elif first_missing < oldest_retained:
            lost = f"A shard lost its part of versions {first_missing:,} to {oldest_retained - 1:,}"
            self._keyspace.set_meta("unrestored", f"{lost}, which the log no longer holds.")
        self._keyspace.set_meta("replay_from", min(first_missing, head.sequence + 1))

    def _delete_orphaned_sets(self) -> None:
        """Replaying an edge of a lost node creates an adjacency set, which a later node with that id would inherit."""
        partition_by_slot = {partition.slot: partition for partition in self._layout.partitions}
        for slot in self._shards.select_slot_per_shard(list(partition_by_slot)):
            for page in self._keyspace.scan_keys(slot, f"sageserve:{self._keyspace.graph}:*".encode()):
                sets = [
                    (partition, key, key.removeprefix(prefix))
                    for key in page
                    if (partition := partition_by_slot.get(key_slot(key)))
                    for prefix in (partition.incoming, partition.outgoing)
                    if key.startswith(prefix)
                ]
                exists = self._shards.run(
                    [(partition.slot, ("SISMEMBER", partition.ids, strip_tag(node))) for partition, _, node in sets]
                )
                self._shards.run(
                    [
                        (partition.slot, ("UNLINK", key))
                        for (partition, key, _), has_node in zip(sets, exists)
                        if not has_node
                    ]
                )

    def _recount_partition(self, partition: Partition) -> int:
        """Recompute the partition's half-edge counter, and return its node count."""
        nodes: set[bytes] = set()
        degrees: dict[bytes, int] = {}
        for page in self._keyspace.scan_node_ids(partition):
            nodes.update(page)
            sets = self._codec.list_set_names(page)
            degrees.update(
                zip(sets, self._shards.run([(partition.slot, ("ZCARD", partition.incoming + name)) for name in sets]))
            )
        self._shards.call(partition.slot, *allow_oom("HSET", partition.state, "ends", sum(degrees.values())))
        return len(nodes)

    def _set_all_fences(self, version: str) -> list[str]:
        partitions = self._layout.partitions
        fence = "version", version, "step", "done"
        self._shards.run([(partition.slot, allow_oom("HSET", partition.state, *fence)) for partition in partitions])
        return [version] * len(partitions)
