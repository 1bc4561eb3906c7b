"""The result of an evaluation."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np

from sageserve_kernels.arrays import Floats
from sageserve_model_store.layers.ops import NUMPY
from sageserve_training.metrics import Scores

# The keys of a group in `Evaluation.ranking`, with their names in reports.
RANKER_NAMES = {
    "model": "model",
    "popularity": "popularity",
    "recent_popularity": "recent popularity",
    "own_history": "own history",
    "item_knn": "item-kNN",
    "ease": "EASE",
}
_MIN_SPREAD = 1e-3


@dataclass
class Evaluation:
    """The fields up to `remarks` are the keys of the command line's JSON."""

    nodes: int
    classifier: str | None = None  # "own" or "linear probe"; None if no labels can be scored
    positive_label: str | None = None  # with two labels, the one that the AUCs and the probabilities refer to
    # "model"; "network" and "trees" if it has trees; "features_only"; and "N_edges" for a dense graph.
    scores: dict[str, Scores] = field(default_factory=dict)
    link_auc: dict[str, float] = field(default_factory=dict)  # "model", "common_neighbors" and "features_only"
    unseen_end_share: float | None = None  # of those links, with an end that has no visible edge
    spread: float = 0.0  # the mean squared distance of the unit vectors from their centre
    collapsed: bool = False
    by_period: list[dict[str, Any]] = field(default_factory=list)  # if the labels have times
    precision_at_recall: dict[str, float] = field(default_factory=dict)  # for a rare label
    # With two labels, by the same recalls: the threshold, and its precision, recall and share of flagged rows.
    thresholds: dict[str, dict[str, float]] = field(default_factory=dict)
    # expected_error, brier_score, log_loss, the mean predicted probability, the observed rate, and both in bins.
    calibration: dict[str, Any] = field(default_factory=dict)
    ranking: dict[str, dict[str, Scores]] = field(default_factory=dict)  # by group, and then by ranker
    remarks: list[str] = field(default_factory=list)
    predictions: dict[str, Any] = field(default_factory=dict, repr=False)  # columns, with a row for each scored label
    # For the report.
    vectors: Floats = field(default_factory=lambda: np.empty((0, 0), np.float32), repr=False)
    node_labels: list[str] = field(default_factory=list, repr=False)

    @classmethod
    def from_vectors(cls, node_count: int, vectors: Floats) -> Evaluation:
        spread = float(NUMPY.normalize(vectors).var(axis=0).sum())
        return cls(node_count, spread=spread, collapsed=len(vectors) > 1 and spread < _MIN_SPREAD, vectors=vectors)
