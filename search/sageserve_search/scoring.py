"""Scoring pairs of nodes, from vectors and links that are all of one graph version."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from itertools import chain

import numpy as np

from sageserve_engine.engine import Engine
from sageserve_engine.request import NODES_PER_CHUNK, Answer, Request
from sageserve_graph_store.batches import NodeBatch
from sageserve_kernels.arrays import Floats, Ints
from sageserve_model_store.link_scores import compute_link_scores
from sageserve_model_store.ranking.activity import AS_ITEM, LINK_COUNT, UserLinks
from sageserve_model_store.ranking.ranker import Items, User


class PairScorer:
    """A *row* is a node's index in `answer`. The request's nodes come first, and then the stored nodes in `rows`."""

    def __init__(self, engine: Engine, request: Request, fresh_since: float) -> None:
        self.ranker = engine.ranker
        self._engine = engine
        self._fresh_since = fresh_since
        self._size = request.nodes.size
        self._request = replace(request, ranked_nodes=self._size, user_nodes=self._size) if self.ranker else request
        self.answer = self._first_answer = engine.embed(self._request, fresh_since)
        self.rows: dict[bytes, int] = {}

    def embed_candidates(self, candidates: list[bytes], for_queries: bool = False) -> None:
        """Set `answer` and `rows` for these distinct stored ids, and for the nodes that the users' scores read.

        With `for_queries`, only what `compute_query` reads is added.
        """
        ids = dict.fromkeys(chain(candidates, self._list_required_ids(for_queries)))
        while ids:
            self.answer = self._embed_with(list(ids), len(candidates))
            self.rows = dict(zip(ids, range(self._size, self._size + len(ids))))
            ids |= dict.fromkeys(self._list_required_ids(for_queries))  # the users' links may have changed
            if len(ids) == len(self.rows):
                return

    def compute_query(self, row: int) -> Floats:
        """Return the vector whose nearest neighbours are the candidates of the request's node at `row`."""
        links = self.answer.links.get(row)
        if self.ranker and links and not links.items:
            return self.ranker.compute_query(self._create_user(row, links))
        return np.asarray(self.answer.vectors[row])

    def score_candidates(self, row: int, ids: Sequence[bytes], rows: Sequence[int]) -> Floats:
        """Score the request's node at `row` against the nodes `ids`, which are at `rows`."""
        answer, indices = self.answer, np.array(rows, np.int64)
        if self.ranker and (links := answer.links.get(row)):
            items = Items(ids, answer.vectors[indices], answer.summaries[indices])
            return self.ranker.compute_scores(self._create_user(row, links), items)
        return compute_link_scores(self._engine.model, answer.vectors[[row]], answer.vectors[indices])

    def score_pairs(self, source_count: int) -> Floats:
        """Score the request's first nodes against its others, row by row or one against all. An unknown gives NaN."""
        self.embed_candidates([])
        answer = self.answer
        vectors = np.where(answer.unknown_nodes[: self._size, None], np.float32("nan"), answer.vectors[: self._size])
        scores = compute_link_scores(self._engine.model, vectors[:source_count], vectors[source_count:])
        if self.ranker:
            ids = self._request.nodes.ids
            for user, (pairs, items) in self._group_pairs_by_user(source_count).items():
                scores[pairs] = self.score_candidates(user, ids.take(np.array(items)).tolist(), items)
        return scores

    def _group_pairs_by_user(self, source_count: int) -> dict[int, tuple[list[int], list[int]]]:
        """Return, by a user's row, the indices of its pairs with an item, in either order, and those items' rows."""
        links, link_counts = self.answer.links, self.answer.summaries[: self._size, AS_ITEM][:, LINK_COUNT]
        is_item = (~np.isnan(link_counts) & ~self.answer.unknown_nodes[: self._size]).tolist()
        groups = defaultdict[int, tuple[list[int], list[int]]](lambda: ([], []))
        for pair, target in enumerate(range(source_count, self._size)):
            source = pair if source_count > 1 else 0
            user, item = (source, target) if source in links else (target, source)
            if user in links and is_item[item]:
                groups[user][0].append(pair)
                groups[user][1].append(item)
        return groups

    def _list_required_ids(self, for_queries: bool) -> list[bytes]:
        ids: list[bytes] = []
        for links in self.answer.links.values():
            assert self.ranker
            if not links.items:
                ids += links.friends
            elif self.ranker.uses_trees(links) and not for_queries:
                ids += chain(links.reference_items, links.friends)
        return ids

    def _create_user(self, row: int, links: UserLinks[bytes]) -> User[bytes]:
        assert self.ranker
        answer, uses_trees = self.answer, self.ranker.uses_trees(links)
        references = self._find_rows(links.reference_items if uses_trees else ())
        friends = self._find_rows(links.friends if uses_trees or not links.items else ())
        time = int(answer.times[row]) if len(answer.times) else 0
        vectors = answer.vectors
        return User(vectors[row], answer.summaries[row], time, links, vectors[references], vectors[friends])

    def _find_rows(self, ids: Sequence[bytes]) -> Ints:
        return np.fromiter(map(self.rows.__getitem__, ids), np.int64, len(ids))

    def _embed_with(self, ids: list[bytes], candidate_count: int) -> Answer:
        """Embed the request's nodes and `ids`, of which the first `candidate_count` are ranked."""
        request, first = self._request, self._first_answer
        ranked_count = candidate_count if self.ranker else 0
        if not request.has_context:
            # If the graph has not changed since the first answer, only the stored nodes need embedding.
            stored = Request(
                NodeBatch.from_lists(ids),
                skip_unknown_nodes=True,
                as_of=request.as_of,
                ranked_nodes=ranked_count,
                derived_nodes=len(ids),
                chunk_size=2 * NODES_PER_CHUNK,
            )
            if (second := self._engine.embed(stored, self._fresh_since)).head == first.head:
                return first._replace(
                    vectors=np.concatenate([first.vectors, second.vectors]),
                    summaries=np.concatenate([first.summaries, second.summaries]) if ranked_count else first.summaries,
                    unknown_nodes=np.append(first.unknown_nodes, second.unknown_nodes),
                )
        combined = replace(
            request,
            nodes=request.nodes.append_stored_ids(ids),
            skip_unknown_nodes=True,
            compared_nodes=request.compared_nodes + len(ids),
            ranked_nodes=request.ranked_nodes + ranked_count,
            derived_nodes=len(ids),
        )
        return self._engine.embed(combined, self._fresh_since)
