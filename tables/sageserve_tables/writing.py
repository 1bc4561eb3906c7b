"""Writing vectors and tables. A file gets its final name only when it is complete."""

import json
from collections.abc import Callable, Iterable
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv
import pyarrow.parquet as pq

from sageserve.errors import InvalidInputError
from sageserve_kernels.arrays import Floats
from sageserve_kernels.atomic_files import write_atomically
from sageserve_kernels.locations import Location
from sageserve_tables.readers.table_files import METADATA_KEY

_BYTES_PER_ROW_GROUP = 32 * 2**20
Pages = Iterable[tuple[list[bytes], Floats]]


def write_vectors(path: Location, pages: Pages, metadata: Callable[[], dict[str, Any]]) -> int:
    """Write Parquet, or a .npy file with a .ids.json beside it. `metadata` is called after the last page."""
    if path.suffix.lower() not in (".parquet", ".npy"):
        raise InvalidInputError(f"{path} must end in .parquet or .npy.")
    first = next(pages := iter(pages))
    pages = chain([first], pages)
    dimension = first[1].shape[1]
    with write_atomically(path) as temporary_path:
        if path.suffix.lower() == ".parquet":
            schema = create_vector_schema("embedding", dimension)
            return write_parquet(
                temporary_path, schema, (create_vector_batch(schema, *page) for page in pages), metadata
            )
        with (
            write_atomically(path.with_suffix(".ids.json")) as ids_path,
            temporary_path.open("wb") as file,
            ids_path.open("w") as ids_file,
        ):
            count = 0
            header = {"descr": "<f4", "fortran_order": False, "shape": (count, dimension)}
            np.lib.format.write_array_header_1_0(file, header)  # its padding lets the count grow
            ids_file.write('{"ids": [')
            for ids, vectors in pages:
                file.write(vectors.tobytes())
                ids_file.write((", " if count and ids else "") + json.dumps([node.decode() for node in ids])[1:-1])
                count += len(ids)
            file.seek(0)
            np.lib.format.write_array_header_1_0(file, header | {"shape": (count, dimension)})
            ids_file.write("], " + json.dumps(metadata())[1:] + "\n")
            path.unlink(missing_ok=True)  # or a crash could leave old vectors beside the new ids
        return count


def require_table_suffix(path: Location) -> None:
    if path.suffix.lower() not in (".parquet", ".pq", ".csv"):
        raise InvalidInputError(f"{path} must end in .parquet or .csv.")


def write_table(path: Location, table: pa.Table) -> None:
    """Write Parquet or CSV, according to the suffix."""
    require_table_suffix(path)
    with write_atomically(path) as temporary_path:
        if path.suffix.lower() == ".csv":
            pyarrow.csv.write_csv(_to_csv_table(table), temporary_path)
        else:
            pq.write_table(table, temporary_path)


def write_batches(
    path: Location, schema: pa.Schema, batches: Iterable[pa.RecordBatch], metadata: Callable[[], dict[str, Any]]
) -> int:
    """Like `write_table`, in bounded memory. Return the number of rows. A CSV file has no `metadata`."""
    require_table_suffix(path)
    with write_atomically(path) as temporary_path:
        if path.suffix.lower() != ".csv":
            return write_parquet(temporary_path, schema, batches, metadata)
        row_count = 0
        with pyarrow.csv.CSVWriter(temporary_path, _to_csv_table(schema.empty_table()).schema) as writer:
            for batch in batches:
                writer.write(_to_csv_table(batch))
                row_count += len(batch)
        return row_count


def _to_csv_table(table: pa.Table | pa.RecordBatch) -> pa.Table:
    return pa.table(list(map(_to_csv_column, table.columns)), table.column_names)


def _to_csv_column(column: pa.ChunkedArray) -> pa.ChunkedArray:
    """Join lists with semicolons, and put an apostrophe before text that a spreadsheet would run as a formula."""
    if pa.types.is_list(column.type):
        column = pc.binary_join(column.cast(pa.list_(pa.string())), ";")
    if not pa.types.is_string(column.type):
        return column
    is_number = pc.match_substring_regex(column, r"^[-+]\d+(\.\d+)?$")
    return pc.if_else(is_number, column, pc.replace_substring_regex(column, r"^([-+=@\t\r])", r"'\1"))


def create_vector_schema(column: str, width: int) -> pa.Schema:
    return pa.schema([("id", pa.string()), (column, pa.list_(pa.field("element", pa.float32(), False), width))])


def create_vector_batch(schema: pa.Schema, ids: list[bytes], vectors: Floats) -> pa.RecordBatch:
    column = pa.FixedSizeListArray.from_arrays(vectors.ravel(), type=schema[1].type)
    return pa.record_batch([pa.array(ids, pa.string()), column], schema)


def write_parquet(
    path: Path, schema: pa.Schema, batches: Iterable[pa.RecordBatch], metadata: Callable[[], dict[str, Any]]
) -> int:
    count = 0
    size = 0
    pending = []
    # With no Arrow schema stored, readers take the metadata from the footer, which is written last.
    with pq.ParquetWriter(path, schema, use_dictionary=False, write_statistics=False, store_schema=False) as writer:
        for batch in batches:
            count += len(batch)
            size += batch.nbytes
            pending.append(batch)
            if size > _BYTES_PER_ROW_GROUP:
                writer.write_table(pa.Table.from_batches(pending))
                size = 0
                pending = []
        writer.write_table(pa.Table.from_batches(pending, schema))
        writer.add_key_value_metadata({METADATA_KEY: json.dumps(metadata())})
    return count
