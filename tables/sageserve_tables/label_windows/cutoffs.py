"""Choosing the cutoffs of a window task, and their splits. All times and lengths are in microseconds."""

import math
import re

import numpy as np

from sageserve.errors import InvalidInputError, LimitExceededError, quote
from sageserve_graph_store.timestamps import DAY, SECOND, parse_duration
from sageserve_kernels.arrays import Ints
from sageserve_tables.dataset import TEST, TRAIN, UNUSED, VAL

MAX_CUTOFFS = 10**6
_HELD_OUT_SHARE = 0.1  # of the examples, for each of val and test
# The last events are outliers if they follow a long gap, and are far sparser than the others.
_MAX_OUTLIER_SHARE = 0.2
_MIN_GAP_IN_HORIZONS, _MIN_GAP_IN_EVENTS = 0.1, 20
_MAX_OUTLIER_RATE = 0.1  # relative to the usual rate of events


def find_end_time(times: Ints, horizon: int) -> int:
    """Return the time until which the sorted `times` are complete: the newest that is not an outlier.

    One mistyped year would otherwise close many empty windows, in which every node would appear inactive.
    """
    last, quarter = len(times) - 1, len(times) // 4
    interval = (times[last - quarter] - times[quarter]) / max(1, last - 2 * quarter)
    first = last - int(_MAX_OUTLIER_SHARE * len(times))
    min_gap = max(_MIN_GAP_IN_HORIZONS * horizon, _MIN_GAP_IN_EVENTS * interval)
    for index in (first + np.flatnonzero(np.diff(times[first:]) > min_gap))[::-1].tolist():
        if (last - index) * interval < _MAX_OUTLIER_RATE * (times[last] - times[index]):
            last = index
    return int(times[last])


def list_cutoffs(start: int, end: int, horizon: int, every: str, counted: bool) -> Ints:
    """Return the ascending cutoffs after `start` whose windows close by `end`.

    They count back from `end`, rounded down to a whole day or step where the lengths allow. With `every` in months,
    such as 1mo, they are the first days of calendar months.
    """
    if not counted and (months := re.fullmatch(r"([1-9]\d{0,3}) ?mo", every.strip().lower())):
        first, last = np.array([start, max(start, end - horizon)], "datetime64[us]").astype("datetime64[M]")
        return (
            np.arange(last, first, np.timedelta64(-int(months[1]), "M"))[::-1].astype("datetime64[us]").astype(np.int64)
        )
    step = parse_duration(every, "every", counted)
    last_cutoff = end - end % math.gcd(horizon, step, SECOND if counted else DAY) - horizon
    if (count := (last_cutoff - start) // step) > MAX_CUTOFFS:
        raise LimitExceededError(
            f"`every` is {quote(every)}, which gives {count:,} cutoffs; the limit is {MAX_CUTOFFS:,}. Raise it."
        )
    return np.arange(last_cutoff, start, -step)[::-1]


def split_cutoffs(cutoffs: Ints, example_counts: Ints, horizon: int) -> np.ndarray:
    """Return each cutoff's split. One whose window would overlap a window of a later split is UNUSED."""
    totals = np.append(0, example_counts.cumsum())
    for min_count in max(1, _HELD_OUT_SHARE * totals[-1]), 1:
        split, stop = np.full(len(cutoffs), UNUSED, np.int8), len(cutoffs)
        for held_out_split in TEST, VAL:
            start = max(0, np.searchsorted(totals, totals[stop] - min_count, "right") - 1)
            split[start:stop] = held_out_split
            stop = int(np.searchsorted(cutoffs, cutoffs[start] - horizon, "right"))
        split[:stop] = TRAIN
        if totals[stop]:
            return split
    raise InvalidInputError(
        "The examples are not in three windows that do not overlap, for train, val and test. Shorten `horizon`, or "
        "give events of a longer period."
    )
