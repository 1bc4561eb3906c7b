"""The second stage's examples: users' candidates, from vectors that were fitted without the links that they predict."""

from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np

from sageserve_graph_store.timestamps import NO_TIME
from sageserve_kernels.arrays import Flags, Floats, Ints
from sageserve_kernels.ids import assign_buckets
from sageserve_model_store.model import Model
from sageserve_tables.dataset import TRAIN, VAL
from sageserve_training.metrics import subsample
from sageserve_training.ranking.catalog import Catalog
from sageserve_training.ranking.interactions import Holdout, Interactions

_MAX_USERS_PER_HOLDOUT = 1500
_CUTOFFS_PER_PERIOD = 2
_MAX_CANDIDATE_ITEMS = 20_000  # the most linked ones, so that the cost does not grow with the catalogue
_MIN_VALIDATION_USERS = 500  # with fewer, the training users are cross-validated too
_FOLD_COUNT = 4
_EXAMPLES_PER_FOLD, _MAX_DRAWS_PER_USER = 1000, 8
MAX_GRADE = 8


class Example(NamedTuple):
    """One user's candidates, in one state of the graph."""

    user: int
    features: Floats  # (candidate_count, len(FEATURE_NAMES))
    labels: Ints  # relevance grades, from 0 for no link to MAX_GRADE for the user's strongest
    relevant_count: int  # among all items


class ExampleBuilder:
    def __init__(self, interactions: Interactions, model: Model, seed: int) -> None:
        """`model` has a ranker with no trees, and was fitted on the train split."""
        self._interactions = interactions
        self._model = model
        self._data = interactions.graph.data
        self._rng = np.random.default_rng(seed)

    def iter_split_examples(self, split: int) -> Iterator[Example]:
        interactions = self._interactions
        if not interactions.links.is_timed:
            yield from self._iter_new_user_examples(self._model, interactions.list_edges_of_users(split))
            return
        start, end = interactions.links.find_start_time(split), interactions.find_end_time(split)
        times = np.sort(interactions.times[(start <= interactions.times) & (interactions.times < end)])
        for cutoff in np.unique(times[:: max(1, -(-len(times) // _CUTOFFS_PER_PERIOD))]).tolist():
            holdout = interactions.hold_out_period(cutoff, end)
            users = self._choose_users(holdout.queries)
            visible = interactions.list_visible_edges(holdout)
            yield from self._iter_examples(*self._create_catalog(self._model, holdout, users, visible), holdout, users)

    def iter_fold_examples(self, refit: Callable[[Ints], Model]) -> Iterator[Example]:
        """Hold out each fold of the training users in turn, if the relation has no times and val has few users.

        `refit` returns a model that is fitted on the given edges.
        """
        links = self._interactions.links
        if links.is_timed or len(np.unique(links.sources[links.splits == VAL])) >= _MIN_VALIDATION_USERS:
            return
        edges = links.edges[links.splits == TRAIN]
        folds = assign_buckets(self._data.hashes[self._data.edges.sources[edges]] << np.uint64(16), _FOLD_COUNT)
        for is_held_out in (folds == fold for fold in np.unique(folds)):
            if not is_held_out.all():
                yield from self._iter_new_user_examples(refit(edges[~is_held_out]), edges[is_held_out])

    def _iter_new_user_examples(self, model: Model, edges: Ints) -> Iterator[Example]:
        """The items do not see the users of `edges`, which a server would be sent as new."""
        interactions, links = self._interactions, self._interactions.links
        hidden_edges = np.zeros(len(self._data.edges), np.bool_)
        hidden_edges[links.edges[links.splits != TRAIN]] = True
        if not len(users := self._choose_users(edges)):
            return
        visible = np.union1d(edges, links.edges[links.splits == TRAIN])
        hidden_edges[edges] = True
        base = Holdout(NO_TIME, hidden_edges, interactions.graph.history.weights, edges)
        catalog, is_allowed = self._create_catalog(model, base, users, visible)
        for _ in range(min(_MAX_DRAWS_PER_USER, -(-_EXAMPLES_PER_FOLD // len(users)))):
            holdout = interactions.hold_out_randomly(edges, hidden_edges, self._rng)
            yield from self._iter_examples(catalog, is_allowed, holdout, users)

    def _choose_users(self, edges: Ints) -> Ints:
        return subsample(np.unique(self._data.edges.sources[edges]).astype(np.int64), _MAX_USERS_PER_HOLDOUT, self._rng)

    def _create_catalog(self, model: Model, holdout: Holdout, users: Ints, edges: Ints) -> tuple[Catalog, Flags]:
        """Return a catalog that covers the users' `edges`, and which of its items may be candidates."""
        interactions = self._interactions
        link_counts = interactions.build_matrix(interactions.list_visible_edges(holdout)).sum(axis=0)
        exists = (self._data.first_times[interactions.items] < holdout.time) | (holdout.time == NO_TIME)
        # An item with no table is stored only once something links to it.
        schema = self._data.schema
        item_kind = schema.kinds[self._data.kinds[interactions.items[0]]].name
        exists &= (link_counts > 0) | (item_kind not in schema.featureless_kinds)
        is_allowed = np.zeros(len(exists), np.bool_)
        is_allowed[np.argsort(-link_counts, kind="stable")[:_MAX_CANDIDATE_ITEMS]] = True
        is_allowed &= exists
        is_linked = interactions.build_matrix(edges)[users].sum(axis=0) > 0
        is_allowed |= is_linked & interactions.has_repeats & interactions.links.is_timed
        is_included = is_allowed | is_linked
        return Catalog(model, interactions, holdout, interactions.items[is_included]), is_allowed[is_included]

    def _iter_examples(self, catalog: Catalog, is_allowed: Flags, holdout: Holdout, users: Ints) -> Iterator[Example]:
        interactions = self._interactions
        relevant = interactions.build_matrix(holdout.queries, self._compute_strengths(holdout), as_queries=True)
        users = users[np.diff(relevant.indptr)[users] > 0]
        for node, (user, items) in zip(users.tolist(), catalog.iter_candidates(holdout, users, is_allowed)):
            row = slice(relevant.indptr[node], relevant.indptr[node + 1])
            relevant_items, strengths = interactions.items[relevant.indices[row]], relevant.data[row]
            positions = np.searchsorted(relevant_items, items.keys).clip(max=len(relevant_items) - 1)
            grades = np.ceil(MAX_GRADE * strengths / strengths.max()).astype(np.int64)
            labels = np.where(relevant_items[positions] == items.keys, grades[positions], 0)
            if user.links.items and labels.any():
                yield Example(node, catalog.ranker.compute_features(user, items), labels, len(relevant_items))

    def _compute_strengths(self, holdout: Holdout) -> Floats | None:
        """Return the queries' weights as the first stage scales them, or None if all are equally relevant."""
        spec, interactions = self._model.spec, self._interactions
        assert spec.ranker
        exponent = spec.kinds[spec.ranker.user_kind].sides[spec.ranker.user_side].weight_exponent
        if not exponent or interactions.relation.accumulates:
            return None
        return np.asarray(interactions.graph.history.weights[holdout.queries] ** exponent)
