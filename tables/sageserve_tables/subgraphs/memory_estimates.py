"""Estimates of the memory that training on a graph takes."""

from statistics import fmean

from sageserve.errors import InvalidInputError
from sageserve_graph_store.header import GraphHeader
from sageserve_graph_store.store import GraphStore, Query
from sageserve_kernels.system_memory import get_memory_limit

LIBRARY_BYTES = 1300 * 10**6  # TensorFlow, the other libraries, and the tensors of one step
AGGREGATE_BYTES = 4096  # for one example: about 500 float32 aggregates, and a copy while a head is fitted
_DEFAULT_SHARE = 0.75  # of the process's memory limit
_MAX_DEFAULT_WORKER_BYTES = 4 * 10**9  # of a worker in a cluster, whose node may be shared
_MIN_DEFAULT_BUDGET_BYTES = 200 * 10**6
_COPIES_OF_VALUES = 3  # as they are read, as one array, and scaled
_NODE_BYTES = 300
_DENSE_EDGE_BYTES = 80
_RECORD_EDGE_BYTES = 700  # with its history
_NARROW_INPUT_BYTES = 4 * 256  # up to 32 features are expanded to at most 256 inputs


def compute_graph_budget(memory: int | None) -> int:
    """Return how many of `memory` bytes remain for the graph."""
    if memory is None:
        return max(_MIN_DEFAULT_BUDGET_BYTES, int(_DEFAULT_SHARE * get_memory_limit()) - LIBRARY_BYTES)
    if memory <= LIBRARY_BYTES:
        raise InvalidInputError(f"`memory` must be more than the {LIBRARY_BYTES / 1e9:g} GB that the libraries take.")
    return memory - LIBRARY_BYTES


def compute_default_worker_memory() -> int:
    return min(_MAX_DEFAULT_WORKER_BYTES, LIBRARY_BYTES + compute_graph_budget(None))


def estimate_graph_bytes(header: GraphHeader, node_count: int, value_bytes: float, edge_count: int) -> int:
    """`value_bytes` is the total size of the nodes' features or records."""
    input_bytes = _NARROW_INPUT_BYTES if 0 < header.feature_width <= 32 else 0
    edge_bytes = _DENSE_EDGE_BYTES if header.schema.is_dense else _RECORD_EDGE_BYTES
    return int(node_count * (_NODE_BYTES + input_bytes) + _COPIES_OF_VALUES * value_bytes + edge_count * edge_bytes)


def estimate_store_bytes(store: GraphStore) -> int:
    header = store.read_header()
    node_count = store.ensure_applied().node_count
    sample = store.read(Query(features=next(store.scan(), []))).features
    mean_value_bytes = fmean([len(value or b"") for value in sample] or [0])
    edge_count = store.count_half_edges() // (1 if header.directed else 2)
    return estimate_graph_bytes(header, node_count, node_count * mean_value_bytes, edge_count)
