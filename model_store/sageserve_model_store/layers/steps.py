"""Per-node operations before and after a convolution. A new step is one class, listed in STEPS."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import reduce
from typing import NamedTuple

from sageserve_model_store.layers.aggregators import Shapes
from sageserve_model_store.layers.ops import Ops, Tensor, Weights, get_weight_group

_EPSILON = 1e-5  # PyTorch's


@dataclass(frozen=True)
class StepSpec:
    name: str
    width: int = 0  # of its output, if that is not its input's
    slope: float = 0.0  # of a leaky ReLU


class LayerInput(NamedTuple):
    """The node's own input to its layer."""

    own: Tensor
    earlier: Tensor | None  # the outputs of earlier layers, for jumping knowledge


class Step:
    reads_input = False

    def __init__(self, spec: StepSpec, weights: Weights, ops: Ops) -> None:
        self.spec = spec
        self.weights = weights
        self.ops = ops

    @staticmethod
    def compute_shapes(input_width: int, output_width: int) -> Shapes:
        return {}

    def __call__(self, values: Tensor, layer_input: LayerInput) -> Tensor:
        """May overwrite `values`."""
        raise NotImplementedError


class Linear(Step):
    @staticmethod
    def compute_shapes(input_width: int, output_width: int) -> Shapes:
        return {"weight": (input_width, output_width), "bias": (output_width,)}

    def __call__(self, values: Tensor, layer_input: LayerInput) -> Tensor:
        values = values @ self.weights["weight"]
        values += self.weights["bias"]
        return values


class Affine(Step):
    """A batch norm, once its statistics are fixed."""

    @staticmethod
    def compute_shapes(input_width: int, output_width: int) -> Shapes:
        return {"scale": (input_width,), "shift": (input_width,)}

    def __call__(self, values: Tensor, layer_input: LayerInput) -> Tensor:
        values *= self.weights["scale"]
        values += self.weights["shift"]
        return values


class LayerNorm(Affine):
    def __call__(self, values: Tensor, layer_input: LayerInput) -> Tensor:
        values -= self.ops.compute_row_means(values)
        values *= (self.ops.compute_row_means(values * values) + _EPSILON) ** -0.5
        return super().__call__(values, layer_input)


class UnitLength(Step):
    def __call__(self, values: Tensor, layer_input: LayerInput) -> Tensor:
        return self.ops.normalize(values)


class Relu(Step):
    def __call__(self, values: Tensor, layer_input: LayerInput) -> Tensor:
        return self.ops.relu(values)


class LeakyRelu(Step):
    def __call__(self, values: Tensor, layer_input: LayerInput) -> Tensor:
        return self.ops.maximum(values, self.spec.slope * values)


class Elu(Step):
    def __call__(self, values: Tensor, layer_input: LayerInput) -> Tensor:
        return self.ops.elu(values)


class Gelu(Step):
    def __call__(self, values: Tensor, layer_input: LayerInput) -> Tensor:
        return self.ops.gelu(values)


class Tanh(Step):
    def __call__(self, values: Tensor, layer_input: LayerInput) -> Tensor:
        return self.ops.tanh(values)


class Residual(Step):
    reads_input = True

    def __call__(self, values: Tensor, layer_input: LayerInput) -> Tensor:
        values += layer_input.own
        return values


class CarryCat(Step):
    """Appends the earlier layers' outputs to this layer's."""

    reads_input = True

    def __call__(self, values: Tensor, layer_input: LayerInput) -> Tensor:
        return self.ops.concatenate([values, *_list_outputs(layer_input)])


class JumpCat(Step):
    """The concatenation of all the layers' outputs."""

    reads_input = True

    def __call__(self, values: Tensor, layer_input: LayerInput) -> Tensor:
        return self.ops.concatenate([*_list_outputs(layer_input), values])


class CarryMax(Step):
    """Appends the maximum of the earlier layers' outputs to this layer's."""

    reads_input = True

    def __call__(self, values: Tensor, layer_input: LayerInput) -> Tensor:
        return self.ops.concatenate([values, reduce(self.ops.maximum, _list_outputs(layer_input))])


class JumpMax(Step):
    """The maximum of all the layers' outputs."""

    reads_input = True

    def __call__(self, values: Tensor, layer_input: LayerInput) -> Tensor:
        return reduce(self.ops.maximum, _list_outputs(layer_input), values)


def _list_outputs(layer_input: LayerInput) -> list[Tensor]:
    return [layer_input.own] if layer_input.earlier is None else [layer_input.earlier, layer_input.own]


STEPS: dict[str, type[Step]] = {
    "linear": Linear,
    "affine": Affine,
    "layer_norm": LayerNorm,
    "unit_length": UnitLength,
    "relu": Relu,
    "leaky_relu": LeakyRelu,
    "elu": Elu,
    "gelu": Gelu,
    "tanh": Tanh,
    "residual": Residual,
    "carry_cat": CarryCat,
    "jump_cat": JumpCat,
    "carry_max": CarryMax,
    "jump_max": JumpMax,
}
_NO_INPUT = LayerInput(None, None)


class Steps:
    """A sequence of steps. Step i has the weights named `steps.i.*`."""

    def __init__(self, specs: Sequence[StepSpec], weights: Weights, ops: Ops) -> None:
        self._steps = [
            STEPS[spec.name](spec, get_weight_group(weights, f"steps.{index}"), ops) for index, spec in enumerate(specs)
        ]
        self.reads_input = any(step.reads_input for step in self._steps)

    def __call__(self, values: Tensor, layer_input: LayerInput = _NO_INPUT) -> Tensor:
        """May overwrite `values`."""
        for step in self._steps:
            values = step(values, layer_input)
        return values


def scale_linear_step(weights: Weights, step: str, factor: float, shift: float = 0.0) -> dict[str, Tensor]:
    """Return `weights`, changed so that the linear step with the prefix `step` gives factor * its output + shift."""
    matrix, bias = f"{step}.weight", f"{step}.bias"
    return {**weights, matrix: weights[matrix] * factor, bias: weights[bias] * factor + shift}


def compute_output_width(specs: Sequence[StepSpec], width: int) -> int:
    return next((spec.width for spec in reversed(specs) if spec.width), width)


def compute_step_shapes(specs: Sequence[StepSpec], width: int) -> Shapes:
    shapes: Shapes = {}
    for index, spec in enumerate(specs):
        own = STEPS[spec.name].compute_shapes(width, spec.width or width)
        shapes |= {f"steps.{index}.{name}": shape for name, shape in own.items()}
        width = spec.width or width
    return shapes
