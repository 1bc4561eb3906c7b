"""The Redis write path, with its writer stopped at every step."""

from collections import Counter
from contextlib import suppress
from itertools import count

import numpy as np
import pytest

from sageserve.errors import UnavailableError
from sageserve.limits import Limits
from sageserve_engine.request import Request
from sageserve_graph_store.backends.redis import applier
from sageserve_graph_store.writer import GraphWriter
from tests.support.checks import assert_store_matches
from tests.support.engines import create_test_engine
from tests.support.reference import assert_same_vectors
from tests.support.samples import (
    WIDTH,
    MirroredStore,
    as_update,
    create_random_graph,
    create_random_model,
    to_bare_nodes,
    to_node_batch,
)

ONES = np.ones(WIDTH)
MIXED_UPDATE = {
    "remove_nodes": ["n0", "n1"],
    "remove_edges": [("n2", "n3"), ("n3", "n2")],
    "nodes": [("n0", ONES, ["n4", "n5"], None), ("n6", ONES, [], None)],
    "edges": [("n7", "n8", 2.0), ("n0", "n9")],
}


def inject_interruption(store, writes_allowed, interruption):
    """Let `store` send `writes_allowed` scripts, one at a time, and call `interruption` before the next."""
    run, countdown = store._shards.run, count(writes_allowed, -1)

    def run_individually(commands):
        if all(command[0] not in ("EVAL", "EVALSHA") for _, command in commands):
            return run(commands)
        replies = []
        for routed_command in commands:
            if next(countdown) == 0:
                interruption()
            replies += run([routed_command])
        return replies

    store._shards.run = run_individually


def simulate_crash():
    raise UnavailableError("crashed")


def iter_interruption_points(settings_for, open_store, monkeypatch, kind, directed):
    """Yield a new graph, a second connection to it, and the number of scripts that this may send."""
    monkeypatch.setattr(applier, "_HALF_EDGES_PER_PAGE", 6)
    monkeypatch.setattr(applier, "_ITEMS_PER_STEP", 2)
    for step in count():
        store = open_store(settings := settings_for(kind))
        monkeypatch.setattr(type(store._shards), "partitions_for_new_graphs", 4 if kind == "cluster" else 1)
        mirror = MirroredStore(store, directed)
        mirror.update(**create_random_graph(np.random.default_rng(0), 16, 40))
        yield mirror, open_store(settings), step


@pytest.mark.parametrize(("kind", "directed"), [("redis", False), ("cluster", False), ("cluster", True)])
def test_a_crash_at_any_step_leaves_all_or_nothing_and_a_retry_applies_once(
    settings_for, open_store, monkeypatch, kind, directed
):
    model, update, outcomes = create_random_model(), as_update(**MIXED_UPDATE, request_id=b"r"), Counter()
    for mirror, crashing_store, step in iter_interruption_points(settings_for, open_store, monkeypatch, kind, directed):
        warm, before = create_test_engine(mirror.store, model, 10**6), mirror.store.ensure_applied()
        list(warm.warm())
        cold = create_test_engine(mirror.store, model, 10**6)
        inject_interruption(crashing_store, step, simulate_crash)
        with suppress(UnavailableError):
            GraphWriter(crashing_store, Limits()).write(update)
            break
        committed = mirror.store.log_after(0)[0] != before
        outcomes[committed] += 1
        graph = mirror.graph.copy().update(**MIXED_UPDATE) if committed else mirror.graph
        for engine in warm, cold:
            assert_same_vectors(
                engine.embed(Request(to_node_batch(to_bare_nodes(graph.features)))).vectors,
                graph.embed(model, graph.features),
            )
        assert_store_matches(mirror.store, graph)
        assert mirror.writer.write(update).version.startswith(f"{before.sequence + 1}-")
        assert_store_matches(mirror.store, mirror.graph.update(**MIXED_UPDATE))
    # Before the commit script, a Cluster also checks each shard's memory.
    assert outcomes[False] >= (2 if kind == "cluster" else 1) and outcomes[True] >= 8


def test_an_edge_that_one_batch_adds_and_removes_is_not_logged(store):
    mirror = MirroredStore(store)
    mirror.update(nodes=[(node, ONES, [], None) for node in "abc"])
    before = store.ensure_applied()
    mirror.writer.write_together([as_update(edges=["ab", "bc"]), as_update(remove_edges=["ab"])])
    (entry,) = store.log_after(before.sequence)[1]
    assert (len(entry.change.edges), len(entry.change.removed_edges)) == (1, 0)
    assert_store_matches(store, mirror.graph.update(edges=["bc"]))


@pytest.mark.parametrize(("kind", "directed"), [("redis", False), ("cluster", True)])
def test_a_writer_that_stalls_at_any_step_cannot_undo_later_updates(
    settings_for, open_store, monkeypatch, kind, directed
):
    reverting_update = {
        "nodes": [("n1", -ONES, ["n2", "n3", "n10"], None), ("n6", -ONES, [], None)],
        "edges": [("n2", "n3")],
        "remove_edges": [("n7", "n8"), ("n4", "n0")],
    }
    for mirror, stalled_store, step in iter_interruption_points(settings_for, open_store, monkeypatch, kind, directed):
        before, order = mirror.store.ensure_applied(), []

        def write_concurrently(mirror=mirror, before=before, order=order):
            order += (
                [MIXED_UPDATE, reverting_update]
                if mirror.store.log_after(0)[0] != before
                else [reverting_update, MIXED_UPDATE]
            )
            mirror.writer.write(as_update(**reverting_update))

        inject_interruption(stalled_store, step, write_concurrently)
        GraphWriter(stalled_store, Limits()).write(as_update(**MIXED_UPDATE))
        if not order:
            break
        for change in order:
            mirror.graph.update(**change)
        assert_store_matches(mirror.store, mirror.graph)
    assert step >= 10


def test_a_graph_spreads_evenly_over_a_cluster_and_leaves_other_keys_alone(
    shared_cluster, settings_for, open_store, rng
):
    settings = settings_for("cluster")
    mirror = MirroredStore(open_store(settings))
    mirror.update(**create_random_graph(rng, 3000, 100))

    def count_keys_per_shard():
        return [len(node.client.keys(f"sageserve:{settings.graph}:*")) for node in shared_cluster.masters]

    assert max(count_keys_per_shard()) < 1.2 * min(count_keys_per_shard())
    shared_cluster.masters[0].client.set("{b}not-ours", "kept")
    mirror.store.drop()
    assert (count_keys_per_shard(), shared_cluster.masters[0].client.get("{b}not-ours")) == ([0, 0, 0], b"kept")
