"""The kernels that compute the inputs of a ranker's trees. Times and half-lives are in microseconds."""

import numpy as np

from sageserve_kernels.arrays import Doubles, Floats, Ints, Records
from sageserve_kernels.jit import helper, inlined, kernel
from sageserve_model_store.layers.ops import MIN_NORM
from sageserve_model_store.ranking import activity
from sageserve_model_store.ranking.activity import HALF_LIFE_FACTORS
from sageserve_model_store.ranking.spec import FEATURE_NAMES

FEATURES = np.dtype([(name, "f4") for name in FEATURE_NAMES])


@kernel
def write_features(
    features: Records,
    products: tuple[Floats, Floats, Floats],
    squared_norms: tuple[float, Floats, Floats],
    links: tuple[Ints, Floats, Doubles],
    activities: tuple[Doubles, Doubles],
    settings: tuple[int, float, float],
) -> None:
    """Fill (item_count,) records of FEATURES, which start as NaN.

    `products` are the items' with the user, with the mean of its friends or empty, and (item_count, reference_count).
    `squared_norms` are the user's, the items' and the references'. `links` has each item's index among the user's
    items or -1, and the weights and times of those. `activities` are the user's, and a row for each item.
    """
    (dots, friend_dots, reference_dots), (positions, weights, times), (own, others) = products, links, activities
    time, half_life, weight_exponent = settings
    shares, recent_shares = np.empty(reference_dots.shape[1]), np.empty(reference_dots.shape[1])
    max_share = _fill_shares(weights, times, half_life, weight_exponent, shares, recent_shares)
    inverse_norms = np.empty(len(shares))
    for index in range(len(shares)):
        inverse_norms[index] = 1 / _to_norm(squared_norms[2][index])
    max_weight = 0.0
    for weight in weights:
        max_weight = max(max_weight, weight)
    for item, row in enumerate(features):
        norm, position = _to_norm(squared_norms[1][item]), positions[item]
        row.dot, row.item_norm, row.cosine = dots[item], norm, dots[item] / norm / _to_norm(squared_norms[0])
        if len(friend_dots):
            row.friends_dot = friend_dots[item]
        max_cosine, mean_cosine, cubed_mean, recent_dot = -np.inf, 0.0, 0.0, 0.0
        for index, share in enumerate(shares):
            cosine = reference_dots[item, index] * inverse_norms[index] / norm * (index != position)
            positive = max(cosine, 0.0)
            max_cosine, mean_cosine = max(max_cosine, cosine * share), mean_cosine + cosine * share
            cubed_mean += positive * positive * positive * share
            recent_dot += reference_dots[item, index] * recent_shares[index]
        row.max_cosine, row.mean_cosine = max_cosine / max_share, mean_cosine
        row.cubed_cosine_sum, row.cubed_cosine_mean = cubed_mean * len(weights), cubed_mean
        row.pair_weight = weights[position] if position >= 0 else 0
        row.pair_weight_share = row.pair_weight / max_weight
        row.item_link_count, row.item_mean_weight = (
            others[item, activity.LINK_COUNT],
            others[item, activity.MEAN_WEIGHT],
        )
        row.user_link_count = len(weights)
        row.user_mean_weight, row.user_max_weight = own[activity.MEAN_WEIGHT], own[activity.MAX_WEIGHT]
        if half_life:
            row.recent_items_dot = recent_dot
            _write_ages(row, own, others[item], times[position] if position >= 0 else np.nan, time, half_life)


@kernel
def compute_recent_counts(activities: Doubles, time: int, half_life: float) -> Doubles:
    """Return each item's count as of `time`, at the medium half-life."""
    counts = np.empty(len(activities))
    for item in range(len(counts)):
        counts[item] = _decay_count(activities[item], 1, time, half_life)
    return counts


@helper
def _fill_shares(
    weights: Floats, times: Doubles, half_life: float, exponent: float, shares: Doubles, recent_shares: Doubles
) -> float:
    """Set the references' shares by weight, and by weight and recency. Return the largest of the first."""
    newest, total, recent_total, max_share = -np.inf, 0.0, 0.0, 0.0
    for index in range(len(shares)):
        newest = max(newest, times[index])
    for index in range(len(shares)):
        shares[index] = np.float64(weights[index]) ** exponent
        recent_shares[index] = shares[index] * np.exp2((times[index] - newest) / (2 * HALF_LIFE_FACTORS[1] * half_life))
        total, recent_total = total + shares[index], recent_total + recent_shares[index]
    for index in range(len(shares)):
        shares[index], recent_shares[index] = shares[index] / total, recent_shares[index] / recent_total
        max_share = max(max_share, shares[index])
    return max_share


@inlined
def _write_ages(row: Records, own: Doubles, item: Doubles, pair_time: float, time: int, half_life: float) -> None:
    row.pair_age = (time - pair_time) / half_life
    row.pair_age_at_last_link = (own[activity.NEWEST_TIME] - pair_time) / half_life
    row.item_age = (time - item[activity.NEWEST_TIME]) / half_life
    medium, long = _decay_count(item, 1, time, half_life), _decay_count(item, 2, time, half_life)
    row.item_short_count, row.item_medium_count = _decay_count(item, 0, time, half_life), medium
    row.item_long_count, row.item_trend = long, medium / (1 + long)
    row.user_age = (time - own[activity.NEWEST_TIME]) / half_life
    row.user_oldest_age = (time - own[activity.OLDEST_TIME]) / half_life
    row.user_time_count = own[activity.TIME_COUNT]


@inlined
def _decay_count(item: Doubles, level: int, time: int, half_life: float) -> float:
    if np.isnan(item[activity.NEWEST_TIME]):  # it has no links
        return 0.0
    age = max(time - item[activity.NEWEST_TIME], 0.0) / half_life
    return float(item[activity.SHORT_COUNT + level] * np.exp2(-age / HALF_LIFE_FACTORS[level]))


@inlined
def _to_norm(squared_norm: float) -> float:
    return float(max(np.sqrt(np.float64(squared_norm)), MIN_NORM))
