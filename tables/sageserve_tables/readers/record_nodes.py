"""One table of a kind's nodes that is read as records: the roles of its columns, and its rows as chunks."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from sageserve.errors import InvalidInputError, quote
from sageserve_graph_store import records
from sageserve_graph_store.schema import Column, ColumnType, Kind, Relation, Schema, normalize_column_name
from sageserve_tables.config import NodeSection
from sageserve_tables.options import DataOptions
from sageserve_tables.readers import cells, headers
from sageserve_tables.readers.chunks import NodeChunk, RowOrigin, create_row_error
from sageserve_tables.readers.composite_columns import CompositeColumn, get_last_name
from sageserve_tables.readers.headers import Header
from sageserve_tables.readers.id_cells import add_kind_prefix, reject_totals_row, require_exact_floats
from sageserve_tables.readers.key_cells import has_na_among_longer_keys, infer_key_separators, read_normalized_ids
from sageserve_tables.readers.label_cells import UNAMBIGUOUS_LABELS, LabelColumns, list_label_names
from sageserve_tables.readers.profiles import Profile, profile_columns
from sageserve_tables.readers.table import Batch, translate_read_errors
from sageserve_tables.readers.table_files import TableFile, open_table
from sageserve_tables.readers.time_cells import TimeReader
from sageserve_tables.readers.time_columns import find_date_column, find_time_column

type ColumnErrorHandler = Callable[[RecordNodeTable, Header, InvalidInputError], None]


class RecordChunk(NamedTuple):
    nodes: NodeChunk
    keys: dict[str, pa.Array]  # the unparsed key columns, by relation name
    neighbors: pa.Array | None  # the unparsed column of neighbour ids
    origin: RowOrigin


class RecordNodeTable:
    def __init__(
        self,
        section: NodeSection,
        file: TableFile,
        options: DataOptions,
        guess_label: bool = True,
        on_unreadable_column: ColumnErrorHandler | None = None,
    ) -> None:
        """A table with no id column has its rows numbered from 1.

        With `guess_label`, a name such as `category` or `target` is enough to make a column the label.
        With `on_unreadable_column`, a feature column's first error goes to that handler, and its cells are then blank.
        """
        self.section = section
        self._options = options
        self._on_unreadable_column = on_unreadable_column
        self._unreadable_columns: set[Column] = set()
        self._date_readers: dict[Column, TimeReader] = {}
        self.filled_blank_count = 0
        id_name = get_last_name(section.id)

        def is_header(names: list[str]) -> bool:
            link_columns = (name if isinstance(link, str) else link.columns[0] for name, link in section.links.items())
            if required_name := id_name or next(link_columns, None):
                return bool(headers.find_header(headers.parse_headers(names), required_name))
            if section.id == "":
                return is_plausible_header(names)
            return bool(headers.find_id_column(names, section.name.lower(), None))

        self.table = table = open_table(file, is_header)
        if not table.has_header and table.delimiter and not (id_name or "").isdecimal():
            self.table = table = open_table(file, is_plausible_header)
        self._profiles = {profile.header: profile for profile in profile_columns(table)}
        if not len(self.profiles[0].sample):
            raise InvalidInputError(f"{table.file} has no rows.")
        columns = list(self._profiles)
        self._composites: dict[Header, CompositeColumn] = {}
        self.keys = {self._resolve_link(name): kind for name, kind in section.link_targets.items()}
        self.id = self._resolve_id()
        ignored = self._match_patterns(section.ignore, "ignore")
        ignored += headers.match_patterns(columns, (options.ignore_columns or "").split(","))
        self._declared_types = self._get_declared_types()
        unassigned = [header for header in columns if header not in (self.id, *ignored, *self.keys)]
        undeclared = [header for header in unassigned if header not in self._declared_types]

        self.time_from, self.time = self._find_time(undeclared)
        self._require_distinct_link_names()
        self._time_reader = TimeReader(self._profiles[self.time], table) if self.time else None
        label_names = list_label_names(undeclared) if guess_label else UNAMBIGUOUS_LABELS
        self.labels = LabelColumns(section, table, columns, undeclared, label_names)
        self._neighbors = headers.find_conventional(undeclared, headers.NEIGHBORS)
        # A second column with a label's name could leak the label.
        excluded = {self.time, self._neighbors, *self.labels.headers}
        excluded.update(header for header in undeclared if header.key in UNAMBIGUOUS_LABELS)
        excluded.update(self._key_parts.intersection(undeclared))
        self._candidates = [header for header in unassigned if header not in excluded]
        if options.feature_columns:
            self._candidates = headers.match_patterns(self._candidates, options.feature_columns.split(","))
        self.columns: dict[Column, Header] = {}  # filled by `infer_kind`

    @property
    def profiles(self) -> list[Profile]:
        return list(self._profiles.values())

    @property
    def _key_parts(self) -> set[Header]:
        return {header for composite in self._composites.values() for header in composite.headers}

    @property
    def counted(self) -> bool | None:
        """Whether its times are counters, or None if it has no time column."""
        return self._time_reader.counted if self._time_reader else None

    @property
    def needs_records(self) -> bool:
        """Whether reading it as dense rows would lose information, or fail."""
        profiles = [self._profiles[header] for header in self._candidates]
        numeric = [
            profile
            for profile in profiles
            if len(profile.non_blank)
            and not profile.header.is_id
            and not profile.header.is_index
            and (cells.contains_numbers(profile.non_blank[:200]) or profile.type == "vector")
        ]
        has_blanks = self._options.fill_blanks is None and any(profile.has_blanks for profile in numeric)
        return bool(
            self.time or has_blanks or not numeric or any(profile.is_non_numeric_feature for profile in profiles)
        )

    @property
    def relation_names(self) -> list[str]:
        return [".".join(filter(None, (self.section.name, self._get_key_name(header)))) for header in self.keys]

    @property
    def used_columns(self) -> dict[str, str]:
        roles: dict[str, Sequence[Header | None]] = {
            "id": [self.id],
            **self.labels.roles,
            "time": [self.time],
            "links": list(self.keys),
            "neighbors": [self._neighbors],
        }
        used = {role: headers.format_headers(list(filter(None, each))) for role, each in roles.items() if any(each)}
        if not self.id:
            used["id"] = "the row numbers"
        if self.time_from:
            used["time"] = f"that of the row in {quote(self.time_from)}"
        for column_type in dict.fromkeys(column.type for column in self.columns):
            of_type = [header for column, header in self.columns.items() if column.type == column_type]
            used[f"{column_type} columns"] = headers.format_headers(of_type)
        return used

    @property
    def unused_columns(self) -> list[str]:
        used = {self.id, self.time, self._neighbors, *self.columns.values(), *self.keys, *self.labels.headers}
        used |= self._key_parts
        return [header.raw_name or "(unnamed)" for header in self._profiles if header not in used]

    def infer_kind(self, known: Kind | None, replaced: Kind | None = None) -> Kind:
        """Choose each column's type. A column of `known` keeps its type, whatever the sampled cells look like.

        So does a column of `replaced`, the kind in the graph that this data replaces, unless a type is declared.
        """
        previous = {normalize_column_name(column.name): column for column in (replaced.columns if replaced else ())}
        stored = {normalize_column_name(column.name): column for column in (known.columns if known else ())}
        unused = set(map(normalize_column_name, known.unused)) if known and not self._declared_types else set()
        for header in self._candidates:
            profile = self._profiles[header]
            key = normalize_column_name(profile.name)
            declared_type = self._declared_types.get(header)
            if key in previous and not declared_type:
                stored[key] = self._require_readable_as(profile, previous[key])
            if column := stored.get(key) or (None if key in unused else profile.infer_column(declared_type)):
                if any(normalize_column_name(other.name) == key for other in self.columns):
                    raise InvalidInputError(
                        f"{self.table.file} has two columns named {quote(column.name)}. Rename one."
                    )
                self.columns[column] = header
        used = {*self.columns.values(), *self.keys, self.time}
        timed = bool(self.time or self.time_from or (known and known.timed))
        is_featureless = not (self.columns or self.keys or timed)
        others = [profile for header, profile in self._profiles.items() if header not in (self.id, *self.keys)]
        return Kind(
            self.section.name,
            tuple(self.columns),
            implicit=is_featureless or bool(self.section.name and not self._options.drop_dangling),
            timed=timed,
            time_column=self._profiles[self.time].name if self.time else "",
            time_from=self.time_from,
            unused=tuple(profile.name for header, profile in self._profiles.items() if header not in used),
            date_column="" if timed else find_date_column(others),
            declared_untimed=not timed and "" in (self.section.time, self._options.time_column),
            id_parts=self._composites[self.id].parts if self.id in self._composites else (),
        )

    def infer_relations(self, timed: bool, directed: bool, known: Schema | None) -> list[Relation]:
        """Return a relation for each key column. A relation of `known` keeps its key format."""
        relations = []
        for (header, target), name in zip(self.keys.items(), self.relation_names):
            relation = Relation(name, self.section.name, target, directed, timed, self._get_key_name(header))
            if composite := self._composites.get(header):
                relations.append(replace(relation, key_parts=composite.parts))
                continue
            profile = self._profiles[header]
            separators = ""
            if (known is None or name not in known.relation_numbers) and header not in self._key_parts:
                separators = infer_key_separators(self.table.file, profile, self._declared_types.get(header))
            na_is_null = profile.has_integer_keys or has_na_among_longer_keys(profile)  # the effect of `integer_keys`
            relations.append(replace(relation, key_separators=separators, integer_keys=na_is_null))
        return relations

    def read_chunks(self, kind: Kind, row_count: int = 0) -> Iterator[RecordChunk]:
        """`kind` defines the columns' indices in a record. `row_count` is that of the kind's earlier files."""
        table = self.table
        numbers = cells.NumberReader(table.file, table.delimiter, np.float64)
        stored = [(index, column) for index, column in enumerate(kind.columns) if column in self.columns]
        batch = None
        with translate_read_errors(table.file):
            for batch in table.batches():
                if self.id in self._composites:
                    ids = self._composites[self.id].read_ids(batch, kind.name)
                elif self.id:
                    ids = read_normalized_ids(table, batch, self._profiles[self.id], kind.name)
                else:
                    ids = add_kind_prefix(
                        kind.name, pa.array(row_count + 1 + np.arange(len(batch.rows))).cast(pa.string())
                    )
                keys = {name: self._read_key_cells(batch, key) for name, key in zip(self.relation_names, self.keys)}
                row_count += len(ids)
                packed = [self._pack_or_report_column(batch, index, column, numbers) for index, column in stored]
                values = list(map(b"".join, zip(*packed))) if packed else [b""] * len(ids)
                times = self._time_reader.read_times(batch) if self._time_reader else None
                labels, provided = self.labels.read(batch, numbers), {index for index, _ in stored}
                yield RecordChunk(
                    NodeChunk(table.file, batch.rows, ids, values, labels, times=times, provided_columns=provided),
                    keys,
                    batch.columns[self._neighbors.column_index] if self._neighbors else None,
                    RowOrigin(table, batch, times),
                )
        if batch and table.delimiter:
            reject_totals_row(table, batch)

    def _read_key_cells(self, batch: Batch, header: Header) -> pa.Array:
        if composite := self._composites.get(header):
            return composite.read_ids(batch, self.keys[header])
        require_exact_floats(self.table, batch.columns[header.column_index], batch.rows)
        return batch.columns[header.column_index]

    def _resolve_id(self) -> Header | None:
        declared = self.section.id
        if isinstance(declared, list):
            composite = CompositeColumn(self.table, self.profiles, declared, "the id")
            self._composites[composite.header] = composite
            return composite.header
        if declared is not None:
            return self._get_header(declared, "the id") if declared else None
        conventional = headers.find_id_column(self.table.names, self.section.name.lower(), None)
        return None if conventional in (*self.keys, *self._key_parts) else conventional

    def _resolve_link(self, name: str) -> Header:
        """Return the key's column, or for a composite key a header that has only its name."""
        if isinstance(link := self.section.links[name], str):
            return self._get_header(name, "links")
        header = Header(-1, name, normalize_column_name(name))
        self._composites[header] = CompositeColumn(self.table, self.profiles, link.columns, "links")
        return header

    def _get_key_name(self, header: Header) -> str:
        return header.raw_name if header in self._composites else self._profiles[header].name

    def _require_distinct_link_names(self) -> None:
        """A composite key may be named after one of its columns, if that column has no other role."""
        for header in filter(self.keys.__contains__, self._composites):
            column = headers.find_header(list(self._profiles), header.raw_name)
            has_other_role = column == self.time or column in self._declared_types or column in self.keys
            if column and (has_other_role or column not in self._composites[header].headers):
                raise InvalidInputError(
                    f"In `links`, the key {quote(header.raw_name)} has the name of another column of "
                    f"{self.table.file}. Rename the key."
                )

    def _pack_or_report_column(
        self, batch: Batch, index: int, column: Column, numbers: cells.NumberReader
    ) -> list[bytes]:
        if column not in self._unreadable_columns:
            try:
                with translate_read_errors(self.table.file):
                    return self._pack_column(batch, index, column, numbers)
            except InvalidInputError as error:
                if not self._on_unreadable_column:
                    raise
                self._on_unreadable_column(self, self.columns[column], error)
                self._unreadable_columns.add(column)
        return [b""] * len(batch.rows)

    def _pack_column(self, batch: Batch, index: int, column: Column, numbers: cells.NumberReader) -> list[bytes]:
        header = self.columns[column]
        raw = batch.columns[header.column_index]
        fill_value = self._options.fill_blanks
        values: Any
        if column.type == "date":
            if column not in self._date_readers:
                self._date_readers[column] = TimeReader(self._profiles[header], self.table)
            values = self._date_readers[column].read_dates(batch)
        elif column.type == "vector":
            values = self._fill_blanks(numbers.read_lists(batch, header, column.width))
        elif column.type != "number":
            values = raw.to_pylist()
        elif cells.is_text(raw) and cells.to_flags(pc.match_substring(raw, ":")).any():  # durations, as in 1:23.4
            is_blank = cells.mask_blanks(raw)
            values = [fill_value if blank else value for value, blank in zip(raw.to_pylist(), is_blank.tolist())]
            self.filled_blank_count += 0 if fill_value is None else int(is_blank.sum())
        else:
            values = self._fill_blanks(numbers.read_column(batch, header)).tolist()
        packed = list[bytes]()
        try:
            packed.extend(map(records.create_packer(index, column), values))
        except ValueError as error:
            cause = f"{quote(str(raw[len(packed)].as_py()))} in column {quote(header.raw_name)} {error}."
            raise create_row_error(self.table.file, batch.rows[len(packed)], cause) from None
        return packed

    def _fill_blanks(self, values: np.ndarray) -> np.ndarray:
        values, filled_count = cells.fill_blanks(values, self._options.fill_blanks)
        self.filled_blank_count += filled_count
        return values

    def _require_readable_as(self, profile: Profile, column: Column) -> Column:
        """Return `column`, unless the cells look like another type and cannot be read as its own."""
        inferred = profile.infer_column()
        if inferred is None or inferred[1:] == column[1:]:
            return column
        is_text_type = column.type in ("category", "text", "list")
        if is_text_type and (column.type == "list" or not cells.is_list(profile.sample)):
            return column
        if (column.type, inferred.type) == ("flag", "number") and profile.compute_match_share(r"^[01](\.0)?$") == 1:
            return column
        raise InvalidInputError(
            f"{self.table.file}: the column {quote(column.name)} is a {_describe_type(column)} in the stored graph, "
            f"and now looks like a {_describe_type(inferred)}, which its models cannot serve. Correct its cells, "
            "declare its type in graph.toml, or set `new_graph`."
        )

    def _find_time(self, candidates: list[Header]) -> tuple[str, Header | None]:
        """Return the key column whose target supplies the row's time, or else the table's own time column."""
        declared = self.section.time
        if declared is None:
            named = self._options.time_column and headers.find_header(candidates, self._options.time_column)
            detected = find_time_column([self._profiles[header] for header in candidates])
            return "", named or (detected.header if detected else None)
        key = headers.find_header(list(self.keys), declared.rpartition(".")[0])
        if key and not headers.find_header(list(self._profiles), declared):
            return self._get_key_name(key), None
        return "", self._get_header(declared, "the time") if declared else None

    def _get_declared_types(self) -> dict[Header, ColumnType]:
        types_by_key: dict[str, ColumnType] = {
            "categories": "category",
            "text": "text",
            "numbers": "number",
            "lists": "list",
            "dates": "date",
        }
        return {
            header: column_type
            for key, column_type in types_by_key.items()
            for header in self._match_patterns(getattr(self.section, key), key)
        }

    def _match_patterns(self, patterns: list[str], role: str) -> list[Header]:
        columns = list(self._profiles)
        return [
            each for pattern in patterns for each in headers.require_matches(columns, pattern, role, self.table.file)
        ]

    def _get_header(self, name: str, role: str) -> Header:
        return headers.get_header(list(self._profiles), name, role, self.table.file)


def _describe_type(column: Column) -> str:
    return f"{column.type} of {column.width}" if column.width else column.type


def is_plausible_header(names: list[str]) -> bool:
    """For a table with no known column name: whether there are several distinct names, none of them a number."""
    non_empty = [name for name in names if name]
    if len(non_empty) < 2 or len(set(non_empty)) < len(non_empty) or len(non_empty) < len(names) - 1:
        return False
    return not cells.mask_number_like(pa.array(non_empty)).any() and not non_empty[0].startswith("%")
