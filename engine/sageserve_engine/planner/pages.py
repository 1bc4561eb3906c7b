"""Parts of adjacency sets beyond the cached samples, which one request reads because it is answered as of the past."""

from bisect import bisect_left
from collections import defaultdict
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from sageserve_engine.cache.graph_tier import GraphTier
from sageserve_engine.cache.samples import SPARE_MEMBERS
from sageserve_engine.cache.sync import Sync
from sageserve_engine.planner.overlay import NO_NODE, NO_PAGES, PAGE, PAGE_ENTRY, PageTables, index_pages
from sageserve_graph_store.change_log import Change, Head
from sageserve_graph_store.codecs import get_codec
from sageserve_graph_store.header import GraphHeader
from sageserve_graph_store.sampling_priority import NO_SCORE
from sageserve_graph_store.store import Query
from sageserve_kernels.arrays import Ints, Records, compute_offsets, get_lengths
from sageserve_kernels.ids import Ids

_DEPTH_GROWTH = 4

type _Entry = tuple[int, bytes, int, float]  # a half-edge's score, its member's name, its time and its weight


class PageKey(NamedTuple):
    set_name: bytes
    own_name: bytes  # a member that the page has whatever its score, if the set does; or b""
    lowest_score: int
    highest_score: int


class PageRequest(NamedTuple):
    scope: int
    key: PageKey
    depth: int


class _Page:
    def __init__(self, key: PageKey, depth: int, last: tuple[int, bytes] | None) -> None:
        """`last` is the score and the name up to which it has every member, or None if it has all in its range."""
        self.key = key
        self.depth = depth
        self.last = last

    def set_entries(self, scores: list[int], names: list[bytes], times: list[int], weights: list[float]) -> None:
        self.names, self.name_lengths = b"".join(names), get_lengths(names)
        self.weights = np.array(weights, np.float32)
        self.scores, self.times = np.array(scores, np.int64), np.array(times, np.int64)

    def accepts(self, score: int, name: bytes) -> bool:
        is_in_range = score >= self.key.lowest_score or name == self.key.own_name
        return is_in_range and (self.last is None or (score, name) <= self.last)

    def apply_edits(self, edits: dict[bytes, _Entry | None]) -> None:
        offsets = compute_offsets(self.name_lengths)
        names = Ids(self.names, offsets[:-1], offsets[1:]).tolist()
        stored = zip(self.scores.tolist(), names, self.times.tolist(), self.weights.tolist())
        entries = [entry for entry in stored if entry[1] not in edits]
        entries = sorted(entries + [entry for entry in edits.values() if entry and self.accepts(*entry[:2])])
        self.set_entries(*(map(list, zip(*entries)) if entries else ([], [], [], [])))


# By scope and set name: the pages that one chunk's views use.
type PageBindings = dict[tuple[int, bytes], _Page]


class PageCache:
    """Pages are kept current by replaying the log, so a call that is recomputed does not read them again."""

    def __init__(self, sync: Sync, header: GraphHeader) -> None:
        self._sync = sync
        self._header = header
        self._codec = get_codec(header.schema)
        self._pages: dict[PageKey, _Page] = {}
        self._position = sync.position  # the pages reflect every entry up to here

    def list_requests(
        self, misses: Records, own_nodes: Ints, get_ids: Callable[[Ints], list[bytes]]
    ) -> list[PageRequest]:
        """`own_nodes` has, for each of `misses`, its view's own node."""
        sides = misses["side"].astype(np.int64)
        set_names = self._codec.get_set_names(get_ids(misses["node"].astype(np.int64)), sides)
        own_names = [b""] * len(misses)
        if len(indices := np.flatnonzero((own_nodes != NO_NODE) & (own_nodes != misses["node"]))):
            opposite_sides = sides[indices] ^ ~np.array(self._header.schema.symmetric)[sides[indices] // 2]
            for index, name in zip(indices, self._codec.get_set_names(get_ids(own_nodes[indices]), opposite_sides)):
                own_names[index] = name
        fields = misses[["scope", "lowest_score", "highest_score", "depth"]].tolist()
        return [
            PageRequest(scope, PageKey(set_name, own_name, lowest_score, highest_score), depth)
            for set_name, own_name, (scope, lowest_score, highest_score, depth) in zip(set_names, own_names, fields)
        ]

    def read(self, requests: list[PageRequest], bindings: PageBindings) -> None:
        """Bind a page for each request. One that was bound already and did not suffice is read to a greater depth."""
        self._replay(self._sync.position.head)
        keys, depths = {}, dict[PageKey, int]()
        for scope, key, depth in requests:
            if bound := bindings.get((scope, key.set_name)):
                if key.lowest_score < bound.key.lowest_score:  # the clock has moved, and may move again
                    key = key._replace(lowest_score=-NO_SCORE)
                elif key.own_name == bound.key.own_name and key.highest_score <= bound.key.highest_score:
                    key, depth = bound.key, max(depth, _DEPTH_GROWTH * bound.depth)
            keys[scope, key.set_name] = key
            if key not in self._pages or self._pages[key].depth < depth:
                depths[key] = max(depths.get(key, 0), depth + SPARE_MEMBERS)
        for depth in set(depths.values()):
            self._read_pages([key for key in depths if depths[key] == depth], depth)
        bindings |= {binding: self._pages[key] for binding, key in keys.items() if key in self._pages}

    def build_tables(self, bindings: PageBindings, tier: GraphTier, head: Head) -> PageTables | Query:
        """Return the bound pages at the tier's version `head`, or else what the tier must read."""
        self._replay(head)
        for binding in [binding for binding, page in bindings.items() if page.key not in self._pages]:
            del bindings[binding]
        if not bindings:
            return NO_PAGES
        pages = [self._pages[page.key] for page in bindings.values()]
        set_names = [name for _, name in bindings]
        offsets = compute_offsets(np.concatenate([*(page.name_lengths for page in pages), get_lengths(set_names)]))
        text = b"".join([*(page.names for page in pages), *set_names])
        ids = self._codec.decode_names(Ids(text, offsets[:-1], offsets[1:]))[0]
        slots = tier.find(ids, ids.compute_hashes())
        entries = np.empty(len(slots) - len(pages), PAGE_ENTRY)
        entries["member"] = slots[: len(entries)]
        if len(unread := np.flatnonzero(entries["member"] <= 0)):
            return Query(features=list(set(ids.take(unread).tolist())))
        entries["score"] = np.concatenate([page.scores for page in pages])
        entries["time"] = np.concatenate([page.times for page in pages])
        entries["weight"] = np.concatenate([page.weights for page in pages])
        table = np.empty(len(pages), PAGE)
        bounds = compute_offsets(get_lengths([page.scores for page in pages]))
        table["start"], table["end"], table["is_read"] = bounds[:-1], bounds[1:], True
        _, own_names, table["lowest_score"], table["highest_score"] = zip(*(page.key for page in pages))
        table["has_own_edge"] = list(map(bool, own_names))
        table["is_complete"] = [page.last is None for page in pages]
        scopes = np.array([scope for scope, _ in bindings])
        keys, table = index_pages(table, scopes, slots[len(entries) :], self._codec.get_sides(set_names))
        return keys, table, entries

    def _read_pages(self, keys: list[PageKey], depth: int) -> None:
        own_edges = [key[:2] for key in keys if key.own_name]
        set_names, _, lowest_scores, _ = zip(*keys)
        _, reply, values = self._sync.read_with_edge_values(
            Query(samples=set_names, lowest_scores=lowest_scores, depth=depth, ends=own_edges), self._header
        )
        all_times, all_weights = values.times.tolist(), values.weights.tolist() or [1.0] * len(values.times)
        own_scores = iter(reply.ends)
        own_values = zip(all_times[len(reply.scores) :], all_weights[len(reply.scores) :])
        end = 0
        for key, names in zip(keys, reply.samples):
            start, end = end, end + len(names)
            scores, times, weights = reply.scores[start:end], all_times[start:end], all_weights[start:end]
            is_complete = len(names) < depth or scores[-1] > key.highest_score
            page = self._pages[key] = _Page(key, depth, None if is_complete else (scores[-1], names[-1]))
            if key.own_name and (score := next(own_scores)) is not None:
                time, weight = next(own_values)
                if key.own_name not in names and page.accepts(score, key.own_name):
                    index = bisect_left(range(len(names)), (score, key.own_name), key=lambda i: (scores[i], names[i]))
                    names = [*names[:index], key.own_name, *names[index:]]
                    scores.insert(index, score)
                    times.insert(index, time)
                    weights.insert(index, weight)
            page.set_entries(scores, names, times, weights)

    def _replay(self, head: Head) -> None:
        """Each page was read at some version since `_position`, so replaying those entries brings it to `head`."""
        if self._position.head == head:
            return
        entries = self._position.list_entries(self._position.head, head)
        if entries is None:
            self._pages.clear()
        for _, change in entries or ():
            self._apply(change)
        successors = self._position.iter_successors()
        self._position = next((each for each in successors if each.head == head), self._sync.position)

    def _apply(self, change: Change) -> None:
        names = change.ids
        removed = {names[index] for index in change.removed_nodes.tolist()}
        edits = defaultdict[bytes, dict[bytes, _Entry | None]](dict)
        for source, target in change.removed_edges.tolist():
            edits[names[source]][names[target]] = edits[names[target]][names[source]] = None
        for (source, target), scores, time, weight in zip(
            change.edges.tolist(), change.scores.reshape(-1, 2).tolist(), change.times.tolist(), change.weights.tolist()
        ):
            edits[names[target]][names[source]] = scores[0], names[source], time, weight
            edits[names[source]][names[target]] = scores[1], names[target], time, weight
        for key, page in list(self._pages.items()):
            if key.set_name in removed:
                del self._pages[key]
                continue
            own_edits: dict[bytes, _Entry | None] = {name: None for name in removed if name in page.names}
            own_edits |= edits.get(key.set_name, {})
            if any(name in page.names or (entry and page.accepts(*entry[:2])) for name, entry in own_edits.items()):
                page.apply_edits(own_edits)
