"""`train` with `ray`, on two nodes over a Redis Cluster."""

import re
from contextlib import nullcontext

import numpy as np
import pandas as pd
import pytest

from sageserve import api
from sageserve.api import QUIET
from sageserve.api.watching import Watcher
from sageserve.errors import InvalidInputError, PreconditionError, UnavailableError
from sageserve_model_store.versions import ModelStore
from sageserve_tables.subgraphs import memory_estimates
from tests.distributed.conftest import STRESS, list_wildcard_listeners
from tests.support.commands import run
from tests.support.processes import find_free_port
from tests.support.record_datasets import write_tables

WORKER_TITLE = "ray::RayTrainWorker"


def compute_subgraph_memory(store):
    """Return a `memory` that the whole graph does not fit in."""
    with store.opened() as opened:
        return memory_estimates.LIBRARY_BYTES + int(0.99 * memory_estimates.estimate_store_bytes(opened))


class WorkerKiller:
    """Records the epoch of each step, and kills one worker in the third epoch."""

    def __init__(self, cluster):
        self.epochs, self.worker_ids, self.listeners, self._cluster = [], [], [], cluster
        self.watcher = Watcher(lambda *_: nullcontext(self._advance), QUIET.note)

    def _advance(self, _, status=""):
        if parts := re.match(r"epoch (\d+)", status):
            self.epochs.append(int(parts[1]))
            if self.epochs[-1] == 3 and not self.worker_ids:
                workers = self._cluster.find_workers(WORKER_TITLE)
                self.worker_ids, self.listeners = [worker.pid for worker in workers], list_wildcard_listeners()
                workers[-1].kill()

    def assert_resumed(self):
        (restart,) = np.flatnonzero(np.diff(self.epochs) < 0) + 1
        assert self.epochs[restart] > 1


def test_two_workers_take_the_steps_of_one_machine(ray_cluster, dense_graph, tmp_path):
    """With whole batches, whole neighbourhoods and no dropout, only the order of additions differs."""
    options = ["--from-store", "--store", dense_graph.store.url, "--graph", dense_graph.store.graph]
    options += ["--models", tmp_path, "--epochs", 5, "--dim", 8, "--fanouts", "40,40", "--dropout", 0]
    run("train", dense_graph.labels, *options, "--batch-size", 20_000)
    run("train", dense_graph.labels, *options, "--batch-size", 20_000, "--ray", ray_cluster.address, "--workers", 2)
    assert ModelStore(tmp_path).list_versions() == [1, 2]
    expected, model = map(ModelStore(tmp_path).load, (1, 2))
    assert model.provenance["workers"] == 2
    for name in "train_loss", "validation_loss":
        assert model.provenance[name] == pytest.approx(expected.provenance[name], rel=1e-4)
    for name, weight in expected.weights.items():
        assert model.weights[name] == pytest.approx(weight, abs=1e-4), name


def test_workers_read_subgraphs_and_resume_after_a_kill(ray_cluster, timed_graph, tmp_path):
    source = {"data": timed_graph.labels, "models": tmp_path, "from_store": timed_graph.store}
    options = {"dim": 16, "fanouts": (4, 3), "batch_size": 64, "learning_rate": 0.01, "epochs": 6}
    options |= {"ray": ray_cluster.address, "memory": compute_subgraph_memory(timed_graph.store)}
    killer = WorkerKiller(ray_cluster)
    published = api.train(**source, **options, checkpoint=tmp_path / "checkpoint", watcher=killer.watcher)
    killer.assert_resumed()
    losses = published.model.provenance["train_loss"]
    assert len(losses) == 6 and losses[-1] < 0.7 * losses[0] and published.model.provenance["workers"] == 2
    assert ModelStore(tmp_path).list_versions() == [1] and not (tmp_path / "checkpoint").exists()
    # TensorFlow opens one wildcard socket in each worker. The namespace alone confines those to loopback.
    assert sorted(int(re.search(r"pid=(\d+)", line)[1]) for line in killer.listeners) == sorted(killer.worker_ids)
    if STRESS:
        assert api.train(**source, **options, watcher=QUIET).model.id == published.model.id


def test_a_run_that_cannot_succeed_is_refused(ray_cluster, dense_graph, tmp_path):
    source = {"data": dense_graph.labels, "models": tmp_path, "from_store": dense_graph.store, "watcher": QUIET}
    with pytest.raises(PreconditionError, match="`workers` is 3, but the Ray cluster has 2 CPUs"):
        api.train(**source, ray=ray_cluster.address, workers=3)
    with pytest.raises(UnavailableError, match=r"Cannot join a Ray cluster .* refused"):
        api.train(**source, ray=f"127.0.0.1:{find_free_port()}")
    (checkpoint := tmp_path / "notes.txt").write_text("not a checkpoint")
    with pytest.raises(InvalidInputError, match=r"notes\.txt is not a training checkpoint"):
        api.train(**source, ray=ray_cluster.address, checkpoint=checkpoint)
    if STRESS:
        write_tables(tmp_path, labels=pd.read_csv(dense_graph.labels).assign(split="val"))
        with pytest.raises(InvalidInputError, match="No node is in the train split"):
            api.train(**source | {"data": tmp_path / "labels.csv"}, ray=ray_cluster.address)
    assert ModelStore(tmp_path).list_versions() == []


if STRESS:

    @pytest.mark.parametrize("graph_name", ["dense_graph", "timed_graph"])
    def test_accuracy_is_within_a_hundredth_of_one_machines(ray_cluster, graph_name, request, tmp_path):
        """One machine reads the whole graph. The workers read subgraphs, and one is killed."""
        graph, killer = request.getfixturevalue(graph_name), WorkerKiller(ray_cluster)
        source = {"data": graph.labels, "models": tmp_path, "from_store": graph.store}
        options = {"dim": 32, "fanouts": (10, 5)}
        api.train(**source, **options, watcher=QUIET)
        memory = compute_subgraph_memory(graph.store)
        api.train(**source, **options, ray=ray_cluster.address, memory=memory, watcher=killer.watcher)
        killer.assert_resumed()
        expected, scores = (
            api.evaluate(**source, model_version=version, watcher=QUIET).result.scores for version in (1, 2)
        )
        print(f"One machine: {expected}\nTwo workers: {scores}")
        assert expected["model"]["accuracy"] > expected["features_only"]["accuracy"] + 0.05
        for metric in {"accuracy", "roc_auc"} & expected["model"].keys():
            assert scores["model"][metric] == pytest.approx(expected["model"][metric], abs=0.01)
