"""Training and scoring a stored graph that does not fit in the budget."""

import numpy as np
import pandas as pd
import pytest

from sageserve import api
from sageserve.api import QUIET
from sageserve.errors import InvalidInputError
from sageserve_graph_store.opening import StoreSettings
from sageserve_graph_store.subgraph import Neighborhoods
from sageserve_model_store.aggregates.windows import WINDOW_LENGTH
from sageserve_tables.dataset import TRAIN
from sageserve_tables.label_tables import open_label_table
from sageserve_tables.subgraphs import memory_estimates
from sageserve_tables.subgraphs.example_index import index_examples
from sageserve_tables.subgraphs.reader import SubgraphReader
from tests.support.record_datasets import PAYMENTS, create_payments, extract_contents, write_tables

SMALL = {"dim": 16, "fanouts": (4, 3), "batch_size": 64, "learning_rate": 0.01, "watcher": QUIET}


@pytest.fixture(scope="module")
def dense_directory(tmp_path_factory):
    """A label shows faintly in a node's features, and clearly in its neighbours'. Edges have weights."""
    directory, rng, count = tmp_path_factory.mktemp("plain"), np.random.default_rng(0), 3000
    labels = np.arange(count) % 3
    features = rng.standard_normal((count, 40)) + 0.8 * np.eye(3, 40)[labels]
    pairs = rng.integers(count // 3, size=(5 * count, 2)) * 3 + rng.integers(3, size=(5 * count, 1))
    pairs = np.unique(np.sort(pairs), axis=0)
    nodes = pd.DataFrame(features).add_prefix("x").assign(id=range(count))
    edges = {"source": pairs[:, 0], "target": pairs[:, 1], "weight": rng.integers(1, 4, len(pairs))}
    api.load(write_tables(directory / "graph", nodes=nodes, edges=edges), directory / "g.db", watcher=QUIET)
    split = rng.choice(["train", "val", "test"], count, p=[0.8, 0.1, 0.1])
    write_tables(directory, labels={"id": range(count), "label": np.array(list("abc"))[labels], "split": split})
    return directory


def compute_memory_limit(directory, share):
    with StoreSettings(str(directory / "g.db")).opened() as store:
        return memory_estimates.LIBRARY_BYTES + int(share * memory_estimates.estimate_store_bytes(store))


def get_predictions(evaluated):
    return pd.DataFrame(evaluated.result.predictions).set_index("id")


def test_a_dense_graph_is_learned_from_subgraphs_and_scored_as_if_it_were_whole(dense_directory, tmp_path):
    source = {"data": dense_directory / "labels.csv", "models": tmp_path, "from_store": dense_directory / "g.db"}
    published = api.train(**source, memory=compute_memory_limit(dense_directory, 0.9), epochs=3, **SMALL)
    assert published.model.provenance["training_nodes"] == (pd.read_csv(source["data"]).split == "train").sum()
    full = api.evaluate(**source, watcher=QUIET)
    assert full.result.scores["model"]["accuracy"] > 0.8 > 0.65 > full.result.scores["features_only"]["accuracy"]

    partial = api.evaluate(**source, memory=compute_memory_limit(dense_directory, 0.9), watcher=QUIET)
    assert 20 < partial.result.nodes < full.result.nodes and "were drawn" in partial.result.remarks[0]
    rows = get_predictions(full).index.get_indexer(get_predictions(partial).index)
    assert partial.result.vectors == pytest.approx(full.result.vectors[rows], abs=1e-5)


def test_a_number_is_learned_from_subgraphs_of_a_dense_graph(dense_directory, tmp_path):
    table = pd.read_csv(dense_directory / "labels.csv")
    write_tables(tmp_path, labels=table.assign(label=10.5 * (table.id % 3)))
    labels = api.Graph.from_files(tmp_path / "labels.csv", predict="number")
    source = {"data": labels, "models": tmp_path / "models", "from_store": dense_directory / "g.db"}
    api.train(**source, memory=compute_memory_limit(dense_directory, 0.9), epochs=4, **SMALL)
    scores = api.evaluate(**source, watcher=QUIET).result.scores
    assert scores["model"]["mae"] < 0.8 * scores["features_only"]["mae"]


def test_training_on_subgraphs_needs_no_labels(dense_directory, tmp_path):
    source = {"models": tmp_path, "from_store": dense_directory / "g.db"}
    api.train(**source, memory=compute_memory_limit(dense_directory, 0.9), unsupervised=True, epochs=2, **SMALL)
    assert api.evaluate(**source, watcher=QUIET).result.link_auc["model"] > 0.6
    assert api.evaluate(**source, memory=compute_memory_limit(dense_directory, 0.9), watcher=QUIET).result.link_auc


def test_subgraphs_fit_their_budget_hold_no_held_out_node_and_survive_removals(dense_directory, monkeypatch, rng):
    with StoreSettings(str(dense_directory / "g.db")).opened() as store:
        budget_bytes, add = memory_estimates.estimate_store_bytes(store) // 2, Neighborhoods.add

        def add_and_lose_a_node(found, visits, *others):
            add(found, visits, *others)
            found.values[found.rows[visits[0][0]]] = None

        monkeypatch.setattr(Neighborhoods, "add", add_and_lose_a_node)
        subgraphs = list(
            SubgraphReader(store, index_examples(store, None, False), (4, 3), budget_bytes).iter_training(300, rng)
        )
        assert len(subgraphs) > 3 and 200 < sum(subgraph.centers.sum() for subgraph in subgraphs) < 300
        for subgraph in subgraphs:
            assert (subgraph.split == TRAIN).all() and subgraph.edges.endpoints.min() >= 0
            assert (
                memory_estimates.estimate_graph_bytes(
                    store.read_header(), len(subgraph.ids), subgraph.features.nbytes, len(subgraph.edges)
                )
                < budget_bytes / 2.5
            )


def test_timed_rows_are_learned_from_subgraphs_and_each_sees_its_own_past(tmp_path):
    table = create_payments(3000)
    api.load(write_tables(tmp_path / "graph", PAYMENTS, payments=table), tmp_path / "g.db", watcher=QUIET)
    write_tables(tmp_path, labels={"id": "payment:" + table.id.astype(str), "label": table.label})
    source = {"data": tmp_path / "labels.csv", "models": tmp_path / "m", "from_store": tmp_path / "g.db"}
    api.train(**source, memory=compute_memory_limit(tmp_path, 0.99), epochs=4, **SMALL)
    full = api.evaluate(**source, watcher=QUIET)
    assert full.result.scores["model"]["roc_auc"] > 0.9

    partial = get_predictions(api.evaluate(**source, memory=compute_memory_limit(tmp_path, 0.99), watcher=QUIET))
    assert 20 < len(partial) < full.result.nodes
    assert partial.probability.to_numpy() == pytest.approx(get_predictions(full).probability[partial.index], abs=1e-5)
    write_tables(tmp_path, labels=pd.read_csv(tmp_path / "labels.csv")[-60:])
    latest = api.evaluate(**source, memory=compute_memory_limit(tmp_path, 0.99), watcher=QUIET).result
    assert latest.nodes == 60 and "features_only" not in latest.scores
    with pytest.raises(InvalidInputError, match="Unsupervised training on a graph that is not dense needs the whole"):
        api.train(
            None,
            tmp_path / "m",
            from_store=tmp_path / "g.db",
            unsupervised=True,
            memory=compute_memory_limit(tmp_path, 0.5),
        )


def test_a_budget_that_cannot_be_kept_is_refused(dense_directory, tmp_path):
    source = {"models": tmp_path, "from_store": dense_directory / "g.db", "watcher": QUIET}
    with pytest.raises(InvalidInputError, match="that the libraries take"):
        api.train(**source, memory=10**9)
    with pytest.raises(InvalidInputError, match="`memory` works with `from_store`"):
        api.train(dense_directory / "graph", tmp_path, memory=3 * 10**9)
    write_tables(tmp_path, labels={"id": [1, 2, "nobody"], "label": list("aba")})
    with pytest.raises(InvalidInputError, match='not in the graph, such as "nobody"'):
        api.train(tmp_path / "labels.csv", **source, memory=compute_memory_limit(dense_directory, 0.5))


def test_a_subgraph_has_the_history_windows_of_an_example_and_their_keys(tmp_path):
    table = create_payments(400).assign(shop="s0")
    api.load(write_tables(tmp_path / "graph", PAYMENTS, payments=table), tmp_path / "g.db", watcher=QUIET)
    write_tables(tmp_path, labels={"id": ["payment:300", "payment:301"], "label": ["a", "b"], "split": "train"})
    with StoreSettings(str(tmp_path / "g.db")).opened() as store:
        labels = open_label_table(api.Graph.from_files(tmp_path / "labels.csv"), store.read_header().schema, print)
        index = index_examples(store, labels, with_labels=True)
        data = SubgraphReader(store, index, (2, 2), 10**9).read_with_windows(WINDOW_LENGTH)
    nodes, edges = extract_contents(data)
    window = table[300 - WINDOW_LENGTH : 302]
    assert {(f"payment:{row.id}", f"card:{row.card}") for row in window.itertuples()} <= {edge[1:3] for edge in edges}
    assert {(f"payment:{row.id}", "shop:s0") for row in window.itertuples()} <= {edge[1:3] for edge in edges}
    assert "payment:302" not in nodes and sum(edge[0] == "payment.shop" for edge in edges) < WINDOW_LENGTH + 10


def test_heads_are_fitted_and_scored_on_subgraphs_as_on_the_whole_graph(tmp_path, monkeypatch):
    table = create_payments(1500)
    api.load(write_tables(tmp_path / "graph", PAYMENTS, payments=table), tmp_path / "g.db", watcher=QUIET)
    write_tables(tmp_path, labels=pd.DataFrame({"id": "payment:" + table.id.astype(str), "label": table.label})[::3])
    source = {"data": tmp_path / "labels.csv", "models": tmp_path / "m", "from_store": tmp_path / "g.db"}
    with monkeypatch.context() as patch:
        patch.setattr(memory_estimates, "estimate_store_bytes", lambda store: 10**15)
        assert api.train(**source, epochs=1, **SMALL).model.spec.windows
        partial = get_predictions(api.evaluate(**source, watcher=QUIET))
    full = get_predictions(api.evaluate(**source, watcher=QUIET))
    assert partial.probability[full.index].to_numpy() == pytest.approx(full.probability, abs=1e-5)
