"""A form is the set of choices that a state dict does not record. With the weights, it determines a model."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from sageserve_kernels.arrays import Floats
from sageserve_model_store.heads.classifier import ClassifierSpec
from sageserve_model_store.importers.layouts import Block, Hop, Layout, get_hop_width
from sageserve_model_store.importers.state_dicts import Part
from sageserve_model_store.layer import LayerSpec
from sageserve_model_store.layers.steps import StepSpec, compute_output_width
from sageserve_model_store.model import Model, ModelSpec
from sageserve_model_store.scaling import unscaled

ACTIVATIONS = {name: StepSpec(name) for name in ("relu", "elu", "gelu", "tanh")} | {
    "leaky_relu": StepSpec("leaky_relu", slope=0.01),
    "leaky_relu_0.1": StepSpec("leaky_relu", slope=0.1),
    "leaky_relu_0.2": StepSpec("leaky_relu", slope=0.2),
}
WeightedStep = tuple[StepSpec, dict[str, Floats]]
_UNIT_LENGTH: WeightedStep = StepSpec("unit_length"), {}


class Form(NamedTuple):
    layout: Layout
    aggregator: str  # a key of AGGREGATORS
    directed: bool = False
    self_loops: bool = False
    normalize: bool = False  # each convolution's output, as PyG's normalize=True does
    activation: str = "relu"
    last_activation: bool = False  # after the last convolution
    linear_activation: str = "same"  # between linear layers
    encoder_activation: bool = True  # after the last linear layer before the convolutions
    norm_first: bool = True  # before its activation
    bare_norm: str = "none"  # one that has no weights, with each activation of a convolution
    residual: str = "none"
    first_residual: bool = True  # whether the first convolution has one too, where its widths allow
    ending: str = "none"
    across_relations: str = "sum"  # or "mean", in a model with a convolution for each type of edge


# The candidates for each field, with the default first. The layout and the aggregator depend on the state dict.
CHOICES: dict[str, Sequence[Any]] = {
    "directed": (False, True),
    "self_loops": (False, True),
    "normalize": (False, True),
    "activation": tuple(ACTIVATIONS),
    "last_activation": (False, True),
    "linear_activation": ("same", "relu", "none"),
    "encoder_activation": (True, False),
    "norm_first": (True, False),
    "bare_norm": ("none", "layer_norm", "unit_length"),
    "residual": ("none", "after_activation", "before_activation", "before_norm"),
    "first_residual": (True, False),
    "ending": ("none", "activation", "unit_length"),
}


def build_model(
    form: Form, feature_width: int, fanouts: Sequence[int | None], head: ClassifierSpec | None = None
) -> Model:
    """`fanouts` are first hop first. With a `head`, the linear layers after the convolutions become its steps."""
    layout = form.layout
    weights = unscaled(feature_width)
    layers = []
    encoder = [_to_step(layout.input_norm)] if layout.input_norm else []
    encoder += _list_linear_steps(form, layout.encoder, form.encoder_activation)
    ending = {"none": [], "activation": _list_activation_steps(form.activation), "unit_length": [_UNIT_LENGTH]}[
        form.ending
    ]
    tail = _list_linear_steps(form, layout.tail, activate_last=False) + ending

    carried_width = 0
    for index, (hop, fanout) in enumerate(zip(layout.hops, reversed(fanouts))):
        steps = _list_hop_steps(form, index) + _list_jumping_steps(layout, index)
        if hop is layout.hops[-1] and not head:
            steps += tail
        layer = _create_layer(
            form, hop.block.part, fanout, _register_steps(steps, f"layers.{index}", weights), carried_width
        )
        weights |= {f"layers.{index}.{name}": value for name, value in _get_convolution_weights(layer, hop).items()}
        carried_width = compute_output_width(layer.steps, layer.output_width) - get_hop_width(hop)
        layers.append(layer)
    if head:
        head = ClassifierSpec(head.labels, head.multi_label, 0, _register_steps(tail, "classifier", weights))
    spec = ModelSpec(
        feature_width,
        tuple(layers),
        directed=form.directed or None,
        classifier=head,
        encoder=_register_steps(encoder, "encoder", weights),
    )
    return Model(spec, weights)


def _list_hop_steps(form: Form, index: int) -> list[WeightedStep]:
    hop = form.layout.hops[index]
    convolution = hop.block.part
    activated = index < len(form.layout.hops) - 1 or form.last_activation
    has_residual = convolution.input_width == convolution.output_width and (index > 0 or form.first_residual)

    def list_residual_steps(position: str) -> list[WeightedStep]:
        return [(StepSpec("residual"), {})] if has_residual and form.residual == position else []

    norm = [_to_step(hop.block.norm)] if hop.block.norm else []
    if activated and form.bare_norm == "layer_norm":
        ones = np.ones(convolution.output_width, np.float32)
        norm.append((StepSpec("layer_norm"), {"scale": ones, "shift": 0 * ones}))
    return [
        *([_UNIT_LENGTH] if form.normalize else []),
        *list_residual_steps("before_norm"),
        *(norm if form.norm_first else []),
        *list_residual_steps("before_activation"),
        *(_list_activation_steps(form.activation) if activated else []),
        *([] if form.norm_first else norm),
        *list_residual_steps("after_activation"),
        *([_UNIT_LENGTH] if activated and form.bare_norm == "unit_length" else []),
        *_list_linear_steps(form, hop.after, activate_last=True),
    ]


def _list_jumping_steps(layout: Layout, index: int) -> list[WeightedStep]:
    if index == 0 or layout.jumping_knowledge == "none":
        return []
    is_last = index == len(layout.hops) - 1
    widths = [get_hop_width(hop) for hop in layout.hops[: index + 1]]
    width = sum(widths) if layout.jumping_knowledge == "cat" else widths[-1] * (1 if is_last else 2)
    return [(StepSpec(f"{'jump' if is_last else 'carry'}_{layout.jumping_knowledge}", width), {})]


def _list_linear_steps(form: Form, blocks: Sequence[Block], activate_last: bool) -> list[WeightedStep]:
    steps = []
    for block in blocks:
        name = form.activation if form.linear_activation == "same" else form.linear_activation
        activation = _list_activation_steps(name) if block is not blocks[-1] or activate_last else []
        norm = [_to_step(block.norm)] if block.norm else []
        steps += [_to_step(block.part), *(norm + activation if form.norm_first else activation + norm)]
    return steps


def _list_activation_steps(name: str) -> list[WeightedStep]:
    return [] if name == "none" else [(ACTIVATIONS[name], {})]


def _to_step(part: Part) -> WeightedStep:
    return StepSpec(part.kind, part.output_width if part.kind == "linear" else 0), part.weights


def _register_steps(steps: list[WeightedStep], group: str, weights: dict[str, Floats]) -> tuple[StepSpec, ...]:
    """Add the steps' weights to `weights` under `group`, and return their specs."""
    for index, (_, own) in enumerate(steps):
        weights |= {f"{group}.steps.{index}.{name}": value for name, value in own.items()}
    return tuple(spec for spec, _ in steps)


def _create_layer(
    form: Form, part: Part, fanout: int | None, steps: tuple[StepSpec, ...], carried_width: int
) -> LayerSpec:
    aggregator = f"self{form.aggregator}" if form.self_loops else form.aggregator
    hidden_width = len(part.weights["neighbor"]) if "pool" in part.weights else 0
    widths = part.input_width, part.output_width
    return LayerSpec(aggregator, *widths, fanout, hidden_width, relu=False, steps=steps, carried_width=carried_width)


def _get_convolution_weights(layer: LayerSpec, hop: Hop) -> dict[str, Floats]:
    # A layer built with no bias, or with no root weight, has zeros there.
    shapes = {name: shape for name, shape in layer.compute_shapes().items() if not name.startswith("steps.")}
    weights = {name: np.zeros(shape, np.float32) for name, shape in shapes.items()} | hop.block.part.weights
    if hop.skip:
        weights["self"] = weights.get("self", 0) + hop.skip.weights["weight"]
        weights["bias"] = weights["bias"] + hop.skip.weights["bias"]
    return weights
