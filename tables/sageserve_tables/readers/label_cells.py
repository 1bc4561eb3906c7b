"""The label and split columns of a node table or of a task's table."""

from collections.abc import Collection, Iterator

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from sageserve.errors import InvalidInputError
from sageserve_tables.config import NodeSection, TaskSection
from sageserve_tables.dataset import UNUSED
from sageserve_tables.readers import cells, headers
from sageserve_tables.readers.chunks import LabelCells, LabelChunk, create_row_error, to_flagged_label_lists
from sageserve_tables.readers.composite_columns import find_composite, get_last_name
from sageserve_tables.readers.headers import Header
from sageserve_tables.readers.key_cells import read_normalized_ids
from sageserve_tables.readers.profiles import profile_columns
from sageserve_tables.readers.table import Batch, Table, translate_read_errors
from sageserve_tables.readers.table_files import TableFile, open_table
from sageserve_tables.readers.time_cells import TimeReader
from sageserve_tables.readers.time_columns import find_time_column

UNAMBIGUOUS_LABELS = ("label", "labels", "class_label", "~label")


def list_label_names(columns: list[Header]) -> tuple[str, ...]:
    """Return the conventional names of a label column. Beside a column named x, y is a coordinate."""
    return tuple(name for name in headers.LABELS if name != "y" or not headers.find_conventional(columns, ["x"]))


class LabelColumns:
    def __init__(
        self,
        section: NodeSection | TaskSection,
        table: Table,
        columns: list[Header],
        unassigned: list[Header],
        label_names: Collection[str],
    ) -> None:
        """A column that `section` does not name is searched for in `unassigned`. An empty name selects no column."""
        self._table = table
        self._as_numbers = section.predict == "number"

        def resolve_role(names: str | list[str] | None, role: str, defaults: Collection[str]) -> list[Header]:
            if names is None:
                return list(filter(None, [headers.find_conventional(unassigned, defaults)]))
            listed = filter(None, [names] if isinstance(names, str) else names)
            return [headers.get_header(columns, name, role, table.file) for name in listed]

        self.labels = resolve_role(section.label, "the label", label_names)
        self._split = resolve_role(section.split, "the split", headers.SPLITS)
        self._masks = [headers.find_conventional(unassigned, [mask]) for mask in headers.MASKS]
        self.roles = {"label": self.labels, "split": self._split or list(filter(None, self._masks))}
        self.headers = [*self.labels, *self._split, *filter(None, self._masks)]

    def read(self, batch: Batch, numbers: cells.NumberReader) -> LabelCells:
        split = self._read_split(batch, numbers)
        if not (self._as_numbers and self.labels):
            return LabelCells(self._read_labels(batch, numbers), None, split)
        values = numbers.to_float64().read_column(batch, self.labels[0])
        for index in np.flatnonzero(np.isinf(values)):
            raise create_row_error(self._table.file, batch.rows[index], "the label is infinite.")
        return LabelCells(None, values, split)

    def _read_labels(self, batch: Batch, numbers: cells.NumberReader) -> pa.Array | None:
        columns = [batch.columns[header.column_index] for header in self.labels]
        if len(columns) < 2:
            return cells.parse_labels(columns[0]) if columns else None
        names = [header.name for header in self.labels]
        values = numbers.read_columns(columns, names, batch.rows)
        return pc.if_else(np.isnan(values).all(axis=1), None, to_flagged_label_lists(values > 0, names))

    def _read_split(self, batch: Batch, numbers: cells.NumberReader) -> np.ndarray | None:
        if self._split:
            return cells.parse_splits(batch.columns[self._split[0].column_index], self._table.file, batch.rows)
        if not any(self._masks):
            return None
        split = np.full(len(batch.rows), UNUSED, np.int8)
        for split_index, mask in enumerate(self._masks):
            if mask:
                split[numbers.read_column(batch, mask) > 0] = split_index
        return split


class TaskTable:
    """A table of labels, in which a node can occur at several times."""

    def __init__(self, section: TaskSection, file: TableFile) -> None:
        kind = (section.kind or "").lower()
        id_name = get_last_name(section.id)
        self._table = table = open_table(file, lambda names: bool(headers.find_id_column(names, kind, id_name)))
        profiles = profile_columns(table)
        columns = [profile.header for profile in profiles]
        id_header = (
            headers.get_header(columns, id_name, "the id", table.file)
            if id_name
            else headers.find_id_column(table.names, kind, None)
        )
        if not id_header:
            raise InvalidInputError(f"{table.file} has no header with a column of ids. Name it with `id_column`.")
        self._id = profiles[id_header.column_index]
        self._composite_id = find_composite(table, profiles, section.id, "the id")
        id_headers = self._composite_id.headers if self._composite_id else [id_header]
        self._kind = section.kind
        time = find_time_column(profiles) if section.time is None else None
        if section.time:
            time = profiles[headers.get_header(columns, section.time, "the time", table.file).column_index]
        self._time_reader = TimeReader(time, table) if time else None
        self.counted = self._time_reader.counted if self._time_reader else None
        unassigned = [header for header in columns if header not in id_headers]
        self._labels = LabelColumns(section, table, columns, unassigned, list_label_names(unassigned))
        roles = {"id": id_headers, "time": [time.header] if time else [], **self._labels.roles}
        self.used_columns = {role: headers.format_headers(listed) for role, listed in roles.items() if listed}

    def read_chunks(self) -> Iterator[LabelChunk]:
        table = self._table
        numbers = cells.NumberReader(table.file, table.delimiter, np.float64)
        with translate_read_errors(table.file):
            for batch in table.batches():
                times = self._time_reader.read_times(batch) if self._time_reader else None
                if self._composite_id:
                    ids = self._composite_id.read_ids(batch, self._kind)
                else:
                    ids = read_normalized_ids(table, batch, self._id, self._kind)
                yield LabelChunk(
                    table.file, batch.rows, ids, times, self._labels.read(batch, numbers).to_arrow(len(ids))
                )
