"""Inferring each column's type from a sample of a table's first rows."""

import re
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from sageserve_graph_store import keys, records
from sageserve_graph_store.schema import Column, ColumnType
from sageserve_tables.readers import cells, headers
from sageserve_tables.readers.headers import Header
from sageserve_tables.readers.month_names import NAMED_MONTH_DATE
from sageserve_tables.readers.table import Table

_MAX_SAMPLE_ROWS = 200_000
_MAX_SAMPLE_BYTES = 32 * 2**20
_MIN_ROWS_TO_CLASSIFY = 30  # fewer cannot distinguish a category from an identifier
_MAX_LOW_CARDINALITY = 256
_MAX_TYPO_SHARE = 0.01  # of a numeric column's cells
_LETTER_CODE = r"^[A-HJ-NP-Z]$"  # as D for "disqualified" among ranks. I and O may be mistyped digits.
_MAX_DISTINCT_SHARE = 0.75  # of its cells, for a category
_IDENTIFIER_NAME = re.compile(r"(^|[\W_])(name|url|link|code|ref|uuid|email|phone)$")
_SPREADSHEET_ERROR = r"^#(DIV/0!|NAME\?|NULL!|NUM!|REF!|VALUE!)$"
ISO_DATE = r"^\s*\d{4}-\d\d-\d\d([T ]\d\d:\d\d(:\d\d([.,]\d+)?)?\s?(Z|UTC|[-+]\d\d(:?\d\d)?)?)?\s*$"
LOCAL_DATE = r"^\s*(\d{1,2}[/.-]\d{1,2}[/.-](\d{4}|\d\d)|\d{4}[/.]\d{1,2}[/.]\d{1,2})([ T]\d.*)?\s*$"


@dataclass(frozen=True, eq=False)
class Profile:
    header: Header
    sample: pa.Array  # with its blanks

    @cached_property
    def non_blank(self) -> pa.Array:
        return cells.drop_blanks(self.sample)

    @property
    def has_blanks(self) -> bool:
        return len(self.non_blank) < len(self.sample)

    @cached_property
    def distinct_count(self) -> int:
        return len(self.non_blank.unique()) if not cells.is_list(self.non_blank) else len(self.non_blank)

    @property
    def is_unique(self) -> bool:
        return self.distinct_count == len(self.sample)

    @property
    def has_low_cardinality(self) -> bool:
        return self.distinct_count <= _MAX_LOW_CARDINALITY

    @cached_property
    def has_integer_keys(self) -> bool:
        """Whether every cell that is not a null is a whole number."""
        if not cells.is_text(self.non_blank):
            return not cells.is_list(self.non_blank) and cells.contains_numbers(self.non_blank)
        values = self.non_blank.filter(pc.invert(pc.is_in(self.non_blank, pa.array(keys.NULL_TOKENS))))
        is_integer = pc.match_substring_regex(values, rf"^\s*(-?\d+|{keys.FLOAT_SPELLING})\s*$")
        return len(values) > 0 and bool(cells.to_flags(is_integer).all())

    def compute_match_share(self, pattern: str) -> float:
        """Return the fraction of the non-blank cells that match `pattern`."""
        return (
            float(cells.to_flags(pc.match_substring_regex(cells.to_text(self.non_blank), pattern)).mean())
            if len(self.non_blank)
            else 0
        )

    def infer_column(self, declared_type: ColumnType | None = None) -> Column | None:
        """Return None for a column that is empty, or only identifies its row."""
        column_type = declared_type or self.type
        if column_type in ("number", "vector") and (width := self.width):
            return Column(self.name, "vector", width)
        return Column(self.name, column_type) if column_type else None

    @property
    def name(self) -> str:
        raw_name = self.header.raw_name
        return " ".join((raw_name[: len(self.header.name)] if self.header.type else raw_name).split())

    @cached_property
    def width(self) -> int:
        """The most common length of its lists, or 0 if it has none."""
        values = self.non_blank[:_MAX_LOW_CARDINALITY]
        has_lists = (
            self.header.is_list or cells.is_list(values) or (len(values) and cells.contains_number_lists(values))
        )
        if not (has_lists and len(values)):
            return 0
        lengths = pc.list_value_length(cells.split_lists(values, cells.LIST_SEPARATORS)).to_numpy()
        return int(np.bincount(lengths).argmax())

    @cached_property
    def type(self) -> ColumnType | None:
        header, values = self.header, self.non_blank
        if not len(values) or header.is_index or header.type == "ignore":
            return None
        if cells.is_list(values) or self.width:
            return "vector" if self._contains_vectors() else "list"
        if pa.types.is_boolean(values.type) or header.type in ("bool", "boolean"):
            return "flag"
        if pa.types.is_timestamp(values.type) or pa.types.is_date(values.type):
            return "date"
        if header.is_id:
            return "category" if self._has_repeats() else None
        if not cells.is_text(values):
            return "number" if cells.contains_numbers(values) else None
        return "number" if header.type in headers.NUMBER_TYPES else self._infer_text_type()

    def _infer_text_type(self) -> ColumnType | None:
        values = self.non_blank
        if cells.can_cast_to_float(values):
            is_code = (
                self.compute_match_share(r"^0\d+$") > 0.01 and self.compute_match_share(r"^\d+$") == 1
            )  # as postal codes are
            if not is_code:
                return "number"
            return "category" if self._has_repeats() else None
        if (
            self.distinct_count <= len(records.FLAGS)
            and {word.strip().lower() for word in values.unique().to_pylist()} <= records.FLAGS.keys()
        ):
            return "flag"
        if any(self.compute_match_share(pattern) > 0.9 for pattern in (ISO_DATE, LOCAL_DATE, NAMED_MONTH_DATE)):
            return "date"
        if self.compute_match_share(rf"^\s*({records.CLOCK_READING}|[-+]?\d+\.?\d*)\s*$") == 1:
            return "number"
        if cells.contains_amounts(values):
            return "number"
        numbers = cells.mask_number_like(values)
        if numbers.all() or (numbers.mean() > 0.9 and self._is_typo_sample(values.filter(~numbers))):
            return "number"  # so that reading it refuses the first word by its row
        if self.compute_match_share(r"^\s*(https?://|www\.)") > 0.5:
            return None
        words = pc.count_substring_regex(values, r"[^\s\p{Z}|;]+|[\p{Han}\p{Hiragana}\p{Katakana}]{2}").to_numpy()
        breaks = pc.count_substring_regex(values, r"[|;]").to_numpy()
        if self.compute_match_share(r"[|;]|^\s*\[.*\]\s*$") > 0.1 and words.sum() < 4 * (breaks + 1).sum():
            return "list"
        is_long = words.mean() >= 3 or self.compute_match_share(r"[\p{Han}\p{Hiragana}\p{Katakana}]{6}") > 0.5
        if is_long and not (self.has_low_cardinality and self._has_repeats()):
            return "text"
        is_small = len(values) < _MIN_ROWS_TO_CLASSIFY and not _IDENTIFIER_NAME.search(self.header.name)
        return "category" if self._has_repeats() or is_small else None

    def _is_typo_sample(self, words: pa.Array) -> bool:
        """Words among few distinct numbers are categories if they are frequent, or are codes of one capital letter."""
        is_rare = len(words) <= _MAX_TYPO_SHARE * len(self.non_blank) or len(words.unique()) == len(words)
        if is_rare and not cells.to_flags(pc.match_substring_regex(words, _LETTER_CODE)).all():
            return True
        return self.compute_match_share(_SPREADSHEET_ERROR) > 0 or not (
            self.has_low_cardinality and self._has_repeats()
        )

    def _has_repeats(self) -> bool:
        return self.distinct_count <= _MAX_DISTINCT_SHARE * len(self.non_blank)

    def _contains_vectors(self) -> bool:
        """Lists of integers that differ in length are lists of codes, and not vectors."""
        lists = cells.split_lists(self.non_blank[:_MAX_LOW_CARDINALITY], cells.LIST_SEPARATORS)
        if not len(lists.flatten()) or not cells.contains_numbers(lists.flatten()):
            return False
        same_length = (pc.list_value_length(lists).to_numpy() == self.width).mean() > 0.9
        return bool(same_length or cells.to_flags(pc.match_substring(cells.to_text(lists.flatten()), ".")).any())

    @property
    def is_non_numeric_feature(self) -> bool:
        """Whether it has useful values that dense rows cannot represent."""
        if self.type in (None, "number", "flag", "vector") or self.distinct_count < 2 or self.header.is_id:
            return False
        if self.type == "category":
            return self._has_repeats() and not cells.contains_numbers(self.non_blank)
        return self.type != "text" or len(self.non_blank) >= _MIN_ROWS_TO_CLASSIFY


def is_whole_table(profiles: list[Profile]) -> bool:
    """Whether the sample is certain to have all of its table's rows."""
    size = sum(profile.sample.nbytes for profile in profiles)
    return len(profiles[0].sample) < _MAX_SAMPLE_ROWS and size < _MAX_SAMPLE_BYTES // 2


def profile_columns(table: Table) -> list[Profile]:
    batches = []
    rows = 0
    size = 0
    for batch in table.batches():
        batches.append(batch.columns)
        rows += len(batch.rows)
        size += sum(column.nbytes for column in batch.columns)
        if rows >= _MAX_SAMPLE_ROWS or size >= _MAX_SAMPLE_BYTES:
            break
    samples = [pa.concat_arrays(parts) for parts in zip(*batches)] or [pa.array([], pa.string())] * len(table.names)
    return list(map(Profile, headers.parse_headers(table.names), samples, strict=True))
