"""Rewriting dates that have English month names, such as `31 May 2024` and `Fri, May 31st, 2024 2:00 pm`."""

import pyarrow as pa
import pyarrow.compute as pc

_MONTHS = pa.array(["jan", "feb", "mar", "apr", "may", "jun", "jul", "aug", "sep", "oct", "nov", "dec"])
_MONTH_NAME = (
    r"(?:jan(?:uary)?|feb(?:ruary)?|mar(?:ch)?|apr(?:il)?|may|june?|july?|aug(?:ust)?|sep(?:t|tember)?|oct(?:ober)?|"
    r"(?:nov|dec)(?:ember)?)"
)
_WEEKDAY = r"(?:(?:mon|tue|wed|thu|fri|sat|sun)[a-z]*\.?,?\s+)?"
_ORDINAL = r"(?:st|nd|rd|th)?"
_GAP = r"[\s\p{Z},./-]+"
NAMED_MONTH_DATE = (
    rf"(?i)^\s*{_WEEKDAY}(?:(?P<leading_day>\d\d?){_ORDINAL}{_GAP}(?P<month>{_MONTH_NAME})|"
    rf"(?P<leading_month>{_MONTH_NAME}){_GAP}(?P<day>\d\d?){_ORDINAL}){_GAP}(?P<year>\d{{4}}|\d\d)"
    r"(?:,?\s+(?:at\s+)?(?P<time>\d\d?:\d\d.*?))?(?:\s*(?:GMT|UTC|Z))?\s*$"
)


def rewrite_month_names(column: pa.Array) -> pa.Array:
    """Return such cells as `2024/5/31 2:00 pm`, and others unchanged. So is one with a two-digit year."""
    column = column.cast(pa.string())
    leading_day, month, leading_month, day, year, time = pc.extract_regex(column, NAMED_MONTH_DATE).flatten()
    month_name = pc.ascii_lower(pc.binary_join_element_wise(month, leading_month, ""))
    month_number = pc.add(pc.index_in(pc.utf8_slice_codeunits(month_name, 0, 3), _MONTHS), 1).cast(pa.string())
    date = pc.binary_join_element_wise(year, month_number, pc.binary_join_element_wise(leading_day, day, ""), "/")
    time = pc.replace_substring_regex(time, r"\p{Z}", " ")
    rewritten = pc.utf8_rtrim_whitespace(pc.binary_join_element_wise(date, time, " "))
    return pc.if_else(pc.equal(pc.utf8_length(year), 4).fill_null(False), rewritten, column)
