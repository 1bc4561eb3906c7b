"""The versions of rows: a table can have several timed rows for one id, each of which holds until the next."""

from typing import NamedTuple

import numpy as np

from sageserve_kernels.arrays import Ints, compute_offsets
from sageserve_kernels.ids import Ids
from sageserve_kernels.jit import inlined, kernel

BLANK_ROW = -1  # instead of a row's index, for a time before a node's first row


class EarlierRows(NamedTuple):
    """The rows that later ones replaced, sorted by node and then by time. Each is merged with those before it."""

    nodes: Ints
    times: Ints
    records: Ids

    def compute_row_order(self, node_count: int) -> Ints:
        """Return the permutation that puts the nodes' latest rows, followed by these, in the order of a RowIndex."""
        return np.insert(np.arange(node_count), self.nodes, node_count + np.arange(len(self.nodes)))


class RowIndex(NamedTuple):
    """Node v has the rows in `offsets[v]:offsets[v + 1]`, oldest first. It has at least one."""

    offsets: Ints
    times: Ints  # of each row, in microseconds

    @classmethod
    def build(cls, latest_times: Ints, earlier: EarlierRows | None) -> RowIndex:
        if earlier is None:
            return cls(np.arange(len(latest_times) + 1), np.array(latest_times))
        offsets = compute_offsets(1 + np.bincount(earlier.nodes, minlength=len(latest_times)))
        return cls(offsets, np.insert(latest_times, earlier.nodes, earlier.times))


@inlined
def find_row(rows: RowIndex, node: int, time: int) -> int:
    """Return the node's last row that is strictly earlier than `time`, or else its first row."""
    low = rows.offsets[node] + 1
    high = rows.offsets[node + 1]
    while low < high:
        middle = (low + high) // 2
        if rows.times[middle] < time:
            low = middle + 1
        else:
            high = middle
    return int(low - 1)


@kernel
def find_rows(rows: RowIndex, nodes: Ints, times: Ints) -> Ints:
    """Apply `find_row` to arrays of one length."""
    indices = np.empty(len(nodes), np.int64)
    for index in range(len(nodes)):
        indices[index] = find_row(rows, nodes[index], times[index])
    return indices
