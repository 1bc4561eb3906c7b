"""Single-label and multi-label classification, by the cross-entropy of the model's classifier."""

import numpy as np
import tensorflow as tf

from sageserve_kernels.arrays import Floats, Ints
from sageserve_model_store.layers.ops import Tensor
from sageserve_tables.dataset import TRAIN, restrict_to_training_labels
from sageserve_training.architecture import create_classifier
from sageserve_training.calibration import compute_class_weights
from sageserve_training.hyperparameters import Hyperparameters
from sageserve_training.metrics import encode_one_hot
from sageserve_training.tasks.task import SupervisedTask
from sageserve_training.training_graph import TrainingGraph


class Classification(SupervisedTask):
    def __init__(self, graph: TrainingGraph, hyperparameters: Hyperparameters) -> None:
        examples = graph.data.examples
        assert examples and examples.labels
        labels = examples.labels
        if not graph.data.is_subgraph:  # a subgraph's labels are already those of the whole train split
            labels = restrict_to_training_labels(labels, examples.split == TRAIN)
        super().__init__(graph, hyperparameters, labels.known)
        self._labels = labels
        self.head["classifier"] = create_classifier(labels.names, labels.multi_label, hyperparameters)
        self.target_signature = tf.TensorSpec((None, len(labels.names)), tf.float32)
        self.class_weights = np.ones(len(labels.names), np.float32)
        if hyperparameters.class_weights:
            counts = self._count_labels()
            self.class_weights = compute_class_weights(counts, len(self.training_rows), labels.multi_label)

    def get_targets(self, rows: Ints) -> np.ndarray:
        return encode_one_hot(self._labels, rows).astype(np.float32)

    def compute_prior_logits(self) -> Floats:
        counts = self._count_labels()
        others = len(self.training_rows) - counts if self._labels.multi_label else counts.mean()
        return np.asarray(np.log((counts * self.class_weights + 1) / (others + 1)), np.float32)

    def compute_row_losses(self, logits: Tensor, targets: Tensor) -> Tensor:
        if self._labels.multi_label:
            return tf.reduce_mean(tf.nn.weighted_cross_entropy_with_logits(targets, logits, self.class_weights), 1)
        smoothing = self.hyperparameters.label_smoothing
        smoothed = targets * (1 - smoothing) + smoothing / len(self.class_weights)
        losses = tf.nn.softmax_cross_entropy_with_logits(smoothed, logits)
        return losses * tf.reduce_sum(targets * self.class_weights, axis=1)

    def _count_labels(self) -> Ints:
        """Return the number of training rows that have each label."""
        labels = self._labels
        values = labels.values[self.training_rows]
        return np.asarray(
            values.sum(axis=0) if labels.multi_label else np.bincount(values, minlength=len(labels.names))
        )
