"""Bins that are fitted on training rows, and the counts of any rows in them."""

from typing import NamedTuple

import numpy as np

from sageserve_kernels.arrays import Doubles, Floats, Hashes, Ints
from sageserve_model_store.drift.values import Values

BIN_COUNT = 20
_FREQUENT_TOKEN_COUNT = 14  # each has a bin. Other tokens share the remaining bins, by their hashes.
_DECILES = np.arange(1, 10) / 10
_MIN_TIE_SHARE = 0.05  # a decile with this share of the rows is separated from the values below it too
# A sketch has logarithmic buckets, each 2% wider than the last, for both signs and magnitudes from 1e-9 to 1e8.
_SKETCH_BUCKET_COUNT, _SKETCH_STEP, _SKETCH_UNIT = 4096, 0.02, 1e-9


class Bins(NamedTuple):
    edges: Doubles  # (number_count, BIN_COUNT - 1): the bins' inclusive upper bounds, padded with infinity
    ranges: Doubles  # (2, number_count): the minimum and the maximum
    frequent_tokens: Hashes  # (token_column_count, _FREQUENT_TOKEN_COUNT), padded with 0


class Counts(NamedTuple):
    """Weighted counts for C columns. Those of different rows add up, field by field."""

    rows: Doubles  # (1,)
    squared_weights: Doubles  # (1,): summed over the rows
    missing: Doubles  # (C,) cells
    checked: Doubles  # (C,) numbers and tokens that could be found unseen
    unseen: Doubles  # (C,) numbers outside the range, and tokens outside the vocabulary
    histograms: Doubles  # (number_count + token_column_count, BIN_COUNT); zeros without bins
    sketch: Doubles  # for scores, (2, _SKETCH_BUCKET_COUNT): each bucket's count and sum. Otherwise (2, 0).

    def scale(self, factor: float) -> Counts:
        """Return the counts with every row's weight multiplied by `factor`."""
        return Counts(*(field * factor for field in self))._replace(squared_weights=self.squared_weights * factor**2)

    def add(self, other: Counts) -> Counts:
        return Counts(*(own + added for own, added in zip(self, other)))

    @property
    def sample_size(self) -> float:
        """Kish's effective sample size. It is capped by the total weight, so it falls as the weights decay."""
        rows, squared_weights = self.rows.item(), self.squared_weights.item()
        return min(rows, rows**2 / squared_weights) if squared_weights else 0.0


def fit_bins(values: Values) -> Bins:
    number_count = values.numbers.shape[1]
    edges = np.full((number_count, BIN_COUNT - 1), np.inf)
    ranges = np.array([[-np.inf], [np.inf]]).repeat(number_count, axis=1)
    for index, column in enumerate(values.numbers.T):
        if len(present := np.sort(column[~np.isnan(column)]).astype(np.float64)):
            deciles = np.unique(present[(_DECILES * (len(present) - 1)).astype(np.int64)])
            tie_counts = present.searchsorted(deciles, "right") - present.searchsorted(deciles)
            tied = deciles[tie_counts >= _MIN_TIE_SHARE * len(present)]
            own_edges = np.sort(np.append(deciles, tied - np.maximum(1e-9 * np.abs(tied), 1e-60)))
            edges[index, : len(own_edges)], ranges[:, index] = own_edges, present[[0, -1]]
    frequent_tokens = np.zeros((len(values.token_columns), _FREQUENT_TOKEN_COUNT), np.uint64)
    for source, row in enumerate(frequent_tokens):
        tokens, counts = np.unique(values.tokens[values.token_sources == source], return_counts=True)
        selected = tokens[np.argsort(-counts, kind="stable")[:_FREQUENT_TOKEN_COUNT]]
        row[: len(selected)] = selected
    return Bins(edges, ranges, frequent_tokens)


def count_values(values: Values, bins: Bins | None, is_scores: bool) -> Counts:
    """Count each row with the weight 1."""
    row_count, column_count = values.is_missing.shape
    token_columns = values.token_columns[values.token_sources]
    checked = _sum_by_column(token_columns, None, column_count)
    unseen = _sum_by_column(token_columns, values.is_token_unseen, column_count)
    histograms = np.zeros((len(values.number_columns) + len(values.token_columns), BIN_COUNT))
    if bins:
        numbers = np.ascontiguousarray(values.numbers, np.float64)
        number_histograms = _count_numbers(numbers, bins.edges)
        is_outside = (numbers < bins.ranges[0]) | (numbers > bins.ranges[1])
        checked += _sum_by_column(values.number_columns, number_histograms.sum(axis=1), column_count)
        unseen += _sum_by_column(values.number_columns, is_outside.sum(axis=0), column_count)
        histograms[:] = np.concatenate([number_histograms, _count_tokens(values, bins.frequent_tokens)])
    sketch = _build_sketch(values.numbers[:, 0]) if is_scores else np.zeros((2, 0))
    rows = np.array([row_count], np.float64)
    return Counts(rows, rows, values.is_missing.sum(axis=0, dtype=np.float64), checked, unseen, histograms, sketch)


def _sum_by_column(columns: Ints, amounts: np.ndarray | None, column_count: int) -> Doubles:
    return np.bincount(columns, amounts, column_count).astype(np.float64)


def _count_numbers(numbers: Doubles, edges: Doubles) -> Doubles:
    """Return (number_count, BIN_COUNT). NaN is in no bin."""
    counts_above = np.zeros((BIN_COUNT + 1, numbers.shape[1]))
    counts_above[0] = (~np.isnan(numbers)).sum(axis=0)
    for index, bounds in enumerate(np.ascontiguousarray(edges.T), 1):
        if np.isfinite(bounds).any():
            counts_above[index] = (numbers > bounds).sum(axis=0)
    return (counts_above[:-1] - counts_above[1:]).T


def _count_tokens(values: Values, frequent_tokens: Hashes) -> Ints:
    """Return (token_column_count, BIN_COUNT)."""
    indices = _FREQUENT_TOKEN_COUNT + (values.tokens % np.uint64(BIN_COUNT - _FREQUENT_TOKEN_COUNT)).astype(np.int64)
    for index, frequent in enumerate(frequent_tokens.T):
        indices[values.tokens == frequent[values.token_sources]] = index
    counts = np.bincount(values.token_sources * BIN_COUNT + indices, minlength=len(frequent_tokens) * BIN_COUNT)
    return counts.reshape(-1, BIN_COUNT)


def _build_sketch(scores: Floats) -> Doubles:
    buckets = np.arcsinh(scores.astype(np.float64) / _SKETCH_UNIT) / _SKETCH_STEP + _SKETCH_BUCKET_COUNT // 2
    indices = buckets.clip(0, _SKETCH_BUCKET_COUNT - 1).astype(np.int64)
    return np.array([np.bincount(indices, weights, _SKETCH_BUCKET_COUNT) for weights in (None, scores)], np.float64)
