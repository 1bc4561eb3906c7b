"""Nearest-neighbour search by cosine or dot product with Faiss: exact for a small graph, and IVF for a large one."""

import math
from collections.abc import Collection, Iterator, Sequence
from functools import lru_cache
from itertools import repeat
from typing import Any

import faiss
import numpy as np

from sageserve_graph_store.schema import Schema
from sageserve_graph_store.timestamps import END_OF_TIME
from sageserve_kernels.arrays import Doubles, Floats
from sageserve_kernels.fair_lock import FairLock
from sageserve_model_store.layers.ops import NUMPY
from sageserve_search.filters import FilterAttributes, Selection
from sageserve_search.popularity import PopularityIndex

EXACT_UP_TO = 20_000
TUNING_QUERIES = 1000
_TRAINING_POINTS_PER_LIST = 40
_HIGH_NORM_VECTORS_PER_LIST = 2  # size of the high-norm index, per inverted list
_TARGET_RECALL = 0.985
# Recall is tuned for these values of k. A larger k has less variance, and so needs fewer queries.
_TUNING_QUERIES_BY_K = {10: TUNING_QUERIES, 100: 200, 1000: 50}
_OVERHEAD_BYTES_PER_NODE = 260  # the id, its entries in two tables, and its sketch
_SKETCH_WIDTH = 4
_PADDING = 8  # columns, of which the first is used; Faiss is fastest on multiples of eight


def estimate_index_bytes(count: int, dimension: int) -> int:
    """Include the spare capacity of Faiss's lists, which grow by doubling."""
    return count * (dimension * (8 if count <= EXACT_UP_TO else 3) + _OVERHEAD_BYTES_PER_NODE)


class VectorIndex:
    """Supports one writer thread and any number of searching threads.

    A vector belongs to the list with the nearest centroid c, while a query probes the lists with the largest dot
    product. One centroid table serves both, through an extra column: -|c|²/2 for a centroid, 1 for a vector, and 0 for
    a query.

    Popular items have high-norm vectors, which win most dot products and lie far from any centroid. These are kept in a
    separate list, which every search scans. The main index is searched only if its norm bound could beat those results.
    """

    def __init__(self, count: int, dimension: int, budget_bytes: int, by_dot: bool, schema: Schema) -> None:
        faiss.omp_set_num_threads(1)
        self._initial_count = count
        self._dimension = dimension
        self._budget_bytes = budget_bytes
        self._by_dot = by_dot
        width = dimension + _PADDING
        self._centroids = faiss.IndexFlatIP(width)
        self._high_norm_index = _create_index(_create_single_centroid(width), 1, is_compressed=True)
        self._high_norm_threshold = math.inf
        if count <= EXACT_UP_TO:
            self._index = _create_index(_create_single_centroid(width), 1, is_compressed=False)
        else:
            self._index = _create_index(self._centroids, int(2 * math.sqrt(count)), is_compressed=True)
        self._probes = dict.fromkeys(_TUNING_QUERIES_BY_K, 1)
        self._lock = FairLock()
        self._ids: list[bytes] = []  # by slot; empty where the node was removed
        self._slots: dict[bytes, int] = {}
        self._free_slots: list[int] = []
        # A few random projections of each vector detect a change without storing a second copy.
        self._projection = np.random.default_rng(0).standard_normal((width, _SKETCH_WIDTH), np.float32)
        self._sketches = np.zeros((0, _SKETCH_WIDTH), np.float32)
        self.attributes = FilterAttributes(schema)
        self._popularity = PopularityIndex()

    @property
    def is_exact(self) -> bool:
        return bool(self._index.nlist == 1)

    def has_capacity(self) -> bool:
        """Return whether the node count still fits the memory budget and the number of inverted lists."""
        count = len(self._slots)
        return estimate_index_bytes(count, self._dimension) <= self._budget_bytes and count <= max(
            2 * self._initial_count, EXACT_UP_TO
        )

    def sample_training_ids(self, ids: list[bytes]) -> list[bytes]:
        return sample_ids(ids, 0 if self.is_exact else _TRAINING_POINTS_PER_LIST * self._index.nlist)

    def train(self, pages: list[Floats]) -> None:
        vectors = np.ascontiguousarray(self._pad_vectors(np.concatenate(pages), 1)[:, : self._dimension])
        if self._by_dot:
            share = _HIGH_NORM_VECTORS_PER_LIST * self._index.nlist / self._initial_count
            norms = np.linalg.norm(vectors, axis=1)
            self._high_norm_threshold = float(np.quantile(norms, 1 - share))
            vectors = vectors[norms <= self._high_norm_threshold]
        clusters = faiss.Kmeans(self._dimension, self._index.nlist, niter=10, min_points_per_centroid=1, seed=0)
        clusters.train(np.resize(vectors, (max(len(vectors), self._index.nlist), self._dimension)))
        centroids = np.pad(clusters.centroids, ((0, 0), (0, _PADDING)))
        centroids[:, self._dimension] = -np.vecdot(centroids, centroids) / 2
        self._centroids.add(centroids)
        self._index.is_trained = True

    def tune(self, queries: Floats) -> None:
        """Choose the smallest probe counts that reach `_TARGET_RECALL` for `queries`."""
        probes = 1
        for count, query_count in _TUNING_QUERIES_BY_K.items():
            padded_queries = self._pad_vectors(queries[:query_count], 0)
            last_score = self._search(padded_queries, count + 1, self._index.nlist, None)[0][:, -1:]
            min_score = last_score - 1e-6 * np.maximum(1, np.abs(last_score))
            while probes < self._index.nlist:
                if (
                    self._search(padded_queries, count + 1, probes, None)[0][:, 1:] >= min_score
                ).mean() >= _TARGET_RECALL:
                    break
                probes = math.ceil(probes * 1.3)
            self._probes[count] = probes

    def iter_id_pages(self, size: int) -> Iterator[list[bytes]]:
        for start in range(0, len(self._ids), size):
            yield list(filter(None, self._ids[start : start + size]))

    def put(
        self,
        ids: list[bytes],
        vectors: Floats,
        records: Sequence[bytes | None] = (),
        is_new_item: Sequence[bool] = (),
        popularity: Doubles | None = None,
    ) -> None:
        """Insert or update vectors. `records` is required if `attributes.needs_records`, and the rest to recommend."""
        rows = self._pad_vectors(vectors, 1)
        sketches = rows @ self._projection
        with self._lock:
            slots = np.array([self._slots[n] if n in self._slots else self._allocate_slot(n) for n in ids], np.int64)
            old_sketches = self._sketches[slots]
            changed = np.flatnonzero(~(np.abs(sketches - old_sketches).max(axis=1) < 1e-4))
            for attributes in zip(slots.tolist(), ids, records or repeat(None), is_new_item or repeat(False)):
                self.attributes.update_node(*attributes)
            if popularity is not None:
                self._popularity.set_keys(slots, popularity)
            if len(changed):
                self._remove_slots(slots[changed])
                is_high_norm = np.linalg.norm(rows[changed, : self._dimension], axis=1) > self._high_norm_threshold
                for index, selected in (
                    (self._high_norm_index, changed[is_high_norm]),
                    (self._index, changed[~is_high_norm]),
                ):
                    index.add_with_ids(rows[selected], slots[selected])
                self._sketches[slots[changed]] = sketches[changed]

    def remove(self, ids: Collection[bytes]) -> None:
        if slots := [self._slots.pop(node) for node in ids if node in self._slots]:
            with self._lock:
                self._remove_slots(np.array(slots, np.int64))
                for slot in slots:
                    self._ids[slot] = b""
                self.attributes.remove_nodes(slots)
                self._popularity.set_keys(np.array(slots), np.full(len(slots), -np.inf))
                self._free_slots += slots

    def find_nearest(
        self, vector: Floats, count: int, selection: Selection, before: int = END_OF_TIME
    ) -> tuple[list[bytes], Floats]:
        """Return up to `count` ids and their scores. A shorter result means that no more nodes match.

        A node that has a time matches only if it is earlier than `before`.
        """
        query = self._pad_vectors(vector[None], 0)
        with self._lock:
            k = max(1, min(count, len(self._ids)))
            probes = self._get_probe_count(k)
            selector = None
            share = 1.0
            if mask := self.attributes.get_mask(selection, before, self._ids):
                selector = mask.selector
                share = max(1, mask.count) / max(1, len(self._ids))
                # A more selective filter needs more probes.
                probes = self._get_probe_count(k / share)
            scores, slots = self._search(query, k, probes, selector)
            if slots[0, -1] < 0 and probes < self._index.nlist:
                scores, slots = self._search(query, k, self._index.nlist, selector)
            matches = [self._ids[slot] for slot in slots[0].tolist() if slot >= 0]
            return matches, scores[0, : len(matches)]

    def find_popular(self, selection: Selection, before: int, count: int) -> list[bytes]:
        """As `find_nearest`, but by popularity. A node with no links is no match."""
        with self._lock:
            slots = self._popularity.find_top_slots(count, self.attributes.get_mask(selection, before, self._ids))
            return [self._ids[slot] for slot in slots.tolist()]

    def select_ids(self, ids: Sequence[bytes], selection: Selection, before: int) -> list[bytes]:
        """Return those of `ids` that `find_nearest` could return."""
        with self._lock:
            slots = np.array([slot for slot in map(self._slots.get, ids) if slot is not None], np.int64)
            if mask := self.attributes.get_mask(selection, before, self._ids):
                slots = slots[mask.contains(slots)]
            return [self._ids[slot] for slot in slots.tolist()]

    def _get_probe_count(self, count: float) -> int:
        return _interpolate_probe_count(tuple(self._probes.items()), count)

    def _search(self, queries: Floats, count: int, probes: int, selector: Any) -> Any:
        if not self._high_norm_index.ntotal:
            return _search_lists(self._index, queries, count, probes, selector)
        scores, slots = _search_lists(self._high_norm_index, queries, count, 1, selector)
        score_bounds = np.sqrt(np.vecdot(queries, queries)) * self._high_norm_threshold
        if len(unresolved := (scores[:, -1] < score_bounds).nonzero()[0]):
            others = _search_lists(self._index, queries[unresolved], count, probes, selector)
            for row, other_scores, other_slots in zip(unresolved.tolist(), *others):
                all_scores = np.concatenate([scores[row], other_scores])
                best = (-all_scores).argsort()[:count]
                scores[row], slots[row] = all_scores[best], np.concatenate([slots[row], other_slots])[best]
        return scores, slots

    def _remove_slots(self, slots: np.ndarray) -> None:
        for index in self._high_norm_index, self._index:
            index.remove_ids(faiss.IDSelectorArray(slots))

    def _allocate_slot(self, node_id: bytes) -> int:
        if not self._free_slots:
            self._free_slots.append(len(self._ids))
            self._ids.append(b"")
        if len(self._ids) > len(self._sketches):
            self._sketches = np.resize(self._sketches, (len(self._ids) * 5 // 4 + 64, _SKETCH_WIDTH))
        self._slots[node_id] = slot = self._free_slots.pop()
        self._ids[slot] = node_id
        self._sketches[slot] = np.nan
        return slot

    def _pad_vectors(self, vectors: Floats, extra_value: float) -> Floats:
        rows = np.zeros((len(vectors), self._dimension + _PADDING), np.float32)
        rows[:, : self._dimension] = vectors if self._by_dot else NUMPY.normalize(vectors)
        rows[:, self._dimension] = extra_value
        return rows


@lru_cache(maxsize=256)
def _interpolate_probe_count(probes_by_count: tuple[tuple[int, int], ...], count: float) -> int:
    counts, probes = zip(*probes_by_count)
    return int(np.ceil(np.interp(math.log(count), np.log(counts), probes) * max(1, count / max(counts))))


def _create_single_centroid(width: int) -> Any:
    """An index with one list is searched exhaustively. Unlike a flat index, it can remove single vectors quickly."""
    centroid = faiss.IndexFlatIP(width)
    centroid.add(np.ones((1, width), np.float32))
    return centroid


def _create_index(centroids: Any, list_count: int, is_compressed: bool) -> Any:
    """A compressed index stores float16 values, which halves the memory that a search reads."""
    arguments, metric = (centroids, centroids.d, list_count), faiss.METRIC_INNER_PRODUCT
    if is_compressed:
        index = faiss.IndexIVFScalarQuantizer(*arguments, faiss.ScalarQuantizer.QT_fp16, metric, False)
    else:
        index = faiss.IndexIVFFlat(*arguments, metric)
    index.is_trained = centroids.ntotal == list_count
    index.set_direct_map_type(faiss.DirectMap.Hashtable)
    return index


def _search_lists(index: Any, queries: Floats, count: int, probes: int, selector: Any) -> Any:
    options = faiss.SearchParametersIVF(nprobe=min(max(probes, 1), index.nlist), sel=selector)
    threads = faiss.omp_get_max_threads()  # the setting belongs to the calling thread, which may be a host's
    faiss.omp_set_num_threads(1)
    try:
        return index.search(queries, count, params=options)
    finally:
        faiss.omp_set_num_threads(threads)


def sample_ids(ids: list[bytes], max_count: int) -> list[bytes]:
    return [ids[index] for index in np.random.default_rng(0).choice(len(ids), min(max_count, len(ids)), replace=False)]
