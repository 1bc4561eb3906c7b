"""Converts raw column values and times to and from message fields."""

import math
from collections.abc import Iterable, Mapping
from datetime import date
from decimal import Decimal
from typing import Any
from uuid import UUID

import numpy as np

from sageserve.errors import InvalidInputError, quote
from sageserve.features import format_decimal
from sageserve_client.columns import as_list

MAX_EXACT_INTEGER = 2**53


def encode_value_rows(columns: dict[str, Any], is_one_node: bool) -> list[list[dict[str, Any]]]:
    """Return the `Value` fields of each node. A scalar among `columns` also implies a single node."""
    if is_one_node or any(isinstance(column, str) or not isinstance(column, Iterable) for column in columns.values()):
        return [[encode_value(name, value) for name, value in columns.items()]]
    cells = [[encode_value(name, value) for value in list_cells(column, name)] for name, column in columns.items()]
    if len(set(map(len, cells))) > 1:
        raise InvalidInputError("The columns of values differ in length.")
    return list(map(list, zip(*cells)))


def encode_value(name: str, value: Any) -> dict[str, Any]:
    if type(value) is str:
        return {"name": name, "text": value}
    if type(value) is float:
        return {"name": name, "number": value} if value == value else {"name": name}
    value = _normalize_scalar(value)
    if value is None:
        return {"name": name}
    if isinstance(value, bool):
        return {"name": name, "flag": value}
    if isinstance(value, float) or (isinstance(value, int) and abs(value) < MAX_EXACT_INTEGER):
        return {"name": name, "number": value}
    if isinstance(value, str | int | date | Decimal | UUID | bytes):
        return {"name": name, "text": as_text(value)}
    if isinstance(value, Mapping) or not isinstance(value, Iterable):
        raise InvalidInputError(f"The column {quote(name)} holds a {type(value).__name__}, which is not a raw value.")
    if isinstance(value, np.ndarray) and value.dtype.kind == "f" and value.ndim == 1:
        with np.errstate(over="ignore"):
            return {"name": name, "vector": {"numbers": value.astype("<f4").tobytes()}}
    # As text, since only the server knows whether these are a vector's numbers, categories or keys.
    return {"name": name, "items": {"items": [as_text(item) for item in as_list(value, name)]}}


def as_text(value: Any) -> str:
    """Format a time, a list item or a filter value. A missing value becomes the empty string."""
    value = _normalize_scalar(value)
    if isinstance(value, date):
        return value.isoformat()
    if isinstance(value, bool):
        return str(value).lower()
    if isinstance(value, Decimal):
        return format_decimal(value)
    if isinstance(value, bytes):
        try:
            return value.decode()
        except UnicodeDecodeError:
            raise InvalidInputError("A value is binary data that is not UTF-8. Convert it to text.") from None
    return "" if value is None else str(value)


def format_as_of(as_of: Any) -> str:
    """Return "" for None, which is the default. A missing value such as NaT is an error."""
    if not (text := as_text(as_of)) and as_of is not None:
        raise InvalidInputError(f"`as_of` is {as_of!r}; expected a time.")
    return text


def decode_value(message: Any) -> Any:
    match field := message.WhichOneof("value"):
        case "items":
            return list(message.items.items)
        case "vector":
            return np.frombuffer(bytearray(message.vector.numbers), "<f4")
    return getattr(message, field)


def list_cells(column: Any, name: str) -> Iterable[Any]:
    if isinstance(column, np.ndarray) and column.ndim > 1:
        return column  # whose rows are vectors
    return list_times(column, name)


def list_times(column: Any, name: str = "times") -> list[Any]:
    """Cast to microseconds first, since `tolist` converts finer datetime64 units to integers."""
    if isinstance(column, np.ndarray | np.datetime64) and column.dtype.kind == "M":
        column = column.astype("datetime64[us]")
    return as_list(column, name)


def _normalize_scalar(value: Any) -> Any:
    """Convert NumPy scalars to Python types, and NaN, NA and NaT to None."""
    if isinstance(value, np.datetime64):
        value = value.astype("datetime64[us]")
    if isinstance(value, np.generic):
        value = value.item()
    is_missing = type(value).__name__ in ("NAType", "NaTType") or (isinstance(value, float) and math.isnan(value))
    return None if is_missing else value
