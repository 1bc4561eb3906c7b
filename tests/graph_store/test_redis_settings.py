"""Redis URLs, credentials, permissions and durability settings are honored or refused with their cause."""

import signal
from dataclasses import replace

import pytest

from sageserve.errors import InvalidInputError, PreconditionError, SageServeError, UnavailableError
from sageserve.limits import Limits
from sageserve_graph_store.header import GraphHeader
from sageserve_graph_store.integrity import check_graph
from sageserve_graph_store.opening import StoreSettings
from sageserve_graph_store.retention import erase_history
from sageserve_graph_store.writer import GraphWriter
from tests.support.certificates import Authority
from tests.support.checks import assert_store_matches
from tests.support.processes import Cluster, Redis, find_free_port
from tests.support.samples import (
    WIDTH,
    MirroredStore,
    as_update,
    create_random_graph,
)


def test_an_eviction_policy_that_can_drop_keys_is_refused(own_redis):
    own_redis.client.config_set("maxmemory-policy", "allkeys-lru")
    with pytest.raises(PreconditionError, match="CONFIG SET maxmemory-policy noeviction"):
        StoreSettings(own_redis.url).open()


def test_tls_passwords_and_sockets(tmp_path, cleanup, open_store, rng):
    authority, port = Authority(tmp_path), find_free_port()
    certificate, key = authority.create_certificate("redis")
    tls = "--tls-port", port, "--tls-cert-file", certificate, "--tls-key-file", key, "--tls-auth-clients", "no"
    cleanup.enter_context(
        Redis(tmp_path / "redis", *tls, "--unixsocket", socket := f"/tmp/sageserve-{port}.sock", password="s3cr/et")
    )
    mirror = MirroredStore(
        open_store(StoreSettings(f"rediss://:s3cr%2Fet@localhost:{port}?ssl_ca_certs={authority.certificate}"))
    )
    mirror.update(**create_random_graph(rng))
    assert_store_matches(open_store(StoreSettings(f"unix://:s3cr%2Fet@{socket}")), mirror.graph)
    for url, kind in [
        (f"rediss://:s3cr%2Fet@localhost:{port}", UnavailableError),  # an authority that it does not trust
        (f"rediss://:s3cr@localhost:{port}?ssl_ca_certs={authority.certificate}", PreconditionError),
        (f"redis://:s3cr/et@127.0.0.1:{port}", InvalidInputError),
        (f"redis://127.0.0.1:{find_free_port()}?password=s3cret", UnavailableError),
        (f"redis+cluster://:s3cret@127.0.0.1:{find_free_port()}", UnavailableError),
        (f"redis+sentinel://:s3cret@127.0.0.1:{find_free_port()}/main", UnavailableError),
        ("postgres://me:s3cret@127.0.0.1/db", InvalidInputError),
    ]:
        with pytest.raises(SageServeError) as raised:
            StoreSettings(url).open()
        assert type(raised.value) is kind and "s3cr" not in str(raised.value), url


def test_a_cluster_with_a_password(deploy, tmp_path, cleanup):
    cluster = cleanup.enter_context(Cluster(tmp_path / "cluster", shards=2))
    with pytest.raises(PreconditionError, match=r"redis\+cluster://"):
        StoreSettings(cluster.nodes[0].url).open()
    for node in cluster.nodes:
        node.client.config_set("requirepass", "secret")
    deployment = deploy(cluster.url.replace("//", "//:secret@"))
    assert_store_matches(deployment.store, deployment.graph)
    with pytest.raises(PreconditionError, match="password"):
        StoreSettings(cluster.url).open()


def test_by_default_an_update_needs_an_append_only_file_even_with_a_replica(own_redis, replica, open_store, rng):
    own_redis.client.config_set("appendonly", "no")
    settings = StoreSettings(own_redis.url)
    with pytest.raises(PreconditionError, match=r"managed service.*`allow_data_loss`"):
        MirroredStore(open_store(settings))
    assert not own_redis.client.keys()
    mirror = MirroredStore(open_store(replace(settings, allow_data_loss=True)))
    mirror.update(**create_random_graph(rng))
    with pytest.raises(PreconditionError, match="CONFIG SET appendonly yes"):
        GraphWriter(open_store(settings), Limits()).write(as_update(remove_nodes=["n1"]))
    assert_store_matches(open_store(settings), mirror.graph)


def test_by_default_an_update_waits_for_a_replica(own_redis, replica, open_store, rng):
    mirror = MirroredStore(open_store(StoreSettings(own_redis.url)))
    mirror.update(**create_random_graph(rng))
    replica.signal(signal.SIGSTOP)
    with pytest.raises(UnavailableError, match="reached 0 of the 1 replicas"):
        mirror.update(remove_nodes=["n1"])


@pytest.mark.parametrize("cause", ["acl", "unknown command"])
def test_a_master_that_rejects_wait_is_detected_before_anything_is_written(tmp_path, cleanup, open_store, rng, cause):
    options = ("--rename-command", "WAIT", "") if cause == "unknown command" else ()
    master = cleanup.enter_context(Redis(tmp_path / "master", *options))
    if cause == "acl":
        master.client.execute_command("ACL", "SETUSER", "default", "-wait")
    mirror = MirroredStore(open_store(StoreSettings(master.url, wait_replicas=0)))
    mirror.update(**create_random_graph(rng))
    writer = GraphWriter(open_store(StoreSettings(master.url, wait_replicas=1)), Limits())
    with pytest.raises(PreconditionError, match=r"refuses WAIT.*`wait_replicas` to 0"):
        writer.write(as_update(remove_nodes=["n1"]))
    assert_store_matches(mirror.store, mirror.graph)


@pytest.mark.parametrize("topology", ["database 3 with a replica", "cluster"])
def test_the_acl_that_the_error_advises_is_enough(request, tmp_path, cleanup, open_store, rng, topology):
    if topology == "cluster":
        cluster = cleanup.enter_context(Cluster(tmp_path / "cluster", shards=2))
        servers, url = cluster.nodes, cluster.url
    else:
        servers = [request.getfixturevalue("own_redis"), request.getfixturevalue("replica")]
        url = f"{servers[0].url}/3"
    settings = StoreSettings(url.replace("//", "//app:s3cret@"))
    for server in servers:
        server.client.execute_command("ACL", "SETUSER", "app", "on", ">s3cret")
    with pytest.raises(PreconditionError, match="needs these rules: ") as raised:
        settings.open()
    for server in servers:
        server.client.execute_command("ACL", "SETUSER", "app", *str(raised.value).partition("rules: ")[2].split())
    store = open_store(settings)
    with store.build_replacement(GraphHeader.create_dense(WIDTH)) as staged:
        MirroredStore(staged).update(**create_random_graph(rng))
    store.drop()
    mirror = MirroredStore(store)
    mirror.update(**create_random_graph(rng))
    mirror.update(remove_nodes=["n1"])
    erase_history(store)
    check_graph(store, repair=True)
    assert_store_matches(store, mirror.graph)
    assert store.list_graph_names() == ["default"]


@pytest.mark.parametrize("query", ["protocol=3", "decode_responses=true&retry_on_timeout=true"])
@pytest.mark.parametrize("kind", ["redis", "cluster"])
def test_a_url_with_other_programs_client_settings_works(settings_for, open_store, rng, kind, query):
    settings = settings_for(kind)
    mirror = MirroredStore(open_store(replace(settings, url=f"{settings.url}?{query}")))
    mirror.update(**create_random_graph(rng))
    assert_store_matches(mirror.store, mirror.graph)


@pytest.mark.parametrize(
    "url", ["redis:/:s3cret@host", "redis:s3cret@host:1", "REDIS//host/s3cret", ":s3cret@host", "unix:/s3cret"]
)
def test_a_mistyped_url_does_not_become_a_file(url):
    with pytest.raises(InvalidInputError) as raised:
        StoreSettings(url).open()
    assert "s3cret" not in str(raised.value)


def test_a_user_without_a_permission_is_not_told_that_the_password_is_wrong(own_redis):
    own_redis.client.execute_command("ACL", "SETUSER", "app", "on", ">s3cret", "~*", "+@all", "-info")
    with pytest.raises(PreconditionError, match=r"took the password.*'info'"):
        StoreSettings(own_redis.url.replace("//", "//app:s3cret@")).open()
