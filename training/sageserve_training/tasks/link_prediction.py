"""The base of the tasks that hide links from both of their endpoints and predict them. Validation holds out links."""

from abc import abstractmethod
from collections.abc import Iterator
from functools import cached_property
from typing import NamedTuple

import numpy as np

from sageserve.errors import InvalidInputError
from sageserve_graph_store.adjacency import Adjacency, build_adjacency
from sageserve_graph_store.timestamps import NO_TIME
from sageserve_kernels.arrays import Flags, Ints, compute_offsets, select_runs
from sageserve_tables.dataset import TRAIN, VAL
from sageserve_training.hyperparameters import Hyperparameters
from sageserve_training.link_splits import LinkSplit, split_links
from sageserve_training.samplers.batch import Seeds
from sageserve_training.samplers.history import END_OF_TIME
from sageserve_training.samplers.random_kernels import sample_walk_ends
from sageserve_training.tasks.contrastive import NEGATIVE_DEGREE_EXPONENT
from sageserve_training.tasks.task import Task, TrainingScope
from sageserve_training.training_graph import TrainingGraph

_MAX_VALIDATION_SOURCES = 2048
_VALIDATION_SOURCES_PER_BATCH = 256


class RelationLinks:
    """One relation's links, indexed by source, and the distribution from which its negatives are drawn."""

    def __init__(self, graph: TrainingGraph, links: LinkSplit) -> None:
        data = graph.data
        self.links = links
        training = np.flatnonzero((links.splits == TRAIN) & ~graph.get_hidden_edges(TRAIN)[links.edges])
        self.training = training[np.argsort(links.times[training], kind="stable")]
        self.sources = np.unique(links.sources[training])
        self.items = np.flatnonzero(data.kinds == data.kinds[links.targets[0]])
        degrees = np.bincount(links.targets[training], minlength=len(data.ids))[self.items]
        odds = (degrees + 1) ** NEGATIVE_DEGREE_EXPONENT
        self.probabilities = np.zeros(len(data.ids))
        self.probabilities[self.items] = odds / odds.sum()
        self._cumulative = np.cumsum(self.probabilities[self.items])
        self._by_source = np.argsort(links.sources, kind="stable")
        self._offsets = compute_offsets(np.bincount(links.sources, minlength=len(data.ids)))

    def find_links(self, sources: Ints) -> tuple[Ints, Ints]:
        """Return the indices of all links of `sources`, and for each link the index of its source in `sources`."""
        offsets, positions = select_runs(self._offsets, sources)
        return self._by_source[positions], np.arange(len(sources)).repeat(np.diff(offsets))

    def sample_negatives(self, count: int, rng: np.random.Generator) -> Ints:
        return np.asarray(self.items[np.searchsorted(self._cumulative, rng.random(count) * self._cumulative[-1])])


class Queries(NamedTuple):
    """The links that one step predicts."""

    relation: RelationLinks
    indices: Ints  # into `relation.links`
    positives: Ints  # for each link its target, or the end of a walk that begins with the link
    time: int
    hidden_edges: Flags
    split: int

    def create_seeds(self, nodes: Ints, targets: object) -> Seeds:
        times = np.full(len(nodes), self.time)
        return Seeds(nodes, targets, self.split, times, self.hidden_edges, sees_own_links=False)


class LinkPrediction(Task):
    """Predicts the relation to recommend or, without one, every relation."""

    def __init__(self, graph: TrainingGraph, hyperparameters: Hyperparameters, holds_out_links: bool = True) -> None:
        super().__init__(graph, hyperparameters)
        data = graph.data
        numbers = [data.schema.relation_numbers[data.recommend]] if data.recommend else np.unique(data.edges.relations)
        splits = (split_links(graph.history, int(number), bool(data.recommend)) for number in numbers)
        relations = (RelationLinks(graph, each if holds_out_links else each.merge_into_training()) for each in splits)
        self.relations = [relation for relation in relations if len(relation.training)]
        if not self.relations:
            raise InvalidInputError("Training needs edges among the train nodes, and there are none.")
        self.example_count = sum(len(relation.training) for relation in self.relations)
        self._hidden_edges = {split: graph.get_hidden_edges(split).copy() for split in (TRAIN, VAL)}
        for split, hidden in self._hidden_edges.items():
            for relation in self.relations:
                hidden |= relation.links.mask_hidden_edges(split, len(hidden))

    @abstractmethod
    def create_seeds(self, queries: Queries, rng: np.random.Generator) -> Seeds: ...

    def find_end_time(self) -> int:
        start_times = (each.links.find_start_time(VAL) for each in self.relations if each.links.is_timed)
        return min(start_times, default=END_OF_TIME) - 1

    def find_training_scope(self) -> TrainingScope:
        scope = super().find_training_scope()
        return scope._replace(edges=scope.edges & ~self._hidden_edges[TRAIN])

    def iter_training_seeds(self, step_count: int, rng: np.random.Generator) -> Iterator[Seeds]:
        data = self.graph.data
        extra_steps = 0 if data.recommend else self.hyperparameters.walk_length - 1
        for _ in range(step_count):
            relation = self.relations[rng.integers(len(self.relations))]
            sample = self._sample_timed_links if relation.links.is_timed else self._sample_untimed_links
            indices, time, hidden_edges = sample(relation, rng)
            positives = relation.links.targets[indices]
            if extra_steps:
                ends = sample_walk_ends(self._walk_graph, positives, 0, extra_steps, rng)
                # All negatives are of the targets' kind, so a positive of another kind would be trivial to find.
                positives = np.where(data.kinds[ends] == data.kinds[positives], ends, positives)
            yield self.create_seeds(Queries(relation, indices, positives, time, hidden_edges, TRAIN), rng)

    def iter_validation_seeds(self) -> Iterator[Seeds]:
        rng = np.random.default_rng(0)
        for relation in self.relations:
            links = relation.links
            held_out = np.flatnonzero(links.mask_queries(VAL))
            sources = rng.permutation(np.unique(links.sources[held_out]))
            sources = sources[: _MAX_VALIDATION_SOURCES // len(self.relations)]
            for start in range(0, len(sources), _VALIDATION_SOURCES_PER_BATCH):
                batch_sources = sources[start : start + _VALIDATION_SOURCES_PER_BATCH]
                indices = held_out[np.isin(links.sources[held_out], batch_sources)]
                time, hidden_edges = links.find_start_time(VAL), self._hidden_edges[VAL]
                yield self.create_seeds(
                    Queries(relation, indices, links.targets[indices], time, hidden_edges, VAL), rng
                )

    @cached_property
    def _walk_graph(self) -> Adjacency:
        """The training edges of all relations, in both directions."""
        data = self.graph.data
        edges = data.edges.filter(self.find_training_scope().edges)
        pairs, first_indices = np.unique(np.sort(edges.endpoints), axis=0, return_index=True)
        return build_adjacency(pairs.astype(np.int32), edges.weights[first_indices], False, data.hashes)

    def _sample_timed_links(self, relation: RelationLinks, rng: np.random.Generator) -> tuple[Ints, int, Flags]:
        """Sample from the links that follow a random time, in a window of two batches or 1% of all links."""
        count = 2 * self.hyperparameters.batch_size
        start = rng.integers(len(relation.training))
        window = relation.training[start : start + max(count, len(relation.training) // 100)]
        return rng.permutation(window)[:count], int(relation.links.times[window[0]]), self._hidden_edges[TRAIN]

    def _sample_untimed_links(self, relation: RelationLinks, rng: np.random.Generator) -> tuple[Ints, int, Flags]:
        """Sample sources, hide a random part of each one's links, and query some of the hidden ones."""
        hyperparameters, edges = self.hyperparameters, relation.links.edges
        hidden_edges = self._hidden_edges[TRAIN].copy()
        sources = rng.choice(relation.sources, min(hyperparameters.batch_size, len(relation.sources)), replace=False)
        indices, owners = relation.find_links(sources)
        is_visible = ~hidden_edges[edges[indices]]
        indices, owners = indices[is_visible], owners[is_visible]
        order = np.lexsort((rng.random(len(indices)), owners))
        indices, owners, degrees = indices[order], owners[order], np.bincount(owners, minlength=len(sources))
        ranks = np.arange(len(indices)) - compute_offsets(degrees)[owners]
        max_visible = np.minimum(degrees - 1, np.ceil(degrees * rng.uniform(0.5, 0.9, len(degrees))))
        # Some sources keep only a log-uniform number of links, to resemble new users.
        truncated = np.floor(np.exp(rng.uniform(0, np.log(max_visible + 1))))
        is_truncated = rng.random(len(degrees)) < hyperparameters.truncation_probability
        visible_counts = np.where(is_truncated, np.minimum(truncated, max_visible), max_visible)[owners]
        hidden_edges[edges[indices[ranks >= visible_counts]]] = True
        is_query = (ranks >= visible_counts) & (ranks < visible_counts + hyperparameters.max_targets_per_source)
        return indices[is_query], NO_TIME, hidden_edges
