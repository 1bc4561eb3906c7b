"""Parsing key cells into node ids. Files, data frames and requests all use these functions."""

import re
from decimal import Decimal
from typing import Any

import numpy as np

from sageserve_graph_store.records import NO_NUMBER, as_category

# What databases, spreadsheets and data frames write for a null. Case-sensitive, since "Nan" is also a name.
NULL_TOKENS = frozenset({"NULL", "null", "\\N", "N/A", "n/a", "#N/A", "<NA>", "NaN", "nan", "NaT", "None"})
# A number after a conversion to float or decimal. The exponent needs its sign, since 12e3 may be hexadecimal.
FLOAT_SPELLING = r"-?(\d+\.0+|\d(\.\d+)?[eE]\+\d{2,3})"

_FLOAT_SPELLING = re.compile(FLOAT_SPELLING, re.ASCII)
_BRACKETED_ITEM = re.compile(r"""'([^']*)'|"([^"]*)"|([^,;\s][^,;]*)""")
_MAX_EXACT_FLOAT = 2**53
_MIN_ROUNDED_BY_SPREADSHEETS = 10**11  # from 12 digits on, a spreadsheet saves only the first 6
_INEXACT = "has lost digits as a floating-point number. Give the keys as integers or text"


def parse_key(value: Any) -> str:
    """Return the canonical text of one key, or "" if it is blank. Raise a ValueError if it is not exact.

    7, 7.0, "7.00", Decimal("7.000"), "7e+00" and b"7" all give "7".
    """
    if isinstance(value, float) and abs(value) >= _MAX_EXACT_FLOAT:
        raise ValueError(_INEXACT)
    text = as_category(value) if type(value) is not str else value.strip()
    if not _FLOAT_SPELLING.fullmatch(text):
        return "" if text == "\\N" else text
    if text.endswith("00") and "+" not in text:  # a decimal, which is exact at any size
        return text.partition(".")[0]
    number = Decimal(text)
    if abs(number) >= (_MIN_ROUNDED_BY_SPREADSHEETS if "E" in text else _MAX_EXACT_FLOAT):
        raise ValueError(_INEXACT)
    if text.endswith(".0"):
        return text[:-2]
    return str(int(number)) if number == int(number) else text


def is_null_token(key: str, integer_keys: bool) -> bool:
    """Among integers, "NA" and "-" are nulls too. Among text keys they are keys, such as Namibia's code."""
    return key in NULL_TOKENS or (integer_keys and key.lower() in NO_NUMBER)


def split_keys(value: Any, separators: str) -> list[Any]:
    """Return the items of a list. Text is a list only in a column of lists, which has `separators`."""
    if isinstance(value, list | np.ndarray):
        return list(value.tolist() if isinstance(value, np.ndarray) else value)
    if not (separators and isinstance(value, str)):
        return [value]
    if (text := value.strip()).startswith("[") and text.endswith("]"):
        return [
            item
            for single_quoted, double_quoted, bare in _BRACKETED_ITEM.findall(text[1:-1])
            for item in (split_keys(bare, separators) if bare else [single_quoted or double_quoted])
        ]
    return re.split(f"[{separators}]", value)


def parse_key_cell(value: Any, prefix: str, separators: str, integer_keys: bool) -> list[str]:
    """Return the ids that a key cell links to. `prefix` is that of the target kind, which a key may include."""
    keys = map(parse_key, split_keys(value, separators))
    return [
        prefix + key.removeprefix(prefix)
        for key in keys
        if key and key != prefix and not is_null_token(key, integer_keys)
    ]
