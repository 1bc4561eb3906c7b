"""A graph's edges as arrays, with each node's neighbours in priority order."""

from typing import NamedTuple

import numpy as np

from sageserve_graph_store import sampling_priority
from sageserve_kernels.arrays import Floats, Hashes, Ints, compute_offsets
from sageserve_kernels.jit import kernel


class Adjacency(NamedTuple):
    """Node i draws from `neighbors[offsets[i]:offsets[i + 1]]`."""

    offsets: Ints
    neighbors: np.ndarray  # int32
    weights: Floats  # empty where all are 1


def build_adjacency(edges: np.ndarray, weights: Floats | None, directed: bool, hashes: Hashes) -> Adjacency:
    """`edges` are int32 rows of (source, target), and `hashes` are those of the nodes' ids."""
    owners = edges[:, 1] if directed else edges.ravel()
    offsets = compute_offsets(np.bincount(owners, minlength=len(hashes)))
    end_weights = np.empty(0 if weights is None else len(owners), np.float32)
    graph = Adjacency(offsets, np.empty(len(owners), np.int32), end_weights)
    _group_by_owner(edges, end_weights if weights is None else weights, directed, graph)
    _sort_by_priority(graph, hashes)
    return graph


@kernel
def _group_by_owner(edges: np.ndarray, weights: Floats, directed: bool, graph: Adjacency) -> None:
    next_free = graph.offsets[:-1].copy()
    for edge in range(len(edges)):
        for side in range(1 if directed else 2):
            owner = edges[edge, 1 - side]
            graph.neighbors[next_free[owner]] = edges[edge, side]
            if len(weights):
                graph.weights[next_free[owner]] = weights[edge]
            next_free[owner] += 1


@kernel
def _sort_by_priority(graph: Adjacency, hashes: Hashes) -> None:
    weighted = len(graph.weights) > 0
    scores = np.empty(len(hashes), np.int64)
    order = np.empty(len(hashes), np.int32)
    neighbors = np.empty(len(hashes), np.int32)
    weights = np.empty(len(hashes), np.float32)
    for owner in range(len(hashes)):
        start = graph.offsets[owner]
        degree = graph.offsets[owner + 1] - start
        for index in range(degree):
            order[index] = index
            neighbors[index] = graph.neighbors[start + index]
            weights[index] = graph.weights[start + index] if weighted else 1
            scores[index] = sampling_priority.score(hashes[owner], hashes[neighbors[index]], weights[index])
        sampling_priority.sort_by(scores, order, degree)
        for index in range(degree):
            graph.neighbors[start + index] = neighbors[order[index]]
            if weighted:
                graph.weights[start + index] = weights[order[index]]
