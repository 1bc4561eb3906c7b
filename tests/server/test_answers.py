"""Predict, Search, ScoreLinks and GetNodes."""

import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from sageserve.limits import Limits
from sageserve_client import InvalidInputError, LimitExceededError, Nodes, NotFoundError, PreconditionError
from sageserve_search import live_index, vector_index
from sageserve_search.index_builder import build_index
from tests.support.processes import wait_until
from tests.support.reference import normalize
from tests.support.samples import (
    WIDTH,
    create_random_features,
    create_random_graph,
    create_random_model,
    create_random_update,
)

ONES = np.ones(WIDTH)


def rank_by_reference(server, vector, allowed=lambda node: True, model=None):
    ids = [node for node in server.graph.features if allowed(node)]
    scores = [normalize(row) @ normalize(vector) for row in server.graph.embed(model or server.model, ids)]
    return sorted(zip(ids, scores), key=lambda pair: -pair[1])


def assert_best(matches, expected, k):
    assert matches.ids[0] == [node for node, _ in expected[:k]]
    np.testing.assert_allclose(matches.scores[0], [score for _, score in expected[:k]], atol=1e-5)


def wait_until_indexed(server, *arguments, **options):
    return wait_until(
        lambda: (
            (matches_result := server.client.search(*arguments, **options)).index_lag_seconds == 0 and matches_result
        )
    )


@pytest.mark.parametrize("multi_label", [False, True])
def test_predict_applies_the_classifier_to_the_embedding(serve, rng, multi_label):
    server = serve(create_random_graph(rng), create_random_model(labels="abc", multi_label=multi_label))
    ids, weights = [f"n{index}" for index in range(20)], server.model.weights
    vectors = server.graph.embed(server.model, ids)
    hidden = np.maximum(vectors @ weights["classifier.hidden"] + weights["classifier.hidden_bias"], 0)
    odds = np.exp(
        vectors @ weights["classifier.direct"] + hidden @ weights["classifier.output"] + weights["classifier.bias"]
    )
    expected = odds / (1 + odds if multi_label else odds.sum(axis=1, keepdims=True))
    result = server.client.predict([*ids, "gone"], skip_unknown_nodes=True)
    np.testing.assert_allclose(result.probabilities[:-1], expected, atol=1e-5)
    expected_labels = [
        [name for name, p in zip("abc", row) if p >= (0.5 if multi_label else row.max())] for row in expected
    ]
    assert (result.labels, result.unknown, result.label_names) == ([*expected_labels, []], [20], list("abc"))


def test_predict_needs_a_classifier(serve, rng):
    with pytest.raises(PreconditionError, match="no classifier"):
        serve(create_random_graph(rng), create_random_model()).client.predict("n1")


def test_search_is_exact_on_a_small_graph_and_filters(serve, rng):
    server = serve(create_random_graph(rng, 200, 600), create_random_model())
    vector = server.graph.embed(server.model, ["n0"])[0]
    assert_best(server.client.search("n0", 7), rank_by_reference(server, vector, lambda node: node != "n0"), 7)
    assert_best(
        server.client.search("n0", 50, id_prefix="n19"),
        rank_by_reference(server, vector, lambda node: node.startswith("n19")),
        50,
    )
    non_neighbors = rank_by_reference(
        server, vector, lambda node: node != "n0" and node not in server.graph.sources["n0"]
    )
    assert_best(server.client.search("n0", 30, exclude_neighbors=True), non_neighbors, 30)
    new = server.graph.embed_new(server.model, ("", ONES, ["n5", "n6"], None))
    matches_result = server.client.search(Nodes(features=ONES, neighbors=["n5", "n6"]), 198, exclude_neighbors=True)
    assert_best(matches_result, rank_by_reference(server, new, lambda node: node not in ("n5", "n6")), 198)
    assert server.client.search(["gone", "n1"], 3, skip_unknown_nodes=True).unknown == [0]
    with pytest.raises(NotFoundError):
        server.client.search("gone")
    with pytest.raises(LimitExceededError, match="`max_nodes`"):
        server.client.search("n1", 10**6)
    with pytest.raises(InvalidInputError, match="k is 0"):
        server.client.search("n1", 0)


def test_a_search_finds_a_node_as_soon_as_its_update_is_acknowledged_even_while_the_index_is_rebuilt(
    serve, rng, monkeypatch
):
    server, rebuilding, resume = (
        serve(create_random_graph(rng, 200, 0), create_random_model()),
        threading.Event(),
        threading.Event(),
    )
    late = [Nodes(f"late{index}", create_random_features(rng)) for index in range(20)]

    def is_found(node):
        return server.client.search(Nodes(features=node.features), 1).ids == [[node.ids]]

    assert not is_found(late[0])
    assert all(server.client.update(node) and is_found(node) for node in late[:10])
    monkeypatch.setattr(vector_index.VectorIndex, "has_capacity", lambda *_: rebuilding.is_set())
    monkeypatch.setattr(
        live_index, "build_index", lambda *args: (build_index(*args), rebuilding.set(), resume.wait(60))[0]
    )
    assert rebuilding.wait(60)
    assert all(server.client.update(node) and is_found(node) for node in late[10:])
    resume.set()
    wait_until_indexed(server, "n0", 1)
    assert all(map(is_found, late))


def test_concurrent_searches_get_the_same_results_as_sequential_ones(serve, rng):
    server = serve(create_random_graph(rng, 100, 300), create_random_model())

    def search(number):
        try:
            return server.client.search(f"n{number}", 3 + number % 2, exclude_neighbors=number % 3 == 0).ids
        except NotFoundError as error:
            return str(error)

    numbers = rng.integers(110, size=200).tolist()  # the last ten are not in the graph
    with ThreadPoolExecutor(32) as pool:
        assert list(pool.map(search, numbers)) == list(map(search, numbers))


def test_the_index_follows_updates_even_two_hops_away(serve, rng):
    server = serve(create_random_graph(rng, 200, 500), create_random_model())
    query = Nodes(features=ONES)
    vector = server.graph.embed_new(server.model, ("", ONES, [], None))
    for _ in range(4):
        best = wait_until_indexed(server, query, 12).ids[0]
        server.update(remove_nodes=best[:9])
        immediate = server.client.search(query, 5)
        current = dict(rank_by_reference(server, vector))
        np.testing.assert_allclose(immediate.scores[0], [current[node] for node in immediate.ids[0]], atol=1e-5)
        assert len(immediate.ids[0]) == 5
        server.update(**create_random_update(rng, server.graph))
        server.update(
            nodes=[(node, 5 * create_random_features(rng), [], None) for node in list(server.graph.features)[:8]]
        )
        assert_best(wait_until_indexed(server, query, 10), rank_by_reference(server, vector), 10)


def test_the_index_follows_a_promotion(serve, rng):
    server, other = serve(create_random_graph(rng), create_random_model()), create_random_model(seed=1, dim=12)
    server.client.search("n1")
    server.models.promote(server.models.publish(other))
    matches_result = wait_until(lambda: (result := server.client.search("n1")).model_version == 2 and result)
    assert_best(
        matches_result,
        rank_by_reference(server, server.graph.embed(other, ["n1"])[0], lambda node: node != "n1", other),
        10,
    )
    earlier = server.client.search("n1", model_version=1)
    assert_best(
        earlier, rank_by_reference(server, server.graph.embed(server.model, ["n1"])[0], lambda node: node != "n1"), 10
    )


def test_a_large_graph_gets_an_approximate_index_with_high_recall(serve, rng, monkeypatch):
    monkeypatch.setattr(vector_index, "EXACT_UP_TO", 500)
    server = serve(create_random_graph(rng, 3000, 6000), create_random_model())
    ids = list(server.graph.features)
    units = np.array([normalize(row) for row in server.client.embed(ids).vectors])
    matches_result = server.client.search(ids[:200])
    best = np.argsort(-(units[:200] @ units.T), axis=1)[:, 1:11]
    recall = np.mean([ids[index] in matches for row, matches in zip(best, matches_result.ids) for index in row])
    assert recall > 0.95
    assert sorted(server.client.search("n1", 20, id_prefix="n299").ids[0]) == sorted(
        n for n in ids if n.startswith("n299")
    )
    server.update(nodes=[("twin", ONES * 9, [], None)])
    assert wait_until_indexed(server, Nodes(features=ONES * 9), 1).ids == [["twin"]]


def test_an_index_past_its_budget_is_refused_and_embedding_goes_on(serve, rng):
    server = serve(create_random_graph(rng), create_random_model(), search_bytes=1000)
    with pytest.raises(PreconditionError, match="`search_memory`"):
        server.client.search("n1")
    assert server.client.embed("n1").vectors.shape == (1, 8)


def test_score_links_gives_cosines(serve, rng):
    server = serve(create_random_graph(rng), create_random_model())
    a, b, c = map(normalize, server.graph.embed(server.model, ["n1", "n2", "n3"]))
    new = normalize(server.graph.embed_new(server.model, ("x", ONES, ["n1"], None)))
    np.testing.assert_allclose(server.client.score_links(["n1", "n2"], ["n3", "n1"]).scores, [a @ c, b @ a], atol=1e-5)
    scores = server.client.score_links(
        Nodes("x", ONES, ["n1"]), ["n1", "gone", "n3"] * 100, skip_unknown_nodes=True
    ).scores
    np.testing.assert_allclose(scores, [new @ a, np.nan, new @ c] * 100, atol=1e-5)
    with pytest.raises(InvalidInputError):
        server.client.score_links(["n1", "n2"], ["n1", "n2", "n3"])


def test_get_nodes_pages_through_the_neighbours(serve, rng):
    server = serve(create_random_graph(rng, weighted=True), create_random_model())
    neighbors = server.graph.sample("n0", None)
    pages = [
        server.client.get_nodes("n0", neighbor_limit=4, neighbor_offset=start)[0]
        for start in range(0, len(neighbors) + 4, 4)
    ]
    assert [node for page in pages for node in page.neighbors] == neighbors
    assert np.concatenate([page.weights for page in pages]).tolist() == [
        server.graph.sources["n0"][node] for node in neighbors
    ]
    assert (pages[0].degree, pages[0].features.tolist()) == (len(neighbors), server.graph.features["n0"].tolist())
    assert server.client.get_nodes(["gone"], skip_unknown_nodes=True) == [None]
    with pytest.raises(NotFoundError, match=r'ids\[1\] \("gone"\)'):
        server.client.get_nodes(["n1", "gone"])


def test_search_and_score_links_honour_a_context_that_links_to_their_single_node(serve, rng):
    client, edges = serve(create_random_graph(rng), create_random_model()).client, [("x", "n1"), ("n2", "x")]
    expected = client.score_links("x", ["n7", "n8"], context=Nodes("x", ONES, ["n1", "n2"])).scores
    for options in {}, {"skip_unknown_neighbors": True}:
        scores = client.score_links(Nodes("x", ONES), ["n7", "n8"], context_edges=edges, **options).scores
        matches_result = client.search(Nodes("x", ONES), 60, context_edges=edges, **options)
        np.testing.assert_allclose(scores, expected, atol=1e-5)
        assert matches_result.scores[0][matches_result.ids[0].index("n7")] == pytest.approx(expected[0], abs=1e-5)


def test_a_node_that_cannot_be_embedded_does_not_stop_the_index(serve, rng):
    server = serve(create_random_graph(rng, 60, 0), create_random_model((None,)), limits=Limits(max_neighbors=20))
    server.update(edges=[("n0", f"n{index}") for index in range(1, 40)], nodes=[("late", ONES * 9, [], None)])
    assert wait_until_indexed(server, Nodes(features=ONES * 9), 1).ids == [["late"]]
