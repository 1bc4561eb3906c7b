"""The ranker's feature kernel, against NumPy."""

import numpy as np
import pytest

from sageserve_model_store.ranking.features import FEATURES, write_features

TIME, HALF_LIFE, EXPONENT = 1000, 50.0, 0.5


@pytest.mark.parametrize("reference_count", [1, 4, 6])
def test_features_match_the_reference(rng, reference_count):
    """The user has six items. The first candidate has no links, and the next two are among the user's items."""
    items, references, (user, friends) = (rng.standard_normal((n, 8), np.float32) for n in (5, reference_count, 2))
    positions, weights, times = np.array([-1, 0, 5, -1, -1]), rng.random(6, np.float32) + 1, rng.random(6) * TIME
    own, others = rng.random(9) * TIME, rng.random((5, 9)) * TIME
    others[0, 1:] = np.nan
    actual = np.empty(5, FEATURES)
    write_features(
        actual,
        (items @ user, items @ friends, items @ references.T),
        (float(user @ user), np.vecdot(items, items), np.vecdot(references, references)),
        (positions, weights, times),
        (own, others),
        (TIME, HALF_LIFE, EXPONENT),
    )

    norms = np.linalg.norm(items, axis=1)
    cosines = items @ references.T / norms[:, None] / np.linalg.norm(references, axis=1)
    cosines[positions[:, None] == np.arange(reference_count)] = 0
    shares = weights[:reference_count] ** EXPONENT / (weights[:reference_count] ** EXPONENT).sum()
    recent = shares * np.exp2(times[:reference_count] / (8 * HALF_LIFE))
    cubed_mean = cosines.clip(min=0) ** 3 @ shares
    pair_weights, pair_times = np.append(weights, 0)[positions], np.append(times, np.nan)[positions]
    short, medium, long = np.nan_to_num(others[:, 6:] * np.exp2((others[:, 1:2] - TIME) / HALF_LIFE / [1, 4, 16])).T
    expected = [items @ user, items @ user / norms / np.linalg.norm(user), norms, items @ friends]
    expected += [items @ (recent @ references) / recent.sum(), (cosines * shares).max(axis=1) / shares.max()]
    expected += [cosines @ shares, 6 * cubed_mean, cubed_mean, pair_weights, pair_weights / weights.max()]
    expected += [(TIME - pair_times) / HALF_LIFE, (own[1] - pair_times) / HALF_LIFE]
    expected += [others[:, 0], (TIME - others[:, 1]) / HALF_LIFE, others[:, 4], short, medium, long]
    expected += [medium / (1 + long), 6, *(TIME - own[1:3]) / HALF_LIFE, own[4], own[5], own[3]]
    for name, values in zip(FEATURES.names, expected, strict=True):
        np.testing.assert_allclose(actual[name], values, rtol=1e-4, atol=1e-5, err_msg=name)
