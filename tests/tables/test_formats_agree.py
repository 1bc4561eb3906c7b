"""Numeric files give the same graph whether they are read as dense rows or as records."""

from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest

from sageserve import api
from sageserve.api.datasets import read_dataset
from sageserve.errors import InvalidInputError
from sageserve_graph_store.records import decode_values
from sageserve_tables.dataset import TEST, TRAIN, VAL
from tests.support.commands import write_files

COUNTS = "nodes", "edges", "repeated_nodes", "repeated_edges", "self_loops", "dangling_edges", "blanks_filled"


def write_random_tables(directory, rng, suffix, with_split):
    """They have blanks, NaN, repeated rows, self-loops, reversed edges and dangling edges."""
    nodes = pd.DataFrame(rng.integers(-8, 8, (200, 3)) / 4, columns=["a", "b", "c"]).mask(rng.random((200, 3)) < 0.05)
    nodes = nodes.assign(id=rng.permutation(200), label=rng.choice([0, 1, 2, np.nan], 200))
    if with_split:
        nodes["split"] = rng.choice(["train", "val", "test", ""], 200)
    pairs = rng.integers(205, size=(2000, 2))
    edges = pd.DataFrame({"source": pairs[:, 0], "target": pairs[:, 1], "weight": pairs.sum(axis=1) % 4})
    edges["weight"] = edges.weight.mask(edges.weight == 0)
    for name, table in ("nodes", pd.concat([nodes, nodes[5:12]])), ("edges", edges):
        if suffix == "csv":
            table.to_csv(directory / f"{name}.csv", index=False, na_rep="NaN")
        else:
            table.to_parquet(directory / f"{name}.parquet", index=False)


def list_edges(data):
    return sorted(zip(*(column.tolist() for column in data.edges.columns)))


def load_counts(graph, path):
    summary = api.load(graph, path, watcher=api.QUIET).summary
    return {name: getattr(summary, name) for name in (*COUNTS, "directed")}


@pytest.mark.parametrize(
    ("suffix", "with_split", "options"),
    [
        ("csv", True, {}),
        ("csv", False, {"directed": True, "predict": "number"}),
        ("parquet", True, {"predict": "number"}),
        ("parquet", False, {"directed": True}),
    ],
)
def test_both_formats_give_the_same_dataset_and_counts(tmp_path, rng, suffix, with_split, options):
    write_random_tables(tmp_path, rng, suffix, with_split)
    graph = api.Graph.from_files(tmp_path, drop_dangling=True, fill_blanks=0.5, **options)
    graphs = [replace(graph, typed=typed) for typed in (False, True)]
    dense, records = (read_dataset(each, api.QUIET, with_labels=True) for each in graphs)
    assert dense.schema.is_dense and not records.schema.is_dense
    assert dense.ids == records.ids and len(dense.ids) == 200
    values = [list(decode_values(record, records.schema.kinds[0]).values()) for record in records.records.tolist()]
    assert dense.features.tolist() == values
    assert list_edges(dense) == list_edges(records)
    np.testing.assert_equal(dense.examples, records.examples)
    assert (dense.examples.numbers is not None) == ("predict" in options)
    compared = slice(None) if with_split else dense.examples.nodes  # only dense rows split unlabelled nodes by hash
    np.testing.assert_equal(dense.split[compared], records.split[compared])

    dense_counts, record_counts = (load_counts(each, tmp_path / f"{each.typed}.db") for each in graphs)
    assert dense_counts == record_counts and all(dense_counts[name] for name in COUNTS)


@pytest.mark.parametrize("typed", [False, True])
def test_a_file_that_is_named_twice_is_loaded_once(tmp_path, typed):
    write_files(tmp_path, n_csv="id,x\na,1\nb,2\n", e_csv="source,target\na,b\n")
    graph = api.Graph.from_files(nodes=[tmp_path / "n.csv"] * 2, edges=tmp_path / "e.csv", typed=typed)
    counts = load_counts(graph, tmp_path / "g.db")
    assert (counts["nodes"], counts["repeated_nodes"], counts["edges"]) == (2, 2, 1)


def test_a_repeated_id_of_one_kind_removes_no_row_of_another_kind_in_the_same_file(tmp_path):
    table = pd.DataFrame({"order": [1, 2], "buyer": [7, 7], "age": [30, 30]})
    sections = {"order": {"file": table, "id": "order"}, "user": {"file": table, "id": "buyer", "ignore": "order"}}
    summary = api.load(api.Graph.from_layout({"nodes": sections}), tmp_path / "g.db", watcher=api.QUIET).summary
    assert summary.kinds == {"order": 2, "user": 1}


@pytest.mark.parametrize("blank", ["", "NaN", "nan", "NA"])
def test_nan_is_a_blank_however_it_is_spelt(tmp_path, blank):
    write_files(tmp_path, nodes_csv=f"id,x\na,1\nb,{blank}\nc,3\n")
    data = read_dataset(api.Graph.from_files(tmp_path), api.QUIET, with_labels=False)
    assert [decode_values(record, data.schema.kinds[0]) for record in data.records.tolist()] == [{"x": 1}, {}, {"x": 3}]


@pytest.mark.parametrize("typed", [False, True])
def test_a_column_that_is_all_nan_is_left_out(tmp_path, typed):
    graph = api.Graph.from_tables({"id": ["a", "b"], "x": [1.0, 2.0], "empty": [np.nan] * 2}, typed=typed)
    assert api.load(graph, tmp_path / "g.db", watcher=api.QUIET).summary.columns_left == ["empty"]


@pytest.mark.parametrize("typed", [False, True])
def test_a_table_of_labels_gives_a_stored_graph_its_examples_and_split(tmp_path, typed):
    from sageserve.api.stored_datasets import StoredData
    from sageserve_training.options import TrainOptions

    graph = api.Graph.from_tables({"id": list("abcde"), "x": range(5)}, {"source": ["a"], "target": ["b"]}, typed=typed)
    api.load(graph, tmp_path / "g.db", watcher=api.QUIET)
    write_files(tmp_path, labels_csv="id,label,split\nd,0.5,test\nb,2,val\nc,,test\n")
    labels = api.Graph.from_files(tmp_path / "labels.csv", predict="number")
    with api.StoreSettings(str(tmp_path / "g.db")).opened() as store:
        data, _ = StoredData(store, labels, None, api.QUIET).read_for_training(TrainOptions())
        assert (data.examples.nodes.tolist(), data.examples.numbers.tolist()) == ([3, 1], [0.5, 2])
        assert data.split.tolist() == [TRAIN, VAL, TEST, TEST, TRAIN]
        ranking = StoredData(store, api.Graph.from_files(recommend="edges"), None, api.QUIET)
        assert ranking.read_for_training(TrainOptions())[0].recommend == "edges"


def test_dense_rows_can_have_a_relation_to_recommend():
    tables = {"id": [1, 2], "x": [0.5, 1]}, {"source": [1], "target": [2]}
    data = read_dataset(api.Graph.from_tables(*tables, recommend="edges", typed=False), api.QUIET, with_labels=True)
    assert data.schema.is_dense and data.recommend == "edges"
    with pytest.raises(InvalidInputError, match=r'no relation "buys" to recommend\. The relations are "edges"'):
        read_dataset(api.Graph.from_tables(*tables, recommend="buys", typed=False), api.QUIET, with_labels=True)


@pytest.mark.parametrize("task", [{"predict": "number"}, {"recommend": "edges"}])
def test_a_task_does_not_change_how_tables_are_read_and_a_note_says_so(task):
    tables = {"id": [1, 2], "x": [0.5, 1], "label": [0.25, 3]}, {"source": [1], "target": [2]}
    for typed in None, False, True:
        notes = []
        watcher = replace(api.QUIET, note=notes.append)
        data = read_dataset(api.Graph.from_tables(*tables, typed=typed, **task), watcher, with_labels=True)
        assert data.schema.is_dense == (not typed)
        assert ("train with `typed` too" in notes[-1]) == (typed is None)


def test_arrays_can_have_numbers_as_labels(tmp_path):
    arrays = {"x": np.ones((3, 2)), "edge_index": np.array([[0], [1]]), "y": np.array([-1.5, np.nan, 2.25])}
    np.savez(tmp_path / "g.npz", **arrays)

    class HeteroData(dict):
        node_types, edge_types = ("user",), ()

    for graph in (
        api.Graph.from_files(tmp_path / "g.npz", predict="number"),
        api.Graph.from_arrays(arrays["x"], arrays["edge_index"], y=arrays["y"], predict="number"),
        api.Graph.from_pyg(SimpleNamespace(**arrays), directed=False, predict="number"),
        api.Graph.from_pyg(HeteroData(user=SimpleNamespace(**arrays, num_nodes=3)), predict="number"),
    ):
        examples = read_dataset(graph, api.QUIET, with_labels=True).examples
        assert (examples.nodes.tolist(), examples.numbers.tolist()) == ([0, 2], [-1.5, 2.25])
    with pytest.raises(InvalidInputError, match="one finite number"):
        read_dataset(api.Graph.from_arrays(arrays["x"], [], y=list("abc"), predict="number"), api.QUIET, True)


def test_a_dense_dataset_allocates_only_int32_endpoints_for_its_edges():
    graph = api.Graph.from_arrays(np.ones((4, 2)), [[0, 1, 2], [1, 2, 3]])
    edges = read_dataset(graph, api.QUIET, with_labels=False).keep_edges_among(np.arange(4) > 0).edges
    assert (edges.endpoints.dtype, edges.endpoints.shape) == (np.int32, (2, 2))
    assert {column.strides for column in (edges.relations, edges.weights, edges.times, edges.from_keys)} == {(0,)}
