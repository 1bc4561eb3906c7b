"""One GraphSAGE layer, for the nodes of one kind.

h'[v] = steps(h[v] @ self + [aggregate(h[u] for u in run) for each run of v] @ neighbor + summaries + bias)

A run is the sample of one relation direction, or a window of it. `neighbor` stacks one matrix for each run.
"""

from dataclasses import dataclass
from typing import Literal

from sageserve_model_store.layers.aggregators import AGGREGATORS, Shapes
from sageserve_model_store.layers.ops import NUMPY, Neighbors, Ops, ReducedNeighbors, Tensor, Weights
from sageserve_model_store.layers.steps import LayerInput, Steps, StepSpec, compute_output_width, compute_step_shapes

Normalization = Literal["none", "before_activation", "after_activation"]


@dataclass(frozen=True)
class LayerSpec:
    aggregator: str
    input_width: int
    output_width: int
    fanout: int | None  # None takes every neighbour
    hidden_width: int = 0  # of the pool or the LSTM
    relu: bool = True
    normalize: Normalization = "none"
    steps: tuple[StepSpec, ...] = ()  # they come first, and then what `relu` and `normalize` ask for
    carried_width: int = 0  # of what its input has behind `input_width`, for jumping knowledge

    @property
    def all_steps(self) -> tuple[StepSpec, ...]:
        names = {
            "before_activation": ["unit_length", "relu"],
            "after_activation": ["relu", "unit_length"],
            "none": ["relu"],
        }[self.normalize]
        return *self.steps, *(StepSpec(name) for name in names if name != "relu" or self.relu)

    @property
    def has_residual(self) -> bool:
        return any(step.name == "residual" for step in self.steps)

    @property
    def state_width(self) -> int:
        """Of the layer's result. `output_width` is that of the convolution."""
        return compute_output_width(self.steps, self.output_width)

    def compute_shapes(self, run_count: int = 1, summary_width: int = 0) -> Shapes:
        aggregator = AGGREGATORS[self.aggregator]
        input_widths = {
            "self": self.input_width * (aggregator.has_self_term or not run_count),
            "neighbor": run_count * aggregator.get_reduced_width(self.input_width, self.hidden_width),
            "summaries": summary_width,
        }
        return (
            {name: (width, self.output_width) for name, width in input_widths.items() if width}
            | {"bias": (self.output_width,)}
            | aggregator.compute_shapes(self.input_width, self.hidden_width)
            | compute_step_shapes(self.steps, self.output_width)
        )


class Layer:
    """The layer in two phases: `compute_own` and `compute_message` read one node, and `update` reads its samples.

    A message uses the weights of the kind that sends it. With `project_first`, which needs a single run, every
    product that can move into the first phase does. That is faster where the first phase's result is cached.
    """

    def __init__(
        self, spec: LayerSpec, weights: Weights, ops: Ops = NUMPY, project_first: bool = False, run_count: int = 1
    ) -> None:
        self.spec = spec
        self.aggregator = AGGREGATORS[spec.aggregator]
        self.run_count = run_count
        self._weights = weights
        self._ops = ops
        self._steps = Steps(spec.all_steps, weights, ops)
        self._has_self_term = "self" in weights
        self.reads_input = self._steps.reads_input
        self._own_first = project_first and not self._steps.reads_input
        self._neighbor_first = project_first and self.aggregator.linear
        self.projects_both = self._own_first and self._neighbor_first and self._has_self_term
        if self.projects_both:
            self._both_matrices = ops.concatenate([weights["self"], weights["neighbor"]])

    def compute_own(self, states: Tensor) -> Tensor | None:
        """Return what `update` needs of the node itself, if anything."""
        if not (self._has_self_term or self._steps.reads_input):
            return None
        return self._compute_self_term(states) if self._own_first else states

    def compute_message(self, states: Tensor) -> Tensor:
        states = self._strip_carried(states)
        if self._neighbor_first:
            return states @ self._weights["neighbor"]
        return self.aggregator.compute_message(self._ops, self._weights, states)

    def project_both(self, states: Tensor) -> Tensor:
        """Return `compute_own` and `compute_message` side by side, from one product. Only with NumPy."""
        rows = self._strip_carried(states) @ self._both_matrices
        rows[:, : self.spec.output_width] += self._weights["bias"]
        return rows

    def update(self, own: Tensor | None, neighbors: Neighbors | ReducedNeighbors, summaries: Tensor = None) -> Tensor:
        """`neighbors` has `run_count` consecutive runs for each node. `summaries` is (node_count, summary_width)."""
        return self.activate(self.convolve(own, neighbors, summaries), own if self.reads_input else None)

    def activate(self, total: Tensor, own: Tensor | None = None) -> Tensor:
        """Apply the steps to a result of `convolve`, which may be overwritten."""
        if own is None:
            return self._steps(total)
        return self._steps(
            total,
            LayerInput(self._strip_carried(own), own[:, self.spec.input_width :] if self.spec.carried_width else None),
        )

    def convolve(self, own: Tensor | None, neighbors: Neighbors | ReducedNeighbors, summaries: Tensor = None) -> Tensor:
        """The part of `update` before the steps."""
        if not self.run_count:
            return self._compute_self_term(self._strip_carried(own))
        if isinstance(neighbors, ReducedNeighbors):
            total = neighbors.means
        else:
            total = self.aggregator.reduce(self._ops, self._weights, neighbors)
        if self.run_count > 1:
            total = self._ops.reshape_rows(total, self._weights["neighbor"].shape[0])
        if not self._neighbor_first:
            total = total @ self._weights["neighbor"]
        if "summaries" in self._weights:
            total += summaries @ self._weights["summaries"]
        if not self._has_self_term:
            total += self._weights["bias"]
        else:
            total += own if self._own_first else self._compute_self_term(self._strip_carried(own))
        return total

    def project_messages(self, messages: Tensor, run: int) -> Tensor:
        """Return what a linear aggregator adds to `convolve`'s result, if each message were the mean of `run`."""
        width = messages.shape[1]
        return messages @ self._weights["neighbor"][run * width : (run + 1) * width]

    def _strip_carried(self, states: Tensor) -> Tensor:
        return states[:, : self.spec.input_width] if self.spec.carried_width else states

    def _compute_self_term(self, states: Tensor) -> Tensor:
        term = states @ self._weights["self"]
        term += self._weights["bias"]
        return term
