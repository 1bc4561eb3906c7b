"""Keys of several columns. Files, data frames and requests all join their cells with these functions.

The cells 7 and "a|b" give `7|a\\|b`: a backslash precedes each `|` and backslash in a cell, so distinct keys give
distinct ids.
"""

import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

from sageserve.errors import InvalidInputError, quote
from sageserve_graph_store import timestamps
from sageserve_graph_store.keys import is_null_token, parse_key
from sageserve_graph_store.schema import KeyPart, format_names, normalize_column_name

SEPARATOR = "|"
_ESCAPED_PART = re.compile(r"(?:[^|\\]|\\.)+", re.DOTALL)
# At most microseconds, so that no two instants have one canonical form.
_ISO_TIME = re.compile(r"\d{4}-\d\d-\d\d([T ]\d\d:\d\d(:\d\d(\.\d{1,6}0*)?)?(Z| UTC|[-+]\d\d(:?\d\d)?)?)?", re.ASCII)


def encode_part(value: Any, is_integer: bool) -> str:
    """Return one cell's canonical and escaped text, or "" for a null. Raise a ValueError if it is not exact.

    A time has one form, whether a file spells it or a data frame holds it as a timestamp.
    """
    text = parse_key(value)
    if is_null_token(text, is_integer):
        return ""
    if _ISO_TIME.fullmatch(text):
        with suppress(ValueError, OverflowError):
            return timestamps.as_text(timestamps.as_instant(text)).removesuffix("T00:00:00Z")
    return text.replace("\\", "\\\\").replace(SEPARATOR, f"\\{SEPARATOR}")


def join_key(parts: Sequence[KeyPart], values: Mapping[str, Any]) -> str:
    """Return the id without its kind, or "" if any part is null. `values` has normalized column names."""
    encoded = []
    for name, is_integer in parts:
        value = values[normalize_column_name(name)]
        try:
            encoded.append(encode_part(value, is_integer))
        except ValueError as error:
            raise InvalidInputError(f"{quote(str(value))} in column {quote(name)} {error}.") from None
    return SEPARATOR.join(encoded) if all(encoded) else ""


def split_key(parts: Sequence[KeyPart], key: str) -> dict[str, str]:
    """Return the cells that `join_key` joined, by column name, or none if `key` has another number of parts."""
    cells = [re.sub(r"\\(.)", r"\1", cell, flags=re.DOTALL) for cell in _ESCAPED_PART.findall(key)]
    return {part.name: cell for part, cell in zip(parts, cells)} if len(cells) == len(parts) else {}


def join_id(parts: Sequence[KeyPart], values: Mapping[str, Any]) -> str:
    """Like `join_key`, but also return "" if `values` lacks a part."""
    return join_key(parts, values) if all(normalize_column_name(part.name) in values for part in parts) else ""


def normalize_names(values: Mapping[str, Any]) -> dict[str, Any]:
    return {normalize_column_name(name): value for name, value in values.items()}


def join_link(parts: Sequence[KeyPart], values: Mapping[str, Any], id_values: Mapping[str, Any]) -> str | None:
    """Like `join_key`, but return None if the row leaves the link as it is. `id_values` are the cells of its id."""
    names = [normalize_column_name(part.name) for part in parts]
    missing = [part.name for part, name in zip(parts, names) if name not in values and name not in id_values]
    if not missing:
        return join_key(parts, {**id_values, **values}) if any(name in values for name in names) else None
    if any(name in values and name not in id_values for name in names):
        raise InvalidInputError(
            f"The columns {format_names([part.name for part in parts])} are one key. Give {quote(missing[0])} too."
        )
    return None
