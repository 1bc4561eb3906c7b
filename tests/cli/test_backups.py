"""Replacing a graph, backing it up and restoring it, with updates and failures in the way."""

import itertools
import os
import signal
import subprocess
from dataclasses import replace

import numpy as np
import pytest

from sageserve.errors import DataLossError, GraphMissingError, PreconditionError, StoreFullError
from sageserve.limits import Limits
from sageserve_graph_store import half_edges, reader
from sageserve_graph_store.backends.redis.layout import GraphKeys
from sageserve_graph_store.change_log import Retention
from sageserve_graph_store.header import GraphHeader
from sageserve_graph_store.writer import GraphWriter
from sageserve_tables import dump
from sageserve_tables.codecs import batch_sizes, dense
from tests.cli.test_commands import EDGES, NODES, create_small_graph, to_store_flags
from tests.support.checks import assert_store_matches
from tests.support.commands import run, run_json, write_files
from tests.support.engines import create_test_engine, embed_nodes
from tests.support.processes import SAGESERVE, Cluster, Redis, wait_until
from tests.support.reference import ReferenceGraph, assert_same_vectors
from tests.support.samples import (
    WIDTH,
    MirroredStore,
    as_update,
    create_random_graph,
    create_random_model,
    create_random_update,
    to_bare_nodes,
)

OTHER = {"nodes_csv": "id,p,q\na,9,9\nb,8,8\nz,7,7\n", "edges_csv": "a,z\nb,z\n"}


def create_other_graph():
    return ReferenceGraph().update([(node, [x, x], [], None) for node, x in zip("abz", (9, 8, 7))], ["az", "bz"])


@pytest.fixture
def after_each_update(monkeypatch):
    """Makes a load write one item at a time, and calls a function after each."""

    def install(function):
        def add_callback(pages):
            def generate_pages(staged):
                for page in pages(staged):
                    yield page
                    function()

            return generate_pages

        monkeypatch.setattr(batch_sizes, "ITEMS_PER_UPDATE", 1)
        monkeypatch.setattr(batch_sizes, "HALF_EDGES_PER_BULK_BATCH", 2)
        for name in "generate_updates", "generate_bulk_batches":
            monkeypatch.setattr(dense, name, add_callback(getattr(dense, name)))

    return install


def test_readers_see_the_old_graph_until_all_of_the_new_one_is_there(
    store_settings, store, tmp_path, after_each_update
):
    run("load", write_files(tmp_path / "old", nodes_csv=NODES, edges_csv=EDGES), *to_store_flags(store_settings))
    model, seen = create_random_model(width=2), []
    warm = create_test_engine(store, model)
    after_each_update(
        lambda: seen.extend(
            embed_nodes(each, to_bare_nodes("ab")).vectors for each in (warm, create_test_engine(store, model))
        )
    )
    for files, before, after in (
        (OTHER, create_small_graph, create_other_graph),
        ({"nodes_csv": NODES, "edges_csv": EDGES}, create_other_graph, create_small_graph),
    ):
        seen.clear()
        run("load", write_files(tmp_path / "new", **files), *to_store_flags(store_settings), "--replace")
        assert_same_vectors(np.concatenate(seen), np.tile(before().embed(model, "ab"), (10, 1)))
        assert_same_vectors(embed_nodes(warm, to_bare_nodes("ab")).vectors, after().embed(model, "ab"))
        assert_store_matches(store, after())


def test_of_two_replacements_at_once_the_later_wins_and_the_earlier_fails(store_settings, open_store, store):
    MirroredStore(store).update(nodes=[("old", np.ones(WIDTH), [], None)])
    second = open_store(store_settings)
    with (
        pytest.raises(PreconditionError, match="began after this load"),
        store.build_replacement(GraphHeader.create_dense(WIDTH)) as first,
    ):
        MirroredStore(first).update(nodes=[("first", np.ones(WIDTH), [], None)])
        with second.build_replacement(GraphHeader.create_dense(WIDTH)) as staged:
            (winner := MirroredStore(staged)).update(nodes=[("second", np.ones(WIDTH), [], None)])
    assert_store_matches(store, winner.graph)


@pytest.mark.parametrize("batch_index", [0, 4], ids=["early", "just before the switch"])
def test_a_replacement_fails_instead_of_dropping_an_acknowledged_update(
    store_settings, store, tmp_path, after_each_update, batch_index
):
    run("load", write_files(tmp_path / "old", nodes_csv=NODES, edges_csv=EDGES), *to_store_flags(store_settings))
    new, indices = write_files(tmp_path / "new", **OTHER), itertools.count()
    node = "late", [5, 5], ["a"], None
    writer = GraphWriter(store, Limits())
    after_each_update(lambda: next(indices) == batch_index and writer.write(as_update(nodes=[node])))
    with pytest.raises(PreconditionError, match=r"updated while this load ran.*--discard-updates"):
        run("load", new, *to_store_flags(store_settings), "--replace")
    assert_store_matches(store, create_small_graph().update([node]))
    indices = itertools.count()
    run("load", new, *to_store_flags(store_settings), "--replace", "--discard-updates")
    assert_store_matches(store, create_other_graph())


def test_a_replacement_that_fills_the_store_leaves_the_old_graph_and_no_keys(
    tmp_path, cleanup, settings_for, open_store, after_each_update, monkeypatch
):
    redis = cleanup.enter_context(Redis(tmp_path / "redis"))
    settings = replace(settings_for("sqlite"), url=redis.url)
    run("load", write_files(tmp_path / "old", nodes_csv=NODES, edges_csv=EDGES), *to_store_flags(settings))
    keys, new = set(redis.client.keys()), write_files(tmp_path / "new", **OTHER)
    after_each_update(lambda: redis.client.config_set("maxmemory", 1000))
    with pytest.raises(StoreFullError, match="The stored graph is as it was"):
        run("load", new, *to_store_flags(settings), "--replace")
    assert_store_matches(open_store(settings), create_small_graph())
    assert set(redis.client.keys()) == keys
    monkeypatch.undo()
    redis.client.config_set("maxmemory", 0)
    run("load", new, *to_store_flags(settings), "--replace")
    assert not [key for key in set(redis.client.keys()) & keys if b"{meta}" not in key]


def test_a_first_load_is_all_or_nothing_and_keeps_what_others_write_meanwhile(
    store_settings, store, tmp_path, after_each_update, monkeypatch
):
    directory = write_files(tmp_path / "data", nodes_csv=NODES, edges_csv=EDGES)
    after_each_update(lambda: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        run("load", directory, *to_store_flags(store_settings))
    assert store.ensure_applied().node_count == 0 and not list(store.scan())
    assert "stopped part-way" in run("check", *to_store_flags(store_settings), exit_code=1)

    monkeypatch.undo()
    other = {"nodes": [("other", [5, 5], [], None)]}
    after_each_update(lambda: GraphWriter(store, Limits()).write(as_update(**other)))
    run("load", directory, *to_store_flags(store_settings))
    assert_store_matches(store, create_small_graph().update(**other))
    assert "sound" in run("check", *to_store_flags(store_settings))


def test_a_load_notices_that_redis_lost_a_part_of_it(tmp_path, cleanup, settings_for, after_each_update):
    redis = cleanup.enter_context(Redis(tmp_path / "redis"))
    settings = replace(settings_for("sqlite"), url=redis.url)

    after_each_update(lambda: redis.client.delete("nothing", *redis.client.keys("*:ids")))
    with pytest.raises(DataLossError, match=r"Redis lost some .* still empty"):
        run("load", write_files(tmp_path / "data", nodes_csv=NODES, edges_csv=EDGES), *to_store_flags(settings))


@pytest.mark.parametrize("kind", ["sqlite", "redis"])
def test_a_load_that_stopped_shows_in_check_and_info_until_it_is_finished(
    serve, tmp_path, after_each_update, monkeypatch, kind
):
    server = serve({"nodes": [("x", [0, 0], [], None)]}, create_random_model(width=2), kind, names=("p", "q"))
    directory, where = (
        write_files(tmp_path / "data", nodes_csv=NODES, edges_csv=EDGES),
        to_store_flags(server.store_settings),
    )
    after_each_update(lambda: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        run("load", directory, *where)
    monkeypatch.undo()
    run("load", write_files(tmp_path / "more", nodes_csv=OTHER["nodes_csv"]), *where)
    assert server.client.info().unfinished_loads == ['3 nodes and 2 edges from "nodes.csv"']
    assert "stopped part-way" in run("check", *where, exit_code=1)
    run("load", directory, *where)
    assert "sound" in run("check", *where) and not server.client.info().unfinished_loads


@pytest.mark.parametrize("directed", [False, True])
def test_a_dump_under_updates_is_one_version_and_restores(store_settings, store, tmp_path, rng, monkeypatch, directed):
    for name, size in ("_FIRST_PAGE", 6), ("_LATER_PAGE", 6), ("_PAGE_OVERLAP", 1), ("SCAN_PAGE", 20):
        monkeypatch.setattr(reader if name == "SCAN_PAGE" else half_edges, name, size)
    mirror, history = MirroredStore(store, directed), {}
    mirror.update(**create_random_graph(rng, 60, 200))
    mirror.update(nodes=[("hub", np.ones(WIDTH), list(mirror.graph.features), None)])

    class Busy:
        def __getattr__(self, name):
            return getattr(store, name)

        def read(self, query):
            # Taking out a hub's first neighbours shifts all the later ones towards pages that have been read.
            if query.samples == [b"hub"] and query.skip and "hub" in mirror.graph.features:
                change = {"remove_edges": [(node, "hub") for node in mirror.graph.sample("hub", 3)]}
            else:
                change = create_random_update(rng, mirror.graph, weighted=len(history) > 6)
            if any(change.values()):
                version = mirror.update(**change).version
                history[version] = mirror.graph.copy()
            return store.read(query)

    dumped = dump.write_dump(Busy(), tmp_path / "dump")
    assert dumped.changed and len(history) > 10
    run("load", tmp_path / "dump", *to_store_flags(store_settings), "--replace")
    assert_store_matches(store, history[dumped.graph_version])


@pytest.mark.parametrize("loser", ["a partition's shard", "the log's shard"])
def test_a_shard_that_restarts_empty_is_never_called_repaired_or_mixed_into_a_new_load(
    tmp_path, cleanup, settings_for, open_store, rng, loser
):
    cluster = cleanup.enter_context(Cluster(tmp_path / "cluster"))
    settings = replace(settings_for("sqlite", retention=Retention(log_entries=1)), url=cluster.url)
    mirror = MirroredStore(open_store(settings), width=2, names=("p", "q"))
    mirror.update(nodes=[(f"n{index}", [1, 2], [], None) for index in range(300)])
    mirror.update(edges=[(f"n{index}", f"n{index + 1}") for index in range(299)])
    log_shard, directory = (
        GraphKeys.from_graph_name(settings.graph).slot * 3 // 16384,
        write_files(tmp_path / "data", **OTHER),
    )
    cluster.masters[log_shard - (loser == "a partition's shard")].client.flushall()

    if loser == "a partition's shard":
        report = run_json("check", *to_store_flags(settings), "--repair", exit_code=1)
        assert f"{300 - report['nodes']} of 300 nodes are gone." in report["gone"] and report["nodes"] < 250
        assert "the log no longer holds" in report["gone"][0]
        mirror.writer.write(as_update(nodes=[(f"n{index}", [1, 2], [], None) for index in range(300)]))
        assert "sound: 300 nodes" in run("check", *to_store_flags(settings))
    else:
        with pytest.raises(GraphMissingError):
            run("check", *to_store_flags(settings), "--repair")
        with pytest.raises(DataLossError, match="--replace"):
            run("load", directory, *to_store_flags(settings))
    run("load", directory, *to_store_flags(settings), "--replace")
    assert_store_matches(mirror.store, create_other_graph())
    assert not any(node.client.keys("*:n1*") for node in cluster.masters)


def test_ctrl_c_during_a_load_prints_no_traceback(tmp_path):
    rng = np.random.default_rng(0)
    np.savez(tmp_path / "g.npz", x=np.ones((200_000, 2)), edge_index=rng.integers(200_000, size=(2, 2_000_000)))
    (scratch := tmp_path / "scratch").mkdir()
    command = [SAGESERVE, "load", tmp_path / "g.npz", "--store", tmp_path / "graph.sqlite"]
    for has_begun in (lambda: any(scratch.glob("*/values"))), (tmp_path / "graph.sqlite").exists:
        with subprocess.Popen(
            command, stderr=subprocess.PIPE, text=True, env=os.environ | {"TMPDIR": str(scratch)}
        ) as load:
            wait_until(has_begun)
            load.send_signal(signal.SIGINT)
            assert ("Traceback" in load.stderr.read(), load.wait(), list(scratch.iterdir())) == (False, 130, [])
