"""The population stability index and the quantile sketch, on distributions whose answers are known."""

import numpy as np
import pytest

from sageserve_model_store.drift.histograms import count_values, fit_bins
from sageserve_model_store.drift.statistics import compute_drift, estimate_quantiles
from sageserve_model_store.drift.values import read_scores


def count(numbers, bins=None):
    return count_values(read_scores("x", np.float32(numbers)), bins, is_scores=True)


def measure_drift(training, recent):
    bins = fit_bins(read_scores("x", np.float32(training)))
    return compute_drift(count(recent, bins), count(training, bins), np.array([0]))[0]


@pytest.mark.parametrize(("trained", "recent"), [(0.5, 0.8), (0.03, 0.3), (0.97, 0.7)])
def test_the_index_of_a_flag_follows_the_formula(trained, recent):
    p, q = np.array([recent, 1 - recent]), np.array([trained, 1 - trained])
    training_flags, recent_flags = (np.arange(10_000) < 10_000 * share for share in (trained, recent))
    assert measure_drift(training_flags, recent_flags) == pytest.approx(((p - q) * np.log(p / q)).sum(), rel=0.01)


@pytest.mark.parametrize(("training_count", "recent_count"), [(10_000, 50), (100, 5000), (1000, 200)])
def test_small_samples_show_a_shift_and_seldom_invent_one(rng, training_count, recent_count):
    def measure_shifts(shift):
        return [measure_drift(rng.normal(size=training_count), rng.normal(shift, size=recent_count)) for _ in range(60)]

    unshifted = measure_shifts(0)
    assert np.mean(unshifted) < 0.04 and np.quantile(unshifted, 0.95) < 0.25 < np.quantile(measure_shifts(1), 0.05)


@pytest.mark.parametrize("value", [0, 7, -1e12])
def test_a_constant_drifts_in_either_direction(value):
    training, step = np.full(500, value), max(1, abs(value))
    assert measure_drift(training, training) == 0
    assert min(measure_drift(training, training - step), measure_drift(training, training + step)) > 5


def test_sketches_add_up_and_give_quantiles_within_two_percent(rng):
    numbers = np.concatenate([-rng.lognormal(0, 3, 3000), np.zeros(1500), rng.lognormal(-5, 4, 5500)])
    levels = [0.01, 0.1, 0.4, 0.5, 0.9, 0.99]
    sketch = count(numbers[::2]).add(count(numbers[1::2])).scale(0.5).sketch
    expected = np.quantile(numbers, levels, method="inverted_cdf")
    assert estimate_quantiles(sketch, levels) == pytest.approx(expected, rel=0.021)
