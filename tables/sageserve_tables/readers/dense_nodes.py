"""One table of nodes that is read as dense rows: the roles of its columns, and its rows as chunks."""

from collections.abc import Iterator
from fnmatch import fnmatchcase
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from sageserve.errors import InvalidInputError, quote
from sageserve_kernels.arrays import Floats
from sageserve_tables.config import NodeSection
from sageserve_tables.options import DataOptions
from sageserve_tables.readers import cells, headers
from sageserve_tables.readers.array_formats import read_array
from sageserve_tables.readers.chunks import EdgeChunk, NodeChunk, create_row_error
from sageserve_tables.readers.headers import Header
from sageserve_tables.readers.id_cells import TOTALS_ROW, read_ids, read_neighbor_edges
from sageserve_tables.readers.label_cells import LabelColumns
from sageserve_tables.readers.table import Batch, Table
from sageserve_tables.readers.table_files import TableFile, get_suffix, open_table

_SAMPLE_ROWS = 200


class DenseNodeTable:
    def __init__(self, file: TableFile, options: DataOptions, features_path: Path | None) -> None:
        """`features_path` is a .npy matrix that replaces the table's feature columns."""
        path, kind = file.path, file.kind
        is_linqs = get_suffix(path) == ".content"
        self.table = table = open_table(
            file, lambda names: not is_linqs and bool(headers.find_id_column(names, kind, options.id_column))
        )
        if is_linqs:
            table = table._replace(names=["id", *(f"word {n}" for n in range(len(table.names) - 2)), "label"])
        columns = headers.parse_headers(table.names)
        if (id_header := headers.find_id_column(table.names, kind, options.id_column)) is None:
            expected = quote(options.id_column or "id")
            raise InvalidInputError(f"{path} has no header with the column {expected}. Name the ids with `id_column`.")
        self._id = id_header
        self.kind = kind or id_header.space
        self._samples = _sample_columns(table, columns)
        self._fills_blanks = options.fill_blanks is not None

        ignored = headers.match_patterns(columns, (options.ignore_columns or "").split(","))
        unassigned = [header for header in columns if header != id_header and header not in ignored]
        # A requested feature is not a label. Neither is y, beside a scalar column named x.
        feature_names = [name.strip() for name in (options.feature_columns or "").lower().split(",")]
        if (x_header := headers.find_conventional(unassigned, ["x"])) and not self._get_list_width(x_header):
            feature_names.append("y")
        self._label_names = tuple(name for name in headers.LABELS if name not in feature_names)
        section = NodeSection(
            label=options.label_column.split(",") if options.label_column else None,
            split=options.split_column or None,
            predict="number" if options.predict == "number" else None,
        )
        self._labels = LabelColumns(section, table, unassigned, unassigned, self._label_names)
        self._neighbors = headers.find_conventional(unassigned, headers.NEIGHBORS)
        assigned = {id_header, *self._labels.headers, self._neighbors}
        features = self._select_features([each for each in unassigned if each not in assigned], options.feature_columns)
        self._matrix = None if features_path is None else read_array(features_path)
        self._widths = {} if features_path else {header: self._get_list_width(header) for header in features}

        names = [f"{h.name}[{i}]" if width else h.name for h, width in self._widths.items() for i in range(width or 1)]
        self.width = len(names) if self._matrix is None else self._matrix.shape[1]
        is_one_list = len(self._widths) == 1 and all(self._widths.values())
        self.names = tuple((table.metadata or {}).get("feature_names", () if is_linqs or is_one_list else names))
        if len(set(self.names)) < len(self.names):
            repeated = next(name for name in names if names.count(name) > 1)
            raise InvalidInputError(f"{path} has two columns named {quote(repeated)}. Rename one.")
        self.unused_columns = [
            h.raw_name or "(unnamed)" for h in columns if h not in assigned and h not in self._widths
        ]
        roles = {"id": [id_header], **self._labels.roles, "features": list(self._widths)}
        roles["neighbors"] = [self._neighbors] if self._neighbors else []
        self.used_columns = {role: headers.format_headers(listed) for role, listed in roles.items() if listed}
        self.used_columns |= {"features": str(features_path)} if features_path else {}

    def read_chunks(self) -> Iterator[NodeChunk | EdgeChunk]:
        """Ids have no kind prefix, and blank features are NaN."""
        file = self.table.file
        row_count = 0
        sums = np.zeros(self.width)
        numbers = cells.NumberReader(file, self.table.delimiter)
        for batch in self.table.batches():
            ids = read_ids(self.table, batch.columns[self._id.column_index], batch.rows)
            if self._matrix is None:
                features = self._read_features(batch, numbers)
            elif len(features := np.array(self._matrix[row_count : row_count + len(ids)], np.float32)) < len(ids):
                raise InvalidInputError(f"The .npy file has {len(self._matrix):,} rows, and {file} has more nodes.")
            row_count += len(ids)
            if self.table.delimiter and len(ids):
                sums = sums + np.nansum(features, axis=0, dtype=np.float64)
                if TOTALS_ROW.fullmatch(ids[-1].as_py()) and (np.isclose(sums, 2 * features[-1]) & (sums != 0)).any():
                    raise create_row_error(file, batch.rows[-1], "this is a row of totals, and not a node. Delete it.")
            nodes = NodeChunk(file, batch.rows, ids, features, self._labels.read(batch, numbers))
            yield nodes
            if self._neighbors:
                yield read_neighbor_edges(nodes, batch.columns[self._neighbors.column_index])
        if self._matrix is not None and row_count < len(self._matrix):
            raise InvalidInputError(
                f"The .npy file has {len(self._matrix):,} rows, and {file} has {row_count:,} nodes."
            )

    def _select_features(self, candidates: list[Header], patterns: str | None) -> list[Header]:
        if patterns is None:
            reserved = *self._label_names, *headers.SPLITS
            return [h for h in candidates if not (h.is_index or h.is_id or h.key in reserved) and self._is_numeric(h)]
        selected: list[Header] = []
        for pattern in patterns.split(","):
            matches = [header for header in candidates if fnmatchcase(header.name, pattern.strip().lower())]
            if not matches and not self.kind:  # with kinds, a pattern may be meant for another table
                matches = [headers.get_header(candidates, pattern, "`feature_columns`", self.table.file)]
            selected += matches
        return list(dict.fromkeys(selected))

    def _is_numeric(self, header: Header) -> bool:
        if header.type:
            return header.type in headers.NUMBER_TYPES
        sample = self._samples[header.column_index]
        if not len(sample) and not self._fills_blanks:
            return False
        return cells.contains_numbers(sample) or cells.contains_number_lists(sample)

    def _get_list_width(self, header: Header) -> int:
        """Return 0 for a scalar column."""
        sample = self._samples[header.column_index]
        if not (header.is_list or cells.is_list(sample) or cells.contains_number_lists(sample)):
            return 0
        lengths = pc.list_value_length(cells.split_lists(sample, cells.LIST_SEPARATORS)).drop_null()
        if not (len(lengths) and lengths[0].as_py()):
            raise InvalidInputError(f"{self.table.file}: the first list in column {quote(header.raw_name)} is empty.")
        return int(lengths[0].as_py())

    def _read_features(self, batch: Batch, numbers: cells.NumberReader) -> Floats:
        scalars = [header for header, width in self._widths.items() if not width]
        values = numbers.read_columns(
            [batch.columns[header.column_index] for header in scalars], [each.raw_name for each in scalars], batch.rows
        )
        if len(scalars) == len(self._widths):
            return values
        scalar_blocks = iter(values.T[:, :, None])
        blocks = [
            numbers.read_lists(batch, header, width) if width else next(scalar_blocks)
            for header, width in self._widths.items()
        ]
        return np.concatenate(blocks, axis=1)


def _sample_columns(table: Table, columns: list[Header]) -> list[pa.Array]:
    """Return some non-blank cells of each column. Reading continues while a named column has had only blanks."""
    samples: list[pa.Array] = []
    pending = columns
    for batch in (batch for batch in table.batches() if len(batch.rows)):
        samples = samples or list(batch.columns)
        for header in pending:
            samples[header.column_index] = cells.drop_blanks(batch.columns[header.column_index])[:_SAMPLE_ROWS]
        pending = [each for each in pending if each.name and not each.type and not len(samples[each.column_index])]
        if not pending:
            break
    if not samples:
        raise InvalidInputError(f"{table.file} has no rows.")
    return samples
