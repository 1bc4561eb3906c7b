"""The kernels that write the aggregates of windows, in the order of `layout.py`. Times are in microseconds.

A member's weight at a half-life h is 2 ** ((its time - the newest member's time) / h). Its rank is the number of
distinct times in the window that are later than its own.
"""

from typing import NamedTuple

import numpy as np

from sageserve_kernels.arrays import Doubles, Floats, Hashes, Ints, Records
from sageserve_kernels.jit import helper, inlined, kernel
from sageserve_model_store.aggregates.spec import (
    AGE_RANKS,
    COMPARED_LEVELS,
    HALF_LIFE_COUNT,
    MATCHED_VALUE_COUNT,
    MEAN_RANKS,
)

MIN_EXPONENT = -30  # a smaller weight is 0
NONE = -1

# Positions from the start of a window.
_REFERENCE, _OLDEST, _LAST_GAP, _MEAN_GAP, _COUNT, _TIME_COUNT, _RANKED_TIMES = range(7)
_DECAYED_COUNTS = _RANKED_TIMES + len(AGE_RANKS)
_DECAYED_TIME_COUNTS = _DECAYED_COUNTS + HALF_LIFE_COUNT
TIMES_WIDTH = _DECAYED_TIME_COUNTS + HALF_LIFE_COUNT
# Positions from the end of those, in a window that reads its cadence.
_GAP_VARIATION, _LONGEST_GAP, _GAP_DIVISOR, _SPAN_DIVISOR, _RATE_DIVIDEND, _BURST_COUNTS = range(6)
CADENCE_WIDTH = _BURST_COUNTS + HALF_LIFE_COUNT
_BURST_GAP_FRACTION = 0.2  # of the shortest half-life: after a gap of this length, a member counts as half a burst
# Positions from the start of a channel, which begins with its means by rank.
_SUMS = len(MEAN_RANKS)
_MEANS = _SUMS + HALF_LIFE_COUNT
CHANNEL_WIDTH = _MEANS + HALF_LIFE_COUNT
_LEVEL_COUNT = len(COMPARED_LEVELS)
_MAX_MEAN_RANK = max(MEAN_RANKS)

type _Totals = tuple[float, float, float, float, float]  # by half-life; unlike an array, a tuple stays in registers
_ZEROS: _Totals = 0.0, 0.0, 0.0, 0.0, 0.0

# `start` is a position, and `matched_values` are values of the members, or NONE. `bounds` delimit four runs of rows in
# a table of operands, each of which has three integers:
#   channels:        a value of the member, and a category's code or NONE;
#   counted keys:    a side of the member;
#   matched keys:    a side of the node, and a side of the member;
#   compared fields: a value of the node, a value of the member, and its channel's position or, for a category, NONE.
WINDOW = np.dtype(
    [
        ("start", "i8"),
        ("reads_cadence", "i8"),
        ("half_lives", "f8", (HALF_LIFE_COUNT,)),
        ("matched_values", "i8", (MATCHED_VALUE_COUNT,)),
        ("bounds", "i8", (5,)),
    ]
)


class _Members(NamedTuple):
    """One window, newest first."""

    rows: Ints
    times: Ints
    ranks: Ints
    weights: Doubles  # (at least member_count, HALF_LIFE_COUNT)


@kernel
def write_windows(
    summaries: Doubles,
    own_rows: Ints,
    indices: Ints,
    offsets: Ints,
    member_rows: Ints,
    member_times: Ints,
    values: Floats,
    keys: Hashes,
    window_table: Records,
    operands: Ints,
) -> None:
    """Fill the positions of every window in `summaries` (node_count, width), which start as NaN.

    Each distinct window is aggregated once, and then compared with each node that has it.
    """
    capacity = 1
    for window in range(len(offsets) - 1):
        capacity = max(capacity, offsets[window + 1] - offsets[window])
    rows, times, ranks = np.empty(capacity, np.int64), np.empty(capacity, np.int64), np.empty(capacity, np.int64)
    weights, sums = np.empty((capacity, HALF_LIFE_COUNT)), np.empty((2, CHANNEL_WIDTH))
    slots = np.empty(4 * capacity, np.uint64)
    # A linked list of the nodes that have each window, with indices from 1.
    first_nodes, next_nodes = np.zeros(len(offsets), np.int64), np.empty(len(own_rows), np.int64)
    for column, spec in enumerate(window_table):
        for node in range(len(own_rows)):
            next_nodes[node] = first_nodes[indices[node, column]]
            first_nodes[indices[node, column]] = node + 1
        for window in indices[:, column]:
            node = first_nodes[window] - 1
            if node < 0:
                continue
            first_nodes[window] = 0
            start, end = offsets[window], offsets[window + 1]
            members = _Members(rows[: end - start], times[: end - start], ranks, weights)
            _sort_newest_first(member_rows[start:end], member_times[start:end], rows, times)
            shared = summaries[node, spec.start :]
            width = _write_times(shared, members, spec.half_lives)
            if spec.reads_cadence:
                width += _write_cadence(shared[width:], members, _BURST_GAP_FRACTION * spec.half_lives[0])
            for operand in operands[spec.bounds[0] : spec.bounds[1]]:
                width += _write_channel(shared[width:], members, values, operand[0], operand[1], sums)
            for operand in operands[spec.bounds[1] : spec.bounds[2]]:
                width += _write_distinct_count(shared[width:], members.rows, weights, keys, operand[0], slots)
            while node >= 0:
                output, own_row = summaries[node, spec.start :], own_rows[node]
                for index in range(width):
                    output[index] = shared[index]
                position = width
                for operand in operands[spec.bounds[2] : spec.bounds[3]]:
                    key = keys[own_row, operand[0]] if end > start else np.uint64(0)
                    matches = output[position:], operand[1], key
                    position += _write_matches(matches, shared, members, keys, values, spec.matched_values, sums)
                for operand in operands[spec.bounds[3] : spec.bounds[4]]:
                    own = np.float64(values[own_row, operand[0]])
                    position += _write_comparison(output[position:], shared, members.rows, values, own, operand)
                node = next_nodes[node] - 1


@helper
def _sort_newest_first(members: Ints, times: Ints, sorted_rows: Ints, sorted_times: Ints) -> None:
    """A stable insertion sort, since a sample is already in this order unless the graph has a half-life."""
    for index, time in enumerate(times):
        position = index
        while position and sorted_times[position - 1] < time:
            sorted_rows[position], sorted_times[position] = sorted_rows[position - 1], sorted_times[position - 1]
            position -= 1
        sorted_rows[position], sorted_times[position] = members[index], time


@helper
def _write_times(output: Doubles, members: _Members, half_lives: Doubles) -> int:
    """Fill the members' ranks and weights, write the positions that need no row, and return their number."""
    times, weights = members.times, members.weights
    counts, time_counts, rank = _ZEROS, _ZEROS, -1
    for index, time in enumerate(times):
        is_distinct = index == 0 or time != times[index - 1]
        rank += is_distinct
        members.ranks[index] = rank
        if rank <= AGE_RANKS[-1]:
            for position, age_rank in enumerate(AGE_RANKS):
                if rank == age_rank:
                    output[_RANKED_TIMES + position] = time
            if rank == 1:
                output[_LAST_GAP] = times[0] - time
        for level in range(HALF_LIFE_COUNT):
            if is_distinct:
                exponent = (time - times[0]) / half_lives[level]
                weights[index, level] = np.exp2(exponent) if exponent >= MIN_EXPONENT else 0.0
            else:
                weights[index, level] = weights[index - 1, level]
        counts = _add_weights(counts, weights, index, 1.0)
        time_counts = _add_weights(time_counts, weights, index, np.float64(is_distinct))
    for level in range(HALF_LIFE_COUNT):
        output[_DECAYED_COUNTS + level], output[_DECAYED_TIME_COUNTS + level] = counts[level], time_counts[level]
    output[_COUNT], output[_TIME_COUNT] = len(times), rank + 1
    if len(times):
        output[_REFERENCE], output[_OLDEST] = times[0], times[-1]
        output[_MEAN_GAP] = (times[0] - times[-1]) / np.float64(rank)
    return TIMES_WIDTH


@helper
def _write_cadence(output: Doubles, members: _Members, burst_gap: float) -> int:
    """Describe the gaps between distinct times. A member that closely follows another counts for less of a burst."""
    times = members.times
    gap_count, squares, longest_gap, bursts = 0, 0.0, 0.0, _ZEROS
    for index in range(len(times) - 1):
        gap = np.float64(times[index] - times[index + 1])
        gap_count, squares, longest_gap = gap_count + int(gap > 0), squares + gap * gap, max(longest_gap, gap)
        bursts = _add_weights(bursts, members.weights, index, gap / (gap + burst_gap))
    if len(times):
        bursts = _add_weights(bursts, members.weights, len(times) - 1, 1.0)
        output[_RATE_DIVIDEND] = gap_count + 1
    if gap_count:
        span = np.float64(times[0] - times[-1])
        output[_LONGEST_GAP], output[_GAP_DIVISOR], output[_SPAN_DIVISOR] = longest_gap, span / gap_count, span
        if gap_count > 1:
            output[_GAP_VARIATION] = np.sqrt(max(squares * gap_count / (span * span) - 1, 0))
    for level in range(HALF_LIFE_COUNT):
        output[_BURST_COUNTS + level] = bursts[level]
    return CADENCE_WIDTH


@helper
def _write_channel(output: Doubles, members: _Members, values: Floats, column: int, code: int, sums: Doubles) -> int:
    """Write the mean of the members below each of MEAN_RANKS, and then the sum and the mean at each half-life.

    With a `code`, a member's value is whether it has that category. `sums` is scratch space.
    """
    for position in range(_SUMS):
        sums[0, position] = sums[1, position] = 0
    totals = counts = _ZEROS
    for index, row in enumerate(members.rows):
        value = np.float64(values[row, column])
        if np.isnan(value):
            continue
        if code != NONE:
            value = np.float64(value == code)
        if members.ranks[index] < _MAX_MEAN_RANK:
            for position, rank in enumerate(MEAN_RANKS):
                if members.ranks[index] < rank:
                    _accumulate(sums, position, value, 1.0)
        totals = _add_weights(totals, members.weights, index, value)
        counts = _add_weights(counts, members.weights, index, 1.0)
    for position in range(_SUMS):
        output[position] = sums[0, position] / sums[1, position]
    for level in range(HALF_LIFE_COUNT):
        output[_SUMS + level], output[_MEANS + level] = totals[level], totals[level] / counts[level]
    return CHANNEL_WIDTH


@inlined
def _add_weights(totals: _Totals, weights: Doubles, member: int, factor: float) -> _Totals:
    index = np.uint64(member)
    return (
        totals[0] + weights[index, 0] * factor,
        totals[1] + weights[index, 1] * factor,
        totals[2] + weights[index, 2] * factor,
        totals[3] + weights[index, 3] * factor,
        totals[4] + weights[index, 4] * factor,
    )


@inlined
def _accumulate(sums: Doubles, position: int, value: float, weight: float) -> None:
    sums[0, position] += weight * value
    sums[1, position] += weight


@helper
def _write_distinct_count(output: Doubles, rows: Ints, weights: Doubles, keys: Hashes, side: int, slots: Hashes) -> int:
    """Write, at each half-life, the total weight of the newest member for each value of the key."""
    slot_count = 1
    while slot_count < 2 * len(rows):
        slot_count *= 2
    for slot in range(slot_count):
        slots[slot] = 0
    counts = _ZEROS
    for index, row in enumerate(rows):
        key = keys[row, side]
        slot = int(np.int64(key >> np.uint64(32))) & slot_count - 1
        while slots[slot] and slots[slot] != key:
            slot = slot + 1 & slot_count - 1
        counts = _add_weights(counts, weights, index, np.float64(slots[slot] != key))
        slots[slot] = key
    for level in range(HALF_LIFE_COUNT):
        output[level] = counts[level]
    return HALF_LIFE_COUNT


@helper
def _write_matches(
    matches: tuple[Doubles, int, np.uint64],
    shared: Doubles,
    members: _Members,
    keys: Hashes,
    values: Floats,
    matched_values: Ints,
    sums: Doubles,
) -> int:
    """`matches` is the output, a side and a key. Aggregate the members that have that key, unless it is 0.

    Write their newest time, their count and then their share at each of COMPARED_LEVELS, and the mean of each of
    `matched_values` at the middle half-life.
    """
    output, side, key = matches
    value_count = 0
    for position, column in enumerate(matched_values):
        value_count += column != NONE
        sums[0, position] = sums[1, position] = 0
    if key:
        for position in range(_LEVEL_COUNT):
            output[1 + position] = 0
        for index, row in enumerate(members.rows):
            if keys[row, side] != key:
                continue
            if np.isnan(output[0]):
                output[0] = members.times[index]
            for position, level in enumerate(COMPARED_LEVELS):
                output[1 + position] += members.weights[index, level]
            for position in range(value_count):
                value = np.float64(values[row, matched_values[position]])
                if not np.isnan(value):
                    _accumulate(sums, position, value, members.weights[index, HALF_LIFE_COUNT // 2])
        for position, level in enumerate(COMPARED_LEVELS):
            output[1 + _LEVEL_COUNT + position] = output[1 + position] / shared[_DECAYED_COUNTS + level]
        for position in range(value_count):
            output[1 + 2 * _LEVEL_COUNT + position] = sums[0, position] / sums[1, position]
    return 1 + 2 * _LEVEL_COUNT + value_count


@helper
def _write_comparison(output: Doubles, shared: Doubles, rows: Ints, values: Floats, own: float, operand: Ints) -> int:
    """For a category, write the share of members that have it.

    For a number, write its quantile among the members', and its relative difference from their newest value and from
    their mean at each of COMPARED_LEVELS.
    """
    column, channel = operand[1], operand[2]
    present_count = lower_count = equal_count = 0.0
    for row in rows[: 0 if np.isnan(own) else len(rows)]:
        present_count += not np.isnan(values[row, column])
        lower_count += values[row, column] < own
        equal_count += values[row, column] == own
    if channel == NONE:
        output[0] = equal_count / present_count
        return 1
    output[0] = (lower_count + equal_count / 2) / present_count
    output[1] = _compute_relative_difference(own, shared[channel])
    for position, level in enumerate(COMPARED_LEVELS):
        output[2 + position] = _compute_relative_difference(own, shared[channel + _MEANS + level])
    return 2 + _LEVEL_COUNT


@inlined
def _compute_relative_difference(first: float, second: float) -> float:
    """From -1 to 1."""
    return 0.0 if first == second else (first - second) / (abs(first) + abs(second))
