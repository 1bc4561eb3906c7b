"""The promises on graphs of records, against the reference, through a real server."""

import threading
from dataclasses import replace

import numpy as np
import pytest

from sageserve import api
from sageserve.errors import InvalidInputError, NotFoundError
from sageserve_client import Link, Nodes
from sageserve_graph_store.integrity import check_graph
from sageserve_graph_store.schema import Column, Kind, Relation, Schema
from sageserve_graph_store.writer import grow_schema
from tests.support.record_reference import SECOND
from tests.support.record_samples import (
    SCHEMA,
    as_nodes,
    create_random_edits,
    create_random_link,
    create_random_row,
    create_record_model,
)
from tests.support.reference import assert_same_vectors
from tests.support.samples import choose_some

FAVOURING_RECENT = replace(SCHEMA, half_life=5 * SECOND)


@pytest.mark.parametrize(
    ("kind", "schema", "form", "settings"),
    [
        ("sqlite", SCHEMA, {}, {}),
        ("redis", FAVOURING_RECENT, {}, {}),
        ("cluster", SCHEMA, {"aggregator": "max"}, {}),
        ("memory", FAVOURING_RECENT, {"fanouts": (2, 2, 2)}, {}),
        ("memory", SCHEMA, {"fanouts": (2, 1)}, {"cache_bytes": 45_000}),
        *[("memory", SCHEMA, {"aggregator": name}, {}) for name in ("selfgcn", "meanpool", "selfmaxpool", "lstm")],
    ],
)
def test_stored_new_and_changed_nodes_agree_with_the_reference(serve_records, rng, kind, schema, form, settings):
    server = serve_records(kind, schema=schema, model=create_record_model(schema, **form), **settings).fill(
        rng, 40 if settings else 14
    )
    graph, model = server.graph, server.model
    for _ in range(25):
        nodes = [create_random_row(rng, graph) for _ in range(4)] + [
            (node, None, None, []) for node in choose_some(rng, graph.values, 6)
        ]
        context = (
            {"nodes": [create_random_row(rng, graph)], "edges": [create_random_link(rng, graph)]}
            if rng.random() < 0.4
            else {}
        )
        sent = {"context": as_nodes(context["nodes"]), "context_edges": [Link(*context["edges"][0])]} if context else {}
        with_context = graph.copy().update(**context)
        expected = [with_context.copy().update([node]).embed(model, [node[0]])[0] for node in nodes]
        assert_same_vectors(server.client.embed(as_nodes(nodes), **sent).vectors, np.array(expected))
        server.update(**create_random_edits(rng, graph))
    server.assert_stored_vectors_are_right()
    info, report = server.client.info(), check_graph(server.store)
    assert (info.node_count, info.edge_count) == (report.nodes, report.edges) == (len(graph.values), len(graph.edges))
    assert not report.problems


@pytest.mark.parametrize("kind", ["sqlite", "redis"])
def test_what_is_read_back_is_what_was_written_and_a_dump_restores_it(serve_records, rng, kind, tmp_path, settings_for):
    server = serve_records(kind, schema=FAVOURING_RECENT).fill(rng)
    ids = list(server.graph.values)
    for node in server.client.get_nodes(ids):
        expected = server.graph.values[node.id]
        assert expected.keys() == node.values.keys() - {"buyer", "item"}
        assert all(np.array_equal(node.values[name], value) for name, value in expected.items())
        for name, links in node.links.items():
            when = [round(float(text) * SECOND) for text in links.times] or [None] * len(links.ids)
            assert dict(zip(links.ids, zip(links.weights.tolist(), when))) == server.graph.neighbors(node.id, name)

    stop = threading.Event()

    def write_continuously():
        while not stop.is_set():
            version = server.update(**create_random_edits(rng, server.graph)).graph_version
            versions[version] = server.graph.copy()

    versions = {server.client.info().graph_version: server.graph.copy()}
    (writer := threading.Thread(target=write_continuously)).start()
    try:
        dumped = api.dump(tmp_path / "dump", server.store_settings, watcher=api.QUIET)
    finally:
        stop.set()
        writer.join()
    graph, restored = versions[dumped.graph_version], settings_for("cluster")
    api.load(tmp_path / "dump", restored, watcher=api.QUIET)
    with api.LocalClient(restored, server.models) as client:
        assert client.info().edge_count == len(graph.edges)
        assert_same_vectors(client.embed(list(graph.values)).vectors, graph.embed(server.model, list(graph.values)))


def test_events_give_one_graph_in_any_order_and_a_pair_keeps_its_latest_time(serve_records, rng):
    events = [Link("user:1", "item:1", 3.0, "views", 36), Link("user:1", "item:1", None, "views", 77)]
    rows = [
        Nodes("order:1", {"Amount": amount, "buyer": buyer, "at": at})
        for amount, buyer, at in ((1, "1", 5), (2, "2", 9))
    ]
    for order in (0, 1, 0), (1, 0, 1):
        client = serve_records("memory").client
        client.update(Nodes("item:1", {"price": 1}))
        for at in order:
            client.update(rows[at], edges=[events[at]])
        user, order_node = client.get_nodes(["user:1", "order:1"])
        assert (user.links["views"].times, user.links["views"].weights.tolist()) == (["77"], [1])
        assert (order_node.values, order_node.time) == ({"Amount": 2, "buyer": "2"}, "9")
        assert user.links["order.buyer"].degree == 0


def test_an_update_may_change_one_column_and_a_new_featureless_node_needs_only_a_link(serve_records):
    client = serve_records("sqlite").client
    client.update(Nodes("item:1", {"Price": "2.5", "colour": 7, "tags": "a|b", "in_stock": "yes"}))
    assert client.update(Nodes("item:1", {"colour": None, "about": "Red"})).nodes_changed == 1
    assert client.get_nodes("item:1")[0].values == {"price": 2.5, "tags": ["a", "b"], "about": "Red", "in_stock": True}
    user = Nodes("user:new", neighbors={"likes": ["item:1"]})
    before = client.embed(user).vectors
    assert client.update(user).nodes_added == 1
    assert_same_vectors(client.embed("user:new").vectors, before)
    assert client.embed(Nodes(None, {"Amount": 1.0, "item": 1})).vectors.shape == (1, 8)


@pytest.mark.parametrize(
    ("nodes", "error", "message"),
    [
        (Nodes("item:9", {"prize": 1}), InvalidInputError, '"prize" is not one that the kind "item" has .*"price"'),
        (Nodes("thing:9", {"price": 1}), InvalidInputError, 'no kind .* "user", "item", "order"'),
        (Nodes("item:9", {"price": "cheap"}), InvalidInputError, '"cheap" in column "price" is not a plain number'),
        (Nodes("item:9", {"shape": [1.0, 2.0]}), InvalidInputError, "has 2 numbers, and this column has 3"),
        (Nodes("item:9", {"price": 1, "PRICE": 2}), InvalidInputError, "given twice"),
        (Nodes("user:9", neighbors=["item:1"]), InvalidInputError, 'Name one of "likes", "views"'),
        (Nodes("user:9", neighbors={"buys": ["item:1"]}), InvalidInputError, '"buys" is not one that goes'),
        (Nodes("order:9", {"Amount": 1, "at": "2024-01-01"}), InvalidInputError, "is not a counter"),
        (Nodes("order:9", {"item": "77"}), NotFoundError, '"item:77", which is not in the graph'),
        (Nodes("item:9", neighbors={"similar": ["item:1"]}), NotFoundError, "Give its values"),
    ],
)
def test_a_bad_row_is_refused_by_name_and_changes_nothing(serve_records, nodes, error, message):
    client = serve_records("memory").client
    version = client.update(Nodes("item:1", {"price": 1})).graph_version
    for call in client.embed, client.update:
        with pytest.raises(error, match=message):
            call(nodes)
    assert client.info().graph_version == version


def test_unknown_links_can_be_skipped_and_are_reported(serve_records):
    client, order = serve_records("memory").client, Nodes("order:9", {"Amount": 1, "item": "77", "buyer": "1"})
    assert client.embed(order, skip_unknown_neighbors=True).skipped_neighbors == {0: ["item:77"]}
    for _ in range(2):
        assert client.update(order, skip_unknown=True, request_id="same").skipped_edges == [("order:9", "item:77")]


@pytest.mark.parametrize("kind", ["sqlite", "cluster"])
def test_a_live_graph_grows_and_a_model_ignores_what_is_new(serve_records, rng, kind):
    server = serve_records(kind).fill(rng)
    server.assert_stored_vectors_are_right()
    kinds = Kind("item", (Column("weight", "number"),)), Kind("shop", (Column("city", "category"),))
    grow_schema(server.store, Schema(kinds, tuple(Relation(name, "shop", "item") for name in ("sells", "stocks"))))
    server.client.update(
        Nodes(["shop:1", "item:1"], [{"city": "Oslo"}, {"weight": 3}]), edges=[Link("shop:1", "item:1", None, "sells")]
    )
    assert server.client.get_nodes("item:1")[0].values["weight"] == 3
    assert server.client.info().schema.kinds["shop"].columns == {"city": "category"}
    server.assert_stored_vectors_are_right()
    with pytest.raises(InvalidInputError, match="not trained on"):
        server.client.embed("shop:1")
    with pytest.raises(InvalidInputError, match='"price" is a number'):
        grow_schema(server.store, Schema((Kind("item", (Column("price", "text"),)),)))


def test_explanations_name_relations_and_columns(serve_records, rng):
    server = serve_records("memory").fill(rng)
    samples = [sample for sample in server.client.embed("item:0", explain=True).samples[0] if sample.hop == 1]
    assert {sample.relation for sample in samples} == {"order.item", "likes", "views", "similar"}
    for sample in samples:
        assert sample.neighbor_ids == [node for node, _ in server.graph.sample("item:0", sample.relation, 3)]
    order = {"Amount": 1.5, "item": "0", "buyer": "0"}
    result = server.client.predict(Nodes("order:x", order), explain=True)
    why, label = result.explanations[0], result.probabilities[0].argmax()
    assert {reason.name for reason in why.relations} == {"order.buyer", "order.item"}
    assert {reason.name for reason in why.neighbors} == {"item:0", "user:0"}
    assert len(why.columns) == 5
    for qualified_name, effect in why.columns:
        graph, column = server.graph.copy().update([("order:x", order, None, [])]), qualified_name.removeprefix("item:")
        for node, values in graph.values.items():
            graph.values[node] = {name: value for name, value in values.items() if name != column}
        without = server.model.predict_probabilities(np.float32(graph.embed(server.model, ["order:x"])))
        assert effect == pytest.approx(result.probabilities[0, label] - without[0, label], abs=1e-4)


@pytest.mark.parametrize(
    "change",
    [
        {"nodes": [("order:1", {"Amount": 9.0, "item": "2"}, 30, [])]},
        {"edges": [("user:1", "item:1", 8.0, "likes", None), ("user:1", "item:2", 3.0, "views", 39)]},
        {"remove_nodes": ["item:3"]},
        {"remove_nodes": ["order:1"]},
    ],
)
def test_stored_state_that_changes_after_it_was_read_is_read_again(serve_records, rng, monkeypatch, change):
    server = serve_records("memory", schema=FAVOURING_RECENT).fill(rng)
    server.update([("order:1", {"Amount": 1.0, "buyer": "1", "item": "3"}, 20, [])])
    links = [("likes", "item:1", None, None), ("views", "item:2", None, 35)]
    nodes = [("order:1", {"buyer": "2"}, 38, []), ("user:1", None, None, links)]
    changes, read = [change], type(server.store).read

    def read_and_change(store, query):
        reply = read(store, query)
        if query.features == [b"order:1"] and query.ends and changes:
            server.update(**changes.pop())
        return reply

    monkeypatch.setattr(type(server.store), "read", read_and_change)
    vectors = server.client.embed(as_nodes(nodes)).vectors
    expected = [server.graph.copy().update([node]).embed(server.model, [node[0]])[0] for node in nodes]
    assert not changes
    assert_same_vectors(vectors, np.array(expected))
