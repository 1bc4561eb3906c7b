"""A server with a warm cache stays correct through Redis faults."""

import shutil
import signal
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress
from dataclasses import replace
from functools import partial

import numpy as np
import pytest
import redis

from sageserve.errors import PreconditionError, UnavailableError
from sageserve.limits import Limits
from sageserve_engine.request import Request
from sageserve_graph_store.backends.redis.layout import GraphKeys
from sageserve_graph_store.change_log import Retention
from sageserve_graph_store.integrity import check_graph
from sageserve_graph_store.opening import StoreSettings
from sageserve_graph_store.writer import GraphWriter
from tests.support.checks import assert_store_matches
from tests.support.deployment import IS_STRESS_RUN, get_status
from tests.support.engines import create_test_engine, embed_nodes
from tests.support.forwarder import Forwarder
from tests.support.processes import Cluster, Redis, Sentinel, find_free_port, is_healthy, wait_until
from tests.support.reference import assert_same_vectors
from tests.support.samples import (
    WIDTH,
    MirroredStore,
    as_update,
    create_random_graph,
    create_random_model,
    create_random_update,
    to_bare_nodes,
    to_node_batch,
)

ONES = np.ones(WIDTH)


def test_the_log_trimmed_past_a_reader(store_settings, open_store, rng):
    mirror, model = (
        MirroredStore(open_store(replace(store_settings, retention=Retention(log_entries=3)))),
        create_random_model(),
    )
    mirror.update(**create_random_graph(rng))
    engine = create_test_engine(open_store(store_settings), model)
    list(engine.warm())
    for _ in range(10):
        mirror.update(**create_random_update(rng, mirror.graph))
    ids = list(mirror.graph.features)
    assert_same_vectors(
        engine.embed(Request(to_node_batch(to_bare_nodes(ids)))).vectors, mirror.graph.embed(model, ids)
    )


@pytest.mark.parametrize("later_updates", [0, 3, 6])
def test_redis_restarted_from_an_older_snapshot(deploy, own_redis, tmp_path, later_updates):
    deployment = deploy(own_redis.url)
    server, old = deployment.start_in_process(), deployment.graph.copy()
    shutil.copytree(own_redis.directory / "appendonlydir", tmp_path / "backup")
    for _ in range(3):
        deployment.change(server)
    deployment.assert_served(server)
    own_redis.kill()
    shutil.copytree(tmp_path / "backup", own_redis.directory / "appendonlydir", dirs_exist_ok=True)
    own_redis.restart()
    deployment.mirror.graph = old
    for _ in range(later_updates):  # the old sequence numbers are reused
        deployment.mirror.update(**create_random_update(deployment.rng, old))
    deployment.assert_served(server)
    deployment.change(server)
    assert_store_matches(deployment.store, deployment.graph)


def test_flushall_and_a_reload(deploy, own_redis, rng):
    deployment = deploy(own_redis.url)
    server = deployment.start_in_process()
    deployment.assert_served(server)
    own_redis.client.flushall()
    assert get_status(server.embed, to_bare_nodes(["n1"])) == "FAILED_PRECONDITION"
    MirroredStore(deployment.store, width=2).update(nodes=[("n1", [1, 2], [], None)])
    assert get_status(server.embed, to_bare_nodes(["n1"])) == "FAILED_PRECONDITION"
    own_redis.client.flushall()
    deployment.mirror = MirroredStore(deployment.store)
    deployment.mirror.update(**create_random_graph(rng, 50, 300))
    deployment.assert_served(server)
    deployment.change(server)
    wait_until(lambda: is_healthy(server.address))


@pytest.mark.parametrize("fault", ["down", "hung"])
def test_an_outage_gives_unavailable_before_the_deadline_and_the_server_recovers(deploy, own_redis, fault):
    deployment = deploy(own_redis.url)
    server, stale_tolerant = deployment.start_in_process(), deployment.start_in_process(max_staleness_seconds=600)
    deployment.change(stale_tolerant)
    deployment.assert_served(stale_tolerant)  # its own update is never stale to it
    own_redis.kill() if fault == "down" else own_redis.signal(signal.SIGSTOP)
    assert get_status(server.embed, to_bare_nodes(["n9"]), timeout=1.5) == "UNAVAILABLE"
    assert get_status(server.send, remove_nodes=["nobody"], timeout=1.5) == "UNAVAILABLE"
    wait_until(lambda: not is_healthy(server.address))
    deployment.assert_served(stale_tolerant)
    assert is_healthy(stale_tolerant.address)
    own_redis.restart() if fault == "down" else own_redis.signal(signal.SIGCONT)
    wait_until(lambda: is_healthy(server.address))
    deployment.change(server)
    deployment.assert_served(server)


def test_out_of_memory_rejects_an_update_atomically_and_removals_still_work(deploy, own_redis):
    deployment = deploy(own_redis.url)
    server = deployment.start_in_process()
    own_redis.client.config_set("maxmemory", 1000)
    assert get_status(server.send, nodes=[("x", ONES, ["n1"], None)], remove_nodes=["n2"]) == "RESOURCE_EXHAUSTED"
    removal = {"remove_nodes": ["n0"], "remove_edges": [("n1", "n2")]}
    server.send(**removal, request_id="r")
    deployment.graph.update(**removal)
    deployment.assert_served(server)
    assert_store_matches(deployment.store, deployment.graph)
    own_redis.client.config_set("maxmemory", 0)
    deployment.change(server)


def test_a_sentinel_failover_with_replicas_acknowledging(deploy, own_redis, replica, tmp_path, cleanup):
    sentinel = cleanup.enter_context(Sentinel(tmp_path / "sentinel", own_redis))
    wait_until(lambda: sentinel.client.sentinel_slaves("main"))
    deployment = deploy(sentinel.url)
    deployment.settings = replace(deployment.settings, wait_replicas=1)
    replicated_writer = deployment.start_in_process()
    deployment.settings = replace(deployment.settings, wait_replicas=0)
    server = deployment.start_in_process()
    deployment.change(replicated_writer)
    deployment.assert_served(server)
    own_redis.kill()
    deployment.change(server)
    deployment.assert_served(server)
    deployment.assert_served(replicated_writer)
    # Sentinel may briefly mark the new master as down.
    wait_until(deployment.store.ensure_applied, ignoring=[UnavailableError])
    assert_store_matches(deployment.store, deployment.graph)
    assert get_status(replicated_writer.send, remove_nodes=["nobody"]) == "UNAVAILABLE"  # no replica is left


def test_a_cluster_failover(deploy, tmp_path, cleanup):
    cluster = cleanup.enter_context(Cluster(tmp_path / "cluster", replicas=True, node_timeout_ms=1500))
    deployment = deploy(cluster.url)
    deployment.settings = replace(deployment.settings, wait_replicas=1)
    deployment.change(deployment.start_in_process())
    deployment.settings = replace(deployment.settings, wait_replicas=0)
    server = deployment.start_in_process(cache_bytes=200_000, warm=False)
    deployment.assert_served(server)
    cluster.masters[GraphKeys.from_graph_name(deployment.settings.graph).slot * 3 // 16384].kill()
    for _ in range(5):
        deployment.change(server)
    deployment.assert_served(server)
    wait_until(lambda: deployment.store.count_half_edges(), ignoring=[UnavailableError])
    assert_store_matches(deployment.store, deployment.graph)


def test_resharding_under_load(deploy, tmp_path, cleanup):
    cluster = cleanup.enter_context(Cluster(tmp_path / "cluster"))
    deployment = deploy(cluster.url, nodes=600)
    server, small = deployment.start_in_process(), deployment.start_in_process(cache_bytes=200_000)

    def move(slot, source, target):
        target.client.execute_command("CLUSTER", "SETSLOT", slot, "IMPORTING", source.id)
        source.client.execute_command("CLUSTER", "SETSLOT", slot, "MIGRATING", target.id)
        while keys := source.client.execute_command("CLUSTER", "GETKEYSINSLOT", slot, 2):
            source.client.migrate("127.0.0.1", target.port, keys, 0, 5000)
        for node in sorted(cluster.masters, key=lambda node: node is not target):
            node.client.execute_command("CLUSTER", "SETSLOT", slot, "NODE", target.id)

    def migrate_slots():
        slots = [
            GraphKeys.from_graph_name(deployment.settings.graph).slot,
            *(p.slot for p in deployment.store._versions.read_graph().layout.partitions),
        ]
        for slot in slots[:: 1 if IS_STRESS_RUN else 3]:
            move(slot, cluster.masters[shard_index := slot * 3 // 16384], cluster.masters[shard_index - 1])

    with ThreadPoolExecutor(1) as pool:
        moving, rounds = pool.submit(migrate_slots), 0
        while not moving.done():
            deployment.change(server)
            deployment.assert_served(small if rounds % 2 else server)
            rounds += 1
        moving.result()
    assert rounds
    assert_store_matches(deployment.store, deployment.graph)


@pytest.mark.parametrize("loser", ["a partition's shard", "the log's shard"])
def test_a_shard_that_lost_writes_is_detected_and_repaired(deploy, tmp_path, cleanup, loser):
    cluster = cleanup.enter_context(Cluster(tmp_path / "cluster"))
    deployment = deploy(cluster.url)
    server, log_shard = (
        deployment.start_in_process(),
        GraphKeys.from_graph_name(deployment.settings.graph).slot * 3 // 16384,
    )
    node = cluster.masters[log_shard - (loser == "a partition's shard")]
    shutil.copytree(node.directory / "appendonlydir", tmp_path / "backup")
    for _ in range(12):
        deployment.change(server)
    node.kill()
    shutil.copytree(tmp_path / "backup", node.directory / "appendonlydir", dirs_exist_ok=True)
    node.restart()
    cluster.wait_until_healthy()

    wait_until(lambda: get_status(server.info) == "DATA_LOSS" and not is_healthy(server.address))
    assert get_status(server.send, nodes=[("x", ONES, [], None)]) == "DATA_LOSS"
    assert "lost_writes" in check_graph(deployment.store).problems
    check_graph(deployment.store, repair=True)
    assert not check_graph(deployment.store).problems
    wait_until(lambda: is_healthy(server.address))
    if loser == "a partition's shard":  # the log still held everything
        assert_store_matches(deployment.store, deployment.graph)
    ids = [node.decode() for page in deployment.store.scan() for node in page]
    assert_same_vectors(server.embed(to_bare_nodes(ids)), deployment.start_in_process().embed(to_bare_nodes(ids)))
    assert get_status(server.send, nodes=[("x", ONES, ids[:3], None)]) == "OK"


def test_a_replica_is_refused_and_a_master_that_becomes_one_stops_being_served(deploy, own_redis, replica):
    with pytest.raises(PreconditionError, match="is a replica"):
        StoreSettings(replica.url).open()
    deployment = deploy(own_redis.url)
    server = deployment.start_in_process()
    own_redis.client.replicaof("127.0.0.1", find_free_port())
    assert get_status(server.embed, to_bare_nodes(["n1"])) == "UNAVAILABLE"
    wait_until(lambda: not is_healthy(server.address))
    own_redis.client.replicaof("NO", "ONE")
    deployment.assert_served(server)


def test_after_a_failover_behind_one_address_the_server_reaches_the_new_master(deploy, own_redis, replica, cleanup):
    address = cleanup.enter_context(Forwarder(own_redis.port))
    deployment = deploy(f"redis://127.0.0.1:{address.port}")
    server = deployment.start_in_process()
    deployment.change(server)
    replica.client.replicaof("NO", "ONE")
    own_redis.client.replicaof("127.0.0.1", replica.port)
    address.target = replica.port  # connections that are open still lead to the old master
    deployment.change(server)
    deployment.assert_served(server)
    with closing(replace(deployment.settings, url=replica.url).open()) as store:
        assert_store_matches(store, deployment.graph)


def test_no_update_is_acknowledged_by_a_master_that_sentinel_has_replaced(
    deploy, own_redis, replica, tmp_path, cleanup
):
    sentinel = cleanup.enter_context(Sentinel(tmp_path / "sentinel", own_redis))
    deployment = deploy(sentinel.url)
    server = deployment.start_in_process()
    deployment.change(server)
    wait_until(lambda: sentinel.client.execute_command("SENTINEL", "FAILOVER", "main"), ignoring=[redis.ResponseError])
    changes_since_promotion = 0
    while changes_since_promotion < 10:
        with suppress(redis.ConnectionError):  # a promotion closes the replica's connections
            changes_since_promotion += replica.client.info("replication")["role"] == "master"
        deployment.change(server)
    with closing(replace(deployment.settings, url=replica.url).open()) as store:
        assert_store_matches(store, deployment.graph)
    deployment.assert_served(server)


def test_an_update_is_unavailable_and_not_refused_while_redis_loads_its_file(own_redis, open_store, rng):
    mirror = MirroredStore(open_store(StoreSettings(own_redis.url)))
    mirror.update(**create_random_graph(rng))
    own_redis.client.mset({f"filler{index}": "x" * 100 for index in range(2000)})
    own_redis.client.bgrewriteaof()
    wait_until(lambda: not own_redis.client.info("persistence")["aof_rewrite_in_progress"])
    own_redis.kill()
    own_redis.command += ["--key-load-delay", "1500", "--loading-process-events-interval-bytes", "1024"]
    own_redis.spawn()
    wait_until(lambda: own_redis.client.info("persistence")["loading"], ignoring=[redis.RedisError])
    writer = GraphWriter(open_store(StoreSettings(own_redis.url)), Limits())
    with pytest.raises(UnavailableError, match="loading"):
        writer.write(as_update(remove_nodes=["n1"]))
    assert wait_until(
        lambda: writer.write(as_update(remove_nodes=["n1"])), ignoring=[UnavailableError]
    ).counts.nodes_removed


def test_reads_go_on_while_a_slot_moves_to_a_shard_that_has_none(tmp_path, cleanup, open_store, rng):
    cluster = cleanup.enter_context(Cluster(tmp_path / "cluster", shards=2))
    source, target = (
        cluster.masters[0],
        cleanup.enter_context(
            Redis(tmp_path / "empty", "--cluster-enabled", "yes", "--cluster-port", find_free_port())
        ),
    )
    target_id = target.client.execute_command("CLUSTER", "MYID")
    target.client.execute_command("CLUSTER", "MEET", "127.0.0.1", source.port, source.command[-1])
    mirror = MirroredStore(open_store(StoreSettings(cluster.url)))
    mirror.update(**create_random_graph(rng, 300, 600))
    slot = mirror.store._versions.read_graph().layout.partitions[0].slot
    wait_until(lambda: b"cluster_state:ok" in target.client.execute_command("CLUSTER", "INFO"))
    for server, *state in (target, "IMPORTING", source.id), (source, "MIGRATING", target_id):
        command = partial(server.client.execute_command, "CLUSTER", "SETSLOT", slot, *state)
        wait_until(command, ignoring=[redis.ResponseError])
    keys = source.client.execute_command("CLUSTER", "GETKEYSINSLOT", slot, 1000)
    source.client.migrate("127.0.0.1", target.port, keys, 0, 5000)
    assert len(keys) > 2
    assert_store_matches(mirror.store, mirror.graph)


def test_a_store_rollback_is_logged_with_the_lost_version_count(own_redis, open_store, tmp_path, rng, caplog):
    mirror = MirroredStore(open_store(StoreSettings(own_redis.url)))
    mirror.update(**create_random_graph(rng))
    shutil.copytree(own_redis.directory / "appendonlydir", tmp_path / "backup")
    for _ in range(3):
        mirror.update(**create_random_update(rng, mirror.graph))
    engine = create_test_engine(mirror.store, create_random_model())
    own_redis.kill()
    shutil.copytree(tmp_path / "backup", own_redis.directory / "appendonlydir", dirs_exist_ok=True)
    own_redis.restart()
    embed_nodes(engine, to_bare_nodes(["n1"]))
    assert [(record.msg, record.fields["versions_lost_at_least"]) for record in caplog.records] == [
        ("store_went_back", 3)
    ]
