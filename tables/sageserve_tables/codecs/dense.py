"""A staged dense graph as updates or as bulk-load batches. Nodes come before edges."""

from collections.abc import Iterator

import numpy as np
import pyarrow as pa

from sageserve_graph_store import sampling_priority
from sageserve_graph_store.batches import EdgeBatch, NodeBatch
from sageserve_graph_store.bulk_load import NO_ENDS, NO_NODES, BulkLoadBatch
from sageserve_graph_store.change_log import HalfEdges
from sageserve_graph_store.update import Update
from sageserve_kernels.arrays import Floats
from sageserve_kernels.ids import Ids
from sageserve_tables.codecs import batch_sizes
from sageserve_tables.staging import NODE_ORDER, StagedGraph

_AT_TARGETS = "SELECT target AS node, source AS neighbor, weight FROM edges"
_AT_SOURCES = "SELECT source, target, weight FROM edges"


def generate_updates(staged: StagedGraph) -> Iterator[Update]:
    for ids, features in read_node_pages(staged):
        yield Update(NodeBatch.from_lists(ids, features))
    for edges in read_edge_pages(staged):
        yield Update(upsert_edges=edges, counted=False)


def generate_bulk_batches(staged: StagedGraph) -> Iterator[BulkLoadBatch]:
    for ids, features in read_node_pages(staged):
        yield BulkLoadBatch(ids, np.arange(len(ids)), list(map(bytes, features)), NO_ENDS)
    half_edges = _AT_TARGETS if staged.summary.directed else f"{_AT_TARGETS} UNION ALL {_AT_SOURCES}"
    statement = f"SELECT encode(node), encode(neighbor), coalesce(weight, 1) FROM ({half_edges}) ORDER BY node"
    for batch in staged.database.query(statement, batch_sizes.HALF_EDGES_PER_BULK_BATCH):
        encoded = pa.concat_arrays(batch.columns[:2]).dictionary_encode()
        ids = encoded.dictionary.to_numpy(zero_copy_only=False).tolist()
        weights = batch[2].to_numpy().astype(np.float32)
        nodes, neighbors = encoded.indices.to_numpy().astype(np.int64).reshape(2, -1)
        hashes = Ids.from_list(ids).compute_hashes()
        scores = sampling_priority.compute_scores(hashes[nodes], hashes[neighbors], weights)
        yield BulkLoadBatch(ids, NO_NODES, [], HalfEdges(nodes, neighbors, scores), weighted=bool((weights != 1).any()))


def read_node_pages(staged: StagedGraph, page_size: int | None = None) -> Iterator[tuple[list[bytes], Floats]]:
    """Yield ids and features in the order of the files. By default a page has the size of one update."""
    width = staged.summary.feature_width
    page_size = page_size or min(batch_sizes.ITEMS_PER_UPDATE, 1 + batch_sizes.BYTES_PER_UPDATE // (1 + 4 * width))
    statement = f"SELECT encode(id), value_offset FROM node_rows ORDER BY {NODE_ORDER}"
    for ids, offsets in staged.database.query(statement, page_size):
        yield ids.to_pylist(), staged.database.read_matrix(offsets.to_numpy(), width)


def read_edge_pages(staged: StagedGraph) -> Iterator[EdgeBatch]:
    statement = "SELECT encode(source), encode(target), weight FROM edges ORDER BY source, target"
    for batch in staged.database.query(statement, batch_sizes.ITEMS_PER_UPDATE):
        sources, targets = (column.to_numpy(zero_copy_only=False).tolist() for column in batch.columns[:2])
        yield EdgeBatch(sources, targets, batch[2].to_pylist() if staged.has_weights else ())
