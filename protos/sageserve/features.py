"""Matching features by name, and formatting their values."""

from collections.abc import Collection, Sequence
from decimal import Decimal

from sageserve.errors import InvalidInputError, format_list, quote


def find_feature_indices(
    provided: Sequence[str], expected: Sequence[str], source_name: str, absent_kinds: Collection[str] = ()
) -> list[int]:
    """Return the index in `expected` of each `provided` name, ignoring case. `source_name` appears in errors.

    All names are required, but those of a kind in `absent_kinds` may be omitted together. The features of the kind
    `user` are named like `user:age`.
    """
    index_by_name = {name.lower(): index for index, name in enumerate(expected)}
    names = [" ".join(name.lower().split()) for name in provided]
    if extra := [name for name in names if name not in index_by_name]:
        raise InvalidInputError(
            f"The feature {quote(extra[0])} is not one that {source_name} has ({format_list(expected)})."
        )
    if len(present := set(names)) < len(names):
        raise InvalidInputError("A feature is given twice.")
    omitted_kinds = set(absent_kinds) - {parse_kind(name) for name in names}
    for name in index_by_name:
        if name not in present and parse_kind(name) not in omitted_kinds:
            raise InvalidInputError(f"The feature {quote(name)}, which {source_name} has, is missing.")
    return [index_by_name[name] for name in names]


def parse_kind(name: str) -> str:
    """Return the part of a feature name or node id before its first colon."""
    return name.partition(":")[0]


def format_decimal(value: Decimal) -> str:
    """Return the digits with no exponent and no trailing zeros, so that the column's scale does not show."""
    text = f"{value:f}"
    return text.rstrip("0").removesuffix(".") if "." in text else text
