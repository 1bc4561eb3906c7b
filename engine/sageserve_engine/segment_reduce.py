"""Gathering rows and reducing each segment of them, for serving. Training has a differentiable form."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from sageserve_kernels.arrays import Floats, Ints
from sageserve_kernels.jit import inlined, kernel, prefetch

_FLOATS_AHEAD, _MIN_ROWS_AHEAD, _MAX_ROWS_AHEAD = 768, 2, 8  # the prefetch distance
_FLOATS_PER_CACHE_LINE = 16
NO_VALUES, _NO_ROWS = np.empty(0, np.float32), np.empty((0, 0), np.float32)


class Rows(NamedTuple):
    """Reference r is row r of `cached`, or row ~r of `scratch` if it is negative."""

    cached: Floats
    scratch: Floats


class GatheredNeighbors(NamedTuple):
    """Each run of references is to a node's own row, and then to those of one of its samples."""

    rows: Rows
    columns: slice
    offsets: Ints
    references: Ints
    self_count: int  # how many times a node counts among its own neighbours
    center: Floats = NO_VALUES  # subtracted from each row before the mean, so that large values keep their precision
    multipliers: Floats = NO_VALUES  # as in `Runs`; only without `center`
    run_count: int = 1  # of each node

    def gather_own(self, columns: slice) -> Floats:
        """Return these columns of each node's own row, less `center`."""
        own = np.empty(((len(self.offsets) - 1) // self.run_count, columns.stop - columns.start), np.float32)
        runs = self.offsets, self.references, NO_VALUES
        _reduce_runs(self.rows.cached, self.rows.scratch, *runs, self.center, columns.start, own, 0, _NO_ROWS, 0, False)
        return own

    def mean(self) -> Floats:
        means = self._reduce(by_max=False)
        if self.self_count == 2:  # a run has its own row only once
            own = self._replace(run_count=1).gather_own(self.columns)
            means += (own - means) / (np.diff(self.offsets) + 1).astype(np.float32)[:, None]
        return means

    def gather_own_and_mean(self, own_columns: slice) -> tuple[Floats, Floats]:
        """Return `gather_own` and `mean` from one kernel call. `self_count` is 0 or 1."""
        rows, columns, offsets, references, self_count, center, multipliers, run_count = self
        means = np.empty((len(offsets) - 1, columns.stop - columns.start), np.float32)
        own = np.empty((len(means) // run_count, own_columns.stop - own_columns.start), np.float32)
        runs = offsets, references, multipliers
        _reduce_runs(
            rows.cached,
            rows.scratch,
            *runs,
            center,
            own_columns.start,
            own,
            columns.start,
            means,
            1 - self_count,
            False,
        )
        return own, means

    def max(self) -> Floats:
        return self._reduce(by_max=True)

    def steps(self) -> Iterator[tuple[Floats, Floats]]:
        starts = self.offsets[:-1] + 1
        ends = self.offsets[1:]
        for step in range((ends - starts).max(initial=1)):
            references = self.references[np.minimum(starts + step, ends - 1)]
            present = (starts + step < ends).astype(np.float32)[:, None]
            yield gather(self.rows, references, self.columns), present

    def add_zero_members(self, run: int, fanout: int) -> GatheredNeighbors:
        """Make cached row 0 the last of at most `fanout` members, in run `run` of each node."""
        offsets, references = _add_zero_members(self.offsets, self.references, run, self.run_count, fanout)
        return self._replace(offsets=offsets, references=references)

    def _reduce(self, by_max: bool) -> Floats:
        rows, columns, offsets, references, self_count, center, multipliers, _ = self
        reduced = np.empty((len(offsets) - 1, columns.stop - columns.start), np.float32)
        runs = offsets, references, multipliers
        _reduce_runs(
            rows.cached, rows.scratch, *runs, center, 0, _NO_ROWS, columns.start, reduced, int(not self_count), by_max
        )
        return reduced


def gather(rows: Rows, references: Ints, columns: slice | None = None) -> Floats:
    start, stop = (columns.start, columns.stop) if columns else (0, rows.cached.shape[1])
    gathered = np.empty((len(references), stop - start), np.float32)
    runs_of_one = np.arange(len(references) + 1), references, NO_VALUES
    _reduce_runs(rows.cached, rows.scratch, *runs_of_one, NO_VALUES, 0, _NO_ROWS, start, gathered, 0, False)
    return gathered


@kernel
def _add_zero_members(offsets: Ints, references: Ints, changed: int, run_count: int, fanout: int) -> tuple[Ints, Ints]:
    new_offsets, new_references = np.zeros(len(offsets), np.int64), np.zeros(len(references) + len(offsets), np.int64)
    for run in range(len(offsets) - 1):
        length, is_changed = offsets[run + 1] - offsets[run], run % run_count == changed
        length = min(length, fanout) if is_changed else length  # with the node's own row
        for rank in range(length):
            new_references[new_offsets[run] + rank] = references[offsets[run] + rank]
        new_offsets[run + 1] = new_offsets[run] + length + is_changed
    return new_offsets, new_references[: new_offsets[-1]]


@kernel
def _reduce_runs(
    cached: Floats,
    scratch: Floats,
    offsets: Ints,
    references: Ints,
    multipliers: Floats,
    center: Floats,
    own_first: int,
    own: Floats,
    first: int,
    out: Floats,
    skip: int,
    by_max: bool,
) -> None:
    """Write each node's first row to `own`, and to `out` the mean or maximum of each run's rows after the first `skip`.

    Either may be empty, and takes the columns from `own_first` or `first`. All nodes have equally many runs.
    References are as in `Rows`. `multipliers` are parallel to them or empty, and `center` may be empty.
    """
    runs_per_node = (len(offsets) - 1) // max(1, len(own))
    rows_ahead = min(max(_FLOATS_AHEAD // max(1, own.shape[1], out.shape[1]), _MIN_ROWS_AHEAD), _MAX_ROWS_AHEAD)
    for node in range(len(own)):
        start = offsets[node * runs_per_node]
        ahead = offsets[min(node + rows_ahead, len(own) - 1) * runs_per_node] - start
        _reduce_run(
            cached, scratch, own_first, references, multipliers, start, start + 1, ahead, False, center, own[node]
        )
    for run in range(len(out)):
        start, end = offsets[run] + skip, offsets[run + 1]
        _reduce_run(cached, scratch, first, references, multipliers, start, end, rows_ahead, by_max, center, out[run])


@inlined
def _reduce_run(
    cached: Floats,
    scratch: Floats,
    first: int,
    references: Ints,
    multipliers: Floats,
    start: int,
    end: int,
    ahead: int,
    by_max: bool,
    center: Floats,
    total: Floats,
) -> None:
    width = len(total)
    for column in range(width):
        total[column] = -np.inf if by_max and start < end else 0
    share = np.float32(1 / max(1, end - start))
    for index in range(start, end):
        _prefetch_row(cached, references[min(index + ahead, len(references) - 1)], first, width)
        row = cached[references[index], first:] if references[index] >= 0 else scratch[~references[index], first:]
        if by_max:
            for column in range(width):
                total[column] = max(total[column], row[column])
        elif len(center):
            for column in range(width):
                total[column] += (row[column] - center[column]) * share
        else:
            factor = share * multipliers[index] if len(multipliers) else share
            for column in range(width):
                total[column] += row[column] * factor


@inlined
def _prefetch_row(cached: Floats, reference: int, first: int, width: int) -> None:
    if reference > 0:
        start = reference * cached.shape[1] + first
        for column in range(start, start + width, _FLOATS_PER_CACHE_LINE):
            prefetch(cached, column)
