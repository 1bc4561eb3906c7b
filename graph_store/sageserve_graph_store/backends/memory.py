"""`GraphStore` in process memory, used to evaluate a data set through the serving engine."""

import threading
from bisect import bisect_left
from collections import OrderedDict, deque
from collections.abc import Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, field
from itertools import islice, zip_longest

from sageserve_graph_store.backends.memory_graph import NO_ARRAYS, GraphArrays, MemoryGraph
from sageserve_graph_store.bulk_load import BulkLoadBatch
from sageserve_graph_store.change_log import RECEIPT_BYTES, Entry, Head, Retention
from sageserve_graph_store.header import GraphHeader
from sageserve_graph_store.store import (
    LOG_PAGE,
    NO_PRECONDITION,
    SCAN_PAGE,
    Pair,
    Precondition,
    Query,
    Reply,
    create_missing_graph_error,
    create_superseded_error,
)


@dataclass
class _Contents:
    header: GraphHeader
    head: Head
    graph: MemoryGraph
    recorded_half_edge_count: int
    log: deque[tuple[Entry, int]] = field(default_factory=deque)  # each with its size in bytes
    log_bytes: int = 0
    receipts: OrderedDict[bytes, bytes] = field(default_factory=OrderedDict)
    receipt_count: int = 0  # a long receipt counts as several
    unfinished_loads: set[str] = field(default_factory=set)
    loaded: bool = False


class MemoryStore:
    location = "memory"

    def __init__(self, retention: Retention = Retention()) -> None:  # noqa: B008
        self._retention = retention
        self._lock = threading.RLock()
        self._stored: _Contents | None = None
        self._replacement: MemoryStore | None = None

    @classmethod
    def from_arrays(cls, header: GraphHeader, arrays: GraphArrays) -> MemoryStore:
        store = cls()
        graph = MemoryGraph(arrays, header.directed)
        head = Head.create_first(header.uid).create_next(len(arrays.ids), weighted=len(arrays.adjacency.weights) > 0)
        store._stored = _Contents(header, head, graph, graph.half_edge_count)
        return store

    def create(self, header: GraphHeader) -> GraphHeader:
        with self._lock:
            if self._stored is None:
                self._stored = _Contents(
                    header, Head.create_first(header.uid), MemoryGraph(NO_ARRAYS, header.directed), 0
                )
            return self._stored.header

    def drop(self) -> None:
        self._stored = None

    @contextmanager
    def build_replacement(self, header: GraphHeader, over: Head | None = None) -> Iterator[MemoryStore]:
        staged = self._replacement = MemoryStore(self._retention)
        staged.create(header)
        yield staged
        with self._lock:
            if self._replacement is not staged or (over and self._contents.head != over):
                raise create_superseded_error()
            self._stored = staged._contents
            self._replacement = None

    def fill(self, batches: Iterable[BulkLoadBatch]) -> None:
        contents = self._contents
        contents.head = contents.head.create_next(0)
        for batch in batches:
            contents.head = batch.update_head(contents.head)
            contents.graph.upsert(batch)
        contents.recorded_half_edge_count = contents.graph.half_edge_count

    def begin_load(self, name: str) -> None:
        self._contents.unfinished_loads.add(name)

    def finish_load(self, name: str) -> None:
        self._contents.unfinished_loads.discard(name)
        self._contents.loaded = True

    def list_unfinished_loads(self) -> list[str]:
        return sorted(self._contents.unfinished_loads)

    def has_finished_load(self) -> bool:
        return self._contents.loaded

    def read_header(self) -> GraphHeader:
        return self._contents.header

    def ensure_applied(self, known: Head | None = None, verify: bool = False) -> Head:
        return self._contents.head

    def count_half_edges(self) -> int:
        return self._contents.recorded_half_edge_count

    def log_after(self, sequence: int) -> tuple[Head, list[Entry]]:
        with self._lock:
            head, log = self._contents.head, self._contents.log
            newest_first = list(islice(reversed(log), max(0, head.sequence - sequence)))
            return head, [entry for entry, _ in reversed(newest_first[-LOG_PAGE:])]

    def read(self, query: Query) -> Reply:
        with self._lock:
            graph = self._contents.graph
            reply = Reply(
                exists=[node in graph.nodes for node in query.exists],
                features=list(map(graph.get_features, query.features)),
                degrees=list(map(graph.get_degree, query.degrees)),
                ends=[graph.get_score(*(edge[::-1] if query.outgoing else edge)) for edge in query.ends],
                receipts=list(map(self._contents.receipts.get, query.receipts)),
            )
            for node, min_score in zip_longest(query.samples, query.lowest_scores):
                first = query.skip + (
                    0 if min_score is None else bisect_left(graph.get_scores(node, slice(None)), min_score)
                )
                ranks = slice(first, first + query.depth)
                reply.samples.append(
                    graph.get_dependents(node)[ranks] if query.outgoing else graph.get_neighbors(node, ranks)
                )
                if query.with_scores:
                    reply.scores += [0] * len(reply.samples[-1]) if query.outgoing else graph.get_scores(node, ranks)
            return reply

    def scan(self) -> Iterator[list[bytes]]:
        with self._lock:
            ids = list(self._contents.graph.nodes)
        return (ids[start : start + SCAN_PAGE] for start in range(0, len(ids), SCAN_PAGE))

    def commit(
        self,
        entry: Entry,
        receipts: dict[bytes, bytes],
        header: GraphHeader | None = None,
        precondition: Precondition = NO_PRECONDITION,
    ) -> bool:
        with self._lock:
            contents = self._contents
            if contents.head != entry.previous or not precondition.holds_in(self):
                return False
            count_before = contents.graph.half_edge_count
            contents.graph.apply(entry.change)
            contents.recorded_half_edge_count += contents.graph.half_edge_count - count_before
            contents.head = entry.head
            contents.header = header or contents.header
            self._append_log_entry(entry)
            self._store_receipts(receipts)
            return True

    def delete_log(self, last: Head) -> None:
        with self._lock:
            contents = self._contents
            same_graph = contents.head.graph_uid == last.graph_uid
            while same_graph and contents.log and contents.log[0][0].head.sequence <= last.sequence:
                contents.log_bytes -= contents.log.popleft()[1]

    def erase_deleted_data(self) -> None:
        self._replacement = None

    def list_graph_names(self) -> list[str]:
        return ["default"] if self._stored else []

    @contextmanager
    def acquire_write_lease(self) -> Iterator[None]:
        with self._lock:
            yield

    def open_head_probe(self) -> None:
        return None

    def pin_master(self) -> AbstractContextManager[None]:
        return nullcontext()

    def require_durability(self) -> AbstractContextManager[None]:
        return nullcontext()

    def begin_repair(self) -> str | None:
        self._lock.acquire()
        return None

    def discard_ends(self, ends: Sequence[Pair], outgoing: bool) -> None:
        with self._lock:
            for edge in ends:
                node, neighbor = edge[::-1] if outgoing else edge
                self._contents.graph.set_half_edge(node, neighbor, None)

    def finish_repair(self) -> None:
        contents = self._contents
        contents.head = contents.head.create_next(len(contents.graph.nodes))
        contents.recorded_half_edge_count = contents.graph.half_edge_count
        contents.log.clear()
        contents.log_bytes = 0
        self._lock.release()

    def close(self) -> None:
        """Do nothing. The graph lives as long as this object."""

    @property
    def _contents(self) -> _Contents:
        if self._stored is None:
            raise create_missing_graph_error("default", self.location)
        return self._stored

    def _append_log_entry(self, entry: Entry) -> None:
        contents, retention = self._contents, self._retention
        size = len(entry.change.encode())
        contents.log.append((entry, size))
        contents.log_bytes += size
        while len(contents.log) > retention.log_entries or (
            contents.log_bytes > retention.log_bytes and len(contents.log) > 1
        ):
            contents.log_bytes -= contents.log.popleft()[1]

    def _store_receipts(self, receipts: dict[bytes, bytes]) -> None:
        contents = self._contents
        for request_id, receipt in receipts.items():
            contents.receipts[request_id] = receipt
            contents.receipt_count += 1 + len(receipt) // RECEIPT_BYTES
        while contents.receipt_count > self._retention.request_ids:
            _, evicted = contents.receipts.popitem(last=False)
            contents.receipt_count -= 1 + len(evicted) // RECEIPT_BYTES
