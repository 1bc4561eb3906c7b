"""Paging through adjacency sets. A half-edge is one member of one set, with its score."""

from collections.abc import Iterator
from itertools import accumulate, chain
from typing import NamedTuple

from sageserve_graph_store.store import GraphReader, Query, Reply
from sageserve_kernels.arrays import Hashes
from sageserve_kernels.ids import Ids

_FIRST_PAGE = 2000  # of a node's neighbours
_LATER_PAGE = 20_000
_PAGE_OVERLAP = 100


class HalfEdgePage(NamedTuple):
    owners: list[bytes]
    neighbors: list[bytes]
    scores: list[int]

    def compute_hashes(self) -> tuple[Hashes, Hashes]:
        return Ids.from_list(self.owners).compute_hashes(), Ids.from_list(self.neighbors).compute_hashes()


def to_half_edge_page(ids: list[bytes], reply: Reply) -> HalfEdgePage:
    owners = list(chain.from_iterable([node] * len(sample) for node, sample in zip(ids, reply.samples)))
    return HalfEdgePage(owners, list(chain.from_iterable(reply.samples)), reply.scores)


def read_half_edges(store: GraphReader, ids: list[bytes], outgoing: bool = False) -> Iterator[HalfEdgePage]:
    """Yield pages of the members of these sets. One that does not change meanwhile appears exactly once."""
    reply = store.read(Query(samples=ids, depth=_FIRST_PAGE, with_scores=True, outgoing=outgoing))
    yield to_half_edge_page(ids, reply)
    for node, sample, end in zip(ids, reply.samples, accumulate(map(len, reply.samples))):
        if len(sample) == _FIRST_PAGE:
            yield from _read_later_pages(
                store, node, outgoing, _get_sort_key(reply.scores[end - 1], sample[-1], outgoing)
            )


def _read_later_pages(
    store: GraphReader, node: bytes, outgoing: bool, last: tuple[int, bytes]
) -> Iterator[HalfEdgePage]:
    """Pages are by rank, and ranks shift as edges change, so each must begin at or before the `last` member seen."""
    skip = max(0, _FIRST_PAGE - _PAGE_OVERLAP)
    while True:
        reply = store.read(Query(samples=[node], depth=_LATER_PAGE, skip=skip, with_scores=True, outgoing=outgoing))
        ends = list(zip(reply.scores, reply.samples[0]))
        if skip and (not ends or _get_sort_key(*ends[0], outgoing) > last):
            skip = max(0, skip - _LATER_PAGE // 2)
            continue
        if unseen := [end for end in ends if _get_sort_key(*end, outgoing) > last]:
            yield HalfEdgePage(
                [node] * len(unseen), [neighbor for _, neighbor in unseen], [score for score, _ in unseen]
            )
            last = _get_sort_key(*unseen[-1], outgoing)
        if len(ends) < _LATER_PAGE:
            return
        skip += _LATER_PAGE - _PAGE_OVERLAP


def _get_sort_key(score: int, neighbor: bytes, outgoing: bool) -> tuple[int, bytes]:
    """Return the order of a set's members. An outgoing set is in order of id alone."""
    return 0 if outgoing else score, neighbor
