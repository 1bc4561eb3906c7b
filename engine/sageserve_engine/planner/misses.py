"""What planning lacks. Kernels append to one preallocated list and go on, so that one read supplies many misses."""

import numpy as np

from sageserve_kernels.arrays import Records
from sageserve_kernels.jit import inlined

MISSING_SAMPLE, MISSING_RECORD, MISSING_PAGE = range(3)
MISS = np.dtype(
    [
        # The range of scores that a page needs.
        ("lowest_score", "i8"),
        ("highest_score", "i8"),
        ("node", "i4"),  # in the first element, the number of misses that follow
        ("depth", "i4"),
        ("scope", "i4"),
        ("side", "i2"),
        ("type", "i2"),
    ]
)
_CAPACITY = 2**17


def create_miss_list() -> Records:
    return np.zeros(_CAPACITY, MISS)


@inlined
def add_miss(misses: Records, miss_type: int, node: int, depth: int) -> Records:
    """Return the new element. A full list overwrites its last, which the next attempt finds again."""
    misses[0].node = min(misses[0].node + 1, len(misses) - 1)
    miss = misses[misses[0].node]
    miss.type, miss.node, miss.depth = miss_type, node, depth
    return miss
