"""Detecting which columns contain times or dates."""

import re

import pyarrow as pa

from sageserve_graph_store import timestamps
from sageserve_tables.readers import cells, headers
from sageserve_tables.readers.month_names import NAMED_MONTH_DATE
from sageserve_tables.readers.profiles import ISO_DATE, LOCAL_DATE, Profile

_TIME_LIKE_NAME = re.compile(r"date|time|stamp|epoch|(^|_)(ts|dt|at|on|day|when)$")
_RECENT_SECONDS = 631_152_000, 2_524_608_000  # the years 1990 to 2050


def find_time_column(profiles: list[Profile]) -> Profile | None:
    """Return a column with a conventional name, whose cells are mostly non-blank and could be times."""
    for name in headers.TIMES:
        for profile in profiles:
            is_mostly_filled = profile.header.key == name and 2 * len(profile.non_blank) > len(profile.sample)
            if is_mostly_filled and _can_be_times(profile):
                return profile
    return None


def find_date_column(profiles: list[Profile]) -> str:
    """Return the name of a column that contains dates, whatever it is called, or ""."""
    for profile in profiles:
        if profile.type == "date":
            return profile.name
        if not (len(profile.non_blank) and _TIME_LIKE_NAME.search(profile.header.key) and _can_be_times(profile)):
            continue
        # A number may be a duration, unless it is as large as a date's digits or an epoch time.
        if not is_numeric(profile) or profile.compute_match_share(r"^\s*(19|20)\d{6}|^\s*\d{10}") > 0.9:
            return profile.name
    return ""


def has_time_like_name(words: list[str]) -> bool:
    return bool(_TIME_LIKE_NAME.search("_".join(words)))


def contains_epoch_times(profile: Profile) -> bool:
    """Whether all its cells are numbers that, as times since 1970, are between the years 1990 and 2050."""
    column = profile.non_blank
    if not (len(column) and (cells.can_cast_to_float(column) if cells.is_text(column) else is_numeric(profile))):
        return False
    values = column.cast(pa.float64(), safe=False).to_numpy()
    seconds = values * timestamps.infer_epoch_unit(values.max()) / 10**9
    return bool(_RECENT_SECONDS[0] < seconds.min() and seconds.max() < _RECENT_SECONDS[1])


def is_numeric(profile: Profile) -> bool:
    """Whether every non-blank cell is a single number."""
    column = profile.non_blank
    if not len(column) or cells.is_list(column) or pa.types.is_boolean(column.type):
        return False
    if cells.is_text(column):
        return profile.compute_match_share(r"^\s*[-+]?\d+([.,]\d*)?([eE]\+?\d+)?\s*$") == 1
    return cells.contains_numbers(column)


def _can_be_times(profile: Profile) -> bool:
    if not cells.is_text(profile.non_blank):
        return profile.type == "date" or is_numeric(profile)
    # This includes grouped digits and any text with a year, so that such a column is refused instead of being ignored.
    number_or_year = r"^\s*[-+]?\d[\d.,'\p{Z}]*$|\b(19|20)\d\d\b"
    return max(map(profile.compute_match_share, (ISO_DATE, LOCAL_DATE, NAMED_MONTH_DATE, number_or_year))) > 0.9
