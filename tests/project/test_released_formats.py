"""Graphs and models that a release has stored keep opening. The fixtures are never made again."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from redis import RedisCluster

from sageserve import api
from sageserve.errors import PreconditionError
from sageserve.limits import Limits
from sageserve_client import Nodes
from sageserve_engine.request import Request
from sageserve_graph_store.header import GraphHeader
from sageserve_graph_store.integrity import check_graph
from sageserve_graph_store.opening import StoreSettings
from sageserve_graph_store.writer import GraphWriter
from sageserve_model_store.versions import ModelStore
from tests.support.engines import create_test_engine
from tests.support.processes import Redis
from tests.support.reference import assert_same_vectors
from tests.support.samples import as_update, to_bare_nodes, to_node_batch

FIXTURES = Path(__file__).parents[1] / "fixtures/format-1"
STORE_KINDS = ["sqlite", "redis", "cluster"]


@pytest.fixture
def restore_graph(tmp_path, cleanup, settings_for):
    """Return settings for a copy of a fixture's graph. A Cluster gets the keys of its Redis snapshot, unchanged."""

    def restore(directory, store_kind, graph="default"):
        path = shutil.copy(directory / ("graph.sqlite" if store_kind == "sqlite" else "redis.rdb"), tmp_path)
        if store_kind == "sqlite":
            return StoreSettings(path, graph)
        redis = cleanup.enter_context(Redis(tmp_path, "--appendonly", "no", "--dbfilename", "redis.rdb"))
        if store_kind == "redis":
            return StoreSettings(redis.url, graph, allow_data_loss=True)
        settings, prefix = settings_for("cluster"), f"sageserve:{graph}:".encode()
        first_address = settings.url.partition("//")[2].split(",")[0]
        with RedisCluster.from_url(f"redis://{first_address}") as cluster:
            for key in redis.client.scan_iter(prefix + b"*"):
                new_key = f"sageserve:{settings.graph}:".encode() + key.removeprefix(prefix)
                cluster.restore(new_key, 0, redis.client.dump(key))
        return settings

    return restore


@pytest.mark.parametrize("store_kind", STORE_KINDS)
@pytest.mark.parametrize("graph", ["undirected", "directed"])  # in Redis, the second has a Cluster's 64 partitions
def test_format_1_serves_the_same_vectors_and_takes_updates(restore_graph, store_kind, open_store, graph):
    store = open_store(restore_graph(FIXTURES, store_kind, graph))
    expected = json.loads((FIXTURES / "vectors.json").read_text())[graph]
    engine, writer = create_test_engine(store, ModelStore(FIXTURES / "models").load()), GraphWriter(store, Limits())
    assert_same_vectors(engine.embed(Request(to_node_batch(to_bare_nodes(expected)))).vectors, list(expected.values()))
    assert [len(entry.change.removed_nodes) for entry in store.log_after(0)[1]] == [0, 1]
    writer.write(as_update(nodes=[("new", np.ones(5), ["n1"], None)], remove_nodes=["n0"]))
    report = check_graph(store)
    assert (report.nodes, report.problems) == (len(expected), {})


def test_a_graph_from_a_later_release_is_refused():
    with pytest.raises(PreconditionError, match="Upgrade"):
        GraphHeader.decode(json.dumps(json.loads(GraphHeader.create_dense(1).encode()) | {"format": 99}))


@pytest.mark.parametrize("store_kind", ["redis", "cluster"])  # SQLite has no format 2
def test_format_2_serves_the_same_vectors_and_takes_updates(restore_graph, store_kind, open_store):
    """A graph that replaced another in Redis, and a model with an encoder, a norm, jumping knowledge and a head."""
    directory = FIXTURES.with_name("format-2")
    store, model = open_store(restore_graph(directory, store_kind)), ModelStore(directory / "models").load()
    expected = json.loads((directory / "probabilities.json").read_text())
    vectors = create_test_engine(store, model).embed(Request(to_node_batch(to_bare_nodes(expected)))).vectors
    assert_same_vectors(model.predict_probabilities(vectors), list(expected.values()))
    GraphWriter(store, Limits()).write(as_update(nodes=[("new", np.ones(5), ["1"], None)], remove_nodes=["0"]))
    report = check_graph(store)
    assert (report.nodes, report.problems) == (len(expected), {})


@pytest.mark.parametrize("store_kind", STORE_KINDS)
def test_format_3_serves_the_same_vectors_and_takes_updates(restore_graph, store_kind, open_store):
    """Every type of column, and timed, weighted, directed and key relations."""
    directory = FIXTURES.with_name("format-3")
    settings, expected = restore_graph(directory, store_kind), json.loads((directory / "vectors.json").read_text())
    with api.LocalClient(settings, directory / "models") as client:
        assert_same_vectors(client.embed(list(expected)).vectors, list(expected.values()))
        client.update(Nodes("order:late", {"Amount": 1, "buyer": "1", "item": "1"}), remove_nodes=["item:2"])
    assert open_store(settings).read_header().stored_format == 4  # since the new record has field times
    report = check_graph(open_store(settings))
    assert (report.nodes, report.problems) == (len(expected), {})


@pytest.mark.parametrize("store_kind", STORE_KINDS)
def test_format_4_serves_the_same_vectors_and_keeps_its_field_times(restore_graph, store_kind):
    """A model that folds text and has aggregates and trees, keys with a separator, and a row with only an amount."""
    directory = FIXTURES.with_name("format-4")
    expected = json.loads((directory / "vectors.json").read_text())
    with api.LocalClient(restore_graph(directory, store_kind), directory / "models") as client:
        assert_same_vectors(client.embed(list(expected)).vectors, list(expected.values()))
        probabilities = json.loads((directory / "probabilities.json").read_text())
        assert_same_vectors(client.predict(list(probabilities)).probabilities, list(probabilities.values()))
        older_row = {"time": "2024-01-02T00:00:00Z", "amount": 9, "channel": "web", "card": "oauth|1"}
        client.update(Nodes("payment:partial", older_row))
        node = client.get_nodes("payment:partial")[0]
    assert node.values == {"amount": 5, "channel": "web", "card": "oauth|1"}
