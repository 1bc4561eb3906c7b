"""What the resolver knows of the stored graph, for one mutation."""

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from sageserve_graph_store.change_log import Change
from sageserve_graph_store.codecs.base import StorageCodec
from sageserve_graph_store.half_edges import HalfEdgePage, to_half_edge_page
from sageserve_graph_store.resolver.workspace import NO_RECORD, READ_EDGE, READ_RECORD, READ_SIDE
from sageserve_graph_store.store import Pair, Query, Reply
from sageserve_graph_store.timestamps import NO_TIME
from sageserve_kernels.arrays import Bytes, Flags, Floats, Ints, Records, compute_offsets, get_lengths
from sageserve_kernels.ids import Ids

if TYPE_CHECKING:
    from sageserve_graph_store.resolver.resolve import Delta

_MAX_SIDE_LENGTH = 100_000  # of the edges that are read on one side of a node


class ReadRequests(NamedTuple):
    rows: np.ndarray  # as `Workspace.requests`
    # The result if all of `rows` are edges and none of those is stored, except that it may also remove them.
    provisional: Delta


STORED_EDGE = np.dtype(
    [("source", "i8"), ("target", "i8"), ("relation", "i8"), ("time", "i8"), ("weight", "f4"), ("exists", "?")],
    align=True,
)


class StoredArrays(NamedTuple):
    records: Ints  # rows of (node, start, end) in `text`
    text: Bytes
    edges: Records  # of STORED_EDGE
    sides: Ints  # rows of (node, side), all of whose edges are in `edges`


NO_STORED_ARRAYS = StoredArrays(
    np.empty((0, 3), np.int64), np.empty(0, np.uint8), np.empty(0, STORED_EDGE), np.empty((0, 2), np.int64)
)


class StoredState:
    """Its user sets `exists`. Reading a node's edges appends its neighbours to `ids`."""

    def __init__(self, ids: Ids) -> None:
        self.arrays = NO_STORED_ARRAYS
        self.exists: Flags
        self._set_ids(ids)

    @property
    def is_empty(self) -> bool:
        return self.arrays is NO_STORED_ARRAYS

    def list_ids(self, names: np.ndarray) -> list[bytes]:
        return self.ids.take(names).tolist()

    def list_half_edge_names(self, requests: np.ndarray, codec: StorageCodec) -> list[Pair]:
        """Return the half-edges that the READ_EDGE `requests` ask for."""
        ids = self.ids.tolist() if len(requests) else []
        return codec.get_half_edge_names(
            [(relation, ids[source], ids[target]) for _, source, target, relation in requests.tolist()]
        )

    def read(
        self,
        requests: np.ndarray,
        codec: StorageCodec,
        read: Callable[[Query], Reply],
        is_weighted: bool,
        exists: Sequence[bytes] = (),
        receipts: Sequence[bytes] = (),
    ) -> Reply:
        """Make the reads in one round trip with `exists` and `receipts`, or in two for the weights of timed edges."""
        records, sides, edges = (requests[requests[:, 0] == each] for each in (READ_RECORD, READ_SIDE, READ_EDGE))
        set_names = codec.get_set_names(self.list_ids(sides[:, 1]), sides[:, 2].astype(np.int64)) if len(sides) else []
        pairs = self.list_half_edge_names(edges, codec)
        features = self.list_ids(records[:, 1]) if len(records) else []
        reply = read(
            Query(
                exists,
                features,
                samples=set_names,
                depth=_MAX_SIDE_LENGTH,
                with_scores=True,
                ends=pairs,
                receipts=receipts,
            )
        )
        if len(records):
            self._add_records(records[:, 1].astype(np.int64), reply.features)
        if len(edges):
            known = _create_edges(edges[:, 1:], np.float32(1), NO_TIME, exists=False)
            if present := [index for index, score in enumerate(reply.ends) if score is not None]:
                page = HalfEdgePage(*map(list, zip(*[(*pairs[index], reply.ends[index]) for index in present])))
                known[present] = _create_edges(edges[present, 1:], *codec.read_edge_values(read, page, is_weighted))
            self._add_edges(known)
        if len(sides):
            page = to_half_edge_page(set_names, reply)
            keys = self._add_sides(sides[:, 1:3].tolist(), reply.samples, codec.get_node_ids(page.neighbors))
            values = codec.read_edge_values(read, page, is_weighted)
            self._add_edges(_create_edges(np.array(keys, np.int64).reshape(-1, 3), *values))
        return reply

    def discard_changed(self, changes: Sequence[Change] | None) -> None:
        """Discard what these entries of the log may have changed, or with None everything."""
        if changes is None:
            self.arrays = NO_STORED_ARRAYS
        if not changes or self.is_empty:
            return
        records, text, edges, sides = self.arrays
        hashes = self.hashes
        removed = np.concatenate([change.hashes[change.removed_nodes] for change in changes])
        written = np.concatenate([removed, *(change.hashes[change.nodes] for change in changes)])
        pairs = np.concatenate(
            [change.hashes[each] for change in changes for each in (change.edges, change.removed_edges)]
        )
        sources, targets = hashes[edges["source"]], hashes[edges["target"]]
        is_stale = np.isin(sources + targets, pairs.sum(axis=1)) | np.isin(sources, removed) | np.isin(targets, removed)
        stale_owners = np.concatenate([pairs.ravel(), removed, sources[is_stale], targets[is_stale]])
        self.arrays = StoredArrays(
            records[~np.isin(hashes[records[:, 0]], written)],
            text,
            edges[~is_stale],
            sides[~np.isin(hashes[sides[:, 0]], stale_owners)],
        )

    def _set_ids(self, ids: Ids) -> None:
        self.ids = ids
        self.hashes = ids.compute_hashes()
        self.canonical = ids.find_first_occurrences(self.hashes)

    def _add_edges(self, added: Records) -> None:
        edges = self.arrays.edges
        self.arrays = self.arrays._replace(edges=np.append(edges, added) if len(edges) else added)

    def _add_records(self, names: Ints, records: Sequence[bytes | None]) -> None:
        """A node that has none was removed meanwhile, or was only guessed to exist."""
        lengths = get_lengths([record or b"" for record in records])
        offsets = len(self.arrays.text) + compute_offsets(lengths)
        spans = np.stack([names, np.where(lengths, offsets[:-1], NO_RECORD), offsets[1:]], axis=1)
        self.arrays = self.arrays._replace(
            records=np.concatenate([self.arrays.records, spans]),
            text=np.concatenate([self.arrays.text, np.frombuffer(b"".join(filter(None, records)), np.uint8)]),
        )

    def _add_sides(
        self, sides: list[list[int]], samples: list[list[bytes]], neighbor_ids: list[bytes]
    ) -> list[list[int]]:
        """Return the (source, target, relation) of each of the sides' edges."""
        first = len(self.hashes)
        self._set_ids(self.ids.concatenate(Ids.from_list(neighbor_ids)))
        self.exists = np.append(self.exists, np.ones(len(neighbor_ids), np.bool_))
        self.arrays = self.arrays._replace(sides=np.concatenate([self.arrays.sides, sides]))
        owners = (side for side, sample in zip(sides, samples) for _ in sample)
        return [
            [owner, neighbor, side // 2] if side % 2 else [neighbor, owner, side // 2]
            for (owner, side), neighbor in zip(owners, self.canonical[first:].tolist())
        ]


def _create_edges(keys: np.ndarray, weights: Floats | np.float32, times: Ints | int, exists: bool = True) -> Records:
    """Return records of STORED_EDGE. `keys` has rows of (source, target, relation)."""
    edges = np.empty(len(keys), STORED_EDGE)
    edges["source"], edges["target"], edges["relation"] = keys.T
    edges["time"], edges["weight"], edges["exists"] = times, weights, exists
    return edges
