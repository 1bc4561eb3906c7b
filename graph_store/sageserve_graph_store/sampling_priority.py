"""The sampling rule, which is part of the stored format.

The end of an edge at which `owner` draws from `neighbor` has the priority -ln(r) / weight, where r
is a hash of the two ids, uniform in (0, 1). A node's sample of size S is its S smallest priorities:
a weighted sample without replacement that does not depend on the order of insertion.

A priority is kept as its score: the leading 52 bits of its float64, which sort the same way. Redis
stores such integers compactly, and they are precise enough to give back the float32 weight exactly.
"""

import math

import numpy as np

from sageserve_graph_store.timestamps import NO_TIME
from sageserve_kernels.arrays import Floats, Hashes, Ints
from sageserve_kernels.jit import inlined, kernel

SAMPLING_RULE = "siphash13-splitmix64-exponential"
NO_SCORE = 2**62  # above every real score
_DROPPED_BITS = 11
_MAX_LOG_WEIGHT = 14.0


@inlined
def mix(word: np.uint64) -> np.uint64:
    """The SplitMix64 finaliser."""
    word = (word ^ (word >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    word = (word ^ (word >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return word ^ (word >> np.uint64(31))


@inlined
def to_exponential(word: np.uint64) -> float:
    """-ln(r), where r is the word's leading 52 bits as a fraction."""
    return float(-np.log((np.float64(np.int64(word >> np.uint64(12))) + 0.5) / 2.0**52))


@inlined
def encode_score(drawn: float, weight: float | np.float32) -> int:
    return int(np.float64(drawn / np.float64(weight)).view(np.int64) >> _DROPPED_BITS)


@inlined
def draw(owner: np.uint64, neighbor: np.uint64) -> float:
    """Return the priority of a half-edge whose weight is 1."""
    return to_exponential(mix(mix(owner) + neighbor))


@inlined
def score(owner: np.uint64, neighbor: np.uint64, weight: float | np.float32) -> int:
    return encode_score(draw(owner, neighbor), weight)


@inlined
def comes_after(score: int, id_hash: np.uint64, other_score: int, other_hash: np.uint64) -> bool:
    """The order of a sample: by score, and then by the hash of the neighbour's id."""
    return bool(score > other_score or (score == other_score and id_hash > other_hash))


@inlined
def decode_priority(end_score: int) -> float:
    return float(np.int64(end_score << _DROPPED_BITS).view(np.float64))


@kernel
def compute_scores(owners: Hashes, neighbors: Hashes, weights: Floats) -> Ints:
    result = np.empty(len(owners), np.int64)
    for end in range(len(owners)):
        result[end] = score(owners[end], neighbors[end], weights[end])
    return result


def decode_weights(owners: Hashes, neighbors: Hashes, stored: Ints) -> Floats:
    unweighted = compute_scores(owners, neighbors, np.ones(len(owners), np.float32))
    ratio = (unweighted << _DROPPED_BITS).view(np.float64) / (stored << _DROPPED_BITS).view(np.float64)
    return ratio.astype(np.float32)


@inlined
def _compute_sampling_offset(owner: np.uint64, neighbor: np.uint64, half_life: int) -> int:
    """Return `half_life * log2(-ln(r))`, in microseconds. With it, an edge's odds halve with each half-life of age."""
    if not half_life:
        return 0
    return int(np.int64(half_life * np.log2(draw(owner, neighbor))))


@inlined
def _compute_weight_offset(weight: np.float32, half_life: int) -> int:
    """Return `half_life * log2(weight)`, in microseconds: twice the weight counts as one half-life newer."""
    if not half_life or weight == 1:
        return 0
    log_weight = min(max(math.log(np.float64(weight)), -_MAX_LOG_WEIGHT), _MAX_LOG_WEIGHT)
    return int(np.int64(half_life * log_weight / math.log(2)))


@inlined
def compute_edge_score(owner: np.uint64, neighbor: np.uint64, weight: np.float32, time: int, half_life: int) -> int:
    """`time` is NO_TIME in a relation with no times. It and `half_life` are in microseconds."""
    if time == NO_TIME:
        return score(owner, neighbor, weight)
    return _compute_sampling_offset(owner, neighbor, half_life) - time - _compute_weight_offset(weight, half_life)


@inlined
def decode_score(edge_score: int, owner: np.uint64, neighbor: np.uint64, timed: bool, half_life: int) -> float:
    """Return what a model sees of a sampled edge: its time plus its weight's offset, or else its priority."""
    if timed:
        return float(_compute_sampling_offset(owner, neighbor, half_life) - edge_score)
    return decode_priority(edge_score)


@kernel
def compute_edge_scores(owners: Hashes, neighbors: Hashes, weights: Floats, times: Ints, half_life: int) -> Ints:
    """Apply `compute_edge_score` to arrays of one length."""
    result = np.empty(len(owners), np.int64)
    for index in range(len(owners)):
        result[index] = compute_edge_score(owners[index], neighbors[index], weights[index], times[index], half_life)
    return result


@kernel
def decode_scores(scores: Ints, owners: Hashes, neighbors: Hashes, times: Ints, half_life: int) -> np.ndarray:
    """Apply `decode_score` to arrays of one length, and return float64 values."""
    result = np.empty(len(scores), np.float64)
    for index in range(len(scores)):
        result[index] = decode_score(scores[index], owners[index], neighbors[index], times[index] != NO_TIME, half_life)
    return result


@inlined
def sort_by(keys: Ints, companions: np.ndarray, count: int) -> None:
    """Sorts the first `count` keys, and their companions with them.

    A Shell sort, because Numba's own argsort would add seconds to every first start.
    """
    gap = count
    while gap > 1:
        gap = max(1, gap * 5 // 11)
        for last in range(gap, count):
            key = keys[last]
            companion = companions[last]
            index = last
            while index >= gap and keys[index - gap] > key:
                keys[index], companions[index] = keys[index - gap], companions[index - gap]
                index -= gap
            keys[index], companions[index] = key, companion


@inlined
def insert_by_score(
    members: np.ndarray, scores: Ints, length: int, capacity: int, member: int, score: int
) -> tuple[int, int]:
    """Insert into the `capacity` lowest scores, in order. Return the new length, and the member's index."""
    index = length
    while index > 0 and scores[index - 1] > score:
        if index < capacity:
            members[index], scores[index] = members[index - 1], scores[index - 1]
        index -= 1
    if index < capacity:
        members[index], scores[index] = member, score
    return min(length + 1, capacity), index
