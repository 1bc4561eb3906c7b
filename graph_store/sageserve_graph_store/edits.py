"""Rows and links that have been validated against a schema."""

from abc import abstractmethod
from collections.abc import Collection, Iterable, Mapping, Sequence
from itertools import chain, repeat
from typing import NamedTuple

from sageserve_graph_store.mutation_types import ADD_WEIGHT
from sageserve_graph_store.timestamps import NO_TIME
from sageserve_kernels.arrays import Bytes, Ints, Records
from sageserve_kernels.ids import Ids


class Link(NamedTuple):
    relation: int
    source: bytes
    target: bytes
    weight: float | None = None
    time: int | None = None


def create_links(
    relations: Iterable[int], sources: Iterable[bytes], targets: Iterable[bytes], weights: Iterable[float | None]
) -> list[Link]:
    """Return links with no times. This bypasses the constructor of `Link`, which is a Python call for each."""
    return list(map(tuple.__new__, repeat(Link), zip(relations, sources, targets, weights, repeat(None))))


class Row(NamedTuple):
    id: bytes
    kind: int
    columns: Collection[int] | None = None  # those that it sets or clears; None if it only names a node
    cells: bytes = b""  # packed as in a record, or a dense row's float32 values
    time: int | None = None
    keys: Mapping[int, Sequence[bytes]] = {}  # by relation: all that a key column now links it to
    links: Sequence[Link] = ()  # including those of its keys


class EncodedRows(NamedTuple):
    """Parts of a mutation's arrays of the same names."""

    ids: Ids
    rows: Records
    links: Records
    fields: Ints
    cells: Bytes


class RowBatch(Sequence[Row]):
    """Rows that are held in arrays. Indexing or iterating creates a `Row` for each, which its methods avoid."""

    @abstractmethod
    def count_links(self) -> int: ...

    @abstractmethod
    def take(self, indices: Ints) -> RowBatch: ...

    @abstractmethod
    def encode(self, first_indices: tuple[int, int, int, int], is_private: bool) -> EncodedRows:
        """`first_indices` are the numbers of names, links, fields and cell bytes that precede these in the mutation."""


class Edits(NamedTuple):
    """Removals apply first, then rows, then links."""

    rows: Sequence[Row] = ()
    links: Sequence[Link] = ()
    remove_nodes: Sequence[bytes] = ()
    remove_links: Sequence[Link] = ()
    remove_node_times: Sequence[int | None] = ()  # empty, or one for each of `remove_nodes`
    # If set, an edge is removed only if it is older, and a node only if no retained edge needs it either.
    expire_before: int | None = None
    clock: int = NO_TIME  # moves the graph's clock up to this, even if it is in the future
    all_new: bool = False  # promises that none of its edges is stored, which saves reading them
    accumulation: int = ADD_WEIGHT

    def list_links(self) -> list[Link]:
        """Return the rows' links, and then `links`."""
        return [*chain.from_iterable(row.links for row in self.rows), *self.links]

    @property
    def size(self) -> int:
        rows = self.rows
        row_link_count = rows.count_links() if isinstance(rows, RowBatch) else sum(len(row.links) for row in rows)
        return len(self.rows) + row_link_count + len(self.links) + len(self.remove_nodes) + len(self.remove_links)
