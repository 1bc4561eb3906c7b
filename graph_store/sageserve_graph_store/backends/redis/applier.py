"""Applies a committed entry to the partitions, in fenced steps.

Every process derives the same steps from an entry, so any process can finish an unapplied entry, even concurrently with
its writer.
"""

import struct
from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from itertools import chain
from typing import Any, NamedTuple

import numpy as np

from sageserve_graph_store.backends.redis import scripts
from sageserve_graph_store.backends.redis.layout import Layout
from sageserve_graph_store.backends.redis.shards import RoutedCommand, Shards
from sageserve_graph_store.change_log import Change, Entry
from sageserve_kernels.arrays import Ints
from sageserve_kernels.ids import Ids

# These limit a step to a few milliseconds of Redis time.
_ITEMS_PER_STEP = 1000
_BYTES_PER_STEP = 2**20
_HALF_EDGES_PER_PAGE = 4000
# The number of detach steps depends on the removed nodes' degrees. They are numbered below this.
_FIRST_FIXED_STEP = 2**40


class Step(NamedTuple):
    kind: str
    keys: Sequence[bytes] = ()
    values: Sequence[Any] = ()


class StepCall(NamedTuple):
    """What step.lua takes for one step."""

    slot: int
    keys: Sequence[bytes]
    arguments: Sequence[Any]

    def build_command(self) -> RoutedCommand:
        return self.slot, ("EVALSHA", scripts.STEP, len(self.keys), *self.keys, *self.arguments)


class Applier:
    def __init__(self, shards: Shards, layout: Layout, directed: bool, entry: Entry) -> None:
        self._shards = shards
        self._layout = layout
        self._directed = directed
        self._entry = entry
        self._steps: dict[int, list[Step]] = {}
        self._plan_steps(entry.change)

    @property
    def modified_partitions(self) -> list[int]:
        """The indices of the partitions whose fences this entry advances."""
        return list(self._steps)

    @property
    def is_small(self) -> bool:
        """Whether all the steps together are within the limits of one, and none depends on a read."""
        change = self._entry.change
        item_count = len(change.nodes) + 2 * (len(change.edges) + len(change.removed_edges))
        byte_count = change.features.nbytes + len(change.records)
        return not len(change.removed_nodes) and item_count <= _ITEMS_PER_STEP and byte_count <= _BYTES_PER_STEP

    def list_step_calls(self, previous_fences: Sequence[str]) -> list[StepCall]:
        """Return the steps that follow the detaching of any removed nodes."""
        return [
            self._build_call(partition_index, previous_fences, step, _FIRST_FIXED_STEP + index, index == len(steps) - 1)
            for partition_index, steps in self._steps.items()
            for index, step in enumerate(steps)
        ]

    def apply(self, previous_fences: Sequence[str]) -> bool:
        """Return False if a partition's fence is neither this entry's version nor its `previous_fences` value."""
        if len(self._entry.change.removed_nodes) and not self._detach_removed_nodes(previous_fences):
            return False
        commands = [call.build_command() for call in self.list_step_calls(previous_fences)]
        replies = self._shards.run(commands)
        while b"early" in replies and b"elsewhere" not in replies:  # resending some of them has reordered them
            replies = self._shards.run(commands)
        return b"elsewhere" not in replies

    def _plan_steps(self, change: Change) -> None:
        partition_indices = self._layout.compute_partition_indices(change.hashes)
        if len(change.removed_nodes):
            self._add_drop_steps(change, partition_indices)
        if len(change.removed_edges):
            nodes, neighbors, _ = change.list_removed_half_edges(self._directed)
            self._add_half_edge_steps("unlink", partition_indices, nodes, neighbors, None)
            if self._directed:
                self._add_half_edge_steps("unlink-outgoing", partition_indices, neighbors, nodes, None)
        if len(change.nodes):
            self._add_put_steps(change, partition_indices)
        if len(change.edges):
            nodes, neighbors, scores = change.list_added_half_edges(self._directed)
            self._add_half_edge_steps("link", partition_indices, nodes, neighbors, scores)
            if self._directed:
                self._add_half_edge_steps("link-outgoing", partition_indices, neighbors, nodes, np.zeros_like(scores))

    def _add_drop_steps(self, change: Change, partition_indices: Ints) -> None:
        partitions = self._layout.partitions
        # The removed nodes' neighbours may be in any partition.
        self._steps = {partition_index: [Step("nothing")] for partition_index in range(len(partitions))}
        for partition_index, selected in split_by_partition(partition_indices[change.removed_nodes], _ITEMS_PER_STEP):
            partition = partitions[partition_index]
            removed = [change.ids[node] for node in change.removed_nodes[selected].tolist()]
            keys = [
                prefix + node
                for node in removed
                for prefix in (partition.incoming, partition.outgoing, partition.features)
            ]
            self._add_step(partition_index, Step("drop", keys, removed))

    def _add_put_steps(self, change: Change, partition_indices: Ints) -> None:
        rows = change.list_rows()
        rows_per_step = min(_ITEMS_PER_STEP, 1 + _BYTES_PER_STEP // max(map(len, rows)))
        for partition_index, selected in split_by_partition(partition_indices[change.nodes], rows_per_step):
            prefix = self._layout.partitions[partition_index].features
            names = [change.ids[node] for node in change.nodes[selected].tolist()]
            values = list(chain.from_iterable(zip(names, map(rows.__getitem__, selected.tolist()))))
            self._add_step(partition_index, Step("put", [prefix + name for name in names], values))

    def _add_half_edge_steps(
        self, kind: str, partition_indices: Ints, nodes: Ints, neighbors: Ints, scores: Ints | None
    ) -> None:
        """Use one command per node, which costs Redis far less than one per half-edge."""
        ids = self._entry.change.ids
        order = nodes.argsort(kind="stable")
        for partition_index, selected in split_by_partition(partition_indices[nodes[order]], _ITEMS_PER_STEP):
            edge_indices = order[selected]
            prefix = self._get_set_prefix(partition_index, kind.endswith("outgoing"))
            counts = Counter(nodes[edge_indices].tolist())
            neighbor_values: list[Any] = [ids[neighbor] for neighbor in neighbors[edge_indices].tolist()]
            if scores is not None:
                names, neighbor_values = neighbor_values, 2 * neighbor_values
                neighbor_values[::2], neighbor_values[1::2] = scores[edge_indices].tolist(), names
            self._add_step(
                partition_index,
                Step(kind, [prefix + ids[node] for node in counts], [_pack_counts(counts.values()), *neighbor_values]),
            )

    def _add_step(self, partition_index: int, step: Step) -> None:
        self._steps.setdefault(partition_index, []).append(step)

    def _get_set_prefix(self, partition_index: int, outgoing: bool) -> bytes:
        partition = self._layout.partitions[partition_index]
        return partition.outgoing if outgoing else partition.incoming

    def _detach_removed_nodes(self, previous_fences: Sequence[str]) -> bool:
        """Remove the removed nodes from their neighbours' sets, page by page. Return False on a fence mismatch.

        The removed nodes' own sets are unchanged until this finishes, so every process reads the same pages.
        """
        change = self._entry.change
        removed = [change.ids[node] for node in change.removed_nodes.tolist()]
        removed_set = set(removed)
        partitions = self._layout.get_partitions(removed)
        page_number = 0
        for outgoing in (False, True) if self._directed else (False,):
            sets = [
                (partition.slot, (partition.outgoing if outgoing else partition.incoming) + node)
                for partition, node in zip(partitions, removed)
            ]
            kind = "unlink-outgoing" if self._directed and not outgoing else "unlink"
            for page in _split_into_pages(self._shards.run([(slot, ("ZCARD", key)) for slot, key in sets])):
                neighbor_lists = self._shards.run(
                    [(sets[index][0], ("ZRANGE", sets[index][1], *span)) for index, span in page]
                )
                if self._is_detach_finished(previous_fences):  # the page may then belong to a later version
                    return True
                half_edges = [
                    (neighbor, removed[index])
                    for (index, _), neighbors in zip(page, neighbor_lists)
                    for neighbor in neighbors
                    if neighbor not in removed_set
                ]
                page_number += 1
                commands = []
                partition_indices = self._layout.compute_partition_indices(
                    Ids.from_list([neighbor for neighbor, _ in half_edges]).compute_hashes()
                )
                for partition_index, selected in split_by_partition(partition_indices, _HALF_EDGES_PER_PAGE):
                    prefix = self._get_set_prefix(partition_index, kind != "unlink")
                    partition_edges = [half_edges[index] for index in selected.tolist()]
                    step = Step(
                        kind,
                        [prefix + neighbor for neighbor, _ in partition_edges],
                        [_pack_counts([1] * len(partition_edges)), *(node for _, node in partition_edges)],
                    )
                    call = self._build_call(partition_index, previous_fences, step, page_number, False)
                    commands.append(call.build_command())
                if b"elsewhere" in self._shards.run(commands):
                    return False
        return True

    def _is_detach_finished(self, previous_fences: Sequence[str]) -> bool:
        version = self._entry.head.version
        return any(
            (step == "done" or int(step) >= _FIRST_FIXED_STEP) if fence == version else fence != previous
            for (fence, step), previous in zip(read_fences(self._shards, self._layout), previous_fences)
        )

    def _build_call(
        self, partition_index: int, previous_fences: Sequence[str], step: Step, step_number: int, is_last: bool
    ) -> StepCall:
        partition = self._layout.partitions[partition_index]
        required_step = step_number - 1 if step_number > _FIRST_FIXED_STEP else 0
        fence = (
            self._entry.head.version,
            previous_fences[partition_index],
            step_number,
            required_step,
            int(is_last),
            step.kind,
        )
        return StepCall(partition.slot, (partition.state, partition.ids, *step.keys), (*fence, *step.values))


def read_fences(shards: Shards, layout: Layout) -> list[tuple[str, str]]:
    """Return each partition's last applied version, and its last applied step or "done"."""
    replies = shards.run(
        [(partition.slot, ("HMGET", partition.state, "version", "step")) for partition in layout.partitions]
    )
    return [((version or b"").decode(), (step or b"done").decode()) for version, step in replies]


def parse_sequence(version: str) -> int:
    """Return the sequence number of `version`, or 0 for the empty version of an unwritten partition."""
    return int(version.partition("-")[0] or 0)


def _pack_counts(counts: Collection[int]) -> bytes:
    """Pack each key's member count as a little-endian uint16."""
    return struct.pack(f"<{len(counts)}H", *counts)


def split_by_partition(partition_indices: Ints, max_count: int) -> Iterator[tuple[int, Ints]]:
    """Yield (partition index, indices of its items), with at most `max_count` items each."""
    if not len(partition_indices):
        return
    if len(partition_indices) <= max_count and not np.count_nonzero(partition_indices):
        yield 0, np.arange(len(partition_indices))
        return
    order = np.argsort(partition_indices.astype(np.int16), kind="stable")
    start = 0
    for partition_index, count in enumerate(np.bincount(partition_indices).tolist()):
        for first in range(start, start + count, max_count):
            yield partition_index, order[first : min(first + max_count, start + count)]
        start += count


def _split_into_pages(sizes: list[int]) -> Iterator[list[tuple[int, tuple[int, int]]]]:
    """Split sorted sets of these `sizes` into pages of (set index, (first rank, last rank))."""
    page: list[tuple[int, tuple[int, int]]] = []
    capacity = _HALF_EDGES_PER_PAGE
    for index, size in enumerate(sizes):
        start = 0
        while start < size:
            count = min(capacity, size - start)
            page.append((index, (start, start + count - 1)))
            start += count
            capacity -= count
            if not capacity:
                yield page
                page = []
                capacity = _HALF_EDGES_PER_PAGE
    if page:
        yield page
