"""Tables with several timed rows for one id."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pytest

from sageserve import api
from sageserve.api import QUIET
from sageserve.api.datasets import read_dataset
from sageserve_engine.request import Request
from sageserve_graph_store.batches import NodeBatch
from sageserve_graph_store.timestamps import SECOND
from sageserve_model_store.model import Model
from sageserve_tables.dataset import TEST, TRAIN
from sageserve_tables.dataset_builder import build_from_store
from sageserve_training.baselines import build_input_matrix
from sageserve_training.embedder import Embedder
from sageserve_training.encoders import fit_encoding
from sageserve_training.training_graph import TrainingGraph
from tests.support.engines import create_test_engine
from tests.support.record_datasets import FAULTS, extract_contents, read_tables, write_tables
from tests.support.reference import assert_same_vectors
from tests.support.row_replay import LAST_TIME, create_tables, to_graph

CUSTOMERS = '[nodes.customer]\nfile = "customers*.csv"\ntime = "at"\nlinks = { plan = "plan" }\n'
TASK = '[tasks.churn]\nfile = "labels.csv"\nkind = "customer"\n'
ROWS = {"id": [1, 1, 1, 2], "at": [30, 10, 20, 20], "balance": [3.5, 1.5, 2.5, 9.5], "plan": ["c", "a", "b", "a"]}


def read_baseline_inputs(data):
    """Return each example's code of its plan, and its balance, with -1 for a blank."""
    nodes, times, *_ = data.examples
    return np.nan_to_num(build_input_matrix(data, nodes, times, len(nodes))[0], nan=-1)[:, [0, -1]].T.tolist()


def score(name, models, **options):
    api.train(FAULTS / name, models, watcher=QUIET, **options)
    return api.evaluate(FAULTS / name, models, watcher=QUIET).result.scores


def test_labels_that_follow_the_row_before_them_are_learned(tmp_path):
    scores = score("row-versions", tmp_path, epochs=15)
    assert min(scores["model"]["roc_auc"], scores["features_only"]["roc_auc"]) > 0.95


def test_labels_that_only_a_later_row_gives_away_score_as_chance(tmp_path):
    scores = score("row-versions-baseline-leak", tmp_path, epochs=15)
    assert max(scores["model"]["roc_auc"], scores["features_only"]["roc_auc"]) < 0.7


def test_a_label_of_a_task_sees_the_last_row_before_it_or_a_blank(tmp_path):
    labels = {"id": 1, "time": [5, 10, 15, 20, 25, 35], "label": list("xyxyxy")}
    plans, balances = read_baseline_inputs(
        read_tables(write_tables(tmp_path, CUSTOMERS + TASK, customers=ROWS, labels=labels))
    )
    assert balances == [-1, 1.5, 1.5, 1.5, 2.5, 3.5]
    assert plans[:4] == [-1, 0, 0, 0] and sorted(plans[4:]) == [1, 2]


def test_each_labelled_row_is_an_example_that_sees_that_row(tmp_path):
    rows = ROWS | {"label": ["x", "y", None, "x"], "split": ["test", "train", "train", "test"]}
    data = read_tables(write_tables(tmp_path, CUSTOMERS, customers=rows))
    assert [data.ids[node] for node in data.examples.nodes] == [b"customer:1", b"customer:1", b"customer:2"]
    assert (data.examples.times // SECOND).tolist() == [10, 30, 20]
    assert (data.examples.split.tolist(), data.split[:2].tolist()) == ([TRAIN, TEST, TEST], [TRAIN, TEST])
    assert read_baseline_inputs(data)[1] == [1.5, 3.5, 9.5]


def test_encoders_are_fitted_on_the_rows_of_the_training_period(tmp_path):
    data = read_tables(write_tables(tmp_path, CUSTOMERS, customers=ROWS | {"at": [30, 10, 20, 40]}))
    encoding = fit_encoding(data, np.ones(len(data.ids), np.bool_), np.empty(0, np.int64), 20 * SECOND)
    assert encoding.column_scalings[0][0].tolist() == [2]  # the middle of one ramp, from 1.5 to 2.5


@pytest.mark.parametrize(("setting", "added"), [("drop_dangling = true\n", []), ("", [b"plan:b"])])
def test_an_earlier_key_to_an_unknown_node_adds_it_or_is_left_out(tmp_path, setting, added):
    layout = setting + CUSTOMERS + '[nodes.plan]\nfile = "plans.csv"\n'
    data = read_tables(write_tables(tmp_path, layout, customers=ROWS, plans={"id": ["a", "c"], "price": [1.5, 2.5]}))
    assert sorted(data.ids[target] for target in data.edges.targets) == [b"plan:a", b"plan:a", *added, b"plan:c"]


@pytest.mark.parametrize("is_one_load", [True, False])
def test_a_store_has_the_latest_merged_row_that_training_has(tmp_path, settings_for, is_one_load):
    ages = {"id": [1, 2], "at": [25, 25], "age": [40.5, 50.5], "plan": ["a", None]}
    tables = {"customers1": pd.DataFrame(ROWS)[1:], "customers2": ages, "customers3": pd.DataFrame(ROWS)[:1]}
    directory, settings = write_tables(tmp_path / "all", CUSTOMERS, **tables), settings_for("sqlite")
    for name in [""] if is_one_load else tables:
        part = write_tables(tmp_path / name, CUSTOMERS, **{name: tables[name]}) if name else directory
        api.load(part, settings, watcher=QUIET)
    with settings.opened() as store:
        nodes, edges = extract_contents(build_from_store(store))
    assert nodes["customer:1"] == (repr({"balance": 3.5, "age": 40.5}), 30 * SECOND)
    assert nodes["customer:2"] == (repr({"balance": 9.5, "age": 50.5}), 25 * SECOND)
    assert edges == {("customer.plan", "customer:1", "plan:c", 30 * SECOND)}
    trained_nodes, trained_edges = extract_contents(build_from_store(read_tables(directory).open_store()))
    assert (trained_edges, trained_nodes | nodes) == (edges, trained_nodes)


def test_a_load_counts_earlier_versions_apart_from_duplicates(tmp_path):
    directory = write_tables(tmp_path, CUSTOMERS, customers=pd.DataFrame(ROWS).take([0, 0, 1, 2, 3]))
    description = api.load(directory, tmp_path / "graph.sqlite", watcher=QUIET).summary.describe()
    assert "repeated nodes dropped: 1" in description and "trained on but not stored: 2" in description


@pytest.mark.parametrize("keep", [0, 2 * SECOND])
def test_evaluation_gives_the_vectors_of_a_server_that_has_only_the_earlier_rows(tmp_path, keep):
    tables = create_tables(np.random.default_rng(0))
    model = api.train(to_graph(tables), tmp_path, unsupervised=True, epochs=1, dim=8, watcher=QUIET).model
    model = Model(replace(model.spec, keep=keep), model.weights, model.provenance)
    data = read_dataset(to_graph(tables), QUIET, with_labels=False, model=model)
    embedder = Embedder(model, TrainingGraph(data))
    for time in range(5, LAST_TIME + 2):
        earlier = {name: [row for row in rows if row.get("at", 0) < time] for name, rows in tables.items()}
        past = read_dataset(to_graph(earlier, drop_dangling=True), QUIET, with_labels=False, model=model)
        request = Request(NodeBatch.from_lists(past.ids, None, None, None), as_of=str(time))
        expected = create_test_engine(past.open_store(), model).embed(request).vectors
        assert_same_vectors(embedder.embed(np.array(list(map(data.ids.index, past.ids))), time * SECOND), expected)
