"""How a node summarises its sampled neighbours. A new aggregator is one class here, listed at the end."""

from typing import ClassVar

from sageserve_model_store.layers.ops import Neighbors, Ops, Tensor, Weights

Shapes = dict[str, tuple[int, ...]]


class Aggregator:
    """`reduce` over the `compute_message` of each neighbour's state."""

    # Whether a matrix product may move from after the reduction to before it.
    linear: ClassVar[bool] = False
    # How many times the node counts among its own neighbours.
    self_count: ClassVar[int] = 0
    has_self_term: ClassVar[bool] = True

    def compute_shapes(self, input_width: int, hidden_width: int) -> Shapes:
        return {}

    def get_reduced_width(self, input_width: int, hidden_width: int) -> int:
        return hidden_width if self.compute_shapes(input_width, hidden_width) else input_width

    def compute_message(self, ops: Ops, weights: Weights, states: Tensor) -> Tensor:
        return states

    def reduce(self, ops: Ops, weights: Weights, neighbors: Neighbors) -> Tensor:
        return neighbors.mean()


class Mean(Aggregator):
    """mean(h[u])"""

    linear = True


class SelfMean(Mean):
    """mean(h[v], h[u]...), so the fewer neighbours a node has, the less they weigh."""

    self_count = 1


class Gcn(SelfMean):
    """SelfMean with no self term: one matrix for the node and its neighbours."""

    has_self_term = False


class SelfGcn(Gcn):
    """Gcn on a graph with self-loops, so the node counts twice."""

    self_count = 2


class Max(Aggregator):
    """max(h[u]), column by column."""

    def reduce(self, ops: Ops, weights: Weights, neighbors: Neighbors) -> Tensor:
        return neighbors.max()


class MeanPool(Aggregator):
    """mean(relu(h[u] @ pool + pool_bias))"""

    def compute_shapes(self, input_width: int, hidden_width: int) -> Shapes:
        return {"pool": (input_width, hidden_width), "pool_bias": (hidden_width,)}

    def compute_message(self, ops: Ops, weights: Weights, states: Tensor) -> Tensor:
        return ops.relu(states @ weights["pool"] + weights["pool_bias"])


class MaxPool(MeanPool, Max):
    """max(relu(h[u] @ pool + pool_bias))"""


class SelfMax(Max):
    """This and the next two are Max, MeanPool and MaxPool on a graph with self-loops."""

    self_count = 1


class SelfMeanPool(MeanPool):
    self_count = 1


class SelfMaxPool(MaxPool):
    self_count = 1


class Lstm(Aggregator):
    """The last output of an LSTM run over h[u]. Gates are ordered input, forget, output, candidate."""

    def compute_shapes(self, input_width: int, hidden_width: int) -> Shapes:
        gates = 4 * hidden_width
        return {"lstm_input": (input_width, gates), "lstm_recurrent": (hidden_width, gates), "lstm_bias": (gates,)}

    def compute_message(self, ops: Ops, weights: Weights, states: Tensor) -> Tensor:
        return states @ weights["lstm_input"] + weights["lstm_bias"]

    def reduce(self, ops: Ops, weights: Weights, neighbors: Neighbors) -> Tensor:
        output: Tensor = 0.0
        cell: Tensor = 0.0
        for step, (gates, present) in enumerate(neighbors.steps()):
            if step:
                gates = gates + output @ weights["lstm_recurrent"]
            input_gate, forget_gate, output_gate, candidate = ops.split(gates, 4)
            cell = ops.sigmoid(forget_gate) * cell + ops.sigmoid(input_gate) * ops.tanh(candidate)
            output = output + present * (ops.sigmoid(output_gate) * ops.tanh(cell) - output)
        return output


AGGREGATORS: dict[str, Aggregator] = {
    "mean": Mean(),
    "selfmean": SelfMean(),
    "gcn": Gcn(),
    "selfgcn": SelfGcn(),
    "max": Max(),
    "meanpool": MeanPool(),
    "maxpool": MaxPool(),
    "selfmax": SelfMax(),
    "selfmeanpool": SelfMeanPool(),
    "selfmaxpool": SelfMaxPool(),
    "lstm": Lstm(),
}
