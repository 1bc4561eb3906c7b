"""Finding the form in which an imported model reproduces its reference outputs.

A best-first search changes one choice at a time, and probes each form on a few nodes with small neighbourhoods.
A form that matches those is then verified on thousands of nodes.
"""

import heapq
import math
import time
from collections.abc import Callable, Iterator, Sequence
from functools import cache
from itertools import count, groupby, islice
from typing import Any, NamedTuple

import numpy as np
import scipy.special

from sageserve.errors import ModelError
from sageserve_engine.model_runner import ModelRunner
from sageserve_kernels.arrays import Floats, Ints
from sageserve_model_store.heads.classifier import ClassifierSpec
from sageserve_model_store.importers.forms import Form
from sageserve_model_store.model import Model
from sageserve_tables.dataset import Dataset, Edges
from sageserve_training.embedder import Embedder, forward_trees
from sageserve_training.samplers.history import History, TreeBatch
from sageserve_training.training_graph import TrainingGraph

type ModelBuilder = Callable[[Form, Sequence[int | None], ClassifierSpec | None], Model]
type Choices = dict[str, Sequence[Any]]  # for each field of a form its candidates, with the default first

TOLERANCE = 1e-3  # relative to a vector's length; a GPU's rounding error comes near this
_MAX_VERIFIED_NODES = 5000
_MAX_PROBES, _MIN_PROBES_PER_KIND = 24, 3
_MAX_PROBED_VALUES = 2**19
_MAX_SEARCHES = 3
# These three limit each search.
_MAX_FORMS = 12_000
_MAX_VERIFICATIONS = 8
_TIMEOUT_SECONDS = 60
_NON_DEFAULT_PENALTY = 1.25
# What may have been applied to the reference outputs, after the model's last step.
_OUTPUT_ACTIVATIONS: dict[str, Callable[[np.ndarray], np.ndarray]] = {
    "none": lambda values: values,
    "log_softmax": lambda values: scipy.special.log_softmax(values, axis=1),
    "softmax": lambda values: scipy.special.softmax(values, axis=1),
    "sigmoid": scipy.special.expit,
}


class Match(NamedTuple):
    error: float  # relative to a vector's length: the mean over the probes, or the maximum once it is verified
    form: Form
    output_activation: str


class Matcher:
    def __init__(self, build_model: ModelBuilder, data: Dataset, nodes: Ints, outputs: np.ndarray, depth: int) -> None:
        """`outputs` has a row for each of `nodes`. `data` has each edge in its original direction."""
        self.build_model = build_model
        self._data = data
        self._nodes = nodes
        self._outputs = outputs
        self._all_neighbors = [None] * depth
        self._verified_rows = np.sort(np.random.default_rng(0).permutation(len(outputs))[:_MAX_VERIFIED_NODES])
        self._get_graph = cache(self._build_graph)
        self._probes: dict[object, tuple[Ints, TreeBatch]] = {}
        self._output_activations = ["none"] + (["log_softmax"] if outputs.max() <= 0 else [])
        self._output_activations += ["softmax", "sigmoid"] if outputs.min() >= 0 and outputs.max() <= 1 else []

    def find_best_match(self, choices: Choices, on_progress: Callable[[int], object]) -> Match:
        """Return the first form within the tolerance, or else the nearest. Layouts must be sorted by `penalty`."""
        matches = []
        for _, layouts in islice(groupby(choices["layout"], lambda layout: layout.penalty), _MAX_SEARCHES):
            matches.append(self._search(choices | {"layout": list(layouts)}, on_progress))
            if matches[-1].error <= TOLERANCE:
                break
        return min(matches, key=_get_error)

    def compute_outputs(self, form: Form, fanouts: Sequence[int | None]) -> Floats:
        """Return the form's outputs for the nodes that verify it."""
        embedder = Embedder(self.build_model(form, fanouts, None), self._get_graph(form.directed))
        return embedder.embed(self._nodes[self._verified_rows])

    def _search(self, choices: Choices, on_progress: Callable[[int], object]) -> Match:
        default = Form(**{name: candidates[0] for name, candidates in choices.items()})
        order = count()
        deadline = time.monotonic() + _TIMEOUT_SECONDS
        nearest = self._probe(default)
        queue = [(0.0, next(order), nearest)]
        visited = {default}
        verified = list[Match]()
        while queue and len(visited) < _MAX_FORMS and time.monotonic() < deadline:
            match = heapq.heappop(queue)[2]
            successors = [
                self._probe(form) for form in _iter_adjacent_forms(match.form, choices) if form not in visited
            ]
            visited.update(successor.form for successor in successors)
            on_progress(len(successors))
            for successor in successors:
                # A choice with no effect, such as a norm's position in a model with none, is not expanded.
                if successor.error != match.error or match.error <= TOLERANCE:
                    heapq.heappush(queue, (_compute_priority(successor, default), next(order), successor))
            nearest = min(nearest, *successors, match, key=_get_error)
            if match.error <= TOLERANCE and match.error <= 4 * nearest.error:
                verified.append(self._verify(match))
                if verified[-1].error <= TOLERANCE or len(verified) == _MAX_VERIFICATIONS:
                    break
        return min(verified or [self._verify(nearest)], key=_get_error)

    def _probe(self, form: Form) -> Match:
        data = self._get_graph(form.directed).data
        with np.errstate(all="ignore"):
            try:
                runner = ModelRunner(self.build_model(form, self._all_neighbors, None), data.schema, len(data.ids))
            except ModelError:  # such as a skip connection around a convolution that has no self term
                return Match(math.inf, form, "none")
            if (key := (form.directed, runner.model.spec.kinds)) not in self._probes:
                self._probes[key] = self._sample_probes(data, runner)
            rows, trees = self._probes[key]
            values = forward_trees(runner, data, trees)
            errors = {}
            for name in self._output_activations:
                error = compute_relative_errors(_OUTPUT_ACTIVATIONS[name](values), self._outputs[rows]).mean()
                errors[name] = float(np.nan_to_num(error, nan=np.inf))
        output_activation = min(errors, key=errors.__getitem__)
        return Match(errors[output_activation], form, output_activation)

    def _verify(self, match: Match) -> Match:
        values = _OUTPUT_ACTIVATIONS[match.output_activation](self.compute_outputs(match.form, self._all_neighbors))
        return match._replace(error=float(compute_relative_errors(values, self._outputs[self._verified_rows]).max()))

    def _build_graph(self, directed: bool) -> TrainingGraph:
        """Only a dense graph's direction is one of the choices. Other schemas state it for each relation."""
        data = self._data
        if data.schema.is_dense and directed != data.directed:
            edges = Edges.from_pairs(np.unique(np.sort(data.edges.endpoints), axis=0))
            data = Dataset.create_dense(data.ids, data.features, edges, feature_names=data.feature_names)
        return TrainingGraph(data)

    def _sample_probes(self, data: Dataset, runner: ModelRunner) -> tuple[Ints, TreeBatch]:
        """Return a few rows of the outputs, and their nodes' complete neighbourhoods."""
        sources, targets = data.edges.sources, data.edges.targets
        directions = [(targets, sources)] + [(sources, targets)] * (not (data.schema.is_dense and data.directed))
        node_count = len(data.ids)
        degrees = sum(np.bincount(owners, minlength=node_count) for owners, _ in directions)
        tree_sizes = np.ones(node_count)
        for _ in self._all_neighbors:
            tree_sizes += sum(np.bincount(owners, tree_sizes[members], node_count) for owners, members in directions)
        rows = self._select_probes(data, np.asarray(degrees)[self._nodes], tree_sizes[self._nodes])

        # Index only the edges that the probes reach, since the history of a large graph is expensive to build.
        is_reached = np.zeros(node_count, np.bool_)
        is_reached[self._nodes[rows]] = True
        for _ in self._all_neighbors[1:]:
            is_reached[np.concatenate([members[is_reached[owners]] for owners, members in directions])] = True
        subgraph = data.filter_edges(np.asarray(np.any([is_reached[owners] for owners, _ in directions], axis=0)))
        hidden_edges, binding = np.zeros(len(subgraph.edges), np.bool_), runner.binding
        return rows, History(subgraph).sample(self._nodes[rows], None, binding.kinds, binding.sides, hidden_edges)

    def _select_probes(self, data: Dataset, degrees: Ints, tree_sizes: np.ndarray) -> Ints:
        """Select each kind's smallest trees, among those with enough neighbours to tell a mean from a maximum."""
        order = np.lexsort((tree_sizes, degrees < (2 if len(data.schema.relations) == 1 else 4)))
        kinds = data.kinds[self._nodes[order]]
        kind_count = len(np.unique(kinds))
        input_width = max(sum(column.width or 1 for column in kind.columns) for kind in data.schema.kinds)
        selected = []
        for rows in (order[kinds == kind] for kind in np.unique(kinds)):
            affordable = np.searchsorted(tree_sizes[rows].cumsum() * input_width, _MAX_PROBED_VALUES // kind_count)
            selected.append(rows[: max(_MIN_PROBES_PER_KIND, min(int(affordable), _MAX_PROBES // kind_count))])
        return np.concatenate(selected)


def compute_relative_errors(values: np.ndarray, expected: np.ndarray) -> np.ndarray:
    lengths = np.linalg.norm(expected, axis=1)
    # The denominator has a floor, because a vector near zero is mostly rounding error.
    return np.asarray(np.linalg.norm(values - expected, axis=1) / np.maximum(lengths, 0.01 * lengths.mean() + 1e-12))


def _get_error(match: Match) -> float:
    return match.error


def _compute_priority(match: Match, default: Form) -> float:
    """Lower is expanded first. The penalty keeps non-default choices from accumulating by chance."""
    non_default_count = sum(value != default_value for value, default_value in zip(match.form[1:], default[1:]))
    return float(match.error * _NON_DEFAULT_PENALTY**non_default_count)


def _iter_adjacent_forms(form: Form, choices: Choices) -> Iterator[Form]:
    for name, candidates in choices.items():
        for candidate in candidates:
            yield form._replace(**{name: candidate})
