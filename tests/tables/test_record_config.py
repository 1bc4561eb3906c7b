"""The settings that say how tables are read as records."""

import pytest

from sageserve import api
from sageserve.api import QUIET
from sageserve.errors import InvalidInputError
from tests.support.commands import run
from tests.support.record_datasets import PAYMENTS, create_payments, read_tables, write_tables


def test_numbers_alone_stay_a_dense_graph(tmp_path):
    write_tables(tmp_path, nodes={"id": [1, 2], "x": [1, 2], "name": ["a", "b"]}, edges={"source": [1], "target": [2]})
    assert read_tables(tmp_path).schema.is_dense
    assert not read_tables(api.Graph.from_files(tmp_path, typed=True)).schema.is_dense


@pytest.mark.parametrize(
    ("layout", "cause"),
    [
        (PAYMENTS + 'lable = "x"', 'has the key "lable"; its keys are "file"'),
        (PAYMENTS + 'ignore = ["amuont"]', 'no column "amuont" for ignore'),
        (PAYMENTS + 'time = "card.opened"', "not that kind's own time"),
        (PAYMENTS + 'numbers = ["channel"]', 'row 2: .* in column "channel" is not a plain number'),
        (PAYMENTS.replace("payments.csv", "*.parquet"), "No file matches"),
        (PAYMENTS.replace('"card", shop', '"payment", shop'), 'names "payment:c.*", which is not a node'),
        ("[nodes", "graph.toml: Expected"),
    ],
)
def test_an_error_in_the_config_is_named_and_nothing_is_written(tmp_path, layout, cause):
    with pytest.raises(InvalidInputError, match=cause):
        api.load(write_tables(tmp_path, layout, payments=create_payments(40)), tmp_path / "g.db", watcher=QUIET)
    assert not (tmp_path / "g.db").exists()


def test_a_column_called_category_is_the_label_only_where_nothing_else_is(tmp_path):
    items = {"id": range(40), "category": ["toy", "book"] * 20}
    edges = {"user_id": range(40), "item_id": range(40)}
    assert read_tables(write_tables(tmp_path, nodes__item=items, edges=edges)).examples.labels.names == ("book", "toy")
    data = read_tables(write_tables(tmp_path, nodes__user={"id": range(40), "label": ["a", "b"] * 20}))
    assert data.examples.labels.names == ("a", "b") and data.schema.kinds[0].columns[0].name == "category"


@pytest.mark.parametrize("option", ["--time-column", "--ignore-columns"])
def test_a_misspelt_column_in_an_option_is_refused(tmp_path, option):
    (tmp_path / "nodes.csv").write_text("id,x,when\na,1,2024-01-01\nb,2,2024-01-02\n")
    with pytest.raises(InvalidInputError, match='No table has the column "wehn"'):
        run("load", tmp_path, "--store", tmp_path / "g.sqlite", option, "wehn")
