"""Building a model's spec from the hyperparameters and the data."""

from dataclasses import replace
from typing import Any

import numpy as np

from sageserve_graph_store.schema import RelationDirection
from sageserve_graph_store.timestamps import NO_TIME
from sageserve_kernels.arrays import Flags
from sageserve_model_store.heads.classifier import ClassifierSpec
from sageserve_model_store.layer import LayerSpec
from sageserve_model_store.layers.aggregators import AGGREGATORS
from sageserve_model_store.layers.steps import StepSpec
from sageserve_model_store.layers.summaries import AGE_STEPS
from sageserve_model_store.spec import KindSpec, ModelSpec, SideSpec
from sageserve_tables.dataset import Dataset
from sageserve_training.encoders import InputEncoding
from sageserve_training.hyperparameters import Hyperparameters

_CONTEXT_FANOUT = 25  # in a recommender, of every sample but that of the user's items
_MAX_WEIGHT_RATIO = 4  # between the 99th and the 1st percentile of a recommender's weights, after the exponent


def can_average_inputs(spec: ModelSpec) -> bool:
    """Return whether the first layer's reduction has no weights before it, so that the sampler can compute it."""
    return spec.has_single_sample and not spec.encoder and AGGREGATORS[spec.layers[0].aggregator].linear


def create_classifier(labels: tuple[str, ...], multi_label: bool, hyperparameters: Hyperparameters) -> ClassifierSpec:
    if hyperparameters.has_encoder:  # the last layer then ends in a ReLU, and serves as the head's hidden layer
        return ClassifierSpec(labels, multi_label, 0, (StepSpec("linear", len(labels)),))
    return ClassifierSpec(labels, multi_label, hyperparameters.dim)


def create_spec(
    data: Dataset, encoding: InputEncoding, head: dict[str, Any], hyperparameters: Hyperparameters
) -> ModelSpec:
    """Return a spec with no encoder. `head` holds the fields that define what the model predicts."""
    scaling, classifier = encoding.scaling, head.get("classifier")
    input_width = scaling.input_width if scaling and not hyperparameters.has_encoder else hyperparameters.dim
    layers = _create_layers(hyperparameters, input_width, activates_output=bool(classifier and classifier.steps))
    if scaling is None:
        return ModelSpec(0, layers, folds_text=True, **head)
    return ModelSpec(data.features.shape[1], layers, data.feature_names, data.directed, scaling.after, **head)


def add_encoder(
    spec: ModelSpec, data: Dataset, encoding: InputEncoding, training_edges: Flags, hyperparameters: Hyperparameters
) -> ModelSpec:
    """Return `spec` with a learned encoder for each kind, and a sample for each relation in `training_edges`."""
    schema = data.schema
    relations = set(np.unique(data.edges.relations[training_edges]).tolist())
    kinds = []
    for kind, columns, sides in zip(schema.kinds, encoding.columns, schema.sides_by_kind):
        sampled = (side for side in sides if side.sampled and side.relation in relations)
        side_specs = tuple(_create_side(data, side, training_edges, hyperparameters) for side in sampled)
        kinds.append(KindSpec(kind.name, columns, side_specs))
    return replace(
        spec,
        kinds=tuple(kinds),
        scaled_width=encoding.scaling.input_width if encoding.scaling else 0,
        encoder=(StepSpec("linear", hyperparameters.dim),),
        after_tokens=() if spec.recommends else (StepSpec("relu"),),
        token_count=len(encoding.vocabulary),
        half_life=schema.half_life,
        keep=data.keep,
        **_fit_age_scale(data, training_edges),
    )


def fit_weight_exponent(data: Dataset, training_edges: Flags) -> float:
    """Return the power of the recommended relation's weights that removes a heavy tail, or 0 if it has no weights."""
    relation = data.schema.relation_numbers[data.recommend]
    weights = data.edges.weights[training_edges & (data.edges.relations == relation)]
    if not (data.schema.relations[relation].accumulates or (weights != 1).any()):
        return 0.0
    low, high = np.quantile(np.log(weights, dtype=np.float64), [0.01, 0.99])
    return float(np.log(_MAX_WEIGHT_RATIO) / max(high - low, np.log(_MAX_WEIGHT_RATIO)))


def _create_layers(hyperparameters: Hyperparameters, input_width: int, activates_output: bool) -> tuple[LayerSpec, ...]:
    aggregator, dim = hyperparameters.aggregator, hyperparameters.dim
    hidden_width = max(1, dim // 4) if aggregator == "lstm" else dim
    layers = []
    for index, fanout in enumerate(reversed(hyperparameters.fanouts)):
        is_last = index == len(hyperparameters.fanouts) - 1
        has_relu = activates_output or not is_last
        steps = {
            "residual": hyperparameters.residual and (index > 0 or hyperparameters.has_encoder),
            "layer_norm": hyperparameters.layer_norm and has_relu,
        }
        is_normalized = hyperparameters.normalize == "every" or (hyperparameters.normalize == "final" and is_last)
        layers.append(
            LayerSpec(
                aggregator=aggregator,
                input_width=dim if index else input_width,
                output_width=dim,
                fanout=fanout,
                hidden_width=hidden_width if AGGREGATORS[aggregator].compute_shapes(1, 1) else 0,
                relu=has_relu,
                normalize="after_activation" if is_normalized else "none",
                steps=tuple(StepSpec(name) for name, is_enabled in steps.items() if is_enabled),
            )
        )
    return tuple(layers)


def _create_side(
    data: Dataset, side: RelationDirection, training_edges: Flags, hyperparameters: Hyperparameters
) -> SideSpec:
    schema = data.schema
    relation = schema.relations[side.relation]
    spec = SideSpec(side.name, schema.kinds[side.neighbor].name, schema.symmetric[side.relation], relation.timed)
    if relation.key_column and side.number % 2 and not relation.many_keys:
        return spec  # the sample has one member, with the node's own time
    samples_items = relation.name == data.recommend and side.number == schema.get_source_side(side.relation)
    if samples_items:
        spec = replace(spec, weight_exponent=fit_weight_exponent(data, training_edges))
    elif data.recommend:
        spec = replace(spec, max_fanout=_CONTEXT_FANOUT)
    return replace(spec, summarized=True, windows=hyperparameters.windows if relation.timed else ())


def _fit_age_scale(data: Dataset, training_edges: Flags) -> dict[str, Any]:
    """Return logarithmic steps that span from the short gaps between one node's edges to the whole period."""
    is_timed = training_edges & (data.edges.times != NO_TIME)
    times = np.tile(data.edges.times[is_timed], 2)
    nodes = np.concatenate([data.edges.sources[is_timed], data.edges.targets[is_timed]])
    order = np.lexsort((times, nodes))
    gaps = np.diff(times[order])[np.diff(nodes[order]) == 0]
    if not (gaps > 0).any():
        return {}
    unit = float(np.quantile(gaps[gaps > 0], 0.05))
    return {"age_unit": unit, "age_step": float(np.log2(1 + np.ptp(times) / unit) / AGE_STEPS)}
