"""A model: its architecture and its weights."""

from dataclasses import dataclass, field
from functools import cached_property
from itertools import chain
from typing import Any, get_args

import numpy as np

from sageserve.errors import InvalidInputError, ModelError, quote
from sageserve_model_store.aggregates.layout import build_layout
from sageserve_model_store.formats.current import serialize_spec
from sageserve_model_store.heads.blend import PredictorMixin
from sageserve_model_store.heads.trees import TREE_DTYPES, check_trees
from sageserve_model_store.layer import Layer, Normalization
from sageserve_model_store.layers.aggregators import AGGREGATORS
from sageserve_model_store.layers.ops import NUMPY, Ops, Weights, get_weight_group
from sageserve_model_store.layers.steps import STEPS
from sageserve_model_store.ranking.spec import FEATURE_NAMES
from sageserve_model_store.scaling import AfterScaling, Scaling
from sageserve_model_store.spec import INPUT_COLUMNS, VOCABULARY
from sageserve_model_store.spec import ModelSpec as ModelSpec  # the docs import it from here
from sageserve_model_store.weights import check_weights, compute_content_id

MAX_FANOUT = 10_000


@dataclass(frozen=True, eq=False)
class Model(PredictorMixin):
    spec: ModelSpec
    weights: dict[str, Any]
    provenance: dict[str, Any] = field(default_factory=dict)  # how it was made; never affects a vector

    def __post_init__(self) -> None:
        spec = self.spec
        _check_steps(spec)
        _check_layers(spec)
        floats = dict(self.weights)
        if spec.token_count:
            vocabulary = floats.pop(VOCABULARY, np.empty(0, np.uint64))
            if (vocabulary.dtype, vocabulary.shape) != (np.uint64, (spec.token_count,)):
                raise ModelError(
                    f"`vocabulary` is {vocabulary.dtype} {vocabulary.shape}; expected uint64 {(spec.token_count,)}."
                )
        check_weights(floats, spec.compute_shapes(), TREE_DTYPES | {INPUT_COLUMNS: np.int32})
        _check_aggregates(spec, floats)
        if spec.feature_width and not np.isin(floats["scaling.column"], np.arange(spec.feature_width)).all():
            raise ModelError(f"The scaling names a feature outside the {spec.feature_width} that the model takes.")
        if spec.after_scaling not in get_args(AfterScaling):
            raise ModelError(f"after_scaling is {quote(spec.after_scaling)}; expected {get_args(AfterScaling)}.")

    @cached_property
    def id(self) -> str:
        """A hash of everything that determines the model's outputs."""
        return compute_content_id(serialize_spec(self.spec), self.weights)

    def set_stored_id(self, model_id: str) -> None:
        """Keep the id under which the model was stored, which hashes that format's fields."""
        vars(self)["id"] = model_id

    @cached_property
    def scaling(self) -> Scaling:
        """Of the dense vector, in the model's own order of features."""
        return Scaling(self.weights, self.spec.after_scaling, self.spec.feature_width)


def create_layer(
    spec: ModelSpec, index: int, kind: int, weights: Weights, ops: Ops = NUMPY, project_first: bool = False
) -> Layer:
    """Return layer `index` for the nodes of one kind. `weights` are the whole model's."""
    own_weights = get_weight_group(weights, spec.get_group_name(f"layers.{index}", kind))
    return Layer(spec.layers[index], own_weights, ops, project_first, spec.kinds[kind].run_count)


def parse_fanouts(text: str) -> tuple[int | None, ...]:
    """Parse fanouts, first hop first. `all` takes every neighbour."""
    parts = [part.strip().lower() for part in text.split(",")]
    if not all(part == "all" or (part.isdecimal() and 1 <= int(part) <= MAX_FANOUT) for part in parts):
        raise InvalidInputError(
            f"`fanouts` is {quote(text)}; expected a number from 1 to {MAX_FANOUT:,} for each hop, as in 25,10."
        )
    return tuple(None if part == "all" else int(part) for part in parts)


def _check_layers(spec: ModelSpec) -> None:
    if not (layers := spec.layers):
        raise ModelError("The model has no layers.")
    for index, layer in enumerate(layers):
        if layer.aggregator not in AGGREGATORS:
            raise ModelError(f"Layer {index} has the aggregator {layer.aggregator}; known: {', '.join(AGGREGATORS)}.")
        if layer.fanout is not None and not 1 <= layer.fanout <= MAX_FANOUT:
            raise ModelError(f"Layer {index} has the fanout {layer.fanout}; expected 1 to {MAX_FANOUT:,}.")
        if layer.normalize not in get_args(Normalization):
            raise ModelError(f"Layer {index} has normalize={layer.normalize}; expected {get_args(Normalization)}.")
    for index, (width, layer) in enumerate(zip(spec.state_widths, layers)):
        if width != layer.input_width + layer.carried_width:
            source = f"Layer {index - 1}" if index else "The encoder"
            raise ModelError(f"{source} gives {width} values, but layer {index} takes {layer.input_width}.")


def _check_aggregates(spec: ModelSpec, weights: Weights) -> None:
    width = len(build_layout(spec).positions)
    if spec.aggregates and spec.aggregates.width != width:
        raise ModelError(f"The aggregates have {width} values, but their `width` is {spec.aggregates.width}.")
    if not np.isin(weights.get(INPUT_COLUMNS, ()), np.arange(width)).all():
        raise ModelError(f"The weight {INPUT_COLUMNS} names a feature outside the {width} that the model has.")
    if spec.trees and spec.ranker:
        check_trees(weights, len(FEATURE_NAMES), 1)
    elif spec.trees:
        check_trees(weights, width, len(spec.classifier.labels) if spec.classifier else 0)


def _check_steps(spec: ModelSpec) -> None:
    head = ((spec.classifier and spec.classifier.steps) or ()) + (spec.aggregates.steps if spec.aggregates else ())
    for step in chain(spec.encoder, spec.after_tokens, head, *(layer.steps for layer in spec.layers)):
        if step.name not in STEPS:
            raise ModelError(f"The model has the step {quote(step.name)}; known: {', '.join(STEPS)}.")
