"""A key names the same node whether it comes in a file, a data frame or a request."""

import uuid
from decimal import Decimal

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest

from sageserve import api
from sageserve.errors import InvalidInputError
from sageserve_client import Nodes
from sageserve_graph_store.opening import StoreSettings
from sageserve_graph_store.reader import read_links
from tests.support.commands import run, write_files
from tests.support.record_datasets import FAULTS

UUID = uuid.UUID(int=7)


@pytest.fixture
def settings(tmp_path):
    return StoreSettings(str(tmp_path / "graph.sqlite"))


def load(data, settings, **options):
    return api.load(data, settings, watcher=api.QUIET, **options).summary


def create_orders(keys, **section):
    table = pa.table({"id": range(len(keys)), "user_id": keys, "amount": np.arange(len(keys)) + 0.5})
    return api.Graph.from_layout({"nodes": {"order": {"file": table, "links": {"user_id": "user"}, **section}}})


def read_users(settings, orders):
    """Return the users that each order links to, without their kind."""
    with settings.opened() as store:
        ids = [node for page in store.scan() for node in page]
        links = [link for page in read_links(store, store.read_header().schema, ids) for link in page]
    return [
        sorted(link.target.decode().removeprefix("user:") for link in links if link.source == f"order:{order}".encode())
        for order in orders
    ]


@pytest.mark.parametrize(
    ("keys", "expected"),
    [
        (["oauth|111", "oauth|222", "oauth|111"], [["oauth|111"], ["oauth|222"], ["oauth|111"]]),
        (
            ["oauth|1", "oauth|2", "saml|corp|3", "oauth|4", "ann"],
            [["oauth|1"], ["oauth|2"], ["saml|corp|3"], ["oauth|4"], ["ann"]],
        ),
        (["a|b", "b", "c|a|b"], [["a", "b"], ["b"], ["a", "b", "c"]]),
        (["a;b", "c"], [["a", "b"], ["c"]]),
        ([*"abcdefghijklmnopqrst", "a;b"], [*map(list, "abcdefghijklmnopqrst"), ["a", "b"]]),
        (["oauth|1;oauth|2", "oauth|2"], [["oauth|1", "oauth|2"], ["oauth|2"]]),
        (["['oauth|1', 'a,b']", "[]", "[7.0, 8]"], [["a,b", "oauth|1"], [], ["7", "8"]]),
        ([["oauth|1", "b"], [], None], [["b", "oauth|1"], [], []]),
        (["12", "NULL", "NA", "nan", "\\N", "-"], [["12"], [], [], [], [], []]),
        (["NO", "NA", "NULL", "Nan", "None", "user:None"], [["NO"], ["NA"], [], ["Nan"], [], ["None"]]),
        (["N14228", "NA", "N24211"], [["N14228"], [], ["N24211"]]),
        (["100000", "1e+05", "7", "7.00", "7.0", "1.2e+07"], [["100000"]] * 2 + [["7"]] * 3 + [["12000000"]]),
        (["12e3", "007", "1.10", "1.1"], [["12e3"], ["007"], ["1.10"], ["1.1"]]),
        ([7.0, np.nan, 1e15], [["7"], [], ["1000000000000000"]]),
        (pa.array([Decimal(7), Decimal(0), Decimal(10**19)], pa.decimal128(38, 10)), [["7"], ["0"], [str(10**19)]]),
        ([b"ann", None], [["ann"], []]),
        (pa.array([UUID.bytes], pa.uuid()), [[str(UUID)]]),
        (["s3", "user:s3"], [["s3"], ["s3"]]),
    ],
)
def test_a_table_and_a_request_link_to_the_same_nodes(settings, keys, expected):
    load(create_orders(keys), settings)
    assert read_users(settings, range(len(keys))) == expected
    sent = [f"sent{index}" for index in range(len(keys))]
    cells = keys.to_pylist() if isinstance(keys, pa.Array) else keys
    with api.StoreClient(settings) as client:
        updated = client.update(Nodes([f"order:{order}" for order in sent], [{"user_id": cell} for cell in cells]))
    assert updated.nodes_added == len(sent) and read_users(settings, sent) == expected


@pytest.mark.parametrize(
    ("name", "expected", "null_count"),
    [
        ("key-with-pipe", [["oauth|111"], ["oauth|222"], ["oauth|111"]], 0),
        ("null-key-tokens", [["12"], ["13"], [], [], []], 3),
    ],
)
def test_keys_in_a_text_file(settings, name, expected, null_count):
    assert load(FAULTS / name, settings).null_keys == null_count
    assert read_users(settings, range(1, 1 + len(expected))) == expected


@pytest.mark.parametrize("keys", [["1|2", "2|1"], ["eu;1", "eu;2"], ["a|b", "c"]])
def test_a_cell_that_could_be_one_key_or_several_is_refused_until_the_layout_says(settings, keys):
    with pytest.raises(InvalidInputError, match="could be one key or a list of keys"):
        load(create_orders(keys), settings)
    load(create_orders(keys, categories=["user_id"]), settings)
    assert read_users(settings, [0]) == [[keys[0]]]
    load(create_orders(keys, lists=["user_id"]), settings, replace=True)
    assert read_users(settings, [0]) == [sorted(keys[0].replace("|", ";").split(";"))]


@pytest.mark.parametrize("key", ["1.2345678901234568e+18", "1.23457E+11", "9007199254740994.0", 2.0**53])
def test_a_key_that_has_lost_digits_is_refused(settings, key):
    with pytest.raises(InvalidInputError, match="has lost digits"):
        load(create_orders([key]), settings)
    with pytest.raises(InvalidInputError, match="has lost digits"):
        load(api.Graph.from_tables(None, {"user_id": [key], "item_id": [1]}), settings)
    load(create_orders([1]), settings)
    with api.StoreClient(settings) as client, pytest.raises(InvalidInputError, match="has lost digits"):
        client.update(Nodes("order:2", {"user_id": key}))


def test_float_keys_are_refused_by_row_and_by_their_own_precision(settings):
    with pytest.raises(InvalidInputError, match=r"row 6: .* has lost digits"):
        load(FAULTS / "float-keys", settings)
    with pytest.raises(InvalidInputError, match="has lost digits as a float32"):
        load(create_orders(np.float32([1, 2**24])), settings)


@pytest.mark.parametrize(
    "ids", [["7.00", "user:8"], pa.array([Decimal(7), Decimal(8)], pa.decimal128(20, 10)), [b"7", b"8"]]
)
def test_id_columns_and_edge_ends_are_read_as_keys_are(settings, ids):
    users = pa.table({"id": ids, "age": [30, 40]})
    edges = {("user", "item"): pa.table({"source": ids, "target": [1, 1]})}
    assert load(api.Graph.from_tables({"user": users}, edges), settings).kinds == {"user": 2, "item": 1}
    with settings.opened() as store:
        assert set(next(store.scan())) == {b"user:7", b"user:8", b"item:1"}


def test_ids_that_differ_only_in_unicode_form_are_refused(settings):
    with pytest.raises(InvalidInputError, match=r"row 3: .* another Unicode form than in .*row 2"):
        load(FAULTS / "unicode-forms", settings)
    with pytest.raises(InvalidInputError, match="another Unicode form"):
        load(api.Graph.from_tables({"id": ["caf\xe9", "cafe\u0301"], "x": [1, 2]}), settings)
    for _ in range(2):
        load(create_orders(["caf\xe9"]), settings)
    with pytest.raises(InvalidInputError, match=r"the graph has the id .* in another Unicode form"):
        load(create_orders(["cafe\u0301"]), settings)


@pytest.mark.parametrize("source", ["fixture", "null token", "plain"])
def test_an_edge_with_a_blank_end_is_dangling(settings, tmp_path, source):
    data = FAULTS / "blank-endpoint"
    if source == "null token":
        data = write_files(tmp_path / "data", buys_csv="user_id,item_id\n1,5\nNA,6\n2,6\n")
    elif source == "plain":
        data = write_files(
            tmp_path / "data", nodes_csv="id,x\na,1\nb,2\nc,3\n", edges_csv="source,target\na,b\n,b\nb,c\n"
        )
    with pytest.raises(InvalidInputError, match=r"row 3: an id is empty.*--drop-dangling"):
        run("load", data, "--store", settings.url)
    summary = load(api.Graph.from_files(data, drop_dangling=True), settings)
    assert (summary.edges, summary.dangling_edges) == (2, 1)


def test_a_data_frame_of_one_row_is_a_table_and_a_mapping_is_a_row():
    frame = pd.DataFrame({"amount": [4.5], "tags": [["a"]], "column_names": ["x"], "at": [pd.Timestamp("2024-01-01")]})
    expected = Nodes(["order:1"], frame).encode_fields()
    for features in frame, pa.table(frame), frame.iloc[0], frame.to_dict("records")[0]:
        assert Nodes("order:1", features).encode_fields() == expected
