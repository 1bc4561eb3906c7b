"""Times, which are kept as whole microseconds since 1970 in UTC. A counter's step is kept as a second."""

import math
import re
from datetime import UTC, date, datetime, timedelta
from typing import Any

from sageserve.errors import InvalidInputError, quote

SECOND = 10**6
DAY = 86_400 * SECOND
NO_TIME = -(2**62)
END_OF_TIME = 2**62
MAX_HALF_LIFE = 366 * DAY
# Smaller numbers would be dates before March 1973, and so are taken for counters.
COUNTERS_BELOW = 10**8
_LARGEST_COUNTER = 10**9

_EPOCH = datetime(1970, 1, 1, tzinfo=UTC)
_MICROSECOND = timedelta(microseconds=1)
# Within these, a time with its random part still makes a score that Redis holds exactly.
_EARLIEST, _LATEST = ((datetime(year, 1, 1, tzinfo=UTC) - _EPOCH) // _MICROSECOND for year in (1800, 2150))
_UNITS = {"s": SECOND, "m": 60 * SECOND, "min": 60 * SECOND, "h": 3600 * SECOND, "d": DAY, "w": 7 * DAY, "y": 365 * DAY}
_MONTH_AND_DAY = r"(0[1-9]|1[0-2])(0[1-9]|[12]\d|3[01])"
_HOUR, _MINUTE = r"([01]\d|2[0-3])", r"[0-5]\d"
# YYYYMMDD, perhaps with HH and then MM, or YYMMDDHHMMSS. Longer forms are in no unit's range.
_COMPACT_DATE = re.compile(
    rf"(19|20|21)\d\d{_MONTH_AND_DAY}({_HOUR}({_MINUTE})?)?|\d\d{_MONTH_AND_DAY}{_HOUR}{_MINUTE}{_MINUTE}"
)
_MAX_COMPACT_DATE = 10**12
_YEAR_1985_MILLISECONDS = 473_385_600_000


def infer_epoch_unit(number: float) -> int:
    """The unit of an epoch number, by its size, or 0 where two units could be meant."""
    size = abs(number)
    if size < 10**10:
        return 10**9
    return next((unit for unit in (10**6, 10**3, 1) if 10**17 <= size * unit < 10**19), 0)


def is_compact_date(number: float) -> bool:
    """Whether the digits spell a date, as in 202405311400, and are implausible as an epoch number."""
    if not (0 < number < _MAX_COMPACT_DATE and number == int(number) and _COMPACT_DATE.fullmatch(str(int(number)))):
        return False
    is_recent_seconds = COUNTERS_BELOW <= number < datetime.now(UTC).timestamp() + 366 * 86_400
    return not is_recent_seconds and number < _YEAR_1985_MILLISECONDS


def reject_compact_date(value: Any, counted: bool) -> None:
    """For a single value. A file's column is checked as a whole, since some epoch numbers spell a date by chance."""
    if not counted and isinstance(number := _try_parse_number(value), int | float) and is_compact_date(number):
        raise ValueError("could be a date or an epoch number. Write it as in 2024-05-31T14:00:00Z")


def as_instant(value: Any) -> int:
    """From ISO text, a date or an epoch number. Text with no offset is in UTC."""
    value = _try_parse_number(value)
    if isinstance(value, int | float):
        if not (math.isfinite(value) and (unit := infer_epoch_unit(value))):
            raise ValueError("is not plainly seconds, milliseconds, microseconds or nanoseconds since 1970")
        return (value * unit + 500) // 1000 if isinstance(value, int) else round(value * (unit / 1000))
    if isinstance(value, str):
        try:
            value = datetime.fromisoformat(value.strip().removesuffix(" UTC"))
        except ValueError:
            raise ValueError("is not a time such as 2024-05-31T14:00:00Z") from None
    if not isinstance(value, date):
        raise ValueError("is not a time")
    if not isinstance(value, datetime):
        value = datetime(value.year, value.month, value.day)
    return int(((value if value.tzinfo else value.replace(tzinfo=UTC)) - _EPOCH) // _MICROSECOND)


def as_time(value: Any, counted: bool) -> int:
    """The time of an event. One of the wrong sort is refused, since it would stay the graph's newest or oldest."""
    value = _try_parse_number(value)
    is_number = isinstance(value, int | float)
    if counted and not (is_number and abs(value) < _LARGEST_COUNTER):
        raise ValueError("is not a counter, as this graph's times are")
    if not counted and is_number and abs(value) < COUNTERS_BELOW:
        raise ValueError("looks like a counter, and this graph's times are dates")
    return require_in_range(as_instant(value))


def require_in_range(time: int) -> int:
    if not _EARLIEST <= time <= _LATEST:
        raise ValueError("is not between the years 1800 and 2150")
    return time


def as_text(time: int, counted: bool = False) -> str:
    """What `as_time` reads back."""
    if counted:
        return f"{time / SECOND:.6f}".rstrip("0").rstrip(".")
    return to_datetime(time).isoformat().replace("+00:00", "Z")


def to_datetime(time: int) -> datetime:
    return _EPOCH + time * _MICROSECOND


def parse_duration(text: str | float, setting: str, counted: bool) -> int:
    """Return microseconds. A number with no unit counts steps, so it is valid only if times are `counted`."""
    written = str(text).strip()
    problem = f"`{setting}` is {quote(written)}"
    parts = re.fullmatch(r"(\d{1,10}\.?\d*) ?(min|[smhdwy]|)", written.lower())
    if not parts or not (duration := round(float(parts[1]) * _UNITS.get(parts[2], SECOND))):
        raise InvalidInputError(f"{problem}; expected a length such as 30min, 12h or 90d, or a counter's steps.")
    if written.endswith("M"):
        raise InvalidInputError(
            f"{problem}, which could be minutes or months. Write {parts[1]}min, or give days: 180d."
        )
    if not parts[2] and not counted:
        raise InvalidInputError(
            f"{problem}, and the graph's times are dates. Add a unit, as in {written}d or {written}s."
        )
    return duration


def format_duration(duration: int, counted: bool) -> str:
    """Return what `parse_duration` reads back as `duration` microseconds."""
    if counted:
        return as_text(duration, counted)
    unit = next((unit for unit in ("d", "h", "min") if not duration % _UNITS[unit]), "s")
    return as_text(duration * SECOND // _UNITS[unit], counted=True) + unit


def _try_parse_number(value: Any) -> Any:
    if not isinstance(value, str) or value[4:5] == "-":
        return value
    try:
        return int(value) if value.isdecimal() else float(value)
    except ValueError:
        return value
