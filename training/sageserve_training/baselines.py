"""The baselines that a model is compared with, and the linear probe that replaces a missing classifier."""

import warnings
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
from sklearn.decomposition import TruncatedSVD
from sklearn.ensemble import HistGradientBoostingClassifier, HistGradientBoostingRegressor
from sklearn.linear_model import LogisticRegression, LogisticRegressionCV
from sklearn.preprocessing import StandardScaler

from sageserve_kernels.arrays import Flags, Floats, Ints
from sageserve_model_store.heads.classifier import decide
from sageserve_tables.dataset import TRAIN, Dataset, Examples
from sageserve_tables.row_versions import BLANK_ROW
from sageserve_training.encoders import read_raw_inputs
from sageserve_training.metrics import subsample

type Predictor = Callable[[Floats], Floats]

_MAX_DENSE_ROWS, _MAX_RECORD_ROWS = 20_000, 100_000
_MAX_CATEGORIES = 250  # near the limit of scikit-learn's boosted trees
_MAX_WORDS = 100
_MAX_TREE_INPUTS, _SVD_COMPONENTS = 256, 64
_INVERSE_REGULARIZATION_STRENGTHS = (0.001, 0.01, 0.1, 1)


def select_training_rows(data: Dataset, examples: Examples) -> Ints:
    max_count = _MAX_DENSE_ROWS if data.schema.is_dense else _MAX_RECORD_ROWS
    return subsample(np.flatnonzero(examples.split == TRAIN), max_count)


def build_input_matrix(data: Dataset, nodes: Ints, times: Ints, training_count: int) -> tuple[Floats, list[int]]:
    """Return the examples' own columns and keys at `times` as one matrix, and the indices of its categorical columns.

    Category codes are fitted on the first `training_count` rows.
    """
    if data.schema.is_dense:
        return data.features[nodes], []
    versions = data.find_rows(nodes, times, is_own=True)
    categorical: list[np.ndarray] = []
    numeric = [data.kinds[nodes, None].astype(np.float32)]
    for kind_index in np.unique(data.kinds[nodes]).tolist():
        kind = data.schema.kinds[kind_index]
        rows = np.flatnonzero(data.kinds[nodes] == kind_index)
        blocks, tokens = read_raw_inputs(data, kind, nodes[rows], versions[rows])
        for index, (column, block) in enumerate(zip(kind.columns, blocks)):
            is_in_column = tokens.columns == index
            owners, values = rows[tokens.owners[is_in_column]], tokens.values[is_in_column]
            if column.type == "category":
                categorical.append(_encode_categories(owners, values, len(nodes), training_count))
            elif column.type in ("list", "text"):
                ranks = _rank_by_frequency(values, owners < training_count, _MAX_WORDS)
                numeric.append(np.zeros((len(nodes), ranks.max(initial=0) + 1), np.float32))
                numeric[-1][owners[ranks >= 0], ranks[ranks >= 0]] = 1
            else:
                numeric.append(np.full((len(nodes), block.shape[1]), np.nan, np.float32))
                numeric[-1][rows] = block
    source_rows = data.find_source_rows()
    for relation in np.unique(data.edges.relations[data.edges.from_keys]).tolist():
        keys_by_row = np.full(len(data.row_index.times), -1)
        is_in_relation = data.edges.from_keys & (data.edges.relations == relation)
        keys_by_row[source_rows[is_in_relation]] = data.edges.targets[is_in_relation]
        keys = np.where(versions == BLANK_ROW, -1, keys_by_row[versions])
        if len(owners := np.flatnonzero(keys >= 0)):
            categorical.append(_encode_categories(owners, keys[owners], len(nodes), training_count))
    return np.hstack([*categorical, *numeric]).astype(np.float32), list(range(len(categorical)))


def fit_label_baseline(inputs: Floats, truth: Flags, multi_label: bool, categories: Sequence[int]) -> Predictor:
    """Fit boosted trees. On wide inputs, fit a linear model instead if it is better on a fifth of the rows."""
    if inputs.shape[1] <= _MAX_TREE_INPUTS or len(inputs) < 50:
        return _fit_trees(inputs, truth, multi_label, categories)
    is_held_out = np.arange(len(inputs)) % 5 == 0
    fitters: tuple[Any, Any] = partial(_fit_trees, categories=categories), _fit_linear

    def measure_accuracy(fit: Callable[..., Predictor]) -> float:
        probabilities = fit(inputs[~is_held_out], truth[~is_held_out], multi_label)(inputs[is_held_out])
        return float((decide(probabilities, multi_label) == truth[is_held_out]).mean())

    return max(fitters, key=measure_accuracy)(inputs, truth, multi_label)  # type: ignore[no-any-return]


def fit_number_baseline(inputs: Floats, truth: np.ndarray, categories: Sequence[int], loss: str) -> Predictor:
    reduce_width = _fit_width_reduction(inputs, categories)
    trees = HistGradientBoostingRegressor(loss=f"{loss}_error", **_choose_tree_settings(len(inputs), categories))
    trees.fit(reduce_width(inputs), truth)
    return lambda rows: trees.predict(reduce_width(rows))


def fit_probe(inputs: Floats, truth: Flags, multi_label: bool) -> Predictor:
    """Fit a logistic regression on standardized inputs, regularized by three-fold cross-validation."""
    fit = partial(_fit_logistic_regression, cross_validate=not multi_label)
    return _fit_classifiers(fit, StandardScaler().fit(inputs).transform, inputs, truth, multi_label)


def _encode_categories(owners: Ints, values: np.ndarray, row_count: int, training_count: int) -> np.ndarray:
    codes = np.full((row_count, 1), np.nan, np.float32)
    ranks = _rank_by_frequency(values, owners < training_count, _MAX_CATEGORIES)
    codes[owners[ranks >= 0], 0] = ranks[ranks >= 0]
    return codes


def _rank_by_frequency(values: np.ndarray, is_training: np.ndarray, max_count: int) -> Ints:
    """Return each value's rank among the `max_count` most frequent training values, or -1."""
    distinct, inverse = np.unique(values, return_inverse=True)
    counts = np.bincount(inverse[is_training], minlength=len(distinct))
    ranks = np.argsort(np.argsort(-counts, kind="stable"))
    return np.asarray(np.where((ranks < max_count) & (counts > 0), ranks, -1)[inverse])


def _fit_linear(inputs: Floats, truth: Flags, multi_label: bool) -> Predictor:
    probe = fit_probe(np.nan_to_num(inputs), truth, multi_label)
    return lambda rows: probe(np.nan_to_num(rows))


def _fit_trees(inputs: Floats, truth: Flags, multi_label: bool, categories: Sequence[int]) -> Predictor:
    def fit_target(rows: Floats, target: np.ndarray) -> Any:
        if len(counts := np.unique(target, return_counts=True)[1]) < 2:
            return None
        settings = _choose_tree_settings(len(rows), categories)
        settings["early_stopping"] &= bool(counts.min() >= 10)
        return HistGradientBoostingClassifier(**settings).fit(rows, target)

    return _fit_classifiers(fit_target, _fit_width_reduction(inputs, categories), inputs, truth, multi_label)


def _choose_tree_settings(row_count: int, categories: Sequence[int]) -> dict[str, Any]:
    return {
        "early_stopping": row_count >= 200,
        "min_samples_leaf": min(20, max(1, row_count // 20)),
        "categorical_features": list(categories) or None,
        "random_state": 0,
    }


def _fit_width_reduction(inputs: Floats, categories: Sequence[int]) -> Callable[[Floats], Floats]:
    """Trees are slow on thousands of columns, so the numeric columns of wide inputs are reduced by an SVD."""
    is_empty = np.isnan(inputs).all(axis=0)
    if inputs.shape[1] <= _MAX_TREE_INPUTS:
        return lambda rows: np.where(is_empty, 0, rows)
    start = max(categories, default=-1) + 1
    svd = TruncatedSVD(max(1, min(_SVD_COMPONENTS, len(inputs) - 1)), random_state=0)
    svd.fit(np.nan_to_num(inputs[:, start:]))
    return lambda rows: np.hstack(
        [np.where(is_empty, 0, rows)[:, :start], svd.transform(np.nan_to_num(rows[:, start:]))]
    )


def _fit_classifiers(
    fit_target: Callable[[Floats, np.ndarray], Any],
    transform: Callable[[Floats], Floats],
    inputs: Floats,
    truth: Flags,
    multi_label: bool,
) -> Predictor:
    """Fit one classifier, or one for each label if `multi_label`. `fit_target` returns None for a constant target."""
    transformed = transform(inputs)
    targets = list(truth.T) if multi_label else [truth.argmax(axis=1)]
    classifiers = [fit_target(transformed, target) for target in targets]

    def predict_probabilities(rows: Floats) -> Floats:
        probabilities = np.zeros((len(rows), truth.shape[1]), np.float32)
        rows = transform(rows)
        for index, (target, classifier) in enumerate(zip(targets, classifiers)):
            if multi_label:
                probabilities[:, index] = target[0] if classifier is None else classifier.predict_proba(rows)[:, 1]
            elif classifier is None:
                probabilities[:, target[0]] = 1
            else:
                probabilities[:, classifier.classes_] = classifier.predict_proba(rows)
        return probabilities

    return predict_probabilities


def _fit_logistic_regression(inputs: Floats, target: np.ndarray, cross_validate: bool) -> LogisticRegression | None:
    counts = np.unique(target, return_counts=True)[1]
    if len(counts) < 2:
        return None
    with warnings.catch_warnings(action="ignore"):  # a probe need not converge fully
        if cross_validate and counts.min() >= 3:
            search = LogisticRegressionCV(Cs=_INVERSE_REGULARIZATION_STRENGTHS, cv=3, max_iter=300, scoring="accuracy")
            return search.fit(inputs, target)
        return LogisticRegression(C=0.1, max_iter=300).fit(inputs, target)
