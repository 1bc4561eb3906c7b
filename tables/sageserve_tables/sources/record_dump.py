"""The dump of a graph that is stored as records. The dump of a dense graph is read as ordinary tables."""

import json
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from sageserve.errors import InvalidInputError
from sageserve_graph_store import records
from sageserve_graph_store.clock import ClockState
from sageserve_graph_store.schema import Schema
from sageserve_kernels.arrays import Ints
from sageserve_tables.codecs.record_dump import LINKS_FILE, RECORDS_FILE
from sageserve_tables.options import DataOptions
from sageserve_tables.readers.chunks import EdgeChunk, NodeChunk
from sageserve_tables.readers.table import translate_read_errors
from sageserve_tables.readers.table_files import METADATA_KEY, estimate_batch_size
from sageserve_tables.sources.base import GraphSource


class RecordDumpSource(GraphSource):
    def __init__(self, directory: Path, options: DataOptions, known: Schema | None) -> None:
        """`known` is the schema of the stored graph or the model, which the dump must match."""
        super().__init__(options)
        self._directory = directory
        with translate_read_errors(path := directory / RECORDS_FILE):
            metadata = json.loads(pq.read_metadata(path).metadata[METADATA_KEY])
            schema = Schema.from_json(metadata["schema"])
            self.clock_state = ClockState(*metadata["clock"]) if "clock" in metadata else None
        if known and _drop_time_declarations(known) != _drop_time_declarations(schema):
            raise InvalidInputError("This dump has another schema than the stored graph. Load it with `replace`.")
        self.schema = known or schema

    def read_chunks(self) -> Iterator[NodeChunk | EdgeChunk]:
        for file, rows, (ids, record_column) in self._read_file(RECORDS_FILE):
            stored = record_column.to_pylist()
            times, kinds = records.decode_headers(stored)
            yield NodeChunk(
                file, rows, ids, [record[records.HEAD.size :] for record in stored], kinds=kinds, times=times
            )
        for file, rows, (relations, sources, targets, weights, edge_times) in self._read_file(LINKS_FILE):
            yield EdgeChunk(
                file, rows, sources, targets, weights.to_numpy(), edge_times.to_numpy(), relations=relations.to_numpy()
            )

    def _read_file(self, name: str) -> Iterator[tuple[str, Ints, list[pa.Array]]]:
        """Yield the path, the row numbers and the columns of each batch."""
        path = self._directory / name
        row_count = 0
        with translate_read_errors(path), pq.ParquetFile(path) as file:
            for batch in file.iter_batches(estimate_batch_size(file)):
                yield str(path), row_count + np.arange(1, len(batch) + 1), batch.columns
                row_count += len(batch)


def _drop_time_declarations(schema: Schema) -> Schema:
    """Return the schema without its declarations about untimed tables, which no stored data depends on."""
    return replace(
        schema,
        kinds=tuple(replace(kind, date_column="", declared_untimed=False) for kind in schema.kinds),
        relations=tuple(replace(each, date_column="", declared_untimed=False) for each in schema.relations),
    )
