"""`where` in graph.toml."""

import pandas as pd
import pytest

from sageserve.errors import InvalidInputError
from tests.support.record_datasets import read_tables, write_tables

RATINGS = {
    "user_id": [1, 1, 2, 3],
    "item_id": ["x", "y", "x", "z"],
    "rating": [1.5, -1, 0, None],
    "is_gift": ["no", "YES", "no", "no"],
    "country": ["NA", "DE", "", "DE"],
    "day": pd.to_datetime(["2024-01-30", "2024-02-01", "2024-03-01", "2024-04-01"]),
}


def write_relation(name, expression, file="ratings.csv", extra=""):
    return f'[edges.{name}]\nfile = "{file}"\nsource = "user"\ntarget = "item"\nwhere = """{expression} """\n{extra}\n'


def list_edges(directory):
    data = read_tables(directory)
    return sorted(
        (data.schema.relations[relation].name, data.ids[source].decode()[-1] + data.ids[target].decode()[-1])
        for relation, (source, target) in zip(data.edges.relations, data.edges.endpoints)
    )


@pytest.mark.parametrize("file", ["clean.csv", "european.csv", "typed.parquet"])
@pytest.mark.parametrize(
    ("expression", "expected"),
    [
        ("rating > 0", ["1x"]),
        ("user_id > 1 AND item_id > 'x'", ["3z"]),
        ("Rating IS NULL OR rating < 0", ["1y", "3z"]),
        ("NOT is_gift AND day >= '2024-02-01'", ["2x", "3z"]),
        ("country = 'NA' OR user_id = 3", ["1x", "3z"]),
    ],
)
def test_an_expression_selects_the_same_rows_however_the_file_is_saved(tmp_path, file, expression, expected):
    table = pd.DataFrame(RATINGS)
    table.to_csv(tmp_path / "clean.csv", index=False)
    table.to_csv(tmp_path / "european.csv", index=False, sep=";", decimal=",", date_format="%d.%m.%Y")
    table.assign(is_gift=table.is_gift == "YES").to_parquet(tmp_path / "typed.parquet")
    write_tables(tmp_path, write_relation("rated", expression, file))
    assert list_edges(tmp_path) == [("rated", pair) for pair in expected]


def test_dislikes_are_refused_as_weights_and_can_be_a_relation_of_their_own(tmp_path):
    write_tables(tmp_path, write_relation("rated", "true", extra='weight = "rating"'), ratings=RATINGS)
    with pytest.raises(InvalidInputError, match=r"row 3: the weight is -1.*`where`"):
        read_tables(tmp_path)
    likes = write_relation("likes", "rating > 0", extra='weight = "rating"')
    write_tables(tmp_path, likes + write_relation("dislikes", "rating <= 0"))
    assert list_edges(tmp_path) == [("dislikes", "1y"), ("dislikes", "2x"), ("likes", "1x")]


def test_nodes_and_labels_are_selected_too(tmp_path):
    layout = '[nodes.shop]\nfile = "shops.csv"\nwhere = "size > 1"\n'
    layout += '[tasks.main]\nfile = "labels.csv"\nkind = "shop"\nwhere = "id != 1 AND is_final"'
    labels = {"id": [1, 2, 3, 3], "label": list("abab"), "is_final": [1, 1, 1, 0]}
    data = read_tables(write_tables(tmp_path, layout, shops={"id": [1, 2, 3], "size": [1, 2, 3]}, labels=labels))
    assert sorted(data.ids) == [b"shop:2", b"shop:3"] and len(data.examples.nodes) == 2


@pytest.mark.parametrize(
    ("expression", "message"),
    [
        ("stars > 0", r"stars.*The columns are .*rating"),
        ("rating >", "`where` is"),
        ("rating > avg(rating)", "aggregate"),
        ("EXISTS (FROM read_csv('{directory}/ratings.csv'))", "Permission"),
    ],
)
def test_an_expression_that_is_invalid_or_reads_a_file_is_refused(tmp_path, expression, message):
    write_tables(tmp_path, write_relation("rated", expression.format(directory=tmp_path)), ratings=RATINGS)
    with pytest.raises(InvalidInputError, match=message):
        read_tables(tmp_path)


def test_an_expression_cannot_read_the_default_temporary_directory_of_duckdb(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_tables(tmp_path / ".tmp", other={"a": [1]})
    write_tables(tmp_path, write_relation("rated", "EXISTS (FROM read_csv('.tmp/other.csv'))"), ratings=RATINGS)
    with pytest.raises(InvalidInputError, match="Permission"):
        read_tables(tmp_path)
