"""A model's predictions: the network's head and the trees, blended as logits."""

from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from sageserve.errors import PreconditionError
from sageserve_kernels.arrays import Doubles, Floats, Ints, Records
from sageserve_model_store.aggregates.features import build_transforms, compute_features, encode_quantiles
from sageserve_model_store.heads.classifier import ClassifierSpec, apply_class_weights, compute_logits, decide
from sageserve_model_store.heads.trees import evaluate_trees
from sageserve_model_store.layers.ops import NUMPY, Weights, get_weight_group
from sageserve_model_store.layers.steps import Steps
from sageserve_model_store.spec import AGGREGATE_HEAD, INPUT_COLUMNS, INPUT_KNOTS, TYPICAL_FEATURES, ModelSpec

_NO_SUMMARIES, _NO_TIMES = np.empty((0, 0)), np.empty(0, np.int64)


class PredictorMixin:
    """For a model whose spec may have a `classifier`."""

    spec: ModelSpec
    weights: Weights

    def predict(self, vectors: Floats, summaries: Doubles, times: Ints) -> Floats:
        """Return (node_count, label_count) probabilities, or (node_count, 1) numbers.

        `summaries` are from a `SummaryEncoder`. `times` are in microseconds, and empty for an untimed graph.
        """
        return self.predict_from_features(vectors, self.compute_features(summaries, times))

    def predict_from_features(self, vectors: Floats, features: Floats) -> Floats:
        return self.activate(self.compute_blended_logits(vectors, features))

    def compute_blended_logits(self, vectors: Floats, features: Floats) -> Floats:
        weight = self.spec.trees.blend_weight if self.spec.trees else 0.0
        logits = self.compute_tree_logits(features) if weight == 1 else self.compute_network_logits(vectors, features)
        if 0 < weight < 1:
            logits = (1 - weight) * logits + weight * self.compute_tree_logits(features)
        return logits

    def predict_probabilities(self, vectors: Floats) -> Floats:
        """Like `predict`, for a model that reads only the vector."""
        return self.predict(vectors, _NO_SUMMARIES, _NO_TIMES)

    def predict_numbers(self, vectors: Floats) -> Floats:
        """Return (node_count,), for a model that reads only the vector."""
        return self.predict(vectors, _NO_SUMMARIES, _NO_TIMES)[:, 0]

    def compute_features(self, summaries: Doubles, times: Ints) -> Floats:
        if not (aggregates := self.spec.aggregates):
            return np.empty((len(summaries), 0), np.float32)
        if summaries.shape[1] != aggregates.width or len(times) not in (0, len(summaries)):
            raise ValueError(
                f"`summaries` is {summaries.shape} and `times` is {times.shape}; expected {aggregates.width} values "
                "and one time for each node."
            )
        summaries, times = np.ascontiguousarray(summaries), np.ascontiguousarray(times)
        return compute_features(summaries, times, self._transforms, self.weights[TYPICAL_FEATURES])

    def compute_network_logits(self, vectors: Floats, features: Floats) -> Floats:
        """Return the sum of the classifier's term for the vectors, and the perceptron's for the features."""
        logits = compute_logits(self.require_classifier(), self._classifier_weights, vectors.copy(), NUMPY)
        if self.spec.aggregates and self.spec.aggregates.steps:
            logits += self._perceptron(
                encode_quantiles(features, self.weights[INPUT_COLUMNS], self.weights[INPUT_KNOTS])
            )
        return np.asarray(logits)

    def compute_tree_logits(self, features: Floats) -> Floats:
        return evaluate_trees(self.weights, features, len(self.require_classifier().labels))

    def activate(self, logits: Floats) -> Floats:
        """Return the calibrated probabilities for `logits`. Numbers are unchanged."""
        if self.spec.predicts_number:
            return logits
        classifier = self.require_classifier()
        if classifier.calibration:
            logits = classifier.calibration.calibrate_logits(logits)
        if classifier.multi_label:
            return np.asarray(NUMPY.sigmoid(logits))
        odds = np.exp(logits - logits.max(axis=1, keepdims=True))
        return np.asarray(odds / odds.sum(axis=1, keepdims=True))

    def decide(self, probabilities: Floats) -> NDArray[np.bool_]:
        """Return a mask of each node's predicted labels."""
        classifier = self.require_classifier()
        return decide(probabilities, classifier.multi_label, classifier.class_weights)

    def find_top_label(self, probabilities: Floats) -> int:
        """Return the index of one node's predicted label or, if multi-label, of its strongest."""
        classifier = self.require_classifier()
        return int(apply_class_weights(probabilities, classifier.multi_label, classifier.class_weights).argmax())

    def require_classifier(self) -> ClassifierSpec:
        if self.spec.classifier is None:
            raise PreconditionError("This model has no classifier. Train one on labels, without `unsupervised`.")
        return self.spec.classifier

    @cached_property
    def _transforms(self) -> Records:
        return build_transforms(self.spec)

    @cached_property
    def _classifier_weights(self) -> Weights:
        """Selecting them from all the weights would cost more than the classifier does."""
        return {name: value for name, value in self.weights.items() if name.startswith("classifier.")}

    @cached_property
    def _perceptron(self) -> Steps:
        assert self.spec.aggregates
        return Steps(self.spec.aggregates.steps, get_weight_group(self.weights, AGGREGATE_HEAD), NUMPY)
