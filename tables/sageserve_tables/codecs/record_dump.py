"""The dump of a graph of records: the encoded records, and the edges by relation index."""

from collections.abc import Callable, Collection, Iterator
from itertools import islice
from typing import Any

import pyarrow as pa

from sageserve_graph_store.change_log import Entry
from sageserve_graph_store.edits import Link
from sageserve_graph_store.net_changes import NetChanges
from sageserve_graph_store.reader import read_links
from sageserve_graph_store.set_names import is_weight_entry, strip_tag
from sageserve_graph_store.store import SCAN_PAGE, GraphStore, Query
from sageserve_tables.codecs.dump_layout import read_id_column, to_batches

RECORDS_FILE, LINKS_FILE = "records.parquet", "links.parquet"
_RECORDS = pa.schema([("id", pa.string()), ("record", pa.binary())])
_LINKS = pa.schema(
    [
        ("relation", pa.int64()),
        ("source", pa.string()),
        ("target", pa.string()),
        ("weight", pa.float32()),
        ("time", pa.int64()),
    ]
)


class _RecordChanges(NetChanges):
    def __init__(self, store: GraphStore) -> None:
        super().__init__(store)
        self.records: dict[bytes, bytes] = {}
        self.links: dict[tuple[int, bytes, bytes], tuple[int, Link | None]] = {}

    def has_node_change(self, node: bytes) -> bool:
        return node in self.records or node in self._removed_at

    def has_link_change(self, key: tuple[int, bytes, bytes]) -> bool:
        return key in self.links or key[1] in self._removed_at or key[2] in self._removed_at

    def list_upserted_links(self) -> list[Link]:
        return [
            link
            for sequence, link in self.links.values()
            if link and all(self._removed_at.get(end, 0) <= sequence for end in link[1:3])
        ]

    def _take(self, entry: Entry) -> None:
        change = entry.change
        sequence = entry.head.sequence
        for node in change.removed_nodes.tolist():
            self._removed_at[change.ids[node]] = sequence
            self.records.pop(change.ids[node], None)
        self.records.update(zip(map(change.ids.__getitem__, change.nodes.tolist()), change.list_rows()))
        removals = ((edge, None) for edge in change.removed_edges.tolist())
        for ends, value in [
            *removals,
            *zip(change.edges.tolist(), zip(change.weights.tolist(), change.times.tolist())),
        ]:
            source, target = (change.ids[end] for end in ends)
            if not is_weight_entry(source):
                # A symmetric edge has one side at both endpoints, and its source is the lower id.
                endpoints = [strip_tag(source), strip_tag(target)]
                first, second = sorted(endpoints) if source[1] == target[1] else endpoints
                key = target[1] // 2, first, second
                self.links[key] = sequence, value and Link(*key, *value)
        self.head = entry.head


class RecordDumpLayout:
    node_file = RECORDS_FILE
    edge_file = LINKS_FILE
    node_schema = _RECORDS
    edge_schema = _LINKS

    def __init__(self, store: GraphStore) -> None:
        self._store = store
        self.changes = _RecordChanges(store)
        self._schema = store.read_header().schema

    @property
    def metadata(self) -> dict[str, Any]:
        clock = {"clock": self.changes.head.clock_state} if self._schema.timed else {}
        return {"schema": self._schema.to_json(), **clock}

    def read_nodes(self, ids: list[bytes]) -> Iterator[tuple[list[bytes], pa.RecordBatch]]:
        rows = [(node, record) for node, record in zip(ids, self._store.read(Query(features=ids)).features) if record]
        for batch in to_batches(rows, _RECORDS):
            yield [node for node, _ in rows], batch

    def read_edges(self, ids: Collection[bytes], progress: Callable[[int], object]) -> Iterator[pa.RecordBatch]:
        remaining = iter(ids)
        while page := list(islice(remaining, SCAN_PAGE)):
            for links in read_links(self._store, self._schema, page):
                yield from to_batches([link for link in links if link.source in ids], _LINKS)
            progress(len(page))
            self.changes.follow()  # a page that has no edges yields no batch

    def drop_changed_edges(self, batch: pa.RecordBatch) -> pa.RecordBatch:
        keys = zip(batch["relation"].to_pylist(), read_id_column(batch, "source"), read_id_column(batch, "target"))
        return batch.filter([not self.changes.has_link_change(key) for key in keys])

    def list_upserted_nodes(self) -> list[pa.RecordBatch]:
        return to_batches(self.changes.records.items(), _RECORDS)

    def list_upserted_edges(self) -> list[pa.RecordBatch]:
        return to_batches(self.changes.list_upserted_links(), _LINKS)
