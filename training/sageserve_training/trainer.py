"""The training steps and the validation loss of one model."""

from collections.abc import Iterator
from itertools import count, islice, takewhile
from typing import Any

import numpy as np
import tensorflow as tf

from sageserve.errors import InvalidInputError, PreconditionError
from sageserve_kernels.read_ahead import map_ahead
from sageserve_model_store.layers.ops import Tensor, Weights
from sageserve_model_store.model import Model
from sageserve_model_store.spec import VOCABULARY
from sageserve_tables.dataset import Dataset
from sageserve_tables.subgraphs.reader import SubgraphReader
from sageserve_training.network import DECODER, Network
from sageserve_training.optimizers import create_optimizer
from sageserve_training.options import TrainOptions
from sageserve_training.samplers.batch import Batch, Sampler
from sageserve_training.tasks.task import Task
from sageserve_training.tensorflow_ops import as_tensors
from sageserve_training.training_graph import TrainingGraph
from sageserve_training.training_setup import create_sampler, create_task, prepare_training
from sageserve_training.worker_group import SINGLE_WORKER, WorkerGroup

_MAX_PASSES = 200
_MIN_EARLY_STOPPING_PASSES, _MIN_EARLY_STOPPING_STEPS = 3, 60
_MIN_STEPS_PER_EPOCH = 10  # with independent batches


class Trainer:
    def __init__(
        self,
        data: Dataset,
        options: TrainOptions,
        subgraphs: SubgraphReader | None = None,
        holds_out_links: bool = True,
        group: WorkerGroup = SINGLE_WORKER,
    ) -> None:
        """With `subgraphs`, `data` is the first of them, and each epoch reads others.

        The workers of `group` divide each batch among them, so the number of steps does not depend on their number.
        """
        rng = np.random.default_rng(options.seed)
        total_count = subgraphs.training_count if subgraphs else None
        self.task, model, self.sampler = prepare_training(data, options, rng, total_count, holds_out_links)
        self.hyperparameters = hyperparameters = self.task.hyperparameters
        self.example_count = total_count or self.task.example_count
        if group.size > self.example_count:
            raise InvalidInputError(f"`workers` is {group.size}, but there are {self.example_count} training examples.")
        self._subgraphs = subgraphs
        self._group = group
        self._own_task = self.task.select_shard(group.rank, group.size)
        self.network = Network(model.spec, hyperparameters, rng)
        self._fixed_weights = {
            name: value for name, value in model.weights.items() if name == VOCABULARY or name.startswith("scaling.")
        }
        weights = {name: value for name, value in model.weights.items() if name not in self._fixed_weights}
        if hyperparameters.reconstruction_weight:
            weights[DECODER] = np.zeros((model.spec.dimension, 2 * model.spec.input_widths[0]), np.float32)
        self.optimizer = create_optimizer(weights, hyperparameters, group)
        group.broadcast(self.optimizer.state)  # a spectral initialization can differ between processors

        self._validation_batches: list[tuple[Batch, Any]] = []
        self.has_validation = next(self.task.iter_validation_seeds(), None) is not None
        self._plan_epochs()
        signature = [self.network.create_batch_signature(), self.task.target_signature]
        self.step = tf.function(self._apply_step, signature, jit_compile=False, autograph=False)
        self._evaluate = tf.function(self._compute_average_loss, signature, jit_compile=False, autograph=False)

    def run_epoch(self, epoch: int) -> Iterator[float]:
        """Yield each step's loss."""
        rng = np.random.default_rng([self.hyperparameters.seed, epoch, self._group.rank])
        if self._group.size == 1:
            yield from self._run_pass(self.steps_per_epoch, rng)
            return
        # Each step waits for every worker, so all must take the same number, whatever the sizes of their subgraphs.
        remaining_steps = self.steps_per_epoch
        while steps_before := remaining_steps:
            for loss in self._run_pass(remaining_steps, rng):
                remaining_steps -= 1
                yield loss
            if remaining_steps == steps_before:
                raise PreconditionError("The training examples have been removed from the graph.")

    def compute_validation_loss(self) -> float:
        """Return the loss of the averaged weights, on the samples that the server would draw."""
        own_seeds = islice(self.task.iter_validation_seeds(), self._group.rank, None, self._group.size)
        batches = ((self.sampler.create_batch(seeds), seeds.targets) for seeds in own_seeds)
        if self.sampler.caches_validation_batches and not self._validation_batches:
            self._validation_batches = list(batches)
        losses, sizes = [], []
        for batch, targets in self._validation_batches or batches:
            losses.append(float(self._evaluate(batch, targets)))
            sizes.append(len(tf.nest.flatten(targets)[0]))
        return self._group.compute_weighted_mean(losses, sizes)

    def export_model(self) -> Model:
        weights = self.optimizer.export_average()
        weights.pop(DECODER, None)
        return Model(self.network.spec, self.task.finalize_weights(weights) | self._fixed_weights)

    def _plan_epochs(self) -> None:
        hyperparameters = self.hyperparameters
        steps_per_pass = -(-self.example_count // hyperparameters.batch_size)
        self.steps_per_epoch = min(hyperparameters.validation_interval, max(_MIN_STEPS_PER_EPOCH, steps_per_pass))
        self.examples_per_step = min(hyperparameters.batch_size, self.example_count)
        self.max_epochs = -(-hyperparameters.max_steps // self.steps_per_epoch)
        self.early_stopping_epochs = hyperparameters.early_stopping_epochs
        if hyperparameters.makes_passes:
            self.examples_per_step, self.max_epochs = self.example_count // steps_per_pass, _MAX_PASSES
            # A large graph may converge long before the end of one pass, so early stopping validates more often.
            stops_early = self.has_validation and not hyperparameters.epochs
            if not stops_early or steps_per_pass <= hyperparameters.validation_interval:
                self.steps_per_epoch = steps_per_pass
                self.early_stopping_epochs = max(
                    _MIN_EARLY_STOPPING_PASSES, _MIN_EARLY_STOPPING_STEPS // steps_per_pass
                )

    def _run_pass(self, step_count: int, rng: np.random.Generator) -> Iterator[float]:
        """Train on this worker's share of the examples of `step_count` steps, using none twice in subgraphs."""
        hyperparameters, shard = self.hyperparameters, (self._group.rank, self._group.size)
        if not self._subgraphs:
            yield from self._run_steps(self._own_task, self.sampler, step_count, rng)
            return
        model = self.export_model()
        example_count = step_count * self._own_task.hyperparameters.batch_size
        for subgraph in self._subgraphs.iter_training(example_count, rng, shard):
            graph = TrainingGraph(subgraph)
            task = create_task(graph, hyperparameters).select_shard(*shard)
            for loss in self._run_steps(task, create_sampler(graph, model, hyperparameters), step_count, rng):
                step_count -= self._group.size > 1  # a single worker's limit applies to each subgraph
                yield loss
            if not step_count:
                return
            del subgraph, graph, task  # free them before the next subgraph is read

    def _run_steps(self, task: Task, sampler: Sampler, step_count: int, rng: np.random.Generator) -> Iterator[float]:
        """Another thread samples the next batch while a step runs. Only that thread uses `rng`."""
        all_seeds = task.iter_training_seeds(step_count, rng)
        batches = ((sampler.create_batch(seeds, rng), seeds.targets) for seeds in all_seeds)
        for arguments in takewhile(bool, map_ahead(lambda _: next(batches, ()), count())):
            yield float(self.step(*(arguments if self.network.spec.encoder else as_tensors(arguments))))

    def _compute_loss(self, weights: Weights, batch: Batch, targets: Any, dropout_seed: Tensor | None) -> Tensor:
        embeddings = self.network.embed(weights, batch, dropout_seed)
        loss = self.task.compute_loss(self.network, weights, embeddings, targets, dropout_seed)
        if reconstruction_weight := self.hyperparameters.reconstruction_weight:
            loss += reconstruction_weight * self.network.compute_reconstruction_loss(weights, batch, embeddings)
        return loss

    def _compute_average_loss(self, batch: Batch, targets: Any) -> Tensor:
        return self._compute_loss(self.optimizer.get_average(batch.token_rows), batch, targets, None)

    def _apply_step(self, batch: Batch, targets: Any) -> Tensor:
        worker_seed = self.hyperparameters.seed + self._group.rank
        dropout_seed = tf.cast(self.optimizer.step_count, tf.int32) + worker_seed % 2**10 * 2**20
        return self.optimizer.apply_step(
            lambda weights: self._compute_loss(weights, batch, targets, dropout_seed), batch.token_rows
        )
