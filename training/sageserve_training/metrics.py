"""Metrics for labels, numbers and rankings."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import sklearn.metrics

from sageserve_kernels.arrays import Flags, Floats, Ints
from sageserve_model_store.heads.classifier import decide
from sageserve_tables.dataset import Labels

type Scores = dict[str, float | None]

TOP_K = 20
_SCORES_PER_PAGE = 2**24


def subsample(items: Ints, max_count: int, rng: np.random.Generator | None = None) -> Ints:
    if len(items) <= max_count:
        return items
    return np.sort((rng or np.random.default_rng(0)).choice(items, max_count, replace=False))


def encode_one_hot(labels: Labels, rows: Ints) -> Flags:
    """Return (len(rows), label_count) flags."""
    values = labels.values[rows]
    return np.asarray(values if labels.multi_label else values[:, None] == np.arange(len(labels.names)))


def score_labels(
    truth: Flags,
    probabilities: Floats,
    multi_label: bool,
    positive: int | None = None,
    class_weights: Sequence[float] = (),
) -> Scores:
    """`truth` has a column for each label. With two labels, the AUCs are those of the column `positive`.

    Otherwise they are micro-averaged if `multi_label`, and else macro-averaged.
    """
    predicted = decide(probabilities, multi_label, class_weights)
    varying = np.flatnonzero(truth.any(axis=0) & ~truth.all(axis=0))
    occurring = np.flatnonzero((truth | predicted).any(axis=0))
    f1_by_label = [sklearn.metrics.f1_score(truth[:, label], predicted[:, label]) for label in occurring]
    if multi_label:
        columns = [(truth.ravel(), probabilities.ravel())] if truth.any() and not truth.all() else []
    else:
        columns = [(truth[:, label], probabilities[:, label]) for label in varying if positive in (None, label)]
    aucs = {"roc_auc": sklearn.metrics.roc_auc_score, "pr_auc": sklearn.metrics.average_precision_score}
    return {
        "accuracy": float((truth == predicted).all(axis=1).mean()),
        "micro_f1": float(sklearn.metrics.f1_score(truth.ravel(), predicted.ravel(), zero_division=0)),
        "macro_f1": float(np.mean(f1_by_label)) if f1_by_label else None,
        **{name: float(np.mean([auc(*pair) for pair in columns])) if columns else None for name, auc in aucs.items()},
    }


def score_numbers(truth: np.ndarray, predictions: np.ndarray) -> Scores:
    return {
        "mae": float(sklearn.metrics.mean_absolute_error(truth, predictions)),
        "rmse": float(sklearn.metrics.root_mean_squared_error(truth, predictions)),
        "r2": float(sklearn.metrics.r2_score(truth, predictions)) if len(truth) > 1 else None,
    }


def compute_ndcg(hits: np.ndarray, relevant_counts: Ints) -> np.ndarray:
    """`hits` is (users, k): whether each match is relevant, the best first."""
    discounts = 1 / np.log2(np.arange(2, hits.shape[1] + 2))
    return np.asarray(hits @ discounts / discounts.cumsum()[np.minimum(relevant_counts, hits.shape[1]) - 1])


def score_ranking(
    compute_scores: Callable[[Ints], Floats], users: Ints, known: Any, relevant: Any, is_excluded: Flags
) -> Scores:
    """`known` and `relevant` are sparse (nodes, items). `compute_scores` scores all items for some of the `users`.

    A user's `known` items, and the items that are excluded, are not ranked.
    """
    relevant = relevant[users]
    user_count, item_count = relevant.shape
    k = min(TOP_K, item_count)
    page_size = max(1, _SCORES_PER_PAGE // item_count)
    tie_breakers = np.random.default_rng(0).random(item_count) * 1e-9
    pages: list[Ints] = []
    for page in (users[start : start + page_size] for start in range(0, user_count, page_size)):
        costs = np.where(is_excluded | (known[page].toarray() > 0), np.inf, -(compute_scores(page) + tie_breakers))
        top = np.argpartition(costs, k - 1, axis=1)[:, :k]
        pages.append(np.take_along_axis(top, np.take_along_axis(costs, top, 1).argsort(axis=1), 1))
    top = np.concatenate(pages)
    hits = relevant[np.arange(user_count).repeat(k), top.ravel()].reshape(-1, k)
    counts = np.diff(relevant.indptr)
    return {
        f"recall@{TOP_K}": float((hits.sum(axis=1) / counts).mean()),
        f"ndcg@{TOP_K}": float(compute_ndcg(hits, counts).mean()),
        "coverage": len(np.unique(top[~is_excluded[top]])) / max(1, int((~is_excluded).sum())),
    }
