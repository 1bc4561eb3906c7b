"""Reading labels from a table of their own, and turning labelled rows into examples."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from sageserve.errors import InvalidInputError, escape_unprintable, quote
from sageserve_graph_store.schema import Schema, format_names
from sageserve_graph_store.timestamps import NO_TIME
from sageserve_kernels.arrays import Hashes, Ints
from sageserve_tables.config import TaskSection
from sageserve_tables.dataset import UNUSED, Examples, Labels, has_times, split_by_hash, split_by_time
from sageserve_tables.options import DataOptions
from sageserve_tables.readers import cells
from sageserve_tables.readers.chunks import LabelChunk, create_row_error
from sageserve_tables.readers.file_discovery import find_files
from sageserve_tables.readers.label_cells import TaskTable
from sageserve_tables.sources.dense import DenseSource
from sageserve_tables.staging import StagedGraph

_MAX_CLASSES = 10_000

type Note = Callable[[str], object]
# Returns each id's node index, or -1, and that node's own time.
type NodeLookup = Callable[[list[bytes]], tuple[Ints, Ints]]


class LabelRows(NamedTuple):
    """The rows of a table, whether or not they have a label. A blank cell is null."""

    nodes: Ints
    times: Ints
    labels: pa.Array
    numbers: pa.Array
    split: pa.Array

    @classmethod
    def collect(cls, chunks: Iterable[LabelChunk], find_nodes: NodeLookup) -> LabelRows:
        """In a table with no time column, a row has the time of its node."""
        nodes, times, columns = [], [], []
        for chunk in chunks:
            ids = chunk.ids.cast(pa.binary()).to_pylist()
            indices, node_times = find_nodes(ids)
            for index in np.flatnonzero(indices < 0):
                cause = f"the labels name nodes that are not in the graph, such as {quote(ids[index])}."
                raise create_row_error(chunk.file, chunk.rows[index], cause)
            for index in () if chunk.times is None else np.flatnonzero(chunk.times == NO_TIME):
                raise create_row_error(chunk.file, chunk.rows[index], "the label has no time.")
            nodes.append(indices)
            times.append(node_times if chunk.times is None else chunk.times)
            columns.append(chunk.columns)
        if not nodes:
            raise InvalidInputError("The table of labels has no rows.")
        return cls(np.concatenate(nodes), np.concatenate(times), *map(pa.concat_arrays, zip(*columns)))

    @property
    def has_split(self) -> bool:
        return bool(self.split.null_count < len(self.split))

    def create_examples(self, node_hashes: Hashes) -> Examples | None:
        """Return the rows that have a label or a number. The default split is by time, or else by id hash."""
        has_numbers = self.numbers.null_count < len(self.numbers)
        rows = np.flatnonzero(cells.to_flags((self.numbers if has_numbers else self.labels).is_valid()))
        if not len(rows):
            return None
        nodes, times, declared_split = self.nodes[rows], self.times[rows], self.split.take(rows)
        is_default = declared_split.null_count == len(rows)
        if not is_default:
            split = declared_split.fill_null(UNUSED).to_numpy()
        else:
            split = split_by_time(times) if has_times(times) else split_by_hash(node_hashes[nodes])
        if has_numbers:
            return Examples(nodes, times, split, None, self.numbers.take(rows).to_numpy(), is_default)
        return Examples(nodes, times, split, encode_labels(self.labels.take(rows)), None, is_default)

    def list_node_splits(self, examples: Examples | None) -> tuple[Ints, np.ndarray]:
        """Return the nodes that have an untimed row with a split, and their splits. A later entry overrides.

        A timed example needs no split of its node, since it sees only its own past.
        """
        rows = np.flatnonzero(cells.to_flags(self.split.is_valid()) & (self.times == NO_TIME))
        nodes, split = self.nodes[rows], self.split.take(rows).to_numpy()
        if examples is None:
            return nodes, split
        is_untimed = examples.times == NO_TIME
        return np.append(nodes, examples.nodes[is_untimed]), np.append(split, examples.split[is_untimed])


def open_label_table(options: DataOptions, schema: Schema, note: Note) -> Iterator[LabelChunk] | None:
    """Open the labels for a stored graph, with ids read as that graph's were. Return None if there is no table."""
    if schema.is_dense:
        return _read_dense_table(options, note) if options.data or options.nodes or options.opener else None
    if not (files := find_files(options).nodes):
        return None
    task = TaskSection(
        file=files,
        kind=files[0].kind or None,
        id=options.id_column,
        time=options.time_column,
        label=options.label_column.split(",") if options.label_column else None,
        split=options.split_column,
        predict="number" if options.predict == "number" else None,
    )
    return read_task_tables(task, schema, note)


def read_task_tables(task: TaskSection, schema: Schema, note: Note) -> Iterator[LabelChunk]:
    if task.kind and task.kind not in schema.kind_numbers:
        raise InvalidInputError(
            f"The task's kind {quote(task.kind)} is not one of {format_names(list(schema.kind_numbers))}."
        )
    for file in task.file:
        table = TaskTable(task, file)
        note("Labels: " + "; ".join(f"{role}: {names}" for role, names in table.used_columns.items()))
        if table.counted is not None and schema.timed and table.counted != schema.counted_time:
            raise InvalidInputError(f"Of {file.path} and the graph, one has dates as its times and the other counters.")
        yield from table.read_chunks()


def _read_dense_table(options: DataOptions, note: Note) -> Iterator[LabelChunk]:
    """It can be in any format that nodes can, and has each node once. Any features in it are ignored."""
    with StagedGraph(DenseSource(replace(options, fill_blanks=0, feature_columns=None))) as staged:
        staged.read()
        used = [f"{role}: {names}" for role, names in staged.summary.columns_taken.items() if "features" not in role]
        note(escape_unprintable(f"Read {staged.summary.nodes:,} rows, with {'; '.join(used)}"))
        yield from staged.read_labels()


def encode_labels(lists: pa.Array) -> Labels:
    """`lists` has a list of names for each row. Unless each has exactly one, the result is multi-label."""
    items = lists.flatten()
    names = sorted(items.drop_null().unique().to_pylist())
    if len(names) > _MAX_CLASSES or len(names) > max(20, 0.9 * len(items)):
        raise InvalidInputError(
            f"The label column has {len(names):,} different values for {len(lists):,} nodes, so it holds names and not "
            "classes. Choose another with `label_column`, set `predict` number, or train with `unsupervised`."
        )
    classes = pc.index_in(items, pa.array(names, pa.string())).fill_null(0).to_numpy()
    lengths = pc.list_value_length(lists).to_numpy()
    known = np.ones(len(lists), np.bool_)
    if (lengths == 1).all():
        return Labels(tuple(names), known, classes.astype(np.int64))
    flags = np.zeros((len(lists), len(names)), np.bool_)
    flags[np.repeat(np.arange(len(lists)), lengths), classes] = True
    return Labels(tuple(names), known, flags)
