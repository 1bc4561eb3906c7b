"""An open-addressing hash set of pairs of 32-bit integers, not both 0. Parallel arrays hold each pair's values."""

import numpy as np

from sageserve_kernels.arrays import Ints
from sageserve_kernels.jit import allocating_helper, inlined


@allocating_helper
def create_pair_table(max_pair_count: int) -> Ints:
    size = 16
    while size < max_pair_count + max_pair_count // 2:
        size *= 2
    return np.zeros(size, np.int64)


@inlined
def find_pair(keys: Ints, scope: int, node: int) -> int:
    """Return the index of the pair in `keys`, or of the empty entry where it belongs."""
    key = pack_pair(scope, node)
    index = hash_pair(keys, scope, node)
    while keys[index] != 0 and keys[index] != key:
        index = (index + 1) & (len(keys) - 1)
    return index


@inlined
def hash_pair(keys: Ints, scope: int, node: int) -> int:
    return (pack_pair(scope, node) * 0x2545F4914F6CDD1D >> 36) & (len(keys) - 1)


@inlined
def pack_pair(scope: int, node: int) -> int:
    return scope << 32 | node
