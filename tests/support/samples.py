"""Random models, graphs and updates."""

from dataclasses import replace

import numpy as np

from sageserve.limits import Limits
from sageserve.v1 import embedding_pb2
from sageserve_graph_store.batches import EdgeBatch
from sageserve_graph_store.header import GraphHeader
from sageserve_graph_store.update import Update
from sageserve_graph_store.writer import GraphWriter
from sageserve_model_store.heads.classifier import ClassifierSpec
from sageserve_model_store.layer import LayerSpec
from sageserve_model_store.model import Model, ModelSpec
from sageserve_model_store.scaling import unscaled
from sageserve_server.codec.requests import decode_nodes
from tests.support.reference import ReferenceGraph

WIDTH = 5
AGGREGATORS = ["mean", "selfmean", "gcn", "selfgcn", "max", "meanpool", "maxpool", "lstm"]


def create_random_model(
    fanouts=(3, 2), aggregator="mean", width=WIDTH, dim=8, seed=0, normalize="none", labels=(), multi_label=False
):
    rng, last = np.random.default_rng(seed), len(fanouts) - 1
    hidden = dim // 4 if aggregator == "lstm" else dim
    layers = tuple(
        LayerSpec(aggregator, dim if index else width, dim, fanout, hidden, index < last, normalize)
        for index, fanout in enumerate(reversed(fanouts))
    )
    spec = ModelSpec(width, layers, classifier=ClassifierSpec(tuple(labels), multi_label, 4) if labels else None)
    weights = {
        name: (rng.standard_normal(shape) / shape[0] ** 0.5).astype(np.float32)
        for name, shape in spec.compute_shapes().items()
    }
    return Model(spec, weights | unscaled(width))


def remove_calibration(model):
    return replace(model, spec=replace(model.spec, classifier=replace(model.spec.classifier, calibration=None)))


def create_random_features(rng, width=WIDTH):
    return rng.standard_normal(width).astype(np.float32)


def create_random_graph(rng, nodes=60, edges=200, weighted=False):
    """The arguments of an update that creates it. Degrees are uneven, and some nodes have no edges."""
    ids = [f"n{index}" for index in range(nodes)]
    pairs = (rng.random((edges, 2)) ** 2 * (nodes - 3)).astype(int)
    return {
        "nodes": [(node, create_random_features(rng), [], None) for node in ids],
        "edges": [(ids[a], ids[b], *create_random_weights(rng, 1, weighted and rng.random() < 0.7)) for a, b in pairs],
    }


def create_random_weights(rng, count, weighted):
    return [float(np.float32(10 ** rng.uniform(-2, 2))) for _ in range(count * weighted)]


def choose_some(rng, ids, max_count, min_count=0):
    ids = sorted(ids)
    return [ids[int(rng.random() ** 2 * len(ids))] for _ in range(rng.integers(min_count, max_count + 1))]


def create_random_node(rng, graph, weighted, also=()):
    """A new node, or a stored one with other features, more neighbours, both or neither."""
    stored = rng.random() < 0.5
    node = choose_some(rng, graph.features, 1, 1)[0] if stored else f"new{rng.integers(10**6)}"
    neighbors = choose_some(rng, [*graph.features, *also, node], 8) if rng.random() < 0.8 else []
    features = None if stored and rng.random() < 0.6 else create_random_features(rng)
    return (
        node,
        features,
        neighbors,
        create_random_weights(rng, len(neighbors), weighted and rng.random() < 0.5) or None,
    )


def create_random_update(rng, graph, weighted=False):
    removed = choose_some(rng, graph.features, 2) if rng.random() < 0.3 and len(graph.features) > 20 else []
    left = graph.copy().update(remove_nodes=removed)
    nodes = [create_random_node(rng, left, weighted) for _ in range(rng.integers(3))]
    nodes += [(node, create_random_features(rng), [], None) for node in removed if rng.random() < 0.4]
    alive = [*left.features, *(node[0] for node in nodes)]
    edges = [
        (*choose_some(rng, alive, 2, 2), *create_random_weights(rng, 1, weighted and rng.random() < 0.5))
        for _ in range(rng.integers(1, 5))
    ]
    cuts = [(source, node) for node in choose_some(rng, graph.features, 3) for source in graph.sample(node, 2)]
    return {"nodes": nodes, "edges": edges, "remove_nodes": removed, "remove_edges": cuts}


def to_node_message(node):
    node_id, features, neighbors, weights = node
    values = () if features is None else np.asarray(features).tolist()
    return embedding_pb2.Node(id=node_id, features=values, neighbor_ids=neighbors, neighbor_weights=weights)


def to_edge_message(edge):
    return embedding_pb2.Edge(source_id=edge[0], target_id=edge[1], weight=edge[2] if len(edge) > 2 else None)


def create_update_request(nodes=(), edges=(), remove_nodes=(), remove_edges=(), **options):
    return embedding_pb2.UpdateGraphRequest(
        upsert_nodes=map(to_node_message, nodes),
        upsert_edges=map(to_edge_message, edges),
        remove_node_ids=remove_nodes,
        remove_edges=map(to_edge_message, remove_edges),
        **options,
    )


def to_bare_nodes(ids):
    return [(node, None, [], None) for node in ids]


def to_node_batch(nodes):
    return decode_nodes([to_node_message(node).SerializeToString() for node in nodes], Limits(), "max_sampled_nodes")


def to_edge_batch(edges):
    rows = [(edge[0].encode(), edge[1].encode(), edge[2] if len(edge) > 2 else None) for edge in edges]
    return EdgeBatch(*zip(*rows))


def as_update(nodes=(), edges=(), remove_nodes=(), remove_edges=(), **options):
    removed = [node.encode() for node in remove_nodes]
    return Update(to_node_batch(nodes), to_edge_batch(edges), removed, to_edge_batch(remove_edges), **options)


class MirroredStore:
    """A store and the reference graph, changed together."""

    def __init__(self, store, directed=False, width=WIDTH, names=(), kinds=None):
        store.create(GraphHeader.create_dense(width, names, directed, kinds))
        self.store, self.writer, self.graph = store, GraphWriter(store, Limits()), ReferenceGraph(directed)

    def update(self, **change):
        receipt = self.writer.write(as_update(**change))
        self.graph.update(**change)
        return receipt
