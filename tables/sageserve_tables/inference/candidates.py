"""A table under inference: its sample, the roles found so far, and scans of all its rows in bounded memory."""

import re
from collections.abc import Collection, Iterator, Sequence
from functools import cached_property
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from sageserve_graph_store.keys import NULL_TOKENS
from sageserve_kernels.arrays import Ints
from sageserve_tables.declared_tables import DeclaredTable
from sageserve_tables.inference import names
from sageserve_tables.options import DataOptions
from sageserve_tables.readers import cells, headers
from sageserve_tables.readers.edge_table import find_endpoint_columns
from sageserve_tables.readers.label_cells import UNAMBIGUOUS_LABELS
from sageserve_tables.readers.profiles import Profile, is_whole_table, profile_columns
from sageserve_tables.readers.record_nodes import is_plausible_header
from sageserve_tables.readers.table import Table, translate_read_errors
from sageserve_tables.readers.table_files import TableFile, open_table
from sageserve_tables.staging_database import open_staging_database

_LABEL_LIKE = re.compile(r"(is_?)?(fraud|fraudulent|spam|churn(ed)?|outcome)")
_NULLS = pa.array(["", *sorted(NULL_TOKENS)])
_MAX_MEAN_KEY_BYTES = 100
_MAX_KEY_BYTES = 200  # an id may have 256, with its kind
_TYPE_SAMPLE_SIZE = 1000

type Key = tuple[Column, ...]


class Column:
    """A column's sample, as the text that its cells would have as keys."""

    def __init__(self, profile: Profile) -> None:
        self.profile = profile
        self.header = profile.header

    @cached_property
    def keys(self) -> pa.Array:
        return self.convert_to_keys(self.profile.sample)

    @cached_property
    def distinct(self) -> pa.Array:
        return self.keys.drop_null().unique()

    @property
    def is_unique(self) -> bool:
        return len(self.distinct) == len(self.keys)

    @cached_property
    def integers(self) -> Ints | None:
        """The distinct keys, or None unless they are all integers."""
        is_integer = cells.to_flags(pc.match_substring_regex(self.distinct, r"^-?(0|[1-9]\d{0,17})$"))
        return np.asarray(self.distinct.cast(pa.int64())) if len(is_integer) and is_integer.all() else None

    @cached_property
    def is_mostly_integers(self) -> bool:
        """Codes with leading zeros count as text."""
        is_integer = cells.to_flags(pc.match_substring_regex(self.distinct, r"^-?(0|[1-9]\d*)$"))
        return bool(2 * is_integer.sum() > len(is_integer))

    @cached_property
    def can_be_key(self) -> bool:
        """Whether its cells are integers or short text, as opposed to fractions, flags, dates, lists or prose."""
        profile = self.profile
        if not len(profile.non_blank) or cells.is_list(profile.sample) or self.header.is_index:
            return False
        if pa.types.is_nested(profile.sample.type) or (profile.type in ("flag", "date", "vector")):
            return False
        try:
            first_keys = self.convert_to_keys(profile.non_blank[:_TYPE_SAMPLE_SIZE])
        except UnicodeDecodeError:  # binary content, such as an image
            return False
        if profile.type == "number" and cells.to_flags(pc.match_substring_regex(first_keys, r"\d[.,:]\d")).any():
            return False
        lengths = pc.binary_length(self.distinct).to_numpy()
        return bool(len(lengths) and lengths.mean() <= _MAX_MEAN_KEY_BYTES and lengths.max() <= _MAX_KEY_BYTES)

    def convert_to_keys(self, column: pa.Array) -> pa.Array:
        """Return text, with null for a null."""
        if pa.types.is_floating(column.type):
            is_whole = pc.and_(pc.equal(column, pc.floor(column)), pc.less(pc.abs(column), 2.0**53))
            whole = pc.if_else(is_whole, column, None).cast(pa.int64(), safe=False)
            column = pc.coalesce(whole.cast(pa.string()), column.cast(pa.string()))
        text = pc.replace_substring_regex(pc.utf8_trim_whitespace(cells.to_text(column)), r"^(-?\d+)\.0+$", r"\1")
        is_null = cells.mask_blanks(text) if self.profile.has_integer_keys else pc.is_in(text, _NULLS)
        return pc.if_else(is_null, None, text)


class Link(NamedTuple):
    kind: str
    parent: Candidate | None = None  # None for a featureless kind


class Candidate:
    def __init__(self, source: DeclaredTable, kinds: Collection[str], options: DataOptions) -> None:
        """`kinds` are those that the names of all the tables suggest."""
        self.source = source
        self.table = _open_file(source.files[0])
        self.profiles = names.normalize_folded_ids(profile_columns(self.table), kinds)
        self.row_count = len(self.profiles[0].sample) if self.profiles else 0  # in the sample
        self.words = names.split_table_words(source.name)
        self.name = names.infer_table_name(source.name)
        self.kind = names.singularize(self.name)
        all_headers = [profile.header for profile in self.profiles]
        self.ignored = headers.match_patterns(all_headers, (options.ignore_columns or "").split(","))
        self.columns = [Column(profile) for profile in self.profiles if profile.header not in self.ignored]
        endpoints = find_endpoint_columns(all_headers, (), options.source_column, options.target_column) or ()
        self.endpoints = [column for header in endpoints for column in self.columns if column.header == header]
        others = [column for column in self.columns if column not in self.endpoints]
        self.label = _find_named(others, UNAMBIGUOUS_LABELS[:-1]) or next(filter(_is_binary_label, others), None)
        self.split = _find_named(others, headers.SPLITS)
        named_by_options = (options.label_column, options.split_column, options.time_column, options.weight_column)
        roles = (self.label, self.split, *(self.find_column(name) for name in named_by_options if name))
        self.reserved = set(filter(None, roles))  # which are neither ids nor keys
        self.id: Key = ()
        self.has_row_versions = False
        self.links: dict[Key, Link] = {}
        self.time: Column | None = None

    def find_column(self, name: str) -> Column | None:
        exact = next((column for column in self.columns if column.header.raw_name == name), None)
        header = exact.header if exact else headers.find_header([column.header for column in self.columns], name)
        return next((column for column in self.columns if column.header == header), None)

    def iter_keys(self, key: Key) -> Iterator[pa.Array]:
        """Yield the key of every row in the table, in batches."""
        return (join_keys(key, columns) for columns in self._iter_batches())

    def has_unique_rows(self, key: Key, allow_copies: bool = False) -> bool:
        """Whether every row in the table has a distinct `key`. With `allow_copies`, identical rows may share one."""
        sample = [profile.sample for profile in self.profiles]
        if (hashes := self._hash_rows(key, sample, allow_copies, 0)) is None:
            return False
        if len(np.unique(hashes[0])) < len(np.unique(hashes[1])):
            return False
        if self._is_sample_whole:
            return True
        with open_staging_database() as database:
            database.execute("CREATE TABLE hashes (key BIGINT, content BIGINT)")
            row_count = 0
            for columns in self._iter_batches():
                if (hashes := self._hash_rows(key, columns, allow_copies, row_count)) is None:
                    return False
                database.insert("hashes", *hashes)
                row_count += len(hashes[0])
            return not database.count_rows("(SELECT key FROM hashes GROUP BY key HAVING min(content) < max(content))")

    @property
    def _is_sample_whole(self) -> bool:
        return len(self.source.files) == 1 and is_whole_table(self.profiles)

    def _iter_batches(self) -> Iterator[list[pa.Array]]:
        if self._is_sample_whole:
            yield [profile.sample for profile in self.profiles]
            return
        for file in self.source.files:
            table = _open_file(file)
            if set(table.names) >= set(self.table.names):
                order = range(len(table.names))
                if table.names != self.table.names:
                    order = [table.names.index(name) for name in self.table.names]  # type: ignore[assignment]
                with translate_read_errors(table.file):
                    yield from ([batch.columns[index] for index in order] for batch in table.batches())

    def _hash_rows(
        self, key: Key, columns: list[pa.Array], by_content: bool, first_row: int
    ) -> tuple[Ints, Ints] | None:
        """Return the hashes of the keys, and those of the rows or else their numbers. Return None for a null key."""
        if (keys := join_keys(key, columns)).null_count:
            return None
        key_hashes = np.fromiter(map(hash, keys.to_pylist()), np.int64, len(keys))
        if not by_content:
            return key_hashes, first_row + np.arange(len(keys))
        texts = [
            pa.array(map(repr, column.to_pylist()), pa.string()) if _is_opaque(column) else cells.to_text(column)
            for column, profile in zip(columns, self.profiles)
            if not profile.header.is_index
        ]
        rows = pc.binary_join_element_wise(*texts, "\x1f").to_pylist()
        return key_hashes, np.fromiter(map(hash, rows), np.int64, len(keys))


def join_keys(key: Key, columns: Sequence[pa.Array] | None = None) -> pa.Array:
    """Return one text for each row of `columns`, or by default of the sample, with null if any part is null."""
    parts = [part.convert_to_keys(columns[part.header.column_index]) if columns else part.keys for part in key]
    return pc.binary_join_element_wise(*parts, "\x1f") if len(parts) > 1 else parts[0]


def format_key(key: Key) -> str | list[str]:
    """Return the value that names `key` in a graph.toml."""
    return [part.header.raw_name for part in key] if len(key) > 1 else "".join(part.header.raw_name for part in key)


def _is_opaque(column: pa.Array) -> bool:
    return bool(pa.types.is_nested(column.type) or pa.types.is_binary(column.type))


def _open_file(file: TableFile) -> Table:
    return open_table(file, lambda row: is_plausible_header(row) or row in (["id"], ["ID"]))


def _find_named(columns: list[Column], conventional_names: Collection[str]) -> Column | None:
    return next((column for column in columns if column.header.key in conventional_names), None)


def _is_binary_label(column: Column) -> bool:
    """Whether it has a name such as `is_fraud`, which is not among the conventional label names."""
    return bool(_LABEL_LIKE.fullmatch(column.header.key)) and column.profile.distinct_count == 2
