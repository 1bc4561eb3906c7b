"""A recommender's score for a user and some items.

| The user has | The score is |
|---|---|
| Items | The dot product, blended with the trees if the model has any |
| Only friends | The dot product with the mean of their vectors |
| Neither | The logarithm of the item's current popularity |

The last two add the dot product with whatever distinguishes the user's vector from that of a user with no data.
"""

from collections.abc import Sequence
from itertools import repeat
from typing import NamedTuple

import numpy as np

from sageserve_kernels.arrays import Doubles, Floats
from sageserve_model_store.heads.trees import evaluate_trees
from sageserve_model_store.model import Model
from sageserve_model_store.ranking import activity
from sageserve_model_store.ranking.activity import AS_ITEM, AS_USER, UserLinks
from sageserve_model_store.ranking.features import FEATURES, compute_recent_counts, write_features
from sageserve_model_store.ranking.spec import FEATURE_NAMES

# The trees rank this many items by the dot product and by popularity, besides the user's reference items.
NEAREST_CANDIDATES, POPULAR_CANDIDATES = 64, 32
_NO_PRODUCTS = np.empty(0, np.float32)


class User[Key](NamedTuple):
    vector: Floats
    summary: Doubles
    time: int  # as of which it is answered, in microseconds
    links: UserLinks[Key]
    reference_vectors: Floats  # of `links.reference_items`
    friend_vectors: Floats


class Items[Key](NamedTuple):
    keys: Sequence[Key]
    vectors: Floats
    summaries: Doubles


class Ranker:
    def __init__(self, model: Model, blank_vector: Floats) -> None:
        """`blank_vector` is that of a user with no values and no links."""
        assert model.spec.ranker
        self.spec = spec = model.spec.ranker
        self._trees = model.spec.trees
        self._weights = model.weights
        self._blank_vector = blank_vector
        self._weight_exponent = model.spec.kinds[spec.user_kind].sides[spec.user_side].weight_exponent

    def uses_trees[Key](self, links: UserLinks[Key]) -> bool:
        return bool(self._trees and links.items)

    def uses_popularity[Key](self, links: UserLinks[Key]) -> bool:
        return self.uses_trees(links) or not (links.items or links.friends)

    def compute_query[Key](self, user: User[Key]) -> Floats:
        """Return the vector whose dot products choose the user's nearest candidates."""
        if user.links.items:
            return user.vector
        query = user.vector - self._blank_vector
        return query + user.friend_vectors.mean(axis=0) if user.links.friends else query

    def compute_scores[Key](self, user: User[Key], items: Items[Key]) -> Floats:
        if self.uses_trees(user.links):
            assert self._trees
            features, weight = self.compute_features(user, items), self._trees.blend_weight
            return weight * evaluate_trees(self._weights, features, 1)[:, 0] + (1 - weight) * features[:, 0]
        scores = np.vecdot(items.vectors, self.compute_query(user))
        if self.uses_popularity(user.links):
            own = np.ascontiguousarray(items.summaries[:, AS_ITEM])
            half_life = self.spec.half_life
            counts = compute_recent_counts(own, user.time, half_life) if half_life else own[:, activity.LINK_COUNT]
            scores += np.log1p(counts)
        return np.asarray(scores)

    def compute_features[Key](self, user: User[Key], items: Items[Key]) -> Floats:
        """Return (item_count, len(FEATURE_NAMES)), for a user who has items."""
        links, vectors, references = user.links, items.vectors, user.reference_vectors
        positions_by_key = dict(zip(links.items, range(len(links.items))))
        positions = np.fromiter(map(positions_by_key.get, items.keys, repeat(-1)), np.int64, len(vectors))
        friend_dots = np.vecdot(vectors, user.friend_vectors.mean(axis=0)) if links.friends else _NO_PRODUCTS
        features = np.full((len(vectors), len(FEATURE_NAMES)), np.nan, np.float32)
        write_features(
            features.view(FEATURES).ravel(),
            (np.vecdot(vectors, user.vector), friend_dots, vectors @ references.T),
            (float(user.vector @ user.vector), np.vecdot(vectors, vectors), np.vecdot(references, references)),
            (positions, links.weights, links.times),
            (user.summary[AS_USER], np.ascontiguousarray(items.summaries[:, AS_ITEM])),
            (user.time, float(self.spec.half_life), float(self._weight_exponent)),
        )
        return features

    def compile_kernels(self) -> None:
        """Score one item for a user who has it, and for one who has nothing."""
        vectors, summaries = self._blank_vector[None], np.zeros((1, activity.SUMMARY_WIDTH))
        for keys in [0], []:
            links = UserLinks(keys, np.ones(len(keys), np.float32), np.zeros(len(keys)), [])
            user = User(vectors[0], summaries[0], 0, links, vectors[: len(keys)], vectors[:0])
            self.compute_scores(user, Items([0], vectors, summaries))
