"""Administering stored graphs: list, check and drop."""

from dataclasses import dataclass

from sageserve.api.defaults import DEFAULT_STORE
from sageserve.api.store_settings import StoreLike, as_store
from sageserve.api.watching import VISIBLE, Watcher
from sageserve.errors import InvalidInputError
from sageserve_graph_store.block_kinds import find_block_kinds
from sageserve_graph_store.integrity import Report, check_graph
from sageserve_graph_store.snapshot import count_edges


@dataclass(frozen=True)
class StoredGraph:
    name: str
    node_count: int
    edge_count: int
    directed: bool
    feature_width: int
    feature_names: tuple[str, ...]
    kinds: tuple[str, ...]
    unfinished_loads: list[str]


def check(
    store: StoreLike = DEFAULT_STORE, *, graph: str | None = None, repair: bool = False, watcher: Watcher = VISIBLE
) -> Report:
    with as_store(store, graph).opened() as opened, watcher.progress("Checking nodes", None) as advance:
        return check_graph(opened, repair, advance)


def list_graphs(store: StoreLike = DEFAULT_STORE) -> list[StoredGraph]:
    with as_store(store).opened() as opened:
        names = opened.list_graph_names()
    return [_describe_graph(store, name) for name in names]


def drop_graph(graph: str, store: StoreLike = DEFAULT_STORE) -> StoredGraph:
    """Delete a graph permanently, and return its description."""
    if not graph:
        raise InvalidInputError("Name the graph to drop.")
    described = _describe_graph(store, graph)
    with as_store(store, graph).opened() as opened:
        opened.drop()
    return described


def _describe_graph(store: StoreLike, name: str) -> StoredGraph:
    with as_store(store, name).opened() as opened:
        header = opened.read_header()
        head, edge_count = count_edges(opened)
        schema = header.is_directed, header.feature_width, header.feature_names, find_block_kinds(opened, header)
        return StoredGraph(name, head.node_count, edge_count, *schema, opened.list_unfinished_loads())
