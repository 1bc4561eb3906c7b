"""The common interface of table files: named columns, in a stream of Arrow batches."""

import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import duckdb
import pyarrow as pa

from sageserve.errors import InvalidInputError
from sageserve_kernels.arrays import Ints
from sageserve_tables.readers.archives import get_readable_path

BLOCK_BYTES = 4 * 2**20  # of text that is parsed at a time, which limits a row's length


class Batch(NamedTuple):
    rows: Ints
    columns: list[pa.Array]


class Table(NamedTuple):
    file: str
    names: list[str]  # 1, 2, 3... where there is no header
    batches: Callable[[], Iterator[Batch]]
    has_header: bool = True
    delimiter: str = ""
    metadata: dict[str, Any] | None = None  # what `sageserve dump` recorded


@contextmanager
def translate_read_errors(file: Path | str) -> Iterator[None]:
    """Convert a parser's error to an `InvalidInputError` that names the file."""
    try:
        yield
    except UnicodeDecodeError:
        raise InvalidInputError(f"{file} is not UTF-8 text. Save it as CSV UTF-8, or as Parquet.") from None
    except (pa.ArrowException, duckdb.Error, OSError, EOFError, zlib.error) as error:
        cause = str(error).splitlines()[0][:300].rstrip(".")
        raise InvalidInputError(f"{file} cannot be read: {cause}.") from None


def open_bytes(path: Path) -> pa.NativeFile:
    path = get_readable_path(path)
    return pa.input_stream(path, "gzip" if path.suffix.lower() == ".gz" else None)
