"""The classic rankers that a recommender is compared with."""

from collections.abc import Callable
from typing import Any

import numpy as np
import scipy.sparse

from sageserve_kernels.arrays import Floats, Ints
from sageserve_model_store.ranking.activity import HALF_LIFE_FACTORS
from sageserve_training.ranking.interactions import Holdout, Interactions

type Scorer = Callable[[Ints], Any]  # takes users, and returns (users, items) scores, or one row for all

MAX_EASE_SIZE = 5000  # of the users or of the items, whichever are fewer
_EASE_REGULARIZATION = 300
_MAX_SIMILAR_ITEMS = 100
_MAX_ITEM_PAIRS = 2 * 10**8  # with a common user, that item-kNN visits
_SIMILARITY_SHRINKAGE = 10
_ITEMS_PER_BLOCK = 1024


def create_baselines(interactions: Interactions, holdout: Holdout) -> dict[str, Scorer]:
    """Return those that apply to the data, fitted on the links that `holdout` leaves visible."""
    edges = interactions.list_visible_edges(holdout)
    visible = interactions.build_matrix(edges)
    popularity, similarities = visible.sum(axis=0), compute_item_similarities(visible)
    baselines: dict[str, Scorer] = {"popularity": lambda _: popularity}

    def build_decayed_counts(half_life_factor: float) -> Any:
        ages = (holdout.time - interactions.graph.history.since[edges]) / interactions.half_life
        return interactions.build_matrix(edges, np.exp2(-ages / half_life_factor))

    if is_timed := interactions.links.is_timed:
        recent_popularity = build_decayed_counts(HALF_LIFE_FACTORS[1]).sum(axis=0)
        baselines["recent_popularity"] = lambda _: recent_popularity
    if interactions.has_repeats:
        counts = (
            build_decayed_counts(HALF_LIFE_FACTORS[2])
            if is_timed
            else interactions.build_matrix(edges, holdout.weights[edges])
        )
        padding = 1e-4 * popularity / max(1, popularity.max())  # completes a short history with popular items
        baselines["own_history"] = lambda users: counts[users].toarray() + padding
    baselines["item_knn"] = lambda users: (visible[users] @ similarities).toarray()
    if ease := fit_ease(visible):
        baselines["ease"] = ease
    return baselines


def fit_ease(interactions: Any) -> Scorer | None:
    """EASE (Steck 2019): a ridge regression of each item on all the others. Return None above MAX_EASE_SIZE."""
    users, items = (np.flatnonzero(interactions.sum(axis=axis)) for axis in (1, 0))
    if not 0 < min(len(users), len(items)) <= MAX_EASE_SIZE:
        return None
    training = interactions[users][:, items]
    is_dual = len(users) < len(items)  # so the inverse is users by users
    gram = (training @ training.T if is_dual else training.T @ training).toarray()
    inverse = np.linalg.inv(gram + np.float32(_EASE_REGULARIZATION) * np.eye(len(gram), dtype=np.float32))

    def reconstruct(rows: Any) -> Any:
        """Apply the ridge regression of all items on all items."""
        return (rows @ training.T @ inverse) @ training if is_dual else rows - _EASE_REGULARIZATION * (rows @ inverse)

    self_weights = 1 - _EASE_REGULARIZATION * inverse.diagonal()
    if is_dual:
        by_item = training.T.tocsr()
        blocks = (by_item[start : start + _ITEMS_PER_BLOCK] for start in range(0, len(items), _ITEMS_PER_BLOCK))
        self_weights = np.concatenate([block.multiply(block @ inverse).sum(axis=1) for block in blocks])

    def compute_scores(nodes: Ints) -> Floats:
        rows, scores = interactions[nodes][:, items], np.zeros((len(nodes), interactions.shape[1]), np.float32)
        scores[:, items] = (reconstruct(rows) - rows.toarray() * self_weights) / (1 - self_weights)
        return scores

    return compute_scores


def compute_item_similarities(interactions: Any) -> Any:
    """Return sparse (items, items): each item's shrunken cosine with its most similar items.

    `interactions` is sparse (users, items). If it has too many item pairs, a sample of the users is used.
    """
    pair_counts = np.diff(interactions.indptr).astype(np.float64) ** 2
    order = np.random.default_rng(0).permutation(interactions.shape[0])
    interactions = interactions[order[: 1 + np.searchsorted(pair_counts[order].cumsum(), _MAX_ITEM_PAIRS)]]
    by_item = interactions.T.tocsr()
    norms = np.sqrt(interactions.sum(axis=0))
    blocks = []
    for start in range(0, by_item.shape[0], _ITEMS_PER_BLOCK):
        block = (by_item[start : start + _ITEMS_PER_BLOCK] @ interactions).tocsr()
        items = start + np.arange(block.shape[0]).repeat(np.diff(block.indptr))
        block.data *= (block.indices != items) / (norms[items] * norms[block.indices] + _SIMILARITY_SHRINKAGE)
        for row in np.flatnonzero(np.diff(block.indptr) > _MAX_SIMILAR_ITEMS):
            values = block.data[block.indptr[row] : block.indptr[row + 1]]
            values *= values >= np.partition(values, -_MAX_SIMILAR_ITEMS)[-_MAX_SIMILAR_ITEMS]
        block.eliminate_zeros()
        blocks.append(block)
    return scipy.sparse.vstack(blocks).T.tocsr()
