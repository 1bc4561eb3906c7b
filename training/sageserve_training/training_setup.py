"""Choosing the hyperparameters, the task, the initial model and the sampler for a data set."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from sageserve.errors import InvalidInputError
from sageserve_kernels.arrays import Floats, Ints
from sageserve_model_store.model import Model
from sageserve_tables.dataset import TRAIN, UNUSED, Dataset
from sageserve_training import initialization
from sageserve_training.architecture import add_encoder, can_average_inputs, create_spec
from sageserve_training.encoders import InputEncoding, fit_encoding
from sageserve_training.hyperparameters import (
    Hyperparameters,
    choose_encoder_preset,
    choose_feature_preset,
    needs_encoder,
)
from sageserve_training.options import TrainOptions
from sageserve_training.samplers.batch import Sampler
from sageserve_training.samplers.point_in_time import PointInTimeSampler
from sageserve_training.samplers.random import RandomSampler
from sageserve_training.scaling import fit_scaling, scale_features
from sageserve_training.tasks.classification import Classification
from sageserve_training.tasks.contrastive import Contrastive
from sageserve_training.tasks.ranking import NegativeSampling, Ranking, Recommendation
from sageserve_training.tasks.regression import Regression
from sageserve_training.tasks.task import Task, TrainingScope
from sageserve_training.training_graph import TrainingGraph


class TrainingSetup(NamedTuple):
    task: Task
    model: Model
    sampler: Sampler


def prepare_training(
    data: Dataset, options: TrainOptions, rng: np.random.Generator, label_count: int | None, holds_out_links: bool
) -> TrainingSetup:
    """If `data` is a subgraph, `label_count` is the number of training examples in the whole graph."""
    if data.recommend:  # it is validated and scored on held-out links, so no node is held out
        data = replace(data, split=np.where(data.split == UNUSED, UNUSED, TRAIN).astype(np.int8))
    graph = TrainingGraph(data)
    has_encoder = needs_encoder(data, options)
    _require_trainable(graph, options, has_encoder)
    if has_encoder:
        hyperparameters = choose_encoder_preset(options, data)
        task = create_task(graph, hyperparameters, holds_out_links)
        scope = task.find_training_scope()
        nodes_with_ids = _select_nodes_with_ids(data, scope, hyperparameters)
        encoding = fit_encoding(data, scope.nodes, nodes_with_ids, task.find_end_time())
        spec = create_spec(data, encoding, task.head, hyperparameters)
        spec = add_encoder(spec, data, encoding, scope.edges, hyperparameters)
        weights = initialization.initialize_near_identity(spec, rng)
        model = task.initialize_model(Model(spec, weights | encoding.get_weights(spec)))
        return TrainingSetup(task, model, create_sampler(graph, model, hyperparameters))

    training_nodes = np.flatnonzero(data.split == TRAIN)
    scaling = fit_scaling(data.features, training_nodes)
    label_count = (label_count or _count_training_labels(data)) if options.objective == "supervised" else 0
    hyperparameters = choose_feature_preset(options, scaling, label_count)
    task = create_task(graph, hyperparameters)
    spec = create_spec(data, InputEncoding(scaling), task.head, hyperparameters)
    features = scale_features(scaling, data.features)
    if hyperparameters.spectral_gain and can_average_inputs(spec) and hyperparameters.dim > 1:
        directions = initialization.compute_principal_directions(
            features, graph.get_adjacency(TRAIN), training_nodes, hyperparameters.dim // 2
        )
        weights = initialization.initialize_spectral(spec, rng, hyperparameters.spectral_gain * directions)
    else:
        weights = initialization.initialize_glorot(spec, rng)
    model = Model(spec, weights | scaling.weights)
    return TrainingSetup(task, model, create_sampler(graph, model, hyperparameters, features))


def create_task(graph: TrainingGraph, hyperparameters: Hyperparameters, holds_out_links: bool = True) -> Task:
    data = graph.data
    if data.recommend:
        return Recommendation(graph, hyperparameters, holds_out_links)
    if hyperparameters.objective == "supervised":
        return (Classification if data.examples and data.examples.labels else Regression)(graph, hyperparameters)
    if not hyperparameters.has_encoder:
        return Contrastive(graph, hyperparameters)
    # Id vectors would reveal a positive that is also a sampled neighbour, so these two hide the predicted links.
    return (NegativeSampling if hyperparameters.objective == "paper" else Ranking)(graph, hyperparameters)


def create_sampler(
    graph: TrainingGraph, model: Model, hyperparameters: Hyperparameters, scaled_features: Floats | None = None
) -> Sampler:
    if model.spec.has_single_sample and not model.spec.encoder:
        return RandomSampler(graph, model, hyperparameters.input_dropout, scaled_features)
    return PointInTimeSampler(graph, model, hyperparameters)


def _require_trainable(graph: TrainingGraph, options: TrainOptions, has_encoder: bool) -> None:
    data = graph.data
    if data.recommend and options.objective == "paper":
        raise InvalidInputError("`objective` paper does not apply to `recommend`, which has its own loss.")
    has_numbers = options.objective == "supervised" and data.examples and data.examples.numbers is not None
    if options.loss and not has_numbers:
        raise InvalidInputError("`loss` applies only to a model that predicts a number. See `predict`.")
    if not has_encoder and not (data.split == TRAIN).any():
        raise InvalidInputError("No node is in the train split, so there is nothing to train on.")
    if not has_encoder and graph.get_hidden_edges(TRAIN).all():
        raise InvalidInputError(
            "Training needs edges among the train nodes, and there are none. Give a directory with both tables, "
            "or `edges`, or `from_store`."
        )
    if options.objective == "supervised" and not data.recommend and not _count_training_labels(data):
        raise InvalidInputError(
            "No training node has a label. Give a table with a label column (a store keeps none), name it with "
            "`label_column`, rank a relation's targets with `recommend`, or pass `unsupervised`."
        )


def _count_training_labels(data: Dataset) -> int:
    return int(np.count_nonzero(data.examples.split == TRAIN)) if data.examples else 0


def _select_nodes_with_ids(data: Dataset, scope: TrainingScope, hyperparameters: Hyperparameters) -> Ints:
    """Return the nodes of highest degree, whose ids get token vectors."""
    degrees = np.bincount(data.edges.endpoints[scope.edges].ravel(), minlength=len(data.ids))
    degrees *= ~np.isin(data.kinds, scope.kinds_without_ids)
    nodes = np.lexsort((data.hashes, -degrees))[: hyperparameters.max_id_count]
    return np.asarray(nodes[degrees[nodes] >= hyperparameters.min_id_degree])
