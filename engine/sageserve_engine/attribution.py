"""Explaining a prediction by ablation: the model is run again on the node's tree, each time with something removed."""

from collections.abc import Callable
from copy import copy
from typing import NamedTuple

import numpy as np

from sageserve_engine.model_runner import Averages, ModelRunner
from sageserve_engine.request import History, Tree, TreeLevel
from sageserve_engine.segment_reduce import Rows
from sageserve_kernels.arrays import Floats, Ints, compute_offsets
from sageserve_kernels.ids import Ids
from sageserve_model_store.aggregates.encoder import SummaryEncoder
from sageserve_model_store.aggregates.windows import OWN_ANCHOR
from sageserve_model_store.encoders.inputs import decode_kinds
from sageserve_model_store.model import Model
from sageserve_model_store.scaling import Scaling

_MAX_REASONS = 5
# More candidates than this are first removed in groups, and only those in the strongest groups are tried alone.
_MAX_SINGLE_ABLATIONS = 32
_GROUP_COUNT, _RETAINED_GROUP_COUNT = 18, 6

type _HeadInputs = tuple[Floats, np.ndarray]  # one node's vector and summary, as rows
type _Ablation = Callable[[Ints], _HeadInputs]  # returns them with these candidates removed


class Reasons(NamedTuple):
    """An effect is the label's probability, less its value without that column, aggregate, neighbour or relation."""

    label: int
    columns: list[tuple[str, float]]  # and aggregates
    neighbors: list[tuple[bytes, float]]
    relations: list[tuple[str, float]]


def find_reasons(runner: ModelRunner, summary_encoder: SummaryEncoder, tree: Tree, times: Ints) -> Reasons:
    """`times` has the node's, or is empty if the graph has none."""
    top = tree.levels[-1]
    own_kind = int(top.samples.kinds[0])
    neighbors, sides = top.nodes[1:], top.samples.get_sides(0)
    encoded = runner.encode(tree.inputs)
    summary = _Summary(runner.model, summary_encoder, tree.history)
    vector = runner.forward_tree(tree.levels, encoded)
    ranker = _EffectRanker(runner.model, (vector, summary.values), times)
    scaling = runner.binding.scaling
    columns = _VectorElements(runner, tree, scaling) if scaling else _RecordColumns(runner, tree, own_kind)
    # One of the node's own columns is an input of both the network and the summary, under one name.
    column_indices = {columns.get_name(index): index for index in columns.candidates.tolist()}
    names = list(column_indices | dict.fromkeys(summary.factors))

    def remove_inputs(indices: Ints) -> _HeadInputs:
        removed_names = [names[index] for index in indices]
        removed_columns = [column_indices[name] for name in removed_names if name in column_indices]
        return columns.remove(np.array(removed_columns)) if removed_columns else vector, summary.remove_factors(
            removed_names
        )

    def remove_nodes(nodes: Ints, own_sides: Ints = sides[:0]) -> _HeadInputs:
        levels = [_remove_members(level, nodes) for level in tree.levels]
        return runner.forward_tree(levels, encoded), summary.remove_nodes(tree.ids.take(nodes), own_sides)

    def remove_sides(indices: Ints) -> _HeadInputs:
        return remove_nodes(neighbors[np.isin(sides, indices)], indices)

    side_specs = runner.model.spec.kinds[own_kind].sides
    return Reasons(
        ranker.label,
        [(names[index], effect) for index, effect in ranker.rank(np.arange(len(names)), remove_inputs)],
        [(tree.ids.get(node), effect) for node, effect in ranker.rank(np.unique(neighbors), remove_nodes)],
        [(side_specs[index].name, effect) for index, effect in ranker.rank(np.unique(sides), remove_sides)],
    )


class _EffectRanker:
    def __init__(self, model: Model, inputs: _HeadInputs, times: Ints) -> None:
        self._model = model
        self._times = times
        self.label = model.find_top_label(model.predict(*inputs, times))
        self._baseline = self._compute_complement([inputs])

    def rank(self, candidates: Ints, ablate: _Ablation) -> list[tuple[int, float]]:
        """Return the candidates with the largest effects, largest first."""

        def compute_effects(groups: list[Ints]) -> Floats:
            return self._compute_complement(list(map(ablate, groups))) - self._baseline

        while len(candidates) > _MAX_SINGLE_ABLATIONS:
            # Interleaved, since adjacent columns are often correlated.
            groups = [candidates[start::_GROUP_COUNT] for start in range(_GROUP_COUNT)]
            strongest = np.argsort(-np.abs(compute_effects(groups)))[:_RETAINED_GROUP_COUNT]
            candidates = np.sort(np.concatenate([groups[group] for group in strongest]))
        if not len(candidates):
            return []
        effects = compute_effects(list(candidates[:, None]))
        order = np.argsort(-np.abs(effects))[:_MAX_REASONS]
        return [(int(candidates[index]), float(effects[index])) for index in order if effects[index]]

    def _compute_complement(self, inputs: list[_HeadInputs]) -> Floats:
        """Return 1 less the label's probability. Summing the other labels' keeps precision near a probability of 1."""
        model = self._model
        vectors, summaries = map(np.concatenate, zip(*inputs))
        predictions = model.predict(vectors, summaries, self._times.repeat(len(inputs)))
        if model.spec.predicts_number:
            return -predictions[:, 0]
        if model.require_classifier().multi_label:
            return 1 - predictions[:, self.label]
        return np.asarray(np.delete(predictions, self.label, axis=1).sum(axis=1))


class _Summary:
    """A factor is removed by giving it a typical value, and a node by computing the summary without it."""

    def __init__(self, model: Model, encoder: SummaryEncoder, history: History | None) -> None:
        self._encoder = encoder
        self._history = history
        self._own_sides = [window.side if window.key == OWN_ANCHOR else OWN_ANCHOR for window in model.spec.windows]
        self.values = encoder.summarize(history.windows) if history else np.empty((1, 0))
        self.factors = {factor.name: factor.indices for factor in encoder.factors}

    def remove_factors(self, names: list[str]) -> np.ndarray:
        indices = [self.factors[name] for name in names if name in self.factors]
        return self._encoder.remove(self.values[0], np.concatenate(indices))[None] if indices else self.values

    def remove_nodes(self, ids: Ids, own_sides: Ints) -> np.ndarray:
        """The node's own windows on `own_sides` are emptied too, since they reach beyond its samples."""
        if not self._history:
            return self.values
        (windows, anchors), hashes = self._history, ids.compute_hashes()
        is_emptied = np.isin(anchors, hashes) | np.isin(self._own_sides, own_sides)
        retained = ~np.isin(windows.rows.hashes, hashes)[windows.members]
        return self._encoder.summarize(
            windows._replace(
                keys=np.where(np.isin(windows.keys, hashes), np.uint64(0), windows.keys),
                indices=np.where(is_emptied, 0, windows.indices),
                offsets=compute_offsets(retained)[windows.offsets],
                members=windows.members[retained],
                times=windows.times[retained],
            )
        )


class _VectorElements:
    """An element of a dense vector cannot be missing, so it is removed by giving it a typical value."""

    def __init__(self, runner: ModelRunner, tree: Tree, scaling: Scaling) -> None:
        self._runner = runner
        self._tree = tree
        self._typical = scaling.compute_typical_features()
        features = tree.inputs.values
        self.candidates = np.intersect1d(scaling.used_columns, np.flatnonzero((features != self._typical).any(axis=0)))
        self._averages = None
        if runner.scales_after_mean:
            first = tree.levels[0]
            self._averages = runner.average_features(Rows(features, features[:0]), first.samples.offsets, first.inputs)

    def get_name(self, index: int) -> str:
        names = self._runner.binding.schema.kinds[0].columns[0].element_names or self._runner.model.spec.feature_names
        return names[index] if names else str(index)

    def remove(self, indices: Ints) -> Floats:
        runner, tree = self._runner, self._tree
        if self._averages is None:
            features = tree.inputs.values.copy()
            features[:, indices] = self._typical[indices]
            return runner.forward_tree(tree.levels, runner.encode(tree.inputs._replace(values=features)))
        # A typical value is scaled to zero, and so is a mean of them.
        mask = np.ones(len(self._typical), np.float32)
        mask[indices] = 0
        own, means = self._averages
        states = runner.project_averages(Averages(None if own is None else own * mask, means * mask))
        return runner.forward_tree(tree.levels[1:], states, first_level=2)


class _RecordColumns:
    """A column of a record is removed by reading it as missing."""

    def __init__(self, runner: ModelRunner, tree: Tree, own_kind: int) -> None:
        self._runner = runner
        self._tree = tree
        self._own_kind = own_kind
        binding = runner.binding
        # Each is a kind and a column, by the graph's numbering.
        self._columns: list[tuple[int, int]] = [
            (kind, column)
            for kind in np.unique(decode_kinds(tree.inputs.values)).tolist()
            for column in np.flatnonzero(binding.column_bindings[binding.kinds[kind]].columns["code"]).tolist()
        ]
        self.candidates = np.arange(len(self._columns))

    def get_name(self, index: int) -> str:
        """Another kind's column has that kind's prefix."""
        kind, column = self._columns[index]
        stored = self._runner.binding.schema.kinds[kind]
        name = stored.columns[column].name
        return name if self._runner.binding.kinds[kind] == self._own_kind else stored.prefix + name

    def remove(self, indices: Ints) -> Floats:
        binding = copy(self._runner.binding)
        binding.column_bindings = [each._replace(columns=each.columns.copy()) for each in binding.column_bindings]
        for kind, column in map(self._columns.__getitem__, indices):
            binding.column_bindings[binding.kinds[kind]].columns["code"][column] = 0
        return self._runner.forward_tree(self._tree.levels, self._runner.encode(self._tree.inputs, binding=binding))


def _remove_members(level: TreeLevel, nodes: Ints) -> TreeLevel:
    samples = level.samples
    retained = ~np.isin(level.nodes, nodes)
    retained[samples.offsets[:-1]] = True  # a node's own entry is not part of its sample
    offsets = compute_offsets(np.add.reduceat(retained, samples.offsets[:-1], dtype=np.int64))
    return TreeLevel(
        samples.take_members(samples.kinds, offsets, retained), level.nodes[retained], level.inputs[retained]
    )
