"""Serializes a table of raw rows column by column, with no Python call for a cell of a common type."""

import struct
from collections.abc import Callable, Iterable, Iterator, Sized
from dataclasses import dataclass
from datetime import datetime
from functools import cache, lru_cache
from itertools import compress, repeat
from operator import add, is_
from typing import Any

import numpy as np

from sageserve.errors import InvalidInputError
from sageserve.packed import CLIENT_MESSAGES as MESSAGES
from sageserve_client.values import MAX_EXACT_INTEGER, as_text, encode_value, list_cells

MIN_PACKED_ROWS = 12  # fewer are encoded faster row by row
_DOUBLE = struct.Struct("<d")
_PLACEHOLDER = "x"


@dataclass(frozen=True)
class PackedNodes:
    ids: list[str]  # "" for a node that has none
    messages: list[bytes]  # serialized `Node`s

    def __len__(self) -> int:
        return len(self.messages)

    def __getitem__(self, chunk: slice) -> "PackedNodes":
        return PackedNodes(self.ids[chunk], self.messages[chunk])


def pack_table(columns: dict[str, Any], ids: list[str] | None, times: list[Any] | None) -> PackedNodes | None:
    """Return None unless all the columns have one length, of at least MIN_PACKED_ROWS."""
    if not all(isinstance(each, Sized) and not isinstance(each, str | bytes) for each in columns.values()):
        return None
    lengths = {len(column) for column in (*columns.values(), ids, times) if column is not None}
    if len(lengths) > 1 or (row_count := lengths.pop()) < MIN_PACKED_ROWS:
        return None
    parts: list[Iterable[bytes]] = [_pack_texts(ids, "id")] if ids else []
    parts += [_pack_column(name, list(list_cells(column, name))) for name, column in columns.items()]
    if times:
        parts.append(_pack_texts(_convert_by_type(times, _format_times), "time"))
    return PackedNodes(ids or [""] * row_count, list(map(b"".join, zip(*parts, strict=True))))


def _convert_by_type(values: list[Any], convert: Callable[[type, list[Any]], Iterable[Any]]) -> list[Any]:
    """Call `convert` once for each type among `values`, and return the results in the order of `values`."""
    types = list(map(type, values))
    if len(distinct := dict.fromkeys(types)) == 1:
        return list(convert(types[0], values))
    results = {each: iter(convert(each, list(compress(values, map(is_, types, repeat(each)))))) for each in distinct}
    return list(map(next, map(results.__getitem__, types)))


def _format_times(value_type: type, values: list[Any]) -> Iterable[str]:
    if value_type in (str, int):
        return map(str, values)
    # A pandas Timestamp loses its nanoseconds, as it would in the server.
    return map(datetime.isoformat if _is_datetime(value_type) else as_text, values)


def _is_datetime(value_type: type) -> bool:
    return issubclass(value_type, datetime) and value_type.__name__ != "NaTType"


def _pack_column(name: str, values: list[Any]) -> list[bytes]:
    """Return each cell as a serialized `Node` that has only that value."""

    def pack_cell(value: Any) -> bytes:
        return _serialize_cell(name, value)

    def pack_cells(value_type: type, cells: list[Any]) -> Iterable[bytes]:
        if value_type is str:
            return _pack_texts(cells, "values", name)
        if _is_datetime(value_type):
            return _pack_texts(_format_times(value_type, cells), "values", name)
        if value_type is float or (value_type is int and max(max(cells), -min(cells)) < MAX_EXACT_INTEGER):
            return _pack_numbers(name, np.array(cells, "<f8"))
        has_few_values = value_type is bool or value_type.__name__ in ("NoneType", "NAType", "NaTType")
        return map(cache(pack_cell) if has_few_values else pack_cell, cells)

    return _convert_by_type(values, pack_cells)


def _serialize_cell(name: str, value: Any) -> bytes:
    return MESSAGES.Node(values=[encode_value(name, value)]).SerializeToString()  # type: ignore[no-any-return]


def _pack_numbers(name: str, numbers: np.ndarray) -> list[bytes]:
    header = _serialize_cell(name, 1.0)[: -_DOUBLE.size]
    rows = np.empty((len(numbers), len(header) + _DOUBLE.size), np.uint8)
    rows[:, : len(header)] = np.frombuffer(header, np.uint8)
    rows[:, len(header) :] = numbers[:, None].view(np.uint8)
    cells = rows.view(f"V{rows.shape[1]}").ravel().astype(object)
    if (is_missing := np.isnan(numbers)).any():
        cells[is_missing] = np.array([_serialize_cell(name, None)], object)
    return cells.tolist()  # type: ignore[no-any-return]


def _pack_texts(texts: Iterable[str], field: str, name: str = "") -> Iterator[bytes]:
    try:
        encoded = list(map(str.encode, texts))
    except UnicodeEncodeError:
        raise InvalidInputError("A value is not valid UTF-8 text.") from None
    lengths = list(map(len, encoded))
    headers = {length: _get_text_header(field, name, length) for length in set(lengths)}
    return map(add, map(headers.__getitem__, lengths), encoded)


@lru_cache(maxsize=4096)
def _get_text_header(field: str, name: str, length: int) -> bytes:
    """Return what precedes a text of `length` bytes, in a `Node` that has it as its `field` or as the value `name`."""
    text = _PLACEHOLDER * length
    message = _serialize_cell(name, text) if field == "values" else MESSAGES.Node(**{field: text}).SerializeToString()
    return message[: len(message) - length]
