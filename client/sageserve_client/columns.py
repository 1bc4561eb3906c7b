"""Converts lists, arrays and data frames to columns, and rejects inputs that plain iteration would misread."""

from collections.abc import Iterable, Mapping, Set
from numbers import Integral
from typing import Any

import numpy as np

from sageserve.errors import InvalidInputError


def get_named_columns(table: Any) -> dict[str, Any] | None:
    """Return the columns of a mapping, a structured array, or a pandas, Polars or Arrow table, or else None."""
    if isinstance(table, list | tuple | str) or table is None:
        return None
    if isinstance(table, Mapping):
        names = list(table)
    elif isinstance(table, np.ndarray):
        names = list(table.dtype.names or ())
    else:  # check the class, since pandas also exposes each column or index label as an attribute
        attribute = next((name for name in ("column_names", "columns") if hasattr(type(table), name)), None)
        names = list(getattr(table, attribute)) if attribute else []
    if len(set(map(str, names))) < len(names):
        raise InvalidInputError("A table has two columns of one name.")
    return {str(name): table[name] for name in names} if names or isinstance(table, Mapping) else None


def as_list(column: Any, name: str) -> list[Any]:
    """Return the items of a column. A scalar becomes one item."""
    if isinstance(column, list):
        return column
    if get_named_columns(column) is not None:
        raise InvalidInputError(f'{name} is a {type(column).__name__} of columns. Give one column, as in table["id"].')
    for convert in "tolist", "to_pylist":
        if hasattr(type(column), convert):
            column = getattr(column, convert)()
    if isinstance(column, str | bytes | bytearray) or not isinstance(column, Iterable):
        return [column]
    return list(column)


def require_order(column: Any, name: str) -> None:
    if isinstance(column, Set) and not isinstance(column, type({}.keys())) and len(column) > 1:
        raise InvalidInputError(f"{name} is a set, which has no order to match the other columns by. Give a list.")


def as_ids(ids: Any, name: str = "ids") -> list[str]:
    """Return ids as strings. A table is accepted if its only column is `id`."""
    if (columns := get_named_columns(ids)) and [column.lower() for column in columns] == ["id"]:
        (ids,) = columns.values()
    items = as_list(ids, name)
    try:
        "".join(items).encode()  # the fastest check that all are valid strings
    except UnicodeEncodeError:
        raise InvalidInputError("An id is not valid UTF-8 text.") from None
    except TypeError:
        return [_as_id(value) for value in items]
    return items


def as_floats(values: Any, name: str) -> np.ndarray:
    try:
        with np.errstate(over="ignore"):  # the server refuses the infinity, and names the node
            return np.ascontiguousarray(values, "<f4")
    except (TypeError, ValueError, OverflowError):
        raise InvalidInputError(f"{name} must be numbers, in rows of one length.") from None


def _as_id(value: object) -> str:
    if isinstance(value, str) or type(value) is int or (isinstance(value, Integral) and not isinstance(value, bool)):
        return str(value)
    raise InvalidInputError(f"An id is a {type(value).__name__}; ids are text or whole numbers.")
