"""One search. The index, which may lag, supplies candidates, and the engine scores them at the current version."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import chain
from typing import NamedTuple

from sageserve.errors import InvalidInputError, quote
from sageserve.limits import Limits
from sageserve_engine.engine import Engine
from sageserve_engine.request import Answer, Request
from sageserve_graph_store.block_kinds import find_block_kinds
from sageserve_graph_store.codecs import get_codec
from sageserve_graph_store.schema import format_names
from sageserve_graph_store.timestamps import END_OF_TIME
from sageserve_kernels.blocking_hook import notify_blocking_operation, require_blocking_allowed, yield_to_scheduler
from sageserve_model_store.ranking.ranker import NEAREST_CANDIDATES, POPULAR_CANDIDATES
from sageserve_search.filters import Selection, build_selection
from sageserve_search.index_builder import get_search_prefixes
from sageserve_search.links import find_request_neighbors
from sageserve_search.live_index import SearchIndex
from sageserve_search.scoring import PairScorer
from sageserve_search.vector_index import VectorIndex

EXTRA_CANDIDATES = 6  # replace candidates that changed or were removed since indexing
_LINKS_PER_READ = 2000
_MAX_NONBLOCKING_COUNT = 256  # of results, which an index finds within a few milliseconds

type Matches = list[tuple[bytes, float]]  # ids and scores, the best first


@dataclass(frozen=True)
class SearchOptions:
    k: int
    exclude_neighbors: bool = False
    id_prefix: bytes = b""
    kind: str = ""
    exclude_ids: Sequence[bytes] = ()
    filters: Sequence[tuple[str, Sequence[str]]] = ()  # pairs of a column and its allowed values
    new_items: int = 0  # of the k matches, the number that are reserved for new items


class SearchResult(NamedTuple):
    answer: Answer  # for the request's nodes, and then for the candidates
    matches: list[Matches]
    index_lag_seconds: float


class _Candidates(NamedTuple):
    ids: list[bytes]
    new_ids: list[bytes]  # those of `ids` that may fill the reserved matches


class Search:
    def __init__(
        self, engine: Engine, request: Request, options: SearchOptions, fresh_since: float, limits: Limits
    ) -> None:
        """Validate the request and embed its nodes, before any wait for the index."""
        _validate_options(engine, options, request.nodes.size, limits)
        self._engine = engine
        self._request = request
        self._options = options
        self._scorer = PairScorer(engine, request, fresh_since)
        self._scorer.embed_candidates([], for_queries=True)
        self._first_answer = self._scorer.answer
        self._selection = _resolve_selection(engine, options)
        self._ids = request.nodes.ids.tolist()
        self._queries = list(map(self._scorer.compute_query, range(len(self._ids))))
        self._times = self._first_answer.times.tolist() or [END_OF_TIME] * len(self._ids)
        self._removed = set[bytes]()  # candidates that the graph no longer has
        # For each node: the excluded ids, and the ids already checked for a stored edge.
        self._excluded = [{node_id, *options.exclude_ids} for node_id in self._ids]
        self._checked_in_store: list[set[bytes]] = [set() for _ in self._ids]
        if options.exclude_neighbors:
            self.exclude(find_request_neighbors(request, engine.graph.header, limits))
            for row, links in self._first_answer.links.items():
                self._excluded[row].update(links.items)

    def exclude(self, ids_by_node: Sequence[Collection[bytes]]) -> None:
        for excluded, ids in zip(self._excluded, ids_by_node):
            excluded.update(ids)

    def run(self, index: SearchIndex) -> SearchResult:
        index.synchronize()
        lag = index.lag_seconds
        matches = self.find_matches(index.get_vector_index(), index.refresh_stale)
        return SearchResult(self._scorer.answer, matches, lag)

    def find_matches(
        self, index: VectorIndex, refresh_stale: Callable[[list[bytes]], bool] = lambda _: False
    ) -> list[Matches]:
        """`refresh_stale` reindexes those of some ids that are out of date, and returns whether there were any."""
        options, scorer, rows = self._options, self._scorer, range(len(self._ids))
        is_filtered = self._selection.cells or options.new_items or len(self._first_answer.times)
        while True:
            candidates = [self._find_candidates(index, row) for row in rows]
            distinct = list(set(chain.from_iterable(each.ids for each in candidates)))
            if is_filtered and refresh_stale(distinct):
                continue
            scorer.embed_candidates(distinct)
            is_unknown = scorer.answer.unknown_nodes[len(rows) :].tolist()
            removed = {node for node, unknown in zip(distinct, is_unknown) if unknown}
            self._removed |= removed
            if not removed or all(
                removed.isdisjoint(ids) or len(set(ids) - removed) >= count
                for each in candidates
                for ids, count in zip(each, (options.k, options.new_items))
            ):
                return [self._rank_candidates(row, each) for row, each in enumerate(candidates)]

    def _rank_candidates(self, row: int, candidates: _Candidates) -> Matches:
        scorer, options = self._scorer, self._options
        ids = [node for node in candidates.ids if node not in self._removed]
        if scorer.answer.unknown_nodes[row] or not ids:
            return []
        scores = scorer.score_candidates(row, ids, list(map(scorer.rows.__getitem__, ids)))
        order = sorted(zip((-scores).tolist(), ids))
        ranked = [(node, -cost) for cost, node in (order if options.new_items else order[: options.k])]
        if not options.new_items:
            return ranked
        new_ids = set(candidates.new_ids)
        reserved = set([node for node, _ in ranked if node in new_ids][: options.new_items])
        others = set([node for node, _ in ranked if node not in reserved][: options.k - len(reserved)])
        return [match for match in ranked if match[0] in reserved or match[0] in others]

    def _find_candidates(self, index: VectorIndex, row: int) -> _Candidates:
        if self._first_answer.unknown_nodes[row]:
            return _Candidates([], [])
        ranker, links = self._scorer.ranker, self._first_answer.links.get(row)
        selection, time, count = self._selection, self._times[row], self._options.k + EXTRA_CANDIDATES

        def find_nearest(selection: Selection, count: int) -> list[bytes]:
            return index.find_nearest(self._queries[row], count, selection, time)[0]

        uses_trees = bool(ranker and links and ranker.uses_trees(links))
        ids = self._find_allowed(row, max(count, NEAREST_CANDIDATES * uses_trees), partial(find_nearest, selection))
        if ranker and links and ranker.uses_popularity(links):
            find_popular = partial(index.find_popular, selection, time)
            ids += self._find_allowed(row, max(count, POPULAR_CANDIDATES), find_popular)
        if links and uses_trees and not self._options.exclude_neighbors:
            ids += self._select_allowed(row, index.select_ids(links.reference_items, selection, time))
        new_ids = []
        if self._options.new_items:
            find_new = partial(find_nearest, selection.restrict_to_new_items())
            new_ids = self._find_allowed(row, self._options.new_items + EXTRA_CANDIDATES, find_new)
        return _Candidates(list(dict.fromkeys(ids + new_ids)), new_ids)

    def _find_allowed(self, row: int, required_count: int, find_best: Callable[[int], list[bytes]]) -> list[bytes]:
        """Return the first allowed results of `find_best`, and ask it for more while too many are excluded."""
        count = required_count + len(self._excluded[row])
        while True:
            if count > _MAX_NONBLOCKING_COUNT:
                require_blocking_allowed()
            yield_to_scheduler()
            best = find_best(count)
            allowed: list[bytes] = []
            for start in range(0, len(best), _LINKS_PER_READ):
                allowed += self._select_allowed(row, best[start : start + _LINKS_PER_READ])
                if len(allowed) >= required_count:
                    return allowed[:required_count]
            if len(best) < count:
                return allowed
            count *= 4

    def _select_allowed(self, row: int, ids: list[bytes]) -> list[bytes]:
        excluded = self._excluded[row]
        if self._options.exclude_neighbors and self._first_answer.stored_nodes[row]:
            self._exclude_stored_links(row, [node for node in ids if node not in excluded])
        return [node for node in ids if node not in excluded and node not in self._removed]

    def _exclude_stored_links(self, row: int, matches: list[bytes]) -> None:
        if unread := [match for match in matches if match not in self._checked_in_store[row]]:
            notify_blocking_operation()
            self._checked_in_store[row].update(unread)
            graph, before = self._engine.graph, self._times[row] if self._request.as_of else END_OF_TIME
            codec = get_codec(graph.header.schema)
            self._excluded[row] |= codec.find_neighbors(graph.store, self._ids[row], unread, before)


def _validate_options(engine: Engine, options: SearchOptions, node_count: int, limits: Limits) -> None:
    if options.k < 1:
        raise InvalidInputError(f"k is {options.k}; ask for one match or more.")
    if not 0 <= options.new_items <= options.k:
        raise InvalidInputError(f"`new_items` is {options.new_items}; expected 0 to k, which is {options.k}.")
    if options.new_items and not engine.model.spec.recommends:
        raise InvalidInputError("`new_items` needs a model that recommends, and this one does not.")
    subject = f"Each node counts as k + {1 + EXTRA_CANDIDATES}, which makes {{}}"
    limits.enforce("max_nodes", node_count * (1 + options.k + EXTRA_CANDIDATES), subject)
    limits.enforce("max_neighbors", len(options.exclude_ids), "exclude_ids has {} ids")
    limits.enforce("max_nodes", sum(1 + len(values) for _, values in options.filters), "The filters have {} values")


def _resolve_selection(engine: Engine, options: SearchOptions) -> Selection:
    header = engine.graph.header
    index_prefix = get_search_prefixes(engine)[1]
    prefix = options.id_prefix
    if options.kind:
        kinds = list(find_block_kinds(engine.graph.store, header))
        if options.kind not in kinds:
            raise InvalidInputError(
                f"The kind {quote(options.kind)} is not one that the graph has ({format_names(kinds)})."
            )
        prefix = _intersect_prefixes(
            f"{options.kind}:".encode(), prefix, "`kind` and `id_prefix` contradict each other."
        )
    prefix = _intersect_prefixes(
        index_prefix, prefix, f"This model recommends, and ranks only ids that start with {quote(index_prefix)}."
    )
    selection = build_selection(header.schema, prefix, options.filters)
    return selection._replace(prefix=b"") if prefix == index_prefix else selection


def _intersect_prefixes(first: bytes, second: bytes, error_message: str) -> bytes:
    if not (first.startswith(second) or second.startswith(first)):
        raise InvalidInputError(error_message)
    return max(first, second, key=len)
