"""The text of a time in kernels, for requests and replies that have one for each row."""

import numpy as np

from sageserve_graph_store.timestamps import DAY, NO_TIME, SECOND
from sageserve_kernels.arrays import Bytes
from sageserve_kernels.jit import helper, inlined

MAX_TIME_BYTES = len("2024-05-31T14:00:00.000001Z")
_ZERO, _NINE, _SPACE, _PLUS, _DASH, _POINT, _COLON, _LETTER_T, _LETTER_Z = b"09 +-.:TZ"
# The calendar repeats every era of 400 years. A year is taken to begin in March, so that a leap day is its last.
_DAYS_PER_ERA = 146_097
_DAYS_BEFORE_1970 = 719_468  # from 0000-03-01


@helper
def write_time(out: Bytes, start: int, time: int, is_counted: bool) -> int:
    """Write `timestamps.as_text` of `time`, in microseconds, at `out[start]`. Return the offset after it."""
    if is_counted:
        return _write_counter(out, start, time)
    year, month, day = _split_days(time // DAY)
    seconds = time % DAY // SECOND
    offset = _write_part(out, start, year, 4, _DASH)
    offset = _write_part(out, offset, month, 2, _DASH)
    offset = _write_part(out, offset, day, 2, _LETTER_T)
    offset = _write_part(out, offset, seconds // 3600, 2, _COLON)
    offset = _write_part(out, offset, seconds // 60 % 60, 2, _COLON)
    offset = _write_part(out, offset, seconds % 60, 2, _POINT if time % SECOND else _LETTER_Z)
    return _write_part(out, offset, time % SECOND, 6, _LETTER_Z) if time % SECOND else offset


@inlined
def _write_counter(out: Bytes, start: int, time: int) -> int:
    out[start] = _DASH
    steps = abs(time) // SECOND
    point = _write_part(out, start + (time < 0), steps, count_digits(steps), _POINT) - 1
    end = _write_part(out, point + 1, abs(time) % SECOND, 6, _ZERO)
    while out[end - 1] == _ZERO:
        end -= 1
    return end if end > point + 1 else point


@inlined
def _write_part(out: Bytes, start: int, number: int, digit_count: int, suffix: int) -> int:
    """Write `number` and then the byte `suffix`. Return the offset after it."""
    out[write_digits(out, start, number, digit_count)] = suffix
    return start + digit_count + 1


@helper
def write_digits(out: Bytes, start: int, number: int, digit_count: int) -> int:
    """Write `number`, which is not negative, with leading zeros. Return the offset after it."""
    for offset in range(start + digit_count - 1, start - 1, -1):
        out[offset] = _ZERO + number % 10
        number //= 10
    return start + digit_count


@inlined
def count_digits(number: int) -> int:
    count = 1
    while number >= 10:
        number, count = number // 10, count + 1
    return count


@helper
def read_digits(text: Bytes, start: int, end: int) -> int:
    """Return the number that `text[start:end]` spells, or -1 unless it is all digits."""
    number = 0
    for offset in range(start, end):
        digit = int(np.int64(text[offset])) - _ZERO
        if not 0 <= digit <= 9:
            return -1
        number = 10 * number + digit
    return number


@helper
def read_iso_time(text: Bytes, start: int, end: int) -> int:
    """Return microseconds, or NO_TIME unless it is a valid YYYY-MM-DD[THH:MM:SS[.F][Z|±HH:MM]] from 1900 to 2100."""
    if end - start < 10 or text[start + 4] != _DASH or text[start + 7] != _DASH:
        return NO_TIME
    year, month = read_digits(text, start, start + 4), read_digits(text, start + 5, start + 7)
    day = read_digits(text, start + 8, start + 10)
    days = _join_days(year, month, day)
    if not 1900 <= year <= 2100 or _split_days(days) != (year, month, day):
        return NO_TIME
    if end - start == 10:
        return days * DAY
    if end - start < 19 or (text[start + 10] != _LETTER_T and text[start + 10] != _SPACE) or text[start + 16] != _COLON:
        return NO_TIME
    minutes, seconds = _read_minutes(text, start + 11), read_digits(text, start + 17, start + 19)
    if minutes < 0 or not 0 <= seconds < 60:
        return NO_TIME
    time, offset = days * DAY + (60 * minutes + seconds) * SECOND, start + 19
    if offset + 1 < end and text[offset] == _POINT and _ZERO <= text[offset + 1] <= _NINE:
        offset, unit = offset + 1, SECOND // 10
        while offset < end and _ZERO <= text[offset] <= _NINE:
            time += read_digits(text, offset, offset + 1) * unit
            offset, unit = offset + 1, unit // 10
    if offset == end or (offset + 1 == end and text[offset] == _LETTER_Z):
        return time
    if offset + 6 != end or (text[offset] != _PLUS and text[offset] != _DASH) or _read_minutes(text, offset + 1) < 0:
        return NO_TIME
    return time + _read_minutes(text, offset + 1) * (-60 if text[offset] == _PLUS else 60) * SECOND


@helper
def _read_minutes(text: Bytes, start: int) -> int:
    """Return the minutes of the HH:MM at `start`, or -1."""
    hours, minutes = read_digits(text, start, start + 2), read_digits(text, start + 3, start + 5)
    return 60 * hours + minutes if text[start + 2] == _COLON and 0 <= hours < 24 and 0 <= minutes < 60 else -1


@inlined
def _join_days(year: int, month: int, day: int) -> int:
    """The inverse of `_split_days`, for a valid date."""
    year -= month <= 2
    day_of_year = (153 * ((month + 9) % 12) + 2) // 5 + day - 1
    return 365 * year + year // 4 - year // 100 + year // 400 + day_of_year - _DAYS_BEFORE_1970


@inlined
def _split_days(days: int) -> tuple[int, int, int]:
    """Return the year, month and day of a number of days since 1970."""
    era, day_of_era = divmod(days + _DAYS_BEFORE_1970, _DAYS_PER_ERA)
    year = (day_of_era - day_of_era // 1460 + day_of_era // 36_524 - day_of_era // (_DAYS_PER_ERA - 1)) // 365
    day_of_year = day_of_era - (365 * year + year // 4 - year // 100)
    month = (5 * day_of_year + 2) // 153
    return 400 * era + year + (month >= 10), (month + 2) % 12 + 1, day_of_year - (153 * month + 2) // 5 + 1
