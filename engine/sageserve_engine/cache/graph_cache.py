"""One graph's cache: the graph tier, kept current, and the budget that the models' state tiers share with it."""

import math
import threading
import time
from collections.abc import Iterator
from weakref import WeakKeyDictionary

from sageserve_engine.cache.budget import compute_required_budget
from sageserve_engine.cache.graph_tier import GraphTier
from sageserve_engine.cache.memory import PrivateMemory, SharedMemory
from sageserve_engine.cache.positions import Position
from sageserve_engine.cache.state_tier import StateTier
from sageserve_engine.cache.sync import Sync
from sageserve_engine.cache.tables import ROWS, SLOTS, WORDS
from sageserve_graph_store.codecs import get_codec
from sageserve_graph_store.header import GraphHeader
from sageserve_graph_store.store import GraphReader, Query
from sageserve_kernels.read_ahead import map_ahead
from sageserve_kernels.system_memory import compute_default_budget

_REBALANCE_SECONDS = 0.25
_WAIT_FOR_PRELOAD_SECONDS = 0.05
_MAX_RESOURCE_SHARE = 1 / 3  # for one read, so that concurrent calls do not evict each other's reads


class GraphCache:
    def __init__(
        self, store: GraphReader, budget_bytes: int | None = None, memory: PrivateMemory | None = None, workers: int = 1
    ) -> None:
        """`workers` processes, each with one of these, share the budget. They share the graph tier if `memory` is."""
        self.store = store
        self.budget_bytes = budget_bytes or compute_default_budget(workers)
        memory = memory or PrivateMemory()
        shared = isinstance(memory, SharedMemory)
        self.state_memory = PrivateMemory() if shared else memory
        self._sharer_count = workers if shared else 1
        self._copy_count = workers // self._sharer_count
        self.tier = GraphTier(self.budget_bytes // self._copy_count, memory)
        self.sync = Sync(store, self.tier)
        self._state_tiers = WeakKeyDictionary[StateTier, float]()
        self._shares_lock = threading.Lock()
        self._rebalanced_at = -math.inf
        self._rebalanced_for_nodes = 0
        self.reused_states = self.computed_states = 0  # by all the engines on it

    @property
    def header(self) -> GraphHeader:
        return self.sync.header

    @property
    def position(self) -> Position:
        """The newest version that this process has read from the log."""
        return self.sync.position

    @property
    def seconds_since_sync(self) -> float:
        return self.sync.seconds_since_sync

    @property
    def store_reads(self) -> int:
        return self.sync.store_reads

    @property
    def used_bytes(self) -> int:
        """This process's share, so that the workers' figures add up."""
        return self.tier.used_bytes // self._sharer_count + sum(states.used_bytes for states in self._get_shares())

    @property
    def graph_bytes(self) -> int:
        """An estimate of the bytes needed to cache the whole graph."""
        counters = self.tier.counters
        node_count = self.sync.position.head.node_count
        held = min(counters["existing"], self.tier.count(ROWS))
        if counters["preloaded_depth"] and held:
            sizes = self.tier.tables.resources["count"] * self.tier.tables.resources["unit_bytes"]
            structure = (sizes[SLOTS] + sizes[WORDS]) / self.tier.count(SLOTS)
            return int(node_count * (structure + sizes[ROWS] / self.tier.count(ROWS)))
        return max(int(counters["expected_bytes"]), node_count * 4 * self.sync.header.feature_width)

    @property
    def holds_graph(self) -> bool:
        return bool(self.graph_bytes <= self.tier.counters["limit_bytes"])

    @property
    def is_preloaded(self) -> bool:
        """Whether `preload` has nothing left to do."""
        counters = self.tier.counters
        return bool(counters["preloaded_depth"] >= counters["sample_depth"]) or not self._can_hold_all_ids()

    def format_required_cache_size(self) -> str | None:
        """Return a `cache_size` that holds the graph, or None if it fits already."""
        if self.holds_graph:
            return None
        return f"{math.ceil(1.02 * self._copy_count * compute_required_budget(self.graph_bytes) / 10**6)}MB"

    def get_encoded_head(self) -> bytes:
        """Return the cache's version as the store holds it, or b"" while it changes."""
        return self.tier.get_encoded_head()

    def is_current_since(self, since: float) -> bool:
        """Whether `synchronize` would not need to ask the store."""
        return self.sync.is_current_since(since)

    def synchronize(self, since: float) -> None:
        if self.sync.is_current_since(since) and time.monotonic() < self._rebalanced_at + _REBALANCE_SECONDS:
            return
        self.sync.synchronize(since)
        grown = self.sync.position.head.node_count > 1.02 * self._rebalanced_for_nodes
        if grown or time.monotonic() > self._rebalanced_at + _REBALANCE_SECONDS:
            self._allocate_state_budgets()

    def compile_kernels(self) -> None:
        with self.tier.locks.lock_shared():
            self.tier.compile_kernels()

    def set_share(self, states: StateTier, weight: float) -> None:
        """Give a state tier a share of the bytes that the graph tier leaves, in proportion to `weight`."""
        with self._shares_lock:
            self._state_tiers[states] = weight
        self._allocate_state_budgets()

    def require_depth(self, depth: int) -> None:
        """Cache at least `depth` members of each sample from now on."""
        with self.tier.locks.lock_writers():
            self.tier.counters["sample_depth"] = max(self.tier.counters["sample_depth"], depth)

    def count_required_parts(self, query: Query) -> int:
        """Return the number of parts into which a call must be split for `query` to fit in the tier."""
        if self.holds_graph:
            return 1
        members = len(query.samples) * min(query.depth, 25)
        needs = {SLOTS: len(query.exists) + members, ROWS: len(query.features), WORDS: 2 * members}
        share = max(count / max(1, self.tier.get_capacity(resource)) for resource, count in needs.items())
        return max(1, math.ceil(share / _MAX_RESOURCE_SHARE))

    def preload(self, threads: int = 1) -> Iterator[int]:
        """Read the graph into the tier, if its ids and samples fit, and yield the number of nodes in each page.

        Of the threads and processes that share a tier, one reads while the others wait.
        """
        while not self.is_preloaded:
            with self.tier.locks.try_lock_preload() as ours:
                if ours and not self.is_preloaded:
                    yield from self._read_whole_graph(threads)
            if not ours:
                time.sleep(_WAIT_FOR_PRELOAD_SECONDS)
                yield 0
        if self._sharer_count > 1:
            self.tier.use_huge_pages()

    def _can_hold_all_ids(self) -> bool:
        return bool(
            self.holds_graph or self.tier.tables.resources[SLOTS]["granted"] > self.sync.position.head.node_count
        )

    def _read_whole_graph(self, threads: int) -> Iterator[int]:
        counters = self.tier.counters
        resets = counters["resets"]
        depth = int(counters["sample_depth"])
        header = self.sync.header

        def fetch(ids: list[bytes]) -> int:
            sets = get_codec(header.schema).list_set_names(ids)
            if self.tier.can_add_features:
                self.sync.fetch_page(Query(features=ids, samples=sets, depth=depth), header)
            else:
                self.sync.fetch_page(Query(exists=ids, samples=sets, depth=depth), header)
            return len(ids)

        for count in map_ahead(fetch, self.store.scan(), threads) if threads > 1 else map(fetch, self.store.scan()):
            yield count
            if counters["resets"] != resets:
                return
        with self.sync.pin_version():
            if counters["resets"] == resets:
                counters["preloaded_depth"] = depth
        self._allocate_state_budgets()

    def _get_shares(self) -> dict[StateTier, float]:
        with self._shares_lock:
            return dict(self._state_tiers.items())

    def _allocate_state_budgets(self) -> None:
        self._rebalanced_at = time.monotonic()
        for_graph = min(int(self.tier.counters["limit_bytes"]), max(self.graph_bytes, self.tier.used_bytes))
        for_states = (self.budget_bytes // self._copy_count - for_graph) // self._sharer_count
        node_count = self._rebalanced_for_nodes = self.sync.position.head.node_count
        weights = self._get_shares()
        for states, weight in weights.items():
            slot_count = min(node_count, self.tier.get_capacity(SLOTS))
            states.resize(int(for_states * weight / sum(weights.values())), node_count, slot_count)
