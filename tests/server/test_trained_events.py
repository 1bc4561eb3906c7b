"""A model that was trained on events, with aggregates and trees, gives `evaluate`'s scores in any order of arrival."""

import numpy as np
import pandas as pd
import pytest

from sageserve import api
from sageserve.api import QUIET
from sageserve_client import Nodes
from tests.support.fault_runs import run_with_faults
from tests.support.record_datasets import write_tables

LAYOUT = """
[nodes.payment]
file = "payments.csv"
time = "time"
links = { card = "card", shop = "shop" }
"""


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    """Return the models' directory, the payments, and the test payments with `evaluate`'s probabilities.

    A payment is fraud if it follows its card's previous one within a day. Times are rounded, so many are tied.
    """
    rng, directory = np.random.default_rng(0), tmp_path_factory.mktemp("payments")
    times = pd.Timestamp("2024-01-01") + pd.to_timedelta(6 * np.sort(rng.integers(240, size=1200)), "h")
    payments = pd.DataFrame({"id": range(1200), "time": times, "amount": rng.integers(1, 500, 1200)})
    payments = payments.assign(card=rng.integers(40, size=1200), shop=rng.integers(8, size=1200))
    distinct = payments[["card", "time"]].drop_duplicates()
    gaps = payments.merge(distinct.assign(gap=distinct.groupby("card").time.diff())).gap
    payments["label"] = np.where(gaps <= pd.Timedelta(days=1), "fraud", "ok")
    write_tables(directory, LAYOUT, payments=payments)
    model = api.train(directory, directory / "models", dim=8, fanouts=[3, 2], epochs=1, watcher=QUIET).model
    assert model.spec.windows and model.spec.event_kinds == ("payment",)
    result = api.evaluate(directory, directory / "models", watcher=QUIET).result
    predictions = pd.DataFrame(result.predictions)
    predictions["id"] = predictions.id.str.removeprefix("payment:").astype(int)
    if result.positive_label != "fraud":
        predictions["probability"] = 1 - predictions.probability
    return directory / "models", payments, payments.merge(predictions[["id", "probability"]])


@pytest.fixture
def client(trained, tmp_path):
    """Its graph has the payments before the test split."""
    models, payments, tested = trained
    api.load(
        write_tables(tmp_path, LAYOUT, payments=payments[~payments.id.isin(tested.id)]),
        tmp_path / "graph.db",
        watcher=QUIET,
    )
    with api.LocalClient(tmp_path / "graph.db", models) as client:
        yield client


def to_nodes(payments):
    return Nodes([f"payment:{number}" for number in payments.id], payments[["time", "amount", "card", "shop"]])


def predict_fraud(client, nodes):
    result = client.predict(nodes)
    return result.probabilities[:, result.label_names.index("fraud")]


def test_events_that_are_scored_and_then_stored_get_the_scores_of_evaluate_despite_ties(trained, client):
    tested = trained[2]
    assert tested.duplicated(["time", "shop"]).sum() > 20
    scores = []
    for index in range(len(tested)):
        scores += [*predict_fraud(client, nodes := to_nodes(tested[index : index + 1]))]
        client.update(nodes)
    assert scores == pytest.approx(tested.probability.tolist(), abs=1e-4)


def test_events_that_were_stored_in_any_order_get_the_scores_of_evaluate(trained, client):
    tested = trained[2].sample(frac=1, random_state=0)
    for start in range(0, len(tested), 20):
        client.update(to_nodes(tested[start : start + 20]))
    expected = pytest.approx(tested.probability.tolist(), abs=1e-4)
    assert predict_fraud(client, [f"payment:{number}" for number in tested.id]).tolist() == expected
    assert predict_fraud(client, to_nodes(tested)).tolist() == expected


@pytest.mark.parametrize("as_of", [None, "2024-01-20"])
def test_exported_predictions_equal_those_of_predict_in_every_shard(trained, client, tmp_path, as_of):
    models, payments, tested = trained
    stored = payments[~payments.id.isin(tested.id) & (payments.time < (as_of or "2025"))]
    for index in range(2):
        options = {"predictions": True, "shard": (index, 2), "as_of": as_of, "watcher": QUIET}
        api.export(tmp_path / f"{index}.parquet", tmp_path / "graph.db", models, **options)
    exported = pd.concat([pd.read_parquet(tmp_path / f"{index}.parquet") for index in range(2)], ignore_index=True)
    assert sorted(exported.id) == sorted(f"payment:{number}" for number in stored.id)
    expected = client.predict(exported.id.tolist(), as_of=as_of).to_frame()
    expected["as_of"] = pd.to_datetime(expected.as_of)
    pd.testing.assert_frame_equal(exported, expected, check_dtype=False, atol=1e-5)


def test_an_explanation_names_the_aggregate_that_decided(trained, client):
    first = trained[2][:1].assign(card=1000)
    client.update(to_nodes(first))
    second = first.assign(id=5000, time=first.time + pd.Timedelta(hours=6))
    (explanation,) = client.predict(to_nodes(second), explain=True).explanations
    assert explanation.label == "fraud"
    assert any("time since the last payment" in column.name for column in explanation.columns), explanation


def test_scores_as_of_any_time_survive_late_events_removals_and_kills(trained, tmp_path, cleanup, rng):
    models, payments, _ = trained

    def create_payments(count):
        """They are late, tied or newer, and overwrite stored ones, with new cards among them."""
        rows = payments.sample(count, random_state=rng)
        times = rows.time + pd.to_timedelta(6 * rng.integers(40, size=count), "h")
        return to_nodes(rows.assign(id=rng.choice(1500, count, False), time=times, card=rng.integers(44, size=count)))

    def create_update():
        if rng.random() < 0.15:
            return {"remove_nodes": [f"payment:{number}" for number in rng.integers(1500, size=3)]}
        return {"nodes": create_payments(rng.integers(1, 4))}

    def assert_same_answers(client, reference):
        stored = [f"payment:{number}" for number in range(0, 1500, 9)]
        for nodes in stored, create_payments(20):
            for as_of in None, payments.time.sample(random_state=rng).item():
                actual, expected = (
                    each.predict(nodes, as_of=as_of, skip_unknown_nodes=True) for each in (client, reference)
                )
                assert actual.as_of == expected.as_of
                np.testing.assert_allclose(actual.probabilities, expected.probabilities, atol=1e-4)

    run_with_faults(tmp_path, cleanup, rng, models.parent, models, create_update, assert_same_answers)
