"""A key to an id that its entity table lacks makes a node with blank columns, in load, training and serving."""

import numpy as np
import pandas as pd
import pytest

from sageserve import api
from sageserve.api.local import LocalClient, StoreClient
from sageserve.errors import InvalidInputError, NotFoundError
from sageserve_client import Nodes
from sageserve_graph_store.integrity import check_graph
from sageserve_graph_store.opening import StoreSettings
from sageserve_graph_store.store import Query
from sageserve_graph_store.timestamps import NO_TIME
from sageserve_model_store.versions import ModelStore
from tests.support.record_datasets import PAYMENTS, create_payments, extract_contents, read_tables, write_tables
from tests.support.record_samples import create_record_model

CUSTOMERS = pd.DataFrame({"id": ["c0", "c1", "c2"], "age": [30.0, 40, 50]})
TIMED_CUSTOMERS = CUSTOMERS.assign(created_at="2020-01-01")
ORDERS = pd.DataFrame(
    {
        "id": range(12),
        "customer_id": [f"c{index % 6}" for index in range(12)],
        "amount": np.arange(12) + 0.5,
        "time": pd.date_range("2024-01-01", periods=12),
    }
)
each_customer_table = pytest.mark.parametrize("customers", [CUSTOMERS, TIMED_CUSTOMERS], ids=["untimed", "timed"])


def create_graph(customers=None, orders=None, **top_level):
    nodes = {} if customers is None else {"customer": {"file": customers}}
    if orders is not None:
        nodes["order"] = {"file": orders, "links": {"customer_id": "customer"}}
    return api.Graph.from_layout({"nodes": nodes, **top_level})


def load(graph, path, **options):
    return api.load(graph, path, watcher=api.QUIET, **options).summary


def read_records(path):
    with StoreSettings(str(path)).opened() as store:
        assert not check_graph(store).problems
        ids = sorted(node for page in store.scan() for node in page)
        return dict(zip(ids, store.read(Query(features=ids)).features))


@each_customer_table
def test_every_way_of_writing_gives_the_blank_nodes_that_training_has(tmp_path, customers):
    summary = load(create_graph(customers, ORDERS), tmp_path / "bulk.db")
    assert (summary.kinds, summary.blank_nodes, summary.edges) == ({"customer": 6, "order": 12}, 3, 12)
    data = read_tables(create_graph(customers, ORDERS))
    assert extract_contents(data)[0]["customer:c5"] == ("{}", NO_TIME)
    expected = dict(zip(data.ids, data.records.tolist()))
    assert read_records(tmp_path / "bulk.db") == expected

    for name in "grown.db", "updated.db":
        load(create_graph(customers, ORDERS[:3]), tmp_path / name)
    assert load(create_graph(orders=ORDERS[3:]), tmp_path / "grown.db").blank_nodes == 3
    with StoreClient(tmp_path / "updated.db") as client:
        client.update(Nodes([f"order:{index}" for index in range(3, 12)], ORDERS[3:]))
    api.dump(tmp_path / "dump", tmp_path / "bulk.db", watcher=api.QUIET)
    load(tmp_path / "dump", tmp_path / "restored.db")
    for name in "grown.db", "updated.db", "restored.db":
        assert read_records(tmp_path / name) == expected


@each_customer_table
def test_a_server_scores_a_row_with_an_unknown_key_as_if_it_were_stored(tmp_path, customers):
    load(create_graph(customers, ORDERS), tmp_path / "g.db")
    ModelStore(tmp_path / "models").publish(create_record_model(read_tables(create_graph(customers, ORDERS)).schema))
    order = Nodes("order:99", {"customer_id": "new", "amount": 3, "time": "2024-02-01"})
    with LocalClient(tmp_path / "g.db", tmp_path / "models", warm=False) as client:
        with pytest.raises(NotFoundError):
            client.update(Nodes("customer:new"))
        expected = client.embed(order).vectors
        assert client.update(order).nodes_added == 2
        np.testing.assert_allclose(client.embed("order:99").vectors, expected, atol=1e-5)
        (blank,) = client.get_nodes("customer:new")
        assert (blank.values, blank.time) == ({}, "")
        client.update(Nodes("customer:new", {"age": 20}, times="2024-01-01" if "created_at" in customers else None))
        assert client.get_nodes("customer:new")[0].values == {"age": 20}


def test_a_served_row_with_an_unknown_key_has_the_score_that_evaluation_gave_it(tmp_path):
    payments = create_payments(300).drop(columns="note").assign(id=lambda table: table.id.astype(str))
    cards = pd.DataFrame({"id": [f"c{index}" for index in range(60)], "limit": range(60), "created_at": "2020-01-01"})
    layout = PAYMENTS + '[nodes.card]\nfile = "cards.csv"\n'
    data, models = write_tables(tmp_path / "all", layout, payments=payments, cards=cards), tmp_path / "models"
    api.train(data, models, dim=8, fanouts=[3, 2], epochs=1, watcher=api.QUIET)
    result = api.evaluate(data, models, watcher=api.QUIET).result
    expected = dict(zip(result.predictions["id"], result.predictions["probability"]))
    load(write_tables(tmp_path / "past", layout, payments=payments[:280], cards=cards), tmp_path / "g.db")
    assert set(payments.card[280:]) - set(payments.card[:280]) - set(cards.id)
    with LocalClient(tmp_path / "g.db", models, warm=False) as client:
        for row in payments[280:].to_dict("records"):
            node = Nodes(f"payment:{row['id']}", row)
            prediction = client.predict(node)
            probability = prediction.probabilities[0, prediction.label_names.index(result.positive_label)]
            assert probability == pytest.approx(expected[node.ids], abs=1e-4)
            client.update(node)


def test_an_edge_to_an_id_that_the_table_lacks_adds_it():
    edges = {
        "file": ORDERS,
        "source": "customer",
        "target": "item",
        "source_column": "customer_id",
        "target_column": "id",
    }
    data = read_tables(api.Graph.from_layout({"nodes": {"customer": {"file": CUSTOMERS}}, "edges": {"buys": edges}}))
    nodes, links = extract_contents(data)
    assert (nodes["customer:c4"][0], len(links)) == ("{}", 12)


def test_a_key_column_that_matches_almost_nothing_is_refused(tmp_path):
    orders = pd.DataFrame({"id": range(40), "customer_id": range(40), "amount": 1.5})
    with pytest.raises(InvalidInputError, match=r'row 1: .*"customer:0".* Only 0 of its 40 .* such as "customer:c0"'):
        load(create_graph(CUSTOMERS, orders), tmp_path / "g.db")
    load(create_graph(CUSTOMERS), tmp_path / "g.db")
    with pytest.raises(InvalidInputError, match="Only 0 of its 40"):
        load(create_graph(orders=orders), tmp_path / "g.db")
    # A small table is no mistake if the keys name its rows.
    assert load(create_graph(CUSTOMERS.assign(id=[1, 2, 3]), orders), tmp_path / "small.db").blank_nodes == 37


def test_drop_dangling_leaves_such_keys_out_and_keeps_the_kind_closed(tmp_path):
    summary = load(create_graph(CUSTOMERS, ORDERS, drop_dangling=True), tmp_path / "g.db")
    assert (summary.kinds["customer"], summary.dangling_edges) == (3, 6)
    with StoreClient(tmp_path / "g.db") as client, pytest.raises(NotFoundError, match="customer:c5"):
        client.update(Nodes("order:5", {"customer_id": "c5"}))
