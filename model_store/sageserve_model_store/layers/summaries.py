"""Splitting each node's samples into the runs that a layer aggregates, and summarizing their degrees and ages.

A degree comes from the sample itself. It is exact below the fanout, and above it is estimated from the last priority,
which falls as the degree grows. So a state depends on its samples alone, even for a hub.
"""

from typing import NamedTuple

import numpy as np

from sageserve_kernels.arrays import Flags, Floats, Ints, Records, select_runs
from sageserve_kernels.jit import inlined, kernel

OWN = -1  # instead of a side's index, for the node itself
DEGREE_STEPS = 12
AGE_STEPS = 12
MAX_WINDOWS = 4
_AGED_RANKS = 2  # the number of leading members whose ages are encoded individually

# One of a kind's sides, as kernels see it at one layer.
SIDE = np.dtype(
    [
        ("number", "i8"),  # in the graph's schema
        ("adjacency_index", "i8"),  # among the sides that the kind has in the graph
        ("neighbor", "i8"),  # the members' kind, by the model's numbering
        ("fanout", "i8"),  # 0 past the kind's last side
        ("timed", "?"),
        ("summarized", "?"),
        ("is_key", "?"),
        # Whether the owners, and the members, have times that their edges' times do not give; and whether any has.
        ("checks_owner_time", "?"),
        ("checks_member_time", "?"),
        ("has_times", "?"),
        ("takes_insertions", "?"),  # whether the first layer's partial sums leave a position on this side
        ("reads_weights", "?"),
        ("weight_exponent", "f8"),
        ("window_count", "i8"),
        ("windows", "i8", (MAX_WINDOWS,)),
    ],
    align=True,
)


class Samples(NamedTuple):
    """Node i has the members in `offsets[i]:offsets[i + 1]`: itself, and then the sample of each side in turn."""

    kinds: Ints  # of each node
    offsets: Ints
    # These two may be empty for a model that `has_single_sample`.
    sides: np.ndarray  # int16, for each member: its index among the kind's sides, or OWN
    edge_values: np.ndarray  # float64, for each member: its edge's time or else, for a sample's last, its priority

    weights: Floats  # for each member on a side that `reads_weights`; empty if no side does

    def take(self, nodes: Ints) -> Samples:
        offsets, members = select_runs(self.offsets, nodes)
        return self.take_members(self.kinds[nodes], offsets, members)

    def get_sides(self, node: int) -> np.ndarray:
        """Return the side of each of the node's neighbours."""
        start, end = self.offsets[node] + 1, self.offsets[node + 1]
        return self.sides[start:end] if len(self.sides) else np.zeros(end - start, np.int16)

    def take_members(self, kinds: Ints, offsets: Ints, members: Ints | Flags) -> Samples:
        if not len(self.sides):
            return self._replace(kinds=kinds, offsets=offsets)
        weights = self.weights[members] if len(self.weights) else self.weights
        return Samples(kinds, offsets, self.sides[members], self.edge_values[members], weights)


class Runs(NamedTuple):
    """Run i is `members[offsets[i]:offsets[i + 1]]`: a node, and then the neighbours that are reduced to one row."""

    offsets: Ints
    members: Ints  # positions among the samples' members
    summaries: Floats
    multipliers: Floats  # of each member's message in a mean; they average 1 in each run, and are empty if all are 1


def get_summary_width(timed: bool) -> int:
    return DEGREE_STEPS + timed * AGE_STEPS * (1 + _AGED_RANKS)


@kernel
def build_runs(
    samples: Samples, nodes: Ints, sides: Records, run_count: int, width: int, age_unit: float, age_step: float
) -> Runs:
    """Return `run_count` runs and `width` summaries for each of `nodes`, which are of one kind with these `sides`.

    `age_unit` is in microseconds.
    """
    total = 0
    for node in nodes:
        total += samples.offsets[node + 1] - samples.offsets[node]
    capacity = total + len(nodes) * run_count
    is_weighted = False
    for side in sides:
        is_weighted |= side.weight_exponent > 0
        for window in range(side.window_count):
            capacity += min(total, len(nodes) * side.windows[window])
    offsets = np.zeros(len(nodes) * run_count + 1, np.int64)
    members = np.empty(capacity, np.int64)
    summaries = np.zeros((len(nodes), width), np.float32)
    run = 0
    for row, node in enumerate(nodes):
        start = samples.offsets[node]
        end = samples.offsets[node + 1]
        newest = -np.inf
        for index in range(start + 1, end):
            if sides[samples.sides[index]].timed:
                newest = max(newest, samples.edge_values[index])
        first = start + 1
        column = 0
        for side_index in range(len(sides)):
            side = sides[side_index]
            count = 0
            while first + count < end and samples.sides[first + count] == side_index:
                count += 1
            for window in range(side.window_count):
                run = _add_run(offsets, members, run, start, first, min(count, side.windows[window]))
            run = _add_run(offsets, members, run, start, first, count)
            if side.summarized:
                values = samples.edge_values[first : first + count]
                _add_steps(summaries[row, column:], DEGREE_STEPS, np.log2(1 + estimate_degree(side, values)), 1.0)
                column += DEGREE_STEPS
                if side.timed:
                    _add_ages(summaries[row, column:], values, newest, age_unit, age_step)
                    column += AGE_STEPS * (1 + _AGED_RANKS)
            first += count
    multipliers = np.empty(offsets[-1] * is_weighted, np.float32)
    for run in range(len(offsets) - 1 if is_weighted else 0):
        _set_multipliers(samples, sides, members[offsets[run] : offsets[run + 1]], multipliers[offsets[run] :])
    return Runs(offsets, members[: offsets[-1]], summaries, multipliers)


@inlined
def _set_multipliers(samples: Samples, sides: Records, members: Ints, out: Floats) -> None:
    """`members` are one run's. Its first, the node itself, has the multiplier 1."""
    exponent = sides[samples.sides[members[1]]].weight_exponent if len(members) > 1 else 0.0
    out[0], total = 1, 0.0
    for rank in range(1, len(members)):
        out[rank] = np.float64(samples.weights[members[rank]]) ** exponent if exponent else 1.0
        total += out[rank]
    for rank in range(1, len(members)):
        out[rank] = out[rank] / total * (len(members) - 1)


@inlined
def _add_run(offsets: Ints, members: Ints, run: int, own: int, first: int, count: int) -> int:
    members[offsets[run]] = own
    for rank in range(count):
        members[offsets[run] + 1 + rank] = first + rank
    offsets[run + 1] = offsets[run] + 1 + count
    return run + 1


@inlined
def estimate_degree(side: Records, edge_values: np.ndarray) -> float:
    count = len(edge_values)
    if count < side.fanout or side.timed:
        return float(count)
    # Of n exponential draws, the kth lowest has about k / (n + 1) of their distribution below it.
    return float(max(count, count / -np.expm1(-edge_values[count - 1]) - 1))


@inlined
def _add_ages(out: Floats, edge_values: np.ndarray, newest: float, unit: float, step: float) -> None:
    """Encode the fraction of the sample that is older than each step, and then the ages of its first members."""
    for rank in range(len(edge_values)):
        level = np.log2(1 + (newest - edge_values[rank]) / unit) / step
        _add_steps(out, AGE_STEPS, level, 1 / len(edge_values))
        if rank < _AGED_RANKS:
            _add_steps(out[AGE_STEPS * (1 + rank) :], AGE_STEPS, level, 1.0)
    for rank in range(len(edge_values), _AGED_RANKS):  # a missing member has the maximum age
        _add_steps(out[AGE_STEPS * (1 + rank) :], AGE_STEPS, AGE_STEPS, 1.0)


@inlined
def _add_steps(out: Floats, count: int, level: float, share: float) -> None:
    """Add a thermometer code: step i rises from 0 to 1 as `level` goes from i to i + 1."""
    for step in range(count):
        out[step] += share * min(max(level - step, 0.0), 1.0)
