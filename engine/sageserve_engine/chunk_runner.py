"""Answering some of a request's nodes at one version, and fetching what the cache lacks for them."""

import math
import time
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import numpy as np

from sageserve.errors import LimitExceededError, UnavailableError, quote
from sageserve.limits import Limits
from sageserve_engine.model_cache import ModelCache
from sageserve_engine.planner.chunk import Chunk
from sageserve_engine.planner.explain import Explanation
from sageserve_engine.planner.link_samples import LinkSamples, sample_links
from sageserve_engine.planner.outcomes import Need, NeedsCatchUp, NeedsPages, NeedsRead, NeedsStoredState, TooLarge
from sageserve_engine.planner.pages import PageCache
from sageserve_engine.planner.parsed_request import ParsedRequest
from sageserve_engine.planner.plan import Plan, PlanOptions
from sageserve_engine.planner.read_set import ReadSet
from sageserve_engine.planner.resolution import Resolution
from sageserve_engine.planner.visibility import get_default_time
from sageserve_engine.request import NODES_PER_CHUNK, Answer, Request
from sageserve_graph_store.change_log import Head
from sageserve_graph_store.store import Query
from sageserve_graph_store.timestamps import NO_TIME
from sageserve_kernels.arrays import Flags, Ints
from sageserve_kernels.blocking_hook import notify_blocking_operation
from sageserve_model_store.ranking import activity

# Limits for one chunk, which hold the cache's locks to a few milliseconds.
_MAX_NEIGHBORS_PER_CHUNK = 100_000
_MAX_MEMBERS_PER_CHUNK = 100_000
_MAX_UNCACHED_VALUES_PER_SHORT_CHUNK = 500_000  # feature values that must be fetched and encoded
# With no concurrent writes, a chunk needs one read for each hop and two more, besides those for pages.
_ATTEMPTS_BEFORE_PINNING = 10
_MAX_ATTEMPTS = 30
_MAX_PAGE_READS = 100
_NO_TIMES = np.empty(0, np.int64), np.empty(0, np.bool_)


class GraphReplacedError(Exception):
    """The model must be bound to the new graph, and the request restarted."""


class ChunkAnswer(NamedTuple):
    answer: Answer  # of the chunk's nodes alone
    follows_clock: Flags  # parallel to its times: whether the graph's clock gave each
    read_set: ReadSet | None  # None if the chunk is the whole request


class ChunkRunner:
    def __init__(self, cache: ModelCache, request: Request, limits: Limits) -> None:
        self.request = request
        self._cache = cache
        self._sync = cache.graph.sync
        self._limits = limits
        self._parsed = ParsedRequest(request, cache.header, limits, cache.model.spec.event_kinds)
        self._pages: PageCache | None = None
        self._node_count = request.nodes.size
        self._summary_width = cache.summary_encoder.width if request.predicts or request.with_trees else 0
        if request.ranked_nodes:
            self._summary_width = activity.SUMMARY_WIDTH
        self._member_counts = np.zeros(self._node_count) if cache.samples_all_neighbors else None

    def create_empty_answer(self, node_count: int, head: Head) -> Answer:
        """Return an answer in which every node is unknown."""
        time = get_default_time(head.clock) if self._parsed.as_of == NO_TIME else self._parsed.as_of
        return Answer(
            vectors=np.zeros((node_count, self._cache.model.spec.dimension), np.float32),
            head=head,
            times=np.full(node_count * self._cache.header.schema.timed, time),
            summaries=np.zeros((node_count, self._summary_width)),
            unknown_nodes=np.ones(node_count, np.bool_),
            stored_nodes=np.zeros(node_count, np.bool_),
            unknown_neighbors={},
            neighborhoods={},
            trees={},
            links={},
        )

    def answer(self, indices: Ints, is_recomputing: bool = False) -> ChunkAnswer | TooLarge:
        """`indices` are those of the chunk's nodes in the request."""
        offsets = self.request.nodes.neighbor_offsets
        may_be_too_large = len(indices) > 1 and offsets[-1] > _MAX_NEIGHBORS_PER_CHUNK
        if may_be_too_large and np.diff(offsets)[indices].sum() > _MAX_NEIGHBORS_PER_CHUNK:
            return TooLarge(2)
        chunk = Chunk(self._parsed, self._cache.runner.binding, self._sync, self._get_pages, indices)
        outcome = self._attempt(chunk, is_recomputing)
        if isinstance(outcome, ChunkAnswer):
            return outcome
        attempt_count, page_read_count = 1, 0
        with ExitStack() as pinning:
            while not isinstance(outcome, ChunkAnswer | TooLarge):
                if attempt_count == _MAX_ATTEMPTS or page_read_count == _MAX_PAGE_READS:
                    raise self._create_unreadable_error(indices[0])
                notify_blocking_operation()
                if attempt_count == _ATTEMPTS_BEFORE_PINNING:
                    if len(indices) > 1:
                        return TooLarge(2)
                    pinning.enter_context(self._sync.pin_version())  # so that no other call evicts what it reads
                match outcome:
                    case NeedsRead(query):
                        if len(indices) > 1 and (parts := self._count_parts(query)) > 1:
                            return TooLarge(parts)
                        self._sync.fetch(self._extend_depth(query), self._cache.header)
                    case NeedsStoredState(read):
                        read()
                    case NeedsPages(read):
                        read()
                        attempt_count, page_read_count = 0, page_read_count + 1
                    case NeedsCatchUp():
                        self._sync.synchronize(time.monotonic())
                outcome, attempt_count = self._attempt(chunk, is_recomputing), attempt_count + 1
        return outcome

    @np.errstate(all="ignore")
    def _attempt(self, chunk: Chunk, is_recomputing: bool) -> ChunkAnswer | TooLarge | Need:
        """Answer the chunk from the cache, or return what is needed first."""
        cache, request = self._cache, self.request
        tier, is_partial = cache.graph.tier, len(chunk.indices) < self._node_count
        explains = request.explain or request.with_trees
        with cache.states.lock:
            with tier.locks.lock_shared():
                head = self._sync.get_usable_head()
                if self._sync.header.uid != cache.header.uid:
                    raise GraphReplacedError
                if head is None:
                    return NeedsCatchUp()
                plan, keeps_stages = cache.create_plan(head), explains or is_partial or cache.samples_all_neighbors
                options = PlanOptions(
                    self._limits.max_sampled_nodes if len(chunk.indices) == 1 else _MAX_MEMBERS_PER_CHUNK,
                    # A recomputed chunk needs its whole read set, or every later change would make it stale again.
                    explains or is_recomputing,
                    *(keeps_stages, keeps_stages or request.ranked_nodes > 0, chunk.first_row, self._parsed.as_of),
                )
                if (need := chunk.build_plan(plan, tier, head, options)) is not None:
                    return need
                if plan.is_too_large:
                    if len(chunk.indices) == 1:
                        subject = "The request samples at least {} nodes"
                        self._limits.enforce("max_sampled_nodes", options.max_members + 1, subject)
                    return TooLarge(2)
                history, link_samples, misses = None, None, cache.misses
                if resolved := plan.resolution:
                    if request.ranked_nodes:
                        link_samples = self._sample_links(chunk, resolved)
                    elif self._summary_width:
                        history = cache.window_gatherer.gather(tier, resolved, misses)
                    if request.with_trees and plan.is_complete:
                        plan.copy_leaves(misses)
                    if misses[0]["node"]:
                        return chunk.convert_misses(tier, resolved.details.views, misses)
                plan.copy_inputs()
                if cache.samples_all_neighbors:
                    self._limit_full_neighborhoods(chunk, plan)
                links = {}
                if resolved and link_samples and request.user_nodes:
                    links = self._list_user_links(chunk, resolved, link_samples)
                read_set = None
                if is_partial:
                    reads = link_samples.list_reads(tier, len(plan.is_stored)) if link_samples else None
                    read_set = ReadSet(tier, head, chunk, plan, history.list_reads() if history else reads)
                explanation = Explanation(tier, chunk, plan, cache.model.spec.kinds, history) if explains else None
            vectors = plan.run()
        cache.graph.computed_states += plan.computed_count
        cache.graph.reused_states += plan.visit_count - plan.computed_count
        count = len(vectors)
        summaries = cache.summary_encoder.summarize(history.windows) if history else np.empty((count, 0))
        if link_samples and cache.activity_reader:
            summaries = np.full((count, self._summary_width), np.nan)
            summaries[: len(link_samples.samples.kinds)] = cache.activity_reader.summarize(link_samples.samples)
        times, follows_clock = (resolved.times, resolved.follows_clock) if resolved else _NO_TIMES
        answer = Answer(vectors, head, times, summaries, np.zeros(count, np.bool_), plan.is_stored, {}, {}, {}, links)
        for target in range(count if explanation else 0):
            assert explanation
            answer.neighborhoods[target] = partial(explanation.iter_samples, target)
            if request.with_trees:
                answer.trees[target] = partial(explanation.build_tree, target)
        if resolved and count < len(chunk.indices):
            answer = self.create_empty_answer(len(chunk.indices), head).merge(resolved.known, answer)
            follows_clock = np.zeros(len(answer.times), np.bool_)
            follows_clock[resolved.known[: len(resolved.follows_clock)]] = resolved.follows_clock
        answer.unknown_neighbors.update(chunk.unknown_neighbors)
        return ChunkAnswer(answer, follows_clock, read_set)

    def _sample_links(self, chunk: Chunk, resolved: Resolution) -> LinkSamples:
        cache = self._cache
        assert cache.activity_reader
        count = int(chunk.indices[resolved.known].searchsorted(self.request.ranked_nodes))
        states, sides = cache.states.levels[0], cache.activity_reader.sides
        return sample_links(states, resolved, count, sides, cache.header.schema.half_life)

    def _list_user_links(
        self, chunk: Chunk, resolved: Resolution, sampled: LinkSamples
    ) -> dict[int, activity.UserLinks[bytes]]:
        """Return them by target."""
        reader, tier = self._cache.activity_reader, self._cache.graph.tier
        assert reader
        count = chunk.indices[resolved.known].searchsorted(self.request.user_nodes)
        return {
            target: reader.list_links(sampled.samples, target, lambda each: chunk.get_ids(tier, sampled.members[each]))
            for target, kind in enumerate(sampled.samples.kinds[:count].tolist())
            if kind == reader.spec.user_kind
        }

    def _get_pages(self) -> PageCache:
        self._pages = self._pages or PageCache(self._sync, self._cache.header)
        return self._pages

    def _count_parts(self, query: Query) -> int:
        """Return the number of parts into which a chunk that needs `query` is split."""
        parts = self._cache.graph.count_required_parts(query)
        if self.request.chunk_size < NODES_PER_CHUNK:
            new_values = len(query.features) * self._cache.header.feature_width
            parts = max(parts, math.ceil(new_values / _MAX_UNCACHED_VALUES_PER_SHORT_CHUNK))
        return parts

    def _extend_depth(self, query: Query) -> Query:
        """If the graph fits in the cache, read samples to the greatest depth that any model needs."""
        graph = self._cache.graph
        if query.samples and graph.holds_graph:
            return replace(query, depth=max(query.depth, int(graph.tier.counters["sample_depth"])))
        return query

    def _create_unreadable_error(self, index: int) -> Exception:
        name = self.request.nodes.describe("nodes", index)
        if not self._cache.graph.holds_graph:
            return LimitExceededError(f"{name} needs more than the cache holds. Raise `cache_size`.")
        return UnavailableError(
            f"The neighbourhood of {name} kept changing while it was read. Try again; if this goes on, run "
            "`sageserve check`."
        )

    def _limit_full_neighborhoods(self, chunk: Chunk, plan: Plan) -> None:
        """Enforce the limits for the fanout `all`, whose cost is known only once the plan is built."""
        for level in plan.stages:
            sizes = np.diff(level.offsets) - 1
            if sizes.max(initial=0) > self._limits.max_neighbors:
                (node_id,) = chunk.get_ids(self._cache.graph.tier, level.nodes[[sizes.argmax()]])
                name = quote(node_id).replace("{}", "")
                self._limits.enforce("max_neighbors", sizes.max(), f"Node {name} has at least {{}} neighbours")
        assert self._member_counts is not None
        self._member_counts[chunk.indices] = plan.member_count / len(chunk.indices)
        self._limits.enforce(
            "max_sampled_nodes", round(self._member_counts.sum()), "The request samples at least {} nodes"
        )
