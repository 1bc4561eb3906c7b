"""Unsupervised training in which each node's positive is the end of a random walk. Validation holds out nodes."""

import numpy as np
import tensorflow as tf

from sageserve_graph_store.adjacency import Adjacency
from sageserve_kernels.arrays import Ints
from sageserve_model_store.layers.ops import Tensor, Weights
from sageserve_tables.dataset import TRAIN, VAL
from sageserve_training.hyperparameters import Hyperparameters
from sageserve_training.network import Network
from sageserve_training.samplers.batch import Seeds
from sageserve_training.samplers.random_kernels import sample_walk_ends
from sageserve_training.tasks.task import RowTask
from sageserve_training.tensorflow_ops import TENSORFLOW
from sageserve_training.training_graph import TrainingGraph

NEGATIVE_COUNT = 20
NEGATIVE_DEGREE_EXPONENT = 0.75


class Contrastive(RowTask):
    """InfoNCE over the positives of the whole batch or, with the objective "paper", negative sampling."""

    target_signature = tf.TensorSpec((None,), tf.int64)

    def __init__(self, graph: TrainingGraph, hyperparameters: Hyperparameters) -> None:
        super().__init__(graph, hyperparameters, graph.data.split, graph.data.embeddable)
        self._walk_graphs = {split: self._build_walk_graph(split) for split in (TRAIN, VAL)}
        self._samples_negatives = hyperparameters.objective == "paper"
        self._cumulative_odds = np.cumsum(np.diff(self._walk_graphs[TRAIN].offsets) ** NEGATIVE_DEGREE_EXPONENT)

    def create_seeds(self, rows: Ints, split: int, rng: np.random.Generator) -> Seeds:
        nodes = [rows, sample_walk_ends(self._walk_graphs[split], rows, 1, self.hyperparameters.walk_length, rng)]
        if self._samples_negatives:
            quantiles = rng.random(NEGATIVE_COUNT) * self._cumulative_odds[-1]
            nodes.append(np.searchsorted(self._cumulative_odds, quantiles, "right"))
        return Seeds(np.concatenate(nodes), rows, split)

    def compute_loss(
        self, network: Network, weights: Weights, embeddings: Tensor, targets: Tensor, dropout_seed: Tensor | None
    ) -> Tensor:
        count, temperature = tf.size(targets), self.hyperparameters.temperature
        if self._samples_negatives:
            anchors, positives, negatives = tf.split(embeddings / temperature**0.5, [count, count, NEGATIVE_COUNT])
            return compute_negative_sampling_loss(anchors, positives, negatives)
        anchors, positives = tf.split(TENSORFLOW.normalize(embeddings), 2)
        logits = tf.matmul(anchors, positives, transpose_b=True) / temperature
        return tf.reduce_mean(tf.nn.sparse_softmax_cross_entropy_with_logits(tf.range(count), logits))

    def _build_walk_graph(self, split: int) -> Adjacency:
        data = self.graph.data
        if not data.is_subgraph:
            return self.graph.get_adjacency(split)
        return data.keep_edges_among((data.split <= split) & data.embeddable).build_adjacency()


def compute_negative_sampling_loss(anchors: Tensor, positives: Tensor, negatives: Tensor, offset: float = 0) -> Tensor:
    """Return the mean of -log s(u.v) - sum(log s(-u.n)), the loss of Hamilton, Ying and Leskovec (2017).

    `anchors` u and `positives` v are (pairs, dimension). All pairs share the `negatives` n. `offset` is added
    to every dot product.
    """
    attraction = tf.nn.softplus(-(tf.reduce_sum(anchors * positives, axis=1) + offset))
    repulsion = tf.reduce_sum(tf.nn.softplus(tf.matmul(anchors, negatives, transpose_b=True) + offset), axis=1)
    return tf.reduce_mean(attraction + repulsion)
