"""Separating numbers in text from their currencies, units and thousands separators."""

import pyarrow as pa
import pyarrow.compute as pc

_CURRENCY_CODES = "USD|EUR|GBP|JPY|CNY|CHF|CAD|AUD|NZD|INR|BRL|MXN|SEK|NOK|DKK|PLN|CZK|HKD|SGD|KRW|ZAR|TRY"
_CURRENCY = rf"[A-Z]{{0,2}}\p{{Sc}}|{_CURRENCY_CODES}"
_SPACE = r"[\s\p{Z}]*"
_SIGN = r"[-+\x{2212}]?"
# A percent sign is no unit, since a caller could send 12% as 12 or as 0.12.
_AMOUNT = (
    rf"^{_SPACE}(?P<sign>{_SIGN})(?P<prefix>{_CURRENCY})?{_SPACE}"
    rf"(?P<number>{_SIGN}(?:\d(?:[\d,.'\p{{Z}}]*\d)?|\.\d+)){_SPACE}"
    rf"(?P<suffix>{_CURRENCY}|°?\pL[\pL/²³]{{0,11}}\.?)?{_SPACE}$"
)
# By separator, the numbers in which it cannot be a decimal mark.
_GROUPED_NUMBERS = {
    ",": r"(,\d{3})+\.\d+|(,\d{3}){2,}",
    r"\.": r"(\.\d{3})+,\d+",
    r"['\p{Z}]": r"(['\p{Z}]\d{3})+[.,]\d+|(['\x{a0}\x{202f}]\d{3})+",
}
_LEADING_GROUP = rf"^\s*{_SIGN}[1-9]\d{{0,2}}"
_DECIMAL_POINT_CURRENCIES = pa.array(["$", "£", "¥", "US$"])  # before a number, $1,234 is over a thousand


def split_amounts(column: pa.Array) -> tuple[pa.Array, pa.Array]:
    """Return each cell's number as text, and its unit or "". Both are null for a cell that is not an amount."""
    sign, prefix, number, suffix = pc.extract_regex(column.cast(pa.string()), _AMOUNT).flatten()
    has_thousands = pc.and_(
        pc.is_in(prefix, _DECIMAL_POINT_CURRENCIES), pc.match_substring_regex(number, rf"{_LEADING_GROUP},\d{{3}}$")
    )
    number = pc.if_else(has_thousands, pc.replace_substring(number, ",", ""), number)
    return pc.binary_join_element_wise(sign, number, ""), pc.binary_join_element_wise(prefix, suffix, "")


def find_common_unit(column: pa.Array) -> str:
    """Return the unit that most cells have, or "" if most have none. `column` has no blanks."""
    counts = split_amounts(column)[1].fill_null("").value_counts()
    return str(counts.field("values")[int(counts.field("counts").to_numpy().argmax())].as_py())


def is_currency(unit: str) -> bool:
    return bool(pc.match_substring_regex(unit, f"^({_CURRENCY})$").as_py())


def remove_thousands_separators(column: pa.Array) -> pa.Array:
    """Leave a number such as 1,234 unchanged, since its comma could be a decimal mark."""
    for separator, groups in _GROUPED_NUMBERS.items():
        is_grouped = pc.match_substring_regex(column, rf"{_LEADING_GROUP}({groups})\s*$")
        if pc.any(is_grouped).as_py():
            column = pc.if_else(is_grouped, pc.replace_substring_regex(column, separator, ""), column)
    return column
