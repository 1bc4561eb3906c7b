"""`export --predictions` on a dense graph. tests/server/test_trained_events.py covers a timed one."""

import csv
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest

from sageserve import api
from sageserve.errors import InvalidInputError, PreconditionError
from sageserve_model_store.versions import ModelStore
from tests.support.commands import run
from tests.support.record_datasets import write_tables
from tests.support.samples import create_random_model

IDS = ["=1+1", "@sum", *(f"n{index}" for index in range(300))]


@pytest.fixture
def store(tmp_path, rng):
    nodes = {"id": IDS, "x": rng.normal(size=len(IDS)), "y": rng.normal(size=len(IDS))}
    directory = write_tables(tmp_path / "data", nodes=nodes, edges={"source": IDS[:-1], "target": IDS[1:]})
    api.load(directory, tmp_path / "graph.db", watcher=api.QUIET)
    return tmp_path / "graph.db"


def publish_model(directory, predicts_number=False, **options):
    model = create_random_model(width=2, **options)
    ModelStore(directory).publish(replace(model, spec=replace(model.spec, predicts_number=predicts_number)))
    return directory


@pytest.mark.parametrize(
    "options",
    [{"labels": "abc"}, {"labels": "abc", "multi_label": True}, {"labels": ["spend"], "predicts_number": True}],
)
def test_the_file_has_the_columns_and_values_of_predict(store, tmp_path, options):
    models, out = publish_model(tmp_path / "models", **options), tmp_path / "scores.parquet"
    assert "302 predictions" in run("export", out, "--predictions", "--store", store, "--models", models)
    exported = pd.read_parquet(out)
    if options.get("multi_label"):
        exported["label"] = exported.label.map(", ".join)
    with api.LocalClient(store, models) as client:
        expected = client.predict(exported.id.tolist()).to_frame()
    assert sorted(exported.id) == sorted(IDS)
    pd.testing.assert_frame_equal(exported, expected, check_dtype=False, atol=1e-5)


@pytest.mark.parametrize("multi_label", [False, True])
def test_csv_cells_are_not_formulas(store, tmp_path, multi_label):
    models = publish_model(tmp_path / "models", labels=["=a()", "-b"], multi_label=multi_label)
    for name in "scores.csv", "scores.parquet":
        api.export(tmp_path / name, store, models, predictions=True, watcher=api.QUIET)
    header, *rows = csv.reader((tmp_path / "scores.csv").read_text().splitlines())
    assert header == ["id", "label", "p(=a())", "p(-b)"]
    assert {row[0] for row in rows} == {"'=1+1", "'@sum", *IDS[2:]}
    assert {row[1] for row in rows} - {""} and all(row[1][:1] in ("'", "") for row in rows)
    expected = pd.read_parquet(tmp_path / "scores.parquet")["p(-b)"]
    assert np.array([row[3] for row in rows], np.float32).tolist() == expected.tolist()


def test_an_invalid_export_writes_no_file(store, tmp_path):
    labelled, unlabelled = publish_model(tmp_path / "a", labels="ab"), publish_model(tmp_path / "b")
    options = {"predictions": True, "watcher": api.QUIET}
    with pytest.raises(PreconditionError, match="no classifier"):
        api.export(tmp_path / "out.csv", store, unlabelled, **options)
    with pytest.raises(InvalidInputError, match=r"must end in \.parquet or \.csv"):
        api.export(tmp_path / "out.npy", store, labelled, **options)
    with pytest.raises(InvalidInputError, match="Give one of them"):
        api.export(tmp_path / "out.parquet", store, labelled, top_k=3, **options)
    assert not list(tmp_path.glob("*out*"))
