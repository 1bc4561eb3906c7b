"""Fitting a recommender's second stage. Its trees are kept only if they beat the dot product on validation users."""

import os
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import lightgbm
import numpy as np

from sageserve_kernels.arrays import Doubles, Floats
from sageserve_kernels.ids import assign_buckets
from sageserve_model_store.heads.trees import TreesSpec
from sageserve_model_store.model import Model
from sageserve_model_store.ranking.spec import FEATURE_NAMES, RankerSpec
from sageserve_tables.dataset import TEST, VAL, Dataset
from sageserve_training.heads.tree_arrays import convert_trees
from sageserve_training.hyperparameters import choose_encoder_preset
from sageserve_training.metrics import TOP_K, compute_ndcg
from sageserve_training.options import TrainOptions
from sageserve_training.ranking.examples import MAX_GRADE, Example, ExampleBuilder
from sageserve_training.ranking.interactions import Interactions
from sageserve_training.recommender_initialization import has_closed_form, initialize_recommender
from sageserve_training.training_graph import TrainingGraph

_MIN_USERS_PER_HALF = 10
_ROUND_COUNT = 80
_TREE_WEIGHT = 0.5  # in the blend; boosting starts from the rest, which is the dot product's
# A greater value of these can only raise a score, even where training saw no such value.
_INCREASING_FEATURES = {
    "dot",
    "mean_cosine",
    "pair_weight",
    "pair_weight_share",
    "item_short_count",
    "item_medium_count",
}
_PARAMETERS: dict[str, Any] = {
    "objective": "lambdarank",
    "lambdarank_truncation_level": TOP_K,
    "label_gain": list(range(MAX_GRADE + 1)),
    "learning_rate": 0.08,
    "num_leaves": 12,
    "min_data_in_leaf": 200,
    "lambda_l2": 10,
    "max_bin": 63,
    "monotone_constraints": [int(name in _INCREASING_FEATURES) for name in FEATURE_NAMES],
    "deterministic": True,
    "force_col_wise": True,
    "verbosity": -1,
}


def fit_ranker(
    data: Dataset, options: TrainOptions, model: Model, holdout_model: Model, on_stage: Callable[[str], object]
) -> tuple[Model, Model]:
    """Return both models with a second stage. Only the first has seen the held-out links."""
    interactions = Interactions(TrainingGraph(data), data.recommend)
    if not (spec := _create_spec(model, interactions)) or spec != _create_spec(holdout_model, interactions):
        return model, holdout_model
    model, holdout_model = (replace(each, spec=replace(each.spec, ranker=spec)) for each in (model, holdout_model))
    hyperparameters = choose_encoder_preset(options, data)
    builder = ExampleBuilder(interactions, holdout_model, options.seed)
    on_stage("examples")
    examples = list(builder.iter_split_examples(VAL))
    if has_closed_form(hyperparameters) and not holdout_model.provenance["best_epoch"]:
        examples += builder.iter_fold_examples(
            lambda edges: initialize_recommender(holdout_model, data, edges, hyperparameters, noise_gain=0)
        )
    users = np.array([example.user for example in examples], np.int64)
    halves = assign_buckets(data.hashes[users] << np.uint64(8), 2)
    if min(len(np.unique(users[halves == half])) for half in range(2)) < _MIN_USERS_PER_HALF:
        return model, holdout_model

    on_stage("trees")
    boosters = [_fit_booster([each for each, own in zip(examples, halves) if own == half]) for half in range(2)]
    dot_ndcgs = _score_examples(examples, [example.features[:, 0] for example in examples])
    tree_ndcgs = np.where(halves, *(_score_examples(examples, _predict(each, examples)) for each in boosters))
    improves_ndcg = bool(tree_ndcgs.mean() > dot_ndcgs.mean())
    report = {"dot_ndcg": float(dot_ndcgs.mean()), "tree_ndcg": float(tree_ndcgs.mean()), "kept": improves_ndcg}
    for each in model, holdout_model:
        each.provenance["ranker"] = report
    if not improves_ndcg:
        return model, holdout_model
    on_stage("trees on all links")
    final_booster = _fit_booster([*examples, *builder.iter_split_examples(TEST)])
    return _attach_trees(model, [final_booster]), _attach_trees(holdout_model, boosters)


def _create_spec(model: Model, interactions: Interactions) -> RankerSpec | None:
    """Return None unless the model samples the relation from both ends, which it does not if that is directed."""
    schema, relation = interactions.graph.data.schema, interactions.relation
    number = schema.relation_numbers[relation.name]
    names = {side.number: side.name for side in schema.sides}
    indices: list[int] = []
    for kind_name, side_number in (relation.source, schema.get_source_side(number)), (relation.target, 2 * number):
        kind = [each.name for each in model.spec.kinds].index(kind_name)
        side_names = [side.name for side in model.spec.kinds[kind].sides]
        if names[side_number] not in side_names:
            return None
        indices += kind, side_names.index(names[side_number])
    user_kind, user_side, item_kind, item_side = indices
    return RankerSpec(user_kind, user_side, item_kind, item_side, interactions.half_life, relation.accumulates)


def _fit_booster(examples: Sequence[Example]) -> lightgbm.Booster:
    features = np.concatenate([example.features for example in examples])
    dataset = lightgbm.Dataset(
        features,
        np.concatenate([example.labels for example in examples]),
        group=[len(example.labels) for example in examples],
        init_score=(1 - _TREE_WEIGHT) * features[:, 0],
    )
    return lightgbm.train(_PARAMETERS | {"num_threads": os.process_cpu_count() or 1}, dataset, _ROUND_COUNT)


def _predict(booster: lightgbm.Booster, examples: Sequence[Example]) -> list[Floats]:
    features = np.concatenate([example.features for example in examples])
    scores = booster.predict(features) + (1 - _TREE_WEIGHT) * features[:, 0]
    return np.split(scores, np.cumsum([len(example.labels) for example in examples])[:-1])


def _score_examples(examples: Sequence[Example], scores: Sequence[Floats]) -> Doubles:
    hits = np.zeros((len(examples), TOP_K))
    for row, (example, own_scores) in enumerate(zip(examples, scores)):
        top_labels = example.labels[np.argsort(-own_scores)[:TOP_K]]
        hits[row, : len(top_labels)] = top_labels > 0
    return compute_ndcg(hits, np.array([example.relevant_count for example in examples]))


def _attach_trees(model: Model, boosters: Sequence[lightgbm.Booster]) -> Model:
    """Return `model` with the mean of the boosters."""
    structures = [(tree["tree_structure"], 0) for booster in boosters for tree in booster.dump_model()["tree_info"]]
    weights = convert_trees(structures, leaf_factor=1 / len(boosters) / _TREE_WEIGHT)
    spec = replace(model.spec, trees=TreesSpec.from_weights(weights, _TREE_WEIGHT))
    return replace(model, spec=spec, weights=model.weights | weights)
