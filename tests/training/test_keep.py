"""The option `keep` of training."""

import pytest

from sageserve import api
from sageserve.api import QUIET
from sageserve.api.data import as_graph
from sageserve.api.datasets import apply_keep
from sageserve.errors import InvalidInputError
from sageserve_graph_store.timestamps import DAY, SECOND
from sageserve_model_store.versions import ModelStore
from tests.support.commands import run
from tests.support.record_datasets import PAYMENTS, create_payments, read_tables, write_tables


def test_a_model_records_keep_from_the_flag_or_else_from_the_config(tmp_path):
    directory = write_tables(tmp_path, f'keep = "2d"\n{PAYMENTS}', payments=create_payments(400))
    assert api.train(directory, tmp_path / "models", epochs=1, watcher=QUIET).model.spec.keep == 2 * DAY
    run("train", directory, "--models", tmp_path / "models", "--epochs", 1, "--keep", "1d")
    assert ModelStore(tmp_path / "models").load(2).spec.keep == DAY


def test_a_load_accepts_a_config_with_keep_and_stores_every_row(tmp_path):
    directory = write_tables(tmp_path, f'keep = "1h"\n{PAYMENTS}', payments=create_payments(100))
    assert api.load(directory, tmp_path / "graph.sqlite", watcher=QUIET).summary.kinds["payment"] == 100


def test_keep_counts_the_steps_of_a_counter():
    edges = {"file": {"source": ["a", "b"], "target": ["b", "c"], "time": [1, 2]}}
    graph = as_graph(api.Graph.from_layout({"keep": 30, "edges": {"pays": edges}}))
    assert apply_keep(read_tables(graph), graph.keep).keep == 30 * SECOND


@pytest.mark.parametrize(
    ("dropped", "keep", "message"),
    [(["time"], "90d", "but the graph has no times"), ([], 90, "Add a unit"), ([], "0d", "expected a length")],
)
def test_an_invalid_keep_is_refused(tmp_path, dropped, keep, message):
    directory = write_tables(tmp_path, PAYMENTS, payments=create_payments(100).drop(columns=dropped))
    with pytest.raises(InvalidInputError, match=f"`keep` is .*{message}"):
        api.train(directory, tmp_path / "models", keep=keep, watcher=QUIET)
