"""`export` with `ray`, on two nodes over a Redis Cluster."""

import json
import os
import shlex
import subprocess
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import yaml

from sageserve import api
from sageserve.api import QUIET
from sageserve.api.distributed.exporting import format_default_as_of
from sageserve.api.watching import Watcher
from sageserve.errors import InvalidInputError, PreconditionError
from sageserve_graph_store.opening import StoreSettings
from sageserve_graph_store.row_parser import parse_as_of
from sageserve_kernels.locations import parse_location
from sageserve_model_store.versions import ModelStore
from tests.distributed.conftest import STRESS, load_graph
from tests.support.commands import run_json
from tests.support.processes import ROOT, SAGESERVE, wait_until
from tests.support.record_datasets import PAYMENTS, create_payments, write_ratings, write_tables
from tests.support.samples import create_random_model

TASK_TITLE = "ray::export_part"


@pytest.fixture(scope="module")
def address(shared_ray):
    """One connection for these tests, as a notebook has, so that the workers import the libraries once."""
    import ray

    ray.init(shared_ray.address)
    yield shared_ray.address
    ray.shutdown()


@pytest.fixture
def models(tmp_path):
    ModelStore(tmp_path / "models").publish(create_random_model((5, 3), width=40, labels="abc"))
    return tmp_path / "models"


def call_at_stage(stage, action, before_first_task=False):
    """Return a watcher that calls `action` once, when `stage` starts or else when it first advances."""
    pending = [action]

    def advance(*_):
        if pending:
            pending.pop()()

    def start_stage(name, _):
        if name == stage and before_first_task:
            advance()
        return nullcontext(advance if name == stage else lambda *_: None)

    return Watcher(start_stage, QUIET.note)


def assert_same_rows(directory, file):
    table, expected = (pd.read_parquet(path) for path in (directory, file))
    keys = [key for key in ("id", "rank") if key in expected]
    table, expected = (frame.sort_values(keys, ignore_index=True) for frame in (table, expected))
    assert len(expected)
    if "embedding" in expected:
        assert np.stack(table.pop("embedding")) == pytest.approx(np.stack(expected.pop("embedding")), abs=1e-5)
    pd.testing.assert_frame_equal(table, expected, atol=1e-4)


def test_every_node_is_written_once_despite_kills_and_a_new_version(
    ray_cluster, address, dense_graph, models, tmp_path
):
    out, killed_files = tmp_path / "out", set()
    expected = api.export(tmp_path / "one.parquet", dense_graph.store, models, watcher=QUIET)

    def kill_tasks():
        """A worker's first task is slow, since it loads the kernels while its file is open."""
        for _ in range(3 if STRESS else 1):
            killed_files.update(wait_until(lambda: set(out.glob(".part-*.partial")) - killed_files))
            for worker in ray_cluster.find_workers(TASK_TITLE):
                worker.kill()
        assert not (out / "_SUCCESS").exists()

    def promote_another_version():
        ModelStore(models).promote(ModelStore(models).publish(create_random_model(width=40, dim=4)))

    watcher = call_at_stage("Exporting nodes", promote_another_version, before_first_task=True)
    with ThreadPoolExecutor(1) as executor:
        killer = executor.submit(kill_tasks)
        result = api.export(out, dense_graph.store, models, ray=address, cache_size=150_000, watcher=watcher)
        killer.result()
    assert result == expected
    assert_same_rows(out, tmp_path / "one.parquet")
    manifest = json.loads((out / "_SUCCESS").read_text())
    assert (manifest["nodes"], manifest["model_id"]) == (expected.nodes, expected.model_id) and manifest["parts"] > 2
    assert sorted(os.listdir(out)) == ["_SUCCESS", *(f"part-{index:06}.parquet" for index in range(manifest["parts"]))]
    with pytest.raises(InvalidInputError, match="new or empty directory"):
        api.export(out, dense_graph.store, models, ray=address)


def test_predictions_go_to_object_storage(ray_cluster, address, dense_graph, models, s3, tmp_path):
    options = "--predictions", "--store", dense_graph.store.url, "--graph", dense_graph.store.graph, "--models", models
    url = s3.create_url().format("scores")
    result = run_json("export", url, *options, "--ray", address, "--workers", 1)
    assert result == run_json("export", tmp_path / "one.parquet", *options)
    (tmp_path / "out").mkdir()
    for name in parse_location(url).list_files():
        (tmp_path / "out" / name).write_bytes((parse_location(url) / name).read_bytes())
    assert json.loads((tmp_path / "out/_SUCCESS").read_text())["nodes"] == result["nodes"]
    assert_same_rows(tmp_path / "out", tmp_path / "one.parquet")


def test_top_matches_are_one_machines_or_are_refused(ray_cluster, address, dense_graph, models, tmp_path):
    """Under STRESS the index is approximate, and both builds of it find nearly all of the same matches."""
    source = {"store": dense_graph.store, "models": models, "top_k": 3, "watcher": QUIET}
    with pytest.raises(PreconditionError, match="their index exceeds `cache_size`"):
        api.export(tmp_path / "out", **source, ray=address, cache_size=200_000)
    assert os.listdir(tmp_path / "out") == []
    assert api.export(tmp_path / "out", **source, ray=address) == api.export(tmp_path / "one.parquet", **source)
    if STRESS:
        table, expected = (pd.read_parquet(tmp_path / name) for name in ("out", "one.parquet"))
        assert len(table) == len(expected) and len(table.merge(expected, on=["id", "match"])) > 0.97 * len(table)
    else:
        assert_same_rows(tmp_path / "out", tmp_path / "one.parquet")


def test_all_tasks_answer_as_of_one_time_while_events_arrive(ray_cluster, address, shared_cluster, tmp_path):
    directory = write_tables(tmp_path / "events", PAYMENTS, payments=create_payments(600))
    store, models = load_graph(directory, shared_cluster.url, directory, {"id": []}).store, tmp_path / "models"
    api.train(directory, models, epochs=1, dim=8, fanouts=(4, 3), watcher=QUIET)
    source = {"store": store, "models": models}

    def add_later_events():
        later = create_payments(700)[600:]
        later = later[later.card.isin(create_payments(600).card)]
        api.load(write_tables(tmp_path / "later", PAYMENTS, payments=later), store, watcher=QUIET)

    for name, options in {"scores": {"predictions": True}, "past": {"as_of": "2024-01-03"}}.items():
        expected = api.export(tmp_path / f"{name}.parquet", **source, **options, watcher=QUIET)
        assert api.export(tmp_path / name, **source, **options, ray=address, watcher=QUIET).nodes == expected.nodes
        assert_same_rows(tmp_path / name, tmp_path / f"{name}.parquet")
    assert expected.nodes < 600

    api.export(tmp_path / "one.parquet", **source, watcher=QUIET)
    watcher = call_at_stage("Exporting nodes", add_later_events, before_first_task=True)
    result = api.export(tmp_path / "out", **source, ray=address, watcher=watcher)
    assert result.graph_version != result.last_graph_version
    assert_same_rows(tmp_path / "out", tmp_path / "one.parquet")


def test_a_failed_export_leaves_nothing(ray_cluster, address, dense_graph, models, tmp_path):
    """To a worker, a directory that the nodes do not share has no marker."""
    out = tmp_path / "out"
    watcher = call_at_stage("Exporting nodes", lambda: next(out.glob("_INCOMPLETE.*")).unlink())
    with pytest.raises(PreconditionError, match="does not see the driver's directory"):
        api.export(out, dense_graph.store, models, ray=address, workers=1, watcher=watcher)
    assert os.listdir(out) == []


@pytest.mark.parametrize("counter", [0, 7, 1_700_000_000, 200_000_000_000])
def test_the_default_time_is_just_after_a_counters_clock(counter, tmp_path):
    table = create_payments(20).assign(time=np.arange(counter - 19, counter + 1))
    api.load(write_tables(tmp_path, PAYMENTS, payments=table), tmp_path / "g.db", watcher=QUIET)
    with StoreSettings(str(tmp_path / "g.db")).opened() as store:
        header, clock = store.read_header(), store.ensure_applied().clock
    assert clock < parse_as_of(format_default_as_of(header, clock), header) < clock + 1000


if STRESS:

    def test_a_recommender_is_trained_and_its_lists_are_exported(ray_cluster, address, shared_cluster, tmp_path):
        directory, models = write_ratings(tmp_path / "ratings"), tmp_path / "models"
        store = load_graph(directory, shared_cluster.url, directory, {"id": []}).store
        task = api.Graph.from_files(None, recommend="rated")
        published = api.train(task, models, from_store=store, ray=address, epochs=2, dim=16, watcher=QUIET)
        assert published.model.provenance["refitted_on_all_data"] and published.model.provenance["workers"] == 2
        source = {"store": store, "models": models, "top_k": 5, "watcher": QUIET}
        assert api.export(tmp_path / "out", **source, ray=address) == api.export(tmp_path / "one.parquet", **source)
        assert_same_rows(tmp_path / "out", tmp_path / "one.parquet")

    def test_the_kuberay_jobs_own_commands(ray_cluster, dense_graph, s3, tmp_path):
        """Only the addresses and the mounted path are substituted."""
        entrypoint = next(yaml.safe_load_all((ROOT / "deploy/kuberay.yaml").read_text()))["spec"]["entrypoint"]
        url = s3.create_url().format("vectors")
        entrypoint = entrypoint.replace("/models/labels.csv", str(dense_graph.labels))
        entrypoint = entrypoint.replace("s3://example-bucket/vectors", f'"{url}"')
        variables = {"STORE": dense_graph.store.url, "GRAPH": dense_graph.store.graph, "MODELS": str(tmp_path)}
        environment = os.environ | {f"SAGESERVE_{name}": value for name, value in variables.items()}
        environment |= {"RAY_ADDRESS": ray_cluster.address, "PATH": f"{Path(SAGESERVE).parent}:{os.environ['PATH']}"}
        subprocess.run(shlex.split(entrypoint), env=environment | {"SAGESERVE_EPOCHS": "1"}, check=True)
        assert json.loads((parse_location(url) / "_SUCCESS").read_bytes())["model_version"] == 1
