"""Asking an engine directly."""

from sageserve.limits import Limits
from sageserve_engine.cache.graph_cache import GraphCache
from sageserve_engine.engine import Engine
from sageserve_engine.request import Request
from tests.support.samples import to_edge_batch, to_node_batch


def create_test_engine(store, model, cache_bytes=10**8, limits=Limits()):  # noqa: B008
    return Engine(GraphCache(store, cache_bytes), model, limits)


def embed_nodes(engine, nodes, context=(), context_edges=(), **options):
    return engine.embed(Request(to_node_batch(nodes), to_node_batch(context), to_edge_batch(context_edges), **options))
