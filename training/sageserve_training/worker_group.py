"""The workers of a data-parallel run, and the collective operations between them."""

from pathlib import Path
from typing import Any

import numpy as np
import tensorflow as tf

from sageserve_model_store.layers.ops import Tensor


class WorkerGroup:
    """A single worker, for which every collective operation is the identity."""

    rank = 0
    size = 1

    def average(self, tensors: list[Tensor]) -> list[Tensor]:
        """Return each float32 tensor's mean over the workers."""
        return tensors

    def average_rows(self, rows: Tensor, gradients: Tensor) -> tuple[Tensor, Tensor]:
        """Average a sparse gradient, which is distinct `rows` (count,) of a table with `gradients` (count, width)."""
        return rows, gradients

    def compute_weighted_mean(self, values: list[float], weights: list[int]) -> float:
        """Return the mean of all workers' `values`."""
        return float(np.average(values, weights=weights))

    def broadcast(self, variables: list[Any]) -> None:
        """Assign the first worker's values to every worker's `variables`."""

    def upload_checkpoint(self, path: Path) -> None:
        """Copy the file that the first worker has saved to where it outlives that worker."""


class MultiWorkerGroup(WorkerGroup):
    """The workers that TF_CONFIG lists. Create it before any other use of TensorFlow in the process.

    Variables stay outside the strategy's scope. Every worker applies the same averaged gradients to its own copy.
    """

    def __init__(self) -> None:
        self._strategy = tf.distribute.MultiWorkerMirroredStrategy()
        self.rank = self._strategy.cluster_resolver.task_id
        self.size = self._strategy.num_replicas_in_sync

    def average(self, tensors: list[Tensor]) -> list[Tensor]:
        # One vector, since each all-reduce costs a round trip between the workers.
        tensors = list(map(tf.convert_to_tensor, tensors))
        means = self._sum(tf.concat([tf.reshape(tensor, [-1]) for tensor in tensors], 0)) / self.size
        parts = tf.split(means, [tensor.shape.num_elements() for tensor in tensors])
        return [tf.reshape(part, tensor.shape) for part, tensor in zip(parts, tensors)]

    def average_rows(self, rows: Tensor, gradients: Tensor) -> tuple[Tensor, Tensor]:
        def gather_rows() -> tuple[Tensor, Tensor]:
            context = tf.distribute.get_replica_context()
            # Gathering an empty tensor aborts the process, so each worker adds a row -1. GPUs gather no int32.
            padded_rows = tf.concat([[-1], tf.cast(rows, tf.int64)], 0)
            return context.all_gather(padded_rows, 0), context.all_gather(tf.pad(gradients, [[1, 0], [0, 0]]), 0)

        all_rows, all_gradients = self._strategy.run(gather_rows)
        distinct_rows, indices = tf.unique(tf.cast(all_rows, tf.int32))  # in order of occurrence, so -1 is first
        sums = tf.math.unsorted_segment_sum(all_gradients, indices, tf.size(distinct_rows))
        return distinct_rows[1:], sums[1:] / self.size

    def compute_weighted_mean(self, values: list[float], weights: list[int]) -> float:
        total, total_weight = self._sum(tf.constant([np.dot(values, weights), sum(weights)], tf.float64)).numpy()
        return float(total / total_weight)

    def broadcast(self, variables: list[Any]) -> None:
        for variable in variables:
            value = tf.convert_to_tensor(variable)
            if value.dtype.is_floating and value.shape.num_elements():
                variable.assign(self._sum(tf.zeros_like(value) if self.rank else value))

    def _sum(self, tensor: Tensor) -> Tensor:
        """A collective's input needs a device, which the identity gives it."""
        return self._strategy.run(lambda: tf.distribute.get_replica_context().all_reduce("SUM", tf.identity(tensor)))


SINGLE_WORKER = WorkerGroup()
