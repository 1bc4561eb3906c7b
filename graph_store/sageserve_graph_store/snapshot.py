"""Consistent reads of a graph that other processes are changing."""

from collections.abc import Collection, Iterator

from sageserve.errors import UnavailableError
from sageserve_graph_store.change_log import Head
from sageserve_graph_store.header import GraphHeader
from sageserve_graph_store.store import GraphReader, GraphStore, Query, Reply


def count_edges(store: GraphStore) -> tuple[Head, int]:
    """A version, and the number of edges in it."""
    head, end_count = store.ensure_applied(), store.count_half_edges()
    while store.ensure_applied() != head:
        with store.acquire_write_lease():
            head, end_count = store.ensure_applied(), store.count_half_edges()
            if store.ensure_applied() == head:  # checked here, before the lease is released
                break
    return head, end_count // (1 if store.read_header().directed else 2)


def read_at_one_version(store: GraphStore, query: Query, about: Collection[bytes]) -> tuple[Head, Reply]:
    """Answers a query that concerns only the nodes in `about`."""

    def attempt() -> tuple[Head, Reply] | None:
        head = store.ensure_applied()
        reply = store.read(query)
        newest, entries = store.log_after(head.sequence)
        chain_holds = [head, *(entry.head for entry in entries)][:-1] == [entry.previous for entry in entries]
        complete = entries[-1].head.sequence >= newest.sequence if entries else newest == head
        touched = any(len(e.change.removed_nodes) or not set(e.change.ids).isdisjoint(about) for e in entries)
        return (head, reply) if chain_holds and complete and not touched else None

    result = attempt()
    while result is None:
        with store.acquire_write_lease():
            result = attempt()
    return result


def scan_distinct_ids(store: GraphReader) -> Iterator[list[bytes]]:
    """Pages of the graph's ids, each id once."""
    seen: set[bytes] = set()
    for page in store.scan():
        if fresh := [node for node in dict.fromkeys(page) if node not in seen]:
            seen.update(fresh)
            yield fresh


def require_same_graph(store: GraphReader, header: GraphHeader) -> None:
    """Raise if the graph was replaced during a long read, whose pages would then come from two graphs."""
    if store.read_header().uid != header.uid:
        raise UnavailableError("The graph was replaced while it was being read. Run this again.")
