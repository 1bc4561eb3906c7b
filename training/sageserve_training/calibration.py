"""Calibrating a classifier's probabilities on the val split: Platt scaling, or a temperature for several classes."""

from dataclasses import replace

import numpy as np
from scipy.optimize import minimize
from scipy.special import expit, log_softmax

from sageserve_kernels.arrays import Flags, Floats
from sageserve_model_store.heads.calibration import Calibration
from sageserve_model_store.model import Model
from sageserve_tables.dataset import TRAIN, VAL, Dataset
from sageserve_training.example_logits import compute_example_logits
from sageserve_training.metrics import encode_one_hot, subsample
from sageserve_training.training_graph import TrainingGraph

_MIN_ROWS, _USUAL_ROWS, _MAX_ROWS = 20, 4000, 20_000
_MIN_RARE_ROWS = 500  # of a label that has a bias of its own, for which the sample grows up to _MAX_ROWS
_MAX_LOGITS = 2**23
# The standard deviations of the priors on the log of a scale and on a bias. They decide where there are few rows.
_LOG_SCALE_DEVIATION, _BIAS_DEVIATION = 0.5, 0.5


def compute_class_weights(label_counts: np.ndarray, row_count: int, multi_label: bool) -> Floats:
    """Return the weights with which each label's rows count as much as another label's, or as those without it."""
    balanced_counts = row_count - label_counts if multi_label else row_count / len(label_counts)
    return np.asarray(np.maximum(balanced_counts, 1) / np.maximum(label_counts, 1), np.float32)


def calibrate_models(data: Dataset, model: Model, holdout_model: Model | None) -> tuple[Model, Model | None]:
    """Return both with one calibration. It is fitted on `holdout_model`, if `model` was fitted on the val split."""
    classifier, examples = model.spec.classifier, data.examples
    if not (classifier and examples and (labels := examples.labels)):
        return model, holdout_model
    columns = [labels.names.index(name) for name in classifier.labels]
    class_weights = None
    if model.provenance["options"]["class_weights"]:
        values = labels.values[labels.known & (examples.split == TRAIN)]
        counts = values.sum(axis=0) if labels.multi_label else np.bincount(values, minlength=len(labels.names))
        class_weights = compute_class_weights(counts[columns], len(values), labels.multi_label)
    is_usable = labels.known & (labels.multi_label or np.isin(labels.values, columns))
    rows = np.flatnonzero(is_usable & (examples.split == VAL))
    rows = subsample(rows, min(_MAX_ROWS, _MAX_LOGITS // len(columns)))
    if labels.multi_label or len(columns) == 2 or class_weights is not None:
        rarest_count = max(1, int(encode_one_hot(labels, rows)[:, columns].sum(axis=0).min()))
        rows = subsample(rows, max(_USUAL_ROWS, _MIN_RARE_ROWS * len(rows) // rarest_count))
    else:
        rows = subsample(rows, _USUAL_ROWS)
    if len(rows) < _MIN_ROWS:
        if class_weights is None:
            return model, holdout_model
        rows = rows[:0]  # the prior alone undoes the weights
    graph = TrainingGraph(data)
    logits = compute_example_logits(holdout_model or model, graph, examples.take(rows), graph.get_hidden_edges(VAL))
    calibration = fit_calibration(logits, encode_one_hot(labels, rows)[:, columns], labels.multi_label, class_weights)

    def attach_calibration(each: Model) -> Model:
        spec = replace(each.spec, classifier=replace(classifier, calibration=calibration))
        return Model(spec, each.weights, each.provenance | {"calibration_rows": len(rows)})

    return attach_calibration(model), holdout_model and attach_calibration(holdout_model)


def fit_calibration(logits: Floats, truth: Flags, multi_label: bool, class_weights: Floats | None) -> Calibration:
    """Minimize the log loss of (row_count, label_count) `logits`. Scales are positive, so rows keep their order.

    More than two classes get no biases, which could change the most probable one, unless they had `class_weights`.
    """
    row_count, label_count = logits.shape
    shifts = np.zeros(label_count) if class_weights is None else np.log(class_weights, dtype=np.float64)
    unweighted = logits - shifts
    # As in Platt's method, so that rows that are separable do not give probabilities of exactly 0 and 1.
    class_count = 2 if multi_label else label_count
    targets = (truth * row_count + 1 / class_count) / (row_count + 1)
    scale_count = label_count if multi_label else 1
    has_biases = class_count == 2 or class_weights is not None
    precisions = np.repeat([_LOG_SCALE_DEVIATION, _BIAS_DEVIATION], [scale_count, label_count]) ** -2

    def compute_loss_and_gradient(parameters: np.ndarray) -> tuple[float, np.ndarray]:
        scaled = unweighted * np.exp(parameters[:scale_count])
        outputs = scaled + parameters[scale_count:]
        if multi_label:
            loss, errors = (np.logaddexp(0, outputs) - targets * outputs).sum(), expit(outputs) - targets
        else:
            log_probabilities = log_softmax(outputs, axis=1)
            loss, errors = -(targets * log_probabilities).sum(), np.exp(log_probabilities) - targets
        scale_gradient = (errors * scaled).sum(axis=0 if multi_label else None)
        gradient = np.append(scale_gradient, errors.sum(axis=0) * has_biases) + precisions * parameters
        return loss + (precisions * parameters**2).sum() / 2, gradient

    bounds = [(-10, 10)] * scale_count + [(None, None)] * label_count
    parameters = np.zeros(len(precisions))
    if row_count:
        parameters = minimize(compute_loss_and_gradient, parameters, method="L-BFGS-B", jac=True, bounds=bounds).x
    scales = np.broadcast_to(np.exp(parameters[:scale_count]), label_count)
    fields = scales, parameters[scale_count:] - scales * shifts, () if class_weights is None else class_weights
    return Calibration(*(tuple(np.array(field, np.float32).tolist()) for field in fields))
