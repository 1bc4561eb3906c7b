"""The trees' sizes and label weights."""

from dataclasses import replace
from types import SimpleNamespace

import numpy as np
from scipy.special import expit

from sageserve_model_store.heads.trees import evaluate_trees
from sageserve_training.heads.boosting import TreeFitter
from sageserve_training.heads.rows import FeatureRows
from sageserve_training.hyperparameters import Hyperparameters
from tests.support.samples import create_random_model


def fit_trees(features, flags, class_weights=None):
    spec = create_random_model(labels=["first", "second"]).spec
    spec = replace(spec, classifier=replace(spec.classifier, multi_label=True))
    task = SimpleNamespace(
        hyperparameters=Hyperparameters(class_weights=bool(class_weights)), class_weights=class_weights or [1, 1]
    )
    return TreeFitter(spec, task).fit(*FeatureRows(np.float32(features), np.float32(flags)).split(len(flags) // 2))


def test_a_balanced_label_does_not_inherit_the_weights_of_the_previous_one(rng):
    features, is_rare = rng.random((4000, 3)), rng.random(4000) < 0.1
    ensemble = fit_trees(features, np.column_stack([is_rare, is_rare | (rng.random(4000) < 4 / 9)]), [9, 1])
    np.testing.assert_allclose(expit(evaluate_trees(ensemble.weights, np.float32(features), 2)).mean(0), 0.5, atol=0.05)


def test_validation_chooses_small_trees_for_additive_labels_and_large_ones_for_interactions(rng):
    features = rng.random((8000, 5))
    is_additive = rng.random(8000) < expit(3 * (features - 0.5).sum(axis=1))
    is_interaction = (features > 0.3).sum(axis=1) % 2 == 0
    sizes = fit_trees(features, np.column_stack([is_additive, is_interaction])).sizes
    assert [size.leaf_count for size in sizes] == [4, 15, 4, 15]
