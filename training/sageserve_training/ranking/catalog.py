"""The candidates and the inputs that a server would give the second stage, for the users of a holdout."""

from collections.abc import Iterator
from itertools import batched, chain

import numpy as np

from sageserve_kernels.arrays import Flags, Ints
from sageserve_model_store.layers.summaries import Samples
from sageserve_model_store.model import Model
from sageserve_model_store.ranking.activity import MAX_REFERENCE_ITEMS, ActivityReader, compute_popularity_keys
from sageserve_model_store.ranking.ranker import NEAREST_CANDIDATES, POPULAR_CANDIDATES, Items, Ranker, User
from sageserve_training.embedder import Embedder
from sageserve_training.ranking.interactions import Holdout, Interactions
from sageserve_training.samplers.history import History

_NODES_PER_PAGE, _USERS_PER_PAGE = 4096, 256
_SCORES_PER_PAGE = 2**23


class Catalog:
    """Some items' vectors and summaries, in one state of the graph."""

    def __init__(self, model: Model, interactions: Interactions, holdout: Holdout, items: Ints) -> None:
        """`items` are sorted, and include all that the users will be linked to. `model` has a ranker."""
        assert model.spec.ranker
        self.items = items
        self._interactions = interactions
        self._embedder = embedder = Embedder(model, interactions.graph, holdout.hidden_edges)
        self._reader = ActivityReader(model.spec.ranker, embedder.runner.binding)
        self.ranker = Ranker(model, embedder.runner.embed_blank_node(model.spec.ranker.user_kind))
        self.vectors = embedder.embed(items, holdout.time, sees_own_links=False)
        pages = np.array_split(items, 1 + len(items) // _NODES_PER_PAGE)
        samples = (self._sample_links(interactions.graph.history, holdout, page)[0] for page in pages)
        self._summaries = np.concatenate(list(map(self._reader.summarize, samples)))
        popularity = compute_popularity_keys(model.spec.ranker, self._summaries)
        self._by_popularity = np.argsort(-popularity, kind="stable")[: np.count_nonzero(popularity > -np.inf)]

    def iter_candidates(
        self, holdout: Holdout, nodes: Ints, is_allowed: Flags
    ) -> Iterator[tuple[User[int], Items[int]]]:
        """Yield each of `nodes` as a user, with its candidates. `is_allowed` is parallel to `items`.

        A user's own items are candidates if the relation has repeats, and are otherwise excluded.
        """
        popular, offsets = self._by_popularity[is_allowed[self._by_popularity]], np.where(is_allowed, 0, -np.inf)
        page_size = max(1, min(_USERS_PER_PAGE, _SCORES_PER_PAGE // len(self.items)))
        for page in batched(self._iter_users(holdout, nodes), page_size, strict=False):
            all_dots = np.array(list(map(self.ranker.compute_query, page))) @ self.vectors.T
            all_dots += offsets
            for user, dots in zip(page, all_dots):
                own = self.items.searchsorted(user.links.items)
                if not self._interactions.has_repeats:
                    dots[own] = -np.inf
                nearest = np.argpartition(dots, max(0, len(dots) - NEAREST_CANDIDATES))[-NEAREST_CANDIDATES:]
                best_sellers = popular[: POPULAR_CANDIDATES + len(own)]
                best_sellers = best_sellers[dots[best_sellers] > -np.inf][:POPULAR_CANDIDATES]
                rows = np.unique(np.concatenate([nearest, best_sellers, own[:MAX_REFERENCE_ITEMS]]))
                rows = rows[dots[rows] > -np.inf]
                yield user, Items(self.items[rows].tolist(), self.vectors[rows], self._summaries[rows])

    def _iter_users(self, holdout: Holdout, nodes: Ints) -> Iterator[User[int]]:
        history = self._interactions.graph.history.replace_weights(holdout.weights)
        embedder = self._embedder.replace_history(history, holdout.hidden_edges)
        for start in range(0, len(nodes), _NODES_PER_PAGE):
            page = nodes[start : start + _NODES_PER_PAGE]
            samples, members = self._sample_links(history, holdout, page)
            all_links = [
                self._reader.list_links(samples, index, lambda positions: members[positions].tolist())  # noqa: B023
                for index in range(len(page))
            ]
            embedded = np.union1d(page, np.fromiter(chain.from_iterable(each.friends for each in all_links), np.int64))
            vectors = embedder.embed(embedded, holdout.time, sees_own_links=False)
            for row, summary, links in zip(embedded.searchsorted(page), self._reader.summarize(samples), all_links):
                references = self.vectors[self.items.searchsorted(links.reference_items)]
                friends = vectors[embedded.searchsorted(links.friends)]
                yield User(vectors[row], summary, holdout.time, links, references, friends)

    def _sample_links(self, history: History, holdout: Holdout, nodes: Ints) -> tuple[Samples, Ints]:
        """Return the samples of `nodes`, and their members."""
        times, kinds = np.full(len(nodes), holdout.time), self._embedder.runner.binding.kinds
        keep = self._embedder.model.spec.keep
        trees = history.sample(nodes, times, kinds, [self._reader.sides], holdout.hidden_edges, False, keep)
        ((samples, positions),) = trees.levels
        return samples, trees.leaves[positions]
