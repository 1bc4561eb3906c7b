"""The kernels of random sampling. Each takes a NumPy generator, so a seed reproduces its result."""

from typing import NamedTuple

import numpy as np

from sageserve_graph_store import sampling_priority
from sageserve_graph_store.adjacency import Adjacency
from sageserve_kernels.arrays import Floats, Ints
from sageserve_kernels.jit import inlined, kernel, prefetch


class Block(NamedTuple):
    """One layer's samples: node i draws from `members[offsets[i]:offsets[i + 1]]`."""

    offsets: Ints
    members: np.ndarray  # int32


@kernel
def sample_neighbors(
    graph: Adjacency, nodes: np.ndarray, fanout: int, self_count: int, rng: np.random.Generator, is_random: bool
) -> Block:
    """Sample up to `fanout` neighbours of each node without replacement, and append the node `self_count` times.

    If `is_random`, the sample and its order are random. Otherwise both follow the server's priorities.
    """
    offsets = np.zeros(len(nodes) + 1, np.int64)
    for index, node in enumerate(nodes):
        offsets[index + 1] = offsets[index] + min(fanout, graph.offsets[node + 1] - graph.offsets[node]) + self_count
    members = np.empty(offsets[-1], np.int32)
    scores = np.empty(fanout, np.int64)
    for index, node in enumerate(nodes):
        start = graph.offsets[node]
        degree = graph.offsets[node + 1] - graph.offsets[node]
        first = offsets[index]
        count = min(fanout, degree)
        if not is_random:
            for position in range(count):
                members[first + position] = position
        elif len(graph.weights):
            length = 0
            sample = members[first:]
            for position in range(degree):  # the server's rule, with a random number in place of the hash
                score = sampling_priority.encode_score(-np.log(1 - rng.random()), graph.weights[start + position])
                length, _ = sampling_priority.insert_by_score(sample, scores, length, count, position, score)
        else:
            _sample_without_replacement(members, first, count, degree, rng)
        for position in range(first, first + count):
            members[position] = graph.neighbors[start + members[position]]
        members[first + count : first + count + self_count] = node
    return Block(offsets, members)


@inlined
def _sample_without_replacement(
    selected: np.ndarray, first: int, count: int, total: int, rng: np.random.Generator
) -> None:
    """Write `count` distinct integers below `total` to `selected[first:]`, shuffled, by Floyd's algorithm."""
    for drawn in range(count):
        upper_bound = total - count + drawn
        candidate = int(rng.random() * (upper_bound + 1))
        for earlier in range(first, first + drawn):
            if selected[earlier] == candidate:
                candidate = upper_bound
        swap_index = first + int(rng.random() * (drawn + 1))
        selected[first + drawn] = selected[swap_index]
        selected[swap_index] = candidate


@kernel
def deduplicate_nodes(nodes: np.ndarray, members: np.ndarray, positions: np.ndarray) -> np.ndarray:
    """Return `nodes` followed by the other distinct members, and rewrite `members` as indices into the result.

    `positions` is scratch space, with a -1 for each node of the graph.
    """
    merged = np.empty(len(nodes) + len(members), np.int32)
    count = len(nodes)
    for index, node in enumerate(nodes):
        positions[node], merged[index] = index, node
    for index, node in enumerate(members):
        if positions[node] < 0:
            positions[node], merged[count] = count, node
            count += 1
        members[index] = positions[node]
    for node in merged[:count]:
        positions[node] = -1
    return merged[:count]


@kernel
def compute_masked_means(
    features: Floats, block: Block, masks: Floats, rng: np.random.Generator, means: Floats
) -> None:
    """Write each sample's mean of `features` (nodes, width) to `means` (samples, width).

    Each row is first multiplied by a slice of the one-dimensional `masks`, at a random offset.
    """
    width = features.shape[1]
    members = block.members
    for index in range(len(means)):
        mean = means[index]
        mean[:] = 0
        weight = np.float32(1 / max(1, block.offsets[index + 1] - block.offsets[index]))
        for position in range(block.offsets[index], block.offsets[index + 1]):
            prefetch_offset = np.int64(members[min(position + 3, len(members) - 1)]) * width
            for column in range(0, width, 16):
                prefetch(features, prefetch_offset + column)
            row = features[members[position]]
            mask = masks[int(rng.random() * (len(masks) - width)) :]
            for column in range(width):
                mean[column] += row[column] * mask[column] * weight


@kernel
def sample_walk_ends(
    graph: Adjacency, starts: np.ndarray, min_steps: int, max_steps: int, rng: np.random.Generator
) -> np.ndarray:
    """Return the end of a random walk from each start, of uniform length. A walk stops at a node with no neighbours."""
    ends = starts.copy()
    for index in range(len(ends)):
        for _ in range(min_steps + int(rng.random() * (max_steps - min_steps + 1))):
            step = sample_neighbors(graph, ends[index : index + 1], 1, 0, rng, True).members
            if len(step):
                ends[index] = step[0]
    return ends
