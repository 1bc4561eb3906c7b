"""Opening tables or arrays as dense rows."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np

from sageserve.errors import InvalidInputError, quote
from sageserve_tables.options import DataOptions
from sageserve_tables.readers.array_formats import read_npz, read_paper_files
from sageserve_tables.readers.chunks import DenseData, EdgeChunk, NodeChunk
from sageserve_tables.readers.dense_nodes import DenseNodeTable
from sageserve_tables.readers.edge_table import DenseEdgeTable
from sageserve_tables.readers.file_discovery import find_files
from sageserve_tables.readers.id_cells import add_kind_prefix
from sageserve_tables.readers.table import translate_read_errors
from sageserve_tables.readers.table_files import TableFile


def open_dense_data(options: DataOptions) -> DenseData:
    if options.opener:
        return options.opener(options)
    nodes, edges, features_path, archive = find_files(options)
    if archive:
        read = read_npz if archive.suffix.lower() == ".npz" else read_paper_files
        return read(archive, options.predict == "number")
    if not nodes and not edges:
        cause = f"{options.data} holds no graph files" if options.data else "No data was given"
        raise InvalidInputError(
            f"{cause}. Give a folder with nodes.* and edges.*, a graph file, or `nodes` and `edges`."
        )
    if features_path and len(nodes) != 1:
        raise InvalidInputError(f"{features_path} needs exactly one node table, to give the id of each of its rows.")
    return _open_tables(nodes, edges, options, features_path)


def _open_tables(
    node_files: list[TableFile], edge_files: list[TableFile], options: DataOptions, features_path: Path | None
) -> DenseData:
    """With several kinds, a row has the features of all of them, and those of the other kinds are zero."""
    node_tables = [DenseNodeTable(file, options, features_path) for file in node_files]
    first_tables = {table.kind: table for table in reversed(node_tables)}
    unnamed_table = first_tables.get("")
    if unnamed_table and len(first_tables) > 1:
        raise InvalidInputError(
            f"{unnamed_table.table.file} has no kind, and other node tables do. Use `nodes` KIND=FILE."
        )
    for table in node_tables:
        first = first_tables[table.kind]
        if mismatches := set(_qualify_names(table)) ^ set(_qualify_names(first)):
            raise InvalidInputError(
                f"{table.table.file} and {first.table.file} differ in the feature {quote(min(mismatches))}. "
                "If they hold different kinds of node, say so with `nodes` KIND=FILE."
            )
    kinds = tuple(sorted(filter(None, first_tables)))
    names = tuple(name for kind in sorted(first_tables) for name in _qualify_names(first_tables[kind]))
    edge_tables = [DenseEdgeTable(file, list(filter(None, first_tables)), options) for file in edge_files]

    def iter_chunks() -> Iterator[NodeChunk | EdgeChunk]:
        for node_table in node_tables:
            yield from _read_node_table(node_table, names)
        for edge_table in edge_tables:
            yield from edge_table.read_chunks()

    data = DenseData(len(names), () if unnamed_table and not unnamed_table.names else names, iter_chunks())
    data.has_nodes = bool(node_tables)
    data.kinds = data.table_kinds = kinds
    if unnamed_table and (dump_metadata := unnamed_table.table.metadata):
        data.kinds = tuple(dump_metadata["kinds"]) if "kinds" in dump_metadata else None
    readers: list[DenseNodeTable | DenseEdgeTable] = [*first_tables.values(), *edge_tables]
    for reader in readers:
        prefix = f"{reader.kind} " if isinstance(reader, DenseNodeTable) and reader.kind else ""
        data.used_columns |= {prefix + role: columns for role, columns in reader.used_columns.items()}
        data.unused_columns += [column for column in reader.unused_columns if column not in data.unused_columns]
        data.directed = (reader.table.metadata or {}).get("directed", data.directed)
    return data


def _read_node_table(table: DenseNodeTable, names: tuple[str, ...]) -> Iterator[NodeChunk | EdgeChunk]:
    """Yield chunks with prefixed ids, and with features in the order of `names`."""
    indices_by_name = {name: index for index, name in enumerate(names)}
    indices = [indices_by_name[name] for name in _qualify_names(table)]
    with translate_read_errors(table.table.file):
        for chunk in table.read_chunks():
            if isinstance(chunk, EdgeChunk):
                yield chunk._replace(targets=add_kind_prefix(table.kind, chunk.targets))
                continue
            features = chunk.values
            if indices != list(range(len(names))):
                features = np.zeros((len(chunk.rows), len(names)), np.float32)
                features[:, indices] = chunk.values
            yield chunk._replace(ids=add_kind_prefix(table.kind, chunk.ids), values=features)


def _qualify_names(table: DenseNodeTable) -> list[str]:
    names = table.names or [str(index) for index in range(table.width)]
    return [f"{table.kind}:{name}" for name in names] if table.kind else list(names)
