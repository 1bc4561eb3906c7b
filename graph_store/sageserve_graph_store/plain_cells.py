"""Recognizing the cells that a kernel can convert, because no rule for cleaning or rejecting a value applies to them.

The rules are in records.py, keys.py and timestamps.py. Whatever is not recognized here goes through them.
"""

import numpy as np

from sageserve.limits import MAX_FEATURE_MAGNITUDE
from sageserve_graph_store.cell_table import ASCII_TEXT, FLAG, NUMBER, VECTOR
from sageserve_graph_store.keys import NULL_TOKENS
from sageserve_graph_store.records import MAX_CELL_BYTES, NO_NUMBER
from sageserve_graph_store.time_text import read_digits, read_iso_time
from sageserve_graph_store.timestamps import NO_TIME, SECOND
from sageserve_kernels.arrays import Bytes, Records
from sageserve_kernels.jit import helper, inlined

MAX_WHOLE_NUMBER_DIGITS = 15
_SPACE, _PLUS, _DASH, _POINT, _ZERO, _NINE, _BACKSLASH = b" +-.09\\"
_CASE_BIT = 0x20
_MAX_NULL_BYTES = max(map(len, NULL_TOKENS | NO_NUMBER))
# Each token as a big-endian integer, with the case bit set in every byte.
_NULL_WORDS = tuple(
    sorted({int.from_bytes(bytes(byte | _CASE_BIT for byte in token.encode())) for token in NULL_TOKENS | NO_NUMBER})
)
_MAX_FLOAT32_EXPONENT = 127 + int(np.log2(MAX_FEATURE_MAGNITUDE)) - 1


@inlined
def is_plain_number(cell: Records) -> bool:
    return bool(cell.type == FLAG or (cell.type == NUMBER and abs(cell.number) <= MAX_FEATURE_MAGNITUDE))


@inlined
def is_plain_flag(cell: Records) -> bool:
    return bool(cell.type == FLAG or (cell.type == NUMBER and (cell.number == 0 or cell.number == 1)))


@inlined
def is_whole_number(cell: Records) -> bool:
    """Whether a category or a key is spelt by the number's digits alone."""
    is_in_range = cell.type == NUMBER and not np.signbit(cell.number) and cell.number < 10**MAX_WHOLE_NUMBER_DIGITS
    return bool(is_in_range and cell.number == np.floor(cell.number))


@inlined
def is_plain_text(text: Bytes, cell: Records) -> bool:
    if cell.type != ASCII_TEXT or cell.end - cell.start > MAX_CELL_BYTES:
        return False
    first, last = text[cell.start], text[cell.end - 1]
    has_zero_fraction = last == _ZERO and cell.end - cell.start > 1 and text[cell.end - 2] == _POINT
    return bool(first > _SPACE and last > _SPACE and first != _BACKSLASH and not has_zero_fraction)


@helper
def is_plain_key(text: Bytes, cell: Records) -> bool:
    """Whether it is text that is neither a null nor a floating-point number."""
    if not is_plain_text(text, cell):
        return False
    may_be_float = text[cell.start] == _DASH or _ZERO <= text[cell.start] <= _NINE
    word = 0
    for offset in range(cell.start, cell.end):
        if may_be_float and (text[offset] == _POINT or text[offset] == _PLUS):
            return False
        word = word << 8 | np.int64(text[offset]) | _CASE_BIT  # type: ignore[assignment]
    return cell.end - cell.start > _MAX_NULL_BYTES or word not in _NULL_WORDS


@helper
def is_plain_vector(text: Bytes, cell: Records, width: int) -> bool:
    if cell.type != VECTOR or cell.end - cell.start != 4 * width or 4 * width > MAX_CELL_BYTES:
        return False
    for offset in range(cell.start, cell.end, 4):
        if (np.int64(text[offset + 3]) & 0x7F) << 1 | np.int64(text[offset + 2]) >> 7 > _MAX_FLOAT32_EXPONENT:
            return False
    return True


@inlined
def read_plain_time(text: Bytes, cell: Records, is_counted: bool) -> int:
    """Return microseconds, or NO_TIME if the cell is not plainly a time."""
    if cell.type == ASCII_TEXT:
        return read_plain_time_text(text, cell.start, cell.end, is_counted)
    return _convert_number(cell.number, is_counted) if cell.type == NUMBER else NO_TIME


@helper
def read_plain_time_text(text: Bytes, start: int, end: int, is_counted: bool) -> int:
    number = read_digits(text, start, end) if end - start <= MAX_WHOLE_NUMBER_DIGITS else -1
    if number >= 0:
        return _convert_number(float(number), is_counted)
    return NO_TIME if is_counted else read_iso_time(text, start, end)


@inlined
def _convert_number(number: float, is_counted: bool) -> int:
    """Accept counters, and seconds or milliseconds from 2001 until their digits could spell a date."""
    if 0 <= number < 1e9 if is_counted else 1e9 <= number < 1.9e9:
        return int(np.rint(number * SECOND))
    return int(np.rint(number * 1000)) if not is_counted and 1e12 <= number < 4e12 else NO_TIME
