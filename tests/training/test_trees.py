"""The tree kernel against LightGBM, and the choice of blend weights."""

import lightgbm
import numpy as np
import pytest

from sageserve_model_store.heads.trees import CATEGORY_SETS, check_trees, evaluate_trees
from sageserve_training.heads.blending import choose_blend_weights
from sageserve_training.heads.tree_arrays import convert_trees


def create_features(rng, missing_columns):
    """Column 0 is a category, 1 has ties and zeros, and the others are continuous."""
    features = np.float32(rng.standard_normal((2000, 5)) * [1, 1, 1, 1e12, 1e-3])
    features[:, 0], features[:, 1] = rng.choice([0, 1, 7, 8, 31, 32, 200, 255], 2000), features[:, 1].round()
    for column in missing_columns:
        features[rng.random(2000) < 0.2, column] = np.nan
    return features


@pytest.mark.parametrize(("objective", "output_count"), [("binary", 1), ("multiclass", 3), ("l1", 1)])
def test_the_kernel_gives_lightgbms_own_predictions(rng, objective, output_count):
    features = create_features(rng, missing_columns=[0, 1, 2])
    signal = np.nan_to_num(features[:, 1:] * [1, 1, 1e-12, 1e3], nan=2).sum(axis=1) + 3 * (features[:, 0] % 2 == 1)
    labels = signal if objective == "l1" else np.digitize(signal, [2, 4][: max(1, output_count - 1)])
    parameters = {"objective": objective, "num_class": output_count, "verbosity": -1, "num_threads": 1}
    booster = lightgbm.train(parameters, lightgbm.Dataset(features, labels, categorical_feature=[0]), 30)
    structures = [tree["tree_structure"] for tree in booster.dump_model()["tree_info"]]
    weights = convert_trees((root, index % output_count) for index, root in enumerate(structures))
    check_trees(weights, 5, output_count)
    assert len(weights[CATEGORY_SETS])

    unseen = create_features(rng, missing_columns=range(5))
    unseen[:100, 0] = 99
    for rows in features, unseen:
        expected = booster.predict(rows, raw_score=True, num_threads=1).reshape(len(rows), -1)
        np.testing.assert_allclose(evaluate_trees(weights, rows, output_count), expected, atol=1e-5)


def test_a_blend_averages_independent_errors_and_drops_a_useless_part(rng):
    truth = np.float32(rng.standard_normal((4000, 1)))
    parts = [truth + scale * np.float32(rng.standard_normal(truth.shape)) for scale in (1, 1, 10)]
    weights = choose_blend_weights(parts, lambda blended: ((blended - truth) ** 2)[:, 0])
    assert weights[:2] == pytest.approx([0.5, 0.5], abs=0.06) and weights[2] == 0
