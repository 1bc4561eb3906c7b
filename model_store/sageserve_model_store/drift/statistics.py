"""Statistics of counts: the population stability index, and the quantiles of a sketch."""

from collections.abc import Sequence

import numpy as np

from sageserve_kernels.arrays import Doubles, Ints
from sageserve_model_store.drift.histograms import Counts


def compute_drift(recent: Counts, training: Counts, histogram_columns: Ints) -> Doubles:
    """Return each column's population stability index, `sum((p - q) * ln(p / q))`, less its value by chance.

    Missing cells are one more bin. A column with several histograms gets their mean.
    """
    shares = np.array([_compute_bin_shares(counts, histogram_columns) for counts in (recent, training)])
    sizes = np.array([recent.sample_size, training.sample_size])[:, None, None]
    pooled = shares.mean(axis=0)
    bin_counts = np.count_nonzero(pooled, axis=1, keepdims=True)
    # One more row for each bin, distributed as the pooled shares, keeps the logarithm of an empty bin finite.
    p, q = np.where(pooled > 0, (sizes * shares + bin_counts * pooled) / (sizes + bin_counts), 1)
    by_chance = (bin_counts[:, 0] - 1) * (1 / sizes).sum()
    indices = np.maximum(((p - q) * np.log(p / q)).sum(axis=1) - by_chance, 0)
    return np.bincount(histogram_columns, indices) / np.bincount(histogram_columns)


def estimate_quantiles(sketch: Doubles, levels: Sequence[float]) -> Doubles:
    """Each estimate is the mean of the bucket that holds the quantile."""
    counts, sums = sketch[:, sketch[0] > 0]
    indices = counts.cumsum().searchsorted(np.array(levels) * counts.sum())
    return np.asarray(sums[indices] / counts[indices])


def _compute_bin_shares(counts: Counts, histogram_columns: Ints) -> Doubles:
    """Return (histogram_count, bin_count + 2). The last two are for a column with no tokens, and missing cells."""
    missing = (counts.missing / counts.rows)[histogram_columns, None]
    totals = counts.histograms.sum(axis=1, keepdims=True)
    present = np.hstack([counts.histograms / np.where(totals > 0, totals, 1), totals == 0])
    return np.hstack([present * np.maximum(1 - missing, 0), missing])
