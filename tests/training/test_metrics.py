import numpy as np
import pytest
from sklearn import metrics

from sageserve_training.evaluation_result import Evaluation
from sageserve_training.metrics import score_labels
from sageserve_training.report import list_remarks


def test_multi_label_scores_pool_over_labels(rng):
    truth = rng.random((200, 4)) < [0.1, 0.3, 0.5, 0.8]
    probabilities = np.clip(truth * 0.3 + rng.random(truth.shape) * 0.7, 0, 1)
    assert score_labels(truth, probabilities, multi_label=True) == pytest.approx(
        {
            "accuracy": metrics.accuracy_score(truth, probabilities >= 0.5),
            "micro_f1": metrics.f1_score(truth, probabilities >= 0.5, average="micro"),
            "macro_f1": metrics.f1_score(truth, probabilities >= 0.5, average="macro"),
            "roc_auc": metrics.roc_auc_score(truth, probabilities, average="micro"),
            "pr_auc": metrics.average_precision_score(truth, probabilities, average="micro"),
        }
    )


def test_with_two_labels_the_areas_are_for_the_positive_one():
    fraud, suspicion = np.array([True, False, False, False]), np.array([0.6, 0.7, 0.2, 0.1])
    scores = score_labels(
        np.stack([fraud, ~fraud], axis=1), np.stack([suspicion, 1 - suspicion], axis=1), False, positive=0
    )
    assert scores == pytest.approx(
        {"accuracy": 0.75, "micro_f1": 0.75, "macro_f1": (2 / 3 + 4 / 5) / 2, "roc_auc": 2 / 3, "pr_auc": 0.5}
    )


def test_a_model_with_only_a_link_score_is_said_to_be_at_chance():
    assert "as well as chance" in list_remarks(Evaluation(100, link_auc={"model": 0.47}))[0]
    assert not list_remarks(Evaluation(100, link_auc={"model": 0.8}))
