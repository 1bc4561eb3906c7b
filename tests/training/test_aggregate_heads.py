"""Tasks that need history aggregates or trees, trained through the API with a small network."""

import numpy as np
import pandas as pd
import pytest

from sageserve import api
from sageserve.api import QUIET
from sageserve.errors import InvalidInputError
from sageserve_model_store.versions import ModelStore
from sageserve_training.report import build_score_table
from tests.support.record_datasets import write_tables

SMALL = {"dim": 8, "fanouts": [2], "watcher": QUIET}
START = pd.Timestamp("2024-01-01")
ORDERS = """
[nodes.order]
file = "orders.csv"
links = { customer = "customer" }

[tasks.main]
file = "labels.csv"
kind = "customer"
id = "customer"
time = "date"
"""
CUSTOMERS = """
[nodes.customer]
file = "customers.csv"
links = { shop = "shop" }
"""


def train_and_evaluate(directory, **options):
    api.train(directory, directory / "models", **SMALL | options)
    return api.evaluate(directory, directory / "models", watcher=QUIET)


def write_orders(directory, orders, labels):
    """`orders` and `labels` have a column `day`."""
    orders = orders.assign(id=range(len(orders)), time=START + pd.to_timedelta(orders.day, "D").dt.round("s"))
    labels = labels.assign(date=START + pd.to_timedelta(labels.day, "D"))
    return write_tables(directory, ORDERS, orders=orders.drop(columns="day"), labels=labels.drop(columns="day"))


@pytest.fixture(scope="module")
def churn(tmp_path_factory):
    """Each customer orders steadily and then stops, so only the time since the last order tells who has churned."""
    rng = np.random.default_rng(0)
    lifetimes = rng.uniform(20, 500, 200)
    orders = pd.DataFrame({"customer": np.arange(200).repeat(100), "day": rng.uniform(0, 500, 20_000)})
    orders = orders[orders.day < lifetimes[orders.customer]].assign(amount=lambda rows: rng.random(len(rows)))
    labels = pd.DataFrame([(customer, day) for day in range(30, 330, 30) for customer in range(200)])
    labels = labels.set_axis(["customer", "day"], axis=1)
    labels["label"] = np.where(labels.day > lifetimes[labels.customer], "churned", "active")
    directory = write_orders(tmp_path_factory.mktemp("churn"), orders, labels)
    return directory, train_and_evaluate(directory)


def test_churn_is_learned_from_the_time_since_the_last_order(churn):
    result = churn[1].result
    assert result.scores["model"]["roc_auc"] > 0.95 > 0.6 > result.scores["features_only"]["roc_auc"]
    assert list(result.scores) == ["model", "network", "trees", "features_only"]
    assert len(build_score_table(result)) == 5
    assert churn[1].model.spec.event_kinds == ()


def test_the_server_gives_the_probabilities_of_evaluate_at_each_labels_time(churn, tmp_path):
    directory, evaluated = churn
    predictions = pd.DataFrame(evaluated.result.predictions)
    api.load(directory, tmp_path / "graph.db", watcher=QUIET)
    with api.LocalClient(tmp_path / "graph.db", directory / "models") as client:
        for time, rows in predictions.groupby("time"):
            served = client.predict(rows.id.tolist(), as_of=time.isoformat())
            column = served.label_names.index(evaluated.result.positive_label)
            assert served.probabilities[:, column] == pytest.approx(rows.probability, abs=1e-5)


def test_val_is_scored_by_a_fit_that_did_not_see_it(churn):
    directory, evaluated = churn
    versions = ModelStore(directory / "models")
    holdout = versions.load_for_evaluation(1, scores_validation=True)
    assert holdout.id != versions.load_for_evaluation(1).id == evaluated.model.id
    assert not evaluated.result.remarks
    assert "held val out" in api.evaluate(directory, directory / "models", split="val", watcher=QUIET).result.remarks[0]


def test_one_seed_gives_one_model(churn, tmp_path):
    assert api.train(churn[0], tmp_path, **SMALL).model.id == churn[1].model.id


@pytest.mark.parametrize("options", [{}, {"epochs": 1, "class_weights": True}])
def test_a_label_that_is_the_colour_of_the_last_order_is_learned(tmp_path, rng, options):
    orders = pd.DataFrame({"customer": np.arange(80).repeat(10), "day": np.tile(np.arange(0, 100, 10), 80)})
    orders["colour"] = rng.choice(["red", "green", "blue"], len(orders))
    labels = orders.assign(day=orders.day + 1).rename(columns={"colour": "label"})
    assert (
        train_and_evaluate(write_orders(tmp_path, orders, labels), **options).result.scores["model"]["accuracy"] > 0.98
    )


def test_several_labels_are_learned_from_an_untimed_rows_own_columns(tmp_path, rng):
    table = pd.DataFrame({"id": range(600), "shop": rng.integers(6, size=600), "age": rng.uniform(20, 80, 600)})
    table["label"] = [
        f"{'old' if row.age > 50 else 'young'}|{'north' if row.shop < 2 else 'south'}" for row in table.itertuples()
    ]
    evaluated = train_and_evaluate(write_tables(tmp_path, CUSTOMERS, customers=table), epochs=1)
    assert evaluated.model.spec.classifier.multi_label and not evaluated.model.spec.windows
    assert evaluated.result.scores["trees"]["accuracy"] > 0.95


@pytest.mark.parametrize(("loss", "expected"), [(None, [4, 20, 40]), ("absolute", [0, 0, 0])])
def test_a_target_that_is_mostly_zero_is_predicted_by_its_mean(tmp_path, rng, loss, expected):
    tiers = rng.integers(3, size=3000)
    spend = (rng.random(3000) < 0.25) * np.array([16, 80, 160])[tiers] * rng.uniform(0.8, 1.2, 3000)
    table = {"id": range(3000), "tier": np.array(["a", "b", "c"])[tiers], "shop": rng.integers(5, size=3000)}
    directory = write_tables(tmp_path, CUSTOMERS + 'predict = "number"', customers=table | {"label": spend})
    predictions = pd.DataFrame(train_and_evaluate(directory, loss=loss).result.predictions)
    means = predictions.prediction.groupby(tiers[predictions.id.str.removeprefix("customer:").astype(int)]).mean()
    assert means.tolist() == pytest.approx(expected, rel=0.2, abs=3)


def test_a_loss_is_refused_for_labels(churn, tmp_path):
    with pytest.raises(InvalidInputError, match="`loss` applies only to a model that predicts a number"):
        api.train(churn[0], tmp_path, loss="squared", **SMALL)


def test_a_model_reads_no_aggregates_if_only_the_neighbours_tell_the_label(tmp_path, rng):
    """The customers' own column is noise, and each shop has one customer, so its id tells nothing either."""
    sizes = rng.random(800)
    customers = {"id": range(800), "shop": range(800), "age": rng.random(800), "label": np.where(sizes > 0.5, "a", "b")}
    layout = CUSTOMERS + '[nodes.shop]\nfile = "shops.csv"'
    evaluated = train_and_evaluate(
        write_tables(tmp_path, layout, customers=customers, shops={"id": range(800), "size": sizes})
    )
    assert evaluated.result.scores["model"]["accuracy"] > 0.9
    assert evaluated.model.spec.aggregates is evaluated.model.spec.trees is None
