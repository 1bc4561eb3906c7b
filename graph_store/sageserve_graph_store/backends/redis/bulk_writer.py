"""Bulk-writes a graph that has no readers yet. It uses plain commands, without the applier's fences."""

from collections.abc import Iterable, Iterator
from itertools import chain, pairwise

import numpy as np

from sageserve.errors import DataLossError
from sageserve_graph_store.backends.redis.applier import split_by_partition
from sageserve_graph_store.backends.redis.layout import Layout
from sageserve_graph_store.backends.redis.shards import RoutedCommand, Shards
from sageserve_graph_store.bulk_load import BulkLoadBatch
from sageserve_graph_store.change_log import Head
from sageserve_kernels.arrays import Ints
from sageserve_kernels.read_ahead import map_ahead

_ITEMS_PER_COMMAND = 1000  # limits a command to a few milliseconds of Redis time


class BulkWriter:
    def __init__(self, shards: Shards, layout: Layout, directed: bool, head: Head) -> None:
        self._shards = shards
        self._layout = layout
        self._directed = directed
        self._head = head
        self._half_edge_count = 0

    def fill(self, batches: Iterable[BulkLoadBatch]) -> Head:
        """Write `batches`, set every partition's fence to the resulting head, and return that head."""
        # Pipelined: Redis executes one batch while a second is serialized and a third is built.
        for _ in map_ahead(self._shards.run, map(self._build_commands, batches), threads=2):
            pass
        partitions = self._layout.partitions
        self._shards.run(
            [(p.slot, ("HSET", p.state, "version", self._head.version, "step", "done")) for p in partitions]
        )
        node_counts = self._shards.run([(p.slot, ("SCARD", p.ids)) for p in partitions])
        half_edge_counts = self._shards.run([(p.slot, ("HINCRBY", p.state, "ends", 0)) for p in partitions])
        if (sum(node_counts), sum(half_edge_counts)) != (self._head.node_count, self._half_edge_count):
            raise DataLossError("Redis lost some of what this load wrote, as in a restart or a failover.")
        return self._head

    def _build_commands(self, batch: BulkLoadBatch) -> list[RoutedCommand]:
        self._head = batch.update_head(self._head)
        ids = np.array(batch.ids, object)
        partitions = self._layout.partitions
        partition_indices = self._layout.compute_partition_indices(batch.spans.compute_hashes())
        commands: list[RoutedCommand] = []
        for partition_index, selected in split_by_partition(partition_indices[batch.nodes], _ITEMS_PER_COMMAND):
            partition = partitions[partition_index]
            names = ids[batch.nodes[selected]].tolist()
            pairs = zip([partition.features + name for name in names], map(batch.rows.__getitem__, selected.tolist()))
            commands += [
                (partition.slot, ("MSET", *chain.from_iterable(pairs))),
                (partition.slot, ("SADD", partition.ids, *names)),
            ]
        nodes, neighbors, scores = batch.ends
        commands += self._build_zadd_commands(ids, partition_indices, nodes, neighbors, scores, outgoing=False)
        if self._directed:
            commands += self._build_zadd_commands(
                ids, partition_indices, neighbors, nodes, np.zeros_like(scores), outgoing=True
            )
        # Increment the counters last, so that a shard that lost any write above also has a wrong count.
        counts = np.bincount(
            partition_indices[nodes[batch.mask_counted_half_edges()]], minlength=len(partitions)
        ).tolist()
        self._half_edge_count += sum(counts)
        return commands + [(p.slot, ("HINCRBY", p.state, "ends", count)) for p, count in zip(partitions, counts)]

    def _build_zadd_commands(
        self, ids: np.ndarray, partition_indices: Ints, nodes: Ints, neighbors: Ints, scores: Ints, outgoing: bool
    ) -> Iterator[RoutedCommand]:
        # Highest score first, since Redis finds the insertion point in a small set by scanning from the front.
        order = np.lexsort((-scores, nodes))
        nodes = nodes[order]
        pairs = np.empty((len(order), 2), object)
        pairs[:, 0] = scores[order]
        pairs[:, 1] = ids[neighbors[order]]
        values = pairs.ravel().tolist()
        is_command_start = np.diff(nodes, prepend=-1) != 0
        is_command_start[::_ITEMS_PER_COMMAND] = True
        starts = np.flatnonzero(is_command_start)
        spans = pairwise([*(2 * starts).tolist(), len(values)])
        for partition_index, node, (start, end) in zip(
            partition_indices[nodes[starts]].tolist(), ids[nodes[starts]].tolist(), spans
        ):
            partition = self._layout.partitions[partition_index]
            yield (
                partition.slot,
                ("ZADD", (partition.outgoing if outgoing else partition.incoming) + node, *values[start:end]),
            )
