"""Fitting boosted trees with LightGBM. All settings were chosen on the validation rows of public data sets."""

import os
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from itertools import chain
from typing import Any, NamedTuple

import lightgbm
import numpy as np

from sageserve_model_store.aggregates.layout import CATEGORY, build_layout
from sageserve_model_store.model import ModelSpec
from sageserve_training.heads.rows import FeatureRows
from sageserve_training.heads.tree_arrays import convert_trees
from sageserve_training.tasks.task import SupervisedTask

MAX_LABEL_COUNT = 64  # each label takes a tree in each round
_MAX_ROUNDS, _MAX_TREES = 1000, 3000
_EARLY_STOPPING_ROUNDS = 40
_FEATURES_PER_TREE = 128
# The ensembles that are averaged. Random thresholds generalize better to later periods, and exact ones fit sharp rules.
_VARIANTS: tuple[dict[str, Any], ...] = ({"max_bin": 255}, {"max_bin": 63, "extra_trees": True})

# The leaf counts that validation chooses from, with their factors on the learning rate. Small trees suit noisy labels.
_LEARNING_RATE_FACTORS = {4: 2.0, 15: 1.0}


class BoosterSize(NamedTuple):
    leaf_count: int
    round_count: int


class Ensemble(NamedTuple):
    weights: dict[str, np.ndarray]
    sizes: list[BoosterSize]  # for each variant and each of its boosters


class _Target(NamedTuple):
    """What one booster learns."""

    parameters: dict[str, Any]
    labels: np.ndarray
    weights: np.ndarray | None
    first_output: int


class TreeFitter:
    """The trees give logits, or numbers in their own unit."""

    def __init__(self, spec: ModelSpec, task: SupervisedTask, on_round: Callable[[], object] = lambda: None) -> None:
        self._spec, self._task, self._on_round = spec, task, on_round
        positions = build_layout(spec).positions
        self._categories = [index for index, position in enumerate(positions) if position.transform == CATEGORY]

    def fit(self, rows: FeatureRows, validation: FeatureRows | None, sizes: Sequence[BoosterSize] = ()) -> Ensemble:
        """Choose the boosters' sizes by `validation`, or else use the `sizes` of an earlier result."""
        with ThreadPoolExecutor(len(_VARIANTS)) as pool:
            fit_variant = partial(self._fit_variant, rows, validation, sizes)
            fitted = list(chain.from_iterable(pool.map(fit_variant, range(len(_VARIANTS)))))
        structures = [
            (tree["tree_structure"], first_output + index % booster.num_model_per_iteration())
            for booster, first_output in fitted
            for index, tree in enumerate(booster.dump_model()["tree_info"])
        ]
        return Ensemble(
            convert_trees(structures, leaf_factor=1 / len(_VARIANTS)),
            [BoosterSize(booster.params["num_leaves"], max(1, booster.current_iteration())) for booster, _ in fitted],
        )

    def _fit_variant(
        self, rows: FeatureRows, validation: FeatureRows | None, sizes: Sequence[BoosterSize], variant: int
    ) -> list[tuple[lightgbm.Booster, int]]:
        """Return a booster for each target, with its first output. They share the binned features."""
        parameters = self._choose_parameters(rows) | _VARIANTS[variant]
        parameters["seed"] = self._task.hyperparameters.seed ^ variant
        dataset = lightgbm.Dataset(rows.features, categorical_feature=self._categories, params=parameters)
        held_out = [dataset.create_valid(validation.features)] if validation else []
        targets = self._list_targets(rows.targets)
        held_out_targets = self._list_targets(validation.targets) if validation else []

        def fit_booster(target: _Target, size: BoosterSize) -> lightgbm.Booster:
            learning_rate = parameters["learning_rate"] * _LEARNING_RATE_FACTORS[size.leaf_count]
            own = target.parameters | {"num_leaves": size.leaf_count, "learning_rate": learning_rate}
            callbacks: list[Callable[..., Any]] = [lambda _: self._on_round()]
            if held_out:
                callbacks.append(lightgbm.early_stopping(_EARLY_STOPPING_ROUNDS, verbose=False))
            return lightgbm.train(parameters | own, dataset, size.round_count, held_out, callbacks=callbacks)

        fitted = []
        max_rounds = min(_MAX_ROUNDS, _MAX_TREES // rows.targets.shape[1])
        for index, target in enumerate(targets):
            dataset.set_label(target.labels).set_weight(target.weights)
            if held_out:
                held_out[0].set_label(held_out_targets[index].labels).set_weight(held_out_targets[index].weights)
                boosters = (fit_booster(target, BoosterSize(count, max_rounds)) for count in _LEARNING_RATE_FACTORS)
                booster = min(boosters, key=lambda each: min(each.best_score["valid_0"].values()))
            else:
                booster = fit_booster(target, sizes[variant * len(targets) + index])
            fitted.append((booster, target.first_output))
            for each in dataset, *held_out:  # `set_weight` ignores weights that are all 1, and would keep these
                each.set_field("weight", None)
        return fitted

    def _choose_parameters(self, rows: FeatureRows) -> dict[str, Any]:
        row_count, width = rows.features.shape
        return {
            "learning_rate": 0.05 if rows.targets.shape[1] <= 4 else 0.1,
            "min_data_in_leaf": int(np.clip(row_count // 50, 3, 50)),
            "feature_fraction": min(0.4, max(0.15, _FEATURES_PER_TREE / width)) if width > 32 else 0.8,
            "lambda_l2": 10,
            "num_threads": max(1, (os.process_cpu_count() or 1) // len(_VARIANTS)),
            "deterministic": True,
            "force_col_wise": True,
            "verbosity": -1,
        }

    def _list_targets(self, targets: np.ndarray) -> list[_Target]:
        task, label_count = self._task, targets.shape[1]
        if self._spec.predicts_number:
            objective = "l2" if task.hyperparameters.loss == "squared" else "l1"
            return [_Target({"objective": objective}, targets[:, 0], None, 0)]
        assert self._spec.classifier
        is_weighted = task.hyperparameters.class_weights
        if self._spec.classifier.multi_label:
            return [
                _Target({"objective": "binary"}, flags, np.where(flags, weight, 1.0) if is_weighted else None, index)
                for index, (flags, weight) in enumerate(zip(targets.T.copy(), task.class_weights))
            ]
        labels = targets.argmax(axis=1)
        weights = task.class_weights[labels] if is_weighted else None
        if label_count == 2:  # the first label's logit is 0
            return [_Target({"objective": "binary"}, labels, weights, 1)]
        return [_Target({"objective": "multiclass", "num_class": label_count}, labels, weights, 0)]
