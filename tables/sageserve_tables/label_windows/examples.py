"""Building the examples of a window task."""

from dataclasses import replace

import numpy as np
import pyarrow as pa

from sageserve.errors import InvalidInputError, LimitExceededError, escape_unprintable, quote
from sageserve_graph_store.timestamps import as_text, parse_duration
from sageserve_kernels.arrays import Flags, Ints
from sageserve_tables.config import TaskSection
from sageserve_tables.dataset import TEST, TRAIN, UNUSED, VAL, Dataset, Examples, Labels
from sageserve_tables.label_tables import Note, encode_labels
from sageserve_tables.label_windows.cutoffs import find_end_time, list_cutoffs, split_cutoffs
from sageserve_tables.label_windows.events import EventRecorder, Events
from sageserve_tables.label_windows.targets import TargetEvaluator, filter_events
from sageserve_tables.readers import cells

MAX_EXAMPLES = 10**8
MAX_WINDOW_ROWS = 2 * 10**9  # an event counts once for each window that it is in
_SPLITS = {"train": TRAIN, "val": VAL, "test": TEST}


def attach_window_labels(data: Dataset, task: TaskSection, recorder: EventRecorder, note: Note) -> Dataset:
    """An example is a node at a cutoff, if the node has an earlier event that `where` selects, and a target."""
    try:
        events, counted = recorder.build_events(data), data.schema.counted_time
        horizon = parse_duration(task.horizon, "horizon", counted)
        cutoffs = _choose_cutoffs(task, events, horizon, counted, note)
        evaluator = TargetEvaluator(task, filter_events(task, events), cutoffs, horizon, counted)
        examples = _build_examples(task, evaluator, cutoffs, horizon, note)
    except InvalidInputError as error:
        raise type(error)(f"In [tasks.{task.name}]: {error}") from None
    note(f"Labels: {'; '.join(_describe_split(examples, name, split, counted) for name, split in _SPLITS.items())}")
    return replace(data, examples=examples, horizon=horizon)


def _choose_cutoffs(task: TaskSection, events: Events, horizon: int, counted: bool, note: Note) -> Ints:
    """Leave out the windows with no event at all, which are more likely gaps in the data than inactivity."""
    if not len(times := events.times):
        raise InvalidInputError(f"`events` is {quote(task.events)}, which has no row with a time in the past.")
    start, end = int(times[0]), find_end_time(times, horizon)
    if outlier_count := int((times > end).sum()):
        note(
            f"Windows close by {as_text(end, counted)}. Only {outlier_count:,} events are later, after a long gap, so "
            "their times are taken for errors."
        )
    cutoffs = list_cutoffs(start, end, horizon, str(task.every or task.horizon), counted)
    has_events = np.searchsorted(times, cutoffs) < np.searchsorted(times, cutoffs + horizon)
    if not has_events.any():
        raise InvalidInputError(
            f"`horizon` is {quote(str(task.horizon))}, and no window closes within the events, which are from "
            f"{as_text(start, counted)} to {as_text(end, counted)}. Shorten it."
        )
    if not has_events.all():
        note(f"{int((~has_events).sum()):,} windows have no event of any node, and are left out.")
    return cutoffs[has_events]


def _build_examples(task: TaskSection, evaluator: TargetEvaluator, cutoffs: Ints, horizon: int, note: Note) -> Examples:
    for count, limit, subject in (
        (evaluator.offsets[-1], MAX_EXAMPLES, "examples"),
        (evaluator.row_count, MAX_WINDOW_ROWS, "events in all"),
    ):
        if count > limit:
            raise LimitExceededError(f"The windows have {count:,} {subject}; the limit is {limit:,}. Raise `every`.")
    if not evaluator.offsets[-1]:
        raise InvalidInputError(f"`where` is {quote(task.where)}, which selects no event before the last cutoff.")
    values, value_indices = evaluator.evaluate()
    labels, numbers, is_known = _convert_targets(task, values)
    rows = np.flatnonzero(is_known[value_indices])
    if not len(rows):
        raise InvalidInputError(f"`target` is {quote(task.target)}, which is NULL in every window.")
    if null_count := len(value_indices) - len(rows):
        note(escape_unprintable(f"`target` is NULL for {null_count:,} of {len(value_indices):,} examples, left out."))
    windows = np.searchsorted(evaluator.offsets, rows, "right") - 1
    split = split_cutoffs(cutoffs, np.bincount(windows, minlength=len(cutoffs)), horizon)
    is_used = split[windows] != UNUSED
    rows, windows = rows[is_used], windows[is_used]
    nodes, value_indices = evaluator.nodes[rows - evaluator.offsets[windows]], value_indices[rows]
    labels, numbers = labels and labels.take(value_indices), None if numbers is None else numbers[value_indices]
    return Examples(nodes, cutoffs[windows], split[windows], labels, numbers)


def _convert_targets(task: TaskSection, values: pa.Array) -> tuple[Labels | None, np.ndarray | None, Flags]:
    """Return labels or numbers, and which of `values` are known. NaN and infinity count as NULL."""
    is_number = any(test(values.type) for test in (pa.types.is_integer, pa.types.is_floating, pa.types.is_decimal))
    is_flag = pa.types.is_boolean(values.type)
    if (is_number and task.predict != "label") or (is_flag and task.predict == "number"):
        numbers = values.cast(pa.float64(), safe=False).to_numpy(zero_copy_only=False)
        return None, numbers, np.isfinite(numbers)
    is_label = is_number or is_flag or cells.is_text(values) or cells.is_list(values)
    if not is_label or task.predict == "number":
        expected = "a number" if task.predict == "number" else "a boolean, text, a number or a list"
        raise InvalidInputError(f"`target` is {quote(task.target)}, of the type {values.type}; expected {expected}.")
    lists = cells.parse_labels(values)
    is_known = cells.to_flags(lists.is_valid())
    return encode_labels(lists.drop_null()).scatter(np.flatnonzero(is_known), len(values)), None, is_known


def _describe_split(examples: Examples, name: str, split: int, counted: bool) -> str:
    cutoffs, counts = np.unique(examples.times[examples.split == split], return_counts=True)
    first, last = (as_text(int(time), counted).removesuffix("T00:00:00Z") for time in cutoffs[[0, -1]])
    period = f"at {first}" if len(cutoffs) == 1 else f"at {len(cutoffs):,} cutoffs from {first} to {last}"
    return f"{counts.sum():,} {name} {period}"
