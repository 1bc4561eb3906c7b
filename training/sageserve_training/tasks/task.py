"""The base classes of tasks."""

import copy
from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import replace
from typing import Any, NamedTuple, Self

import numpy as np
import tensorflow as tf

from sageserve_graph_store.timestamps import NO_TIME
from sageserve_kernels.arrays import Flags, Floats, Ints
from sageserve_model_store.layers.ops import Tensor, Weights
from sageserve_model_store.model import Model
from sageserve_tables.dataset import TRAIN, VAL
from sageserve_training.hyperparameters import Hyperparameters
from sageserve_training.network import Network
from sageserve_training.samplers.batch import Seeds
from sageserve_training.samplers.history import END_OF_TIME
from sageserve_training.training_graph import TrainingGraph, mask_held_out_nodes


class TrainingScope(NamedTuple):
    """The part of the graph on which encoders may be fitted."""

    nodes: Flags
    edges: Flags
    kinds_without_ids: list[int]  # their nodes' ids do not become tokens


class Task(ABC):
    target_signature: Any
    example_count: int  # in the train split
    is_fitted_initially = False  # whether `initialize_model` gives a usable model

    def __init__(self, graph: TrainingGraph, hyperparameters: Hyperparameters) -> None:
        self.graph = graph
        self.hyperparameters = hyperparameters
        self.head: dict[str, Any] = {}  # the fields of the model's spec that define what it predicts

    @abstractmethod
    def iter_training_seeds(self, step_count: int, rng: np.random.Generator) -> Iterator[Seeds]:
        """Yield the seeds of up to `step_count` steps."""

    @abstractmethod
    def iter_validation_seeds(self) -> Iterator[Seeds]:
        """Yield the same seeds on every call."""

    @abstractmethod
    def compute_loss(
        self, network: Network, weights: Weights, embeddings: Tensor, targets: Any, dropout_seed: Tensor | None
    ) -> Tensor:
        """`dropout_seed` is None in validation."""

    def select_shard(self, shard_index: int, shard_count: int) -> Self:
        """Return the task of one data-parallel worker, whose batches are a share of this task's."""
        task = copy.copy(self)
        task.hyperparameters = replace(
            self.hyperparameters, batch_size=-(-self.hyperparameters.batch_size // shard_count)
        )
        return task

    def find_training_scope(self) -> TrainingScope:
        data, end_time = self.graph.data, self.find_end_time()
        nodes = ~mask_held_out_nodes(data, TRAIN) & (data.first_times <= end_time)
        edges = ~self.graph.get_hidden_edges(TRAIN) & (self.graph.history.since <= end_time)
        # An event occurs once, so its id does not generalize.
        return TrainingScope(nodes, edges, [index for index, kind in enumerate(data.schema.kinds) if kind.timed])

    def find_end_time(self) -> int:
        """Return the latest time that training may see."""
        return END_OF_TIME

    def initialize_model(self, model: Model) -> Model:
        return model

    def finalize_weights(self, weights: dict[str, Floats]) -> dict[str, Floats]:
        return weights


class RowTask(Task):
    """A task with fixed lists of training and validation rows, which are nodes or examples."""

    def __init__(
        self, graph: TrainingGraph, hyperparameters: Hyperparameters, splits: np.ndarray, is_usable: Flags
    ) -> None:
        super().__init__(graph, hyperparameters)
        self.training_rows = np.flatnonzero((splits == TRAIN) & is_usable)
        self.example_count = len(self.training_rows)
        self.validation_rows = np.random.default_rng(0).permutation(np.flatnonzero((splits == VAL) & is_usable))

    @abstractmethod
    def create_seeds(self, rows: Ints, split: int, rng: np.random.Generator) -> Seeds: ...

    def select_shard(self, shard_index: int, shard_count: int) -> Self:
        task = super().select_shard(shard_index, shard_count)
        if not self.graph.data.is_subgraph:  # a subgraph has only the rows of the worker that read it
            task.training_rows = self.training_rows[shard_index::shard_count]
        return task

    def iter_training_seeds(self, step_count: int, rng: np.random.Generator) -> Iterator[Seeds]:
        rows, batch_size = self.training_rows, self.hyperparameters.batch_size
        if self.hyperparameters.makes_passes or self.graph.data.is_subgraph:
            for batch_rows in _split_evenly(rng.permutation(rows), batch_size)[:step_count]:
                yield self.create_seeds(batch_rows, TRAIN, rng)
        else:
            for _ in range(step_count):
                yield self.create_seeds(rng.choice(rows, min(batch_size, len(rows)), replace=False), TRAIN, rng)

    def iter_validation_seeds(self) -> Iterator[Seeds]:
        rng = np.random.default_rng(0)
        batch_size = self.hyperparameters.validation_batch_size or self.hyperparameters.batch_size
        for rows in _split_evenly(self.validation_rows[: self.hyperparameters.max_validation_rows], batch_size):
            yield self.create_seeds(rows, VAL, rng)


class SupervisedTask(RowTask):
    """A task whose rows are the data set's examples."""

    class_weights: Floats  # for each label, if the task has labels

    def __init__(self, graph: TrainingGraph, hyperparameters: Hyperparameters, is_usable: Flags) -> None:
        data = graph.data
        assert data.examples
        self.examples = data.examples
        super().__init__(graph, hyperparameters, self.examples.split, is_usable)
        if hyperparameters.has_encoder:
            nodes, times = self.examples.nodes, self.examples.times
            kinds = np.unique(data.kinds[nodes])
            is_at_own_time = (times != NO_TIME) & ((times == data.times[nodes]) | data.labels_own_rows)
            event_kinds = np.setdiff1d(kinds, data.kinds[nodes[~is_at_own_time]])
            self.head["labelled_kinds"] = tuple(data.schema.kinds[kind].name for kind in kinds)
            self.head["event_kinds"] = tuple(data.schema.kinds[kind].name for kind in event_kinds)

    @abstractmethod
    def get_targets(self, rows: Ints) -> np.ndarray:
        """Return (len(rows), label_count)."""

    @abstractmethod
    def compute_prior_logits(self) -> Floats:
        """Return the best constant (label_count,) logits."""

    @abstractmethod
    def compute_row_losses(self, logits: Tensor, targets: Tensor) -> Tensor:
        """Return (row_count,). The logits of a number are standardized."""

    def standardize(self, outputs: Tensor) -> Tensor:
        """Return the logits that correspond to a finished model's `outputs`."""
        return outputs

    def rescale_output(self, weights: dict[str, Floats], step: str) -> dict[str, Floats]:
        """Fold the inverse of `standardize` into the linear step whose weights have the prefix `step`."""
        return weights

    def finalize_weights(self, weights: dict[str, Floats]) -> dict[str, Floats]:
        return self.rescale_output(weights, "classifier.steps.0")

    def compute_loss(
        self, network: Network, weights: Weights, embeddings: Tensor, targets: Tensor, dropout_seed: Tensor | None
    ) -> Tensor:
        logits = network.compute_logits(weights, embeddings, dropout_seed)
        return tf.reduce_mean(self.compute_row_losses(logits, targets))

    def create_seeds(self, rows: Ints, split: int, rng: np.random.Generator) -> Seeds:
        nodes, times = self.examples.nodes[rows], self.examples.times[rows]
        # A node with an untimed label is new when it is predicted, and its id's vector would memorize the label.
        return Seeds(nodes, self.get_targets(rows), split, times, anonymous_nodes=nodes[times == NO_TIME])

    def find_end_time(self) -> int:
        times = self.examples.times[self.examples.split == TRAIN]
        return int(np.where(times == NO_TIME, END_OF_TIME, times).max())


def _split_evenly(rows: Ints, max_size: int) -> list[Ints]:
    return np.array_split(rows, -(-len(rows) // max_size)) if len(rows) else []
