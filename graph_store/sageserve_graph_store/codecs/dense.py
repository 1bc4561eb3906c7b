"""Dense rows of float32 features, and one adjacency set for each node, named by its id.

In a directed graph the store also keeps an outgoing set, in order of id. Equal scores are in order of id.
"""

from collections.abc import Callable, Iterable, Sequence
from typing import TYPE_CHECKING

import numpy as np

from sageserve_graph_store import sampling_priority
from sageserve_graph_store.change_log import Change
from sageserve_graph_store.codecs.base import StorageCodec
from sageserve_graph_store.codecs.delta_layout import lay_out_delta
from sageserve_graph_store.half_edges import HalfEdgePage
from sageserve_graph_store.schema import Schema
from sageserve_graph_store.store import GraphReader, Pair, Query, Reply
from sageserve_graph_store.timestamps import NO_TIME
from sageserve_kernels.arrays import Floats, Ints
from sageserve_kernels.ids import Ids

if TYPE_CHECKING:
    from sageserve_graph_store.resolver.resolve import Delta


class DenseCodec(StorageCodec):
    def __init__(self, schema: Schema) -> None:
        super().__init__(schema)
        self.sides_by_kind = (schema.sides[:1],)
        self._sides = np.zeros((1, 2), np.int64)

    def get_half_edge_names(self, edges: list[tuple[int, bytes, bytes]]) -> list[Pair]:
        return [(target, source) for _, source, target in edges]

    def get_set_names(self, ids: list[bytes], sides: np.ndarray) -> list[bytes]:
        return ids

    def get_member_names(self, ids: list[bytes], set_names: list[bytes], counts: Ints) -> list[bytes]:
        return ids

    def list_set_names(self, ids: Iterable[bytes]) -> list[bytes]:
        return list(ids)

    def get_node_ids(self, names: Sequence[bytes]) -> list[bytes]:
        return list(names)

    def get_sides(self, names: Sequence[bytes]) -> Ints:
        return np.zeros(len(names), np.int64)

    def decode_names(self, names: Ids) -> tuple[Ids, Ints]:
        return names, np.zeros(len(names.starts), np.int64)

    def read_edge_values(
        self, read: Callable[[Query], Reply], page: HalfEdgePage, is_weighted: bool
    ) -> tuple[Floats, Ints]:
        times = np.full(len(page.owners), NO_TIME)
        if not is_weighted:
            return np.ones(len(times), np.float32), times
        return sampling_priority.decode_weights(*page.compute_hashes(), np.array(page.scores, np.int64)), times

    def find_neighbors(self, store: GraphReader, node: bytes, candidates: list[bytes], before: int) -> set[bytes]:
        pairs = [(node, other) for other in candidates]
        directions = {False, self.schema.relations[0].directed}
        replies = [store.read(Query(ends=pairs, outgoing=outgoing)).ends for outgoing in directions]
        return {other for scores in replies for other, score in zip(candidates, scores) if score is not None}

    def is_valid_row(self, row: bytes | None) -> bool:
        return len(row or b"") == 4 * self.schema.kinds[0].columns[0].width

    def encode_change(self, delta: Delta) -> Change:
        layout = lay_out_delta(delta, self._sides)
        return Change(
            ids=delta.ids.take(layout.nodes).tolist(),
            removed_nodes=layout.removed_nodes,
            removed_edges=layout.removed_edges,
            nodes=layout.written_nodes,
            created=layout.created,
            features=delta.features[layout.starts],
            edges=layout.edges,
            weights=layout.weights,
        )
