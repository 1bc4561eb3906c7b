"""The recommended relation's occurrences, and ways to hold some of them out."""

from typing import Any, NamedTuple

import numpy as np
import scipy.sparse

from sageserve_graph_store.timestamps import END_OF_TIME, NO_TIME
from sageserve_kernels.arrays import Flags, Floats, Ints
from sageserve_tables.dataset import MIN_REPEAT_SHARE, TEST, VAL, split_by_hash
from sageserve_training.link_splits import split_links
from sageserve_training.training_graph import TrainingGraph

_VISIBLE_SHARE = 0.8  # of a user's occurrences, unless the user is cut to a few
_HALF_LIVES_PER_HELD_OUT_PERIOD = 8


class Holdout(NamedTuple):
    """A state of the graph, and the occurrences to predict from it."""

    time: int  # or NO_TIME
    hidden_edges: Flags
    weights: Floats  # by edge
    queries: Ints  # edges


class Interactions:
    def __init__(self, graph: TrainingGraph, relation_name: str) -> None:
        self.graph = graph
        data, history = graph.data, graph.history
        number = data.schema.relation_numbers[relation_name]
        self.relation = data.schema.relations[number]
        self.links = links = split_links(history, number, is_recommended=True)
        self.edges = np.flatnonzero(data.edges.relations == number)
        self.times = history.since[self.edges]
        self.items = np.flatnonzero(data.kinds == data.kinds[links.targets[0]])
        self._is_symmetric = data.schema.symmetric[number]
        # Without times, only a count says how often a pair occurred.
        self._has_counts = self.relation.repeats == "count" and not links.is_timed
        occurrence_count = history.weights[self.edges].sum() if self._has_counts else len(self.edges)
        self.has_repeats = bool(occurrence_count - len(links.edges) > MIN_REPEAT_SHARE * occurrence_count)
        self.has_repeats &= links.is_timed or self._has_counts
        self.half_life = 0.0  # in microseconds
        if links.is_timed:
            end = min(self.times.max(), data.newest_time)  # one wrong time must not stretch it
            period = (end - min(links.find_start_time(VAL), end)) / 2
            self.half_life = max(float(period), 1.0) / _HALF_LIVES_PER_HELD_OUT_PERIOD

    def hold_out_split(self, split: int) -> Holdout:
        """Return what `evaluate` scores."""
        links, history = self.links, self.graph.history
        if links.is_timed:
            return self.hold_out_period(links.find_start_time(split), self.find_end_time(split))
        hidden_edges = links.mask_hidden_edges(split, len(history.weights))
        if not self.has_repeats:
            return Holdout(NO_TIME, hidden_edges, history.weights, links.edges[links.mask_queries(split)])
        edges = self.list_edges_of_users(split)
        return self._thin_edges(edges, _VISIBLE_SHARE, hidden_edges, np.random.default_rng(0))

    def find_end_time(self, split: int) -> int:
        return END_OF_TIME if split == TEST else self.links.find_start_time(split + 1)

    def list_edges_of_users(self, split: int) -> Ints:
        """Only without times, where whole users are held out."""
        return np.asarray(self.links.edges[split_by_hash(self.graph.data.hashes[self.links.sources]) == split])

    def hold_out_period(self, start: int, end: int) -> Holdout:
        history = self.graph.history
        edges = self.edges if self.has_repeats else self.links.edges
        queries = edges[(start <= history.since[edges]) & (history.since[edges] < end)]
        return Holdout(start, np.zeros(len(history.weights), np.bool_), history.weights, queries)

    def hold_out_randomly(self, edges: Ints, hidden_edges: Flags, rng: np.random.Generator) -> Holdout:
        """Show most of the `edges` of half of their users, and a log-uniform number of each other user's."""
        _, users, degrees = np.unique(self.graph.data.edges.sources[edges], return_inverse=True, return_counts=True)
        few = np.exp(rng.uniform(0, np.log(degrees))) / degrees
        shares = np.where(rng.random(len(degrees)) < 0.5, np.minimum(few, _VISIBLE_SHARE), _VISIBLE_SHARE)
        return self._thin_edges(edges, shares[users], hidden_edges, rng)

    def list_visible_edges(self, holdout: Holdout) -> Ints:
        is_earlier = self.times < holdout.time if self.links.is_timed else True
        return self.edges[~holdout.hidden_edges[self.edges] & is_earlier]

    def build_matrix(self, edges: Ints, values: np.ndarray | None = None, as_queries: bool = False) -> Any:
        """Return sparse (nodes, items): each pair's total of `values`, or by default 1 for each pair that occurs."""
        data = self.graph.data
        sources, targets = data.edges.sources[edges], data.edges.targets[edges]
        entries = np.ones(len(edges), np.float32) if values is None else values
        if self._is_symmetric and not as_queries:
            sources, targets, entries = np.append(sources, targets), np.append(targets, sources), np.tile(entries, 2)
        pairs = sources, np.searchsorted(self.items, targets)
        matrix = scipy.sparse.csr_array((entries, pairs), (len(data.ids), len(self.items)))
        return matrix.sign() if values is None else matrix

    def _thin_edges(self, edges: Ints, shares: np.ndarray | float, hidden: Flags, rng: np.random.Generator) -> Holdout:
        """Keep each occurrence of `edges` with the probability in `shares`."""
        weights, hidden = self.graph.history.weights.copy(), hidden.copy()
        counts = np.ceil(weights[edges]).astype(np.int64) if self._has_counts else np.ones(len(edges), np.int64)
        visible_counts = rng.binomial(counts, shares)
        weights[edges] *= visible_counts / counts
        hidden[edges] = visible_counts == 0
        return Holdout(NO_TIME, hidden, weights, edges[visible_counts < counts])
