"""Validating and writing graph.toml."""

import tomllib
from pathlib import Path

import pytest

from sageserve import api
from sageserve.errors import InvalidInputError
from sageserve_tables.config import parse_config
from tests.support.commands import write_files

TABLE = {"id": [1]}


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ({"node": {}}, 'The top level has the key "node"; its keys are "nodes"'),
        ({"directed": "yes"}, r"In the top level: Expected `bool \| null`, got `str` - at `directed`"),
        ({"nodes": {"file": "a.csv"}}, r"needs a name, as in \[nodes.NAME\]"),
        ({"nodes": {"a": {"name": "b"}}}, r'\[nodes.a\] has the key "name"'),
        ({"nodes": {"a": {"id": []}}}, r"In \[nodes.a\]: Expected `array` of length >= 2 - at `id`"),
        ({"nodes": {"a": {"links": {"k": {"kind": "b"}}}}}, r"In \[nodes.a\]: .*missing required field `columns`"),
        ({"nodes": {"a": {"ignore": ["x", True]}}}, r"In \[nodes.a\]: .* got `bool` - at `ignore\[1\]`"),
        ({"nodes": {"a": {"links": ["x", "y"]}}}, r"In \[nodes.a\]: Expected `object`.* at `links`"),
        ({"tasks": {"t": {"predict": "class"}}}, r"In \[tasks.t\]: .*'class' - at `predict`"),
        ({"edges": {"e": {"directed": 1}}}, r"In \[edges.e\]: Expected `bool.* at `directed`"),
        ({"edges": {"e": {}}}, r"\[edges.e\] needs a file"),
    ],
)
def test_an_invalid_setting_is_named_with_its_section(content, message):
    with pytest.raises(InvalidInputError, match=message):
        parse_config(content, Path())


def test_a_name_can_be_a_number_and_one_name_is_a_list_of_one():
    section = {"file": TABLE, "id": 1, "ignore": "x", "label": ["y"], "text": [2, "z"]}
    config = parse_config({"nodes": {"a": section}, "half_life": 30}, Path())
    (nodes,) = config.nodes
    assert (nodes.id, nodes.ignore, nodes.label, nodes.text, config.half_life) == ("1", ["x"], "y", ["2", "z"], "30")


def test_init_escapes_names_that_toml_reserves(tmp_path):
    rows = "".join(f"{index},{index % 2},1\n" for index in range(9))
    write_files(tmp_path, orders_csv=f'id,"a.""b\\ user_id",total\n{rows}', users_csv="id,age\n0,30\n1,40\n")
    config = tomllib.loads(api.init(tmp_path).read_text())
    assert list(config["nodes"]["order"]["links"].items()) == [('a."b\\ user_id', "user")]
    assert api.load(tmp_path, tmp_path / "g.db", watcher=api.QUIET).summary.edges == 9
