"""Choosing the weights with which the parts of a head are blended."""

from collections.abc import Callable, Sequence
from itertools import product

import numpy as np

from sageserve_kernels.arrays import Floats

_GRID_STEPS = 10
_BLOCK_COUNT = 16
_RESAMPLE_COUNT = 256
_MIN_WEIGHT = 0.1  # a part with less is dropped


def choose_blend_weights(logits: Sequence[Floats], compute_row_losses: Callable[[Floats], np.ndarray]) -> np.ndarray:
    """Return a weight for each part's (row_count, label_count) `logits`. The rows are in order of time.

    The best weights on a few rows are noisy, so this averages those of resamples. Blocks of consecutive rows are
    resampled whole, since the errors of one period are correlated.
    """
    grid = np.array([each for each in product(range(_GRID_STEPS + 1), repeat=len(logits)) if sum(each) == _GRID_STEPS])
    grid = grid[::-1] / _GRID_STEPS  # on a tie, the first part wins
    stacked, row_count = np.stack(logits, axis=-1), len(logits[0])
    blocks = np.arange(row_count) * _BLOCK_COUNT // row_count
    losses = [np.bincount(blocks, compute_row_losses(stacked @ np.float32(each)), _BLOCK_COUNT) for each in grid]
    block_weights = np.random.default_rng(0).exponential(size=(_BLOCK_COUNT, _RESAMPLE_COUNT))
    weights = grid[(losses @ block_weights).argmin(axis=0)].mean(axis=0)
    weights[weights < _MIN_WEIGHT] = 0
    return np.asarray(weights / weights.sum())
