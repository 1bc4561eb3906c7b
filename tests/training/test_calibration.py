"""Calibrated probabilities, the figures that `evaluate` gives for them, and scoring later labels alone."""

import numpy as np
import pandas as pd
import pytest
from scipy.special import expit, softmax

from sageserve import api
from sageserve.api import QUIET
from sageserve.errors import InvalidInputError
from sageserve_model_store.versions import ModelStore
from sageserve_tables.dataset import TEST, Labels
from sageserve_training.calibration import fit_calibration
from sageserve_training.evaluation import evaluate
from sageserve_training.probability_metrics import find_thresholds, measure_calibration
from tests.support.commands import run, run_json
from tests.support.datasets import create_communities, replace_dense, write_dataset
from tests.support.record_datasets import write_tables
from tests.support.samples import create_random_model, remove_calibration

ORDERS = """
[nodes.order]
file = "orders.csv"
time = "time"
links = { customer = "customer" }

[tasks.active]
kind = "customer"
"""
WINDOW = 'events = "order"\ntarget = "count(*) > 2"\nhorizon = "20d"\n'


@pytest.mark.parametrize("label_count, multi_label", [(2, False), (5, False), (3, True)])
@pytest.mark.parametrize("is_weighted", [False, True])
def test_distorted_logits_are_mapped_back_to_the_true_probabilities(rng, label_count, multi_label, is_weighted):
    def activate(logits):
        return expit(logits) if multi_label else softmax(logits, axis=1)

    logits = rng.normal(size=(20_000, label_count)) * 1.5 - np.arange(label_count) / 2
    is_max = (noisy := logits + rng.gumbel(size=logits.shape)) == noisy.max(axis=1, keepdims=True)
    truth = rng.random(logits.shape) < expit(logits) if multi_label else is_max
    weights = np.float32(1 + 3 * np.arange(label_count)) if is_weighted else None
    distorted = np.float32(
        logits * (2 + multi_label * np.arange(label_count)) + (np.log(weights) if is_weighted else 0)
    )
    calibrated = fit_calibration(distorted, truth, multi_label, weights).calibrate_logits(distorted)
    assert np.abs(activate(distorted) - activate(logits)).mean() > 0.05
    assert np.abs(activate(calibrated) - activate(logits)).mean() < 0.01
    if label_count > 2 and not (multi_label or is_weighted):
        assert (calibrated.argmax(axis=1) == distorted.argmax(axis=1)).all()


@pytest.mark.parametrize("outcomes", ["separable", "reversed", "constant"])
def test_degenerate_val_rows_keep_the_ranking(outcomes):
    scores = np.linspace(-3, 3, 40, dtype=np.float32)
    is_positive = {"separable": scores > 0, "reversed": scores < 0, "constant": scores > 9}[outcomes]
    logits, truth = np.stack([0 * scores, scores], 1), np.stack([~is_positive, is_positive], 1)
    probabilities = softmax(fit_calibration(logits, truth, False, None).calibrate_logits(logits), axis=1)[:, 1]
    assert (np.diff(probabilities) > 0).all() and probabilities[0] > 0 and probabilities[-1] < 1


def test_figures_equal_those_worked_out_on_paper():
    scores, is_positive = np.float32([0.25, 0.25, 0.75, 0.75]), np.array([False, True, True, True])
    figures = measure_calibration(
        np.stack([~is_positive, is_positive], 1), np.stack([1 - scores, scores], 1), multi_label=False, positive=1
    )
    assert (figures["expected_error"], figures["brier_score"]) == (0.25, 0.1875)
    assert figures["log_loss"] == pytest.approx(-np.log([0.75, 0.25, 0.75, 0.75]).mean())
    assert [(each["rows"], each["observed"]) for each in figures["bins"]] == [(2, 0.5), (2, 1)]
    thresholds = find_thresholds(is_positive, scores)
    assert thresholds["50%"] == {"threshold": 0.75, "precision": 1, "recall": 2 / 3, "flagged": 0.5}
    assert thresholds["90%"] == {"threshold": 0.25, "precision": 0.75, "recall": 1, "flagged": 1}


def test_a_dense_model_is_calibrated_with_the_same_labels_and_scores_a_table_with_no_training_rows(tmp_path):
    data = create_communities(900, signal=0.5)
    directory, models = write_dataset(data, tmp_path / "data"), tmp_path / "models"
    api.train(directory, models, epochs=4, dim=16, watcher=QUIET)
    model = ModelStore(models).load()
    calibrated, raw = evaluate(model, data), evaluate(remove_calibration(model), data)
    assert calibrated.predictions["prediction"] == raw.predictions["prediction"]
    assert calibrated.calibration["log_loss"] < raw.calibration["log_loss"]
    assert calibrated.calibration["expected_error"] < min(0.06, raw.calibration["expected_error"])

    labels = data.node_labels
    two_classes = Labels(labels.names[:2], (data.split == TEST) & (labels.values < 2), labels.values % 2)
    result = evaluate(model, replace_dense(data, labels=two_classes))
    assert (result.classifier, result.nodes) == ("own", two_classes.known.sum())
    assert "features_only" not in result.scores and result.scores["model"]["accuracy"] > 0.9
    result = api.evaluate(directory, models, split="all", watcher=QUIET).result
    assert result.nodes == 900 and "including any that the model was trained on" in result.remarks[0]


def test_rows_with_one_label_each_are_scored_by_a_multi_label_model():
    data = create_communities(60, classes=2)
    data = replace_dense(data, split=np.full(60, TEST, np.int8))
    result = evaluate(create_random_model(width=40, labels="abc", multi_label=True), data)
    assert result.classifier == "own" and result.predictions["label"][:2] == [["a"], ["b"]]
    with pytest.raises(InvalidInputError, match="does not predict these labels"):
        evaluate(create_random_model(width=40, labels="xy"), data)


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    """Return the directory and the orders. The model has class weights, and has seen the first 240 of 300 days."""
    rng, directory = np.random.default_rng(0), tmp_path_factory.mktemp("orders")
    customers = np.repeat(np.arange(400), 1 + rng.poisson(rng.gamma(1.5, 10, 400)))
    times = pd.Timestamp("2020-01-01") + pd.to_timedelta(rng.integers(301, size=len(customers)), "D")
    orders = pd.DataFrame(
        {"id": range(len(customers)), "customer": customers, "time": times, "amount": 1 + customers % 7}
    )
    write_tables(directory, ORDERS + WINDOW, orders=orders[orders.time <= times.min() + pd.Timedelta(days=240)])
    api.train(directory, directory / "models", dim=8, fanouts=[3, 2], class_weights=True, watcher=QUIET)
    return directory, orders


def test_class_weights_and_the_blend_give_calibrated_probabilities_everywhere(trained, tmp_path):
    directory, models, store = trained[0], trained[0] / "models", tmp_path / "graph.db"
    result = run_json("evaluate", directory, "--models", models, "--predictions", tmp_path / "scored.parquet")
    scored, figures = pd.read_parquet(tmp_path / "scored.parquet"), result["calibration"]
    assert ModelStore(models).load().spec.aggregates and result["positive_label"] == "true"
    assert figures["observed"] < 0.15 and figures["predicted"] == pytest.approx(figures["observed"], abs=0.04)
    assert (scored.prediction == "true").mean() > 2 * (scored.probability >= 0.5).mean()
    for each in result["thresholds"].values():
        assert (scored.label[scored.probability >= each["threshold"]] == "true").mean() == each["precision"]

    api.load(directory, store, watcher=QUIET)
    cutoff, last = scored.time.max(), scored[scored.time == scored.time.max()]
    api.export(tmp_path / "all.parquet", store, models, predictions=True, as_of=cutoff, watcher=QUIET)
    exported = pd.read_parquet(tmp_path / "all.parquet").set_index("id").loc[last.id]
    assert exported["p(true)"].tolist() == pytest.approx(last.probability.tolist(), abs=1e-4)
    assert exported.label.tolist() == last.prediction.tolist()
    minority = last.id[(last.prediction == "true") & (last.probability < 0.5)].tolist()[:1]
    with api.LocalClient(store, models) as client:
        assert client.predict(minority, as_of=cutoff, explain=True).explanations[0].label == "true"


def test_the_text_and_the_report_have_the_calibration_and_the_thresholds(trained, tmp_path):
    text = run("evaluate", trained[0], "--models", trained[0] / "models", "--report", tmp_path / "report.html")
    page = (tmp_path / "report.html").read_text()
    assert all("Threshold" in each and "expected error" in each for each in (text, page))
    assert "Reliability diagram" in page


def test_later_labels_with_no_split_are_all_scored_with_no_training_rows(trained, tmp_path):
    orders, models = trained[1], trained[0] / "models"
    labels = pd.DataFrame({"id": [*range(100)] * 2, "time": np.repeat(["2020-09-10", "2020-10-01"], 100)})
    labels["label"] = labels.id % 5 == 0
    write_tables(
        tmp_path, ORDERS + 'file = "labels.csv"', orders=orders, labels=labels.replace({True: "true", False: "false"})
    )
    result = api.evaluate(tmp_path, models, watcher=QUIET).result
    assert (result.nodes, result.classifier) == (200, "own") and "features_only" not in result.scores
    assert result.calibration["observed"] == 0.2


def test_windows_that_overlap_those_of_training_are_never_scored(trained, tmp_path):
    directory, orders = trained
    write_tables(tmp_path, ORDERS + WINDOW, orders=orders)
    result = api.evaluate(tmp_path, directory / "models", split="all", watcher=QUIET).result
    first_test_cutoff = api.evaluate(directory, directory / "models", watcher=QUIET).result.predictions["time"].min()
    assert result.predictions["time"].min() == first_test_cutoff
    write_tables(tmp_path, orders=orders[orders.time < "2020-06-01"])
    with pytest.raises(InvalidInputError, match="Every closed window starts before"):
        api.evaluate(tmp_path, directory / "models", watcher=QUIET)
