"""The call of commit.lua."""

from collections.abc import Sequence
from itertools import chain
from typing import Any, NamedTuple

from sageserve_graph_store.backends.redis import scripts
from sageserve_graph_store.backends.redis.applier import StepCall
from sageserve_graph_store.backends.redis.layout import GraphKeys, Partition
from sageserve_graph_store.backends.redis.shards import Command
from sageserve_graph_store.change_log import RECEIPT_BYTES, Entry, Retention
from sageserve_graph_store.store import Precondition


class CommitCall(NamedTuple):
    entry: Entry
    fences: Sequence[str]  # of each partition, after the entry
    writer_id: str
    header: str  # encoded, or "" to keep the stored one
    retention: Retention
    precondition: Precondition
    partition: Partition  # which holds all the precondition's nodes and half-edges
    receipts: dict[bytes, bytes]
    steps: Sequence[StepCall]  # to apply after the commit

    def build_command(self, graph_keys: GraphKeys) -> Command:
        previous, head, change = self.entry
        ids, exists, ends, receipt_keys = self.precondition
        keys = [graph_keys.meta, graph_keys.log, graph_keys.receipts, graph_keys.receipt_order, graph_keys.write_lease]
        if ids:
            keys.append(self.partition.ids)
        keys += [self.partition.incoming + node for node, _ in ends]
        arguments: list[Any] = [
            *(previous.encode(), head.encode(), head.sequence, change.encode(), ",".join(self.fences)),
            *(self.writer_id, self.header, *self.retention, RECEIPT_BYTES, bytes(exists)),
            *(len(receipt_keys), *receipt_keys, len(ids), *ids, len(ends), *[neighbor for _, neighbor in ends]),
            *(2 * len(self.receipts), *chain.from_iterable(self.receipts.items())),
        ]
        for step in self.steps:
            keys += step.keys
            arguments += 1 + len(step.arguments), len(step.keys), *step.arguments
        script = scripts.COMMIT_UNLESS_FULL if change.has_upserts else scripts.COMMIT
        return "EVALSHA", script, len(keys), *keys, *arguments
