"""Scoring how well a model predicts held-out links."""

import numpy as np
import scipy.sparse
from sklearn.metrics import roc_auc_score

from sageserve.errors import InvalidInputError
from sageserve_kernels.arrays import Flags, Floats, Ints
from sageserve_model_store.layers.ops import NUMPY
from sageserve_model_store.model import Model
from sageserve_tables.dataset import Dataset
from sageserve_training.embedder import Embedder
from sageserve_training.evaluation_result import Evaluation
from sageserve_training.link_splits import split_links
from sageserve_training.metrics import subsample
from sageserve_training.training_graph import TrainingGraph

NO_LINKS_MESSAGE = "No link is held out in that split, so there is nothing to score. Give more data."
_MAX_LINKS = 5000
_HELD_OUT_FRACTION = 0.25


def evaluate_held_out_links(model: Model, graph: TrainingGraph, split: int) -> Evaluation:
    """Rank each relation's held-out links against the same endpoints paired at random."""
    data, rng = graph.data, np.random.default_rng(0)
    relations = [split_links(graph.history, number) for number in np.unique(data.edges.relations).tolist()]
    hidden_edges = np.any([links.mask_hidden_edges(split, len(data.edges)) for links in relations], axis=0)
    embedder = Embedder(model, graph, np.asarray(hidden_edges))
    scores, source_vectors = [], []
    for links in relations:
        if len(queries := subsample(np.flatnonzero(links.mask_queries(split)), _MAX_LINKS, rng)) > 1:
            time, ends = links.find_start_time(split), np.stack([links.sources[queries], links.targets[queries]])
            sources, targets = (NUMPY.normalize(embedder.embed(nodes, time, sees_own_links=False)) for nodes in ends)
            order = rng.permutation(len(queries))
            auc = _compute_auc(np.vecdot(sources, targets), np.vecdot(sources, targets[order]))
            is_visible = ~hidden_edges & (graph.history.since < time if links.is_timed else True)
            scores.append((auc, *_score_common_neighbors(data, is_visible, ends, np.stack([ends[0], ends[1, order]]))))
            source_vectors.append(sources)
    if not scores:
        raise InvalidInputError(NO_LINKS_MESSAGE)
    result = Evaluation.from_vectors(sum(map(len, source_vectors)), np.concatenate(source_vectors))
    model_auc, baseline_auc, result.unseen_end_share = np.mean(scores, axis=0).tolist()
    result.link_auc = {"model": model_auc, "common_neighbors": baseline_auc}
    return result


def score_links_of_held_out_nodes(
    model: Model, graph: TrainingGraph, split: int
) -> tuple[dict[str, float], float | None]:
    """Hide some edges of the split's nodes, in both directions, and rank them against pairs with no edge.

    A negative pair is two endpoints of hidden edges, so that degrees carry no signal. Return `Evaluation.link_auc`
    and `unseen_end_share`.
    """
    data, rng = graph.data, np.random.default_rng(0)
    node_count, endpoints = len(data.ids), data.edges.endpoints
    codes = endpoints.min(axis=1).astype(np.int64) * node_count + endpoints.max(axis=1)
    candidates = np.unique(codes[(data.split == split)[endpoints].any(axis=1) & data.embeddable[endpoints].all(axis=1)])
    hidden_codes = subsample(candidates, min(_MAX_LINKS, int(len(candidates) * _HELD_OUT_FRACTION)), rng)
    positives = np.stack(np.divmod(hidden_codes, node_count))
    negatives = np.stack([positives[0], rng.permutation(positives[1])])
    is_edge = np.isin(negatives.min(axis=0) * node_count + negatives.max(axis=0), codes)
    negatives = negatives[:, (negatives[0] != negatives[1]) & ~is_edge]
    if not negatives.size:
        return {}, None
    nodes, pairs = np.unique(np.concatenate([positives, negatives], axis=1), return_inverse=True)
    is_hidden = np.isin(codes, hidden_codes)
    embeddings = Embedder(model, graph, is_hidden).embed(nodes)
    centered = (features := data.features[nodes]) - features.mean(axis=0)
    aucs = {}
    for name, rows in ("model", embeddings), ("features_only", centered / np.maximum(centered.std(axis=0), 1e-12)):
        unit_vectors = NUMPY.normalize(rows)
        cosines = np.vecdot(unit_vectors[pairs[0]], unit_vectors[pairs[1]])
        aucs[name] = _compute_auc(cosines[: len(hidden_codes)], cosines[len(hidden_codes) :])
    aucs["common_neighbors"], unseen_end_share = _score_common_neighbors(data, ~is_hidden, positives, negatives)
    return aucs, unseen_end_share


def _score_common_neighbors(data: Dataset, is_visible: Flags, positives: Ints, negatives: Ints) -> tuple[float, float]:
    """Return the AUC of the number of common neighbours, and the share of `positives` with an end that has no edge.

    `positives` and `negatives` are (2, pair_count). `is_visible` is by edge.
    """
    is_end = np.zeros(len(data.ids), np.bool_)
    is_end[positives] = True
    edges = data.edges.endpoints[is_visible & is_end[data.edges.endpoints].any(axis=1)]
    pairs = edges.ravel(), edges[:, ::-1].ravel()
    adjacency = scipy.sparse.csr_array((np.ones(edges.size, np.bool_), pairs), (len(data.ids),) * 2)
    positive_counts, negative_counts = (
        np.concatenate([adjacency[page[0]].multiply(adjacency[page[1]]).sum(axis=1) for page in pages])
        for pages in (np.array_split(each, 1 + each.shape[1] // 64, axis=1) for each in (positives, negatives))
    )
    is_unseen = np.diff(adjacency.indptr)[positives] == 0
    return _compute_auc(positive_counts, negative_counts), float(is_unseen.any(axis=0).mean())


def _compute_auc(positive_scores: Floats, negative_scores: Floats) -> float:
    scores = np.append(positive_scores, negative_scores)
    return float(roc_auc_score(np.arange(len(scores)) < len(positive_scores), scores))
