"""Converting Arrow columns to numbers, lists, labels and splits."""

import copy

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from sageserve.errors import quote
from sageserve_graph_store.records import NO_NUMBER
from sageserve_kernels.arrays import Flags, Floats, Ints
from sageserve_tables.dataset import TEST, TRAIN, UNUSED, VAL
from sageserve_tables.readers import amounts
from sageserve_tables.readers.chunks import create_row_error, to_label_lists
from sageserve_tables.readers.headers import Header
from sageserve_tables.readers.table import Batch

SPLITS = {"train": TRAIN, "training": TRAIN, "val": VAL, "valid": VAL, "validation": VAL, "dev": VAL, "test": TEST}
SPLITS |= {"testing": TEST, "": UNUSED, "\\n": UNUSED}
LIST_SEPARATORS = r",;|\s"  # the content of a regex character class
_BLANKS = pa.array(sorted(NO_NUMBER))
_NUMBER = r"^[-+]?((\d+\.?\d*|\.\d+)(e[-+]?\d+)?|inf|infinity)$"
# Wider than what is accepted, so that a column of percentages is refused by its cell and not passed over as text.
_NUMBER_LIKE = r"^(true|false|[-+\x{2212}(']?[$€£]?\s?(\d[\d,.'\s\x{a0}\x{202f}]*|[.,]\d+)(e[-+]?\d+)?\s?[%$€£)-]?)$"
_DOTTED_DATE = r"^\d{1,2}\.\d{1,2}\.\d{2,4}$|^\d+\.\d{1,2}\.\d+(\.\d+)?$"
_MAX_UNIT_COUNT = 5  # more distinct words after numbers are names, as in addresses
_MAX_AMOUNT_SAMPLE = 1000
_NUMBER_LIST = r"^\[[-+\d\s.,;eE]+\]$"


def is_text(column: pa.Array) -> bool:
    return column.type in (pa.string(), pa.large_string(), pa.string_view())


def is_list(column: pa.Array) -> bool:
    return hasattr(column.type, "value_type")


def to_text(column: pa.Array) -> pa.Array:
    """Return strings, with "" for a null. Raise a UnicodeDecodeError for binary cells that are not UTF-8."""
    try:
        return column.cast(pa.string()).fill_null("")
    except pa.ArrowInvalid:
        for cell in column.to_pylist():
            if isinstance(cell, bytes):
                cell.decode()
        raise


def to_flags(condition: pa.Array) -> Flags:
    return np.asarray(condition.fill_null(False).to_numpy(zero_copy_only=False))


def contains_numbers(sample: pa.Array) -> bool:
    """Whether at least half of the cells look like numbers. `sample` has no blanks."""
    if not is_text(sample):
        data_type = sample.type.value_type if is_list(sample) else sample.type
        predicates = pa.types.is_integer, pa.types.is_floating, pa.types.is_boolean, pa.types.is_decimal
        return any(predicate(data_type) for predicate in predicates)
    if can_cast_to_float(sample):
        return len(sample) > 0
    if to_flags(
        pc.is_in(pc.utf8_trim_whitespace(to_text(sample)), pa.array(["t", "f"]))
    ).all():  # as PostgreSQL writes flags
        return True
    return bool(mask_number_like(sample).mean() >= 0.5) or contains_amounts(sample)


def contains_amounts(sample: pa.Array) -> bool:
    """Whether nearly all cells are numbers, and most have one of a few units. `sample` is text with no blanks.

    Integers with a unit other than a currency must have many values. Others, such as `36 months`, are categories.
    Without a space they are codes, such as `12A`.
    """
    sample = sample[:_MAX_AMOUNT_SAMPLE]
    numbers, units = amounts.split_amounts(sample)
    has_unit = to_flags(pc.not_equal(units, ""))
    distinct_units = units.filter(has_unit).unique().to_pylist()
    if numbers.null_count > 0.1 * len(sample) or 2 * has_unit.sum() <= len(sample):
        return False
    if all(map(amounts.is_currency, distinct_units)):
        return True
    has_fractions = to_flags(pc.match_substring_regex(numbers, r"[.,]\d")).mean() > 0.1
    has_spaces = to_flags(pc.match_substring_regex(sample, r"\d\p{Z}+\D")).mean() > 0.5
    is_measure = has_fractions or (has_spaces and len(sample.unique()) > max(_MAX_UNIT_COUNT, len(sample) // 20))
    return bool(is_measure) and len(distinct_units) <= _MAX_UNIT_COUNT


def mask_number_like(column: pa.Array) -> Flags:
    cells = _normalize_text(column)
    return to_flags(pc.match_substring_regex(cells, _NUMBER_LIKE)) & ~to_flags(
        pc.match_substring_regex(cells, _DOTTED_DATE)
    )


def contains_number_lists(sample: pa.Array) -> bool:
    if not is_text(sample) or can_cast_to_float(sample):
        return False
    return bool(to_flags(pc.match_substring_regex(_normalize_text(sample), _NUMBER_LIST)).mean() > 0.5)


def mask_blanks(column: pa.Array) -> Flags:
    """Return which cells are null, NaN, or text that stands for a missing value."""
    if not is_text(column):
        return to_flags(pc.is_null(column, nan_is_null=True))
    try:
        return mask_blanks(column.cast(pa.float32()))
    except pa.ArrowInvalid:
        return to_flags(pc.is_in(_normalize_text(column), _BLANKS))


def drop_blanks(column: pa.Array) -> pa.Array:
    is_blank = mask_blanks(column)
    return column.filter(~is_blank) if is_blank.any() else column


def fill_blanks(values: np.ndarray, fill_value: float | None) -> tuple[np.ndarray, int]:
    """Replace NaN, unless `fill_value` is None. Return the result and the number of replacements."""
    if fill_value is None:
        return values, 0
    is_blank = np.isnan(values)
    return np.where(is_blank, values.dtype.type(fill_value), values), int(is_blank.sum())


def can_cast_to_float(column: pa.Array) -> bool:
    """Test the common case, which is far faster than matching a pattern."""
    try:
        column.cast(pa.float32())
    except pa.ArrowInvalid:
        return False
    return True


def split_lists(column: pa.Array, separators: str) -> pa.Array:
    """Split cells such as `a;b`, `[1.5, 2]` or `['a' 'b']` into lists. A blank cell is null, and `[]` is empty."""
    if is_list(column):
        return column
    cells = pc.utf8_trim_whitespace(to_text(column))
    parts = pc.split_pattern_regex(pc.utf8_trim(cells, "[] \n"), rf"'\s+'|\s*[{separators}]\s*")
    items = pc.utf8_trim(parts.flatten(), "'\" ")
    empty = to_flags(pc.equal(pc.utf8_trim(cells, "[] \n"), ""))
    counts = parts.value_lengths().to_numpy()
    offsets = np.append(0, (counts * ~empty).cumsum()).astype(np.int32)
    return pa.ListArray.from_arrays(offsets, items.filter(np.repeat(~empty, counts)), mask=pc.equal(cells, ""))


def parse_labels(column: pa.Array) -> pa.Array:
    """Return a list of names, or null, for each row."""
    if is_list(column):
        return column.cast(pa.list_(pa.string()))
    if to_flags(pc.match_substring_regex(column := to_text(column), r"[;|]|^\[")).any():
        bracketed = pc.starts_with(column, "[")
        return split_lists(pc.if_else(bracketed, pc.replace_substring(column, ",", ";"), column), ";|")
    # pandas writes whole numbers as 1.0 once a column has blanks, and that must stay the label 1.
    names = pc.replace_substring_regex(pc.utf8_trim_whitespace(to_text(column)), r"^(-?\d+)\.0$", r"\1")
    return to_label_lists(pc.if_else(pc.is_in(names, pa.array(["", "nan", "\\N"])), None, names))


def parse_splits(column: pa.Array, file: str, rows: Ints) -> np.ndarray:
    matches = pc.index_in(cells := _normalize_text(column), pa.array(list(SPLITS)))
    for index in np.flatnonzero(to_flags(matches.is_null())):
        raise create_row_error(
            file, rows[index], f"the split is {quote(cells[index].as_py())}; expected train, val or test."
        )
    return np.array(list(SPLITS.values()), np.int8).take(np.asarray(matches))


class NumberReader:
    """Parses one file's numbers, and requires one decimal mark throughout and one unit in a column. A blank is NaN."""

    def __init__(self, file: str, delimiter: str, dtype: type[np.floating] = np.float32) -> None:
        self._dtype = dtype
        self._file = file
        self._delimiter = delimiter
        self._marks: set[str] = set()
        self._units: dict[str, str] = {}  # by column name, with "" for none

    def to_float64(self) -> NumberReader:
        """Return a float64 reader that shares this one's record of decimal marks."""
        reader = copy.copy(self)
        reader._dtype = np.float64
        return reader

    def read_column(self, batch: Batch, header: Header) -> Floats:
        return self.read_columns([batch.columns[header.column_index]], [header.raw_name], batch.rows)[:, 0]

    def read_columns(self, columns: list[pa.Array], names: list[str], rows: Ints) -> Floats:
        """Return a matrix (rows, columns). Text columns are converted in one call, since there may be thousands."""
        values: Floats = np.empty((len(columns), len(rows)), self._dtype)
        text_indices = [index for index, column in enumerate(columns) if is_text(column)]
        for index in set(range(len(columns))).difference(text_indices):
            values[index] = self._to_floats(columns[index])
        if text_indices and len(rows):
            cells = pa.concat_arrays([self._remove_unit(columns[index], names[index], rows) for index in text_indices])
            parsed, invalid = self._parse(cells)
            if invalid is not None:
                at = min(invalid[0].tolist(), key=lambda at: at % len(rows))
                index, row_index = text_indices[at // len(rows)], at % len(rows)
                raise self._create_error(rows[row_index], names[index], columns[index][row_index], invalid[1])
            values[text_indices] = parsed.reshape(len(text_indices), -1)
        return values.T

    def read_lists(self, batch: Batch, header: Header, width: int) -> Floats:
        """Return float32 (rows, width), with a row of NaN for a blank cell."""
        rows, name = batch.rows, header.raw_name
        column = split_lists(batch.columns[header.column_index], LIST_SEPARATORS)
        lengths = pc.list_value_length(column).fill_null(-1).to_numpy()
        for index in np.flatnonzero((lengths != width) & (lengths >= 0)):
            raise create_row_error(
                self._file, rows[index], f"{name} has {lengths[index]} values; the first row has {width}."
            )
        values = np.full((len(rows), width), np.nan, np.float32)
        flat = self.read_columns([column.flatten()], [name], rows[lengths >= 0].repeat(width))
        values[lengths >= 0] = flat.reshape(-1, width)
        return values

    def _remove_unit(self, column: pa.Array, name: str, rows: Ints) -> pa.Array:
        """The first batch with values decides a column's unit. Only a zero, or a sum of money, may omit it."""
        column = column.cast(pa.string())
        if name not in self._units and len(sample := drop_blanks(column)[:_MAX_AMOUNT_SAMPLE]):
            self._units[name] = "" if can_cast_to_float(sample) else amounts.find_common_unit(sample)
        if not (unit := self._units.get(name)):
            return column
        numbers, units = amounts.split_amounts(column)
        is_other = to_flags(pc.not_equal(units, unit)) & ~to_flags(pc.match_substring_regex(numbers, r"^[0.,]+$"))
        if amounts.is_currency(unit):
            is_other &= to_flags(pc.not_equal(units, ""))
        for index in np.flatnonzero(is_other):
            raise self._create_error(rows[index], name, column[index], f"is not in {quote(unit)}, as other cells are")
        return pc.coalesce(numbers, column)

    def _parse(self, cells: pa.Array) -> tuple[Floats, tuple[Ints, str] | None]:
        """Return the numbers, or else the indices of the invalid cells and the cause."""
        no_values = np.empty(0, np.float32)
        marks = set(self._marks)  # kept only if these cells are valid
        if self._delimiter not in ("", ","):
            cells = cells if can_cast_to_float(cells) else amounts.remove_thousands_separators(cells)
            commas, points = (to_flags(pc.match_substring(cells, mark)) for mark in ",.")
            if commas.any() and self._delimiter != ";" and "," not in self._marks:
                grouped = pc.match_substring_regex(cells.filter(commas), r"^\s*[-+]?[1-9]\d{0,2},\d{3}\s*$")
                if to_flags(grouped).all():
                    return no_values, (np.flatnonzero(commas), "could have a decimal comma or a thousands separator")
            marks.update(mark for mark, matches in zip(",.", (commas, points)) if matches.any())
            if len(marks) > 1:
                rarer = commas if commas.any() and (commas.sum() < points.sum() or not points.any()) else points
                return no_values, (
                    np.flatnonzero(rarer),
                    "is ambiguous, as this file's numbers use both a comma and a point",
                )
            if commas.any():
                cells = pc.replace_substring(cells, ",", ".")
        try:
            values = self._to_floats(cells)
        except pa.ArrowInvalid:
            cells = pc.replace_substring(_normalize_text(cells), "\N{MINUS SIGN}", "-")
            cells = pc.if_else(pc.is_in(cells, pa.array(["true", "t"])), "1", cells)
            cells = pc.if_else(pc.is_in(cells, pa.array(["false", "f"])), "0", cells)
            cells = amounts.remove_thousands_separators(pc.if_else(pc.is_in(cells, _BLANKS), None, cells))
            if (invalid := to_flags(pc.invert(pc.match_substring_regex(cells, _NUMBER)))).any():
                return no_values, (np.flatnonzero(invalid), "is not a plain number")
            values = self._to_floats(pc.utf8_ltrim(cells, "+"))
        self._marks |= marks
        return values, None

    def _to_floats(self, column: pa.Array) -> Floats:
        return np.asarray(column.cast(pa.from_numpy_dtype(self._dtype), safe=False).to_numpy(zero_copy_only=False))

    def _create_error(self, row: int, name: str, cell: pa.Scalar, cause: str) -> Exception:
        remedy = "Write it as in 1234.5, leave the column out, or list it under categories in a graph.toml."
        return create_row_error(self._file, row, f"{quote(cell.as_py())} in column {quote(name)} {cause}. {remedy}")


def _normalize_text(column: pa.Array) -> pa.Array:
    return pc.utf8_lower(pc.utf8_trim_whitespace(to_text(column)))
