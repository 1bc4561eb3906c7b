"""The layers' operations and reductions, in TensorFlow."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from sageserve_model_store.layers.ops import MIN_NORM, Tensor
from sageserve_training.samplers.batch import KindRuns


class TensorFlowOps:
    def relu(self, values: Tensor) -> Tensor:
        return tf.nn.relu(values)

    def tanh(self, values: Tensor) -> Tensor:
        return tf.tanh(values)

    def sigmoid(self, values: Tensor) -> Tensor:
        return tf.sigmoid(values)

    def elu(self, values: Tensor) -> Tensor:
        return tf.nn.elu(values)

    def gelu(self, values: Tensor) -> Tensor:
        return tf.nn.gelu(values)

    def maximum(self, first: Tensor, second: Tensor) -> Tensor:
        return tf.maximum(first, second)

    def compute_row_means(self, rows: Tensor) -> Tensor:
        return tf.reduce_mean(rows, axis=1, keepdims=True)

    def concatenate(self, blocks: Sequence[Tensor]) -> Tensor:
        return tf.concat(list(blocks), axis=1)

    def split(self, rows: Tensor, parts: int) -> Sequence[Tensor]:
        return list(tf.split(rows, parts, axis=1))

    def reshape_rows(self, rows: Tensor, width: int) -> Tensor:
        return tf.reshape(rows, (-1, width))

    def normalize(self, rows: Tensor) -> Tensor:
        squares = tf.reduce_sum(tf.square(rows), axis=1, keepdims=True)
        return rows * tf.math.rsqrt(tf.where(squares < MIN_NORM**2, 1.0, squares))


TENSORFLOW = TensorFlowOps()


class GatheredNeighbors:
    """The differentiable form of gather-and-reduce."""

    def __init__(
        self, messages: Tensor, runs: KindRuns, runs_per_node: int, max_run_length: int, is_weighted: bool = False
    ) -> None:
        self._messages = messages
        self._is_weighted = is_weighted
        self._runs = runs
        self._run_count = tf.size(runs.own) * runs_per_node
        self._max_run_length = max_run_length
        # Padded runs reduce faster, unless most of them are short, as with windows or several relations.
        self._pads_runs = runs_per_node == 1 and max_run_length <= 64

    def mean(self) -> Tensor:
        _, runs, members, _, multipliers = self._runs
        if not self._is_weighted:
            return tf.sparse.segment_mean(self._messages, members, runs, self._run_count)
        # As a sparse product, since gathering the messages first would take a row for each member.
        lengths = tf.math.unsorted_segment_sum(tf.ones_like(multipliers), runs, self._run_count)
        indices, shape = tf.stack([runs, members], 1), tf.stack([self._run_count, tf.shape(self._messages)[0]])
        shares = multipliers / tf.gather(lengths, runs)
        matrix = tf.SparseTensor(tf.cast(indices, tf.int64), shares, tf.cast(shape, tf.int64))
        means = _multiply_sparse(matrix, self._messages)
        return tf.ensure_shape(means, (None, self._messages.shape[1]))

    def max(self) -> Tensor:
        if self._pads_runs:
            # A short run repeats its first member, which changes neither the maximum nor its gradient.
            members, is_present = self._pad_runs()
            members = tf.where(is_present > 0, members, members[:, :1])
            return tf.reduce_max(tf.gather(self._messages, members), axis=1) * is_present[:, :1]
        messages = tf.gather(self._messages, self._runs.members)
        maxima = tf.math.unsorted_segment_max(messages, self._runs.runs, self._run_count)
        return tf.where(maxima > tf.float32.min, maxima, 0.0)

    def steps(self) -> Iterator[tuple[Tensor, Tensor]]:
        members, is_present = self._pad_runs()
        by_step = tf.unstack(tf.gather(self._messages, tf.transpose(members)), self._max_run_length)
        for step, messages in enumerate(by_step):
            yield messages, is_present[:, step : step + 1]

    def _pad_runs(self) -> tuple[Tensor, Tensor]:
        """Return the members and a 0/1 mask, each of (run_count, max_run_length)."""
        runs = tf.RaggedTensor.from_value_rowids(self._runs.members, self._runs.runs, self._run_count, validate=False)
        members = runs.to_tensor(shape=(None, self._max_run_length))
        return members, tf.sequence_mask(runs.row_lengths(), self._max_run_length, tf.float32)


def _multiply_sparse(matrix: tf.SparseTensor, rows: Tensor) -> Tensor:
    """Return `matrix @ rows`. It and its gradient run on the CPU, since the GPU kernel has no deterministic form."""

    def multiply_on_cpu(values: Tensor, transposes: bool) -> Tensor:
        with tf.device("CPU"):
            return tf.sparse.sparse_dense_matmul(matrix, values, adjoint_a=transposes)

    def multiply_with_gradient(values: Tensor) -> tuple[Tensor, Any]:
        return multiply_on_cpu(values, False), lambda gradient: multiply_on_cpu(tf.convert_to_tensor(gradient), True)

    return tf.custom_gradient(multiply_with_gradient)(rows)


def as_tensors(arrays: Any) -> Any:
    """Pass a nested structure of arrays to TensorFlow, without copying the aligned float32 ones."""

    def convert_array(array: np.ndarray) -> Tensor:
        is_shareable = array.size > 0 and array.dtype == np.float32 and array.ctypes.data % 64 == 0
        return tf.experimental.dlpack.from_dlpack(array.__dlpack__()) if is_shareable else array

    return tf.nest.map_structure(convert_array, arrays)
