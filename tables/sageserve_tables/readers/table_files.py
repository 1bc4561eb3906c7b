"""Opening a table file by its suffix: Parquet, JSON Lines or delimited text."""

import glob
import json
import tempfile
import uuid
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from pathlib import Path
from typing import IO, Any, NamedTuple

import duckdb
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from sageserve.errors import InvalidInputError, quote
from sageserve_tables.change_feed.parser import OPERATION_KEYS, REMOVE_OPERATIONS, UPSERT_OPERATIONS
from sageserve_tables.databases.snapshot import DatabaseTable
from sageserve_tables.downloads import Download
from sageserve_tables.readers.archives import get_readable_path, get_table_name
from sageserve_tables.readers.row_filter import filter_rows
from sageserve_tables.readers.table import BLOCK_BYTES, Batch, Table, open_bytes, translate_read_errors
from sageserve_tables.readers.text_files import open_text

TABLE_SUFFIXES = (".csv", ".tsv", ".tab", ".txt", ".edgelist", ".jsonl", ".ndjson", ".json", ".parquet", ".pq")
METADATA_KEY = b"sageserve"
_EXACT_JSON_TYPES = ("BIGINT", "UBIGINT", "BOOLEAN", "BIGINT[]", "UBIGINT[]", "BOOLEAN[]", "DOUBLE[]")
# Parquet is already compact, so only a file that is not Parquet decompresses to many times its size.
_MAX_DECOMPRESSION_RATIO = 100
_MIN_DECOMPRESSION_LIMIT_BYTES = 2**28


class TableFile(NamedTuple):
    path: Path
    kind: str = ""  # of its nodes, or `SOURCE:TARGET` for edges
    # Columns that directories such as `split=train/` give to a part of a table.
    partition: tuple[tuple[str, str], ...] = ()
    contents: pa.Table | None = None  # of a table that is in memory, whose path is only a name for messages
    relation: str = ""  # of its edges
    directed: bool | None = None
    where: str = ""  # a DuckDB expression that selects its rows
    download: Download | None = None  # which the path is part of, if the file is in object storage
    database_table: DatabaseTable | None = None  # if set, the path is only a name for messages


class ChangeLogError(InvalidInputError):
    """A table has a column of operations, some of which delete rows."""


def get_suffix(path: Path) -> str:
    return Path(get_table_name(path).lower().removesuffix(".gz")).suffix


def open_table(file: TableFile, is_header: Callable[[list[str]], bool]) -> Table:
    """`is_header` distinguishes a text file's header from the titles and comments above it."""
    with translate_read_errors(file.path):
        if file.contents is not None:
            table = _open_in_memory(file.path, file.contents)
        elif file.database_table:
            open_stream = file.database_table.open_stream
            table = Table(str(file.path), open_stream().schema.names, _add_row_numbers(file.path, open_stream))
        elif get_suffix(file.path) in (".parquet", ".pq"):
            table = _open_parquet(file.path)
        elif get_suffix(file.path) in (".jsonl", ".ndjson", ".json"):
            table = _open_json_lines(file.path)
        else:
            table = open_text(file.path, is_header)
    if download := file.download:
        table = table._replace(
            file=str(download.get_url(file.path)), batches=partial(_keep_alive, table.batches, download)
        )
    added = {name: value for name, value in file.partition if name.lower() not in map(str.lower, table.names)}
    table = _add_constant_columns(table, added) if added and table.has_header else table
    _reject_change_log(table)
    return filter_rows(table, file.where) if file.where else table


def _keep_alive(batches: Callable[[], Iterator[Batch]], download: Download) -> Iterator[Batch]:
    """Yield the batches, while holding a reference to `download`, whose files would otherwise be deleted."""
    yield from batches()


def _reject_change_log(table: Table) -> None:
    """Loading a change log as a table would insert the rows that it deletes."""
    for column_index in (index for index, name in enumerate(table.names) if name.strip().lower() in OPERATION_KEYS):
        words: set[str] = set()
        for batch in table.batches():
            if pa.types.is_string(batch.columns[column_index].type):
                words.update(
                    word.strip().lower() for word in batch.columns[column_index].drop_null().unique().to_pylist()
                )
        # "d" alone could be a value of an unrelated column with this name.
        if words & REMOVE_OPERATIONS - {"d"} or ("d" in words and words <= UPSERT_OPERATIONS | REMOVE_OPERATIONS):
            raise ChangeLogError(
                f"{table.file} is a log of changes: its column {quote(table.names[column_index])} deletes some rows. "
                "Send it, as JSON Lines, with `sageserve apply`."
            )


def _open_in_memory(name: Path, contents: pa.Table) -> Table:
    batch_size = max(64, 2 * BLOCK_BYTES * len(contents) // max(1, contents.nbytes))
    has_header = not all(map(str.isdecimal, contents.column_names))  # pandas numbers the columns that have no name
    return Table(
        str(name), contents.column_names, _add_row_numbers(name, lambda: contents.to_batches(batch_size)), has_header
    )


def _add_constant_columns(table: Table, values: dict[str, str]) -> Table:
    def iter_batches() -> Iterator[Batch]:
        for rows, columns in table.batches():
            yield Batch(rows, [*columns, *(pa.repeat(value, len(rows)) for value in values.values())])

    return table._replace(names=[*table.names, *values], batches=iter_batches)


def _add_row_numbers(
    file: Path | str, batches: Callable[[], Iterable[pa.RecordBatch]]
) -> Callable[[], Iterator[Batch]]:
    def iter_numbered() -> Iterator[Batch]:
        first = 1
        with translate_read_errors(file):
            for batch in batches():
                yield Batch(np.arange(first, first + batch.num_rows), list(map(_unwrap_column, batch.columns)))
                first += batch.num_rows

    return iter_numbered


def _unwrap_column(column: pa.Array) -> pa.Array:
    """Convert a dictionary to its values, a tensor to a list, and a UUID to its canonical text."""
    if pa.types.is_dictionary(column.type):
        column = _unwrap_column(column.dictionary).take(column.indices)
    if column.type in (pa.string_view(), pa.large_string()):
        column = column.cast(pa.string())
    if isinstance(column, pa.ExtensionArray):
        column = column.storage
    if column.type == pa.binary(16):
        return pa.array([value and str(uuid.UUID(bytes=value)) for value in column.to_pylist()], pa.string())
    return column


def _open_parquet(path: Path) -> Table:
    source = _decompress_parquet(path) if path.suffix.lower() == ".gz" else get_readable_path(path)

    def open_file() -> pq.ParquetFile:
        return pq.ParquetFile(source, buffer_size=2**16, pre_buffer=False)

    file = open_file()
    batch_size = estimate_batch_size(file)
    metadata = json.loads((file.metadata.metadata or {}).get(METADATA_KEY, "null"))
    batches = _add_row_numbers(path, lambda: open_file().iter_batches(batch_size, use_threads=False))
    return Table(str(path), file.schema_arrow.names, batches, metadata=metadata)


def estimate_batch_size(file: pq.ParquetFile) -> int:
    """Return a number of rows that takes a few megabytes in memory, estimated from the first rows."""
    first = next(file.iter_batches(64), None)
    return max(64, 2 * BLOCK_BYTES * len(first) // first.nbytes) if first else 64


def _decompress_parquet(path: Path) -> IO[bytes]:
    """Decompress to a temporary file, since reading Parquet requires seeking."""
    max_bytes = max(_MIN_DECOMPRESSION_LIMIT_BYTES, _MAX_DECOMPRESSION_RATIO * path.stat().st_size)
    copy = tempfile.TemporaryFile()  # noqa: SIM115 (it lives as long as the table)
    with open_bytes(path) as stream:
        while block := stream.read(BLOCK_BYTES):
            if not copy.tell() and not block.startswith(b"PAR1"):
                raise InvalidInputError(f"{path} does not hold a Parquet file.")
            copy.write(block)
            if copy.tell() > max_bytes:
                raise InvalidInputError(f"{path} unzips to more than {max_bytes:,} bytes. Unzip it first.")
    return copy


def _open_json_lines(path: Path) -> Table:
    def read(**options: Any) -> duckdb.DuckDBPyRelation:
        # DuckDB would take the path for a pattern, and directories such as version=3 for columns.
        connection = duckdb.connect(config={"threads": 1})
        return connection.read_json(
            glob.escape(str(get_readable_path(path).resolve())), records="true", hive_partitioning=False, **options
        )

    # Anything else is read as text, or an id that looks like a date, or is past 2^64, would be reformatted.
    sniffed = read(sample_size=-1, map_inference_threshold=-1)
    types = {}
    for name, kind in zip(sniffed.columns, sniffed.types):
        as_text = "VARCHAR[]" if kind.id == "list" else "VARCHAR"
        types[name] = str(kind) if str(kind) in _EXACT_JSON_TYPES else as_text
    fractional = [column_index for column_index, kind in enumerate(sniffed.types) if str(kind) == "DOUBLE"]

    def iter_batches() -> Iterator[pa.RecordBatch]:
        for batch in read(columns=types).to_arrow_reader(2048):
            columns = batch.columns
            for column_index in fractional:  # as an id, 7.0 is 7
                columns[column_index] = pc.replace_substring_regex(columns[column_index], r"\.0$", "")
            yield pa.record_batch(columns, batch.schema.names)

    return Table(str(path), list(types), _add_row_numbers(path, iter_batches))
