"""Large cells, a full disk, a limited address space, and what a killed load leaves behind."""

import fcntl
import multiprocessing
import os
import resource
import subprocess
from functools import partial

import numpy as np
import pyarrow as pa
import pytest

from sageserve import api
from sageserve.errors import UnavailableError
from sageserve_cli.demo import DEMO_DATA
from sageserve_client import Client
from sageserve_graph_store.backends import sqlite
from sageserve_graph_store.header import GraphHeader
from sageserve_graph_store.integrity import check_graph
from sageserve_graph_store.opening import StoreSettings
from sageserve_graph_store.retention import erase_history
from sageserve_graph_store.store import Query
from tests.support.commands import run
from tests.support.processes import SAGESERVE, Redis, Server
from tests.support.record_datasets import PAYMENTS, create_payments, write_tables
from tests.support.samples import WIDTH, MirroredStore, create_random_graph

SECRET = "secret-customer"


def run_with_limit(limit, size, *words):
    set_limit = partial(resource.setrlimit, limit, (size, size))
    return subprocess.run([SAGESERVE, *map(str, words)], preexec_fn=set_limit, capture_output=True, text=True)


def crash_during_replacement(settings):
    with settings.open().build_replacement(GraphHeader.create_dense(WIDTH)) as staged:
        MirroredStore(staged).update(nodes=[(SECRET, np.ones(WIDTH), [], None)])
        os._exit(1)


def test_rows_of_long_text_load_twice(settings_for):
    settings = settings_for("memory")
    notes = [f"{index} " + "some words of text " * 8000 for index in range(2500)]
    table = pa.table({"id": range(2500), "shop": np.arange(2500) % 7, "note": notes})
    data = api.Graph.from_layout({"nodes": {"review": {"file": table, "links": {"shop": "shop"}, "text": ["note"]}}})
    for _ in range(2):
        assert api.load(data, settings, watcher=api.QUIET).summary.edges == 2500
    assert notes[-1].strip().encode() in settings.open().read(Query(features=[b"review:2499"])).features[0]


def test_no_space_for_staging_is_one_line_that_names_tmpdir(tmp_path):
    data = write_tables(
        tmp_path / "data", PAYMENTS, payments=create_payments(100).assign(note="many words of text " * 2000)
    )
    result = run_with_limit(resource.RLIMIT_FSIZE, 10**6, "load", data, "--store", tmp_path / "graph.sqlite")
    assert result.returncode == 1 and len(result.stderr.splitlines()) == 1 and "Set TMPDIR" in result.stderr
    assert not (tmp_path / "graph.sqlite").exists()


def test_the_default_cache_fits_a_limited_address_space(tmp_path):
    store, size = tmp_path / "graph.sqlite", 8_000_000 * 1024
    run("load", DEMO_DATA / "graph", "--store", store)
    set_limit = partial(resource.setrlimit, resource.RLIMIT_AS, (size, size))
    with (
        Server(tmp_path, store, DEMO_DATA / "models", preexec_fn=set_limit) as server,
        Client(server.address) as client,
    ):
        assert len(client.search("json", 3).ids[0]) == 3
    options = "--store", store, "--models", DEMO_DATA / "models", "--port", 0, "--cache-size", "6GB"
    assert "Lower --cache-size" in run_with_limit(resource.RLIMIT_AS, size, "serve", *options).stderr


@pytest.mark.parametrize("kind", ["sqlite", "redis"])
def test_erasing_also_removes_the_copy_that_a_killed_replacement_left(tmp_path, cleanup, open_store, kind):
    redis = cleanup.enter_context(Redis(tmp_path / "redis")) if kind == "redis" else None
    settings = StoreSettings(redis.url if redis else str(tmp_path / "graph.sqlite"))
    mirror = MirroredStore(open_store(settings))
    mirror.update(nodes=[(node, np.ones(WIDTH), [], None) for node in (SECRET, "other")])
    erase_history(mirror.store)  # after which Redis is known to hold no other generation
    (process := multiprocessing.get_context("spawn").Process(target=crash_during_replacement, args=[settings])).start()
    process.join()

    def has_secret():
        if redis:
            return any(SECRET.encode() in key + redis.client.dump(key) for key in redis.client.scan_iter())
        return SECRET.encode() in subprocess.check_output(["cat", *tmp_path.glob("graph.sqlite*")])

    assert process.exitcode == 1 and has_secret()
    run("remove", SECRET, "--erase", "--store", settings.url)
    assert not has_secret() and check_graph(mirror.store).nodes == 1


def test_an_erasure_with_no_space_says_that_the_node_is_removed_and_not_erased(tmp_path):
    store = tmp_path / "graph.sqlite"
    api.load(api.Graph.from_arrays(np.ones((3000, 500)), [[0], [1]]), store, watcher=api.QUIET)
    result = run_with_limit(resource.RLIMIT_FSIZE, 2 * 10**6, "remove", 7, "--erase", "--store", store)
    assert result.returncode == 1 and "was applied, but what it removed is not erased" in result.stderr
    assert "free bytes beside the file" in result.stderr and "Removed 0 of 1" in run(
        "remove", 7, "--erase", "--store", store
    )


def test_sqlite_writes_and_checkpoints_only_under_the_write_lock(tmp_path, open_store, rng, monkeypatch):
    mirror = MirroredStore(store := open_store(StoreSettings(str(tmp_path / "graph.sqlite"))))
    statements_by_lock_state = {True: set(), False: set()}
    with (tmp_path / "graph.sqlite-lock").open() as lock:

        def record_statement(statement):
            try:
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
                fcntl.flock(lock, fcntl.LOCK_UN)
                is_locked = False
            except BlockingIOError:
                is_locked = True
            statements_by_lock_state[is_locked].add(" ".join(statement.split()[: 1 + statement.startswith("BEGIN")]))

        store._get_connection().set_trace_callback(record_statement)
        mirror.update(**create_random_graph(rng))
        erase_history(store)
        check_graph(store, repair=True)
        assert statements_by_lock_state[False] == {"SELECT", "BEGIN DEFERRED", "COMMIT"}
        assert {"BEGIN IMMEDIATE", "INSERT", "COMMIT", "VACUUM", "PRAGMA"} <= statements_by_lock_state[True]

        store._get_connection().set_trace_callback(None)
        monkeypatch.setattr(sqlite, "_LOCK_WAIT_SECONDS", 0.05)
        fcntl.flock(lock, fcntl.LOCK_EX)
        with pytest.raises(UnavailableError, match="Another writer"):
            mirror.update(remove_nodes=["n1"])
