"""Hyperparameters, and their two presets. All values were chosen on the validation rows of public data sets."""

from dataclasses import dataclass, replace

import numpy as np

from sageserve_graph_store.schema import Schema
from sageserve_model_store.layers.aggregators import AGGREGATORS
from sageserve_model_store.scaling import Scaling
from sageserve_tables.dataset import TRAIN, Dataset
from sageserve_training.options import Loss, NormalizedLayers, Objective, TrainOptions
from sageserve_training.scaling import MIN_WIDE_FEATURES

MANY_LABELS = 25_000
_MIN_LARGE_GRAPH_NODES = 50_000  # from this size a recommender's vectors are shorter, to limit its index's memory
_MIN_HIGH_RANK = 1024  # with more users and items than this, they are longer, or rare items would lose their detail


@dataclass(frozen=True)
class Hyperparameters:
    """The defaults are the feature preset, in which the first layer reads a scaled feature vector directly."""

    objective: Objective = "supervised"
    seed: int = 0

    # Architecture.
    aggregator: str = "selfmean"
    fanouts: tuple[int, ...] = (25, 10)
    dim: int = 256
    normalize: NormalizedLayers = "final"
    residual: bool = False
    layer_norm: bool = False
    has_encoder: bool = False  # whether a learned encoder, with token vectors, precedes the first layer
    windows: tuple[int, ...] = ()  # a timed sample also aggregates its newest n members, for each n
    min_id_degree: int = 3  # for a node's id to get a token vector
    max_id_count: int = 100_000

    # Schedule.
    epochs: int | None = None
    batch_size: int = 512
    makes_passes: bool = True  # whether an epoch iterates over shuffled examples, or draws independent batches
    validation_interval: int = 50  # the maximum number of steps between validations
    early_stopping_epochs: int = 6  # the number of such intervals without improvement that stops training
    max_steps: int = 4000  # unless `makes_passes`
    max_validation_rows: int = 4096
    validation_batch_size: int | None = None  # None is `batch_size`

    # Optimizer.
    learning_rate: float = 0.003
    weight_decay: float = 1.0
    average_decay: float = 0.98  # of the moving average of the weights
    token_learning_rate: float = 0.01
    # If not 0, the first layer's matrices use SGD, at this fraction of `learning_rate`. Adam would move the weights of
    # a rare word as far as those of a frequent one.
    first_layer_sgd_factor: float = 0.0
    # A linear aggregator's self matrix is parameterized as self_gain * its variable + neighbor_gain * the neighbour
    # matrix. The second term is omitted if the node is a member of its own sample.
    self_gain: float = 1.0
    neighbor_gain: float = 0.0
    # If not 0, linear aggregators are initialized to this multiple of a projection on the principal directions.
    spectral_gain: float = 0.0

    # Regularization.
    dropout: float = 0.5  # of hidden states
    input_dropout: float = 0.0  # of wide inputs
    token_dropout: float = 0.1
    id_dropout: float = 0.5  # high, so that the model also works for new nodes, whose ids have no vector
    dropout_mask_count: int = 2048

    # Losses.
    class_weights: bool = False
    loss: Loss = "absolute"  # of a number
    label_smoothing: float = 0.1
    walk_length: int = 1
    temperature: float = 0.5  # divides cosines
    reconstruction_weight: float = 0.0  # of a loss for recovering the features from the embedding

    # Ranking.
    truncation_probability: float = 0.5  # that a source keeps only a few of its edges in a step
    max_targets_per_source: int = 64  # in a step
    max_candidates: int = 1024  # with more targets than this, the softmax is sampled
    svd_shrinkage: float = 2.0
    prior_item_count: float = 10.0


_ENCODER_PRESET = Hyperparameters(
    aggregator="mean",
    fanouts=(25, 25),
    dim=64,
    normalize="none",
    layer_norm=True,
    has_encoder=True,
    windows=(2, 6),
    batch_size=256,
    makes_passes=False,
    early_stopping_epochs=8,
    max_validation_rows=8192,
    validation_batch_size=1024,
    learning_rate=0.002,
    weight_decay=0.1,
    average_decay=0.99,
    dropout=0.2,
    input_dropout=0.5,
    dropout_mask_count=1024,
    label_smoothing=0.0,
    temperature=0.1,
)
_RECOMMENDER_PRESET = replace(
    _ENCODER_PRESET,
    fanouts=(1024,),  # one hop over nearly all of a user's items ranks better than two short hops
    dim=256,
    min_id_degree=1,
    batch_size=128,
    validation_interval=25,
    early_stopping_epochs=6,
    learning_rate=0.001,
    dropout=0.0,
    input_dropout=0.0,
    id_dropout=0.1,
    max_candidates=4096,
)


def needs_encoder(data: Dataset, options: TrainOptions) -> bool:
    """Raw columns and a recommender's items need token vectors, and regression gains from the degree summaries."""
    is_regression = options.objective == "supervised" and bool(data.examples and data.examples.labels is None)
    return is_regression or bool(data.recommend) or not data.schema.is_dense


def get_default_fanouts(schema: Schema, is_regression: bool) -> tuple[int, ...]:
    """Return the fanouts of every task but recommending, before the data has been read."""
    return (_ENCODER_PRESET if is_regression or not schema.is_dense else Hyperparameters()).fanouts


def get_dimension(data: Dataset, options: TrainOptions) -> int:
    if needs_encoder(data, options):
        return choose_encoder_preset(options, data).dim
    return options.dim or Hyperparameters.dim


def choose_encoder_preset(options: TrainOptions, data: Dataset) -> Hyperparameters:
    recommends = bool(data.recommend)
    preset = _RECOMMENDER_PRESET if recommends else _ENCODER_PRESET
    if recommends and len(data.ids) >= _MIN_LARGE_GRAPH_NODES:
        preset = replace(preset, dim=128)
    elif recommends and _bound_interaction_rank(data) > _MIN_HIGH_RANK:
        preset = replace(preset, dim=512)
    if recommends and options.aggregator == "lstm":  # it is unrolled, with one step for each neighbour
        preset = replace(preset, fanouts=(25,))
    if not recommends and options.objective != "supervised":
        temperature = 0.3 if options.objective == "paper" else preset.temperature
        preset = replace(preset, normalize="final", temperature=temperature)
    if (examples := data.examples) and examples.numbers is not None:
        numbers = examples.numbers[examples.split == TRAIN]
        # The absolute error predicts the median. That would be 0, or else a window's total would not add up.
        if data.horizon or 2 * (numbers == 0).sum() > len(numbers):
            preset = replace(preset, loss="squared")
    return replace(preset, **options.overrides)


def _bound_interaction_rank(data: Dataset) -> int:
    """Return the number of users or of items in the recommended relation, whichever is less."""
    endpoints = data.edges.endpoints[data.edges.relations == data.schema.relation_numbers[data.recommend]]
    return min(len(np.unique(column)) for column in endpoints.T)


def choose_feature_preset(options: TrainOptions, scaling: Scaling, label_count: int) -> Hyperparameters:
    """`label_count` is the number of labelled training nodes, or 0 in unsupervised training."""
    preset = _tune_for_many_labels(options) if label_count >= MANY_LABELS else _tune_for_features(options, scaling)
    return replace(
        replace(preset, **options.overrides), dropout=preset.dropout
    )  # the preset derives it from the option


def _tune_for_many_labels(options: TrainOptions) -> Hyperparameters:
    """Overfitting is unlikely, and strong regularization would slow convergence and lower accuracy."""
    dropout = 0.2 if options.dropout is None else options.dropout
    # A high learning rate kills the units of a pool or an LSTM.
    is_linear = AGGREGATORS[options.aggregator or Hyperparameters.aggregator].linear
    learning_rate = 0.01 if is_linear else Hyperparameters.learning_rate
    # A node's own values are several times as large as the mean of its neighbours', and would dominate initially.
    return Hyperparameters(learning_rate=learning_rate, weight_decay=0.3, dropout=dropout, self_gain=0.3)


def _tune_for_features(options: TrainOptions, scaling: Scaling) -> Hyperparameters:
    supervised = options.objective == "supervised"
    dropout = 0.5 if options.dropout is None else options.dropout
    is_wide = scaling.after != "clip" and scaling.input_width >= MIN_WIDE_FEATURES
    # Input dropout removes too much information from a narrow table.
    preset = Hyperparameters(input_dropout=dropout * is_wide, dropout=dropout if supervised else 0.4 * dropout)
    is_word_counts = scaling.after == "unit_length"
    if is_word_counts:
        # One node has few words, so its self matrix is tied to the neighbour matrix.
        preset = replace(preset, self_gain=0.2, neighbor_gain=0.3)
    if supervised and is_word_counts:
        # Thousands of rare words overfit a few labels, so the initial weights and the learning rate are small.
        preset = replace(preset, learning_rate=0.001, spectral_gain=0.3, first_layer_sgd_factor=0.3)
        return replace(preset, dropout=dropout**0.5, label_smoothing=0.0)
    if is_wide and not supervised:
        # With no labels to select features, the model stays near the directions of highest variance.
        preset = replace(preset, spectral_gain=1.0, weight_decay=0.0, dropout=0.0)
        if is_word_counts:
            return replace(preset, learning_rate=0.0003, temperature=2.0)
        return replace(preset, learning_rate=0.001, temperature=1.0, self_gain=2.0, neighbor_gain=0.3)
    if scaling.after == "clip" and options.objective == "contrastive":
        # With few features, the contrastive loss alone would discard the node's own.
        return replace(preset, dropout=0.0, reconstruction_weight=5.0)
    return preset
