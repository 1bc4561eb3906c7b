"""The columnar form in which every file format delivers its rows."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol

import numpy as np
import pyarrow as pa

from sageserve.errors import InvalidInputError
from sageserve_kernels.arrays import Floats, Ints
from sageserve_tables.readers.table import Batch, Table


class FileRows(Protocol):
    @property
    def file(self) -> str: ...
    @property
    def rows(self) -> Ints: ...


class LabelCells(NamedTuple):
    labels: pa.Array | None = None  # for each row a list of names, or null
    numbers: np.ndarray | None = None  # float64 regression targets, with NaN for a blank
    split: np.ndarray | None = None

    def to_arrow(self, row_count: int) -> tuple[pa.Array, pa.Array, pa.Array]:
        """Return the three columns, with nulls for a column that is absent."""
        return (
            pa.nulls(row_count, pa.list_(pa.string())) if self.labels is None else self.labels,
            pa.nulls(row_count, pa.float64()) if self.numbers is None else pa.array(self.numbers, from_pandas=True),
            pa.nulls(row_count, pa.int8()) if self.split is None else pa.array(self.split),
        )


class NodeChunk(NamedTuple):
    file: str
    rows: Ints  # row numbers in the file, for error messages
    ids: pa.Array
    values: Any  # a float32 matrix of dense rows, or a list of each record's packed cells
    labels: LabelCells = LabelCells()
    kinds: Ints | int = 0
    times: Ints | None = None
    provided_columns: set[int] | None = None  # those of its table, if a kind's tables can differ in them


class RowOrigin(NamedTuple):
    """The unparsed batch that a chunk's `rows` are from."""

    table: Table
    batch: Batch
    times: Ints | None  # of the batch's rows, if the table has a time column


class EdgeChunk(NamedTuple):
    file: str
    rows: Ints
    sources: pa.Array
    targets: pa.Array
    weights: Floats | None = None  # NaN for a blank
    times: Ints | None = None
    relation_names: pa.Array | None = None  # as the file spells them
    relations: Ints | int = 0  # indices into the schema
    from_keys: bool = False  # if set, the chunk directly follows the NodeChunk that has the key column
    origin: RowOrigin | None = None  # for the labels of a window task

    def take(self, indices: Ints) -> EdgeChunk:
        return EdgeChunk(self.file, *_take_rows(self[1:], indices))


class LabelChunk(NamedTuple):
    file: str
    rows: Ints
    ids: pa.Array
    times: Ints | None
    columns: tuple[pa.Array, pa.Array, pa.Array]  # as `LabelCells.to_arrow` returns them


@dataclass
class DenseData:
    """Files that are opened as dense rows. Their values have not been validated."""

    feature_width: int
    feature_names: tuple[str, ...]
    chunks: Iterator[NodeChunk | EdgeChunk]
    directed: bool | None = None  # if the files record it
    used_columns: dict[str, str] = field(default_factory=dict)  # by role
    unused_columns: list[str] = field(default_factory=list)
    has_nodes: bool = True
    table_kinds: tuple[str, ...] = ()  # those that have node tables of their own
    kinds: tuple[str, ...] | None = ()  # those that have a block of features; None if a dump does not record them


def _take_rows(columns: Iterable[Any], indices: Ints) -> list[Any]:
    """Select rows of NumPy or Arrow columns. None and scalars are returned unchanged."""
    return [column.take(indices) if hasattr(column, "take") else column for column in columns]


def create_row_error(file: str, row: int, cause: str) -> InvalidInputError:
    return InvalidInputError(f"{file}, row {row}: {cause}")


def to_label_lists(names: pa.Array) -> pa.Array:
    """Wrap each label in a list of one."""
    return pa.ListArray.from_arrays(np.arange(len(names) + 1, dtype=np.int32), names, mask=names.is_null())


def to_flagged_label_lists(flags: np.ndarray, names: list[str]) -> pa.Array:
    """Convert each row of `flags` (rows, names) to the list of the names that are set."""
    offsets = np.append(0, np.count_nonzero(flags, axis=1).cumsum()).astype(np.int32)
    return pa.ListArray.from_arrays(offsets, pa.array(names, pa.string()).take(np.nonzero(flags)[1]))
