"""Scoring a recommender and its baselines, for known users, new users and new items."""

from collections.abc import Callable
from functools import partial

import numpy as np

from sageserve.errors import InvalidInputError
from sageserve_kernels.arrays import Flags, Floats, Ints
from sageserve_model_store.model import Model
from sageserve_tables.dataset import TRAIN, VAL
from sageserve_training.embedder import Embedder
from sageserve_training.evaluation_result import RANKER_NAMES, Evaluation
from sageserve_training.link_evaluation import NO_LINKS_MESSAGE
from sageserve_training.metrics import TOP_K, score_ranking, subsample
from sageserve_training.ranking.baselines import MAX_EASE_SIZE, create_baselines
from sageserve_training.ranking.catalog import Catalog
from sageserve_training.ranking.interactions import Holdout, Interactions
from sageserve_training.training_graph import TrainingGraph

_MAX_USERS_PER_GROUP = 2000
_MAX_REPORTED_VECTORS = 5000
_NOT_A_CANDIDATE = -1e6  # a score


def evaluate_ranking(model: Model, graph: TrainingGraph, split: int, on_stage: Callable[[str], object]) -> Evaluation:
    if split == VAL and model.provenance.get("saw_validation"):  # as release 0.2.0 fitted some
        raise InvalidInputError("This model was fitted on the val links too. Set `split` to test, or train it again.")
    interactions, rng = Interactions(graph, model.spec.recommends), np.random.default_rng(0)
    holdout, links = interactions.hold_out_split(split), interactions.links
    if not len(queries := holdout.queries):
        raise InvalidInputError(NO_LINKS_MESSAGE)
    on_stage("embedding")
    scorer = _ModelScorer(model, interactions, holdout)
    on_stage("baselines")
    baselines = create_baselines(interactions, holdout)
    visible_edges = interactions.list_visible_edges(holdout)
    known = interactions.build_matrix(visible_edges[:0] if interactions.has_repeats else visible_edges)
    training = interactions.build_matrix(links.edges[links.splits == TRAIN])
    is_trained_item = np.asarray(training.sum(axis=0) > 0)
    sources, targets = graph.data.edges.endpoints[queries].astype(np.int64).T
    is_known_user = training.sum(axis=1)[sources] > 0
    is_known_item = is_trained_item[interactions.items.searchsorted(targets)]
    groups = {"known_users": is_known_user & is_known_item, "new_users": ~is_known_user, "new_items": ~is_known_item}

    reported = subsample(np.arange(len(interactions.items)), _MAX_REPORTED_VECTORS, rng)
    result = Evaluation.from_vectors(0, scorer.item_vectors[reported])
    for group, is_in_group in groups.items():
        if not len(users := subsample(np.unique(sources[is_in_group]), _MAX_USERS_PER_GROUP, rng)):
            continue
        on_stage(description := group.replace("_", " "))
        # New items are ranked only against each other, as they are for the matches that a search reserves for them.
        is_excluded = is_trained_item & (group == "new_items")
        relevant = interactions.build_matrix(queries[is_in_group], as_queries=True)
        result.ranking[group] = {
            name: score_ranking(compute_scores, users, known, relevant, is_excluded)
            for name, compute_scores in ({"model": partial(scorer.compute_scores, ~is_excluded)} | baselines).items()
        }
        if group != "new_items":  # its users are also in the other two groups
            result.nodes += len(users)
        ndcg = {name: scores[f"ndcg@{TOP_K}"] or 0 for name, scores in result.ranking[group].items()}
        if (best := max(ndcg, key=ndcg.__getitem__)) != "model":
            name = RANKER_NAMES[best][0].upper() + RANKER_NAMES[best][1:]
            result.remarks.append(f"{name} beats the model for {description}: {ndcg[best]:.3f} to {ndcg['model']:.3f}.")
    if interactions.has_repeats:
        result.remarks.append("Pairs repeat in this data, so a user's own items are ranked, and a repeat is a hit.")
    if "ease" not in baselines:
        result.remarks.append(f"EASE is left out, since there are over {MAX_EASE_SIZE:,} users and as many items.")
    return result


class _ModelScorer:
    """Ranks as `Search` does, but from an exact list of the nearest items."""

    def __init__(self, model: Model, interactions: Interactions, holdout: Holdout) -> None:
        self._holdout, self._items = holdout, interactions.items
        graph = interactions.graph
        history = graph.history.replace_weights(holdout.weights)
        self._embedder = Embedder(model, graph).replace_history(history, holdout.hidden_edges)
        self._catalog = Catalog(model, interactions, holdout, self._items) if model.spec.ranker else None
        self.item_vectors = self._catalog.vectors if self._catalog else self._embed_nodes(self._items)

    def compute_scores(self, is_allowed: Flags, users: Ints) -> Floats:
        """Return (users, items)."""
        if not (catalog := self._catalog):
            return self._embed_nodes(users) @ self.item_vectors.T
        scores = np.full((len(users), len(self._items)), _NOT_A_CANDIDATE, np.float32)
        for row, (user, items) in zip(scores, catalog.iter_candidates(self._holdout, users, is_allowed)):
            row[self._items.searchsorted(items.keys)] = catalog.ranker.compute_scores(user, items)
        return scores

    def _embed_nodes(self, nodes: Ints) -> Floats:
        return self._embedder.embed(nodes, self._holdout.time, sees_own_links=False)
