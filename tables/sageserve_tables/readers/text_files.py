"""Tables in delimited text: finding the header and the delimiter, and parsing. Cells stay text here."""

import csv
import io
import re
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import cache
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from sageserve.errors import InvalidInputError
from sageserve_kernels.arrays import Ints
from sageserve_tables.readers.cells import drop_blanks
from sageserve_tables.readers.chunks import create_row_error
from sageserve_tables.readers.table import BLOCK_BYTES, Batch, Table, open_bytes, translate_read_errors

_WHITESPACE = " "
_DELIMITERS = (",", "\t", ";", "|", _WHITESPACE)
_MAX_SNIFFED_LINES = 200
_MAX_CELL_BYTES = 2**26
_CELL_LIMIT_LOCK = threading.RLock()
# An id can start with #, so such a line is a comment only if it matches this or has the wrong number of cells.
_COMMENT_PATTERN = r"^\s*[#%]+(\s|$)"


@contextmanager
def _raise_cell_size_limit() -> Iterator[None]:
    """The csv module's limit is global to the process, so it is restored afterwards."""
    with _CELL_LIMIT_LOCK:
        before = csv.field_size_limit(_MAX_CELL_BYTES)
        try:
            yield
        finally:
            csv.field_size_limit(before)


def open_text(path: Path, is_header: Callable[[list[str]], bool]) -> Table:
    with open_bytes(path) as stream:
        start = stream.read(BLOCK_BYTES)
    raw = list(islice(start.splitlines(keepends=True), _MAX_SNIFFED_LINES))
    if len(start) == BLOCK_BYTES and len(raw) > 1:
        raw.pop()  # it may be truncated
    lines = [(number, line.decode("utf-8-sig").strip("\r\n")) for number, line in enumerate(raw)]
    lines = [(number, line) for number, line in lines if line.strip(" \t,;")]
    first, delimiter, names = _find_header(lines, is_header)
    has_header = bool(names)
    if not has_header:
        first, delimiter, width = _find_first_row(lines, len(raw))
        names = [str(column_index + 1) for column_index in range(width)]
    skipped = sum(map(len, raw[:first]))

    @cache
    def check_quotes() -> None:
        with open_bytes(path) as stream:
            stream.read(skipped)
            _reject_stray_quotes(str(path), stream, delimiter, len(names), first + 1)

    def iter_batches() -> Iterator[Batch]:
        with translate_read_errors(path), open_bytes(path) as stream:
            stream.read(skipped)
            if len(start) > skipped:
                yield from _parse_rows(str(path), stream, delimiter, len(names), first + 1, check_quotes)

    return Table(str(path), names, iter_batches, has_header, delimiter)


def _find_first_row(lines: list[tuple[int, str]], line_count: int) -> tuple[int, str, int]:
    """For a file with no header, return the index of the first data line, the delimiter and the cell count."""
    candidates = [(number, line) for number, line in lines if not re.match(_COMMENT_PATTERN, line)]
    if not candidates:
        return line_count, ",", 2
    first_data_line = next((line for _, line in candidates if line.lstrip()[0] not in "#%"), candidates[0][1])
    delimiter = next((delimiter for delimiter in _DELIMITERS if len(_split_cells(first_data_line, delimiter)) > 1), ",")
    width = len(_split_cells(first_data_line, delimiter))
    first = next(number for number, line in candidates if len(_split_cells(line, delimiter)) == width)
    return first, delimiter, max(2, width)


@_raise_cell_size_limit()
def _reject_stray_quotes(file: str, stream: pa.NativeFile, delimiter: str, width: int, first_row: int) -> None:
    """Arrow silently merges the following rows into a cell that starts with an unmatched quote."""
    is_exhausted = False

    def iter_lines() -> Iterator[str]:
        nonlocal is_exhausted
        yield from io.TextIOWrapper(stream, "utf-8-sig", newline="")
        is_exhausted = True

    reader = csv.reader(iter_lines(), delimiter=delimiter, strict=True)
    remedy = 'Quote the whole cell and double the quotes inside it, as in """Night Train".'
    while True:
        lines_before = reader.line_num
        try:
            lines = delimiter.join(next(reader)).splitlines()
        except StopIteration:
            return
        except csv.Error:
            if reader.line_num > lines_before + 1 or is_exhausted:
                cause = f"a cell starts with a quote that is not closed in its row. {remedy}"
                raise create_row_error(file, first_row + lines_before, cause) from None
            continue
        if len(lines) > 1 and all(line.count(delimiter) == width - 1 for line in lines if line.strip()):
            cause = (
                f"quotes join {len(lines):,} lines that each look like a row. {remedy} If they are one, use Parquet."
            )
            raise create_row_error(file, first_row + lines_before, cause)


def _has_line_break(column: pa.Array) -> bool:
    text = column.buffers()[2].to_pybytes()
    return b"\n" in text or b"\r" in text


@_raise_cell_size_limit()
def _split_cells(line: str, delimiter: str) -> list[str]:
    return line.split() if delimiter == _WHITESPACE else next(csv.reader([line], delimiter=delimiter), [])


def _find_header(lines: list[tuple[int, str]], is_header: Callable[[list[str]], bool]) -> tuple[int, str, list[str]]:
    """Return the index of the line after the header, the delimiter and the names. A title can match by chance."""
    candidates = []
    for index in range(min(30, len(lines))):
        for delimiter in _DELIMITERS:
            names, last = _parse_header_candidate(lines, index, delimiter)
            if is_header(names):
                below = [other for _, other in lines[last + 1 : last + 4]]
                next_line = lines[last][0] + 1
                candidates.append(
                    (
                        not _is_consistent_width(below, len(names), delimiter),
                        len(names) == 1,
                        next_line,
                        delimiter,
                        names,
                    )
                )
    return min(candidates, key=lambda option: option[:3])[2:] if candidates else (0, "", [])


@_raise_cell_size_limit()
def _parse_header_candidate(lines: list[tuple[int, str]], index: int, delimiter: str) -> tuple[list[str], int]:
    """Return the names in the row that starts at `lines[index]`, and the index of that row's last line."""
    first = lines[index][1].removeprefix("#")
    names, last = _split_cells(first, delimiter), index
    if delimiter != _WHITESPACE and first.count('"') % 2:  # a quoted name may hold line breaks
        following = (line for _, line in lines[index + 1 :])
        reader = csv.reader((f"{line}\n" for line in (first, *following)), delimiter=delimiter, strict=True)
        with suppress(csv.Error):
            names = next(reader)
            last = index + reader.line_num - 1
    return [name.replace("\n", " ").strip(' "') for name in names], last


def _is_consistent_width(below: list[str], width: int, delimiter: str) -> bool:
    """Whether the lines `below` have `width` cells. With spaces as delimiters, all of them must."""
    if delimiter == _WHITESPACE:
        return all(len(line.split()) == width for line in below if not re.match(_COMMENT_PATTERN, line))
    return not below or any(len(_split_cells(line, delimiter)) == width for line in below)


def _parse_rows(
    file: str, stream: pa.NativeFile, delimiter: str, width: int, first_row: int, check_quotes: Callable[[], None]
) -> Iterator[Batch]:
    skipped: list[int] = []
    ragged: list[InvalidInputError] = []
    short: list[tuple[int, list[str]]] = []  # rows that omit their last cells, with their numbers

    def on_ragged(row: Any) -> str:
        is_comment = row.text.lstrip().startswith("#") and len(row.text.splitlines()) == 1
        is_empty = is_comment or not row.text.strip(" \t,;")
        if is_empty or (row.actual_columns < width and len(row.text.splitlines()) == 1):
            if not is_empty:
                short.append((first_row + row.number - 1, _split_cells(row.text, delimiter)))
            skipped.append(row.number - 1 - len(skipped))
            return "skip"
        ragged.append(_create_ragged_row_error(file, first_row + row.number - 1, row.actual_columns, width))
        return "error"

    by_lines = delimiter == _WHITESPACE  # Arrow has no delimiter for a run of spaces
    names = [str(column_index) for column_index in range(1 if by_lines else width)]
    parsing = pyarrow.csv.ParseOptions(
        delimiter="\x1f" if by_lines else delimiter,
        quote_char=not by_lines and '"',
        newlines_in_values=not by_lines,
        ignore_empty_lines=False,  # so that row numbers stay right
        invalid_row_handler=on_ragged,
    )
    reading = pyarrow.csv.ReadOptions(use_threads=False, block_size=BLOCK_BYTES, column_names=names)
    as_text = pyarrow.csv.ConvertOptions(column_types=dict.fromkeys(names, pa.string()))
    seen = 0
    last = Batch(np.empty(0, np.int64), [pa.array([], pa.string())] * width)
    try:
        for batch in pyarrow.csv.open_csv(stream, reading, parsing, as_text):
            if any(map(_has_line_break, batch.columns)):
                check_quotes()
            positions = np.arange(seen, seen + batch.num_rows)
            seen += batch.num_rows
            rows = first_row + positions + np.searchsorted(skipped, positions, "right")
            if by_lines:
                yield _split_lines(file, rows, batch[0], width)
                continue
            last = _drop_blank_rows(rows, batch)
            inserted = [row for row in short if len(rows) and row[0] < rows[-1]]
            del short[: len(inserted)]
            yield _insert_short_rows(file, last, inserted, last) if inserted else last
        if short:
            yield _insert_short_rows(file, Batch(last.rows[:0], [column[:0] for column in last.columns]), short, last)
    except pa.ArrowInvalid:
        if not by_lines:
            check_quotes()
        if ragged:
            raise ragged[0] from None
        _check_encoding_and_row_length(file)
        raise


def _check_encoding_and_row_length(file: str) -> None:
    """Find the cause of a parse error, since Arrow raises one error type for all causes."""
    with io.BufferedReader(open_bytes(Path(file))) as stream:
        while line := stream.readline(BLOCK_BYTES + 1):
            if len(line) > BLOCK_BYTES and b"\r" not in line.rstrip():
                raise InvalidInputError(
                    f"{file} cannot be read: a row is longer than {BLOCK_BYTES:,} bytes. Save it as Parquet."
                )
            if len(line) <= BLOCK_BYTES:
                line.decode()  # `translate_read_errors` reports a UnicodeDecodeError


def _create_ragged_row_error(file: str, row: int, count: int, width: int) -> InvalidInputError:
    return create_row_error(file, row, f"it has {count} cells, not {width}.")


def _insert_short_rows(file: str, batch: Batch, short: list[tuple[int, list[str]]], others: Batch) -> Batch:
    """A row can omit trailing cells that are blank in most of `others`. Any other short row is an error."""
    width = len(batch.columns)
    optional = [2 * len(drop_blanks(column)) < len(column) for column in others.columns]
    for row, cells in short:
        if not all(optional[len(cells) :]):
            raise _create_ragged_row_error(file, row, len(cells), width)
    rows = np.append(batch.rows, [row for row, _ in short])
    added = zip(*([*cells, *[""] * (width - len(cells))] for _, cells in short))
    columns = (pa.concat_arrays([column, pa.array(more, pa.string())]) for column, more in zip(batch.columns, added))
    order = np.argsort(rows)
    return Batch(rows[order], [column.take(order) for column in columns])


def _drop_blank_rows(rows: Ints, batch: pa.RecordBatch) -> Batch:
    blank = np.ones(len(rows), np.bool_)
    for column in batch.columns:
        blank &= pc.equal(pc.utf8_trim_whitespace(column), "").to_numpy(zero_copy_only=False)
        if not blank.any():
            return Batch(rows, batch.columns)
    return Batch(rows[~blank], batch.filter(~blank).columns)


def _split_lines(file: str, rows: Ints, lines: pa.Array, width: int) -> Batch:
    lines = pc.utf8_trim_whitespace(lines)
    cells = pc.utf8_split_whitespace(lines)
    is_comment = pc.and_(pc.starts_with(lines, "#"), pc.not_equal(cells.value_lengths(), width))
    skipped = pc.or_(is_comment, pc.match_substring_regex(lines, f"^$|{_COMMENT_PATTERN}"))
    is_data = ~skipped.to_numpy(zero_copy_only=False)
    rows = rows[is_data]
    cells = cells.filter(is_data)
    for index in np.flatnonzero((counts := cells.value_lengths().to_numpy()) != width):
        raise _create_ragged_row_error(file, rows[index], counts[index], width)
    flat = cells.flatten()
    return Batch(rows, [flat.take(np.arange(column_index, len(flat), width)) for column_index in range(width)])
