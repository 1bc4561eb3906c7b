"""Removing expired nodes and edges, through the log and in small steps.

Each removal is validated again as it commits, so any number of servers may expire at once, beside other writers.
"""

import time
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import batched

from sageserve.errors import PreconditionError
from sageserve.limits import Limits
from sageserve_graph_store import records
from sageserve_graph_store.codecs import get_codec
from sageserve_graph_store.edits import Edits, Link
from sageserve_graph_store.reader import read_links
from sageserve_graph_store.schema import Schema
from sageserve_graph_store.store import GraphStore, Query
from sageserve_graph_store.timestamps import NO_TIME, SECOND, parse_duration
from sageserve_graph_store.update import Update
from sageserve_graph_store.writer import GraphWriter

_REMOVALS_PER_STEP = 256


@dataclass
class ExpiryPlan:
    """What one pass would remove. An event is a timed node, or a timed edge that does not come from a key."""

    cutoff: int
    event_count: int = 0
    nodes: set[bytes] = field(default_factory=set)
    links: list[Link] = field(default_factory=list)

    @property
    def expired_count(self) -> int:
        return len(self.nodes) + len(self.links)

    @property
    def removes_majority(self) -> bool:
        return 2 * self.expired_count > self.event_count


class Expiry:
    def __init__(self, store: GraphStore, keep: str) -> None:
        """`keep` is a length of time, such as 90d, or a number of steps of a counter."""
        self._store = store
        self._keep = keep
        self._writer = GraphWriter(store, Limits(max_id_bytes=2**30))
        self.get_period()

    def get_period(self) -> int:
        """Return `keep` in microseconds. It is parsed against the current schema, since a graph can be replaced."""
        return parse_duration(self._keep, "keep", self._get_schema().counted_time)

    def advance_clock(self) -> None:
        """Bring the graph's clock up to now, so that an event sent with no time is not expired on arrival."""
        now = int(time.time() * SECOND)
        if not self._get_schema().counted_time and self._store.ensure_applied().clock < now - self.get_period() // 100:
            self._write(Edits(clock=now))

    def compute_cutoff(self) -> int:
        """Dates expire by the system clock, and counters by the graph's."""
        counted = self._get_schema().counted_time
        return (self._store.ensure_applied().clock if counted else int(time.time() * SECOND)) - self.get_period()

    def fill_plan(self, plan: ExpiryPlan) -> Iterator[None]:
        """Scan the graph once, and yield after each page. Nothing is written."""
        schema = self._get_schema()
        is_timed = [kind.timed for kind in schema.kinds]
        retained = set[bytes]()
        references = defaultdict[bytes, list[bytes]](list)  # from an old row to the timed rows that its keys name
        for page in self._store.scan():
            timed_nodes = [node for node in page if is_timed[schema.get_kind(node)]]
            rows = zip(timed_nodes, self._store.read(Query(features=timed_nodes)).features)
            old_nodes = {node for node, record in rows if record and records.decode_time(record) < plan.cutoff}
            plan.nodes |= old_nodes
            plan.event_count += len(timed_nodes)
            # Each edge is read at its target.
            for link in (link for links in read_links(self._store, schema, page) for link in links):
                if link.time is None or link.time == NO_TIME:
                    continue
                is_key = bool(schema.relations[link.relation].key_column)
                plan.event_count += not is_key
                if link.time >= plan.cutoff:
                    if link.target in old_nodes:
                        retained.add(link.target)
                    if not is_key and is_timed[schema.get_kind(link.source)]:
                        retained.add(link.source)
                elif not is_key:  # a key's link is removed only with one of its ends
                    plan.links.append(link)
                elif link.target in old_nodes and link.relation in schema.acyclic_key_relations:
                    references[link.source].append(link.target)
            yield
        while retained:
            plan.nodes.discard(node := retained.pop())
            retained.update(references.pop(node, ()))

    def execute_plan(self, plan: ExpiryPlan) -> Iterator[int]:
        """Yield the number of nodes and edges that each step has removed."""
        schema = self._get_schema()
        for links in batched(plan.links, _REMOVALS_PER_STEP, strict=False):
            yield self._write(Edits(remove_links=links, expire_before=plan.cutoff))
        # A row goes before the rows that its keys name, since it would retain them.
        for kind in sorted(schema.kinds, key=lambda kind: -len(schema.referenced_kinds[kind.name] | {kind.name})):
            prefix = kind.prefix.encode()
            yield from self._remove_nodes([node for node in plan.nodes if node.startswith(prefix)], plan.cutoff)
        if schema.featureless_kinds:
            for page in self._store.scan():
                yield from self._remove_nodes(self._find_isolated_nodes(schema, page), plan.cutoff)
                yield 0

    def _get_schema(self) -> Schema:
        schema = self._store.read_header().schema
        if not schema.timed:
            raise PreconditionError("`keep` needs a graph with times, and this one has none.")
        return schema

    def _find_isolated_nodes(self, schema: Schema, page: list[bytes]) -> list[bytes]:
        """Return the nodes of featureless kinds that have no edges."""
        is_featureless = [kind.name in schema.featureless_kinds for kind in schema.kinds]
        nodes = [node for node in page if is_featureless[schema.get_kind(node)]]
        codec = get_codec(schema)
        names = codec.list_set_names(nodes)
        degrees = self._store.read(Query(degrees=names)).degrees
        linked = {node for node, degree in zip(codec.get_node_ids(names), degrees) if degree}
        return [node for node in nodes if node not in linked]

    def _remove_nodes(self, nodes: list[bytes], cutoff: int) -> Iterator[int]:
        for step in batched(nodes, _REMOVALS_PER_STEP, strict=False):
            yield self._write(Edits(remove_nodes=step, expire_before=cutoff))

    def _write(self, edits: Edits) -> int:
        counts = self._writer.write(Update(edits=edits)).counts
        return counts.nodes_removed + counts.edges_removed
