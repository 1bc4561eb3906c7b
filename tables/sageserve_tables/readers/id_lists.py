"""Files that list only node ids or edge endpoints."""

import sys
from collections.abc import Sequence
from pathlib import Path

from sageserve_tables.options import DataOptions
from sageserve_tables.readers.chunks import EdgeChunk, NodeChunk
from sageserve_tables.readers.dense_data import open_dense_data
from sageserve_tables.readers.table import translate_read_errors
from sageserve_tables.readers.table_files import TABLE_SUFFIXES, get_suffix


def read_id_file(path: Path) -> list[str]:
    """Read a table with an id column, or text with one id on each line. The path - is standard input."""
    if get_suffix(path) in TABLE_SUFFIXES and get_suffix(path) != ".txt":
        chunks = open_dense_data(DataOptions(nodes=(str(path),))).chunks
        return [node for chunk in chunks if isinstance(chunk, NodeChunk) for node in chunk.ids.to_pylist()]
    with translate_read_errors(path):
        text = (sys.stdin.buffer.read() if path == Path("-") else path.read_bytes()).decode("utf-8-sig")
    return [node for line in text.split("\n") if (node := line.strip())]


def read_edge_files(
    patterns: Sequence[str], source_column: str | None, target_column: str | None
) -> list[tuple[str, str]]:
    options = DataOptions(edges=tuple(patterns), source_column=source_column, target_column=target_column)
    chunks = (chunk for chunk in open_dense_data(options).chunks if isinstance(chunk, EdgeChunk))
    return [edge for chunk in chunks for edge in zip(chunk.sources.to_pylist(), chunk.targets.to_pylist())]
