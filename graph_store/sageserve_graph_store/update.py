"""An update as a caller sends it, and its result."""

import hashlib
import json
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

from sageserve.errors import InvalidInputError, quote
from sageserve.limits import Limits
from sageserve_graph_store.batch_parser import parse_row_batch
from sageserve_graph_store.batches import NO_NODES, EdgeBatch, NodeBatch
from sageserve_graph_store.change_log import HASHED_KEY
from sageserve_graph_store.counts import Counts
from sageserve_graph_store.edits import Edits, RowBatch
from sageserve_graph_store.header import GraphHeader
from sageserve_graph_store.row_parser import get_parser
from sageserve_graph_store.schema import Schema
from sageserve_graph_store.validation import check_edges, check_ids


@dataclass(frozen=True, eq=False)
class Update:
    upsert_nodes: NodeBatch = NO_NODES
    upsert_edges: EdgeBatch = EdgeBatch()  # noqa: RUF009
    remove_node_ids: Sequence[bytes] = ()
    remove_edges: EdgeBatch = EdgeBatch()  # noqa: RUF009
    skip_unknown: bool = False
    request_id: bytes = b""
    fingerprint: str = ""  # of the content, to detect a request id that is reused for another update
    counted: bool = True  # counting costs a read for each edge, which a load does without
    edits: Edits | None = None  # in place of the first four, where they already fit the graph's schema
    remove_node_times: Sequence[str] = ()  # empty, or one for each of `remove_node_ids`
    # The result of the last `parse`, to which an `UpdateResult`'s indices refer, and the graph's uid and the limits.
    _parsed: list[tuple[Edits, str, Limits]] = field(default_factory=list, init=False, repr=False)

    @cached_property
    def result_key(self) -> bytes:
        """The key of its stored result. A hash, since a request id often holds a node id, which may be erased."""
        return HASHED_KEY + hashlib.sha256(self.request_id).digest()[:16] if self.request_id else b""

    @cached_property
    def node_ids(self) -> list[bytes]:
        return self.upsert_nodes.ids.tolist() if self.upsert_nodes.size else []

    @property
    def size(self) -> int:
        if self.edits:
            return self.edits.size
        lists = (self.upsert_edges.sources, self.remove_node_ids, self.remove_edges.sources)
        return self.upsert_nodes.size + len(self.upsert_nodes.neighbors.starts) + sum(map(len, lists))

    def parse(self, header: GraphHeader, limits: Limits) -> Edits:
        """Refuse what is wrong whatever the graph holds."""
        if not (self._parsed and self._parsed[0][1:] == (header.uid, limits)):
            self._parsed[:] = [(self.edits or self._parse_batches(header, limits), header.uid, limits)]
        return self._parsed[0][0]

    def get_link_endpoints(self, indices: Sequence[int]) -> list[tuple[bytes, bytes]]:
        """Return the sources and targets of the links that a result lists."""
        links = self._parsed[0][0].list_links() if indices else []
        return [links[index][1:3] for index in indices]

    def _parse_batches(self, header: GraphHeader, limits: Limits) -> Edits:
        if not (size := self.size):
            raise InvalidInputError("The update is empty. Give nodes or edges to upsert or remove.")
        limits.enforce("max_update_items", size, "The update has {} nodes and edges")
        limits.enforce("max_id_bytes", len(self.request_id), "The request_id has {} bytes")
        check_edges(self.upsert_edges, "upsert_edges", limits)
        check_ids(self.remove_node_ids, "remove_node_ids[{}]", limits)
        check_edges(self.remove_edges, "remove_edges", limits)
        if len(self.remove_node_times) not in (0, len(self.remove_node_ids)):
            raise InvalidInputError(
                f"The update has {len(self.remove_node_times):,} remove_node_times for "
                f"{len(self.remove_node_ids):,} remove_node_ids. Give one for each, or none."
            )
        for node in self.remove_node_ids:
            header.schema.get_kind(node)
        parser = get_parser(header)
        edits = Edits(
            parse_row_batch(header, self.upsert_nodes, "upsert_nodes", limits) if self.upsert_nodes.size else (),
            parser.parse_links(self.upsert_edges, "upsert_edges") if self.upsert_edges.sources else (),
            self.remove_node_ids,
            parser.parse_links(self.remove_edges, "remove_edges") if self.remove_edges.sources else (),
            [
                parser.parse_time(time, f"remove_node_times[{index}]")
                for index, time in enumerate(self.remove_node_times)
            ],
        )
        if header.schema.kinds[0].name:
            _require_whole_ids(header.schema, edits)
        if edits.rows:  # whose keys add links
            limits.enforce("max_update_items", edits.size, "The update has {} nodes and edges")
        return edits


class UpdateResult(NamedTuple):
    version: str
    # What `skip_unknown` left out, as indices into the update's nodes, and into all its links.
    skipped_nodes: Sequence[int] = ()
    skipped_links: Sequence[int] = ()
    counts: Counts = Counts()

    def encode(self, fingerprint: str) -> bytes:
        # JSON, which `json.dumps` takes several times as long to write.
        details = str([[*self.skipped_nodes], [*self.skipped_links], [*self.counts]]).replace(" ", "")
        return f"{fingerprint} {self.version} {details}".encode()

    @classmethod
    def decode(cls, stored: bytes) -> tuple[str, UpdateResult]:
        fingerprint, version, details = stored.decode().split(" ")
        result = cls(version, *json.loads(details or "[]"))
        return fingerprint, result._replace(counts=Counts(*result.counts))


def _require_whole_ids(schema: Schema, edits: Edits) -> None:
    """A kind's prefix alone stands for a node with no id yet, which can be embedded but not stored."""
    prefixes = {kind.prefix.encode() for kind in schema.kinds}
    if isinstance(edits.rows, RowBatch):  # whose ids are whole
        edits = edits._replace(rows=())
    endpoints = (node for link in edits.list_links() for node in link[1:3])
    for node in prefixes.intersection([*(row.id for row in edits.rows), *endpoints]):
        raise InvalidInputError(f"The id {quote(node)} has nothing after its kind.")
