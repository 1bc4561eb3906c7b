"""Faults that users have met in other GraphSAGE systems, as they show in serving. test_training.py has the rest."""

import grpc
import numpy as np
import pytest

from sageserve_engine.request import Request
from sageserve_model_store.layer import LayerSpec
from sageserve_model_store.model import Model, ModelSpec
from sageserve_model_store.scaling import unscaled
from tests.support.engines import create_test_engine
from tests.support.reference import assert_same_vectors
from tests.support.samples import (
    AGGREGATORS,
    WIDTH,
    MirroredStore,
    create_random_features,
    create_random_model,
    to_bare_nodes,
    to_node_batch,
)


def create_graph(rng, ids, edges=()):
    return {"nodes": [(node, create_random_features(rng), [], None) for node in ids], "edges": list(edges)}


def on_paper(aggregator, normalize="none"):
    """One feature in, and out: [the node's own, its neighbours' aggregate]."""
    layer = LayerSpec(aggregator, 1, 2, fanout=5, relu=False, normalize=normalize)
    weights = {"self": [[1, 0]], "neighbor": [[0, 1]], "bias": [0, 0]}
    return Model(ModelSpec(1, (layer,)), {f"layers.0.{n}": np.float32(w) for n, w in weights.items()} | unscaled(1))


def to_scalar_nodes(**values):
    return {"nodes": [(node, [value], [], None) for node, value in values.items()]}


def test_no_neighbours_means_a_zero_neighbour_term(serve):
    server = serve(to_scalar_nodes(alone=3), on_paper("max"))
    assert server.embed([*to_bare_nodes(["alone"]), ("", [-2], [], None)]).tolist() == [[3, 0], [-2, 0]]


@pytest.mark.parametrize("aggregator", AGGREGATORS)
def test_isolated_nodes_are_finite_with_every_aggregator(serve, rng, aggregator):
    server = serve(create_graph(rng, "ab"), create_random_model(aggregator=aggregator))
    assert_same_vectors(server.embed(to_bare_nodes("ab")), server.graph.embed(server.model, "ab"))


def test_an_isolated_zero_node_normalises_to_zero(serve):
    assert serve(to_scalar_nodes(zero=0), on_paper("mean", "after_activation")).embed(
        to_bare_nodes(["zero"])
    ).tolist() == [[0, 0]]


def test_a_star_has_one_vector_across_calls_servers_stores_and_insertion_orders(serve, rng):
    leaves, model = [f"leaf{index}" for index in range(100)], create_random_model((5, 5))
    star = create_graph(rng, ["hub", *leaves], [("hub", leaf) for leaf in leaves])
    first = serve(star, model)
    second = serve({"nodes": star["nodes"][::-1]}, model, "sqlite")
    for leaf in rng.permutation(leaves):
        second.update(edges=[(leaf, "hub")])
        second.embed(to_bare_nodes(["hub"]))
    expected = first.embed(to_bare_nodes(["hub"]))
    assert_same_vectors(expected, first.graph.embed(model, ["hub"]))
    assert_same_vectors(first.embed(to_bare_nodes(["leaf1", "hub"]))[1], expected)
    assert_same_vectors(second.embed(to_bare_nodes(["hub"])), expected)
    assert_same_vectors(
        create_test_engine(first.mirror.store, model).embed(Request(to_node_batch(to_bare_nodes(["hub"])))).vectors,
        expected,
    )


def test_rows_follow_the_request_repeats_included(serve):
    response = serve(to_scalar_nodes(a=1, b=2), on_paper("mean")).embed_response(to_bare_nodes("bab"))
    assert [(row.id, row.values[0]) for row in response.embeddings] == [("b", 2), ("a", 1), ("b", 2)]


def test_a_node_added_later_is_served_at_once_and_equals_a_cold_load(serve, rng):
    whole, model = create_graph(rng, "abcd", ["ab", "bc", "dc"]), create_random_model()
    growing = serve({"nodes": whole["nodes"][:3], "edges": whole["edges"][:2]}, model)
    growing.embed(to_bare_nodes("abc"))
    growing.update(nodes=whole["nodes"][3:], edges=["dc"])
    assert_same_vectors(growing.embed(to_bare_nodes("abcd")), serve(whole, model).embed(to_bare_nodes("abcd")))


@pytest.mark.parametrize("kind", ["sqlite", "redis", "cluster"])
def test_ids_are_text(serve, kind):
    ids = [
        "10",
        "2",
        "007",
        "7",
        "9007199254740993",
        "9007199254740992",
        "a{b}:c",
        "é",
        "e\u0301",
        " 7",
        "*",
        "a\0b",
        "'; --",
    ]
    server = serve({"nodes": [(node, [index], [], None) for index, node in enumerate(ids)]}, on_paper("mean"), kind)
    server.update(edges=[("9007199254740993", "a{b}:c")])
    response = server.embed_response(to_bare_nodes(ids), explain=True)
    assert [(row.id, row.values[0]) for row in response.embeddings] == [(node, index) for index, node in enumerate(ids)]
    assert response.embeddings[6].samples[0].neighbor_ids == ["9007199254740993"]


@pytest.mark.parametrize(
    ("change", "status", "message"),
    [
        ({"edges": ["ab", "az"]}, "NOT_FOUND", 'upsert_edges[1] links to "z"'),
        ({"nodes": [("c", np.ones(WIDTH), ["z"], None)]}, "NOT_FOUND", 'upsert_nodes[1] ("c") links to "z"'),
        ({"nodes": [("c", None, ["a"], None)]}, "NOT_FOUND", 'upsert_nodes[1] ("c") is not in the graph'),
        (
            {"nodes": [("c", [1, 2], [], None)]},
            "INVALID_ARGUMENT",
            'upsert_nodes[1] ("c") has 2 features; this graph has 5',
        ),
        ({"nodes": [("c", [0, 0, np.nan, 0, 0], [], None)]}, "INVALID_ARGUMENT", '("c"): feature 2 is NaN'),
        ({"nodes": [("c", [0, np.inf, 0, 0, 0], [], None)]}, "INVALID_ARGUMENT", '("c"): feature 1'),
        ({"nodes": [("c", [3e38] * WIDTH, [], None)]}, "INVALID_ARGUMENT", '("c"): feature 0'),
        ({"nodes": [("", np.ones(WIDTH), [], None)]}, "INVALID_ARGUMENT", 'upsert_nodes[1] ("") has an empty id'),
        ({"nodes": [("a", None, ["b"], [1, 2])]}, "INVALID_ARGUMENT", "2 neighbor_weights for 1 neighbours"),
        ({"nodes": [("a", None, ["b"], [-1])]}, "INVALID_ARGUMENT", "neighbor_weights[0] is -1"),
        ({"edges": [("a", "b", np.nan)]}, "INVALID_ARGUMENT", "upsert_edges[0].weight is nan"),
    ],
)
def test_a_bad_update_is_refused_whole_naming_the_item(serve, rng, change, status, message):
    server = serve(create_graph(rng, "ab"), create_random_model())
    before = server.info()
    with pytest.raises(grpc.RpcError) as refusal:
        server.send(**change | {"nodes": [("fine", np.ones(WIDTH), ["a"], None), *change.get("nodes", ())]})
    assert refusal.value.code().name == status
    assert message in refusal.value.details()
    assert server.info() == before


def test_in_a_directed_graph_the_target_draws_from_the_source(serve):
    server = serve(to_scalar_nodes(a=1, b=2) | {"edges": ["ab"]}, on_paper("mean"), directed=True)
    assert server.embed(to_bare_nodes("ab")).tolist() == [[1, 0], [2, 1]]


def test_fanouts_are_first_hop_first(serve, rng):
    children = [f"c{index}" for index in range(6)]
    edges = [(child, "root") for child in children] + [(f"{child}-{n}", child) for child in children for n in range(6)]
    server = serve(
        create_graph(rng, {end for edge in edges for end in edge}, edges), create_random_model((2, 3)), directed=True
    )
    first, *second = server.embed_response(to_bare_nodes(["root"]), explain=True).embeddings[0].samples
    assert (first.hop, first.neighbor_ids) == (1, server.graph.sample("root", 2))
    assert [(s.hop, s.node_id, s.neighbor_ids) for s in second] == [
        (2, node, server.graph.sample(node, 3)) for node in ["root", *first.neighbor_ids]
    ]


def test_short_samples_are_not_padded(serve):
    graph = to_scalar_nodes(a=0, b=2, c=-3, d=-1)
    assert serve(graph, on_paper("mean")).embed([("", [9], ["a", "b"], None)]).tolist() == [[9, 1]]
    assert serve(graph, on_paper("max")).embed([("", [9], ["c", "d"], None)]).tolist() == [[9, -1]]


def test_a_huge_star_costs_no_more_reads_than_a_small_one_and_late_leaves_are_sampled(settings_for, open_store):
    mirror, model, reads = MirroredStore(open_store(settings_for("redis"))), create_random_model((25, 10)), []
    mirror.update(nodes=[("hub", np.ones(WIDTH), [], None)])
    for first, after in (0, 100), (100, 50_000), (50_000, 100_000):
        mirror.update(nodes=[(str(leaf), np.full(WIDTH, leaf / 1e5), ["hub"], None) for leaf in range(first, after)])
        engine = create_test_engine(mirror.store, model)
        answer = engine.embed(Request(to_node_batch(to_bare_nodes(["hub"])), explain=True))
        reads.append(engine.graph.store_reads)
    assert reads[0] == reads[2] < 60
    assert 5 < sum(int(leaf) >= 50_000 for leaf in next(answer.neighborhoods[0]()).neighbor_ids) < 20
