"""What every codec provides. A store holds rows of bytes and named adjacency sets, and knows nothing of a schema."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from typing import TYPE_CHECKING

import numpy as np

from sageserve_graph_store.change_log import Change
from sageserve_graph_store.half_edges import HalfEdgePage
from sageserve_graph_store.schema import RelationDirection, Schema
from sageserve_graph_store.store import GraphReader, Pair, Query, Reply
from sageserve_kernels.arrays import Floats, Ints
from sageserve_kernels.ids import Ids

if TYPE_CHECKING:
    from sageserve_graph_store.resolver.resolve import Delta


class StorageCodec(ABC):
    """A set's name is also the name of its owner as a member of the sets at the other ends of its edges."""

    # For each kind, the sides on which the store has a set in sampling order. A side's place is its adjacency index.
    sides_by_kind: tuple[tuple[RelationDirection, ...], ...]

    def __init__(self, schema: Schema) -> None:
        self.schema = schema

    def get_half_edge_names(self, edges: list[tuple[int, bytes, bytes]]) -> list[Pair]:
        """Return, for each (relation, source, target), its set at the target and the source's name as a member."""
        if not edges:
            return []
        relations, sources, targets = zip(*edges)
        sides = [*(2 * relation for relation in relations), *map(self.schema.get_source_side, relations)]
        names = self.get_set_names([*targets, *sources], np.array(sides))
        return list(zip(names, names[len(edges) :]))

    @abstractmethod
    def get_set_names(self, ids: list[bytes], sides: np.ndarray) -> list[bytes]: ...

    @abstractmethod
    def get_member_names(self, ids: list[bytes], set_names: list[bytes], counts: Ints) -> list[bytes]:
        """Return the names of these nodes as members. Set i has the next `counts[i]` of them."""

    @abstractmethod
    def list_set_names(self, ids: Iterable[bytes]) -> list[bytes]:
        """Return the names of all these nodes' sets, in the order of `sides_by_kind`."""

    @abstractmethod
    def get_node_ids(self, names: Sequence[bytes]) -> list[bytes]:
        """A name may also be a node's id already."""

    @abstractmethod
    def get_sides(self, names: Sequence[bytes]) -> Ints: ...

    @abstractmethod
    def decode_names(self, names: Ids) -> tuple[Ids, Ints]:
        """Return the node ids, and each set's adjacency index, or -1 for a name that is no set of edges."""

    @abstractmethod
    def read_edge_values(
        self, read: Callable[[Query], Reply], page: HalfEdgePage, is_weighted: bool
    ) -> tuple[Floats, Ints]:
        """Return the weight and the time of each half-edge. That may take another read."""

    @abstractmethod
    def find_neighbors(self, store: GraphReader, node: bytes, candidates: list[bytes], before: int) -> set[bytes]:
        """Return the candidates that have an edge with the node, in any relation and either direction.

        A timed edge counts only if it is earlier than `before`, which may be END_OF_TIME.
        """

    @abstractmethod
    def is_valid_row(self, row: bytes | None) -> bool: ...

    @abstractmethod
    def encode_change(self, delta: Delta) -> Change:
        """`delta` has only the shared scope."""
