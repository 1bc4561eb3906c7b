"""The losses of link prediction: a softmax over a relation's targets, and negative sampling."""

import math
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from sageserve_graph_store.timestamps import NO_TIME
from sageserve_model_store.layers.ops import Tensor, Weights
from sageserve_model_store.model import Model
from sageserve_training.architecture import fit_weight_exponent
from sageserve_training.hyperparameters import Hyperparameters
from sageserve_training.metrics import TOP_K
from sageserve_training.network import Network
from sageserve_training.recommender_initialization import has_closed_form, initialize_recommender
from sageserve_training.samplers.batch import Seeds
from sageserve_training.tasks.contrastive import NEGATIVE_COUNT, compute_negative_sampling_loss
from sageserve_training.tasks.link_prediction import LinkPrediction, Queries
from sageserve_training.tasks.task import TrainingScope
from sageserve_training.tensorflow_ops import TENSORFLOW
from sageserve_training.training_graph import TrainingGraph

_EXCLUDED = -1e9


class RankingTargets(NamedTuple):
    """Two matrices of (sources, candidates)."""

    relevance: Any  # each row sums to 1
    offsets: Any  # added to the scores: the sampling correction, or _EXCLUDED for the source's existing links


class Ranking(LinkPrediction):
    """A softmax over cosines, which needs no labels."""

    target_signature = RankingTargets(*[tf.TensorSpec((None, None), tf.float32)] * 2)

    weight_exponent = 1.0  # of a link's weight, in its relevance

    def create_seeds(self, queries: Queries, rng: np.random.Generator) -> Seeds:
        relation, positives, time = queries.relation, queries.positives, queries.time
        data, links, max_candidates = self.graph.data, relation.links, self.hyperparameters.max_candidates
        sources, rows = np.unique(links.sources[queries.indices], return_inverse=True)
        is_sampled = len(relation.items) > max_candidates
        negatives = relation.sample_negatives(max_candidates, rng) if is_sampled else relation.items
        candidates = np.union1d(negatives, positives)
        corrections = np.zeros(len(candidates))
        if is_sampled:  # subtract the log of each item's probability of being a candidate
            expected_counts = (max_candidates + len(positives)) * relation.probabilities[candidates]
            corrections = -np.log(-np.expm1(-expected_counts))
        exists = (data.first_times[candidates] < time) | (time == NO_TIME) | np.isin(candidates, positives)
        offsets = np.tile(np.where(exists, corrections, _EXCLUDED).astype(np.float32), (len(sources), 1))

        indices, owners = relation.find_links(sources)
        columns = np.minimum(np.searchsorted(candidates, links.targets[indices]), len(candidates) - 1)
        is_linked = (candidates[columns] == links.targets[indices]) & (
            (links.times[indices] < time) | (time == NO_TIME)
        )
        offsets[owners[is_linked], columns[is_linked]] = _EXCLUDED
        columns = np.searchsorted(candidates, positives)
        offsets[rows, columns] = corrections[columns]
        relevance = np.zeros_like(offsets)
        relevance[rows, columns] = data.edges.weights[links.edges[queries.indices]] ** self.weight_exponent
        relevance /= relevance.sum(axis=1, keepdims=True)
        return queries.create_seeds(np.concatenate([sources, candidates]), RankingTargets(relevance, offsets))

    def compute_loss(
        self, network: Network, weights: Weights, embeddings: Tensor, targets: Any, dropout_seed: Tensor | None
    ) -> Tensor:
        if self.hyperparameters.normalize == "none":
            embeddings = TENSORFLOW.normalize(embeddings)
        scores = _compute_scores(embeddings, targets) / self.hyperparameters.temperature
        return _compute_softmax_loss(scores, targets)


class Recommendation(Ranking):
    """A softmax over dot products, for one relation."""

    def __init__(self, graph: TrainingGraph, hyperparameters: Hyperparameters, holds_out_links: bool = True) -> None:
        super().__init__(graph, hyperparameters, holds_out_links)
        self.head["recommends"] = graph.data.recommend
        self.is_fitted_initially = has_closed_form(hyperparameters)
        self.weight_exponent = fit_weight_exponent(graph.data, self.find_training_scope().edges)

    def find_training_scope(self) -> TrainingScope:
        scope, links = super().find_training_scope(), self.relations[0].links
        user_kind, item_kind = self.graph.data.kinds[[links.sources[0], links.targets[0]]].tolist()
        # Users have no id vectors, so that a new user is served as well as a known one.
        return scope._replace(kinds_without_ids=list({*scope.kinds_without_ids, user_kind} - {item_kind}))

    def initialize_model(self, model: Model) -> Model:
        if not self.is_fitted_initially:
            return model
        data = self.graph.data
        is_recommended = data.edges.relations == data.schema.relation_numbers[data.recommend]
        edges = np.flatnonzero(is_recommended & self.find_training_scope().edges)
        return initialize_recommender(model, data, edges, self.hyperparameters)

    def compute_loss(
        self, network: Network, weights: Weights, embeddings: Tensor, targets: Any, dropout_seed: Tensor | None
    ) -> Tensor:
        scores = _compute_scores(embeddings, targets)
        if dropout_seed is None:  # validation measures the top of the ranking, which is all that a user sees
            return 1 - _compute_ndcg(tf.where(targets.offsets > _EXCLUDED, scores, _EXCLUDED), targets.relevance)
        if self.hyperparameters.normalize != "none":  # the scores are cosines
            scores /= self.hyperparameters.temperature
        return _compute_softmax_loss(scores, targets)


class NegativeSampling(LinkPrediction):
    """The objective "paper". The targets are the indices of the anchors, the positives and the negatives."""

    target_signature = (tf.TensorSpec((None,), tf.int64),) * 3

    def create_seeds(self, queries: Queries, rng: np.random.Generator) -> Seeds:
        anchors = queries.relation.links.sources[queries.indices]
        negatives = queries.relation.sample_negatives(NEGATIVE_COUNT, rng)
        nodes, indices = np.unique(np.concatenate([anchors, queries.positives, negatives]), return_inverse=True)
        return queries.create_seeds(nodes, tuple(np.split(indices, [len(anchors), 2 * len(anchors)])))

    def compute_loss(
        self, network: Network, weights: Weights, embeddings: Tensor, targets: Any, dropout_seed: Tensor | None
    ) -> Tensor:
        scaled = embeddings / self.hyperparameters.temperature**0.5
        anchors, positives, negatives = (tf.gather(scaled, indices) for indices in targets)
        # The offset is the prior log-odds of a positive. Without it, the loss is lowest if kinds point apart.
        return compute_negative_sampling_loss(anchors, positives, negatives, offset=-math.log(NEGATIVE_COUNT))


def _compute_scores(embeddings: Tensor, targets: RankingTargets) -> Tensor:
    sources, candidates = tf.split(embeddings, tf.shape(targets.relevance), num=2)
    return tf.matmul(sources, candidates, transpose_b=True)


def _compute_softmax_loss(scores: Tensor, targets: RankingTargets) -> Tensor:
    return tf.reduce_mean(tf.nn.softmax_cross_entropy_with_logits(targets.relevance, scores + targets.offsets))


def _compute_ndcg(scores: Tensor, relevance: Tensor) -> Tensor:
    k = tf.minimum(TOP_K, tf.shape(scores)[1])
    discounts = 1 / tf.math.log(tf.range(2, tf.cast(k, tf.float32) + 2))
    is_relevant = tf.cast(relevance > 0, tf.float32)
    hits = tf.gather(is_relevant, tf.math.top_k(scores, k).indices, batch_dims=1)
    ideal_hits = tf.math.top_k(is_relevant, k).values
    return tf.reduce_mean(tf.reduce_sum(hits * discounts, 1) / tf.reduce_sum(ideal_hits * discounts, 1))
