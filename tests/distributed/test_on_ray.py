"""Runs the tests that need a Ray cluster in a network namespace, and tests what needs no cluster."""

import shlex
import subprocess
import sys
import tomllib
from importlib.metadata import metadata

import pytest
import yaml

from sageserve import api
from sageserve.errors import InvalidInputError, PreconditionError
from sageserve_cli.main import sageserve
from sageserve_tables.id_listing import IdListing
from sageserve_tables.staging_database import open_staging_database
from tests.support.commands import run
from tests.support.datasets import create_communities, write_dataset
from tests.support.network_namespace import PREFIX
from tests.support.processes import ROOT

WITHOUT_RAY = """
import sys
from sageserve import api
import sageserve_cli.main
api.load("data", watcher=api.QUIET)
api.train("data", epochs=1, dim=4, watcher=api.QUIET)
api.export("out.parquet", watcher=api.QUIET)
print("ray" in sys.modules)
"""
# Each connection to Ray after a process's first leaves a native thread that `ray.shutdown` does not join. A native
# thread can crash while C++ static objects are destroyed, so exit with pytest's status before that starts.
PYTEST_WITHOUT_FINALIZATION = "import os, pytest; os._exit(pytest.main())"


def test_on_a_cluster_of_two_nodes(tmp_path):
    """One pytest process runs them all, so that they share the cluster. Its output names the test that failed."""
    files = sorted((ROOT / "tests/distributed").glob("isolated_*.py"))
    command = [*PREFIX, sys.executable, "-u", "-c", PYTEST_WITHOUT_FINALIZATION, "--tb=short", "-rP", *files]
    assert subprocess.run([*command, f"--basetemp={tmp_path / 'run'}"], cwd=ROOT).returncode == 0


def test_nothing_imports_ray_unless_it_is_asked_for(tmp_path):
    write_dataset(create_communities(100), tmp_path / "data")
    assert subprocess.check_output([sys.executable, "-c", WITHOUT_RAY], cwd=tmp_path, text=True) == "False\n"


def test_invalid_options_are_refused_before_any_connection(tmp_path, monkeypatch):
    store = tmp_path / "graph.db"
    with pytest.raises(InvalidInputError, match="`workers` needs `ray`"):
        api.train(None, tmp_path, from_store=store, workers=2)
    with pytest.raises(InvalidInputError, match="`ray` works with `from_store`"):
        api.train(tmp_path, tmp_path, ray="auto")
    with pytest.raises(InvalidInputError, match="expected auto, or the HOST:PORT"):
        api.train(None, tmp_path, from_store=store, ray="ray://127.0.0.1:10001")
    monkeypatch.setitem(sys.modules, "ray", None)
    with pytest.raises(PreconditionError, match=r'pip install "\.\[ray\]"'):
        api.train(None, tmp_path, from_store=store, ray="auto")


def test_the_variable_for_a_servers_workers_does_not_ask_for_ray(tmp_path, monkeypatch):
    write_dataset(create_communities(100), tmp_path / "data")
    monkeypatch.setenv("SAGESERVE_WORKERS", "2")
    assert "Published" in run("train", tmp_path / "data", "--models", tmp_path / "models", "--epochs", 1, "--dim", 4)


def test_a_listing_has_each_id_once(rng):
    ids = [b"%s:%d" % (kind, number) for kind in (b"a", b"b") for number in rng.integers(40_000, size=50_000)]
    with open_staging_database() as database:
        listing = IdListing(database, ids)
        assert list(listing.iter_ids()) == sorted(set(ids))
        assert list(listing.iter_ids(b"b:")) == sorted(set(ids[50_000:]))


def test_the_kuberay_job_runs_existing_commands_with_the_pinned_ray():
    """isolated_export.py runs them, under STRESS."""
    job, policy = yaml.safe_load_all((ROOT / "deploy/kuberay.yaml").read_text())
    cluster = job["spec"]["rayClusterSpec"]
    assert f"ray=={cluster['rayVersion']}" in (ROOT / "constraints.txt").read_text().split()
    (workers,) = cluster["workerGroupSpecs"]
    parameters = {}
    for command in shlex.split(job["spec"]["entrypoint"])[2].split("&&"):
        _, name, *words = shlex.split(command.replace("/models/labels.csv", __file__))
        parameters[name] = sageserve.commands[name].make_context(name, words).params
    assert parameters["train"]["ray"] == parameters["export"]["ray"] == "auto"
    assert parameters["train"]["workers"] <= workers["minReplicas"]
    for group in cluster["headGroupSpec"], workers:
        assert group["template"]["metadata"]["labels"] == policy["spec"]["podSelector"]["matchLabels"]
        assert {"name": "RAY_USAGE_STATS_ENABLED", "value": "0"} in group["template"]["spec"]["containers"][0]["env"]


def test_only_the_gpu_extra_asks_for_tensorflows_cuda_libraries():
    extras = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["optional-dependencies"]
    assert [name for name, requirements in extras.items() if "tensorflow[and-cuda]" in str(requirements)] == ["gpu"]
    assert "and-cuda" in metadata("tensorflow").get_all("Provides-Extra")
    assert "gpu" not in (ROOT / "Makefile").read_text()
