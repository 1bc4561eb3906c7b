"""Optimistic writes: their round trips, and their results when an assumption is wrong."""

from contextlib import contextmanager
from itertools import combinations

import numpy as np
import pytest

from sageserve.errors import NotFoundError, StoreFullError, UnavailableError
from sageserve.limits import Limits
from sageserve_engine.cache.writer_cache import GraphWriterCache
from sageserve_graph_store.backends.redis.shards import Shards
from sageserve_graph_store.batches import NodeBatch, NodeDetails
from sageserve_graph_store.change_log import Change
from sageserve_graph_store.header import GraphHeader
from sageserve_graph_store.integrity import check_graph
from sageserve_graph_store.opening import StoreSettings
from sageserve_graph_store.update import Update
from sageserve_graph_store.writer import GraphWriter
from tests.support.checks import assert_store_matches
from tests.support.engines import create_test_engine, embed_nodes
from tests.support.processes import Redis
from tests.support.record_samples import SCHEMA, create_record_model
from tests.support.reference import assert_same_vectors
from tests.support.samples import (
    WIDTH,
    MirroredStore,
    as_update,
    create_random_graph,
    create_random_model,
    create_random_update,
    to_bare_nodes,
)

ONES = np.ones(WIDTH)


@contextmanager
def record_round_trips():
    """Yield a list with the command names of each round trip, but for the periodic check of durability."""
    send, round_trips = Shards._send_pipelines, []

    def record_and_send(shards, pipelines):
        names = [command[0] for commands in pipelines.values() for command in commands]
        if names != ["INFO"]:
            round_trips.append(names)
        return send(shards, pipelines)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Shards, "_send_pipelines", record_and_send)
        yield round_trips


def create_cached_writer(store, model):
    engine = create_test_engine(store, model, 10**7)
    list(engine.warm())
    writer = GraphWriter(store, Limits(), GraphWriterCache(engine.graph))
    writer.write(as_update(remove_nodes=["item:nobody"]))  # its first write also reads the header
    return writer, engine


def create_dense_mirror(store, rng):
    mirror = MirroredStore(store)
    mirror.update(**create_random_graph(rng))
    return mirror


def create_row_update(node_id, time="", **values):
    nodes = NodeBatch.from_lists([node_id.encode()])._replace(details=[NodeDetails(values, time)])
    return Update(nodes, request_id=f"{node_id} {time}".encode())


@pytest.mark.parametrize(("kind", "expected_count"), [("redis", 1), ("cluster", 3)])
@pytest.mark.parametrize("is_cached", [False, True])
def test_round_trips_for_a_new_node_and_for_an_edge_between_hubs(
    settings_for, open_store, rng, kind, expected_count, is_cached
):
    mirror = create_dense_mirror(open_store(settings_for(kind)), rng)
    mirror.update(nodes=[(hub, ONES, list(mirror.graph.features), None) for hub in ("hub1", "hub2")])
    writer = create_cached_writer(mirror.store, create_random_model())[0] if is_cached else mirror.writer
    for change in {"nodes": [("x", ONES, ["n1", "n2"], None)]}, {"edges": [("hub1", "hub2")]}:
        with record_round_trips() as round_trips:
            writer.write(as_update(**change, request_id=repr(list(change)).encode()))
        assert len(round_trips) <= expected_count, round_trips
        assert_store_matches(mirror.store, mirror.graph.update(**change))


def test_an_event_takes_one_round_trip_even_if_it_moves_a_key(settings_for, open_store, monkeypatch):
    store = open_store(settings_for("redis"))
    store.create(GraphHeader(SCHEMA))
    GraphWriter(store, Limits()).write(create_row_update("item:a", price=1.0))
    writer, engine = create_cached_writer(store, create_record_model())
    monkeypatch.setattr(Change, "decode", None)  # its own entries reach the cache without being read back
    for update, expected_counts in [
        (create_row_update("order:1", "5", Amount=1.0, buyer="new", item="a"), (2, 2, 0)),
        (create_row_update("order:2", "6", Amount=1.0, buyer="new", item="a"), (1, 2, 0)),
        (create_row_update("order:1", "7", buyer="other"), (1, 1, 1)),
    ]:
        with record_round_trips() as round_trips:
            result = writer.write(update)
        assert round_trips == [["EVALSHA"]]
        assert (result.counts.nodes_added, result.counts.edges_added, result.counts.edges_removed) == expected_counts
        assert engine.graph.tier.head.version == result.version
    assert not check_graph(store).problems


@pytest.mark.parametrize("is_cached", [False, True])
def test_a_wrong_assumption_changes_no_result(store, rng, is_cached):
    mirror = create_dense_mirror(store, rng)
    mirror.update(nodes=[(hub, ONES, list(mirror.graph.features), None) for hub in ("hub1", "hub2")])

    def write_optimistically(**change):
        writer = create_cached_writer(store, create_random_model())[0] if is_cached else GraphWriter(store, Limits())
        writer.write(as_update(remove_nodes=["nobody"]))  # so that it knows the head
        return writer.write(as_update(**change))

    edge = {"edges": [("hub1", "hub2")]}
    first = write_optimistically(**edge, request_id=b"r")
    assert (first.counts.edges_added, write_optimistically(**edge).counts.edges_added) == (1, 0)
    assert write_optimistically(nodes=[("n1", ONES, [], None)]).counts[:2] == (0, 1)
    with pytest.raises(NotFoundError, match="nobody"):
        write_optimistically(edges=[("n1", "nobody")])
    write_optimistically(remove_nodes=["hub2"])
    assert write_optimistically(**edge, request_id=b"r") == first  # and not an error for the removed node
    assert_store_matches(store, mirror.graph.update(nodes=[("n1", ONES, [], None)], remove_nodes=["hub2"]))


def test_a_large_batch_reads_its_edges_and_keeps_their_stored_weights(store):
    mirror = MirroredStore(store)
    mirror.update(nodes=[(f"n{index}", ONES, [], None) for index in range(60)])
    pairs = [(f"n{source}", f"n{target}") for source, target in combinations(range(60), 2)]
    mirror.update(edges=[(*pair, 2.0) for pair in pairs[::3]])
    assert mirror.update(edges=pairs).counts.edges_added == len(pairs) - len(pairs[::3])
    assert_store_matches(store, mirror.graph)


def test_a_cache_that_is_behind_another_writer_changes_no_result(store_settings, open_store, rng):
    mirror, model = create_dense_mirror(open_store(store_settings), rng), create_random_model()
    writer, engine = create_cached_writer(open_store(store_settings), model)
    mirror.update(nodes=[("x", ONES, [], None)])
    assert writer.write(as_update(edges=[("x", "n1")])).counts.edges_added == 1
    mirror.graph.update(edges=[("x", "n1")])
    for _ in range(60):
        change = create_random_update(rng, mirror.graph)
        (writer if rng.random() < 0.7 else mirror.writer).write(as_update(**change))
        mirror.graph.update(**change)
        if rng.random() < 0.5:
            ids = list(mirror.graph.features)
            assert_same_vectors(embed_nodes(engine, to_bare_nodes(ids)).vectors, mirror.graph.embed(model, ids))
    assert_store_matches(mirror.store, mirror.graph)


def test_a_commit_whose_reply_is_lost_applies_once(settings_for, open_store, rng, monkeypatch):
    mirror = create_dense_mirror(open_store(settings_for("redis")), rng)
    run, change = mirror.store._shards.run, {"nodes": [("x", ONES, ["n1"], None)]}

    def lose_commit_reply(commands):
        if (replies := run(commands)) == [b"committed"]:
            raise UnavailableError("timed out")
        return replies

    monkeypatch.setattr(mirror.store._shards, "run", lose_commit_reply)
    with pytest.raises(UnavailableError):
        mirror.writer.write(as_update(**change, request_id=b"r"))
    assert mirror.writer.write(as_update(**change, request_id=b"r")).counts.nodes_added == 1
    assert_store_matches(mirror.store, mirror.graph.update(**change))


def test_writes_after_a_script_flush_and_a_repeated_request_when_out_of_memory(tmp_path, cleanup, open_store, rng):
    redis = cleanup.enter_context(Redis(tmp_path / "redis"))
    mirror = create_dense_mirror(open_store(StoreSettings(redis.url)), rng)
    change = {"nodes": [("x", ONES, ["n1"], None)]}
    redis.client.script_flush()
    mirror.update(remove_nodes=["n2"])
    first = mirror.writer.write(as_update(**change, request_id=b"r"))
    redis.client.config_set("maxmemory", 1000)
    assert mirror.writer.write(as_update(**change, request_id=b"r")) == first
    with pytest.raises(StoreFullError):
        mirror.writer.write(as_update(nodes=[("y", ONES, [], None)]))
    assert_store_matches(mirror.store, mirror.graph.update(**change))


def test_a_server_that_refuses_cross_slot_scripts_gets_separate_steps(settings_for, open_store, rng, monkeypatch):
    store = open_store(settings_for("cluster"))
    monkeypatch.setattr(type(store._shards), "partitions_for_new_graphs", 1)
    store._shards.allows_cross_slot_scripts = True  # as for a proxy that looks like one Redis
    mirror = MirroredStore(store)
    mirror.update(**create_random_graph(rng, 10, 20))
    assert not store._shards.allows_cross_slot_scripts
    assert_store_matches(store, mirror.graph)
