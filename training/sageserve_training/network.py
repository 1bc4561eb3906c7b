"""A model's forward pass in TensorFlow, with dropout. The weights are arguments, and the optimizer owns them."""

import numpy as np
import tensorflow as tf

from sageserve_model_store.encoders.encoder import Encoder
from sageserve_model_store.heads.classifier import compute_logits
from sageserve_model_store.layers.aggregators import AGGREGATORS
from sageserve_model_store.layers.ops import ReducedNeighbors, Tensor, Weights
from sageserve_model_store.model import create_layer
from sageserve_model_store.spec import TOKENS, ModelSpec
from sageserve_training.architecture import can_average_inputs
from sageserve_training.hyperparameters import Hyperparameters
from sageserve_training.samplers.batch import Batch, KindInputs, KindRuns, create_dropout_masks
from sageserve_training.tensorflow_ops import TENSORFLOW, GatheredNeighbors

DECODER = "decoder"  # the weight that only the reconstruction loss uses
_DECODER_GAIN = 10  # raises its effective learning rate
_MIN_INPUT_DROPOUT_WIDTH = 256
_INPUT_DROPOUT_SALT = 100


class Network:
    """In `weights`, TOKENS has only the batch's `token_rows`. Without a `dropout_seed`, nothing is dropped."""

    def __init__(self, spec: ModelSpec, hyperparameters: Hyperparameters, rng: np.random.Generator) -> None:
        def create_masks(width: int, rate: float) -> Tensor | None:
            shape = hyperparameters.dropout_mask_count, width
            return tf.constant(create_dropout_masks(rng, shape, rate)) if rate else None

        self.spec = spec
        self._masks = create_masks(spec.dimension, hyperparameters.dropout)
        # Without an encoder, the sampler drops inputs, before it averages them.
        self._input_masks = [
            create_masks(width, hyperparameters.input_dropout)
            if spec.encoder and width >= _MIN_INPUT_DROPOUT_WIDTH
            else None
            for width in spec.input_widths
        ]

    def embed(self, weights: Weights, batch: Batch, dropout_seed: Tensor | None = None) -> Tensor:
        """Return (seed_count, dimension)."""
        by_kind = [self._encode(weights, kind, inputs, dropout_seed) for kind, inputs in enumerate(batch.inputs)]
        for index, level in enumerate(batch.layers):
            states = tf.concat(by_kind, 0)
            if index or self.spec.encoder:
                states = _apply_dropout(states, self._masks, dropout_seed, index)
            if index == 0 and can_average_inputs(self.spec):
                layer = create_layer(self.spec, 0, 0, weights, TENSORFLOW)
                by_kind = [layer.update(layer.compute_own(states), ReducedNeighbors(batch.input_means))]
            else:
                by_kind = self._run_layer(weights, index, level, states, [tf.shape(rows)[0] for rows in by_kind])
        return tf.gather(tf.concat(by_kind, 0), batch.seeds)

    def compute_logits(self, weights: Weights, embeddings: Tensor, dropout_seed: Tensor | None = None) -> Tensor:
        assert self.spec.classifier
        unused_salt = len(self.spec.layers) if self.spec.encoder else 0
        embeddings = _apply_dropout(embeddings, self._masks, dropout_seed, unused_salt)
        return compute_logits(self.spec.classifier, weights, embeddings, TENSORFLOW)

    def compute_reconstruction_loss(self, weights: Weights, batch: Batch, embeddings: Tensor) -> Tensor:
        """Return the relative squared error of a linear map from embeddings to inputs and their neighbours' mean."""
        count = tf.shape(embeddings)[0]
        own = batch.inputs[0].numbers
        inputs = tf.concat([own[:count], (batch.input_means if can_average_inputs(self.spec) else own)[:count]], 1)
        errors = _DECODER_GAIN * TENSORFLOW.normalize(embeddings) @ weights[DECODER] - inputs
        return tf.reduce_sum(tf.square(errors)) / (tf.reduce_sum(tf.square(inputs)) + 1e-9)

    def create_batch_signature(self) -> Batch:
        """Row counts are unspecified, so that no batch makes TensorFlow trace the step again."""

        def create_matrix(width: int) -> tf.TensorSpec:
            return tf.TensorSpec((None, width), tf.float32)

        spec = self.spec
        indices, factors = tf.TensorSpec((None,), tf.int32), tf.TensorSpec((None,), tf.float32)
        inputs = tuple(KindInputs(create_matrix(width), indices, indices, factors) for width in spec.input_widths)
        input_means = create_matrix(spec.input_widths[0] if can_average_inputs(spec) else 0)
        level = tuple(
            KindRuns(indices, indices, indices, create_matrix(kind.summary_width), factors) for kind in spec.kinds
        )
        return Batch(indices, inputs, input_means, (level,) * len(spec.layers), indices)

    def _encode(self, weights: Weights, kind: int, inputs: KindInputs, dropout_seed: Tensor | None) -> Tensor:
        def add_tokens(values: Tensor) -> Tensor:
            vectors = tf.gather(weights[TOKENS], inputs.token_indices) * inputs.token_weights[:, None]
            return values + tf.math.unsorted_segment_sum(vectors, inputs.token_owners, tf.shape(values)[0])

        numbers = _apply_dropout(inputs.numbers, self._input_masks[kind], dropout_seed, _INPUT_DROPOUT_SALT + kind)
        return Encoder(self.spec, kind, weights, TENSORFLOW)(numbers, add_tokens)

    def _run_layer(
        self, weights: Weights, index: int, level: tuple[KindRuns, ...], states: Tensor, row_counts: list[Tensor]
    ) -> list[Tensor]:
        """Return the new states of each kind. `states` has `row_counts[kind]` rows for each kind in turn."""
        layers = [create_layer(self.spec, index, kind, weights, TENSORFLOW) for kind in range(len(level))]
        spec = self.spec.layers[index]
        if len(layers) > 1 and spec.hidden_width:  # a message uses the weights of the sender's kind
            senders = zip(layers, tf.split(states, row_counts))
            messages = tf.concat([layer.compute_message(rows) for layer, rows in senders], 0)
        else:
            messages = layers[0].compute_message(states)
        max_run_length = (spec.fanout or 0) + AGGREGATORS[spec.aggregator].self_count
        return [
            layer.update(
                layer.compute_own(tf.gather(states, runs.own)),
                GatheredNeighbors(messages, runs, layer.run_count, max_run_length, kind.is_weighted),
                runs.summaries,
            )
            for layer, runs, kind in zip(layers, level, self.spec.kinds)
        ]


def _apply_dropout(values: Tensor, masks: Tensor | None, seed: Tensor | None, salt: int) -> Tensor:
    if seed is None or masks is None:
        return values
    rows = tf.random.stateless_uniform(tf.shape(values)[:1], [seed, salt], 0, masks.shape[0], tf.int32)
    return values * tf.gather(masks, rows)
