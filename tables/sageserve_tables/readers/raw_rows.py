"""Converting tables of new nodes and edges to the raw values that a request for a graph of records takes."""

from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from sageserve.errors import InvalidInputError
from sageserve_graph_store import records, timestamps
from sageserve_graph_store.schema import Column, Kind, format_names, normalize_column_name
from sageserve_tables.config import EdgeSection, NodeSection
from sageserve_tables.options import DataOptions
from sageserve_tables.readers.cells import LIST_SEPARATORS, split_lists
from sageserve_tables.readers.file_discovery import find_files
from sageserve_tables.readers.record_nodes import RecordNodeTable, is_plausible_header
from sageserve_tables.readers.relation_table import RelationTable
from sageserve_tables.readers.table_files import TableFile, open_table

Kinds = Mapping[str, Mapping[str, str]]  # each kind's columns, with their types as a server gives them


def read_raw_nodes(
    options: DataOptions, kinds: Kinds
) -> Iterator[tuple[list[str], list[dict[str, Any]], list[list[str]]]]:
    """Yield pages of ids, values and neighbours. Cells are parsed as in `load`, and unknown columns are ignored."""
    for file in find_files(options).nodes:
        names = set(map(normalize_column_name, open_table(file, is_plausible_header).names))
        name = file.kind or _infer_kind(names, kinds, file.path)
        if name not in kinds:
            raise InvalidInputError(
                f"The kind of {file.path} is not one that the graph has ({format_names(list(kinds))})."
            )
        columns = {column: type_ for column, type_ in kinds[name].items() if normalize_column_name(column) in names}
        if not columns and kinds[name]:
            raise InvalidInputError(f"{file.path} has none of the columns {format_names(list(kinds[name]))}.")
        yield from _read_pages(name, columns, file, options)


def read_raw_edges(options: DataOptions, kinds: Kinds) -> Iterator[tuple[str, str, float | None, str, str]]:
    for file in find_files(options).edges:
        source, target = file.kind.split(":") if ":" in file.kind else (None, None)
        section = EdgeSection(
            file.relation,
            [file],
            source=source,
            target=target,
            source_column=options.source_column,
            target_column=options.target_column,
        )
        table = RelationTable(section, file, list(kinds), options)
        for chunk in table.read_chunks():
            count = len(chunk.rows)
            weights = (
                [None] * count if chunk.weights is None else [None if np.isnan(w) else float(w) for w in chunk.weights]
            )
            names = [file.relation] * count if chunk.relation_names is None else chunk.relation_names.to_pylist()
            yield from zip(
                chunk.sources.to_pylist(),
                chunk.targets.to_pylist(),
                weights,
                names,
                _format_times(chunk.times, count, table.counted),
            )


def _read_pages(
    name: str, columns: dict[str, str], file: TableFile, options: DataOptions
) -> Iterator[tuple[list[str], list[dict[str, Any]], list[list[str]]]]:
    keys = [column for column, type_ in columns.items() if type_ == "key"]
    time = next((column for column, type_ in columns.items() if type_ == "time"), "")
    section = NodeSection(name, id=options.id_column, label="", split="", time=time, links=dict.fromkeys(keys, ""))
    table = RecordNodeTable(section, file, options)
    widths = {normalize_column_name(profile.name): profile.width for profile in table.profiles}
    stored = tuple(
        Column(column, type_, widths[normalize_column_name(column)] * (type_ == "vector"))  # type: ignore[arg-type]
        for column, type_ in columns.items()
        if type_ not in ("key", "time")
    )
    kind = Kind(name, stored, unused=tuple(profile.name for profile in table.profiles))
    table.infer_kind(kind)
    for chunk, key_columns, neighbors, _ in table.read_chunks(kind):
        count = len(chunk.rows)
        blank_row = dict.fromkeys(columns)
        rows: list[dict[str, Any]] = [
            blank_row | records.decode_values(bytes(records.HEAD.size) + cells, kind) for cells in chunk.values
        ]
        for column, key_cells in zip(keys, key_columns.values()):  # unparsed, since only the server knows their format
            for row, value in zip(rows, key_cells.to_pylist()):
                row[column] = value
        if time:
            for row, times in zip(rows, _format_times(chunk.times, count, table.counted)):
                row[time] = times
        ids = chunk.ids.to_pylist() if table.id else [kind.prefix] * count
        lists = [None] * count if neighbors is None else split_lists(neighbors, LIST_SEPARATORS).to_pylist()
        yield ids, rows, [listed or [] for listed in lists]


def _infer_kind(names: set[str], kinds: Kinds, path: Path) -> str:
    counts = {kind: len(names.intersection(map(normalize_column_name, columns))) for kind, columns in kinds.items()}
    best = [kind for kind, count in counts.items() if count == max(counts.values())]
    if len(best) > 1:
        raise InvalidInputError(
            f"{path} could be of the kinds {format_names(best)}. Say which, with `nodes` KIND=FILE."
        )
    return best[0]


def _format_times(times: np.ndarray | None, count: int, counted: bool | None) -> list[str]:
    if times is None:
        return [""] * count
    return ["" if time == timestamps.NO_TIME else timestamps.as_text(time, bool(counted)) for time in times.tolist()]
