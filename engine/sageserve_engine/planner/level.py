"""The states that a plan visits at one level."""

from typing import NamedTuple

import numpy as np

from sageserve_kernels.arrays import Flags, Ints

OVERLAID = 2**62  # in place of a stamp: the state belongs to the request, and must not be cached


class Level(NamedTuple):
    """Visit i is to `nodes[i]` as `scopes[i]` sees it."""

    scopes: Ints
    nodes: Ints
    rows: Ints  # where the state tier holds its state, if that is current; else 0
    inserted: Ints  # 1 + the input row of a new node that enters the sample of the state in `rows`; else 0
    cutoffs: Ints  # the score below which a new edge enters its sample, if it has one untimed sample; else NO_SCORE
    offsets: Ints
    # For each visit, its own node and then its samples. One that was known to be current is not expanded, and has none.
    members: np.ndarray
    overlaid: Flags  # whether the overlay changes its samples, or they depend on its view's time
