"""The interface through which staging reads a graph."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np
import pyarrow.compute as pc

from sageserve_graph_store.clock import ClockState
from sageserve_graph_store.header import GraphHeader
from sageserve_graph_store.schema import Schema
from sageserve_tables.options import DataOptions
from sageserve_tables.readers.chunks import EdgeChunk, NodeChunk, create_row_error
from sageserve_tables.summary import Summary


class ProvidedFields(NamedTuple):
    """The fields of one kind that the data has. An update leaves the other fields of a stored node unchanged."""

    columns: set[int]
    key_relations: set[int]


class GraphSource(ABC):
    schema: Schema  # relations can be added until `read_chunks` is exhausted
    first_edge_file = ""  # if set, data that has neither nodes nor edges is an error
    has_labels = False  # whether a node table has a label column, where a task could apply instead
    clock_state: ClockState | None = None  # a dump records it; otherwise it follows from the times

    def __init__(self, options: DataOptions) -> None:
        self.options = options
        self.summary = Summary()
        # The kinds whose ids are row numbers, each with its file.
        self.numbered_kinds: dict[str, str] = {}

    @abstractmethod
    def read_chunks(self) -> Iterator[NodeChunk | EdgeChunk]:
        """Yield rows with valid values and complete ids. Call it only once."""

    def infer_repeats(self, has_repeats: Callable[[int], bool]) -> None:  # noqa: B027
        """Complete `schema` after `read_chunks`. `has_repeats` says whether a relation's pairs recur over time."""

    def create_header(self) -> GraphHeader:
        """Return the header of a new graph for this data."""
        return GraphHeader(self.schema)

    def get_content_digest(self) -> str:
        """Return a digest of the rows of `numbered_kinds` that have been read."""
        return ""

    def list_provided_fields(self) -> list[ProvidedFields]:
        """Return the fields for each kind of `schema`."""
        return [
            ProvidedFields(set(range(len(kind.columns))), set(self.schema.list_key_relations(kind.name)))
            for kind in self.schema.kinds
        ]

    def _drop_blank_endpoints(self, chunk: EdgeChunk) -> EdgeChunk:
        """An edge with a blank source or target counts as dangling."""
        is_blank = pc.or_(pc.equal(chunk.sources, ""), pc.equal(chunk.targets, "")).to_numpy(zero_copy_only=False)
        if not is_blank.any():
            return chunk
        if not self.options.drop_dangling:
            cause = "an id is empty. Fill it in, or pass `drop_dangling` to leave such edges out."
            raise create_row_error(chunk.file, chunk.rows[is_blank.argmax()], cause)
        self.summary.dangling_edges += int(is_blank.sum())
        return chunk.take(np.flatnonzero(~is_blank))
