"""A temporary DuckDB database and a spool file, which hold a graph's rows so that memory use stays bounded."""

import errno
import os
import shutil
import tempfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from io import BufferedRandom
from pathlib import Path
from typing import Any

import duckdb
import numpy as np
import pyarrow as pa

from sageserve.errors import InvalidInputError, PreconditionError
from sageserve_kernels.arrays import Floats, Ints, compute_offsets, get_lengths
from sageserve_tables.readers.chunks import FileRows

# A `location` is a file's index, followed by this many bits of a row number. It is unique in `node_rows`.
ROW_BITS = 40
_DISK_FULL_BELOW_BYTES = 2**24
_CREATE_TABLES = """
CREATE TABLE node_rows (
    location BIGINT, kind UTINYINT, id VARCHAR, value_offset BIGINT, value_length INTEGER, value_hash BIGINT,
    time BIGINT, labels VARCHAR[], number DOUBLE, split TINYINT
);
CREATE TABLE edge_rows (
    location BIGINT, relation UTINYINT, source VARCHAR, target VARCHAR, weight FLOAT, time BIGINT, is_key BOOLEAN
);
CREATE TABLE earlier_rows AS FROM node_rows;
CREATE TABLE earlier_keys AS SELECT relation, source, target, time FROM edge_rows;
"""


class StagingDatabase:
    """Node values are in the spool file, since DuckDB would hold thousands of rows of any size in memory at once."""

    def __init__(self, connection: duckdb.DuckDBPyConnection, spool: BufferedRandom) -> None:
        self._connection = connection
        self._spool = spool
        self.files: list[str] = []  # a file that is read twice is listed twice

    def execute(self, statements: str) -> list[Any]:
        return self._connection.execute(statements).fetchall()

    def query(self, statement: str, batch_size: int = 2**18) -> Iterator[pa.RecordBatch]:
        with self._connection.cursor() as cursor:
            yield from cursor.sql(statement).to_arrow_reader(batch_size)

    def query_first(self, statement: str) -> Any:
        """Return the row with the lowest first column, or None."""
        return next(iter(self.execute(f"{statement} ORDER BY 1 LIMIT 1")), None)

    def count_rows(self, from_clause: str) -> int:
        return int(self.execute(f"SELECT count(*) FROM {from_clause}")[0][0])

    def insert(self, table: str, *columns: Any) -> None:
        self._connection.from_arrow(pa.table(columns, list(map(str, range(len(columns)))))).insert_into(table)

    def locate_rows(self, chunk: FileRows, is_new_file: bool = False) -> Ints:
        """Return the rows' locations. Consecutive chunks of one path share a file index, unless `is_new_file`."""
        if is_new_file or self.files[-1:] != [chunk.file]:
            self.files.append(chunk.file)
        return chunk.rows + ((len(self.files) - 1) << ROW_BITS)

    def format_location(self, location: int) -> str:
        return f"{self.files[location >> ROW_BITS]}, row {location % 2**ROW_BITS}"

    def create_error(self, location: int, cause: str) -> InvalidInputError:
        return InvalidInputError(f"{self.format_location(location)}: {cause}")

    def write_values(self, values: Floats | list[bytes]) -> tuple[Ints, Ints, Ints]:
        """Append rows to the spool file. Return their byte offsets, their lengths and their hashes."""
        start = self._spool.tell()
        if isinstance(values, list):
            lengths, hashes = get_lengths(values), map(hash, values)
            self._spool.writelines(values)
        else:
            lengths, hashes = np.full(len(values), values.shape[1] * values.itemsize), map(zlib.crc32, values)
            self._spool.write(values.tobytes())
        self._spool.flush()
        return start + compute_offsets(lengths)[:-1], lengths, np.fromiter(hashes, np.int64, len(values))

    def read_value(self, offset: int, length: int) -> bytes:
        return os.pread(self._spool.fileno(), length, offset) if length else b""

    def read_matrix(self, offsets: Ints, width: int) -> Floats:
        """Return the float32 rows (offsets, width) that start at `offsets`. Adjacent rows are read together."""
        matrix = np.empty((len(offsets), width), np.float32)
        if matrix.size:
            run_starts = [0, *(np.flatnonzero(np.diff(offsets) != matrix[0].nbytes) + 1).tolist()]
            for start, end in zip(run_starts, [*run_starts[1:], len(offsets)]):
                self._spool.seek(int(offsets[start]))
                self._spool.readinto(matrix[start:end].data)
        return matrix


@contextmanager
def open_staging_database() -> Iterator[StagingDatabase]:
    with tempfile.TemporaryDirectory(prefix="sageserve-") as directory, _translate_resource_errors(Path(directory)):
        config: Any = {"memory_limit": "300MB", "threads": 2, "preserve_insertion_order": False}
        with (
            duckdb.connect(config=config | {"temp_directory": directory}) as connection,
            Path(directory, "values").open("w+b") as spool,
        ):
            connection.execute(f"SET enable_progress_bar = false; {_CREATE_TABLES}")
            yield StagingDatabase(connection, spool)


def format_sql_list(indices: list[int]) -> str:
    """Format the operand of IN, which cannot be empty."""
    return f"({', '.join(map(str, [-1, *indices]))})"


@contextmanager
def _translate_resource_errors(directory: Path) -> Iterator[None]:
    """DuckDB's errors also come as OSError or as Arrow's, if they occur while a result is being read."""
    try:
        yield
    except (OSError, duckdb.Error, pa.ArrowException) as error:
        is_disk_error = isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
        is_duckdb_limit = isinstance(error, duckdb.OutOfMemoryException | duckdb.IOException)
        if not (is_disk_error or is_duckdb_limit or shutil.disk_usage(directory).free < _DISK_FULL_BELOW_BYTES):
            raise
        raise PreconditionError(
            f"The data cannot be staged in {directory.parent}: {str(error).splitlines()[0][:200].rstrip('.')}. "
            "Set TMPDIR to a directory that has free space for about twice the data."
        ) from None
