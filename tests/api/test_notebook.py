"""sageserve.api, as a notebook uses it."""

import csv
import subprocess
import sys
from contextlib import closing
from types import SimpleNamespace

import networkx
import numpy as np
import pandas as pd
import polars
import pyarrow as pa
import pytest
import scipy.sparse

from sageserve import api
from sageserve.errors import InvalidInputError, ModelError, NotFoundError, PreconditionError
from sageserve_client import Nodes
from sageserve_graph_store.opening import StoreSettings
from sageserve_model_store.versions import ModelStore
from tests.support.record_samples import create_record_model
from tests.support.reference import assert_same_vectors
from tests.support.samples import WIDTH, create_random_graph, create_random_model

X = np.float32([[1, 2], [3, 4], [5, 6], [7, 8]])
ENDS = np.array([[0, 1, 2], [1, 2, 3]])
NODES = {"id": ["0", "1", "2", "3"], "a": X[:, 0], "b": X[:, 1], "label": ["p", "q", "p", "q"]}
EDGES = {"source": ENDS[0], "target": ENDS[1]}


def as_networkx():
    graph = networkx.Graph()
    graph.add_nodes_from((row, {"a": a, "b": b}) for row, (a, b) in enumerate(X.tolist()))
    graph.add_edges_from(ENDS.T.tolist())
    return graph


GRAPHS = {
    "pandas": lambda: api.Graph.from_tables(pd.DataFrame(NODES), pd.DataFrame(EDGES)),
    "pandas, by its index": lambda: api.Graph.from_tables(pd.DataFrame(NODES).set_index("id"), EDGES),
    "pandas, shuffled": lambda: api.Graph.from_tables(pd.DataFrame(NODES).iloc[[2, 0, 3, 1]], EDGES),
    "pandas categories": lambda: api.Graph.from_tables(pd.DataFrame(NODES).astype({"id": "category"}), EDGES),
    "pandas, odd columns": lambda: api.Graph.from_tables(
        pd.DataFrame(NODES).astype({"a": "Sparse[float]"}).assign(note=[1, "x", None, "y"]), pd.DataFrame(ENDS.T)
    ),
    "polars": lambda: api.Graph.from_tables(polars.DataFrame(NODES), polars.DataFrame(EDGES)),
    "polars categories": lambda: api.Graph.from_tables(polars.DataFrame(NODES).cast({"id": polars.Categorical}), EDGES),
    "arrow": lambda: api.Graph.from_tables(pa.table(NODES), pa.table(EDGES), feature_columns=["a", "b"]),
    "arrays": lambda: api.Graph.from_arrays(X, ENDS.T, ids=range(4)),
    "scipy": lambda: api.Graph.from_arrays(
        scipy.sparse.coo_matrix(X), scipy.sparse.csr_matrix((np.ones(3), ENDS), (4, 4))
    ),
    "networkx": lambda: api.Graph.from_networkx(as_networkx()),
    "pyg": lambda: api.Graph.from_pyg(SimpleNamespace(x=X, edge_index=ENDS, is_directed=lambda: False)),
}


@pytest.fixture
def paths(tmp_path):
    return tmp_path / "graph.sqlite", tmp_path / "models"


@pytest.mark.parametrize("name", GRAPHS)
def test_every_form_of_a_graph_loads_the_same(name, paths):
    graph = GRAPHS[name]()
    for _ in range(2):  # a graph can be used again
        assert api.load(graph, paths[0], replace=True).summary.edges == 3
    ModelStore(paths[1]).publish(create_random_model(width=2))
    with api.LocalClient(*paths) as client:
        stored = client.get_nodes(NODES["id"])
    assert np.array_equal([node.features for node in stored], X)
    assert [sorted(node.neighbors) for node in stored] == [["1"], ["0", "2"], ["1", "3"], ["2"]]


def test_a_graph_may_have_no_edges(paths):
    for graph in api.Graph.from_arrays(X, []), api.Graph.from_tables(pd.DataFrame(NODES), pd.DataFrame()):
        assert api.load(graph, paths[0], replace=True).summary.nodes == 4


def test_kinds_of_node_from_tables_and_from_hetero_data(paths):
    class HeteroData(dict):
        node_types, edge_types = ("user", "item"), (("user", "buys", "item"),)

        def is_directed(self):
            return True

    hetero = HeteroData(user=SimpleNamespace(x=X, y=np.array([0, 1, -1, 0]), num_nodes=4))
    hetero["item"] = SimpleNamespace(x=X[:, :1], num_nodes=4)
    hetero["user", "buys", "item"] = SimpleNamespace(edge_index=ENDS)
    tables = {"user": pd.DataFrame(NODES), "item": pd.DataFrame(NODES)[["id", "a"]]}
    edges = {("user", "item"): EDGES}
    ModelStore(paths[1]).publish(create_random_model(width=3))
    with pytest.raises(
        InvalidInputError, match=r'several kinds of node \("item", "user"\), and `plain` reads only one'
    ):
        api.load(api.Graph.from_tables(tables, edges, directed=True, typed=False), paths[0])

    for number, graph in enumerate([api.Graph.from_pyg(hetero), api.Graph.from_tables(tables, edges, directed=True)]):
        api.load(graph, paths[0], replace=True)
        with pytest.raises(ModelError, match="load the same files with `plain`"):
            api.LocalClient(*paths)
        with closing(StoreSettings(str(paths[0])).open()) as store:
            schema = store.read_header().schema
        ModelStore(models := paths[1].with_name(f"typed{number}")).publish(create_record_model(schema))
        with api.LocalClient(paths[0], models) as client:
            user, item = client.get_nodes(["user:1", "item:1"])
        assert [np.hstack(list(node.values.values())).tolist() for node in (user, item)] == [[3, 4], [3]]
        assert item.neighbors == ["user:0"]


@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (lambda: pd.DataFrame(NODES), "Graph.from_"),
        (lambda: api.Graph.from_tables([1, 2], EDGES), "is a list"),
        (
            lambda: api.Graph.from_tables(pd.DataFrame(NODES).assign(a=[1, None, 2, 3]), EDGES, typed=False),
            "row 2.*empty",
        ),
        (lambda: api.Graph.from_tables(polars.LazyFrame(NODES), EDGES), "is a LazyFrame"),
        (lambda: api.Graph.from_tables(pd.DataFrame(NODES)[["id", "a", "a"]], EDGES), "two columns named"),
        (lambda: api.Graph.from_arrays(X, ENDS, ids="abc"), "one id for each node"),
        (lambda: api.Graph.from_arrays(X, ENDS + 2), "not a node"),
        (lambda: api.Graph.from_arrays(None, ENDS), "no x"),
    ],
)
def test_a_faulty_graph_is_refused_with_its_cause(make, cause, paths):
    with pytest.raises(InvalidInputError, match=cause):
        api.load(make(), paths[0])
    assert api.list_graphs(paths[0]) == []


def test_the_local_client_answers_as_a_server_does(serve, rng):
    server = serve(create_random_graph(rng, 600, 1500), create_random_model(labels=["<b>", "c"]))
    ids, new = list(server.graph.features), Nodes("new", np.ones(WIDTH), ["n1", "n2"])
    with api.LocalClient(server.store_settings, server.models.directory) as local:
        assert local.update(new).nodes_added == 1
        server.graph.update([("new", np.ones(WIDTH), ["n1", "n2"], None)])
        assert_same_vectors(local.embed(ids).vectors, server.graph.embed(server.model, ids))
        assert local.search("new").ids == server.client.search("new").ids
        assert local.info() == server.client.info()
        with pytest.raises(NotFoundError, match="nobody"):
            local.embed("nobody")

        predictions = local.predict(ids[:3])
        assert predictions.to_frame().columns.tolist() == ["id", "label", "p(<b>)", "p(c)"]
        assert "p(&lt;b&gt;)" in predictions._repr_html_() and "<b>" not in predictions._repr_html_()
        assert local.embed(ids[:3]).to_frame()["id"].tolist() == ids[:3]
        assert local.search(ids[:3], k=2).to_frame()["id"].tolist() == np.repeat(ids[:3], 2).tolist()
        assert polars.DataFrame(local.score_links("new", ids[:2]).to_columns())["id"].to_list() == ["new", "new"]
    with pytest.raises(PreconditionError, match="closed"):
        local.info()


def test_training_explaining_and_scoring_find_a_planted_cause(paths, rng):
    """An account is a fraud if it shares a flagged device. No other column or neighbour matters."""
    count = 1500
    flagged = rng.random(count) < 0.1
    devices = pd.DataFrame(rng.standard_normal((count, 60)), columns=[f"noise{n}" for n in range(60)])
    devices = devices.assign(id=range(count), flagged=flagged.astype(float))
    used = rng.integers(count, size=(count, 4))
    labels = np.where(flagged[used].any(axis=1), "fraud", "honest")
    accounts = pd.DataFrame({"id": range(count), "age": rng.random(count), "label": labels})
    edges = {("account", "device"): {"source": np.arange(count).repeat(4), "target": used.ravel()}}
    graph = api.Graph.from_tables({"account": accounts, "device": devices}, edges)

    api.load(graph, paths[0])
    trained = api.train(graph, paths[1], dim=32, epochs=40, batch_size=128, watcher=api.QUIET)
    scored = api.evaluate(graph, paths[1], watcher=api.QUIET)
    assert "<svg" in trained._repr_html_() and scored.to_frame().loc["model", "accuracy"] > 0.8
    assert api.export(paths[0].with_name("out.npy"), *paths).nodes == 2 * count

    culprit, innocent = np.flatnonzero(flagged)[0], np.flatnonzero(~flagged)[:3]
    new = Nodes("account:new", {"account:age": 0.5}, [f"device:{device}" for device in (*innocent, culprit)])
    with api.LocalClient(*paths) as client:
        explained = client.predict(new, explain=True)
        client.update(Nodes(f"device:{culprit}", {"flagged": None}))
        assert client.predict(new).labels == [["honest"]]  # a missing flag is the usual one, and not half set
    (why,) = explained.explanations
    assert (why.label, why.columns[0].name, why.neighbors[0].name) == ("fraud", "device:flagged", f"device:{culprit}")
    assert explained.to_frame()["columns"][0].startswith("device:flagged (+0.")
    assert why.columns[0].effect > 0.9 and why.neighbors[0].effect > 0.9


def test_options_out_of_range_are_refused(paths):
    for options in {"dim": 0}, {"dropout": 1}, {"fanouts": []}, {"normalize": "yes"}, {"epochs": 0}:
        with pytest.raises(InvalidInputError, match=next(iter(options))):
            api.train(GRAPHS["pandas"](), paths[1], **options)


HOST = """
import csv, ctypes, gc, os, signal, sys
import numpy as np

class Usage(ctypes.Structure):
    _fields_ = [(name, ctypes.c_size_t) for name in "arena a b mappings c d e f g h".split()]

def large_arrays_are_mapped():
    usage = ctypes.CDLL(None).mallinfo2
    usage.restype = Usage
    before = usage().mappings
    array = np.empty(2**29, np.uint8)
    return usage().mappings > before

def settings():
    handlers = signal.getsignal(signal.SIGINT), signal.getsignal(signal.SIGTERM)
    tuning = gc.get_threshold(), gc.get_freeze_count(), sys.getswitchinterval(), csv.field_size_limit(), np.geterr()
    return dict(os.environ), handlers, tuning, large_arrays_are_mapped(), np.random.get_state()[1].tolist()

before = settings()
from sageserve import api
api.load("data")
api.train("data", epochs=1, dim=4)
with api.LocalClient() as client:
    client.search("0")
for was, now in zip(before, settings()):
    assert was == now, (was, now)
"""


def test_the_host_process_is_left_as_it_was(tmp_path):
    (tmp_path / "data").mkdir()
    with (tmp_path / "data/nodes.csv").open("w") as file:
        csv.writer(file).writerows([("id", "label", "a"), *((row, row % 2, row) for row in range(50))])
    (tmp_path / "data/edges.csv").write_text("source,target\n0,1\n1,2\n")
    result = subprocess.run([sys.executable, "-c", HOST], cwd=tmp_path, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr[-3000:]
