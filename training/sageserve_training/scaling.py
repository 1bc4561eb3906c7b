"""Fitting the feature scaling, on the training nodes only."""

from itertools import pairwise

import numpy as np

from sageserve_kernels.arrays import Floats, Ints
from sageserve_model_store.scaling import Scaling, create_scaling_weights

_VALUES_PER_PAGE = 2**22
MIN_SPREAD = 1e-12
MIN_WIDE_FEATURES = 100
_MAX_WORD_DENSITY = 0.2  # the mean fraction of a row's values that are not zero
_MAX_NARROW_FEATURES = 32
_MAX_RAMPS_PER_FEATURE = 24
_MAX_RAMPS = 256


def fit_scaling(features: Floats, rows: Ints, allows_ramps: bool = True) -> Scaling:
    """Fit quantile ramps to a narrow table, IDF weights to word counts, and a standardization to anything else."""
    width = features.shape[1]
    pages = _split_into_pages(rows, features.shape[1])
    if allows_ramps and width <= _MAX_NARROW_FEATURES and (ramps := _fit_quantile_ramps(features[rows])):
        return ramps
    mean = np.sum([features[page].sum(axis=0, dtype=np.float64) for page in pages], axis=0) / len(rows)
    spread = np.sqrt(sum(np.square(features[page] - mean).sum(axis=0) for page in pages) / len(rows))
    densities = sum(np.count_nonzero(features[page], axis=0) for page in pages) / len(rows)
    # A constant column has no trained weights, so other values in it must have no effect.
    varies = spread > MIN_SPREAD
    has_only_counts = all(((block := features[page]) == np.clip(np.rint(block), 0, 255)).all() for page in pages)
    if has_only_counts and width >= MIN_WIDE_FEATURES and np.mean(densities) < _MAX_WORD_DENSITY:
        inverse_frequencies = 1 - np.log(densities + 1 / len(rows))
        return Scaling(
            create_scaling_weights(np.arange(width), np.zeros(width), varies * inverse_frequencies),
            "unit_length",
            width,
        )
    return Scaling(
        create_scaling_weights(np.arange(width), mean, varies / np.maximum(spread, MIN_SPREAD)), "none", width
    )


def scale_features(scaling: Scaling, features: Floats) -> Floats:
    inputs = np.empty((len(features), scaling.input_width), np.float32)
    for page in _split_into_pages(np.arange(len(features)), scaling.input_width):
        inputs[page] = scaling.apply(features[page])
    return inputs


def _fit_quantile_ramps(features: Floats) -> Scaling | None:
    """Return several inputs for each feature, each rising from -1 to 1 between two of its quantiles.

    A mean over neighbours then carries their whole distribution, and the effect of outliers is bounded.
    """
    levels = np.linspace(0, 1, 1 + min(_MAX_RAMPS_PER_FEATURE, _MAX_RAMPS // features.shape[1]))
    ramps = []
    for column, quantiles in enumerate(np.quantile(features, levels, axis=0, method="nearest").T):
        knots = np.unique(quantiles).astype(np.float64)
        ramps += [(column, (a + b) / 2, 2 / (b - a)) for a, b in pairwise(knots) if b - a > MIN_SPREAD]
    return Scaling(create_scaling_weights(*np.array(ramps).T), "clip", features.shape[1]) if ramps else None


def _split_into_pages(rows: Ints, width: int) -> list[Ints]:
    return np.array_split(rows, 1 + len(rows) * width // _VALUES_PER_PAGE)
