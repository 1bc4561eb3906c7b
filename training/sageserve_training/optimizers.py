"""The optimizers of the two presets. Each owns the trainable weights, and their moving average.

The average generalizes better than the last step's weights, and varies less by seed.
"""

from collections.abc import Callable
from typing import Any, Protocol

import keras
import numpy as np
import tensorflow as tf

from sageserve_kernels.arrays import Floats
from sageserve_model_store.layers.aggregators import AGGREGATORS
from sageserve_model_store.layers.ops import Tensor, Weights
from sageserve_model_store.spec import TOKENS
from sageserve_training.hyperparameters import Hyperparameters
from sageserve_training.worker_group import SINGLE_WORKER, WorkerGroup

_MOMENTUM, _SQUARES_DECAY, _EPSILON = 0.9, 0.999, 1e-8
_MAX_GRADIENT_NORM = 5.0
_FIRST_LAYER_MATRICES = {"layers.0.self", "layers.0.neighbor"}


class Optimizer(Protocol):
    """In the weights that go to the network, TOKENS has only the rows in `token_rows`."""

    step_count: Any
    state: list[Any]  # every variable that a resumed run needs

    def apply_step(self, compute_loss: Callable[[Weights], Tensor], token_rows: Tensor) -> Tensor:
        """Take one gradient step, and return the loss. Both are averaged over the workers."""

    def get_average(self, token_rows: Tensor) -> Weights: ...

    def export_average(self) -> dict[str, Floats]: ...


def create_optimizer(weights: dict[str, Floats], hyperparameters: Hyperparameters, group: WorkerGroup) -> Optimizer:
    return (FlatAdamW if hyperparameters.has_encoder else PerWeightAdamW)(weights, hyperparameters, group)


class PerWeightAdamW:
    """AdamW with a variable for each weight, for a few large matrices. The first layer may use normalized SGD."""

    def __init__(self, weights: dict[str, Floats], hyperparameters: Hyperparameters, group: WorkerGroup) -> None:
        self._hyperparameters = hyperparameters
        self._group = group
        self._aggregator = AGGREGATORS[hyperparameters.aggregator]
        self._variables = {name: keras.Variable(value, dtype="float32", name=name) for name, value in weights.items()}
        self._average = {name: tf.Variable(value) for name, value in self._compose_weights().items()}
        learning_rate, weight_decay = hyperparameters.learning_rate, hyperparameters.weight_decay
        sgd_factor = hyperparameters.first_layer_sgd_factor * (1 - _MOMENTUM) * self._aggregator.linear
        self._sgd_names = [name for name in weights if sgd_factor and name in _FIRST_LAYER_MATRICES]
        self._adam_names = [name for name in weights if name not in self._sgd_names]
        self._adam = keras.optimizers.AdamW(learning_rate, weight_decay)
        self._adam.build(self._get_variables(self._adam_names))
        self.step_count = self._adam.iterations
        self.state = [*self._variables.values(), *self._average.values(), *self._adam.variables]
        if self._sgd_names:
            self._sgd = keras.optimizers.SGD(
                learning_rate * sgd_factor, _MOMENTUM, weight_decay=weight_decay / sgd_factor
            )
            self._sgd.build(self._get_variables(self._sgd_names))
            self.state += self._sgd.variables

    def apply_step(self, compute_loss: Callable[[Weights], Tensor], token_rows: Tensor) -> Tensor:
        step = tf.cast(self.step_count, tf.int32)
        with tf.GradientTape() as tape:
            loss = compute_loss(self._compose_weights())
        gradients = tape.gradient(loss, {name: variable.value for name, variable in self._variables.items()})
        loss, *averages = self._group.average([loss, *gradients.values()])
        gradients = dict(zip(gradients, averages))
        self._adam.apply([gradients[name] for name in self._adam_names], self._get_variables(self._adam_names))
        if self._sgd_names:
            normalized = [_normalize_rms(gradients[name]) for name in self._sgd_names]
            self._sgd.apply(normalized, self._get_variables(self._sgd_names))
        for name, value in self._compose_weights().items():
            _update_average(self._average[name], value, step, self._hyperparameters.average_decay)
        return loss

    def get_average(self, token_rows: Tensor) -> Weights:
        return self._average

    def export_average(self) -> dict[str, Floats]:
        return {name: value.numpy() for name, value in self._average.items()}

    def _get_variables(self, names: list[str]) -> list[Any]:
        return [self._variables[name] for name in names]

    def _compose_weights(self) -> Weights:
        """Apply `self_gain` and `neighbor_gain` to the variables."""
        weights = {name: variable.value for name, variable in self._variables.items()}
        hyperparameters = self._hyperparameters
        if self._aggregator.linear and self._aggregator.has_self_term:
            for group in (f"layers.{index}" for index in range(len(hyperparameters.fanouts))):
                weights[f"{group}.self"] = hyperparameters.self_gain * weights[f"{group}.self"]
                if hyperparameters.neighbor_gain and not self._aggregator.self_count:
                    weights[f"{group}.self"] += hyperparameters.neighbor_gain * weights[f"{group}.neighbor"]
        return weights


class FlatAdamW:
    """AdamW over all weights as one vector, since an update for each of hundreds would cost more than the gradients.

    The token table uses row-wise Adagrad instead, which touches only the batch's rows, and it is not averaged.
    """

    def __init__(
        self, weights: dict[str, Floats], hyperparameters: Hyperparameters, group: WorkerGroup = SINGLE_WORKER
    ) -> None:
        self._hyperparameters = hyperparameters
        self._group = group
        packed = {name: value for name, value in weights.items() if name != TOKENS}
        self._shapes = {name: value.shape for name, value in packed.items()}
        self._sizes = [value.size for value in packed.values()]
        flat = np.concatenate([value.ravel() for value in packed.values()])
        is_matrix = [np.float32(value.ndim == 2) for value in packed.values()]
        self._decay_mask = tf.constant(np.repeat(is_matrix, self._sizes))
        self._values, self._average = tf.Variable(flat), tf.Variable(flat)
        self._has_tokens = TOKENS in weights
        self._tokens = tf.Variable(weights.get(TOKENS, np.zeros((0, hyperparameters.dim), np.float32)))
        self._moments = [tf.Variable(tf.zeros_like(flat)) for _ in range(2)]
        self._token_squares = tf.Variable(tf.zeros(self._tokens.shape[0]))
        self.step_count = tf.Variable(0)
        self.state = [self._values, self._average, self._tokens, *self._moments, self._token_squares, self.step_count]

    def apply_step(self, compute_loss: Callable[[Weights], Tensor], token_rows: Tensor) -> Tensor:
        flat, tokens = tf.identity(self._values), tf.gather(self._tokens, token_rows)
        with tf.GradientTape() as tape:
            tape.watch((flat, tokens))
            loss = compute_loss(self._unpack(flat) | {TOKENS: tokens})
        gradients = tape.gradient(loss, (flat, tokens), unconnected_gradients="zero")
        flat_gradient, token_gradients = map(tf.convert_to_tensor, gradients)
        loss, flat_gradient = self._group.average([loss, flat_gradient])
        self._apply_adamw(tf.clip_by_norm(flat_gradient, _MAX_GRADIENT_NORM))
        if self._has_tokens:
            self._apply_adagrad(*self._group.average_rows(token_rows, token_gradients))
        return loss

    def get_average(self, token_rows: Tensor) -> Weights:
        return self._unpack(self._average) | {TOKENS: tf.gather(self._tokens, token_rows)}

    def export_average(self) -> dict[str, Floats]:
        parts = np.split(self._average.numpy(), np.cumsum(self._sizes)[:-1])
        weights = {name: part.reshape(shape) for (name, shape), part in zip(self._shapes.items(), parts)}
        return weights | ({TOKENS: self._tokens.numpy()} if self._has_tokens else {})

    def _unpack(self, flat: Tensor) -> dict[str, Tensor]:
        parts = tf.split(flat, self._sizes)
        return {name: tf.reshape(part, shape) for (name, shape), part in zip(self._shapes.items(), parts)}

    def _apply_adamw(self, gradient: Tensor) -> None:
        hyperparameters = self._hyperparameters
        step = tf.cast(self.step_count.assign_add(1), tf.float32)
        mean = self._moments[0].assign(_MOMENTUM * self._moments[0] + (1 - _MOMENTUM) * gradient)
        squares = self._moments[1].assign(_SQUARES_DECAY * self._moments[1] + (1 - _SQUARES_DECAY) * gradient**2)
        update = mean / (1 - _MOMENTUM**step) / (tf.sqrt(squares / (1 - _SQUARES_DECAY**step)) + _EPSILON)
        update += hyperparameters.weight_decay * self._decay_mask * self._values
        values = self._values.assign_sub(hyperparameters.learning_rate * update)
        _update_average(self._average, values, step, hyperparameters.average_decay)

    def _apply_adagrad(self, rows: Tensor, gradients: Tensor) -> None:
        """A frequent token's steps shrink, and a rare token's stay large."""
        squares = tf.gather(self._token_squares, rows) + tf.reduce_mean(gradients**2, axis=1)
        self._token_squares.scatter_update(tf.IndexedSlices(squares, rows))
        step_sizes = self._hyperparameters.token_learning_rate * tf.math.rsqrt(squares + _EPSILON)
        self._tokens.scatter_sub(tf.IndexedSlices(gradients * step_sizes[:, None], rows))


def _update_average(average: tf.Variable, value: Tensor, step: Tensor, max_decay: float) -> None:
    decay = tf.minimum(max_decay, tf.cast(step / (step + 9), tf.float32))
    average.assign(decay * average + (1 - decay) * value)


def _normalize_rms(gradient: Tensor) -> Tensor:
    return gradient * tf.math.rsqrt(tf.reduce_mean(tf.square(gradient)) + 1e-30)
