"""How well probabilities are calibrated, and what a threshold on them gives."""

from typing import Any

import numpy as np
import sklearn.metrics

from sageserve_kernels.arrays import Flags, Floats

_BIN_COUNT = 10
_RECALLS = (0.25, 0.5, 0.75, 0.9)


def measure_calibration(truth: Flags, probabilities: Floats, multi_label: bool, positive: int | None) -> dict[str, Any]:
    """Both arrays are (row_count, label_count). Return `Evaluation.calibration`.

    It is of the column `positive` if there is one, of every cell if `multi_label`, and else of the top labels.
    """
    likelihoods = np.where(truth, probabilities, 1 - probabilities) if multi_label else probabilities[truth]
    if multi_label:
        outcomes, predicted = truth.ravel(), probabilities.ravel()
    else:
        cells = np.arange(len(truth)), probabilities.argmax(axis=1) if positive is None else positive
        outcomes, predicted = truth[cells], probabilities[cells]
    predicted = predicted.astype(np.float64)
    # Bins of equal width would put nearly all rows of a rare label in the first.
    starts = np.unique(np.quantile(predicted, np.arange(_BIN_COUNT) / _BIN_COUNT, method="lower"))
    indices = np.searchsorted(starts, predicted, "right") - 1
    counts, predicted_sums, observed_sums = (np.bincount(indices, each) for each in (None, predicted, outcomes))
    return {
        "expected_error": float(np.abs(predicted_sums - observed_sums).sum() / len(predicted)),
        "brier_score": float(np.mean((predicted - outcomes) ** 2)),
        "log_loss": float(-np.log(np.maximum(likelihoods, np.finfo(np.float32).eps), dtype=np.float64).mean()),
        "predicted": float(predicted.mean()),
        "observed": float(outcomes.mean()),
        "bins": [
            {
                "from": float(start),
                "rows": int(count),
                "predicted": float(total / count),
                "observed": float(hits / count),
            }
            for start, count, total, hits in zip(starts, counts, predicted_sums, observed_sums)
        ],
    }


def find_thresholds(is_positive: Flags, probabilities: Floats) -> dict[str, dict[str, float]]:
    """Return, for several recalls, the threshold with the best precision of those that reach that recall.

    A row is flagged if its probability is at least the threshold.
    """
    probabilities = probabilities.astype(np.float64)  # which is also the type of the curve
    precisions, recalls, thresholds = sklearn.metrics.precision_recall_curve(is_positive, probabilities)
    indices = {f"{recall:.0%}": np.where(recalls >= recall, precisions, -1).argmax() for recall in _RECALLS}
    return {
        name: {
            "threshold": float(thresholds[index]),
            "precision": float(precisions[index]),
            "recall": float(recalls[index]),
            "flagged": float((probabilities >= thresholds[index]).mean()),
        }
        for name, index in indices.items()
    }
