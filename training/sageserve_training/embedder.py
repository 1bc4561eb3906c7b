"""The vectors that a server would give for a data set's nodes."""

from copy import copy
from functools import cached_property

import numpy as np

from sageserve.limits import Limits
from sageserve_engine.engine import Engine, create_engine
from sageserve_engine.model_runner import ModelRunner
from sageserve_engine.request import Request
from sageserve_engine.segment_reduce import Rows
from sageserve_graph_store.batches import NodeBatch
from sageserve_kernels.arrays import Flags, Floats, Ints
from sageserve_model_store.model import Model
from sageserve_tables.dataset import Dataset
from sageserve_training.samplers.history import History, TreeBatch
from sageserve_training.training_graph import TrainingGraph, get_row_inputs

_NODES_PER_REQUEST = 256
_NODES_PER_TREE_BATCH = 1024
_MAX_PRELOADED_NODES = 10**6
_MAX_NODES_WITHOUT_PRELOAD = 1024  # for so few, reading their neighbourhoods is faster than reading the graph


class Embedder:
    """Runs an engine where the store can share the data set's arrays, and otherwise samples the graph's history."""

    def __init__(self, model: Model, graph: TrainingGraph, hidden_edges: Flags | None = None) -> None:
        self.model = model
        self._graph = graph
        self._data = graph.data
        self._hidden_edges = np.zeros(len(self._data.edges), np.bool_) if hidden_edges is None else hidden_edges
        self._history: History | None = None  # in place of the graph's
        self._embedded_count = 0  # by the engine
        self.runner = ModelRunner(model, self._data.schema, max(1, len(self._data.ids)))

    def replace_history(self, history: History, hidden_edges: Flags) -> Embedder:
        """Return an embedder for another state of the graph. Only for a model that needs no engine."""
        embedder = copy(self)
        embedder._history, embedder._hidden_edges = history, hidden_edges
        return embedder

    def mask_supported_nodes(self, nodes: Ints) -> Flags:
        """Return which of `nodes` are of a kind that the model has."""
        return np.asarray(self.runner.binding.kinds[self._data.kinds[nodes]] >= 0)

    def embed(self, nodes: Ints, times: Ints | int | None = None, sees_own_links: bool = True) -> Floats:
        """Return each node's vector as of its element of `times`, or else on the whole graph."""
        if self._data.schema.is_dense and self.model.spec.has_single_sample:
            return self._embed_requests(nodes, None)
        binding, keep = self.runner.binding, self.model.spec.keep
        vectors = np.empty((len(nodes), self.model.spec.dimension), np.float32)
        for page in _list_pages(len(nodes), _NODES_PER_TREE_BATCH):
            page_times = None if times is None else np.broadcast_to(times, nodes.shape)[page]
            trees = (self._history or self._graph.history).sample(
                nodes[page], page_times, binding.kinds, binding.sides, self._hidden_edges, sees_own_links, keep
            )
            vectors[page] = forward_trees(self.runner, self._data, trees)
        return vectors

    def embed_with_links(self, nodes: Ints, neighbors: list[Ints]) -> Floats:
        """Embed each node as if only it had been linked to its `neighbors`. Requires a single untimed relation."""
        return self._embed_requests(nodes, neighbors)

    @cached_property
    def _engine(self) -> Engine:
        data = self._data.filter_edges(~self._hidden_edges)
        limits = Limits(max_neighbors=max(1, len(data.ids)), max_sampled_nodes=2**40)
        return create_engine(data.open_store(), self.model, limits=limits, caches_outputs=False)

    def _embed_requests(self, nodes: Ints, neighbors: list[Ints] | None) -> Floats:
        ids, earlier_count = self._data.ids, self._embedded_count
        self._embedded_count += len(nodes)
        if earlier_count <= _MAX_NODES_WITHOUT_PRELOAD < self._embedded_count and len(ids) < _MAX_PRELOADED_NODES:
            sum(self._engine.graph.preload())
        vectors = np.empty((len(nodes), self.model.spec.dimension), np.float32)
        for page in _list_pages(len(nodes), _NODES_PER_REQUEST):
            neighbor_ids = weights = None
            if neighbors is not None:
                neighbor_ids = [[ids[neighbor] for neighbor in each.tolist()] for each in neighbors[page]]
                if self._data.edges.explicit_weights is not None:
                    weights = np.ones(sum(map(len, neighbor_ids)), np.float32)
            batch = NodeBatch.from_lists([ids[node] for node in nodes[page].tolist()], None, neighbor_ids, weights)
            vectors[page] = self._engine.embed(Request(batch)).vectors
        return vectors


def forward_trees(runner: ModelRunner, data: Dataset, trees: TreeBatch) -> Floats:
    rows = runner.encode(get_row_inputs(data, trees.leaves, trees.leaf_rows))
    for level, (samples, members) in enumerate(trees.levels, 1):
        rows = runner.compute_level(level, Rows(rows, rows[:0]), samples, members)
    return rows


def _list_pages(count: int, page_size: int) -> list[slice]:
    return [slice(start, start + page_size) for start in range(0, count, page_size)]
