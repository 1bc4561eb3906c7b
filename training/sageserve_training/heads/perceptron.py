"""Fitting the network's term for the aggregates: a multilayer perceptron over the quantiles of the features.

It is fitted apart from the layers. Vectors overfit their training labels, so a term that also read them would
learn to ignore the aggregates.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import tensorflow as tf

from sageserve_kernels.arrays import Floats
from sageserve_model_store.aggregates.features import encode_quantiles
from sageserve_model_store.aggregates.layout import CATEGORY, build_layout
from sageserve_model_store.aggregates.spec import KNOT_COUNT
from sageserve_model_store.layers.ops import NUMPY, Tensor, Weights, get_weight_group
from sageserve_model_store.layers.steps import Steps, StepSpec, compute_step_shapes
from sageserve_model_store.spec import AGGREGATE_HEAD, INPUT_COLUMNS, INPUT_KNOTS, ModelSpec
from sageserve_training.heads.rows import FeatureRows
from sageserve_training.hyperparameters import Hyperparameters
from sageserve_training.optimizers import FlatAdamW
from sageserve_training.samplers.batch import NO_INDICES, create_dropout_masks
from sageserve_training.tasks.task import SupervisedTask
from sageserve_training.tensorflow_ops import TENSORFLOW

_HIDDEN_WIDTHS = (128, 64)
_MAX_KNOT_ROWS = 8192
_MAX_FLAGGED_CODES = 32  # of one category
_PRESET = Hyperparameters(
    batch_size=256,
    validation_interval=25,
    early_stopping_epochs=16,
    learning_rate=0.002,
    weight_decay=1.0,
    average_decay=0.99,
    input_dropout=0.1,
)
_STEPS_TIMES_INPUTS, _MIN_STEP_LIMIT = 1_200_000, 1000  # limit the time that many inputs take
_MIN_IMPROVEMENT = 5e-4  # of the validation loss, relative


class Perceptron(NamedTuple):
    steps: tuple[StepSpec, ...]
    weights: dict[str, np.ndarray]  # under the model's names, with outputs in the task's own unit
    step_count: int

    def compute_logits(self, features: Floats) -> Floats:
        inputs = encode_quantiles(features, self.weights[INPUT_COLUMNS], self.weights[INPUT_KNOTS])
        return np.asarray(Steps(self.steps, get_weight_group(self.weights, AGGREGATE_HEAD), NUMPY)(inputs))


def fit_perceptron(
    spec: ModelSpec,
    task: SupervisedTask,
    rows: FeatureRows,
    validation: FeatureRows | None,
    on_stage: Callable[[str], object],
    max_steps: int | None = None,
) -> Perceptron | None:
    """Stop early by `validation`, if any. Return None if no feature varies among `rows`."""
    columns, knots = _fit_knots(spec, rows.features)
    if not len(columns):
        return None
    max_steps = max_steps or int(np.clip(_STEPS_TIMES_INPUTS // len(columns), _MIN_STEP_LIMIT, _PRESET.max_steps))
    rng = np.random.default_rng(task.hyperparameters.seed)
    steps = tuple(step for width in _HIDDEN_WIDTHS for step in (StepSpec("linear", width), StepSpec("relu")))
    steps += (StepSpec("linear", rows.targets.shape[1]),)
    output = f"steps.{len(steps) - 1}"
    optimizer = FlatAdamW(_initialize_weights(steps, len(columns), output, task.compute_prior_logits(), rng), _PRESET)

    def compute_loss(weights: Weights, inputs: Tensor, targets: Tensor) -> Tensor:
        return tf.reduce_mean(task.compute_row_losses(Steps(steps, weights, TENSORFLOW)(inputs), targets))

    def apply_step(inputs: Tensor, targets: Tensor) -> Tensor:
        return optimizer.apply_step(lambda weights: compute_loss(weights, inputs, targets), NO_INDICES)

    def compute_average_loss(inputs: Tensor, targets: Tensor) -> Tensor:
        return compute_loss(optimizer.get_average(NO_INDICES), inputs, targets)

    signature = [tf.TensorSpec((None, len(columns)), tf.float32), task.target_signature]
    step, evaluate = (
        tf.function(each, signature, jit_compile=False, autograph=False) for each in (apply_step, compute_average_loss)
    )
    inputs = encode_quantiles(rows.features, columns, knots)
    held_out = validation and tuple(
        map(tf.constant, (encode_quantiles(validation.features, columns, knots), validation.targets))
    )
    masks = create_dropout_masks(rng, (_PRESET.dropout_mask_count, len(columns)), _PRESET.input_dropout)
    best_loss, best_step, best_weights = np.inf, max_steps, None
    for step_count in range(1, max_steps + 1):
        batch = rng.integers(len(inputs), size=_PRESET.batch_size)
        step(inputs[batch] * masks[rng.integers(len(masks), size=len(batch))], rows.targets[batch])
        on_stage("perceptron")
        if held_out and step_count % _PRESET.validation_interval == 0:
            if (loss := float(evaluate(*held_out))) < best_loss * (1 - _MIN_IMPROVEMENT):
                best_loss, best_step, best_weights = loss, step_count, optimizer.export_average()
            if step_count - best_step >= _PRESET.early_stopping_epochs * _PRESET.validation_interval:
                break
    weights = task.rescale_output(best_weights or optimizer.export_average(), output)
    named = {f"{AGGREGATE_HEAD}.{name}": value for name, value in weights.items()}
    return Perceptron(steps, named | {INPUT_COLUMNS: columns, INPUT_KNOTS: knots}, best_step)


def _fit_knots(spec: ModelSpec, features: Floats) -> tuple[np.ndarray, Floats]:
    """Return each input's feature, and its knots: a varying number's quantiles, or a frequent category's code."""
    ordered = np.sort(features[:: 1 + len(features) // _MAX_KNOT_ROWS], axis=0)  # NaN is last
    present_counts = (~np.isnan(ordered)).sum(axis=0)
    ranks = np.rint(np.linspace(0, np.maximum(present_counts - 1, 0), KNOT_COUNT)).astype(np.int64)
    knots = np.take_along_axis(ordered, ranks, axis=0).T
    is_number = np.array([position.transform != CATEGORY for position in build_layout(spec).positions])
    numbers, categories = np.flatnonzero(is_number & (knots[:, 0] < knots[:, -1])), np.flatnonzero(~is_number)
    counts = (ordered[:, categories, None] == np.arange(_MAX_FLAGGED_CODES)).sum(axis=0)
    flagged, codes = np.nonzero((counts > 0) & (counts < len(ordered)))
    all_knots = np.vstack([knots[numbers], codes[:, None].repeat(KNOT_COUNT, axis=1)])
    return np.append(numbers, categories[flagged]).astype(np.int32), np.ascontiguousarray(all_knots, np.float32)


def _initialize_weights(
    steps: tuple[StepSpec, ...], input_count: int, output: str, prior_logits: Floats, rng: np.random.Generator
) -> dict[str, Floats]:
    """Return Glorot-uniform hidden layers, and an output layer that starts at the prior."""
    weights = {}
    for name, shape in compute_step_shapes(steps, input_count).items():
        bound = np.sqrt(6 / sum(shape)) if len(shape) == 2 and not name.startswith(output) else 0
        weights[name] = rng.uniform(-bound, bound, shape).astype(np.float32)
    return weights | {f"{output}.bias": prior_logits}
