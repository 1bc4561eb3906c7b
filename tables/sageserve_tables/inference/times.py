"""Choosing each table's time: the moment at which a row was created, since a later one hides what was known then."""

import re
from collections.abc import Callable
from contextlib import suppress
from functools import partial

import numpy as np

from sageserve.errors import InvalidInputError
from sageserve_graph_store.timestamps import DAY, NO_TIME
from sageserve_kernels.arrays import Ints
from sageserve_tables.inference import names
from sageserve_tables.inference.candidates import Candidate, Column, join_keys
from sageserve_tables.readers import cells, headers
from sageserve_tables.readers.table import Batch
from sageserve_tables.readers.time_cells import AmbiguousTimeError, TimeReader
from sageserve_tables.readers.time_columns import contains_epoch_times, find_time_column, has_time_like_name

# What a column's name says that its dates are, from the most to the least suitable as the row's time.
CREATION, UNKNOWN, ENTITY_START, LATER_STEP, LAST_CHANGE, BIRTH = range(6)
# Each pattern matches the start of a word. The first that matches decides.
_MEANINGS = {
    BIRTH: r"(date)?(of)?birth|dob\b|born",
    LAST_CHANGE: r"updat|modif|chang|edit|last|delet|expir|churn|clos|terminat|until|valid to|(de)activ",
    LATER_STEP: r"ship|deliver|end(ed|date|time)?\b|finish|complet|due|resolv|paid|cancel|return|refund|approv|arriv|"
    r"drop ?off|settl|estimat|expect|requir|check ?out|stop",
    ENTITY_START: r"sign ?up|join|regist|open|since|hire|found|releas|launch|first|member",
    CREATION: r"creat|insert|placed|order|purchas|event|trans|invoic|book|submit",
}
# A date with its month's name in another language, or a spreadsheet's day number.
_UNREADABLE_TIME = r"\pL{3}.*\b(19|20)\d\d\b|^\s*[34]\d{4}([.,]\d+)?\s*$"
_MIN_LATER_SHARE = 0.01
_MIN_ROWS_FOR_ORDER = 20


def choose_time(table: Candidate, is_referenced: bool) -> Column | None:
    """An entity that other rows refer to stays untimed if its dates only say when it began or last changed."""
    excluded = {BIRTH, ENTITY_START, LAST_CHANGE} if is_referenced else {BIRTH}
    candidates = [
        column
        for column in list_date_columns(table)
        if 2 * len(column.profile.non_blank) > table.row_count and _classify_name(table, column) not in excluded
        if column.header.key in headers.TIMES or _is_in_range(table, column)
    ]
    if not candidates:  # a counter, or a format that `load` will name in its error
        conventional = find_time_column([column.profile for column in table.columns])
        return next((column for column in table.columns if column.profile is conventional), None)

    def rank_name(column: Column) -> tuple[bool, bool, int]:
        meaning = _classify_name(table, column)
        return meaning > UNKNOWN, len(column.profile.non_blank) < 0.99 * table.row_count, meaning

    candidates = [column for column in candidates if rank_name(column) == min(map(rank_name, candidates))]
    if len(candidates) == 1:
        return candidates[0]
    times = {column: each for column in candidates if (each := read_times(table, column)) is not None}
    preferences: list[Callable[[Column], bool]] = [
        lambda column: not any(_is_day_of(times[column], other) for other in times.values()),
        lambda column: not _is_attribute_of_key(table, times[column]),
        lambda column: _is_sorted(times[column]),
    ]
    remaining = list(times) or candidates[:1]
    for is_preferred in preferences if times else ():
        remaining = list(filter(is_preferred, remaining)) or remaining
    return min(remaining, key=partial(compute_median_time, table))


def find_unreadable_time(table: Candidate, is_referenced: bool) -> Column | None:
    """Return a column that is plainly the time, in a format that is refused by name. Ignoring it would leak."""
    for column in table.columns:
        is_named = names.fold_name(column.header).endswith(("date", "datetime", "timestamp"))
        if is_named and _classify_name(table, column) in ((CREATION,) if is_referenced else (CREATION, UNKNOWN)):
            match_count = column.profile.compute_match_share(_UNREADABLE_TIME) * len(column.profile.non_blank)
            if column.profile.type != "date" and match_count > 0.9 * table.row_count:
                return column
    return None


def list_date_columns(table: Candidate) -> list[Column]:
    return [
        column
        for column in table.columns
        if column.profile.type == "date"
        or (has_time_like_name(names.split_column_words(column.header)) and contains_epoch_times(column.profile))
    ]


def list_later_columns(table: Candidate) -> list[Column]:
    """Return the date columns that are not yet known at the row's time. With no such time, they go by their names."""
    own_times = read_times(table, table.time) if table.time in list_date_columns(table) and table.time else None
    later = []
    for column in list_date_columns(table):
        if column is table.time:
            continue
        if own_times is not None and (times := read_times(table, column)) is not None:
            is_known = (times != NO_TIME) & (own_times != NO_TIME)
            is_later = (is_known & (times > own_times)).sum() > _MIN_LATER_SHARE * is_known.sum()
        else:
            is_later = _classify_name(table, column) in (LATER_STEP, LAST_CHANGE)
        later += [column] * bool(is_later)
    return later


def read_times(table: Candidate, column: Column) -> Ints | None:
    """Return the sample's times in microseconds, with NO_TIME for a blank, or None if they cannot be read."""
    with suppress(InvalidInputError):
        return _read_sample(table, column)
    return None


def compute_median_time(table: Candidate, column: Column) -> float:
    times = read_times(table, column)
    return float(np.median(times[times != NO_TIME])) if times is not None else 0


def is_counter(table: Candidate, column: Column) -> bool:
    with suppress(InvalidInputError):
        return TimeReader(column.profile, table.table).counted
    return False


def _read_sample(table: Candidate, column: Column) -> Ints:
    sample = Batch(np.arange(table.row_count), [profile.sample for profile in table.profiles])
    return TimeReader(column.profile, table.table).read_times(sample)


def _is_in_range(table: Candidate, column: Column) -> bool:
    """A date such as 9999-12-31 is no event's time. An ambiguous format may be one, and is reported later."""
    try:
        _read_sample(table, column)
    except InvalidInputError as error:
        return isinstance(error, AmbiguousTimeError)
    return True


def _classify_name(table: Candidate, column: Column) -> int:
    words = names.split_column_words(column.header)
    name = " ".join(words)
    meaning = next((each for each, pattern in _MEANINGS.items() if re.search(rf"\b({pattern})", name)), UNKNOWN)
    # `shipped_at` is a later step of an order, and the creation of a shipment.
    names_table = any(word[:4] == table.kind.rpartition("_")[2][:4] for word in words if len(word) > 3)
    return (
        CREATION
        if column.header.key in headers.TIMES or (names_table and meaning in (UNKNOWN, LATER_STEP))
        else meaning
    )


def _is_day_of(days: Ints, times: Ints) -> bool:
    """Whether `days` are `times` without their time of day, which would date a row up to a day too early."""
    return bool((days != times).any() and (days == times // DAY * DAY).mean() > 0.9)


def _is_attribute_of_key(table: Candidate, times: Ints) -> bool:
    """Whether rows with one key have one date, as the payments of an account have the date of its opening."""
    keys = {*table.links, *((column,) for column in table.columns if column.header.is_id and column.can_be_key)}
    for key in (key for key in keys if not cells.is_list(key[0].profile.sample)):
        values = join_keys(key).fill_null("").to_pylist()
        if (count := len(set(values))) <= 0.75 * len(values) and len(set(zip(values, times.tolist()))) == count:
            return True
    return False


def _is_sorted(times: Ints) -> bool:
    """Rows are usually stored in the order of their creation."""
    steps = np.sign(np.diff(times[times != NO_TIME]))
    return bool(np.count_nonzero(steps) >= _MIN_ROWS_FOR_ORDER and abs(steps.sum()) >= 0.98 * np.count_nonzero(steps))
