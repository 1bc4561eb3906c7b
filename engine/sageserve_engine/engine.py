"""The engine: one model over one graph. Safe to use from several threads."""

import math
import threading
import time
from collections.abc import Iterator
from functools import cached_property

import numpy as np

from sageserve.errors import InvalidInputError, PreconditionError
from sageserve.limits import Limits
from sageserve_engine.attribution import Reasons, find_reasons
from sageserve_engine.cache.graph_cache import GraphCache
from sageserve_engine.cache.tables import ROWS, SLOTS
from sageserve_engine.chunk_runner import GraphReplacedError
from sageserve_engine.executor import execute_request
from sageserve_engine.model_cache import ModelCache
from sageserve_engine.planner.first_layer import compile_rare_kernels
from sageserve_engine.planner.locality import compute_locality_keys
from sageserve_engine.request import NODES_PER_CHUNK, Answer, Request, StoredPage
from sageserve_engine.warmup import create_warmup_nodes, warm_states
from sageserve_graph_store.batches import NodeBatch
from sageserve_graph_store.store import GraphReader
from sageserve_kernels.blocking_hook import require_blocking_allowed
from sageserve_model_store.model import Model
from sageserve_model_store.ranking.ranker import Ranker


class Engine:
    def __init__(
        self,
        graph: GraphCache,
        model: Model,
        limits: Limits = Limits(),  # noqa: B008
        share: float = 1.0,
        caches_outputs: bool = True,
    ) -> None:
        """`share` is its weight among the engines on this graph. A batch job sets `caches_outputs` to False."""
        self.graph = graph
        self.model = model
        self._limits = limits
        self._share = share
        self._caches_outputs = caches_outputs
        self._sampled_per_node = math.prod((fanout or 0) + 1 for fanout in model.spec.fanouts)
        self._binding_lock = threading.Lock()
        self._cache = self._bind()
        self._warmed_at_reset = 0
        self._require_capacity()

    def embed(self, request: Request, since: float | None = None) -> Answer:
        """Answers at a version that was the newest at some `time.monotonic()` after `since`, by default now."""
        request.check(self._limits)
        sampled = (request.nodes.size - request.derived_nodes) * self._sampled_per_node
        self._limits.enforce("max_sampled_nodes", sampled, "The request samples up to {} nodes")
        self.graph.synchronize(time.monotonic() if since is None else since)
        try:
            answer = execute_request(self._get_bound_cache(), request, self._limits)
        except GraphReplacedError:
            return self.embed(request, since)
        if np.count_nonzero(finite := np.isfinite(answer.vectors)) < finite.size:
            name = request.nodes.describe("nodes", int(finite.all(axis=1).argmin()))
            raise InvalidInputError(f"{name}: its features, or a neighbour's, are so large that the model overflows.")
        return answer

    @cached_property
    def ranker(self) -> Ranker | None:
        spec = self.model.spec.ranker
        return Ranker(self.model, self._cache.runner.embed_blank_node(spec.user_kind)) if spec else None

    def embed_stored_nodes(self, ids: list[bytes], as_of: str = "", ranks: bool = False) -> Iterator[StoredPage]:
        """Yield pages, each at its own version. Ids that the graph lacks are skipped. `ranks` needs a ranker."""
        for page, answer in self.answer_stored_nodes(ids, as_of, ranks=ranks):
            known = np.flatnonzero(~answer.unknown_nodes)
            yield StoredPage([page[index] for index in known.tolist()], answer.vectors[known], answer.summaries[known])

    def answer_stored_nodes(
        self, ids: list[bytes], as_of: str = "", ranks: bool = False, predicts: bool = False
    ) -> Iterator[tuple[list[bytes], Answer]]:
        """Yield pages of `ids` that are within the limits, each with its answer."""
        max_page_size = min(
            NODES_PER_CHUNK, self._limits.max_nodes, self._limits.max_sampled_nodes // self._sampled_per_node
        )
        size = max(1, max_page_size)
        since = time.monotonic()
        for page in (ids[start : start + size] for start in range(0, len(ids), size)):
            nodes = NodeBatch.from_lists(page)
            request = Request(nodes, skip_unknown_nodes=True, as_of=as_of, predicts=predicts, ranked_nodes=size * ranks)
            yield page, self.embed(request, since)

    def sort_by_locality(self, ids: list[bytes]) -> list[bytes]:
        """Return stored ids in an order in which answering them reads the least history."""
        tier, binding = self.graph.tier, self._get_bound_cache().runner.binding
        with tier.locks.lock_shared():
            if self.graph.header.schema != binding.schema:  # the graph has just been replaced
                return ids
            keys = compute_locality_keys(tier, binding, ids)
        return list(map(ids.__getitem__, np.lexsort(keys).tolist()))

    def explain_prediction(self, answer: Answer, node: int) -> Reasons:
        """`answer` has the node's tree. It takes no lock."""
        cache = self._cache
        return find_reasons(cache.runner, cache.summary_encoder, answer.trees[node](), answer.times[node : node + 1])

    def check_binding(self) -> None:
        """Raise a ModelError if the graph has been replaced by one that the model does not fit."""
        self._get_bound_cache()

    def set_share(self, share: float) -> None:
        self._share = share
        self.graph.set_share(self._cache.states, share)

    def count_hidden_state_bytes(self) -> int:
        """Return the bytes needed to cache every stored node's hidden states."""
        return self._cache.states.count_essential_bytes(self.graph.position.head.node_count)

    @property
    def is_warm(self) -> bool:
        return bool(self._warmed_at_reset == self.graph.tier.counters["resets"])

    def warm(self, threads: int = 1) -> Iterator[int]:
        """Fill both tiers, up to their capacity, and yield the number of nodes in each page."""
        resets = self.graph.tier.counters["resets"]
        yield from self.graph.preload(threads)
        yield from warm_states(self._get_bound_cache())
        self._warmed_at_reset = resets

    def compile_kernels(self) -> Answer:
        """Load every kernel, so that no caller waits for the compiler. Return the answer for some warm-up nodes."""
        ranks = bool(self.model.spec.ranker)
        # In two chunks, which also runs the kernels of large calls.
        answer = self.embed(
            Request(create_warmup_nodes(self._cache), predicts=not ranks, ranked_nodes=ranks, chunk_size=1)
        )
        self.graph.compile_kernels()
        states, tier = self._cache.states, self.graph.tier
        with states.lock, tier.locks.lock_shared():
            compile_rare_kernels(tier, states.levels[0])
        return answer

    def _get_bound_cache(self) -> ModelCache:
        if self._cache.header.uid != self.graph.header.uid:
            require_blocking_allowed()
            with self._binding_lock:
                if self._cache.header.uid != self.graph.header.uid:
                    self._cache = self._bind()
        return self._cache

    def _bind(self) -> ModelCache:
        cache = ModelCache(self.graph, self.model, self._limits, self._caches_outputs)
        self.graph.set_share(cache.states, self._share)
        return cache

    def _require_capacity(self) -> None:
        """Refuses a cache that cannot hold what a single node needs."""
        required = min(self._sampled_per_node, self.graph.position.head.node_count)
        capacity = min(self.graph.tier.get_capacity(SLOTS) // 2, self.graph.tier.get_capacity(ROWS))
        if capacity < max(1, required) and not (capacity and self.graph.holds_graph):
            raise PreconditionError(
                f"A cache of {self.graph.budget_bytes:,} bytes holds {capacity:,} nodes, and one vector of this model "
                f"takes up to {required:,}. Raise `cache_size`."
            )


def create_engine(
    store: GraphReader,
    model: Model,
    cache_bytes: int | None = None,
    limits: Limits = Limits(),  # noqa: B008
    caches_outputs: bool = True,
) -> Engine:
    """Return an engine with a cache of its own."""
    return Engine(GraphCache(store, cache_bytes), model, limits, caches_outputs=caches_outputs)
