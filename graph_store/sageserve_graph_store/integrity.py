"""Verifying a stored graph's invariants, and repairing it."""

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field

from sageserve.errors import DataLossError, UnavailableError, quote
from sageserve.limits import Limits
from sageserve_graph_store.change_log import Head
from sageserve_graph_store.codecs import get_codec
from sageserve_graph_store.half_edges import read_half_edges
from sageserve_graph_store.set_names import strip_tag
from sageserve_graph_store.snapshot import read_at_one_version, scan_distinct_ids
from sageserve_graph_store.store import GraphStore, Pair, Query, Reply
from sageserve_graph_store.update import Update
from sageserve_graph_store.writer import GraphWriter

_MAX_EXAMPLES = 10
_REMOVALS_PER_UPDATE = 1000


@dataclass
class Report:
    nodes: int = 0
    edges: int = 0
    counts_checked: bool = False  # they can be compared only if nothing was written meanwhile
    problems: Counter[str] = field(default_factory=Counter)
    examples: list[str] = field(default_factory=list)
    gone: list[str] = field(default_factory=list)  # what a repair could not restore, a sentence each

    def add(self, kind: str, example: str) -> None:
        self.problems[kind] += 1
        if len(self.examples) < _MAX_EXAMPLES:
            self.examples.append(example)


def check_graph(store: GraphStore, repair: bool = False, progress: Callable[[int], object] = lambda _: None) -> Report:
    """A repair restores what the log still holds, and drops edges and nodes that remain incomplete."""
    check = _Check(store, repair)
    report = check.report
    head = check.read_consistent_head()
    if head is None and not repair:
        return report
    check.list_unfinished_loads()
    if repair and (unrestored := store.begin_repair()):
        report.gone.append(unrestored)
    if repair and head:
        head = store.ensure_applied()  # updates may have committed before the repair blocked them
    recorded_nodes = (head or store.log_after(0)[0]).node_count
    recorded_ends = store.count_half_edges()

    for ids in scan_distinct_ids(store):
        check.check_page(ids)
        progress(len(ids))

    report.counts_checked = head is not None and (repair or store.ensure_applied() == head)
    if report.counts_checked and (recorded_nodes, recorded_ends) != (report.nodes, check.end_count):
        recorded = f"{recorded_nodes:,} nodes and {recorded_ends:,} edge ends"
        report.add("wrong_counts", f"The store records {recorded}, and holds {report.nodes:,} and {check.end_count:,}.")
    if repair:
        check.finish_repair(recorded_nodes)
    report.edges = check.end_count // (1 if store.read_header().directed else 2)
    return report


class _Check:
    def __init__(self, store: GraphStore, repair: bool) -> None:
        self._store = store
        self._repair = repair
        self._header = store.read_header()
        self._codec = get_codec(self._header.schema)
        self._broken_nodes: list[bytes] = []
        self.report = Report()
        self.end_count = 0

    def read_consistent_head(self) -> Head | None:
        """The newest version, unless a shard and the log disagree."""
        # An interrupted repair leaves the store unavailable until another repair runs.
        damage = (DataLossError, UnavailableError) if self._repair else (DataLossError,)
        try:
            return self._store.ensure_applied(verify=True)
        except damage as error:
            self.report.add("lost_writes", str(error))
            return None

    def list_unfinished_loads(self) -> None:
        for name in self._store.list_unfinished_loads():
            self.report.add("unfinished_load", f"The load of {name} is running, or stopped part-way. Run it again.")
            if self._repair:
                self.report.gone.append(f"Part of {name} was never loaded.")
                self._store.finish_load(name)

    def check_page(self, ids: list[bytes]) -> None:
        self.report.nodes += len(ids)
        self._check_features(ids)
        self._check_half_edges(get_codec(self._header.schema).list_set_names(ids), outgoing=False)
        if self._header.directed:
            self._check_half_edges(ids, outgoing=True)

    def finish_repair(self, recorded_nodes: int) -> None:
        store, report = self._store, self.report
        store.finish_repair()
        writer = GraphWriter(store, Limits(max_id_bytes=2**30))
        for start in range(0, len(self._broken_nodes), _REMOVALS_PER_UPDATE):
            writer.write(Update(remove_node_ids=self._broken_nodes[start : start + _REMOVALS_PER_UPDATE]))
        report.nodes -= len(self._broken_nodes)
        self.end_count = store.count_half_edges()
        if report.nodes < recorded_nodes:
            report.gone.append(f"{recorded_nodes - report.nodes:,} of {recorded_nodes:,} nodes are gone.")
        if dropped := report.problems["dangling_id"] + report.problems["missing_other_end"]:
            report.gone.append(f"Edges that had lost an end, and were dropped: {dropped:,}.")

    def _check_features(self, ids: list[bytes]) -> None:
        is_valid = self._codec.is_valid_row

        rows = self._store.read(Query(features=ids)).features
        if suspects := [node for node, row in zip(ids, rows) if not is_valid(row)]:
            reply = self._read_again(Query(exists=suspects, features=suspects), suspects)
            for node, exists, row in zip(suspects, reply.exists, reply.features):
                if exists and not is_valid(row):
                    self._broken_nodes.append(node)
                    self.report.add("bad_features", f"{quote(node)} has no features, or the wrong number.")

    def _check_half_edges(self, ids: list[bytes], outgoing: bool) -> None:
        mirror_outgoing = self._header.directed and not outgoing
        broken: list[Pair] = []
        for page in read_half_edges(self._store, ids, outgoing):
            if not outgoing:
                self.end_count += len(page.owners)
            mirrors = list(zip(page.neighbors, page.owners))
            neighbors = list(map(strip_tag, page.neighbors))
            reply = self._store.read(Query(exists=neighbors, ends=mirrors, outgoing=mirror_outgoing))
            for (neighbor, owner), exists, score in zip(mirrors, reply.exists, reply.ends):
                if exists and score is not None:
                    continue
                if problem := self._diagnose_half_edge(owner, neighbor, outgoing, mirror_outgoing):
                    listing = f"{quote(strip_tag(owner))} lists {quote(strip_tag(neighbor))}"
                    self.report.add(problem, f"{listing}: {problem.replace('_', ' ')}.")
                    broken.append((owner, neighbor))
        if self._repair and broken:
            self._store.discard_ends(broken, outgoing)

    def _diagnose_half_edge(self, owner: bytes, neighbor: bytes, outgoing: bool, mirror_outgoing: bool) -> str | None:
        """Read the half-edge, its mirror and the half-edge again, so that a concurrent write is not reported."""
        both = [owner, neighbor]
        own = Query(ends=[(owner, neighbor)], outgoing=outgoing)
        if self._read_again(own, both).ends[0] is None:
            return None
        mirror = self._read_again(
            Query(exists=[strip_tag(neighbor)], ends=[(neighbor, owner)], outgoing=mirror_outgoing), both
        )
        if mirror.exists[0] and mirror.ends[0] is not None:
            return None
        if self._read_again(own, both).ends[0] is None:
            return None
        return "missing_other_end" if mirror.exists[0] else "dangling_id"

    def _read_again(self, query: Query, about: list[bytes]) -> Reply:
        """Read at one version, since a write in progress can look like damage. None runs during a repair."""
        if self._repair:
            return self._store.read(query)
        return read_at_one_version(self._store, query, set(about))[1]
