"""Training on raw tables, point in time, and serving what was trained."""

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest

from sageserve import api
from sageserve.api import QUIET
from sageserve.api.datasets import read_dataset
from sageserve.errors import InvalidInputError, ModelError
from sageserve_client import Nodes, streamed
from sageserve_graph_store.opening import StoreSettings
from sageserve_model_store.layers.summaries import SIDE
from sageserve_server.settings import ServerSettings
from sageserve_tables.writing import write_table
from sageserve_training.samplers.history import History
from tests.support.commands import run
from tests.support.record_datasets import PAYMENTS, create_payments, write_tables
from tests.support.reference import assert_same_vectors
from tests.support.samples import remove_calibration
from tests.support.serving import Background


def train_and_evaluate(directory, **options):
    models = directory / "models"
    api.train(directory, models, watcher=QUIET, **options)
    return api.evaluate(directory, models, watcher=QUIET)


@pytest.fixture(scope="module")
def fraud(tmp_path_factory):
    directory = write_tables(tmp_path_factory.mktemp("fraud"), PAYMENTS, payments=create_payments())
    return directory, train_and_evaluate(directory, epochs=25)


def test_the_graph_and_its_ages_find_what_a_row_alone_cannot(fraud):
    directory, evaluated = fraud
    result = evaluated.result
    assert result.scores["model"]["roc_auc"] > 0.95 > 0.8 > result.scores["features_only"]["roc_auc"]
    assert result.nodes == sum(period["rows"] for period in result.by_period) == 150
    assert result.precision_at_recall["50%"] > 0.9
    evaluated.write_report(directory / "report.html")
    assert "Period by period" in (directory / "report.html").read_text()


def test_a_stream_that_is_replayed_row_by_row_gets_the_probabilities_of_evaluate(fraud, tmp_path):
    directory, evaluated = fraud
    evaluated.write_predictions(tmp_path / "scored.parquet")
    scored, table = pd.read_parquet(tmp_path / "scored.parquet"), create_payments()
    assert list(scored) == ["id", "time", "label", "prediction", "probability", "positive_label"]
    assert scored.time.tolist() == table.time[-150:].tolist()  # with no split column, the last tenth
    api.load(
        write_tables(tmp_path / "past", PAYMENTS, payments=table[:-150].sample(frac=1)),
        tmp_path / "g.db",
        watcher=QUIET,
    )
    with api.LocalClient(tmp_path / "g.db", directory / "models") as client:
        for row, expected in zip(table[-150:].to_dict("records"), scored.probability):
            payment = Nodes(f"payment:{row['id']}", row)
            result = client.predict(payment)
            assert result.probabilities[0, result.label_names.index("fraud")] == pytest.approx(expected, abs=1e-4)
            client.update(payment)
        with pytest.raises(InvalidInputError, match="not of a kind that this model predicts for"):
            client.predict("card:c1")


def test_a_stream_that_predicts_and_then_updates_gives_the_probabilities_of_evaluate(fraud, tmp_path):
    directory, evaluated = fraud
    table, store = create_payments(), StoreSettings(str(tmp_path / "graph.sqlite"))
    api.load(write_tables(tmp_path / "past", PAYMENTS, payments=table[:-150]), store, watcher=QUIET)
    arriving = [Nodes(f"payment:{row['id']}", row) for row in table[-150:].to_dict("records")]
    items = (item for node in arriving for item in (streamed.predict(node), streamed.update(node)))
    with Background(ServerSettings(store, directory / "models", port=0)) as server:
        results = list(server.client.stream(items))[::2]
    risks = [result.probabilities[0, result.label_names.index("fraud")] for result in results]
    assert risks == pytest.approx(evaluated.result.predictions["probability"], abs=1e-4)


def test_the_probability_is_of_one_label_whichever_is_rarer_among_the_scored_rows(fraud, tmp_path):
    directory, evaluated = fraud
    table = create_payments()
    table.loc[1350:1480, "label"] = "fraud"
    data = write_tables(tmp_path, PAYMENTS, payments=table)
    run("evaluate", data, "--models", directory / "models", "--predictions", tmp_path / "scored.csv")
    scored = pd.read_csv(tmp_path / "scored.csv")
    assert (scored.label == "fraud").mean() > 0.8 and set(scored.positive_label) == {"fraud"}
    assert scored.probability.tolist() == pytest.approx(evaluated.result.predictions["probability"], abs=1e-4)
    with pytest.raises(InvalidInputError, match=r"must end in \.parquet or \.csv"):
        run("evaluate", data, "--models", directory / "models", "--predictions", tmp_path / "scored.xlsx")


def test_a_csv_cell_stays_text_in_a_spreadsheet(tmp_path):
    write_table(
        tmp_path / "out.csv", pa.table({"id": ["=1+1", "@a", "-1", "-a"], "label": [["a", "b"], [], ["+x"], []]})
    )
    assert (tmp_path / "out.csv").read_text().replace('"', "").split() == [
        "id,label",
        "'=1+1,a;b",
        "'@a,",
        "-1,'+x",
        "'-a,",
    ]


def test_a_new_model_reads_categories_in_any_case_and_unicode_form(fraud, tmp_path):
    directory, _ = fraud
    api.load(directory, tmp_path / "graph.sqlite", watcher=QUIET)
    spellings = [("web", "café"), ("WEB", "CAFÉ"), ("Web", "cafe\u0301"), ("till", "café"), ("web", "cafe")]
    rows = [{"card": "c1", "channel": channel, "note": note} for channel, note in spellings]
    with api.LocalClient(tmp_path / "graph.sqlite", directory / "models") as client:
        vectors = client.embed(Nodes(["payment:new"] * len(rows), rows)).vectors
    assert (np.abs(vectors - vectors[0]).max(axis=1) < 1e-5).tolist() == [True, True, True, False, False]


def test_raw_text_a_blank_and_an_unseen_category_give_one_vector_by_file_and_by_call(fraud, tmp_path):
    directory, _ = fraud
    row = {
        "time": "2025-01-01T01:00:00+01:00",
        "card": "c1",
        "shop": "s3",
        "amount": None,
        "channel": "drone",
        "note": "Urgent: RENT!",
    }
    api.load(directory, store := tmp_path / "g.db", watcher=QUIET)
    with api.LocalClient(store, directory / "models") as client:
        by_call = client.embed(Nodes("payment:new", row)).vectors
        api.load(write_tables(tmp_path / "more", PAYMENTS, payments=[{"id": "new", **row}]), store, watcher=QUIET)
        assert_same_vectors(client.embed("payment:new").vectors, by_call)


def test_an_example_samples_only_what_is_strictly_earlier(tmp_path):
    edges = {"source": ["a", "b", "c", "x", "x"], "target": ["b", "c", "d", "y", "y"], "time": [1, 3, 5, 77, 36]}
    data = read_dataset(api.Graph.from_tables(None, edges), QUIET, with_labels=False)
    sides = np.zeros((1, 1), SIDE)
    sides["fanout"], sides["timed"] = 5, True

    def sample_leaves(node, time):
        seeds, when = np.array([data.ids.index(node)]), np.array([time * 10**6])
        trees = History(data).sample(
            seeds, when, np.zeros(1, np.int64), [sides, sides], np.zeros(len(data.edges), np.bool_)
        )
        return b"".join(data.ids[leaf] for leaf in trees.leaves), len(trees.levels[1][1]) - 1

    assert [sample_leaves(b"c", 4), sample_leaves(b"c", 3)] == [(b"cba", 1), (b"c", 0)]
    assert [sample_leaves(b"x", time) for time in (36, 50, 99)] == [(b"x", 0), (b"xy", 1), (b"xy", 1)]


def test_labels_that_only_later_rows_give_away_score_as_chance(tmp_path, rng):
    table = create_payments(3000, seed=1).assign(label=rng.choice(["fraud", "fine"], 3000))
    frauds = table[table.label == "fraud"]
    layout = PAYMENTS + '[nodes.chargeback]\nfile = "chargebacks.csv"\n[edges.disputes]\nfile = "disputes.csv"\n'
    write_tables(
        tmp_path,
        layout,
        payments=table,
        chargebacks={"id": frauds.id, "time": frauds.time + pd.Timedelta("1s")},
        disputes={"chargeback_id": frauds.id, "payment_id": frauds.id},
    )
    assert train_and_evaluate(tmp_path, epochs=4).result.scores["model"]["roc_auc"] < 0.6


def test_the_future_does_not_shape_the_model(tmp_path):
    """The val rows, from 320 on, decide only the calibration. The test rows, from 360 on, decide nothing."""
    table, models = create_payments(400), []
    for start in 400, 360, 320:
        is_past = table.index < start
        changed = table.assign(amount=table.amount.where(is_past, 1e6), channel=table.channel.where(is_past, "x"))
        directory = write_tables(tmp_path / str(start), PAYMENTS, payments=changed)
        models.append(api.train(directory, directory / "m", epochs=1, watcher=QUIET).model)
    assert models[0].id == models[1].id
    assert len({remove_calibration(model).id for model in models}) == 1


def test_a_featureless_neighbours_identity_carries_the_label_in_a_directed_graph(tmp_path, rng):
    authors = rng.integers(40, size=900)
    write_tables(
        tmp_path,
        nodes__paper={"id": range(900), "pages": rng.random(900), "label": np.array(["a", "b", "c"])[authors % 3]},
        edges__author__paper={"source": authors, "target": range(900)},
    )
    data = api.Graph.from_files(tmp_path, directed=True)
    api.train(data, tmp_path / "m", epochs=15, watcher=QUIET)
    assert api.evaluate(data, tmp_path / "m", watcher=QUIET).result.scores["model"]["accuracy"] > 0.95
    api.load(data, tmp_path / "g.db", watcher=QUIET)
    with api.LocalClient(tmp_path / "g.db", tmp_path / "m") as client:
        assert client.predict(Nodes("paper:new", {"pages": 0.5}, ["author:4"])).labels == [["b"]]
        before = client.embed("author:4").vectors
        client.update(Nodes("paper:new", {"pages": 0.5}, ["author:4"]))
        assert_same_vectors(client.embed("author:4").vectors, before)


def test_a_table_of_numbers_labels_one_node_at_many_times(tmp_path, rng):
    """A shop's next sale is near its last one."""
    shops, days = np.repeat(np.arange(30), 40), np.tile(pd.date_range("2024-01-01", periods=40), 30)
    sales = 100 + np.cumsum(rng.standard_normal((30, 40)), axis=1).ravel() + 5 * shops
    layout = """
        [nodes.day]
        file = "days.csv"
        [nodes.sale]
        file = "sales.csv"
        time = "day.date"
        links = { shop = "shop", day = "day" }
        [tasks.next]
        file = "next.csv"
        kind = "shop"
        predict = "number"
        [tasks.other]
        recommend = "sale.shop"
    """
    write_tables(
        tmp_path,
        layout,
        days={"id": range(40), "date": days[:40]},
        sales={"id": range(1200), "shop": shops, "day": np.tile(range(40), 30), "total": sales},
        next=pd.DataFrame({"id": shops, "date": days, "label": sales})[days > days[0]],
    )
    with pytest.raises(InvalidInputError, match='Choose one of "next", "other"'):
        api.train(tmp_path, tmp_path / "m", watcher=QUIET)
    where = "--models", tmp_path / "m"
    run("train", tmp_path, "--task", "next", "--epochs", 20, *where)
    scores = api.evaluate(tmp_path, tmp_path / "m", watcher=QUIET).result.scores
    assert scores["model"]["mae"] < 6 < 25 < scores["features_only"]["mae"]
    api.load(tmp_path, tmp_path / "g.db", watcher=QUIET)
    with api.LocalClient(tmp_path / "g.db", tmp_path / "m") as client:
        result = client.predict(["shop:0", "shop:29"], explain=True)
        assert result.numbers == pytest.approx(sales[[39, -1]], abs=15) and list(result.to_frame())[:2] == [
            "id",
            "number",
        ]
        client.update(Nodes("sale:late", {"shop": 0, "day": 3, "total": 1}))
        assert client.get_nodes("sale:late")[0].time == "2024-01-04T00:00:00Z"


def test_an_edge_list_alone_trains_with_no_labels_from_the_store(tmp_path, rng):
    pairs = rng.integers(50, size=(1500, 2)) * 4 + rng.integers(4, size=(1500, 1))
    np.savetxt(tmp_path / "messages.txt", np.column_stack([pairs, 1_600_000_000 + np.arange(1500)]), "%d")
    api.load(tmp_path / "messages.txt", store := tmp_path / "g.db", watcher=QUIET)
    api.train(None, tmp_path / "m", unsupervised=True, from_store=store, epochs=12, watcher=QUIET)
    assert api.evaluate(None, tmp_path / "m", from_store=store, watcher=QUIET).result.link_auc["model"] > 0.75


def test_a_model_refuses_a_graph_that_it_does_not_fit_and_says_what_to_do(fraud, tmp_path):
    directory, _ = fraud
    for options, message in [
        ({"half_life": "1d"}, "`half_life` is 0 s in the model"),
        ({"ignore_columns": "amount"}, 'takes "amount"'),
    ]:
        api.load(api.Graph.from_files(directory, **options), tmp_path / "g.db", replace=True, watcher=QUIET)
        with pytest.raises(ModelError, match=message):
            api.LocalClient(tmp_path / "g.db", directory / "models")
