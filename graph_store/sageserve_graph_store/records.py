"""A node's record: its time, its kind and its raw cells. Files and requests are both packed here.

A record is an int64 time and a uint32 kind, and then the cells that are not missing, by column. A cell is a uint32 of
its column and its length in bytes, and then its value, padded to a multiple of 4 bytes. All of it is little-endian.
"""

import re
import struct
import unicodedata
from collections.abc import Callable, Iterator
from decimal import Decimal
from typing import Any

import numpy as np

from sageserve.features import format_decimal
from sageserve.limits import MAX_FEATURE_MAGNITUDE
from sageserve_graph_store import timestamps
from sageserve_graph_store.schema import MAX_COLUMNS, Column, Kind
from sageserve_kernels.arrays import Ints

HEAD = struct.Struct("<qI")
LENGTH_BITS = 20
FIELD_TIMES_COLUMN = MAX_COLUMNS - 1  # in a kind with fewer columns; see resolver/record_merge.py
ITEM_SEPARATOR = "\x1f"
MAX_CELL_BYTES = 2**LENGTH_BITS - 1

NO_NUMBER = frozenset({"", "na", "n/a", "#n/a", "nan", "null", "none", "-", "\\n"})  # the last is a database's \N
FLAGS = dict.fromkeys(("true", "t", "yes", "y"), 1.0) | dict.fromkeys(("false", "f", "no", "n"), 0.0)

CLOCK_READING = r"\+?\d+(:\d\d){1,2}(\.\d+)?"

_WORD = struct.Struct("<I")
_NUMBER = struct.Struct("<Id")
_WHOLE_NUMBER = re.compile(r"-?\d+\.0")
_ITEM_BREAK = re.compile(r"[|;]")
_BRACKETED_ITEM_BREAK = re.compile(r"""[|;,]|['"]\s+['"]""")

# Gives a value's whole cell, or nothing if the value is missing. Raises a ValueError that says what is wrong.
Packer = Callable[[Any], bytes]


def create_packer(number: int, column: Column) -> Packer:
    if column.type in _AS_NUMBER:
        convert = _AS_NUMBER[column.type]
        word = number << LENGTH_BITS | 8
        pack = _NUMBER.pack
        return lambda value: b"" if (found := convert(value)) is None else pack(word, found)
    if column.type == "vector":
        return lambda value: pack_cell(number, _as_vector(value, column.width))
    as_text = _AS_TEXT[column.type]
    return lambda value: pack_cell(number, as_text(value).encode())


def decode_time(record: bytes) -> int:
    return int(HEAD.unpack_from(record)[0])


def decode_headers(stored: list[bytes]) -> tuple[Ints, Ints]:
    """The times and the kinds of these records."""
    times, kinds = np.array([HEAD.unpack_from(record) for record in stored], np.int64).reshape(-1, 2).T.copy()
    return times, kinds


def iter_cells(packed: bytes) -> Iterator[tuple[int, bytes]]:
    """Each cell with its column, from what follows a record's head."""
    index = 0
    while index < len(packed):
        number, length = divmod(_WORD.unpack_from(packed, index)[0], 2**LENGTH_BITS)
        end = index + 4 + length + -length % 4
        yield number, packed[index:end]
        index = end


def get_payload(cell: bytes) -> bytes:
    return cell[4 : 4 + _WORD.unpack_from(cell)[0] % 2**LENGTH_BITS]


def find_payload(record: bytes, column: int) -> bytes:
    """Return the value of one column, which is empty if the cell is missing."""
    return next((get_payload(cell) for index, cell in iter_cells(record[HEAD.size :]) if index == column), b"")


def decode_values(record: bytes, kind: Kind) -> dict[str, Any]:
    """By column name. A date comes as ISO text."""
    return {
        kind.columns[index].name: _READERS[kind.columns[index].type](get_payload(cell))
        for index, cell in iter_cells(record[HEAD.size :])
        if index < len(kind.columns)
    }


def fold_text(text: str) -> str:
    """Return one spelling for all letter cases and Unicode normalization forms of `text`."""
    return unicodedata.normalize("NFC", unicodedata.normalize("NFD", text).casefold())


def fold_cell(column: int, cell: bytes) -> bytes:
    """Apply `fold_text` to a cell of a category, list or text column."""
    folded = fold_text(get_payload(cell).decode()).encode()
    return pack_cell(column, folded[:MAX_CELL_BYTES])


def as_category(value: Any) -> str:
    """The same whether 7 came as a number, as text, or as the 7.0 that pandas writes. Empty if it is missing."""
    if type(value) is str:
        text = value.strip()
        if text[-2:] == ".0" and _WHOLE_NUMBER.fullmatch(text):
            return text[:-2]
        return "" if text == "\\N" else text
    if value is None or (isinstance(value, float) and value != value):
        return ""
    if isinstance(value, list | np.ndarray):
        raise ValueError("is a list, and this column holds single values")
    if isinstance(value, bytes):
        try:
            return as_category(value.decode())
        except UnicodeDecodeError:
            raise ValueError("is binary data that is not UTF-8. Convert the column to text") from None
    if isinstance(value, Decimal):
        return format_decimal(value)
    return str(value).lower() if isinstance(value, bool) else as_category(str(value))


def as_items(value: Any) -> list[str]:
    """From a list, or from text such as `a|b`, `a;b` or `['a', 'b']`."""
    if isinstance(value, str) and value.lstrip().startswith("["):
        value = [item.strip(" '\"") for item in _BRACKETED_ITEM_BREAK.split(value.strip(" []"))]
    elif isinstance(value, str):
        value = _ITEM_BREAK.split(value)
    elif isinstance(value, np.ndarray):
        value = value.tolist()
    items = value if isinstance(value, list) else [value]
    return list(filter(None, map(as_category, items)))


def pack_cell(number: int, payload: bytes) -> bytes:
    if (length := len(payload)) > MAX_CELL_BYTES:
        raise ValueError(f"has {length:,} bytes, and the limit is {MAX_CELL_BYTES:,}")
    return _WORD.pack(number << LENGTH_BITS | length) + payload + bytes(-length % 4) if length else b""


def _as_number(value: Any) -> float | None:
    if type(value) is not float:
        if value is None or (isinstance(value, str) and value.strip().lower() in NO_NUMBER):
            return None
        try:
            value = _parse_seconds(value) if isinstance(value, str) and ":" in value else float(value)
        except ValueError, TypeError, OverflowError:
            raise ValueError("is not a plain number") from None
    if -MAX_FEATURE_MAGNITUDE <= value <= MAX_FEATURE_MAGNITUDE:
        return float(value)
    if value == value:
        raise ValueError(f"is infinite or beyond ±{MAX_FEATURE_MAGNITUDE:g}")
    return None


def _parse_seconds(text: str) -> float:
    """A length of time such as 1:26.5, or a time of day."""
    if not re.fullmatch(CLOCK_READING, text.strip()):
        raise ValueError
    return sum(float(part) * 60**power for power, part in enumerate(reversed(text.split(":"))))


def _as_flag(value: Any) -> float | None:
    if isinstance(value, str) and (word := value.strip().lower()) in FLAGS:
        return FLAGS[word]
    try:
        if (number := _as_number(value)) in (None, 0, 1):
            return number
    except ValueError:
        pass
    raise ValueError("is neither true nor false")


def _as_date(value: Any) -> float | None:
    if value is None or value != value or (isinstance(value, str) and value.strip().lower() in NO_NUMBER):
        return None
    timestamps.reject_compact_date(value, counted=False)
    if not _FIRST_DATE <= (instant := timestamps.as_instant(value)) <= _LAST_DATE:
        raise ValueError("is not between the years 1 and 9999")
    return float(instant)


def _as_vector(value: Any, width: int) -> bytes:
    if value is None or (isinstance(value, str) and value.strip().lower() in NO_NUMBER):
        return b""
    try:
        listed = re.split(r"[,;|\s]+", value.strip(" []")) if isinstance(value, str) else value
        with np.errstate(over="ignore"):
            vector = np.atleast_1d(np.asarray(listed, "<f4"))
    except ValueError, TypeError:
        raise ValueError("is not a list of numbers") from None
    if np.isnan(vector).all():
        return b""
    if vector.shape != (width,):
        raise ValueError(f"has {vector.size:,} numbers, and this column has {width:,}")
    if not np.abs(vector).max() <= MAX_FEATURE_MAGNITUDE:
        raise ValueError(f"holds NaN, infinity or a number beyond ±{MAX_FEATURE_MAGNITUDE:g}")
    return vector.tobytes()


def _decode_double(payload: bytes) -> float:
    return float(struct.unpack("<d", payload)[0])


_FIRST_DATE, _LAST_DATE = map(timestamps.as_instant, ("0001-01-01", "9999-12-31T23:59:59"))
_AS_NUMBER: dict[str, Callable[[Any], float | None]] = {"number": _as_number, "flag": _as_flag, "date": _as_date}
_AS_TEXT: dict[str, Callable[[Any], str]] = {
    "category": as_category,
    "text": as_category,
    "list": lambda value: ITEM_SEPARATOR.join(as_items(value)),
}
_READERS: dict[str, Callable[[bytes], Any]] = {
    "number": _decode_double,
    "flag": lambda payload: bool(_decode_double(payload)),
    "date": lambda payload: timestamps.as_text(int(_decode_double(payload))),
    "category": bytes.decode,
    "text": bytes.decode,
    "list": lambda payload: payload.decode().split(ITEM_SEPARATOR),
    "vector": lambda payload: np.frombuffer(payload, "<f4"),
}
