"""Reading only the neighbourhoods of chosen nodes out of a store: what their vectors depend on, and no more."""

from collections.abc import Callable, Sequence
from itertools import compress, islice
from typing import NamedTuple

import numpy as np

from sageserve_graph_store.codecs import get_codec
from sageserve_graph_store.half_edges import HalfEdgePage, to_half_edge_page
from sageserve_graph_store.schema import RelationDirection
from sageserve_graph_store.store import GraphReader, Query
from sageserve_graph_store.timestamps import NO_TIME
from sageserve_kernels.arrays import Flags, Floats, Hashes, Ints, compute_offsets, get_lengths
from sageserve_kernels.ids import Ids

_SETS_PER_READ = 2048
_MAX_HALF_EDGES_PER_READ = 2**17
_ROWS_PER_READ = 4096
# Sets are read deeper than their fanout, so that a sample stays full when held-out nodes are left out of it.
_DEPTH_FACTOR = 2
_BELOW_ANY_SCORE = -(2**62)

Visit = tuple[bytes, int]  # a node, and the time before which its edges are seen, or NO_TIME
Visibility = Callable[[Hashes], Flags]
SideFilter = Callable[[RelationDirection], bool]


class FoundEdges(NamedTuple):
    """Endpoints are rows. An edge that was reached from both endpoints occurs twice."""

    relations: Ints
    sources: Ints
    targets: Ints
    weights: Floats
    times: Ints


_NONE = np.empty(0, np.int64)
_NO_EDGES = FoundEdges(_NONE, _NONE, _NONE, np.empty(0, np.float32), _NONE)


class Neighborhoods:
    """A subgraph of the stored graph, which grows with each `add`."""

    def __init__(self, store: GraphReader, window_length: int = 0) -> None:
        """With a `window_length`, each added node also brings its history windows of that many members."""
        self._window_length = window_length
        self._store = store
        self._schema = store.read_header().schema
        self._codec = get_codec(self._schema)
        self.weighted = store.ensure_applied().weighted
        self.rows: dict[bytes, int] = {}
        self.values: list[bytes | None] = []  # each row's features or record; None if it was removed meanwhile
        self.value_bytes = self.edge_count = 0
        self.windowed_count = 0  # of the visits whose windows were read
        self._edges = [_NO_EDGES]
        self._nodes_with_keys = set[bytes]()  # the members of windows whose keys have been read

    def add(self, visits: Sequence[Visit], fanouts: Sequence[int], is_visible: Visibility) -> None:
        """Read the samples that a server would take for these nodes, at their times, among the visible nodes."""
        self._assign_rows([node for node, _ in visits])
        if self._window_length:
            self._add_windows(visits, max(fanouts), is_visible)
        # A row's own links are of its own time, and all else that it sees is earlier.
        own_links = [(node, time + 1) for node, time in visits if time != NO_TIME]
        first_hop = [(node, time - 1) for node, time in self._expand(own_links, max(fanouts), is_visible)]
        for hop in range(len(fanouts)):
            # A node is in its own sample at the later hops too, which may have larger fanouts.
            visits = self._expand(visits, max(fanouts[hop:]), is_visible) + (first_hop if hop == 0 else [])
        if self._window_length:
            self._drop_repeated_edges()
        unread = list(islice(reversed(self.rows), len(self.rows) - len(self.values)))[::-1]
        for start in range(0, len(unread), _ROWS_PER_READ):
            values = self._store.read(Query(features=unread[start : start + _ROWS_PER_READ])).features
            self.values += values
            self.value_bytes += sum(map(len, filter(None, values)))

    def sample_neighbors(self, nodes: list[bytes], rng: np.random.Generator, is_visible: Visibility) -> list[bytes]:
        """In a dense graph, return one uniformly sampled visible neighbour of each node that has any."""
        page, positions = self._read_samples(nodes, (), fanout=8, is_visible=is_visible)
        order = rng.permutation(len(positions))
        return [page.neighbors[index] for index in order[np.unique(positions[order], return_index=True)[1]].tolist()]

    def edges(self) -> FoundEdges:
        return FoundEdges(*map(np.concatenate, zip(*self._edges)))

    def _add_windows(self, visits: Sequence[Visit], keys_per_side: int, is_visible: Visibility) -> None:
        """Read the timed samples of the visits and of the nodes that their keys name, and those members' keys."""
        relations = self._schema.relations
        self.windowed_count += len(visits)

        def is_key(side: RelationDirection) -> bool:
            return bool(relations[side.relation].key_column) and side.number % 2 == 1

        own_keys = [(node, time if time == NO_TIME else time + 1) for node, time in visits]
        targets = self._expand(own_keys, keys_per_side, is_visible, is_key)
        anchors = [*visits, *((node, time if time == NO_TIME else time - 1) for node, time in targets)]
        # One more, since a window leaves out the node that it is for.
        members = self._expand(
            anchors, self._window_length + 1, is_visible, lambda side: relations[side.relation].timed
        )
        unread = dict.fromkeys(node for node, _ in members if node not in self._nodes_with_keys)
        self._nodes_with_keys.update(unread)
        self._expand([(node, NO_TIME) for node in unread], keys_per_side, is_visible, is_key)

    def _drop_repeated_edges(self) -> None:
        """The windows of one key overlap, and their edges must count only once against a memory budget."""
        edges = self.edges()
        codes = (edges.relations * len(self.rows) + edges.sources) * len(self.rows) + edges.targets
        first_indices = np.unique(codes, return_index=True)[1]
        self._edges = [FoundEdges._make(column[first_indices] for column in edges)]
        self.edge_count = len(first_indices)

    def _expand(
        self, visits: Sequence[Visit], fanout: int, is_visible: Visibility, has_side: SideFilter = lambda _: True
    ) -> list[Visit]:
        """Record the edges of the visits' samples, on the sides that `has_side` selects, and return their members."""
        visits = list(dict.fromkeys(visits))
        members = list[Visit]()
        page_size = max(1, min(_SETS_PER_READ, _MAX_HALF_EDGES_PER_READ // (_DEPTH_FACTOR * fanout)))
        for start in range(0, len(visits), page_size):
            names, times, lowest_scores = self._list_sets(visits[start : start + page_size], has_side)
            if names:
                page, positions = self._read_samples(names, lowest_scores, fanout, is_visible)
                members += zip(self._record_edges(page), np.array(times, np.int64)[positions].tolist())
        return members

    def _list_sets(self, visits: Sequence[Visit], has_side: SideFilter) -> tuple[list[bytes], list[int], list[int]]:
        """The names of the sets that these visits draw from, with each one's time and the score at which it begins."""
        schema = self._schema
        if len(schema.kinds) == 1 and len(self._codec.sides_by_kind[0]) == 1 and not schema.timed:
            return self._codec.list_set_names(node for node, _ in visits), [time for _, time in visits], []
        sets = [
            (node, side.number, time, schema.relations[side.relation].timed and time != NO_TIME)
            for node, time in visits
            for side in schema.sides_by_kind[schema.get_kind(node)]
            if side.sampled and has_side(side)
        ]
        names = self._codec.get_set_names([each[0] for each in sets], np.array([each[1] for each in sets], np.int64))
        # A timed edge's score is its time, negated.
        lowest_scores = [1 - time if is_timed else _BELOW_ANY_SCORE for _, _, time, is_timed in sets]
        return names, [each[2] for each in sets], lowest_scores

    def _read_samples(
        self, names: list[bytes], lowest_scores: Sequence[int], fanout: int, is_visible: Visibility
    ) -> tuple[HalfEdgePage, Ints]:
        """Return the first `fanout` visible half-edges of each set, and for each the index of its set."""
        with_scores = self.weighted or self._schema.timed
        reply = self._store.read(
            Query(samples=names, depth=_DEPTH_FACTOR * fanout, lowest_scores=lowest_scores, with_scores=with_scores)
        )
        page = to_half_edge_page(names, reply)
        lengths = get_lengths(reply.samples)
        positions = np.arange(len(names)).repeat(lengths)
        visible = is_visible(Ids.from_list(page.neighbors).compute_hashes())
        visible_before = compute_offsets(visible)
        ranks = visible_before[:-1] - visible_before[compute_offsets(lengths)[positions]]
        is_selected = visible & (ranks < fanout)
        owners, members = (list(compress(column, is_selected.tolist())) for column in (page.owners, page.neighbors))
        return HalfEdgePage(owners, members, list(compress(page.scores, is_selected.tolist()))), positions[is_selected]

    def _record_edges(self, page: HalfEdgePage) -> list[bytes]:
        """Returns the ids of the members."""
        codec, count = self._codec, len(page.owners)
        sides = codec.get_sides(page.owners)
        weights, times = np.ones(count, np.float32), np.full(count, NO_TIME)
        if page.scores:
            weights, times = codec.read_edge_values(self._store.read, page, self.weighted)
        owners, members = codec.get_node_ids(page.owners), codec.get_node_ids(page.neighbors)
        owner_rows, member_rows = self._assign_rows(owners), self._assign_rows(members)
        at_source = sides % 2 == 1
        sources, targets = np.where(at_source, [owner_rows, member_rows], [member_rows, owner_rows])
        self._edges.append(FoundEdges(sides // 2, sources, targets, weights, times))
        self.edge_count += count
        return members

    def _assign_rows(self, nodes: list[bytes]) -> Ints:
        rows = self.rows
        return np.array([rows.setdefault(node, len(rows)) for node in nodes], np.int64)
