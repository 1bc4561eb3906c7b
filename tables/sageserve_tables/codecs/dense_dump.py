"""The dump of a dense graph: a node table and an edge table, which any tool can read."""

from collections.abc import Callable, Collection, Iterator
from typing import Any

import numpy as np
import pyarrow as pa

from sageserve_graph_store.block_kinds import find_block_kinds
from sageserve_graph_store.net_changes import NetChanges
from sageserve_graph_store.reader import read_edges, read_features
from sageserve_graph_store.store import GraphStore
from sageserve_tables.codecs.dump_layout import read_id_column, to_batches
from sageserve_tables.writing import create_vector_batch, create_vector_schema

_UNWEIGHTED_EDGES = pa.schema([("source", pa.string()), ("target", pa.string())])
_WEIGHTED_EDGES = _UNWEIGHTED_EDGES.append(pa.field("weight", pa.float32()))


class DenseDumpLayout:
    node_file = "nodes.parquet"
    edge_file = "edges.parquet"

    def __init__(self, store: GraphStore) -> None:
        self._store = store
        self.changes = NetChanges(store)
        header = store.read_header()
        self.node_schema = create_vector_schema("features", header.feature_width)
        self.metadata: dict[str, Any] = {
            "directed": header.directed,
            "feature_names": header.feature_names,
            "kinds": find_block_kinds(store, header),
        }

    @property
    def edge_schema(self) -> pa.Schema:
        """It gains the weight column if the graph gets its first weight during the dump."""
        return _WEIGHTED_EDGES if self.changes.head.weighted else _UNWEIGHTED_EDGES

    def read_nodes(self, ids: list[bytes]) -> Iterator[tuple[list[bytes], pa.RecordBatch]]:
        for page, features in read_features(self._store, ids):
            yield page, create_vector_batch(self.node_schema, page, features)

    def read_edges(self, ids: Collection[bytes], progress: Callable[[int], object]) -> Iterator[pa.RecordBatch]:
        return (pa.record_batch(list(page), _WEIGHTED_EDGES) for page in read_edges(self._store, ids, progress))

    def drop_changed_edges(self, batch: pa.RecordBatch) -> pa.RecordBatch:
        if "weight" not in batch.column_names:
            batch = batch.append_column("weight", pa.array(np.ones(len(batch), np.float32)))
        pairs = zip(read_id_column(batch, "source"), read_id_column(batch, "target"))
        return batch.filter([not self.changes.has_edge_change(*pair) for pair in pairs])

    def list_upserted_nodes(self) -> list[pa.RecordBatch]:
        nodes = self.changes.nodes
        return [create_vector_batch(self.node_schema, list(nodes), np.stack(list(nodes.values())))] if nodes else []

    def list_upserted_edges(self) -> list[pa.RecordBatch]:
        return to_batches(self.changes.edges(), _WEIGHTED_EDGES)
