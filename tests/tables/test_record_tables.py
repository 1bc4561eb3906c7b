"""Loading tables of records into a store."""

import json

import numpy as np
import pandas as pd
import pytest

from sageserve import api
from sageserve.errors import InvalidInputError, SageServeError
from sageserve_tables import dataset_builder
from tests.support.commands import run
from tests.support.record_datasets import read_tables, write_tables
from tests.support.reference import assert_same_vectors


def test_loading_again_adds_columns_and_moves_keys_and_commands_take_raw_rows(serve_records, tmp_path):
    server = serve_records("sqlite")
    store, remote = (
        ("--store", server.store_settings.url, "--graph", server.store_settings.graph),
        ("--server", server.address),
    )
    lines = [
        {"id": "item:1", "price": 2, "colour": "red"},
        {"id": "order:1", "Amount": 5, "buyer": "ann", "item": 1, "at": 7},
        {"source": "user:ann", "target": "item:1", "relation": "views", "time": 9},
        {"source": "user:ann", "target": "item:1", "relation": "likes"},
        {"id": "item:1", "colour": "blue"},
    ]
    (tmp_path / "log.jsonl").write_text("\n".join(map(json.dumps, lines)))
    run("apply", tmp_path / "log.jsonl", *remote)
    layout = '[nodes.order]\nfile = "orders.csv"\nlinks = { buyer = "user" }'
    run("load", write_tables(tmp_path / "more", layout, orders={"id": [1], "buyer": ["bob"], "tip": [0.5]}), *store)
    run(
        "remove",
        "--edges",
        write_tables(tmp_path, cut={"source": ["user:ann"], "target": ["item:1"]}) / "cut.csv",
        "--relation",
        "likes",
        *remote,
    )
    item, order = server.client.get_nodes(["item:1", "order:1"])
    assert item.values == {"price": 2, "colour": "blue"} and (item.links["views"].times, item.links["likes"].ids) == (
        ["9"],
        [],
    )
    assert (order.values, order.time) == ({"Amount": 5, "tip": 0.5, "buyer": "bob", "item": "1"}, "7")
    assert order.links["order.buyer"].times == ["7"]

    (tmp_path / "new.csv").write_text("id;amount;Buyer;item;at;label\n2;1,5;ann;1;12;x\n")
    by_file = json.loads(run("embed", tmp_path / "new.csv", *remote))
    by_options = json.loads(
        run("embed", "--id", "order:2", "--features", "Amount=1.5,buyer=ann,item=1", "--time", 12, *remote)
    )
    assert_same_vectors(np.array(by_file["embedding"]), np.array(by_options["embedding"]))
    assert "order.buyer" in run("get-nodes", "order:1", *remote)
    assert "colour=category" in run("info", *remote)


def test_an_empty_export_does_not_replace_a_graph(tmp_path):
    store = tmp_path / "graph.sqlite"
    api.load(write_tables(tmp_path / "data", ratings={"userId": [1, 1, 2, 3], "movieId": [7, 8, 7, 9]}), store)
    (tmp_path / "data/ratings.csv").write_text("")
    with pytest.raises(InvalidInputError, match=r"ratings\.csv has no rows"):
        api.load(tmp_path / "data", store, replace=True)
    assert "4 edges" in run("check", "--store", store)


@pytest.mark.parametrize(
    ("nodes", "edges", "cause"),
    [
        (None, {"source": "a", "target": "b", "relation": [f"r{n}" for n in range(121)]}, "the limit is 120"),
        ({f"k{n}": {"id": [1], "size": [2]} for n in range(241)}, None, "241 kinds of node; the limit is 240"),
        ({"id": [1], "note": ["a long word " * 90_000]}, {"source": [1], "target": [1], "ts": [1]}, '"note"'),
    ],
    ids=["relations", "kinds", "text"],
)
def test_a_graph_past_a_limit_is_refused(nodes, edges, cause):
    edges = edges and pd.DataFrame(edges)
    with pytest.raises(SageServeError, match=cause):
        read_tables(api.Graph.from_tables(nodes, edges, typed=True))


@pytest.mark.parametrize("typed", [False, True])
def test_a_dataset_opens_as_a_store_with_the_same_graph(tmp_path, typed):
    edges = {"source": [1, 2, 1], "target": [2, 3, 2], "weight": [1 if typed else 3, 2, 3]} | (
        {"timestamp": [5, 6, 7]} if typed else {}
    )
    data = read_tables(write_tables(tmp_path, nodes={"id": [1, 2, 3], "x": [0.5, 1.5, 2.5]}, edges=edges))
    assert data.schema.is_dense != typed
    stored = dataset_builder.build_from_store(data.open_store())
    assert (stored.ids, stored.records.tolist()) == (data.ids, data.records.tolist())
    assert np.array_equal(stored.features, data.features)
    assert sorted(stored.edges.weights) == pytest.approx([2, 3])
