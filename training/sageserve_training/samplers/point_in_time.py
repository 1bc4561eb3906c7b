"""The samples that the server would have drawn at each seed's time, for any kinds and relations.

Each kind has one padding row at each level, because TensorFlow's gradients of empty products and means are undefined.
"""

import numpy as np

from sageserve_kernels.arrays import Floats, Ints
from sageserve_model_store.encoders.inputs import FROM_ID
from sageserve_model_store.layers.aggregators import AGGREGATORS
from sageserve_model_store.layers.summaries import Samples, build_runs
from sageserve_model_store.model import Model
from sageserve_model_store.schema_binding import SchemaBinding
from sageserve_training.hyperparameters import Hyperparameters
from sageserve_training.samplers.batch import Batch, KindInputs, KindRuns, Seeds
from sageserve_training.samplers.history import TreeBatch
from sageserve_training.training_graph import TrainingGraph, get_row_inputs


class PointInTimeSampler:
    caches_validation_batches = True

    def __init__(self, graph: TrainingGraph, model: Model, hyperparameters: Hyperparameters) -> None:
        self._graph = graph
        self._spec = model.spec
        self._binding = SchemaBinding(model, graph.data.schema)
        self._hyperparameters = hyperparameters

    def create_batch(self, seeds: Seeds, rng: np.random.Generator | None = None) -> Batch:
        graph, binding, kind_count = self._graph, self._binding, len(self._spec.kinds)
        hidden_edges = graph.get_hidden_edges(seeds.split) if seeds.hidden_edges is None else seeds.hidden_edges
        trees = graph.history.sample(
            seeds.nodes, seeds.times, binding.kinds, binding.sides, hidden_edges, seeds.sees_own_links, self._spec.keep
        )
        groups, rows = _group_by_kind(binding.kinds[graph.data.kinds[trees.leaves]], kind_count)
        inputs = [self._read_inputs(kind, trees, group, seeds, rng) for kind, group in enumerate(groups)]
        token_rows, inverse = np.unique(np.concatenate([each.token_indices for each in inputs]), return_inverse=True)
        indices = np.split(inverse.astype(np.int32), np.cumsum([len(each.token_indices) for each in inputs])[:-1])
        inputs = [each._replace(token_indices=own_indices) for each, own_indices in zip(inputs, indices)]

        layers = []
        for index, (samples, members) in enumerate(trees.levels):
            member_rows = rows[members]
            groups, rows = _group_by_kind(samples.kinds, kind_count)
            layers.append(
                tuple(self._build_runs(index, kind, samples, group, member_rows) for kind, group in enumerate(groups))
            )
        return Batch(token_rows.astype(np.int32), tuple(inputs), np.empty((0, 0), np.float32), tuple(layers), rows)

    def _read_inputs(
        self, kind: int, trees: TreeBatch, leaves: Ints, seeds: Seeds, rng: np.random.Generator | None
    ) -> KindInputs:
        """`leaves` are indices into `trees.leaves`. The result's `token_indices` are rows of the token table."""
        nodes, rows = trees.leaves[leaves], None if trees.leaf_rows is None else trees.leaf_rows[leaves]
        numbers, tokens = self._binding.read_inputs(kind, get_row_inputs(self._graph.data, nodes, rows))
        is_id = tokens.columns == FROM_ID
        is_retained = ~(is_id & np.isin(nodes[tokens.owners], seeds.anonymous_nodes))
        if rng:
            rates = np.where(is_id, self._hyperparameters.id_dropout, self._hyperparameters.token_dropout)
            is_retained &= rng.random(len(is_retained)) >= rates
        owners = tokens.owners[is_retained].astype(np.int32)
        return KindInputs(_append_padding_row(numbers), owners, tokens.values[is_retained], tokens.weights[is_retained])

    def _build_runs(self, layer: int, kind: int, samples: Samples, nodes: Ints, member_rows: np.ndarray) -> KindRuns:
        spec = self._spec
        kind_spec = spec.kinds[kind]
        sides = self._binding.sides[layer][kind, : len(kind_spec.sides)]
        runs = build_runs(
            samples, nodes, sides, kind_spec.run_count, kind_spec.summary_width, spec.age_unit, spec.age_step
        )
        own, members = (np.append(member_rows[each], np.int32(0)) for each in (samples.offsets[nodes], runs.members))
        run_indices = np.arange(len(runs.offsets), dtype=np.int32).repeat(np.append(np.diff(runs.offsets), 1))
        # Each run begins with the node itself, which the aggregator counts 0, 1 or 2 times.
        repeats = np.ones(len(members), np.intp)
        repeats[runs.offsets[:-1]] = AGGREGATORS[spec.layers[layer].aggregator].self_count
        result = KindRuns(
            own, run_indices.repeat(repeats), members.repeat(repeats), _append_padding_row(runs.summaries)
        )
        if kind_spec.is_weighted:
            return result._replace(multipliers=np.append(runs.multipliers, np.float32(1)).repeat(repeats))
        return result


def _append_padding_row(rows: Floats) -> Floats:
    return np.concatenate([rows, np.zeros((1, rows.shape[1]), np.float32)])


def _group_by_kind(kinds: Ints, kind_count: int) -> tuple[list[Ints], np.ndarray]:
    """Return the indices of each kind, and each element's int32 row once the padded groups are concatenated."""
    order = np.argsort(kinds, kind="stable")
    rows = np.empty(len(order), np.int32)
    rows[order] = np.arange(len(order)) + kinds[order]
    return np.split(order, np.cumsum(np.bincount(kinds, minlength=kind_count))[:-1]), rows
