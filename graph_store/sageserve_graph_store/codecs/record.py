"""Records of raw cells, and an adjacency set for each node and side.

An edge is stored as an undirected edge between two tagged ids, which any store can hold. A tag is eight bytes before
an id: a marker, a side, and the first 48 bits of the id's hash. So equal scores, as of edges with one time, are in
order of hash. A score gives back the weight or the time, not both, so a timed edge whose weight is not 1 also has a
*weight entry*: the same edge under another marker, whose score is the weight's bits. Those are not counted as edges.
"""

from collections.abc import Callable, Iterable, Sequence
from itertools import compress
from typing import TYPE_CHECKING

import numpy as np

from sageserve_graph_store import sampling_priority
from sageserve_graph_store.change_log import Change
from sageserve_graph_store.codecs.base import StorageCodec
from sageserve_graph_store.codecs.delta_layout import lay_out_delta
from sageserve_graph_store.half_edges import HalfEdgePage
from sageserve_graph_store.schema import Schema
from sageserve_graph_store.set_names import EDGE_MARKER, WEIGHT_MARKER, strip_tag
from sageserve_graph_store.store import GraphReader, Query, Reply
from sageserve_graph_store.timestamps import END_OF_TIME, NO_TIME
from sageserve_kernels.arrays import Floats, Hashes, Ints
from sageserve_kernels.ids import TAG_BYTES, Ids
from sageserve_kernels.jit import kernel

if TYPE_CHECKING:
    from sageserve_graph_store.resolver.resolve import Delta

_UNIT_WEIGHT_BITS = int(np.float32(1).view(np.int32))
_NO_FEATURES = np.empty((0, 0), np.float32)


class RecordCodec(StorageCodec):
    def __init__(self, schema: Schema) -> None:
        super().__init__(schema)
        self.sides_by_kind = schema.sides_by_kind
        self._is_timed = np.array([relation.timed for relation in schema.relations], np.bool_)
        self._is_asymmetric = ~np.array(schema.symmetric, np.bool_)
        pairs = [(schema.get_source_side(relation), 2 * relation) for relation in range(len(schema.relations))]
        self._tags = np.array(pairs, np.int64).reshape(-1, 2) + (EDGE_MARKER << 8)
        self._adjacency_indices = np.full(2**16, -1)  # by the first two bytes of a tag
        for sides in schema.sides_by_kind:
            self._adjacency_indices[[EDGE_MARKER << 8 | side.number for side in sides]] = range(len(sides))

    def get_set_names(self, ids: list[bytes], sides: np.ndarray) -> list[bytes]:
        prefixes = _create_tags(Ids.from_list(ids).compute_hashes(), sides + (EDGE_MARKER << 8))
        return list(map(bytes.__add__, prefixes, ids, strict=True))

    def get_member_names(self, ids: list[bytes], set_names: list[bytes], counts: Ints) -> list[bytes]:
        sides = self.get_sides(set_names).repeat(counts)
        return self.get_set_names(ids, sides ^ self._is_asymmetric[sides // 2])

    def list_set_names(self, ids: Iterable[bytes]) -> list[bytes]:
        pairs = [
            (node, side.number)
            for node in ids
            if (kind := self.schema.find_kind(node)) >= 0
            for side in self.sides_by_kind[kind]
        ]
        return self.get_set_names([node for node, _ in pairs], np.array([side for _, side in pairs])) if pairs else []

    def get_node_ids(self, names: Sequence[bytes]) -> list[bytes]:
        return list(map(strip_tag, names))

    def get_sides(self, names: Sequence[bytes]) -> Ints:
        return np.array([name[1] for name in names], np.int64)

    def decode_names(self, names: Ids) -> tuple[Ids, Ints]:
        ids, tags = names.strip_tags()
        return ids, self._adjacency_indices[tags]

    def read_edge_values(
        self, read: Callable[[Query], Reply], page: HalfEdgePage, is_weighted: bool
    ) -> tuple[Floats, Ints]:
        scores = np.array(page.scores, np.int64)
        weights = np.ones(len(scores), np.float32)
        if not len(scores):
            return weights, scores
        owners, members = page.compute_hashes()
        is_timed = self._is_timed[self.get_sides(page.owners) // 2]
        if is_weighted:
            weights[~is_timed] = sampling_priority.decode_weights(
                owners[~is_timed], members[~is_timed], scores[~is_timed]
            )
        if is_weighted and is_timed.any():
            pairs = compress(zip(page.owners, page.neighbors), is_timed)
            bits = read(
                Query(ends=[(_to_weight_entry(owner), _to_weight_entry(member)) for owner, member in pairs])
            ).ends
            weights[is_timed] = np.array([each or _UNIT_WEIGHT_BITS for each in bits], np.int32).view(np.float32)
        at_time_zero = sampling_priority.compute_edge_scores(
            owners, members, weights, np.zeros_like(scores), self.schema.half_life
        )
        return weights, np.where(is_timed, at_time_zero - scores, NO_TIME)

    def find_neighbors(self, store: GraphReader, node: bytes, candidates: list[bytes], before: int) -> set[bytes]:
        schema = self.schema
        pairs = [
            (side.number, other)
            for side in self.sides_by_kind[schema.get_kind(node)]
            for other in candidates
            if schema.find_kind(other) == side.neighbor
        ]
        sides, others = np.array([side for side, _ in pairs], np.int64), [other for _, other in pairs]
        owners = self.get_set_names([node] * len(pairs), sides)
        members = self.get_set_names(others, sides ^ self._is_asymmetric[sides // 2])
        scores = store.read(Query(ends=list(zip(owners, members)))).ends
        edges = [edge for edge in zip(owners, members, scores) if edge[2] is not None]
        if edges and before != END_OF_TIME:
            page = HalfEdgePage(*map(list, zip(*edges)))
            edges = list(compress(edges, self.read_edge_values(store.read, page, bool(schema.half_life))[1] < before))
        return {strip_tag(member) for _, member, _ in edges}

    def is_valid_row(self, row: bytes | None) -> bool:
        return bool(row)

    def encode_change(self, delta: Delta) -> Change:
        layout = lay_out_delta(delta, self._tags)
        ids = delta.ids.take(layout.nodes).tolist()
        hashes = delta.hashes[layout.nodes]
        tags = _create_tags(hashes, layout.tags)
        names = [tag + node if tag[0] else node for tag, node in zip(tags, ids)]
        removed_nodes = layout.removed_nodes
        if len(removed_nodes):
            sets = self.list_set_names(ids[index] for index in removed_nodes.tolist())
            sets += [_to_weight_entry(name) for name in sets if self._is_timed[name[1] // 2]]
            indices = {name: index for index, name in enumerate(names)}
            removed_sets = [indices.setdefault(name, len(indices)) for name in sets]
            names, removed_nodes = list(indices), np.append(removed_nodes, np.array(removed_sets, np.int64))
        records = Ids(delta.text.tobytes(), layout.starts, layout.ends).tolist()
        return Change(
            ids=names,
            removed_nodes=removed_nodes,
            removed_edges=layout.removed_edges,
            nodes=layout.written_nodes,
            created=layout.created,
            features=_NO_FEATURES,
            edges=layout.edges,
            weights=layout.weights,
            records=np.frombuffer(b"".join(records), np.uint8),
            record_lengths=layout.ends - layout.starts,
            times=layout.times,
            scores=_compute_scores(
                hashes, layout.tags, layout.edges, layout.weights, layout.times, self.schema.half_life
            ),
        )


def _create_tags(hashes: Hashes, first_bytes: Ints) -> list[bytes]:
    """`first_bytes` are each tag's marker and side, as one number."""
    words = hashes >> np.uint64(16) | first_bytes.astype(np.uint64) << np.uint64(48)
    return list(words.astype(">u8").view(f"V{TAG_BYTES}").tolist())


@kernel
def _compute_scores(hashes: Hashes, tags: Ints, edges: Ints, weights: Floats, times: Ints, half_life: int) -> Ints:
    """Return two scores for each row of (source, target) in `edges`, the target's first."""
    scores = np.empty(2 * len(edges), np.int64)
    for index in range(len(edges)):
        for end in range(2):
            owner, member = edges[index, 1 - end], edges[index, end]
            if tags[owner] >> 8 == WEIGHT_MARKER:
                scores[2 * index + end] = np.float32(weights[index]).view(np.int32)
            else:
                scores[2 * index + end] = sampling_priority.compute_edge_score(
                    hashes[owner], hashes[member], weights[index], times[index], half_life
                )
    return scores


def _to_weight_entry(name: bytes) -> bytes:
    return bytes([WEIGHT_MARKER]) + name[1:]
