"""Parsing a column of times or dates with Arrow. All its cells have one unit, and one order of day and month."""

from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from sageserve.errors import InvalidInputError, quote
from sageserve_graph_store import timestamps
from sageserve_graph_store.timestamps import COUNTERS_BELOW, NO_TIME
from sageserve_kernels.arrays import Ints
from sageserve_tables.readers import cells
from sageserve_tables.readers.chunks import create_row_error
from sageserve_tables.readers.month_names import NAMED_MONTH_DATE, rewrite_month_names
from sageserve_tables.readers.profiles import Profile
from sageserve_tables.readers.table import Batch, Table
from sageserve_tables.readers.time_columns import is_numeric

_LOCAL_TIME = (
    r"(?i)^(?P<first>\d+)(?P<separator>[/.-])(?P<second>\d+)[/.-](?P<third>\d+)"
    r"(?:[ T](?P<hour>\d\d?):(?P<minute>\d\d)(?::(?P<seconds>\d\d))?\s*(?P<meridiem>[ap]m)?)?$"
)
_UTC_OFFSET = r":\d\d(\.\d+)?(Z|[-+]\d\d(:?\d\d)?)$"
_NUMBER = r"^[-+]?(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?$"
_SPREADSHEET_DAYS = 18_000, 55_000  # about the years 1950 to 2050
_RECENT_SPREADSHEET_DAY = 36_526  # the year 2000
_NANOSECONDS_PER_MICROSECOND = 1000


class _CellError(ValueError):
    def __init__(self, index: int, cause: str) -> None:
        super().__init__(cause)
        self.index = index


class TimeReader:
    def __init__(self, profile: Profile, table: Table) -> None:
        """Infer the column's format from its sample. Raise if the format is ambiguous."""
        self._file = table.file
        self._header = profile.header
        self._has_decimal_commas = table.delimiter not in ("", ",")
        self.counted = False  # whether the times are counters instead of dates
        self._unit = 0  # of a numeric column, in nanoseconds
        self._day_first: bool | None = None  # None unless the column has dates in a local format
        self._has_month_names = False
        if is_numeric(profile):
            self._infer_unit(profile)
        elif cells.is_text(profile.non_blank):
            self._infer_day_order(profile)

    def read_times(self, batch: Batch) -> Ints:
        """Return event times in microseconds, with NO_TIME for a blank."""
        return self._read(batch, partial(timestamps.as_time, counted=self.counted))

    def read_dates(self, batch: Batch) -> list[Any]:
        """Return the values for a record's date cells, with None for a blank."""
        instants = self._read(batch, _parse_date)
        return list(pa.array(instants, pa.timestamp("us", None), mask=instants == NO_TIME).to_pylist())

    def _read(self, batch: Batch, parse_value: Callable[[Any], int]) -> Ints:
        """`parse_value` is the parser of a single value in a request. It defines which values are in range."""
        column = batch.columns[self._header.column_index]
        indices = np.flatnonzero(~cells.mask_blanks(column))
        instants = np.full(len(column), NO_TIME, np.int64)
        if not len(indices):
            return instants
        try:
            parse = self._parse_numbers if self._unit else self._parse_datetimes
            instants[indices] = parse(column.take(indices), parse_value)
        except _CellError as error:
            index = indices[error.index]
            cause = f"{quote(str(column[index]))} in column {quote(self._header.raw_name)} {error}."
            raise create_row_error(self._file, batch.rows[index], cause) from None
        return instants

    def _parse_numbers(self, column: pa.Array, parse_value: Callable[[Any], int]) -> Ints:
        values = self._cast_to_numbers(column)
        # A unit covers one interval of magnitudes, and valid times are one interval, so the extremes decide for all.
        for index in sorted({int(np.abs(values).argmin()), int(values.argmin()), int(values.argmax())}):
            if timestamps.infer_epoch_unit(values[index].item()) != self._unit:
                raise _CellError(index, "is in another unit than the column's other times")
            if parse_value is not _parse_date:
                _parse_cell(parse_value, values[index].item(), index)
        if values.dtype.kind == "f":
            return np.asarray(np.rint(values * (self._unit / _NANOSECONDS_PER_MICROSECOND)), np.int64)
        if self._unit < _NANOSECONDS_PER_MICROSECOND:
            return np.asarray((values + _NANOSECONDS_PER_MICROSECOND // 2) // _NANOSECONDS_PER_MICROSECOND)
        return np.asarray(values * (self._unit // _NANOSECONDS_PER_MICROSECOND))

    def _cast_to_numbers(self, column: pa.Array) -> np.ndarray:
        """Return int64 if every cell is an integer, since float64 cannot hold nanoseconds, and otherwise float64."""
        if cells.is_text(column):
            column = pc.utf8_trim_whitespace(column)
            column = pc.replace_substring(column, ",", ".") if self._has_decimal_commas else column
            for index in np.flatnonzero(~cells.to_flags(pc.match_substring_regex(column, _NUMBER))):
                raise _CellError(int(index), "is not a number, as the column's other times are")
        try:
            return np.asarray(column.cast(pa.int64()))
        except pa.ArrowInvalid:
            return np.asarray(column.cast(pa.float64(), safe=False))

    def _parse_datetimes(self, column: pa.Array, parse_value: Callable[[Any], int]) -> Ints:
        """A time with no UTC offset is in UTC."""
        is_local = np.zeros(len(column), np.bool_)
        if cells.is_text(column):
            column = pc.utf8_trim_whitespace(column)
            if self._has_month_names:
                column = rewrite_month_names(column)
            if self._day_first is not None:
                rewritten = _rewrite_local_times(column, self._day_first)
                is_local, column = cells.to_flags(rewritten.is_valid()), pc.coalesce(rewritten, column)
        elif pa.types.is_timestamp(column.type):
            column = column.cast(pa.timestamp("us", column.type.tz), safe=False).cast(pa.timestamp("us"))
        with suppress(ValueError, OverflowError, pa.ArrowNotImplementedError):
            instants = _cast_to_microseconds(column)
            for extreme in instants.min(), instants.max():
                parse_value(timestamps.to_datetime(int(extreme)))
            return instants
        # Parsing cell by cell finds the invalid row, and accepts the ISO 8601 forms that Arrow lacks.
        parsed = []
        for index, value in enumerate(column.to_pylist()):
            if is_local[index] and not _is_valid_instant(value):
                order = "" if self._has_month_names else " in the order that the column's other dates have"
                raise _CellError(index, f"is not a date{order}")
            parsed.append(_parse_cell(parse_value, value, index))
        return np.array(parsed, np.int64)

    def _infer_unit(self, profile: Profile) -> None:
        if cells.is_text(profile.non_blank) and not self._has_decimal_commas and profile.compute_match_share(","):
            raise self._create_error("holds numbers with commas, which could be decimal marks or thousands separators")
        values = self._cast_to_numbers(profile.non_blank).astype(np.float64)
        sizes = np.abs(values)
        units = {timestamps.infer_epoch_unit(size) for size in (sizes.min(), sizes.max())}
        self.counted = bool(sizes.min() < COUNTERS_BELOW)
        if len(units) > 1 or 0 in units or (self.counted and sizes.max() >= 10 * COUNTERS_BELOW):
            raise self._create_error(f"runs from {values.min():.0f} to {values.max():.0f}, so its unit is not clear")
        if all(map(timestamps.is_compact_date, values.tolist())):
            alternative = "counters" if self.counted else "epoch numbers"
            raise self._create_error(f"holds numbers such as {values[0]:.0f}, which could be dates or {alternative}")
        is_serial = (values > _SPREADSHEET_DAYS[0]) & (values < _SPREADSHEET_DAYS[1])
        has_times_of_day = (values > _RECENT_SPREADSHEET_DAY).all() and (values % 1).any()
        has_date_name = "date" in profile.header.key or profile.header.key.endswith(("_at", "_on"))
        if (has_date_name or has_times_of_day) and is_serial.all():
            raise self._create_error(f"holds numbers such as {values[0]:.0f}, which could be a spreadsheet's dates")
        (self._unit,) = units

    def _infer_day_order(self, profile: Profile) -> None:
        texts = pc.utf8_trim_whitespace(profile.non_blank.unique())
        if pc.any(pc.match_substring_regex(texts, NAMED_MONTH_DATE)).as_py():
            self._has_month_names = True
            texts = rewrite_month_names(texts)
            for text in texts.filter(pc.match_substring_regex(texts, NAMED_MONTH_DATE)):
                raise self._create_year_error(text)
        texts = texts.filter(pc.match_substring_regex(texts, _LOCAL_TIME))
        fields = pc.extract_regex(texts, _LOCAL_TIME)
        is_year_last = pc.less(pc.utf8_length(fields.field("first")), 4)
        if pc.any(pc.or_(is_year_last, pc.not_equal(fields.field("separator"), "-"))).as_py():
            self._day_first = False
        texts, fields = texts.filter(is_year_last), fields.filter(is_year_last)
        if not len(texts):
            return
        for text in texts.filter(pc.less(pc.utf8_length(fields.field("third")), 4)):
            raise self._create_year_error(text)
        day_first, month_first = (
            pc.max(fields.field(name).cast(pa.float64())).as_py() > 12 for name in ("first", "second")
        )
        is_dotted = pc.all(pc.equal(fields.field("separator"), ".")).as_py()  # no locale has month.day.year
        if day_first == month_first and not is_dotted:
            example = quote(texts[0].as_py())
            raise self._create_error(f"holds dates such as {example}, which could have the day or the month first")
        self._day_first = day_first or is_dotted

    def _create_year_error(self, text: pa.Scalar) -> AmbiguousTimeError:
        return self._create_error(f"holds dates such as {quote(text.as_py())}, whose year is not clear")

    def _create_error(self, cause: str) -> AmbiguousTimeError:
        return AmbiguousTimeError(
            f"{self._file}: the column {quote(self._header.raw_name)} {cause}. Write the times as in "
            "2024-05-31T14:00:00Z. If they are not the rows' times, put the column in `ignore_columns`."
        )


class AmbiguousTimeError(InvalidInputError):
    """A column contains times, but their unit or their order of day and month cannot be determined."""


def _parse_cell(parse_value: Callable[[Any], int], value: Any, index: int) -> int:
    try:
        return parse_value(value)
    except ValueError as error:
        raise _CellError(index, str(error)) from None


def _parse_date(value: Any) -> int:
    timestamps.reject_compact_date(value, counted=False)
    try:
        timestamps.to_datetime(instant := timestamps.as_instant(value))
    except OverflowError:
        raise ValueError("is not between the years 1 and 9999") from None
    return instant


def _is_valid_instant(text: str) -> bool:
    try:
        timestamps.as_instant(text)
    except ValueError:
        return False
    return True


def _cast_to_microseconds(column: pa.Array) -> Ints:
    """Convert ISO 8601 text, dates or timestamps. Raise a ValueError for anything else."""
    if not cells.is_text(column):
        if not (pa.types.is_timestamp(column.type) or pa.types.is_date(column.type)):
            raise ValueError(f"{column.type} is not a time type")
        return np.asarray(column.cast(pa.timestamp("us")).cast(pa.int64()))
    with suppress(pa.ArrowInvalid):
        return np.asarray(column.cast(pa.timestamp("us")).cast(pa.int64()))
    # One cast accepts either only cells with a UTC offset, or only cells without one.
    has_offset = pc.match_substring_regex(column, _UTC_OFFSET)
    with_offset = pc.if_else(has_offset, column, None).cast(pa.timestamp("us", "UTC"))
    without_offset = pc.if_else(has_offset, None, column).cast(pa.timestamp("us"))
    return np.asarray(pc.coalesce(with_offset.cast(pa.int64()), without_offset.cast(pa.int64())))


def _rewrite_local_times(column: pa.Array, day_first: bool) -> pa.Array:
    """Return cells such as `31/5/2024 2:00 pm` in ISO 8601 form, and null for the other cells."""
    matches = pc.extract_regex(column, _LOCAL_TIME)
    first, _, second, third, hour, minute, seconds, meridiem = matches.flatten()
    is_year_first = pc.equal(pc.utf8_length(first), 4)
    year = pc.if_else(is_year_first, first, third)
    month = pc.if_else(is_year_first, second, second if day_first else first)
    day = pc.if_else(is_year_first, third, first if day_first else second)
    hours = pc.utf8_lpad(hour, 2, "0").cast(pa.int64()).fill_null(0).to_numpy()
    is_pm = cells.to_flags(pc.equal(pc.ascii_lower(meridiem), "pm"))
    hours = np.where(cells.to_flags(pc.equal(meridiem, "")), hours, hours % 12 + 12 * is_pm)
    date, time = (
        pc.binary_join_element_wise(*(pc.utf8_lpad(field, 2, "0") for field in fields), separator)
        for fields, separator in (
            ((year, month, day), "-"),
            ((pa.array(hours).cast(pa.string()), minute, seconds), ":"),
        )
    )
    return pc.binary_join_element_wise(date, time, "T")
