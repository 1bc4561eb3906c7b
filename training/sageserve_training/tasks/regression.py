"""Regression. The absolute error predicts a median, and the squared error a mean. Targets are standardized to suit."""

import numpy as np
import tensorflow as tf

from sageserve_kernels.arrays import Floats, Ints
from sageserve_model_store.layers.ops import Tensor
from sageserve_model_store.layers.steps import scale_linear_step
from sageserve_training.architecture import create_classifier
from sageserve_training.hyperparameters import Hyperparameters
from sageserve_training.tasks.task import SupervisedTask
from sageserve_training.training_graph import TrainingGraph

_SMOOTHING = 0.01  # makes the absolute error differentiable at 0


class Regression(SupervisedTask):
    target_signature = tf.TensorSpec((None, 1), tf.float64)

    def __init__(self, graph: TrainingGraph, hyperparameters: Hyperparameters) -> None:
        examples = graph.data.examples
        assert examples and examples.numbers is not None
        self._numbers = examples.numbers.astype(np.float64)
        super().__init__(graph, hyperparameters, np.ones(len(self._numbers), np.bool_))
        self.head |= {"classifier": create_classifier(("number",), False, hyperparameters), "predicts_number": True}
        numbers = self._numbers[self.training_rows]
        self._is_squared = hyperparameters.loss == "squared"
        self._center = float(numbers.mean() if self._is_squared else np.median(numbers))
        self._scale = float(numbers.std() if self._is_squared else np.abs(numbers - self._center).mean()) or 1.0

    def get_targets(self, rows: Ints) -> np.ndarray:
        return self._numbers[rows, None]

    def compute_prior_logits(self) -> Floats:
        return np.zeros(1, np.float32)

    def compute_row_losses(self, logits: Tensor, targets: Tensor) -> Tensor:
        squares = (logits - tf.cast(self.standardize(targets), tf.float32))[:, 0] ** 2
        return squares if self._is_squared else tf.sqrt(squares + _SMOOTHING)

    def standardize(self, outputs: Tensor) -> Tensor:
        return (outputs - self._center) / self._scale

    def rescale_output(self, weights: dict[str, Floats], step: str) -> dict[str, Floats]:
        return scale_linear_step(weights, step, self._scale, self._center)
