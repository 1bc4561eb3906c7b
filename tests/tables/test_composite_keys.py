"""Keys of several columns name the same nodes in files, data frames, change logs and requests."""

import json
from datetime import UTC, datetime

import numpy as np
import pandas as pd
import pytest

from sageserve import api
from sageserve.api.changes import apply
from sageserve.api.local import LocalClient, StoreClient
from sageserve.errors import InvalidInputError
from sageserve_client import Nodes
from sageserve_graph_store.composite_keys import join_key, split_key
from sageserve_graph_store.schema import KeyPart
from sageserve_model_store.versions import ModelStore
from tests.support.record_datasets import extract_contents, read_tables, write_tables
from tests.support.record_samples import create_record_model

LAYOUT = """
[nodes.line]
file = "lines.csv"
id = ["order_id", "number"]
links = { order_id = "order" }

[nodes.refund]
file = "refunds.csv"
id = ["order_id", "id"]
links = { line = { kind = "line", columns = ["order_id", "line_number"] } }
"""
LINES = pd.DataFrame({"order_id": ["a", "a", "a|1", "line:a", "b\\"], "number": [1, 2, 1, 1, 1], "quantity": range(5)})
REFUNDS = pd.DataFrame(
    {"order_id": ["a", "a|1", "line:a", "b\\", "a"], "id": range(5), "line_number": [2, 1, 1, 1, None], "fee": 0.5}
)
LINE_IDS = ["line:a|1", "line:a|2", "line:a\\|1|1", "line:line:a|1", "line:b\\\\|1"]


def read_store(path):
    api.dump(directory := path.with_suffix(".dump"), path, watcher=api.QUIET)
    return extract_contents(read_tables(directory))


@pytest.fixture
def directory(tmp_path):
    return write_tables(tmp_path / "all", LAYOUT, lines=LINES, refunds=REFUNDS)


@pytest.fixture
def store(tmp_path):
    """A graph with the first row of each table."""
    first_rows = write_tables(tmp_path / "first", LAYOUT, lines=LINES[1:2], refunds=REFUNDS[:1])
    api.load(first_rows, tmp_path / "g.db", watcher=api.QUIET)
    return tmp_path / "g.db"


def test_distinct_cells_give_distinct_ids_that_split_again(rng):
    parts = [KeyPart("a"), KeyPart("b"), KeyPart("c")]
    rows = {tuple("".join(rng.choice(list("|\\:x"), rng.integers(1, 4))) for _ in parts) for _ in range(3000)}
    for row in rows:
        cells = dict(zip("abc", row))
        assert split_key(parts, join_key(parts, cells)) == cells


@pytest.mark.parametrize(
    ("cells", "expected"),
    [
        ([7, 7.0, " 7", "7.00", b"7"], "7|x"),
        (["2024-05-31", "2024-05-31 00:00:00", datetime(2024, 5, 31), datetime(2024, 5, 31).date()], "2024-05-31|x"),
        (["2024-05-31T16:00:00+02:00", datetime(2024, 5, 31, 14, tzinfo=UTC)], "2024-05-31T14:00:00Z|x"),
        ([None, float("nan"), "", "NULL", "NA"], ""),
    ],
)
def test_a_cell_has_one_form_whatever_its_type(cells, expected):
    assert {join_key([KeyPart("a", True), KeyPart("b")], {"a": cell, "b": "x"}) for cell in cells} == {expected}


def test_files_and_data_frames_give_the_same_ids_and_links(directory):
    nodes, edges = extract_contents(read_tables(directory))
    assert [nodes[node][0] for node in LINE_IDS] == [f"{{'quantity': {index}.0}}" for index in range(5)]
    assert sorted(edge[2] for edge in edges if edge[0] == "refund.line") == sorted(LINE_IDS[1:])
    link = {"kind": "line", "columns": ["order_id", "line_number"]}
    sections = {
        "line": {"file": LINES, "id": ["order_id", "number"], "links": {"order_id": "order"}},
        "refund": {"file": REFUNDS, "id": ["order_id", "id"], "links": {"line": link}},
    }
    assert extract_contents(read_tables(api.Graph.from_layout({"nodes": sections}))) == (nodes, edges)


@pytest.mark.parametrize("method", ["frames", "change log"])
def test_raw_rows_give_the_graph_that_their_files_do(directory, store, method):
    with StoreClient(store) as client:
        if method == "frames":
            client.update(Nodes(features=LINES))
            client.update(Nodes(["refund:"] * 5, REFUNDS))
        else:
            log = directory / "changes.jsonl"
            extra = {"order_id": "a", "number": 9, "quantity": 1}
            lines = [table.to_json(orient="records", lines=True) for table in (LINES, REFUNDS)]
            log.write_text("".join(lines) + f"{json.dumps(extra)}\n{json.dumps(extra | {'op': 'delete'})}\n")
            assert apply(client, log, watcher=api.QUIET).ignored_keys == []
    assert read_store(store) == extract_contents(read_tables(directory))


def test_a_server_reads_and_completes_composite_keys(directory, store):
    ModelStore(directory / "models").publish(create_record_model(read_tables(directory).schema))
    with LocalClient(store, directory / "models", warm=False) as client:
        row = Nodes(features={"order_id": "a", "id": 7, "line_number": 2, "fee": 1})
        expected = client.embed(row).vectors
        client.update(row)
        np.testing.assert_allclose(client.embed("refund:a|7").vectors, expected, atol=1e-5)
        client.update(Nodes("refund:a|7", {"line_number": 1}))  # the id supplies `order_id`
        assert client.get_nodes("refund:a|7")[0].values == {"order_id": "a", "line_number": "1", "fee": 1}
        with pytest.raises(InvalidInputError, match=r'are one key\. Give "order_id" too'):
            client.update(Nodes("refund:other", {"line_number": 1}))
        with pytest.raises(InvalidInputError, match='a value in each of the columns "order_id", "number"'):
            client.update(Nodes("line:", {"order_id": "a", "number": None}))


def test_edges_and_tasks_name_nodes_by_several_columns(directory):
    layout = """
    [edges.replaces]
    file = "pairs.csv"
    source = "line"
    target = "line"
    source_column = ["order_id", "new"]
    target_column = ["order_id", "old"]

    [tasks.late]
    file = "labels.csv"
    kind = "line"
    id = ["order", "line"]
    """
    pairs = {"order_id": ["a"], "new": [2], "old": [1]}
    labels = {"order": ["a|1", "a"], "line": [1, 2], "label": ["x", "y"]}
    data = read_tables(write_tables(directory, LAYOUT + layout, pairs=pairs, labels=labels))
    assert [edge[1:3] for edge in extract_contents(data)[1] if edge[0] == "replaces"] == [("line:a|1", "line:a|2")]
    assert [data.ids[node].decode() for node in data.examples.nodes] == [LINE_IDS[2], LINE_IDS[1]]


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ('"order_id", "number"', '"order_id", "numbr"', 'no column "numbr" for the id'),
        ('"order_id", "number"', '"number", "number"', "one column twice in the id"),
        ('"order_id", "line_number"', '"order_id", "line_number", "fee"', "in number and order"),
        ('"order_id", "line_number"', '"line_number", "order_id"', "Only 0 of its 4 distinct keys"),
        ("{ line = {", "{ fee = {", '"fee" has the name of another column'),
        ('"order_id", "id"', '"order_id", "line_number"', "row 6: an id is empty"),
    ],
)
def test_a_wrong_composite_key_is_refused(directory, old, new, message):
    with pytest.raises(InvalidInputError, match=message):
        read_tables(write_tables(directory, LAYOUT.replace(old, new)))
