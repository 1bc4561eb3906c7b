"""Keeping the graph tier at one version of a changing graph: following the log, and fetching cache misses.

Every process that shares the tier reads the log itself. The first to see an entry applies it.
"""

import logging
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from statistics import fmean

import numpy as np

from sageserve_engine.cache.budget import GraphShape
from sageserve_engine.cache.graph_tier import GraphTier, get_layout
from sageserve_engine.cache.positions import Position
from sageserve_engine.cache.reply_page import Page
from sageserve_engine.cache.samples import NO_EDGE_VALUES, EdgeValues
from sageserve_graph_store.change_log import Change, Entry, Head
from sageserve_graph_store.codecs import get_codec
from sageserve_graph_store.half_edges import to_half_edge_page
from sageserve_graph_store.header import GraphHeader
from sageserve_graph_store.store import GraphReader, Query, Reply

# Page sizes, for which installing a page locks the tier for a millisecond or two.
_FEATURE_BYTES_PER_PAGE = 2**21
_TYPICAL_RECORD_BYTES = 1024
_IDS_PER_PAGE = 4096
_SAMPLES_PER_PAGE = 1024
_APPEND_TIMEOUT_SECONDS = 0.005
_LOGGER = logging.getLogger("sageserve")


class Sync:
    def __init__(self, store: GraphReader, tier: GraphTier) -> None:
        self._store = store
        self._tier = tier
        self.store_reads = 0
        self._chain_lock = threading.RLock()  # for the chain of positions
        self._current_at = time.monotonic()
        self.position = self._applied = Position(store.ensure_applied())
        self.header = store.read_header()
        with tier.locks.lock_shared():
            tier.set_header(self.header)
        self._follow_log()

    @property
    def seconds_since_sync(self) -> float:
        return time.monotonic() - self._current_at

    def get_usable_head(self) -> Head | None:
        """Return the tier's version, under its lock, or None if the process must synchronize first."""
        head = self._tier.head
        return head if head and head.graph_uid == self.header.uid else None

    def is_current_since(self, since: float) -> bool:
        return self._current_at > since

    def synchronize(self, since: float) -> None:
        """Brings the tier to a version that was the newest at some `time.monotonic()` after `since`."""
        if self._current_at <= since:
            with self._chain_lock:
                if self._current_at <= since:
                    self._follow_log()

    def append_entry(self, entry: Entry) -> None:
        """Apply an entry that this process has committed. If that cannot be done now, it is read from the log later."""
        if not self._chain_lock.acquire(timeout=_APPEND_TIMEOUT_SECONDS):
            return
        try:
            if entry.previous == self.position.head and entry.head.graph_uid == self.header.uid:
                self._append(Position(entry.head, entry.change))
                with self._tier.locks.lock_writers():
                    self._apply_chain()
        finally:
            self._chain_lock.release()

    @contextmanager
    def pin_version(self) -> Iterator[None]:
        """In the block, only this thread moves the tier to another version, and `position` is the tier's."""
        with self._chain_lock, self._tier.locks.lock_writers():
            self._sync_tier()
            yield

    def fetch(self, query: Query, header: GraphHeader) -> None:
        """Reads ids, features or samples into the tier."""
        sizes = {
            "exists": _IDS_PER_PAGE,
            "features": min(
                _IDS_PER_PAGE, 1 + _FEATURE_BYTES_PER_PAGE // (4 * self.header.feature_width or _TYPICAL_RECORD_BYTES)
            ),
            "samples": _SAMPLES_PER_PAGE,
        }
        page_count = max(-(-len(getattr(query, name)) // size) for name, size in sizes.items())
        for page in range(page_count):
            parts = {name: getattr(query, name)[page * size : (page + 1) * size] for name, size in sizes.items()}
            self.fetch_page(replace(query, **parts), header, pin_earlier_pages=page > 0)

    def fetch_page(self, query: Query, header: GraphHeader, pin_earlier_pages: bool = False) -> None:
        """`header` is that of the graph for which the query was made."""
        base, reply, values = self.read_with_edge_values(query, header)
        page = Page(query, reply, get_codec(header.schema), values)
        with self.pin_version():
            head = self.position.head
            entries = base.list_entries(base.head, head)
            if entries is None or head.graph_uid != header.uid or head.weighted != base.head.weighted:
                return  # the caller's next attempt fetches it again
            with self._tier.begin_change(head):
                if not pin_earlier_pages:
                    self._tier.advance_tick()
                page.install(self._tier)
                # Each value is from some version since `base`, so replaying those entries brings it to `head`.
                self._apply(entries)

    def read(self, query: Query) -> tuple[Position, Reply]:
        """The reply reflects the position's version, and perhaps some of those that now follow it."""
        return self.read_with_edge_values(query, None)[:2]

    def read_with_edge_values(self, query: Query, header: GraphHeader | None) -> tuple[Position, Reply, EdgeValues]:
        """As `read`. In a graph with times, also return the values of the samples' half-edges and the stored `ends`."""
        base = self.position
        with self._store.pin_master():
            self._store.ensure_applied(base.head)
            reply = self._store.read(replace(query, with_scores=self._has_scores(base.head)))
            values = self._read_edge_values(query, reply, header, base.head.weighted) if header else NO_EDGE_VALUES
            with self._chain_lock:
                self._follow_log()
        self.store_reads += len(query.exists) + len(query.features) + len(query.samples)
        return base, reply, values

    def _read_edge_values(self, query: Query, reply: Reply, header: GraphHeader, is_weighted: bool) -> EdgeValues:
        if not header.schema.timed:
            return NO_EDGE_VALUES
        ends = [(*pair, score) for pair, score in zip(query.ends, reply.ends) if score is not None]
        if not (header.schema.half_life or is_weighted):
            return EdgeValues(-np.array([*reply.scores, *(end[2] for end in ends)], np.int64))
        page = to_half_edge_page(list(query.samples), reply)
        page = page._replace(scores=list(page.scores))
        for owner, neighbor, score in ends:
            page.owners.append(owner)
            page.neighbors.append(neighbor)
            page.scores.append(score)
        weights, times = get_codec(header.schema).read_edge_values(self._store.read, page, is_weighted)
        return EdgeValues(times, weights)

    def _has_scores(self, head: Head) -> bool:
        """Whether scores must be read, because the ids' hashes do not determine them."""
        return head.weighted or self.header.schema.timed

    def _follow_log(self) -> None:
        started_at = time.monotonic()
        self._read_log()
        if self._tier.is_at(self.position.head):
            self._applied = self.position
        else:
            with self._tier.locks.lock_writers():
                self._sync_tier()
        self._current_at = started_at

    def _read_log(self) -> None:
        """Extends the chain to the newest version."""
        goal = None
        while True:
            newest, entries = self._store.log_after(self.position.head.sequence)
            goal = goal or newest
            for entry in entries:
                if entry.previous == self.position.head:
                    # A schema change brings a new uid, which counts as a gap in the log.
                    same_graph = entry.head.graph_uid == entry.previous.graph_uid
                    self._append(Position(entry.head, entry.change if same_graph else None))
            if self.position.head != (entries[-1].head if entries else newest):
                # The log was trimmed past this process, or the graph was restored, replaced or repaired.
                self._append(Position(newest))
            elif entries and self.position.head.sequence < goal.sequence:
                continue
            if self._has_current_header():
                return

    def _has_current_header(self) -> bool:
        if self.header.uid != self.position.head.graph_uid:
            header = self._store.read_header()
            with self._tier.locks.lock_shared():
                self.header = header
                self._tier.set_header(header)
        return self.header.uid == self.position.head.graph_uid

    def _sync_tier(self) -> None:
        """Bring the tier to `position`. The caller holds the writers' lock."""
        if self._apply_chain():
            return
        self._read_log()  # another process may have seen later entries
        if self._apply_chain():
            return
        tier_head = self._tier.head
        if tier_head and tier_head.graph_uid == self.header.uid:
            # The log may still reach from the tier's version, where it does not from this process's.
            self._append(Position(tier_head))
            self._read_log()
            if self._apply_chain():
                return
        self._reset_tier(tier_head)

    def _apply_chain(self) -> bool:
        """Returns False if the chain does not lead from the tier's version to `position`."""
        tier_head, head = self._tier.head, self.position.head
        entries = self._applied.list_entries(tier_head, head) if tier_head else None
        if entries is None:
            return False
        for entry in entries:
            with self._tier.begin_change(entry[0]):
                self._apply([entry])
        self._applied = self.position
        return True

    def _apply(self, entries: list[tuple[Head, Change]]) -> None:
        for head, change in entries:
            self._tier.apply(change, head.sequence, self.header.directed)

    def _reset_tier(self, tier_head: Head | None) -> None:
        head = self.position.head
        sample_ids = next(self._store.scan(), None) or [b"typical id"]
        width, relation_count = get_layout(self.header)
        shape = GraphShape(
            head.node_count, self._store.count_half_edges(), width, fmean(map(len, sample_ids)), relation_count
        )
        if self._has_scores(head):
            schema = self.header.schema
            shape = shape._replace(member_words=(5 if schema.half_life else 3) + (schema.timed and head.weighted))
        if not self.header.schema.is_dense:
            records = self._store.read(Query(features=sample_ids)).features
            shape = shape._replace(record_bytes=fmean(len(record or b"") for record in records))
        if tier_head and tier_head.graph_uid == head.graph_uid:
            self._report_break(tier_head, head)
        with self._tier.begin_change(head):
            self._tier.reset(shape)
        self._applied = self.position

    def _report_break(self, tier_head: Head, newest: Head) -> None:
        _, entries = self._store.log_after(tier_head.sequence - 1)
        is_sequence_reused = any(
            entry.head.sequence == tier_head.sequence and entry.head != tier_head for entry in entries[:1]
        )
        versions = {"from_version": tier_head.version, "to_version": newest.version}
        if newest.sequence <= tier_head.sequence or is_sequence_reused:
            lost = max(1, tier_head.sequence - newest.sequence)
            _LOGGER.warning("store_went_back", extra={"fields": versions | {"versions_lost_at_least": lost}})
        else:
            _LOGGER.warning("cache_dropped", extra={"fields": versions})

    def _append(self, position: Position) -> None:
        self.position.next = position
        self.position = position
