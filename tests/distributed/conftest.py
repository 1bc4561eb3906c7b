"""Fixtures of the isolated_*.py files, which test_on_ray.py runs in a network namespace."""

import ipaddress
import os
import subprocess
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest

from sageserve import api
from sageserve_graph_store.opening import StoreSettings
from tests.support.network_namespace import count_unroutable_packets
from tests.support.processes import wait_until
from tests.support.ray_cluster import RayCluster
from tests.support.record_datasets import PAYMENTS, create_payments, write_tables

STRESS = bool(os.environ.get("STRESS"))


def list_wildcard_listeners():
    """Return the `ss` line of each listening socket in the namespace that is not bound to a loopback address."""
    lines = subprocess.check_output(["ss", "-Hltunp"], text=True).splitlines()
    assert any("raylet" in line for line in lines)
    hosts = (line.split()[4].rpartition(":")[0].strip("[]").replace("*", "::") for line in lines)
    return [line for line, host in zip(lines, hosts) if not ipaddress.ip_address(host).is_loopback]


@pytest.fixture(scope="session")
def shared_ray(tmp_path_factory):
    with RayCluster(tmp_path_factory.mktemp("ray")) as cluster, pytest.MonkeyPatch.context() as patch:
        for name, value in cluster.environment.items():
            patch.setenv(name, value)
        yield cluster


@pytest.fixture
def ray_cluster(shared_ray):
    yield shared_ray
    assert count_unroutable_packets() == 0
    wait_until(lambda: not list_wildcard_listeners())  # TensorFlow's, which are checked while it runs, close at exit


def load_graph(directory, url, graph, labels):
    store = StoreSettings(url, directory.name, timeout_seconds=30)
    api.load(graph, store, watcher=api.QUIET)
    write_tables(directory, labels=labels)
    return SimpleNamespace(store=store, labels=directory / "labels.csv")


@pytest.fixture(scope="session")
def dense_graph(tmp_path_factory, shared_cluster):
    """A label shows faintly in a node's features, and more clearly in its neighbours'."""
    directory, rng, count = tmp_path_factory.mktemp("dense"), np.random.default_rng(0), 30_000 if STRESS else 1200
    labels = np.arange(count) % 3
    nodes = pd.DataFrame(rng.standard_normal((count, 40)) + 0.5 * np.eye(3, 40)[labels]).add_prefix("x")
    pairs = rng.integers(count // 3, size=(4 * count, 2)) * 3 + rng.integers(3, size=(4 * count, 1))
    edges = pd.DataFrame(np.unique(np.sort(pairs), axis=0), columns=["source", "target"])
    graph = write_tables(directory / "graph", nodes=nodes.assign(id=range(count)), edges=edges)
    split = np.array(["train", "train", "train", "train", "val", "test", "test", "test"])[rng.permutation(count) % 8]
    table = {"id": range(count), "label": np.array(list("abc"))[labels], "split": split}
    return load_graph(directory, shared_cluster.url, graph, table)


@pytest.fixture(scope="session")
def timed_graph(tmp_path_factory, shared_cluster):
    directory, table = tmp_path_factory.mktemp("timed"), create_payments(12_000 if STRESS else 800)
    graph = write_tables(directory / "graph", PAYMENTS, payments=table)
    split = np.array(["train", "val", "test"])[np.digitize(table.index / len(table), [0.6, 0.7])]
    # A few wrong labels, so that no model is perfect and early stopping ends the training.
    is_fraud = (table.label == "fraud") ^ (np.random.default_rng(1).random(len(table)) < 0.03)
    labels = {"id": "payment:" + table.id.astype(str), "label": np.where(is_fraud, "fraud", "fine"), "split": split}
    return load_graph(directory, shared_cluster.url, graph, labels)
